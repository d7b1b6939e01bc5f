"""A source from an interleaved dataset, which is read as training goes."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
from etils import epath

from mvot_jax.checkpoints.data_record import LISTED, DataRecord, DataSource, Hashes, problem_hashes
from mvot_jax.data.source import Check, HeldOut, Streamed, never, shows_one_of
from mvot_jax.environments.interleaved import task
from mvot_jax.environments.interleaved.dataset import Dataset
from mvot_jax.io import outputs
from mvot_jax.splits import SplitRules
from mvot_jax.task import Problem

_HELD_BYTES, _HELD_ROWS = 2**27, (32, 2000)
_VALIDATION_PROBLEMS = 200
_SEARCHED_BYTES, _SEARCHED_ROWS = 2**28, 20_000  # The most to read through before a run starts.


class StreamedData:
  """The splits of an interleaved dataset.

  Every row of the train files is trained on, unless it shows a prompt of another split. If tests
  are needed and have no files, they are a tenth of the rows, chosen by hash.
  """

  def __init__(
    self,
    splits: Mapping[str, Sequence[epath.Path]],
    needs_tests: bool = False,
    skip_broken: bool = False,
    rules: SplitRules = SplitRules.DISJOINT,
  ):
    if "train" not in splits:
      raise ValueError(f"{next(iter(splits.values()))[0].parent}: has no train files")
    self._data = {split: Dataset(paths, skip_broken, rules) for split, paths in splits.items()}
    self._train, self._rules = self._data["train"], rules
    self._cuts_tests = needs_tests and "test" not in self._data
    self._test_keys, self._validation_keys, self._broken = set[str](), set[str](), list[str]()
    for split in (split for split in self._data if split != "train"):
      held = self._validation_keys if split == "validation" else self._test_keys
      for problem in self._data[split].in_order():
        held.add(problem.key)
        if problem.flaw:
          self._broken.append(f"Skipped: {problem.place}: {problem.flaw}")

  def held_out(self) -> HeldOut:
    """Returns what the other parts of a mixture must keep out of training."""
    in_files = HeldOut(shows_one_of(self._test_keys), shows_one_of(self._validation_keys))
    return HeldOut.union([in_files, HeldOut(self._cut_tests())])

  def _tests(self, seed: int) -> Callable[[int], list[Problem]]:
    """Returns a function that gives up to so many test problems."""

    @functools.cache
    def tests(count: int) -> list[Problem]:
      if "test" in self._data:
        return list(itertools.islice(_sound(self._data["test"], seed), count))
      drawn = _sound(self._train, seed) if self._cuts_tests else ()
      return list(itertools.islice(filter(self._train.is_cut_test, drawn), count))

    return tests

  def source(
    self, seed: int, held_out: Collection[str] = (), others: HeldOut = HeldOut(), name: str = ""
  ) -> Streamed:
    """Returns the rows to train on.

    Args:
      seed: Seeds their order.
      held_out: The keys of more problems to leave out.
      others: What the other parts of a mixture keep for themselves.
      name: Of the dataset, for the model's record.
    """
    train, is_barred = self._train, self._barred(held_out, others)
    drawn = set[bytes]()

    def read_from(first: int) -> Iterator[Problem]:
      passed = 0
      for problem, row in train.shuffled_rows(seed, first):
        passed = passed + 1 if is_barred(problem) else 0
        if passed > 2 * train.rows:
          raise ValueError(self._why_no_row_is_left())
        if not passed:
          drawn.update(problem_hashes(x) for x in row if x is problem or not is_barred(x))
          yield problem

    digests = {split: each.digest() for split, each in self._data.items()}
    origin = DataSource(
      task=task.TASK.name,
      kind=LISTED,
      name=name,
      digest=digests["train"],
      rows=train.rows,
      cuts_tests=self._cuts_tests,
      is_large=_most_held(train) < train.rows,  # Else the first sample draws every row.
      held_out=self._held_out_in_words(held_out),
    )
    source = Streamed(
      task=task.TASK,
      art="given",
      read_from=read_from,
      in_order=train.in_order,
      rows=train.rows,
      max_held=_most_held(train),
      tests=self._tests(seed),
      validation=self._validation(seed, held_out, others),
      identity={
        "data": digests,
        "hold_out": outputs.digest(*sorted(held_out)) if held_out else None,
        "cuts_tests": self._cuts_tests,
      },
      # A copy, because another thread draws the rows.
      record=lambda: DataRecord((origin,), Hashes.from_bytes(b"".join(drawn.copy()))),
      report=self._report(held_out),
    )
    if not (sample := source.sample(seed, _HELD_ROWS[1])):
      first = next(read_from(0))
      raise ValueError(f"no row can be read, such as {first.place}: {first.flaw}")
    longest = max(task.TASK.max_actions, *(len(problem.executed) for problem in sample))
    return dataclasses.replace(source, task=task.TASK.with_words(max_actions=longest))

  def _barred(self, held_out: Collection[str], others: HeldOut) -> Check:
    """Returns the check for a row that must not be trained on."""
    held, train = {*held_out, *self._test_keys, *self._validation_keys}, self._train
    if self._rules == SplitRules.ORIGINAL:
      return lambda x: x.key in held or (self._cuts_tests and train.is_cut_test(x))
    own = HeldOut(train.shows_cut_test if self._cuts_tests else never, shows_one_of(held))
    return HeldOut.union([own, others]).bars_training

  def _why_no_row_is_left(self) -> str:
    cause = f"{self._train.paths[0]}: every row is also a test, or is held out"
    if names := [each.paths[0].name for each in self._data.values() if each is not self._train]:
      cause += f"; no prompt of {' or '.join(names)} is trained on, even as one turn of a chat"
    return f"{cause}; give training rows that ask other questions"

  def _cut_tests(self) -> Check:
    """Returns the check for the tests that are cut by hash.

    A large dataset would take too long to search for them. Every row that has a test's hash is
    then taken for one of its tests.
    """
    train = self._train
    if not self._cuts_tests:
      return never
    if train.rows > _SEARCHED_ROWS or train.rows * train.row_bytes > _SEARCHED_BYTES:
      return train.shows_cut_test
    return shows_one_of({x.key for x in train.in_order() if train.is_cut_test(x)})

  def _validation(self, seed: int, held_out: Collection[str], others: HeldOut) -> list[Problem]:
    if not (data := self._data.get("validation")):
      return []
    drawn = _sound(data, seed)
    if self._rules != SplitRules.ORIGINAL:  # No test may help to choose the checkpoint.
      is_test = shows_one_of({*held_out, *self._test_keys})
      drawn = (x for x in drawn if not (is_test(x) or others.shows_test(x)))
    return list(itertools.islice(drawn, min(_VALIDATION_PROBLEMS, _most_held(data))))

  def _held_out_in_words(self, held_out: Collection[str]) -> tuple[str, ...]:
    words = [f"{each.rows} {split} rows" for split, each in self._data.items() if split != "train"]
    if self._cuts_tests:
      words.append("a tenth of the rows, by hash")
    if held_out:
      words.append(f"{len(held_out)} problems of other data")
    return tuple(words)

  def _report(self, held_out: Collection[str]) -> str:
    lines = [f"Read for {split}: {each.describe()}" for split, each in self._data.items()]
    if self._cuts_tests:
      lines.append("A tenth of the rows, chosen by hash, is kept for the test.")
    if held_out or self._test_keys or self._validation_keys:
      lines.append("A training row that is also in another split is left out.")
    return "\n".join(lines + self._broken)


def _sound(data: Dataset, seed: int) -> Iterator[Problem]:
  return (x for x in itertools.islice(data.shuffled(seed), data.rows) if not x.flaw)


def _most_held(data: Dataset) -> int:
  return min(data.rows, int(np.clip(_HELD_BYTES // max(1, data.row_bytes), *_HELD_ROWS)))
