"""The positions and the window of a small model that draws in parallel.

    context: BOS words BEGIN frame END words        reply: SEP BEGIN canvas END caption

- A cell of the context sees only itself, so its keys and values depend on its code alone.
- A word of the context sees only the words since the frame before it.
- A cell of the canvas sees its neighbours in the latest frame, and the words after that frame.
- A word of the reply sees all the words, and every cell of the latest frame, but not where it lies.

So a new code depends on its neighbourhood and on the step's words, and on nothing else. Words
depend on the frame only through the number of each code. `sampling/local_sampler.py` uses both.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mvot_jax.model.config import NO_CELL, GridConfig, GridPosition, softmax_sharpness


class LocalPosition(NamedTuple):
  """The last axis of a `LocalConfig`'s positions. The first four are those of a `GridPosition`."""

  index: Array  # type: ignore[assignment]
  time: Array
  row: Array
  column: Array
  frames: Array  # Counts the frames of the context that have ended.
  in_reply: Array  # 1 from the first separator on.

  @classmethod
  def unpack(cls, positions: Array) -> "LocalPosition":
    """Splits positions along their last axis."""
    return cls(*jnp.moveaxis(positions, -1, 0))

  def pack(self) -> Array:
    """Undoes `unpack`. The fields are broadcast to one shape."""
    return jnp.stack(jnp.broadcast_arrays(*self), axis=-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalConfig(GridConfig):
  """A grid transformer whose drawing is a local rule. Its contexts must have no separator."""

  end_image: int
  sep: int

  def positions(self, tokens: Int[Array, "*B T"]) -> Array:
    """Returns a `LocalPosition` vector for each token, along a new last axis."""
    at = GridPosition(*jnp.moveaxis(super().positions(tokens), -1, 0))
    in_reply = jnp.cumsum(tokens == self.sep, axis=-1) > 0
    frames = jnp.cumsum((tokens == self.end_image) & ~in_reply, axis=-1)
    return LocalPosition(at.index, at.time, at.row, at.column, frames, in_reply).pack()

  def window_mask(self, queries: Array, keys: Array) -> Bool[Array, "*B T S"]:
    q = LocalPosition.unpack(queries[..., :, None, :])
    k = LocalPosition.unpack(keys[..., None, :, :])
    is_word, in_context = k.row == NO_CELL, k.in_reply == 0
    is_latest_word = is_word & in_context & (k.frames == q.frames)
    is_latest_cell = ~is_word & in_context & (k.frames == q.frames - 1)
    is_near = jnp.maximum(abs(q.row - k.row), abs(q.column - k.column)) <= self.window
    for_words = jnp.where(q.in_reply, is_word | is_latest_cell, is_latest_word)
    for_cells = jnp.where(
      q.in_reply, is_latest_word | (is_latest_cell & is_near), k.index == q.index
    )
    return jnp.where(q.row == NO_CELL, for_words, for_cells)

  def rotation(self, positions: Array) -> tuple[Float[Array, "B T 1 C/2"], ...]:
    """Returns RoPE's cosines and sines for the queries and then the keys, from 2D positions."""
    at = LocalPosition.unpack(positions[:, :, None, None])
    in_time = at.time * self.time_frequencies()
    scale = jnp.where((at.row == NO_CELL) & (at.in_reply > 0), softmax_sharpness(at.index), 1)
    queries = self.cos_and_sin(at.row, at.column, in_time, scale)
    return *queries, *self.cos_and_sin(at.row, at.column, in_time, 1)
