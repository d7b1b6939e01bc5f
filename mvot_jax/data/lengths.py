"""Refusing sequences that exceed a model's positions, before any device memory is taken."""

import contextlib
import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from mvot_jax.data.corpus import Corpus
from mvot_jax.environments import tasks
from mvot_jax.environments.protocol import Problem
from mvot_jax.episode import Image
from mvot_jax.sequences import contexts, methods
from mvot_jax.sequences.processor import Processor, words_of
from mvot_jax.sequences.rows import make_row, steps_of

_MEASURED_PROBLEMS = 200


class Length(NamedTuple):
  steps: int
  pictures: int
  positions: int  # Without padding, which nothing attends to and which may lie past the limit.


def check_corpus(corpus: Corpus, processor: Processor, positions: int) -> list[Length]:
  """Returns the lengths of the stored training problems, or of some fresh ones.

  A stored problem that is too long is refused. A fresh one is skipped when it comes up.
  """
  stored = [] if callable(corpus.train) else [*corpus.train, *corpus.validation]
  if processor.context is contexts.full_history:
    steps = max((len(problem.executed) for problem in stored), default=corpus.max_actions)
    if (needed := (steps + 1) * processor.frame_length) > positions:
      raise ValueError(
        f"the full history of {steps} steps needs over {needed} positions, and the model has "
        f"{positions}; use --context=latest"
      )
  lengths = [_measured(problem, processor) for problem in stored]
  for problem, (_, _, needed) in zip(stored, lengths, strict=True):
    if needed > positions:
      raise ValueError(f"problem {problem.id} needs {needed} positions; the model has {positions}")
  if not callable(corpus.train):
    return lengths[: len(corpus.train)]
  for problem in itertools.islice(corpus.shuffled(np.random.default_rng(0)), _MEASURED_PROBLEMS):
    with contextlib.suppress(ValueError):  # `Batches` skips it, or names the cause.
      lengths.append(_measured(problem, processor))
  return lengths


def with_longest_text(processor: Processor, corpus: Corpus) -> Processor:
  """Measures how much a model may have to write at a stretch, unless its wording tells."""
  if not tasks.is_users_own(corpus.task) and not methods.is_users_own(processor.method):
    return processor
  drawn = itertools.islice(corpus.shuffled(np.random.default_rng(0)), _MEASURED_PROBLEMS)
  trues = map(processor.template.true_episode, [*drawn, *corpus.validation])
  episodes = map(processor.method.episode, trues)
  texts = (words_of(part) for episode in episodes for part in episode.trace)
  longest = max(map(len, map(processor.text.encode, texts)))
  return dataclasses.replace(processor, longest_text=longest)


def _measured(problem: Problem, processor: Processor) -> Length:
  episode = processor.episode(problem)
  steps = range(len(steps_of(episode)))
  # After a prompt, the last picture and the ending see the most.
  row = make_row(
    processor, episode, steps[-2:] if processor.sees_prompt else steps, codes=processor.blank
  )
  pictures = {part.source for part in episode.parts if isinstance(part, Image)}
  return Length(len(problem.executed), len(pictures), row.positions())
