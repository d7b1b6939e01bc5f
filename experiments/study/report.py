"""A study's report. Each table and plot appears in any design that has the records for it."""

import collections
import statistics
import string
from collections.abc import Iterator, Sequence

import numpy as np

from mvot_jax.experiments.compare.command import per_run_tables, plot_groups
from mvot_jax.experiments.compare.groups import USUAL_METRICS, Group
from mvot_jax.experiments.report import published
from mvot_jax.experiments.report.published import SIZES, TASKS
from mvot_jax.experiments.report.table import Mean, Row, Share, Table, Value
from mvot_jax.experiments.report.writer import Plot, add_legend, new_figure, write_page
from mvot_jax.experiments.study import analyses
from mvot_jax.experiments.study.designs import Cell
from mvot_jax.experiments.study.measurements import EXAMPLE_TASK
from mvot_jax.experiments.study.results import TOKENIZER, Record, Seeds, Study
from mvot_jax.scoring.interventions import KINDS
from mvot_jax.splits import spread

_PAPER = "Paper (7B)"
_VISUAL = {"V-Acc": "v_acc", "V-Red": "v_red_episodes", "V-Steps": "v_steps", "V-Ratio": "v_ratio"}
_ABLATION_METRICS = ("accuracy", "v_acc", "exact_frames", "pixel_error")
_SHOWN_NEIGHBOURS = 10
_NOVELTY = {
  "within": "Within both limits",
  "larger": "Larger grid",
  "longer": "Longer list",
  "larger_and_longer": "Larger and longer",
}
_FRAME_FIGURES = {"frozenlake": 4, "maze": 7, "minibehavior": 8}
_PLOT_FORMATS = ("pdf", "svg", "png")


def write_report(study: Study, preset: str, left: Sequence[Cell]) -> None:
  """Writes the page, the tables and the plots. `left` are the cells that are still to run."""
  tables = []
  for name, (title, note, make_rows) in _TABLES.items():
    tables.append(Table(name, title, note, list(make_rows(study))))
  tables += _ablation_tables(study)
  groups = [seeds.to_group() for seeds in study.records("test")]
  tables += per_run_tables(groups, {x: USUAL_METRICS[x] for x in ("accuracy", "v_acc")})
  methods = list(_method_tests(study))
  theirs = {
    (TASKS[x.task], x.label): _task_value(published.ACCURACY[x.variant], x.task) for x in methods
  }
  plots = plot_groups([seeds.to_group() for seeds in methods], theirs)
  plots += [*_plot_frame_curves(study), *_plot_overlaps(study), *_read_sheets(study)]
  quotes = {}
  if example := study.read(EXAMPLE_TASK, "example"):
    quotes[f"For {example['id']}, CoT wrote:"] = example["cot"]
    quotes["The true chain is:"] = example["true"]
  tables = [_drop_empty_columns(table) for table in tables if table.rows]
  title = f"MVoT study: {preset}"
  paragraphs = _introduce(study, left)
  write_page(
    study.root, "report/tables", tables, plots, title=title, paragraphs=paragraphs, quotes=quotes
  )


def _introduce(study: Study, left: Sequence[Cell]) -> list[str]:
  """Returns the paragraphs above the tables."""
  scale = study.design.scale
  setup = [study.design.about, f"The datasets have {scale.data_share:.0%} of the paper's sizes."]
  if scale.tokens:
    setup.append(f"A cell trains on {scale.tokens:,} tokens.")
    others = [x for x in study.design.variants.values() if x.token_share != 1]
    if others:
      budgets = (f"{x.label} ({x.tokens(scale):,})" for x in others)
      setup.append(f"These have budgets of their own: {'; '.join(budgets)}.")
  reading = [
    "Scores are free-running unless they say otherwise. Shares are in per cent, and brackets hold "
    "95% intervals over test problems and seeds. Shaded columns are the paper's, for Anole-7B."
  ]
  if scale.model:
    setup.append(f"The model is {scale.model}.")
  else:
    reading.append(
      "Small models do not reproduce those. Where their code embeddings start from the codes' "
      "pixels, Figures 6 and 9 agree with the codebook far more than Chameleon's do."
    )
  paragraphs = [" ".join(setup), " ".join(reading)]
  if left:
    paragraphs.append(f"Still to run: {', '.join(map(str, left))}.")
  return paragraphs


def _drop_empty_columns(table: Table) -> Table:
  kept = [x for x in table.columns if any(row.get(x) is not None for row in table.rows)]
  rows = [{column: row.get(column) for column in kept} for row in table.rows]
  return Table(table.name, table.title, table.note, rows)


def _method_tests(study: Study) -> Iterator[Seeds]:
  """Yields the test records of the methods that the paper's Table 2 has."""
  return (seeds for seeds in study.records("test") if seeds.variant in published.ACCURACY)


def _task_value(values: Sequence[float], task: str) -> float:
  """Returns a task's entry in one of the paper's rows."""
  return values[list(TASKS).index(task)]


def _pool(records: Sequence[Record], key: str = "accuracy") -> Share:
  """Returns a share over the problems of all the records together."""
  right = sum(round(record[key] * record["count"]) for record in records)
  return Share.of(right, sum(record["count"] for record in records))


def _visual_columns(group: Group, theirs: Sequence[float] = ()) -> Row:
  """Returns the means of the paper's four visual metrics, and the paper's own values."""
  ours = {name: statistics.fmean(group.values(key).values()) for name, key in _VISUAL.items()}
  return ours | {f"{name}, paper (7B)": x for name, x in zip(_VISUAL, theirs, strict=False)}


def _accuracy_rows(study: Study) -> Iterator[Row]:
  for seeds in _method_tests(study):
    group = seeds.to_group()
    curve = seeds.first["training"]["curve"]
    solved = [f"{100 * x['validation_accuracy']:.0f}" for x in curve if "validation_accuracy" in x]
    last = curve[-1] if curve else {}
    yield {
      **seeds.names,
      "Seeds": len(group.runs),
      "Accuracy": group.mean("accuracy"),
      "Commonest answer": group.majority_accuracy(),
      "Steps": last.get("step"),
      "Million tokens": Mean(round(last["tokens"] / 1e6, 1)) if "tokens" in last else None,
      "Validation, by quarter": ", ".join(solved) or None,
      _PAPER: Share(_task_value(published.ACCURACY[seeds.variant], seeds.task)),
    }
  others = {f"{label} (not a 7B)": values for label, values in published.HOSTED.items()}
  for task, title in TASKS.items():
    for label, values in {"Majority class": published.MAJORITY_CLASS, **others}.items():
      yield {"Task": title, "Method": label, _PAPER: Share(_task_value(values, task))}


def _longer_tuning_rows(study: Study) -> Iterator[Row]:
  design = study.design
  for seeds in study.records("test"):
    cell = Cell(seeds.task, seeds.variant, 0)
    stages = [design.variants[x.variant] for x in (*design.earlier_stages(cell), cell)]
    if sum(stage.token_share for stage in stages) > 1:
      tokens = sum(stage.tokens(design.scale) for stage in stages)
      group, used = seeds.to_group(), seeds.first["training"]["flags"]
      yield {
        **seeds.names,
        "Tokens in all": f"{tokens:,}" if tokens else None,
        "Accuracy": group.mean("accuracy"),
        "Commonest answer": group.majority_accuracy(),
        "Its flags": " ".join(f"--{name}={used[name]}" for name in stages[-1].flags[seeds.task]),
      }


def _visual_rows(study: Study) -> Iterator[Row]:
  for seeds in _method_tests(study):
    if seeds.variant.startswith("mvot"):
      group = seeds.to_group()
      yield {
        **seeds.names,
        "Seeds": len(group.runs),
        "Accuracy": group.mean("accuracy"),
        "V-Red by frame": statistics.fmean(group.values("v_red").values()),
        **_visual_columns(group, published.VISUAL.get((seeds.task, seeds.variant), ())),
      }


def _read_attempts(record: Record) -> analyses.Attempts:
  answers, predicted, log_probabilities = (
    np.array(record.get(key, "").split()) for key in ("answers", "predicted", "log_probabilities")
  )
  return analyses.Attempts(answers == predicted, log_probabilities.astype(float))


def _ensemble_rows(study: Study) -> Iterator[Row]:
  for task, title in TASKS.items():
    cells = Cell(task, "mvot", 0), Cell(task, "cot", 0)
    if not all(study.read(cell, "test") for cell in cells):
      continue
    mvot, cot = (_read_attempts(study.read(cell, "test")) for cell in cells)
    count = len(mvot.is_right)
    # MVoT may have been scored on a sample, which was spread over the test split in this way.
    cot_right = np.array(spread(cot.is_right.tolist(), count))
    right = {"CoT": cot_right, "MVoT": mvot.is_right, "Oracle": cot_right | mvot.is_right}
    if all(study.read(cell, "validation") for cell in cells):
      known_mvot, known_cot = (_read_attempts(study.read(cell, "validation")) for cell in cells)
      right["Ensemble"] = analyses.score_ensemble((known_mvot, known_cot), (mvot, cot))
    yield {
      "Task": title,
      "Problems": count,
      **{name: Share.of(int(each.sum()), count) for name, each in right.items()},
      "Only CoT wrong": int(np.sum(~cot_right & mvot.is_right)),
      "Only MVoT wrong": int(np.sum(cot_right & ~mvot.is_right)),
      "Both wrong": int(np.sum(~right["Oracle"])),
      "Oracle, paper (7B)": Share(_task_value(published.UPPER_BOUND, task)),
    }


def _groups_by_size(study: Study) -> Iterator[tuple[Seeds, int, Group, Row]]:
  """Yields (records, size's index, group, table row) for each method at each grid size."""
  for seeds in _method_tests(study):
    for index, size in enumerate(SIZES[seeds.task]):
      if scores := seeds.first["by_size"].get(str(size)):
        group = seeds.to_group(str(size))
        row = {"Grid": size, "Problems": scores["count"], "Accuracy": group.mean("accuracy")}
        yield seeds, index, group, {**seeds.names, **row}


def _accuracy_by_size_rows(study: Study) -> Iterator[Row]:
  for seeds, index, _, row in _groups_by_size(study):
    theirs = published.ACCURACY_BY_SIZE.get((seeds.task, seeds.variant))
    yield {**row, _PAPER: Share(theirs[index]) if theirs else None}
  for (task, label), values in published.HOSTED_BY_SIZE.items():
    names = {"Task": TASKS[task], "Method": f"{label} (not a 7B)"}
    for size, value in zip(SIZES[task], values, strict=True):
      yield {**names, "Grid": size, _PAPER: Share(value)}


def _visual_by_size_rows(study: Study) -> Iterator[Row]:
  for seeds, index, group, row in _groups_by_size(study):
    if seeds.variant.startswith("mvot"):
      theirs = published.VISUAL_BY_SIZE.get((seeds.task, seeds.variant))
      yield {**row, **_visual_columns(group, theirs[index] if theirs else ())}


def _cause_rows(study: Study) -> Iterator[Row]:
  for seeds in study.records("causes"):
    record = seeds.first
    counts = {cause.title(): record["causes"].get(cause, 0) for cause in analyses.CAUSES}
    row: dict[str, Value] = {**seeds.names, "Errors": record["errors"], **counts}
    if seeds.task == "frozenlake" and record["errors"]:
      row["With a wrong list of holes"] = Share.of(record["misplaced_holes"], record["errors"])
      row[_PAPER] = Share(published.HOLE_ERRORS)
    yield row


def _dataset_rows(study: Study) -> Iterator[Row]:
  for task, title in TASKS.items():
    for name, ours, theirs in study.read(task, "data").get("statistics", ()):
      yield {"Task": title, "Statistic": name.strip(), "Ours": ours, "Paper": theirs}


def _edit_rows(study: Study) -> Iterator[Row]:
  for seeds in study.records("edits"):
    for kind in KINDS:
      records = [record[kind] for record in seeds.by_seed.values()]
      count = sum(record["count"] for record in records)
      edited, unedited, moved = (collections.Counter[str]() for _ in range(3))
      for record in records:
        edited.update(record["edited"])
        unedited.update(record["unedited"])
        moved.update(record.get("object_moved", {}))
      if not count:
        continue
      row: dict[str, Value] = {**seeds.names, "Edit": kind, "Trials": count}
      if kind != "blank":
        row["Follows the edit"] = Share.of(edited["follows"], count)
        row["That answer, unedited"] = Share(unedited["follows"] / count)
      if moved["count"]:
        row["Where it moves an object"] = f"{moved['follows']} of {moved['count']}"
      row["Still right"] = Share.of(edited["true"], count)
      row["Right, unedited"] = Share(unedited["true"] / count)
      yield row


def _guidance_rows(study: Study) -> Iterator[Row]:
  for seeds in study.records("guidance"):
    for scale, scores in zip(seeds.first["scales"], seeds.first["scores"], strict=True):
      row = {"Scale": scale, "Problems": scores["count"], "Accuracy": _pool([scores])}
      yield {**seeds.names, **row, "V-Acc": scores["v_acc"], "V-Red": scores["v_red_episodes"]}


def _layout_rows(study: Study) -> Iterator[Row]:
  for seeds in _method_tests(study):
    if study.design.variants[seeds.variant].data == "fresh":
      continue  # The labels say which layouts the stored training split has.
    labels = spread(study.read(seeds.task, "data")["layouts"].split(), seeds.first["count"])
    sizes = np.array([label.rstrip(string.ascii_letters) for label in labels])
    is_new = np.char.endswith(labels, "new")
    is_right = _read_attempts(seeds.first).is_right
    counts = {x: min(np.sum(is_new & (sizes == x)), np.sum(~is_new & (sizes == x))) for x in sizes}
    size = max(counts, key=counts.__getitem__)
    subsets = {
      "New layouts": is_new,
      "New, at one size": is_new & (sizes == size),
      "Seen, at that size": ~is_new & (sizes == size),
    }
    row: dict[str, Value] = {**seeds.names, "Problems": int(is_new.sum())}
    for name, subset in subsets.items():
      if subset.any():
        row[name] = Share.of(int(is_right[subset].sum()), int(subset.sum()))
    row["That size"] = int(size)
    if answers := collections.Counter(np.array(seeds.first["answers"].split())[is_new]):
      row["Commonest answer, new"] = Share(max(answers.values()) / answers.total())
    yield row


def _generalization_rows(study: Study) -> Iterator[Row]:
  def make_row(seeds: Seeds, tested_on: str, records: Sequence[Record]) -> Row:
    v_accs = [record["v_acc"] for record in records if record["v_acc"] is not None]
    return {
      **seeds.names,
      "Tested on": tested_on,
      "Problems": sum(record["count"] for record in records),
      "Accuracy": _pool(records),
      "V-Acc": Share(statistics.fmean(v_accs)) if v_accs else None,
      "Commonest answer": Share(_pool(records, "majority_class_accuracy").value),
    }

  for name, text in (("longer", "Lists of {actions}"), ("larger", "Size {size}")):
    for seeds in study.records(name):
      yield make_row(seeds, text.format(**seeds.first), list(seeds.by_seed.values()))
  for seeds in study.records("test"):
    if study.design.variants[seeds.variant].data == "narrow":
      limits = "grid {largest_grid}, {longest_list} actions".format(**seeds.first["training"])
      for name, scores in seeds.first["groups"].items():
        yield {**make_row(seeds, _NOVELTY[name], [scores]), "Trained up to": limits}


def _cell_rows(study: Study) -> Iterator[Row]:
  for cell in sorted(study.design.cells):
    if test := study.read(cell, "test"):
      # Earlier releases could score another checkpoint than the last, and kept no CPU time.
      step = test["training"].get("chosen_step")
      row = {"Accuracy": _pool([test]), "Unanswered": test["unanswered"], "Chosen step": step}
      yield {"Cell": str(cell), **row, "CPU seconds": test.get("cpu_seconds")}


def _cost_rows(study: Study) -> Iterator[Row]:
  if record := study.read(TOKENIZER, "data"):
    hours = Mean(round(record["cpu_seconds"] / 3600, 2))
    yield {
      "Variant": "The tokenizer of learned codes",
      "--cells": None,
      "Models": 1,
      "CPU-hours": hours,
    }
  for name, variant in study.design.variants.items():
    cells = [x for x in study.design.cells if x.variant == name]
    cells = [cell for cell in cells if "cpu_seconds" in study.read(cell, "test")]
    records = [study.read(cell, x) for cell in cells for x in study.design.measurement_names(cell)]
    if seconds := sum(record.get("cpu_seconds", 0) for record in records):
      row: Row = {"Variant": variant.label, "--cells": f"'*/{name}-*'", "Models": len(cells)}
      yield {**row, "CPU-hours": Mean(round(seconds / 3600, 2))}


_FRAMES_NOTE = "Means over seeds. V-Red counts episodes, as the paper's does."
# Each table's title, its note, and the function that yields its rows.
_TABLES = {
  "table2": ("Table 2: accuracy", "The budget and the curve are the first seed's.", _accuracy_rows),
  "longer_tuning": (
    "Accuracy with longer tuning",
    "These have more tokens than the methods of Table 2, and settings of their own. A second "
    "stage goes on from its method's model in Table 2, and a third from the second. A row that "
    "names no stage starts anew.",
    _longer_tuning_rows,
  ),
  "table3": (
    "Table 3: frames",
    f"{_FRAMES_NOTE} We judge frames cell by cell; the paper counts red pixels.",
    _visual_rows,
  ),
  "table4": (
    "Table 4: CoT and MVoT together",
    "The first seed. An ensemble takes the answer of the surer model, after calibrating both on "
    "the validation split. The oracle is right if either is, and cannot be used.",
    _ensemble_rows,
  ),
  "table15": ("Table 15: accuracy by grid size", "Means over seeds.", _accuracy_by_size_rows),
  "table16": ("Table 16: frames by grid size", _FRAMES_NOTE, _visual_by_size_rows),
  "table1": (
    "Tables 1 and 5 to 7: the datasets",
    "Ours are drawn anew. The paper does not say whether it counts actions that are listed but "
    "never executed.",
    _dataset_rows,
  ),
  "causes": (
    "CoT's errors, by the first sentence that is wrong",
    "Layout misreads the picture, position loses the agent, step takes a wrong action or stops at "
    "the wrong time, answer follows a true trace, and endless runs past its limit.",
    _cause_rows,
  ),
  "edits": (
    "Does the model use its pictures?",
    "One frame is edited mid-trace, so that the remaining actions lead to another answer. A blank "
    "frame leads to none. The simulator chooses the edits, so these shares are no accuracy.",
    _edit_rows,
  ),
  "generalization": (
    "Longer lists and larger grids than any in training",
    "The problems of all seeds together. Short lists have up to 10 moves. A narrow model trains "
    "without the largest grids and the longest fifth of the lists, so if small it has never met "
    "the higher step numbers, nor CoT the outer cells.",
    _generalization_rows,
  ),
  "layouts": (
    "Accuracy on a split by layout",
    "A layout is the walls, the holes and gift, or the printer and table. Small grids repeat "
    "theirs, so new and seen ones are compared at the size with most of both. The first seed.",
    _layout_rows,
  ),
  "guidance": (
    "Classifier-free guidance for frames",
    "Logits are pushed away, by this scale, from those that the model gives with no text. A model "
    "trained for it had no words in a tenth of its rows, and may have a smaller budget, so "
    "compare scales and not models.",
    _guidance_rows,
  ),
  "cells": ("Every cell", "A model is the last checkpoint, unless it names a step.", _cell_rows),
  "costs": ("Cost", "Of training and measuring, with compiling.", _cost_rows),
}


def _ablation_tables(study: Study) -> Iterator[Table]:
  """Yields two tables for each ablation: the variants' scores, and their gains over the first."""
  overlaps = {(seeds.task, seeds.variant): seeds for seeds in study.records("embeddings")}
  for name, ablation in study.design.ablations.items():
    tasks = study.design.variants[ablation.variants[-1]].flags
    scores: list[Row] = []
    gains: list[Row] = []
    baselines = {}
    for seeds in study.records("test", ablation.variants):
      if seeds.task not in tasks:
        continue
      group = seeds.to_group()
      scores.append(
        {
          **seeds.names,
          "Seeds": len(group.runs),
          **_visual_columns(group),
          **{USUAL_METRICS[metric]: group.mean(metric) for metric in _ABLATION_METRICS},
          "V-Acc of true frames": Share(seeds.first["tokenizer_ceiling"]["v_acc"]),
          "Neighbours shared": _mean_overlap(overlaps.get((seeds.task, seeds.variant))),
        }
      )
      if seeds.variant == ablation.variants[0]:
        baselines[seeds.task] = group
      elif baseline := baselines.get(seeds.task):
        row: dict[str, Value] = {**seeds.names, "Minus": baseline.label}
        for metric in _ABLATION_METRICS:
          if found := group.difference(baseline, metric):
            row.setdefault("Pairs", found[1])
            row[USUAL_METRICS[metric]] = found[0]
        gains.append(row)
    yield Table(name, ablation.title, ablation.note, scores)
    yield Table(f"{name}_gains", f"{ablation.title}: differences", "Shares are in points.", gains)


def _mean_overlap(seeds: Seeds | None) -> Share | None:
  """Returns the share of a code's ten nearest embeddings that are also its codebook neighbours.

  Returns None if that was not measured.
  """
  if not seeds or _SHOWN_NEIGHBOURS not in seeds.first["neighbours"]:
    return None
  records = seeds.by_seed.values()
  return Share(
    statistics.fmean(x["overlap"][x["neighbours"].index(_SHOWN_NEIGHBOURS)] for x in records)
  )


def _plot_frame_curves(study: Study) -> Iterator[Plot]:
  """Yields Figure 5, if any cell has scored its frames over training."""
  if not (curves := list(study.records("curve"))):
    return
  titles = {"v_acc": "V-Acc (higher is better)", "v_red": "V-Red by frame (lower is better)"}
  modes = {"forced": ("image editing, teacher-forced", "--o"), "free": ("recursive", "-s")}
  figure, panels = new_figure(len(titles))
  for axes, (key, title) in zip(panels, titles.items(), strict=True):
    for index, seeds in enumerate(curves):
      for mode, (name, style) in modes.items():
        steps, values = zip(
          *((p["step"], p[mode][key]) for p in seeds.first["points"]), strict=True
        )
        label = f"{seeds.label}, {name}"
        axes.plot(steps, values, style, color=f"C{index}", label=label, markersize=4)
    axes.set(title=title, xlabel="step")
  title = f"Figure 5: {TASKS[curves[0].task]} frames over training, on validation problems"
  yield Plot.from_figure("figure5", title, add_legend(figure), _PLOT_FORMATS)


def _plot_overlaps(study: Study) -> Iterator[Plot]:
  """Yields Figure 6, if any cell has compared its embeddings with the codebook."""
  if not (found := list(study.records("embeddings"))):
    return
  tasks = list(dict.fromkeys(seeds.task for seeds in found))
  variants = list(dict.fromkeys(seeds.variant for seeds in found))
  figure, panels = new_figure(len(tasks))
  for seeds in found:
    axes = panels[tasks.index(seeds.task)]
    counts = np.array(seeds.first["neighbours"])
    colour = f"C{variants.index(seeds.variant)}"
    axes.plot(counts, seeds.first["overlap"], "-o", color=colour, label=seeds.label, markersize=4)
    axes.plot(counts, counts / (seeds.first["codes"] - 1), ":+", color="grey", label="random")
  for axes, task in zip(panels, tasks, strict=True):
    axes.plot(*zip(*published.OVERLAP.items(), strict=True), "kD", label="paper (7B), roughly")
    axes.set(xlabel="nearest neighbours, k", ylabel="share in common", ylim=(0, 1.03))
    axes.set_title(TASKS[task])
  title = "Figure 6: neighbours that the embeddings and the codebook share"
  yield Plot.from_figure("figure6", title, add_legend(figure), _PLOT_FORMATS)


def _read_sheets(study: Study) -> Iterator[Plot]:
  """Yields the stored images of frames, which are the paper's Figures 4 and 7 to 10."""
  sheets = []
  for seeds in study.records("frames"):
    number = _FRAME_FIGURES[seeds.task]
    title = f"Figure {number}: {TASKS[seeds.task]} frames of {seeds.label}"
    path = study.path(Cell(seeds.task, seeds.variant, 0), "frames", "png")
    sheets.append((f"figure{number}_{seeds.variant}", title, path))
  for seeds in study.records("embeddings"):
    title = f"Figure 9: each code swapped for its nearest neighbour, {seeds.label}"
    path = study.path(Cell(seeds.task, seeds.variant, 0), "embeddings", "png")
    sheets.append((f"figure9_{seeds.task}_{seeds.variant}", title, path))
  title = "Figure 10: MVoT on a lake that CoT misses"
  sheets.append(("figure10", title, study.path(EXAMPLE_TASK, "example", "png")))
  for name, title, path in sheets:
    if path.exists():
      yield Plot(name, title, {"png": path.read_bytes()})
