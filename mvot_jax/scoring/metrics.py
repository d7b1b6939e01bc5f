"""Accuracy and the paper's visual metrics. docs/method.md defines each."""

import collections
import dataclasses
import inspect
import itertools
import math
import numbers
import statistics
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.api import Model
from mvot_jax.episode import Image, Latent, sides, size_name
from mvot_jax.intervals import wilson_interval
from mvot_jax.io import plugins
from mvot_jax.sampling.trace import Trace, collect_steps
from mvot_jax.scoring.frames import Verdict
from mvot_jax.splits import spread
from mvot_jax.task import Problem

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
  """A problem, what the model made of it, and how its frames compare.

  Attributes:
    refusal: Why the model was not shown the problem's picture, if so; the trace is then empty.
    verdicts: On each imagined frame that has a true one.
    ceiling: On the true frames after a round trip through the tokenizer.
    has_frames: Whether there are frames to judge: the task has cells, and the method draws.
    drawn_steps: The true frames that the method draws, from 1. By default, all.
    scores: The scorer's. By default, an exact match decides what is correct.
  """

  problem: Problem
  trace: Trace
  refusal: str | None = None
  verdicts: Sequence[Verdict]
  ceiling: Sequence[Verdict]
  has_frames: bool = True
  drawn_steps: Sequence[int] | None = None
  scores: Mapping[str, float] = dataclasses.field(default_factory=dict)

  @property
  def true_steps(self) -> Sequence[int]:
    return self.drawn_steps or range(1, len(self.problem.executed) + 1)

  @property
  def is_correct(self) -> bool:
    return bool(self.scores.get("correct", self.trace.answer == self.problem.answer))

  @property
  def first_wrong_frame(self) -> int | None:
    """The first step, from 1, whose frame has a wrong cell, is missing or is one too many."""
    if not self.has_frames:
      return None
    right = _leading([verdict.exact for verdict in self.verdicts])
    return right + 1 if right < max(len(self.true_steps), len(self.trace.steps)) else None


def summarize(results: Sequence[Result]) -> dict[str, Any]:
  sizes = sorted({result.problem.size for result in results if result.problem.size}, key=sides)
  reencoded = [(r.ceiling, len(r.ceiling), len(r.ceiling)) for r in results if r.ceiling]
  problems = [result.problem for result in results]
  return {
    "format_version": FORMAT_VERSION,
    "mode": "free-running",
    **group_metrics(results),
    "unanswered": sum(result.trace.answer is None for result in results),
    "refused": sum(result.refusal is not None for result in results),
    "doubtful": sum(bool(result.trace.doubts) for result in results),
    "scores": _mean_scores(results),
    "by_size": {
      (size_name(size) if isinstance(size, tuple) else str(size)): group_metrics(
        [result for result in results if result.problem.size == size]
      )
      for size in sizes
    },
    "tokenizer_ceiling": _visual_scores(reencoded),
    **describe_benchmark(problems),
    **problems[0].definition.summarize(problems, [result.scores for result in results]),
  }


def describe_accuracy(scores: Mapping[str, Any]) -> str:
  low, high = scores["accuracy_interval"]
  interval = f"95% interval {low:.1%} to {high:.1%}"
  if "best_possible_accuracy" in scores:
    interval += f"; chance allows about {scores['best_possible_accuracy']:.1%} at best"
  return f"{scores['count']} problems: accuracy {scores['accuracy']:.1%} ({interval})"


def group_metrics(results: Sequence[Result]) -> dict[str, Any]:
  answers = collections.Counter(result.problem.answer for result in results)
  correct = sum(result.is_correct for result in results)
  traces = [
    (result.verdicts, len(result.true_steps), len(result.trace.steps))
    for result in results
    if result.has_frames
  ]
  return {
    "count": len(results),
    "accuracy": correct / len(results),
    "accuracy_interval": wilson_interval(correct, len(results)),
    "majority_class_accuracy": max(answers.values()) / len(results),
    **_visual_scores(traces),
    **results[0].problem.definition.mean_scores([result.scores for result in results]),
  }


def describe_benchmark(problems: Sequence[Problem]) -> dict[str, Any]:
  """Returns the problems' benchmark, and how many of its layouts training may draw unless told."""
  if len({problem.benchmark for problem in problems}) > 1:
    raise ValueError("the data holds both VSP and VPRL, whose rules differ; name the folder of one")
  if not problems[0].benchmark:
    return {}
  in_train = sum(problem.split == "train" for problem in problems)
  return {"benchmark": problems[0].benchmark, "in_train_split": in_train}


def _mean_scores(results: Sequence[Result]) -> dict[str, float]:
  """Each over the results that have it."""
  names = dict.fromkeys(name for result in results for name in result.scores)
  return {n: statistics.fmean(r.scores[n] for r in results if n in r.scores) for n in names}


def _visual_scores(traces: Sequence[tuple[Sequence[Verdict], int, int]]) -> dict[str, float | None]:
  """Scores traces, each as its verdicts and its numbers of true and of imagined frames."""
  verdicts = [verdict for of_trace, _, _ in traces for verdict in of_trace]
  frames = sum(max(true, imagined) for _, true, imagined in traces)  # Missing or extra is wrong.
  runs = [(_leading([v.agent_right for v in of_trace]), true) for of_trace, true, _ in traces]
  strays = sum(any(verdict.stray_marks for verdict in of_trace) for of_trace, _, _ in traces)

  def share(part: float, whole: int) -> float | None:
    return part / max(whole, 1) if traces else None

  return {
    "v_acc": share(sum(verdict.agent_right for verdict in verdicts), frames),
    "v_red": share(sum(verdict.stray_marks for verdict in verdicts), len(verdicts)),
    "v_red_episodes": share(strays, len(traces)),
    "v_steps": share(sum(run for run, _ in runs), len(traces)),
    "v_ratio": share(sum(run / max(true, 1) for run, true in runs), len(traces)),
    "exact_frames": share(sum(verdict.exact for verdict in verdicts), frames),
    "pixel_error": statistics.fmean(v.squared_error for v in verdicts) ** 0.5 if verdicts else None,
  }


def _leading(flags: Sequence[bool]) -> int:
  return sum(itertools.takewhile(bool, flags))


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
