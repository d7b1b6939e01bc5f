"""The rows of a parquet, Arrow or JSON file, in groups that can each be read on their own."""

import contextlib
import functools
import io
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from etils import epath

from mvot_jax.io import files
from mvot_jax.task import Problem, Task

BLOCK_BYTES = 2**24  # Rows are read and shuffled in blocks of about this size.
_BLOCK_ROWS = 1024
_FIRST_LINES = 20  # So that a file is known for what it is though its first row is broken.
_PARQUET_BATCH, _READ_BUFFER = 32, 2**20
_LFS_POINTER = b"version https://git-lfs"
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
  content: Any
  decode: Callable[[Any], Any] | None = None  # From the content to the record, if they differ.

  def record(self) -> Any:
    return self.decode(self.content) if self.decode else self.content


class Table(Protocol):
  path: epath.Path

  @property
  def groups(self) -> Sequence[Group]: ...

  def rows(self, group: int) -> Iterator[Row]: ...


def open_table(path: epath.Path, decodes_json: bool = True) -> Table:
  if is_columnar(path):
    return (_Parquet if _is_parquet(path) else _Arrow)(path, decodes_json)
  return _Lines(path) if _first_lines(path) else _Whole(path)


def is_columnar(path: epath.Path) -> bool:
  return _is_parquet(path) or path.suffix.lower() == ".arrow"


def columns(path: epath.Path) -> list[str]:
  """Returns the names in its first rows. There are none if the file cannot be read."""
  if not is_columnar(path):
    records = [record for record in first_records(path) if isinstance(record, dict)]
    return list({name: None for record in records for name in record})
  with contextlib.suppress(ValueError):
    if _is_parquet(path):
      with _opened_parquet(path, path) as file:
        return file.schema_arrow.names
    with _opened_arrow(path) as (schema, _):
      return schema.names
  return []


def values_of(path: epath.Path, column: str) -> Iterator[Any]:
  """Yields one column of every row that can be read."""
  if _is_parquet(path):
    with _opened_parquet(path, path) as file:
      yield from file.read([column]).column(column).to_pylist()
  elif is_columnar(path):
    with _opened_arrow(path) as (_, batches):
      for batch in batches:
        yield from batch.column(column).to_pylist()
  else:
    for row in all_rows(open_table(path)):
      with contextlib.suppress(ValueError):
        if isinstance(record := row.record(), dict):
          yield record.get(column)


def all_rows(table: Table) -> Iterator[Row]:
  return itertools.chain.from_iterable(map(table.rows, range(len(table.groups))))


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
        if not number or not line[:2].isspace():
          records.append(_parse_line(line))
  return [record for record in records if isinstance(record, dict)]


def _parse_line(line: bytes) -> Any:
  return files.parse_json(line.decode("utf-8-sig").strip(), checks_nesting=False)


def _is_parquet(path: epath.Path) -> bool:
  return path.suffix.lower() == ".parquet"


class _Parquet:
  def __init__(self, path: epath.Path, decodes_json: bool):
    self.path = path
    with _opened_parquet(path, path) as file:
      stored = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
      # A value that repeats is stored once, so the first row may be far larger than the mean.
      first = next(file.iter_batches(1, use_threads=False), None)
      least = 0 if first is None else first.nbytes
      self.groups = [Group(x.num_rows, max(x.total_byte_size, x.num_rows * least)) for x in stored]
      self._decode = _json_decoder(file.schema_arrow) if decodes_json else None

  def rows(self, group: int) -> Iterator[Row]:
    number = sum(each.rows for each in self.groups[:group])
    size = min(_PARQUET_BATCH, self.groups[group].block_rows)
    where = f"{self.path}, rows {number + 1} to {number + self.groups[group].rows}"
    with _opened_parquet(self.path, where) as file:
      for batch in file.iter_batches(size, [group], use_threads=False):
        for record in batch.to_pylist():
          number += 1
          yield Row(f"{self.path}, row {number}", number, record, self._decode)


class _Arrow:
  """A file that `save_to_disk` wrote. Each of its batches is a group."""

  def __init__(self, path: epath.Path, decodes_json: bool):
    self.path = path
    with _opened_arrow(path) as (schema, batches):
      self.groups = [Group(batch.num_rows, batch.get_total_buffer_size()) for batch in batches]
      self._decode = _json_decoder(schema) if decodes_json else None

  def rows(self, group: int) -> Iterator[Row]:
    number = sum(each.rows for each in self.groups[:group])
    with _opened_arrow(self.path) as (_, batches):
      for batch in itertools.islice(batches, group, group + 1):
        batch.validate(full=True)  # Or damaged offsets would be followed.
        for start in range(0, batch.num_rows, _PARQUET_BATCH):
          for record in batch.slice(start, _PARQUET_BATCH).to_pylist():
            number += 1
            yield Row(f"{self.path}, row {number}", number, record, self._decode)


@contextlib.contextmanager
def _opened_parquet(path: epath.Path, where: object) -> Iterator[Any]:
  import pyarrow.parquet  # Slow to import.

  with path.open("rb") as stream, _naming_damage(path, where, "a parquet"):
    # Buffered, or a column of a row group would be read whole, and it may hold gigabytes.
    yield pyarrow.parquet.ParquetFile(stream, buffer_size=_READ_BUFFER, pre_buffer=False)


@contextlib.contextmanager
def _opened_arrow(path: epath.Path) -> Iterator[tuple[Any, Iterator[Any]]]:
  """Yields the schema and the batches. A local file is mapped, so passing a batch is free."""
  import pyarrow.ipc

  with (
    path.open("rb") if files.is_remote(path) else pyarrow.memory_map(str(path)) as stream,
    _naming_damage(path, path, "an Arrow"),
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
def _naming_damage(path: epath.Path, where: object, kind: str) -> Iterator[None]:
  import pyarrow

  try:
    yield
  except (pyarrow.ArrowException, OSError, UnicodeError) as error:
    with path.open("rb") as file:
      if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
        raise ValueError(f"{path}: only a Git LFS pointer is here; run git lfs pull") from error
    cause = str(error).partition("\n")[0]
    raise ValueError(f"{where}: truncated, or not {kind} file: {cause}") from error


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
        yield Row(f"{self.path}, line {number}", number, line, _parse_line)


def _is_row(line: bytes) -> bool:
  return _NOT_BLANK.search(line) is not None


class _Whole:
  """A JSON array, or records that spread over several lines."""

  def __init__(self, path: epath.Path):
    self.path, self._rows = path, [Row(*each) for each in files.read_records(path)]
    self.groups = [Group(len(self._rows), path.stat().length)]

  def rows(self, group: int) -> Iterator[Row]:
    return iter(self._rows)


_JSON = "arrow.json"

Decoder = Callable[[Any], Any]


def _json_decoder(struct: Iterable[Any]) -> Decoder | None:
  """Returns what decodes the JSON at any depth of a schema's rows, or None if they have none."""
  found = {field.name: decode for field in struct if (decode := _field_decoder(field))}
  return functools.partial(_decode_fields, found) if found else None


def _field_decoder(field: Any) -> Decoder | None:
  import pyarrow  # Slow to import.

  # A pyarrow that does not know the type keeps its name among the field's metadata.
  unknown = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
  if getattr(field.type, "extension_name", unknown) == _JSON:
    return _decode_value
  if pyarrow.types.is_struct(field.type):
    return _json_decoder(field.type)
  if hasattr(field.type, "value_field") and (decode := _field_decoder(field.type.value_field)):
    return lambda items: items and [decode(item) for item in items]
  return None


def _decode_fields(decoders: Mapping[str, Decoder], record: dict[str, Any] | None) -> Any:
  if record is None:
    return None
  return record | {name: decode(record[name]) for name, decode in decoders.items()}


def _decode_value(text: str | None) -> Any:
  """A number keeps its spelling, so that the answer 4.50 does not become 4.5."""
  value = None if text is None else files.parse_json(text)
  return text.strip() if text and isinstance(value, int | float) else value


class BrokenRowError(ValueError):
  """One row cannot be read, though the rest of its file may be."""

  def __init__(self, flaw: str):
    super().__init__(flaw)
    self.flaw = flaw  # The row's place, and what is wrong with it.

  def __str__(self) -> str:
    gap = " " if self.flaw.endswith("?") else "; "
    return f"{self.flaw}{gap}--skip_broken goes past what cannot be read"


@contextlib.contextmanager
def report_broken_row(place: object) -> Iterator[None]:
  """Turns the bad data that is met inside into a `BrokenRowError` that names `place`."""
  try:
    with files.within(place):
      yield
  except ValueError as error:
    if isinstance(error.__cause__, BrokenRowError):  # It has its place already.
      raise BrokenRowError(error.__cause__.flaw) from error
    raise BrokenRowError(str(error)) from error


def broken_problem(task: Task, place: str, error: BrokenRowError) -> Problem:
  """Returns what stands in for a broken row, so that those who skip it can count and name it."""
  flaw = error.flaw.removeprefix(f"{place}: ")
  return Problem(
    id=place,
    definition=task,
    art="given",
    key=place,
    step_words=(),
    place=place,
    flaw=flaw,
    actions=("",),
    answer="",
    frames=(),
    captions=(),
  )


def drop_broken(problems: Iterable[Problem]) -> Iterator[Problem]:
  """Yields the sound problems, and names the others on standard error."""
  for problem in problems:
    if problem.flaw:
      print(f"Skipped: {problem.place}: {problem.flaw}", file=sys.stderr)
    else:
      yield problem
