"""Rewards: a number for a problem and a trace that the model has sampled."""

import inspect
import numbers
from collections.abc import Callable

from mvot_jax.io import plugins
from mvot_jax.sampling.trace import Trace
from mvot_jax.scoring.scorers import as_scalar
from mvot_jax.task import Problem

Reward = Callable[[Problem, Trace], float]
_LARGEST = 1e30  # The log sums rewards in float32.


def correct(problem: Problem, trace: Trace) -> float:
  """Returns 1 for what the task scores as right, such as the true answer, and else 0."""
  return problem.definition.score(problem, trace.outcome)["correct"]


def progress(problem: Problem, trace: Trace) -> float:
  """Returns the mean over a planner's sampled moves: 1 if closer, 0 if legal, and -5 if not."""
  return problem.definition.progress(problem, trace.outcome, trace.episode)


BUILT_IN: dict[str, Reward] = {"correct": correct, "progress": progress}


def resolve(given: Reward | str) -> Reward:
  found = plugins.resolve(given, "reward")
  if not callable(reward := BUILT_IN.get(found, found) if isinstance(found, str) else found):
    raise ValueError(
      f"unknown reward {given!r:.60}; choose from {', '.join(BUILT_IN)}, or give a function of a "
      "problem and a trace, as file.py:name"
    )
  try:
    inspect.signature(reward).bind(None, None)
  except TypeError as error:
    raise ValueError(f"a reward takes a problem and a trace: {error}") from error
  return reward


def checked(reward: Reward, problem: Problem, trace: Trace) -> float:
  """Returns the reward as a float. It may be one number in an array of NumPy, JAX or PyTorch."""
  found = reward(problem, trace)
  value = as_scalar(found)
  is_number = isinstance(value, numbers.Real)
  if not (is_number and abs(value) <= _LARGEST):
    raise ValueError(
      f"a reward must be one finite number, of size {_LARGEST:g} at most; got {found!r:.60} "
      f"for problem {problem.id}"
    )
  return float(value)
