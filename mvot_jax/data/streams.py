"""A corpus from an interleaved dataset, which is read as training goes."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
from etils import epath

from mvot_jax import outputs
from mvot_jax.data.corpus import Corpus, Stream
from mvot_jax.environments.interleaved import task
from mvot_jax.environments.interleaved.dataset import Dataset
from mvot_jax.environments.protocol import Problem
from mvot_jax.environments.sampling import split_of

_HELD_BYTES, _HELD_ROWS = 2**27, (32, 2000)
_VALIDATION_PROBLEMS = 200

Tests = Callable[[int], list[Problem]]  # Up to so many test problems.


def streamed_corpus(
  splits: Mapping[str, Sequence[epath.Path]],
  seed: int,
  held_out: Collection[str] = (),
  needs_tests: bool = False,
  skip_broken: bool = False,
) -> tuple[Corpus, Tests]:
  """Every row of the train files is trained on, unless it is also one of another split.

  If tests are needed and have no files, they are a tenth of the rows, chosen by hash.
  """
  if "train" not in splits:
    raise ValueError(f"{next(iter(splits.values()))[0].parent}: has no train files")
  data = {split: Dataset(paths, skip_broken) for split, paths in splits.items()}
  train, cuts_tests = data["train"], needs_tests and "test" not in data
  keys, broken = set(held_out), list[str]()
  for problem in (x for split in data if split != "train" for x in data[split].in_order()):
    keys.add(problem.key)
    broken += [f"Skipped: {problem.place}: {problem.flaw}"] * bool(problem.flaw)

  def is_cut(problem: Problem) -> bool:
    return cuts_tests and not problem.flaw and split_of(problem) == "test"

  def read(_: np.random.Generator, first: int) -> Iterator[Problem]:
    passed = 0
    for problem in train.shuffled(seed, first):
      passed = passed + 1 if problem.key in keys or is_cut(problem) else 0
      if passed > 2 * train.rows:
        raise ValueError(f"{train.paths[0]}: every row is also a test, or is held out")
      if not passed:
        yield problem

  def tests(count: int) -> list[Problem]:
    drawn = _sound(data.get("test", train), seed)
    return list(itertools.islice(drawn if "test" in data else filter(is_cut, drawn), count))

  validation = list[Problem]()
  if held := data.get("validation"):
    count = min(_VALIDATION_PROBLEMS, _most_held(held))
    validation += itertools.islice(_sound(held, seed), count)
  lines = [f"Read for {split}: {each.describe()}" for split, each in data.items()]
  lines += ["A tenth of the rows, chosen by hash, is kept for the test."] * cuts_tests
  lines += ["A training row that is also in another split is left out."] * bool(keys)
  corpus = Corpus(
    task=task.NAME,
    wording=task.WORDING,
    max_actions=task.MAX_ACTIONS,
    frames="given",
    train=Stream(read=read, rows=train.rows, most_held=_most_held(train)),
    validation=validation,
    identity={
      "data": {split: each.digest() for split, each in data.items()},
      "hold_out": outputs.digest(*sorted(held_out)) if held_out else None,
      "cuts_tests": cuts_tests,
    },
    report="\n".join(lines + broken),
  )
  if not (sample := corpus.sample(seed, _HELD_ROWS[1])):
    first = next(corpus.shuffled(np.random.default_rng(seed)))
    raise ValueError(f"no row can be read, such as {first.place}: {first.flaw}")
  longest = max(task.MAX_ACTIONS, *(len(problem.executed) for problem in sample))
  return dataclasses.replace(corpus, max_actions=longest), functools.cache(tests)


def _sound(data: Dataset, seed: int) -> Iterator[Problem]:
  return (x for x in itertools.islice(data.shuffled(seed), data.rows) if not x.flaw)


def _most_held(data: Dataset) -> int:
  return min(data.rows, int(np.clip(_HELD_BYTES // max(1, data.row_bytes), *_HELD_ROWS)))
