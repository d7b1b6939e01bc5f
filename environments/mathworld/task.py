"""MathWorld as a task: each sentence is an action, and the answer is the last quantity.

The state is who holds how many. A frame draws it, and a caption says it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.game import Game, Variety
from mvot_jax.environments.mathworld import board, generator, sentences
from mvot_jax.environments.mathworld.stories import MAX_DEPTH, Story
from mvot_jax.environments.simulator import Simulator, SimulatorTask
from mvot_jax.episode import Frame, Size
from mvot_jax.splits import problem_key, split_of_key
from mvot_jax.task import Defaults, Problem, Wording

_SMALL_CASTS = (2, 2, 3, 4, 8, 16)


class Holding(NamedTuple):
  """The state of a story: who holds how many."""

  agent: str = ""  # Nobody, before the first sentence.
  quantity: int = 0

  @property
  def size(self) -> int:
    """The cells along a side of its frame."""
    return board.SIZE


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
      return Holding(), generator.draw_story(rng, size).sentences
    cast = generator.NAMES[: grid.pick(rng, _SMALL_CASTS)]
    cast += cast[:1] * (2 * len(cast) - 1)
    return Holding(), generator.draw_story(rng, size, cast, generator.GIVING).sentences

  def step(self, state: Holding, action: str) -> Holding:
    if not state.agent:
      first = sentences.read_opening(action)
      return Holding(first.agent, first.quantity)
    change = sentences.read_transfer(action, state.agent).change
    return Holding(state.agent, state.quantity + change)

  def answer(self, state: Holding) -> str:
    return str(state.quantity)

  def render(self, state: Holding) -> Frame:
    return board.draw(*state)

  def caption(self, state: Holding) -> str:
    return f"{state.agent} has {state.quantity}." if state.agent else ""

  def to_json(self, state: Holding) -> dict[str, Any]:
    return {"size": board.SIZE}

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
    story = generator.draw_story(rng, depth)
    key = problem_key(MathWorld.name, story.sentences)
    if key not in found and split_of_key(key) == "test":
      found[key] = dataclasses.replace(story, id=f"depth{depth}-{len(found)}")
  return list(found.values())
