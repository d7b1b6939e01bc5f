"""A pass in which each sequence reads as many tokens as is worth its while, for a CPU.

In a plain pass every sequence reads as many tokens as the others, though one may need a whole frame
and another two words. An accelerator hardly notices, but a CPU pays for each token. So here a pass
is a fixed number of short chunks, which go to the sequences that gain most from them.

Shapes: B sequences, which read up to W tokens each; K chunks of T tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mvot_jax.model.transformer import Transformer
from mvot_jax.sampling.kv_cache import Cache, CachedAttention, ChunkedCache
from mvot_jax.sampling.speculative import DecodeState, expected_gains

_CHUNK = 8  # In tokens.
_PASS_COST = 32  # In tokens: reading the weights from memory, and laying them out.


class PassShape(NamedTuple):
  """A pass of some `chunks` of `size` tokens, of which one sequence may get `width` tokens."""

  chunks: int
  size: int
  width: int


def pass_shapes(sequences: int, width: int) -> tuple[PassShape, ...]:
  """Returns the shapes of a pass: a token for each sequence, a few chunks, and many."""
  chunked = (PassShape(count, _CHUNK, width) for count in (sequences // 2, 2 * sequences))
  return PassShape(sequences, 1, 1), *chunked


def best_shape(state: DecodeState, shapes: Sequence[PassShape]) -> Int[Array, ""]:
  """Returns the index of the shape that is expected to gain the most tokens for its cost."""
  gains = [_best_chunks(state, shape)[0].sum() for shape in shapes]
  costs = [_PASS_COST + shape.chunks * shape.size for shape in shapes]
  return jnp.argmax(jnp.stack(gains) / np.array(costs))


def read_tokens(
  transformer: Transformer, cache: Cache, state: DecodeState, shape: PassShape
) -> tuple[Cache, Float[Array, "B W D"], Int[Array, " B"]]:
  """Runs the model on the best chunks.

  Returns:
    The cache, the states of each sequence's next uncached tokens, and how many of those it read.
  """
  gains, rows, numbers = _best_chunks(state, shape)
  sequences, is_used = len(state.cached), gains > 0
  offsets = numbers[:, None] * shape.size + jnp.arange(shape.size)
  slots = jnp.where(is_used[:, None], jnp.asarray(state.cached)[rows, None] + offsets, 0)
  own_tokens = jnp.asarray(state.tokens)[rows]
  positions, window = transformer.config.positions_and_window(own_tokens, slots)
  vectors = None if state.vectors is None else jnp.asarray(state.vectors)[rows]
  rows = jnp.where(is_used, rows, sequences)  # What is written to this row is dropped.
  attend = CachedAttention(ChunkedCache(rows), cache, slots, window)
  tokens = jnp.take_along_axis(own_tokens, slots, axis=1, mode="clip")
  hidden = transformer.hidden(tokens, positions, attend, scan=False, vectors=vectors)
  by_row = jnp.zeros((sequences, shape.width, hidden.shape[-1]), hidden.dtype)
  reach = jnp.zeros(sequences, jnp.int32).at[rows].add(shape.size, mode="drop")
  return attend.cache, by_row.at[rows[:, None], offsets].set(hidden, mode="drop"), reach


def _best_chunks(state: DecodeState, shape: PassShape) -> tuple[Array, Array, Array]:
  """Returns the expected gain, the sequence and the number of each chunk that a pass reads.

  A sequence always gets its first chunks, with no gap between them.
  """
  totals = expected_gains(state, range(0, shape.width + 1, shape.size))
  gains = jax.lax.cummin(jnp.diff(totals, axis=0), axis=0)
  best, at = jax.lax.top_k(gains.ravel(), shape.chunks)  # Of equal ones, it takes the earlier.
  numbers, rows = jnp.divmod(at, gains.shape[1])
  return best, rows, numbers
