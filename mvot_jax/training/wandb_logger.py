"""Sending a run's log to Weights & Biases."""

import importlib
from collections.abc import Mapping
from typing import Any


class WandbLogger:
  """A `logger` for a `Trainer`, which needs the extra `mvot-jax[wandb]`.

  Args:
    settings: For `wandb.init`, such as `project`, `name` and `config`. To go on with the same run
      after a restart, give an `id` and `resume="allow"`.
  """

  def __init__(self, **settings: Any):
    try:
      self._wandb = importlib.import_module("wandb")
    except ImportError:
      raise ValueError('logging to Weights & Biases needs: pip install "mvot-jax[wandb]"') from None
    self._settings = settings
    self._run: Any = None

  def __call__(self, step: int, figures: Mapping[str, float]) -> None:
    if self._run is None:  # Not before, since only the first host logs.
      try:
        self._run = self._wandb.init(**{"reinit": "finish_previous", **self._settings})
      except self._wandb.Error as error:
        raise ValueError(f"Weights & Biases: {error}") from error
      # Its own step may never go back, and ours does when a run resumes from a checkpoint.
      self._run.define_metric("*", step_metric="step")
    self._run.log({"step": step, **figures})
