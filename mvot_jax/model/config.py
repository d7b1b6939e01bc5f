"""The transformer's sizes, under the names of Hugging Face's `ChameleonConfig`, and its positions.

A config says which position each token has, how that rotates its query and its key, and which keys
are in its window.
"""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from etils import epy

with epy.lazy_imports():  # The benchmark's PyTorch process reads sizes, and must not load JAX.
  import jax
  import jax.numpy as jnp

if TYPE_CHECKING:
  from jaxtyping import Array, Bool, Float, Int

SPATIAL_PAIRS = 3  # Pairs of channels for the row, the column, and a constant that marks cells.
# The angles by which a step turns two pairs. They tell any two steps apart, and neighbours best.
STEP_ANGLES = 2 * np.pi / np.array([5, 40], np.float32)
LEAST_COUPLED_HEAD_DIM = 2 * (SPATIAL_PAIRS + len(STEP_ANGLES) + 2)
NO_CELL = -1
_USUAL_KEYS = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
  """The choices in which families of decoders differ, other than their sizes and positions.

  Attributes:
    qk_norm: The norm of each head's queries and keys.
    biased: The projections that have a bias, such as "q_proj".
    is_tied: Whether the head is the table of embeddings.
    kept_bytes: Stacked layers keep their matrix products for the backward pass if those take no
      more than this, and otherwise compute them again.
  """

  qk_norm: Literal["none", "layer", "rms"]
  biased: tuple[str, ...] = ()
  is_tied: bool = False
  kept_bytes: int = 0


CHAMELEON = Family(qk_norm="layer")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig:
  """A transformer's sizes, with 1D positions. The defaults are Chameleon's and Anole 7B's."""

  vocab_size: int = 65536
  hidden_size: int = 4096
  intermediate_size: int = 11008
  num_hidden_layers: int = 32
  num_attention_heads: int = 32
  num_key_value_heads: int = 32
  max_position_embeddings: int = 4096
  rms_norm_eps: float = 1e-5
  rope_theta: float = 10000.0
  swin_norm: bool = False  # Norms on each branch's output, as in the larger Chameleon.

  def __post_init__(self) -> None:
    heads, shared = self.num_attention_heads, self.num_key_value_heads
    if min(heads, shared, self.hidden_size, self.num_hidden_layers) < 1:
      raise ValueError(f"sizes must be positive; got {self}")
    self._check_head_dim()
    if heads % shared:
      raise ValueError(f"{heads} heads cannot share {shared} key/value heads evenly")

  def _check_head_dim(self) -> None:
    heads = self.num_attention_heads
    if self.hidden_size % (2 * heads):
      raise ValueError(f"a width of {self.hidden_size} does not make {heads} heads of even size")

  @property
  def family(self) -> Family:
    """How its layers differ from those of other families."""
    return CHAMELEON

  @property
  def new_tokens(self) -> int:
    """How many tokens at the end of the vocabulary have rows apart from the pretrained tables."""
    return 0

  @property
  def head_dim(self) -> int:
    """The number of channels in one attention head."""
    return self.hidden_size // self.num_attention_heads

  @property
  def has_window(self) -> bool:
    """True if cells have 2D positions and see only their neighbours."""
    return False

  @property
  def has_coupled_steps(self) -> bool:
    """True if an action of the list and its step of the trace share a position."""
    return False

  @property
  def turns_values(self) -> bool:
    """True if values are rotated as keys are, and a head's output is rotated back."""
    return False

  def hides_keys(self, length: int) -> bool:
    """Returns whether `window_mask` may hide a key in a sequence of this many tokens."""
    return self.has_window

  def positions(self, tokens: Int[Array, "*B T"]) -> Array:
    """Returns the position of each token of causal sequences."""
    return jnp.broadcast_to(jnp.arange(tokens.shape[-1]), tokens.shape)

  def window_mask(self, queries: Array, keys: Array) -> Bool[Array, "*B T S"] | None:
    """Returns the keys in each query's window, given their positions, or None with no window.

    The caller applies the causal mask as well.
    """
    return None

  def positions_and_window(
    self, tokens: Int[Array, "B S"], indices: Int[Array, "B T"]
  ) -> tuple[Array, Bool[Array, "B T S"] | None]:
    """Returns the positions of the tokens at `indices`, and their window over all the tokens."""
    return indices, None

  def rope_frequencies(self) -> Float[Array, " C/2"]:
    """Returns the angle by which each pair of a head's channels turns from token to token."""
    return self.rope_theta ** (-jnp.arange(0, self.head_dim, 2) / self.head_dim)

  def rotation(self, positions: Array) -> tuple[Float[Array, "B T 1 C/2"], ...]:
    """Returns RoPE's cosines and sines for the queries, and then those for the keys."""
    angles = positions[:, :, None, None] * self.rope_frequencies()
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return cos, sin, cos, sin


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama3Scaling:
  """Llama 3's RoPE scaling, which slows the channels that turn slowly, and leaves the fast ones."""

  factor: float
  low_freq_factor: float
  high_freq_factor: float
  original_max_position_embeddings: int

  def __call__(self, frequencies: Float[Array, " C/2"]) -> Float[Array, " C/2"]:
    turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
    kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
    kept = jnp.clip(kept, 0, 1)
    return frequencies * (kept + (1 - kept) / self.factor)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CausalLMConfig(TransformerConfig):
  """The sizes of a pretrained language model: a Llama, a Mistral, a Qwen2 or a Qwen3.

  Attributes:
    text_rows: The rows of its pretrained tables. The tokens from there to `vocab_size` are new.
    head_size: The channels of a head, which need not add up to the width.
    sliding_window: How many tokens a query sees, itself included; 0 for all.
  """

  text_rows: int
  head_size: int
  layout: Family
  rope_scaling: Llama3Scaling | None = None
  sliding_window: int = 0

  def _check_head_dim(self) -> None:
    if self.head_size < 2 or self.head_size % 2:
      raise ValueError(f"head_dim must be even; got {self.head_size}")

  @property
  def family(self) -> Family:
    return self.layout

  @property
  def new_tokens(self) -> int:
    return self.vocab_size - self.text_rows

  @property
  def head_dim(self) -> int:
    return self.head_size

  def hides_keys(self, length: int) -> bool:
    return 0 < self.sliding_window < length

  def window_mask(self, queries: Array, keys: Array) -> Bool[Array, "*B T S"] | None:
    if not self.sliding_window:
      return None
    return queries[..., :, None] - keys[..., None, :] < self.sliding_window

  def positions_and_window(
    self, tokens: Int[Array, "B S"], indices: Int[Array, "B T"]
  ) -> tuple[Array, Bool[Array, "B T S"] | None]:
    if not self.hides_keys(tokens.shape[1]):
      return indices, None
    return indices, self.window_mask(indices, self.positions(tokens))

  def rope_frequencies(self) -> Float[Array, " C/2"]:
    frequencies = super().rope_frequencies()
    return self.rope_scaling(frequencies) if self.rope_scaling else frequencies


class GridPosition(NamedTuple):
  """The last axis of a `GridConfig`'s positions."""

  index: Array  # type: ignore[assignment]
  time: Array  # Counts the tokens that are not codes, so a whole frame has one time.
  row: Array
  column: Array
  next_row: Array  # The row of the cell that this token predicts.
  next_column: Array
  step: Array  # Counts actions: in the list, and then anew from the first frame on.


@dataclasses.dataclass(frozen=True, kw_only=True)
class GridConfig(TransformerConfig):
  """A transformer with relative 2D positions and a window, which runs on grids of any size.

  A cell's key is rotated by its row and column, and a query that draws by those of the cell that it
  predicts. That query sees the text, and the cells near its own in earlier frames. Any other query
  sees everything, but not where cells lie. Nothing in either depends on the size of the grid.

  Each row of a frame must end in the first code. A token's position is a `GridPosition` vector.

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
  def has_window(self) -> bool:
    return True

  @property
  def cell_angle(self) -> float:
    """The angle between neighbouring cells, such that the window makes one whole turn."""
    return 2 * math.pi / (2 * self.window + 1)

  def time_frequencies(self) -> Float[np.ndarray, " N"]:
    """Returns the angle by which each non-spatial pair of channels turns per unit of time."""
    count = self.head_dim // 2 - SPATIAL_PAIRS
    return self.rope_theta ** (-np.arange(count, dtype=np.float32) / count)

  def step_frequencies(self) -> Float[np.ndarray, " N"]:
    """Returns each non-spatial pair's angle per step, which is 0 without coupled steps."""
    return np.zeros_like(self.time_frequencies())

  def opens_step(self, tokens: Int[Array, "*B T"]) -> Bool[Array, "*B T"]:
    """Returns which tokens begin a new step. Without coupled steps, none does."""
    return jnp.zeros(tokens.shape, bool)

  def positions(self, tokens: Int[Array, "*B T"]) -> Array:
    """Returns a `GridPosition` vector for each token, along a new last axis."""
    index = jnp.broadcast_to(jnp.arange(tokens.shape[-1]), tokens.shape)
    is_code = (tokens >= self.first_code) & (tokens < self.first_code + self.num_codes)
    begins, ends_row = tokens == self.begin_image, tokens == self.first_code

    def latest(where: Array, values: Array) -> Array:
      """Returns the rising `values` as they were at the last token where `where` held."""
      return jax.lax.cummax(jnp.where(where, values, 0), axis=tokens.ndim - 1)

    rows = jnp.cumsum(ends_row, axis=-1)
    next_cell = rows - latest(begins, rows), index - latest(begins | ends_row, index)
    cell = (jnp.where(is_code, jnp.roll(x, 1, axis=-1), NO_CELL) for x in next_cell)
    predicted = (jnp.where(is_code | begins, x, NO_CELL) for x in next_cell)
    steps = jnp.cumsum(self.opens_step(tokens), axis=-1)
    steps -= latest(begins & (jnp.cumsum(begins, axis=-1) == 1), steps)
    return jnp.stack([index, jnp.cumsum(~is_code, axis=-1), *cell, *predicted, steps], axis=-1)

  def window_mask(self, queries: Array, keys: Array) -> Bool[Array, "*B T S"]:
    q, k = _unpack_positions(queries[..., :, None, :]), _unpack_positions(keys[..., None, :, :])
    distance = jnp.maximum(abs(q.next_row - k.row), abs(q.next_column - k.column))
    is_near = (distance <= self.window) & (k.time < q.time)
    return (q.next_row == NO_CELL) | (k.row == NO_CELL) | is_near

  def rotation(self, positions: Array) -> tuple[Float[Array, "B T 1 C/2"], ...]:
    """Returns RoPE's cosines and sines for the queries and then the keys, from 2D positions.

    Queries that predict no cell are also scaled by the logarithm of the context's length.
    """
    at = _unpack_positions(positions[:, :, None, None])
    in_time = at.time * self.time_frequencies() + at.step * self.step_frequencies()
    scale = jnp.where(at.next_row == NO_CELL, softmax_sharpness(at.index), 1)
    queries = self.cos_and_sin(at.next_row, at.next_column, in_time, scale)
    return *queries, *self.cos_and_sin(at.row, at.column, in_time, 1)

  def cos_and_sin(
    self, row: Array, column: Array, in_time: Array, scale: Array | float
  ) -> tuple[Array, Array]:
    """Returns the scaled rotation for a cell, or for none, given the angles of the other pairs."""
    in_space = jnp.concatenate([row, column, 0 * row], axis=-1) * self.cell_angle
    angles = jnp.concatenate([in_space, in_time], axis=-1)
    lengths = scale * ((row != NO_CELL) | (np.arange(self.head_dim // 2) >= SPATIAL_PAIRS))
    return lengths * jnp.cos(angles), lengths * jnp.sin(angles)

  def positions_and_window(
    self, tokens: Int[Array, "B S"], indices: Int[Array, "B T"]
  ) -> tuple[Array, Bool[Array, "B T S"]]:
    keys = self.positions(tokens)
    queries = jnp.take_along_axis(keys, indices[..., None], axis=1, mode="clip")
    return queries, self.window_mask(queries, keys)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CoupledConfig(GridConfig):
  """A grid transformer with position coupling (Cho et al., 2024), for lists of any length.

  The nth action of the list and the nth step of the trace have the same position, so the next
  action always lies one step ahead. Among the pairs of channels after the spatial ones, two turn
  with the step, one with each token, and the rest not at all.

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

  @property
  def has_coupled_steps(self) -> bool:
    return True

  def time_frequencies(self) -> Float[np.ndarray, " N"]:
    """Returns one radian per unit of time for one pair of channels, and 0 for the others."""
    return np.eye(self.head_dim // 2 - SPATIAL_PAIRS, dtype=np.float32)[len(STEP_ANGLES)]

  def step_frequencies(self) -> Float[np.ndarray, " N"]:
    """Returns `STEP_ANGLES` for the first two non-spatial pairs, and 0 for the others."""
    return np.pad(STEP_ANGLES, (0, self.head_dim // 2 - SPATIAL_PAIRS - len(STEP_ANGLES)))

  def opens_step(self, tokens: Int[Array, "*B T"]) -> Bool[Array, "*B T"]:
    return jnp.isin(tokens, np.array(self.step_tokens))


def softmax_sharpness(index: Array) -> Array:
  """Returns the scale of a query that sees all the tokens up to its index.

  This scalable softmax (Nakanishi, 2025) keeps one cell from being lost among a thousand.
  """
  return jnp.maximum(1, jnp.log(index + 1) / math.log(_USUAL_KEYS))


def _unpack_positions(positions: Array) -> GridPosition:
  return GridPosition(*jnp.moveaxis(positions, -1, 0))
