"""Flash attention (Dao, 2023) in plain JAX, over only the tiles that the mask leaves open.

Shapes: B batch, H heads, C channels; Q queries in M tiles of T, and K keys in N tiles of S.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from mvot_jax.model import hardware
from mvot_jax.model.ops import MASKED

Queries = Float[Array, "B Q H C"]
Keys = Float[Array, "B K H C"]

OUTPUTS = "attention"  # The name by which a policy of `jax.checkpoint` can save the outputs.
_MAX_TILE = 256  # In tokens.
_slice = functools.partial(jax.lax.dynamic_slice, allow_negative_indices=False)


class Tile(NamedTuple):
  """A run of `size` tokens of a row. `is_owned` is False where it overlaps a neighbouring tile."""

  row: Array
  start: Array
  size: int
  is_owned: Bool[Array, " T"]

  def read(self, x: Array, axis: int = 1) -> Array:
    """Returns this tile of `x`, whose tokens lie along `axis`."""
    shape = [1, *x.shape[1:axis], self.size, *x.shape[axis + 1 :]]
    return _slice(x, self._corner(x, axis), shape)[0]

  def add_to(self, x: Array, part: Array, axis: int = 1) -> Array:
    """Returns `x` with `part` added to this tile of it."""
    whole = (self.read(x, axis) + part.astype(x.dtype))[None]
    return jax.lax.dynamic_update_slice(
      x, whole, self._corner(x, axis), allow_negative_indices=False
    )

  def _corner(self, x: Array, axis: int) -> list[Any]:
    """Returns the index in `x` of this tile's first element."""
    return [self.row, *[0] * (axis - 1), self.start, *[0] * (x.ndim - axis - 1)]


@dataclasses.dataclass(frozen=True)
class Tiling:
  """A row cut into tiles of one size. No tile owns tokens of two segments, whose keys differ."""

  size: int
  edges: tuple[int, ...]

  @classmethod
  def from_segments(cls, segments: Sequence[int], max_size: int = _MAX_TILE) -> "Tiling":
    """Returns the tiling that covers segments of these lengths with the least work."""

    def cost(size: int) -> int:
      return sum(math.ceil(length / size) for length in segments) * (size + 32)

    size = min(sum(segments), min(range(max_size, 0, -16), key=cost))
    ends = np.cumsum([0, *segments]).tolist()
    starts = (at for start, end in itertools.pairwise(ends) for at in range(start, end, size))
    return cls(size, (*starts, ends[-1]))

  def __len__(self) -> int:
    return len(self.edges) - 1

  def tile(self, row: Array, number: Array) -> Tile:
    """Returns the tile of this number in a row. The last one is moved back to fit."""
    first, end = _slice(jnp.array(self.edges), [number], [2])
    start = jnp.minimum(first, self.edges[-1] - self.size)
    at = start + jnp.arange(self.size)
    return Tile(row, start, self.size, (at >= first) & (at < end))

  def any_per_tile(self, x: Bool[Array, "B Q ..."]) -> Bool[Array, "B M ..."]:
    """Reduces the second axis from tokens to tiles, with a logical or."""
    edges = np.array(self.edges)[:, None]
    return x[:, np.minimum(edges[:-1] + np.arange(self.size), edges[1:] - 1)].any(axis=2)


class Mask(Protocol):
  """A pytree that says which keys each query sees. Every query must see at least one."""

  def open_tiles(self, queries: Tiling, keys: Tiling) -> Bool[Array, "B M N"]:
    """Returns the pairs of tiles in which some query sees some key."""

  def tile_mask(self, queries: Tile, keys: Tile) -> Bool[Array, "T S"]:
    """Returns the mask between a tile of queries and a tile of keys."""


class DenseMask(NamedTuple):
  """A mask with a boolean for each pair of a query and a key."""

  visible: Bool[Array, "B Q K"]

  def open_tiles(self, queries: Tiling, keys: Tiling) -> Bool[Array, "B M N"]:
    return keys.any_per_tile(queries.any_per_tile(self.visible).mT).mT

  def tile_mask(self, queries: Tile, keys: Tile) -> Bool[Array, "T S"]:
    return _slice(
      self.visible, [keys.row, queries.start, keys.start], [1, queries.size, keys.size]
    )[0]


class RangeMask(NamedTuple):
  """A mask in which each query sees R ranges of keys. It takes no memory for each pair."""

  starts: Int[Array, "B R Q"]
  stops: Int[Array, "B R Q"]

  def sees(self, keys: Int[Array, " K"]) -> Bool[Array, "B Q K"]:
    """Returns whether each query sees each of the keys at these indices."""
    return jnp.any((keys >= self.starts[..., None]) & (keys < self.stops[..., None]), axis=1)

  def open_tiles(self, queries: Tiling, keys: Tiling) -> Bool[Array, "B M N"]:
    starts, stops, edges = self.starts[..., None], self.stops[..., None], np.array(keys.edges)
    overlaps = jnp.maximum(starts, edges[:-1]) < jnp.minimum(stops, edges[1:])
    return queries.any_per_tile(jnp.any(overlaps, axis=1))

  def tile_mask(self, queries: Tile, keys: Tile) -> Bool[Array, "T S"]:
    at = keys.start + jnp.arange(keys.size)
    ranges = zip(*(queries.read(x, 2)[..., None] for x in self), strict=True)
    return functools.reduce(jnp.logical_or, ((at >= start) & (at < stop) for start, stop in ranges))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend(queries: Tiling, keys: Tiling, q: Queries, k: Keys, v: Keys, mask: Mask) -> Queries:
  """Returns attention under the mask, over the given tilings of the queries and the keys."""
  return _forward(queries, keys, q, k, v, mask)[0]


def _forward(
  queries: Tiling, keys: Tiling, q: Queries, k: Keys, v: Keys, mask: Mask
) -> tuple[Queries, Any]:
  """Returns the output by an online softmax, and the residuals for the backward pass."""
  profile = hardware.current_profile()

  def visit_queries(query_block: Tile, over_keys: Callable[..., Any], results: Any) -> Any:
    q_tile = query_block.read(q).swapaxes(0, 1) * q.shape[-1] ** -0.5

    def add_keys(key_block: Tile, carry: Any) -> Any:
      row_max, row_sum, acc = carry
      bias = profile.materialize(_tile_bias(mask, query_block, key_block))
      scores = _dot("htc,hsc->hts", q_tile, key_block.read(k).swapaxes(0, 1)) + bias
      new_max = jnp.maximum(row_max, scores.max(axis=-1, keepdims=True))
      weights, rescale = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
      acc = rescale * acc + _dot("hts,hsc->htc", weights, key_block.read(v).swapaxes(0, 1))
      return new_max, rescale * row_sum + profile.row_sums(weights), acc

    zeros = jnp.zeros((*q_tile.shape[:2], 1))
    initial = zeros + MASKED / 2, zeros, jnp.zeros(q_tile.shape)
    row_max, row_sum, acc = over_keys(add_keys, initial)
    row_sum = jnp.where(query_block.is_owned[:, None], row_sum, 1)
    tile_logsumexp = query_block.is_owned * (row_max + jnp.log(row_sum))[..., 0]
    out, logsumexp = results
    out = query_block.add_to(out, (acc / row_sum).swapaxes(0, 1))
    return out, query_block.add_to(logsumexp, tile_logsumexp, axis=2)

  is_open = mask.open_tiles(queries, keys)
  rows, length, heads, _ = q.shape
  zeros = jnp.zeros(q.shape, v.dtype), jnp.zeros((rows, heads, length))
  results = _loop_over_open_tiles(is_open, queries, keys, visit_queries, zeros)
  out, logsumexp = (checkpoint_name(x, OUTPUTS) for x in results)
  return out, (q, k, v, mask, is_open, out, logsumexp)


def _backward(queries: Tiling, keys: Tiling, residuals: Any, d_out: Queries) -> tuple[Any, ...]:
  """Returns the gradients of the queries, the keys and the values.

  The scores have the key axis first, so that no product has a transposed left operand.
  """
  q, k, v, mask, is_open, out, logsumexp = residuals
  profile, scale = hardware.current_profile(), q.shape[-1] ** -0.5
  delta = profile.row_sums(d_out.astype(jnp.float32) * out)[..., 0].mT

  def visit_keys(key_block: Tile, over_queries: Callable[..., Any], gradients: Any) -> Any:
    k_tile = key_block.read(k).swapaxes(0, 1) * scale
    v_tile = key_block.read(v).swapaxes(0, 1)
    k_transposed = jax.lax.optimization_barrier(k_tile.mT)

    def add_queries(query_block: Tile, carry: Any) -> Any:
      d_q, d_k_tile, d_v_tile = carry
      q_tile, d_out_tile = (query_block.read(x).swapaxes(0, 1) for x in (q, d_out))
      scores = _dot("hsc,htc->hst", k_tile, q_tile)
      scores += profile.materialize(_tile_bias(mask, query_block, key_block).T)
      weights = jnp.exp(scores - query_block.read(logsumexp, axis=2)[:, None])
      d_weights = _dot("hsc,htc->hst", v_tile, d_out_tile)
      d_scores = weights * (d_weights - query_block.read(delta, axis=2)[:, None])
      return (
        query_block.add_to(d_q, _dot("hcs,hst->hct", k_transposed, d_scores), axis=3),
        d_k_tile + _dot("hst,htc->hsc", d_scores, q_tile),
        d_v_tile + _dot("hst,htc->hsc", weights, d_out_tile),
      )

    d_q, d_k, d_v = gradients
    zeros = jnp.zeros(k_tile.shape)
    d_q, d_k_tile, d_v_tile = over_queries(add_queries, (d_q, zeros, zeros))
    d_k = key_block.add_to(d_k, scale * d_k_tile.swapaxes(0, 1))
    return d_q, d_k, key_block.add_to(d_v, d_v_tile.swapaxes(0, 1))

  zeros = jnp.zeros(jnp.moveaxis(q, 1, 3).shape), jnp.zeros_like(k), jnp.zeros_like(v)
  d_q, d_k, d_v = _loop_over_open_tiles(is_open.mT, keys, queries, visit_keys, zeros)
  return jnp.moveaxis(d_q, 3, 1).astype(q.dtype), d_k, d_v, None


attend.defvjp(_forward, _backward)


def _loop_over_open_tiles(
  is_open: Bool[Array, "B M N"],
  outer: Tiling,
  inner: Tiling,
  visit: Callable[..., Any],
  results: Any,
) -> Any:
  """Calls `visit(tile, loop, results)` for each outer tile.

  `loop(add, carry)` calls `add(inner tile, carry)` for each inner tile that is open to it.
  """
  inner_tiles, counts = jnp.argsort(~is_open, axis=-1), is_open.sum(axis=-1)

  def visit_tile(index: Array, results: Any) -> Any:
    row, number = jnp.divmod(index, len(outer))
    order = inner_tiles[row, number]

    def loop(add: Callable[[Tile, Any], Any], carry: Any) -> Any:
      def step(nth: Array, carry: Any) -> Any:
        return add(inner.tile(row, order[nth]), carry)

      return jax.lax.fori_loop(0, counts[row, number], step, carry)

    return visit(outer.tile(row, number), loop, results)

  return jax.lax.fori_loop(0, counts.size, visit_tile, results)


def _tile_bias(mask: Mask, queries: Tile, keys: Tile) -> Float[Array, "T S"]:
  visible = mask.tile_mask(queries, keys) & queries.is_owned[:, None] & keys.is_owned
  return jnp.where(visible, 0, MASKED)


def _dot(spec: str, a: Array, b: Array) -> Array:
  """Multiplies in the narrower of the two types, and adds up in float32."""
  narrow = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
  return jnp.einsum(spec, a.astype(narrow), b.astype(narrow), preferred_element_type=jnp.float32)
