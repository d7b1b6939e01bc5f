"""`mvot train`: trains a model, or resumes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from mvot_jax.data.corpus import Corpus
from mvot_jax.data.script import read_wording
from mvot_jax.data.sources import fresh_corpus, generated_corpus, stored_corpus
from mvot_jax.environments import datasets, paper
from mvot_jax.environments.protocol import Problem, Task
from mvot_jax.environments.tasks import get_task
from mvot_jax.experiments import presets
from mvot_jax.experiments.arguments import REQUIRED, Arguments, read_sizes
from mvot_jax.experiments.model_flags import ModelFlags
from mvot_jax.options import option
from mvot_jax.reasoner import Model
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.trainer import MODEL, train
from mvot_jax.weights import store

_NEW_MODEL_FLAGS = (
  "width",
  "layers",
  "heads",
  "max_codes",
  "lossy_codes",
  "largest_size",
  "end_rows",
)
_NEW_ADAPTER_FLAGS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "train_head")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataFlags(ModelFlags):
  preset: str = option("", "small, anole-7b (the default for Chameleon) or anole-7b-released.")
  data: str = option("", "Our dataset or the authors' layout. By default, generated problems.")
  frames: str = option("", "given (the pictures on disk, the default if there are any) or drawn.")
  sizes: str = option("", "Grid sizes of generated problems, such as 3,4. By default the paper's.")
  broad_share: float = option(0.3, "Share of fresh problems with long lists and odd layouts.")
  broad_answers: str = option(
    "", "How often each answer, A first, is among those: such as 2,3,1,4."
  )
  hold_out: str = option("", "Data whose problems must never occur in training.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(DataFlags):
  out: str = option(REQUIRED, "The run's folder.")


@dataclasses.dataclass(frozen=True)
class Job:
  corpus: Corpus
  config: TrainConfig
  base: Model | None
  test: Sequence[Problem] | None  # None for generated problems.


def main(argv: Sequence[str]) -> None:
  arguments = Arguments("train", argv, Flags, TrainConfig)
  flags = arguments.over(Flags())
  job, out = read_job(flags, arguments), epath.Path(flags.out).expanduser()
  train(job.corpus, job.config, out, job.base)
  print(f"The model is in {out / MODEL}")


def read_job(flags: DataFlags, arguments: Arguments, default_task: str = "") -> Job:
  flags.connect()
  if flags.preset not in ("", "small"):
    presets.for_chameleon(flags.preset)  # A misspelt name must not start a download.
    flags = dataclasses.replace(flags, model=flags.model or presets.ANOLE)
  name = get_task(flags.task).NAME if flags.task else None
  index = flags.index()
  name = name or index.get("task")
  frames = flags.frames or index.get("frames")
  splits = datasets.read_splits(flags.data, frames=frames, task=name) if flags.data else {}
  task = get_task(name or datasets.only_task(_all(splits)) or default_task)
  config = _read_config(flags, arguments, task, index)
  corpus = _read_corpus(flags, task, splits, frames, config)
  base = flags.load(config.weights_dtype(), config.mesh_spec()) if flags.model else None
  if (
    base
    and base._lora
    and (ignored := [flag for flag in _NEW_ADAPTER_FLAGS if arguments.has(flag)])
  ):
    raise ValueError(f"--{ignored[0]} is for a new adapter; this model has one")
  wording = base._codec.script.wording if base and base.task else task.WORDING
  if flags.wording:
    wording = read_wording(epath.Path(flags.wording).expanduser(), wording)
  return Job(dataclasses.replace(corpus, wording=wording), config, base, splits.get("test"))


def _read_config(
  flags: DataFlags, arguments: Arguments, task: Task, index: Mapping[str, Any]
) -> TrainConfig:
  is_chameleon, own = bool(flags.model) and not store.is_small(index), store.read_method(index)
  fixed = _NEW_MODEL_FLAGS if is_chameleon else (*_NEW_MODEL_FLAGS, "number_steps")
  if flags.model and (ignored := [flag for flag in fixed if arguments.has(flag)]):
    raise ValueError(f"--{ignored[0]} is for a new model; --model brings its own")
  if is_chameleon:
    preset = presets.for_chameleon(flags.preset or "anole-7b")
  else:
    preset = presets.for_small(task.NAME, has_data=bool(flags.data))
  config = arguments.over(dataclasses.replace(preset, method=own.name, context=own.context))
  if not is_chameleon:
    if flags.preset not in ("", "small") or flags.adapter or not config.full_finetune:
      raise ValueError("adapters and the anole presets need Chameleon weights as --model")
    if config.method == "interleaved" and not arguments.has("hide_frames"):
      config = dataclasses.replace(config, hide_frames=presets.HIDDEN_FRAMES)
  if config.tokens and (arguments.has("steps") or arguments.has("epochs")):
    raise ValueError("--tokens is a budget of its own; leave out --steps and --epochs")
  return dataclasses.replace(config, epochs=0.0) if arguments.has("steps") else config


def _read_corpus(
  flags: DataFlags,
  task: Task,
  splits: Mapping[str, Sequence[Problem]],
  frames: str | None,
  config: TrainConfig,
) -> Corpus:
  held_out = []
  if flags.hold_out:
    held_out = _all(datasets.read_splits(flags.hold_out, frames="drawn", task=task.NAME))
  if flags.data:
    if flags.sizes:
      raise ValueError("--sizes is for generated problems; --data brings its own sizes")
    frames = frames or datasets.default_frames(_all(splits))
    return stored_corpus(task, splits, frames, held_out)
  if frames not in (None, "drawn"):
    raise ValueError(f"generated problems have drawn frames; for {frames!r} ones, give --data")
  sizes = read_sizes(flags.sizes)
  if config.epochs or not config.sample_branches:
    count = sum(paper.STATISTICS[task.NAME].by_size["train"])
    return generated_corpus(task, count, config.seed, sizes, held_out)
  return fresh_corpus(
    task, config.seed, sizes, flags.broad_share, held_out, _read_answers(flags.broad_answers, task)
  )


def _read_answers(text: str, task: Task) -> dict[str, float] | None:
  parts, letters = text.replace(",", " ").split(), task.STEERED_ANSWERS
  if not parts:
    return None
  if len(parts) != len(letters) or not all(part.isdecimal() and int(part) for part in parts):
    wanted = f"{len(letters)} positive whole numbers" if letters else "no weights"
    raise ValueError(f"broad_answers takes {wanted} for {task.NAME}; got {text!r}")
  return dict(zip(letters, map(float, parts), strict=True))


def _all(splits: Mapping[str, Sequence[Problem]]) -> list[Problem]:
  return [problem for split in splits.values() for problem in split]
