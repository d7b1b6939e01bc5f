"""Training settings for each task, sized for two CPU cores."""

from mvot_jax.training.config import TrainConfig

# Maze and MiniBehavior draw their outer walls, so their rows of codes need no end mark.
_PRESETS = {
  "frozenlake": TrainConfig(steps=2000),
  "maze": TrainConfig(steps=4500, end_rows=False),
  "minibehavior": TrainConfig(steps=2500, end_rows=False),
}


def preset(task: str) -> TrainConfig:
  return _PRESETS[task]
