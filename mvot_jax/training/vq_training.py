"""Training a VQ tokenizer to reconstruct images (van den Oord et al., 2017).

The loss is the squared error of the pixels, with no adversarial or perceptual term. A new codebook
follows the means of its latents, and codes that are idle or nearly alike move to the latents
with the largest errors. So a rare patch gets a code of its own.
"""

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
from mvot_jax.training.checkpoints import TrainState
from mvot_jax.training.config import LoopConfig
from mvot_jax.training.loop import Line, Loop
from mvot_jax.training.provenance import CHECKPOINTS
from mvot_jax.training.stepper import Metrics

_COMMITMENT = 0.02
_INERTIA = 4  # A code moves halfway to the mean of its latents, if a batch has this many.
_IDLE_LATENTS = 300  # A code may move once this many latents per code have all chosen others.
_MOVES = 32  # The most codes that move in a step.
_WARM_UP_STEPS = 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class NewVQConfig(Options):
  """The sizes of a new VQ tokenizer."""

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
  """The settings for training or tuning a VQ tokenizer."""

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
  """Returns a tokenizer with random weights, which letterboxes images to `shape`."""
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
  sample_batch: Callable[[np.random.Generator, int], UInt8[np.ndarray, "B H W 3"]],
  validate: Callable[[FrameCodec], dict[str, float]],
  config: VQTrainConfig,
  out: epath.Path,
) -> FrameCodec:
  """Trains or resumes, and returns the last step's tokenizer.

  Unless `is_new`, the codebook stays frozen, so that a model trained on its codes can still use the
  tuned tokenizer.
  """
  start = vqgan_of(codec)
  mesh = sharding.make_mesh(sharding.data_parallel(config.batch_size))
  optimizer = _make_optimizer(config, is_new)
  train_step = jax.jit(functools.partial(_train_step, start.config, optimizer, is_new))
  intervals = LoopConfig(log_every=config.log_every, save_every=config.save_every)
  loop = Loop(_first_state(start, optimizer, mesh), intervals, out, CHECKPOINTS)

  def current_codec() -> FrameCodec:
    tensors = jax.device_get(loop.state.params)
    return dataclasses.replace(codec, quantizer=VQGAN(start.config, tensors, start.recipe))

  def update(steps_done: int) -> tuple[TrainState, Metrics]:
    step = steps_done + 1
    images = sample_batch(np.random.default_rng([config.seed, step]), config.batch_size)
    pixels = sharding.put(to_pixels(images, start.recipe), mesh, "batch")
    jax.block_until_ready(loop.state)  # The host may run only one batch ahead of the devices.
    return train_step(loop.state, pixels, step / config.steps)

  def complete_line(line: Line, validates: bool) -> Line:
    if not math.isfinite(line["loss"]):
      raise FloatingPointError(
        f"the loss is not finite by step {loop.steps_done}; lower --learning_rate"
      )
    if validates:
      line |= {f"validation_{name}": x for name, x in validate(current_codec()).items()}
    return line

  loop.run(config.steps, update, complete_line, lambda line: {"psnr": f"{line['psnr']:.1f} dB"})
  return current_codec()


def _first_state(
  start: VQGAN, optimizer: optax.GradientTransformation, mesh: jax.sharding.Mesh
) -> TrainState:
  """Returns the state at step 0. Beside the optimizer's own it has each code's idle count."""
  weights: Any = dict(start.weights)
  idle = np.full(len(start.codebook), np.inf, np.float32)
  unused: Any = np.zeros((), np.float32)  # The result is the last step, and not the best.
  state = TrainState(
    params=weights, optimizer=(optimizer.init(weights), idle), best_params=unused, best_loss=unused
  )
  return jax.tree.map(lambda x: sharding.put(np.asarray(x), mesh), state)


def _make_optimizer(config: VQTrainConfig, is_new: bool) -> optax.GradientTransformation:
  """Returns Muon for a new tokenizer, and Adam for one that is tuned."""

  def rate(count: Any) -> Any:
    warm_up = (count + 1) / _WARM_UP_STEPS
    decay = jnp.minimum(1, 2 * (1 - count / max(config.steps, 1)))
    return config.learning_rate * jnp.minimum(warm_up, decay)

  def axes(weights: Weights) -> dict[str, Any]:
    kernel_axes = optax.contrib.MuonDimensionNumbers(reduction_axis=(1, 2, 3), output_axis=0)
    return jax.tree.map(lambda x: kernel_axes if x.ndim == 4 else None, weights)

  if is_new:
    return optax.contrib.muon(rate, muon_weight_dimension_numbers=axes)
  return optax.adam(rate)


def _train_step(
  config: VQConfig,
  optimizer: optax.GradientTransformation,
  learns_codes: bool,
  state: Any,
  pixels: Float[Array, "B H W 3"],
  progress: float,
) -> tuple[TrainState, Metrics]:
  """Returns the state after one batch, and its metrics. `progress` runs from 0 to 1."""
  moments, idle = state.optimizer
  codebook = state.params[CODEBOOK]

  def compute_loss(weights: Weights) -> tuple[Array, Any]:
    network = config.network(lambda name, _: weights[name])
    latents = network.latents(pixels)
    codes = nearest_codes(latents, codebook)
    decoded = network.pixels(latents + jax.lax.stop_gradient(codebook[codes] - latents))
    error = jnp.mean((decoded - pixels) ** 2)
    loss = error + _COMMITMENT * jnp.mean((latents - codebook[codes]) ** 2)
    return loss, (latents.reshape(codes.size, -1), codes.ravel(), error)

  loss_and_gradients = jax.value_and_grad(compute_loss, has_aux=True)
  (loss, (latents, codes, error)), gradients = loss_and_gradients(state.params)
  updates, moments = optimizer.update(gradients, moments, state.params)
  weights: Any = optax.apply_updates(state.params, updates)
  if learns_codes:
    codebook, idle = _update_codebook(codebook, idle, latents, codes, progress)
  weights = weights | {CODEBOOK: codebook}
  state = dataclasses.replace(state, params=weights, optimizer=(moments, idle))
  return state, {"loss": loss, "psnr": 10 * jnp.log10(4 / error)}


def _update_codebook(
  codebook: Float[Array, "K D"],
  idle: Float[Array, " K"],
  latents: Float[Array, "N D"],
  codes: Int[Array, " N"],
  progress: float,
) -> tuple[Array, Array]:
  """Returns the new codebook, and how many latents have gone by since each code was chosen."""
  size = len(codebook)
  errors = jnp.sum((latents - codebook[codes]) ** 2, axis=1)
  counts = jnp.bincount(codes, length=size)[:, None]
  pull = jax.ops.segment_sum(latents, codes, size) - counts * codebook
  codebook += jnp.minimum(1, 2 * (1 - progress)) * pull / (counts + _INERTIA)
  idle = jnp.where(counts[:, 0] > 0, 0, idle + len(codes))
  # A code's worth is its squared distance to the nearest earlier code, so that only one of two
  # near-duplicates may move.
  norms, order = jnp.sum(codebook**2, axis=1), jnp.arange(size)
  distances = norms[:, None] + norms - 2 * codebook @ codebook.T
  worth = jnp.min(distances, axis=1, where=order < order[:, None], initial=jnp.inf)
  worth = jnp.where(idle > _IDLE_LATENTS * size, -1, worth)
  # The cheapest codes move to the latents with the largest errors, where that gains anything.
  count = min(_MOVES, len(codes), size)
  negated_worth, cheapest = jax.lax.top_k(-worth, count)
  gains, farthest = jax.lax.top_k(errors, count)
  moved = jnp.where(gains > -negated_worth, cheapest, size)  # The index `size` is dropped.
  return codebook.at[moved].set(latents[farthest], mode="drop"), idle.at[moved].set(0, mode="drop")
