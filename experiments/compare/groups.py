"""Runs that differ only in their seed, and the means and differences of their scores."""

import collections
import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from mvot_jax.experiments.compare.runs import Run
from mvot_jax.experiments.report.table import Mean, Share
from mvot_jax.scoring import intervals
from mvot_jax.scoring.intervals import Interval

SHARES = {
  "accuracy": "Accuracy",
  "reached": "Reached",
  "shortest": "Shortest",
  "v_acc": "V-Acc",
  "exact_frames": "Exact frames",
}
USUAL_METRICS = {**SHARES, "pixel_error": "Pixel error"}
_OF_PROBLEMS = ("accuracy", "reached", "shortest")  # The other shares are of frames.


@dataclasses.dataclass(frozen=True)
class Group:
  """Runs that are seeds of one experiment.

  Attributes:
    differs_in: What sets it apart from another group with the same settings, such as "data".
  """

  task: str
  label: str
  runs: Sequence[Run]
  differs_in: Sequence[str] = ()

  def values(self, metric: str) -> dict[str, float]:
    """By seed."""
    found = ((run.seed, score(run.scores, metric)) for run in self.runs)
    return {seed: value for seed, value in found if value is not None}

  def mean(self, metric: str) -> Share | None:
    """Its interval covers both the luck of the seeds and that of the test problems."""
    if not (values := list(self.values(metric).values())):
      return None
    mean, found = statistics.fmean(values), [intervals.t_interval(values)]
    count = _fewest_problems(list(_by_seed(self.runs, metric).values()), metric)
    if metric in _OF_PROBLEMS:
      found.append(intervals.wilson_interval(round(mean * count), count))
    elif metric in SHARES and len(values) > 1:
      found.append(intervals.unseen_interval(mean, count, 0, 1))
    return _with_interval(metric, mean, found, least=0)

  def minus(self, other: "Group", metric: str) -> tuple[Share, str] | None:
    """The difference, and what was paired for it: seeds, or with one run each, problems."""
    ours, theirs = _by_seed(self.runs, metric), _by_seed(other.runs, metric)
    if not (ours and theirs):
      return None
    pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]
    if len(pairs) > 1:
      return _over_seeds(pairs, metric), f"{len(pairs)} seeds"
    a, b = (statistics.fmean(group.values(metric).values()) for group in (self, other))
    if metric == "accuracy" and len(ours) == len(theirs) == 1:
      gaps = _gaps_by_problem(list(zip(ours.values(), theirs.values(), strict=True)))
      if gaps:
        return Share(a - b, intervals.paired_interval(gaps)), f"{len(gaps)} problems"
    return _with_interval(metric, a - b, [], least=-1), "none"


def _by_seed(runs: Sequence[Run], metric: str) -> dict[str, Run]:
  return {run.seed: run for run in runs if score(run.scores, metric) is not None}


def _over_seeds(pairs: Sequence[tuple[Run, Run]], metric: str) -> Share:
  """Seeds that happen to agree say nothing of other problems, so their luck is covered too."""
  ours, theirs = ([pair[side] for pair in pairs] for side in (0, 1))
  a, b = ([score(run.scores, metric) or 0 for run in runs] for runs in (ours, theirs))
  gaps = [x - y for x, y in zip(a, b, strict=True)]
  gap, found = statistics.fmean(gaps), [intervals.t_interval(gaps)]
  count, other_count = _fewest_problems(ours, metric), _fewest_problems(theirs, metric)
  if metric == "accuracy" and (by_problem := _gaps_by_problem(pairs)):
    found.append(intervals.paired_interval(by_problem))
  elif metric in _OF_PROBLEMS:
    shares = statistics.fmean(a), count, statistics.fmean(b), other_count
    found.append(intervals.unpaired_interval(*shares))
  elif metric in SHARES:
    found.append(intervals.unseen_interval(gap, min(count, other_count), -1, 1))
  return _with_interval(metric, gap, found, least=-1)


def _gaps_by_problem(pairs: Sequence[tuple[Run, Run]]) -> list[float]:
  """Returns each problem's mean gap, if the runs of every pair had the same problems.

  A problem that several pairs were tested on counts once.
  """
  gaps = collections.defaultdict[tuple[str, int], list[int]](list)
  for a, b in pairs:
    if not (a.problems and a.right) or (a.problems, len(a.right)) != (b.problems, len(b.right)):
      return []
    for index, (x, y) in enumerate(zip(a.right, b.right, strict=True)):
      gaps[a.problems, index].append(x - y)
  return [statistics.fmean(each) for each in gaps.values()]


def _fewest_problems(runs: Sequence[Run], metric: str) -> int:
  """Returns how many problems the smallest test set has that the score is about."""
  counted = "solvable" if metric in ("reached", "shortest") else "count"
  return min(run.scores.get(counted) or run.scores["count"] for run in runs)


def _with_interval(
  metric: str, value: float, found: Sequence[Interval | None], least: float
) -> Share:
  interval = intervals.span(found)
  if metric not in SHARES:
    return Mean(value, interval)
  return Share(value, interval and (max(interval[0], least), min(interval[1], 1)))


def score(scores: Mapping[str, Any], metric: str) -> float | None:
  """A field of `metrics.json`, or one of a scorer's means."""
  value = scores.get(metric, scores.get("scores", {}).get(metric))
  return value if isinstance(value, int | float) else None
