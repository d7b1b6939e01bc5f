"""The preset's tables, from its stored results."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

from mvot_jax.environments.sampling import spread
from mvot_jax.experiments.compare import tables as compared
from mvot_jax.experiments.compare.groups import USUAL_METRICS, Group
from mvot_jax.experiments.compare.runs import of_a_cell
from mvot_jax.experiments.report.table import Mean, Row, Share, Table, Value
from mvot_jax.experiments.study import published
from mvot_jax.experiments.study.claims import design
from mvot_jax.experiments.study.claims.design import CELLS, VARIANTS
from mvot_jax.experiments.study.claims.measurements import TOKENIZER
from mvot_jax.experiments.study.design import TASKS, Cell
from mvot_jax.experiments.study.folder import Folder, Record
from mvot_jax.scoring.causes import CAUSES

_OF_FRAMES = ("v_acc", "exact_frames", "pixel_error", "accuracy")


def tables(folder: Folder) -> Iterator[Table]:
  for name, (title, note, rows) in _TABLES.items():
    yield Table(name, title, note, list(rows(folder)))
  yield compared.runs(
    _groups(folder, VARIANTS), {x: USUAL_METRICS[x] for x in ("accuracy", "v_acc")}
  )
  yield compared.training(_groups(folder, VARIANTS))


def methods(folder: Folder) -> list[Group]:
  return _groups(folder, design.METHODS)


def _cells(task: str, variant: str) -> list[Cell]:
  return [cell for cell in CELLS if (cell.task, cell.variant) == (task, variant)]


def _records(folder: Folder, task: str, variant: str, name: str) -> list[Record]:
  return [record for cell in _cells(task, variant) if (record := folder.read(cell, name))]


def _group(folder: Folder, task: str, variant: str) -> Group | None:
  found = ((cell, folder.read(cell, "test")) for cell in _cells(task, variant))
  runs = [of_a_cell(str(cell), task, variant, cell.seed, test) for cell, test in found if test]
  return Group(TASKS[task], VARIANTS[variant].label, runs) if runs else None


def _each(folder: Folder, variants: Iterable[str]) -> Iterator[tuple[str, str, Group]]:
  pairs = ((task, variant) for task in TASKS for variant in variants)
  return ((*pair, group) for pair in pairs if (group := _group(folder, *pair)))


def _groups(folder: Folder, variants: Iterable[str]) -> list[Group]:
  return [group for _, _, group in _each(folder, variants)]


def _budget(group: Group) -> dict[str, Value]:
  return {"Steps": group.runs[0].history[-1]["step"]}


def _pooled(records: Sequence[Record], key: str = "accuracy") -> Share:
  right = sum(round(record[key] * record["count"]) for record in records)
  return Share.of(right, sum(record["count"] for record in records))


def _accuracy(folder: Folder) -> Iterator[Row]:
  for task, variant, group in _each(folder, design.METHODS):
    curve = [line["validation_accuracy"] for line in group.runs[0].history]
    yield {
      "Task": group.task,
      "Method": group.label,
      "Seeds": len(group.runs),
      "Accuracy": group.mean("accuracy"),
      "Commonest answer": compared.commonest(group),
      **_budget(group),
      "Million tokens": Mean(round(group.runs[0].history[-1]["tokens"] / 1e6, 1)),
      "Validation, by quarter": ", ".join(f"{100 * value:.0f}" for value in curve),
      "Paper (7B)": Share(published.ACCURACY[variant][list(TASKS).index(task)]),
    }


def _by_size(folder: Folder) -> Iterator[Row]:
  for _, _, group in _each(folder, ("mvot", "cot")):
    sizes = list(group.runs[0].scores["by_size"])
    shares = [_pooled([run.scores["by_size"][size] for run in group.runs]).value for size in sizes]
    yield {
      "Task": group.task,
      "Method": group.label,
      "Sizes": ", ".join(sizes),
      "Accuracy": ", ".join(f"{100 * share:.1f}" for share in shares),
    }


def _causes(folder: Folder) -> Iterator[Row]:
  for task, title in TASKS.items():
    for record in _records(folder, task, "cot", "causes"):
      counts = {cause.capitalize(): record["causes"].get(cause, 0) for cause in CAUSES}
      holes = record["misplaced_holes"] if task == "frozenlake" else None
      yield {"Task": title, "Errors": record["errors"], **counts, "Wrong list of holes": holes}


def _together(folder: Folder) -> Iterator[Row]:
  for task, title in TASKS.items():
    if (cot := _group(folder, task, "cot")) and (mvot := _group(folder, task, "mvot")):
      drawn = mvot.runs[0].right
      written = spread(cot.runs[0].right, len(drawn))  # As MVoT's problems were chosen.
      pairs = list(zip(written, drawn, strict=True))
      counts = {
        "Only CoT wrong": (False, True),
        "Only MVoT wrong": (True, False),
        "Both wrong": (False, False),
      }
      yield {
        "Task": title,
        "Problems": len(pairs),
        **{x: pairs.count(pair) for x, pair in counts.items()},
      }


def _priors(folder: Folder) -> Iterator[Row]:
  for task, variant, group in _each(folder, ("mvot", *design.PRIORS)):
    if task == "maze":
      yield {
        "MVoT on Maze": "All priors" if variant == "mvot" else group.label,
        "Seeds": len(group.runs),
        "Accuracy": group.mean("accuracy"),
        "V-Acc": (frames := group.mean("v_acc")) and Share(frames.value),
        **_budget(group),
      }


def _discrepancy(folder: Folder) -> Iterator[Row]:
  """Each loss's own scores."""
  for _, variant, group in _each(folder, design.DISCREPANCY):
    overlaps = [x["overlap"] for x in _records(folder, "frozenlake", variant, "embeddings")]
    yield {
      "Loss": group.label,
      "Seeds": len(group.runs),
      **{USUAL_METRICS[metric]: group.mean(metric) for metric in _OF_FRAMES},
      "Neighbours shared": Share(statistics.fmean(overlaps)) if overlaps else None,
    }


def _discrepancy_gains(folder: Folder) -> Iterator[Row]:
  """Each loss's scores less those of the same seeds without it."""
  baseline, *others = design.DISCREPANCY
  if not (without := _group(folder, "frozenlake", baseline)):
    return
  for group in _groups(folder, others):
    gains = {metric: gain for metric in _OF_FRAMES if (gain := group.minus(without, metric))}
    yield {
      "Loss": group.label,
      "Pairs": gains["accuracy"][1],
      **{USUAL_METRICS[metric]: gain for metric, (gain, _) in gains.items()},
    }


def _longer(folder: Folder) -> Iterator[Row]:
  for task, variant, group in _each(folder, design.LISTS):
    for record in _records(folder, task, variant, "longer"):
      yield {
        "Task": group.task,
        "In view": group.label,
        **_budget(group),
        "Usual lists": group.mean("accuracy"),
        f"Lists of {record['actions']}": _pooled([record]),
        "Their V-Acc": Share(record["v_acc"]),
        "Their commonest answer": Share(record["majority_class_accuracy"]),
      }


def _larger(folder: Folder) -> Iterator[Row]:
  for task, title in TASKS.items():
    if found := _records(folder, task, "mvot", "larger"):
      yield {
        "Task": title,
        "Size": found[0]["size"],
        "Problems": sum(record["count"] for record in found),
        "Accuracy": _pooled(found),
        "Commonest answer": Share(_pooled(found, "majority_class_accuracy").value),
      }


def _edits(folder: Folder) -> Iterator[Row]:
  for task, variant, group in _each(folder, ("mvot", *design.EDITS)):
    for kind in ("replace", "freeze", "blank"):
      found = [record[kind] for record in _records(folder, task, variant, "edits")]
      if count := sum(each["count"] for each in found):
        yield {
          "Task": group.task,
          "Model": group.label,
          "Edit": kind,
          "Trials": count,
          **_outcomes(found, kind),
        }


def _outcomes(found: Sequence[Record], kind: str) -> Row:
  def total(part: str, key: str) -> int:
    return sum(each[part][key] for each in found)

  count, moved = sum(each["count"] for each in found), total("object_moved", "count")
  return {
    "Follows the edit": None if kind == "blank" else Share.of(total("edited", "follows"), count),
    "Where it moves an object": f"{total('object_moved', 'follows')} of {moved}" if moved else "-",
    "Still right": Share(total("edited", "true") / count),
  }


def _costs(folder: Folder) -> Iterator[Row]:
  questions = {
    **{variant.label: [name] for name, variant in design.METHODS.items()},
    "Priors": design.PRIORS,
    "Longer lists": design.LISTS,
    "Why answers ignored edits": design.EDITS,
    "The discrepancy loss": design.DISCREPANCY,
  }
  for question, names in questions.items():
    cells = [cell for cell in CELLS if cell.variant in names and folder.read(cell, "test")]
    found = [
      folder.read(cell, x) for cell in cells for x in ("test", *VARIANTS[cell.variant].further)
    ]
    found += [folder.read(TOKENIZER, "data")] * any(VARIANTS[x].has_learned_codes for x in names)
    if cells:
      hours = sum(record["cpu_seconds"] for record in found if record) / 3600
      patterns = ",".join(f"*/{name}-*" for name in names)
      yield {
        "Question": question,
        "--cells": f"'{patterns}'",
        "Models": len(cells),
        "CPU-hours": Mean(round(hours, 2)),
      }


_TABLES = {
  "table2": (
    "Accuracy of each method",
    "In per cent, with a 95% interval over test problems and seeds. The budget and the curve are "
    "those of the first seed.",
    _accuracy,
  ),
  "by_size": ("Accuracy by grid size", "In per cent.", _by_size),
  "causes": ("CoT's errors", "By where the trace first goes wrong.", _causes),
  "together": ("CoT and MVoT on the same problems", "With the first seed.", _together),
  "priors": (
    "MVoT without its priors",
    "Each row differs from the first only as it says.",
    _priors,
  ),
  "discrepancy": (
    "The discrepancy loss",
    "On learned codes with random embeddings. Distances are divided by their mean, unless raw.",
    _discrepancy,
  ),
  "discrepancy_gains": (
    "What the discrepancy loss adds",
    "Beside the same seeds without it, with 95% intervals over seeds and test problems.",
    _discrepancy_gains,
  ),
  "longer": (
    "Longer lists, and the full context",
    f"Each model trains on lists of up to {design.SHORT_LIST} moves.",
    _longer,
  ),
  "larger": ("Grids one size larger", "MVoT, with the problems of all seeds together.", _larger),
  "edits": (
    "Edited frames",
    "The simulator chooses the edits, so these figures are no accuracy.",
    _edits,
  ),
  "costs": ("Cost", "Of training and measuring, with compiling.", _costs),
}
