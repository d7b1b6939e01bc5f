"""Maze-Hard and DiffThinker's test sets, as their authors ship them, each with its own rule."""

import dataclasses
import io
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from mvot_jax.environments import grid
from mvot_jax.environments.blocks.planning import BlockMaze, BlockPlanTask, BlockPuzzle
from mvot_jax.environments.formats.benchmarks import (
  ELF,
  read_benchmarks,
  read_vsp_table,
  with_only_picture,
)
from mvot_jax.environments.frozenlake.planning import Lake, LakePlanTask, LakePuzzle
from mvot_jax.environments.grid_puzzle import GridPlanTask
from mvot_jax.environments.maze.planning import Labyrinth, MazePlanTask, MazePuzzle
from mvot_jax.environments.maze.rules import passages_between
from mvot_jax.environments.plan_task import as_answer, rate_with_interval
from mvot_jax.environments.sudoku import rules as sudoku
from mvot_jax.environments.sudoku.task import SudokuTask
from mvot_jax.episode import Episode
from mvot_jax.io import files
from mvot_jax.task import Outcome, Problem, Reasoning, Task

_INPUTS, _LABELS = "all__inputs.npy", "all__labels.npy"
_HARD_CELLS, _HARD_PATH = " #.SG", 5  # The cell of each number in Maze-Hard's arrays.
_WALL_BITS = {"up": 1, "down": 2, "left": 4, "right": 8}
_LAKE_STEPS = 100  # DiffThinker's scorer stops after so many.
_ABOVE = ("", "*/", "*/*/")


class _LongTraces(GridPlanTask):
  """A benchmark with hundreds of large frames in a trace, of which only the plan is scored."""

  def expected_frames(self, problem: Problem, sampled: Episode, method: Reasoning) -> None:
    """Returns None, since rendering every frame would take a hundred times as long as the model."""

  def describe_metrics(self, metrics: Mapping[str, Any]) -> list[str]:
    lines = [*super().describe_metrics(metrics), self.scoring_rule]
    if metrics["frames"] != "given":
      lines.append("The pictures were drawn here, from the benchmark's tables.")
    return lines


class _MazeHard(_LongTraces, BlockPlanTask):
  """Maze-Hard, where only the labelled one of a maze's many shortest paths is right."""

  benchmark = "Maze-Hard"
  scoring_rule = "By Maze-Hard's rule, only the labelled one of the shortest paths is right."

  def score(self, problem: Problem, outcome: Outcome) -> dict[str, float]:
    exact = float(outcome.answer == problem.answer)
    return super().score(problem, outcome) | {"correct": exact, "exact": exact}

  def mean_scores(self, scores: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    return super().mean_scores(scores) | rate_with_interval(scores, "exact")


class _DiffThinkerPlans(_LongTraces):
  """A planning task of DiffThinker's, where a plan need not be a shortest one."""

  benchmark = "DiffThinker"

  def __init__(self, puzzle: Any):
    super().__init__(puzzle)
    self.must_be_shortest = False


class _DiffThinkerMazes(_DiffThinkerPlans, MazePlanTask):
  """DiffThinker's mazes."""

  scoring_rule = "By DiffThinker's rule, a plan must cross no wall, and end on the goal."

  def score(self, problem: Problem, outcome: Outcome) -> dict[str, float]:
    scores, plan = super().score(problem, outcome), outcome.plan or ()
    ends_on_goal = len(self.replay(problem, plan).legal) == len(plan)
    return scores | {"correct": float(scores["correct"] and ends_on_goal and not scores["illegal"])}


class _DiffThinkerLakes(_DiffThinkerPlans, LakePlanTask):
  """DiffThinker's lakes. `reached` is the score without its limit of steps."""

  scoring_rule = f"By DiffThinker's rule, a plan must reach the goal within {_LAKE_STEPS} steps."

  def score(self, problem: Problem, outcome: Outcome) -> dict[str, float]:
    scores = super().score(problem, outcome)
    is_in_time = len(self.replay(problem, outcome.plan or ()).legal) <= _LAKE_STEPS
    return scores | {"correct": float(scores["correct"] and is_in_time)}

  def describe_metrics(self, metrics: Mapping[str, Any]) -> list[str]:
    lengths = metrics["by_length"].items()
    too_long = sum(each["count"] for length, each in lengths if int(length) > _LAKE_STEPS)
    limit = f"{too_long} of these lakes need more steps. The share that is reached has no limit."
    return [*super().describe_metrics(metrics), limit]


class _DiffThinkerSudokus(SudokuTask):
  """DiffThinker's Sudokus."""

  benchmark = "DiffThinker"


_MAZE_HARD = _MazeHard(BlockPuzzle())
_MAZES, _LAKES = _DiffThinkerMazes(MazePuzzle()), _DiffThinkerLakes(LakePuzzle())
_SUDOKUS = _DiffThinkerSudokus()


def read_hard_benchmarks(path: epath.Path, task: str | None, frames: str | None) -> list[Problem]:
  """Reads the problems of `task` at or below a path, with those of any VSP and VPRL beside them.

  It returns none if the path has neither Maze-Hard nor DiffThinker. If no problem is of `task`, it
  returns those of one folder, which say what the path holds instead.
  """
  sets = [(folder, _MAZE_HARD) for folder in _maze_hard_folders(path)] + diffthinker_sets(path)
  if not sets:
    return []
  problems = [x for x in read_benchmarks(path, task, frames) if task in (None, x.task)]
  wanted = [each for each in sets if task in (None, each[1].name)]
  for folder, kind in wanted if wanted or problems else sets[:1]:
    if kind is not _MAZE_HARD:
      problems += _read_diffthinker(folder, kind, is_redrawn=frames not in (None, "given"))
    elif frames == "given":
      raise ValueError(f"{folder}: Maze-Hard has no pictures; its tables need --frames=drawn")
    else:
      problems += _read_maze_hard(folder)
  return problems


def is_maze_hard(folder: epath.Path) -> bool:
  """Returns whether a folder has Maze-Hard's arrays. Its dataset.json is then not one of ours."""
  return (folder / _INPUTS).exists()


def _maze_hard_folders(path: epath.Path) -> list[epath.Path]:
  """Returns `path` if it holds the arrays, and else the folders named test below it that do."""
  if not path.is_dir():
    return [path.parent] if path.name in (_INPUTS, _LABELS) else []
  patterns = [_INPUTS, *(f"{above}test/{_INPUTS}" for above in _ABOVE)]
  return sorted(file.parent for pattern in patterns for file in files.glob(path, pattern))


def _read_maze_hard(folder: epath.Path) -> Iterator[Problem]:
  inputs, labels = _read_mazes(folder / _INPUTS, 4), _read_mazes(folder / _LABELS, _HARD_PATH)
  if inputs.shape != labels.shape:
    raise ValueError(f"{folder}: the inputs have shape {inputs.shape}, the labels {labels.shape}")
  size = math.isqrt(inputs.shape[1])
  for number, (cells, label) in enumerate(zip(inputs, labels, strict=True)):
    with files.errors_at(f"{folder}, maze {number}"):
      layout = {"size": size, "cells": "".join(_HARD_CELLS[number] for number in cells)}
      problem = _MAZE_HARD.problem_in(world := BlockMaze.from_layout(layout), f"maze-{number}")
      plan = _labelled_plan(world, label.reshape(size, size) == _HARD_PATH)
    yield dataclasses.replace(problem, answer=as_answer(plan))


def _read_mazes(path: epath.Path, largest: int) -> np.ndarray:
  with files.record_errors_at(path):
    try:
      array = np.lib.format.read_array(io.BytesIO(path.read_bytes()), allow_pickle=False)
    except ValueError as error:
      raise ValueError(f"it is no array of numbers: {error}") from error
    is_table = array.ndim == 2 and array.size and math.isqrt(array.shape[1]) ** 2 == array.shape[1]
    if not (is_table and np.isin(array, range(1, largest + 1)).all()):
      raise ValueError(f"expected a row for each square maze, of the numbers 1 to {largest}")
  return array.astype(int)


def _labelled_plan(world: BlockMaze, is_on_path: np.ndarray) -> list[str]:
  """Returns the moves along a label's cells, which must make a shortest path."""
  node, plan, distances = world.first, [], world.routes.distances
  while node in distances and (
    closer := [
      (move, to)
      for move, to in world.moves[node].items()
      if distances[to] < distances[node] and (is_on_path[to[0]] or world.is_goal(to))
    ]
  ):
    move, node = closer[0]
    plan.append(move)
  if not world.is_goal(node) or len(plan) != is_on_path.sum() + 1:
    raise ValueError("the label is no shortest path from the start to the goal")
  return plan


def diffthinker_sets(path: epath.Path) -> list[tuple[epath.Path, Task]]:
  """Returns each of DiffThinker's test folders at or below a path, with its task."""
  if not path.is_dir():
    return []
  below = (folder for above in _ABOVE for folder in files.glob(path, f"{above}*_test"))
  folders = sorted({path, *(folder for folder in below if folder.is_dir())})
  return [(folder, task) for folder in folders if (task := _diffthinker_task(folder))]


def _diffthinker_task(folder: epath.Path) -> Task | None:
  """Tells a folder's task by its first problem's text, which is beside a picture of its name."""
  texts = itertools.chain(files.glob(folder, "*_*.txt"), files.glob(folder, "table/*_*.txt"))
  numbered = (text for text in sorted(texts) if text.stem.split("_")[0].isdecimal())
  first = next((text for text in numbered if (folder / f"{text.stem}.png").exists()), None)
  if first is None:
    return None
  if first.parent != folder:
    return _LAKES
  words = files.read_text(first).split()
  if not words or not all(word.isdecimal() for word in words):
    return None
  if len(words) == 1:
    return _SUDOKUS if len(words[0]) == sudoku.CELLS else None
  return _MAZES if len(words) > 5 else None


def _read_diffthinker(folder: epath.Path, task: Task, is_redrawn: bool) -> Iterator[Problem]:
  """Yields a folder's problems. Unless `is_redrawn`, a model gets only the authors' picture."""
  parse, start, texts = _LAYOUTS[task]
  listed = (*files.glob(folder, "*_*.png"), *files.glob(folder / texts, "*_*.txt"))
  for name in sorted({path.stem for path in listed if not path.stem.endswith("_solution")}):
    text = files.read_text(path := folder / texts / f"{name}.txt")
    with files.errors_at(path):
      problem = parse(text, name)
    if not is_redrawn:
      problem = dataclasses.replace(with_only_picture(problem, folder / f"{name}.png"), start=start)
    yield problem


def _parse_maze(text: str, id: str) -> Problem:
  """Parses the size, the start, the goal, and the walls of each cell as bits."""
  words = text.split()
  size = grid.read_size(words[0] if words else "")
  if len(words) != 5 + size**2 or not all(word.isdecimal() for word in words):
    raise ValueError(f"expected the size, the start, the goal and {size**2} numbers for the walls")
  start, goal = grid.read_cell(words[1:3], size), grid.read_cell(words[3:5], size)
  walls = {
    cell: [side for side, bit in _WALL_BITS.items() if int(word) & bit]
    for cell, word in zip(grid.cells(size), words[5:], strict=True)
  }
  maze = Labyrinth(size=size, start=start, goal=goal, passages=passages_between(walls))
  return _MAZES.problem_in(maze, id)


def _parse_lake(text: str, id: str) -> Problem:
  return _LAKES.problem_in(Lake.from_layout(read_vsp_table(text)), id)


def _parse_sudoku(text: str, id: str) -> Problem:
  return _SUDOKUS.problem(sudoku.read_digits(text), id=id)


# For each task: how to parse a problem, the colour of every start, and the folder of the texts.
_LAYOUTS: dict[Task, tuple[Callable[[str, str], Problem], str, str]] = {
  _MAZES: (_parse_maze, "yellow", ""),
  _LAKES: (_parse_lake, ELF, "table"),
  _SUDOKUS: (_parse_sudoku, "", ""),
}
