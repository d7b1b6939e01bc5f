"""What a model is trained on."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.environments.protocol import Problem, Wording


@dataclasses.dataclass(frozen=True, kw_only=True)
class Corpus:
  """Problems to train on, and others to choose a checkpoint with.

  Attributes:
    task: The task's name.
    wording: Its sentences.
    max_actions: The longest action list that the model is to accept.
    frames: "drawn" or "given".
    train: A fixed list, or a function that draws a fresh problem.
    validation: May be empty; then the last checkpoint is the model.
    identity: JSON that tells this corpus from another, when a run resumes.
  """

  task: str
  wording: Wording
  max_actions: int
  frames: str
  train: Sequence[Problem] | Callable[[np.random.Generator], Problem]
  validation: Sequence[Problem]
  identity: Mapping[str, Any]

  def shuffled(self, rng: np.random.Generator) -> Iterator[Problem]:
    """The training problems in random order: each once, or fresh ones without end."""
    if callable(self.train):
      return map(self.train, itertools.repeat(rng))
    return (self.train[index] for index in rng.permutation(len(self.train)))
