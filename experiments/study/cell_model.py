"""A cell's model: training it, choosing its checkpoint, and letting it reason."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from mvot_jax.api import Model
from mvot_jax.data.sources import stored_corpus
from mvot_jax.environments.protocol import Problem
from mvot_jax.environments.sampling import spread
from mvot_jax.environments.tasks import get_task
from mvot_jax.experiments.model_flags import WeightFlags
from mvot_jax.experiments.study import data
from mvot_jax.experiments.study.design import VARIANTS, Cell, Design
from mvot_jax.experiments.study.folder import Folder
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.scoring.evaluate import results_of
from mvot_jax.scoring.metrics import Result
from mvot_jax.training.runs import train
from mvot_jax.training.trainer import MODEL
from mvot_jax.weights import store

_SNAPSHOTS = "steps"
_MOST_SNAPSHOTS = 8  # The 7B's take 1 GB each.


class CellModel:
  """Does each costly thing once, and only when a measurement asks for it."""

  def __init__(self, design: Design, folder: Folder, cell: Cell):
    self.cell, self.task, self._scale = cell, get_task(cell.task), design.scale
    self.config, self._run = design.config(cell), folder.run(cell)
    self.splits = data.read(folder, cell.task)
    if VARIANTS[cell.variant].is_narrow:
      self.splits = data.narrowed(self.splits)
      self.config = dataclasses.replace(self.config, largest_size=max(self.task.SIZE_WEIGHTS))
    self._validations: dict[epath.Path, list[Result]] = {}
    self._loaded: dict[epath.Path, Model] = {}

  def train(self, keeps_snapshots: bool) -> None:
    def observe(step: int, last: int, model: Model) -> None:
      every = self.config.save_every * -(-last // (self.config.save_every * _MOST_SNAPSHOTS))
      if step == last or (keeps_snapshots and step % every == 0):
        store.write(model, self._run / _SNAPSHOTS / str(step))

    if store.holds_model(self._run / MODEL):
      return
    base = None
    if self._scale.model:
      flags = WeightFlags(model=self._scale.model)
      base = flags.load(self.config.weights_dtype(), self.config.mesh_spec(), self.config.quantize)
    train(stored_corpus(self.task, self.splits, "drawn"), self.config, self._run, base, observe)

  @functools.cached_property
  def choice(self) -> dict[str, Any]:
    """The last checkpoint, unless that of the lowest validation loss answers better there.

    A model that overfits grows too sure of itself, so its loss can rise while it still improves.
    """
    history = store.read_index(self._run / MODEL)["history"]
    losses = {
      line["step"]: line["validation_loss"] for line in history if "validation_loss" in line
    }
    last = history[-1]["step"]
    lowest = min(reversed(losses), key=losses.__getitem__, default=last)
    found = {"steps": last, "chosen_step": last}
    if lowest != last:
      right = [sum(r.is_correct for r in self._validated(path)) for path in self._candidates(last)]
      found["chosen_step"] = last if right[0] >= right[1] else lowest
    return found

  @property
  def model(self) -> Model:
    return self._model_in(self._chosen())

  @functools.cached_property
  def test(self) -> list[Result]:
    return results_of(self.model, self.splits["test"], DecodeConfig())

  def validation(self) -> list[Result]:
    return self._validated(self._chosen())

  def probed(self, split: str) -> Sequence[Problem]:
    return spread(self.splits[split], self._scale.probed)

  def snapshots(self) -> Iterator[tuple[int, Model]]:
    for step in sorted(int(path.name) for path in (self._run / _SNAPSHOTS).iterdir()):
      yield step, self._model_in(self._run / _SNAPSHOTS / str(step))

  def _candidates(self, last: int) -> tuple[epath.Path, epath.Path]:
    return self._run / _SNAPSHOTS / str(last), self._run / MODEL

  def _chosen(self) -> epath.Path:
    last, lowest = self._candidates(self.choice["steps"])
    return last if self.choice["chosen_step"] == self.choice["steps"] else lowest

  def _validated(self, path: epath.Path) -> list[Result]:
    if path not in self._validations:
      model = self._model_in(path)
      self._validations[path] = results_of(model, self.splits["validation"], DecodeConfig())
    return self._validations[path]

  def _model_in(self, path: epath.Path) -> Model:
    if path not in self._loaded:
      self._loaded.clear()  # Two 7B models may not fit.
      self._loaded[path] = WeightFlags(model=path).load(quantize=self.config.quantize)
    return self._loaded[path]
