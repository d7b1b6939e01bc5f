"""`mvot evaluate` and `mvot solve`: a trained model reasons about a dataset, or one problem."""

import dataclasses
import hashlib
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from mvot_jax.api import Model
from mvot_jax.checkpoints import store
from mvot_jax.data.problems import digest_contents, digest_problems
from mvot_jax.environments.formats import datasets, sokoban_levels
from mvot_jax.environments.formats.split_files import scored_split
from mvot_jax.environments.registry import resolve_game_task, resolve_task
from mvot_jax.environments.sokoban import art as sokoban_art
from mvot_jax.episode import Frame, format_answer, size_name
from mvot_jax.errors import UnfamiliarPictureError
from mvot_jax.experiments import jobs
from mvot_jax.experiments.jobs import REQUIRED, Listed, to_path
from mvot_jax.experiments.model_flags import InferenceFlags, shard_small_model
from mvot_jax.imagining.strategies import Strategy, StrategyConfig, choose_strategy
from mvot_jax.io import files, hosts, image_files, outputs, plugins
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import lock_folder
from mvot_jax.options import option
from mvot_jax.sampling.checks import check_against_image, check_against_puzzle
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.trace import Step, Trace
from mvot_jax.scoring import metrics
from mvot_jax.scoring.evaluate import (
  Progress,
  Selection,
  describe_unseen,
  evaluate_problems,
  select_unseen,
  summarize_run,
  summarize_unseen,
  training_row_check,
)
from mvot_jax.scoring.metrics import try_scorer
from mvot_jax.scoring.search_metrics import describe_search
from mvot_jax.splits import SplitRules
from mvot_jax.task import Problem, Task
from mvot_jax.tokenizers import image_ops
from mvot_jax.training.provenance import StoredRun

_METRICS, _PREDICTIONS, _REPORT = EVALUATION_FILES = (
  "metrics.json",
  "predictions.jsonl",
  "report.html",
)
_STRATEGY_FLAGS = ("search", "goal", "votes", "closed_loop")
_TRACE_FORMAT_VERSION = 1
_TRACE_FILES = ("trace.png", "trace.gif", "trace.json", "read.png")
_FILMSTRIP, _ANIMATION, _RECORD, _AS_READ = _TRACE_FILES


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScorerFlag:
  """The `--scorer` flag, which `evaluate` and `run` share."""

  scorer: str = option("", "Your own function of a problem and its trace, as file.py:name.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateJob(InferenceFlags, ScorerFlag, StrategyConfig):
  """The flags of `mvot evaluate`."""

  MAIN_FLAGS = ("model", "data", "out", "task", "frames", "search", "temperature", "seed", "mesh")

  data: Location = option(
    REQUIRED, "A dataset (its test split), a benchmark, the authors' layout, JSON Lines or parquet."
  )
  out: Location = option(REQUIRED, "The folder for scores, predictions and the report.")
  frames: str = option("", "given, drawn or gymnasium. By default the model's kind.")
  test_count: int = option(0, "If above 0, only the first so many problems.", at_least=0)
  include_trained: bool = option(False, "Also score the problems that the model was trained on.")
  skip_broken: bool = option(False, "Count the rows that cannot be read, and go on.")
  closed_loop: bool = option(False, "A planner acts in the simulator, and sees each true frame.")


def evaluate(job: EvaluateJob) -> dict[str, Any]:
  """Evaluates a model, writes the results, and returns what metrics.json holds."""
  strategy = choose_strategy(job.search, job.votes, job.closed_loop)
  job.connect()
  out = to_path(job.out)
  with lock_folder(out):
    frames = job.frames or datasets.default_frames(job.data, job.read_index().get("frames"))
    rules = StoredRun.read(out, "evaluate", EVALUATION_FILES).split_rules
    selection = _select_problems(job, frames, rules)
    model = job.load_for_task(datasets.only_task(selection.problems))
    frames = frames or selection.problems[0].art
    model = shard_small_model(model, job.mesh)
    scores = evaluate_and_save(out, model, selection, frames, job.scorer, job.data, job, strategy)
    jobs.write_flag_file(out, job)
  return scores


def _select_problems(job: EvaluateJob, frames: str | None, rules: SplitRules) -> Selection:
  """Reads the problems to score, by default without those that the model was trained on."""
  task = job.task or store.only_task_name(job.read_index())
  problems = datasets.iter_problems(
    job.data, frames=frames, task=task, skip_broken=job.skip_broken, rules=rules
  )
  record = None if job.include_trained else store.read_data_record(job.read_index())
  streamed = datasets.interleaved_files(job.data, rules=rules)
  paths = streamed[scored_split(streamed)] if streamed else []
  selection = select_unseen(problems, record, job.test_count, training_row_check(paths, record))
  for flaw in selection.broken:
    print(f"Skipped: {flaw}", file=sys.stderr)
  return selection


def evaluate_and_save(
  out: epath.Path,
  model: Model,
  selection: Selection,
  frames: str,
  scorer_name: str,
  data: Location,
  flags: InferenceFlags | None = None,
  strategy: Strategy = Strategy(),
) -> dict[str, Any]:
  """Scores the selected problems, writes the results to `out`, and returns the metrics.

  An interrupted call continues from its finished traces. With no `flags`, sampling is the default.
  """
  from mvot_jax.experiments.report import page  # `mvot solve` needs no Matplotlib.

  problems = selection.problems
  config = flags.apply_to(DecodeConfig()) if flags else DecodeConfig()
  own_objects = flags.replacements() if flags else {}
  settings = {
    **_trace_settings(model, config, own_objects),
    **strategy.settings(),
    "data": digest_problems(problems),
    "frames": frames,
    outputs.CONTENTS: digest_contents(problems, frames),
  }
  code = [plugins.source_text(name) for name in own_objects.values() if name]
  unfinished = out / f"unfinished-{outputs.digest(settings, *code)}"
  progress = Progress(unfinished)
  settings["scorer"] = scorer_name.rpartition(":")[2]  # The traces do not depend on it.
  settings.setdefault("replaced", None)
  settings |= {name: None for name in _STRATEGY_FLAGS if name not in settings}
  settings |= StoredRun.read(out, "evaluate", EVALUATION_FILES).split_setting
  outputs.check_free(out, "evaluate", settings, EVALUATION_FILES)
  scorer = load_scorer(scorer_name)
  try_scorer(scorer, model, problems)
  if unfinished.exists():
    hosts.print_on_first(f"Going on from the traces in {unfinished}")
  results = evaluate_problems(model, problems, config, progress, scorer, strategy)
  scores = {
    "task": model.task,
    "method": model.method,
    "draw": model.draw,
    "priors": model.priors and list(model.priors),
    "frames": frames,
    "sampling": config.sampling(),
    **summarize_run(results, strategy, config),
    **summarize_unseen(model, results, selection.left_out),
  }
  if selection.broken:
    scores["skipped"] = len(selection.broken)
  if not hosts.is_first():
    return scores
  outputs.claim(out, "evaluate", settings, EVALUATION_FILES)
  files.write_json_lines(out / _PREDICTIONS, map(_prediction_record, results))
  files.write_json(out / _METRICS, scores)
  # The task of a user's file is only the name of its format, so the report takes the file's name.
  task = problems[0].definition
  name = (
    files.absolute_path(to_path(data)).name if data and not task.splits_by_hash() else model.task
  )
  notes = [strategy.describe()] if strategy.describe() else []
  notes += describe_search(scores["search"]) if scores.get("search") else []
  notes += describe_unseen(scores)
  shown = {**scores, "task": name, "notes": notes}
  (out / _REPORT).write_text(page.render_report(shown, results, model.history))
  progress.delete()
  _print_summary(scores, name, task, notes)
  print(f"The report is {out / _REPORT}")
  return scores


def _trace_settings(
  model: Model, config: DecodeConfig, own_objects: Mapping[str, str | None]
) -> dict[str, Any]:
  """Returns everything that decides a trace, other than its problem."""
  settings: dict[str, Any] = {
    "model": model.fingerprint,
    "wording": outputs.digest(model.processor.task.words_to_json()),
    "sampling": config.sampling(),
  }
  replaced = {kind: name.rpartition(":")[2] for kind, name in own_objects.items() if name}
  if replaced:  # Folders are named by a digest of the settings, which an empty entry would change.
    settings["replaced"] = replaced
  return settings


def save_mixture_summary(
  out: epath.Path, model: Model, by_task: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
  """Writes and returns the metrics of a mixture, given those of its parts."""
  from mvot_jax.experiments.report import page

  scores = {
    "format_version": metrics.FORMAT_VERSION,
    "method": model.method,
    "priors": model.priors and list(model.priors),
    "count": sum(each["count"] for each in by_task.values()),
    "accuracy": statistics.fmean(each["accuracy"] for each in by_task.values()),
    "by_task": by_task,
  }
  if hosts.is_first():
    files.write_json(out / _METRICS, scores)
    (out / _REPORT).write_text(page.render_mixture(scores, model.history))
    print(f"The mean of the {len(by_task)} accuracies is {scores['accuracy']:.1%}.")
    print(f"The report is {out / _REPORT}")
  return scores


def load_scorer(name: str) -> Any:
  """Returns the user's scoring function that `file.py:name` names, or None for no name."""
  if not name:
    return None
  scorer = plugins.resolve(name, "scorer")
  if not callable(scorer):
    raise ValueError(f"a scorer is a function, named as file.py:name; got {name!r}")
  return scorer


def _prediction_record(result: metrics.Result) -> dict[str, Any]:
  """Returns a result's line of predictions.jsonl."""
  record = {
    "id": result.problem.id,
    "answer": result.problem.answer,
    "predicted": result.trace.answer,
    "size": result.problem.size,
    "steps": [step.text for step in result.trace.steps],
    "ending": result.trace.ending,
    "first_wrong_frame": result.first_wrong_frame,
    "refusal": result.refusal,
    "doubts": result.trace.doubts,
    "scores": result.scores,
  }
  if result.trace.status:
    record |= {"plan": result.trace.plan, "status": result.trace.status}
  if result.trace.nodes:
    record["nodes"] = result.trace.nodes
  return record


def _print_summary(scores: Mapping[str, Any], name: str, task: Task, notes: Sequence[str]) -> None:
  line = f"{name}, {scores['mode']}, {metrics.describe_accuracy(scores)}"
  if scores["v_acc"] is not None:
    line += (
      f", V-Acc {scores['v_acc']:.3f}, V-Red {scores['v_red']:.3f}, "
      f"V-Steps {scores['v_steps']:.2f}, V-Ratio {scores['v_ratio']:.3f}"
    )
  print(line, *notes, *task.describe_metrics(scores), sep="\n")
  # A task's own scores are among the metrics already.
  means = {key: x for key, x in scores["scores"].items() if key != "correct" and key not in scores}
  if means:
    print(f"The means: {', '.join(f'{key} {mean:.4g}' for key, mean in means.items())}.")
  if scores["doubtful"]:
    print(f"In {scores['doubtful']} traces the steps leave the given list; see {_PREDICTIONS}.")
  if scores["refused"]:
    print(
      f"{scores['refused']} pictures or prompts were unlike the training data or too long, and "
      "count as wrong."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SolveJob(InferenceFlags, StrategyConfig):
  """The flags of `mvot solve`."""

  MAIN_FLAGS = (
    "model",
    "image",
    "actions",
    "start",
    "search",
    "out",
    "task",
    "temperature",
    "seed",
  )

  image: Location = option(
    "", "A picture of the first state, or a Sokoban level as text. By default, --seed draws one."
  )
  actions: Listed = option("", "Such as right,up, for --image; or a prompt. A planner takes none.")
  mission: str = option("", "With --image, if each problem of the task has one: get a blue key.")
  start: Listed = option(
    "", "In others' art, the marker to start from: red, 0,2 (its cell) or top."
  )
  goal: str = option("", "For --search on your own list task: the answer that ends it at a goal.")
  out: Location = option("", "The folder for the trace. By default a new one under runs/.")


def solve(job: SolveJob) -> Trace:
  """Solves one problem, prints each step, and saves and returns the trace.

  It raises after saving if the trace has no answer, or fails a check.
  """
  task, strategy = job.named_task(), choose_strategy(job.search, job.votes, goal=job.goal)
  if job.search and job.actions:
    raise ValueError("--search finds the moves itself; leave out --actions")
  if job.search:
    paths = [str(job.image)] if job.image else []
  else:
    paths = task.image_paths(str(job.image), str(job.actions or ""))
  images = [_read_image(to_path(path)) for path in paths]
  job.connect()
  model = job.load_for_task(task)
  task = model.processor.task
  if job.mission and not (images and task.wording.needs_mission):
    raise ValueError("--mission goes with --image, for a task whose problems each have a mission")
  start = str(job.start)
  if start and not images:
    raise ValueError("--start goes with --image")
  problem = None
  if images or job.actions:
    actions, mission = [] if job.search else task.read_actions(str(job.actions)), job.mission
  else:
    problem = _generate_problem(job, model)
    images, actions = [problem.frames[0]], list(problem.actions)
    mission = problem.mission if task.wording.needs_mission else ""
    if job.search and actions:  # Only its picture is used, so its list and its answer mean nothing.
      problem, actions = None, []
    else:
      hosts.print_on_first("\n".join(_describe_problem(problem, mission)))
  config = job.apply_to(DecodeConfig())
  settings = {
    **_trace_settings(model, config, job.replacements()),
    "image": hashlib.sha256(b"".join(image.tobytes() for image in images)).hexdigest()[:16],
    "actions": actions,
    **strategy.settings(),
  }
  if mission:
    settings["mission"] = mission
  if start:
    settings["start"] = start
  out = to_path(job.out or f"runs/solve-{outputs.digest(settings)[:8]}")
  settings |= {name: None for name in _STRATEGY_FLAGS if name not in settings}
  with lock_folder(out):
    outputs.check_free(out, "solve", settings, _TRACE_FILES)
    shown = images[0] if len(images) == 1 else images
    try:
      trace = _solve_picture(model, strategy, config, shown, actions, mission=mission, start=start)
    except UnfamiliarPictureError as error:
      raise ValueError(f"{job.image or 'the drawn problem'}: {error}") from error
    if problem:
      trace = check_against_puzzle(trace, problem)
    if not hosts.is_first():
      return trace
    outputs.claim(out, "solve", settings, _TRACE_FILES)
    trace.save(out / _FILMSTRIP)
    trace.save(out / _ANIMATION)
    if trace.as_read is not None:
      (out / _AS_READ).write_bytes(image_files.png_bytes(_side_by_side(images[0], trace.as_read)))
      print(f"Check what was read from the picture in {out / _AS_READ}")
    files.write_json(out / _RECORD, {"format_version": _TRACE_FORMAT_VERSION, **trace.record()})
    jobs.write_flag_file(out, job)
  _print_answer(trace, task, out)
  return trace


def _read_image(path: epath.Path) -> Frame:
  """Reads a picture, or draws the Sokoban level in a text file."""
  if sokoban_levels.holds_levels(path):
    return sokoban_art.render(sokoban_levels.read_only_level(path))
  return image_files.read_picture(path)


def _solve_picture(
  model: Model,
  strategy: Strategy,
  config: DecodeConfig,
  image: Any,
  actions: Sequence[str],
  **prompting: Any,
) -> Trace:
  """Returns the checked trace of a picture, and prints its steps as soon as they are known."""
  if not strategy.settings():
    options = {"on_step": _print_step, "check": False, **prompting, **vars(config)}
    return model.solve_picture(image, actions, **options)
  ((_, trace),) = strategy.run(model, (), [model.prompt(image, actions, **prompting)], config)
  for step in trace.steps:
    _print_step(step)
  if trace.nodes:
    hosts.print_on_first(f"The search drew {trace.nodes:,} frames.")
    return trace
  return check_against_image(trace, model.processor, model.frames)


def _side_by_side(given: Frame, read: Frame) -> Frame:
  """Returns a given picture with what was read from it, at the same height."""
  gap = image_ops.white_image((len(read), len(read) // 20))
  return np.hstack([image_ops.letterbox(given, read.shape[:2]), gap, read])


def _print_answer(trace: Trace, task: Task, out: epath.Path) -> None:
  """Prints how a trace ended, or raises if it has no answer that can be trusted."""
  task_ending = task.ending_text(len(trace.steps), trace.answer or "")
  if trace.ending.strip() not in ("", format_answer(trace.answer), task_ending):
    print(trace.ending)
  print(f"The trace is {out / _FILMSTRIP}")
  if trace.answer is None:
    causes = ["the search found no plan" if trace.nodes else task.unanswered, *trace.doubts]
    raise ValueError("; and ".join(causes))
  if trace.doubts:
    raise ValueError(f"no answer can be trusted, since {'; and '.join(trace.doubts)}")
  if trace.status and not trace.replayed:
    print("The plan was not replayed, since the cells of this picture's art cannot be read.")
  if trace.status == "planned":
    print(f"The plan is {', '.join(trace.plan or ()) or 'to make no move'}.")
  else:
    print(f"The answer is {trace.answer}.")


def _describe_problem(problem: Problem, mission: str) -> Iterator[str]:
  """Yields the lines that present a generated problem."""
  if problem.definition.wording.actions:
    listed = f": {', '.join(problem.actions)}" if problem.actions else ""
    yield f"A {size_name(problem.size or 1)} {problem.task} problem{listed}"
  else:
    yield f"A {problem.task} problem: {' '.join(problem.actions)}"
  if mission:
    yield f"Its mission: {mission}"
  yield f"Its true answer, which the model is not shown: {problem.answer}"


def _print_step(step: Step) -> None:
  hosts.print_on_first(f"{step.text} {step.caption}".strip())


def _generate_problem(job: SolveJob, model: Model) -> Problem:
  """Generates a problem of the test split, of a size that the model knows."""
  if model.frames == "given":
    raise ValueError("this model was trained on given pictures, so it needs --image and --actions")
  # A model from before version 0.3 needs the original rules, since the current rules may refuse its
  # environment.
  rules = SplitRules.DISJOINT if model.data_record else SplitRules.ORIGINAL
  task = resolve_game_task(resolve_task(job.task or model.task).under(rules))
  sizes = model.processor.images.sizes if task.has_grid_sizes and len(model.tasks) == 1 else ()
  return task.generate_example(job.seed, sizes).with_frames(model.frames)
