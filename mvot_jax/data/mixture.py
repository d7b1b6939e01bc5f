"""Several corpora as one, each with its share of the problems."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from mvot_jax.data.corpus import Corpus, Stream
from mvot_jax.environments.protocol import Problem

_PERIOD, _MOST_HELD = 1000, 4000


def mixture(parts: Sequence[Corpus], weights: Sequence[float]) -> Corpus:
  """The parts take turns in a fixed order, so that a stream among them misses no row."""
  shares = np.array(weights) / sum(weights)
  if shares.min() < 1 / _PERIOD:
    raise ValueError(f"each weight must be at least 1/{_PERIOD} of their sum")
  due = [((n + 0.5) / share, index) for index, share in enumerate(shares) for n in range(_PERIOD)]
  turns = [index for _, index in sorted(due)[:_PERIOD]]

  def read(rng: np.random.Generator, first: int) -> Iterator[Problem]:
    periods, start = divmod(first, _PERIOD)
    taken = (periods * turns.count(n) + turns[:start].count(n) for n in range(len(parts)))
    each = [_endless(part, rng, count) for part, count in zip(parts, taken, strict=True)]
    return (next(each[index]) for index in itertools.islice(itertools.cycle(turns), start, None))

  held = (part.at_most(_MOST_HELD) / share for part, share in zip(parts, shares, strict=True))
  return Corpus(
    task=parts[0].task,
    wording=parts[0].wording,
    max_actions=parts[0].max_actions,
    frames="",
    train=Stream(read=read, most_held=max(32, round(min(held)))),
    validation=[problem for part in parts for problem in part.validation],
    identity={"mix": [[x.task, x.identity] for x in parts], "shares": shares.round(6).tolist()},
    record=lambda: functools.reduce(operator.or_, (part.record() for part in parts)),
    parts=parts,
    report="\n".join(part.report for part in parts if part.report),
  )


def _endless(corpus: Corpus, rng: np.random.Generator, first: int) -> Iterator[Problem]:
  while True:
    yield from corpus.shuffled(rng, first)
