"""`mvot run`: generates, trains, evaluates and reports."""

import dataclasses
import gc
from collections.abc import Sequence

from etils import epath

from mvot_jax.decoding.config import DecodeConfig
from mvot_jax.environments import sampling
from mvot_jax.environments.tasks import get_task
from mvot_jax.experiments import evaluate
from mvot_jax.experiments.arguments import Arguments, read_sizes
from mvot_jax.experiments.train import DataFlags, read_job
from mvot_jax.options import check_bounds, option
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.trainer import MODEL, train
from mvot_jax.weights import store


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(DataFlags):
  task: str = option("", "maze, minibehavior or frozenlake (the default, without --data).")
  out: str = option("", "The run's folder. By default runs/TASK.")
  test_count: int = option(600, "The most test problems to evaluate on.", at_least=1)


def main(argv: Sequence[str]) -> None:
  arguments = Arguments("run", argv, Flags, TrainConfig)
  flags = arguments.over(Flags())
  check_bounds(flags)
  job = read_job(flags, arguments, default_task="frozenlake")
  out = epath.Path(flags.out or f"runs/{job.corpus.task}").expanduser()
  problems = job.test
  if problems is None:
    task, sizes = get_task(job.corpus.task), read_sizes(flags.sizes)
    problems = sampling.draw_split(
      task, "test", flags.test_count, job.config.seed, sizes, at_most=True
    )
  if not (problems := sampling.spread(problems, flags.test_count)):
    raise ValueError(f"{flags.data}: no problem is in the test split; give more problems")
  if not (out / MODEL).exists():
    evaluate.check_free(out)  # Before training, not after it.
  train(job.corpus, job.config, out, job.base)
  frames, config = job.corpus.frames, job.config
  del job
  gc.collect()  # Frees the base model's memory for the trained one.
  mesh = config.mesh if arguments.has("mesh") else ""
  model = store.load(out / MODEL, config.weights_dtype(), mesh=mesh)
  evaluate.evaluate_into(out, model, problems, frames, config.mesh, DecodeConfig())
