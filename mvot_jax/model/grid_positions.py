"""Relative 2D positions and neighbourhood attention, so that a model runs on grids of any size.

A cell's key is rotated by its row and column, and a query that draws by those of the cell that it
predicts. That query sees the text, and the cells near its own in earlier frames. Any other query
sees everything, and none of the places of cells. Nothing in either depends on the size of the grid.

With position coupling (Cho et al., 2024), nothing depends on the length of the list either.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mvot_jax.model.config import TransformerConfig

SPATIAL_PAIRS = 3  # Of a head's channels: the row, the column, and a constant that only cells have.
# Turns of a step. Together they tell any two steps of a list apart, and neighbours best.
STEP_ANGLES = 2 * np.pi / np.array([5, 40], np.float32)
LEAST_COUPLED_HEAD_DIM = 2 * (SPATIAL_PAIRS + len(STEP_ANGLES) + 2)
_NOWHERE = -1
_USUAL_KEYS = 64


class Fields(NamedTuple):
  """The last axis of `Coordinates`."""

  index: Array  # type: ignore[assignment]
  time: Array  # Counts the tokens that are no codes, so a whole frame has one time.
  row: Array
  column: Array
  next_row: Array
  next_column: Array
  step: Array  # Counts actions: in the list, and then anew from the first frame on.


Coordinates = Int[Array, "*B T 7"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GridConfig(TransformerConfig):
  """For frames whose rows each end in the first code.

  Attributes:
    window: How many cells away a query that draws may look.
  """

  window: int
  first_code: int
  num_codes: int
  begin_image: int

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.head_dim <= 2 * SPATIAL_PAIRS:
      raise ValueError(f"a window needs heads of 8 channels or more; these have {self.head_dim}")

  @property
  def cell_angle(self) -> float:
    """Between neighbours. The window makes one whole turn."""
    return 2 * math.pi / (2 * self.window + 1)

  def time_frequencies(self) -> Float[np.ndarray, " N"]:
    count = self.head_dim // 2 - SPATIAL_PAIRS
    return self.rope_theta ** (-np.arange(count, dtype=np.float32) / count)

  def step_frequencies(self) -> Float[np.ndarray, " N"]:
    return np.zeros_like(self.time_frequencies())

  def opens_step(self, tokens: Int[Array, "*B T"]) -> Bool[Array, "*B T"]:
    return jnp.zeros(tokens.shape, bool)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CoupledConfig(GridConfig):
  """The nth action of the list and the nth step of the trace have the same position.

  So the next action always lies one step ahead, however long the list is. Of the pairs of channels
  after the spatial ones, two turn with the step, one with each token, and the rest not at all.

  Attributes:
    step_tokens: The actions, and the token that ends the list.
  """

  step_tokens: tuple[int, ...]

  def __post_init__(self) -> None:
    super().__post_init__()
    object.__setattr__(self, "step_tokens", tuple(self.step_tokens))  # JSON has only lists.
    if self.head_dim < LEAST_COUPLED_HEAD_DIM:
      raise ValueError(
        f"coupled_steps needs heads of {LEAST_COUPLED_HEAD_DIM} channels or more: {self.head_dim}"
      )

  def time_frequencies(self) -> Float[np.ndarray, " N"]:
    return np.eye(self.head_dim // 2 - SPATIAL_PAIRS, dtype=np.float32)[len(STEP_ANGLES)]

  def step_frequencies(self) -> Float[np.ndarray, " N"]:
    return np.pad(STEP_ANGLES, (0, self.head_dim // 2 - SPATIAL_PAIRS - len(STEP_ANGLES)))

  def opens_step(self, tokens: Int[Array, "*B T"]) -> Bool[Array, "*B T"]:
    return jnp.isin(tokens, np.array(self.step_tokens))


def coordinates(tokens: Int[Array, "*B T"], config: GridConfig) -> Coordinates:
  """Of causal sequences. Each token's depend only on the tokens up to it."""
  index = jnp.broadcast_to(jnp.arange(tokens.shape[-1]), tokens.shape)
  is_code = (tokens >= config.first_code) & (tokens < config.first_code + config.num_codes)
  begins, ends_row = tokens == config.begin_image, tokens == config.first_code

  def latest(where: Array, values: Array) -> Array:
    return jax.lax.cummax(jnp.where(where, values, 0), axis=tokens.ndim - 1)

  rows = jnp.cumsum(ends_row, axis=-1)
  following = rows - latest(begins, rows), index - latest(begins | ends_row, index)
  own = (jnp.where(is_code, jnp.roll(x, 1, axis=-1), _NOWHERE) for x in following)
  predicted = (jnp.where(is_code | begins, x, _NOWHERE) for x in following)
  steps = jnp.cumsum(config.opens_step(tokens), axis=-1)
  steps -= latest(begins & (jnp.cumsum(begins, axis=-1) == 1), steps)
  return jnp.stack([index, jnp.cumsum(~is_code, axis=-1), *own, *predicted, steps], axis=-1)


def sees(queries: Coordinates, keys: Coordinates, config: GridConfig) -> Bool[Array, "*B T S"]:
  """What the window leaves in view. The causal mask comes on top of it."""
  q, k = _fields(queries[..., :, None, :]), _fields(keys[..., None, :, :])
  distance = jnp.maximum(abs(q.next_row - k.row), abs(q.next_column - k.column))
  is_near = (distance <= config.window) & (k.time < q.time)
  return (q.next_row == _NOWHERE) | (k.row == _NOWHERE) | is_near


def rotations(at: Coordinates, config: GridConfig) -> tuple[Float[Array, "B T 1 C/2"], ...]:
  """The cosines and sines of the queries, and then of the keys."""
  found = _fields(at[:, :, None, None])
  in_time = found.time * config.time_frequencies() + found.step * config.step_frequencies()

  def turned(row: Array, column: Array, scale: Array | float) -> tuple[Array, Array]:
    in_space = jnp.concatenate([row, column, 0 * row], axis=-1) * config.cell_angle
    angles = jnp.concatenate([in_space, in_time], axis=-1)
    lengths = scale * ((row != _NOWHERE) | (np.arange(config.head_dim // 2) >= SPATIAL_PAIRS))
    return lengths * jnp.cos(angles), lengths * jnp.sin(angles)

  # Scalable softmax (Nakanishi, 2025): or one cell would be lost among a thousand.
  sharpness = jnp.maximum(1, jnp.log(found.index + 1) / math.log(_USUAL_KEYS))
  scale = jnp.where(found.next_row == _NOWHERE, sharpness, 1)
  return *turned(found.next_row, found.next_column, scale), *turned(found.row, found.column, 1)


def _fields(at: Coordinates) -> Fields:
  return Fields(*jnp.moveaxis(at, -1, 0))
