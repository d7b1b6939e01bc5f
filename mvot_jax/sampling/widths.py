"""How many tokens of each sequence the next pass should read."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mvot_jax.model.kv_cache import WIDEST_PASS
from mvot_jax.sampling.speculative import Rows, Values

_LONG_LADDER = (1, 8, 16, 32, WIDEST_PASS)
_CACHE_COST = 8  # In tokens: each further row has a cache of its own to read.
_PACKING_COST = 12  # In tokens: for a product with more than one, a CPU lays the weights out anew.
_SWAYED = 0.01  # The share of choices that a wrong token further back changes.
_WORDS = 8  # Room for a step's words beside its frame.


def ladder(frame_tokens: int, drafts: bool, is_brief: bool = False) -> tuple[int, ...]:
  """The widths on offer. They are few, because each compiles the whole model again.

  Work that `is_brief` takes less time than compiling one more would.
  """
  step = frame_tokens + _WORDS
  if step > _LONG_LADDER[-1]:
    return _LONG_LADDER if drafts else (1, _LONG_LADDER[-1])
  quarter, half, whole = (8 * math.ceil(step * share / 8) for share in (0.25, 0.5, 1))
  if not drafts:
    return 1, whole
  return (1, half) if is_brief else (1, quarter, whole)


def best_width(rows: Rows, widths: tuple[int, ...], overhead: int) -> Int[Array, ""]:
  """Returns the width that is expected to move the batch on by the most tokens for its cost."""
  offered = np.array(widths)[:, None]
  unread = jnp.minimum(rows.settled - rows.read, offered)
  checked = jnp.clip(rows.drafted - rows.settled, 0, offered - unread)
  wrong = 1 - rows.hits / (rows.hits + rows.misses + 1e-6)
  # A pass also mends the draft past its first wrong token, except where two wrong ones adjoin.
  accepted = (_run_length(wrong, checked) + _run_length(wrong**2 + _SWAYED, checked)) / 2
  gains = jnp.sum((unread + accepted) * rows.is_active, axis=1)
  tokens = len(rows.read) * offered[:, 0]
  costs = overhead + _CACHE_COST * (len(rows.read) - 1) + _PACKING_COST * (tokens > 1) + tokens
  return jnp.array(widths)[jnp.argmax(gains / costs)]


def _run_length(wrong: Values, checked: Int[Array, "W B"]) -> Float[Array, "W B"]:
  """How many of the checked tokens come before the first wrong one, on average."""
  chance = jnp.clip(1 - wrong, 0, 0.999)
  return chance * (1 - chance**checked) / (1 - chance)
