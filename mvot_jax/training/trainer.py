"""`Trainer`, which trains a model with any loss and any optimizer."""

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import optax
from etils import epath

from mvot_jax.api import Model
from mvot_jax.checkpoints import store
from mvot_jax.episode import Episode
from mvot_jax.io import hosts, outputs
from mvot_jax.model import sharding
from mvot_jax.sequences import contexts
from mvot_jax.sequences.batch import Batch, pack
from mvot_jax.training.checkpoints import TrainState, latest_step, leaves_by_name
from mvot_jax.training.config import LoopConfig
from mvot_jax.training.log import DataLog, Logger, Meter
from mvot_jax.training.loop import Line, Loop
from mvot_jax.training.loss import Loss, mvot_loss
from mvot_jax.training.provenance import (
  CHECKPOINTS,
  MODEL,
  OUTPUTS,
  STEPS,
  Provenance,
  StoredRun,
  summarize_model,
  users_code,
)
from mvot_jax.training.stepper import Metrics, Stepper, mean_metrics

_CHANGEABLE_SETTINGS = ("loss", "seed", "batch_size", "settings")  # By `accept_changes`.
_LEARNING_RATE = 1e-3

OnLog = Callable[[int, dict[str, float]], Mapping[str, float] | None]
OnCheckpoint = Callable[[int, Model], object]
Data = Sequence[Episode] | Batch | Sequence[Batch]
DataSampler = Callable[[int, Model], Data]


class Trainer:
  """Trains a model's `params`, with sharding, gradient accumulation, checkpoints and resume.

  Args:
    model: Where training starts. It is left as it is.
    loss: `(model, batch) -> {name: (sum, count)}`. The loss is the sum of the terms' means, each
      over the whole step. A term `(sum, count, weight)` is scaled, and with weight 0 only logged.
      By default it is `mvot_loss(model)`. Bind arrays to it with `jax.tree_util.Partial`.
    optimizer: Any optax transformation. By default, AdamW at a rate of 1e-3.
    out: A folder for the log, the checkpoints and the model. A trainer that is made again with
      the same folder goes on from its last checkpoint. It refuses to if the loss, the optimizer,
      the episodes or anything else that decides the run has changed.
    batch_size: How many episodes a step takes from a list.
    micro_batch: The most rows on a device at once; 0 for all that fit.
    group_size: How many adjacent episodes stay together when a step is cut into micro-batches. The
      loss sees one micro-batch at a time, so a loss that compares rows, as DPO's does, needs this.
    mesh: Devices, such as "fsdp=4,tensor=2". By default the model's, or those that share a batch.
    attention: The kernel: auto, dense, blocked, splash (TPU), triton or cudnn (NVIDIA).
    round_products: Rounds the operands of a float32 model's products to bfloat16 while the gradient
      is computed. That is faster on a device with bfloat16 units.
    seed: Seeds the order of a list, and `batch.key`.
    log_every: Steps between the lines of the log.
    save_every: Steps between checkpoints.
    logger: Called with the step and the metrics of each line of the log, on the first host.
    settings: JSON that a resumed run must share, such as the version of a file that you read.
    accept_changes: Goes on from the checkpoint although the loss, the optimizer's rates, the
      episodes, the seed, the batch size or `settings` have changed.

  Attributes:
    data_log: Notes which problems it trains on, for the model's `data_record`.
  """

  def __init__(
    self,
    model: Model,
    loss: Loss | None = None,
    optimizer: optax.GradientTransformation | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    batch_size: int = 8,
    micro_batch: int = 0,
    group_size: int = 1,
    mesh: str = "",
    attention: str = "auto",
    round_products: bool = False,
    seed: int = 0,
    log_every: int = 50,
    save_every: int = 500,
    settings: Mapping[str, Any] | None = None,
    logger: Logger | None = None,
    accept_changes: bool = False,
  ):
    if min(batch_size, group_size) < 1 or seed < 0:
      raise ValueError("batch_size and group_size must be 1 or more, and seed 0 or more")
    if not (logger is None or callable(logger)):
      raise ValueError("a logger is a function of the step and the figures")
    _check_arguments(model, loss, optimizer)
    config = LoopConfig(micro_batch=micro_batch, log_every=log_every, save_every=save_every)
    self._batch_size, self._group_size, self._seed = batch_size, group_size, seed
    self._out = None if out is None else epath.Path(out).expanduser()
    stored = StoredRun.read(self._out) if self._out else StoredRun()
    loss = stored.restore_loss(loss or mvot_loss(model))
    optimizer = optimizer or optax.adamw(_LEARNING_RATE)
    self._provenance = None
    if self._out:
      parts = {"loss": loss, "optimizer": optimizer}
      self._provenance = self._make_provenance(self._out, model, parts, accept_changes)

    devices = model.network.mesh
    if mesh or not devices:
      devices = sharding.make_mesh(mesh or sharding.data_parallel(batch_size))
    network = model.network.for_training().on_mesh(devices, attention)
    placed = dataclasses.replace(model, network=network)
    self._stepper = Stepper(placed, loss, optimizer, seed, micro_batch, group_size, round_products)
    state = self._stepper.first_state(network.params)

    with self._lock_folder():
      if self._out:
        run_settings = self._run_settings(settings or {}, model, loss, state, stored)
        self._claim_folder(self._out, run_settings, stored, accept_changes)
      self._loop = Loop(state, config, self._out, STEPS, logger)
      self.data_log = DataLog(model, self._out and self._out / CHECKPOINTS, self.steps_done)
    self._model = self._model_with(self._loop.state.params)
    self._meter = Meter(placed) if out or logger else None

  @property
  def model(self) -> Model:
    """The model with the current weights."""
    params = self._loop.state.params
    is_current = self._model.network.params is params
    if not is_current or len(self._model.history) != len(self._loop.log.lines):
      self._model = self._model_with(params)
    return self._model

  @property
  def steps_done(self) -> int:
    """How many updates have been made, those before a resume included."""
    return self._loop.steps_done

  def step(self, episodes: Data) -> dict[str, float]:
    """Makes one update from episodes or batches, and returns the means of the terms."""
    state, metrics = self._compute_update(episodes)
    means = mean_metrics([metrics])
    _check_finite(means, self.steps_done + 1)
    self._loop.advance(state, metrics)
    if self.steps_done % self._loop.config.save_every == 0:
      self.save()
    elif self.steps_done % self._loop.config.log_every == 0:
      self._loop.write_line(self._add_speed)
    return means

  def save(self) -> None:
    """Writes a checkpoint and the model to `out`. `step` does so every `save_every` steps."""
    with self._lock_folder(), contextlib.closing(self._loop.log):
      self._loop.write_line(self._add_speed)
      self._loop.save(self._write_records)
      self._write_provenance()
      if self._out:
        store.write(self.model, self._out / MODEL)

  def fit(
    self,
    source: Sequence[Episode] | DataSampler,
    steps: int,
    *,
    validation: Data = (),
    keep_last: bool = False,
    on_log: OnLog | None = None,
    on_checkpoint: OnCheckpoint | None = None,
  ) -> Model:
    """Trains until `steps_done` is `steps`, and returns the model, which it also saves in `out`.

    Args:
      source: A list of episodes, which is shuffled for each epoch; or a function of the step,
        from 0, and the current model. If it depends on nothing else, a run resumes exactly.
      steps: The number of updates in all.
      validation: Episodes on which the loss is measured at each checkpoint. The model is then the
        checkpoint where that was lowest, and otherwise the last.
      keep_last: Returns the last checkpoint all the same.
      on_log: Called with the step and the metrics of each line of the log. It may return more.
      on_checkpoint: Called with the step and the model, just before each checkpoint.
    """
    if not (callable(source) or isinstance(source, Batch)):
      source = list(source)
    sample_data = source if callable(source) else self._sample_in_epochs(source)
    validation = _as_list(validation or ())
    held_out = self._pack(validation, self._batch_size) if validation else []
    self._check_data({"episodes": source, "validation_episodes": validation or None}, steps)
    return self._train(sample_data, steps, held_out, keep_last, on_log, on_checkpoint)

  def _train(
    self,
    sample_data: DataSampler,
    steps: int,
    held_out: Sequence[Batch],
    keep_last: bool,
    on_log: OnLog | None,
    on_checkpoint: OnCheckpoint | None,
  ) -> Model:
    """Runs the loop on what `sample_data` returns, and then stores and returns the chosen model."""

    def complete_line(line: Line, validates: bool) -> Line:
      if validates and held_out:
        line |= self._validate(held_out)
      if on_log and (more := on_log(self.steps_done, dict(line))):
        line |= {name: np.asarray(value).item() for name, value in more.items()}
      _check_finite(line, self.steps_done)
      return self._add_speed(line)

    with self._lock_folder():
      try:
        self._loop.run(
          steps,
          update=lambda step: self._compute_update(sample_data(step, self.model)),
          complete_line=complete_line,
          headline=_headline,
          on_checkpoint=lambda step: on_checkpoint(step, self.model) if on_checkpoint else None,
          before_save=self._write_records,
        )
      finally:  # However training ends, the provenance must mark the values that it has changed.
        with contextlib.suppress(OSError):  # A full disk must not hide why it ended.
          self._write_provenance()
      state = self._loop.state
      has_best = held_out and not keep_last and math.isfinite(np.asarray(state.best_loss))
      model = self._model_with(self._stepper.best_params(state) if has_best else state.params)
      if self._out:
        store.write(model, self._out / MODEL)
    return model

  def _compute_update(self, data: Data) -> tuple[TrainState, Metrics]:
    """Returns the state after one step on the data, and the metrics of that step."""
    items = _as_list(data)
    batches = self._pack(items, len(items))
    self.data_log.note(items)
    if self._meter:
      self._meter.count(batches)
    numbered = enumerate(batches, self.steps_done * len(batches))
    return self._stepper.step(self._loop.state, numbered, self._watch)

  def _watch(self, parts: Sequence[Any]) -> Iterable[Any]:
    """Returns the items of a loop within a step unchanged. A subclass may add a progress bar."""
    return parts

  def _pack(self, items: list[Any], size: int) -> list[Batch]:
    """Packs episodes into batches of `size`, with empty rows so that devices share them evenly."""
    if not items:
      raise ValueError("a step needs one or more episodes")
    if all(isinstance(item, Batch) for item in items):
      return items
    positions = self.model.network.config.max_position_embeddings
    rows = size + -size % (sharding.batch_shards(self._stepper.mesh) * self._group_size)
    parts = (items[start : start + size] for start in range(0, len(items), size))
    return [pack(self.model.processor, part, positions, rows) for part in parts]

  def _sample_in_epochs(self, episodes: Sequence[Episode] | Batch) -> DataSampler:
    """Returns a source that goes through the episodes in a new random order in each epoch."""
    if isinstance(episodes, Batch):
      return lambda *_: episodes
    if not episodes:
      raise ValueError("fit needs one or more episodes")
    self.data_log.note(episodes)

    def sample_data(step: int, _: Model) -> list[Episode]:
      epoch, start = divmod(step * self._batch_size, len(episodes))
      epochs = range(epoch, epoch + 1 + (start + self._batch_size) // len(episodes))
      orders = [np.random.default_rng([self._seed, e]).permutation(len(episodes)) for e in epochs]
      return [episodes[index] for index in np.concatenate(orders)[start:][: self._batch_size]]

    return sample_data

  def _add_speed(self, line: Line) -> Line:
    return (line | self._meter.read()) if self._meter else line

  def _validate(self, batches: Sequence[Batch]) -> Line:
    """Returns the validation metrics, and keeps the weights if they are the best so far."""
    metrics = self._stepper.validate(self._loop.state, batches)
    self._loop.state = self._stepper.with_best(self._loop.state, metrics["loss"])
    return {f"validation_{name}": value for name, value in metrics.items()}

  def _model_with(self, params: Any) -> Model:
    """Returns the model with these weights, and with the log and the data record so far."""
    model, history = self._stepper.model(params), list(self._loop.log.lines)
    return dataclasses.replace(model, history=history, data_record=self.data_log.record)

  def _lock_folder(self) -> contextlib.AbstractContextManager[None]:
    return outputs.lock_folder(self._out, again=True) if self._out else contextlib.nullcontext()

  def _claim_folder(
    self, out: epath.Path, settings: Mapping[str, Any], stored: StoredRun, accept_changes: bool
  ) -> None:
    """Records the run's settings in the folder, or raises if that holds another run."""
    checked = dict(settings)
    if accept_changes:
      checked |= {name: x for name, x in stored.settings.items() if name in _CHANGEABLE_SETTINGS}
    outputs.check_free(out, "train", checked, OUTPUTS)
    if self._provenance:
      self._provenance.check(latest_step(out / STEPS))
    hosts.wait_for_all("checked the folder")
    if hosts.is_first():
      outputs.claim(out, "train", settings, ())
    hosts.wait_for_all("claimed the folder")

  def _run_settings(
    self, given: Mapping[str, Any], model: Model, loss: Loss, state: TrainState, stored: StoredRun
  ) -> Mapping[str, Any]:
    """Returns the settings that a resumed run must share. `given` are the user's own."""
    return {
      "base": model.fingerprint,
      "method": [model.method, contexts.policy_name(model.processor.context)],
      "draw": model.draw if model.processor.image_format.has_canvas else None,
      "wording": outputs.digest(model.processor.task.words_to_json()),
      "loss": getattr(getattr(loss, "func", loss), "__name__", None),
      "optimizer": outputs.digest(*leaves_by_name(state)),
      "seed": self._seed,
      "batch_size": self._batch_size,
      **stored.revision_setting,
      "settings": dict(given),
    }

  def _make_provenance(
    self, out: epath.Path, model: Model, parts: Mapping[str, object], accept_changes: bool
  ) -> Provenance:
    """Returns the provenance of these parts of the run, and of the user's code in the model."""
    processor = model.processor
    code = users_code(processor.task, processor.method, processor.context, model.image_tokenizer)
    return Provenance(out, {**code, **parts}, accept_changes, summarize_model(model))

  def _check_data(self, data: Mapping[str, object], steps: int) -> None:
    """Checks that a call of `fit` has the data that the folder's run was trained on."""
    if not self._provenance:
      return
    self._provenance.begin(data, self.steps_done, steps)
    if 0 < steps <= self.steps_done:
      done = f"{self._out} has {self.steps_done} steps already, so none is made"
      warnings.warn(f"{done}; for other settings or data, choose another folder", stacklevel=3)

  def _write_records(self) -> None:
    """Writes the provenance and the data record, which must be saved before each checkpoint."""
    self._write_provenance()
    self.data_log.save()

  def _write_provenance(self) -> None:
    if self._provenance:
      self._provenance.write()


def _as_list(data: Data) -> list[Any]:
  return [data] if isinstance(data, Batch | Episode) else list(data)


def _headline(line: Line) -> dict[str, str]:
  """Returns the reward for the progress bar, or else the loss. A policy's loss stays near 0."""
  name = "reward" if "reward" in line else "loss"
  return {name: f"{line[name]:.4f}"}


def _check_arguments(model: Model, loss: object, optimizer: object) -> None:
  """Raises if the model cannot be trained with this loss and optimizer. None is the default."""
  if loss is mvot_loss or not (loss is None or callable(loss)):
    raise ValueError("a loss is a function of the model and a batch, such as mvot_loss(model)")
  if optimizer is not None and not hasattr(optimizer, "update"):
    raise ValueError("an optimizer is an optax transformation, such as optax.adamw(1e-3)")
  if not model.network.adapter and model.network.is_quantized:
    raise ValueError("quantized weights cannot be trained; add an adapter with model.with_lora()")
  if not model.network.adapter and model.network.dtype != np.float32:
    advice = "load it in float32, or train an adapter"
    warnings.warn(f"small updates vanish in {model.network.dtype}; {advice}", stacklevel=3)


def _check_finite(line: Line, step: int) -> None:
  if not math.isfinite(sum(line.values())):
    raise FloatingPointError(
      f"the loss or its gradient is not finite by step {step}; the last checkpoint is intact"
    )
