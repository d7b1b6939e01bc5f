"""The KV cache, and attention over it.

Shapes: B rows, G key/value heads, S slots, C channels; N queries for each of the G heads.
"""

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mvot_jax.decoding.placed import Placed, left_product
from mvot_jax.model import sharding
from mvot_jax.model.attention import Heads

# Keys and values of each layer, laid out to be the left operand of their products.
Cache = list[tuple[Float[Array, "B G S C"], Float[Array, "B G C S"]]]


def layout(model: Placed, rows: int) -> jax.sharding.NamedSharding:
  return sharding.named(model.mesh, (rows, model.config.num_key_value_heads), "batch", "heads")


def empty_cache(model: Placed, rows: int, slots: int) -> Cache:
  config = model.config

  def zeros(*shape: int) -> Array:
    values = np.zeros((rows, config.num_key_value_heads, *shape), model.dtype)
    return jax.make_array_from_callback(values.shape, layout(model, rows), values.__getitem__)

  layers = range(config.num_hidden_layers)
  return [(zeros(slots, config.head_dim), zeros(config.head_dim, slots)) for _ in layers]


class CachedAttention:
  """Writes keys and values to the slot of their position, and attends to the slots up to it.

  So going back to an earlier position drops a branch, or a rejected draft, with nothing to erase.
  """

  def __init__(self, cache: Cache, positions: Int[Array, "B T"]):
    self.cache, self._positions = list(cache), positions

  def __call__(self, layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
    # Head by head, because XLA copies the whole cache for a scatter that has only one index.
    at = jnp.repeat(self._positions[:, None], k.shape[2], axis=1)
    written = jax.vmap(jax.vmap(_written))(
      *self.cache[layer], at, k.swapaxes(1, 2), v.swapaxes(1, 2)
    )
    keys, values = self.cache[layer] = written
    queries = einops.rearrange(q * q.shape[-1] ** -0.5, "b t (g r) c -> b g c (r t)", g=k.shape[2])
    positions = jnp.tile(self._positions, (1, q.shape[2] // k.shape[2]))
    sees = jnp.arange(keys.shape[2])[:, None] <= positions[:, None, None]
    scores = jnp.where(sees, left_product(keys, queries, jnp.float32), -1e30)
    weights = jnp.exp(scores - scores.max(axis=2, keepdims=True))
    mixed = left_product(values, weights.astype(v.dtype), jnp.float32)
    mixed /= weights.sum(axis=2, keepdims=True)
    return einops.rearrange(mixed.astype(v.dtype), "b g c (r t) -> b t (g r) c", t=q.shape[1])


def _written(keys: Array, values: Array, at: Array, k: Array, v: Array) -> tuple[Array, Array]:
  return keys.at[at].set(k, mode="drop"), values.at[:, at].set(v.T, mode="drop")
