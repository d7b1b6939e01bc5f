"""The tables of a comparison."""

from collections.abc import Mapping, Sequence

from mvot_jax.experiments.compare.groups import Group
from mvot_jax.experiments.compare.runs import Run
from mvot_jax.experiments.report.table import Row, Share, Table

Metrics = Mapping[str, str]  # The name of each one's column.


def means(groups: Sequence[Group], metrics: Metrics) -> Table:
  rows: list[Row] = [
    {
      "Task": group.task,
      "Group": group.label,
      "Seeds": len(group.values("accuracy")),
      **{column: group.mean(metric) for metric, column in metrics.items()},
      "Commonest answer": commonest(group),
    }
    for group in groups
    if group.values("accuracy")
  ]
  note = (
    "Shares are in per cent. Brackets hold the 95% t interval over seeds. That of a share is "
    "widened to cover the luck of one run's test problems."
  )
  return Table("means", "Means over seeds", note, rows)


def differences(pairs: Sequence[tuple[Group, Group]], metrics: Metrics) -> Table:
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
    if (found := group.minus(baseline, metric))
  ]
  note = (
    "Differences of shares are in points, with a 95% interval. One over seeds covers the luck of "
    "the test problems too. One over problems is for those two models only, and says nothing of "
    "other seeds."
  )
  return Table("differences", "Paired differences", note, rows)


def runs(groups: Sequence[Group], metrics: Metrics) -> Table:
  rows: list[Row] = [
    {
      **_named(group, run),
      "Problems": run.scores.get("count"),
      **{x: Group(group.task, group.label, [run]).mean(metric) for metric, x in metrics.items()},
      "Folder": run.place,
    }
    for group in groups
    for run in group.runs
  ]
  return Table("runs", "Each run", "With the 95% Wilson interval of its accuracy.", rows)


def training(groups: Sequence[Group]) -> Table:
  rows: list[Row] = []
  for group, run in ((each, run) for each in groups for run in each.runs):
    last, priors = run.history[-1] if run.history else {}, run.scores.get("priors")
    rows.append(
      {
        **_named(group, run),
        "Steps": last.get("step"),
        "Tokens": last.get("tokens"),
        "CPU seconds": round(last["cpu_seconds"]) if "cpu_seconds" in last else None,
        "Priors": "not recorded" if priors is None else ", ".join(priors) or "none",
      }
    )
  note = "Tokens and CPU time are logged under --curve_problems."
  return Table("training", "Each run's training", note, rows)


def _named(group: Group, run: Run) -> Row:
  return {"Task": group.task, "Group": group.label, "Seed": run.seed}


def commonest(group: Group) -> Share | None:
  """What always giving the commonest answer scores."""
  found = group.mean("majority_class_accuracy")
  return found and Share(found.value)
