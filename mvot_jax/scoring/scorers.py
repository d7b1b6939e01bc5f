"""Scorers: what counts as right, and whatever else is to be measured of a trace."""

import math
import numbers
from collections.abc import Callable, Mapping

import numpy as np

from mvot_jax.environments.planning import replay
from mvot_jax.environments.protocol import Problem
from mvot_jax.environments.tasks import is_planning
from mvot_jax.sampling.trace import Trace

Scorer = Callable[[Problem, Trace], Mapping[str, float]]


def exact_match(problem: Problem, trace: Trace) -> dict[str, float]:
  """The usual scorer: `correct` is 1 if the trace's answer is the problem's, and else 0."""
  return {"correct": float(trace.answer == problem.answer)}


def _by_its_rule(problem: Problem, trace: Trace) -> dict[str, float]:
  if is_planning(problem.task):
    return replay.scores(problem, trace.plan or (), trace.answer)
  return exact_match(problem, trace)


def scores_of(scorer: Scorer | None, problem: Problem, trace: Trace) -> dict[str, float]:
  """A scorer's own `correct`, if it gives one, decides the accuracy."""
  if scorer is None:
    return _by_its_rule(problem, trace)
  if not callable(scorer):
    raise ValueError(f"a scorer is a function of a problem and a trace; got {scorer!r:.60}")
  if not isinstance(found := scorer(problem, trace), Mapping):
    raise ValueError(f"a scorer must return {{name: number}}; got {found!r:.60}")
  for name, value in found.items():
    if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
      raise ValueError(f"problem {problem.id}: the score {name!r} is {value!r:.60}, not a number")
  if found.get("correct", 0) not in (0, 1):
    raise ValueError(f"problem {problem.id}: the score 'correct' must be 0 or 1")
  return _by_its_rule(problem, trace) | {str(name): float(value) for name, value in found.items()}
