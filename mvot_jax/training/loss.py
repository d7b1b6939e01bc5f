"""MVoT's loss: cross-entropy plus the token discrepancy loss, L = L_C + L_D."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mvot_jax.data.rows import Batch
from mvot_jax.model import sharding
from mvot_jax.model.attention import TreeAttention
from mvot_jax.model.kernels import Kernel, by_size
from mvot_jax.model.transformer import Transformer
from mvot_jax.options import option
from mvot_jax.tokenizers.vocabulary import Vocabulary

_CHUNK_LOGITS = 2**25  # Of one row at a time: 512 positions of the 7B.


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
  image_logits: Float[Array, "... K"], codes: Int[Array, "..."], distances: Float[Array, "K K"]
) -> Float[Array, ""]:
  """Returns the expected distance from the true code (Equation 4), as a mean over tokens."""
  return jnp.mean(_expected_distance(image_logits, codes, distances))


class TokenScores(NamedTuple):
  surprise: Float[Array, "B T"]
  distance: Float[Array, "B T"]  # Meaningless where the target is not a code.
  is_right: Bool[Array, "B T"]


def batch_loss(
  transformer: Transformer,
  batch: Batch,
  distances: Float[Array, "K K"],
  vocabulary: Vocabulary,
  config: LossConfig,
  kernel: Kernel = by_size,
) -> tuple[Float[Array, ""], dict[str, Array]]:
  """Returns the loss of packed rows, and teacher-forced figures to log. Only leaves get logits."""
  batch = jax.tree.map(jnp.asarray, batch)
  attend = TreeAttention(batch.shape, batch.forks, batch.stem_lengths, kernel)
  hidden = transformer.hidden(batch.tokens, batch.positions, attend, skip=batch.shape.context)

  def score(hidden: Array, targets: Array) -> TokenScores:
    logits = sharding.constrain(transformer.logits(hidden), "batch", None, "vocab")
    return score_tokens(logits, targets, distances, vocabulary, config)

  scores = _in_chunks(score, hidden, batch.targets, max(1, _CHUNK_LOGITS // vocabulary.size))
  loss, figures = total_loss(scores, batch.targets, batch.weights, vocabulary, config)
  return loss, figures | _leaf_accuracies(scores.is_right, batch)


def score_tokens(
  logits: Float[Array, "B T V"],
  targets: Int[Array, "B T"],
  distances: Float[Array, "K K"],
  vocabulary: Vocabulary,
  config: LossConfig,
) -> TokenScores:
  surprise = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
  if config.label_smoothing:
    uniform = -jnp.mean(jax.nn.log_softmax(logits), axis=-1)
    surprise += config.label_smoothing * (uniform - surprise)
  codes = jnp.clip(targets - vocabulary.first_code, 0, vocabulary.num_codes - 1)
  distance = _expected_distance(logits[..., vocabulary.codes], codes, distances)
  return TokenScores(surprise, distance, logits.argmax(axis=-1) == targets)


def total_loss(
  scores: TokenScores,
  targets: Int[Array, "B T"],
  weights: Float[Array, "B T"],
  vocabulary: Vocabulary,
  config: LossConfig,
) -> tuple[Float[Array, ""], dict[str, Array]]:
  """Returns L_C + L_D (Equation 5) over the targets that have weight, and its two parts."""
  is_code = (targets >= vocabulary.codes.start) & (targets < vocabulary.codes.stop)
  cross_entropy = _weighted_mean(scores.surprise, weights)
  discrepancy = _weighted_mean(scores.distance, weights * is_code)
  if config.discrepancy_sum:
    frames = jnp.sum((targets == vocabulary.end_image) & (weights > 0))
    discrepancy *= jnp.sum(is_code & (weights > 0)) / jnp.maximum(frames, 1)
  loss = cross_entropy + config.discrepancy_weight * discrepancy
  return loss, {"loss": loss, "cross_entropy": cross_entropy, "discrepancy": discrepancy}


def _expected_distance(image_logits: Array, codes: Array, distances: Array) -> Array:
  return jnp.sum(jax.nn.softmax(image_logits.astype(jnp.float32)) * distances[codes], axis=-1)


def _in_chunks(
  score: Callable[[Array, Array], TokenScores], hidden: Array, targets: Array, size: int
) -> TokenScores:
  """Scores `size` positions at a time, and their logits again in the backward pass."""
  rows, length = targets.shape
  if length <= size:
    return score(hidden, targets)

  def chunks(x: Array) -> Array:
    padded = jnp.pad(x, [(0, 0), (0, -length % size), *[(0, 0)] * (x.ndim - 2)])
    return padded.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1)

  scores = jax.lax.map(jax.checkpoint(lambda pair: score(*pair)), (chunks(hidden), chunks(targets)))
  return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, -1)[:, :length], scores)


def _leaf_accuracies(is_right: Bool[Array, "B L"], batch: Batch) -> dict[str, Array]:
  """The shares of word leaves and of picture leaves that have every token right."""
  counted = jnp.asarray(batch.weights > 0).reshape(-1, batch.shape.leaves)
  wrong, words = counted & ~is_right.reshape(counted.shape), batch.shape.words
  return {
    name: _weighted_mean(~wrong[:, part].any(axis=1), counted[:, part].any(axis=1))
    for name, part in (("words_right", slice(words)), ("frames_right", slice(words, None)))
  }


def _weighted_mean(values: Array, weights: Array) -> Float[Array, ""]:
  total = jnp.sum(weights)
  return jnp.sum(values * weights) / jnp.where(total > 0, total, 1)
