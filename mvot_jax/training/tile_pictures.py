"""The pictures that a new model's tile codes are learned from."""

import itertools
from collections.abc import Hashable, Iterator, Sequence

from mvot_jax.data.corpus import Corpus
from mvot_jax.environments import tasks
from mvot_jax.environments.protocol import Frame, Problem
from mvot_jax.environments.simulation import LazyFrames
from mvot_jax.environments.waiting import with_progress
from mvot_jax.episode import Size

Picture = tuple[Frame, Size]


def every_kind_of_cell(corpus: Corpus, sampled: Sequence[Problem]) -> Iterator[Picture]:
  """Yields pictures that between them show every cell that training will meet.

  Of a user's fresh problems, it can only promise that for those that were `sampled`.
  """
  if tasks.is_planning(corpus.task):
    return _listed_cells(corpus)
  if callable(corpus.train) and _lists_all_of_its_cells(corpus):
    return itertools.chain(ends_and_middles(sampled), _listed_cells(corpus))
  train = sampled if callable(corpus.train) else corpus.train
  if corpus.frames == "given":  # Noise soon fills a codebook, so these come from many problems.
    validation = corpus.validation if tasks.is_users_own(corpus.task) else []
    return itertools.chain(ends_and_middles(sampled), _all_frames([*train, *validation]))
  return itertools.chain(_all_frames([*train, *corpus.validation]), _listed_cells(corpus))


def ends_and_middles(problems: Sequence[Problem]) -> Iterator[Picture]:
  """Yields the first, the middle and the last frame of each problem."""
  for problem in problems:
    last = len(problem.frames) - 1
    for step in sorted({0, (last + 1) // 2, last}):
      yield problem.frames[step], problem.size or 1


def _all_frames(problems: Sequence[Problem]) -> Iterator[Picture]:
  seen = set[Hashable]()
  for problem in with_progress(problems, "learning the cells", len(problems)):
    frames = problem.frames
    for frame in frames.unseen(seen) if isinstance(frames, LazyFrames) else frames:
      yield frame, problem.size or 1


def _lists_all_of_its_cells(corpus: Corpus) -> bool:
  return not tasks.is_users_own(corpus.task) and hasattr(tasks.get_task(corpus.task), "cells")


def _listed_cells(corpus: Corpus) -> Iterator[Picture]:
  """Yields the cells that a task lists itself, since a sample may lack the rarest."""
  if cells := getattr(tasks.get_text(corpus.task), "cells", None):
    yield from ((cell, 1) for cell in cells(corpus.frames))
