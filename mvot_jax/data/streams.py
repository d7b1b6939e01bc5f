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

  Every row of the train files is trained on, unless it would leak a prompt of another split. If
  tests are needed and there are no test files, a tenth of the rows, chosen by hash, become the test
  split.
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
    self._test_keys, self._validation_keys = set[str](), set[str]()
    self._broken: list[str] = []
    for split in (split for split in self._data if split != "train"):
      held = self._validation_keys if split == "validation" else self._test_keys
      for problem in self._data[split].in_order():
        held.add(problem.key)
        if problem.flaw:
          self._broken.append(f"Skipped: {problem.place}: {problem.flaw}")

  def held_out(self) -> HeldOut:
    """Returns what the other parts of a mixture must keep out of training."""
    in_files = HeldOut(shows_one_of(self._test_keys), shows_one_of(self._validation_keys))
    return HeldOut.union([in_files, HeldOut(self._cut_test_check())])

  def _test_sampler(self, seed: int) -> Callable[[int], list[Problem]]:
    """Returns a function that gives up to so many test problems."""

    @functools.cache
    def tests(count: int) -> list[Problem]:
      if "test" in self._data:
        return list(itertools.islice(_readable_problems(self._data["test"], seed), count))
      drawn = _readable_problems(self._train, seed) if self._cuts_tests else ()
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
      name: The dataset's name, for the model's record.
    """
    train = self._train
    is_barred = self._barred_check(held_out, others)
    drawn = set[bytes]()  # The hashes of the problems that training has met.

    def read_from(first: int) -> Iterator[Problem]:
      barred_in_a_row = 0
      for problem, row in train.shuffled_rows(seed, first):
        if is_barred(problem):
          barred_in_a_row += 1
          if barred_in_a_row > 2 * train.rows:
            raise ValueError(self._why_no_row_is_left())
        else:
          barred_in_a_row = 0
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
      is_large=_max_held(train) < train.rows,  # Otherwise the first sample reads every row.
      held_out=self._describe_held_out(held_out),
    )
    source = Streamed(
      task=task.TASK,
      art="given",
      read_from=read_from,
      in_order=train.in_order,
      rows=train.rows,
      max_held=_max_held(train),
      tests=self._test_sampler(seed),
      validation=self._validation_problems(seed, held_out, others),
      identity={
        "data": digests,
        "hold_out": outputs.digest(*sorted(held_out)) if held_out else None,
        "cuts_tests": self._cuts_tests,
      },
      # The set is copied because another thread reads the rows, and adds to it.
      record=lambda: DataRecord((origin,), Hashes.from_bytes(b"".join(drawn.copy()))),
      report=self._report(held_out),
    )
    if not (sample := source.sample(seed, _HELD_ROWS[1])):
      first = next(read_from(0))
      raise ValueError(f"no row can be read, such as {first.place}: {first.flaw}")
    longest = max(task.TASK.max_actions, *(len(problem.executed) for problem in sample))
    return dataclasses.replace(source, task=task.TASK.with_words(max_actions=longest))

  def _barred_check(self, held_out: Collection[str], others: HeldOut) -> Check:
    """Returns a check that is true for a row that must not be trained on."""
    held = {*held_out, *self._test_keys, *self._validation_keys}
    if self._rules == SplitRules.ORIGINAL:
      return lambda x: x.key in held or (self._cuts_tests and self._train.is_cut_test(x))
    own = HeldOut(self._train.shows_cut_test if self._cuts_tests else never, shows_one_of(held))
    return HeldOut.union([own, others]).bars_training

  def _why_no_row_is_left(self) -> str:
    cause = f"{self._train.paths[0]}: every row is also a test, or is held out"
    if names := [each.paths[0].name for each in self._data.values() if each is not self._train]:
      cause += f"; no prompt of {' or '.join(names)} is trained on, even as one turn of a chat"
    return f"{cause}; give training rows that ask other questions"

  def _cut_test_check(self) -> Check:
    """Returns a check for leakage of the test rows that are split off by hash.

    A large dataset would take too long to search for those rows. Then any prompt whose hash falls
    in the test split counts as a test prompt.
    """
    train = self._train
    if not self._cuts_tests:
      return never
    if train.rows > _SEARCHED_ROWS or train.rows * train.row_bytes > _SEARCHED_BYTES:
      return train.shows_cut_test
    return shows_one_of({x.key for x in train.in_order() if train.is_cut_test(x)})

  def _validation_problems(
    self, seed: int, held_out: Collection[str], others: HeldOut
  ) -> list[Problem]:
    """Returns a sample of the validation files, without the problems that show a test."""
    if not (data := self._data.get("validation")):
      return []
    drawn = _readable_problems(data, seed)
    if self._rules != SplitRules.ORIGINAL:  # No test may help to choose the checkpoint.
      is_test = shows_one_of({*held_out, *self._test_keys})
      drawn = (x for x in drawn if not (is_test(x) or others.shows_test(x)))
    return list(itertools.islice(drawn, min(_VALIDATION_PROBLEMS, _max_held(data))))

  def _describe_held_out(self, held_out: Collection[str]) -> tuple[str, ...]:
    """Returns a phrase for each thing that is kept out of training, for the model's record."""
    words = [f"{each.rows} {split} rows" for split, each in self._data.items() if split != "train"]
    if self._cuts_tests:
      words.append("a tenth of the rows, by hash")
    if held_out:
      words.append(f"{len(held_out)} problems of other data")
    return tuple(words)

  def _report(self, held_out: Collection[str]) -> str:
    """Returns lines that tell the user what was read and what is left out."""
    lines = [f"Read for {split}: {each.describe()}" for split, each in self._data.items()]
    if self._cuts_tests:
      lines.append("A tenth of the rows, chosen by hash, is kept for the test.")
    if held_out or self._test_keys or self._validation_keys:
      lines.append("A training row that is also in another split is left out.")
    return "\n".join(lines + self._broken)


def _readable_problems(data: Dataset, seed: int) -> Iterator[Problem]:
  """Yields one shuffled epoch, without its broken rows."""
  return (x for x in itertools.islice(data.shuffled(seed), data.rows) if not x.flaw)


def _max_held(data: Dataset) -> int:
  """Returns how many of a dataset's problems may be in memory at once."""
  return min(data.rows, int(np.clip(_HELD_BYTES // max(1, data.row_bytes), *_HELD_ROWS)))
