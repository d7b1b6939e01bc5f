"""Keeping the record of a model's data up to date as it trains, and across a resume."""

from collections.abc import Callable, Iterable

from etils import epath

from mvot_jax.api import Model
from mvot_jax.checkpoints.data_record import NOTE, DataRecord, Hashes
from mvot_jax.episode import Episode
from mvot_jax.io import files, hosts
from mvot_jax.task import Problem

FILE, FORMAT_VERSION = "data.json", 1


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
    self._path = folder / FILE if folder else None
    self._followed: Callable[[], DataRecord] = DataRecord
    self._is_reported, self.has_gap = False, steps_done > 0
    if steps_done and self._path and self._path.exists():
      stored = files.read_versioned(self._path, FORMAT_VERSION)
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
    self._record |= DataRecord(trained_on=Hashes.of(listed))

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
      files.write_json(self._path, {"format_version": FORMAT_VERSION, **self.record.to_json()})
