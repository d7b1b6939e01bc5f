"""Accuracy and the paper's visual metrics. docs/method.md defines each."""

import collections
import dataclasses
import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from mvot_jax.episode import sides, size_name
from mvot_jax.intervals import wilson_interval
from mvot_jax.sampling.trace import Trace
from mvot_jax.scoring.frames import Verdict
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
