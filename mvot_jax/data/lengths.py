"""Refusing sequences that exceed a model's positions, before any device memory is taken."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mvot_jax.data.corpus import Corpus
from mvot_jax.environments.protocol import Problem
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.rows import make_row

_MEASURED_PROBLEMS = 200


class Length(NamedTuple):
  steps: int
  pictures: int
  positions: int  # Without padding, which nothing attends to and which may lie past the limit.


def check_prompt(actions: Sequence[str], processor: Processor, positions: int) -> None:
  """Also refuses text that the model cannot read."""
  needed = len(processor.text.encode(processor.template.prompt(actions)))
  needed += _frame_tokens(processor) * (1 + processor.method.draws)
  if needed >= positions and not processor.method.is_streamed:
    raise ValueError(
      f"the prompt and its first frames need {needed} positions; the model has {positions}"
    )


def check_corpus(corpus: Corpus, processor: Processor, positions: int) -> list[Length]:
  """Returns the lengths of the stored training problems, or of some fresh ones.

  A stored problem that is too long is refused. A fresh one is skipped when it comes up.
  """
  stored = [] if callable(corpus.train) else [*corpus.train, *corpus.validation]
  if processor.method.context == "full":
    steps = max((len(problem.executed) for problem in stored), default=corpus.max_actions)
    if (needed := (steps + 1) * _frame_tokens(processor)) > positions:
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
  """Measures how much a model may have to write at a stretch."""
  drawn = itertools.islice(corpus.shuffled(np.random.default_rng(0)), _MEASURED_PROBLEMS)
  examples = map(processor.example, [*drawn, *corpus.validation])
  texts = (text for example in examples for text in (*example.words, *example.captions))
  return dataclasses.replace(
    processor, longest_text=max(map(len, map(processor.text.encode, texts)))
  )


def _measured(problem: Problem, processor: Processor) -> Length:
  blank = np.zeros(processor.images.shape, np.int32)
  example = dataclasses.replace(processor.example(problem), codes=lambda *_: blank)
  steps = range(len(example.words))
  # Unless they are streamed, the last picture and the ending see the most.
  row = make_row(processor, example, steps if processor.method.is_streamed else steps[-2:])
  pictures = len(problem.frames) if processor.method.takes_steps else 1
  return Length(len(problem.executed), pictures, row.positions())


def _frame_tokens(processor: Processor) -> int:
  return math.prod(processor.images.shape) + 2
