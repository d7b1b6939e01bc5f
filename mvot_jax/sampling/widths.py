"""How many tokens of each sequence the next pass should read."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mvot_jax.sampling.speculative import Rows

_LONG_LADDER = (1, 4, 8, 32, 256)
_CACHE_COST = 8  # In tokens: each further row has a cache of its own to read.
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


def fixed_cost(platform: str) -> int:
  """What a pass costs however narrow it is, in tokens: about a device's FLOPs for a byte read."""
  return 12 if platform == "cpu" else 200


def best_width(rows: Rows, widths: tuple[int, ...], overhead: int) -> Int[Array, ""]:
  """Returns the width that is expected to move the batch on by the most tokens for its cost."""
  offered = np.array(widths)[:, None]
  unread = jnp.minimum(rows.settled - rows.read, offered)
  checked = jnp.clip(rows.drafted - rows.settled, 0, offered - unread)
  chance = jnp.minimum(rows.hits / (rows.hits + rows.misses + 1e-6), 0.999)
  accepted = chance * (1 - chance**checked) / (1 - chance)
  gains = jnp.sum((unread + accepted) * rows.is_active, axis=1)
  costs = overhead + _CACHE_COST * (len(rows.read) - 1) + len(rows.read) * offered[:, 0]
  return jnp.array(widths)[jnp.argmax(gains / costs)]
