"""A `Source` says where training problems come from: a list, a generator, a stream or a mixture."""

import abc
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mvot_jax.checkpoints.data_record import DataRecord
from mvot_jax.environments.formats.split_files import OTHER
from mvot_jax.io.plugins import with_progress
from mvot_jax.task import Problem, Task

_PERIOD = 1000  # The rows after which a mixture's turns repeat.
_MAX_HELD = 4000  # A mixture may hold this many problems of one part in memory at once.
_MEASURED_PROBLEMS, _MEASURED_ROWS = 200, 2000


def _no_tests(count: int) -> Sequence[Problem]:
  return ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source(abc.ABC):
  """Problems to train on, others to choose a checkpoint with, and others again to test on.

  Attributes:
    task: Their task, in the words that the model is to learn. A mixture has its first part's.
    art: Where their frames come from, such as "drawn" or "given"; empty for a mixture.
    validation: The validation problems. With none, the last checkpoint is the model.
    tests: Returns up to so many test problems.
    identity: JSON that tells this source from another, when a run resumes.
    record: Returns what a model is to remember of it. A stream's grows as its rows are read.
    name: The name of its results within a mixture.
    report: What was read, for the user.
    stored: All the training problems, if they are a list.
    max_skips_per_row: How many problems may be skipped for each row before a run gives up.
  """

  max_skips_per_row: ClassVar[int] = 1

  task: Task
  art: str = "drawn"
  validation: Sequence[Problem] = ()
  tests: Callable[[int], Sequence[Problem]] = _no_tests
  identity: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  record: Callable[[], DataRecord] = DataRecord
  name: str = ""
  report: str = ""
  stored: Sequence[Problem] = ()

  @abc.abstractmethod
  def read(self, rng: np.random.Generator, first: int = 0) -> Iterator[Problem]:
    """Yields training problems in random order. A stream starts at its row `first`."""

  @property
  def parts(self) -> Sequence["Source"]:
    """The sources in a mixture. Any other source is its own only part."""
    return (self,)

  @property
  def streamed_rows(self) -> int:
    """The number of rows in an epoch of a streamed source, and 0 for any other source."""
    return 0

  def stage_at_row(self, row: int) -> "Source":
    """Returns the curriculum stage for a training row, or `self` if no stage covers that row."""
    return self

  def limit_count(self, count: int) -> int:
    """Returns `count`, or the most problems that may be in memory at once if that is less."""
    return count

  def sample(self, seed: int, count: int) -> list[Problem]:
    """Returns up to `count` training problems of each part, without those of broken rows."""
    drawn = itertools.islice(self.read(np.random.default_rng(seed)), self.limit_count(count))
    return [problem for problem in drawn if not problem.flaw]

  def sample_for_tokenizers(self, seed: int, most: int) -> list[Problem]:
    """Returns the problems that a new model learns its tokenizers from."""
    return self.sample(seed, most)

  def sample_for_lengths(self) -> Sequence[Problem]:
    """Returns the problems on which the longest text is measured."""
    return self.stored or self.sample(0, _MEASURED_PROBLEMS)

  def first_problems(self, seed: int, count: int) -> list[Problem]:
    """Returns the problems to show a user: the first of a file, or the first that are generated."""
    return list(itertools.islice(self.stored or self.read(np.random.default_rng(seed)), count))

  def describe(self, counts: str) -> str:
    """Returns a phrase for the run's summary, which ends in `counts` of the measured examples."""
    return counts

  def describe_skips(self, count: int, log: object) -> str:
    """Says that so many problems were skipped, whose causes are in the file `log`."""
    return f"{count:,} fresh problems did not fit the model and were skipped"

  def with_identity(self, **more: Any) -> "Source":
    """Returns the source with more settings that a resumed run must keep."""
    return dataclasses.replace(self, identity={**self.identity, **more})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Listed(Source):
  """A source of the `stored` problems, each of which comes once in an epoch."""

  def read(self, rng: np.random.Generator, first: int = 0) -> Iterator[Problem]:
    """Yields one shuffled epoch of the stored problems, and ignores `first`."""
    return (self.stored[index] for index in rng.permutation(len(self.stored)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generated(Source):
  """A source that generates fresh problems without end.

  Attributes:
    generate_problem: Generates one random problem.
    curriculum: Easier sources to start on, each with the training row at which it ends.
  """

  generate_problem: Callable[[np.random.Generator], Problem]
  curriculum: Sequence[tuple[Source, int]] = ()

  def read(self, rng: np.random.Generator, first: int = 0) -> Iterator[Problem]:
    """Yields fresh problems without end. They depend only on `rng`, so `first` is ignored."""
    return map(self.generate_problem, itertools.repeat(rng))

  def stage_at_row(self, row: int) -> Source:
    return next((stage for stage, end in self.curriculum if row < end), self)

  def sample_for_tokenizers(self, seed: int, most: int) -> list[Problem]:
    """Generates as many problems as the task asks for, with a progress bar."""
    count = self.task.problems_to_survey(most)
    drawn = itertools.islice(self.read(np.random.default_rng(seed)), count)
    return list(with_progress(drawn, "drawing problems", count))

  def describe(self, counts: str) -> str:
    return f"fresh problems, measured on {counts}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Endless(Source):
  """A source with too many problems to hold in memory, which can be read from any row on."""

  max_skips_per_row = 100
  max_held: int

  def limit_count(self, count: int) -> int:
    return min(count, self.max_held)

  def describe_skips(self, count: int, log: object) -> str:
    return f"{count:,} times a row was skipped; {log} has each cause"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Streamed(_Endless):
  """A source that reads the rows of files, epoch after epoch.

  Attributes:
    read_from: Yields the shuffled problems from a row on.
    in_order: Yields them as the files have them.
    rows: How many rows make an epoch.
  """

  read_from: Callable[[int], Iterator[Problem]]
  in_order: Callable[[], Iterator[Problem]]
  rows: int

  @property
  def streamed_rows(self) -> int:
    return self.rows

  def read(self, rng: np.random.Generator, first: int = 0) -> Iterator[Problem]:
    """Yields problems from row `first` on. The stream has its own seed, so `rng` is ignored."""
    return self.read_from(first)

  def sample_for_lengths(self) -> Sequence[Problem]:
    return self.sample(0, _MEASURED_ROWS)  # One step may be far longer than the rest.

  def first_problems(self, seed: int, count: int) -> list[Problem]:
    """Returns the first problems in file order, and ignores `seed`."""
    return list(itertools.islice(self.in_order(), count))

  def describe(self, counts: str) -> str:
    return f"a stream, measured on {counts}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mixture(_Endless):
  """Several sources that take turns in a fixed order, so that a stream among them misses no row."""

  sources: Sequence[Source]
  turns: Sequence[int]

  @classmethod
  def from_weights(cls, sources: Sequence[Source], weights: Sequence[float]) -> "Mixture":
    """Returns the mixture in which each source has its weight's share of the problems."""
    shares = np.array(weights) / sum(weights)
    if shares.min() < 1 / _PERIOD:
      raise ValueError(f"each weight must be at least 1/{_PERIOD} of their sum")
    # A source's turn n falls due at (n + 0.5) / share, which spreads its turns evenly.
    due = [((n + 0.5) / share, index) for index, share in enumerate(shares) for n in range(_PERIOD)]
    held = (
      each.limit_count(_MAX_HELD) / share for each, share in zip(sources, shares, strict=True)
    )
    parts = [[each.task.name, each.identity] for each in sources]
    return cls(
      task=sources[0].task,
      art="",
      sources=sources,
      turns=[index for _, index in sorted(due)[:_PERIOD]],
      max_held=max(32, round(min(held))),
      validation=[problem for each in sources for problem in each.validation],
      identity={"mix": parts, "shares": shares.round(6).tolist()},
      record=lambda: functools.reduce(operator.or_, (each.record() for each in sources)),
      report="\n".join(each.report for each in sources if each.report),
    )

  @property
  def parts(self) -> Sequence[Source]:
    return self.sources

  def read(self, rng: np.random.Generator, first: int = 0) -> Iterator[Problem]:
    """Yields a problem from each source in its turn, starting at the mixture's row `first`."""
    periods, start = divmod(first, _PERIOD)

    def read_forever(index: int) -> Iterator[Problem]:
      taken = periods * self.turns.count(index) + self.turns[:start].count(index)
      while True:
        yield from self.sources[index].read(rng, taken)

    readers = [read_forever(index) for index in range(len(self.sources))]
    turns = itertools.islice(itertools.cycle(self.turns), start, None)
    return (next(readers[index]) for index in turns)

  def sample(self, seed: int, count: int) -> list[Problem]:
    """Returns up to `count` problems from each source, whatever its weight."""
    return [problem for part in self.sources for problem in part.sample(seed, count)]

  def describe(self, counts: str) -> str:
    return f"a mixture, measured on {counts}"


def source_tasks(source: Source, numbered: bool) -> list[Task]:
  """Returns a source's distinct tasks. Of two with one name, that with more `max_actions` wins."""
  by_length = sorted((part.task for part in source.parts), key=lambda task: task.max_actions)
  longest = {task.name: task.with_words(numbered=numbered) for task in by_length}
  return [longest[name] for name in dict.fromkeys(part.task.name for part in source.parts)]


Check = Callable[[Problem], bool]


def never(_: Problem) -> bool:
  """Returns False for every problem. It is the `Check` that matches nothing."""
  return False


class HeldOut(NamedTuple):
  """Checks for whether a problem would leak one of a source's test or validation prompts.

  Attributes:
    shows_test: Whether a problem shows a test prompt, and so is for neither training nor
      validation.
    shows_validation: Whether a problem shows a validation prompt, and so is not for training.
  """

  shows_test: Check = never
  shows_validation: Check = never

  @classmethod
  def from_splits(cls, splits: Mapping[str, Sequence[Problem]]) -> "HeldOut":
    """Returns the checks for stored problems. Those in files of no split count as tests."""
    tests = {x.prompt_key for split in ("test", OTHER) for x in splits.get(split, ())}
    validation = {problem.prompt_key for problem in splits.get("validation", ())}
    return cls(shows_one_of(tests), shows_one_of(validation))

  @classmethod
  def from_simulator(cls, task: str) -> "HeldOut":
    """Returns the checks for all the problems that a task's simulator can draw."""
    return cls(
      lambda problem: problem.task == task and problem.split == "test",
      lambda problem: problem.task == task and problem.split == "validation",
    )

  @classmethod
  def union(cls, parts: Sequence["HeldOut"]) -> "HeldOut":
    """Returns the checks for all that any of `parts` holds out."""
    return cls(
      lambda problem: any(part.shows_test(problem) for part in parts),
      lambda problem: any(part.shows_validation(problem) for part in parts),
    )

  def bars_training(self, problem: Problem) -> bool:
    """Returns whether a problem must not be trained on."""
    return self.shows_test(problem) or self.shows_validation(problem)


def shows_one_of(held: set[str]) -> Check:
  """Returns a check for whether training on a problem leaks a prompt with one of these keys."""
  return lambda problem: not held.isdisjoint(problem.shown_keys)
