"""Scorers: what counts as right, and whatever else is to be measured of a trace."""

import dataclasses
import inspect
import math
import numbers
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.api import Model
from mvot_jax.episode import Image, Latent
from mvot_jax.io import plugins
from mvot_jax.sampling.trace import Trace, collect_steps
from mvot_jax.splits import spread
from mvot_jax.task import Problem

Scorer = Callable[[Problem, Trace], Mapping[str, float]]


def exact_match(problem: Problem, trace: Trace) -> dict[str, float]:
  """The usual scorer: `correct` is 1 if the trace's answer is the problem's, and else 0."""
  return {"correct": float(trace.answer == problem.answer)}


def score_trace(scorer: Scorer | None, problem: Problem, trace: Trace) -> dict[str, float]:
  """A scorer's own `correct`, if it gives one, decides the accuracy."""
  if scorer is None:
    return problem.definition.score(problem, trace.outcome)
  if not callable(scorer):
    raise ValueError(f"a scorer is a function of a problem and a trace; got {scorer!r:.60}")
  try:
    found = scorer(problem, trace)
  except (MemoryError, InterruptedError):
    raise
  except Exception as error:
    cause = f"({_place(scorer, error)}): {type(error).__name__}: {error}"
    raise ValueError(f"problem {problem.id}: a bug in the scorer {cause}") from error
  if isinstance(found, Mapping):
    found = {name: as_scalar(value) for name, value in found.items()}
  if flaw := _flaw(found):
    raise ValueError(f"problem {problem.id}: the scorer ({_definition(scorer)}) {flaw}")
  return problem.definition.score(problem, trace.outcome) | {
    str(name): float(value) for name, value in found.items()
  }


def as_scalar(value: Any) -> Any:
  """Returns the one number in an array of NumPy, JAX or PyTorch, and anything else as it is."""
  holds_one = hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1
  return value.item() if holds_one else value


def _flaw(found: Any) -> str | None:
  """Says what is wrong with what a scorer returned."""
  if not isinstance(found, Mapping):
    return f"must return {{name: number}}; got {found!r:.60}"
  for name, value in found.items():
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
      return f"gave {value!r:.60} as the score {name!r}, which is not a number"
  if found.get("correct", 0) not in (0, 1):
    return f"gave {found['correct']!r} as the score 'correct', which must be 0 or 1"
  return None


def _place(scorer: Scorer, error: Exception) -> str:
  """Returns the last line of the user's code that the error passed through."""
  lines = [
    f"{frame.f_code.co_filename}, line {line}"
    for frame, line in traceback.walk_tb(error.__traceback__)
    if not frame.f_globals.get("__name__", "").startswith("mvot_jax")
  ]
  if not lines:  # It could not even be called, as with the wrong number of parameters.
    return _definition(scorer)
  innermost = plugins.locate_error(error)
  return innermost if innermost in lines else lines[0]


def _definition(scorer: Any) -> str:
  """Returns the file and the line that define a function, a partial or a callable object."""
  function = inspect.unwrap(getattr(scorer, "func", scorer))
  code = getattr(function if inspect.isroutine(function) else function.__call__, "__code__", None)
  return f"{code.co_filename}, line {code.co_firstlineno}" if code else repr(scorer)


_PROBLEMS = 8
_LOG_PROBABILITY = -0.01  # Of each token. A scorer may divide by such figures, so none is 0.


def try_scorer(scorer: Scorer | None, model: Model, problems: Sequence[Problem]) -> None:
  """Raises ValueError if the scorer fails on what a perfect model would make of some problems.

  An untrained model's own traces would not do: a sound scorer may count on an answer.
  """
  if scorer is None:
    return
  for problem in spread(problems, _PROBLEMS):
    try:
      trace = true_trace(model, problem)
    except ValueError:  # The model cannot read or write this one, and evaluation says so.
      continue
    score_trace(scorer, problem, trace)


def true_trace(model: Model, problem: Problem) -> Trace:
  """Returns the trace of a model that makes no mistake, with all that a sampled one has."""
  processor, episode = model.processor, model.episode(problem)
  parts, tokens = [], 0
  for part in episode.parts:
    if isinstance(part, Image):
      part = dataclasses.replace(part, codes=processor.codes(part))
    if part.generated and not isinstance(part, Latent):
      ids = tuple(processor.tokens([part], episode))
      part, tokens = dataclasses.replace(part, ids=ids), tokens + len(ids)
    parts.append(part)
  episode = dataclasses.replace(episode, parts=tuple(parts))
  return Trace(
    steps=collect_steps(episode, processor.images.decode_frame),
    ending=processor.method.ending(episode),
    passes=tokens,
    log_probability=tokens * _LOG_PROBABILITY,
    episode=episode,
    token_log_probs=np.full(tokens, _LOG_PROBABILITY, np.float32),
    **processor.task.parse(episode)._asdict(),
  )
