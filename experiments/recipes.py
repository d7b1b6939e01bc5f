"""The settings that a training command starts from: a task's defaults, or a backbone's recipe."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from etils import epath

from mvot_jax.backbones.base import Index
from mvot_jax.backbones.causal_lm import CausalLM
from mvot_jax.checkpoints import store
from mvot_jax.checkpoints.tensors import tensor_shapes
from mvot_jax.experiments.training_data import SourceSpec, run_folder
from mvot_jax.experiments.training_flags import TrainingFlags
from mvot_jax.io import outputs
from mvot_jax.model import lora
from mvot_jax.model.config import LEAST_COUPLED_HEAD_DIM, TransformerConfig
from mvot_jax.sequences import methods
from mvot_jax.sequences.methods import Method
from mvot_jax.task import Task
from mvot_jax.tokenizers.vocabulary import SEQUENTIAL
from mvot_jax.training.config import CANVAS_PRIORS, MethodConfig, NewModelConfig, TrainConfig
from mvot_jax.training.grpo import GRPOConfig
from mvot_jax.training.provenance import StoredRun

ANOLE = "leloy/Anole-7b-v0.1-hf"
FROM_SCRATCH = ("", "small", "plain")  # The names of the presets that need no pretrained weights.
EPOCHS = 40  # The paper's, for every method.
_SPARE_BYTES = 2**32
# Stored data has no broad problems to make rare situations common, so it trains for at least this
# many steps.
_STEPS_ON_STORED_DATA = 3500
# Learned codes need more steps, because one move changes a dozen codes, each in a way that depends
# on its position.
_STEPS_ON_LEARNED_CODES = 7000
_SMALL_GRPO: dict[str, Any] = {
  "steps": 1500,
  "batch_size": 16,
  "learning_rate": 2e-3,
  "embedding_rate": 5e-4,
  "norm_rate": 3e-3,
}
_ANOLE_7B = TrainConfig.from_flags(
  epochs=EPOCHS,
  seed=42,
  # A branch is two of the authors' rows, so 8 x 4 rows of 4 branches make their batch of 256.
  batch_size=8,
  accumulate=4,
  branches=4,
  sample_branches=False,
  change_weight=1.0,
  number_steps=False,
  round_trips=10,
  optimizer="adamw",
  learning_rate=2e-4,
  full_finetune=False,
  dtype="bfloat16",
  remat=True,
  mesh="fsdp=all",
  log_every=1,
  save_every=100,
  validation_rows=64,
)
_CHAMELEON_PRESETS = {
  "anole-7b": _ANOLE_7B,
  "anole-7b-released": _ANOLE_7B.with_flags(euclidean=True, label_smoothing=0.1),
  # Each fits one chip of that size. The whole head, with its optimizer state, would take 5 GiB.
  "anole-7b-24gb": _ANOLE_7B.with_flags(image_rows_only=True),
  "anole-7b-16gb": _ANOLE_7B.with_flags(image_rows_only=True, quantize="int8"),
}
_LANGUAGE_MODEL = TrainConfig.from_flags(
  steps=1200,
  batch_size=2,
  branches=4,
  number_steps=False,
  end_rows=False,
  optimizer="adam",
  learning_rate=1.5e-3,
  embedding_rate=5e-3,
  full_finetune=False,
  dtype="bfloat16",
  lora_rank=16,
  lora_alpha=32.0,
  lora_dropout=0.0,
  lora_targets=",".join(lora.TARGETS),
  train_head=False,
  remat=True,
  log_every=10,
  save_every=100,
  validation_rows=32,
)
_FULL_FINETUNING_RATE = 1e-4  # An adapter's rate would wreck a language model's own weights.


def resolve_config(
  job: TrainingFlags, by_name: Mapping[str, SourceSpec], index: Index, **defaults: Any
) -> TrainConfig:
  """Returns the preset for these sources of problems, with the job's flags over it.

  `index` is the base model's index, and is empty if there is no base model. `defaults` are flags
  that replace the preset's, but not the job's.
  """
  specs = list(by_name.values())
  out = run_folder(job, by_name)
  reasoning, method = _choose_method(job, specs, index, out)
  if is_language_model(index):
    preset = _fit_to_device(for_language_model(job.preset, bool(job.full_finetune)), job, out)
    preset = preset.with_flags(method=reasoning.method, hide_frames=method.hidden_frames)
  elif store.is_pretrained(index) or (job.model and not index):
    preset = for_chameleon(job.preset or "anole-7b")
    if not job.preset:
      preset = _fit_to_device(preset, job, out)
  else:
    preset = _small_model_preset(job, specs, method, reasoning, out)
  preset = preset.with_flags(**defaults)
  if specs[0].streamed:
    preset = preset.with_flags(sample_branches=True)
  if job.objective == "grpo":
    preset = for_grpo(preset).with_flags(sample_branches=True)
  if StoredRun.read(out).began_before_0_3:
    preset = preset.with_flags(raw_distances=True)
  config = job.apply_to(preset.with_flags(**reasoning.flags()))
  if job.preset == "plain" and config.new_model.window:
    raise ValueError(
      f"--preset=plain has no window, but --window={config.new_model.window} is given too, perhaps "
      "by a flag file. Leave out one of them"
    )
  if config.supervised.tokens and (job.has("steps") or job.has("epochs")):
    raise ValueError("--tokens is a budget of its own; leave out --steps and --epochs")
  return config.with_flags(epochs=0.0) if job.has("steps") else config


def rare_problem_shares(spec: SourceSpec, config: TrainConfig, index: Index) -> dict[str, Any]:
  """Returns the shares of unusual and of restarted problems: the job's, or else the task's."""
  job, defaults = spec.job, spec.task.defaults
  out = run_folder(job, [spec.task.name])
  reasoning, method = _choose_method(job, [spec], index, out)
  shares = {"unusual_share": 0.0, "restart_share": 0.0}
  if spec.generates_fresh_problems(config) and _uses_window_recipe(
    spec, method, reasoning.context, out
  ):
    room = max(0.0, 1 - (job.broad_share or 0.0))
    shares["unusual_share"] = min(defaults.unusual_share, room)
    shares["restart_share"] = defaults.restart_share
  return shares | {name: getattr(job, name) for name in shares if job.has(name)}


def for_chameleon(name: str) -> TrainConfig:
  """Returns the preset of that name for Chameleon's weights."""
  if name not in _CHAMELEON_PRESETS:
    raise ValueError(
      f"unknown preset {name!r} for Chameleon; choose from {', '.join(_CHAMELEON_PRESETS)}, "
      "or without its weights from small, plain"
    )
  return _CHAMELEON_PRESETS[name]


def is_language_model(index: Index) -> bool:
  """Returns whether an index is that of a language model, with or without image tokens."""
  return index.get("backbone") == CausalLM.name


def for_language_model(preset: str = "", full_finetune: bool = False) -> TrainConfig:
  """Returns the recipe for a language model, which has no priors but the weights of its loss."""
  if preset:
    raise ValueError("a language model has one recipe, and takes no --preset")
  if full_finetune:
    return _LANGUAGE_MODEL.with_flags(learning_rate=_FULL_FINETUNING_RATE)
  return _LANGUAGE_MODEL


def for_grpo(preset: TrainConfig) -> TrainConfig:
  """Returns a preset with GRPO's budget and rates. A step's batch then counts problems."""
  if preset.optimization.optimizer == "adamw":
    return preset.with_flags(steps=1000, epochs=0.0, learning_rate=2e-5)
  if preset.optimization.optimizer == "adam":
    return preset.with_flags(steps=1000, learning_rate=2e-5, embedding_rate=2e-5)
  return preset.with_flags(**_SMALL_GRPO)


def default_grpo_config(reward: str, method: Method) -> GRPOConfig:
  """Returns GRPO's settings. `progress` rewards one move at a time, as in VPRL."""
  is_stepwise = reward == "progress" and method.draws_each_move
  return GRPOConfig(rollout_parts=2, kl=0.15) if is_stepwise else GRPOConfig()


def fit_to_memory(
  preset: TrainConfig, sizes: TransformerConfig, platform: str, rows: int
) -> TrainConfig:
  """Returns a preset with bfloat16 and remat only where the device or `rows` at once need them."""
  weights = sum(map(math.prod, tensor_shapes(sizes).values()))
  dtype = "float32" if platform == "cpu" and 4 * weights <= _SPARE_BYTES else preset.tuning.dtype
  # This is roughly how many activations the backward pass keeps for each token.
  per_token = sizes.num_hidden_layers * (16 * sizes.hidden_size + 4 * sizes.intermediate_size)
  tokens = rows * 2 * sizes.max_position_embeddings  # A row holds two of the authors' longest.
  needed = tokens * per_token * (4 if dtype == "float32" else 2)
  return preset.with_flags(dtype=dtype, remat=needed > _SPARE_BYTES)


def _choose_method(
  job: TrainingFlags, specs: Sequence[SourceSpec], index: Index, out: epath.Path
) -> tuple[MethodConfig, Method]:
  """Returns the names of the run's method and context, and the method whose defaults apply."""
  if index:
    store.check_has_objects(index, job.replacements())
  tasks = [spec.task for spec in specs]
  usual = MethodConfig()
  draw = job.draw or (index["draw"] if index.get("task") else "")
  draw = draw or _common_choice([task.defaults.draw for task in tasks], usual.draw)
  if index.get("task"):
    name = job.method or index["method"]["name"]
    context = job.context or index["method"]["context"]
  else:
    names = [usual.method if job.random_walks else task.defaults.method for task in tasks]
    name = job.method or _common_choice(names, usual.method)
    context = job.context
  method, _ = MethodConfig(method=name).resolve()
  methods.check_fits_tasks(method, tasks)
  if not method.is_built_in and StoredRun.read(out).began_before_0_3:
    # Before version 0.3 a user's method inherited no defaults, and `Direct` has none either.
    method = methods.Direct()
  if not context:
    context = _common_choice([method.default_context(task) for task in tasks], usual.context)
    is_usual = (context, draw) == (usual.context, usual.draw)
    if is_usual and _keeps_every_frame(job, tasks, index, method):
      context = "full"
  return MethodConfig(method=name, context=context, draw=draw), method


def _keeps_every_frame(
  job: TrainingFlags, tasks: Sequence[Task], index: Index, method: Method
) -> bool:
  """Returns whether a language model that learns to draw sees all its frames by default.

  Training then reads each frame once and not twice. Only frames of a code for each cell are short
  enough for that.
  """
  has_tiles = not (job.tokenizer or job.image_tokenizer or job.vqgan)
  is_short = has_tiles and all(task.shows_grid and not task.is_free_form for task in tasks)
  return store.lacks_image_tokens(index) and method.draws_each_move and is_short


def _common_choice(choices: Sequence[str], usual: str) -> str:
  """Returns the choice that all parts of a mixture agree on, or else the usual one."""
  return choices[0] if len(set(choices)) == 1 else usual


def _small_model_preset(
  job: TrainingFlags,
  specs: Sequence[SourceSpec],
  method: Method,
  reasoning: MethodConfig,
  out: epath.Path,
) -> TrainConfig:
  """Returns the settings for a model that is trained here from scratch."""
  context = reasoning.context
  is_tuned = job.adapter or (job.full_finetune is False and job.objective != "grpo")
  if job.preset not in FROM_SCRATCH or is_tuned:
    raise ValueError("adapters and the anole presets need Chameleon weights as --model")
  if job.mix:
    flags = _mixture_flags(specs, method)
    has_learned_codes = bool(job.tokenizer or job.image_tokenizer or job.lossy_codes)
  else:
    has_window = _uses_window_recipe(specs[0], method, context, out)
    flags = _task_flags(specs[0], method, context, has_window)
    has_learned_codes = bool(job.tokenizer)
  if has_learned_codes:
    flags |= {"steps": max(flags["steps"], _STEPS_ON_LEARNED_CODES), "window": 0}
  if job.preset == "plain":
    flags["window"] = 0
  if not (flags.get("window") and job.window != 0 and reasoning.has_canvas):
    flags = {name: value for name, value in flags.items() if name not in CANVAS_PRIORS}
  if method.hidden_frames:
    flags |= {"method": job.method or method.name, "hide_frames": method.hidden_frames}
  return TrainConfig.from_flags(**flags, draw=reasoning.draw)


def _mixture_flags(specs: Sequence[SourceSpec], method: Method) -> dict[str, Any]:
  """Returns the default flags of a mixture, which gets as many steps as its parts would."""
  steps = sum(_task_flags(spec, method, "", has_window=False)["steps"] for spec in specs)
  # A window avoids padding one task's frames to the size of another's, but it needs square grids.
  # The last checkpoint is kept, because each task has too few validation rows to choose between
  # late checkpoints.
  window = int(all(spec.task.has_margins for spec in specs))
  return {"steps": steps, "window": window, "ending_share": 0.2, "keep_last": True}


def _task_flags(spec: SourceSpec, method: Method, context: str, has_window: bool) -> dict[str, Any]:
  """Returns one task's default flags for a method."""
  defaults = spec.task.defaults
  flags = dict(defaults.flags)
  if defaults.window_flags and has_window:
    flags = dict(defaults.window_flags)
    if context != "latest":  # With every frame in view, the first one must be the true one.
      flags.pop("swap_first_frame", None)
  elif method.style == "search":
    flags |= defaults.search_flags
  if spec.job.data:
    flags["steps"] = max(flags["steps"], _STEPS_ON_STORED_DATA)
  return flags


def _uses_window_recipe(spec: SourceSpec, method: Method, context: str, out: epath.Path) -> bool:
  """Returns whether a new MVoT model gets its task's recipe with a window and coupled steps."""
  job = spec.job
  if not spec.task.defaults.window_flags or job.model:
    return False
  if not method.draws_each_move or context not in ("latest", "full"):
    return False
  if job.preset == "plain" or job.window == 0 or job.end_rows is False:
    return False
  if job.draw not in (None, SEQUENTIAL):  # Coupled steps are for drawing code by code.
    return False
  # That recipe is for exact tile codes, and for one token for each action.
  if job.tokenizer or job.image_tokenizer or job.lossy_codes or job.wording:
    return False
  head_dim = (job.width or NewModelConfig.width) // (job.heads or NewModelConfig.heads)
  if head_dim < LEAST_COUPLED_HEAD_DIM:
    return False
  if spec.art == "given":  # Other people's plots need not have one cell to a tile.
    return False
  return not StoredRun.read(out).began_before_0_3


def _fit_to_device(preset: TrainConfig, job: TrainingFlags, out: epath.Path) -> TrainConfig:
  """Returns the preset with a dtype and remat that suit this device, or those of a resumed run."""
  recorded = outputs.recorded_settings(out, "train")
  if kept := {name: recorded[name] for name in ("dtype", "remat") if name in recorded}:
    return preset.with_flags(**kept)
  platform = jax.default_backend()
  # On an accelerator a batch is split into micro-batches that fit, so one row is enough.
  rows = (job.batch_size or preset.rows.batch_size) if platform == "cpu" else 1
  return fit_to_memory(
    preset, store.read_config(job.for_base().model_files()), platform, job.micro_batch or rows
  )
