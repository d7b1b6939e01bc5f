"""Taking the JSON objects of a user's file apart, with messages that name the field."""

import contextlib
import difflib
import json
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "text in quotes"}
_MAX_WARNINGS = 20
# What other datasets call our fields, where the spelling is no guide.
_SYNONYMS = {
  "prompt": ("question", "query", "instruction", "input"),
  "image": ("picture", "frame", "photo", "file_name", "image_path", "image_file"),
  "steps": ("reasoning", "rationale", "thoughts", "trace", "cot"),
  "answer": ("label", "target", "output", "solution"),
  "text": ("action", "thought", "content"),
  "caption": ("description",),
  "size": ("grid", "grid_num"),
  "actions": ("moves",),
}

Note = Callable[[Mapping[str, Any], Collection[str]], None]


class UnknownFieldWarning(UserWarning):
  """A file has a field that nothing reads. The text is `FILE: what is wrong`."""


def as_object(record: Any, known: Collection[str]) -> dict[str, Any]:
  if not isinstance(record, dict):
    raise ValueError(f"expected an object with {', '.join(sorted(known))}; got {record!r:.60}")
  return record


def get(record: Mapping[str, Any], name: str, kind: type = object, *, of: type = object) -> Any:
  """Returns a field that must be there, and be a `kind`. A list's items must be `of` a type."""
  if name not in record:
    near = near_miss(record, name)
    raise ValueError(f"the field {name!r} is missing" + f"; is it {near!r:.60}?" * bool(near))
  if not isinstance(value := record[name], kind):
    wanted, wrong = _KINDS[kind], value
  elif of is not object and (odd := [item for item in record[name] if not isinstance(item, of)]):
    wanted, wrong = f"{_KINDS[of]} as each item", odd[0]
  else:
    return value
  raise ValueError(f"the field {name!r} has the wrong type: expected {wanted}; got {wrong!r:.60}")


def near_miss(record: Mapping[str, Any], name: str) -> str | None:
  """Returns a field of the record that may be meant as `name`."""
  return next((key for key in record if _similarity(key, name) >= 0.7), None)


def text_or_number(record: Mapping[str, Any], name: str) -> str:
  """A spreadsheet turns the answer 3 into 3.0."""
  value = get(record, name)
  if not isinstance(value, int | float) or value != value:  # NaN stands for a missing value.
    return get(record, name, str)
  return json.dumps(value).removesuffix(".0")


@contextlib.contextmanager
def noting_unknown(file: object) -> Iterator[Note]:
  """Yields a call that takes an object and its known fields. At the end, warns once of each other.

  A file that is refused gets no warning, so that its error stands alone.
  """
  unknown: dict[tuple[str, frozenset[str]], str | None] = {}

  def note(record: Mapping[str, Any], known: Collection[str]) -> None:
    for name in record:
      if name not in known and (key := (name, frozenset(known))) not in unknown:
        unknown[key] = _likely(name, [each for each in known if record.get(each) is None])

  yield note
  causes = [
    f"the unknown field {name!r:.60} is ignored" + f"; did you mean {likely!r}?" * bool(likely)
    for (name, _), likely in sorted(unknown.items(), key=lambda item: not item[1])
  ]
  causes = list(dict.fromkeys(causes))
  if len(causes) > _MAX_WARNINGS:
    causes[_MAX_WARNINGS:] = [f"{len(causes) - _MAX_WARNINGS} more unknown fields are ignored"]
  for cause in causes:
    warnings.warn(f"{file}: {cause}", UnknownFieldWarning, stacklevel=3)


def _likely(given: str, absent: Collection[str]) -> str | None:
  likeness, name = max(((_similarity(given, name), name) for name in absent), default=(0, None))
  return name if likeness >= 0.6 else None


def _similarity(given: str, name: str) -> float:
  given = given[:100].strip().lower()
  if given in _SYNONYMS.get(name, ()):
    return 1.0
  return difflib.SequenceMatcher(None, given, name).ratio()
