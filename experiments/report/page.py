"""A run's self-contained report: its scores, its training curves and some of its traces."""

import io
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from matplotlib.ticker import MaxNLocator

from mvot_jax.environments.plan_task import BASELINES
from mvot_jax.episode import Episode, Frame, Image, Latent, Part, words_of
from mvot_jax.experiments.report.table import Row, Share, Table, escape_plot_text
from mvot_jax.experiments.report.writer import Plot, add_legend, data_url, new_figure, render
from mvot_jax.scoring.metrics import Result
from mvot_jax.sequences.processor import Processor
from mvot_jax.splits import spread
from mvot_jax.tokenizers.image_ops import trim_margin

Scores = Mapping[str, Any]  # What `metrics.json` holds.
History = Sequence[Mapping[str, Any]]  # The lines of a training log.

_EXAMPLES_PER_SECTION = 12
_FRAMES_PER_PLAN = 26
_THUMBNAIL_PIXELS = 192
_FRAME_COLUMNS = {
  "v_acc": "V-Acc ↑",
  "v_red": "V-Red ↓",
  "v_red_episodes": "V-Red by episode ↓",
  "v_steps": "V-Steps ↑",
  "v_ratio": "V-Ratio ↑",
  "exact_frames": "Exact frames ↑",
}
_PLAN_COLUMNS = {
  "reached": "Reached ↑",
  "shortest": "Shortest ↑",
  "illegal": "Illegal move ↓",
  "no_path_found": "No path found ↑",
}
_SUPERVISED_PANELS = {
  "Loss": {"cross_entropy": "cross-entropy", "discrepancy": "token discrepancy"},
  "Wholly right, teacher-forced": {"words_right": "words", "frames_right": "frames"},
}
_GRPO_PANELS = {
  "Reward": {"reward": "mean"},
  "Groups of equal rewards": {"equal_groups": "in a step"},
}
_NOT_LOSS_TERMS = ("step", "loss", "gradient_norm", "skipped", "tokens", "cpu_seconds")


def render_report(scores: Scores, results: Sequence[Result], history: History) -> str:
  """Returns the report of one model on one task."""
  right = [result for result in results if result.is_correct]
  wrong = [result for result in results if not result.is_correct]
  groups = {"Right answer": right, "Wrong answer, or none": wrong}
  if any(result.has_frames for result in results):
    groups = {
      "Right answer, every frame right": [r for r in right if not r.first_wrong_frame],
      "Wrong answer, or none": wrong,
      "Right answer despite a wrong frame": [r for r in right if r.first_wrong_frame],
    }
  values: dict[str, Any] = {"scores": scores, "curves": plot_curves(history)}
  page = _PAGES[results[0].problem.definition.kind]
  values |= page.values(scores, results)
  sections = [
    {
      "title": title,
      "count": len(group),
      "examples": list(map(page.describe, _pick_examples(group))),
    }
    for title, group in groups.items()
  ]
  return render(page.template, sections=sections, **values)


def render_mixture(scores: Scores, history: History) -> str:
  """Returns the report of one model on several tasks, which links to the report of each."""
  rows: list[Row] = [
    {
      "Task": name,
      "Problems": each["count"],
      "Accuracy": _read_share(each, "accuracy"),
      "Commonest answer": Share(each["majority_class_accuracy"]),
      "V-Acc ↑": each["v_acc"],
    }
    for name, each in scores["by_task"].items()
  ]
  table = Table("scores", "Scores", "Accuracy is in per cent, with its 95% interval.", rows)
  scores = {**scores, "task": ", ".join(scores["by_task"])}
  curves = plot_curves(history)
  return render("report/mixture", scores=scores, table=table, curves=curves, sections=[])


def _read_share(scores: Scores, key: str) -> Share | None:
  return None if scores[key] is None else Share(scores[key], scores[f"{key}_interval"])


def _scores_by_grid(scores: Scores) -> dict[str, Scores]:
  """Returns the scores at each grid size, and then those of all sizes."""
  named = {}
  for size, each in scores["by_size"].items():
    sides = size.split("x") if "x" in size else [size, size]
    named[" \N{MULTIPLICATION SIGN} ".join(sides)] = each
  return named | {"All": scores}


def _frame_table(scores: Scores) -> Table:
  rows: list[dict[str, Any]] = []
  ceiling = {"Ceiling: true frames through the tokenizer": scores["tokenizer_ceiling"]}
  for name, each in (_scores_by_grid(scores) | ceiling).items():
    accuracy = _read_share(each, "accuracy") if "accuracy" in each else None
    metrics = {column: each[key] for key, column in _FRAME_COLUMNS.items()}
    rows.append({"Grid": name, "Problems": each.get("count"), "Accuracy": accuracy, **metrics})
  note = (
    "Accuracy is in per cent, with its 95% interval. V-Acc: frames in which the agent's true cell "
    "looks as it should. V-Red: frames with a wrong cell away from the agent and its trail. "
    "V-Steps: frames that pass V-Acc before the first that fails. V-Ratio: those as a share of "
    "the trace."
  )
  return Table("scores", "Scores", note, rows)


def _plan_table(scores: Scores) -> Table:
  rows: list[Row] = []
  baseline = {label: scores[key] for key, label in BASELINES.items() if key in scores}
  for name, each in (_scores_by_grid(scores) | baseline).items():
    shares = {column: _read_share(each, key) for key, column in _PLAN_COLUMNS.items()}
    exact = each.get("exact_frames")
    frames = {"Exact frames ↑": None if exact is None else Share(exact)}
    rows.append({"Grid": name, "Problems": each.get("count"), **shares, **frames})
  note = (
    "In per cent, with 95% intervals. Reached and shortest are shares of the problems that have a "
    "path, and no path found is a share of those that have none. A frame is exact if it shows what "
    "the model's own moves lead to."
  )
  return Table("scores", "Scores", note, rows)


def _trace_table(scores: Scores) -> Table:
  rows = [{"Score": name, "Mean": mean} for name, mean in sorted(scores["scores"].items())]
  note = (
    "same_words: traces with every word as in the data. same_pictures: traces with every code of "
    "every picture so. picture_psnr: how near the drawn pictures are to the true ones, in dB."
  )
  return Table("scores", "Scores", note, rows)


def plot_curves(history: History) -> Plot | None:
  """Plots the terms of a training log against the step. An empty log gives None."""
  if not history:
    return None
  names = dict.fromkeys(name for line in history for name in line)
  if "cross_entropy" in names:
    panels = _SUPERVISED_PANELS
  elif "equal_groups" in names:
    panels = _GRPO_PANELS
  else:  # The loss is a user's own.
    terms = [x for x in names if x not in _NOT_LOSS_TERMS and not x.startswith("validation_")]
    panels = {"Loss": {"loss": "loss"}, "Terms": {name: name for name in terms}}
  figure, all_axes = new_figure(2, height=3.1)
  for axes, (title, series) in zip(all_axes, panels.items(), strict=True):
    for index, (name, label) in enumerate(series.items()):
      for key, style, split in ((name, "-", "train"), (f"validation_{name}", "o", "validation")):
        if points := [(line["step"], line[key]) for line in history if key in line]:
          text = escape_plot_text(f"{label}, {split}")
          axes.plot(*zip(*points, strict=True), style, color=f"C{index}", label=text)
    axes.set(title=title, xlabel="step")
    axes.legend(frameon=False, fontsize=9)
  if panels is _SUPERVISED_PANELS:
    all_axes[0].set_yscale("log")
  return Plot.from_figure("curves", "Training", figure, ["svg"])


def plot_by_length(runs: Mapping[str, Sequence[Scores]]) -> Plot:
  """Plots how often planners find a shortest path, against that path's length.

  `runs` has the scores of each planner's seeds, all on one test set. A band spans the seeds.
  """
  figure, (axes,) = new_figure(1)
  first = next(iter(runs.values()))[0]["by_length"]
  lengths = list(map(int, first))
  for (label, seeds), marker in zip(runs.items(), itertools.cycle("os^D"), strict=False):
    shares = 100 * np.array([[x["shortest"] for x in run["by_length"].values()] for run in seeds])
    axes.plot(lengths, shares.mean(axis=0), marker=marker, label=escape_plot_text(label))
    axes.fill_between(lengths, shares.min(axis=0), shares.max(axis=0), alpha=0.2)
  for key, label in BASELINES.items():
    if baseline := [100 * each[key] for each in first.values() if key in each]:
      axes.plot(lengths, baseline, "--", color="grey", label=label.lower())
  axes.set(xlabel="moves in a shortest path", ylabel="shortest paths found, %", ylim=(-3, 103))
  axes.xaxis.set_major_locator(MaxNLocator(integer=True))
  return Plot.from_figure("by_length", "Shortest paths by length", add_legend(figure), ["png"])


def _plot_by_frames(search: Scores) -> Plot | None:
  """Plots the goals that a search reached against its budget. With no search it gives None."""
  if not search.get("reached_within"):
    return None
  figure, (axes,) = new_figure(1)
  for key, style, label in (
    ("reached_within", "o-", "in imagination"),
    ("true_search_within", "s--", "breadth-first, in the simulator"),
  ):
    axes.plot(
      list(map(int, search[key])), [100 * x for x in search[key].values()], style, label=label
    )
  axes.set(xscale="log", xlabel="frames, at most", ylabel="goals reached, %", ylim=(-3, 103))
  return Plot.from_figure(
    "by_frames", "Goals by the size of the search", add_legend(figure), ["png"]
  )


def _pick_examples(results: Sequence[Result]) -> list[Result]:
  """Takes the first result of each grid size and answer, then the second of each, and so on."""
  kinds: dict[tuple[object, str], list[Result]] = {}
  for result in results:
    kinds.setdefault((result.problem.size, result.problem.answer), []).append(result)
  in_turn = itertools.chain.from_iterable(itertools.zip_longest(*kinds.values()))
  return list(itertools.islice(filter(None, in_turn), _EXAMPLES_PER_SECTION))


def _describe_trace(result: Result) -> dict[str, Any]:
  """Returns the template's values for an interleaved trace beside the data's."""
  true = result.problem.episode or Episode(())
  parts = {"prompt": true.prompt, "made": result.trace.episode.trace, "true": true.trace}
  return {"result": result, **{name: describe_parts(each) for name, each in parts.items()}}


def _describe_plan(result: Result) -> dict[str, Any]:
  """Returns the template's values for a plan's frames, or for an even sample of them."""
  steps = spread(result.trace.steps[::-1], _FRAMES_PER_PLAN)[::-1]
  columns = [{"step": step, "imagined": _frame_url(step.image)} for step in steps]
  return {"result": result, "first": _frame_url(result.problem.frames[0]), "columns": columns}


def _describe_frames(result: Result) -> dict[str, Any]:
  """Returns the template's values for the imagined frames above the true ones."""
  problem = result.problem
  frames = (problem.frames[step] for step in result.true_steps)
  spans = itertools.pairwise([0, *result.true_steps])
  actions = (", ".join(problem.executed[start:stop]) for start, stop in spans)
  columns = [
    {
      "step": step,
      "action": action,
      "imagined": _frame_url(step.image) if step else None,
      "true": None if true is None else _frame_url(true),
    }
    for step, true, action in itertools.zip_longest(result.trace.steps, frames, actions)
  ]
  first = problem.frames[0]
  is_wide = first.shape[1] >= 2 * first.shape[0]
  return {"result": result, "first": _frame_url(first), "columns": columns, "is_wide": is_wide}


class _Page(NamedTuple):
  """The report of one kind of task: its template, that template's values, and each example's."""

  template: str
  values: Callable[[Scores, Sequence[Result]], dict[str, Any]]
  describe: Callable[[Result], dict[str, Any]]


def _list_values(scores: Scores, results: Sequence[Result]) -> dict[str, Any]:
  draws = any(result.has_frames or result.trace.steps for result in results)
  return {"table": _frame_table(scores), "draws": draws}


def _plan_values(scores: Scores, results: Sequence[Result]) -> dict[str, Any]:
  rule = results[0].problem.definition.scoring_rule
  by_length = plot_by_length({"model": [scores]}) if "by_length" in scores else None
  by_frames = _plot_by_frames(scores.get("search", {}))
  return {
    "table": _plan_table(scores),
    "by_length": by_length,
    "by_frames": by_frames,
    "rule": rule,
  }


def _solution_values(scores: Scores, results: Sequence[Result]) -> dict[str, Any]:
  row = {"Problems": scores["count"], "Accuracy": _read_share(scores, "accuracy")}
  note = " ".join(results[0].problem.definition.describe_metrics(scores))
  return {"table": Table("scores", "Scores", f"In per cent, with its 95% interval. {note}", [row])}


_PAGES = {
  "solve": _Page("report/solutions", _solution_values, _describe_plan),
  "list": _Page("report/report", _list_values, _describe_frames),
  "plan": _Page("report/plans", _plan_values, _describe_plan),
  "trace": _Page(
    "report/traces", lambda scores, _: {"table": _trace_table(scores)}, _describe_trace
  ),
}


def describe_parts(
  parts: Sequence[Part], processor: Processor | None = None
) -> list[dict[str, Any]]:
  """Returns the words, the images and a note by which a page shows each part of an episode.

  With a processor, text also gets its number of tokens, and an image what its codes decode to.
  """
  described = []
  for part in parts:
    words, images, notes = words_of(part), [], []
    if isinstance(part, Latent):
      notes.append(f"{len(part.vectors)} vectors")
    elif part.cut_off:
      notes.append("cut off")
    if isinstance(part, Image) and part.source:
      images.append(_thumbnail_url(part.pixels))
    if isinstance(part, Image) and processor:
      codes = processor.codes(part)
      images.append(_thumbnail_url(processor.images.decode_frame(codes)))
      notes.append("as stored, and as its {} x {} codes decode".format(*codes.shape))
    if processor and words and not isinstance(part, Latent):
      count = len(processor.text.encode(words))
      notes.append("1 token of text" if count == 1 else f"{count:,} tokens of text")
    note = "; ".join(notes)
    described.append(
      {"generated": part.generated, "words": words.strip(), "images": images, "note": note}
    )
  return described


def _frame_url(frame: Frame) -> str:
  return _thumbnail_url(trim_margin(frame))


def _thumbnail_url(pixels: Frame) -> str:
  image = PIL.Image.fromarray(pixels)
  image.thumbnail((2 * _THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
  buffer = io.BytesIO()
  image.save(buffer, "WEBP", quality=85)
  return data_url("webp", buffer.getvalue())
