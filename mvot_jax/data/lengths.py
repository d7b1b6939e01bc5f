"""Refusing sequences that exceed a model's positions, before any device memory is taken."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mvot_jax.data.codec import Codec
from mvot_jax.data.corpus import Corpus
from mvot_jax.data.rows import make_row
from mvot_jax.environments.protocol import Problem

_MEASURED_PROBLEMS = 200


class Length(NamedTuple):
  steps: int
  pictures: int
  positions: int  # Without padding, which nothing attends to and which may lie past the limit.


def check_prompt(actions: Sequence[str], codec: Codec, positions: int) -> None:
  """Also refuses text that the model cannot read."""
  needed = len(codec.text.encode(codec.script.prompt(actions)))
  needed += _frame_tokens(codec) * (1 + codec.method.draws)
  if needed >= positions and not codec.method.is_streamed:
    raise ValueError(
      f"the prompt and its first frames need {needed} positions; the model has {positions}"
    )


def check_corpus(corpus: Corpus, codec: Codec, positions: int) -> list[Length]:
  """Returns the lengths of the stored training problems, or of some fresh ones.

  A stored problem that is too long is refused. A fresh one is skipped when it comes up.
  """
  stored = [] if callable(corpus.train) else [*corpus.train, *corpus.validation]
  if codec.method.context == "full":
    steps = max((len(problem.executed) for problem in stored), default=corpus.max_actions)
    if (needed := (steps + 1) * _frame_tokens(codec)) > positions:
      raise ValueError(
        f"the full history of {steps} steps needs over {needed} positions, and the model has "
        f"{positions}; use --context=latest"
      )
  lengths = [_measured(problem, codec) for problem in stored]
  for problem, (_, _, needed) in zip(stored, lengths, strict=True):
    if needed > positions:
      raise ValueError(f"problem {problem.id} needs {needed} positions; the model has {positions}")
  if not callable(corpus.train):
    return lengths[: len(corpus.train)]
  for problem in itertools.islice(corpus.shuffled(np.random.default_rng(0)), _MEASURED_PROBLEMS):
    with contextlib.suppress(ValueError):  # `Batches` skips it, or names the cause.
      lengths.append(_measured(problem, codec))
  return lengths


def with_longest_text(codec: Codec, corpus: Corpus) -> Codec:
  """Measures how much a model may have to write at a stretch."""
  drawn = itertools.islice(corpus.shuffled(np.random.default_rng(0)), _MEASURED_PROBLEMS)
  examples = map(codec.example, [*drawn, *corpus.validation])
  texts = (text for example in examples for text in (*example.words, *example.captions))
  return dataclasses.replace(codec, longest_text=max(map(len, map(codec.text.encode, texts))))


def _measured(problem: Problem, codec: Codec) -> Length:
  blank = np.zeros(codec.images.shape, np.int32)
  example = dataclasses.replace(codec.example(problem), codes=lambda *_: blank)
  steps = range(len(example.words))
  # Unless they are streamed, the last picture and the ending see the most.
  row = make_row(codec, example, steps if codec.method.is_streamed else steps[-2:])
  pictures = len(problem.frames) if codec.method.takes_steps else 1
  return Length(len(problem.executed), pictures, row.positions())


def _frame_tokens(codec: Codec) -> int:
  return math.prod(codec.images.shape) + 2
