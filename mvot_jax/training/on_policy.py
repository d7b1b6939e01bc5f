"""A trainer that learns from the model's own rollouts, with one or more updates from each set."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from tqdm.auto import tqdm

from mvot_jax.api import Model
from mvot_jax.io import hosts
from mvot_jax.model import sharding
from mvot_jax.sequences.batch import Batch
from mvot_jax.training.rewards import Reward
from mvot_jax.training.trainer import OnLog, StepAbandoned, Trainer

_Item = TypeVar("_Item")
_QUIET_SECONDS = 5  # A loop within a step gets a progress bar once it has taken this long.


class OnPolicyTrainer(Trainer):
  """A `Trainer` that can stop within a step, and resume within a set of updates.

  Rollouts follow from a step and the weights that sampled them. So a checkpoint holds those
  weights, and a run that resumes within a set samples the very same rollouts again. They take the
  place of the state's `best_params`, and their step that of its `best_loss`.

  Args:
    reward: Part of what the run is known by.
    updates: How many steps learn from the same rollouts.
    temperature: Of the rollouts.
  """

  def __init__(self, *given: Any, reward: Reward, updates: int, temperature: float, **options: Any):
    self._reward, self._updates, self._temperature = reward, updates, temperature
    self._bar: tqdm | None = None  # The latest of a loop within a step.
    super().__init__(*given, **options)

  def fit_rollouts(
    self,
    sample: Callable[[int, Model], list[Batch]],
    problems: object,
    steps: int,
    on_log: OnLog | None,
    on_checkpoint: Callable[[int, Model], object] | None,
  ) -> Model:
    """Trains as `fit` does. `sample` rolls a step's share of `problems` out with a model."""
    batches = list[Batch]()

    def source(step: int, model: Model) -> list[Batch]:
      if batches and step % self._updates:
        if "old_log_probs" not in batches[0].extras:
          batches[:] = self._with_old_log_probs(batches)
        return batches
      sampled_at = self._keep_sampler(step)
      if sampled_at == step:
        batches[:] = sample(step, model)
      else:
        again = sample(sampled_at, self._with(self._stepper.best_params(self._state)))
        batches[:] = self._with_old_log_probs(again)
      return batches

    self._begin({"problems": problems}, steps)
    return self._fit(source, steps, (), True, on_log, on_checkpoint)

  def heartbeat(self, *_: object) -> None:
    """Gives a sign of life from within a step, and gives the step up if SIGTERM has come."""
    if self._bar is not None:
      self._bar.update(0)
    if self._open_checkpoints and self._open_checkpoints.is_signalled:
      raise StepAbandoned

  def progress(self, items: Iterable[_Item], total: int, name: str) -> Iterator[_Item]:
    """Yields the items, heeds SIGTERM between them, and shows a bar if they take long."""
    options = {"delay": _QUIET_SECONDS, "mininterval": 2, "disable": not hosts.is_first()}
    with tqdm(desc=name, total=total, leave=False, miniters=0, **options) as bar:
      self._bar = bar
      for item in items:
        self.heartbeat()
        yield item
        self._bar = bar
        bar.update()

  def _watched(self, parts: Sequence[Any]) -> Iterable[Any]:
    return self.progress(parts, len(parts), "learning")

  def _further_parts(self) -> dict[str, object]:
    return {"reward": self._reward}

  def _keep_sampler(self, step: int) -> int:
    """Returns the step whose weights sample for this one: an earlier one of its set, or itself."""
    kept = float(np.asarray(self._state.best_loss))
    if step - step % self._updates <= kept < step:
      return int(kept)
    if self._updates > 1:
      number = sharding.put(np.array(step, np.float32), self._stepper.mesh)
      params = self._state.params
      self._state = dataclasses.replace(self._state, best_params=params, best_loss=number)
    return step

  def _with_old_log_probs(self, batches: Sequence[Batch]) -> list[Batch]:
    """Adds the training pass's own values at the weights that sampled, and not the sampler's."""
    found, sampler = [], self._stepper.best_params(self._state)
    for batch in self._watched(batches):
      old = self._stepper.log_probs(sampler, batch, self._temperature)
      found.append(dataclasses.replace(batch, extras={**batch.extras, "old_log_probs": old}))
    return found
