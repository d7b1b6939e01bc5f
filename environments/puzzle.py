"""A planning task of your own, and the search that solves it unless you bring a solver."""

import abc
import enum
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mvot_jax.environments.game import Game

MAX_SEARCHED_STATES = 200_000


class Puzzle(Game):
  """A planning task of your own, as functions of a hashable state. A problem asks for the moves.

  Attributes:
    must_be_shortest: Whether a plan is right only if it is as short as that of `solve`. Otherwise
      any plan that reaches a goal is.
  """

  must_be_shortest: bool = False

  @abc.abstractmethod
  def sample(self, rng: np.random.Generator, size: Any) -> Hashable:
    """Samples a first state. All randomness must come from `rng`."""

  @abc.abstractmethod
  def step(self, state: Any, action: str) -> Hashable:
    """Returns the next state, or the same one if the action does nothing, which is illegal."""

  @abc.abstractmethod
  def is_goal(self, state: Any) -> bool:
    """Returns whether the puzzle is solved."""

  def solve(self, state: Any) -> Sequence[str] | None:
    """Returns a plan, or None if there is none.

    By default this is a breadth-first search, to a depth of `max_actions` and through at most
    200,000 states. A first state that needs a longer plan is sampled again. An override may call
    this search, which raises an error at either limit. Let that error pass.
    """
    ending, plan = breadth_first_search(self, state)
    if ending in (Ending.TOO_DEEP, Ending.TOO_MANY_STATES):
      raise SearchLimitError(ending)
    return plan

  def thoughts(self, state: Any) -> Iterable[tuple[str, Any]]:
    """Returns the steps that come before the first move, each as its words and its image.

    An image may also be a state, which `render` draws. There may be twice `max_actions` thoughts.
    """
    return ()

  def split_key(self, state: Any) -> str | None:
    """Returns what decides a state's split, such as its map, which no move may change.

    By default the key is the state in which the plan ends. If many plans end in the same few
    states, the key is the last state before the plans merge, and nearer states are for training.
    Either way, no training trace passes through a state of another split.
    """
    return None


class Ending(enum.Enum):
  """How a search ended."""

  SOLVED = enum.auto()
  NO_PATH = enum.auto()
  TOO_DEEP = enum.auto()
  TOO_MANY_STATES = enum.auto()


class SearchLimitError(ValueError):
  """The default search stopped at a limit, so a plan may exist although it found none."""

  def __init__(self, ending: Ending):
    super().__init__(f"the search found no plan within its limits ({ending.name.lower()})")
    self.ending = ending


class Solution(NamedTuple):
  """How a search ended, and its plan if it found one."""

  ending: Ending
  plan: tuple[str, ...] | None = None


def breadth_first_search(puzzle: Puzzle, start: Hashable) -> Solution:
  """Finds a shortest plan.

  Ties go to the earlier action, so each suffix of a plan is the plan for the state where it starts.
  """
  if puzzle.is_goal(start):
    return Solution(Ending.SOLVED, ())
  plans: dict[Hashable, tuple[str, ...]] = {start: ()}
  queue = [start]
  for state in queue:
    for action in puzzle.actions:
      after = puzzle.step(state, action)
      if after in plans:
        continue
      if len(plans[state]) == puzzle.max_actions:
        return Solution(Ending.TOO_DEEP)
      plans[after] = (*plans[state], action)
      if puzzle.is_goal(after):
        return Solution(Ending.SOLVED, plans[after])
      queue.append(after)
    if len(plans) > MAX_SEARCHED_STATES:
      return Solution(Ending.TOO_MANY_STATES)
  return Solution(Ending.NO_PATH)
