"""Sokoban levels in their usual text format, which Boxoban's files have too.

A level is a run of lines that are drawn with `# .$*@+`. Any other line, such as `; 12` or a title,
lies between levels.
"""

import itertools
import re
from collections.abc import Iterator, Sequence

from etils import epath

from mvot_jax.environments.formats import split_files
from mvot_jax.environments.sokoban.rules import Level
from mvot_jax.environments.sokoban.task import TASK
from mvot_jax.io import files, plugins
from mvot_jax.task import Problem

_SUFFIXES = (".txt", ".sok", ".xsb")
# A row has a wall and no odd character, or else a wall at each end, so that a typo is reported.
_ROW = re.compile(r"(?=.*#)[-_# .$*@+]+|\s*#.*#")
_TOP_WALL = re.compile(rb"###[-_# \t]*[\r\n]+[-_ ]*#")


def find(path: epath.Path) -> split_files.Splits:
  """Returns the files of levels that a path is, or that it or its folders hold, by their split."""
  found = split_files.files_below(path, "*", max_depth=2) if path.is_dir() else [path]
  splits = split_files.Splits()
  for file in filter(holds_levels, found):
    split = split_files.split_of_path(file, path) if path.is_dir() else None
    splits.setdefault(split or split_files.OTHER, []).append(file)
  return splits


def holds_levels(file: epath.Path) -> bool:
  """Returns whether a file is a text with a level in it."""
  if file.suffix.lower() not in _SUFFIXES or file.is_dir():
    return False
  return bool(_TOP_WALL.search(files.read_bytes(file).replace(b"\0", b"")))


def read_levels(file: epath.Path) -> Iterator[Level]:
  """Yields the levels of a file."""
  lines = enumerate(map(str.rstrip, files.read_text(file).splitlines()), 1)
  for is_level, run in itertools.groupby(lines, lambda line: bool(_ROW.fullmatch(line[1]))):
    numbers, rows = zip(*run, strict=True)
    if is_level and set("".join(rows)) & set(".$*@+"):  # A banner of walls alone is no level.
      with files.errors_at(f"{file}, the level at line {numbers[0]}"):
        level = Level.from_rows(rows)
      yield level


def read_only_level(file: epath.Path) -> Level:
  """Returns the level of a file that has just one."""
  levels = list(read_levels(file))
  if len(levels) != 1:
    raise ValueError(f"{file}: holds {len(levels):,} levels, not one; score those with evaluate")
  return levels[0]


def read_problems(paths: Sequence[epath.Path]) -> Iterator[Problem]:
  """Yields the problem of each level. The solver runs only when a problem is asked for."""
  levels = [level for file in paths for level in read_levels(file)]
  for number, level in enumerate(plugins.with_progress(levels, "reading levels", len(levels))):
    yield TASK.problem(level, level.size, f"level-{number}")
