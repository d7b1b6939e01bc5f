"""The doctor's stages. Each yields its checks, and adds its figures to a record."""

import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
import scipy.special
from jax.sharding import Mesh

from mvot_jax.experiments.doctor import attention
from mvot_jax.experiments.doctor.check import Check, relative_error, within
from mvot_jax.experiments.doctor.trials import Decoding, Training
from mvot_jax.experiments.doctor.workload import SMALL, Workload
from mvot_jax.model import hardware, kernels, quantization, sharding
from mvot_jax.sampling.decode_loop import place_weights
from mvot_jax.sampling.sampler import Reply
from mvot_jax.training import footprint
from mvot_jax.training.config import TrainConfig
from mvot_jax.weights import tensors

Figures = dict[str, Any]
_Result = TypeVar("_Result")
# Several times what rounding was measured to cause on a CPU.
_ATTENTION_TOLERANCE = {"float32": 1e-3, "bfloat16": 3e-2}
_GRADIENT_TOLERANCE = 1e-1
_LOGIT_TOLERANCE = {"float32": 1e-3, "bfloat16": 1e-1}


def kernels_of(name: str, dtype: str) -> dict[str, kernels.Kernel]:
  """Those that `--attention=name` can choose. The last is the default."""
  offered = kernels.available_kernels(jax.devices()[0], dtype)
  return {each: kernel for each, kernel in offered.items() if name in ("auto", each)}


def check_attention(name: str) -> Iterator[Check]:
  for dtype, tolerance in _ATTENTION_TOLERANCE.items():
    for each, kernel in kernels_of(name, dtype).items():
      title = f"{each} attention in {dtype}"
      try:
        yield within(title, attention.error(kernel, dtype), tolerance)
      except (RuntimeError, ValueError) as error:  # Another kernel may still serve.
        yield Check(title, False, f"{type(error).__name__}: {error}")


def time_attention(workload: Workload, recipe: TrainConfig, figures: Figures) -> Iterator[Check]:
  """Times each kernel on one layer of the longest row. Dense attention would not fit."""
  heads = workload.sizes.num_attention_heads
  for name, kernel in kernels_of(recipe.attention, recipe.dtype).items():
    if name != "dense":
      timed = functools.partial(attention.seconds, kernel, recipe.dtype, workload.row, heads)
      figures[name] = _unless_out_of_memory(timed)
  return iter(())


def check_small_training(recipe: TrainConfig, figures: Figures) -> Iterator[Check]:
  """Rows this short would get dense attention, so the default kernel is asked for by name."""
  *_, default = kernels_of(recipe.attention, recipe.dtype)
  # A smaller adapter, with no dropout, compiles much sooner.
  recipe = dataclasses.replace(recipe, lora_targets="k_proj,o_proj", lora_dropout=0.0)
  mesh = sharding.make_mesh(recipe.mesh)
  batch = SMALL.batch(sharding.batch_shards(mesh), SMALL.row.branches)
  plain = dataclasses.replace(recipe, dtype="float32", attention="dense")
  with jax.default_matmul_precision("highest"):
    exact = Training(SMALL, plain, sharding.make_mesh())
    expected, expected_of_log_probs = exact.gradients(batch), exact.log_prob_gradients(batch)
  fast = Training(SMALL, dataclasses.replace(recipe, attention=default), mesh)
  title = f"gradients with {default} attention in {recipe.dtype}, against dense in float32"
  yield within(title, relative_error(fast.gradients(batch), expected), _GRADIENT_TOLERANCE)
  error = relative_error(fast.log_prob_gradients(batch), expected_of_log_probs)
  yield within("gradients of log_probs, as GRPO takes them", error, _GRADIENT_TOLERANCE)
  figures |= fast.measure(batch) | _devices(mesh)
  yield _loss_falls("small", figures["losses"])


def check_small_decoding(figures: Figures) -> Iterator[Check]:
  mesh = _decoding_mesh(SMALL)
  rounded = Decoding(SMALL, "bfloat16", mesh, "plain")
  exact = Decoding(SMALL, "float32", mesh, "draft")
  plain = rounded.write()
  draft = [*plain.tokens[: SMALL.written // 2], *plain.tokens[::2]]  # It goes wrong halfway.
  drafted = exact.write(draft)
  for way, dtype, reply in (("plain", "bfloat16", plain), ("draft", "float32", drafted)):
    error = _decoding_error(reply, exact.logits(reply.tokens))
    title = f"{way} decoding in {dtype}, against float32 with no cache"
    yield within(title, error, _LOGIT_TOLERANCE[dtype])
  figures |= rounded.measure() | _devices(mesh)


def try_large_decoding(
  workload: Workload, recipe: TrainConfig, figures: Figures
) -> Iterator[Check]:
  mesh, scheme = _decoding_mesh(workload), quantization.scheme_named(recipe.quantize)
  shapes = tensors.without_values(workload.sizes, recipe.dtype, scheme)
  weights = hardware.bytes_on_a_device(place_weights(shapes, mesh).weights)

  def measure() -> Figures:
    return Decoding(workload, recipe.dtype, mesh, "plain", scheme).measure()

  figures |= _if_it_fits(weights, mesh, measure)
  if figures["fits"]:
    nll = np.max(figures["surprises"]) / figures["tokens"]
    # The likeliest code is at least as likely as an even guess.
    passed = bool(0 <= nll <= np.log(workload.num_codes))
    yield Check(
      "7B decoding gives probabilities", passed, f"a log probability of {-nll:.2f} a code"
    )


def try_large_training(
  workload: Workload, recipe: TrainConfig, figures: Figures
) -> Iterator[Check]:
  """With a row on each device: the longest, or else one of a single branch."""
  mesh = sharding.make_mesh(recipe.mesh)
  held = footprint.held_bytes(
    footprint.stepper_for(workload.sizes, workload.num_codes, recipe, mesh)
  )

  def measure(branches: int) -> Figures:
    batch = workload.batch(sharding.batch_shards(mesh), branches)
    return Training(workload, recipe, mesh).measure(batch)

  for branches in (workload.row.branches, 1):
    figures |= _if_it_fits(sum(held), mesh, functools.partial(measure, branches))
    if figures["fits"]:
      yield _loss_falls("7B", figures["losses"])
      return


def _if_it_fits(least: int, mesh: Mesh, measure: Callable[[], Figures]) -> Figures:
  """`least` is what it needs on a device before any working memory."""
  gc.collect()  # Modules refer to each other, and would keep the last trial's weights.
  free = hardware.free_bytes(mesh)
  room = {"least_bytes": least, "free_bytes": free}
  if (free is None or least <= free) and (found := _unless_out_of_memory(measure)):
    return {"fits": True, **room, **found, **_devices(mesh)}
  return {"fits": False, **room}


def _unless_out_of_memory(measure: Callable[[], _Result]) -> _Result | None:
  try:
    return measure()
  except (RuntimeError, ValueError) as error:
    if not hardware.is_out_of_memory(error):
      raise
    return None


def _decoding_mesh(workload: Workload) -> Mesh:
  return sharding.make_mesh(sharding.tensor_parallel(workload.sizes.num_key_value_heads))


def _devices(mesh: Mesh) -> Figures:
  return {"mesh": dict(mesh.shape), "devices": mesh.size, "peak_bytes": hardware.peak_bytes(mesh)}


def _loss_falls(model: str, losses: list[float]) -> Check:
  passed = bool(np.isfinite(losses).all() and losses[-1] < losses[0])
  return Check(f"{model} training lowers the loss", passed, f"{losses[0]:.3f} to {losses[-1]:.3f}")


def _decoding_error(reply: Reply, logits: np.ndarray) -> float:
  """In log probability. Rounding may choose between close codes, so they need not be equal."""
  codes = SMALL.vocabulary.codes
  scores = scipy.special.log_softmax(logits[:, codes].astype(np.float64), axis=-1)
  chosen = scores[np.arange(len(scores)), np.subtract(reply.tokens, codes.start)]
  return float(
    np.max([*scores.max(axis=-1) - chosen, abs(reply.log_probability - chosen.sum()) / len(chosen)])
  )
