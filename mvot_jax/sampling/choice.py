"""From logits to tokens: the greedy or sampled choice, and its log probability."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from mvot_jax.model import hardware

FREE = -1  # Among forced tokens, this stands where the model chooses.


def sample_tokens(
  logits: Float[Array, "B T V"],
  keys: UInt32[Array, "B 2"],
  counters: Int[Array, "B T"],
  temperature: float,
  top_p: float,
) -> Int[Array, "B T"]:
  """Chooses a token from each row of logits: the likeliest at temperature 0, or else at random.

  Each counter gives its own random key, so a token does not depend on the pass that chose it.
  """
  if not temperature:
    return hardware.current_profile().argmax(logits)
  logits = (logits - logits.max(axis=-1, keepdims=True)) / temperature
  if top_p < 1:
    logits = _keep_nucleus(logits, top_p)

  def sample_token(key: Array, counter: Array, logits: Array) -> Array:
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    return jax.random.categorical(jax.random.fold_in(key, counter), logits)

  return jax.vmap(jax.vmap(sample_token, (None, 0, 0)))(keys, counters, logits)


def chosen_log_probs(
  chosen: Int[Array, "B T"], logits: Float[Array, "B T V"]
) -> Float[Array, "B T"]:
  """Returns the log probability of each chosen token."""
  profile = hardware.current_profile()
  shifted = logits - profile.materialize(logits.max(axis=-1, keepdims=True))
  total = profile.row_sums(jnp.exp(shifted))
  return (jnp.take_along_axis(shifted, chosen[..., None], axis=-1) - jnp.log(total))[..., 0]


def _keep_nucleus(logits: Float[Array, "... V"], top_p: float) -> Float[Array, "... V"]:
  """Keeps the fewest tokens that together have probability `top_p` (Holtzman et al., 2020)."""
  ranked = jnp.sort(logits, descending=True)
  probabilities = jax.nn.softmax(ranked)
  is_kept = jnp.cumsum(probabilities, axis=-1) - probabilities < top_p
  threshold = jnp.min(ranked, axis=-1, where=is_kept, initial=jnp.inf, keepdims=True)
  return jnp.where(logits >= threshold, logits, -jnp.inf)
