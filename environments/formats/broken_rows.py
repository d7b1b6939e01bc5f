"""Rows of a data file that cannot be read. They stop a command, unless it is to skip them."""

import contextlib
import sys
from collections.abc import Iterable, Iterator

from mvot_jax.io import files
from mvot_jax.task import Problem, Task


class BrokenRowError(ValueError):
  """One row cannot be read, though the rest of its file may be."""

  def __init__(self, flaw: str):
    super().__init__(flaw)
    self.flaw = flaw  # The row's place, and what is wrong with it.

  def __str__(self) -> str:
    gap = " " if self.flaw.endswith("?") else "; "
    return f"{self.flaw}{gap}--skip_broken goes past what cannot be read"


@contextlib.contextmanager
def reading(place: object) -> Iterator[None]:
  """Turns the bad data that is met inside into a `BrokenRowError` that names `place`."""
  try:
    with files.within(place):
      yield
  except ValueError as error:
    if isinstance(error.__cause__, BrokenRowError):  # It has its place already.
      raise BrokenRowError(error.__cause__.flaw) from error
    raise BrokenRowError(str(error)) from error


def as_problem(task: Task, place: str, error: BrokenRowError) -> Problem:
  """Returns what stands in for a broken row, so that those who skip it can count and name it."""
  flaw = error.flaw.removeprefix(f"{place}: ")
  return Problem(
    id=place,
    definition=task,
    art="given",
    key=place,
    step_words=(),
    place=place,
    flaw=flaw,
    actions=("",),
    answer="",
    frames=(),
    captions=(),
  )


def skipped(problems: Iterable[Problem]) -> Iterator[Problem]:
  """Yields the sound problems, and names the others on standard error."""
  for problem in problems:
    if problem.flaw:
      print(f"Skipped: {problem.place}: {problem.flaw}", file=sys.stderr)
    else:
      yield problem
