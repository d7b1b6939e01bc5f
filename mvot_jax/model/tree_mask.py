"""Attention over a row that is a prefix tree, in which a token sees only its ancestors.

A row is a trunk, then each branch's stem, then each branch's two leaves; `sequences/rows.py` draws
it. `TreeMask._visible_ranges` alone says what a token sees. Every kernel's mask derives from it.

Shapes: B rows of N tokens, R branches; T queries and S keys of one branch.
"""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.flash_attention import RangeMask, Tiling
from mvot_jax.model.kernels import PORTABLE, Kernel, WithRanges
from mvot_jax.model.ops import Heads
from mvot_jax.sequences.rows import TreeShape

_Part = Literal["trunk", "stem", "leaves"]
_PARTS: tuple[_Part, ...] = ("trunk", "stem", "leaves")


@dataclasses.dataclass(frozen=True)
class TreeMask:
  """The keys that each token of a batch of prefix trees sees."""

  shape: TreeShape
  forks: Int[Array, "B R"]  # How much of the trunk each branch sees.
  stem_lengths: Int[Array, "B R"]
  leaf_lengths: Int[Array, "B R"]  # Up to the last token of either leaf.

  def _visible_ranges(self, part: _Part) -> list[tuple[Any, Any]]:
    """Returns the (start, stop) that a part's tokens see of the trunk, their stem and their leaves.

    Each counts from the start of the part that is seen, and broadcasts to [B, R, T]. Padding sees
    the first key alone, so that a kernel can skip the rest of its tiles.
    """
    index = jnp.arange(getattr(self.shape, part))
    if part == "trunk":
      return [(0, index + 1), (0, 0), (0, 0)]
    lengths = self.stem_lengths if part == "stem" else self.leaf_lengths
    is_token = index < lengths[..., None]
    in_trunk = 0, jnp.where(is_token, self.forks[..., None], 1)
    if part == "stem":
      return [in_trunk, (0, jnp.where(is_token, index + 1, 0)), (0, 0)]
    in_stem = 0, jnp.where(is_token, self.stem_lengths[..., None], 0)
    leaf_start = jnp.where(index < self.shape.words, 0, self.shape.words)
    return [in_trunk, in_stem, (leaf_start, jnp.where(is_token, index + 1, leaf_start))]

  def range_mask(self, queries: int) -> RangeMask:
    """Returns the three ranges of the whole row that each of its last `queries` tokens sees."""
    shape, rows = self.shape, len(self.forks)
    branch = np.arange(shape.branches)[:, None]
    branch_offsets = [0, shape.trunk + shape.stem * branch, shape.context + shape.leaves * branch]

    def edges(part: _Part) -> Int[Array, "B 6 N"]:
      offsets = [0, 0, 0] if part == "trunk" else branch_offsets
      size = rows, 1 if part == "trunk" else shape.branches, getattr(shape, part)
      ranges = zip(offsets, self._visible_ranges(part), strict=True)
      shifted = [jnp.broadcast_to(offset + x, size) for offset, pair in ranges for x in pair]
      return jnp.stack(shifted, axis=1).reshape(rows, 6, -1)

    all_edges = jnp.concatenate([edges(part) for part in _PARTS], axis=2)[..., -queries:]
    return RangeMask(starts=all_edges[:, ::2], stops=all_edges[:, 1::2])

  def branch_mask(self, part: Literal["stem", "leaves"]) -> Bool[Array, "B*R T S"]:
    """Returns a part's mask over the keys of its own branch, from the trunk up to that part."""
    masks = []
    for key_part, edges in zip(_PARTS, self._visible_ranges(part), strict=True):
      start, stop = (jnp.expand_dims(edge, -1) for edge in edges)
      keys = jnp.arange(getattr(self.shape, key_part))
      masks.append((keys >= start) & (keys < stop))
      if key_part == part:
        break
    return jax.lax.collapse(jnp.concatenate(masks, axis=-1), 0, 2)

  def dense_mask(self, indices: Int[Array, " T"]) -> Bool[Array, "B T T"]:
    """Returns the mask between the tokens at these indices of each row."""
    return RangeMask(*(x[..., indices] for x in self.range_mask(self.shape.length))).sees(indices)


@dataclasses.dataclass(frozen=True)
class TreeAttention(TreeMask):
  """A transformer's `attend` function under a tree mask, and under a model's window if given."""

  kernel: Kernel = PORTABLE
  window: tuple[TransformerConfig, Array] | None = None  # A config, and the row's positions.

  def __call__(self, layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
    shape = self.shape
    scores = shape.leaves * (shape.trunk + shape.stem + shape.leaves)
    if self.kernel.with_ranges and self.window is None and scores > self.kernel.dense_scores:
      return self._attend_in_place(self.kernel.with_ranges, q, k, v)
    return self._attend_by_branch(q, k, v)

  def _attend_in_place(self, attend: WithRanges, q: Heads, k: Heads, v: Heads) -> Heads:
    """Attends over tiles of the row in its stored order, so no branch needs a copy of the trunk."""
    shape = self.shape
    leaves = [shape.leaves] * shape.branches
    keys = Tiling.from_segments([shape.trunk, *[shape.stem] * shape.branches, *leaves])
    queries = Tiling.from_segments(leaves) if q.shape[1] < k.shape[1] else keys
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    return attend(queries, keys, q, k, v, self.range_mask(q.shape[1]))

  def _attend_by_branch(self, q: Heads, k: Heads, v: Heads) -> Heads:
    """Attends with the branches as a batch axis, so that no score spans two of them."""
    shape, rows = self.shape, q.shape[0]
    k_trunk, k_stem, k_leaves = self._split(k)
    v_trunk, v_stem, v_leaves = self._split(v)
    k_path, v_path = self._prepend_trunk(k_trunk, k_stem), self._prepend_trunk(v_trunk, v_stem)
    windows = self._window_masks()

    def attend(part: Literal["stem", "leaves"], q: Heads, k: Heads, v: Heads) -> Heads:
      mask = self.branch_mask(part)
      if part in windows:
        mask &= windows[part] | self._is_padding(part)  # Padding must keep its one key.
      return self.kernel(q, k, v, mask).reshape(rows, -1, *q.shape[2:])

    leaves = attend(
      "leaves",
      q[:, -shape.branches * shape.leaves :].reshape(-1, shape.leaves, *q.shape[2:]),
      jnp.concatenate([k_path, k_leaves], axis=1),
      jnp.concatenate([v_path, v_leaves], axis=1),
    )
    if q.shape[1] < k.shape[1]:  # The last layer has queries only for the leaves.
      return leaves
    q_trunk, q_stem, _ = self._split(q)
    stems = attend("stem", q_stem, k_path, v_path)
    trunk = self.kernel.causal(q_trunk, k_trunk, v_trunk, windows.get("trunk"))
    return jnp.concatenate([trunk, stems, leaves], axis=1)

  def _is_padding(self, part: Literal["stem", "leaves"]) -> Bool[Array, "B*R T 1"]:
    """Returns which tokens of a part lie past the end of their branch's own."""
    lengths = self.stem_lengths if part == "stem" else self.leaf_lengths
    return (jnp.arange(getattr(self.shape, part)) >= lengths.reshape(-1, 1))[..., None]

  def _window_masks(self) -> dict[_Part, Any]:
    """Returns each part's window over the keys of its branch. It is empty with no window."""
    if self.window is None:
      return {}
    config, positions = self.window
    trunk, stems, leaves = self._split(positions)
    path = self._prepend_trunk(trunk, stems)
    return {
      "trunk": config.window_mask(trunk, trunk),
      "stem": config.window_mask(stems, path),
      "leaves": config.window_mask(leaves, jnp.concatenate([path, leaves], axis=1)),
    }

  def _split(self, x: Array) -> list[Array]:
    """Splits rows into trunks, stems and leaves. The last two get a batch row for each branch."""
    trunk, stems, leaves = jnp.split(x, [self.shape.trunk, self.shape.context], axis=1)
    branches = x.shape[0] * self.shape.branches
    return [trunk, *(part.reshape(branches, -1, *x.shape[2:]) for part in (stems, leaves))]

  def _prepend_trunk(self, trunk: Array, stems: Array) -> Array:
    return jnp.concatenate([jnp.repeat(trunk, self.shape.branches, axis=0), stems], axis=1)


def tree_positions(
  config: TransformerConfig, tokens: Int[Array, "B N"], depths: Int[Array, "B N"], shape: TreeShape
) -> Array:
  """Returns the position that each token has in the sequence of its ancestors, given its depth."""
  if not config.has_window:
    return depths

  def split(x: Array) -> list[Array]:
    trunk, stems, leaves = jnp.split(x, [shape.trunk, shape.context])
    words, frames = jnp.split(leaves.reshape(shape.branches, -1), [shape.words], axis=1)
    return [trunk, stems.reshape(shape.branches, -1), words, frames]

  def row_positions(tokens: Array, depths: Array) -> Array:
    trunk, stems, words, frames = split(tokens)
    _, stem_depths, word_depths, frame_depths = split(depths)
    branch = jnp.arange(shape.branches)[:, None]
    # Each branch gets three causal sequences: up to its stem, and up to each of its leaves.
    stem_paths = jnp.tile(jnp.pad(trunk, (0, shape.stem + shape.leaves)), (shape.branches, 1))
    stem_paths = stem_paths.at[branch, stem_depths].set(stems)
    word_paths = stem_paths.at[branch, word_depths].set(words)
    frame_paths = stem_paths.at[branch, frame_depths].set(frames)
    on_stem, on_words, on_frame = config.positions(jnp.stack([stem_paths, word_paths, frame_paths]))
    stems = on_stem[branch, stem_depths]
    leaves = jnp.concatenate([on_words[branch, word_depths], on_frame[branch, frame_depths]], 1)
    branches = [jax.lax.collapse(x, 0, 2) for x in (stems, leaves)]
    return jnp.concatenate([config.positions(trunk), *branches])

  return jax.vmap(row_positions)(tokens, depths)
