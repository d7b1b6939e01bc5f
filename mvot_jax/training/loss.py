"""MVoT's loss: cross-entropy plus the token discrepancy loss, L = L_C + L_D."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mvot_jax.model import sharding
from mvot_jax.model.attention import TreeAttention
from mvot_jax.model.chunks import summed_in_chunks
from mvot_jax.model.kernels import Kernel, by_size
from mvot_jax.model.transformer import Transformer
from mvot_jax.options import option
from mvot_jax.sequences.rows import Batch
from mvot_jax.tokenizers.vocabulary import Vocabulary

_CHUNK_LOGITS, _LEAST_CHUNK = 2**22, 512  # Of each row: logits, and positions.
_Shares = tuple[Float[Array, "B T"], Float[Array, "B T"]]  # Of each target in L_C, and in L_D.
Counts = dict[str, Float[Array, ""]]  # What the means of a batch are divided by.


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
  counts: Counts | None = None,
) -> tuple[Float[Array, ""], dict[str, Array]]:
  """Returns the loss of packed rows, and teacher-forced figures to log. Only leaves get logits.

  Given the mean `batch_counts` of several batches, their mean loss is that of one large batch.
  """
  batch = jax.tree.map(jnp.asarray, batch)
  counts = counts or batch_counts(batch, vocabulary)
  is_target = batch.weights.reshape(*batch.forks.shape, -1) > 0
  lengths = jnp.max(is_target * jnp.arange(1, batch.shape.leaves + 1), axis=-1)
  attend = TreeAttention(batch.shape, batch.forks, batch.stem_lengths, lengths, kernel)
  hidden = transformer.hidden(batch.tokens, batch.positions, attend, skip=batch.shape.context)
  graph, head = nnx.split(transformer.head())
  shares = _shares(batch.targets, batch.weights, counts, vocabulary, config)

  def part(head: nnx.State, hidden: Array, labels: tuple[Array, _Shares]) -> tuple[Array, Any]:
    logits = sharding.constrain(nnx.merge(graph, head)(hidden), "batch", None, "vocab")
    scores = score_tokens(logits, labels[0], distances, vocabulary, config)
    return _total(scores, labels[1], config)[0], scores

  size = max(_LEAST_CHUNK, _CHUNK_LOGITS // vocabulary.size)
  loss, scores = summed_in_chunks(part, head, hidden, (batch.targets, shares), size)
  _, figures = _total(scores, shares, config)
  return loss, figures | _leaf_accuracies(scores.is_right, batch, counts)


def batch_counts(batch: Batch, vocabulary: Vocabulary) -> Counts:
  words, pictures = _by_leaf(batch.weights > 0, batch)
  leaves = {"word_leaves": jnp.sum(words), "picture_leaves": jnp.sum(pictures)}
  return _target_counts(batch.targets, batch.weights, vocabulary) | leaves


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
  counts = _target_counts(targets, weights, vocabulary)
  return _total(scores, _shares(targets, weights, counts, vocabulary, config), config)


def _target_counts(targets: ArrayLike, weights: ArrayLike, vocabulary: Vocabulary) -> Counts:
  of_codes = _of_codes(targets, weights, vocabulary)
  return {
    "weight": jnp.sum(weights),
    "code_weight": jnp.sum(of_codes),
    "codes": jnp.sum(of_codes > 0),
    "frames": jnp.sum((targets == vocabulary.end_image) & jnp.greater(weights, 0)),
  }


def _of_codes(targets: ArrayLike, weights: ArrayLike, vocabulary: Vocabulary) -> Array:
  ids = jnp.asarray(targets)
  return ((ids >= vocabulary.codes.start) & (ids < vocabulary.codes.stop)) * weights


def _shares(
  targets: Array, weights: Array, counts: Counts, vocabulary: Vocabulary, config: LossConfig
) -> _Shares:
  of_codes = _divided(_of_codes(targets, weights, vocabulary), counts["code_weight"])
  if config.discrepancy_sum:
    of_codes *= _divided(counts["codes"], counts["frames"])
  return _divided(weights, counts["weight"]), of_codes


def _total(
  scores: TokenScores, shares: _Shares, config: LossConfig
) -> tuple[Float[Array, ""], dict[str, Array]]:
  cross_entropy = jnp.sum(scores.surprise * shares[0])
  discrepancy = jnp.sum(scores.distance * shares[1])
  loss = cross_entropy + config.discrepancy_weight * discrepancy
  return loss, {"loss": loss, "cross_entropy": cross_entropy, "discrepancy": discrepancy}


def _expected_distance(image_logits: Array, codes: Array, distances: Array) -> Array:
  return jnp.sum(jax.nn.softmax(image_logits.astype(jnp.float32)) * distances[codes], axis=-1)


def _leaf_accuracies(
  is_right: Bool[Array, "B L"], batch: Batch, counts: Counts
) -> dict[str, Array]:
  """The shares of word leaves and of picture leaves that have every token right."""
  counted, wrong = (_by_leaf(x & (batch.weights > 0), batch) for x in (True, ~is_right))
  words, pictures = (jnp.sum(a & ~b) for a, b in zip(counted, wrong, strict=True))
  found = {"words_right": _divided(words, counts["word_leaves"])}
  if batch.shape.picture:
    found["frames_right"] = _divided(pictures, counts["picture_leaves"])
  return found


def _by_leaf(marks: Bool[ArrayLike, "B L"], batch: Batch) -> tuple[Array, Array]:
  """Which word leaves, and which picture leaves, have a marked target."""
  leaves, words = jnp.reshape(marks, (-1, batch.shape.leaves)), batch.shape.words
  return leaves[:, :words].any(axis=1), leaves[:, words:].any(axis=1)


def _divided(values: Array, count: Array) -> Array:
  return values / jnp.where(count > 0, count, 1)
