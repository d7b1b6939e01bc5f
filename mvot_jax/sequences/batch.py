"""The `Batch` that a model takes: rows, padded to one shape, as arrays."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mvot_jax.episode import Episode
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.rows import Row, TreeShape, covering_shape, make_row
from mvot_jax.tokenizers.vocabulary import Vocabulary

Values = np.ndarray | Array
_LEAST_PACKED_STEP = 32  # Packed lengths are few, since each compiles once.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
  """A pytree of arrays, with a row for each episode. L counts the positions with a target.

  Attributes:
    targets: [B, L], the token that each position predicts.
    weights: [B, L], above 0 where the model chooses that token, and else 0.
    marker_weights: [B, L], above 0 on the markers round a generated frame, which sampling forces.
    episode_index: [B, L], the row of the episode that a position belongs to; -1 in padding
      rows.
    extras: The episodes' extras by name, each [B, L].
    target_vectors: [B, L, D], the vector that each position predicts. None with no `Latent`.
    vector_weights: [B, L], above 0 where that vector is a generated one.
    key: A random key for dropout, which a `Trainer` sets.
    packed_length: If above 0, the model reads the rows end to end, with room for so many tokens.
    opening: How many tokens all the rows start with. A packed batch has them only once.
    counts: Each term's count over a whole step, which a `Trainer` sets if the step has more rows.
  """

  shape: TreeShape = dataclasses.field(metadata={"static": True})
  tokens: Int[Values, "B N"]
  positions: Int[Values, "B N"]
  forks: Int[Values, "B R"]
  stem_lengths: Int[Values, "B R"]
  leaf_lengths: Int[Values, "B R"]
  targets: Int[Values, "B L"]
  weights: Float[Values, "B L"]
  marker_weights: Float[Values, "B L"]
  episode_index: Int[Values, "B L"]
  extras: Mapping[str, Float[Values, "B L"]] = dataclasses.field(default_factory=dict)
  vectors: Float[Values, "B M D"] | None = None
  target_vectors: Float[Values, "B L D"] | None = None
  vector_weights: Float[Values, "B L"] | None = None
  key: Array | None = None
  counts: Mapping[str, Array] | None = None
  packed_length: int = dataclasses.field(default=0, metadata={"static": True})
  opening: int = dataclasses.field(default=0, metadata={"static": True})

  def packed(self, opening: int) -> "Batch":
    """Returns this batch marked to be read with no padding, which gives the same results.

    All of its rows must start with the same `opening` tokens, of which none is latent.
    """
    batch = dataclasses.replace(self, opening=opening)
    count = int(batch.packed_tokens().sum())
    length = round_up(count, max(_LEAST_PACKED_STEP, 2 ** count.bit_length() // 16))
    return dataclasses.replace(batch, packed_length=length)

  def packed_tokens(self) -> Bool[Values, "B N"]:
    """Returns which tokens the packed sequence has."""
    xp, shape, rows = self.forks.__array_namespace__(), self.shape, len(self.forks)
    at = np.arange(shape.trunk)
    is_repeated = (np.arange(rows)[:, None] > 0) & (at < self.opening)
    trunks = (at < xp.maximum(self.forks.max(axis=1, keepdims=True), self.opening)) & ~is_repeated
    stems = np.arange(shape.stem) < self.stem_lengths[..., None]
    leaves = np.arange(shape.leaves) < self.leaf_lengths[..., None]
    return xp.concat([trunks, stems.reshape(rows, -1), leaves.reshape(rows, -1)], axis=1)


def pack(
  processor: Processor, episodes: Sequence[Episode], positions: int, count: int = 0
) -> Batch:
  """Returns a batch with a row for each episode, and empty rows up to `count`."""
  episodes = [] if isinstance(episodes, Episode) else list(episodes)
  if not episodes:
    raise ValueError("pack takes a list of one or more episodes")
  if invalid := [each for each in episodes if not isinstance(each, Episode)]:
    advice = "give model.episode(problem) or trace.episode"
    raise ValueError(f"expected episodes, but got a {type(invalid[0]).__name__}; {advice}")
  rows = [make_row(processor, episode, codes=processor.training_codes) for episode in episodes]
  return pack_rows(rows, [x.extras for x in episodes], processor.vocabulary, positions, count)


def pack_rows(
  rows: Sequence[Row],
  extras: Sequence[Mapping[str, np.ndarray]],
  vocabulary: Vocabulary,
  positions: int,
  count: int = 0,
) -> Batch:
  """Returns a batch of rows that are made already, each with its episode's extras."""
  for index, row in enumerate(rows):
    if (needed := row.count_positions()) > positions:
      raise ValueError(f"episode {index} needs {needed} positions; the model has {positions}")
  batch = pad(rows, bucket_shape(covering_shape([row.shape() for row in rows])), vocabulary, count)
  names = sorted({name for each in extras for name in each})
  return dataclasses.replace(
    batch, extras={name: _lay_out_extra(name, extras, batch) for name in names}
  )


def bucket_shape(shape: TreeShape) -> TreeShape:
  """Rounds each length of a shape up to one of few, since each shape compiles once."""
  return TreeShape(
    trunk=_bucket_length(shape.trunk, 32),
    branches=_bucket_length(shape.branches, 1),
    stem=round_up(shape.stem, 16),
    words=_bucket_length(shape.words, 8),
    frame=round_up(shape.frame, 16),
  )


def pad(rows: Sequence[Row], shape: TreeShape, vocabulary: Vocabulary, count: int = 0) -> Batch:
  """Pads each row to `shape`, and adds empty rows up to `count`."""
  count = max(count, len(rows))
  blank = vocabulary.pad
  trunks = np.full((count, shape.trunk), blank, np.int32)
  stems = np.full((count, shape.branches, shape.stem), blank, np.int32)
  leaves, targets = np.full((2, count, shape.branches, shape.leaves), blank, np.int32)
  weights = np.zeros(leaves.shape, np.float32)
  # Even an unused branch must attend to one token.
  forks = np.ones((count, shape.branches), np.int32)
  stem_lengths, leaf_lengths = np.zeros((2, *forks.shape), np.int32)
  for b, row in enumerate(rows):
    trunks[b, : len(row.trunk)] = row.trunk
    for r, branch in enumerate(row.branches):
      forks[b, r] = branch.fork
      stem_lengths[b, r] = len(branch.stem)
      stems[b, r, : len(branch.stem)] = branch.stem
      for start, leaf in ((0, branch.words), (shape.words, branch.frame)):
        if leaf.weights:
          leaf_lengths[b, r] = start + len(leaf.weights)
          at = b, r, slice(start, leaf_lengths[b, r])
          leaves[at], targets[at], weights[at] = leaf.inputs, leaf.tokens[1:], leaf.weights
  within_leaf = np.concatenate([np.arange(shape.words), np.arange(shape.frame)])

  def flatten(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([part.reshape(count, -1) for part in parts], axis=1)

  targets, weights = flatten(targets), flatten(weights)
  is_marker = vocabulary.is_marker(targets)
  is_vector = targets >= vocabulary.size
  indices = np.arange(count, dtype=np.int32)
  batch = Batch(
    shape=shape,
    tokens=flatten(trunks, stems, leaves),
    positions=flatten(
      np.broadcast_to(np.arange(shape.trunk), trunks.shape),
      forks[..., None] + np.arange(shape.stem),
      (forks + stem_lengths)[..., None] + within_leaf,
    ).astype(np.int32),
    forks=forks,
    stem_lengths=stem_lengths,
    leaf_lengths=leaf_lengths,
    targets=np.where(is_vector, blank, targets),
    weights=weights * ~(is_marker | is_vector),
    marker_weights=weights * is_marker,
    episode_index=np.where(indices < len(rows), indices, -1)[:, None] + np.zeros_like(targets),
  )
  if not any(row.vectors for row in rows):
    return batch
  vectors = _vector_tables(rows, count)
  predicted = vectors[indices[:, None], np.maximum(targets - vocabulary.size, 0)]
  predicted *= is_vector[..., None]
  return dataclasses.replace(
    batch, vectors=vectors, target_vectors=predicted, vector_weights=weights * is_vector
  )


def _vector_tables(rows: Sequence[Row], count: int) -> Float[np.ndarray, "B M D"]:
  """Returns each row's latent vectors, padded to one length and to `count` rows."""
  widths = {len(vector) for row in rows for vector in row.vectors}
  if len(widths) > 1:
    raise ValueError(f"latent vectors must all have one width; got {sorted(widths)}")
  length = _bucket_length(max(len(row.vectors) for row in rows), 8)
  tables = np.zeros((count, length, *widths), np.float32)
  for table, row in zip(tables, rows, strict=False):
    table[: len(row.vectors)] = row.vectors or 0
  return tables


def _lay_out_extra(
  name: str, extras: Sequence[Mapping[str, np.ndarray]], batch: Batch
) -> Float[np.ndarray, "B L"]:
  """Returns one of the episodes' extras, with each number at the target that it is for."""
  array = np.zeros(batch.weights.shape, np.float32)
  for index, own in enumerate(extras):
    if name not in own:
      raise ValueError(f"episode {index} lacks the extra {name!r}, which others have")
    values = own[name]
    is_sampled = batch.weights[index] > 0
    if values.shape not in ((), (is_sampled.sum(),)):
      raise ValueError(
        f"episode {index}: {name} must be one number, or one for each of its "
        f"{is_sampled.sum()} sampled tokens; got shape {values.shape}"
      )
    array[index, is_sampled if values.ndim else slice(None)] = values
  return array


def _bucket_length(length: int, minimum: int) -> int:
  """Rounds up to a power of two, or to halfway between two."""
  return round_up(max(length, minimum), max(minimum, 2 ** length.bit_length() // 4))


def round_up(value: int, multiple: int) -> int:
  """Returns the least multiple of `multiple` that is at least `value`."""
  return -(-value // multiple) * multiple


def double_until(needed: int, start: int) -> int:
  """Returns the first of `start`, `2 * start`, `4 * start`, ... that is at least `needed`."""
  return start << (max(needed - 1, 0) // start).bit_length()
