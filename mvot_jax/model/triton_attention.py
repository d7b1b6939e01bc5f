"""Flash attention (Dao, 2023) as Pallas kernels for NVIDIA GPUs, over only the open tiles.

Each query sees a few ranges of keys, and no mask is stored. A program of the grid owns one tile of
one head, and loops over a list of its partners: first those that it sees whole, which need no mask,
and then those that it sees in part.

Shapes: B batch, H heads, C channels, R ranges; Q queries in M tiles, and K keys in N tiles.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from etils import epy
from jaxtyping import Array, Bool, Float, Int

from mvot_jax.model.ops import MASKED

with epy.lazy_imports():  # They take half a second, and a CPU never needs them.
  from jax.experimental import pallas as pl
  from jax.experimental.pallas import triton

Queries = Float[Array, "B Q H C"]
Keys = Float[Array, "B K H C"]
Edges = Int[Array, "B R Q"]

TILE = 64  # Tokens. With heads of 128 channels, larger tiles outgrow an L4's shared memory.
_LEAST_TILE = 16  # Triton multiplies nothing smaller.
_SPLITS = 8
_HEAD_SIZES = (16, 32, 64, 128)


class _Partners(NamedTuple):
  order: Int[Array, "B M N"]  # The whole tiles, the partial ones, and then the closed ones.
  counts: Int[Array, "B M 2"]  # Where the whole ones end, and where the partial ones do.


def takes(q: Queries) -> bool:
  """Returns whether the kernels can run on these queries."""
  return q.dtype == jnp.bfloat16 and q.shape[-1] in _HEAD_SIZES


def attend(
  q: Queries, k: Keys, v: Keys, starts: Edges, stops: Edges, interpret: bool = False
) -> Queries:
  """Returns attention of each query over its ranges of keys, of which it must see at least one."""
  padded = (_padded(x, TILE) for x in (q, k, v))
  return _attend(*padded, *_padded_ranges(starts, stops, TILE), interpret)[:, : q.shape[1]]


@functools.partial(jax.jit, static_argnames="interpret")  # Each layer would trace it again.
def attend_to_cache(
  q: Queries,
  keys: Float[Array, "B G K C"],
  values: Float[Array, "B G K C"],
  positions: Int[Array, "B Q"],
  interpret: bool = False,
) -> Queries:
  """Returns attention of each query over the slots up to its position. It has no gradient.

  One tile of queries would leave most of a GPU idle, so several programs then share its keys, as
  in Flash-Decoding (Dao et al., 2023).
  """
  tile, splits = (_LEAST_TILE, _SPLITS) if q.shape[1] <= _LEAST_TILE else (TILE, 1)
  rows, groups, slots, channels = keys.shape
  sharers = q.shape[2] // groups
  spec = pl.BlockSpec(
    (None, None, slots, channels), lambda _, head, row: (row, jax.lax.div(head, sharers), 0, 0)
  )
  # Each split gets the queries again, as a tile of its own.
  queries = jnp.tile(_padded(q, tile), (1, splits, 1, 1))
  stops = positions[:, None] + 1
  starts, stops = (jnp.tile(x, splits) for x in _padded_ranges(stops * 0, stops, tile))
  # A row's open tiles are its first ones, so they need no sorting.
  ends = stops.reshape(rows, -1, tile)
  whole, opened = ends.min(axis=-1) // TILE, -(-ends.max(axis=-1) // TILE)
  share = -(-opened // splits)
  first = share * (jnp.arange(ends.shape[1]) % splits)
  counts = jnp.stack([jnp.clip(x - first, 0, share) for x in (whole, opened)], axis=-1)
  partners = _Partners(first[..., None] + jnp.arange(slots // TILE), counts)
  output, logs = _forward(queries, keys, values, spec, (starts, stops), partners, tile, interpret)
  if splits > 1:
    weights = jax.nn.softmax(logs.mT.reshape(rows, splits, tile, -1, 1), axis=1)
    output = jnp.sum(weights * output.reshape(rows, splits, tile, -1, channels), axis=1)
  return output[:, : q.shape[1]].astype(q.dtype)


def _padded(x: Array, tile: int) -> Array:
  return jnp.pad(x, [(0, 0), (0, -x.shape[1] % tile), (0, 0), (0, 0)])


def _padded_ranges(starts: Edges, stops: Edges, tile: int) -> tuple[Edges, Edges]:
  """An added query repeats the last one's view. With none it would divide by zero."""
  more = [(0, 0), (0, 0), (0, -starts.shape[2] % tile)]
  return jnp.pad(starts, more, "edge"), jnp.pad(stops, more, "edge")


def _tiles(
  starts: Edges, stops: Edges, keys: int
) -> tuple[Bool[Array, "B M N"], Bool[Array, "B M N"]]:
  """Returns whether any query of a tile sees a key of another, and whether all see them all."""
  first = jnp.arange(0, keys, TILE)
  starts, stops = (x.reshape(*x.shape[:2], -1, TILE, 1) for x in (starts, stops))
  meets = jnp.maximum(starts, first) < jnp.minimum(stops, first + TILE)
  covers = (starts <= first) & (stops >= first + TILE)
  return meets.any(axis=(1, 3)), covers.any(axis=1).all(axis=2)


def _partners(is_open: Bool[Array, "B M N"], is_whole: Bool[Array, "B M N"]) -> _Partners:
  order = jnp.argsort(-(is_open.astype(jnp.int32) + is_whole), axis=-1)
  return _Partners(order, jnp.stack([is_whole.sum(axis=-1), is_open.sum(axis=-1)], axis=-1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _attend(q: Queries, k: Keys, v: Keys, starts: Edges, stops: Edges, interpret: bool) -> Queries:
  return _attend_and_save(q, k, v, starts, stops, interpret)[0]


def _attend_and_save(
  q: Queries, k: Keys, v: Keys, starts: Edges, stops: Edges, interpret: bool
) -> tuple[Queries, Any]:
  ranges, tiles = (starts, stops), _tiles(starts, stops, k.shape[1])
  output, log_total = _forward(q, k, v, _heads_spec(k), ranges, _partners(*tiles), TILE, interpret)
  return output, (q, k, v, ranges, tiles, output, log_total)


def _forward(
  q: Queries,
  k: Array,
  v: Array,
  keys_spec: Any,
  ranges: tuple[Edges, Edges],
  partners: _Partners,
  tile: int,
  interpret: bool,
) -> tuple[Queries, Float[Array, "B H Q"]]:
  """Returns the output, and the logarithm of each query's sum of exponentials."""
  rows, length, heads, _ = q.shape
  log_total = jax.ShapeDtypeStruct((rows, heads, length), jnp.float32)
  inputs = [
    (q, _heads_spec(q, tile)),
    *((x, keys_spec) for x in (k, v)),
    *((x, _edges_spec(x, tile)) for x in ranges),
  ]
  outputs = [(q, _heads_spec(q, tile)), (log_total, _sums_spec(log_total, tile))]
  return _call(_forward_kernel, partners, inputs, outputs, interpret)


def _backward(interpret: bool, saved: Any, d_output: Queries) -> tuple[Any, ...]:
  """Runs one kernel for the queries and one for the keys, so that neither needs an atomic sum."""
  q, k, v, ranges, (is_open, is_whole), output, log_total = saved
  mean = jnp.sum(d_output.astype(jnp.float32) * output, axis=-1).mT

  def inputs(query_tile: int | None, key_tile: int | None) -> list[tuple[Array, Any]]:
    return [
      *((x, _heads_spec(x, query_tile)) for x in (q, d_output)),
      *((x, _heads_spec(x, key_tile)) for x in (k, v)),
      *((x, _sums_spec(x, query_tile)) for x in (log_total, mean)),
      *((x, _edges_spec(x, query_tile)) for x in ranges),
    ]

  by_queries, by_keys = _partners(is_open, is_whole), _partners(is_open.mT, is_whole.mT)
  outputs = [(x, _heads_spec(x, TILE)) for x in (q, k, v)]
  (d_q,) = _call(_d_queries_kernel, by_queries, inputs(TILE, None), outputs[:1], interpret)
  d_k, d_v = _call(_d_keys_kernel, by_keys, inputs(None, TILE), outputs[1:], interpret)
  return d_q, d_k, d_v, None, None


_attend.defvjp(_attend_and_save, _backward)


# A kernel's arguments are references to its own part of each array.


def _forward_kernel(
  order: Any, counts: Any, q: Any, k: Any, v: Any, starts: Any, stops: Any, output: Any, log: Any
) -> None:
  queries, scale = q[...], q.shape[-1] ** -0.5

  def add_keys(first: Array, is_whole: bool, sums: Any) -> Any:
    peak, total, mixed = sums
    scores = _dot(queries, k[_tile_from(first), :].T) * scale
    if not is_whole:
      scores = jnp.where(_sees(starts, stops, slice(None), first), scores, MASKED)
    new_peak = jnp.maximum(peak, scores.max(axis=1))
    weights, fade = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
    mixed = fade[:, None] * mixed + _dot(weights.astype(v.dtype), v[_tile_from(first), :])
    return new_peak, fade * total + weights.sum(axis=1), mixed

  zeros = jnp.zeros(q.shape[:1], jnp.float32)
  sums = zeros + MASKED / 2, zeros, jnp.zeros(q.shape, jnp.float32)
  peak, total, mixed = _over_partners(order, counts, add_keys, sums)
  total = jnp.maximum(total, 1.0)  # It is less only in a split that has none of a query's keys.
  output[...] = (mixed / total[:, None]).astype(output.dtype)
  log[...] = peak + jnp.log(total)


def _d_queries_kernel(order: Any, counts: Any, *references: Any) -> None:
  q, d_output, k, v, log_total, mean, starts, stops, d_q = references
  queries, d_mixed, scale = q[...], d_output[...], q.shape[-1] ** -0.5
  logs, means = log_total[...][:, None], mean[...][:, None]

  def add_keys(first: Array, is_whole: bool, total: Array) -> Array:
    keys, values = k[_tile_from(first), :], v[_tile_from(first), :]
    scores = _dot(queries, keys.T) * scale
    if not is_whole:
      scores = jnp.where(_sees(starts, stops, slice(None), first), scores, MASKED)
    d_scores = jnp.exp(scores - logs) * (_dot(d_mixed, values.T) - means)
    return total + _dot(d_scores.astype(keys.dtype), keys)

  total = _over_partners(order, counts, add_keys, jnp.zeros(q.shape, jnp.float32))
  d_q[...] = (total * scale).astype(d_q.dtype)


def _d_keys_kernel(order: Any, counts: Any, *references: Any) -> None:
  """Scores lie keys first, so that no product has a transposed left operand."""
  q, d_output, k, v, log_total, mean, starts, stops, d_k, d_v = references
  keys, values, scale = k[...], v[...], q.shape[-1] ** -0.5
  first_key = pl.program_id(0) * TILE

  def add_queries(first: Array, is_whole: bool, sums: Any) -> Any:
    tile = _tile_from(first)
    queries, d_mixed = q[tile, :], d_output[tile, :]
    scores = _dot(keys, queries.T) * scale
    if not is_whole:
      scores = jnp.where(_sees(starts, stops, tile, first_key, keys_first=True), scores, MASKED)
    weights = jnp.exp(scores - log_total[tile][None])
    d_scores = weights * (_dot(values, d_mixed.T) - mean[tile][None])
    return (
      sums[0] + _dot(d_scores.astype(q.dtype), queries),
      sums[1] + _dot(weights.astype(q.dtype), d_mixed),
    )

  zeros = jnp.zeros(k.shape, jnp.float32)
  d_keys, d_values = _over_partners(order, counts, add_queries, (zeros, zeros))
  d_k[...] = (d_keys * scale).astype(d_k.dtype)
  d_v[...] = d_values.astype(d_v.dtype)


def _over_partners(order: Any, counts: Any, add: Callable[..., Any], sums: Any) -> Any:
  """Calls `add(first token, is_whole, sums)` for each open tile."""
  whole, opened = counts[0], counts[1]
  sums = jax.lax.fori_loop(0, whole, lambda n, sums: add(order[n] * TILE, True, sums), sums)
  return jax.lax.fori_loop(whole, opened, lambda n, sums: add(order[n] * TILE, False, sums), sums)


def _sees(
  starts: Any, stops: Any, queries: Any, first_key: Array, keys_first: bool = False
) -> Bool[Array, "T T"]:
  query_axis, key_axis = (1, 0) if keys_first else (0, 1)
  keys = jnp.expand_dims(first_key + jnp.arange(TILE), query_axis)
  within = []
  for number in range(starts.shape[0]):
    start, stop = (jnp.expand_dims(x[number, queries], key_axis) for x in (starts, stops))
    within.append((keys >= start) & (keys < stop))
  return functools.reduce(jnp.logical_or, within)


def _tile_from(first: Array) -> Any:
  return pl.ds(pl.multiple_of(first, TILE), TILE)


def _dot(a: Array, b: Array) -> Array:
  """Names its precision, so that a caller's `default_matmul_precision` cannot reach the kernel."""
  return jnp.dot(a, b, precision="default", preferred_element_type=jnp.float32)


# The grid is (tile, head, row). With no `tile`, a program gets the whole length.


def _heads_spec(x: Float[Array, "B T H C"], tile: int | None = None) -> Any:
  shape = None, tile or x.shape[1], None, x.shape[3]
  return pl.BlockSpec(shape, lambda n, head, row: (row, n if tile else 0, head, 0))


def _sums_spec(x: Any, tile: int | None) -> Any:
  shape = None, None, tile or x.shape[2]
  return pl.BlockSpec(shape, lambda n, head, row: (row, head, n if tile else 0))


def _edges_spec(x: Edges, tile: int | None) -> Any:
  shape = None, x.shape[1], tile or x.shape[2]
  return pl.BlockSpec(shape, lambda n, _, row: (row, 0, n if tile else 0))


def _call(
  kernel: Callable[..., None],
  partners: _Partners,
  inputs: list[tuple[Array, Any]],
  outputs: list[tuple[Any, Any]],
  interpret: bool,
) -> Any:
  """Each input and output is an array, or its like, with its `BlockSpec`."""
  rows, tiles, _ = partners.order.shape
  lists = [
    (x, pl.BlockSpec((None, None, x.shape[2]), lambda n, _, row: (row, n, 0))) for x in partners
  ]
  arrays, in_specs = zip(*lists, *inputs, strict=True)
  return pl.pallas_call(
    kernel,
    grid=(tiles, outputs[0][0].shape[2], rows),
    in_specs=in_specs,
    out_specs=[spec for _, spec in outputs],
    out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x, _ in outputs],
    compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
    interpret=interpret,
  )(*arrays)
