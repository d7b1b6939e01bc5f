"""A set's rows, in an order that depends on the seed and the position alone."""

import bisect
import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath
from tqdm.auto import tqdm

from mvot_jax.environments.formats import tables
from mvot_jax.environments.interleaved import keys, layouts, task
from mvot_jax.io import files
from mvot_jax.splits import SplitRules, split_of_key
from mvot_jax.task import Problem

_WINDOW = 8  # Blocks whose rows are shuffled together.
_NAMED_FILES = 3
# How much of a set is searched for pictures to read whole. A bucket is slow to ask.
_SEARCHED_ROWS, _SEARCHED_REMOTE_ROWS, _SEARCHED_BYTES = 20_000, 200, 2**27


@dataclasses.dataclass(frozen=True)
class _Block:
  table: tables.Table
  group: int
  start: int
  rows: int


class Dataset:
  """Holds two windows of blocks at the most, however many rows the files have.

  With `skip_broken`, a row that cannot be read comes as a problem with a `flaw`.
  """

  def __init__(
    self,
    paths: Sequence[epath.Path],
    skip_broken: bool = False,
    rules: SplitRules = SplitRules.DISJOINT,
  ):
    self.paths, self._skip_broken, self._rules = paths, skip_broken, rules
    self._groups, size = list[list[_Block]](), 0
    self._reading = task.reading_for(rules)
    self._tables = [tables.open_table(path, self._reading.decodes_json) for path in paths]
    for table in self._tables:
      for index, group in enumerate(table.groups):
        starts, size = range(0, group.rows, step := group.block_rows), size + group.size
        self._groups.append([_Block(table, index, n, min(step, group.rows - n)) for n in starts])
    self.rows = sum(block.rows for blocks in self._groups for block in blocks)
    if not self.rows:
      raise ValueError(f"{paths[0]}: holds no rows")
    self.row_bytes = size // self.rows
    self._cursor: tuple[Any, Iterator[tables.Row]] = None, iter(())
    self._read = functools.lru_cache(2 * _WINDOW)(self._read_block)
    self._windows = functools.lru_cache(2)(self._plan_windows)

  def in_order(self) -> Iterator[Problem]:
    for block in itertools.chain.from_iterable(self._groups):
      for problems in self._read_block(block):
        yield from problems()

  def shuffled(self, seed: int, first: int = 0) -> Iterator[Problem]:
    """One problem of each row, from that position on, epoch after epoch."""
    return (problem for problem, _ in self.shuffled_rows(seed, first))

  def shuffled_rows(self, seed: int, first: int = 0) -> Iterator[tuple[Problem, Sequence[Problem]]]:
    """Yields what `shuffled` does, each with all the problems of its row."""
    start, position = divmod(first, self.rows)
    for epoch in itertools.count(start):
      windows, ends = self._windows(seed, epoch)
      for index in range(bisect.bisect_right(ends, position), len(windows)):
        rows = [row for block in windows[index] for row in self._read(block)]
        rng = np.random.default_rng([seed, epoch, index])
        picks = zip(rng.permutation(len(rows)), rng.random(len(rows)), strict=True)
        for row, turn in itertools.islice(picks, position - ends[index] + len(rows), None):
          problems = rows[row]()
          yield problems[int(turn * len(problems))], problems
        position = ends[index]
      position = 0

  def is_cut_test(self, problem: Problem) -> bool:
    """Whether it is among the tenth of the rows that are the tests where no file holds any."""
    return not problem.flaw and split_of_key(keys.opening_key(problem)) == "test"

  def shows_cut_test(self, problem: Problem) -> bool:
    """Whether training on it would show a model one of those tests."""
    if not isinstance(problem, keys.RowProblem):  # In a mixture, it may be another part's.
      return False
    if problem.flaw or self.is_cut_test(problem) or self._rules == SplitRules.ORIGINAL:
      return self.is_cut_test(problem)
    # A later question is a test only if it also opens a chat. `Why?` may follow in thousands.
    inner = problem.shown_keys - {keys.opening_key(problem)}
    return any(split_of_key(x) == "test" and keys.words_key(x) in self._openings for x in inner)

  @functools.cached_property
  def _openings(self) -> set[str]:
    """The words that open each row. This reads every row, but only sets of chats come to ask."""
    found = set()
    for blocks in filter(None, self._groups):
      for row in blocks[0].table.rows(blocks[0].group):
        with contextlib.suppress(ValueError):
          found.add(keys.opening_words_key(task.conversation_of(row.record(), self._reading).turns))
    return found

  def describe(self) -> str:
    layout, unread = "", []
    for row in itertools.islice(self._rows_of(next(filter(None, self._groups))[0]), 20):
      try:
        found = layouts.layout_of(record := row.record())
      except ValueError:
        continue
      layout, unread = f", in the {found.name} layout", found.unread(record)
      break
    more = f" These columns are not read: {', '.join(unread):.300}." if unread else ""
    names, others = [x.name for x in self.paths[:_NAMED_FILES]], len(self.paths) - _NAMED_FILES
    where = ", ".join(names) + f" and {others} more" * (others > 0)
    return f"{self.rows:,} row{'s' * (self.rows > 1)} from {where}{layout}.{more}"

  def digest(self) -> str:
    """Tells this data from other data, wherever it lies and whenever it was copied."""
    if self._rules == SplitRules.ORIGINAL:
      return _original_digest(self.paths)
    is_remote = files.is_remote(self.paths[0])
    most_rows = _SEARCHED_REMOTE_ROWS if is_remote else _SEARCHED_ROWS
    excess = max(1, self.rows / most_rows, self.rows * self.row_bytes / _SEARCHED_BYTES)
    found, ends = list(dict.fromkeys(self._picture_paths(excess))), b""
    if found and excess > 1 and not is_remote:
      ends = _digest_image_ends(self._tables)
    return _digest_dataset(self.paths, found, ends)

  def _picture_paths(self, excess: float) -> Iterator[epath.Path]:
    """Yields the pictures that are given by path, in an even sample of one row in `excess`."""
    groups = list(filter(None, self._groups))
    chosen = groups[:: int(excess)]
    share = min(1, len(groups) / len(chosen) / excess)
    for blocks in chosen:
      table, count = blocks[0].table, math.ceil(share * sum(block.rows for block in blocks))
      for row in itertools.islice(table.rows(blocks[0].group), count):
        with contextlib.suppress(ValueError):
          turns = task.conversation_of(row.record(), self._reading).turns
          for item in (x for turn in turns for x in turn.items if not isinstance(x, str)):
            if isinstance(content := layouts.content_of(item.value, table.path.parent), epath.Path):
              yield content

  def _plan_windows(self, seed: int, epoch: int) -> tuple[list[list[_Block]], list[int]]:
    """A group's blocks stay in order, since it can only be read from its start."""
    order = np.random.default_rng([seed, epoch]).permutation(len(self._groups))
    blocks = [block for index in order for block in self._groups[index]]
    windows = [blocks[start : start + _WINDOW] for start in range(0, len(blocks), _WINDOW)]
    return windows, list(itertools.accumulate(sum(x.rows for x in each) for each in windows))

  def _read_block(self, block: _Block) -> list[Any]:
    """For each row, a function that gives its problems."""
    parse = functools.partial(self._problems, block.table.path)
    return [functools.cache(functools.partial(parse, row)) for row in self._rows_of(block)]

  def _rows_of(self, block: _Block) -> list[tables.Row]:
    at, rows = self._cursor
    if at != (block.table, block.group, block.start):
      rows = itertools.islice(block.table.rows(block.group), block.start, None)
    self._cursor = None, iter(())
    if len(found := list(itertools.islice(rows, block.rows))) < block.rows:
      raise ValueError(f"{block.table.path}: it has changed since it was opened")
    self._cursor = (block.table, block.group, block.start + block.rows), rows
    return found

  def _problems(self, path: epath.Path, row: tables.Row) -> Sequence[Problem]:
    try:
      problems = task.problems_of(row, path, self._reading)
      if self._skip_broken:  # Else a damaged picture is found only when it is too late to skip it.
        for _ in problems[-1].frames:
          pass
    except tables.BrokenRowError as error:
      if not self._skip_broken:
        raise
      return [tables.broken_problem(task.TASK, row.place, error)]
    if self._rules == SplitRules.ORIGINAL:
      return task.with_todays_keys(problems, row, path)
    return problems


_TABLE_BYTES, _PICTURE_BYTES = 2**29, 2**28  # The most that is read of each kind of file.
_LEAST_BYTES, _PIECES, _READ_BYTES = 2**12, 16, 2**20
_THREADS, _FILES_AT_ONCE = 8, 256
_PICTURE_SUFFIX = re.compile(r"(?i)\.(?:png|jpe?g|webp|gif|bmp|tiff?|p[bgp]m|avif)")


def _digest_dataset(
  paths: Sequence[epath.Path], pictures: Sequence[epath.Path], picture_ends: bytes = b""
) -> str:
  """Covers the files of rows, the pictures, and what `_digest_image_ends` returned.

  A file of JSON is always covered whole, since opening it reads all of it anyway.
  """
  columnar = [path for path in paths if tables.is_columnar(path)]
  whole = (_of_file(1, x, x.stat().length) for x in paths if not tables.is_columnar(x))
  parts = [*whole, _of_files(columnar, _TABLE_BYTES), _of_files(pictures, _PICTURE_BYTES)]
  return hashlib.sha256(b"".join([*parts, picture_ends])).hexdigest()[:16]


def _digest_image_ends(local_tables: Sequence[tables.Table]) -> bytes:
  """Covers the size and the last bytes of every picture that any row names.

  This is many times quicker than reading each row by its layout and each picture whole.
  """
  digest, places = hashlib.sha256(), _named_pictures(local_tables)
  progress = tqdm(places, "checking the pictures", unit="", leave=False, delay=2, disable=None)
  waiting = iter(progress)
  with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
    while some := list(itertools.islice(waiting, _THREADS * _FILES_AT_ONCE)):
      shares = (some[start::_THREADS] for start in range(_THREADS))
      digest.update(b"".join(pool.map(lambda share: b"".join(map(_end_of, share)), shares)))
  return digest.digest()


def _named_pictures(local_tables: Sequence[tables.Table]) -> Iterator[tuple[str, str]]:
  """Yields each text that ends like a picture's name, after the folder of its table."""
  for table in local_tables:
    folder = os.fspath(table.path.parent)
    for row in tables.all_rows(table):
      with contextlib.suppress(ValueError):  # A broken row is reported when it is read.
        yield from ((folder, name) for name in _picture_names(row.record()))


def _picture_names(record: Any) -> Iterator[str]:
  waiting = [record]
  while waiting:
    if isinstance(value := waiting.pop(), dict):
      waiting += value.values()
    elif isinstance(value, list):
      waiting += value
    elif isinstance(value, str) and _PICTURE_SUFFIX.fullmatch(
      name := value.strip(), name.rfind(".")
    ):
      yield name.removeprefix("file://").replace("\\", "/")


def _end_of(place: tuple[str, str]) -> bytes:
  folder, name = place
  for base in (folder, os.path.dirname(folder)):  # As in `layouts.content_of`.
    if os.path.isfile(path := os.path.join(base, name)):
      with open(path, "rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _LEAST_BYTES))
        return b"%d:%b" % (size, file.read(_LEAST_BYTES))
  return b""


def _of_files(paths: Sequence[epath.Path], most_bytes: int) -> bytes:
  """Covers every byte if there are at most so many, or else each file's size and a share of it."""
  sizes = [path.stat().length for path in paths]
  share = min(1, most_bytes / max(1, sum(sizes)))
  with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:  # For slow disks and buckets.
    return b"".join(pool.map(functools.partial(_of_file, share), paths, sizes))


def _of_file(share: float, path: epath.Path, size: int) -> bytes:
  digest, count = hashlib.sha256(str(size).encode()), max(_LEAST_BYTES, int(share * size))
  with path.open("rb") as file:
    if count >= size:
      while piece := file.read(_READ_BYTES):
        digest.update(piece)
    else:
      # The last piece ends the file. There a PNG has a checksum, and parquet its index.
      pieces = _PIECES if count > _READ_BYTES else 2
      length = count // pieces
      for index in range(pieces):
        file.seek((size - length) * index // (pieces - 1))
        digest.update(file.read(length))
  return digest.digest()


_DIGESTED_BYTES = 2**20  # At each end of a file.


def _original_digest(paths: Sequence[epath.Path]) -> str:
  found = hashlib.sha256()
  for path in paths:
    with path.open("rb") as file:
      found.update(str(size := path.stat().length).encode() + file.read(_DIGESTED_BYTES))
      file.seek(max(0, size - _DIGESTED_BYTES))
      found.update(file.read())
  return found.hexdigest()[:16]
