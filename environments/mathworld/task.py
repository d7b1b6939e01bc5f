"""MathWorld as a task: each sentence is an action, and the answer is the last quantity.

The state is who holds how many. A caption says it, and a frame shows it as a board: the person's
badge, then a bead for each thing held, ten to a cell.
"""

import colorsys
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.art import CELL_PIXELS, Canvas, mosaic
from mvot_jax.environments.game import Game, Variety
from mvot_jax.environments.mathworld import stories
from mvot_jax.environments.mathworld.stories import MAX_DEPTH, MAX_QUANTITY, NAMES, Story
from mvot_jax.environments.simulator import Simulator, SimulatorTask
from mvot_jax.episode import Frame, Size
from mvot_jax.splits import problem_key, split_of_key
from mvot_jax.task import Defaults, Problem, Wording

_BOARD_SIZE = 4
_BEADS_PER_CELL = 10
_SMALL_CASTS = (2, 2, 3, 4, 8, 16)


class Holding(NamedTuple):
  """The state of a story: who holds how many."""

  agent: str = ""  # It is empty before the first sentence.
  quantity: int = 0

  @property
  def size(self) -> int:
    """The cells along a side of its frame."""
    return _BOARD_SIZE


class MathWorld(Simulator):
  """The rules of a story: its first sentence sets the state, and each later one changes it."""

  name = "mathworld"
  sizes = (1, 2, 3, 4, 5, 6)  # A story's size is its depth.
  max_actions = MAX_DEPTH + 1

  def sample(
    self, rng: np.random.Generator, size: int, variety: Variety = Variety()
  ) -> tuple[Holding, list[str]]:
    """Samples a story, and returns the empty first state and the story's sentences.

    In an ordinary story, whether the agent gains is a parity (XOR) function of who the agent is,
    who the sentence's subject is, and the verb. None of the three predicts the sign alone, so a
    small model learns it late or never. A story with `variety.broad` is easier: it has few people,
    usually the same agent, and always the giver as the subject.
    """
    if not variety.broad:
      return Holding(), stories.generate_story(rng, size).sentences
    cast = stories.NAMES[: grid.pick(rng, _SMALL_CASTS)]
    cast += cast[:1] * (2 * len(cast) - 1)  # Repeats make the first person the likeliest.
    return Holding(), stories.generate_story(rng, size, cast, stories.GIVING).sentences

  def step(self, state: Holding, action: str) -> Holding:
    if not state.agent:
      first = stories.read_opening(action)
      return Holding(first.agent, first.quantity)
    change = stories.read_transfer(action, state.agent).change
    return Holding(state.agent, state.quantity + change)

  def answer(self, state: Holding) -> str:
    return str(state.quantity)

  def render(self, state: Holding) -> Frame:
    return draw_board(*state)

  def caption(self, state: Holding) -> str:
    return f"{state.agent} has {state.quantity}." if state.agent else ""

  def to_json(self, state: Holding) -> dict[str, Any]:
    """Returns only the board's size, because every story starts from the same empty state."""
    return {"size": _BOARD_SIZE}

  def from_json(self, record: Mapping[str, Any]) -> Holding:
    """Returns the empty state that every story starts from, whatever the record."""
    return Holding()


class MathWorldTask(SimulatorTask):
  """Stories in free text: any sentence is an action."""

  rules = "The badge stands for a person, and each bead for one thing that they hold."
  defaults = Defaults(
    context="step",  # The task tests what a model can carry from one sentence to the next.
    broad_share=0.6,
    # A row is a few sentences with their states, so a batch can hold many.
    flags={
      "steps": 8000,
      "batch_size": 16,
      "branches": 4,
      "number_steps": False,
      "end_rows": False,
    },
  )
  is_built_in = True
  has_margins = True
  is_pure = True
  has_grid_sizes = False

  def sample(self, rng: np.random.Generator, size: Size, variety: Variety) -> tuple[Any, list[str]]:
    return self.game.sample(rng, size, variety)

  def generate_problem(self, rng: np.random.Generator, size: Size, variety: Variety) -> Problem:
    """Generates a story with `size` transfers. The problem's own size is that of the board."""
    return self.simulate(*self.sample(rng, size, variety))

  def identity(self, state: Holding, size: Size) -> str:
    """Returns a constant, because all stories share a first state and differ only in their text."""
    return self.name

  def _read_size(self, size: int) -> int:
    """Returns the size unchecked, because it is a story's depth and not the side of a grid."""
    return size

  def _read_wording(self, game: Game) -> Wording:
    return Wording(instruction="", actions={}, ending="How many now? ")

  def _check_attributes(self, game: Game) -> None:
    """Checks nothing, because this game has no instruction and no fixed set of actions."""


TASK = MathWorldTask(MathWorld())


def generate_test_stories(depth: int, count: int, seed: int) -> list[Story]:
  """Generates distinct stories of the test split. A larger `count` only appends to the list."""
  rng = np.random.default_rng([seed, depth])
  found: dict[str, Story] = {}
  while len(found) < count:
    story = stories.generate_story(rng, depth)
    key = problem_key(MathWorld.name, story.sentences)
    if key not in found and split_of_key(key) == "test":
      found[key] = dataclasses.replace(story, id=f"depth{depth}-{len(found)}")
  return list(found.values())


def draw_board(agent: str, quantity: int) -> Frame:
  """Returns the frame of a state. With no `agent`, it is the empty board that starts a story."""
  if agent not in ("", *NAMES) or not 0 <= quantity <= MAX_QUANTITY:
    raise ValueError(f"the board shows up to {MAX_QUANTITY} things, of one of {', '.join(NAMES)}")
  starts = range(0, MAX_QUANTITY, _BEADS_PER_CELL)
  counts = (min(max(quantity - start, 0), _BEADS_PER_CELL) for start in starts)
  return mosaic([_draw_badge(agent), *map(_draw_beads, counts)], _BOARD_SIZE)


def read_board(frame: Frame) -> Holding | None:
  """Returns the state that a frame shows, or None unless it is one badge followed by beads."""
  if frame.shape[:2] != (_BOARD_SIZE * CELL_PIXELS,) * 2:
    return None
  cells = frame.reshape(_BOARD_SIZE, CELL_PIXELS, _BOARD_SIZE, -1).swapaxes(1, 2)
  meanings, tiles = _known_tiles()
  closeness = cells.reshape(_BOARD_SIZE**2, -1) @ (2 * tiles.T) - np.sum(tiles**2, axis=1)
  agent, *counts = (meanings[index] for index in np.argmax(closeness, axis=1))
  if agent in NAMES and all(isinstance(count, int) for count in counts):
    return Holding(agent, sum(counts))
  return None


@functools.cache
def _known_tiles() -> tuple[list[Any], np.ndarray]:
  """Returns what each tile means, a name or a number of beads, and its pixels as a row."""
  names, counts = ["", *NAMES], range(_BEADS_PER_CELL + 1)
  tiles = np.array([*map(_draw_badge, names), *map(_draw_beads, counts)], float)
  return [*names, *counts], tiles.reshape(len(tiles), -1)


@functools.cache
def _draw_badge(agent: str) -> Frame:
  colour = "#8a8f99"
  if agent:
    channels = colorsys.hsv_to_rgb(NAMES.index(agent) / len(NAMES), 0.85, 0.7)
    colour = "#" + bytes(round(255 * channel) for channel in channels).hex()
  canvas = Canvas("white")
  canvas.disc((16, 16), 15, colour)
  canvas.text((16, 16), agent[:1] or "?", 24, "white")
  return canvas.pixels()


@functools.cache
def _draw_beads(count: int) -> Frame:
  canvas = Canvas("white")
  canvas.box((1, 1), (31, 31), "#f1ead9")
  for row, col in (divmod(bead, 5) for bead in range(count)):
    x, y = 2.5 + 5.6 * col, 3 + 14 * row
    canvas.box((x, y), (x + 4.5, y + 12), "#23407a")
  return canvas.pixels()
