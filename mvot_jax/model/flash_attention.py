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

OUTPUTS = "attention"  # Their name, for a policy of `jax.checkpoint`.
_MOST_TOKENS = 256  # In a tile.
_slice = functools.partial(jax.lax.dynamic_slice, allow_negative_indices=False)


class Tile(NamedTuple):
  """`size` tokens of a row. Those that it does not own belong to a neighbour."""

  row: Array
  start: Array
  size: int
  owns: Bool[Array, " T"]

  def of(self, x: Array, axis: int = 1) -> Array:
    shape = [1, *x.shape[1:axis], self.size, *x.shape[axis + 1 :]]
    return _slice(x, self._corner(x, axis), shape)[0]

  def add(self, x: Array, part: Array, axis: int = 1) -> Array:
    whole = (self.of(x, axis) + part.astype(x.dtype))[None]
    return jax.lax.dynamic_update_slice(
      x, whole, self._corner(x, axis), allow_negative_indices=False
    )

  def _corner(self, x: Array, axis: int) -> list[Any]:
    return [self.row, *[0] * (axis - 1), self.start, *[0] * (x.ndim - axis - 1)]


@dataclasses.dataclass(frozen=True)
class Tiling:
  """Tiles of one size. None owns tokens of two stretches, which would see different keys."""

  size: int
  edges: tuple[int, ...]

  @classmethod
  def of(cls, stretches: Sequence[int]) -> "Tiling":
    def cost(size: int) -> int:
      return sum(math.ceil(length / size) for length in stretches) * (size + 32)

    size = min(sum(stretches), min(range(_MOST_TOKENS, 0, -16), key=cost))
    ends = np.cumsum([0, *stretches]).tolist()
    starts = (at for start, end in itertools.pairwise(ends) for at in range(start, end, size))
    return cls(size, (*starts, ends[-1]))

  def __len__(self) -> int:
    return len(self.edges) - 1

  def tile(self, row: Array, number: Array) -> Tile:
    first, end = _slice(jnp.array(self.edges), [number], [2])
    start = jnp.minimum(first, self.edges[-1] - self.size)
    at = start + jnp.arange(self.size)
    return Tile(row, start, self.size, (at >= first) & (at < end))

  def any(self, x: Bool[Array, "B Q ..."]) -> Bool[Array, "B M ..."]:
    edges = np.array(self.edges)[:, None]
    return x[:, np.minimum(edges[:-1] + np.arange(self.size), edges[1:] - 1)].any(axis=2)


class Mask(Protocol):
  """A pytree that says which keys each query sees. Every query must see at least one."""

  def open_tiles(self, queries: Tiling, keys: Tiling) -> Bool[Array, "B M N"]: ...

  def within(self, queries: Tile, keys: Tile) -> Bool[Array, "T S"]: ...


class AnyMask(NamedTuple):
  sees: Bool[Array, "B Q K"]

  def open_tiles(self, queries: Tiling, keys: Tiling) -> Bool[Array, "B M N"]:
    return keys.any(queries.any(self.sees).mT).mT

  def within(self, queries: Tile, keys: Tile) -> Bool[Array, "T S"]:
    return _slice(self.sees, [keys.row, queries.start, keys.start], [1, queries.size, keys.size])[0]


class RangeMask(NamedTuple):
  """Each query sees R ranges of keys. It takes no memory for each pair."""

  starts: Int[Array, "B R Q"]
  stops: Int[Array, "B R Q"]

  def open_tiles(self, queries: Tiling, keys: Tiling) -> Bool[Array, "B M N"]:
    starts, stops, edges = self.starts[..., None], self.stops[..., None], np.array(keys.edges)
    return queries.any(jnp.any(jnp.maximum(starts, edges[:-1]) < jnp.minimum(stops, edges[1:]), 1))

  def within(self, queries: Tile, keys: Tile) -> Bool[Array, "T S"]:
    at = keys.start + jnp.arange(keys.size)
    ranges = zip(*(queries.of(x, 2)[..., None] for x in self), strict=True)
    return functools.reduce(jnp.logical_or, ((at >= start) & (at < stop) for start, stop in ranges))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend(queries: Tiling, keys: Tiling, q: Queries, k: Keys, v: Keys, mask: Mask) -> Queries:
  return _forward(queries, keys, q, k, v, mask)[0]


def _forward(
  queries: Tiling, keys: Tiling, q: Queries, k: Keys, v: Keys, mask: Mask
) -> tuple[Queries, Any]:
  device = hardware.current_profile()

  def add_queries(own: Tile, over_keys: Callable[..., Any], found: Any) -> Any:
    scaled = own.of(q).swapaxes(0, 1) * q.shape[-1] ** -0.5

    def add_keys(seen: Tile, sums: Any) -> Any:
      (peak, total, mixed), bias = sums, device.materialize(_bias(mask, own, seen))
      scores = _dot("htc,hsc->hts", scaled, seen.of(k).swapaxes(0, 1)) + bias
      new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
      weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
      mixed = fade * mixed + _dot("hts,hsc->htc", weights, seen.of(v).swapaxes(0, 1))
      return new_peak, fade * total + device.row_sums(weights), mixed

    zeros = jnp.zeros((*scaled.shape[:2], 1))
    peak, total, mixed = over_keys(add_keys, (zeros + MASKED / 2, zeros, jnp.zeros(scaled.shape)))
    total = jnp.where(own.owns[:, None], total, 1)
    log_total = own.owns * (peak + jnp.log(total))[..., 0]
    return own.add(found[0], (mixed / total).swapaxes(0, 1)), own.add(found[1], log_total, 2)

  is_open, (rows, length, heads, _) = mask.open_tiles(queries, keys), q.shape
  zeros = jnp.zeros(q.shape, v.dtype), jnp.zeros((rows, heads, length))
  found = _each_open_tile(is_open, queries, keys, add_queries, zeros)
  output, log_total = (checkpoint_name(x, OUTPUTS) for x in found)
  return output, (q, k, v, mask, is_open, output, log_total)


def _backward(queries: Tiling, keys: Tiling, saved: Any, d_output: Queries) -> tuple[Any, ...]:
  """Scores lie keys first, so that no product has a transposed left operand."""
  q, k, v, mask, is_open, output, log_total = saved
  device, scale = hardware.current_profile(), q.shape[-1] ** -0.5
  mean = device.row_sums(d_output.astype(jnp.float32) * output)[..., 0].mT

  def add_keys(own: Tile, over_queries: Callable[..., Any], found: Any) -> Any:
    scaled, values = own.of(k).swapaxes(0, 1) * scale, own.of(v).swapaxes(0, 1)
    columns = jax.lax.optimization_barrier(scaled.mT)

    def add_queries(seer: Tile, sums: Any) -> Any:
      asked, d_mixed = (seer.of(x).swapaxes(0, 1) for x in (q, d_output))
      scores = _dot("hsc,htc->hst", scaled, asked) + device.materialize(_bias(mask, seer, own).T)
      weights = jnp.exp(scores - seer.of(log_total, 2)[:, None])
      d_scores = weights * (_dot("hsc,htc->hst", values, d_mixed) - seer.of(mean, 2)[:, None])
      return (
        seer.add(sums[0], _dot("hcs,hst->hct", columns, d_scores), 3),
        sums[1] + _dot("hst,htc->hsc", d_scores, asked),
        sums[2] + _dot("hst,htc->hsc", weights, d_mixed),
      )

    d_q, d_k, d_v = over_queries(add_queries, (found[0], *[jnp.zeros(scaled.shape)] * 2))
    return d_q, own.add(found[1], scale * d_k.swapaxes(0, 1)), own.add(found[2], d_v.swapaxes(0, 1))

  zeros = jnp.zeros(jnp.moveaxis(q, 1, 3).shape), jnp.zeros_like(k), jnp.zeros_like(v)
  d_q, d_k, d_v = _each_open_tile(is_open.mT, keys, queries, add_keys, zeros)
  return jnp.moveaxis(d_q, 3, 1).astype(q.dtype), d_k, d_v, None


attend.defvjp(_forward, _backward)


def _each_open_tile(
  is_open: Bool[Array, "B M N"], outer: Tiling, inner: Tiling, visit: Callable[..., Any], found: Any
) -> Any:
  """Calls `visit(tile, loop, found)`, where `loop(add, sums)` runs over the tile's partners."""
  partners, counts = jnp.argsort(~is_open, axis=-1), is_open.sum(axis=-1)

  def one(index: Array, found: Any) -> Any:
    row, number = jnp.divmod(index, len(outer))
    own = partners[row, number]

    def loop(add: Callable[[Tile, Any], Any], sums: Any) -> Any:
      def step(nth: Array, sums: Any) -> Any:
        return add(inner.tile(row, own[nth]), sums)

      return jax.lax.fori_loop(0, counts[row, number], step, sums)

    return visit(outer.tile(row, number), loop, found)

  return jax.lax.fori_loop(0, counts.size, one, found)


def _bias(mask: Mask, queries: Tile, keys: Tile) -> Float[Array, "T S"]:
  sees = mask.within(queries, keys) & queries.owns[:, None] & keys.owns
  return jnp.where(sees, 0, MASKED)


def _dot(spec: str, a: Array, b: Array) -> Array:
  """Multiplies in the narrower of the two types, and adds up in float32."""
  narrow = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
  return jnp.einsum(spec, a.astype(narrow), b.astype(narrow), preferred_element_type=jnp.float32)
