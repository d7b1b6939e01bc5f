"""Accuracy against cost: what `--curve_problems` adds to the log at each checkpoint."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.api import Model
from mvot_jax.scoring.evaluate import evaluate
from mvot_jax.sequences.batch import Batch
from mvot_jax.task import Problem


class Curve:
  """Counts what training costs, from where `history` ends. The scoring itself is left out."""

  def __init__(self, problems: Sequence[Sequence[Problem]], history: Sequence[Mapping[str, Any]]):
    """`problems` has a list for each task."""
    last = {key: value for line in history for key, value in line.items()}
    self._problems, self._tokens = problems, last.get("tokens", 0)
    self._start = time.process_time() - last.get("cpu_seconds", 0)

  def count(self, batches: Sequence[Batch], pad: int) -> None:
    self._tokens += sum(int(np.count_nonzero(batch.tokens != pad)) for batch in batches)

  def cost(self) -> dict[str, float]:
    return {"tokens": self._tokens, "cpu_seconds": round(time.process_time() - self._start, 2)}

  def score(self, model: Model) -> dict[str, float]:
    before = time.process_time()
    # The curve of a model that is trained further must keep all of its validation problems.
    scores = [evaluate(model, problems, include_trained=True) for problems in self._problems]
    accuracy = np.mean([each["accuracy"] for each in scores])
    self._start += time.process_time() - before
    return {"validation_accuracy": float(accuracy)}
