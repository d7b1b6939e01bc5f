"""The command: gathering runs, and writing what sets them apart."""

import dataclasses
import os
from collections.abc import Sequence

from etils import epath

from mvot_jax import outputs
from mvot_jax.environments import files
from mvot_jax.experiments.compare import tables
from mvot_jax.experiments.compare.grouping import grouped
from mvot_jax.experiments.compare.groups import USUAL_METRICS, Group, score
from mvot_jax.experiments.compare.page import FIGURES, REPORT, write_page
from mvot_jax.experiments.compare.plots import NAMES
from mvot_jax.experiments.compare.runs import Run, read_runs
from mvot_jax.experiments.jobs import REQUIRED, Job, Listed, Location, read_list, to_path
from mvot_jax.experiments.report.escapes import printable
from mvot_jax.folder_lock import exclusive
from mvot_jax.options import option

_TABLES = [
  f"{x}.{kind}"
  for x in ("means", "differences", "runs", "training")
  for kind in ("csv", "tex", "md")
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareJob(Job):
  ARGUMENTS = "runs"

  runs: Sequence[Location] = option((), "Folders of runs, evaluations or studies.")
  out: Location = option(REQUIRED, "The folder for the page, the tables and the plots.")
  baseline: Location = option("", "A run or group to subtract. By default, each task's first.")
  metrics: Listed = option("", "Of metrics.json or of a scorer. By default, the main ones.")
  ignore: Listed = option("", "Flags in which the seeds of a group may differ, such as model.")


def compare(job: CompareJob) -> epath.Path:
  """Compares runs over their seeds, and returns the report's path."""
  if not job.runs:
    raise ValueError("compare needs the folders of one or more runs: mvot compare RUN... --out=DIR")
  found = [run for folder in job.runs for run in read_runs(to_path(folder))]
  runs = list({_resolved(run.place): run for run in found}.values())
  known = {name.removeprefix("evaluate ") for run in runs for name in run.settings}
  known |= {name for run in runs for name, _ in run.contents}
  if unknown := [name for name in read_list(job.ignore) if name not in known]:
    raise ValueError(f"--ignore names {unknown[0]!r}, which is no setting of these runs")
  groups, metrics = grouped(runs, read_list(job.ignore)), _metrics(job, runs)
  means = tables.means(groups, metrics)
  differences = tables.differences(_pairs(groups, str(job.baseline)), metrics)
  with exclusive(out := to_path(job.out)):
    # Any earlier comparison may be replaced: it holds nothing that its runs do not.
    outputs.claim(out, "compare", {}, (REPORT, FIGURES, *_TABLES))
    for path in [*(out / name for name in _TABLES), *_own_plots(out)]:
      path.unlink(missing_ok=True)
    about = "Runs that differ only in their seed make a group. All accuracy is free-running."
    shown = [means, differences, tables.runs(groups, metrics), tables.training(groups)]
    write_page(out, f"A comparison of {len(runs)} run{'s' * (len(runs) > 1)}", about, shown, groups)
  print(*(table.as_markdown() for table in (means, differences) if table.rows), sep="\n")
  for run in (run for run in runs if not run.scores):
    print(f"{printable(run.place)} has not been evaluated, so only its curves are shown.")
  if causes := sorted({cause for group in groups for cause in group.differs_in}):
    print(
      f"Some runs with the same settings differ in their {' and '.join(causes)}, and so are in "
      f"different groups. If only their seeds made that so, give --ignore={','.join(causes)}."
    )
  print(f"The report is {out / REPORT}")
  return out / REPORT


def _own_plots(out: epath.Path) -> list[epath.Path]:
  return [out / FIGURES / f"{name}.{kind}" for name in NAMES for kind in ("pdf", "svg")]


def _resolved(place: str) -> str:
  return place if files.is_remote(place) else os.path.realpath(os.path.expanduser(place))


def _metrics(job: CompareJob, runs: Sequence[Run]) -> tables.Metrics:
  own = [name for run in runs for name in run.scores.get("scores", {}) if name != "correct"]
  asked = read_list(job.metrics)
  names = [
    x for x in asked or (*USUAL_METRICS, *own) if any(score(r.scores, x) is not None for r in runs)
  ]
  if absent := [name for name in asked if name not in names]:
    raise ValueError(f"no run has a number named {absent[0]!r} in its metrics.json")
  return {name: USUAL_METRICS.get(name, name) for name in names}


def _pairs(groups: Sequence[Group], baseline: str) -> list[tuple[Group, Group]]:
  def is_named(group: Group) -> bool:
    places = (_resolved(run.place) for run in group.runs)
    return group.label == baseline or _resolved(baseline) in [
      x for at in places for x in (at, os.path.dirname(at))
    ]

  scored = [group for group in groups if group.values("accuracy")]
  named = [group for group in scored if baseline and is_named(group)]
  if baseline and not named:
    labels = "; ".join(dict.fromkeys(group.label for group in scored))
    raise ValueError(
      f"--baseline={baseline} is none of these runs, and none of the groups: {labels}"
    )
  firsts = {group.task: group for group in reversed([*named, *scored])}
  return [(group, firsts[group.task]) for group in scored if group is not firsts[group.task]]
