"""Groups of runs that differ only in their seed, and the means and differences of their scores.

A mean or a difference over seeds has Student's t interval. Seeds that happen to agree would make
that too narrow, so it is widened to cover a second interval, for the sampling of test problems:

  accuracy: Wilson's over one run's problems. For a difference, Tango's score interval if the runs
    had the same problems, and else Newcombe's.
  reached, shortest: Wilson's or Newcombe's, over the problems that have a path.
  V-Acc, exact frames: an allowance for kinds of problem that the test set missed. These may be 3.7%
    of all problems if 100 were tested, and 0.4% if 1,000 were.
  any other score: none. If all seeds give the same value, it has no interval.
"""

import collections
import dataclasses
import os
import re
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from mvot_jax import intervals
from mvot_jax.experiments.compare.runs import Run
from mvot_jax.experiments.report.table import Mean, Share
from mvot_jax.experiments.train import RunJob
from mvot_jax.intervals import Interval
from mvot_jax.training.config import FREE_SETTINGS

SHARES = {
  "accuracy": "Accuracy",
  "reached": "Reached",
  "shortest": "Shortest",
  "v_acc": "V-Acc",
  "exact_frames": "Exact frames",
}
USUAL_METRICS = {**SHARES, "pixel_error": "Pixel error"}
_PROBLEM_SHARES = ("accuracy", "reached", "shortest")  # The other shares are of frames.
_IGNORED_SETTINGS = (*FREE_SETTINGS, "seed", "out", "logger", "task", "test_count", "scorer")
_MAX_NAMED_SETTINGS = 4  # A group that differs in more settings is named by its folder.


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
    """Returns the value of a metric for each seed that has it."""
    found = ((run.seed, read_score(run.scores, metric)) for run in self.runs)
    return {seed: value for seed, value in found if value is not None}

  def mean(self, metric: str) -> Share | None:
    """Returns a metric's mean and interval over seeds and problems, or None if no run has it."""
    if not (values := list(self.values(metric).values())):
      return None
    mean = statistics.fmean(values)
    found = [intervals.t_interval(values)]
    count = _fewest_problems(list(_runs_by_seed(self.runs, metric).values()), metric)
    if metric in _PROBLEM_SHARES:
      found.append(intervals.wilson_interval(round(mean * count), count))
    elif metric in SHARES and len(values) > 1:
      found.append(intervals.unseen_interval(mean, count, 0, 1))
    return _make_estimate(metric, mean, found, least=0)

  def majority_accuracy(self) -> Share | None:
    """Returns the accuracy of always giving the commonest answer, or None if no run has it."""
    mean = self.mean("majority_class_accuracy")
    return Share(mean.value) if mean else None

  def difference(self, other: "Group", metric: str) -> tuple[Share, str] | None:
    """Returns this group's mean minus the other's, and what was paired: seeds or problems.

    Returns None if either group lacks the metric.
    """
    ours, theirs = _runs_by_seed(self.runs, metric), _runs_by_seed(other.runs, metric)
    if not (ours and theirs):
      return None
    pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]
    if len(pairs) > 1:
      return _paired_difference(pairs, metric), f"{len(pairs)} seeds"
    a, b = (statistics.fmean(group.values(metric).values()) for group in (self, other))
    if metric == "accuracy" and len(ours) == len(theirs) == 1:
      gaps = _gaps_by_problem(list(zip(ours.values(), theirs.values(), strict=True)))
      if gaps:
        return Share(a - b, intervals.paired_interval(gaps)), f"{len(gaps)} problems"
    return _make_estimate(metric, a - b, [], least=-1), "none"


def _runs_by_seed(runs: Sequence[Run], metric: str) -> dict[str, Run]:
  return {run.seed: run for run in runs if read_score(run.scores, metric) is not None}


def _paired_difference(pairs: Sequence[tuple[Run, Run]], metric: str) -> Share:
  """Returns the mean difference of runs that share a seed."""
  ours, theirs = ([pair[side] for pair in pairs] for side in (0, 1))
  a, b = ([read_score(run.scores, metric) or 0 for run in runs] for runs in (ours, theirs))
  gaps = [x - y for x, y in zip(a, b, strict=True)]
  gap = statistics.fmean(gaps)
  found = [intervals.t_interval(gaps)]
  count, other_count = _fewest_problems(ours, metric), _fewest_problems(theirs, metric)
  if metric == "accuracy" and (by_problem := _gaps_by_problem(pairs)):
    found.append(intervals.paired_interval(by_problem))
  elif metric in _PROBLEM_SHARES:
    shares = statistics.fmean(a), count, statistics.fmean(b), other_count
    found.append(intervals.unpaired_interval(*shares))
  elif metric in SHARES:
    found.append(intervals.unseen_interval(gap, min(count, other_count), -1, 1))
  return _make_estimate(metric, gap, found, least=-1)


def _gaps_by_problem(pairs: Sequence[tuple[Run, Run]]) -> list[float]:
  """Returns each problem's mean difference in correctness, or nothing if a pair's problems differ.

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
  """Returns the smallest number of problems that any of the runs computed the metric over."""
  counted = "solvable" if metric in ("reached", "shortest") else "count"
  return min(run.scores.get(counted) or run.scores["count"] for run in runs)


def _make_estimate(
  metric: str, value: float, found: Sequence[Interval | None], least: float
) -> Share:
  """Returns the value with the span of the intervals. A share's span is clipped to [`least`, 1]."""
  interval = intervals.span(found)
  if metric not in SHARES:
    return Mean(value, interval)
  if interval:
    interval = max(interval[0], least), min(interval[1], 1)
  return Share(value, interval)


def read_score(scores: Mapping[str, Any], metric: str) -> float | None:
  """Returns a number from `metrics.json` or from its scorer's means, or None if it is absent."""
  value = scores.get(metric, scores.get("scores", {}).get(metric))
  return value if isinstance(value, int | float) else None


def group_runs(runs: Sequence[Run], ignored: Collection[str] = ()) -> list[Group]:
  """Sorts runs into groups, task by task, and names each by the settings that set it apart."""
  groups = []
  for task in dict.fromkeys(run.task for run in runs):
    own = [run for run in runs if run.task == task]
    names = dict.fromkeys(name for run in own for name in run.settings)
    kept = [x for x in names if x.removeprefix("evaluate ") not in (*_IGNORED_SETTINGS, *ignored)]
    members: dict[tuple[str, ...], list[Run]] = {}
    for run in own:
      key = run.label, *(run.settings.get(name, _DEFAULTS.get(name, "")) for name in kept)
      members.setdefault(key, []).append(run)
    settings = [dict(zip(kept, key[1:], strict=True)) for key in members]
    pairs = list(zip(members.values(), settings, strict=True))
    unnamed = [each for group, each in pairs if not group[0].label]
    labels = [group[0].label or _name_group(group, each, unnamed) for group, each in pairs]
    for label, group in zip(labels, members.values(), strict=True):
      kinds = _split_by_contents(group, ignored)
      for kind in kinds:
        others = [run for other in kinds if other is not kind for run in other]
        causes = sorted({x for other in others for x in _differing_flags(kind[0], other, ignored)})
        for folder, part in _split_repeated_seeds(kind).items():
          if len(kinds) > 1 or (not folder and labels.count(label) > 1):
            folder = part[0].folder
          groups.append(Group(task, f"{label} ({folder})" if folder else label, part, causes))
  return groups


def _split_by_contents(runs: Sequence[Run], ignored: Collection[str]) -> list[list[Run]]:
  """Splits runs that have the same settings by their content digests, such as that of their data.

  A run from before version 0.3 has no record of its learning rate, episodes or code. It joins the
  runs that agree with it, unless several different sets of runs do.
  """
  kinds = list[list[Run]]()
  for run in sorted(runs, key=lambda run: -len(run.contents)):
    alike = [kind for kind in kinds if not any(_differing_flags(run, x, ignored) for x in kind)]
    if len(alike) > 1:
      alike = [kind for kind in alike if kind[0].contents.keys() == run.contents.keys()]
    if alike:
      alike[0].append(run)
    else:
      kinds.append([run])
  order = {id(run): index for index, run in enumerate(runs)}
  in_order = [sorted(kind, key=lambda run: order[id(run)]) for kind in kinds]
  return sorted(in_order, key=lambda kind: order[id(kind[0])])


def _differing_flags(run: Run, other: Run, ignored: Collection[str]) -> set[str]:
  """Returns the flags whose contents differ between two runs."""
  shared = run.contents.keys() & other.contents.keys()
  return {key[0] for key in shared if run.contents[key] != other.contents[key]} - set(ignored)


def _default_text(field: dataclasses.Field[Any]) -> str:
  usual = field.metadata.get("usual", field.default)
  return "" if usual is None else str(usual)


# A run from before a flag existed is taken to have that flag's default.
_DEFAULTS = {field.name: _default_text(field) for field in dataclasses.fields(RunJob)}
_DEFAULTS |= {"unusual_share": "0.0", "restart_share": "0.0"}  # A run records None as 0.
_NEWER_EVALUATION_FLAGS = {"refine": "0", "search": "0", "votes": "0", "closed_loop": "False"}
for _flag, _default in _NEWER_EVALUATION_FLAGS.items():
  _DEFAULTS |= {_flag: _default, f"evaluate {_flag}": _default}


def _name_group(
  runs: Sequence[Run], own: Mapping[str, str], all_settings: Sequence[Mapping[str, str]]
) -> str:
  """Names a group by its method, and by the settings in which that method's groups vary."""
  method = runs[0].settings.get("method") or runs[0].settings.get("model", "run")
  alike = [each for each in all_settings if each.get("method") == own.get("method")]
  varying = [name for name in own if any(each[name] != own[name] for each in alike)]
  named = [f"{x}={os.path.basename(own[x])}" for x in varying if own[x] != _DEFAULTS.get(x, "")]
  if len(named) > _MAX_NAMED_SETTINGS:
    return os.path.basename(os.path.abspath(runs[0].folder))
  return ", ".join([method, *named])


def _split_repeated_seeds(runs: Sequence[Run]) -> dict[str, list[Run]]:
  """Splits runs by their folders' names, into the coarsest parts in which no seed repeats."""
  namings: list[Callable[[str], str]] = [
    lambda _: "",
    os.path.dirname,
    lambda folder: re.sub(r"\d+$", "*", folder),
    lambda folder: folder,
  ]
  for naming in namings:
    if len({(naming(run.folder), run.seed) for run in runs}) == len(runs):
      break
  parts: dict[str, list[Run]] = {}
  for run in runs:
    parts.setdefault(naming(run.folder), []).append(run)
  return parts
