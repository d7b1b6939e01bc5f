"""The positions and the windows of small models that draw in parallel, on a canvas.

context: BOS words BEGIN frame END words        reply: SEP BEGIN canvas END caption
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mvot_jax.model.config import NO_CELL, GridConfig, GridPosition, softmax_sharpness

BOX = 3  # A Sudoku's box has this many cells along a side, and its grid this many boxes.
# These pairs of channels turn with the row in a box, the box's row, the column in a box, the box's
# column, and whether a cell is on the canvas.
BOX_PAIRS = 5


class CanvasPosition(NamedTuple):
  """The last axis of a `CanvasConfig`'s positions. The first four are those of a `GridPosition`."""

  index: Array  # type: ignore[assignment]
  time: Array
  row: Array
  column: Array
  frames: Array  # Counts the frames of the context that have ended.
  in_reply: Array  # 1 from the first separator on.

  @classmethod
  def unpack(cls, positions: Array) -> "CanvasPosition":
    """Splits positions along their last axis."""
    return cls(*jnp.moveaxis(positions, -1, 0))

  def pack(self) -> Array:
    """Undoes `unpack`. The fields are broadcast to one shape."""
    return jnp.stack(jnp.broadcast_arrays(*self), axis=-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CanvasConfig(GridConfig):
  """A grid transformer that tells a canvas from a frame. Its contexts must have no separator."""

  end_image: int
  sep: int

  def positions(self, tokens: Int[Array, "*B T"]) -> Array:
    """Returns a `CanvasPosition` vector for each token, along a new last axis."""
    at = GridPosition(*jnp.moveaxis(super().positions(tokens), -1, 0))
    in_reply = jnp.cumsum(tokens == self.sep, axis=-1) > 0
    frames = jnp.cumsum((tokens == self.end_image) & ~in_reply, axis=-1)
    return CanvasPosition(at.index, at.time, at.row, at.column, frames, in_reply).pack()


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalConfig(CanvasConfig):
  """A transformer whose drawing is a local rule, which runs on grids of any size.

  - A cell of the context sees only itself, so its keys and values depend on its code alone.
  - A word of the context sees only the words since the frame before it.
  - A cell of the canvas sees its neighbours in the latest frame, and the words after that frame.
  - A word of the reply sees all the words, and the latest frame's cells, but not where they lie.

  So a new code depends only on its neighbourhood and on the step's words, and words depend on the
  frame only through how often each code is in it. `sampling/local_sampler.py` makes use of both.
  """

  def window_mask(self, queries: Array, keys: Array) -> Bool[Array, "*B T S"]:
    q = CanvasPosition.unpack(queries[..., :, None, :])
    k = CanvasPosition.unpack(keys[..., None, :, :])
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
    at = CanvasPosition.unpack(positions[:, :, None, None])
    in_time = at.time * self.time_frequencies()
    scale = jnp.where((at.row == NO_CELL) & (at.in_reply > 0), softmax_sharpness(at.index), 1)
    queries = self.cos_and_sin(at.row, at.column, in_time, scale)
    return *queries, *self.cos_and_sin(at.row, at.column, in_time, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BoxConfig(CanvasConfig):
  """A transformer for Sudoku, whose heads can pick out a cell's row, its column or its box.

  A cell of the context sees only itself. Any other token sees all that comes before it, but for the
  ends of rows, the cells of older frames, and any cell in its own place.
  """

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.head_dim <= 2 * BOX_PAIRS:
      raise ValueError(f"boxes need heads of 12 channels or more; these have {self.head_dim}")

  def time_frequencies(self) -> Float[np.ndarray, " N"]:
    count = self.head_dim // 2 - BOX_PAIRS
    return self.rope_theta ** (-np.arange(count, dtype=np.float32) / count)

  def window_mask(self, queries: Array, keys: Array) -> Bool[Array, "*B T S"]:
    q = CanvasPosition.unpack(queries[..., :, None, :])
    k = CanvasPosition.unpack(keys[..., None, :, :])
    is_recent_cell = (k.frames >= q.frames - 1) & (k.column < BOX**2)
    is_recent_cell &= (k.row != q.row) | (k.column != q.column)
    in_context = (q.row != NO_CELL) & (q.in_reply == 0)
    return jnp.where(in_context, k.index == q.index, (k.row == NO_CELL) | is_recent_cell)

  def rotation(self, positions: Array) -> tuple[Float[Array, "B T 1 C/2"], ...]:
    """Returns RoPE's cosines and sines, which are the same for the queries and for the keys."""
    at = CanvasPosition.unpack(positions[:, :, None, None])
    thirds = jnp.concatenate([at.row, at.row // BOX, at.column, at.column // BOX], axis=-1)
    in_space = [thirds % BOX * (2 * np.pi / BOX), at.in_reply * np.pi]
    angles = jnp.concatenate([*in_space, at.time * self.time_frequencies()], axis=-1)
    lengths = (at.row != NO_CELL) | (np.arange(self.head_dim // 2) >= BOX_PAIRS)
    cos, sin = lengths * jnp.cos(angles), lengths * jnp.sin(angles)
    return cos, sin, cos, sin
