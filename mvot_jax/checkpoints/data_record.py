"""What a model was trained on, so that an evaluation can tell its training problems from others."""

import base64
import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mvot_jax.episode import size_name
from mvot_jax.splits import SplitRules
from mvot_jax.task import Problem

LISTED, FRESH, UNKNOWN = _KINDS = ("listed", "fresh", "unknown")
NOTE = "hashes"  # An episode's note under this key says which problem it is.
_HASH_BYTES = 8


@dataclasses.dataclass(frozen=True)
class Hashes:
  """A set of problems, in eight bytes each: sorted hashes of their tasks and keys."""

  packed: bytes = dataclasses.field(default=b"", repr=False)

  @classmethod
  def from_problems(cls, problems: Iterable[Problem]) -> "Hashes":
    """Returns the set of these problems, and of any earlier turns that their prompts show."""
    return cls.from_bytes(b"".join(problem_hashes(problem) for problem in problems))

  @classmethod
  def from_keys(cls, task: str, keys: Iterable[str]) -> "Hashes":
    """Returns the set of one task's problems that have these keys."""
    return cls.from_bytes(b"".join(_hash(task, key) for key in keys))

  @classmethod
  def from_bytes(cls, hashes: bytes) -> "Hashes":
    """Returns the set of these joined hashes, which may come in any order and repeat."""
    return cls(np.unique(np.frombuffer(hashes, "<u8")).tobytes())

  @classmethod
  def from_text(cls, text: str) -> "Hashes":
    """Reads the base64 text that `to_text` gives."""
    return cls.from_bytes(base64.b64decode(text, validate=True))

  def to_text(self) -> str:
    """Returns the hashes as base64 text."""
    return base64.b64encode(self.packed).decode()

  def __len__(self) -> int:
    return len(self.packed) // _HASH_BYTES

  def __contains__(self, problem: Problem) -> bool:
    (wanted,) = np.frombuffer(_hash(problem.task, problem.prompt_key), "<u8")
    position = self._sorted.searchsorted(wanted)
    return bool(position < len(self) and self._sorted[position] == wanted)

  def __or__(self, other: "Hashes") -> "Hashes":
    if not (self and other):
      return self or other
    positions = self._sorted.searchsorted(other._sorted)
    is_new = self._sorted[np.minimum(positions, len(self) - 1)] != other._sorted
    if not is_new.any():
      return self
    return Hashes(np.insert(self._sorted, positions[is_new], other._sorted[is_new]).tobytes())

  @functools.cached_property
  def _sorted(self) -> np.ndarray:
    return np.frombuffer(self.packed, "<u8")


def problem_hashes(problem: Problem) -> bytes:
  """Returns the hash of each prompt that training on this problem shows to a model."""
  return b"".join(_hash(problem.task, key) for key in problem.shown_keys)


def _hash(task: str, key: str) -> bytes:
  return hashlib.sha256(f"{task}\n{key}".encode()).digest()[:_HASH_BYTES]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSource:
  """One place that training problems came from.

  Attributes:
    task: The name of their task.
    kind: "listed" if the record lists each problem that was trained on; "fresh" for a simulator's,
      which may be any of the train split; "unknown" if nothing was recorded of them.
    name: The name of the file or the folder.
    digest: Changes with its contents.
    rows: How many rows there were to train on.
    cuts_tests: Whether a tenth of an interleaved dataset's rows were kept for the test.
    is_large: Whether the record may lack rows of such a dataset that training never read.
    held_out: What was kept out of training, in words.
    sizes: The grid sizes of fresh problems; empty for any.
    split_anchors: The task's `split_anchors` when fresh problems were generated.
    spared: The problems of the train split that were held out of the fresh problems.
  """

  task: str
  kind: str
  name: str = ""
  digest: str = ""
  rows: int = 0
  cuts_tests: bool = False
  is_large: bool = False
  held_out: tuple[str, ...] = ()
  sizes: tuple[str, ...] = ()
  split_anchors: tuple[tuple[str, int], ...] = ()
  spared: Hashes = Hashes()

  def may_hold(self, problem: Problem) -> bool:
    """Returns whether this source may have supplied the problem without the record listing it."""
    if self.kind == LISTED or problem.task != self.task:
      return False
    rules = SplitRules.ORIGINAL if self.kind == UNKNOWN else SplitRules.DISJOINT
    if not problem.definition.splits_by_hash(rules):  # Any row of a file can be a training row.
      return True
    if self.sizes and problem.size and size_name(problem.size) not in self.sizes:
      return False
    split = problem.split
    if self.split_anchors:
      split = problem.definition.split_under(problem, dict(self.split_anchors))
    return split == "train" and problem not in self.spared

  def to_json(self) -> dict[str, Any]:
    """Returns the fields that are not empty, for a model's index."""
    fields = vars(self) | {"spared": self.spared.to_text()}
    return {name: value for name, value in fields.items() if value}

  @classmethod
  def from_json(cls, fields: Mapping[str, Any]) -> "DataSource":
    """Reads what `to_json` gives."""
    if fields["kind"] not in _KINDS:
      raise ValueError(f"a source of data is {' or '.join(_KINDS)}; got {fields['kind']!r:.40}")
    return cls(
      task=str(fields["task"]),
      kind=fields["kind"],
      name=str(fields.get("name", "")),
      digest=str(fields.get("digest", "")),
      rows=int(fields.get("rows", 0)),
      cuts_tests=bool(fields.get("cuts_tests")),
      is_large=bool(fields.get("is_large")),
      held_out=tuple(map(str, fields.get("held_out", ()))),
      sizes=tuple(map(str, fields.get("sizes", ()))),
      split_anchors=tuple((str(size), int(n)) for size, n in fields.get("split_anchors", ())),
      spared=Hashes.from_text(fields.get("spared", "")),
    )


@dataclasses.dataclass(frozen=True)
class DataRecord:
  """The data of all the training that a model has had. Join two with `|`.

  A problem is known by its contents, so it makes no difference what file it comes from later.

  Attributes:
    sources: Where the problems came from.
    trained_on: The problems that are known to have been trained on. A stream adds only the rows
      that training read, so the record does not grow with the rows that it never reached.
  """

  sources: tuple[DataSource, ...] = ()
  trained_on: Hashes = Hashes()

  @classmethod
  def unknown(cls, names: Iterable[str]) -> "DataRecord":
    """Returns the record of training on unrecorded problems of these tasks."""
    return cls(tuple(DataSource(task=name, kind=UNKNOWN) for name in names))

  def __or__(self, other: "DataRecord") -> "DataRecord":
    sources = tuple(dict.fromkeys((*self.sources, *other.sources)))
    return DataRecord(sources, self.trained_on | other.trained_on)

  def was_trained_on(self, problem: Problem) -> bool:
    """Returns whether the model is known to have been trained on this problem."""
    return problem in self.trained_on

  def may_have_trained_on(self, problem: Problem) -> bool:
    """Returns whether training on this problem cannot be ruled out."""
    return self.was_trained_on(problem) or any(source.may_hold(problem) for source in self.sources)

  def to_json(self) -> dict[str, Any]:
    """Returns the record as a model's index stores it."""
    sources = [source.to_json() for source in self.sources]
    return {"sources": sources, "trained_on": self.trained_on.to_text()}

  @classmethod
  def from_json(cls, fields: Mapping[str, Any]) -> "DataRecord":
    """Reads what `to_json` gives."""
    sources = tuple(map(DataSource.from_json, fields["sources"]))
    return cls(sources, Hashes.from_text(fields["trained_on"]))
