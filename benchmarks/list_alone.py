"""Measures how often FrozenLake's answer can be guessed from the list of moves, with no picture.

The guess is the commonest answer among the training problems with the same last few moves. The
validation split chooses how many. A model that does no better may be ignoring its picture.

  python benchmarks/list_alone.py
"""

import collections
import statistics
from collections.abc import Sequence

from mvot_jax.environments.frozenlake.rules import TASK
from mvot_jax.experiments.study.designs import DESIGNS
from mvot_jax.splits import SPLITS, spread
from mvot_jax.task import Problem

_LENGTHS = range(1, 7)


def accuracy(train: Sequence[Problem], problems: Sequence[Problem], length: int) -> float:
  """Returns the accuracy of guessing from the last `length` moves of each list."""
  answers = collections.defaultdict[tuple[str, ...], list[str]](list)
  for problem in train:
    answers[tuple(problem.actions[-length:])].append(problem.answer)
  every_answer = [problem.answer for problem in train]
  right = 0
  for problem in problems:
    seen = answers.get(tuple(problem.actions[-length:]), every_answer)
    right += statistics.mode(seen) == problem.answer
  return right / len(problems)


if __name__ == "__main__":
  count = DESIGNS["language-model"].variants["direct"].test_count
  splits = {split: TASK.generate_paper_split(split) for split in SPLITS}
  train, test = splits["train"], splits["test"]
  length = max(_LENGTHS, key=lambda length: accuracy(train, splits["validation"], length))
  for problems in (spread(test, count), test):
    commonest = max(collections.Counter(x.answer for x in problems).values()) / len(problems)
    print(
      f"{len(problems)} test problems: {accuracy(train, problems, length):.1%} from the last "
      f"{length} moves, {commonest:.1%} by the commonest answer"
    )
