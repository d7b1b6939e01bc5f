"""MathWorld as a task: each sentence is an action, and the answer is the last quantity.

The state is who holds how many. A frame draws it, and a caption says it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mvot_jax.environments import grid, sampling
from mvot_jax.environments.mathworld import board, generator, sentences
from mvot_jax.environments.mathworld.stories import MAX_DEPTH, Story
from mvot_jax.environments.protocol import Frame, Wording
from mvot_jax.environments.simulation import problem_key

NAME = "mathworld"
WORDING = Wording(instruction="", actions={}, ending="How many now? ")
RULES = "The badge stands for a person, and each bead for one thing that they hold."
SIZE_WEIGHTS: Mapping[int, float] = dict.fromkeys(range(1, 7), 1)  # A story's size is its depth.
MAX_ACTIONS = MAX_DEPTH + 1
STEERED_ANSWERS = ""
HAS_FEW_ANSWERS = False

_SMALL_CASTS = (2, 2, 3, 4, 8, 16)


class Holding(NamedTuple):
  agent: str = ""  # Nobody, before the first sentence.
  quantity: int = 0


def step(state: Holding, action: str) -> Holding:
  if not state.agent:
    first = sentences.read_opening(action)
    return Holding(first.agent, first.quantity)
  return Holding(state.agent, state.quantity + sentences.read_transfer(action, state.agent).change)


def is_over(state: Holding) -> bool:
  return False


def answer(state: Holding) -> str:
  return str(state.quantity)


def render(state: Holding) -> Frame:
  return board.draw(*state)


def caption(state: Holding) -> str:
  return f"{state.agent} has {state.quantity}. " if state.agent else ""


def describe(state: Holding) -> str:
  return caption(state).strip()


def focus(state: Holding) -> None:
  return None


def identity(state: Holding) -> str:
  return NAME


def to_layout(state: Holding) -> dict[str, Any]:
  return {"size": board.SIZE}


def from_layout(layout: Mapping[str, Any]) -> Holding:
  return Holding()


def sample(
  rng: np.random.Generator, size: int, broad: bool, answers: Mapping[str, float] | None = None
) -> tuple[Holding, list[str]]:
  """Broad stories have few people, are mostly about the first, and always start with the giver.

  Who gains is a parity of two names and a verb. With even odds no part of that is of use alone,
  and a small model learns it late or never.
  """
  if not broad:
    return Holding(), generator.draw_story(rng, size).sentences
  cast = generator.NAMES[: grid.pick(rng, _SMALL_CASTS)]
  cast += cast[:1] * (2 * len(cast) - 1)
  return Holding(), generator.draw_story(rng, size, cast, generator.GIVING).sentences


def draw_test_stories(depth: int, count: int, seed: int) -> list[Story]:
  """Different stories that no model here trains on. A larger `count` only adds to the list."""
  rng, found = np.random.default_rng([seed, depth]), dict[str, Story]()
  while len(found) < count:
    story = generator.draw_story(rng, depth)
    key = problem_key(NAME, story.sentences)
    if key not in found and sampling.split_of_key(key) == "test":
      found[key] = dataclasses.replace(story, id=f"depth{depth}-{len(found)}")
  return list(found.values())
