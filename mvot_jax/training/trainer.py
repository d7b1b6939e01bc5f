"""The training loop, for any loss and any optimizer."""

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import optax
from etils import epath
from tqdm.auto import tqdm

from mvot_jax.api import Model
from mvot_jax.checkpoints import folders, store
from mvot_jax.episode import Episode
from mvot_jax.io import hosts, outputs
from mvot_jax.io.outputs import exclusive
from mvot_jax.model import sharding
from mvot_jax.sequences import contexts
from mvot_jax.sequences.batch import Batch, pack
from mvot_jax.training import log, provenance
from mvot_jax.training.checkpoints import Checkpoints, TrainState, by_name, latest_step
from mvot_jax.training.config import LoopConfig
from mvot_jax.training.log import DataLog, Meter
from mvot_jax.training.loss import Loss, as_begun, mvot_loss
from mvot_jax.training.provenance import Provenance
from mvot_jax.training.stepper import Figures, Stepper, means

MODEL, CHECKPOINTS = "model", "checkpoints"
OUTPUTS = (MODEL, CHECKPOINTS, log.FILE, log.TENSORBOARD, folders.INDEX)
# The settings of a run that 0.2 began lack this one. Its default loss had distances in raw units.
REVISION = "revision"
_CHANGEABLE = ("loss", "seed", "batch_size", "settings")
_LEARNING_RATE = 1e-3

OnLog = Callable[[int, dict[str, float]], Mapping[str, float] | None]
Data = Sequence[Episode] | Batch | Sequence[Batch]
Episodes = Sequence[Episode] | Callable[[int, Model], Data]


class WholeSettings(dict[str, Any]):
  """A command's, to which a trainer adds none: stored runs are known by just these.

  Attributes:
    provenance: Of the user's code, which the command has looked at before any of it ran.
  """

  def __init__(self, settings: Mapping[str, Any], provenance: Provenance | None = None):
    super().__init__(settings)
    self.provenance = provenance


class StepAbandoned(Exception):
  """Raised within a step after SIGTERM, so that `fit` saves the step before and stops."""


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
    seed: Seeds the order of a list, and `batch.key`.
    log_every: Steps between the lines of the log.
    save_every: Steps between checkpoints.
    logger: Called with the step and the figures of each line of the log, on the first host.
    settings: JSON that a resumed run must share, such as the version of a file that you read.
    accept_changes: Goes on from the checkpoint although the loss, the optimizer's rates, the
      episodes, the seed, the batch size or `settings` have changed.

  Attributes:
    steps_done: How many updates have been made, those before a resume included.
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
    seed: int = 0,
    log_every: int = 50,
    save_every: int = 500,
    settings: Mapping[str, Any] | None = None,
    logger: log.Logger | None = None,
    accept_changes: bool = False,
  ):
    if min(batch_size, group_size) < 1 or seed < 0:
      raise ValueError("batch_size and group_size must be 1 or more, and seed 0 or more")
    if not (logger is None or callable(logger)):
      raise ValueError("a logger is a function of the step and the figures")
    loss, optimizer = _checked_parts(model, loss, optimizer)
    self._loop = LoopConfig(micro_batch=micro_batch, log_every=log_every, save_every=save_every)
    self._batch_size, self._group_size, self._seed = batch_size, group_size, seed
    self._is_a_commands = isinstance(settings, WholeSettings)
    self._out = None if out is None else epath.Path(out).expanduser()
    begun = _begun_with(self._out) if self._out else {}
    if begun and REVISION not in begun:
      loss = as_begun(loss, begun.get("loss"))
    self._provenance = self._provenance_of(model, loss, optimizer, settings, accept_changes)
    self._about = provenance.about(model) if self._out and not self._is_a_commands else {}
    self._open_checkpoints: Checkpoints | None = None
    devices = model.network.mesh
    if mesh or not devices:
      devices = sharding.make_mesh(mesh or sharding.data_parallel(batch_size))
    placed = dataclasses.replace(
      model, network=model.network.for_training().on_mesh(devices, attention)
    )
    self._stepper = Stepper(placed, loss, optimizer, seed, micro_batch, group_size)
    self.steps_done, self._state = 0, self._stepper.first_state(placed.network.params)
    self._pending: list[Figures] = []  # Left on the device, so that the host can run ahead.
    with self._holding_the_folder():
      if self._out:
        identity = self._identity(model, loss, settings, begun)
        meant = {name: begun[name] for name in _CHANGEABLE if accept_changes and name in begun}
        outputs.check_free(self._out, "train", {**identity, **meant}, OUTPUTS)
        if self._provenance:
          self._provenance.check(latest_step(self._out / CHECKPOINTS / "steps"))
        self._claim(self._out, identity)
        with Checkpoints(self._out / CHECKPOINTS / "steps") as checkpoints:
          self.steps_done, self._state = checkpoints.restore(self._state)
      self._log = log.Log(self._out, self.steps_done, logger)
      self.data_log = DataLog(model, self._out and self._out / CHECKPOINTS, self.steps_done)
    self._saved, self._model = self.steps_done, self._with(self._state.params)
    self._meter = Meter(placed) if out or logger else None

  @property
  def model(self) -> Model:
    """The model with the current weights."""
    is_current = self._model.network.params is self._state.params
    if not is_current or len(self._model.history) != len(self._log.lines):
      self._model = self._with(self._state.params)
    return self._model

  def step(self, episodes: Data) -> dict[str, float]:
    """Makes one update from episodes or packed batches, and returns the means of the terms."""
    state, figures = self._updated(episodes)
    found = _checked(means([figures]), self.steps_done + 1)
    self._advance(state, figures)
    if self.steps_done % self._loop.save_every == 0:
      self.save()
    elif self.steps_done % self._loop.log_every == 0:
      self._write(self._figures())
    return found

  def save(self) -> None:
    """Writes a checkpoint and the model to `out`. `step` does so every `save_every` steps."""
    with self._holding_the_folder(), contextlib.closing(self._log):
      if self._pending:
        self._write(self._figures())
      with self._checkpoints() as checkpoints:
        self._save(checkpoints)
      self._write_provenance()
      if self._out:
        store.write(self.model, self._out / MODEL)

  def fit(
    self,
    source: Episodes,
    steps: int,
    *,
    validation: Data = (),
    keep_last: bool = False,
    on_log: OnLog | None = None,
    on_checkpoint: Callable[[int, Model], object] | None = None,
  ) -> Model:
    """Trains until `steps_done` is `steps`, and returns the model, which it also saves in `out`.

    Args:
      source: A list of episodes, which is shuffled for each epoch; or a function of the step,
        from 0, and the current model. If it depends on nothing else, a run resumes exactly.
      steps: The number of updates in all.
      validation: Episodes on which the loss is measured at each checkpoint. The model is then the
        checkpoint where that was lowest, and otherwise the last.
      keep_last: Returns the last checkpoint all the same.
      on_log: Called with the step and the figures of each line of the log. It may return more.
      on_checkpoint: Called with the step and the model, just before each checkpoint.
    """
    if not (callable(source) or isinstance(source, Batch)):
      source = list(source)
    draw = source if callable(source) else self._shuffled(source)
    validation = _listed(validation or ())
    held_out = self._batches(validation, self._batch_size) if validation else []
    self._begin({"episodes": source, "validation_episodes": validation or None}, steps)
    return self._fit(draw, steps, held_out, keep_last, on_log, on_checkpoint)

  def _fit(
    self,
    draw: Callable[[int, Model], Data],
    steps: int,
    held_out: Sequence[Batch],
    keep_last: bool,
    on_log: OnLog | None,
    on_checkpoint: Callable[[int, Model], object] | None,
  ) -> Model:
    bar = tqdm(
      desc="training",
      initial=self.steps_done,
      total=steps,
      mininterval=2,
      disable=not hosts.is_first(),
    )

    def write_line(validates: bool) -> None:
      line = self._figures()
      line |= self._validate(held_out) if validates and held_out else {}
      more = (on_log and on_log(self.steps_done, dict(line))) or {}
      line |= {name: np.asarray(value).item() for name, value in more.items()}
      self._write(_checked(line, self.steps_done))
      self._show(bar, line)

    with self._holding_the_folder():
      with self._fitting() as checkpoints, contextlib.closing(self._log), bar:
        for step in range(first := self.steps_done + 1, steps + 1):
          try:
            self._advance(*self._updated(draw(step - 1, self.model)))
          except StepAbandoned:
            if self._pending:
              write_line(validates=False)
            self._save(checkpoints)
            raise _stopped(self.steps_done) from None
          validates = step % self._loop.save_every == 0 or step == steps
          must_stop = bool(checkpoints and checkpoints.must_stop(step))
          if validates or must_stop or step % self._loop.log_every == 0:
            write_line(validates)
          elif step == first:  # So that the bar need not wait for the log's first line.
            self._show(bar, means(self._pending))
          bar.update()
          if validates and on_checkpoint:
            on_checkpoint(step, self.model)
          if validates or must_stop:
            self._save(checkpoints)
          if must_stop and step < steps:
            raise _stopped(step)
      has_best = held_out and not keep_last and math.isfinite(np.asarray(self._state.best_loss))
      model = self._with(self._stepper.best_params(self._state) if has_best else self._state.params)
      if self._out:
        store.write(model, self._out / MODEL)
    return model

  @contextlib.contextmanager
  def _fitting(self) -> Iterator[Checkpoints | None]:
    """Keeps the checkpoints open. However `fit` ends, the provenance learns what it has changed."""
    with self._checkpoints() as self._open_checkpoints:
      try:
        yield self._open_checkpoints
      finally:
        self._open_checkpoints = None
        with contextlib.suppress(OSError):  # A full disk must not hide why `fit` ended.
          self._write_provenance()

  def _show(self, bar: tqdm, figures: Mapping[str, float]) -> None:
    """Shows the reward if there is one, since a policy gradient's loss is about 0 throughout."""
    name = "reward" if "reward" in figures else "loss"
    bar.set_postfix({name: f"{figures[name]:.4f}"}, refresh=False)

  def _updated(self, data: Data) -> tuple[TrainState, Figures]:
    data = _listed(data)
    batches = self._batches(data)
    self.data_log.note(data)
    if self._meter:
      self._meter.count(batches)
    return self._stepper.step(
      self._state, enumerate(batches, self.steps_done * len(batches)), self._watched
    )

  def _watched(self, parts: Sequence[Any]) -> Iterable[Any]:
    """Returns the parts of a step, for one of its loops. A subclass may show their progress."""
    return parts

  def _advance(self, state: TrainState, figures: Figures) -> None:
    self._state, self.steps_done = state, self.steps_done + 1
    self._pending.append(figures)

  def _batches(self, data: Data, size: int = 0) -> list[Batch]:
    """Episodes get empty rows beside them, so that the devices can share them evenly."""
    if not (items := _listed(data)):
      raise ValueError("a step needs one or more episodes")
    if all(isinstance(item, Batch) for item in items):
      return items
    processor, network, size = self.model.processor, self.model.network, size or len(items)
    rows = size + -size % (sharding.batch_shards(self._stepper.mesh) * self._group_size)
    parts = (items[start : start + size] for start in range(0, len(items), size))
    return [pack(processor, part, network.config.max_position_embeddings, rows) for part in parts]

  def _shuffled(self, episodes: Sequence[Episode]) -> Callable[[int, Model], Data]:
    if isinstance(episodes, Batch):
      return lambda *_: episodes
    if not (episodes := list(episodes)):
      raise ValueError("fit needs one or more episodes")
    self.data_log.note(episodes)

    def draw(step: int, _: Model) -> list[Episode]:
      epoch, start = divmod(step * self._batch_size, len(episodes))
      epochs = range(epoch, epoch + 1 + (start + self._batch_size) // len(episodes))
      orders = [np.random.default_rng([self._seed, e]).permutation(len(episodes)) for e in epochs]
      return [episodes[index] for index in np.concatenate(orders)[start:][: self._batch_size]]

    return draw

  def _figures(self) -> dict[str, float]:
    pending, self._pending = self._pending, []
    return means(pending)

  def _write(self, figures: dict[str, float]) -> None:
    self._log.write(self.steps_done, figures | (self._meter.read() if self._meter else {}))

  def _validate(self, batches: Sequence[Batch]) -> dict[str, float]:
    scores = self._stepper.validate(self._state, batches)
    self._state = self._stepper.with_best(self._state, scores["loss"])
    return {f"validation_{name}": value for name, value in scores.items()}

  def _with(self, params: Any) -> Model:
    model, history = self._stepper.model(params), list(self._log.lines)
    return dataclasses.replace(model, history=history, data_record=self.data_log.record)

  def _save(self, checkpoints: Checkpoints | None) -> None:
    if checkpoints and self._saved != self.steps_done:
      self._write_provenance()
      self.data_log.save()
      checkpoints.save(self.steps_done, self._state)
      self._saved = self.steps_done

  def _checkpoints(self) -> contextlib.AbstractContextManager[Checkpoints | None]:
    return Checkpoints(self._out / CHECKPOINTS / "steps") if self._out else contextlib.nullcontext()

  def _holding_the_folder(self) -> contextlib.AbstractContextManager[None]:
    return exclusive(self._out, again=True) if self._out else contextlib.nullcontext()

  def _identity(
    self, model: Model, loss: Loss, given: Mapping[str, Any] | None, begun: Mapping[str, Any]
  ) -> Mapping[str, Any]:
    if isinstance(given, WholeSettings):
      return given
    function, processor = getattr(loss, "func", loss), model.processor
    own = {
      "base": model.fingerprint,
      "method": [model.method, contexts.policy_name(processor.context)],
      "wording": outputs.digest(processor.task.words_to_json()),
      "loss": getattr(function, "__name__", None),
      "optimizer": outputs.digest(*by_name(self._state)),
      "seed": self._seed,
      "batch_size": self._batch_size,
    }
    if not begun or REVISION in begun:
      own[REVISION] = 2
    return own | {"settings": dict(given or {})}

  def _provenance_of(
    self, model: Model, loss: Loss, optimizer: Any, settings: object, accept_changes: bool
  ) -> Provenance | None:
    if isinstance(settings, WholeSettings):
      return settings.provenance
    if not self._out:
      return None
    method, context = model.processor.method, model.processor.context
    parts = provenance.users_code(model.processor.task, method, context, model.image_tokenizer)
    parts |= {"loss": loss, "optimizer": optimizer} | self._further_parts()
    return Provenance(self._out, parts, accept_changes)

  def _further_parts(self) -> dict[str, object]:
    """Returns whatever else decides the run of a subclass, by name."""
    return {}

  def _begin(self, data: Mapping[str, object], steps: int) -> None:
    """Checks that a call of `fit` has the data that the folder's run was trained on."""
    if not self._provenance or self._is_a_commands:
      return
    self._provenance.begin(data, self.steps_done, steps)
    if 0 < steps <= self.steps_done:
      done = f"{self._out} has {self.steps_done} steps already, so none is made"
      warnings.warn(f"{done}; for other settings or data, choose another folder", stacklevel=3)

  def _write_provenance(self) -> None:
    if self._provenance:
      self._provenance.write(self._about)

  def _claim(self, out: epath.Path, settings: Mapping[str, Any]) -> None:
    hosts.wait_for_all("checked the folder")
    if hosts.is_first():
      outputs.claim(out, "train", settings, ())
    hosts.wait_for_all("claimed the folder")


def _listed(data: Data) -> list[Any]:
  return [data] if isinstance(data, Batch | Episode) else list(data)


def _begun_with(out: epath.Path) -> dict[str, Any]:
  """Returns the settings of the folder's run. They count for nothing once its files are gone."""
  return outputs.recorded(out, "train") if any((out / x).exists() for x in OUTPUTS) else {}


def _checked_parts(model: Model, loss: Any, optimizer: Any) -> tuple[Loss, Any]:
  if loss is mvot_loss or not (loss is None or callable(loss)):
    raise ValueError("a loss is a function of the model and a batch, such as mvot_loss(model)")
  if optimizer is not None and not hasattr(optimizer, "update"):
    raise ValueError("an optimizer is an optax transformation, such as optax.adamw(1e-3)")
  if not model.network.adapter and model.network.is_quantized:
    raise ValueError("quantized weights cannot be trained; add an adapter with model.with_lora()")
  if not model.network.adapter and model.network.dtype != np.float32:
    advice = "load it in float32, or train an adapter"
    warnings.warn(f"small updates vanish in {model.network.dtype}; {advice}", stacklevel=3)
  return loss or mvot_loss(model), optimizer or optax.adamw(_LEARNING_RATE)


def _stopped(step: int) -> InterruptedError:
  return InterruptedError(f"SIGTERM: saved step {step}; the same command continues")


def _checked(figures: dict[str, float], step: int) -> dict[str, float]:
  if not math.isfinite(sum(figures.values())):
    raise FloatingPointError(
      f"the loss or its gradient is not finite by step {step}; the last checkpoint is intact"
    )
  return figures
