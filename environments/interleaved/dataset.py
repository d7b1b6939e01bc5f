"""The rows of an interleaved dataset, in order or shuffled, and the digest that identifies them."""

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
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath
from tqdm.auto import tqdm

from mvot_jax.environments.formats import tables
from mvot_jax.environments.interleaved import keys, layouts, task
from mvot_jax.io import files
from mvot_jax.splits import SplitRules, split_of_key
from mvot_jax.task import Problem

_WINDOW_BLOCKS = 8  # Blocks whose rows are shuffled together.
_NAMED_FILES = 3
# These limit how much of a dataset is searched for images to hash in full. A cloud bucket is slow
# to read.
_SEARCHED_ROWS, _SEARCHED_REMOTE_ROWS, _SEARCHED_BYTES = 20_000, 200, 2**27
_TABLE_BYTES, _IMAGE_BYTES = 2**29, 2**28  # The most that is read of each kind of file.
_MIN_BYTES, _PIECES, _READ_BYTES = 2**12, 16, 2**20
_THREADS, _FILES_AT_ONCE = 8, 256
_IMAGE_SUFFIX = re.compile(r"(?i)\.(?:png|jpe?g|webp|gif|bmp|tiff?|p[bgp]m|avif)")
_ORIGINAL_END_BYTES = 2**20  # `SplitRules.ORIGINAL` hashes this much of each file's two ends.


@dataclasses.dataclass(frozen=True)
class _Block:
  """Consecutive rows within one group of a file, which are read at once."""

  table: tables.RowFile
  group: int
  start: int
  rows: int


class Dataset:
  """The rows of some files, as problems, in an order that depends on a seed and a position alone.

  It holds at most two windows of blocks in memory, however many rows the files have. With
  `skip_broken`, a row that cannot be read comes as a problem with a `flaw`.
  """

  def __init__(
    self,
    paths: Sequence[epath.Path],
    skip_broken: bool = False,
    rules: SplitRules = SplitRules.DISJOINT,
  ):
    self.paths, self._skip_broken, self._rules = paths, skip_broken, rules
    decodes_json = rules != SplitRules.ORIGINAL
    self._tables = [tables.open_table(path, decodes_json) for path in paths]
    self._groups: list[list[_Block]] = []
    for table in self._tables:
      for index, group in enumerate(table.groups):
        step = group.block_rows
        starts = range(0, group.rows, step)
        self._groups.append([_Block(table, index, n, min(step, group.rows - n)) for n in starts])
    self.rows = sum(block.rows for blocks in self._groups for block in blocks)
    if not self.rows:
      raise ValueError(f"{paths[0]}: holds no rows")
    self.row_bytes = sum(x.size for table in self._tables for x in table.groups) // self.rows
    self._cursor: tuple[Any, Iterator[tables.FileRow]] = None, iter(())
    self._cached_block = functools.lru_cache(2 * _WINDOW_BLOCKS)(self._read_block)
    self._windows = functools.lru_cache(2)(self._plan_windows)

  def in_order(self) -> Iterator[Problem]:
    """Yields every problem, in the order of the files."""
    for block in itertools.chain.from_iterable(self._groups):
      for problems in self._read_block(block):
        yield from problems()

  def shuffled(self, seed: int, first: int = 0) -> Iterator[Problem]:
    """Yields one problem of each shuffled row, from position `first` on, epoch after epoch."""
    return (problem for problem, _ in self.shuffled_rows(seed, first))

  def shuffled_rows(self, seed: int, first: int = 0) -> Iterator[tuple[Problem, Sequence[Problem]]]:
    """Yields each problem of `shuffled`, paired with all the problems of its row."""
    start, position = divmod(first, self.rows)
    for epoch in itertools.count(start):
      windows, ends = self._windows(seed, epoch)
      for index in range(bisect.bisect_right(ends, position), len(windows)):
        rows = [row for block in windows[index] for row in self._cached_block(block)]
        rng = np.random.default_rng([seed, epoch, index])
        picks = zip(rng.permutation(len(rows)), rng.random(len(rows)), strict=True)
        for row, fraction in itertools.islice(picks, position - ends[index] + len(rows), None):
          problems = rows[row]()
          yield problems[int(fraction * len(problems))], problems
        position = ends[index]
      position = 0

  def is_cut_test(self, problem: Problem) -> bool:
    """Returns whether a problem is in the tenth of the rows that is held out by hash as tests."""
    return not problem.flaw and split_of_key(keys.opening_key(problem)) == "test"

  def shows_cut_test(self, problem: Problem) -> bool:
    """Returns whether training on a problem would leak one of the tests held out by hash."""
    # In a mixture, the problem may come from another source.
    if not isinstance(problem, keys.RowProblem):
      return False
    if problem.flaw or self.is_cut_test(problem) or self._rules == SplitRules.ORIGINAL:
      return self.is_cut_test(problem)
    # A later question leaks a test only if it also opens some chat. A common follow-up such as
    # `Why?` would otherwise exclude thousands of chats.
    inner = problem.shown_keys - {keys.opening_key(problem)}
    return any(split_of_key(x) == "test" and keys.words_key(x) in self._openings for x in inner)

  @functools.cached_property
  def _openings(self) -> set[str]:
    """The keys of the words that open each row. This reads every row, and only chats need it."""
    found = set()
    for blocks in filter(None, self._groups):
      for row in blocks[0].table.rows(blocks[0].group):
        with contextlib.suppress(ValueError):
          found.add(keys.opening_words_key(task.read_conversation(row.record(), self._rules).turns))
    return found

  def describe(self) -> str:
    """Returns a sentence on the rows, their files and their layout, and names unread columns."""
    text = f"{self.rows:,} {'rows' if self.rows > 1 else 'row'} from "
    text += ", ".join(path.name for path in self.paths[:_NAMED_FILES])
    if len(self.paths) > _NAMED_FILES:
      text += f" and {len(self.paths) - _NAMED_FILES} more"
    first_block = next(filter(None, self._groups))[0]
    for row in self._read_rows(first_block)[:20]:
      with contextlib.suppress(ValueError):
        layout = layouts.require_layout(row.record())
        text += f", in the {layout.name} layout."
        if unread := layout.unread_fields(row.record()):
          text += f" These columns are not read: {', '.join(unread):.300}."
        return text
    return f"{text}."

  def digest(self) -> str:
    """Returns a hash of the data's bytes, which neither its location nor its dates change."""
    if self._rules == SplitRules.ORIGINAL:
      return _original_digest(self.paths)
    is_remote = files.is_remote(self.paths[0])
    max_rows = _SEARCHED_REMOTE_ROWS if is_remote else _SEARCHED_ROWS
    stride = max(1, self.rows / max_rows, self.rows * self.row_bytes / _SEARCHED_BYTES)
    images = list(dict.fromkeys(self._sample_image_paths(stride)))
    # A JSON file is covered whole, since opening it reads all of it anyway.
    parts = [_digest_file(1, x, x.stat().length) for x in self.paths if not tables.is_columnar(x)]
    parts.append(_digest_files(list(filter(tables.is_columnar, self.paths)), _TABLE_BYTES))
    parts.append(_digest_files(images, _IMAGE_BYTES))
    if images and stride > 1 and not is_remote:
      parts.append(_digest_image_ends(self._tables))
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]

  def _sample_image_paths(self, stride: float) -> Iterator[epath.Path]:
    """Yields the images that are given by path, in an even sample of one row in `stride`."""
    groups = list(filter(None, self._groups))
    chosen = groups[:: int(stride)]
    share = min(1, len(groups) / len(chosen) / stride)
    for blocks in chosen:
      table = blocks[0].table
      count = math.ceil(share * sum(block.rows for block in blocks))
      for row in itertools.islice(table.rows(blocks[0].group), count):
        with contextlib.suppress(ValueError):
          turns = task.read_conversation(row.record(), self._rules).turns
          images = (x for turn in turns for x in turn.items if not isinstance(x, str))
          contents = (layouts.resolve_image(image.value, table.path.parent) for image in images)
          yield from (content for content in contents if isinstance(content, epath.Path))

  def _plan_windows(self, seed: int, epoch: int) -> tuple[list[list[_Block]], list[int]]:
    """Returns an epoch's windows of blocks, and the position at which each window ends.

    A group's blocks stay in order, since it can only be read from its start.
    """
    order = np.random.default_rng([seed, epoch]).permutation(len(self._groups))
    blocks = [block for index in order for block in self._groups[index]]
    windows = [
      blocks[start : start + _WINDOW_BLOCKS] for start in range(0, len(blocks), _WINDOW_BLOCKS)
    ]
    return windows, list(itertools.accumulate(sum(x.rows for x in each) for each in windows))

  def _read_block(self, block: _Block) -> list[Callable[[], Sequence[Problem]]]:
    """Returns a function for each row of a block, which parses the row and caches its problems."""
    parse = functools.partial(self._parse_row, block.table.path)
    return [functools.cache(functools.partial(parse, row)) for row in self._read_rows(block)]

  def _read_rows(self, block: _Block) -> list[tables.FileRow]:
    """Reads a block's rows, and reuses the open reader if the previous block ended at this one."""
    position, rows = self._cursor
    if position != (block.table, block.group, block.start):
      rows = itertools.islice(block.table.rows(block.group), block.start, None)
    self._cursor = None, iter(())
    found = list(itertools.islice(rows, block.rows))
    if len(found) < block.rows:
      raise ValueError(f"{block.table.path}: it has changed since it was opened")
    self._cursor = (block.table, block.group, block.start + block.rows), rows
    return found

  def _parse_row(self, path: epath.Path, row: tables.FileRow) -> Sequence[Problem]:
    parse = functools.partial(task.parse_row, path=path, rules=self._rules)
    problems = tables.parse_row(row, parse, task.TASK, self._skip_broken)
    if self._rules == SplitRules.ORIGINAL and not problems[0].flaw:
      return task.with_current_keys(problems, row, path)
    return problems


def _digest_image_ends(local_tables: Sequence[tables.RowFile]) -> bytes:
  """Hashes the size and the last bytes of every image that any row names.

  This is many times quicker than reading each row by its layout and each image whole.
  """
  digest = hashlib.sha256()
  images = _named_images(local_tables)
  pending = iter(tqdm(images, "checking the pictures", unit="", leave=False, delay=2, disable=None))
  with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
    while batch := list(itertools.islice(pending, _THREADS * _FILES_AT_ONCE)):
      shares = (batch[start::_THREADS] for start in range(_THREADS))
      ends = pool.map(lambda share: b"".join(_read_file_end(*image) for image in share), shares)
      digest.update(b"".join(ends))
  return digest.digest()


def _named_images(local_tables: Sequence[tables.RowFile]) -> Iterator[tuple[str, str]]:
  """Yields (folder of the table, name) for each string in a row that has an image file's suffix."""
  for table in local_tables:
    folder = os.fspath(table.path.parent)
    for row in tables.all_rows(table):
      with contextlib.suppress(ValueError):  # A broken row is reported when it is read.
        yield from ((folder, name) for name in _image_names(row.record()))


def _image_names(record: Any) -> Iterator[str]:
  waiting = [record]
  while waiting:
    value = waiting.pop()
    if isinstance(value, dict):
      waiting += value.values()
    elif isinstance(value, list):
      waiting += value
    elif isinstance(value, str):
      name = value.strip()
      if _IMAGE_SUFFIX.fullmatch(name, name.rfind(".")):
        yield name.removeprefix("file://").replace("\\", "/")


def _read_file_end(folder: str, name: str) -> bytes:
  """Returns the size and the last bytes of an image's file, or nothing if it is missing."""
  for base in (folder, os.path.dirname(folder)):  # `layouts.resolve_image` looks in both.
    if os.path.isfile(path := os.path.join(base, name)):
      with open(path, "rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _MIN_BYTES))
        return b"%d:%b" % (size, file.read(_MIN_BYTES))
  return b""


def _digest_files(paths: Sequence[epath.Path], max_bytes: int) -> bytes:
  """Hashes the files whole if they fit in `max_bytes`, or else an equal share of each."""
  sizes = [path.stat().length for path in paths]
  share = min(1, max_bytes / max(1, sum(sizes)))
  with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:  # For slow disks and buckets.
    return b"".join(pool.map(functools.partial(_digest_file, share), paths, sizes))


def _digest_file(share: float, path: epath.Path, size: int) -> bytes:
  """Hashes a file's size, and `share` of its bytes in evenly spread pieces."""
  digest = hashlib.sha256(str(size).encode())
  count = max(_MIN_BYTES, int(share * size))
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


def _original_digest(paths: Sequence[epath.Path]) -> str:
  """Hashes each file's size and ends, for `SplitRules.ORIGINAL`. Resumed runs need it unchanged."""
  digest = hashlib.sha256()
  for path in paths:
    size = path.stat().length
    with path.open("rb") as file:
      digest.update(str(size).encode() + file.read(_ORIGINAL_END_BYTES))
      file.seek(max(0, size - _ORIGINAL_END_BYTES))
      digest.update(file.read())
  return digest.hexdigest()[:16]
