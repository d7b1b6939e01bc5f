"""Flash attention (Dao, 2023) as Pallas kernels for NVIDIA GPUs, over only the open tiles.

Each query sees a few ranges of keys, and no mask is stored. A program of the grid owns one tile of
one head, and loops over a schedule of the other side's tiles: first those that it sees whole,
which need no mask, and then those that it sees in part.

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
_MIN_TILE = 16  # Triton multiplies nothing smaller.
_SPLITS = 8
_HEAD_SIZES = (16, 32, 64, 128)


class _Schedule(NamedTuple):
  """For each tile of queries, the tiles of keys to loop over, or the other way round."""

  order: Int[Array, "B M N"]  # Unmasked tiles, then partly masked, then wholly masked.
  counts: Int[Array, "B M 2"]  # The ends of the unmasked and of the partly masked tiles.


def supports(q: Queries) -> bool:
  """Returns whether the kernels can run on these queries."""
  return q.dtype == jnp.bfloat16 and q.shape[-1] in _HEAD_SIZES


def attend(
  q: Queries, k: Keys, v: Keys, starts: Edges, stops: Edges, interpret: bool = False
) -> Queries:
  """Returns attention of each query over its ranges of keys, of which it must see at least one."""
  padded = (_pad_tokens(x, TILE) for x in (q, k, v))
  return _attend(*padded, *_pad_ranges(starts, stops, TILE), interpret)[:, : q.shape[1]]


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
  tile, splits = (_MIN_TILE, _SPLITS) if q.shape[1] <= _MIN_TILE else (TILE, 1)
  rows, groups, slots, channels = keys.shape
  group_size = q.shape[2] // groups
  spec = pl.BlockSpec(
    (None, None, slots, channels), lambda _, head, row: (row, jax.lax.div(head, group_size), 0, 0)
  )
  # Each split gets the queries again, as a tile of its own.
  queries = jnp.tile(_pad_tokens(q, tile), (1, splits, 1, 1))
  stops = positions[:, None] + 1
  starts, stops = (jnp.tile(x, splits) for x in _pad_ranges(stops * 0, stops, tile))
  # A row's open tiles are its first ones, so they need no sorting.
  ends = stops.reshape(rows, -1, tile)
  whole_end, open_end = ends.min(axis=-1) // TILE, -(-ends.max(axis=-1) // TILE)
  share = -(-open_end // splits)
  first = share * (jnp.arange(ends.shape[1]) % splits)
  counts = jnp.stack([jnp.clip(x - first, 0, share) for x in (whole_end, open_end)], axis=-1)
  schedule = _Schedule(first[..., None] + jnp.arange(slots // TILE), counts)
  output, logsumexps = _forward(
    queries, keys, values, spec, (starts, stops), schedule, tile, interpret
  )
  if splits > 1:
    weights = jax.nn.softmax(logsumexps.mT.reshape(rows, splits, tile, -1, 1), axis=1)
    output = jnp.sum(weights * output.reshape(rows, splits, tile, -1, channels), axis=1)
  return output[:, : q.shape[1]].astype(q.dtype)


def _pad_tokens(x: Array, tile: int) -> Array:
  return jnp.pad(x, [(0, 0), (0, -x.shape[1] % tile), (0, 0), (0, 0)])


def _pad_ranges(starts: Edges, stops: Edges, tile: int) -> tuple[Edges, Edges]:
  """Pads the ranges to whole tiles. A padding query copies the last, to avoid dividing by zero."""
  more = [(0, 0), (0, 0), (0, -starts.shape[2] % tile)]
  return jnp.pad(starts, more, "edge"), jnp.pad(stops, more, "edge")


def _classify_tiles(
  starts: Edges, stops: Edges, keys: int
) -> tuple[Bool[Array, "B M N"], Bool[Array, "B M N"]]:
  """Returns two masks over pairs of tiles: some query sees some key, and all see every key."""
  first = jnp.arange(0, keys, TILE)
  starts, stops = (x.reshape(*x.shape[:2], -1, TILE, 1) for x in (starts, stops))
  meets = jnp.maximum(starts, first) < jnp.minimum(stops, first + TILE)
  covers = (starts <= first) & (stops >= first + TILE)
  return meets.any(axis=(1, 3)), covers.any(axis=1).all(axis=2)


def _make_schedule(is_open: Bool[Array, "B M N"], is_whole: Bool[Array, "B M N"]) -> _Schedule:
  order = jnp.argsort(-(is_open.astype(jnp.int32) + is_whole), axis=-1)
  return _Schedule(order, jnp.stack([is_whole.sum(axis=-1), is_open.sum(axis=-1)], axis=-1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _attend(q: Queries, k: Keys, v: Keys, starts: Edges, stops: Edges, interpret: bool) -> Queries:
  return _attend_and_save(q, k, v, starts, stops, interpret)[0]


def _attend_and_save(
  q: Queries, k: Keys, v: Keys, starts: Edges, stops: Edges, interpret: bool
) -> tuple[Queries, Any]:
  """Returns the output, and the residuals for the backward pass."""
  ranges = starts, stops
  tiles = _classify_tiles(starts, stops, k.shape[1])
  output, logsumexp = _forward(
    q, k, v, _heads_spec(k), ranges, _make_schedule(*tiles), TILE, interpret
  )
  return output, (q, k, v, ranges, tiles, output, logsumexp)


def _forward(
  q: Queries,
  k: Array,
  v: Array,
  keys_spec: Any,
  ranges: tuple[Edges, Edges],
  schedule: _Schedule,
  tile: int,
  interpret: bool,
) -> tuple[Queries, Float[Array, "B H Q"]]:
  """Returns the output, and the logarithm of each query's sum of exponentials."""
  rows, length, heads, _ = q.shape
  logsumexp = jax.ShapeDtypeStruct((rows, heads, length), jnp.float32)
  inputs = [
    (q, _heads_spec(q, tile)),
    *((x, keys_spec) for x in (k, v)),
    *((x, _edges_spec(x, tile)) for x in ranges),
  ]
  outputs = [(q, _heads_spec(q, tile)), (logsumexp, _statistics_spec(logsumexp, tile))]
  return _call_kernel(_forward_kernel, schedule, inputs, outputs, interpret)


def _backward(interpret: bool, residuals: Any, d_out: Queries) -> tuple[Any, ...]:
  """Runs one kernel for the queries and one for the keys, so that neither needs an atomic sum."""
  q, k, v, ranges, (is_open, is_whole), output, logsumexp = residuals
  delta = jnp.sum(d_out.astype(jnp.float32) * output, axis=-1).mT

  def inputs(query_tile: int | None, key_tile: int | None) -> list[tuple[Array, Any]]:
    return [
      *((x, _heads_spec(x, query_tile)) for x in (q, d_out)),
      *((x, _heads_spec(x, key_tile)) for x in (k, v)),
      *((x, _statistics_spec(x, query_tile)) for x in (logsumexp, delta)),
      *((x, _edges_spec(x, query_tile)) for x in ranges),
    ]

  by_queries, by_keys = _make_schedule(is_open, is_whole), _make_schedule(is_open.mT, is_whole.mT)
  outputs = [(x, _heads_spec(x, TILE)) for x in (q, k, v)]
  (d_q,) = _call_kernel(_d_queries_kernel, by_queries, inputs(TILE, None), outputs[:1], interpret)
  d_k, d_v = _call_kernel(_d_keys_kernel, by_keys, inputs(None, TILE), outputs[1:], interpret)
  return d_q, d_k, d_v, None, None


_attend.defvjp(_attend_and_save, _backward)


# A kernel's arguments are references to its own part of each array.


def _forward_kernel(order: Any, counts: Any, *references: Any) -> None:
  """Writes the output of one tile of queries, by an online softmax over its tiles of keys."""
  q, k, v, starts, stops, out, logsumexp = references
  q_tile, scale = q[...], q.shape[-1] ** -0.5

  def add_keys(first: Array, is_whole: bool, carry: Any) -> Any:
    row_max, row_sum, acc = carry
    scores = _dot(q_tile, k[_tile_slice(first), :].T) * scale
    if not is_whole:
      scores = jnp.where(_tile_mask(starts, stops, slice(None), first), scores, MASKED)
    new_max = jnp.maximum(row_max, scores.max(axis=1))
    weights, rescale = jnp.exp(scores - new_max[:, None]), jnp.exp(row_max - new_max)
    acc = rescale[:, None] * acc + _dot(weights.astype(v.dtype), v[_tile_slice(first), :])
    return new_max, rescale * row_sum + weights.sum(axis=1), acc

  zeros = jnp.zeros(q.shape[:1], jnp.float32)
  initial = zeros + MASKED / 2, zeros, jnp.zeros(q.shape, jnp.float32)
  row_max, row_sum, acc = _loop_over_tiles(order, counts, add_keys, initial)
  row_sum = jnp.maximum(row_sum, 1.0)  # It is less only in a split that has none of a query's keys.
  out[...] = (acc / row_sum[:, None]).astype(out.dtype)
  logsumexp[...] = row_max + jnp.log(row_sum)


def _d_queries_kernel(order: Any, counts: Any, *references: Any) -> None:
  """Writes the gradient of one tile of queries."""
  q, d_out, k, v, logsumexp, delta, starts, stops, d_q = references
  q_tile, d_out_tile, scale = q[...], d_out[...], q.shape[-1] ** -0.5
  logsumexps, deltas = logsumexp[...][:, None], delta[...][:, None]

  def add_keys(first: Array, is_whole: bool, d_q_tile: Array) -> Array:
    k_tile, v_tile = k[_tile_slice(first), :], v[_tile_slice(first), :]
    scores = _dot(q_tile, k_tile.T) * scale
    if not is_whole:
      scores = jnp.where(_tile_mask(starts, stops, slice(None), first), scores, MASKED)
    d_scores = jnp.exp(scores - logsumexps) * (_dot(d_out_tile, v_tile.T) - deltas)
    return d_q_tile + _dot(d_scores.astype(k_tile.dtype), k_tile)

  d_q_tile = _loop_over_tiles(order, counts, add_keys, jnp.zeros(q.shape, jnp.float32))
  d_q[...] = (d_q_tile * scale).astype(d_q.dtype)


def _d_keys_kernel(order: Any, counts: Any, *references: Any) -> None:
  """Writes the gradients of one tile of keys and of values.

  Scores lie keys first, so that no product has a transposed left operand.
  """
  q, d_out, k, v, logsumexp, delta, starts, stops, d_k, d_v = references
  k_tile, v_tile, scale = k[...], v[...], q.shape[-1] ** -0.5
  first_key = pl.program_id(0) * TILE

  def add_queries(first: Array, is_whole: bool, carry: Any) -> Any:
    tile = _tile_slice(first)
    q_tile, d_out_tile = q[tile, :], d_out[tile, :]
    scores = _dot(k_tile, q_tile.T) * scale
    if not is_whole:
      scores = jnp.where(
        _tile_mask(starts, stops, tile, first_key, keys_first=True), scores, MASKED
      )
    weights = jnp.exp(scores - logsumexp[tile][None])
    d_scores = weights * (_dot(v_tile, d_out_tile.T) - delta[tile][None])
    return (
      carry[0] + _dot(d_scores.astype(q.dtype), q_tile),
      carry[1] + _dot(weights.astype(q.dtype), d_out_tile),
    )

  zeros = jnp.zeros(k.shape, jnp.float32)
  d_k_tile, d_v_tile = _loop_over_tiles(order, counts, add_queries, (zeros, zeros))
  d_k[...] = (d_k_tile * scale).astype(d_k.dtype)
  d_v[...] = d_v_tile.astype(d_v.dtype)


def _loop_over_tiles(order: Any, counts: Any, add: Callable[..., Any], carry: Any) -> Any:
  """Calls `add(first token, is_whole, carry)` for each open tile."""
  whole_end, open_end = counts[0], counts[1]
  carry = jax.lax.fori_loop(0, whole_end, lambda n, x: add(order[n] * TILE, True, x), carry)
  return jax.lax.fori_loop(whole_end, open_end, lambda n, x: add(order[n] * TILE, False, x), carry)


def _tile_mask(
  starts: Any, stops: Any, queries: Any, first_key: Array, keys_first: bool = False
) -> Bool[Array, "T T"]:
  """Returns the mask between the `queries` and the tile of keys that starts at `first_key`."""
  query_axis, key_axis = (1, 0) if keys_first else (0, 1)
  keys = jnp.expand_dims(first_key + jnp.arange(TILE), query_axis)
  within = []
  for number in range(starts.shape[0]):
    start, stop = (jnp.expand_dims(x[number, queries], key_axis) for x in (starts, stops))
    within.append((keys >= start) & (keys < stop))
  return functools.reduce(jnp.logical_or, within)


def _tile_slice(first: Array) -> Any:
  return pl.ds(pl.multiple_of(first, TILE), TILE)


def _dot(a: Array, b: Array) -> Array:
  """Returns `a @ b` in float32, whatever a caller's `default_matmul_precision` is."""
  return jnp.dot(a, b, precision="default", preferred_element_type=jnp.float32)


# The grid is (tile, head, row). With no `tile`, a program gets the whole length.


def _heads_spec(x: Float[Array, "B T H C"], tile: int | None = None) -> Any:
  """Returns the `BlockSpec` of queries, keys or values."""
  shape = None, tile or x.shape[1], None, x.shape[3]
  return pl.BlockSpec(shape, lambda n, head, row: (row, n if tile else 0, head, 0))


def _statistics_spec(x: Any, tile: int | None) -> Any:
  """Returns the `BlockSpec` of an array [B, H, Q], with one number for each query."""
  shape = None, None, tile or x.shape[2]
  return pl.BlockSpec(shape, lambda n, head, row: (row, head, n if tile else 0))


def _edges_spec(x: Edges, tile: int | None) -> Any:
  """Returns the `BlockSpec` of the starts or the stops of the queries' ranges."""
  shape = None, x.shape[1], tile or x.shape[2]
  return pl.BlockSpec(shape, lambda n, _, row: (row, 0, n if tile else 0))


def _call_kernel(
  kernel: Callable[..., None],
  schedule: _Schedule,
  inputs: list[tuple[Array, Any]],
  outputs: list[tuple[Any, Any]],
  interpret: bool,
) -> Any:
  """Runs a kernel. Each input and output is a pair of an array, or its shape, and a `BlockSpec`."""
  rows, tiles, _ = schedule.order.shape
  lists = [
    (x, pl.BlockSpec((None, None, x.shape[2]), lambda n, _, row: (row, n, 0))) for x in schedule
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
