"""`mvot run`: generates, trains, evaluates and reports."""

import dataclasses
import functools
import gc
from collections.abc import Sequence
from typing import Any

from etils import epath

from mvot_jax.api import Model, load
from mvot_jax.backbones.base import ModelFiles
from mvot_jax.data.source import Source
from mvot_jax.environments.registry import TASK_HELP
from mvot_jax.experiments import evaluate
from mvot_jax.experiments.model_flags import decoding_mesh, on_mesh
from mvot_jax.experiments.training_data import run_folder
from mvot_jax.experiments.training_flags import TrainingFlags
from mvot_jax.experiments.training_setup import Setup, set_up
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import exclusive
from mvot_jax.options import option
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.scoring import unseen
from mvot_jax.scoring.scorers import try_scorer
from mvot_jax.training.new_model import grid_sizes
from mvot_jax.training.trainer import MODEL


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunJob(TrainingFlags, evaluate.ScorerFlag):
  MAIN_FLAGS = (*TrainingFlags.MAIN_FLAGS, "test_count")

  task: str = option("", f"{TASK_HELP}. By default frozenlake.")
  out: Location = option("", "The run's folder. By default runs/TASK.")
  test_count: int = option(600, "The most test problems to evaluate on.", at_least=1)


def run(job: RunJob) -> dict[str, Any]:
  """Trains and evaluates, and returns what metrics.json holds."""
  job.connect()
  job.read_scorer()  # Before training, not after it.
  setup = set_up(job, default_task="frozenlake")
  sources = setup.source.parts
  for source in sources:
    _check_before_training(job, setup, source)
  with exclusive(out := run_folder(job, (x.name for x in sources))):
    if not (out / MODEL).exists():
      evaluate.check_free(out)  # Before training, not after it.
    setup.train(out, functools.partial(_try_scorer, job, sources))
    config = setup.config
    del setup
    gc.collect()  # Frees the base model's memory for the trained one.
    mesh = decoding_mesh(job.mesh or "", ModelFiles(out / MODEL))
    options = {"mesh": mesh, "quantize": config.tuning.quantize, **job.replacements()}
    model = load(out / MODEL, config.tuning.weights_dtype, **options)
    model = on_mesh(model, config.loop.mesh)
    if len(sources) == 1:
      return _evaluate(job, model, sources[0], out)
    return evaluate.summarize_into(out, model, _evaluate_parts(job, model, sources, out))


def _evaluate(job: RunJob, model: Model, source: Source, folder: epath.Path) -> dict[str, Any]:
  chosen = unseen.select(source.tests(job.test_count), model.data_record)
  own, frames = model.with_task(source.task), source.art
  return evaluate.evaluate_into(
    folder, own, chosen, frames, DecodeConfig(), job.scorer, data=job.data or source.name
  )


def _evaluate_parts(
  job: RunJob, model: Model, sources: Sequence[Source], out: epath.Path
) -> dict[str, dict[str, Any]]:
  """Scores each part of a mixture. In a run that an earlier release began, all tests may leak."""
  scores, refusals = {}, []
  for source in sources:
    try:
      scores[source.name] = _evaluate(job, model, source, out / source.name)
    except unseen.NoneLeftError as error:
      refusals.append(error)
      print(f"{source.name} has no score, because the model was trained on all of its tests.")
  if not scores:
    raise refusals[0]
  return scores


def _try_scorer(job: RunJob, sources: Sequence[Source], model: Model) -> None:
  if scorer := job.read_scorer():
    for source in sources:
      try_scorer(scorer, model.with_task(source.task), source.tests(job.test_count))


def _check_before_training(job: RunJob, setup: Setup, source: Source) -> None:
  if not (problems := source.tests(job.test_count if source.stored else 1)):
    where = job.data or job.task or source.name
    advice = "give more problems or a test file, or use mvot train"
    raise ValueError(f"{where}: no problem is in the test split; {advice}")
  if setup.base and (record := setup.base.data_record) and record.trained_on:
    unseen.select(source.tests(job.test_count), record)  # Raises if it was trained on them all.
  if not source.stored:
    return
  sizes = set(grid_sizes(source.stored, setup.config.tiles.largest_size))
  takes_any = setup.base or setup.config.new_model.window or setup.image_tokenizer
  for problem in problems:
    if not takes_any and problem.size not in sizes:
      raise ValueError(
        f"test problem {problem.id} has size {problem.size}, and none in training has"
      )
    if source.art == "given":
      list(problem.frames)  # Reads their files.
