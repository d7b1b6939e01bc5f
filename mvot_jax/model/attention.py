"""Who sees whom: plain causal attention, and trunk-and-branch rows."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mvot_jax.model import grid_positions, tiled
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.grid_positions import Coordinates, GridConfig
from mvot_jax.model.kernels import PORTABLE, Kernel, Mask, WithRanges
from mvot_jax.sequences.rows import TreeShape

Heads = Float[Array, "B T H C"]
# (layer, q, k, v) -> output. Where q is shorter than k, it holds the last tokens.
Attend = Callable[[int, Heads, Heads, Heads], Heads]


def causal(
  layer: int, q: Heads, k: Heads, v: Heads, kernel: Kernel = PORTABLE, sees: Mask | None = None
) -> Heads:
  mask = jnp.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], bool)[None]
  return _attend(kernel, q, k, v, mask if sees is None else mask & sees)


def in_sequence(
  tokens: Int[Array, "B S"], config: TransformerConfig, at: Int[Array, "B T"] | None = None
) -> tuple[Array, Mask | None]:
  """The positions of the tokens `at` these indices, and what a window leaves in their view."""
  at = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape) if at is None else at
  if not isinstance(config, GridConfig):
    return at, None
  keys = grid_positions.coordinates(tokens, config)
  queries = jnp.take_along_axis(keys, at[..., None], axis=1, mode="clip")
  return queries, grid_positions.sees(queries, keys, config)


def in_tree(
  tokens: Int[Array, "B N"], positions: Int[Array, "B N"], shape: TreeShape, config: GridConfig
) -> Coordinates:
  """Each token's coordinates, on the path from the start of the trunk to it."""

  def parts(x: Array) -> list[Array]:
    trunk, stems, leaves = jnp.split(x, [shape.trunk, shape.context])
    words, picture = jnp.split(leaves.reshape(shape.branches, -1), [shape.words], axis=1)
    return [trunk, stems.reshape(shape.branches, -1), words, picture]

  def of_row(tokens: Array, positions: Array) -> Array:
    (trunk, *ids), (_, *places) = parts(tokens), parts(positions)
    each, length = jnp.arange(shape.branches)[:, None], shape.stem + shape.leaves
    to_stem = jnp.tile(jnp.pad(trunk, (0, length)), (shape.branches, 1))
    to_stem = to_stem.at[each, places[0]].set(ids[0])
    paths = [
      to_stem,
      *(to_stem.at[each, at].set(x) for x, at in zip(ids[1:], places[1:], strict=True)),
    ]
    found = grid_positions.coordinates(jnp.stack(paths), config)
    stems, *leaves = (path[each, at] for path, at in zip(found, places, strict=True))
    branches = (x.reshape(-1, x.shape[-1]) for x in (stems, jnp.concatenate(leaves, axis=1)))
    return jnp.concatenate([grid_positions.coordinates(trunk, config), *branches])

  return jax.vmap(of_row)(tokens, positions)


@dataclasses.dataclass(frozen=True)
class TreeAttention:
  """A token sees its ancestors only."""

  shape: TreeShape
  forks: Int[Array, "B R"]  # How much of the trunk each branch sees.
  stem_lengths: Int[Array, "B R"]
  leaves_lengths: Int[Array, "B R"]  # Up to the last token of either leaf.
  kernel: Kernel = PORTABLE
  window: tuple[Coordinates, GridConfig] | None = None

  def __call__(self, layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
    shape = self.shape
    scores = shape.leaves * (shape.trunk + shape.stem + shape.leaves)
    if self.kernel.with_ranges and self.window is None and scores > self.kernel.dense_scores:
      return self._in_place(self.kernel.with_ranges, q, k, v)
    return self._by_branch(layer, q, k, v)

  def range_mask(self, queries: int) -> tiled.RangeMask:
    """Returns what each of the row's last `queries` tokens sees."""
    return tiled.RangeMask(*(x[:, -queries:].mT for x in self._ranges()))

  def _in_place(self, attend: WithRanges, q: Heads, k: Heads, v: Heads) -> Heads:
    """Tiles are read from the row as it lies, so the trunk is not copied for each branch."""
    shape = self.shape
    leaves = [shape.leaves] * shape.branches
    keys = tiled.Tiling.of([shape.trunk, *[shape.stem] * shape.branches, *leaves])
    queries = tiled.Tiling.of(leaves) if q.shape[1] < k.shape[1] else keys
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    return attend(queries, keys, q, k, v, self.range_mask(q.shape[1]))

  def _ranges(self) -> tuple[Int[Array, "B N 3"], Int[Array, "B N 3"]]:
    """The starts and stops of what each token sees: of the trunk, of its stem, and of its own."""
    shape, (rows, branches) = self.shape, self.forks.shape
    stems = shape.trunk + shape.stem * np.arange(branches)[:, None]
    leaves = shape.context + shape.leaves * np.arange(branches)[:, None]
    in_stem, in_leaves = np.arange(shape.stem), np.arange(shape.leaves)
    forks, stem_lengths = self.forks[..., None], self.stem_lengths[..., None]

    def laid_out(is_token: Any, *edges: Any) -> Array:
      found = jnp.stack(jnp.broadcast_arrays(*edges), axis=-1)
      # Padding sees the first key alone.
      return jnp.where(is_token[..., None], found, np.eye(6, dtype=int)[1]).reshape(rows, -1, 6)

    own = leaves + shape.words * (in_leaves >= shape.words), leaves + in_leaves + 1
    parts = [
      laid_out(np.ones((rows, 1), bool), 0, np.arange(shape.trunk) + 1, 0, 0, 0, 0),
      laid_out(in_stem < stem_lengths, 0, forks, stems, stems + in_stem + 1, 0, 0),
      laid_out(
        in_leaves < self.leaves_lengths[..., None], 0, forks, stems, stems + stem_lengths, *own
      ),
    ]
    edges = jnp.concatenate(parts, axis=1)
    return edges[..., ::2], edges[..., 1::2]

  def _by_branch(self, layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
    """Branches are a batch axis, so no score spans two of them."""
    shape, rows = self.shape, q.shape[0]
    (k_trunk, k_stem, k_leaf), (v_trunk, v_stem, v_leaf) = self._split(k), self._split(v)
    k_path, v_path = self._under_trunk(k_trunk, k_stem), self._under_trunk(v_trunk, v_stem)
    sees_trunk = jnp.arange(shape.trunk) < self.forks.reshape(-1, 1, 1)
    sees_stem = jnp.arange(shape.stem) < self.stem_lengths.reshape(-1, 1, 1)
    is_picture = np.arange(shape.leaves) >= shape.words
    sees_leaf = np.tri(shape.leaves, dtype=bool) & (is_picture[:, None] == is_picture)
    near_trunk, near_stem, near_leaf = self._windows()

    def along_branches(
      q: Heads, k: Heads, v: Heads, lengths: Array, near: Mask | None, *masks: Mask
    ) -> Heads:
      parts = [jnp.broadcast_to(part, (*q.shape[:2], part.shape[-1])) for part in masks]
      sees = jnp.concatenate(parts, axis=-1) & (True if near is None else near)
      # Padding sees the first key alone, so that a kernel can skip the rest of its tiles.
      is_token = jnp.arange(q.shape[1])[:, None] < lengths.reshape(-1, 1, 1)
      mask = jnp.where(is_token, sees, jnp.arange(k.shape[1]) == 0)
      return _attend(self.kernel, q, k, v, mask).reshape(rows, -1, *q.shape[2:])

    leaves = along_branches(
      q[:, -shape.branches * shape.leaves :].reshape(-1, shape.leaves, *q.shape[2:]),
      jnp.concatenate([k_path, k_leaf], axis=1),
      jnp.concatenate([v_path, v_leaf], axis=1),
      self.leaves_lengths,
      near_leaf,
      sees_trunk,
      sees_stem,
      sees_leaf,
    )
    if q.shape[1] < k.shape[1]:
      return leaves
    q_trunk, q_stem, _ = self._split(q)
    within_stem = np.tri(shape.stem, dtype=bool)
    stems = along_branches(
      q_stem, k_path, v_path, self.stem_lengths, near_stem, sees_trunk, within_stem
    )
    trunk = causal(layer, q_trunk, k_trunk, v_trunk, self.kernel, near_trunk)
    return jnp.concatenate([trunk, stems, leaves], axis=1)

  def _windows(self) -> Sequence[Mask | None]:
    """What the window leaves in view of the trunk, of the stems and of the leaves."""
    if self.window is None:
      return None, None, None
    trunk, stems, leaves = queries = self._split(self.window[0])
    path = self._under_trunk(trunk, stems)
    keys = trunk, path, jnp.concatenate([path, leaves], axis=1)
    return [grid_positions.sees(q, k, self.window[1]) for q, k in zip(queries, keys, strict=True)]

  def _split(self, x: Heads) -> tuple[Heads, Heads, Heads]:
    trunk, stems, leaves = jnp.split(x, [self.shape.trunk, self.shape.context], axis=1)
    branches = x.shape[0] * self.shape.branches
    return trunk, *(part.reshape(branches, -1, *x.shape[2:]) for part in (stems, leaves))  # type: ignore[return-value]

  def _under_trunk(self, trunk: Heads, stems: Heads) -> Heads:
    return jnp.concatenate([jnp.repeat(trunk, self.shape.branches, axis=0), stems], axis=1)


def _attend(kernel: Kernel, q: Heads, k: Heads, v: Heads, mask: Mask) -> Heads:
  k, v = (jnp.repeat(x.swapaxes(1, 2), q.shape[2] // x.shape[2], axis=1) for x in (k, v))
  return kernel(q.swapaxes(1, 2), k, v, mask).swapaxes(1, 2)
