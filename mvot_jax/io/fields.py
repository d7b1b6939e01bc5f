"""Taking the JSON objects of a user's file apart, with messages that name the field."""

import contextlib
import difflib
import json
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

_TYPE_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "text in quotes"}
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
  """A warning that a file has a field that nothing reads. Its text is `FILE: what is wrong`."""


def as_object(record: Any, known: Collection[str]) -> dict[str, Any]:
  """Returns a record if it is a JSON object. The error lists the `known` fields."""
  if not isinstance(record, dict):
    raise ValueError(f"expected an object with {', '.join(sorted(known))}; got {record!r:.60}")
  return record


def get(record: Mapping[str, Any], name: str, kind: type = object, *, of: type = object) -> Any:
  """Returns a required field of type `kind`. If it is a list, its items must be of type `of`."""
  if name not in record:
    near = near_miss(record, name)
    hint = f"; is it {near!r:.60}?" if near else ""
    raise ValueError(f"the field {name!r} is missing{hint}")
  value: Any = record[name]
  if not isinstance(value, kind):
    raise _wrong_type_error(name, _TYPE_NAMES[kind], value)
  if of is not object:
    for item in record[name]:
      if not isinstance(item, of):
        raise _wrong_type_error(name, f"{_TYPE_NAMES[of]} as each item", item)
  return value


def _wrong_type_error(name: str, wanted: str, value: Any) -> ValueError:
  return ValueError(f"the field {name!r} has the wrong type: expected {wanted}; got {value!r:.60}")


def near_miss(record: Mapping[str, Any], name: str) -> str | None:
  """Returns a field of the record that may be a misspelling or synonym of `name`, or None."""
  return next((key for key in record if _similarity(key, name) >= 0.7), None)


def text_or_number(record: Mapping[str, Any], name: str) -> str:
  """Returns a field as text. A number loses the `.0` that a spreadsheet adds to it."""
  value = get(record, name)
  if not isinstance(value, int | float) or value != value:  # NaN stands for a missing value.
    return get(record, name, str)
  return json.dumps(value).removesuffix(".0")


@contextlib.contextmanager
def warn_of_unknown(file: object) -> Iterator[Note]:
  """Warns of a file's unknown fields, once each, when the block ends.

  It yields a function to call with each object and the names of its known fields. A file that is
  refused gets no warning, so that its error stands alone.
  """
  unknown: dict[tuple[str, frozenset[str]], str | None] = {}

  def note(record: Mapping[str, Any], known: Collection[str]) -> None:
    for name in record:
      if name in known:
        continue
      key = name, frozenset(known)
      if key not in unknown:
        unknown[key] = _closest_name(name, [each for each in known if record.get(each) is None])

  yield note
  causes = []
  for (name, _), likely in sorted(unknown.items(), key=lambda item: item[1] is None):
    hint = f"; did you mean {likely!r}?" if likely else ""
    causes.append(f"the unknown field {name!r:.60} is ignored{hint}")
  causes = list(dict.fromkeys(causes))
  if len(causes) > _MAX_WARNINGS:
    causes[_MAX_WARNINGS:] = [f"{len(causes) - _MAX_WARNINGS} more unknown fields are ignored"]
  for cause in causes:
    warnings.warn(f"{file}: {cause}", UnknownFieldWarning, stacklevel=3)


def _closest_name(given: str, absent: Collection[str]) -> str | None:
  """Returns the absent field that an unknown name is most like, or None if none is close."""
  likeness, name = max(((_similarity(given, name), name) for name in absent), default=(0, None))
  return name if likeness >= 0.6 else None


def _similarity(given: str, name: str) -> float:
  """Returns how much a field's name is like one of ours, from 0 to 1."""
  given = given[:100].strip().lower()
  if given in _SYNONYMS.get(name, ()):
    return 1.0
  return difflib.SequenceMatcher(None, given, name).ratio()
