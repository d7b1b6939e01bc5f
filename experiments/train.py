"""`mvot train`: trains a model, or resumes."""

import dataclasses
from collections.abc import Sequence

from etils import epath

from mvot_jax.data.corpus import Corpus
from mvot_jax.data.sources import fresh_corpus, stored_corpus
from mvot_jax.environments import datasets
from mvot_jax.environments.protocol import Problem
from mvot_jax.environments.tasks import get_task
from mvot_jax.experiments.arguments import REQUIRED, Arguments, read_sizes
from mvot_jax.experiments.presets import preset
from mvot_jax.options import option
from mvot_jax.reasoner import Model
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.trainer import train
from mvot_jax.weights import store

_NEW_MODEL_FLAGS = ("width", "layers", "heads", "max_codes", "end_rows", "number_steps")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataFlags:
  task: str = option("", "maze, minibehavior or frozenlake. By default that of --data.")
  data: str = option("", "Our dataset or the authors' layout. By default, fresh problems.")
  frames: str = option("", "given (the pictures on disk, the default if there are any) or drawn.")
  model: str = option("", "A model to train further. By default a new one.")
  sizes: str = option("", "Grid sizes of fresh problems, such as 3,4. By default the paper's.")
  broad_share: float = option(0.3, "Share of fresh problems with long lists and odd layouts.")
  hold_out: str = option("", "Data whose problems must never occur in training.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(DataFlags):
  out: str = option(REQUIRED, "The run's folder.")


@dataclasses.dataclass(frozen=True)
class Job:
  corpus: Corpus
  config: TrainConfig
  base: Model | None
  test: Sequence[Problem] | None  # None for fresh problems.


def main(argv: Sequence[str]) -> None:
  arguments = Arguments("train", argv, Flags, TrainConfig)
  flags = arguments.over(Flags())
  job, out = read_job(flags, arguments), epath.Path(flags.out).expanduser()
  train(job.corpus, job.config, out, job.base)
  print(f"The model is in {out / 'model'}")


def read_job(flags: DataFlags, arguments: Arguments, default_task: str = "") -> Job:
  base = store.load(flags.model) if flags.model else None
  name = get_task(flags.task).NAME if flags.task else base.task if base else None
  frames = flags.frames or (base.frames if base else None)
  splits = datasets.read_splits(flags.data, frames=frames, task=name) if flags.data else {}
  problems = [problem for split in splits.values() for problem in split]
  names = {name} if name else {problem.task for problem in problems} or {default_task}
  if len(names) > 1 or not (name := names.pop()):
    raise ValueError("say which task to train on, with --task")
  task = get_task(name)
  config = arguments.over(preset(task.NAME, has_data=bool(flags.data)))
  if base and (ignored := [flag for flag in _NEW_MODEL_FLAGS if arguments.has(flag)]):
    raise ValueError(f"--{ignored[0]} is for a new model; --model brings its own")
  held = datasets.read_splits(flags.hold_out, frames="drawn", task=name) if flags.hold_out else {}
  held_out = [problem for split in held.values() for problem in split]
  if not flags.data:
    if frames not in (None, "drawn"):
      raise ValueError(f"fresh problems have drawn frames; for {frames!r} ones, give --data")
    corpus = fresh_corpus(task, config.seed, read_sizes(flags.sizes), flags.broad_share, held_out)
    return Job(corpus, config, base, None)
  if flags.sizes:
    raise ValueError("--sizes is for fresh problems; --data brings its own sizes")
  frames = frames or ("given" if problems[0].drawn_frames else "drawn")
  return Job(stored_corpus(task, splits, frames, held_out), config, base, splits["test"])
