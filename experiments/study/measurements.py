"""Running a study's cell: training it as a user would, and storing each measurement of it."""

import collections
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

import mvot_jax
from mvot_jax.checkpoints import store
from mvot_jax.environments.formats import datasets
from mvot_jax.environments.game import Variety
from mvot_jax.environments.registry import PAPER_TASKS
from mvot_jax.episode import Frame, sides
from mvot_jax.experiments.model_flags import WeightFlags
from mvot_jax.experiments.report import published
from mvot_jax.experiments.study import analyses, designs
from mvot_jax.experiments.study.designs import Cell
from mvot_jax.experiments.study.results import DATA, RUNS, TOKENIZER, Record, Study
from mvot_jax.experiments.tokenizer import TokenizerTrainJob, tokenizer_train
from mvot_jax.experiments.train import TrainJob, set_up, train
from mvot_jax.io import hosts
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.scoring import interventions, metrics
from mvot_jax.scoring.evaluate import evaluate_problems, evaluate_teacher_forced
from mvot_jax.scoring.metrics import Result
from mvot_jax.splits import SPLITS, spread
from mvot_jax.task import Problem
from mvot_jax.tokenizers.codec import BLANK
from mvot_jax.training import log

Splits = Mapping[str, Sequence[Problem]]
Measurement = tuple[Record, Frame | None]

EXAMPLE_TASK = "frozenlake"
_MODEL, _SNAPSHOTS = "model", "steps"
_MAX_SNAPSHOTS = 8  # The 7B's take 1 GB each.
_NARROW_QUANTILE = 0.8  # Narrow training stops at this quantile of the lists' lengths.
_GUIDANCE_SCALES = (0.0, 0.25, 0.5, 1.0, 3.0)
_NEIGHBOUR_COUNTS = (1, 2, 5, 10, 20, 50)
_SHOWN_STEPS, _SHOWN_ROUND_TRIPS = 6, 10
_MAX_TRIES_PER_LONG_LIST = 2000
_CURVE_KEYS = ("step", "tokens", "cpu_seconds", "validation_loss", "validation_accuracy")
_ANSWER_KEYS = ("accuracy", "accuracy_interval", "majority_class_accuracy")


def prepare_data(study: Study, cells: Sequence[Cell]) -> None:
  """Writes the datasets and trains the tokenizer that these cells share, unless that is done."""
  data, share = study.root / DATA, study.design.scale.data_share
  for cell in cells:
    folder = data / cell.task
    if hosts.is_first() and not datasets.holds_dataset(folder):
      # With a share of 1, this is what `mvot generate --paper` writes.
      drawn = {
        split: PAPER_TASKS[cell.task].generate_paper_split(split, share=share) for split in SPLITS
      }
      datasets.write_dataset(folder, drawn, seed=0)
    own = CellRun(study, cell).dataset
    if hosts.is_first() and not datasets.holds_dataset(own):
      datasets.write_dataset(own, narrow_splits(_read_splits(folder)), seed=0)
    hosts.wait_for_all("drew a dataset")
    if not study.read(cell.task, "data"):
      splits = _read_splits(folder)
      statistics = list(published.dataset_statistics(splits))
      layouts = " ".join(label_layouts(splits))
      study.write(cell.task, "data", {"statistics": statistics, "layouts": layouts})
  needs_tokenizer = any(study.design.variants[cell.variant].has_learned_codes for cell in cells)
  if needs_tokenizer and not (study.read(TOKENIZER, "data") and (data / TOKENIZER).exists()):
    start = time.process_time()
    flags = dict[str, Any](designs.TOKENIZER_FLAGS)
    flags["steps"] = max(1, round(flags["steps"] * share))
    scores = tokenizer_train(TokenizerTrainJob(**flags, out=data / TOKENIZER))
    study.write(TOKENIZER, "data", scores | {"cpu_seconds": round(time.process_time() - start, 1)})


@functools.cache
def _read_splits(folder: epath.Path) -> Splits:
  return {split: mvot_jax.read_problems(folder / f"{split}.jsonl") for split in SPLITS}


def narrow_splits(splits: Splits) -> Splits:
  """Removes the largest grids and the longest lists from all but the test split."""
  size = max(problem.size or 0 for problem in splits["train"])
  longest = math.ceil(np.quantile([len(p.actions) for p in splits["train"]], _NARROW_QUANTILE))
  kept = {
    split: [p for p in splits[split] if p.size != size and len(p.actions) <= longest]
    for split in ("train", "validation")
  }
  return {**splits, **kept}


def label_layouts(splits: Splits) -> list[str]:
  """Labels each test problem by its size and whether training has its layout: "3seen" or "3new"."""
  layout_split_key = PAPER_TASKS[splits["test"][0].task].layout_split_key
  known = set(map(layout_split_key, splits["train"]))
  return [f"{p.size}{'seen' if layout_split_key(p) in known else 'new'}" for p in splits["test"]]


def novelty_tests(problems: Sequence[Problem]) -> dict[str, Callable[[Problem], bool]]:
  """Returns tests of whether a problem is larger or longer than all these training problems."""
  sizes = {problem.size for problem in problems}
  longest = max(len(problem.actions) for problem in problems)
  return {
    "within": lambda p: p.size in sizes and len(p.actions) <= longest,
    "larger": lambda p: p.size not in sizes and len(p.actions) <= longest,
    "longer": lambda p: p.size in sizes and len(p.actions) > longest,
    "larger_and_longer": lambda p: p.size not in sizes and len(p.actions) > longest,
  }


class CellRun:
  """A cell's folder, data and model. The model and the test results are cached on first use."""

  def __init__(self, study: Study, cell: Cell):
    self.study, self.cell = study, cell
    self.variant = study.design.variants[cell.variant]
    self.flags = study.design.train_flags(cell)
    self.probe_count = study.design.scale.probed
    self.folder = study.root / RUNS / str(cell)
    name = f"{cell.task}-narrow" if self.variant.data == "narrow" else cell.task
    self.dataset = study.root / DATA / name

  def train_job(self) -> TrainJob:
    """Returns the `mvot train` that makes the cell's model."""
    paths: dict[str, Any] = {"out": self.folder}
    if self.variant.data != "fresh":
      paths |= {"data": self.dataset, "frames": "drawn"}
    if self.variant.has_learned_codes:
      paths["tokenizer"] = self.study.root / DATA / TOKENIZER
    if self.earlier_stages:
      paths["model"] = self.earlier_stages[-1].folder / _MODEL
    return TrainJob(**self.flags | paths)

  @property
  def earlier_stages(self) -> list["CellRun"]:
    """The runs that train the model which this one starts from, in their order."""
    return [CellRun(self.study, cell) for cell in self.study.design.earlier_stages(self.cell)]

  def ensure_trained(self) -> None:
    """Trains the cell's model or resumes, unless it is there."""
    if store.holds_model(self.folder / _MODEL):
      return
    if "curve" in self.study.missing_measurements(self.cell):
      _train_with_snapshots(self.train_job(), self.folder)
    else:
      train(self.train_job())

  @functools.cached_property
  def model(self) -> mvot_jax.Model:
    """The trained model."""
    return WeightFlags(model=self.folder / _MODEL).load()

  @functools.cached_property
  def test_problems(self) -> Sequence[Problem]:
    """The problems that the cell is scored on."""
    problems = _read_splits(self.dataset)["test"]
    count = min(self.variant.test_count or len(problems), len(problems))
    if not self.variant.has_learned_codes:
      return spread(problems, count)
    # The paper's test split has too few problems of the sizes and lengths that these cells learn.
    sizes, longest = self.flags["sizes"], self.flags["longest_list"]
    drawn = mvot_jax.draw_problems(self.cell.task, 4 * count, split="test", sizes=sizes)
    return [problem for problem in drawn if len(problem.actions) <= longest][:count]

  @functools.cached_property
  def test_results(self) -> list[Result]:
    """The model's free-running results on the test problems."""
    return evaluate_problems(self.model, self.test_problems, DecodeConfig())

  def sample_problems(self, split: str) -> Sequence[Problem]:
    """Returns an evenly spread subset of a split, for the measurements other than the test."""
    return spread(_read_splits(self.dataset)[split], self.probe_count)


def run_cell(study: Study, cell: Cell) -> None:
  """Trains a cell's model or resumes, and takes the measurements that it lacks.

  Each record has the CPU time that it took. That of the test includes the training, and is left
  out if the run began earlier and its log does not say how long it took.
  """
  run = CellRun(study, cell)
  missing = study.missing_measurements(cell)
  earlier = log.read_lines(run.folder)
  spent = max((line.get("cpu_seconds", 0) for line in earlier), default=0)
  for stage in run.earlier_stages:
    stage.ensure_trained()
  start = time.process_time() - (spent if "test" in missing else 0)
  run.ensure_trained()
  for name in missing:
    record, image = _MEASUREMENTS[name](run)
    if name != "test" or spent or not earlier:
      record = {**record, "cpu_seconds": round(time.process_time() - start, 1)}
    study.write(cell, name, record, image)
    start = time.process_time()


def _train_with_snapshots(job: TrainJob, folder: epath.Path) -> None:
  """Trains as `mvot train` does, and also keeps the models of some evenly spaced checkpoints."""
  setup = set_up(job)

  def save_snapshot(step: int, last: int, model: mvot_jax.Model) -> None:
    every = setup.config.loop.save_every * math.ceil(
      last / (setup.config.loop.save_every * _MAX_SNAPSHOTS)
    )
    if step == last or step % every == 0:
      store.write(model, folder / _SNAPSHOTS / str(step))

  setup.train(folder, observe=save_snapshot)


def _evaluate(model: mvot_jax.Model, problems: Sequence[Problem], **sampling: Any) -> Record:
  return mvot_jax.evaluate(model, problems, include_trained=True, **sampling)


def _answer_words(results: Sequence[Result]) -> dict[str, str]:
  """Returns the true answers, the model's and their log-probabilities, as a word per problem."""
  given = (result.trace.answer or "" for result in results)
  return {
    "answers": " ".join(result.problem.answer for result in results),
    "predicted": " ".join(answer if answer.isalnum() else "-" for answer in given),
    "log_probabilities": " ".join(f"{result.trace.log_probability:.3g}" for result in results),
  }


def _frame_scores(results: Sequence[Result]) -> Record:
  """Returns the scores of teacher-forced results, which have no answers."""
  scores = {
    key: value for key, value in metrics.group_metrics(results).items() if key not in _ANSWER_KEYS
  }
  return {"mode": "teacher-forced", **scores}


def _measure_test(run: CellRun) -> Measurement:
  """Scores the test problems, and records how the model was trained."""
  results, model = run.test_results, run.model
  lines = (line for line in model.history if "validation_loss" in line)
  curve = [{key: line[key] for key in _CURVE_KEYS if key in line} for line in lines]
  training: dict[str, Any] = {"flags": run.flags, "curve": curve}
  record = {"task": run.cell.task, "method": model.method, "priors": model.priors}
  groups = {}
  if run.variant.data != "fresh":
    problems = _read_splits(run.dataset)["train"]
    training["problems"] = len(problems)
    training["largest_grid"] = max(problem.size or 0 for problem in problems)
    training["longest_list"] = max(len(problem.actions) for problem in problems)
    for name, is_member in novelty_tests(problems).items():
      if members := [result for result in results if is_member(result.problem)]:
        groups[name] = metrics.group_metrics(members)
  scores = metrics.summarize(results) | _answer_words(results)
  return {**record, **scores, "groups": groups, "training": training}, None


def _measure_validation(run: CellRun) -> Measurement:
  """Records the answers on the validation split, on which the ensemble is calibrated."""
  problems = _read_splits(run.dataset)["validation"]
  return _answer_words(evaluate_problems(run.model, problems, DecodeConfig())), None


def _measure_causes(run: CellRun) -> Measurement:
  """Counts CoT's errors by their cause."""
  wrong = [result for result in run.test_results if not result.is_correct]
  task = run.model.processor.task
  causes = collections.Counter(analyses.classify_error(task, result) for result in wrong)
  holes = sum(map(analyses.misplaces_holes, wrong))
  return {"errors": len(wrong), "causes": causes, "misplaced_holes": holes}, None


def _measure_frames(run: CellRun) -> Measurement:
  """Scores teacher-forced frames, and draws one problem's beside the true ones.

  All models of a task are shown on the same problem, which is chosen without looking at results.
  """
  images = run.model.processor.images
  problem = min(
    run.test_problems, key=lambda p: (abs(len(p.executed) - _SHOWN_STEPS), -sides(p.size or 0)[0])
  )
  *forced, shown = evaluate_teacher_forced(run.model, [*run.sample_problems("test"), problem])
  free = next(result for result in run.test_results if result.problem is problem)
  codes = [images.encode_known_frame(frame, problem.size) for frame in problem.frames]
  rows = {
    "True": list(problem.frames),
    "Tokenizer's copy": list(map(images.decode_frame, codes)),
    "Teacher-forced": [problem.frames[0], *(step.image for step in shown.trace.steps)],
    "Free-running": [problem.frames[0], *(step.image for step in free.trace.steps)],
  }
  return _frame_scores(forced), analyses.draw_sheet(rows, ["given", *problem.executed])


def _measure_curve(run: CellRun) -> Measurement:
  """Scores the frames of each snapshot, free-running and teacher-forced (Figure 5)."""
  vars(run).pop("model", None)  # Two 7B models may not fit in memory.
  problems = run.sample_problems("validation")
  points = []
  for path in sorted((run.folder / _SNAPSHOTS).iterdir(), key=lambda path: int(path.name)):
    model = WeightFlags(model=path).load()
    forced = _frame_scores(evaluate_teacher_forced(model, problems))
    points.append({"step": int(path.name), "free": _evaluate(model, problems), "forced": forced})
    del model
  return {"points": points}, None


def _measure_embeddings(run: CellRun) -> Measurement:
  """Compares each code's neighbours in the embeddings and the codebook (Figures 6 and 9)."""
  processor = run.model.processor
  images = processor.images
  learned = analyses.code_embeddings(run.model)
  counts = [count for count in _NEIGHBOUR_COUNTS if count < len(learned)]
  overlap = analyses.neighbour_overlaps(learned, images.codebook, counts)
  problem = max(run.test_problems, key=lambda problem: problem.size or 0)
  codes = images.encode_known_frame(problem.frames[0], problem.size)
  shown = {"tokenizer's copy": codes}
  for title, vectors in (("embedding swap", learned), ("codebook swap", images.codebook)):
    swapped = analyses.nearest_neighbours(vectors, 1)[codes, 0]
    shown[title] = np.where(images.quantizer.has_blank & (codes == BLANK), codes, swapped)
  for _ in range(_SHOWN_ROUND_TRIPS):
    codes = images.round_trip(codes)
  shown[f"{_SHOWN_ROUND_TRIPS} round trips"] = codes
  frames = [problem.frames[0], *map(images.decode_frame, shown.values())]
  sheet = analyses.draw_sheet({"": frames}, ["given", *shown])
  return {"codes": len(learned), "neighbours": counts, "overlap": overlap}, sheet


def _measure_edits(run: CellRun) -> Measurement:
  """Counts how the answers change when one frame is edited, for each kind of edit."""
  problems = run.test_problems
  predicted = run.study.read(run.cell, "test")["predicted"].split()
  unedited = dict(zip((problem.id for problem in problems), predicted, strict=True))
  record = {}
  for kind in interventions.KINDS:
    trials = interventions.plan_trials(PAPER_TASKS[run.cell.task], problems, kind, run.probe_count)
    edited = list(zip(trials, interventions.run_trials(run.model, trials), strict=True))
    moved = [(trial, answer) for trial, answer in edited if trial.moves_an_object]
    record[kind] = {
      "count": len(trials),
      "unedited": _count_outcomes([(trial, unedited[trial.problem.id]) for trial in trials]),
      "edited": _count_outcomes(edited),
      "object_moved": {"count": len(moved), **_count_outcomes(moved)},
    }
  return record, None


def _count_outcomes(pairs: Sequence[tuple[interventions.Trial, str | None]]) -> Record:
  """Counts the answers that are the true one, and those that follow from the edit."""
  return {
    "true": sum(answer == trial.problem.answer for trial, answer in pairs),
    "follows": sum(answer is not None and answer == trial.expected for trial, answer in pairs),
  }


def _measure_guidance(run: CellRun) -> Measurement:
  """Scores every scale of guidance. All are reported, so none is chosen on the test split."""
  problems = run.sample_problems("test")
  scores = [_evaluate(run.model, problems, guidance=scale) for scale in _GUIDANCE_SCALES]
  return {"scales": _GUIDANCE_SCALES, "scores": scores}, None


def _measure_larger(run: CellRun) -> Measurement:
  """Scores grids one size larger than any in training."""
  task, size = run.cell.task, max(published.SIZES[run.cell.task]) + 1
  problems = mvot_jax.draw_problems(
    task, run.probe_count, split="test", seed=run.cell.seed, sizes=[size]
  )
  return {"size": size, **_evaluate(run.model, problems)}, None


def _measure_longer(run: CellRun) -> Measurement:
  """Scores problems whose episodes last for a whole list that is longer than any in training."""
  task = PAPER_TASKS[run.cell.task]
  rng = np.random.default_rng(0)
  wanted = 3 * run.probe_count
  problems: dict[str, Problem] = {}
  for _ in range(wanted * _MAX_TRIES_PER_LONG_LIST):
    state, actions = task.sample(
      rng, int(rng.choice(published.SIZES[run.cell.task])), Variety(broad=True)
    )
    if len(actions) == designs.LONG_LIST:
      problem = task.simulate(state, actions)
      if len(problem.executed) == designs.LONG_LIST:
        problems[problem.key] = problem
    if len(problems) == wanted:
      break
  return {"actions": designs.LONG_LIST, **_evaluate(run.model, list(problems.values()))}, None


_MEASUREMENTS: dict[str, Callable[[CellRun], Measurement]] = {
  "test": _measure_test,
  "validation": _measure_validation,
  "causes": _measure_causes,
  "frames": _measure_frames,
  "curve": _measure_curve,
  "embeddings": _measure_embeddings,
  "edits": _measure_edits,
  "guidance": _measure_guidance,
  "larger": _measure_larger,
  "longer": _measure_longer,
}


def find_example(study: Study) -> None:
  """Stores a problem that CoT gets wrong and MVoT gets right (Figure 10), once both are done."""
  cells = [Cell(EXAMPLE_TASK, variant, 0) for variant in ("cot", "mvot")]
  if study.read(EXAMPLE_TASK, "example") or not all(study.read(cell, "test") for cell in cells):
    return
  cot, mvot = (CellRun(study, cell) for cell in cells)
  if not all(store.holds_model(run.folder / _MODEL) for run in (cot, mvot)):
    return
  cot_errors, mvot_errors = _wrong_ids(cot), _wrong_ids(mvot)
  problems = [problem for problem in mvot.test_problems if problem.id in cot_errors - mvot_errors]
  if not problems:
    return
  problem = min(problems, key=lambda problem: abs(len(problem.executed) - _SHOWN_STEPS))
  true = analyses.true_chain(cot.model.processor.task, problem)
  record = {"id": problem.id, "true": true, "cot": cot.model.solve(problem).ending}
  del cot  # Two 7B models may not fit in memory.
  study.write(EXAMPLE_TASK, "example", record, mvot.model.solve(problem).filmstrip())


def _wrong_ids(run: CellRun) -> set[str]:
  """Returns the ids of the test problems whose stored answer is wrong."""
  predicted = run.study.read(run.cell, "test")["predicted"].split()
  return {
    p.id for p, answer in zip(run.test_problems, predicted, strict=True) if answer != p.answer
  }
