"""Training settings for each task, sized for two CPU cores."""

from mvot_jax.training.config import TrainConfig

_PRESETS = {
  "frozenlake": TrainConfig(steps=5000),
  "maze": TrainConfig(steps=8000),
  "minibehavior": TrainConfig(steps=4000),
}


def preset(task: str) -> TrainConfig:
  return _PRESETS[task]
