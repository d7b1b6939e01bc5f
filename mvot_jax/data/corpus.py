"""What a model is trained on."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.environments.protocol import Problem, Wording
from mvot_jax.weights.data_record import DataRecord


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stream:
  """Problems without end, too many to hold, of which any stretch can be read again.

  Attributes:
    read: From a random generator and a position, to the problems from there on.
    rows: How many make an epoch; 0 if they have none.
    most_held: How many may be in memory at once.
  """

  read: Callable[[np.random.Generator, int], Iterator[Problem]]
  rows: int = 0
  most_held: int

  def __call__(self, rng: np.random.Generator) -> Problem:
    return next(self.read(rng, 0))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Corpus:
  """Problems to train on, and others to choose a checkpoint with.

  Attributes:
    task: The task's name; of a mixture, that of its first part.
    wording: Its sentences.
    max_actions: The longest action list that the model is to accept.
    frames: "drawn" or "given".
    train: A fixed list, a function that draws a fresh problem, or a `Stream`.
    validation: May be empty; then the last checkpoint is the model.
    identity: JSON that tells this corpus from another, when a run resumes.
    record: Returns what a model is to remember of it. A stream's grows as its rows are drawn.
    parts: The corpora that it is a mixture of, if it is one.
    curriculum: Easier corpora to start on, each with the training row at which it ends.
    report: What was read, for the user.
  """

  task: str
  wording: Wording
  max_actions: int
  frames: str
  train: Sequence[Problem] | Callable[[np.random.Generator], Problem]
  validation: Sequence[Problem]
  identity: Mapping[str, Any]
  record: Callable[[], DataRecord] = DataRecord
  parts: Sequence["Corpus"] = ()
  curriculum: Sequence[tuple["Corpus", int]] = ()
  report: str = ""

  @property
  def sources(self) -> Sequence["Corpus"]:
    return self.parts or (self,)

  def at_row(self, row: int) -> "Corpus":
    """What training draws from by then."""
    return next((stage for stage, end in self.curriculum if row < end), self)

  def shuffled(self, rng: np.random.Generator, first: int = 0) -> Iterator[Problem]:
    """The training problems in random order: each once, or without end. A stream's from `first`."""
    if isinstance(self.train, Stream):
      return self.train.read(rng, first)
    if callable(self.train):
      return map(self.train, itertools.repeat(rng))
    return (self.train[index] for index in rng.permutation(len(self.train)))

  def at_most(self, count: int) -> int:
    """So many problems, or as many as may be held."""
    return min(count, self.train.most_held) if isinstance(self.train, Stream) else count

  def sample(self, seed: int, count: int) -> list[Problem]:
    """Up to `count` sound training problems of each source."""
    if self.parts:
      return [problem for part in self.parts for problem in part.sample(seed, count)]
    drawn = itertools.islice(self.shuffled(np.random.default_rng(seed)), self.at_most(count))
    return [problem for problem in drawn if not problem.flaw]
