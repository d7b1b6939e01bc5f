"""The rows of a parquet or JSON file, in groups that can each be read on their own."""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from etils import epath

from mvot_jax.environments import files

BLOCK_BYTES = 2**24  # Rows are read and shuffled in blocks of about this size.
_BLOCK_ROWS = 1024
_FIRST_LINES = 20  # So that a file is known for what it is though its first row is broken.
_PARQUET_BATCH, _READ_BUFFER = 32, 2**20
_NOT_BLANK = re.compile(rb"[^\s\xef\xbb\xbf]")  # Nor a byte-order mark.


class Group(NamedTuple):
  rows: int
  size: int  # In bytes.

  @property
  def block_rows(self) -> int:
    return max(1, min(_BLOCK_ROWS, BLOCK_BYTES * self.rows // max(1, self.size)))


class Row(NamedTuple):
  place: str
  number: int
  content: Any  # A record, or the bytes of its JSON.

  def record(self) -> Any:
    if not isinstance(self.content, bytes):
      return self.content
    try:
      return json.loads(self.content.decode("utf-8-sig").strip())
    except RecursionError:
      raise ValueError("the JSON is nested too deeply") from None


class Table(Protocol):
  path: epath.Path

  @property
  def groups(self) -> Sequence[Group]: ...

  def rows(self, group: int) -> Iterator[Row]: ...


def open_table(path: epath.Path) -> Table:
  if is_parquet(path):
    return _Parquet(path)
  return _Lines(path) if _first_lines(path) else _Whole(path)


def is_parquet(path: epath.Path) -> bool:
  return path.suffix.lower() == ".parquet"


def first_records(path: epath.Path) -> list[Any]:
  """Of a JSON file. Those that cannot be read are left for the reader to report."""
  with contextlib.suppress(ValueError):
    return _first_lines(path) or [x for _, _, x in itertools.islice(files.read_records(path), 1)]
  return []


def _first_lines(path: epath.Path) -> list[Any]:
  """The first lines that are whole objects. An array's items may be too, so it has none."""
  records = []
  with path.open("rb") as file:
    for number, line in enumerate(itertools.islice(filter(_is_row, file), _FIRST_LINES)):
      if not number and line.decode("utf-8-sig", "replace").strip()[:1] == "[":
        break
      with contextlib.suppress(ValueError):
        records += [Row("", 0, line).record()] if not line[:2].isspace() or not number else []
  return [record for record in records if isinstance(record, dict)]


class _Parquet:
  def __init__(self, path: epath.Path):
    self.path = path
    with self._opened(path) as file:
      stored = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
      # A value that repeats is stored once, so the first row may be far larger than the mean.
      first = next(file.iter_batches(1, use_threads=False), None)
      least = 0 if first is None else first.nbytes
      self.groups = [Group(x.num_rows, max(x.total_byte_size, x.num_rows * least)) for x in stored]

  def rows(self, group: int) -> Iterator[Row]:
    number = sum(each.rows for each in self.groups[:group])
    size = min(_PARQUET_BATCH, self.groups[group].block_rows)
    with self._opened(
      f"{self.path}, rows {number + 1} to {number + self.groups[group].rows}"
    ) as file:
      for batch in file.iter_batches(size, [group], use_threads=False):
        for record in batch.to_pylist():
          number += 1
          yield Row(f"{self.path}, row {number}", number, record)

  @contextlib.contextmanager
  def _opened(self, where: object) -> Iterator[Any]:
    import pyarrow.parquet  # Slow to import.

    with self.path.open("rb") as stream:
      try:
        # Buffered, or a column of a row group would be read whole, and it may hold gigabytes.
        yield pyarrow.parquet.ParquetFile(stream, buffer_size=_READ_BUFFER, pre_buffer=False)
      except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{where}: truncated, or not a parquet file: {cause}") from error


class _Lines:
  """One pass finds where each group starts."""

  def __init__(self, path: epath.Path):
    self.path, self.groups, self._starts = path, list[Group](), [(0, 1)]
    rows = offset = 0
    with io.BufferedReader(path.open("rb"), _READ_BUFFER) as file:  # type: ignore[type-var]
      for number, line in enumerate(file, 1):
        rows, offset = rows + _is_row(line), offset + len(line)
        if (size := offset - self._starts[-1][0]) >= BLOCK_BYTES or rows == _BLOCK_ROWS:
          self.groups.append(Group(rows, size))
          self._starts.append((offset, number + 1))
          rows = 0
    self.groups.append(Group(rows, offset - self._starts[-1][0]))

  def rows(self, group: int) -> Iterator[Row]:
    offset, first = self._starts[group]
    with self.path.open("rb") as file:
      file.seek(offset)
      lines = file.read(self.groups[group].size).split(b"\n")
    for number, line in enumerate(lines, first):
      if _is_row(line):
        yield Row(f"{self.path}, line {number}", number, line)


def _is_row(line: bytes) -> bool:
  return _NOT_BLANK.search(line) is not None


class _Whole:
  """A JSON array, or records that spread over several lines."""

  def __init__(self, path: epath.Path):
    self.path, self._rows = path, [Row(*each) for each in files.read_records(path)]
    self.groups = [Group(len(self._rows), path.stat().length)]

  def rows(self, group: int) -> Iterator[Row]:
    return iter(self._rows)
