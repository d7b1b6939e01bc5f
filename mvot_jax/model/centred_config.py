"""The positions and the window of a small model that sees a frame from where its agent stands."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mvot_jax.model.canvas_config import CanvasConfig, CanvasPosition
from mvot_jax.model.config import NO_CELL

MAX_CODES = 64  # `sampling/centred_passes.py` holds a key for every code in every cell.
_STILL_PAIRS = 2  # The pairs of a head's channels that do not turn. They carry the context's words.
_SPEED_POWER = 0.7  # At 0.5 the frequencies would cover a disc evenly. This favours slow ones.
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class CentredConfig(CanvasConfig):
  """A transformer whose words stand in the agent's cell, and whose drawing is a local rule.

  - A token of the context sees only itself, so its keys and values depend on nothing else.
  - A word of the reply sees all the words, and where each cell of the latest frame lies from it.
  - A cell of the canvas sees itself, the words after the latest frame, and that frame's cells
    within the window in its own row and column.

  Values turn with their cell as keys do, and a head's output is turned back (Miyato et al., 2024).
  So one head can report where many things lie. Words have no positions in time.

  A token's position is a `CanvasPosition`, and then the row and the column in which it stands.

  Attributes:
    agent_codes: The codes of the cells that show the agent.
  """

  agent_codes: tuple[int, ...]

  def __post_init__(self) -> None:
    super().__post_init__()
    object.__setattr__(self, "agent_codes", tuple(self.agent_codes))  # JSON has only lists.
    if self.num_codes > MAX_CODES:
      raise ValueError(f"centred is for at most {MAX_CODES} kinds of cell; got {self.num_codes}")

  @property
  def turns_values(self) -> bool:
    return True

  def window_offsets(self) -> Int[np.ndarray, "2 W"]:
    """Returns the rows and the columns, from a cell of the canvas, of the cells that it sees."""
    offsets = np.indices((2 * self.window + 1,) * 2).reshape(2, -1) - self.window
    return offsets[:, (offsets == 0).any(axis=0)]

  def positions(self, tokens: Int[Array, "*B T"]) -> Array:
    own = super().positions(tokens)
    at = CanvasPosition.unpack(own)
    is_agent = jnp.isin(tokens - self.first_code, np.array(self.agent_codes))
    is_mark = (is_agent | (tokens == self.begin_image)) & (at.in_reply == 0)
    agent = jax.lax.cummax(jnp.where(is_mark, at.index, 0), axis=tokens.ndim - 1)
    is_centred = (at.row == NO_CELL) & (at.in_reply > 0)
    # If the latest frame has no agent, the words stand in the first cell.
    place = [
      jnp.where(is_centred, jnp.take_along_axis(x, agent, axis=-1).clip(0), x)
      for x in (at.row, at.column)
    ]
    return jnp.concatenate([own, jnp.stack(place, axis=-1)], axis=-1)

  def window_mask(self, queries: Array, keys: Array) -> Bool[Array, "*B T S"]:
    q = CanvasPosition.unpack(queries[..., :, None, :-2])
    k = CanvasPosition.unpack(keys[..., None, :, :-2])
    is_word, in_context = k.row == NO_CELL, k.in_reply == 0
    is_latest_word = is_word & in_context & (k.frames == q.frames)
    is_latest_cell = ~is_word & in_context & (k.frames == q.frames - 1)
    down, across = abs(q.row - k.row), abs(q.column - k.column)
    is_near = (down * across == 0) & (down + across <= self.window)
    for_cells = is_latest_word | (is_latest_cell & is_near)
    for_reply = jnp.where(q.row == NO_CELL, is_word | is_latest_cell, for_cells)
    return (k.index == q.index) | ((q.in_reply > 0) & for_reply)

  def rotation(self, positions: Array) -> tuple[Float[Array, "B T H C/2"], ...]:
    """Returns RoPE's cosines and sines for the queries and the keys. Each head has its own."""
    cos, sin = self.turn_at(positions[..., -2], positions[..., -1])
    return cos, sin, cos, sin

  def turn_at(self, row: Array, column: Array) -> tuple[Float[Array, "*B H C/2"], ...]:
    """Returns the cosines and sines for a cell. With no cell, the pairs that turn are zero."""
    row, column = row[..., None, None], column[..., None, None]
    down, across = self._frequencies()
    angles = row * down + column * across
    lengths = (row != NO_CELL) | (np.arange(self.head_dim // 2) < _STILL_PAIRS)
    return lengths * jnp.cos(angles), lengths * jnp.sin(angles)

  def _frequencies(self) -> Float[np.ndarray, "2 H C/2"]:
    """Returns the angle by which each pair turns for a row, and for a column.

    They lie on a spiral, so that each head has slow and fast ones in every direction.
    """
    heads, pairs = self.num_attention_heads, self.head_dim // 2 - _STILL_PAIRS
    numbers = np.arange(heads * pairs).reshape(pairs, heads).T
    speeds = np.pi * ((numbers + 1) / numbers.size) ** _SPEED_POWER
    directions = np.pi * _GOLDEN_RATIO * numbers
    turning = speeds * np.stack([np.cos(directions), np.sin(directions)])
    return np.pad(turning, [(0, 0), (0, 0), (_STILL_PAIRS, 0)]).astype(np.float32)
