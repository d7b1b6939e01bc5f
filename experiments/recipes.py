"""Which preset a training command starts from, and the config that its flags make of it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from etils import epath

from mvot_jax import outputs
from mvot_jax.environments import datasets
from mvot_jax.experiments import presets
from mvot_jax.experiments.training_data import Found, run_folder
from mvot_jax.experiments.training_flags import TrainingFlags
from mvot_jax.model.config import LEAST_COUPLED_HEAD_DIM
from mvot_jax.sequences import methods
from mvot_jax.training import runs
from mvot_jax.training.config import TrainConfig
from mvot_jax.weights import store
from mvot_jax.weights.origin import read_origin

# A window needs our own tile codes, and coupled steps need one token for each action.
_FLAGS_THAT_RULE_OUT_A_WINDOW = ("tokenizer", "image_tokenizer", "lossy_codes", "wording")


def read_config(
  job: TrainingFlags, by_name: Mapping[str, Found], index: Mapping[str, Any]
) -> TrainConfig:
  """Returns the preset for these sources of problems, with the job's flags over it.

  `index` is that of the model to go on from, if there is one.
  """
  found, out = list(by_name.values()), run_folder(job, by_name)
  is_chameleon = bool(job.model) and not store.is_small(index)
  is_grpo = job.objective == "grpo"
  method, context = _method_and_context(job, [each.task for each in found], index)
  if is_chameleon:
    preset = presets.for_chameleon(job.preset or "anole-7b")
    preset = preset if job.preset else _fitted(preset, job, out)
  else:
    preset = _for_a_small_model(job, found, method, context, out)
  if job.mix or found[0].streamed:
    preset = dataclasses.replace(preset, sample_branches=True)
  if job.mix and preset.epochs:
    preset = dataclasses.replace(preset, epochs=0.0)
  if is_grpo:
    preset = dataclasses.replace(presets.for_grpo(preset), sample_branches=True)
  if runs.began_before_0_3(out):
    preset = dataclasses.replace(preset, raw_distances=True)
  config = job.over(dataclasses.replace(preset, method=method, context=context))
  if not is_chameleon:
    is_tuned_as_chameleon = job.adapter or not (config.full_finetune or is_grpo)
    if job.preset not in presets.FROM_SCRATCH or is_tuned_as_chameleon:
      raise ValueError("adapters and the anole presets need Chameleon weights as --model")
    if not job.has("hide_frames"):
      config = dataclasses.replace(config, hide_frames=methods.hidden_frames(config.method))
  if job.preset == "plain" and config.window:
    raise ValueError(
      f"--preset=plain has no window, but --window={config.window} is given too, perhaps by a "
      "flag file. Leave out one of them"
    )
  if config.tokens and (job.has("steps") or job.has("epochs")):
    raise ValueError("--tokens is a budget of its own; leave out --steps and --epochs")
  return dataclasses.replace(config, epochs=0.0) if job.has("steps") else config


def with_rare_problems(found: Found, config: TrainConfig) -> TrainingFlags:
  """Returns the job with its shares of unusual and of restarted problems filled in."""
  job, unusual, restarted = found.job, 0.0, 0.0
  is_fresh = not (job.data or config.epochs) and config.sample_branches
  out = run_folder(job, [found.task])
  if is_fresh and _takes_a_window(job, found, config.method, config.context, out):
    unusual, restarted = presets.rare_problems(found.task)
    unusual = min(unusual, max(0.0, 1 - (job.broad_share or 0.0)))
  return dataclasses.replace(
    job,
    unusual_share=job.unusual_share if job.has("unusual_share") else unusual,
    restart_share=job.restart_share if job.has("restart_share") else restarted,
  )


def _method_and_context(
  job: TrainingFlags, tasks: Sequence[str], index: Mapping[str, Any]
) -> tuple[str, str]:
  method, context = store.read_method(index)
  if missing := store.missing_objects(index).keys() - job.replacements().keys():
    raise ValueError(store.what_is_missing(index, min(missing)))
  if not index.get("task"):
    method = _shared([presets.method_for(x, not job.random_walks) for x in tasks], method)
    context = _shared([presets.context_for(x, job.method or method) for x in tasks], context)
  methods.check_fits_tasks(job.method or method, tasks)
  return job.method or method, job.context or context


def _shared(choices: Sequence[str], usual: str) -> str:
  return choices[0] if len(set(choices)) == 1 else usual


def _for_a_small_model(
  job: TrainingFlags, found: Sequence[Found], method: str, context: str, out: epath.Path
) -> TrainConfig:
  if _takes_a_window(job, found[0], method, context, out):
    return presets.windowed(found[0].task, bool(job.data), context)
  each = [presets.for_small(x.task, bool(x.job.data), method) for x in found]
  preset = presets.for_mixture(each, [x.task for x in found]) if job.mix else each[0]
  if job.tokenizer or (job.mix and (job.image_tokenizer or job.lossy_codes)):
    preset = presets.for_learned_codes(preset)
  if job.preset == "plain":
    preset = dataclasses.replace(preset, window=0)
  return preset


def _takes_a_window(
  job: TrainingFlags, found: Found, method: str, context: str, out: epath.Path
) -> bool:
  """Whether the run is a new MVoT model of one of the paper's tasks, and no flag rules that out."""
  if found.task not in presets.WINDOWED or job.model or job.mix:
    return False
  if not methods.draws_each_move(method) or context not in ("latest", "full"):
    return False
  if job.preset == "plain" or job.window == 0 or job.end_rows is False:
    return False
  if any(getattr(job, flag) for flag in _FLAGS_THAT_RULE_OUT_A_WINDOW):
    return False
  if (job.width or TrainConfig.width) // (job.heads or TrainConfig.heads) < LEAST_COUPLED_HEAD_DIM:
    return False
  problems = [problem for split in found.splits.values() for problem in split]
  if job.data and (found.frames or datasets.default_frames(problems)) == "given":
    return False  # Other people's plots need not have one cell to a tile.
  return not runs.began_before_0_3(out)


def _fitted(preset: TrainConfig, job: TrainingFlags, out: epath.Path) -> TrainConfig:
  """A run that has begun keeps what it began with, also on another device."""
  begun = outputs.recorded(out, "train")
  if kept := {name: begun[name] for name in ("dtype", "remat") if name in begun}:
    return dataclasses.replace(preset, **kept)
  sizes = read_origin(job.model, job.adapter or None, job.vqgan or None).checkpoint.config
  platform = jax.default_backend()
  # An accelerator cuts a batch into as many parts as it must.
  rows = job.micro_batch or (job.batch_size or preset.batch_size if platform == "cpu" else 1)
  return presets.fitted(preset, sizes, platform, rows)
