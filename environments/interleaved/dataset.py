"""A set's files, and its rows in an order that depends on the seed and the position alone."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from mvot_jax.environments.interleaved import keys, layouts, tables, task
from mvot_jax.environments.protocol import Problem
from mvot_jax.environments.sampling import split_of_key
from mvot_jax.environments.split_rules import SplitRules

_WINDOW = 8  # Blocks whose rows are shuffled together.
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SPLIT_WORDS = {"train": "train"} | dict.fromkeys(("test", "testing", "testmini"), "test")
_SPLIT_WORDS |= dict.fromkeys(("validation", "val", "valid", "dev", "eval"), "validation")
_NAMED_FILES = 3
_DIGESTED_BYTES = 2**20  # At each end of a file.


def find(path: epath.Path, rules: SplitRules = SplitRules.DISJOINT) -> dict[str, list[epath.Path]]:
  """The files of each split, by their names or their folders'. Empty if it is no such set."""
  if not path.is_dir():
    return {"train": [path]} if tables.is_parquet(path) or _holds_traces(path) else {}
  below = [x for depth in range(4) for x in sorted(path.glob("*/" * depth + "*.*[tlnTLN]"))]
  below = [x for x in below if not any(part.startswith(".") for part in _names(x, path))]
  near = [x for x in below if x.suffix.lower() in _JSON_SUFFIXES and len(_names(x, path)) <= 2]
  named = [x for x in near if x.parent == path and x.stem.lower() in _SPLIT_WORDS]
  if named and not any(map(_holds_traces, named)) and any(map(tables.first_records, named)):
    return {}  # The splits of another format, whatever lies beside them.
  found = [x for x in below if tables.is_parquet(x) and not x.is_dir()] + _json_shards(near, path)
  splits: dict[str, list[epath.Path]] = {}
  for file in found:
    splits.setdefault(_split(file, path) or "train", []).append(file)
  return splits


def _json_shards(candidates: Sequence[epath.Path], root: epath.Path) -> list[epath.Path]:
  """A shard that is broken from its start must not pass for some other file."""
  known = set(filter(_holds_traces, candidates))
  folders = {file.parent for file in known}

  def is_shard(file: epath.Path) -> bool:
    looks_so = file.suffix.lower() != ".json" or _split(file, root)
    return bool(looks_so) and (file.parent in folders or not tables.first_records(file))

  return [file for file in candidates if known and (file in known or is_shard(file))]


def _holds_traces(path: epath.Path) -> bool:
  if path.suffix.lower() not in _JSON_SUFFIXES or path.is_dir():
    return False
  records = [layouts.lowered(x) for x in tables.first_records(path) if isinstance(x, dict)]
  return any(map(layouts.find_layout, records)) and not all(map(_is_simple, records))


def _is_simple(record: layouts.Record) -> bool:
  """Whether it is of our format with one picture, or is meant to be."""
  is_steps = layouts.find_layout(record) is layouts.STEPS
  return {"prompt", "image", "answer"} <= set(record) or (is_steps and "images" not in record)


def _names(file: epath.Path, root: epath.Path) -> Sequence[str]:
  return file.parts[len(root.parts) :]


def _split(file: epath.Path, root: epath.Path) -> str | None:
  """A subset's folder may have a word such as `test` in its name."""
  *folders, name = (part.lower() for part in _names(file, root))
  words = [*folders, *re.findall("[a-z]+", name)]
  return next((_SPLIT_WORDS[word] for word in words[::-1] if word in _SPLIT_WORDS), None)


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
    for table in map(tables.open_table, paths):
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
    start, position = divmod(first, self.rows)
    for epoch in itertools.count(start):
      windows, ends = self._windows(seed, epoch)
      for index in range(bisect.bisect_right(ends, position), len(windows)):
        rows = [row for block in windows[index] for row in self._read(block)]
        rng = np.random.default_rng([seed, epoch, index])
        picks = zip(rng.permutation(len(rows)), rng.random(len(rows)), strict=True)
        for row, turn in itertools.islice(picks, position - ends[index] + len(rows), None):
          problems = rows[row]()
          yield problems[int(turn * len(problems))]
        position = ends[index]
      position = 0

  def is_cut_test(self, problem: Problem) -> bool:
    """Whether it is among the tenth of the rows that are the tests where no file holds any."""
    return not problem.flaw and split_of_key(keys.opening_key(problem)) == "test"

  def shows_cut_test(self, problem: Problem) -> bool:
    """Whether training on it would show a model one of those tests."""
    return self.is_cut_test(problem)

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
    """Of each file's size and two ends, since reading all of it could take hours."""
    digest = hashlib.sha256()
    for path in self.paths:
      with path.open("rb") as file:
        digest.update(str(size := path.stat().length).encode() + file.read(_DIGESTED_BYTES))
        file.seek(max(0, size - _DIGESTED_BYTES))
        digest.update(file.read())
    return digest.hexdigest()[:16]

  def _plan_windows(self, seed: int, epoch: int) -> tuple[list[list[_Block]], list[int]]:
    """A group's blocks stay in order, since it can only be read from its start."""
    order = np.random.default_rng([seed, epoch]).permutation(len(self._groups))
    blocks = [block for index in order for block in self._groups[index]]
    windows = [blocks[start : start + _WINDOW] for start in range(0, len(blocks), _WINDOW)]
    return windows, list(itertools.accumulate(sum(x.rows for x in each) for each in windows))

  def _read_block(self, block: _Block) -> list[Any]:
    """For each row, a function that gives its problems."""
    parse = functools.partial(_problems, block.table.path, self._skip_broken, self._rules)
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


def _problems(
  path: epath.Path, skip_broken: bool, rules: SplitRules, row: tables.Row
) -> list[Problem]:
  try:
    problems = task.problems_of(row, path, rules)
    if skip_broken:  # Else a damaged picture is found only when it is too late to skip it.
      for _ in problems[-1].frames:
        pass
  except ValueError as error:
    if not skip_broken:
      raise
    return [task.broken(row, str(error))]
  return problems
