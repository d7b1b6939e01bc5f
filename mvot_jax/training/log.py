"""What a run records as it trains: its metrics, its speed, and the problems that it has seen."""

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
_SPEED_METRICS = ("tokens_a_second", "flop_utilisation")
_DATA_FILE, _DATA_FORMAT_VERSION = "data.json", 1
_MATMUL_TRIES = 5

Logger = Callable[[int, Mapping[str, float]], object]


class Log:
  """A run's metrics, which go to `train.jsonl`, to TensorBoard and to the user's logger.

  Args:
    folder: The run's folder, or None to keep the lines only in memory.
    steps_done: Stored lines of later steps are dropped, since those steps run again.
    logger: Called with the step and the metrics of each new line, on the first host.

  Attributes:
    lines: The lines so far. They lack the speed, so that the same run gives the same model files.
  """

  def __init__(self, folder: epath.Path | None, steps_done: int, logger: Logger | None = None):
    self._stored = [x for x in read_lines(folder) if x["step"] <= steps_done] if folder else []
    self.lines = [_without_speed(line) for line in self._stored]
    self._folder = folder if hosts.is_first() else None
    self._logger = logger if hosts.is_first() else None
    self._board: Any = None
    if self._folder:
      files.write_json_lines(self._folder / FILE, self._stored)

  def write(self, step: int, metrics: Mapping[str, float]) -> None:
    """Adds one line to the log."""
    previous_step = self.lines[-1]["step"] if self.lines else 0
    line = {"step": step, **metrics}
    self._stored.append(line)
    self.lines.append(_without_speed(line))
    if self._folder:
      if files.is_remote(self._folder):  # A bucket cannot append.
        files.write_json_lines(self._folder / FILE, self._stored)
      else:
        with (self._folder / FILE).open("a") as file:
          file.write(json.dumps(line) + "\n")
      if not self._board:
        import tensorboardX  # Only a run that is logged needs it.

        path = str(self._folder / TENSORBOARD)
        self._board = tensorboardX.SummaryWriter(path, purge_step=previous_step + 1)
      for name, value in metrics.items():
        self._board.add_scalar(name, value, step)
    if self._logger:
      self._logger(step, dict(metrics))

  def close(self) -> None:
    """Closes TensorBoard's file. The next line opens a new one."""
    if self._board:
      self._board.close()
      self._board = None


def read_lines(folder: epath.Path) -> list[dict[str, Any]]:
  """Returns the lines of a folder's log, without a last one that a kill has cut short."""
  written = files.read_text(folder / FILE) if (folder / FILE).exists() else ""
  return [json.loads(line) for line in written.split("\n")[:-1] if line.strip()]


def _without_speed(line: Mapping[str, Any]) -> dict[str, Any]:
  return {name: value for name, value in line.items() if name not in _SPEED_METRICS}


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

  def __call__(self, step: int, metrics: Mapping[str, float]) -> None:
    if self._run is None:  # The run starts only here, since only the first host logs.
      try:
        self._run = self._wandb.init(**{"reinit": "finish_previous", **self._settings})
      except self._wandb.Error as error:
        raise ValueError(f"Weights & Biases: {error}") from error
      # The step of wandb may never decrease, but ours does when a run resumes from a checkpoint.
      self._run.define_metric("*", step_metric="step")
    self._run.log({"step": step, **metrics})


class Meter:
  """A meter of tokens per second, and of the share of the devices' peak FLOPs that is used.

  Padding is not counted. The time is wall-clock time, so it includes data, compiling and saving.
  """

  def __init__(self, model: Model):
    self._sizes, self._pad = model.network.config, model.processor.vocabulary.pad
    self._trains_blocks = not model.network.adapter
    mesh = model.network.mesh
    assert mesh is not None
    device = mesh.local_devices[0]
    # CPU devices share their host's cores, and each can use them all.
    count = jax.process_count() if device.platform == "cpu" else mesh.size
    self._peak = count * matmul_peak(device, model.network.dtype)
    self._counted = list[tuple[Any, float]]()
    self._start = time.perf_counter()

  def count(self, batches: Sequence[Batch]) -> None:
    """Adds the tokens and the FLOPs of one step's batches."""
    for batch in batches:
      flops = row_flops(self._sizes, batch.shape, self._trains_blocks) / batch.tokens.shape[1]
      self._counted.append(((batch.tokens != self._pad).sum(), flops))

  def read(self) -> dict[str, float]:
    """Returns the speed since the last reading, and resets. Call it once the devices are done."""
    tokens, flops = np.array(jax.device_get(self._counted), float).reshape(-1, 2).T
    now = time.perf_counter()
    seconds = now - self._start
    self._start, self._counted = now, []
    return {
      "tokens_a_second": float(tokens.sum() / seconds),
      "flop_utilisation": float(tokens @ flops / seconds / self._peak),
    }


@functools.cache
def matmul_peak(device: jax.Device, dtype: np.dtype) -> float:
  """Returns the device's FLOPs per second in one large matrix product, at best."""
  profile = hardware.device_profile(device)
  side = profile.matmul_side
  x = jax.device_put(np.ones((side, side), profile.operand_dtype(dtype)), device)
  times = timeit.repeat(
    lambda: jnp.matmul(x, x).block_until_ready(), number=1, repeat=_MATMUL_TRIES
  )
  return 2 * side**3 / min(times)


def row_flops(sizes: TransformerConfig, shape: TreeShape, trains_blocks: bool) -> float:
  """Returns the FLOPs of training on one row, without rematerialization.

  They are counted by formula, because the compiler counts a scanned layer only once.
  """
  blocks = _count_block_weights(sizes)
  targets, layers = shape.branches * shape.leaves, sizes.num_hidden_layers
  leaf_pairs = shape.leaves * (shape.trunk + shape.stem) + (shape.words**2 + shape.frame**2) / 2
  context_pairs = shape.trunk**2 / 2 + shape.branches * shape.stem * (shape.trunk + shape.stem / 2)
  logits = sizes.new_tokens or sizes.vocab_size  # A language model's codes need no others.
  needed = (layers - 1) / layers  # In the last layer, the context needs only keys and values.
  return (
    (6 if trains_blocks else 4) * blocks * (needed * shape.context + targets)
    + 12 * layers * sizes.hidden_size * (needed * context_pairs + shape.branches * leaf_pairs)
    + 6 * sizes.hidden_size * logits * targets
  )


@functools.cache  # It is asked for at every step.
def _count_block_weights(sizes: TransformerConfig) -> int:
  return sum(math.prod(size) for name, size in tensor_shapes(sizes).items() if "_proj" in name)


def record_before_training(model: Model) -> DataRecord:
  """Returns the model's data record. A trained model without one gets a record of unknown data."""
  if model.data_record is not None:
    return model.data_record
  return DataRecord.unknown(model.tasks if model.history else ())


class DataLog:
  """The record of what a trainer has trained on so far.

  An episode from `Model.episode` carries its problem's hash. Any other episode, and any packed
  batch, is recorded as unknown data, unless its source calls `report` or `follow`.

  Args:
    model: Where training began.
    folder: The run's folder of checkpoints, if it has one.
    steps_done: How many steps the run made before it resumed.

  Attributes:
    has_gap: True if those steps left no record, as with a run that an earlier release began.
      A caller that can reconstruct those steps' data sets it to False.
  """

  def __init__(self, model: Model, folder: epath.Path | None, steps_done: int):
    self._record = record_before_training(model)
    self._unknown = DataRecord.unknown(model.tasks)
    self._path = folder / _DATA_FILE if folder else None
    self._followed: Callable[[], DataRecord] = DataRecord
    self._is_reported = False
    self.has_gap = steps_done > 0
    if steps_done and self._path and self._path.exists():
      stored = files.read_versioned(self._path, _DATA_FORMAT_VERSION)
      with files.record_errors_at(self._path):
        self._record |= DataRecord.from_json(stored)
      self.has_gap = False

  @property
  def record(self) -> DataRecord:
    """The record so far. With a gap, it says that the model may have met any problem."""
    return (self._record | self._unknown) if self.has_gap else self._record

  def follow(self, record: Callable[[], DataRecord]) -> None:
    """Takes the record from a source that keeps its own: now, and at each checkpoint."""
    self._followed, self._is_reported = record, True
    self._record |= record()

  def report(self, problems: Iterable[Problem]) -> None:
    """Records the problems of a source that makes its own episodes of them.

    A problem that a command generates afresh has no id. The record names its simulator instead.
    """
    self._is_reported = True
    listed = (x for x in problems if x.id or not x.definition.splits_by_hash())
    self._record |= DataRecord(trained_on=Hashes.from_problems(listed))

  def note(self, data: object) -> None:
    """Records the episodes or the batches of a step, unless their source reports them."""
    if self._is_reported:
      return
    items = data if isinstance(data, list | tuple) else [data]
    hashes = [item.notes.get(NOTE) if isinstance(item, Episode) else None for item in items]
    self._record |= DataRecord(trained_on=Hashes.from_bytes(b"".join(filter(None, hashes))))
    if not all(hashes):
      self._record |= self._unknown

  def save(self) -> None:
    """Writes the record. Call it before a checkpoint, so that it covers all of that one's steps."""
    self._record |= self._followed()
    if self._path and hosts.is_first():
      self._path.parent.mkdir(parents=True, exist_ok=True)
      files.write_json(
        self._path, {"format_version": _DATA_FORMAT_VERSION, **self.record.to_json()}
      )
