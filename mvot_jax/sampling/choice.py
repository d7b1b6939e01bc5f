"""From logits to tokens."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from mvot_jax.model import profiles


def choose(
  logits: Float[Array, "B T V"],
  keys: UInt32[Array, "B 2"],
  places: Int[Array, "B T"],
  temperature: float,
  top_p: float,
) -> Int[Array, "B T"]:
  """Each place has its own random key, so a token does not depend on the pass that chose it."""
  if not temperature:
    return profiles.current().argmax(logits)
  logits = (logits - logits.max(axis=-1, keepdims=True)) / temperature
  if top_p < 1:
    logits = _nucleus(logits, top_p)

  def draw(key: Array, place: Array, logits: Array) -> Array:
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    return jax.random.categorical(jax.random.fold_in(key, place), logits)

  return jax.vmap(jax.vmap(draw, (None, 0, 0)))(keys, places, logits)


def log_probs_of(chosen: Int[Array, "B T"], logits: Float[Array, "B T V"]) -> Float[Array, "B T"]:
  device = profiles.current()
  below_peak = logits - device.materialize(logits.max(axis=-1, keepdims=True))
  total = device.row_sums(jnp.exp(below_peak))
  return (jnp.take_along_axis(below_peak, chosen[..., None], axis=-1) - jnp.log(total))[..., 0]


def _nucleus(logits: Float[Array, "... V"], top_p: float) -> Float[Array, "... V"]:
  """Keeps the fewest tokens that together have probability `top_p` (Holtzman et al., 2020)."""
  ranked = jnp.sort(logits, descending=True)
  chances = jax.nn.softmax(ranked)
  is_kept = jnp.cumsum(chances, axis=-1) - chances < top_p
  least = jnp.min(ranked, axis=-1, where=is_kept, initial=jnp.inf, keepdims=True)
  return jnp.where(logits >= least, logits, -jnp.inf)
