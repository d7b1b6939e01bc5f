"""MVoT's loss: cross-entropy plus the token discrepancy loss, L = L_C + L_D."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mvot_jax.data.rows import Batch
from mvot_jax.model import sharding
from mvot_jax.model.attention import TreeAttention
from mvot_jax.model.kernels import Kernel, by_size
from mvot_jax.model.transformer import Transformer
from mvot_jax.options import option
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.training.chunks import summed_in_chunks

_CHUNK_LOGITS, _LEAST_CHUNK = 2**22, 512  # Of each row: logits, and positions.
_Shares = tuple[Float[Array, "B T"], Float[Array, "B T"]]  # Of each target in L_C, and in L_D.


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
  is_target = batch.weights.reshape(*batch.forks.shape, -1) > 0
  lengths = jnp.max(is_target * jnp.arange(1, batch.shape.leaves + 1), axis=-1)
  attend = TreeAttention(batch.shape, batch.forks, batch.stem_lengths, lengths, kernel)
  hidden = transformer.hidden(batch.tokens, batch.positions, attend, skip=batch.shape.context)
  graph, head = nnx.split(transformer.head())
  shares = _shares(batch.targets, batch.weights, vocabulary, config)

  def part(head: nnx.State, hidden: Array, labels: tuple[Array, _Shares]) -> tuple[Array, Any]:
    logits = sharding.constrain(nnx.merge(graph, head)(hidden), "batch", None, "vocab")
    scores = score_tokens(logits, labels[0], distances, vocabulary, config)
    return _total(scores, labels[1], config)[0], scores

  size = max(_LEAST_CHUNK, _CHUNK_LOGITS // vocabulary.size)
  loss, scores = summed_in_chunks(part, head, hidden, (batch.targets, shares), size)
  _, figures = total_loss(scores, batch.targets, batch.weights, vocabulary, config)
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
  return _total(scores, _shares(targets, weights, vocabulary, config), config)


def _shares(targets: Array, weights: Array, vocabulary: Vocabulary, config: LossConfig) -> _Shares:
  is_code = (targets >= vocabulary.codes.start) & (targets < vocabulary.codes.stop)
  of_codes = _normalized(weights * is_code)
  if config.discrepancy_sum:
    frames = jnp.sum((targets == vocabulary.end_image) & (weights > 0))
    of_codes *= jnp.sum(is_code & (weights > 0)) / jnp.maximum(frames, 1)
  return _normalized(weights), of_codes


def _total(
  scores: TokenScores, shares: _Shares, config: LossConfig
) -> tuple[Float[Array, ""], dict[str, Array]]:
  cross_entropy = jnp.sum(scores.surprise * shares[0])
  discrepancy = jnp.sum(scores.distance * shares[1])
  loss = cross_entropy + config.discrepancy_weight * discrepancy
  return loss, {"loss": loss, "cross_entropy": cross_entropy, "discrepancy": discrepancy}


def _expected_distance(image_logits: Array, codes: Array, distances: Array) -> Array:
  return jnp.sum(jax.nn.softmax(image_logits.astype(jnp.float32)) * distances[codes], axis=-1)


def _leaf_accuracies(is_right: Bool[Array, "B L"], batch: Batch) -> dict[str, Array]:
  """The shares of word leaves and of picture leaves that have every token right."""
  counted = jnp.asarray(batch.weights > 0).reshape(-1, batch.shape.leaves)
  wrong, words = counted & ~is_right.reshape(counted.shape), batch.shape.words
  return {
    name: jnp.sum(~wrong[:, part].any(axis=1) * _normalized(counted[:, part].any(axis=1)))
    for name, part in (("words_right", slice(words)), ("frames_right", slice(words, None)))
    if name == "words_right" or batch.shape.picture
  }


def _normalized(weights: Array) -> Array:
  total = jnp.sum(weights)
  return weights / jnp.where(total > 0, total, 1)
