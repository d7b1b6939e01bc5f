"""Named training settings: for small models on two CPU cores, and the paper's for Anole-7B."""

import dataclasses

from mvot_jax.sequences import methods
from mvot_jax.training.config import TrainConfig

ANOLE = "leloy/Anole-7b-v0.1-hf"
EPOCHS = 40  # The paper's, for every method.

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
_OTHER_TASKS = TrainConfig(steps=6000, ending_share=0.4)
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
}


def for_small(task: str, has_data: bool) -> TrainConfig:
  """Stored data gets more steps: it has no broad problems to make its rare steps common."""
  config = _SMALL.get(task, _OTHER_TASKS)
  return dataclasses.replace(config, steps=max(config.steps, 3500)) if has_data else config


def broad_share(task: str) -> float:
  return 0.6 if task == "mathworld" else 0.3


def context_for(task: str, method: str) -> str:
  """MathWorld asks what a model can carry from one sentence to the next. Direct carries nothing."""
  return "step" if task == "mathworld" and methods.needs_steps(method) else "latest"


def for_chameleon(name: str) -> TrainConfig:
  if name not in _CHAMELEON:
    raise ValueError(f"unknown preset {name!r} for Chameleon; choose from {', '.join(_CHAMELEON)}")
  return _CHAMELEON[name]
