"""The rows of a parquet, Arrow or JSON file, in groups that can each be read on their own.

A row that cannot be read is *broken*. It stops a command, unless `--skip_broken` is given.
"""

import contextlib
import io
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from etils import epath

from mvot_jax.io import files
from mvot_jax.task import Problem, Task

_BLOCK_BYTES = 2**24  # Rows are read and shuffled in blocks of about this size.
_BLOCK_ROWS = 1024
# Several lines are read, so that a file's format is recognized even if its first row is broken.
_FIRST_LINES = 20
_BATCH_ROWS, _READ_BUFFER = 32, 2**20
_LFS_POINTER = b"version https://git-lfs"
_NOT_BLANK = re.compile(rb"[^\s\xef\xbb\xbf]")  # A byte-order mark counts as blank.
_JSON_TYPE = "arrow.json"
Decoder = Callable[[Any], Any]


class RowGroup(NamedTuple):
  """Consecutive rows of a file, which can be read without reading those before them."""

  rows: int
  size: int  # In bytes.

  @property
  def block_rows(self) -> int:
    """The number of rows to read and shuffle as one block."""
    return max(1, min(_BLOCK_ROWS, _BLOCK_BYTES * self.rows // max(1, self.size)))


class FileRow(NamedTuple):
  """One row of a file, not yet decoded. `place` names its file and its position, for messages."""

  place: str
  number: int
  content: Any
  decode: Callable[[Any], Any] | None = None  # From the content to the record, if they differ.

  def record(self) -> Any:
    """Returns the row's decoded fields."""
    return self.decode(self.content) if self.decode else self.content


class RowFile(Protocol):
  """An open file of rows, in any format."""

  path: epath.Path
  groups: list[RowGroup]

  def rows(self, group: int) -> Iterator[FileRow]:
    """Yields the rows of one group."""


def open_table(path: epath.Path, decodes_json: bool = True) -> RowFile:
  """Opens a file of rows. With `decodes_json`, columns of Arrow's JSON type are decoded."""
  if _is_parquet(path):
    return _Parquet(path, decodes_json)
  if is_columnar(path):
    return _Arrow(path, decodes_json)
  return _JsonLines(path) if _first_lines(path) else _JsonDocument(path)


def is_columnar(path: epath.Path) -> bool:
  """Returns whether a file is named as parquet or Arrow."""
  return _is_parquet(path) or path.suffix.lower() == ".arrow"


def column_names(path: epath.Path) -> list[str]:
  """Returns the names of the fields in a file's first rows, or none if it cannot be read."""
  if not is_columnar(path):
    records = [record for record in first_records(path) if isinstance(record, dict)]
    return list({name: None for record in records for name in record})
  with contextlib.suppress(ValueError):
    if _is_parquet(path):
      with _open_parquet(path, path) as file:
        return file.schema_arrow.names
    with _open_arrow(path) as (schema, _):
      return schema.names
  return []


def read_column(path: epath.Path, column: str) -> Iterator[Any]:
  """Yields one column of every row that can be read."""
  if _is_parquet(path):
    with _open_parquet(path, path) as file:
      yield from file.read([column]).column(column).to_pylist()
  elif is_columnar(path):
    with _open_arrow(path) as (_, batches):
      for batch in batches:
        yield from batch.column(column).to_pylist()
  else:
    for row in all_rows(open_table(path)):
      with contextlib.suppress(ValueError):
        if isinstance(record := row.record(), dict):
          yield record.get(column)


def all_rows(table: RowFile) -> Iterator[FileRow]:
  """Yields every row of a file, in order."""
  return itertools.chain.from_iterable(map(table.rows, range(len(table.groups))))


def first_records(path: epath.Path) -> list[Any]:
  """Returns the first records of a JSON file. Broken ones are left for the reader to report."""
  with contextlib.suppress(ValueError):
    if records := _first_lines(path):
      return records
    return [record for _, _, record in itertools.islice(files.read_records(path), 1)]
  return []


def _first_lines(path: epath.Path) -> list[Any]:
  """Returns the first lines that are whole objects, or none if the file is a JSON array."""
  records = []
  with path.open("rb") as file:
    for index, line in enumerate(itertools.islice(filter(_is_row, file), _FIRST_LINES)):
      if index == 0 and line.decode("utf-8-sig", "replace").strip().startswith("["):
        break
      with contextlib.suppress(ValueError):
        if index == 0 or not line[:2].isspace():  # An indented line is part of a larger record.
          records.append(_parse_line(line))
  return [record for record in records if isinstance(record, dict)]


def _parse_line(line: bytes) -> Any:
  return files.parse_json(line.decode("utf-8-sig").strip(), checks_nesting=False)


def _is_parquet(path: epath.Path) -> bool:
  return path.suffix.lower() == ".parquet"


class _Parquet:
  """A parquet file, in its own row groups."""

  def __init__(self, path: epath.Path, decodes_json: bool):
    self.path = path
    with _open_parquet(path, path) as file:
      stored = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
      # A value that repeats is stored once, so the first row may be far larger than the mean.
      first = next(file.iter_batches(1, use_threads=False), None)
      row_bytes = 0 if first is None else first.nbytes
      self.groups = [
        RowGroup(x.num_rows, max(x.total_byte_size, x.num_rows * row_bytes)) for x in stored
      ]
      self._decode = _json_decoder(file.schema_arrow) if decodes_json else None

  def rows(self, group: int) -> Iterator[FileRow]:
    number = sum(each.rows for each in self.groups[:group])
    size = min(_BATCH_ROWS, self.groups[group].block_rows)
    where = f"{self.path}, rows {number + 1} to {number + self.groups[group].rows}"
    with _open_parquet(self.path, where) as file:
      for batch in file.iter_batches(size, [group], use_threads=False):
        for record in batch.to_pylist():
          number += 1
          yield FileRow(f"{self.path}, row {number}", number, record, self._decode)


class _Arrow:
  """An Arrow file, as `save_to_disk` writes it. Each of its batches is a group."""

  def __init__(self, path: epath.Path, decodes_json: bool):
    self.path = path
    with _open_arrow(path) as (schema, batches):
      self.groups = [RowGroup(batch.num_rows, batch.get_total_buffer_size()) for batch in batches]
      self._decode = _json_decoder(schema) if decodes_json else None

  def rows(self, group: int) -> Iterator[FileRow]:
    number = sum(each.rows for each in self.groups[:group])
    with _open_arrow(self.path) as (_, batches):
      for batch in itertools.islice(batches, group, group + 1):
        batch.validate(full=True)  # Otherwise damaged offsets would be read out of bounds.
        for start in range(0, batch.num_rows, _BATCH_ROWS):
          for record in batch.slice(start, _BATCH_ROWS).to_pylist():
            number += 1
            yield FileRow(f"{self.path}, row {number}", number, record, self._decode)


@contextlib.contextmanager
def _open_parquet(path: epath.Path, where: object) -> Iterator[Any]:
  import pyarrow.parquet  # Slow to import.

  with path.open("rb") as stream, _report_damage(path, where, "a parquet"):
    # Without a buffer, a column of a row group would be read whole, and it may hold gigabytes.
    yield pyarrow.parquet.ParquetFile(stream, buffer_size=_READ_BUFFER, pre_buffer=False)


@contextlib.contextmanager
def _open_arrow(path: epath.Path) -> Iterator[tuple[Any, Iterator[Any]]]:
  """Yields the schema and batches. A local file is memory-mapped, so skipping a batch is free."""
  import pyarrow.ipc

  with (
    path.open("rb") if files.is_remote(path) else pyarrow.memory_map(str(path)) as stream,
    _report_damage(path, path, "an Arrow"),
  ):
    has_index = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if has_index:
      file = pyarrow.ipc.open_file(stream)
      yield file.schema, map(file.get_batch, range(file.num_record_batches))
    else:
      reader = pyarrow.ipc.open_stream(stream)
      yield reader.schema, iter(reader)


@contextlib.contextmanager
def _report_damage(path: epath.Path, where: object, kind: str) -> Iterator[None]:
  """Turns pyarrow's errors into a `ValueError` that says the file at `where` is damaged."""
  import pyarrow

  try:
    yield
  except (pyarrow.ArrowException, OSError, UnicodeError) as error:
    with path.open("rb") as file:
      if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
        raise ValueError(f"{path}: only a Git LFS pointer is here; run git lfs pull") from error
    cause = str(error).partition("\n")[0]
    raise ValueError(f"{where}: truncated, or not {kind} file: {cause}") from error


class _JsonLines:
  """A JSON Lines file. One pass over it finds where each group starts."""

  def __init__(self, path: epath.Path):
    self.path = path
    self.groups: list[RowGroup] = []
    self._starts = [(0, 1)]  # The byte offset and the line number of each group.
    rows = offset = 0
    with io.BufferedReader(path.open("rb"), _READ_BUFFER) as file:  # type: ignore[type-var]
      for number, line in enumerate(file, 1):
        if _is_row(line):
          rows += 1
        offset += len(line)
        size = offset - self._starts[-1][0]
        if size >= _BLOCK_BYTES or rows == _BLOCK_ROWS:
          self.groups.append(RowGroup(rows, size))
          self._starts.append((offset, number + 1))
          rows = 0
    self.groups.append(RowGroup(rows, offset - self._starts[-1][0]))

  def rows(self, group: int) -> Iterator[FileRow]:
    offset, first = self._starts[group]
    with self.path.open("rb") as file:
      file.seek(offset)
      lines = file.read(self.groups[group].size).split(b"\n")
    for number, line in enumerate(lines, first):
      if _is_row(line):
        yield FileRow(f"{self.path}, line {number}", number, line, _parse_line)


def _is_row(line: bytes) -> bool:
  return _NOT_BLANK.search(line) is not None


class _JsonDocument:
  """A JSON array, or records that spread over several lines."""

  def __init__(self, path: epath.Path):
    self.path = path
    self._rows = [FileRow(*each) for each in files.read_records(path)]
    self.groups = [RowGroup(len(self._rows), path.stat().length)]

  def rows(self, group: int) -> Iterator[FileRow]:
    return iter(self._rows)


def _json_decoder(struct: Iterable[Any]) -> Decoder | None:
  """Returns a function that decodes the JSON at any depth of a row, or None if there is no JSON.

  `datasets` stores values of mixed kinds in the Arrow type `arrow.json`.
  """
  decoders = {field.name: decode for field in struct if (decode := _field_decoder(field))}

  def decode_fields(record: dict[str, Any] | None) -> Any:
    if record is None:
      return None
    return record | {name: decode(record[name]) for name, decode in decoders.items()}

  return decode_fields if decoders else None


def _field_decoder(field: Any) -> Decoder | None:
  """Returns a function that decodes the JSON within one field, or None if it holds no JSON."""
  import pyarrow  # Slow to import.

  # A pyarrow that does not know the type keeps its name among the field's metadata.
  unknown = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
  if getattr(field.type, "extension_name", unknown) == _JSON_TYPE:
    return _decode_value
  if pyarrow.types.is_struct(field.type):
    return _json_decoder(field.type)
  if hasattr(field.type, "value_field") and (decode := _field_decoder(field.type.value_field)):
    return lambda items: items and [decode(item) for item in items]
  return None


def _decode_value(text: str | None) -> Any:
  """Decodes JSON text. A number keeps its spelling, so that the answer 4.50 does not become 4.5."""
  value = None if text is None else files.parse_json(text)
  return text.strip() if text and isinstance(value, int | float) else value


class BrokenRowError(ValueError):
  """The error for one row that cannot be read, though the rest of its file may be readable."""

  def __init__(self, flaw: str):
    super().__init__(flaw)
    self.flaw = flaw  # The row's place, and what is wrong with it.

  def __str__(self) -> str:
    gap = " " if self.flaw.endswith("?") else "; "
    return f"{self.flaw}{gap}--skip_broken goes past what cannot be read"


@contextlib.contextmanager
def report_broken_row(place: object) -> Iterator[None]:
  """Turns an error about bad data within the block into a `BrokenRowError` that names `place`."""
  try:
    with files.errors_at(place):
      yield
  except ValueError as error:
    if isinstance(error.__cause__, BrokenRowError):  # The inner error already names the row.
      raise BrokenRowError(error.__cause__.flaw) from error
    raise BrokenRowError(str(error)) from error


def parse_row(
  row: FileRow, parse: Callable[[FileRow], Sequence[Problem]], task: Task, skip_broken: bool
) -> Sequence[Problem]:
  """Returns the problems that `parse` finds in a row.

  With `skip_broken`, a broken row gives one problem with a `flaw`, so that it can be counted.
  """
  try:
    with report_broken_row(row.place):
      problems = parse(row)
    if skip_broken:  # Otherwise a damaged image is found only when it is too late to skip it.
      for _ in problems[-1].frames:
        pass
    return problems
  except BrokenRowError as error:
    if not skip_broken:
      raise
    flaw = error.flaw.removeprefix(f"{row.place}: ")
  placeholder = Problem(
    id=row.place,
    definition=task,
    art="given",
    key=row.place,
    step_words=(),
    place=row.place,
    flaw=flaw,
    actions=("",),
    answer="",
    frames=(),
    captions=(),
  )
  return [placeholder]


def drop_broken(problems: Iterable[Problem]) -> Iterator[Problem]:
  """Yields the problems that could be read, and names the others on standard error."""
  for problem in problems:
    if problem.flaw:
      print(f"Skipped: {problem.place}: {problem.flaw}", file=sys.stderr)
    else:
      yield problem
