"""Refusing sequences that exceed a model's positions, before any device memory is taken."""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Sequence

import numpy as np

from mvot_jax.data.codec import Codec
from mvot_jax.data.corpus import Corpus
from mvot_jax.data.rows import Batch, make_row
from mvot_jax.environments.protocol import Problem

_MEASURED_PROBLEMS = 200
_CHECKED_PROBLEMS = 64  # The wordiest. `checked` catches any other that has more tokens.


def check_prompt(actions: Sequence[str], codec: Codec, positions: int) -> None:
  """Also refuses text that the model cannot read."""
  needed = len(codec.text.encode(codec.script.prompt(actions)))
  needed += _frame_tokens(codec) * (1 + codec.method.draws)
  if needed >= positions and not codec.method.is_streamed:
    raise ValueError(
      f"the prompt and its first frames need {needed} positions; the model has {positions}"
    )


def check_corpus(corpus: Corpus, codec: Codec, positions: int) -> None:
  stored = [] if callable(corpus.train) else [*corpus.train, *corpus.validation]
  if codec.method.context == "full":
    steps = max((len(problem.executed) for problem in stored), default=corpus.max_actions)
    if (needed := (steps + 1) * _frame_tokens(codec)) > positions:
      raise ValueError(
        f"the full history of {steps} steps needs over {needed} positions, and the model has "
        f"{positions}; use --context=latest"
      )
  for problem in heapq.nlargest(_CHECKED_PROBLEMS, stored, _characters):
    if (needed := _positions(problem, codec)) > positions:
      raise ValueError(f"problem {problem.id} needs {needed} positions; the model has {positions}")


def with_longest_text(codec: Codec, corpus: Corpus) -> Codec:
  """Measures how much a model may have to write at a stretch."""
  drawn = itertools.islice(corpus.shuffled(np.random.default_rng(0)), _MEASURED_PROBLEMS)
  examples = map(codec.example, [*drawn, *corpus.validation])
  texts = (text for example in examples for text in (*example.words, *example.captions))
  return dataclasses.replace(codec, longest_text=max(map(len, map(codec.text.encode, texts))))


def checked(batch: Batch, positions: int) -> Batch:
  if (needed := int(batch.positions.max()) + 1) > positions:
    raise ValueError(f"a row needs {needed} positions; the model has {positions}")
  return batch


def _positions(problem: Problem, codec: Codec) -> int:
  """Those of its last picture or its ending, which see the most."""
  blank = np.zeros(codec.images.shape, np.int32)
  example = dataclasses.replace(codec.example(problem), codes=lambda *_: blank)
  return make_row(codec, example, range(len(example.words))[-2:]).positions()


def _characters(problem: Problem) -> int:
  return sum(map(len, [*problem.actions, *problem.executed, *problem.captions]))


def _frame_tokens(codec: Codec) -> int:
  return math.prod(codec.images.shape) + 2
