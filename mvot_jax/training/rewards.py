"""Rewards: a number for a problem and a trace that the model has sampled."""

import inspect
import itertools
import numbers
import statistics
from collections.abc import Callable

from mvot_jax.environments import plugins, tasks
from mvot_jax.environments.planning import replay
from mvot_jax.environments.protocol import Problem
from mvot_jax.episode import Text
from mvot_jax.sampling.trace import Trace
from mvot_jax.scoring.scorers import as_scalar

Reward = Callable[[Problem, Trace], float]
_CLOSER, _LEGAL, _ILLEGAL = 1.0, 0.0, -5.0
_LARGEST = 1e30  # The log sums rewards in float32.


def correct(problem: Problem, trace: Trace) -> float:
  """1 for the right answer, or for a shortest plan."""
  if tasks.is_planning(problem.task):
    return replay.scores(problem, trace.plan or (), trace.answer)["correct"]
  return float(trace.answer == problem.answer)


def progress(problem: Problem, trace: Trace) -> float:
  """VPRL's values for each sampled move, as a mean, so that a longer way earns less.

  An ending counts as one more move, which is legal and the best if it is true.
  """
  played = replay.replay(problem, plan := trace.plan or ())
  pairs = zip(played.legal, itertools.pairwise(played.distances), strict=True)
  moves = [
    _ILLEGAL if not legal else _CLOSER if before and after == before - 1 else _LEGAL
    for legal, (before, after) in pairs
  ]
  moves += [_ILLEGAL] * (len(plan) - len(moves) if played.reached else 0)
  sentences = tasks.get_text(problem.task).WORDING.actions.values()
  given = (part.text for part in trace.episode.trace if type(part) is Text and not part.generated)
  moves = moves[sum(text in sentences for text in given) :]
  if trace.answer is not None:
    is_true = played.distances[0] is None if trace.status == "no_path" else played.reached
    moves.append(_CLOSER if is_true else _ILLEGAL)
  return statistics.fmean(moves or [_ILLEGAL])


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
