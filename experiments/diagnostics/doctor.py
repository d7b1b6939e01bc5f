"""`mvot doctor`: checks this machine's devices and kernels, and times the 7B on an accelerator."""

import collections
import dataclasses
import functools
import gc
import importlib.metadata
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import scipy.special
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Int

import mvot_jax
from mvot_jax.checkpoints import tensors
from mvot_jax.experiments import recipes
from mvot_jax.experiments.diagnostics import workloads
from mvot_jax.experiments.diagnostics.workloads import DecodingTrial, TrainingTrial, Workload
from mvot_jax.experiments.jobs import REQUIRED, Job, to_path
from mvot_jax.io import files, outputs
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import lock_folder
from mvot_jax.io.plugins import describe_error
from mvot_jax.model import hardware, kernels, quantization, sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.hardware import GIB
from mvot_jax.model.tree_mask import TreeAttention
from mvot_jax.options import option
from mvot_jax.sampling import decode_loop
from mvot_jax.sampling.clients import Reply, Request
from mvot_jax.sequences.rows import TreeShape
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.log import row_flops

FORMAT_VERSION = 1
_FILE = "doctor.json"
_PLUGINS = ("jax-cuda", "jax-rocm", "nvidia-cudnn", "nvidia-nccl")
_CALLS = 4  # The first compiles, and the others are timed.
_MOST_DECODED_CODES = 128
# These are several times what rounding was measured to cause on a CPU.
_ATTENTION_TOLERANCE = {"float32": 1e-3, "bfloat16": 3e-2}
_GRADIENT_TOLERANCE = 1e-1
_LOGIT_TOLERANCE = {"float32": 1e-3, "bfloat16": 1e-1}
_HEADS, _HEAD_DIM = 2, 128  # A head is as large as the 7B's.
# Each part of this row ends partway through one of a kernel's tiles.
_ATTENTION_ROW = TreeShape(trunk=171, branches=2, stem=75, words=10, frame=131)
SMALL = Workload(
  sizes=TransformerConfig(
    vocab_size=256,
    hidden_size=_HEADS * _HEAD_DIM,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=_HEADS,
    num_key_value_heads=_HEADS,
  ),
  num_codes=128,
  frame_side=5,
  row=TreeShape(trunk=50, branches=2, stem=27, words=6, frame=33),
)

_Json = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DoctorJob(Job):
  """The flags of `mvot doctor`."""

  out: Location = option(REQUIRED, "The folder for doctor.json.")
  attention: str = option(
    "auto", "auto checks every kernel; or dense, blocked, splash, triton or cudnn."
  )
  preset: str = option("anole-7b", "The recipe to try. For small chips, anole-7b-24gb or -16gb.")
  large: bool = option(True, "On an accelerator, also train and decode at the 7B's size.")


def doctor(job: DoctorJob) -> dict[str, Any]:
  """Checks this machine's devices, prints the results, and writes and returns doctor.json.

  If a check fails, it raises after writing that file.
  """
  start = time.perf_counter()
  recipe = recipes.for_chameleon(job.preset).with_flags(attention=job.attention)
  # This raises if --attention names a kernel that cannot be used.
  kernels.choose_kernel(job.attention, jax.devices()[0], recipe.tuning.dtype)
  out = to_path(job.out)
  with lock_folder(out):
    outputs.claim(out, "doctor", {}, [_FILE])
    record = {"format_version": FORMAT_VERSION, "passed": False, **_report_machine(), "checks": []}
    checkup = Checkup(recipe, record)
    for name, stage in checkup.stages(large_workload(recipe) if job.large else None).items():
      files.write_json(out / _FILE, record)  # A driver may hang or abort in the next stage.
      checkup.run_stage(name, stage)
      if failed := [check["name"] for check in record["checks"] if not check["passed"]]:
        break
    record |= {"passed": not failed, "seconds": time.perf_counter() - start}
    files.write_json(out / _FILE, record)
  if failed:
    raise ValueError(f"this machine failed: {'; '.join(failed)}. See {out / _FILE}")
  print(f"Every check passed, in {record['seconds']:.0f} s. The figures are in {out / _FILE}")
  return record


def large_workload(recipe: TrainConfig) -> Workload | None:
  """Returns the 7B workload that `mvot memory` compiles, or None on a CPU, where it takes hours."""
  return None if jax.default_backend() == "cpu" else Workload().with_longest_row(recipe)


def _report_machine() -> _Json:
  """Prints and returns this machine's devices and the versions of its libraries."""
  devices = [
    {
      "kind": device.device_kind,
      "compute_capability": getattr(device, "compute_capability", None),
      "bytes_limit": (device.memory_stats() or {}).get("bytes_limit"),
    }
    for device in jax.local_devices()
  ]
  kinds = collections.Counter((device["kind"], device["bytes_limit"]) for device in devices)
  for (kind, limit), count in kinds.items():
    room = f", of which JAX may use {limit / GIB:.1f} GiB" if limit else ""
    print(f"Devices: {count} x {kind}{room}")
  installed = {each.name or "": each for each in importlib.metadata.distributions()}
  plugins = [name for name in sorted(installed) if name.replace("_", "-").startswith(_PLUGINS)]
  versions = outputs.versions() | {name: installed[name].version for name in plugins}
  print("Versions:", ", ".join(map(" ".join, versions.items())), flush=True)
  if jax.default_backend() == "cpu":
    print('JAX sees no accelerator. If there is one, install "jax[cuda12]" or "jax[tpu]".')
  return {
    "platform": jax.default_backend(),
    "platform_version": jax.extend.backend.get_backend().platform_version,
    "devices": devices,
    "versions": versions,
  }


class Checkup:
  """The doctor's stages. Each adds its checks to the record, and returns its metrics."""

  def __init__(self, recipe: TrainConfig, record: _Json):
    self._recipe = recipe
    self._record = record

  def stages(self, large: Workload | None) -> dict[str, Callable[[], _Json]]:
    """Returns the stages by name, in order. Each relies on those before it."""
    stages: dict[str, Callable[[], _Json]] = {
      "attention": self.check_attention,
      "small_training": self.check_small_training,
      "small_decoding": self.check_small_decoding,
    }
    if large:  # A peak of memory is never reset, so the largest stages come last.
      stages["attention_seconds"] = functools.partial(self.time_attention, large)
      stages["limits"] = self.measure_limits
      stages["large_decoding"] = functools.partial(self.try_large_decoding, large)
      stages["large_training"] = functools.partial(self.try_large_training, large)
    return stages

  def run_stage(self, name: str, stage: Callable[[], _Json]) -> None:
    """Runs a stage, and records its metrics under its name."""
    try:
      if metrics := stage():
        self._record[name] = metrics
    except Exception as error:  # Whatever a driver or a compiler raises is a finding.
      self._add_check(name.replace("_", " "), False, f"raised {describe_error(error)}")

  def check_attention(self) -> _Json:
    """Compares each kernel, in each type, with the formula in float64."""
    for dtype, tolerance in _ATTENTION_TOLERANCE.items():
      for name, kernel in self._kernels(dtype).items():
        title = f"{name} attention in {dtype}"
        try:
          self._check_error(title, attention_error(kernel, dtype), tolerance)
        except (RuntimeError, ValueError) as error:  # The other kernels may still work.
          self._add_check(title, False, f"{type(error).__name__}: {error}")
    return {}

  def check_small_training(self) -> _Json:
    """Compares the default kernel's gradients with dense attention's, and takes a few steps."""
    # Rows this short would get dense attention, so the default kernel is asked for by name.
    *_, default = self._kernels(self._recipe.tuning.dtype)
    # A smaller adapter, with no dropout, compiles much sooner.
    recipe = self._recipe.with_flags(lora_targets="k_proj,o_proj", lora_dropout=0.0)
    mesh = sharding.make_mesh(recipe.loop.mesh)
    batch = SMALL.random_batch(sharding.batch_shards(mesh), SMALL.row)
    plain = recipe.with_flags(dtype="float32", attention="dense")
    with jax.default_matmul_precision("highest"):
      expected = _gradients(TrainingTrial(SMALL, plain, sharding.make_mesh()), batch)
    trial = TrainingTrial(SMALL, recipe.with_flags(attention=default), mesh)
    titles = (
      f"gradients with {default} attention in {recipe.tuning.dtype}, against dense in float32",
      "gradients of log_probs, as GRPO takes them",
    )
    for title, actual, exact in zip(titles, _gradients(trial, batch), expected, strict=True):
      self._check_error(title, _relative_error(actual, exact), _GRADIENT_TOLERANCE)
    metrics = _time_training(SMALL, trial, batch) | _describe_mesh(mesh)
    self._check_loss_falls("small", metrics["losses"])
    return metrics

  def check_small_decoding(self) -> _Json:
    """Compares plain and speculative decoding with a forward pass that has no KV cache."""
    rounded = _make_decoding_trial(SMALL, "bfloat16", "plain")
    exact = _make_decoding_trial(SMALL, "float32", "draft")
    plain = rounded.decode()
    # The draft is right only in its first half.
    draft = [*plain.tokens[: len(plain.tokens) // 2], *plain.tokens[::2]]
    exact.request = dataclasses.replace(exact.request, draft=draft)
    for name, dtype, reply in (("plain", "bfloat16", plain), ("draft", "float32", exact.decode())):
      error = _decoding_error(reply, _uncached_logits(exact, reply.tokens))
      title = f"{name} decoding in {dtype}, against float32 with no cache"
      self._check_error(title, error, _LOGIT_TOLERANCE[dtype])
    return _time_decoding(rounded) | _describe_mesh(rounded.model.mesh)

  def time_attention(self, workload: Workload) -> _Json:
    """Times each kernel on one layer of the longest row, and prints the times and any advice."""
    dtype = self._recipe.tuning.dtype
    seconds = {
      name: _unless_out_of_memory(functools.partial(_attention_seconds, kernel, dtype, workload))
      for name, kernel in self._kernels(dtype).items()
      if name != "dense"  # Dense attention would not fit.
    }
    if seconds:
      times = [f"{k} {1000 * x:.1f} ms" if x else f"{k} does not fit" for k, x in seconds.items()]
      fastest = min(seconds, key=lambda name: seconds[name] or math.inf)
      advice = "" if fastest == [*seconds][-1] else f" Train with --attention={fastest}."
      print(f"One layer's attention, forward and backward: {', '.join(times)}.{advice}", flush=True)
    return seconds

  def measure_limits(self) -> _Json:
    """Measures one device's peak speeds, which the 7B's are compared with."""
    limits = workloads.measure_limits(self._recipe.tuning.dtype)
    tflops = limits["matmul_flops_a_second"] / 1e12
    gigabytes = limits["memory_bytes_a_second"] / 1e9
    print(f"One device multiplies at {tflops:.3g} TFLOP/s, and reads {gigabytes:.0f} GB/s.")
    print("The 7B is next, with random weights. Compiling it takes minutes.", flush=True)
    return limits

  def try_large_decoding(self, workload: Workload) -> _Json:
    """Times plain decoding of one sequence, if the model fits."""
    dtype, quantize = self._recipe.tuning.dtype, self._recipe.tuning.quantize
    mesh = workload.decoding_mesh()
    shapes = tensors.abstract_transformer(
      workload.sizes, dtype, quantization.scheme_named(quantize)
    )
    weights = hardware.bytes_on_a_device(decode_loop.place_weights(shapes, mesh).weights)

    def measure() -> _Json:
      return _time_decoding(_make_decoding_trial(workload, dtype, "plain", quantize))

    metrics = _measure_if_it_fits(weights, mesh, measure)
    if not metrics["fits"]:
      print(f"7B decoding: {_explain_no_room(metrics)}", flush=True)
      return metrics
    nll = np.max(metrics["surprises"]) / metrics["tokens"]
    # The greedy code is at least as likely as a uniform guess.
    passed = 0 <= nll <= np.log(workload.num_codes)
    detail = f"a log probability of {-nll:.2f} a code"
    self._add_check("7B decoding gives probabilities", passed, detail)
    peak = mesh.size * self._record["limits"]["memory_bytes_a_second"]
    metrics["bandwidth_share"] = metrics["bytes_read"] / metrics["seconds"] / peak
    print(f"7B decoding: {_describe_speed(metrics, 'bandwidth_share')}", flush=True)
    return metrics

  def try_large_training(self, workload: Workload) -> _Json:
    """Times steps with a row on each device: the longest that fits, or one of a single branch."""
    mesh = sharding.make_mesh(self._recipe.loop.mesh)
    resident = sum(workloads.resident_bytes(workload.abstract_stepper(self._recipe, mesh)))

    def measure(shape: TreeShape) -> _Json:
      batch = workload.random_batch(sharding.batch_shards(mesh), shape)
      return _time_training(workload, TrainingTrial(workload, self._recipe, mesh), batch)

    for shape in (workload.row, dataclasses.replace(workload.row, branches=1)):
      metrics = _measure_if_it_fits(resident, mesh, functools.partial(measure, shape))
      if metrics["fits"]:
        self._check_loss_falls("7B", metrics["losses"])
        peak = mesh.size * self._record["limits"]["matmul_flops_a_second"]
        metrics["utilisation"] = metrics["model_flops"] / metrics["seconds"] / peak
        caveat = "only with --branches=1: " if shape.branches == 1 else ""
        print(f"7B training: {caveat}{_describe_speed(metrics, 'utilisation')}", flush=True)
        return metrics
    print(f"7B training: {_explain_no_room(metrics)}", flush=True)
    return metrics

  def _kernels(self, dtype: str) -> dict[str, kernels.Kernel]:
    """Returns the kernels that --attention can choose on this device. The last is the default."""
    offered = kernels.available_kernels(jax.devices()[0], dtype)
    return {
      name: offered[name] for name in offered if self._recipe.loop.attention in ("auto", name)
    }

  def _add_check(self, name: str, passed: object, detail: str) -> None:
    self._record["checks"].append({"name": name, "passed": bool(passed), "detail": detail})
    print(f"{'ok' if passed else 'FAILED':7}{name}: {detail.splitlines()[0]}", flush=True)

  def _check_error(self, name: str, error: float, tolerance: float) -> None:
    """Adds a check that an error is within its tolerance. An error of NaN fails."""
    self._add_check(name, error <= tolerance, f"off by {error:.1e}, of {tolerance:.0e} allowed")

  def _check_loss_falls(self, model: str, losses: list[float]) -> None:
    passed = np.isfinite(losses).all() and losses[-1] < losses[0]
    detail = f"{losses[0]:.3f} to {losses[-1]:.3f}"
    self._add_check(f"{model} training lowers the loss", passed, detail)


def _relative_error(actual: Sequence[ArrayLike], expected: Sequence[ArrayLike]) -> float:
  """Returns the largest error over all arrays, each relative to its largest expected magnitude."""
  pairs = [np.array(pair, np.float64) for pair in zip(actual, expected, strict=True)]
  return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))


def _measure_if_it_fits(least_bytes: int, mesh: Mesh, measure: Callable[[], _Json]) -> _Json:
  """Returns whether a trial fits, with its metrics if so. `least_bytes` excludes working memory."""
  gc.collect()  # Modules refer to each other, and would keep the last trial's weights.
  free = hardware.free_bytes(mesh)
  room = {"least_bytes": least_bytes, "free_bytes": free}
  metrics = _unless_out_of_memory(measure) if free is None or least_bytes <= free else None
  if metrics is None:
    return {"fits": False, **room}
  return {"fits": True, **room, **metrics, **_describe_mesh(mesh)}


def _unless_out_of_memory(measure: Callable[[], Any]) -> Any:
  """Returns the function's result, or None if a device runs out of memory."""
  try:
    return measure()
  except (RuntimeError, ValueError) as error:
    if not hardware.is_out_of_memory(error):
      raise
    return None


def _describe_mesh(mesh: Mesh) -> _Json:
  return {"mesh": dict(mesh.shape), "devices": mesh.size, "peak_bytes": hardware.peak_bytes(mesh)}


def _describe_speed(metrics: _Json, share: str) -> str:
  """Returns a line with the tokens a second, the metric named `share`, and the peak memory."""
  speed, peak = metrics["tokens"] / metrics["seconds"], metrics["peak_bytes"]
  used = f", peak memory {peak / GIB:.1f} GiB on a device" if peak else ""
  return f"{speed:,.0f} tokens a second, {share.replace('_', ' ')} {metrics[share]:.0%}{used}"


def _explain_no_room(metrics: _Json) -> str:
  free = "" if metrics["free_bytes"] is None else f", and {metrics['free_bytes'] / GIB:.1f} is free"
  least = f"{metrics['least_bytes'] / GIB:.1f} GiB on each device before any working memory"
  advice = "Try --preset=anole-7b-24gb or anole-7b-16gb, or more devices."
  return f"does not fit. It needs {least}{free}. {advice}"


# Training and decoding


def _gradients(trial: TrainingTrial, batch: mvot_jax.Batch) -> list[list[np.ndarray]]:
  """Returns the gradients of the paper's loss, and those of the mean log probability."""
  stepper, params = trial.stepper, trial.state.params
  batch = jax.tree.map(lambda x: sharding.put(x, stepper.mesh, "batch"), batch)
  with jax.set_mesh(stepper.mesh):
    of_loss, _ = stepper.gradients(params, stepper.constants, batch, np.zeros(2, np.uint32), None)
    of_log_probs = _log_prob_gradients(stepper.model(params), batch)
  return jax.device_get([jax.tree.leaves(of_loss), jax.tree.leaves(of_log_probs)])


@jax.jit
def _log_prob_gradients(model: mvot_jax.Model, batch: mvot_jax.Batch) -> Any:
  return jax.grad(lambda params: model.with_params(params).log_probs(batch).mean())(model.params)


def _time_training(workload: Workload, trial: TrainingTrial, batch: mvot_jax.Batch) -> _Json:
  """Times a few steps. All have the same batch and the same dropout, so the loss must fall."""
  losses, seconds = workloads.time_calls(lambda: trial.step(batch), _CALLS)
  return {
    "first_seconds": seconds[0],
    "seconds": statistics.median(seconds[1:]),
    "losses": losses,
    "rows": len(batch.tokens),
    "branches": batch.shape.branches,
    "tokens": batch.tokens.size,
    "model_flops": len(batch.tokens) * row_flops(workload.sizes, batch.shape, False),
  }


def _make_decoding_trial(
  workload: Workload, dtype: str, decoding: str, quantize: str = ""
) -> DecodingTrial:
  """Returns a trial that decodes the start of a frame, after a context of random codes."""
  mesh = workload.decoding_mesh()
  context = workload.random_codes(workload.row.trunk + workload.row.stem).tolist()
  end = min(workload.frame_side**2, 1 + _MOST_DECODED_CODES)
  request = Request(context=context, grammar_states=range(1, end))
  transformer = workload.random_transformer(dtype, mesh, quantize=quantize)
  return DecodingTrial(transformer, mesh, workload.grammar, request, decoding)


def _time_decoding(trial: DecodingTrial) -> _Json:
  replies, seconds = workloads.time_calls(trial.decode, _CALLS)
  return {
    "first_seconds": seconds[0],
    "seconds": statistics.median(seconds[1:]),
    "surprises": [-reply.log_probability for reply in replies],
    "tokens": len(replies[-1].tokens),
    "bytes_read": trial.bytes_read(),
  }


@nnx.jit
def _forward(transformer: Callable[[Array], Array], ids: Array) -> Array:
  return transformer(ids)


def _uncached_logits(trial: DecodingTrial, tokens: Sequence[int]) -> np.ndarray:
  """Returns the logits that predict each token of a reply, from one pass with no KV cache."""
  transformer = trial.model.skeleton.with_weights(trial.model.weights)
  with jax.default_matmul_precision("highest"):
    logits = _forward(transformer, jnp.array([[*trial.request.context, *tokens[:-1]]]))
  return np.asarray(logits)[0, -len(tokens) :]


def _decoding_error(reply: Reply, logits: np.ndarray) -> float:
  """Returns how far a reply is from greedy decoding of the logits, in log probability.

  Rounding may choose between close codes, so the tokens themselves need not be equal.
  """
  codes = SMALL.vocabulary.codes
  scores = scipy.special.log_softmax(logits[:, codes].astype(np.float64), axis=-1)
  chosen = scores[np.arange(len(scores)), np.subtract(reply.tokens, codes.start)]
  misreported = abs(reply.log_probability - chosen.sum()) / len(chosen)
  return float(np.max([*scores.max(axis=-1) - chosen, misreported]))


# Attention


def attention_error(kernel: kernels.Kernel, dtype: str) -> float:
  """Returns the error of a kernel's output and three gradients, with a row on each device."""
  shape, mesh, rng = _ATTENTION_ROW, sharding.make_mesh("data=all"), np.random.default_rng(0)
  k, v = rng.normal(size=(2, mesh.size, shape.length, _HEADS, _HEAD_DIM)).astype(dtype)
  # Only the leaves have queries, as in a last layer.
  q, d_output = rng.normal(size=(2, *k[:, shape.context :].shape)).astype(dtype)
  forks = rng.integers(1, shape.trunk + 1, (mesh.size, shape.branches), np.int32)
  placed = [sharding.put(x, mesh, "batch") for x in (q, k, v, forks, d_output)]
  with jax.set_mesh(mesh), hardware.exact_products(dtype):
    actual = jax.device_get(_kernel_attention(kernel, shape, *placed))
  return _relative_error(actual, _reference_attention(q, k, v, _leaf_mask(shape, forks), d_output))


def _attention_seconds(kernel: kernels.Kernel, dtype: str, workload: Workload) -> float:
  """Returns the time of one layer's forward and backward pass over one row, on one device."""
  shape, heads = workload.row, workload.sizes.num_attention_heads
  x = jax.random.normal(jax.random.key(0), (1, shape.length, heads, _HEAD_DIM), dtype)
  forks = jnp.full((1, shape.branches), shape.trunk)

  def run() -> None:
    jax.block_until_ready(_kernel_attention(kernel, shape, x, x, x, forks, x))

  with jax.set_mesh(sharding.make_mesh()):
    return min(workloads.time_calls(run, _CALLS)[1])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _kernel_attention(
  kernel: kernels.Kernel, shape: TreeShape, q: Array, k: Array, v: Array, forks: Array, d_out: Array
) -> list[Array]:
  """Returns a kernel's output, and its gradients for the queries, the keys and the values."""
  stems, leaves = (jnp.full(forks.shape, length) for length in (shape.stem, shape.leaves))
  attend = TreeAttention(shape, forks, stems, leaves, kernel)
  output, pull_back = jax.vjp(functools.partial(attend, 0), q, k, v)
  return [output, *pull_back(d_out)]


def _reference_attention(
  q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray, d_output: np.ndarray
) -> list[np.ndarray]:
  """Returns attention's output and its three gradients, by the formula in float64."""
  q, k, v, d_output = (x.astype(np.float64).swapaxes(1, 2) for x in (q, k, v, d_output))
  weights = np.exp(q @ k.mT / _HEAD_DIM**0.5) * mask[:, None]
  weights /= weights.sum(axis=-1, keepdims=True)
  output = weights @ v
  mean = np.sum(d_output * output, axis=-1, keepdims=True)
  d_scores = weights * (d_output @ v.mT - mean) / _HEAD_DIM**0.5
  results = output, d_scores @ k, d_scores.mT @ q, weights.mT @ d_output
  return [x.swapaxes(1, 2) for x in results]


def _leaf_mask(shape: TreeShape, forks: Int[np.ndarray, "B R"]) -> Bool[np.ndarray, "B Q K"]:
  """Returns what each leaf token sees: the trunk up to its fork, its stem, and its leaf so far."""
  queries = shape.branches * shape.leaves
  mask = np.zeros((len(forks), queries, shape.context + queries), bool)
  for row, query in np.ndindex(mask.shape[:2]):
    branch, position = divmod(query, shape.leaves)
    stem, own = shape.trunk + branch * shape.stem, shape.context + query
    within_leaf = position if position < shape.words else position - shape.words
    mask[row, query, : forks[row, branch]] = True
    mask[row, query, stem : stem + shape.stem] = True
    mask[row, query, own - within_leaf : own + 1] = True
  return mask
