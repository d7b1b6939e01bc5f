"""From the flags of `train` and `run` to a corpus, a config and a base model."""

import dataclasses
import functools
import typing
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from etils import epath

from mvot_jax import hosts
from mvot_jax.api import Model
from mvot_jax.data.corpus import Corpus
from mvot_jax.data.sources import (
  fresh_corpus,
  generated_corpus,
  in_art,
  stored_corpus,
  with_random_walks,
)
from mvot_jax.environments import datasets, paper, plugins, recorded
from mvot_jax.environments.protocol import Problem, Task
from mvot_jax.environments.tasks import get_task, get_text, is_planning, task_name
from mvot_jax.experiments import launch_record, presets, reinforcement
from mvot_jax.experiments.jobs import Listed, Location, overrides, read_list, read_numbers, to_path
from mvot_jax.experiments.model_flags import ModelFlags
from mvot_jax.options import option
from mvot_jax.sequences import methods
from mvot_jax.sequences.template import read_wording
from mvot_jax.training import rewards, runs
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.grpo import GRPOConfig
from mvot_jax.weights import store

if typing.TYPE_CHECKING:
  TrainOverrides = TrainConfig
  GRPOOverrides = GRPOConfig
else:
  TrainOverrides = overrides(TrainConfig)
  GRPOOverrides = overrides(GRPOConfig)

_OF_A_NEW_MODEL = (
  "width",
  "layers",
  "heads",
  "max_codes",
  "lossy_codes",
  "largest_size",
  "end_rows",
  "window",
)
_OF_A_NEW_ADAPTER = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "train_head")
_USUAL_REWARD = "correct"
_GENERATED_PROBLEMS = 5000  # For epochs of a task that the paper lacks.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingFlags(ModelFlags, GRPOOverrides, TrainOverrides):
  """A training setting that is None takes the preset's value."""

  MAIN_FLAGS: ClassVar[Sequence[str]] = (
    *("task", "out", "data", "method", "preset", "model", "steps", "seed", "sizes", "frames"),
    *("batch_size", "learning_rate", "mesh", "log_every", "save_every"),
  )

  preset: str = option("", "small, anole-7b (the default for Chameleon) or anole-7b-released.")
  data: Location = option("", "A dataset, the authors' layout or JSON Lines. Else fresh problems.")
  frames: str = option("", "given (the pictures on disk, the default if there are any) or drawn.")
  sizes: Listed = option(
    "", "Grid sizes of generated problems, such as 3,4; for mathworld, depths."
  )
  broad_share: float | None = option(None, "Share of fresh problems that are long or odd (0.3).")
  broad_answers: Listed = option("", "How often each answer is among those, A first: 2,3,1,4.")
  unusual_share: float = option(
    0.0, "Share that step back in a maze, or handle the printer anywhere.", at_least=0
  )
  hold_out: Location = option("", "Data or benchmarks, with commas, that training must not meet.")
  art: str = option("", "gymnasium draws lakes as the installed Gymnasium does. By default, ours.")
  random_walks: bool = option(
    False, "Teach a planner legal moves at random, and no solver's plans."
  )

  objective: str = option("supervised", "supervised, or grpo: reinforcement learning from --model.")
  reward: str = option("", "For grpo: correct (the default), progress, or yours as file.py:name.")

  def replacements(self) -> dict[str, Any]:
    """A built-in method is what the model is to learn, not something that it needs to open."""
    return {kind: name for kind, name in super().replacements().items() if ":" in (name or "")}


@dataclasses.dataclass(frozen=True)
class Setup:
  job: TrainingFlags
  corpus: Corpus
  config: TrainConfig
  base: Model | None
  test: Sequence[Problem] | None  # None for generated problems.
  grpo: GRPOConfig | None = None

  def train(self, out: epath.Path) -> None:
    # The record leaves out what `set_up` would refuse or misread if it were given.
    unused = ["mesh", *_fixed_by_the_model(self.job), *_fixed_by_the_adapter(self.base)]
    unused += ["steps", "epochs"] if self.config.tokens else ["steps"] * bool(self.config.epochs)
    unused += _not_for_grpo() if self.grpo else []
    record = functools.partial(launch_record.record, out, self.job, self.config, unused)
    if self.grpo and self.base:
      reward = self.job.reward or _USUAL_REWARD
      reinforcement.train(self.corpus, self.config, self.grpo, reward, out, self.base, record)
      return
    runs.train(
      self.corpus,
      self.config,
      out,
      self.base,
      on_claim=record,
      tell=lambda text: print(text, flush=True) if hosts.is_first() else None,
      image_tokenizer=plugins.resolve(self.job.image_tokenizer, "image tokenizer") or None,
    )


def set_up(job: TrainingFlags, default_task: str = "") -> Setup:
  is_anole = job.preset not in ("", "small")
  if is_anole:
    presets.for_chameleon(job.preset)  # A misspelt name must not start a download.
  name = task_name(job.task) if job.task else None
  if is_anole and not job.model:
    job = dataclasses.replace(job, model=presets.ANOLE)
    index = {}  # Nor may bad data.
  else:
    index = job.index()
  name = name or index.get("task") or None
  frames = _art(job) or job.frames or index.get("frames") or None
  splits = datasets.read_splits(job.data, frames=frames, task=name) if job.data else {}
  if public := next((problem.benchmark for problem in _all(splits) if problem.benchmark), None):
    raise ValueError(f"{public} is a test set: give it to mvot evaluate, and here as --hold_out")
  task = get_text(name or datasets.only_task(_all(splits)) or default_task)
  share = presets.broad_share(task.NAME) if job.broad_share is None else job.broad_share
  job = dataclasses.replace(job, task=job.task or task.NAME, broad_share=share)
  config = _read_config(job, task.NAME, index)
  if grpo := _read_grpo(job, task.NAME, config.method):
    is_stepwise = grpo.rollout_parts and methods.draws_each_move(config.method)
    walks = bool(is_stepwise and is_planning(task.NAME) and not job.data)
    job = dataclasses.replace(job, random_walks=job.random_walks or walks, **vars(grpo))
  if (is_planning(task.NAME) or (grpo and task.NAME in paper.STATISTICS)) and not job.data:
    job = dataclasses.replace(job, sizes=job.sizes or index.get("patch_vq", {}).get("sizes", ""))
  corpus = _read_corpus(job, task.NAME, splits, frames, config)
  _refuse(job, _fixed_by_the_model(job), "is for a new model; --model brings its own")
  base = job.load(config.weights_dtype(), config.mesh_spec()) if job.model else None
  _refuse(job, _fixed_by_the_adapter(base), "is for a new adapter; this model has one")
  wording = base.processor.template.wording if base and base.task else task.WORDING
  if job.wording:
    wording = read_wording(to_path(job.wording), wording)
  corpus = dataclasses.replace(corpus, wording=wording)
  return Setup(job, corpus, config, base, splits.get("test"), grpo)


def _read_grpo(job: TrainingFlags, task: str, method: str) -> GRPOConfig | None:
  if job.objective not in ("supervised", "grpo"):
    raise ValueError(f"unknown objective {job.objective!r}; choose from supervised, grpo")
  if job.objective != "grpo":
    _refuse(job, [x.name for x in dataclasses.fields(GRPOConfig)], "is for --objective=grpo")
    if job.reward:
      raise ValueError("--reward is for --objective=grpo")
    return None
  if not job.model:
    raise ValueError("grpo needs a --model to start from, such as one trained with --random_walks")
  _refuse(job, _not_for_grpo(), "has no effect with --objective=grpo")
  if rewards.resolve(job.reward or _USUAL_REWARD) is rewards.progress and not is_planning(task):
    raise ValueError(f"the progress reward is for planning tasks, not for {task}")
  return job.over(presets.grpo_for(job.reward, method))


def _not_for_grpo() -> list[str]:
  return [x.name for x in dataclasses.fields(TrainConfig) if x.name not in reinforcement.FLAGS]


def _art(job: TrainingFlags) -> str:
  if job.art not in ("", "ours", *datasets.ARTS):
    raise ValueError(f"unknown art {job.art!r}; choose from ours, {', '.join(datasets.ARTS)}")
  if job.art and job.frames not in ("", "drawn"):
    raise ValueError(f"--art draws the pictures, so it does not go with --frames={job.frames}")
  return "drawn" if job.art == "ours" else job.art


def _fixed_by_the_model(job: TrainingFlags) -> Sequence[str]:
  if not job.model:
    return ()
  return (*_OF_A_NEW_MODEL, "number_steps") if store.is_small(job.index()) else _OF_A_NEW_MODEL


def _fixed_by_the_adapter(base: Model | None) -> Sequence[str]:
  return _OF_A_NEW_ADAPTER if base and base.network.adapter else ()


def _refuse(job: TrainingFlags, names: Sequence[str], cause: str) -> None:
  if given := [name for name in names if job.has(name)]:
    raise ValueError(f"--{given[0]} {cause}")


def _read_config(job: TrainingFlags, task: str, index: Mapping[str, Any]) -> TrainConfig:
  is_chameleon = bool(job.model) and not store.is_small(index)
  method, context = store.read_method(index)
  if missing := store.missing_objects(index).keys() - job.replacements().keys():
    raise ValueError(store.what_is_missing(index, min(missing)))
  if not index.get("task"):
    method = presets.method_for(task, has_solver=not job.random_walks)
    context = presets.context_for(task, job.method or method)
  if is_planning(task):
    methods.check_can_plan(job.method or method)
  if is_chameleon:
    preset = presets.for_chameleon(job.preset or "anole-7b")
  else:
    preset = presets.for_small(task, bool(job.data), job.method or method)
  if is_grpo := job.objective == "grpo":
    preset = dataclasses.replace(presets.for_grpo(preset), sample_branches=True)
  config = job.over(
    dataclasses.replace(preset, method=job.method or method, context=job.context or context)
  )
  if not is_chameleon:
    if job.preset not in ("", "small") or job.adapter or not (config.full_finetune or is_grpo):
      raise ValueError("adapters and the anole presets need Chameleon weights as --model")
    if not job.has("hide_frames"):
      config = dataclasses.replace(config, hide_frames=methods.hidden_frames(config.method))
  if config.tokens and (job.has("steps") or job.has("epochs")):
    raise ValueError("--tokens is a budget of its own; leave out --steps and --epochs")
  return dataclasses.replace(config, epochs=0.0) if job.has("steps") else config


def _read_corpus(
  job: TrainingFlags,
  name: str,
  splits: Mapping[str, Sequence[Problem]],
  frames: str | None,
  config: TrainConfig,
) -> Corpus:
  held_out = []
  if job.hold_out:
    kind = "given" if name == recorded.NAME else "drawn"
    paths = [job.hold_out] if to_path(job.hold_out).exists() else str(job.hold_out).split(",")
    held_out = [x for at in paths for x in _all(datasets.read_splits(at, frames=kind, task=name))]
  if job.random_walks and (job.data or config.epochs or not is_planning(name)):
    raise ValueError("--random_walks is for fresh problems of a planning task")
  if job.unusual_share and (job.data or config.epochs or not config.sample_branches):
    raise ValueError("--unusual_share is for fresh problems; see mvot generate --unusual")
  if job.data:
    if job.sizes:
      raise ValueError("--sizes is for generated problems; --data brings its own sizes")
    if (
      name == recorded.NAME
      and methods.needs_steps(config.method)
      and not any(p.executed for p in _all(splits))
    ):
      raise ValueError(f"{job.data}: no problem has `steps`; give them, or use --method=direct")
    frames = frames or datasets.default_frames(_all(splits))
    return stored_corpus(get_text(name), splits, frames, held_out)
  task, sizes = get_task(name), read_numbers(job.sizes)
  if frames not in (None, "drawn", *datasets.ARTS):
    raise ValueError(f"generated problems have drawn frames; for {frames!r} ones, give --data")
  if config.epochs or not config.sample_branches:
    theirs = paper.STATISTICS.get(name)
    count = sum(theirs.by_size["train"]) if theirs else _GENERATED_PROBLEMS
    corpus = generated_corpus(task, count, config.seed, sizes, held_out)
  else:
    answers, broad = _read_answers(job.broad_answers, task), job.broad_share or 0.0
    corpus = fresh_corpus(task, config.seed, sizes, broad, held_out, answers, job.unusual_share)
  corpus = with_random_walks(corpus) if job.random_walks else corpus
  return in_art(corpus, frames) if frames in datasets.ARTS else corpus


def _read_answers(text: Listed, task: Task) -> dict[str, float] | None:
  parts, letters = read_list(text), task.STEERED_ANSWERS
  if not parts:
    return None
  if len(parts) != len(letters) or not all(part.isdecimal() and int(part) for part in parts):
    wanted = f"{len(letters)} positive whole numbers" if letters else "no weights"
    raise ValueError(f"broad_answers takes {wanted} for {task.NAME}; got {text!r}")
  return dict(zip(letters, map(float, parts), strict=True))


def _all(splits: Mapping[str, Sequence[Problem]]) -> list[Problem]:
  return [problem for split in splits.values() for problem in split]
