"""The paper's tables, with its own figures beside ours."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

from mvot_jax.environments.tasks import get_task
from mvot_jax.experiments.report.table import Row, Share, Table, Value
from mvot_jax.experiments.study import published
from mvot_jax.experiments.study.design import ABLATED, BASELINES, TASKS, VARIANTS
from mvot_jax.experiments.study.findings import Findings, attempts
from mvot_jax.experiments.study.folder import Record
from mvot_jax.scoring import causes, ensemble

_PAPER = "Paper (7B)"
_VISUAL = {"V-Acc": "v_acc", "V-Red": "v_red_episodes", "V-Steps": "v_steps", "V-Ratio": "v_ratio"}
_INTERVALS = (
  "Per cent, with a 95% Wilson interval. For several seeds: their mean, and the span of all their "
  "intervals."
)
_FRAMES = "Means over seeds. V-Red counts episodes, as the paper's figures do."


def tables(found: Findings) -> list[Table]:
  return [
    Table(
      "table2",
      "Table 2: free-running accuracy",
      f"{_INTERVALS} The paper's trained models are Anole-7B. For hosted models, see mvot hosted.",
      [*_accuracy(found)],
    ),
    Table(
      "table3",
      "Table 3: free-running frames, with and without the discrepancy loss",
      f"{_FRAMES} We judge frames cell by cell; the paper counts red pixels.",
      [*_visual(found)],
    ),
    Table(
      "table4",
      "Table 4: CoT and MVoT together",
      "The first seed. The ensemble takes the answer of the surer model, after calibrating both "
      "on the validation split. The oracle is right if either is, and cannot be used.",
      [*_together(found)],
    ),
    Table("table15", "Table 15: accuracy by grid size", _INTERVALS, [*_accuracy_by_size(found)]),
    Table("table16", "Table 16: frames by grid size", _FRAMES, [*_by_size(found)]),
    Table(
      "cot_errors",
      "CoT's errors, by the first sentence that is wrong",
      "Layout misreads the picture, position loses the agent, step takes a wrong action or stops "
      "at the wrong time, answer follows a true trace, and endless runs past its limit.",
      [*_errors(found)],
    ),
    Table("table1", "Tables 1 and 5 to 7: the datasets", "Ours are drawn anew.", [*_data(found)]),
  ]


def accuracy(scores: Iterable[Record]) -> Share | None:
  """Of one or more seeds. They can differ far more than the sampling of problems explains."""
  if not (scores := list(scores)):
    return None
  lows, highs = zip(*(each["accuracy_interval"] for each in scores), strict=True)
  return Share(statistics.fmean(each["accuracy"] for each in scores), (min(lows), max(highs)))


def visual(scores: Sequence[Record]) -> dict[str, Value]:
  return {name: statistics.fmean(each[key] for each in scores) for name, key in _VISUAL.items()}


def _data(found: Findings) -> Iterator[Row]:
  for task, title in TASKS.items():
    for name, ours, theirs in (found.folder.read(task, "data") or {}).get("statistics", ()):
      yield {"Task": title, "Statistic": name.strip(), "Ours": ours, "Paper": theirs}


def _accuracy(found: Findings) -> Iterator[Row]:
  def row(label: str, ours: Sequence[Value], theirs: Sequence[float]) -> Row:
    paper = {
      f"{title}, paper (7B)": Share(x) for title, x in zip(TASKS.values(), theirs, strict=True)
    }
    return {"Method": label, **dict(zip(TASKS.values(), ours, strict=True)), **paper}

  variants = (*BASELINES, *ABLATED)
  tests = [[test for v in variants for test in found.tests(task, v).values()] for task in TASKS]
  majority = [Share(each[0]["majority_class_accuracy"]) if each else None for each in tests]
  yield row("Majority class", majority, published.MAJORITY_CLASS)
  for variant in variants:
    ours = [accuracy(found.tests(task, variant).values()) for task in TASKS]
    yield row(VARIANTS[variant].label, ours, published.ACCURACY[variant])
  for label, theirs in published.HOSTED.items():
    yield row(f"{label} (not a 7B)", [None] * len(TASKS), theirs)


def _each(found: Findings, variants: Sequence[str]) -> Iterator[tuple[str, str, Row, list[Record]]]:
  for task, title in TASKS.items():
    for variant in variants:
      if tests := list(found.tests(task, variant).values()):
        yield task, variant, {"Task": title, "Method": VARIANTS[variant].label}, tests


def _published_visual(figures: Sequence[float]) -> Row:
  return {f"{name}, paper (7B)": value for name, value in zip(_VISUAL, figures, strict=False)}


def _visual(found: Findings) -> Iterator[Row]:
  for task, variant, labels, tests in _each(found, ABLATED):
    yield {
      **labels,
      "Seeds": len(tests),
      "Accuracy": accuracy(tests),
      **visual(tests),
      "V-Red by frame": statistics.fmean(test["v_red"] for test in tests),
      **_published_visual(published.VISUAL.get((task, variant), ())),
    }


def _together(found: Findings) -> Iterator[Row]:
  for (task, title), bound in zip(TASKS.items(), published.UPPER_BOUND, strict=True):
    pairs = [
      tuple(
        attempts(record) for cell, record in found.each(split, ("mvot", "cot")) if cell.task == task
      )
      for split in ("validation", "test")
    ]
    match pairs:
      case [(known_mvot, known_cot), (mvot, cot)]:
        right = {
          "CoT": cot.is_right,
          "MVoT": mvot.is_right,
          "Ensemble": ensemble.by_confidence((known_mvot, known_cot), (mvot, cot)),
          "Oracle": cot.is_right | mvot.is_right,
        }
        shares = {name: Share.of(int(each.sum()), len(each)) for name, each in right.items()}
        yield {"Task": title, **shares, "Oracle, paper (7B)": Share(bound)}


def _sizes(task: str, tests: Sequence[Record]) -> Iterator[tuple[int, int, list[Record]]]:
  for index, size in enumerate(get_task(task).SIZE_WEIGHTS):
    if str(size) in tests[0]["by_size"]:
      yield index, size, [test["by_size"][str(size)] for test in tests]


def _accuracy_by_size(found: Findings) -> Iterator[Row]:
  for task, variant, labels, tests in _each(found, (*BASELINES, *ABLATED)):
    theirs = published.ACCURACY_BY_SIZE.get((task, variant))
    for index, size, scores in _sizes(task, tests):
      paper = Share(theirs[index]) if theirs else None
      counted = {"Grid": size, "Problems": scores[0]["count"]}
      yield {**labels, **counted, "Accuracy": accuracy(scores), _PAPER: paper}
  for (task, label), figures in published.HOSTED_BY_SIZE.items():
    for size, figure in zip(get_task(task).SIZE_WEIGHTS, figures, strict=True):
      yield {
        "Task": TASKS[task],
        "Method": f"{label} (not a 7B)",
        "Grid": size,
        _PAPER: Share(figure),
      }


def _by_size(found: Findings) -> Iterator[Row]:
  for task, variant, labels, tests in _each(found, ABLATED):
    theirs = published.VISUAL_BY_SIZE.get((task, variant))
    for index, size, scores in _sizes(task, tests):
      paper = _published_visual(theirs[index] if theirs else ())
      yield {**labels, "Grid": size, "Accuracy": accuracy(scores), **visual(scores), **paper}


def _errors(found: Findings) -> Iterator[Row]:
  for cell, record in found.each("causes", ["cot"]):
    counts = {cause.title(): record["causes"].get(cause, 0) for cause in causes.CAUSES}
    row: dict[str, Value] = {"Task": TASKS[cell.task], "Errors": record["errors"], **counts}
    if cell.task == "frozenlake" and record["errors"]:
      row["With a wrong list of holes"] = Share.of(record["misplaced_holes"], record["errors"])
      row[_PAPER] = Share(published.HOLE_ERRORS)
    yield row
