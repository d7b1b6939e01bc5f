"""MathWorld as a task: each sentence is an action, and the answer is the last quantity.

The state is who holds how many. A frame draws it, and a caption says it.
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
from mvot_jax.environments.mathworld.stories import MAX_DEPTH, MOST_HELD, NAMES, Story
from mvot_jax.environments.simulator import Simulator, SimulatorTask
from mvot_jax.episode import Frame, Size
from mvot_jax.splits import problem_key, split_of_key
from mvot_jax.task import Defaults, Problem, Wording

SIZE = 4
_BEADS_IN_A_CELL = 10


def draw(agent: str, quantity: int) -> Frame:
  """With no `agent`, the empty board that a story starts from."""
  if agent not in ("", *NAMES) or not 0 <= quantity <= MOST_HELD:
    raise ValueError(f"the board shows up to {MOST_HELD} things, of one of {', '.join(NAMES)}")
  starts = range(0, MOST_HELD, _BEADS_IN_A_CELL)
  counts = (min(max(quantity - start, 0), _BEADS_IN_A_CELL) for start in starts)
  return mosaic([_badge(agent), *map(_beads, counts)], SIZE)


def read(frame: Frame) -> tuple[str, int] | None:
  """The badge's owner and the number of beads; None unless the first cell alone is a badge."""
  if frame.shape[:2] != (SIZE * CELL_PIXELS,) * 2:
    return None
  cells = frame.reshape(SIZE, CELL_PIXELS, SIZE, -1).swapaxes(1, 2).reshape(SIZE**2, -1)
  meanings, tiles = _known_tiles()
  nearest = np.argmax(cells @ (2 * tiles.T) - np.sum(tiles**2, axis=1), axis=1)
  agent, *counts = (meanings[index] for index in nearest)
  beads = [count for count in counts if isinstance(count, int)]
  return (agent, sum(beads)) if agent in NAMES and len(beads) == len(counts) else None  # type: ignore[return-value]


@functools.cache
def _known_tiles() -> tuple[list[str | int], np.ndarray]:
  names, counts = ["", *NAMES], range(_BEADS_IN_A_CELL + 1)
  tiles = np.array([*map(_badge, names), *map(_beads, counts)], float)
  return [*names, *counts], tiles.reshape(len(tiles), -1)


@functools.cache
def _badge(agent: str) -> Frame:
  canvas, colour = Canvas("white"), "#8a8f99"
  if agent:
    channels = colorsys.hsv_to_rgb(NAMES.index(agent) / len(NAMES), 0.85, 0.7)
    colour = "#" + bytes(round(255 * channel) for channel in channels).hex()
  canvas.disc((16, 16), 15, colour)
  canvas.text((16, 16), agent[:1] or "?", 24, "white")
  return canvas.pixels()


@functools.cache
def _beads(count: int) -> Frame:
  canvas = Canvas("white")
  canvas.box((1, 1), (31, 31), "#f1ead9")
  for row, col in (divmod(bead, 5) for bead in range(count)):
    x, y = 2.5 + 5.6 * col, 3 + 14 * row
    canvas.box((x, y), (x + 4.5, y + 12), "#23407a")
  return canvas.pixels()


_SMALL_CASTS = (2, 2, 3, 4, 8, 16)


class Holding(NamedTuple):
  """The state of a story: who holds how many."""

  agent: str = ""  # Nobody, before the first sentence.
  quantity: int = 0

  @property
  def size(self) -> int:
    """The cells along a side of its frame."""
    return SIZE


class MathWorld(Simulator):
  name = "mathworld"
  sizes = (1, 2, 3, 4, 5, 6)  # A story's size is its depth.
  max_actions = MAX_DEPTH + 1

  def sample(
    self, rng: np.random.Generator, size: int, variety: Variety = Variety()
  ) -> tuple[Holding, list[str]]:
    """Draws a story. A broad one has few people, is mostly about the first, and names givers first.

    Who gains is a parity of two names and a verb. With even odds no part of that is of use alone,
    and a small model learns it late or never.
    """
    if not variety.broad:
      return Holding(), stories.draw_story(rng, size).sentences
    cast = stories.NAMES[: grid.pick(rng, _SMALL_CASTS)]
    cast += cast[:1] * (2 * len(cast) - 1)
    return Holding(), stories.draw_story(rng, size, cast, stories.GIVING).sentences

  def step(self, state: Holding, action: str) -> Holding:
    if not state.agent:
      first = stories.read_opening(action)
      return Holding(first.agent, first.quantity)
    change = stories.read_transfer(action, state.agent).change
    return Holding(state.agent, state.quantity + change)

  def answer(self, state: Holding) -> str:
    return str(state.quantity)

  def render(self, state: Holding) -> Frame:
    return draw(*state)

  def caption(self, state: Holding) -> str:
    return f"{state.agent} has {state.quantity}." if state.agent else ""

  def to_json(self, state: Holding) -> dict[str, Any]:
    return {"size": SIZE}

  def from_json(self, record: Mapping[str, Any]) -> Holding:
    return Holding()


class MathWorldTask(SimulatorTask):
  """Stories in free text: any sentence is an action."""

  rules = "The badge stands for a person, and each bead for one thing that they hold."
  defaults = Defaults(
    context="step",  # The task asks what a model can carry from one sentence to the next.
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
  is_built_in = has_margins = is_pure = True
  has_grid_sizes = False

  def sample(self, rng: np.random.Generator, size: Size, variety: Variety) -> tuple[Any, list[str]]:
    return self.game.sample(rng, size, variety)

  def draw(self, rng: np.random.Generator, size: Size, variety: Variety) -> Problem:
    return self.simulate(*self.sample(rng, size, variety))

  def identity(self, state: Holding, size: Size) -> str:
    return self.name

  def _read_size(self, size: int) -> int:
    return size

  def _read_wording(self, game: Game) -> Wording:
    return Wording(instruction="", actions={}, ending="How many now? ")

  def _check_attributes(self, game: Game) -> None:
    """Lets the instruction and the set of actions be missing."""


TASK = MathWorldTask(MathWorld())


def draw_test_stories(depth: int, count: int, seed: int) -> list[Story]:
  """Draws different stories of the test split. A larger `count` only adds to the list."""
  rng, found = np.random.default_rng([seed, depth]), dict[str, Story]()
  while len(found) < count:
    story = stories.draw_story(rng, depth)
    key = problem_key(MathWorld.name, story.sentences)
    if key not in found and split_of_key(key) == "test":
      found[key] = dataclasses.replace(story, id=f"depth{depth}-{len(found)}")
  return list(found.values())
