"""The KV cache: how much of it fits, and its forms for a CPU and for an accelerator.

A token's keys and values go to the slot of its position, and it attends to the slots up to that
one. So going back to an earlier position drops a branch, or a rejected draft, with nothing to
erase.

Shapes: B rows, T new tokens, H heads, G key/value heads, S slots, C channels, and N = T * H / G
queries for each key/value head.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mvot_jax.model import hardware, ops, sharding, triton_attention
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.ops import MASKED, Heads
from mvot_jax.sampling.config import DecodeConfig

Layer = tuple[Array, Array]  # One layer's keys and values. Both start with the axes [B, G].
Cache = list[Layer]
Positions = Int[Array, "B T"]  # The positions within a row are consecutive.
Window = Bool[Array | np.ndarray, "B T S"]  # The slots in each query's attention window.
_Softmax = tuple[Array, Array, Array]  # Each query's largest score, sum of weights, and output.

WIDEST_PASS = 256  # In tokens.
LENGTH_STEP = 128  # A cache's number of slots is a multiple of this.
# Attention reads this many slots at once. Blocks are large because a GPU waits for its host after
# each iteration of a loop.
_BLOCK = 1024
_LONG_ROW = 1024  # In slots. For fewer, a loop over rows takes longer to compile than it saves.
_CPU_BYTES = 2**32  # The cache's budget on a CPU. One trace of the 7B takes up to 2 GiB.
_FREE_SHARE = 0.5  # Activations, logits and the VQGAN need the rest of the free memory.

_product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)


class CacheForm(Protocol):
  """A way to lay out, write and read one layer's cache."""

  key_slot_axis: ClassVar[int]  # The values have their slots on axis 2.

  def shapes(self, slots: int, channels: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns the last two axes of the keys, and those of the values."""

  def attend(
    self, layer: Layer, q: Heads, k: Heads, v: Heads, positions: Positions, window: Window | None
  ) -> tuple[Layer, Heads]:
    """Returns the cache with `k` and `v` in it, and the output of attention over it."""


@dataclasses.dataclass(frozen=True)
class ScatteredCache:
  """The cache form for a CPU. Keys are stored transposed, and a pass reads all of a row's slots."""

  key_slot_axis: ClassVar[int] = 3

  def shapes(self, slots: int, channels: int) -> tuple[tuple[int, int], tuple[int, int]]:
    return (channels, slots), (slots, channels)

  def attend(
    self, layer: Layer, q: Heads, k: Heads, v: Heads, positions: Positions, window: Window | None
  ) -> tuple[Layer, Heads]:
    def write(keys: Array, values: Array, at: Array, k: Array, v: Array) -> Layer:
      return keys.at[:, at].set(k.T, mode="drop"), values.at[at].set(v, mode="drop")

    # The write goes head by head: XLA copies the whole cache for a scatter with one index.
    at = jnp.repeat(positions[:, None], k.shape[2], axis=1)
    keys, values = jax.vmap(jax.vmap(write))(*layer, at, k.swapaxes(1, 2), v.swapaxes(1, 2))
    visible = jnp.arange(values.shape[2]) <= positions[..., None]
    if window is not None:
      visible &= window
    mask = jnp.tile(visible, (1, q.shape[2] // k.shape[2], 1))[:, None]
    out = self.read(_group_queries(q, k.shape[2]), keys, values, mask)
    return (keys, values), _ungroup_heads(out.astype(v.dtype), q.shape[1])

  def read(self, queries: Array, keys: Array, values: Array, mask: Array) -> Array:
    """Returns attention over the slots that `mask` shows to each of the grouped queries."""
    scores = jnp.where(mask, _product(queries, keys), MASKED)
    weights = jnp.exp(scores - ops.cpu_materialize(scores.max(axis=-1, keepdims=True)))
    return _product(weights.astype(values.dtype), values) / ops.cpu_row_sums(weights)


@dataclasses.dataclass(frozen=True)
class RowwiseCache(ScatteredCache):
  """A CPU's long cache. It is read a row at a time, so that the scores stay close to the core.

  Attributes:
    is_active: The rows to read. The others get zeros.
  """

  is_active: Bool[Array, " B"]

  def read(self, queries: Array, keys: Array, values: Array, mask: Array) -> Array:
    def on_device(by_head: tuple[Array, ...], by_row: tuple[Array, Array]) -> Array:
      mask, is_active = by_row
      rows = jnp.argsort(~is_active)

      def add_row(number: Array, out: Array) -> Array:
        row = rows[number]
        return out.at[row].set(ScatteredCache.read(self, *(x[row] for x in (*by_head, mask))))

      return jax.lax.fori_loop(0, is_active.sum(), add_row, jnp.zeros(by_head[0].shape))

    arguments = (queries, keys, values), (mask, self.is_active)
    return sharding.on_each_device(on_device, arguments, [("batch", "heads"), ("batch",)])


@dataclasses.dataclass(frozen=True)
class ChunkedCache(ScatteredCache):
  """A CPU's cache as a packed pass uses it. Only the blocks of slots that are filled are read.

  Attributes:
    rows: For each chunk of the pass, its row of the cache. One past the last writes nothing.
  """

  rows: Int[Array, " B"]

  def attend(
    self, layer: Layer, q: Heads, k: Heads, v: Heads, positions: Positions, window: Window | None
  ) -> tuple[Layer, Heads]:
    groups, channels = k.shape[2:]
    row, group, slot = self.rows[:, None, None], np.arange(groups), positions[..., None]
    # Every axis of the keys is indexed, or else XLA would transpose the whole cache for the write.
    at = *(index[..., None] for index in (row, group)), np.arange(channels), slot[..., None]
    keys = layer[0].at[at].set(k, mode="drop")
    values = layer[1].at[row, group, slot].set(v, mode="drop")
    queries = _group_queries(q, groups)

    def add_block(number: Array, carry: _Softmax) -> _Softmax:
      start = number * LENGTH_STEP

      def read(row: Array) -> Layer:
        return (
          jax.lax.dynamic_slice(keys, (row, 0, 0, start), (1, groups, channels, LENGTH_STEP))[0],
          jax.lax.dynamic_slice(values, (row, 0, start, 0), (1, groups, LENGTH_STEP, channels))[0],
        )

      own_keys, own_values = jax.vmap(read)(self.rows)
      visible = start + jnp.arange(LENGTH_STEP) <= positions[..., None]
      if window is not None:
        visible &= jax.lax.dynamic_slice_in_dim(window, start, LENGTH_STEP, axis=2)
      return _add_to_softmax(carry, _product(queries, own_keys), visible, own_values)

    blocks = jnp.minimum(positions.max(), values.shape[2] - 1) // LENGTH_STEP + 1
    _, row_sum, out = jax.lax.fori_loop(0, blocks, add_block, _empty_softmax(queries))
    return (keys, values), _ungroup_heads((out / row_sum).astype(q.dtype), q.shape[1])


@dataclasses.dataclass(frozen=True)
class SlicedCache:
  """The cache form for an accelerator. A pass writes slices, and reads only filled blocks.

  There is room for a whole pass after the last slot, so that no slice has to be cut short.
  """

  key_slot_axis: ClassVar[int] = 2

  def shapes(self, slots: int, channels: int) -> tuple[tuple[int, int], tuple[int, int]]:
    return (slots + WIDEST_PASS, channels), (slots + WIDEST_PASS, channels)

  def attend(
    self, layer: Layer, q: Heads, k: Heads, v: Heads, positions: Positions, window: Window | None
  ) -> tuple[Layer, Heads]:
    def attend_on_device(
      layer: Layer, q: Array, new: Layer, view: tuple[Positions, Window | None]
    ) -> tuple[Layer, Array]:
      row_positions, _ = view
      starts = row_positions[:, 0]
      keys, values = (_write_slices(old, x, starts) for old, x in zip(layer, new, strict=True))
      out = self.read(keys, values, einops.rearrange(q, "b g t r c -> b t (g r) c"), *view)
      return (keys, values), einops.rearrange(out, "b t (g r) c -> b g t r c", g=q.shape[1])

    # Every array but the positions and the window has the key/value heads as its second axis, so a
    # device gets the same heads of the cache, the queries and the new keys and values.
    by_group = einops.rearrange(q, "b t (g r) c -> b g t r c", g=k.shape[2])
    arguments = layer, by_group, (k.swapaxes(1, 2), v.swapaxes(1, 2)), (positions, window)
    axes = [("batch", "heads")] * 3 + [("batch",)]
    layer, out = sharding.on_each_device(attend_on_device, arguments, axes)
    return layer, einops.rearrange(out, "b g t r c -> b t (g r) c")

  def read(
    self, keys: Array, values: Array, q: Heads, positions: Positions, window: Window | None
  ) -> Heads:
    """Returns attention over the cache, computed block by block with an online softmax.

    Blocks past the last position of every row are skipped. A cache of at most `2 * _BLOCK` slots is
    read as a single block.
    """
    # A single query is duplicated. Otherwise XLA's GPU compiler would transpose the whole cache on
    # the way into the loop, and again on the way out.
    if q.shape[1] == 1:
      q, positions, window = jax.tree.map(lambda x: x.repeat(2, axis=1), (q, positions, window))
      return SlicedCache.read(self, keys, values, q, positions, window)[:, :1]
    queries, slots = _group_queries(q, keys.shape[1]), keys.shape[2]
    size = _BLOCK if slots > 2 * _BLOCK else slots
    if window is not None:
      window = jnp.pad(window, [(0, 0), (0, 0), (0, slots - window.shape[2])])

    def add_block(number: Array | int, carry: _Softmax) -> _Softmax:
      start = jnp.minimum(number * size, slots - size)  # The last block may overlap its neighbour.

      def block(x: Array | np.ndarray) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, start, size, axis=2)

      at = start + jnp.arange(size)
      visible = (at >= number * size) & (at <= positions[..., None])
      if window is not None:
        visible &= block(window)
      scores = jnp.einsum("bgnc,bgsc->bgns", queries, block(keys), preferred_element_type="float32")
      return _add_to_softmax(carry, scores, visible, block(values))

    initial = _empty_softmax(queries)
    if size == slots:
      _, row_sum, out = add_block(0, initial)
    else:
      _, row_sum, out = jax.lax.fori_loop(0, positions.max() // size + 1, add_block, initial)
    return _ungroup_heads((out / row_sum).astype(q.dtype), q.shape[1])


@dataclasses.dataclass(frozen=True)
class TritonCache(SlicedCache):
  """The cache form for a GPU, whose kernel reads each row's own filled slots in place."""

  interpret: bool = False

  def read(
    self, keys: Array, values: Array, q: Heads, positions: Positions, window: Window | None
  ) -> Heads:
    """Attends with the Triton kernel, or as `SlicedCache` does for inputs that it cannot take."""
    if window is None and triton_attention.supports(q):
      return triton_attention.attend_to_cache(q, keys, values, positions, self.interpret)
    return super().read(keys, values, q, positions, window)


def _empty_softmax(queries: Float[Array, "B G N C"]) -> _Softmax:
  """Returns an online softmax that has seen no key."""
  zeros = jnp.zeros((*queries.shape[:3], 1), jnp.float32)
  # The running maximum starts above `MASKED`, so that a wholly masked block gets zero weight.
  return zeros + MASKED / 2, zeros, jnp.zeros(queries.shape, jnp.float32)


def _add_to_softmax(
  softmax: _Softmax,
  scores: Float[Array, "B G N S"],
  visible: Bool[Array, "B T S"],
  values: Float[Array, "B G S C"],
) -> _Softmax:
  """Returns an online softmax after a further block of slots."""
  mask = jnp.tile(visible, (1, scores.shape[2] // visible.shape[1], 1))[:, None]
  scores = jnp.where(mask, scores, MASKED)
  row_max, row_sum, out = softmax
  new_max = jnp.maximum(row_max, scores.max(axis=-1, keepdims=True))
  weights, rescale = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
  out = rescale * out + _product(weights.astype(values.dtype), values)
  return new_max, rescale * row_sum + hardware.current_profile().row_sums(weights), out


def _write_slices(
  cache: Float[Array, "B G S C"], new: Float[Array, "B G T C"], starts: Int[Array, " B"]
) -> Float[Array, "B G S C"]:
  """Returns the cache with each row's new keys or values written from its slot in `starts` on."""
  # The scatter index includes the head axis, as 0. Otherwise XLA's GPU compiler would transpose the
  # whole cache to bring the indexed axes to the front.
  corners = jnp.stack([jnp.arange(len(starts)), jnp.zeros_like(starts), starts], axis=1)
  axes = jax.lax.ScatterDimensionNumbers(
    update_window_dims=(1, 2, 3), inserted_window_dims=(0,), scatter_dims_to_operand_dims=(0, 1, 2)
  )
  return jax.lax.scatter(cache, corners, new, axes, indices_are_sorted=True, unique_indices=True)


def _group_queries(q: Heads, groups: int) -> Float[Array, "B G N C"]:
  """Scales the queries, and groups them by the key/value head that they share."""
  return einops.rearrange(q * q.shape[-1] ** -0.5, "b t (g r) c -> b g (r t) c", g=groups)


def _ungroup_heads(out: Float[Array, "B G N C"], tokens: int) -> Heads:
  """Undoes the grouping of `_group_queries`."""
  return einops.rearrange(out, "b g (r t) c -> b t (g r) c", t=tokens)


FORMS: dict[str, CacheForm] = {
  "scattered": ScatteredCache(),
  "sliced": SlicedCache(),
  "triton": TritonCache(),
}


def form_for_pass(name: str, is_active: Bool[Array, " B"], slots: int) -> CacheForm:
  """Returns the form in which a plain pass uses a cache of so many slots."""
  if name == "scattered" and slots >= _LONG_ROW and len(is_active) > 1:
    return RowwiseCache(is_active)
  return FORMS[name]


@dataclasses.dataclass(frozen=True)
class CacheSpec:
  """The shape and the sharding of a model's KV cache on a mesh."""

  config: TransformerConfig
  mesh: jax.sharding.Mesh
  dtype: np.dtype

  @property
  def form(self) -> CacheForm:
    """The form that suits the mesh's devices."""
    return FORMS[hardware.mesh_profile(self.mesh).cache_form]

  def layout(self, rows: int) -> jax.sharding.NamedSharding:
    """Returns the sharding of each layer's keys and values."""
    return sharding.named_sharding(
      self.mesh, (rows, self.config.num_key_value_heads), "batch", "heads"
    )

  def slot_bytes(self) -> int:
    """Returns the bytes that one token's keys and values take, on all devices together."""
    config = self.config
    channels = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return channels * self.dtype.itemsize

  def traces_that_fit(self, decoding: DecodeConfig, free: int | None, slots: int = 0) -> int:
    """Returns how many traces can be decoded at once within the cache's memory budget.

    The budget for each device is `decoding.cache_gib` if that is set, or else half of the `free`
    bytes, or 4 GiB if `free` is None. A trace that is expected to need `slots` counts at twice
    that, since its cache may grow, and any other at the model's full context length. Each batch
    shard gets at least one trace, even over the budget.
    """
    budget = _CPU_BYTES if free is None else _FREE_SHARE * free
    if decoding.cache_gib:
      budget = decoding.cache_gib * hardware.GIB
    shards = sharding.batch_shards(self.mesh)
    positions = self.config.max_position_embeddings
    smallest_cache = self.shapes(
      shards * decoding.sequences(), min(2 * slots or positions, positions)
    )
    return shards * max(1, int(budget // hardware.bytes_on_a_device(smallest_cache)))

  def shapes(self, rows: int, slots: int) -> Cache:
    """Returns a cache with sharded shapes in place of arrays."""
    leading, layout = (rows, self.config.num_key_value_heads), self.layout(rows)
    layer: Any = tuple(
      jax.ShapeDtypeStruct((*leading, *last), self.dtype, sharding=layout)
      for last in self.form.shapes(slots, self.config.head_dim)
    )
    return [layer] * self.config.num_hidden_layers

  def allocate(self, rows: int, slots: int) -> Cache:
    """Returns a cache of zeros, made on the devices because sending tens of GiB takes seconds."""
    keys, values = self.shapes(rows, slots)[0]
    return _jit_zeros(keys, values, self.config.num_hidden_layers)()

  def copy_row(self, cache: Cache, rows: int, source: int, target: int, slots: range) -> Cache:
    """Copies slots from one of so many rows to another in the same shard of the batch, in place.

    They are rounded out to blocks of `LENGTH_STEP`. With guidance, a row is two sequences.
    """
    shards = sharding.batch_shards(self.mesh)
    orders = np.zeros((shards, 4), np.int32)  # Every other shard copies no block.
    blocks = slots.start // LENGTH_STEP, -(-slots.stop // LENGTH_STEP)
    orders[target * shards // rows] = *(x % (rows // shards) for x in (source, target)), *blocks
    sequences = len(cache[0][0])
    copy = _jit_copy(self.layout(sequences), sequences // rows, self.form.key_slot_axis)
    with jax.set_mesh(self.mesh):
      return copy(cache, orders)


@functools.lru_cache(maxsize=32)
def _jit_copy(layout: jax.NamedSharding, size: int, key_slot_axis: int) -> Callable[..., Cache]:
  """Returns a program that copies between rows of `size` sequences.

  It takes for each shard a source, a target, and the start and the end of a range of blocks.
  """

  def on_device(cache: Cache, order: Int[Array, "1 4"]) -> Cache:
    source, target, first, end = order[0]

    def copy(x: Array, slot_axis: int, number: Array) -> Array:
      corner: list[Array | int] = [0, 0, 0, 0]
      shape = [size, *x.shape[1:]]
      corner[slot_axis], shape[slot_axis] = number * LENGTH_STEP, LENGTH_STEP
      block = jax.lax.dynamic_slice(x, (size * source, *corner[1:]), shape)
      return jax.lax.dynamic_update_slice(x, block, (size * target, *corner[1:]))

    def copy_block(number: Array, cache: Cache) -> Cache:
      return [(copy(k, key_slot_axis, number), copy(v, 2, number)) for k, v in cache]

    return jax.lax.fori_loop(first, end, copy_block, cache)

  def copy_rows(cache: Cache, orders: Int[Array, "N 4"]) -> Cache:
    return sharding.on_each_device(on_device, (cache, orders), [("batch", "heads"), ("batch",)])

  return jax.jit(copy_rows, donate_argnums=0, out_shardings=layout)


@functools.lru_cache(maxsize=32)
def _jit_zeros(keys: Any, values: Any, layers: int) -> Callable[[], Cache]:
  """Returns a program that makes a cache of zeros with these sharded shapes."""

  def zeros() -> Cache:
    return [(jnp.zeros(keys.shape, keys.dtype), jnp.zeros(values.shape, keys.dtype))] * layers

  return jax.jit(zeros, out_shardings=keys.sharding)


class CachedAttention:
  """The `attend` function of one pass. Afterwards, `cache` holds that pass's keys and values."""

  def __init__(self, form: CacheForm, cache: Cache, positions: Positions, window: Window | None):
    self.cache = list(cache)
    self._attend = functools.partial(form.attend, positions=positions, window=window)

  def __call__(self, layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
    self.cache[layer], out = self._attend(self.cache[layer], q, k, v)
    return out
