"""What is measured of each cell. Each measurement is stored as it finishes."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mvot_jax.environments.protocol import Frame
from mvot_jax.episode import sides
from mvot_jax.experiments.study import data, records
from mvot_jax.experiments.study.cell_model import CellModel
from mvot_jax.experiments.study.design import ABLATED, PICTURED, Cell, Design
from mvot_jax.experiments.study.folder import Folder, Record
from mvot_jax.experiments.study.sheets import draw_sheet
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.scoring import embeddings, metrics
from mvot_jax.scoring.evaluate import evaluate_teacher_forced, results_of
from mvot_jax.scoring.metrics import Result

_GUIDANCE = (0.0, 0.25, 0.5, 1.0, 3.0)
_NEIGHBOURS = (1, 2, 5, 10, 20, 50)
_SHOWN_STEPS, _SHOWN_TRIPS = 6, 10
_ANSWER_KEYS = ("accuracy", "accuracy_interval", "majority_class_accuracy")

_Found = tuple[Record, Frame | None]


def missing(design: Design, folder: Folder, cell: Cell) -> list[str]:
  return [name for name in _wanted(design, cell) if not folder.read(cell, name)]


def complete(design: Design, folder: Folder, cell: Cell) -> None:
  """Trains the cell's model, or resumes, and takes the measurements that it lacks."""
  trained = CellModel(design, folder, cell)
  trained.train(keeps_snapshots="curve" in _wanted(design, cell))
  for name in missing(design, folder, cell):
    folder.write(cell, name, *_MEASUREMENTS[name](trained))


def _wanted(design: Design, cell: Cell) -> list[str]:
  """The test needs every seed; the rest take the first."""
  variant, is_guided = cell.variant, Cell(cell.task, "guided", 0) in design.cells
  further = {
    "validation": variant in ("mvot", "cot"),
    "causes": variant == "cot",
    "frames": variant in PICTURED,
    "embeddings": variant in PICTURED,
    "edits": variant == "mvot",
    "guidance": variant == "guided" or (variant == "mvot" and is_guided),
    "curve": variant in ABLATED and cell.task == "maze",
  }
  return ["test", *(name for name, is_wanted in further.items() if is_wanted and not cell.seed)]


def _test(trained: CellModel) -> _Found:
  results, train = trained.test, trained.splits["train"]
  groups = {
    name: metrics.scores(members)
    for name, holds in data.groups(train).items()
    if (members := [result for result in results if holds(result.problem)])
  }
  training = trained.choice | {
    "problems": len(train),
    "largest_grid": max(problem.size or 0 for problem in train),
    "longest_list": max(len(problem.actions) for problem in train),
    "config": dataclasses.asdict(trained.config),
  }
  record = {"priors": trained.model.priors, "groups": groups, "training": training}
  return metrics.summarize(results) | record | records.attempts(results), None


def _validation(trained: CellModel) -> _Found:
  return records.attempts(trained.validation()), None


def _causes(trained: CellModel) -> _Found:
  return records.causes_of(trained.model, trained.test), None


def _frames(trained: CellModel) -> _Found:
  """Every model of a task draws the same problem, chosen without regard to how they do."""
  model, images = trained.model, trained.model.processor.images
  problem = min(
    trained.splits["test"],
    key=lambda p: (abs(len(p.executed) - _SHOWN_STEPS), -sides(p.size or 0)[0]),
  )
  *forced, shown = evaluate_teacher_forced(model, [*trained.probed("test"), problem])
  free = next(result for result in trained.test if result.problem is problem)
  codes = [images.encode_known_frame(frame, problem.size) for frame in problem.frames]
  rows = {
    "True": list(problem.frames),
    "Tokenizer's copy": list(map(images.decode_frame, codes)),
    "Teacher-forced": [problem.frames[0], *(step.image for step in shown.trace.steps)],
    "Free-running": [problem.frames[0], *(step.image for step in free.trace.steps)],
  }
  return _forced_scores(forced), draw_sheet(rows, ["given", *problem.executed])


def _forced_scores(results: Sequence[Result]) -> dict[str, Any]:
  scores = {key: value for key, value in metrics.scores(results).items() if key not in _ANSWER_KEYS}
  return {"mode": "teacher-forced", **scores}


def _curve(trained: CellModel) -> _Found:
  problems, points = trained.probed("validation"), []
  for step, model in trained.snapshots():
    free = metrics.scores(results_of(model, problems, DecodeConfig()))
    forced = _forced_scores(evaluate_teacher_forced(model, problems))
    points.append({"step": step, "free": free, "forced": forced})
    del model  # Before the next one loads.
  return {"points": points}, None


def _embeddings(trained: CellModel) -> _Found:
  images, learned = trained.model.processor.images, embeddings.code_embeddings(trained.model)
  counts = [count for count in _NEIGHBOURS if count < len(learned)]
  problem = max(trained.splits["test"], key=lambda problem: problem.size or 0)
  codes = images.encode_known_frame(problem.frames[0], problem.size)
  swapped = [embeddings.neighbours(space, 1)[codes, 0] for space in (learned, images.codebook)]
  swapped = [np.where(codes == images.blank, codes, each) for each in swapped]
  *_, worn = itertools.accumulate(
    range(_SHOWN_TRIPS), lambda codes, _: images.round_trip(codes), initial=codes
  )
  frames = [problem.frames[0], *map(images.decode_frame, [codes, *swapped, worn])]
  titles = ["given", "tokenizer's copy", "embedding swap", "codebook swap", "10 round trips"]
  return {
    "codes": len(learned),
    "neighbours": counts,
    "overlap": embeddings.overlaps(learned, images.codebook, counts),
  }, draw_sheet({"": frames}, titles)


def _edits(trained: CellModel) -> _Found:
  predicted, count = records.attempts(trained.test)["predicted"], len(trained.probed("test"))
  return records.edits(trained.model, trained.splits["test"], predicted, count), None


def _guidance(trained: CellModel) -> _Found:
  """Every scale is reported, so none is chosen on the test split."""
  problems = trained.probed("test")
  results = (
    results_of(trained.model, problems, DecodeConfig(guidance=scale)) for scale in _GUIDANCE
  )
  return {"scales": _GUIDANCE, "scores": list(map(metrics.scores, results))}, None


_MEASUREMENTS: dict[str, Callable[[CellModel], _Found]] = {
  "test": _test,
  "validation": _validation,
  "causes": _causes,
  "frames": _frames,
  "embeddings": _embeddings,
  "edits": _edits,
  "guidance": _guidance,
  "curve": _curve,
}
