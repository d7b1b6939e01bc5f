"""`mvot evaluate`: free-running evaluation, with scores and a report."""

import dataclasses
import statistics
import sys
from collections.abc import Mapping
from typing import Any

from etils import epath

from mvot_jax.api import Model
from mvot_jax.checkpoints import store
from mvot_jax.data.problems import digest_contents, digest_problems
from mvot_jax.environments.formats import datasets
from mvot_jax.environments.formats.split_files import scored_split
from mvot_jax.experiments import launch_record
from mvot_jax.experiments.jobs import REQUIRED, to_path
from mvot_jax.experiments.model_flags import InferenceFlags, inference_settings, on_mesh
from mvot_jax.experiments.report.page import render_mixture, render_report
from mvot_jax.io import files, hosts, outputs, plugins
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import exclusive
from mvot_jax.options import option
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.scoring import metrics, unseen
from mvot_jax.scoring.evaluate import results_of
from mvot_jax.scoring.progress import Progress
from mvot_jax.scoring.scorers import try_scorer
from mvot_jax.splits import SplitRules
from mvot_jax.task import Task

_METRICS, _PREDICTIONS, _REPORT = _OUTPUTS = ("metrics.json", "predictions.jsonl", "report.html")
_SPLIT_RULES = "split_rules"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScorerFlag:
  scorer: str = option("", "Your own function of a problem and its trace, as file.py:name.")

  def read_scorer(self) -> Any:
    return _scorer(self.scorer)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateJob(InferenceFlags, ScorerFlag):
  MAIN_FLAGS = ("model", "data", "out", "task", "frames", "temperature", "seed", "mesh")

  data: Location = option(
    REQUIRED, "A dataset (its test split), VSP, VPRL, the authors' layout, JSON Lines or parquet."
  )
  out: Location = option(REQUIRED, "The folder for scores, predictions and the report.")
  frames: str = option("", "given, drawn or gymnasium. By default the model's kind.")
  test_count: int = option(0, "If above 0, only the first so many problems.", at_least=0)
  include_trained: bool = option(False, "Also score the problems that the model was trained on.")
  skip_broken: bool = option(False, "Count the rows that cannot be read, and go on.")


def evaluate(job: EvaluateJob) -> dict[str, Any]:
  """Evaluates free-running, and returns what metrics.json holds."""
  job.connect()
  with exclusive(out := to_path(job.out)):
    frames = job.frames or datasets.default_frames(job.data, job.index().get("frames"))
    chosen = _problems_to_score(job, frames, _split_rules(out))
    model = job.load_for(datasets.only_task(chosen.problems))
    frames = frames or chosen.problems[0].art
    model = on_mesh(model, job.mesh)
    scores = evaluate_into(
      out, model, chosen, frames, job.over(DecodeConfig()), job.scorer, job, job.data
    )
    launch_record.record(out, job)
  return scores


def _problems_to_score(job: EvaluateJob, frames: str | None, rules: SplitRules) -> unseen.Selection:
  task = job.task or store.only_task_name(job.index())
  problems = datasets.iter_problems(
    job.data, frames=frames, task=task, skip_broken=job.skip_broken, rules=rules
  )
  record = None if job.include_trained else store.read_data_record(job.index())
  streamed = datasets.interleaved_files(job.data, rules=rules)
  paths = streamed[scored_split(streamed)] if streamed else []
  chosen = unseen.select(problems, record, job.test_count, unseen.training_rows(paths, record))
  for flaw in chosen.broken:
    print(f"Skipped: {flaw}", file=sys.stderr)
  return chosen


def _split_rules(out: epath.Path) -> SplitRules:
  """Returns the rules to read the data by. An earlier release's results keep their own rows."""
  settings = outputs.recorded(out, "evaluate")
  if settings and _SPLIT_RULES not in settings and any((out / x).exists() for x in _OUTPUTS):
    return SplitRules.ORIGINAL
  return SplitRules.DISJOINT


def check_free(out: epath.Path) -> None:
  outputs.check_free(out, "evaluate", None, _OUTPUTS)


def evaluate_into(
  out: epath.Path,
  model: Model,
  chosen: unseen.Selection,
  frames: str,
  config: DecodeConfig,
  scorer: str = "",
  flags: InferenceFlags | None = None,
  data: Location = "",
) -> dict[str, Any]:
  problems = chosen.problems
  settings = {
    **inference_settings(model, config, flags),
    "data": digest_problems(problems),
    "frames": frames,
    outputs.CONTENTS: digest_contents(problems, frames),
  }
  code = [plugins.source_text(x) for x in (flags.replacements() if flags else {}).values() if x]
  progress = Progress(folder := out / f"unfinished-{outputs.digest(settings, *code)}")
  settings["scorer"] = scorer.rpartition(":")[2]  # The traces do not depend on it.
  settings.setdefault("replaced", None)
  if (rules := _split_rules(out)) != SplitRules.ORIGINAL:
    settings[_SPLIT_RULES] = int(rules)
  outputs.check_free(out, "evaluate", settings, _OUTPUTS)
  try_scorer(own_scorer := _scorer(scorer), model, problems)
  if folder.exists() and hosts.is_first():
    print(f"Going on from the traces in {folder}", flush=True)
  results = results_of(model, problems, config, progress, own_scorer)
  scores = {
    "task": model.task,
    "method": model.method,
    "priors": model.priors and list(model.priors),
    "frames": frames,
    "sampling": config.sampling(),
    **metrics.summarize(results),
    **unseen.summarize(model, results, chosen.left_out),
  }
  if chosen.broken:
    scores["skipped"] = len(chosen.broken)
  if not hosts.is_first():
    return scores
  outputs.claim(out, "evaluate", settings, _OUTPUTS)
  files.write_json_lines(out / _PREDICTIONS, map(_prediction, results))
  files.write_json(out / _METRICS, scores)
  # The task of a user's file is only the name of its format.
  task = problems[0].definition
  name = files.absolute(to_path(data)).name if data and not task.splits_by_hash() else model.task
  shown = {**scores, "task": name, "notes": unseen.in_words(scores)}
  (out / _REPORT).write_text(render_report(shown, results, model.history))
  progress.delete()
  _print_summary(scores, name, task)
  print(f"The report is {out / _REPORT}")
  return scores


def summarize_into(
  out: epath.Path, model: Model, by_task: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
  """The scores of a mixture, whose parts each have a folder of their own."""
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
    (out / _REPORT).write_text(render_mixture(scores, model.history))
    print(f"The mean of the {len(by_task)} accuracies is {scores['accuracy']:.1%}.")
    print(f"The report is {out / _REPORT}")
  return scores


def _scorer(name: str) -> Any:
  if name and not callable(scorer := plugins.resolve(name, "scorer")):
    raise ValueError(f"a scorer is a function, named as file.py:name; got {name!r}")
  return scorer if name else None


def _prediction(result: metrics.Result) -> dict[str, Any]:
  return {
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
    **({"plan": result.trace.plan, "status": result.trace.status} if result.trace.status else {}),
  }


def _print_summary(scores: Mapping[str, Any], name: str, task: Task) -> None:
  line = f"{name}, free-running, {metrics.accuracy_in_words(scores)}"
  if scores["v_acc"] is not None:
    line += (
      f", V-Acc {scores['v_acc']:.3f}, V-Red {scores['v_red']:.3f}, "
      f"V-Steps {scores['v_steps']:.2f}, V-Ratio {scores['v_ratio']:.3f}"
    )
  print(line, *unseen.in_words(scores), *task.describe_metrics(scores), sep="\n")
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
