"""The KV cache of all layers: how much of it fits, and attention through it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mvot_jax.model import memory, profiles, sharding
from mvot_jax.model.kv_cache import CacheForm, Heads, Layer, Positions, Window
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.sharded import ShardedWeights

_CPU_BYTES = 2**32  # The 7B's cache takes up to 2 GiB for one trace.
_SHARE = 0.5  # Of free memory. A pass's activations and logits, and the VQGAN, need the rest.

Cache = list[Layer]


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

  keys, values = profiles.for_mesh(model.mesh).cache.shapes(slots, config.head_dim)
  return [(shape(*keys), shape(*values))] * config.num_hidden_layers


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
  """The `attend` of one pass. Afterwards, `cache` has the pass's keys and values in it."""

  def __init__(self, form: CacheForm, cache: Cache, positions: Positions, window: Window | None):
    self.cache, self._form, self._places = list(cache), form, (positions, window)

  def __call__(self, layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
    self.cache[layer], mixed = self._form.attend(self.cache[layer], q, k, v, *self._places)
    return mixed
