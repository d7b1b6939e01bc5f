"""`mvot run`: generates, trains, evaluates and reports."""

import dataclasses
import gc
from collections.abc import Sequence
from typing import Any

from mvot_jax.api import load
from mvot_jax.environments import sampling
from mvot_jax.environments.protocol import Problem
from mvot_jax.environments.tasks import TASKS, get_task
from mvot_jax.experiments import evaluate
from mvot_jax.experiments.jobs import Location, read_numbers, to_path
from mvot_jax.experiments.training_setup import Setup, TrainingFlags, set_up
from mvot_jax.folder_lock import exclusive
from mvot_jax.options import option
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.training.small_model import grid_sizes
from mvot_jax.training.trainer import MODEL


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunJob(TrainingFlags, evaluate.ScorerFlag):
  MAIN_FLAGS = (*TrainingFlags.MAIN_FLAGS, "test_count")

  task: str = option("", f"{TASKS}. By default frozenlake.")
  out: Location = option("", "The run's folder. By default runs/TASK.")
  test_count: int = option(600, "The most test problems to evaluate on.", at_least=1)


def run(job: RunJob) -> dict[str, Any]:
  """Trains and evaluates, and returns what metrics.json holds."""
  job.connect()
  job.read_scorer()  # Before training, not after it.
  setup = set_up(job, default_task="frozenlake")
  problems = _test_problems(job, setup)
  with exclusive(out := to_path(job.out or f"runs/{setup.corpus.task}")):
    if not (out / MODEL).exists():
      evaluate.check_free(out)  # Before training, not after it.
    setup.train(out)
    frames, config = setup.corpus.frames, setup.config
    del setup
    gc.collect()  # Frees the base model's memory for the trained one.
    model = load(out / MODEL, config.weights_dtype(), mesh=job.mesh or "", **job.replacements())
    model = model.with_mesh(config.mesh) if config.mesh and not model.origin else model
    return evaluate.evaluate_into(out, model, problems, frames, DecodeConfig(), job.scorer)


def _test_problems(job: RunJob, setup: Setup) -> Sequence[Problem]:
  problems = setup.test
  if problems is None:
    task, sizes, seed = (
      get_task(setup.corpus.task),
      read_numbers(setup.job.sizes),
      setup.config.seed,
    )
    problems = sampling.draw_split(task, "test", job.test_count, seed, sizes, at_most=True)
    problems = [problem.with_frames(setup.corpus.frames) for problem in problems]
  if not problems:
    raise ValueError(f"{job.data or job.task}: no problem is in the test split; give more problems")
  problems = sampling.spread(problems, job.test_count)
  if setup.test is not None:
    _check_before_training(problems, setup)
  return problems


def _check_before_training(problems: Sequence[Problem], setup: Setup) -> None:
  assert not callable(setup.corpus.train)
  sizes = set(grid_sizes(setup.corpus.train, setup.config))
  for problem in problems:
    if setup.base is None and not setup.config.window and problem.size not in sizes:
      raise ValueError(
        f"test problem {problem.id} has size {problem.size}, and none in training has"
      )
    if setup.corpus.frames == "given":
      list(problem.frames)  # Reads their files.
