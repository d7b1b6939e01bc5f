"""Reading and writing text and JSON, with errors that name the file and the cause."""

import contextlib
import glob as patterns
import io
import json
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

from etils import epath

from mvot_jax.io import fields, plugins

Location = str | os.PathLike[str]  # A path, which may be in a bucket.

_MAX_NESTING = 100
_TOO_DEEP = "the JSON is nested too deeply"
_NOT_UTF8 = "not UTF-8 text; if it is UTF-16 or in a Windows code page, save it again as UTF-8"
_NOT_SPACE = re.compile(r"\S")


@contextlib.contextmanager
def errors_at(where: object) -> Iterator[None]:
  """Puts `where` before the message of any ValueError. Other errors are bugs, and pass."""
  try:
    yield
  except json.JSONDecodeError as error:
    raise ValueError(f"{where}: truncated or invalid JSON: {error}") from error
  except UnicodeDecodeError as error:
    raise ValueError(f"{where}: {_NOT_UTF8}") from error
  except ValueError as error:
    raise ValueError(f"{where}: {error}") from error


@contextlib.contextmanager
def record_errors_at(where: object) -> Iterator[None]:
  """Turns errors such as a KeyError from parsing a record into a ValueError that names `where`.

  Such an error is most likely caused by bad data. It may be a bug, so the message also gives the
  line of code.
  """
  with errors_at(where):
    try:
      yield
    except (KeyError, TypeError, IndexError, AttributeError, RecursionError) as error:
      is_missing = isinstance(error, KeyError)
      cause = f"the field {error} is missing" if is_missing else "a field has the wrong type"
      raise ValueError(f"{cause}, or else this is a bug {plugins.describe_error(error)}") from error


def is_remote(path: object) -> bool:
  """Returns whether a path is in a bucket, such as gs://."""
  return "://" in str(path)


def absolute_path(path: epath.Path) -> epath.Path:
  """Returns an absolute path. Unlike `resolve`, it leaves a bucket's path as it is."""
  return path if is_remote(path) else path.resolve()


def glob(folder: epath.Path, pattern: str) -> Iterator[epath.Path]:
  """Yields the matches below a folder. `folder.glob` would take a name like lr[1] for a pattern."""
  return (folder if is_remote(folder) else epath.Path(patterns.escape(str(folder)))).glob(pattern)


def read_bytes(path: epath.Path) -> bytes:
  """Returns a file's bytes, or raises an error that names it."""
  if not path.exists():
    raise FileNotFoundError(f"{path}: no such file")
  return path.read_bytes()


def read_text(path: epath.Path, errors: str = "strict") -> str:
  """Returns a UTF-8 file's text, without any byte-order mark. `errors` is as for `bytes.decode`."""
  with errors_at(path):
    text = read_bytes(path).decode("utf-8-sig", errors)
    if "\0" in text[:80]:  # UTF-16 with no byte-order mark is valid UTF-8, half of it zeros.
      raise ValueError(_NOT_UTF8)
  return text


def read_json(path: epath.Path) -> Any:
  """Returns the value in a JSON file."""
  with _json_errors_at(path):
    return json.loads(read_bytes(path))


def parse_json(text: str, checks_nesting: bool = True) -> Any:
  """Returns the value of JSON text. Nesting that is too deep is a ValueError."""
  try:
    value = json.loads(text)
  except RecursionError:
    raise ValueError(_TOO_DEEP) from None
  if checks_nesting:
    check_nesting(value)
  return value


def check_nesting(value: Any) -> None:
  """Refuses lists and objects so deep that printing or comparing them could exhaust the stack."""
  level = [value]
  for _ in range(_MAX_NESTING):
    containers = [item for item in level if isinstance(item, dict | list)]
    if not containers:
      return
    level = [x for each in containers for x in (each.values() if isinstance(each, dict) else each)]
  raise ValueError(f"{_TOO_DEEP}; the limit is {_MAX_NESTING} levels")


def read_optional_json(path: epath.Path) -> Any:
  """Returns the value in a JSON file, or an empty object if there is no such file."""
  return read_json(path) if path.exists() else {}


def read_versioned(path: epath.Path, newest_version: int) -> dict[str, Any]:
  """Returns the object in a JSON file, and refuses a `format_version` that is too new."""
  record = read_json(path)
  with errors_at(path):
    record = fields.as_object(record, ["format_version"])
    check_version(fields.get(record, "format_version"), newest_version)
  return record


def check_version(version: Any, newest_version: int) -> None:
  """Refuses a format version that is not a number, or is newer than this release reads."""
  if not isinstance(version, int | float):
    raise ValueError(f"format_version must be a number; got {version!r:.40}")
  if version > newest_version:
    raise ValueError(f"format version {version} needs a newer mvot-jax")


def read_records(path: epath.Path) -> Iterator[tuple[str, int, Any]]:
  """Yields (location, number, record) for each record of JSON Lines, or of one JSON array.

  A record may spread over several lines. Its location is for messages. Its number is its line, or
  in an array the line that it would have in JSON Lines.
  """
  text = io.StringIO(read_text(path), newline=None).read()  # This makes every line end in \n.
  decoder = json.JSONDecoder()
  line, number = 1, 0
  start, next_start = 0, _skip_space(text, 0)
  while next_start < len(text):
    line += text.count("\n", start, next_start)
    start = next_start
    where = f"{path}, line {line}"
    with _json_errors_at(where):
      record, end = decoder.raw_decode(text, start)
    next_start = _skip_space(text, end)
    if isinstance(record, list) and not number and next_start == len(text):
      yield from ((f"{path}, item {n}", n, item) for n, item in enumerate(record, 1))
    else:
      number = max(line, number + 1)
      yield where, number, record


def read_json_lines(path: epath.Path) -> Iterator[tuple[int, Any]]:
  """Yields (number, record) for each record, as `read_records` finds them."""
  return ((number, record) for _, number, record in read_records(path))


def _skip_space(text: str, start: int) -> int:
  """Returns the index of the first character from `start` on that is not white space."""
  match = _NOT_SPACE.search(text, start)
  return match.start() if match else len(text)


@contextlib.contextmanager
def _json_errors_at(where: object) -> Iterator[None]:
  """Reports JSON that is invalid or nested too deeply as bad data at `where`."""
  with errors_at(where):
    try:
      yield
    except RecursionError:
      raise ValueError(_TOO_DEEP) from None


def whole_number(value: Any) -> int | None:
  """Returns the integer in 3, 3.0 or "3", as spreadsheets write it, or else None."""
  match = re.fullmatch(r"\s*([+-]?\d{1,15})(?:\.0*)?\s*", str(value))
  return int(match[1]) if match else None


def write_json(path: epath.Path, record: Any) -> None:
  """Writes a value as indented JSON, atomically."""
  _write_atomically(path, json.dumps(record, indent=2) + "\n")


def write_json_lines(path: epath.Path, records: Any) -> None:
  """Writes records as JSON Lines, atomically."""
  _write_atomically(path, "".join(json.dumps(record) + "\n" for record in records))


def _write_atomically(path: epath.Path, text: str) -> None:
  """Writes so that an interruption leaves the old file, and two threads' writes do not mix."""
  if is_remote(path):  # An upload to a bucket is atomic already.
    path.write_text(text)
    return
  partial = path.parent / f"{path.name}.{threading.get_ident()}.partial"
  try:
    partial.write_text(text)
  except OSError as error:  # Such as a full disk.
    partial.unlink(missing_ok=True)
    raise OSError(error.errno, error.strerror or str(error), str(path)) from error
  partial.replace(path)
