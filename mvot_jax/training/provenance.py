"""The code, the optimizer and the episodes that a run's checkpoints came from.

A run's settings name these at best. Their fingerprints, kept beside the settings, let a trainer
refuse to go on with others, and let `mvot compare` tell such runs apart.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from mvot_jax.api import Model
from mvot_jax.checkpoints import tensors
from mvot_jax.io import files, hosts, outputs
from mvot_jax.task import Task
from mvot_jax.training.fingerprints import CODE, LIBRARY, Fingerprint, Fingerprinter

FILE, FORMAT_VERSION = "train.provenance.json", 1
# The entry of a value that the run itself changes, such as a cache or a counter. It matches any.
VARIES = "varies"
# Only `mvot compare` looks at this part. A resumed run knows its simulator by its behaviour.
SIMULATOR = "simulator"
_PLURALS = ("episodes", "validation_episodes", "problems")
_LIBRARIES = ("mvot-jax", "jax", "optax", "numpy")
_PLAIN = re.compile(r"[-+.\de]+|True|False|None")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
  """What the file holds. A run from before there was such a file has an empty record.

  Attributes:
    parts: The fingerprint of the loss, the optimizer and the like.
    sources: For each call of `fit`, the step at which it began and the fingerprint of its data.
    model: What `about` says of the first model.
    versions: Of Python and the libraries.
  """

  parts: Fingerprint = dataclasses.field(default_factory=dict)
  sources: list[tuple[int, Fingerprint]] = dataclasses.field(default_factory=list)
  model: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  versions: Mapping[str, str] = dataclasses.field(default_factory=outputs.versions)

  def versions_behind(self, path: str, entry: str) -> str:
    """Returns the versions that an entry depends on. Under others it cannot be compared."""
    if entry.startswith(CODE):
      return self.versions.get("python", "").rpartition(".")[0]
    if entry.startswith(LIBRARY) or (path.startswith("optimizer") and not _PLAIN.fullmatch(entry)):
      return " ".join(self.versions.get(name, "") for name in _LIBRARIES)
    return ""


def read(folder: epath.Path) -> Record:
  """Returns the record of the run that a folder holds."""
  if not (path := folder / FILE).exists():
    return Record()
  with files.located(path):
    stored = files.read_versioned(path, FORMAT_VERSION)
    sources = [(int(step), dict(entries)) for step, entries in stored["sources"]]
    parts, model = dict(stored["parts"]), dict(stored["model"])
    return Record(parts=parts, sources=sources, model=model, versions=dict(stored["versions"]))


def users_code(task: Task, method: object, context: object, images: object) -> dict[str, object]:
  """Returns by name the parts of a model that may be the user's own."""
  return {"method": method, "context": context, "image_tokenizer": images, **task.users_code()}


def about(model: Model) -> dict[str, Any]:
  """Returns what sets a model apart from others that differ only in their seed."""
  return {
    "transformer": dataclasses.asdict(model.network.config),
    "lora_rank": model.network.adapter.rank if model.network.adapter else None,
    "dtype": np.dtype(model.network.dtype).name,
    # An adapter's first weights follow from a seed, and so do those of a new model.
    "start": _frozen_weights(model) if model.history or model.backbone.is_pretrained else None,
  }


def _frozen_weights(model: Model) -> str:
  return outputs.digest(sorted(tensors.checksums(model.network.transformer()).items()))


class Provenance:
  """Holds a trainer to what its folder's run began with.

  Args:
    folder: The run's.
    parts: By name, the objects that decide the run. Their fingerprints are taken at once.
    accept_changes: Whether the user means any difference.
  """

  def __init__(self, folder: epath.Path, parts: Mapping[str, object], accept_changes: bool = False):
    self._folder, self._accepts, self._taker = folder, accept_changes, Fingerprinter()
    self._objects = {name: part for name, part in parts.items() if part is not None}
    self._parts = self._taken(self._objects)
    self._stored = Record()
    self._sources: list[tuple[int, Fingerprint]] = []
    self._data: Mapping[str, object] = {}
    self._may_change_data = accept_changes

  def check(self, steps_done: int | None = None) -> None:
    """Raises if the folder's first `steps_done` steps, by default all, came from other parts."""
    if steps_done == 0:  # Whoever mends a bug that stopped the first step may use the same folder.
      return
    self._stored = stored = read(self._folder)
    self._sources = [x for x in stored.sources if steps_done is None or x[0] < steps_done]
    if not self._accepts:
      self._refuse(self._difference(stored.parts, self._parts))
      self._parts |= _varying(stored.parts)

  def begin(self, data: Mapping[str, object], steps_done: int, steps: int) -> None:
    """Notes the data of a call of `fit`, and raises if it is not what the run was trained on.

    A trainer that has been given the run's latest data may go on to other data, as in a curriculum.
    """
    self._taker.forget_episodes()
    found = self._taken(data)
    causes = [self._difference(entries, found) for _, entries in self._sources]
    is_latest = bool(causes) and not causes[-1]
    is_an_earlier_stage = steps <= steps_done and not all(causes)
    if causes and not (is_latest or is_an_earlier_stage or self._may_change_data):
      self._refuse(causes[-1])
    self._may_change_data |= is_latest
    if steps > steps_done:
      if is_latest:
        steps_done, before = self._sources.pop()
        found |= _varying(before)
      self._sources.append((steps_done, found))
      self._data, self._may_change_data = data, True

  def write(self, model: Mapping[str, Any]) -> None:
    """Stores the record. Whatever has changed since the trainer got it is marked as varying."""
    _mark_changes(self._parts, self._taken(self._objects))
    if self._data:
      _mark_changes(self._sources[-1][1], self._taken(self._data))
    record = Record(parts=self._parts, sources=self._sources, model=model)
    if hosts.is_first():
      files.write_json(self._folder / FILE, {"format_version": FORMAT_VERSION, **vars(record)})

  def _taken(self, objects: Mapping[str, object]) -> Fingerprint:
    each = (self._taker.take(name, value) for name, value in objects.items())
    return {path: entry for fingerprint in each for path, entry in fingerprint.items()}

  def _difference(self, before: Fingerprint, now: Fingerprint) -> str | None:
    def counts(path: str) -> bool:
      then, since = (x.versions_behind(path, before[path]) for x in (self._stored, Record()))
      return then == since and not path.startswith(SIMULATOR)

    if not (path := next(filter(counts, changed_paths(before, now)), None)):
      return None
    part, *names = re.findall(r"#?\w+", path)
    cause = f"its {part.replace('_', ' ')} {'have' if part in _PLURALS else 'has'} changed"
    name = next((x for x in reversed(names) if x.isidentifier()), "")
    if all(_PLAIN.fullmatch(x[path]) for x in (before, now)):
      return f"{cause}: {name or 'a value'} was {before[path]}, and is {now[path]}"
    return f"{cause}, in {name}" if name and part != "optimizer" else cause

  def _refuse(self, cause: str | None) -> None:
    if cause:
      raise FileExistsError(
        f"{self._folder} holds another run ({cause}); choose another folder. If the change is "
        f"meant, delete its {FILE}, or in Python give the trainer accept_changes=True"
      )


def changed_paths(before: Fingerprint, now: Fingerprint) -> list[str]:
  """Returns where two fingerprints disagree. A path that only one of them has is no evidence."""
  shared = [path for path in before if path in now and VARIES not in (before[path], now[path])]
  return [x for x in shared if before[x] != now[x]]


def _varying(entries: Fingerprint) -> Fingerprint:
  return {path: entry for path, entry in entries.items() if entry == VARIES}


def _mark_changes(entries: Fingerprint, now: Fingerprint) -> None:
  entries |= {path: VARIES for path, entry in entries.items() if now.get(path) != entry}
