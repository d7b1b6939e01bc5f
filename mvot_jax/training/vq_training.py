"""Training a VQ tokenizer to reconstruct pictures (van den Oord et al., 2017).

The loss is the squared error of the pixels, with no adversarial or perceptual term. A new codebook
follows the means of its latents, and codes that are idle or nearly alike move to the
latents that are served worst. So a rare patch gets a code of its own.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from jaxtyping import Array, Float, Int, UInt8
from tqdm.auto import tqdm

from mvot_jax.model import sharding
from mvot_jax.options import Options, option
from mvot_jax.tokenizers.codec import FrameCodec
from mvot_jax.tokenizers.image_ops import Shape
from mvot_jax.tokenizers.vqgan import VQGAN, Weights, to_pixels, vqgan_of
from mvot_jax.tokenizers.vqgan_network import (
  CODEBOOK,
  PatchVQConfig,
  VQConfig,
  nearest_codes,
  tensor_shapes,
)
from mvot_jax.training.checkpoints import Checkpoints, TrainState
from mvot_jax.training.log import Log
from mvot_jax.training.stepper import means

_COMMITMENT = 0.02
_INERTIA = 4  # A code moves halfway to the mean of its latents, if a batch has this many.
_IDLE_LATENTS = 300  # For each code of the codebook. One that none of so many chose may move.
_MOVES = 32  # The most codes that move in a step.
_WARM_UP_STEPS = 30

Pictures = UInt8[np.ndarray, "B H W 3"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class NewVQConfig(Options):
  patch: int = option(10, "Pixels along a side of what one code covers.", at_least=1, at_most=64)
  codes: int = option(2048, "Entries of the codebook.", at_least=2, at_most=2**14)
  channels: int = option(128, "Width of the network.", at_least=2, at_most=2**12)
  encoder_kernel: int = option(1, "With 1 a code sees its own patch alone; with 3, two around.")

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.encoder_kernel not in (1, 3, 5):
      raise ValueError(f"encoder_kernel must be 1, 3 or 5; got {self.encoder_kernel}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class VQTrainConfig(Options):
  picture_side: int = option(
    70, "Pixels along the longer side of a picture.", at_least=1, at_most=4096
  )
  steps: int = option(1000, "Optimizer steps.", at_least=0)
  batch_size: int = option(32, "Pictures in a step.", at_least=1, at_most=2**16)
  learning_rate: float = option(1e-2, "The peak rate of Muon, or of Adam in tuning.", at_least=0)
  seed: int = option(0, "Seeds the weights and the order of the pictures.", at_least=0)
  log_every: int = option(50, "Steps between lines of train.jsonl.", at_least=1)
  save_every: int = option(500, "Steps between checkpoints, each validated.", at_least=1)


def new_tokenizer(sizes: NewVQConfig, shape: Shape, seed: int) -> FrameCodec:
  config = PatchVQConfig.create(sizes.patch, sizes.codes, sizes.channels, sizes.encoder_kernel)
  rng, tensors = np.random.default_rng(seed), {}
  for name, extent in tensor_shapes(config).items():
    if len(extent) == 1:
      tensors[name] = np.zeros(extent) if name.endswith("bias") else np.ones(extent)
    else:
      scale = 0.1 if name.endswith(("conv2.weight", "decoder.conv_out.weight")) else 1
      tensors[name] = rng.normal(size=extent) * scale / math.prod(extent[1:]) ** 0.5
  return VQGAN(config, tensors, "meta").letterboxed(shape)


def train(
  codec: FrameCodec,
  is_new: bool,
  draw: Callable[[np.random.Generator, int], Pictures],
  validate: Callable[[FrameCodec], dict[str, float]],
  config: VQTrainConfig,
  out: epath.Path,
) -> FrameCodec:
  """Trains or resumes, and returns the last step's tokenizer.

  One that is not new keeps its codebook, so that a model which knows its codes can go on with it.
  """
  start = vqgan_of(codec)
  mesh = sharding.make_mesh(sharding.data_parallel(config.batch_size))
  optimizer = _optimizer(config, is_new)
  update = jax.jit(functools.partial(_step, start.config, optimizer, is_new))
  weights: Any = dict(start.weights)
  first = weights, (optimizer.init(weights), np.full(len(start.codebook), np.inf, np.float32))
  weights, rest = jax.tree.map(lambda x: sharding.put(np.asarray(x), mesh), first)
  unused: Any = sharding.put(np.zeros((), np.float32), mesh)
  state = TrainState(params=weights, optimizer=rest, best_params=unused, best_loss=unused)

  def current() -> FrameCodec:
    tensors = jax.device_get(state.params)
    return dataclasses.replace(codec, quantizer=VQGAN(start.config, tensors, start.recipe))

  with Checkpoints(out / "checkpoints") as checkpoints:
    done, state = checkpoints.restore(state)
    log, pending = Log(out, done), []
    bar = tqdm(desc="training", initial=done, total=config.steps, mininterval=2)
    with contextlib.closing(log), bar:
      for step in range(done + 1, config.steps + 1):
        rng = np.random.default_rng([config.seed, step])
        pixels = sharding.put(to_pixels(draw(rng, config.batch_size), start.recipe), mesh, "batch")
        jax.block_until_ready(state)
        state, figures = update(state, pixels, step / config.steps)
        pending.append(figures)
        validates = step % config.save_every == 0 or step == config.steps
        must_stop = checkpoints.must_stop(step)
        if not (validates or must_stop) and step % config.log_every:
          continue
        line, pending = means(pending), []
        if not math.isfinite(line["loss"]):
          raise FloatingPointError(f"the loss is not finite by step {step}; lower --learning_rate")
        if validates:
          line |= {f"validation_{name}": x for name, x in validate(current()).items()}
        log.write(step, line)
        bar.set_postfix(psnr=f"{line['psnr']:.1f} dB", refresh=False)
        bar.update(step - bar.n)
        if validates or must_stop:
          checkpoints.save(step, state)
        if must_stop and step < config.steps:
          raise InterruptedError(f"SIGTERM: saved step {step}; the same command continues")
  return current()


def _optimizer(config: VQTrainConfig, is_new: bool) -> optax.GradientTransformation:
  def rate(count: Any) -> Any:
    left = 1 - count / max(config.steps, 1)
    return config.learning_rate * jnp.minimum(
      (count + 1) / _WARM_UP_STEPS, jnp.minimum(1, 2 * left)
    )

  def axes(weights: Weights) -> dict[str, Any]:
    of_a_kernel = optax.contrib.MuonDimensionNumbers(reduction_axis=(1, 2, 3), output_axis=0)
    return jax.tree.map(lambda x: of_a_kernel if x.ndim == 4 else None, weights)

  muon = optax.contrib.muon(rate, muon_weight_dimension_numbers=axes)
  return muon if is_new else optax.adam(rate)


def _step(
  config: VQConfig,
  optimizer: optax.GradientTransformation,
  learns_codes: bool,
  state: Any,
  pixels: Float[Array, "B H W 3"],
  progress: float,
) -> tuple[TrainState, dict[str, Array]]:
  (moments, idle), codebook = state.optimizer, state.params[CODEBOOK]

  def loss_of(weights: Weights) -> tuple[Array, Any]:
    network = config.network(lambda name, _: weights[name])
    latents = network.latents(pixels)
    codes = nearest_codes(latents, codebook)
    drawn = network.pixels(latents + jax.lax.stop_gradient(codebook[codes] - latents))
    error = jnp.mean((drawn - pixels) ** 2)
    loss = error + _COMMITMENT * jnp.mean((latents - codebook[codes]) ** 2)
    return loss, (latents.reshape(codes.size, -1), codes.ravel(), error)

  (loss, (latents, codes, error)), gradients = jax.value_and_grad(loss_of, has_aux=True)(
    state.params
  )
  updates, moments = optimizer.update(gradients, moments, state.params)
  weights: Any = optax.apply_updates(state.params, updates)
  if learns_codes:
    codebook, idle = _followed(codebook, idle, latents, codes, progress)
  state = dataclasses.replace(
    state, params=weights | {CODEBOOK: codebook}, optimizer=(moments, idle)
  )
  return state, {"loss": loss, "psnr": 10 * jnp.log10(4 / error)}


def _followed(
  codebook: Float[Array, "K D"],
  idle: Float[Array, " K"],
  latents: Float[Array, "N D"],
  codes: Int[Array, " N"],
  progress: float,
) -> tuple[Array, Array]:
  """The codebook after a step, and how many latents have gone by since each code was chosen."""
  size, gaps = len(codebook), jnp.sum((latents - codebook[codes]) ** 2, axis=1)
  counts = jnp.bincount(codes, length=size)[:, None]
  pull = jax.ops.segment_sum(latents, codes, size) - counts * codebook
  codebook += jnp.minimum(1, 2 * (1 - progress)) * pull / (counts + _INERTIA)
  idle = jnp.where(counts[:, 0] > 0, 0, idle + len(codes))
  # A code is worth its distance from the nearest before it. Of two twins, only one may go.
  norms, order = jnp.sum(codebook**2, axis=1), jnp.arange(size)
  apart = norms[:, None] + norms - 2 * codebook @ codebook.T
  worth = jnp.min(apart, axis=1, where=order < order[:, None], initial=jnp.inf)
  worth = jnp.where(idle > _IDLE_LATENTS * size, -1, worth)
  count = min(_MOVES, len(codes), size)
  (lost, cheapest), (gained, farthest) = jax.lax.top_k(-worth, count), jax.lax.top_k(gaps, count)
  at = jnp.where(gained > -lost, cheapest, size)
  return codebook.at[at].set(latents[farthest], mode="drop"), idle.at[at].set(0, mode="drop")
