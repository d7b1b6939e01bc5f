"""What a source keeps for its tests and its validation, so that no source trains on it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mvot_jax.environments.formats.split_files import OTHER
from mvot_jax.task import Problem

Check = Callable[[Problem], bool]


def never(_: Problem) -> bool:
  return False


class HeldOut(NamedTuple):
  """Two checks of a problem from any source.

  Attributes:
    shows_test: Whether it shows a test prompt. Then it is neither trained on nor validated on.
    shows_validation: Whether it shows a validation prompt. Then it is not trained on.
  """

  shows_test: Check = never
  shows_validation: Check = never

  @classmethod
  def of_splits(cls, splits: Mapping[str, Sequence[Problem]]) -> "HeldOut":
    """Returns the checks for stored problems. Those in files of no split count as tests."""
    tests = {x.prompt_key for split in ("test", OTHER) for x in splits.get(split, ())}
    validation = {problem.prompt_key for problem in splits.get("validation", ())}
    return cls(shows_one_of(tests), shows_one_of(validation))

  @classmethod
  def of_simulator(cls, task: str) -> "HeldOut":
    """Returns the checks for all the problems that a task's simulator can draw."""
    return cls(
      lambda problem: problem.task == task and problem.split == "test",
      lambda problem: problem.task == task and problem.split == "validation",
    )

  @classmethod
  def of_all(cls, parts: Sequence["HeldOut"]) -> "HeldOut":
    return cls(
      lambda problem: any(part.shows_test(problem) for part in parts),
      lambda problem: any(part.shows_validation(problem) for part in parts),
    )

  def bars_training(self, problem: Problem) -> bool:
    return self.shows_test(problem) or self.shows_validation(problem)


def shows_one_of(held: set[str]) -> Check:
  """Returns a check for the prompts that have these keys."""
  return lambda problem: not held.isdisjoint(problem.shown_keys)
