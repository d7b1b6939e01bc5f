"""Sokoban levels in their usual text format, which Boxoban's files have too.

A level is a run of lines that are drawn with `# .$*@+`. Any other line, such as `; 12` or a title,
lies between levels.
"""

import itertools
import re
import sys
from collections.abc import Iterator, Sequence

from etils import epath

from mvot_jax.environments.formats import split_files
from mvot_jax.environments.plan_task import UNFINISHED
from mvot_jax.environments.sokoban.rules import CHARACTERS, MAX_MOVES, OTHER_FLOORS, Level
from mvot_jax.environments.sokoban.task import TASK
from mvot_jax.io import files, plugins
from mvot_jax.task import Problem

_OWN_SUFFIXES = (".sok", ".xsb")
_DRAWN = frozenset(CHARACTERS + OTHER_FLOORS + "\t")
_ROW_WITH_A_THING = re.compile(rb"(?:^|[\r\n])[-_ \t]*#[-_# .]*[$*@+][-_# .$*@+]*#")


def find(path: epath.Path) -> split_files.Splits:
  """Returns the files of levels that a path is, or that it or its folders hold, by their split."""
  if not path.is_dir():
    return {"train": [path]} if holds_levels(path) else {}
  found = split_files.files_below(path, "*", max_depth=2)
  return split_files.divide(list(filter(holds_levels, found)), path)


def holds_levels(file: epath.Path) -> bool:
  """Returns whether a file is named as Sokoban's are, or is a text with a level in it."""
  if file.suffix.lower() != ".txt" or file.is_dir():
    return file.suffix.lower() in _OWN_SUFFIXES
  return bool(_ROW_WITH_A_THING.search(re.sub(rb"[\0\x80-\xff]", b"", files.read_bytes(file))))


def read_levels(file: epath.Path) -> dict[int, Level]:
  """Returns the levels of a file, by the number of their first line."""
  text = files.read_text(file, errors="replace")  # Levels are ASCII, and titles are not read.
  lines = [line.partition(";")[0].rstrip() for line in text.splitlines()]
  levels = {}
  numbered = zip(itertools.count(1), lines, _are_rows(lines))
  for is_level, run in itertools.groupby(numbered, lambda line: line[2]):
    numbers, rows, _ = zip(*run, strict=True)
    if is_level and set("".join(rows)) & set("$*@+"):  # A banner of walls alone is no level.
      with files.errors_at(f"{file}, the level at line {numbers[0]}"):
        levels[numbers[0]] = Level.from_rows(rows)
  if not levels:
    raise ValueError(f"{file}: holds no level that is drawn row by row with `{CHARACTERS}`")
  return levels


def read_only_level(file: epath.Path) -> Level:
  """Returns the level of a file that has just one."""
  first, *others = read_levels(file).values()
  if others:
    raise ValueError(f"{file}: holds {1 + len(others):,} levels, not one; score them with evaluate")
  return first


def read_problems(paths: Sequence[epath.Path]) -> Iterator[Problem]:
  """Yields the problem of each level. The solver runs only when a problem is asked for."""
  levels = [(f"{x.stem}-line-{n}", level) for x in paths for n, level in read_levels(x).items()]
  for id, level in plugins.with_progress(levels, "reading levels", len(levels)):
    yield TASK.problem(level, level.size, id)


def without_unsolved(problems: Sequence[Problem]) -> list[Problem]:
  """Returns the problems that have a trace to train on, and says how many have none."""
  if unsolved := [problem.id for problem in problems if problem.answer == UNFINISHED]:
    print(
      f"The solver found no plan of at most {MAX_MOVES} moves for {len(unsolved):,} levels, such "
      f"as {unsolved[0]}, so training leaves them out.",
      file=sys.stderr,
    )
  return [problem for problem in problems if problem.answer != UNFINISHED]


def _are_rows(lines: Sequence[str]) -> list[bool]:
  """Returns which lines are rows of a level. One with a typo counts, so that it is reported."""
  odd = [sum(x not in _DRAWN for x in line) if "#" in line else None for line in lines]
  around = zip([None, *odd], odd, [*odd[1:], None], strict=False)
  return [counts[1] == 0 or counts == (0, 1, 0) for counts in around]
