"""Runs that differ only in their seed, and the means and differences of their scores."""

import dataclasses
import os
import re
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from mvot_jax.experiments.compare.runs import Run
from mvot_jax.experiments.report.table import Mean, Share
from mvot_jax.experiments.run import RunJob
from mvot_jax.scoring.intervals import t_interval, wilson_interval
from mvot_jax.training.config import FREE_SETTINGS

SHARES = {
  "accuracy": "Accuracy",
  "reached": "Reached",
  "shortest": "Shortest",
  "v_acc": "V-Acc",
  "exact_frames": "Exact frames",
}
USUAL_METRICS = {**SHARES, "pixel_error": "Pixel error"}
_NO_SETTINGS = (*FREE_SETTINGS, "seed", "out", "logger", "task", "test_count", "scorer")
_MOST_NAMED = 4  # Settings in a label.


@dataclasses.dataclass(frozen=True)
class Group:
  task: str
  label: str
  runs: Sequence[Run]

  def values(self, metric: str) -> dict[str, float]:
    """By seed."""
    found = ((run.seed, score(run.scores, metric)) for run in self.runs)
    return {seed: value for seed, value in found if value is not None}

  def mean(self, metric: str) -> Share | None:
    """Its interval covers both the luck of the seeds and that of the test problems."""
    if not (values := list(self.values(metric).values())):
      return None
    mean, intervals = statistics.fmean(values), [t_interval(values)] if len(values) > 1 else []
    if metric == "accuracy":
      count = min(run.scores["count"] for run in self.runs if run.scores)
      intervals.append(wilson_interval(round(mean * count), count))
    ends = [min(1, max(0, x)) if metric in SHARES else x for each in intervals for x in each]
    return _kind(metric)(mean, (min(ends), max(ends)) if ends else None)

  def minus(self, other: "Group", metric: str) -> tuple[Share, str] | None:
    """The difference, and what was paired for it: seeds, or with one run each, problems."""
    ours, theirs, kind = self.values(metric), other.values(metric), _kind(metric)
    if not (ours and theirs):
      return None
    gaps, pairs = [ours[seed] - theirs[seed] for seed in ours if seed in theirs], "seeds"
    if len(gaps) < 2:
      a, b = (next(run for run in group.runs if run.scores) for group in (self, other))
      is_paired = metric == "accuracy" and len(ours) == len(theirs) == 1
      is_paired &= bool(a.problems) and (a.problems, len(a.right)) == (b.problems, len(b.right))
      gaps = [float(x - y) for x, y in zip(a.right, b.right, strict=True)] if is_paired else []
      pairs = "problems"
    if len(gaps) < 2:
      return kind(statistics.fmean(ours.values()) - statistics.fmean(theirs.values())), "none"
    low, high = t_interval(gaps)
    interval = (max(low, -1), min(high, 1)) if metric in SHARES else (low, high)
    return kind(statistics.fmean(gaps), interval), f"{len(gaps)} {pairs}"


def score(scores: Mapping[str, Any], metric: str) -> float | None:
  """A field of `metrics.json`, or one of a scorer's means."""
  value = scores.get(metric, scores.get("scores", {}).get(metric))
  return value if isinstance(value, int | float) else None


def grouped(runs: Sequence[Run], ignored: Collection[str] = ()) -> list[Group]:
  """Task by task, in the order given. A label has the settings in which a group stands out."""
  groups = []
  for task in dict.fromkeys(run.task for run in runs):
    own = [run for run in runs if run.task == task]
    names = dict.fromkeys(name for run in own for name in run.settings)
    kept = [x for x in names if x.removeprefix("evaluate ") not in (*_NO_SETTINGS, *ignored)]
    members: dict[tuple[str, ...], list[Run]] = {}
    for run in own:
      key = run.label, *(run.settings.get(name, _USUAL.get(name, "")) for name in kept)
      members.setdefault(key, []).append(run)
    settings = [dict(zip(kept, key[1:], strict=True)) for key in members]
    pairs = list(zip(members.values(), settings, strict=True))
    unnamed = [each for group, each in pairs if not group[0].label]
    labels = [group[0].label or _label(group, each, unnamed) for group, each in pairs]
    for label, group in zip(labels, members.values(), strict=True):
      for place, part in _without_repeats(group).items():
        place = place or part[0].place * (labels.count(label) > 1)
        groups.append(Group(task, f"{label} ({place})" if place else label, part))
  return groups


def _kind(metric: str) -> type[Share]:
  return Share if metric in SHARES else Mean


def _usual(field: dataclasses.Field[Any]) -> str:
  usual = field.metadata.get("usual", field.default)
  return "" if usual is None else str(usual)


# A run that is older than a flag had its default.
_USUAL = {field.name: _usual(field) for field in dataclasses.fields(RunJob)}


def _label(runs: Sequence[Run], own: Mapping[str, str], all_of: Sequence[Mapping[str, str]]) -> str:
  """The method, and the other settings that not every group of that method shares."""
  method = runs[0].settings.get("method") or runs[0].settings.get("model", "run")
  alike = [each for each in all_of if each.get("method") == own.get("method")]
  varying = [name for name in own if any(each[name] != own[name] for each in alike)]
  named = [f"{x}={os.path.basename(own[x])}" for x in varying if own[x] != _USUAL.get(x, "")]
  if len(named) > _MOST_NAMED:
    return os.path.basename(os.path.abspath(runs[0].place))
  return ", ".join([method, *named])


def _without_repeats(runs: Sequence[Run]) -> dict[str, list[Run]]:
  """Runs with the same flags and seed are no further seeds. Their folders tell them apart."""
  namings: list[Callable[[str], str]] = [
    lambda _: "",
    os.path.dirname,
    lambda place: re.sub(r"\d+$", "*", place),
    lambda place: place,
  ]
  for named in namings:
    if len({(named(run.place), run.seed) for run in runs}) == len(runs):
      break
  return {x: [run for run in runs if named(run.place) == x] for x in (named(r.place) for r in runs)}
