"""Training settings for each task, sized for two CPU cores."""

import dataclasses

from mvot_jax.training.config import TrainConfig

# Maze and MiniBehavior draw their outer walls, so their rows of codes need no end mark.
_PRESETS = {
  "frozenlake": TrainConfig(steps=2000),
  "maze": TrainConfig(steps=4500, end_rows=False),
  "minibehavior": TrainConfig(steps=2500, end_rows=False),
}


def preset(task: str, has_data: bool) -> TrainConfig:
  """Stored data gets more steps: it has no broad problems to make its rare steps common."""
  config = _PRESETS[task]
  return dataclasses.replace(config, steps=max(config.steps, 3500)) if has_data else config
