"""Accuracy, the paper's visual metrics, and users' own scorers."""

import collections
import dataclasses
import inspect
import itertools
import math
import numbers
import statistics
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mvot_jax.api import Model
from mvot_jax.episode import Image, Latent, sides, size_name
from mvot_jax.intervals import wilson_interval
from mvot_jax.io import plugins
from mvot_jax.sampling.trace import Trace, make_trace
from mvot_jax.scoring.frames import Verdict
from mvot_jax.splits import spread
from mvot_jax.task import Problem

FORMAT_VERSION = 1
_TRIAL_PROBLEMS = 8
_TRIAL_LOG_PROBABILITY = -0.01  # Each token of a trial has this, not 0: a scorer may divide by it.

Scorer = Callable[[Problem, Trace], Mapping[str, float]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
  """A problem, what the model made of it, and how its frames compare.

  Attributes:
    refusal: Why the model was not shown the problem's image, if so; the trace is then empty.
    verdicts: A verdict on each imagined frame that has a true one.
    ceiling: The verdicts on the true frames after a round trip through the tokenizer.
    has_frames: Whether there are frames to judge: the task has cells, and the method draws.
    drawn_steps: The true frames that the method draws, from 1. By default, all.
    scores: The scorer's numbers. By default, an exact match decides what is correct.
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
    """The steps, from 1, whose true frames the drawn ones are compared with."""
    return self.drawn_steps or range(1, len(self.problem.executed) + 1)

  @property
  def is_correct(self) -> bool:
    """True if the scorer says so, or else if the answer is the problem's."""
    return bool(self.scores.get("correct", self.trace.answer == self.problem.answer))

  @property
  def first_wrong_frame(self) -> int | None:
    """The first step, from 1, whose frame is wrong, missing or extra, or None if there is none."""
    if not self.has_frames:
      return None
    right = _count_leading(verdict.exact for verdict in self.verdicts)
    return right + 1 if right < max(len(self.true_steps), len(self.trace.steps)) else None


class _JudgedFrames(NamedTuple):
  """The verdicts on one trace's frames, with its numbers of true and of imagined frames."""

  verdicts: Sequence[Verdict]
  num_true: int
  num_imagined: int


def summarize(results: Sequence[Result]) -> dict[str, Any]:
  """Returns the metrics of a whole evaluation, as `metrics.json` holds them."""
  problems = [result.problem for result in results]
  by_size = {}
  for size in sorted({problem.size for problem in problems if problem.size}, key=sides):
    name = size_name(size) if isinstance(size, tuple) else str(size)
    by_size[name] = group_metrics([result for result in results if result.problem.size == size])
  ceilings = [result.ceiling for result in results if result.ceiling]
  return {
    "format_version": FORMAT_VERSION,
    "mode": "free-running",
    **group_metrics(results),
    "unanswered": sum(result.trace.answer is None for result in results),
    "refused": sum(result.refusal is not None for result in results),
    "doubtful": sum(bool(result.trace.doubts) for result in results),
    "scores": _mean_scores(results),
    "by_size": by_size,
    "tokenizer_ceiling": _visual_metrics([_JudgedFrames(x, len(x), len(x)) for x in ceilings]),
    **describe_benchmark(problems),
    **problems[0].definition.summarize(problems, [result.scores for result in results]),
  }


def group_metrics(results: Sequence[Result]) -> dict[str, Any]:
  """Returns the accuracy, the visual metrics and the task's own metrics of a group of results."""
  answers = collections.Counter(result.problem.answer for result in results)
  correct = sum(result.is_correct for result in results)
  traces = [
    _JudgedFrames(result.verdicts, len(result.true_steps), len(result.trace.steps))
    for result in results
    if result.has_frames
  ]
  return {
    "count": len(results),
    "accuracy": correct / len(results),
    "accuracy_interval": wilson_interval(correct, len(results)),
    "majority_class_accuracy": max(answers.values()) / len(results),
    **_visual_metrics(traces),
    **results[0].problem.definition.mean_scores([result.scores for result in results]),
  }


def describe_accuracy(metrics: Mapping[str, Any]) -> str:
  """Returns a phrase with the number of problems, the accuracy and its interval."""
  low, high = metrics["accuracy_interval"]
  interval = f"95% interval {low:.1%} to {high:.1%}"
  if "best_possible_accuracy" in metrics:
    interval += f"; chance allows about {metrics['best_possible_accuracy']:.1%} at best"
  return f"{metrics['count']} problems: accuracy {metrics['accuracy']:.1%} ({interval})"


def describe_benchmark(problems: Sequence[Problem]) -> dict[str, Any]:
  """Returns the problems' benchmark, and how many of them hash into the train split.

  Training on fresh problems may leak those unless they are held out. With no benchmark the result
  is empty, and a mix of benchmarks raises ValueError.
  """
  if len(names := list(dict.fromkeys(problem.benchmark for problem in problems))) > 1:
    both = " and ".join(name or "other problems" for name in names)
    raise ValueError(f"the data holds both {both}, whose rules differ; name the folder of one")
  if not problems[0].benchmark:
    return {}
  in_train = sum(problem.split == "train" for problem in problems)
  return {"benchmark": problems[0].benchmark, "in_train_split": in_train}


def _mean_scores(results: Sequence[Result]) -> dict[str, float]:
  """Returns the mean of each score, over the results that have it."""
  names = dict.fromkeys(name for result in results for name in result.scores)
  return {n: statistics.fmean(r.scores[n] for r in results if n in r.scores) for n in names}


def _visual_metrics(traces: Sequence[_JudgedFrames]) -> dict[str, float | None]:
  """Returns the paper's V-Acc, V-Red, V-Steps and V-Ratio, and stricter metrics of our own."""
  verdicts = [verdict for trace in traces for verdict in trace.verdicts]
  # A missing or an extra frame counts as wrong.
  frames = sum(max(trace.num_true, trace.num_imagined) for trace in traces)
  runs = [_count_leading(verdict.agent_right for verdict in trace.verdicts) for trace in traces]
  run_shares = (run / max(trace.num_true, 1) for run, trace in zip(runs, traces, strict=True))
  strays = sum(any(verdict.stray_marks for verdict in trace.verdicts) for trace in traces)

  def share(part: float, whole: int) -> float | None:
    return part / max(whole, 1) if traces else None

  return {
    "v_acc": share(sum(verdict.agent_right for verdict in verdicts), frames),
    "v_red": share(sum(verdict.stray_marks for verdict in verdicts), len(verdicts)),
    "v_red_episodes": share(strays, len(traces)),
    "v_steps": share(sum(runs), len(traces)),
    "v_ratio": share(sum(run_shares), len(traces)),
    "exact_frames": share(sum(verdict.exact for verdict in verdicts), frames),
    "pixel_error": statistics.fmean(v.squared_error for v in verdicts) ** 0.5 if verdicts else None,
  }


def _count_leading(flags: Iterable[bool]) -> int:
  """Returns how many flags are true before the first false one."""
  return sum(itertools.takewhile(bool, flags))


# Scorers: what counts as right, and whatever else a user measures of a trace


def exact_match(problem: Problem, trace: Trace) -> dict[str, float]:
  """Returns the usual score: `correct` is 1 if the trace's answer is the problem's, and else 0."""
  return {"correct": float(trace.answer == problem.answer)}


def score_trace(scorer: Scorer | None, problem: Problem, trace: Trace) -> dict[str, float]:
  """Returns the task's scores of a trace, updated with the scorer's after checking those."""
  if scorer is None:
    return problem.definition.score(problem, trace.outcome)
  if not callable(scorer):
    raise ValueError(f"a scorer is a function of a problem and a trace; got {scorer!r:.60}")
  try:
    scores = scorer(problem, trace)
  except (MemoryError, InterruptedError):
    raise
  except Exception as error:
    cause = f"({_locate_error(scorer, error)}): {type(error).__name__}: {error}"
    raise ValueError(f"problem {problem.id}: a bug in the scorer {cause}") from error
  if isinstance(scores, Mapping):
    scores = {name: as_scalar(value) for name, value in scores.items()}
  if flaw := _find_flaw(scores):
    raise ValueError(f"problem {problem.id}: the scorer ({_locate_definition(scorer)}) {flaw}")
  own = {str(name): float(value) for name, value in scores.items()}
  return problem.definition.score(problem, trace.outcome) | own


def as_scalar(value: Any) -> Any:
  """Returns the one number in an array of NumPy, JAX or PyTorch, and anything else as it is."""
  holds_one = hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1
  return value.item() if holds_one else value


def _find_flaw(scores: Any) -> str | None:
  """Says what is wrong with a scorer's result, or returns None if it is valid."""
  if not isinstance(scores, Mapping):
    return f"must return {{name: number}}; got {scores!r:.60}"
  for name, value in scores.items():
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
      return f"gave {value!r:.60} as the score {name!r}, which is not a number"
  if scores.get("correct", 0) not in (0, 1):
    return f"gave {scores['correct']!r} as the score 'correct', which must be 0 or 1"
  return None


def _locate_error(scorer: Scorer, error: Exception) -> str:
  """Returns the last line of the user's code that the error passed through."""
  lines = [
    f"{frame.f_code.co_filename}, line {line}"
    for frame, line in traceback.walk_tb(error.__traceback__)
    if not frame.f_globals.get("__name__", "").startswith("mvot_jax")
  ]
  if not lines:  # It could not even be called, as with the wrong number of parameters.
    return _locate_definition(scorer)
  innermost = plugins.locate_error(error)
  return innermost if innermost in lines else lines[0]


def _locate_definition(scorer: Any) -> str:
  """Returns the file and the line that define a function, a partial or a callable object."""
  function = inspect.unwrap(getattr(scorer, "func", scorer))
  code = getattr(function if inspect.isroutine(function) else function.__call__, "__code__", None)
  return f"{code.co_filename}, line {code.co_firstlineno}" if code else repr(scorer)


def try_scorer(scorer: Scorer | None, model: Model, problems: Sequence[Problem]) -> None:
  """Raises ValueError if the scorer fails on what a perfect model would make of some problems.

  An untrained model's own traces are not used, because a correct scorer may assume that a trace has
  an answer.
  """
  if scorer is None:
    return
  for problem in spread(problems, _TRIAL_PROBLEMS):
    try:
      trace = true_trace(model, problem)
    except ValueError:  # The model cannot read or write this one, and evaluation says so.
      continue
    score_trace(scorer, problem, trace)


def true_trace(model: Model, problem: Problem) -> Trace:
  """Returns the trace of a model that makes no mistake, with all that a sampled one has."""
  processor, episode = model.processor, model.episode(problem)
  parts = []
  num_tokens = 0
  for part in episode.parts:
    if isinstance(part, Image):
      part = dataclasses.replace(part, codes=processor.codes(part))
    if part.generated and not isinstance(part, Latent):
      ids = tuple(processor.tokens([part], episode))
      part = dataclasses.replace(part, ids=ids)
      num_tokens += len(ids)
    parts.append(part)
  episode = dataclasses.replace(episode, parts=tuple(parts))
  log_probs = [_TRIAL_LOG_PROBABILITY] * num_tokens
  return make_trace(processor, episode, log_probs, num_tokens * _TRIAL_LOG_PROBABILITY, num_tokens)
