"""From the flags of `train` and `run` to a corpus, a config and a base model."""

import dataclasses
import typing
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from etils import epath

from mvot_jax import hosts
from mvot_jax.api import Model
from mvot_jax.data.corpus import Corpus
from mvot_jax.data.sources import fresh_corpus, generated_corpus, stored_corpus
from mvot_jax.environments import datasets, paper, plugins, recorded
from mvot_jax.environments.protocol import Problem, Task
from mvot_jax.environments.tasks import get_task, get_text, task_name
from mvot_jax.experiments import launch_record, presets
from mvot_jax.experiments.jobs import Listed, Location, overrides, read_list, read_numbers, to_path
from mvot_jax.experiments.model_flags import ModelFlags
from mvot_jax.options import option
from mvot_jax.sequences import methods
from mvot_jax.sequences.template import read_wording
from mvot_jax.training import runs
from mvot_jax.training.config import TrainConfig
from mvot_jax.weights import store

if typing.TYPE_CHECKING:
  TrainOverrides = TrainConfig
else:
  TrainOverrides = overrides(TrainConfig)

_OF_A_NEW_MODEL = (
  "width",
  "layers",
  "heads",
  "max_codes",
  "lossy_codes",
  "largest_size",
  "end_rows",
)
_OF_A_NEW_ADAPTER = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "train_head")
_GENERATED_PROBLEMS = 5000  # For epochs of a task that the paper lacks.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingFlags(ModelFlags, TrainOverrides):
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
  hold_out: Location = option("", "Data whose problems must never occur in training.")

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

  def train(self, out: epath.Path) -> None:
    # The record leaves out what `set_up` would refuse or misread if it were given.
    unused = ["mesh", *_fixed_by_the_model(self.job), *_fixed_by_the_adapter(self.base)]
    unused += ["steps", "epochs"] if self.config.tokens else ["steps"] * bool(self.config.epochs)
    runs.train(
      self.corpus,
      self.config,
      out,
      self.base,
      on_claim=lambda: launch_record.record(out, self.job, self.config, unused),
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
  name, frames = name or index.get("task") or None, job.frames or index.get("frames") or None
  splits = datasets.read_splits(job.data, frames=frames, task=name) if job.data else {}
  task = get_text(name or datasets.only_task(_all(splits)) or default_task)
  share = presets.broad_share(task.NAME) if job.broad_share is None else job.broad_share
  job = dataclasses.replace(job, task=job.task or task.NAME, broad_share=share)
  config = _read_config(job, task.NAME, index)
  corpus = _read_corpus(job, task.NAME, splits, frames, config)
  _refuse(job, _fixed_by_the_model(job), "is for a new model; --model brings its own")
  base = job.load(config.weights_dtype(), config.mesh_spec()) if job.model else None
  _refuse(job, _fixed_by_the_adapter(base), "is for a new adapter; this model has one")
  wording = base.processor.template.wording if base and base.task else task.WORDING
  if job.wording:
    wording = read_wording(to_path(job.wording), wording)
  return Setup(job, dataclasses.replace(corpus, wording=wording), config, base, splits.get("test"))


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
  if is_chameleon:
    preset = presets.for_chameleon(job.preset or "anole-7b")
  else:
    preset = presets.for_small(task, has_data=bool(job.data))
  context = context if index.get("task") else presets.context_for(task, job.method or method)
  config = job.over(
    dataclasses.replace(preset, method=job.method or method, context=job.context or context)
  )
  if not is_chameleon:
    if job.preset not in ("", "small") or job.adapter or not config.full_finetune:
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
    held_out = _all(datasets.read_splits(job.hold_out, frames=kind, task=name))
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
  if frames not in (None, "drawn"):
    raise ValueError(f"generated problems have drawn frames; for {frames!r} ones, give --data")
  if config.epochs or not config.sample_branches:
    theirs = paper.STATISTICS.get(name)
    count = sum(theirs.by_size["train"]) if theirs else _GENERATED_PROBLEMS
    return generated_corpus(task, count, config.seed, sizes, held_out)
  answers = _read_answers(job.broad_answers, task)
  broad = job.broad_share or 0.0
  return fresh_corpus(task, config.seed, sizes, broad, held_out, answers, job.unusual_share)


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
