"""`mvot evaluate`: free-running evaluation, with scores and a report."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from mvot_jax import hosts, outputs
from mvot_jax.api import Model
from mvot_jax.environments import datasets, files
from mvot_jax.environments.protocol import Problem
from mvot_jax.experiments import launch_record
from mvot_jax.experiments.jobs import REQUIRED, Location, to_path
from mvot_jax.experiments.model_flags import InferenceFlags, inference_settings
from mvot_jax.experiments.report.page import render_report
from mvot_jax.folder_lock import exclusive
from mvot_jax.options import option
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.scoring import evaluate as evaluation
from mvot_jax.scoring import metrics
from mvot_jax.scoring.progress import Progress

_METRICS, _PREDICTIONS, _REPORT = _OUTPUTS = ("metrics.json", "predictions.jsonl", "report.html")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateJob(InferenceFlags):
  MAIN_FLAGS = ("model", "data", "out", "task", "frames", "temperature", "seed", "mesh")

  data: Location = option(
    REQUIRED, "A dataset (its test split), the authors' layout or JSON Lines."
  )
  out: Location = option(REQUIRED, "The folder for scores, predictions and the report.")
  frames: str = option("", "given or drawn. By default the kind that the model was trained on.")


def evaluate(job: EvaluateJob) -> dict[str, Any]:
  """Evaluates free-running, and returns what metrics.json holds."""
  job.connect()
  with exclusive(out := to_path(job.out)):
    frames = job.frames or job.index().get("frames")
    problems = datasets.read_problems(job.data, frames=frames, task=job.named_task())
    model = job.load_for(datasets.only_task(problems) or "")
    frames = frames or datasets.default_frames(problems)
    scores = evaluate_into(out, model, problems, frames, job.mesh, job.over(DecodeConfig()))
    launch_record.record(out, job)
  return scores


def check_free(out: epath.Path) -> None:
  outputs.check_free(out, "evaluate", None, _OUTPUTS)


def evaluate_into(
  out: epath.Path,
  model: Model,
  problems: Sequence[Problem],
  frames: str,
  mesh: str,
  config: DecodeConfig,
) -> dict[str, Any]:
  settings = {
    **inference_settings(model, config),
    "data": outputs.digest_problems(problems),
    "frames": frames,
    outputs.CONTENTS: outputs.digest_contents(problems, frames),
  }
  outputs.check_free(out, "evaluate", settings, _OUTPUTS)
  progress = Progress(folder := out / f"unfinished-{outputs.digest(settings)}")
  if folder.exists() and hosts.is_first():
    print(f"Going on from the traces in {folder}", flush=True)
  results = evaluation.evaluate(model, problems, config, mesh, progress)
  scores = {
    "task": model.task,
    "method": model.method,
    "frames": frames,
    "sampling": config.sampling(),
    **metrics.summarize(results),
  }
  if not hosts.is_first():
    return scores
  outputs.claim(out, "evaluate", settings, _OUTPUTS)
  files.write_json_lines(out / _PREDICTIONS, map(_prediction, results))
  files.write_json(out / _METRICS, scores)
  (out / _REPORT).write_text(render_report(scores, results, model.history))
  progress.delete()
  _print_summary(scores)
  print(f"The report is {out / _REPORT}")
  return scores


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
  }


def _print_summary(scores: Mapping[str, Any]) -> None:
  line = f"{scores['task']}, free-running, {metrics.accuracy_in_words(scores)}"
  if scores["v_acc"] is not None:
    line += (
      f", V-Acc {scores['v_acc']:.3f}, V-Red {scores['v_red']:.3f}, "
      f"V-Steps {scores['v_steps']:.2f}, V-Ratio {scores['v_ratio']:.3f}"
    )
  print(line)
  print(f"Always giving the commonest answer scores {scores['majority_class_accuracy']:.1%}.")
  if scores["doubtful"]:
    print(f"In {scores['doubtful']} traces the steps leave the given list; see {_PREDICTIONS}.")
  if scores["refused"]:
    print(
      f"{scores['refused']} pictures or prompts were unlike the training data, and count as wrong."
    )
