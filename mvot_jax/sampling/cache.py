"""The KV cache, and attention over it.

Shapes: B rows, G key/value heads, S slots, C channels; N queries for each of the G heads.
"""

import functools
from collections.abc import Callable
from typing import Any

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mvot_jax.model import cpu, memory, sharding
from mvot_jax.model.attention import Heads
from mvot_jax.model.kernels import Mask
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.sharded import ShardedWeights

MOST_TRACES = 64  # At once, on accelerators.
_CPU_BYTES = 2**32  # The 7B's cache takes up to 2 GiB for one trace.
_SHARE = 0.5  # Of free memory. A pass's scores and logits, and the VQGAN, need the rest.

# Keys and values of each layer, laid out as their products read them.
Cache = list[tuple[Float[Array, "B G C S"], Float[Array, "B G S C"]]]


def layout(model: ShardedWeights, rows: int) -> jax.sharding.NamedSharding:
  return sharding.named(model.mesh, (rows, model.config.num_key_value_heads), "batch", "heads")


def slot_bytes(model: ShardedWeights) -> int:
  """Of one token's keys and values, on all devices together."""
  config = model.config
  channels = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
  return channels * model.dtype.itemsize


def traces_that_fit(model: ShardedWeights, config: DecodeConfig, free: int | None) -> int:
  """Of the model's full length, since a cache grows when a trace runs on. At least one a shard."""
  room = config.cache_gib * 2**30 or (_CPU_BYTES if free is None else _SHARE * free)
  shards = sharding.batch_shards(model.mesh)
  one_each = cache_shapes(model, shards * config.sequences(), model.config.max_position_embeddings)
  return shards * max(1, int(room // memory.bytes_on_a_device(one_each)))


def cache_shapes(model: ShardedWeights, rows: int, slots: int) -> Cache:
  config, where = model.config, layout(model, rows)

  def shape(*last: int) -> Any:
    whole = rows, config.num_key_value_heads, *last
    return jax.ShapeDtypeStruct(whole, model.dtype, sharding=where)

  layer = shape(config.head_dim, slots), shape(slots, config.head_dim)
  return [layer] * config.num_hidden_layers


def empty_cache(model: ShardedWeights, rows: int, slots: int) -> Cache:
  """Made on the devices: tens of GiB would take seconds to send there."""
  keys, values = cache_shapes(model, rows, slots)[0]
  return _zeros(keys, values, model.config.num_hidden_layers)()


@functools.lru_cache(maxsize=32)
def _zeros(keys: Any, values: Any, layers: int) -> Callable[[], Cache]:
  def zeros() -> Cache:
    return [(jnp.zeros(keys.shape, keys.dtype), jnp.zeros(values.shape, keys.dtype))] * layers

  return jax.jit(zeros, out_shardings=keys.sharding)


class CachedAttention:
  """Writes keys and values to the slot of their position, and attends to the slots up to it.

  So going back to an earlier position drops a branch, or a rejected draft, with nothing to erase.
  """

  def __init__(self, cache: Cache, positions: Int[Array, "B T"], window: Mask | None = None):
    self.cache, self._positions, self._window = list(cache), positions, window

  def __call__(self, layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
    # Head by head, because XLA copies the whole cache for a scatter that has only one index.
    at = jnp.repeat(self._positions[:, None], k.shape[2], axis=1)
    written = jax.vmap(jax.vmap(_written))(
      *self.cache[layer], at, k.swapaxes(1, 2), v.swapaxes(1, 2)
    )
    keys, values = self.cache[layer] = written
    is_seen = jnp.arange(values.shape[2]) <= self._positions[..., None]
    is_seen &= True if self._window is None else self._window
    sees = jnp.tile(is_seen, (1, q.shape[2] // k.shape[2], 1))[:, None]
    queries = einops.rearrange(q * q.shape[-1] ** -0.5, "b t (g r) c -> b g (r t) c", g=k.shape[2])
    product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)
    scores = jnp.where(sees, product(queries, keys), -1e30)
    weights = jnp.exp(scores - cpu.stored(scores.max(axis=-1, keepdims=True)))
    mixed = (product(weights.astype(v.dtype), values) / cpu.row_sums(weights)).astype(v.dtype)
    return einops.rearrange(mixed, "b g (r t) c -> b t (g r) c", t=q.shape[1])


def _written(keys: Array, values: Array, at: Array, k: Array, v: Array) -> tuple[Array, Array]:
  return keys.at[:, at].set(k.T, mode="drop"), values.at[at].set(v, mode="drop")
