"""MVoT's loss: cross-entropy plus the token discrepancy loss, L = L_C + L_D."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from mvot_jax.data.rows import Batch
from mvot_jax.model.attention import TreeAttention
from mvot_jax.model.transformer import Transformer
from mvot_jax.options import option
from mvot_jax.tokenizers.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossConfig:
  discrepancy_weight: float = option(1.0, "Weight of the token discrepancy loss.", at_least=0)
  discrepancy_sum: bool = option(False, "Sum that loss over a frame, as the paper writes it.")
  euclidean: bool = option(False, "Use the released code's unsquared distance in it, not the MSE.")
  label_smoothing: float = option(
    0.0, "Of the cross-entropy; 0.1 in the released code.", at_least=0
  )


@functools.partial(jax.jit, static_argnames="euclidean")
def codebook_distances(
  codebook: Float[ArrayLike, "K D"], euclidean: bool = False
) -> Float[Array, "K K"]:
  """Returns the mean squared error between each pair of codes (Equation 3), or their distance."""
  rows = jnp.asarray(codebook, jnp.float32)
  rows = rows - rows.mean(axis=0)  # A common offset would drown small distances in rounding.
  norms = jnp.sum(rows**2, axis=1)
  squared = norms[:, None] + norms - 2 * jnp.matmul(rows, rows.T, precision="highest")
  squared = jnp.where(jnp.eye(len(rows), dtype=bool), 0, jnp.maximum(squared, 0))
  return jnp.sqrt(squared) if euclidean else squared / rows.shape[1]


@jax.jit
def token_discrepancy_loss(
  image_logits: Float[Array, "... K"],
  codes: Int[Array, "..."],
  distances: Float[Array, "K K"],
  weights: Float[Array, "..."] | None = None,
) -> Float[Array, ""]:
  """Returns the expected distance from the true code (Equation 4), as a mean over tokens."""
  probabilities = jax.nn.softmax(image_logits.astype(jnp.float32))
  expected = jnp.sum(probabilities * distances[codes], axis=-1)
  return jnp.mean(expected) if weights is None else _weighted_mean(expected, weights)


def batch_loss(
  transformer: Transformer,
  batch: Batch,
  distances: Float[Array, "K K"],
  vocabulary: Vocabulary,
  config: LossConfig,
) -> tuple[Float[Array, ""], dict[str, Array]]:
  """Returns the loss of packed rows, and teacher-forced figures to log."""
  batch = jax.tree.map(jnp.asarray, batch)
  attend = TreeAttention(batch.shape, batch.forks, batch.stem_lengths)
  hidden = transformer.hidden(batch.tokens, batch.positions, attend, skip=batch.shape.context)
  logits = transformer.logits(hidden)
  loss, figures = token_loss(logits, batch.targets, batch.weights, distances, vocabulary, config)
  return loss, figures | _leaf_accuracies(logits, batch)


def token_loss(
  logits: Float[Array, "B T V"],
  targets: Int[Array, "B T"],
  weights: Float[Array, "B T"],
  distances: Float[Array, "K K"],
  vocabulary: Vocabulary,
  config: LossConfig,
) -> tuple[Float[Array, ""], dict[str, Array]]:
  """Returns L_C + L_D (Equation 5) over the targets that have weight, and its two parts."""
  surprise = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
  if config.label_smoothing:
    uniform = -jnp.mean(jax.nn.log_softmax(logits), axis=-1)
    surprise += config.label_smoothing * (uniform - surprise)
  cross_entropy = _weighted_mean(surprise, weights)

  codes = targets - vocabulary.first_code
  is_code = (codes >= 0) & (codes < vocabulary.num_codes)
  discrepancy = token_discrepancy_loss(
    logits[..., vocabulary.codes], jnp.where(is_code, codes, 0), distances, weights * is_code
  )
  if config.discrepancy_sum:
    frames = jnp.sum((targets == vocabulary.end_image) & (weights > 0))
    discrepancy *= jnp.sum(is_code & (weights > 0)) / jnp.maximum(frames, 1)
  loss = cross_entropy + config.discrepancy_weight * discrepancy
  return loss, {"loss": loss, "cross_entropy": cross_entropy, "discrepancy": discrepancy}


def _leaf_accuracies(logits: Float[Array, "B L V"], batch: Batch) -> dict[str, Array]:
  """The shares of word leaves and of picture leaves that have every token right."""
  counted = jnp.asarray(batch.weights > 0).reshape(-1, batch.shape.leaves)
  wrong = counted & (logits.argmax(axis=-1) != batch.targets).reshape(counted.shape)
  words = batch.shape.words
  return {
    name: _weighted_mean(~wrong[:, part].any(axis=1), counted[:, part].any(axis=1))
    for name, part in (("words_right", slice(words)), ("frames_right", slice(words, None)))
  }


def _weighted_mean(values: Array, weights: Array) -> Float[Array, ""]:
  total = jnp.sum(weights)
  return jnp.sum(values * weights) / jnp.where(total > 0, total, 1)
