"""`mvot compare`: the command, its tables and its plots. The study shows these too."""

import collections
import dataclasses
import itertools
import math
import os
import statistics
import textwrap
from collections.abc import Mapping, Sequence

from etils import epath
from matplotlib.figure import Figure

from mvot_jax.experiments.compare.groups import USUAL_METRICS, Group, group_runs, read_score
from mvot_jax.experiments.compare.runs import Run, read_runs
from mvot_jax.experiments.jobs import REQUIRED, Job, Listed, read_list, to_path
from mvot_jax.experiments.report.table import Row, Table, escape_plot_text, escape_unprintable
from mvot_jax.experiments.report.writer import FIGURES, REPORT, Plot, add_legend, write_page
from mvot_jax.imagining.strategies import ClosedLoop, Strategy
from mvot_jax.io import files, outputs
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import lock_folder
from mvot_jax.options import option

Columns = Mapping[str, str]  # The heading of each metric's column.

_TABLE_FILES = [
  f"{name}.{suffix}"
  for name in ("means", "differences", "runs", "training")
  for suffix in ("csv", "tex", "md")
]
_PLOT_FORMATS = ("pdf", "svg")
# The plots are grey, for print, so marks and dashes tell the lines apart.
_MARKS, _DASHES, _GREYS = "os^Dvx*P", ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1))), ("0", "0.5")
_AXES = {
  "step": "step",
  "tokens": "training tokens",
  "cpu_seconds": "CPU seconds of training",
  "validation_loss": "validation loss, teacher-forced",
  "validation_accuracy": "validation accuracy, free-running",
}
_CURVES = {
  "accuracy_by_tokens": ("tokens", "validation_accuracy"),
  "accuracy_by_cpu_time": ("cpu_seconds", "validation_accuracy"),
  "loss_by_step": ("step", "validation_loss"),
}
_PANELS_PER_ROW, _PANEL_WIDTH, _LABEL_WIDTH = 3, 3.6, 48


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareJob(Job):
  """The flags of `mvot compare`."""

  ARGUMENTS = "runs"

  runs: Sequence[Location] = option((), "Folders of runs, evaluations or studies.")
  out: Location = option(REQUIRED, "The folder for the page, the tables and the plots.")
  baseline: Location = option("", "A run or group to subtract. By default, each task's first.")
  metrics: Listed = option("", "Of metrics.json or of a scorer. By default, the main ones.")
  ignore: Listed = option("", "Flags in which the seeds of a group may differ, such as model.")


def compare(job: CompareJob) -> epath.Path:
  """Compares runs over their seeds, writes and prints the tables, and returns the report's path."""
  if not job.runs:
    raise ValueError("compare needs the folders of one or more runs: mvot compare RUN... --out=DIR")
  found = [run for folder in job.runs for run in read_runs(to_path(folder))]
  runs = list({_real_path(run.folder): run for run in found}.values())
  known = {name.removeprefix("evaluate ") for run in runs for name in run.settings}
  known |= {name for run in runs for name, _ in run.contents}
  if unknown := [name for name in read_list(job.ignore) if name not in known]:
    raise ValueError(f"--ignore names {unknown[0]!r}, which is no setting of these runs")
  groups = group_runs(runs, read_list(job.ignore))
  metrics = _choose_metrics(job, runs)
  means = _means_table(groups, metrics)
  differences = _differences_table(_pair_with_baselines(groups, str(job.baseline)), metrics)
  with lock_folder(out := to_path(job.out)):
    # An earlier comparison may be overwritten, because it can be rebuilt from its runs.
    outputs.claim(out, "compare", {}, (REPORT, FIGURES, *_TABLE_FILES))
    plot_files = (f"{FIGURES}/{x}.{y}" for x in ("accuracy", *_CURVES) for y in _PLOT_FORMATS)
    for name in (*_TABLE_FILES, *plot_files):
      (out / name).unlink(missing_ok=True)
    title = "A comparison of 1 run" if len(runs) == 1 else f"A comparison of {len(runs)} runs"
    about = f"Runs that differ only in their seed make a group. All accuracy is {_mode(runs)}."
    tables = [x for x in (means, differences, *per_run_tables(groups, metrics)) if x.rows]
    write_page(out, "report/tables", tables, plot_groups(groups), title=title, paragraphs=[about])
  print(*(table.as_markdown() for table in (means, differences) if table.rows), sep="\n")
  for run in (run for run in runs if not run.scores):
    print(f"{escape_unprintable(run.folder)} has not been evaluated, so only its curves are shown.")
  if causes := sorted({cause for group in groups for cause in group.differs_in}):
    print(
      f"Some runs with the same settings differ in their {' and '.join(causes)}, and so are in "
      f"different groups. If only their seeds made that so, give --ignore={','.join(causes)}."
    )
  print(f"The report is {out / REPORT}")
  return out / REPORT


def _mode(runs: Sequence[Run]) -> str:
  """Returns the label of the runs' scores. Groups are named by the flags in which they differ."""
  is_closed = {run.scores.get("mode") == ClosedLoop.mode for run in runs if run.scores}
  if len(is_closed) > 1:
    return f"{Strategy.mode}, but {ClosedLoop.mode} with that flag"
  return ClosedLoop.mode if any(is_closed) else Strategy.mode


def _real_path(folder: str) -> str:
  return folder if files.is_remote(folder) else os.path.realpath(os.path.expanduser(folder))


def _choose_metrics(job: CompareJob, runs: Sequence[Run]) -> Columns:
  """Returns the metrics that were asked for, or else the usual ones that any run has."""
  own = [name for run in runs for name in run.scores.get("scores", {}) if name != "correct"]
  asked = read_list(job.metrics)
  names = [
    x
    for x in asked or (*USUAL_METRICS, *own)
    if any(read_score(r.scores, x) is not None for r in runs)
  ]
  if absent := [name for name in asked if name not in names]:
    raise ValueError(f"no run has a number named {absent[0]!r} in its metrics.json")
  return {name: USUAL_METRICS.get(name, name) for name in names}


def _pair_with_baselines(groups: Sequence[Group], baseline: str) -> list[tuple[Group, Group]]:
  """Pairs each scored group with its task's baseline: the named group, or else the first."""

  def is_named(group: Group) -> bool:
    folders = [_real_path(run.folder) for run in group.runs]
    folders += [os.path.dirname(folder) for folder in folders]
    return group.label == baseline or _real_path(baseline) in folders

  scored = [group for group in groups if group.values("accuracy")]
  named = [group for group in scored if baseline and is_named(group)]
  if baseline and not named:
    labels = "; ".join(dict.fromkeys(group.label for group in scored))
    raise ValueError(
      f"--baseline={baseline} is none of these runs, and none of the groups: {labels}"
    )
  firsts = {group.task: group for group in reversed([*named, *scored])}
  return [(group, firsts[group.task]) for group in scored if group is not firsts[group.task]]


def _means_table(groups: Sequence[Group], metrics: Columns) -> Table:
  rows: list[Row] = [
    {
      "Task": group.task,
      "Group": group.label,
      "Seeds": len(group.values("accuracy")),
      **{column: group.mean(metric) for metric, column in metrics.items()},
      "Commonest answer": group.majority_accuracy(),
    }
    for group in groups
    if group.values("accuracy")
  ]
  note = (
    "Shares are in per cent. Brackets hold the 95% t interval over seeds. That of a share is "
    "widened to cover the luck of one run's test problems."
  )
  return Table("means", "Means over seeds", note, rows)


def _differences_table(pairs: Sequence[tuple[Group, Group]], metrics: Columns) -> Table:
  rows: list[Row] = [
    {
      "Task": group.task,
      "Group": group.label,
      "Minus": baseline.label,
      "Metric": column,
      "Difference": found[0],
      "Pairs": found[1],
    }
    for group, baseline in pairs
    for metric, column in metrics.items()
    if (found := group.difference(baseline, metric))
  ]
  note = (
    "Differences of shares are in points, with a 95% interval. One over seeds covers the luck of "
    "the test problems too. One over problems is for those two models only, and says nothing of "
    "other seeds."
  )
  return Table("differences", "Paired differences", note, rows)


def per_run_tables(groups: Sequence[Group], metrics: Columns) -> list[Table]:
  """Returns a table of each run's scores, and one of its training's cost and priors."""
  scores: list[Row] = []
  costs: list[Row] = []
  for group in groups:
    for run in group.runs:
      names = {"Task": group.task, "Group": group.label, "Seed": run.seed}
      alone = Group(group.task, group.label, [run])
      values = {column: alone.mean(metric) for metric, column in metrics.items()}
      scores.append({**names, "Problems": run.scores.get("count"), **values, "Folder": run.folder})
      last = run.history[-1] if run.history else {}
      priors = "not recorded"
      if run.scores.get("priors") is not None:
        priors = ", ".join(run.scores["priors"]) or "none"
      seconds = round(last["cpu_seconds"]) if "cpu_seconds" in last else None
      cost = {"Steps": last.get("step"), "Tokens": last.get("tokens"), "CPU seconds": seconds}
      costs.append({**names, **cost, "Priors": priors})
  note = "Tokens and CPU time are logged under --curve_problems."
  return [
    Table("runs", "Each run", "With the 95% Wilson interval of its accuracy.", scores),
    Table("training", "Each run's training", note, costs),
  ]


def plot_groups(
  groups: Sequence[Group], published: Mapping[tuple[str, str], float] | None = None
) -> list[Plot]:
  """Plots the groups' test accuracy, and each training curve that they have logged.

  `published` has the paper's accuracies by task and label, to be marked beside ours.
  """
  figures = [("accuracy", "Test accuracy", _draw_accuracies(groups, published or {}))]
  for name, (x, y) in _CURVES.items():
    title = f"{_AXES[y].partition(',')[0].capitalize()} against {_AXES[x]}"
    figures.append((name, title, _draw_curves(groups, x, y)))
  return [Plot.from_figure(name, title, x, _PLOT_FORMATS) for name, title, x in figures if x]


def _draw_accuracies(
  groups: Sequence[Group], published: Mapping[tuple[str, str], float]
) -> Figure | None:
  """Plots each group's test accuracy, or returns None if no group has been evaluated."""
  by_task = _groups_by_task([group for group in groups if group.values("accuracy")])
  if not by_task:
    return None
  heights = [len(each) + 1 for each in by_task.values()]
  figure = Figure(figsize=(7, 0.3 * sum(heights) + 0.9), layout="constrained")
  panels = figure.subplots(len(by_task), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
  for axes, (task, own) in zip(panels, by_task.items(), strict=True):
    for row, group in enumerate(own):
      seeds = list(group.values("accuracy").values())
      mean = group.mean("accuracy")
      assert mean and mean.interval
      axes.plot(mean.interval, [row, row], color="0", label="95% interval")
      axes.plot(seeds, [row] * len(seeds), "|", color="0.45", markersize=10, label="one seed")
      axes.plot(mean.value, row, "o", color="0", markersize=4, label="mean")
      if floor := group.majority_accuracy():
        axes.plot(floor.value, row, "x", color="0.45", label="commonest answer")
      if theirs := published.get((task, group.label)):
        axes.plot(theirs, row, "D", color="0.45", markerfacecolor="none", label="paper (7B)")
    axes.set_yticks(range(len(own)), [_wrap_label(group) for group in own], fontsize=8)
    axes.set(title=escape_plot_text(task), xlim=(0, 1.02), ylim=(len(own) - 0.5, -0.5))
  panels[-1].set_xlabel(f"test accuracy, {_mode([run for x in groups for run in x.runs])}")
  return add_legend(figure, columns=5, fontsize=8)


def _draw_curves(groups: Sequence[Group], x: str, y: str) -> Figure | None:
  """Plots the logged value `y` against `x`, or returns None if no group has logged both."""
  by_task = _groups_by_task([group for group in groups if _mean_points(group, x, y)])
  if not by_task:
    return None
  labels = dict.fromkeys(group.label for own in by_task.values() for group in own)
  looks = zip(*map(itertools.cycle, (_MARKS, _DASHES, _GREYS)), strict=False)
  styles = dict(zip(labels, looks, strict=False))
  columns = min(len(by_task), _PANELS_PER_ROW)
  rows = math.ceil(len(by_task) / columns)
  size = _PANEL_WIDTH * max(columns, 1.6), 3 * rows + 0.25 * math.ceil(len(labels) / columns)
  figure = Figure(figsize=size, layout="constrained")
  for index, (task, own) in enumerate(by_task.items(), 1):
    axes = figure.add_subplot(rows, columns, index)
    for group in own:
      mark, dashes, grey = styles[group.label]
      points = zip(*_mean_points(group, x, y), strict=True)
      style = {"marker": mark, "linestyle": dashes, "color": grey, "markerfacecolor": "none"}
      axes.plot(*points, label=_wrap_label(group), linewidth=1.2, markersize=5, **style)
    axes.set(title=escape_plot_text(task), xlabel=_AXES[x], ylabel=_AXES[y])
    axes.set_xlim(left=0)
    if y == "validation_accuracy":
      axes.set_ylim(0, 1.03)
    elif axes.dataLim.y0 > 0:
      axes.set_yscale("log")
  return add_legend(figure, columns, fontsize=8, handlelength=4)


def _wrap_label(group: Group) -> str:
  return "\n".join(
    map(escape_plot_text, textwrap.wrap(escape_unprintable(group.label), _LABEL_WIDTH))
  )


def _mean_points(group: Group, x: str, y: str) -> list[tuple[float, float]]:
  """Returns the mean of two logged values at each step, over the seeds that have reached it."""
  at = collections.defaultdict[int, list[tuple[float, float]]](list)
  for line in (line for run in group.runs for line in run.history if x in line and y in line):
    at[line["step"]].append((line[x], line[y]))
  means = (map(statistics.fmean, zip(*at[step], strict=True)) for step in sorted(at))
  return [(a, b) for a, b in means]


def _groups_by_task(groups: Sequence[Group]) -> dict[str, list[Group]]:
  return {group.task: [x for x in groups if x.task == group.task] for group in groups}
