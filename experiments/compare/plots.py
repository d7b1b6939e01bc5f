"""The plots of a comparison. They are in grey: marks and dashes tell the lines apart."""

import collections
import itertools
import math
import statistics
import textwrap
from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mvot_jax.experiments.compare.groups import Group
from mvot_jax.experiments.compare.tables import commonest
from mvot_jax.experiments.report.escapes import for_plots, printable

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
NAMES = ("accuracy", *_CURVES)
_PANELS_IN_A_ROW, _PANEL_WIDTH, _LABEL_WIDTH = 3, 3.6, 48


def plots(groups: Sequence[Group]) -> Iterator[tuple[str, str, Figure]]:
  """The name, the title and the figure of each that the runs have figures for."""
  drawn = [("accuracy", "Test accuracy", _accuracies(groups))]
  for name, (x, y) in _CURVES.items():
    title = f"{_AXES[y].partition(',')[0].capitalize()} against {_AXES[x]}"
    drawn.append((name, title, _curves(groups, x, y)))
  return ((name, title, figure) for name, title, figure in drawn if figure)


def _accuracies(groups: Sequence[Group]) -> Figure | None:
  by_task = _by_task([group for group in groups if group.values("accuracy")])
  if not by_task:
    return None
  heights = [len(each) + 1 for each in by_task.values()]
  figure = Figure(figsize=(7, 0.3 * sum(heights) + 0.9), layout="constrained")
  panels = figure.subplots(len(by_task), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
  for axes, (task, own) in zip(panels, by_task.items(), strict=True):
    for row, group in enumerate(own):
      seeds, mean = list(group.values("accuracy").values()), group.mean("accuracy")
      assert mean and mean.interval
      axes.plot(mean.interval, [row, row], color="0", label="95% interval")
      axes.plot(seeds, [row] * len(seeds), "|", color="0.45", markersize=10, label="one seed")
      axes.plot(mean.value, row, "o", color="0", markersize=4, label="mean")
      if floor := commonest(group):
        axes.plot(floor.value, row, "x", color="0.45", label="commonest answer")
    axes.set_yticks(range(len(own)), [_label(group) for group in own], fontsize=8)
    axes.set(title=for_plots(task), xlim=(0, 1.02), ylim=(len(own) - 0.5, -0.5))
  panels[-1].set_xlabel("test accuracy, free-running")
  return _finished(figure, columns=4)


def _curves(groups: Sequence[Group], x: str, y: str) -> Figure | None:
  by_task = _by_task([group for group in groups if _points(group, x, y)])
  if not by_task:
    return None
  labels = dict.fromkeys(group.label for own in by_task.values() for group in own)
  looks = zip(*map(itertools.cycle, (_MARKS, _DASHES, _GREYS)), strict=False)
  styles = dict(zip(labels, looks, strict=False))
  columns = min(len(by_task), _PANELS_IN_A_ROW)
  rows = math.ceil(len(by_task) / columns)
  size = _PANEL_WIDTH * max(columns, 1.6), 3 * rows + 0.25 * math.ceil(len(labels) / columns)
  figure = Figure(figsize=size, layout="constrained")
  for index, (task, own) in enumerate(by_task.items(), 1):
    axes = figure.add_subplot(rows, columns, index)
    for group in own:
      mark, dashes, grey = styles[group.label]
      points = zip(*_points(group, x, y), strict=True)
      style = {"marker": mark, "linestyle": dashes, "color": grey, "markerfacecolor": "none"}
      axes.plot(
        *points,
        label=_label(group),
        linewidth=1.2,
        markersize=5,
        **style,
      )
    axes.set(title=for_plots(task), xlabel=_AXES[x], ylabel=_AXES[y])
    axes.set_xlim(left=0)
    axes.set(**({"ylim": (0, 1.03)} if y == "validation_accuracy" else {"yscale": _scale(axes)}))
  return _finished(figure, columns)


def _label(group: Group) -> str:
  return "\n".join(map(for_plots, textwrap.wrap(printable(group.label), _LABEL_WIDTH)))


def _points(group: Group, x: str, y: str) -> list[tuple[float, float]]:
  """At each step, the mean over the seeds that have reached it."""
  at = collections.defaultdict[int, list[tuple[float, float]]](list)
  for line in (line for run in group.runs for line in run.history if x in line and y in line):
    at[line["step"]].append((line[x], line[y]))
  means = (map(statistics.fmean, zip(*at[step], strict=True)) for step in sorted(at))
  return [(a, b) for a, b in means]


def _scale(axes: Axes) -> str:
  return "log" if axes.dataLim.y0 > 0 else "linear"


def _by_task(groups: Sequence[Group]) -> dict[str, list[Group]]:
  return {group.task: [x for x in groups if x.task == group.task] for group in groups}


def _finished(figure: Figure, columns: int) -> Figure:
  for axes in figure.axes:
    axes.spines[["top", "right"]].set_visible(False)
  marks = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
  figure.legend(
    marks.values(),
    marks,
    loc="outside lower center",
    ncols=columns,
    frameon=False,
    fontsize=8,
    handlelength=4,
  )
  return figure
