"""Named training settings: for small models on two CPU cores, and the paper's for Anole-7B."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from mvot_jax.environments.tasks import is_planning, is_users_own
from mvot_jax.model.config import TransformerConfig
from mvot_jax.sequences import methods
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.grpo import GRPOConfig
from mvot_jax.weights.tensors import tensor_shapes

ANOLE = "leloy/Anole-7b-v0.1-hf"
FROM_SCRATCH = ("", "small", "plain")  # The names of the presets that need no pretrained weights.
EPOCHS = 40  # The paper's, for every method.
_SPARE_BYTES = 2**32

# The default for MVoT on the paper's tasks. docs/priors.md explains each setting.
_WINDOWED = TrainConfig(window=1, coupled_steps=True, number_steps=False, keep_last=True)
WINDOWED = {
  "frozenlake": dataclasses.replace(_WINDOWED, steps=800, ending_share=0.4),
  "maze": dataclasses.replace(_WINDOWED, steps=1200, ending_share=0.5),
  # Its answers are learned late. With the study's 1,400 steps, one seed in three stays under 99%.
  "minibehavior": dataclasses.replace(
    _WINDOWED, steps=1800, ending_share=0.4, swap_first_frame=0.5
  ),
}
# The shares of unusual and of restarted problems that go with it.
_RARE_PROBLEMS = {"minibehavior": (0.2, 0.25)}
# Stored data has no broad problems to make its rare steps common, so it gets at least these.
_STEPS_ON_STORED_DATA = 3500

# Maze and MiniBehavior draw their outer walls, so their rows of codes need no end mark.
_SMALL = {
  "frozenlake": TrainConfig(steps=2000),
  "maze": TrainConfig(steps=9000, end_rows=False),
  "minibehavior": TrainConfig(steps=2500, end_rows=False),
  # A row is a few sentences with their states, so a batch can hold many.
  "mathworld": TrainConfig(
    steps=8000, batch_size=16, branches=4, number_steps=False, end_rows=False
  ),
}
_PLANNER = TrainConfig(steps=2000, number_steps=False, ending_share=0.3)
_SMALL |= {
  "frozenlake-plan": _PLANNER,
  "maze-plan": _PLANNER,
  "minibehavior-plan": dataclasses.replace(_PLANNER, steps=3000),
}
_OTHER_TASKS = TrainConfig(steps=6000, ending_share=0.4)
_SMALL_GRPO: dict[str, Any] = {
  "steps": 1500,
  "batch_size": 16,
  "learning_rate": 2e-3,
  "embedding_rate": 5e-4,
  "norm_rate": 3e-3,
}
_ANOLE_7B = TrainConfig(
  epochs=EPOCHS,
  seed=42,
  # 8 x 4 rows of up to 4 branches, each two of the authors' rows: at most their batch of 256.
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
_CHAMELEON = {
  "anole-7b": _ANOLE_7B,
  "anole-7b-released": dataclasses.replace(_ANOLE_7B, euclidean=True, label_smoothing=0.1),
  # Each fits one chip of that size. The whole head, with its optimizer state, would take 5 GiB.
  "anole-7b-24gb": dataclasses.replace(_ANOLE_7B, image_rows_only=True),
  "anole-7b-16gb": dataclasses.replace(_ANOLE_7B, image_rows_only=True, quantize="int8"),
}


def for_small(task: str, has_data: bool, method: str = "") -> TrainConfig:
  """Returns a small model's settings in Chameleon's own architecture, or a planner's."""
  config = _SMALL.get(task, _OTHER_TASKS)
  # A search's steps are local. Other methods must see the whole grid.
  if is_planning(task) and methods.draws_search(method):
    config = dataclasses.replace(config, window=1)
  return _for_stored_data(config) if has_data else config


def windowed(task: str, has_data: bool, context: str) -> TrainConfig:
  """Returns the settings with a window and coupled steps, for one of the paper's tasks."""
  config = WINDOWED[task]
  if context != "latest":  # With every frame in view, the first one must be the true one.
    config = dataclasses.replace(config, swap_first_frame=0.0)
  return _for_stored_data(config) if has_data else config


def rare_problems(task: str) -> tuple[float, float]:
  """Returns the shares of unusual and of restarted problems that a windowed model trains on."""
  return _RARE_PROBLEMS.get(task, (0.0, 0.0))


def _for_stored_data(config: TrainConfig) -> TrainConfig:
  return dataclasses.replace(config, steps=max(config.steps, _STEPS_ON_STORED_DATA))


def for_mixture(parts: Sequence[TrainConfig], tasks: Sequence[str]) -> TrainConfig:
  """With a window, no task's frames are padded to another's. It needs square grids."""
  steps, window = sum(part.steps for part in parts), int(not any(map(is_users_own, tasks)))
  # Each task has too few validation rows to tell the late checkpoints apart.
  return TrainConfig(steps=steps, window=window, ending_share=0.2, keep_last=True)


def for_learned_codes(preset: TrainConfig) -> TrainConfig:
  """One move changes a dozen such codes, each in a way that depends on its place."""
  return dataclasses.replace(preset, steps=max(preset.steps, 7000), window=0)


def for_grpo(preset: TrainConfig) -> TrainConfig:
  """A step's batch counts problems, each with its group of rollouts."""
  if preset.optimizer == "adamw":
    return dataclasses.replace(preset, steps=1000, epochs=0.0, learning_rate=2e-5)
  return dataclasses.replace(preset, **_SMALL_GRPO)


def grpo_for(reward: str, method: str) -> GRPOConfig:
  """With `progress`, one move at a time is rewarded, as in VPRL. The KL weight is our own."""
  is_stepwise = reward == "progress" and methods.draws_each_move(method)
  return GRPOConfig(rollout_parts=2, kl=0.15) if is_stepwise else GRPOConfig()


def broad_share(task: str) -> float:
  return 0.6 if task == "mathworld" else 0.3


def method_for(task: str, has_solver: bool) -> str:
  return (methods.Search if is_planning(task) and has_solver else methods.MVoT).name


def context_for(task: str, method: str) -> str:
  """MathWorld asks what a model can carry from one sentence to the next. Direct carries nothing."""
  if is_planning(task) and methods.draws_whole_state(method):
    return "recent"
  return "step" if task == "mathworld" and methods.needs_steps(method) else "latest"


def for_chameleon(name: str) -> TrainConfig:
  if name not in _CHAMELEON:
    raise ValueError(
      f"unknown preset {name!r} for Chameleon; choose from {', '.join(_CHAMELEON)}, "
      "or without its weights from small, plain"
    )
  return _CHAMELEON[name]


def fitted(preset: TrainConfig, sizes: TransformerConfig, platform: str, rows: int) -> TrainConfig:
  """With bfloat16 and remat only where the device, or the memory for `rows` at once, needs them."""
  weights = sum(map(math.prod, tensor_shapes(sizes).values()))
  dtype = "float32" if platform == "cpu" and 4 * weights <= _SPARE_BYTES else preset.dtype
  # Roughly what the backward pass keeps of a token, and a row as long as the authors' longest two.
  kept = sizes.num_hidden_layers * (16 * sizes.hidden_size + 4 * sizes.intermediate_size)
  tokens = rows * 2 * sizes.max_position_embeddings
  needed = tokens * kept * (4 if dtype == "float32" else 2)
  return dataclasses.replace(preset, dtype=dtype, remat=needed > _SPARE_BYTES)
