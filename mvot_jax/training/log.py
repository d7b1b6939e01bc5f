"""A run's figures, in `train.jsonl`, in TensorBoard, and for a logger of the user's."""

import functools
import importlib
import json
import math
import time
import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from mvot_jax.api import Model
from mvot_jax.checkpoints.data_record import NOTE, DataRecord, Hashes
from mvot_jax.checkpoints.tensors import tensor_shapes
from mvot_jax.episode import Episode
from mvot_jax.io import files, hosts
from mvot_jax.model import hardware
from mvot_jax.model.config import TransformerConfig
from mvot_jax.sequences.batch import Batch
from mvot_jax.sequences.rows import TreeShape
from mvot_jax.task import Problem

FILE, TENSORBOARD = "train.jsonl", "tensorboard"
_OF_SPEED = ("tokens_a_second", "flop_utilisation")

Logger = Callable[[int, Mapping[str, float]], object]


def read_lines(folder: epath.Path) -> list[dict[str, Any]]:
  """A kill may have cut the last one short."""
  written = files.read_text(folder / FILE) if (folder / FILE).exists() else ""
  return [json.loads(line) for line in written.split("\n")[:-1] if line.strip()]


def _repeatable(line: Mapping[str, Any]) -> dict[str, Any]:
  return {name: value for name, value in line.items() if name not in _OF_SPEED}


class Log:
  """Lines from after `first_step` are dropped: those steps run again. The folder is optional.

  Attributes:
    lines: Without the figures of speed, so that the same run gives the same model files.
  """

  def __init__(self, folder: epath.Path | None, first_step: int, logger: Logger | None = None):
    self._stored = [x for x in read_lines(folder) if x["step"] <= first_step] if folder else []
    self.lines = list(map(_repeatable, self._stored))
    self._folder = folder if hosts.is_first() else None
    self._logger = logger if hosts.is_first() else None
    self._board: Any = None
    if self._folder:
      files.write_json_lines(self._folder / FILE, self._stored)

  def write(self, step: int, figures: Mapping[str, float]) -> None:
    after = self.lines[-1]["step"] if self.lines else 0
    self._stored.append({"step": step, **figures})
    self.lines.append(_repeatable(self._stored[-1]))
    if self._folder:
      self._store(self._folder, step, after, figures)
    if self._logger:
      self._logger(step, dict(figures))

  def _store(self, folder: epath.Path, step: int, after: int, figures: Mapping[str, float]) -> None:
    if files.is_remote(path := folder / FILE):  # A bucket cannot append.
      files.write_json_lines(path, self._stored)
    else:
      with path.open("a") as file:
        file.write(json.dumps(self._stored[-1]) + "\n")
    if not self._board:
      import tensorboardX  # Only a run that is logged needs it.

      self._board = tensorboardX.SummaryWriter(str(folder / TENSORBOARD), purge_step=after + 1)
    for name, value in figures.items():
      self._board.add_scalar(name, value, step)

  def close(self) -> None:
    """It opens again at the next line."""
    if self._board:
      self._board.close()
      self._board = None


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


_TRIES = 5


class Meter:
  """Padding counts for nothing. The time is the clock's, so it has data, compiling and saving."""

  def __init__(self, model: Model):
    self._sizes, self._pad = model.network.config, model.processor.vocabulary.pad
    self._trains_blocks, mesh = not model.network.adapter, model.network.mesh
    assert mesh is not None
    device = mesh.local_devices[0]
    # CPU devices share their host's cores, and each can use them all.
    count = jax.process_count() if device.platform == "cpu" else mesh.size
    self._peak = count * matmul_peak(device, model.network.dtype)
    self._counted = list[tuple[Any, float]]()
    self._start = time.perf_counter()

  def count(self, batches: Sequence[Batch]) -> None:
    for batch in batches:
      flops = row_flops(self._sizes, batch.shape, self._trains_blocks) / batch.tokens.shape[1]
      self._counted.append(((batch.tokens != self._pad).sum(), flops))

  def read(self) -> dict[str, float]:
    """Since the last reading. Call it once the devices have finished."""
    tokens, flops = np.array(jax.device_get(self._counted), float).reshape(-1, 2).T
    start, self._start, self._counted = self._start, time.perf_counter(), []
    seconds = self._start - start
    return {
      "tokens_a_second": float(tokens.sum() / seconds),
      "flop_utilisation": float(tokens @ flops / seconds / self._peak),
    }


@functools.cache
def matmul_peak(device: jax.Device, dtype: np.dtype) -> float:
  """FLOPs a second in one large product, at best."""
  profile = hardware.device_profile(device)
  side = profile.matmul_side
  x = jax.device_put(np.ones((side, side), profile.operand_dtype(dtype)), device)
  times = timeit.repeat(lambda: jnp.matmul(x, x).block_until_ready(), number=1, repeat=_TRIES)
  return 2 * side**3 / min(times)


def row_flops(sizes: TransformerConfig, shape: TreeShape, trains_blocks: bool) -> float:
  """Counted by formula, without rematerialization: the compiler counts a scanned layer once."""
  blocks = _block_weights(sizes)
  targets, layers = shape.branches * shape.leaves, sizes.num_hidden_layers
  leaf_pairs = shape.leaves * (shape.trunk + shape.stem) + (shape.words**2 + shape.frame**2) / 2
  context_pairs = shape.trunk**2 / 2 + shape.branches * shape.stem * (shape.trunk + shape.stem / 2)
  needed = (layers - 1) / layers  # Of the last layer, context needs no more than keys and values.
  return (
    (6 if trains_blocks else 4) * blocks * (needed * shape.context + targets)
    + 12 * layers * sizes.hidden_size * (needed * context_pairs + shape.branches * leaf_pairs)
    + 6 * sizes.hidden_size * sizes.vocab_size * targets
  )


@functools.cache  # It is asked for at every step.
def _block_weights(sizes: TransformerConfig) -> int:
  return sum(math.prod(size) for name, size in tensor_shapes(sizes).items() if "_proj" in name)


_DATA_FILE, _DATA_FORMAT_VERSION = "data.json", 1


def record_before_training(model: Model) -> DataRecord:
  """Returns the model's record. One that was trained and has none may have met anything."""
  if model.data_record is not None:
    return model.data_record
  return DataRecord.unknown(model.tasks if model.history else ())


class DataLog:
  """What a trainer has trained on so far.

  An episode from `Model.episode` says which problem it is. Of any other episode, and of a packed
  batch, the record says only that they are unknown, unless their source reports them here.

  Args:
    model: Where training began.
    folder: The run's folder of checkpoints, if it has one.
    steps_done: How many steps the run made before it resumed.

  Attributes:
    has_gap: Whether those steps left no record, as with a run that an earlier release began.
      Whoever can tell their data all the same sets it to False.
  """

  def __init__(self, model: Model, folder: epath.Path | None, steps_done: int):
    self._record, self._unknown = record_before_training(model), DataRecord.unknown(model.tasks)
    self._path = folder / _DATA_FILE if folder else None
    self._followed: Callable[[], DataRecord] = DataRecord
    self._is_reported, self.has_gap = False, steps_done > 0
    if steps_done and self._path and self._path.exists():
      stored = files.read_versioned(self._path, _DATA_FORMAT_VERSION)
      with files.located(self._path):
        self._record |= DataRecord.from_json(stored)
      self.has_gap = False

  @property
  def record(self) -> DataRecord:
    return self._record | self._unknown if self.has_gap else self._record

  def follow(self, record: Callable[[], DataRecord]) -> None:
    """Takes the record from a source that keeps its own: now, and at each checkpoint."""
    self._followed, self._is_reported = record, True
    self._record |= record()

  def report(self, problems: Iterable[Problem]) -> None:
    """Takes the problems of a source that makes its own episodes of them.

    A problem that a command draws afresh has no id. The record names its simulator instead.
    """
    self._is_reported = True
    listed = (x for x in problems if x.id or not x.definition.splits_by_hash())
    self._record |= DataRecord(trained_on=Hashes.from_problems(listed))

  def note(self, data: object) -> None:
    """Takes what a step trains on: episodes, or packed batches."""
    if self._is_reported:
      return
    items = data if isinstance(data, list | tuple) else [data]
    hashes = [item.notes.get(NOTE) if isinstance(item, Episode) else None for item in items]
    self._record |= DataRecord(trained_on=Hashes.from_bytes(b"".join(filter(None, hashes))))
    if not all(hashes):
      self._record |= self._unknown

  def save(self) -> None:
    """Comes before a checkpoint, so that no checkpoint has steps that the file lacks."""
    self._record |= self._followed()
    if self._path and hosts.is_first():
      self._path.parent.mkdir(parents=True, exist_ok=True)
      files.write_json(
        self._path, {"format_version": _DATA_FORMAT_VERSION, **self.record.to_json()}
      )
