"""What a run's folder knows its run by: the stored settings, and the provenance.

The settings only name the code, the optimizer and the episodes that the checkpoints came from. The
provenance holds their fingerprints. With it a trainer refuses to go on with others, and
`mvot compare` tells such runs apart.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from etils import epath

from mvot_jax.api import Model
from mvot_jax.checkpoints import folders, tensors
from mvot_jax.io import files, hosts, outputs
from mvot_jax.splits import SplitRules
from mvot_jax.task import Task
from mvot_jax.training import log
from mvot_jax.training.config import FREE_SETTINGS, TrainConfig
from mvot_jax.training.fingerprints import CODE, LIBRARY, Fingerprint, Fingerprinter
from mvot_jax.training.loss import Loss, restore_raw_distances

MODEL, CHECKPOINTS, STEPS = "model", "checkpoints", "checkpoints/steps"
OUTPUTS = (MODEL, CHECKPOINTS, log.FILE, log.TENSORBOARD, folders.INDEX)
# Version 0.3 added these settings: the first to a `Trainer`'s, and the second to a command's.
REVISION, _SPLIT_RULES = "revision", "split_rules"

FILE, FORMAT_VERSION = "train.provenance.json", 1
# The entry of a value that the run itself changes, such as a cache or a counter. It matches any.
VARIES = "varies"
# Only `mvot compare` looks at this part. A resumed run knows its simulator by its behaviour.
SIMULATOR = "simulator"
_PLURALS = ("episodes", "validation_episodes", "problems")
_LIBRARIES = ("mvot-jax", "jax", "optax", "numpy")
_LITERAL = re.compile(r"[-+.\de]+|True|False|None")


@dataclasses.dataclass(frozen=True)
class StoredRun:
  """The settings that a folder's run began with, and the behaviour that their release implies.

  A run keeps the behaviour of the release that began it, however often it resumes. Callers ask this
  class for that behaviour, and never look at the age of a record themselves.

  Attributes:
    settings: As they are stored. They are empty if the folder holds no run.
  """

  settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)

  @classmethod
  def read(cls, out: epath.Path, command: str = "train", names: Sequence[str] = OUTPUTS) -> Self:
    """Reads the command's run in `out`. The result is empty if none of the files `names` exists."""
    has_files = any((out / name).exists() for name in names)
    return cls(outputs.recorded_settings(out, command) if has_files else {})

  @property
  def began_before_0_3(self) -> bool:
    """True for a command's run that an earlier release began, with that release's defaults."""
    of_command = self.settings.get("settings", self.settings)  # GRPO's are nested.
    return bool(self.settings) and _SPLIT_RULES not in of_command

  @property
  def split_rules(self) -> SplitRules:
    """The rules that divide the run's data into splits."""
    return SplitRules.ORIGINAL if self.began_before_0_3 else SplitRules.DISJOINT

  @property
  def split_setting(self) -> dict[str, int]:
    """The setting that records a command's split rules. It is empty for a run from before 0.3."""
    return {} if self.began_before_0_3 else {_SPLIT_RULES: int(self.split_rules)}

  @property
  def revision_setting(self) -> dict[str, int]:
    """The setting that records a `Trainer`'s revision. It is empty for a run from before 0.3."""
    return {} if self.settings and REVISION not in self.settings else {REVISION: 2}

  def restore_loss(self, loss: Loss) -> Loss:
    """Returns the loss as a `Trainer`'s run began with it. Before 0.3 its distances were raw."""
    return loss if self.revision_setting else restore_raw_distances(loss, self.settings.get("loss"))


def settings_to_store(config: TrainConfig) -> dict[str, object]:
  """Returns the settings that a command's resumed run must keep, as its folder stores them."""
  settings = {name: value for name, value in config.flags().items() if name not in FREE_SETTINGS}
  for name in ("method", "context", "loss"):  # The user's file may have moved.
    settings[name] = settings[name].rpartition(":")[2]
  # A setting that an older record lacks matches only a false value. So each of these is stored in
  # the form that is false for a run that is older than the setting.
  for name in ("aimed_heads", "codebook_embeddings"):
    settings[f"no{name}"] = not settings.pop(name)
  del settings["raw_distances"]
  settings["scales_distances"] = config.supervised.paper_loss.scales_distances
  if config.reasoning.context == "latest":
    settings["context"] = None
  if not config.reasoning.has_canvas:
    settings["draw"] = None
  return settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
  """The contents of the provenance file. A run from before there was one has an empty record.

  Attributes:
    parts: The fingerprint of the loss, the optimizer and the like.
    sources: For each call of `fit`, the step at which it began and the fingerprint of its data.
    model: What `summarize_model` says of the first model.
    versions: The versions of Python and the libraries.
  """

  parts: Fingerprint = dataclasses.field(default_factory=dict)
  sources: list[tuple[int, Fingerprint]] = dataclasses.field(default_factory=list)
  model: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  versions: Mapping[str, str] = dataclasses.field(default_factory=outputs.versions)

  def versions_behind(self, path: str, entry: str) -> str:
    """Returns the versions that an entry depends on. Entries compare only if those are equal."""
    if entry.startswith(CODE):
      return self.versions.get("python", "").rpartition(".")[0]
    if entry.startswith(LIBRARY) or (
      path.startswith("optimizer") and not _LITERAL.fullmatch(entry)
    ):
      return " ".join(self.versions.get(name, "") for name in _LIBRARIES)
    return ""


def read(folder: epath.Path) -> Record:
  """Returns the provenance record of the run that a folder holds."""
  if not (path := folder / FILE).exists():
    return Record()
  with files.record_errors_at(path):
    stored = files.read_versioned(path, FORMAT_VERSION)
    sources = [(int(step), dict(entries)) for step, entries in stored["sources"]]
    parts, model = dict(stored["parts"]), dict(stored["model"])
    return Record(parts=parts, sources=sources, model=model, versions=dict(stored["versions"]))


def users_code(task: Task, method: object, context: object, images: object) -> dict[str, object]:
  """Returns by name the parts of a model that may be the user's own."""
  return {"method": method, "context": context, "image_tokenizer": images, **task.users_code()}


def summarize_model(model: Model) -> dict[str, Any]:
  """Returns what sets a model apart from others that differ only in their seed."""
  # A new model's weights follow from its seed, and so do an adapter's first weights.
  is_trained = bool(model.history) or model.backbone.is_pretrained
  return {
    "transformer": dataclasses.asdict(model.network.config),
    "lora_rank": model.network.adapter.rank if model.network.adapter else None,
    "dtype": np.dtype(model.network.dtype).name,
    "start": _weights_digest(model) if is_trained else None,
  }


def _weights_digest(model: Model) -> str:
  return outputs.digest(sorted(tensors.checksums(model.network.transformer()).items()))


class Provenance:
  """The fingerprints of a run in progress, which must match those that its folder holds.

  Args:
    folder: The run's folder.
    parts: By name, the objects that decide the run. Their fingerprints are taken at once.
    accept_changes: True to allow any difference from the stored fingerprints.
    model: What `summarize_model` says of the first model. It is stored for `mvot compare`.
  """

  def __init__(
    self,
    folder: epath.Path,
    parts: Mapping[str, object],
    accept_changes: bool = False,
    model: Mapping[str, Any] | None = None,
  ):
    self._folder, self._accept_changes, self._model = folder, accept_changes, model or {}
    self._fingerprinter = Fingerprinter()
    self._objects = {name: part for name, part in parts.items() if part is not None}
    self._parts = self._take_fingerprint(self._objects)
    self._stored = Record()
    self._sources: list[tuple[int, Fingerprint]] = []
    self._data: Mapping[str, object] = {}
    self._may_change_data = accept_changes

  def check(self, steps_done: int | None = None) -> None:
    """Raises if the folder's first `steps_done` steps, by default all, came from other parts."""
    if steps_done == 0:  # If a bug stopped the first step, the mended code may reuse the folder.
      return
    self._stored = stored = read(self._folder)
    self._sources = [x for x in stored.sources if steps_done is None or x[0] < steps_done]
    if not self._accept_changes:
      if change := self._describe_change(stored.parts, self._parts):
        raise self._another_run_error(change)
      self._parts |= _varying_entries(stored.parts)

  def begin(self, data: Mapping[str, object], steps_done: int, steps: int) -> None:
    """Notes the data of a call of `fit`, and raises if it is not what the run was trained on.

    A trainer that has been given the run's latest data may go on to other data, as in a curriculum.
    """
    self._fingerprinter.forget_episodes()
    fingerprint = self._take_fingerprint(data)
    changes = [self._describe_change(entries, fingerprint) for _, entries in self._sources]
    is_latest = bool(changes) and not changes[-1]
    is_an_earlier_stage = steps <= steps_done and not all(changes)
    if changes and not (is_latest or is_an_earlier_stage or self._may_change_data):
      raise self._another_run_error(changes[-1])
    self._may_change_data |= is_latest
    if steps > steps_done:
      if is_latest:
        steps_done, before = self._sources.pop()
        fingerprint |= _varying_entries(before)
      self._sources.append((steps_done, fingerprint))
      self._data, self._may_change_data = data, True

  def write(self) -> None:
    """Stores the record. Whatever has changed since the trainer got it is marked as varying."""
    _mark_changes(self._parts, self._take_fingerprint(self._objects))
    if self._data:
      _mark_changes(self._sources[-1][1], self._take_fingerprint(self._data))
    record = Record(parts=self._parts, sources=self._sources, model=self._model)
    if hosts.is_first():
      files.write_json(self._folder / FILE, {"format_version": FORMAT_VERSION, **vars(record)})

  def _take_fingerprint(self, objects: Mapping[str, object]) -> Fingerprint:
    fingerprint: Fingerprint = {}
    for name, value in objects.items():
      fingerprint |= self._fingerprinter.take(name, value)
    return fingerprint

  def _describe_change(self, before: Fingerprint, now: Fingerprint) -> str:
    """Describes the first difference between two fingerprints, or returns "" if none counts."""

    def is_comparable(path: str) -> bool:
      stored, current = (x.versions_behind(path, before[path]) for x in (self._stored, Record()))
      return stored == current and not path.startswith(SIMULATOR)

    path = next(filter(is_comparable, changed_paths(before, now)), None)
    if not path:
      return ""
    part, *names = re.findall(r"#?\w+", path)
    change = f"its {part.replace('_', ' ')} {'have' if part in _PLURALS else 'has'} changed"
    name = next((x for x in reversed(names) if x.isidentifier()), "")
    if _LITERAL.fullmatch(before[path]) and _LITERAL.fullmatch(now[path]):
      return f"{change}: {name or 'a value'} was {before[path]}, and is {now[path]}"
    return f"{change}, in {name}" if name and part != "optimizer" else change

  def _another_run_error(self, change: str) -> FileExistsError:
    return FileExistsError(
      f"{self._folder} holds another run ({change}); choose another folder. If the change is "
      f"meant, delete its {FILE}, or in Python give the trainer accept_changes=True"
    )


def changed_paths(before: Fingerprint, now: Fingerprint) -> list[str]:
  """Returns the paths whose entries differ, except those that vary or that one side lacks."""
  shared = [path for path in before if path in now and VARIES not in (before[path], now[path])]
  return [x for x in shared if before[x] != now[x]]


def _varying_entries(entries: Fingerprint) -> Fingerprint:
  return {path: entry for path, entry in entries.items() if entry == VARIES}


def _mark_changes(entries: Fingerprint, now: Fingerprint) -> None:
  """Marks in `entries` each path whose entry is now different or gone."""
  entries |= {path: VARIES for path, entry in entries.items() if now.get(path) != entry}
