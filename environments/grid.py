"""Moves and routes on a square grid."""

import collections
import functools
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import numpy as np

from mvot_jax.episode import Cell, Size
from mvot_jax.io.files import whole_number

_T = TypeVar("_T")

MAX_SIZE = 64
MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
MOVE_SENTENCES = {move: f"Go {move}. " for move in MOVES}


def moved(cell: Cell, move: str) -> Cell:
  """Returns the cell that a move leads to, which may lie outside the grid."""
  d_row, d_col = MOVES[move]
  return cell[0] + d_row, cell[1] + d_col


def inside(cell: Cell, size: int) -> bool:
  """Returns whether a cell lies on a square grid."""
  return 0 <= cell[0] < size and 0 <= cell[1] < size


def cells(size: int) -> list[Cell]:
  """Returns the cells of a square grid, row by row."""
  return [(row, col) for row in range(size) for col in range(size)]


@functools.lru_cache(4096)  # Every training step generates fresh problems.
def neighbours(cell: Cell) -> Sequence[tuple[str, Cell]]:
  """Returns each move with the cell that it leads to."""
  return tuple((move, (cell[0] + dr, cell[1] + dc)) for move, (dr, dc) in MOVES.items())


def move_between(cell: Cell, neighbour: Cell) -> str:
  """Returns the move that leads from a cell to its neighbour."""
  return next(move for move, other in neighbours(cell) if other == neighbour)


def pick(rng: np.random.Generator, options: Sequence[_T]) -> _T:
  """Picks an option at random, faster than `rng.choice`, which also turns tuples into arrays."""
  return options[int(rng.random() * len(options))]


def pick_weighted(rng: np.random.Generator, weights: Any) -> Any:
  """Samples a key of a mapping, with a probability in proportion to its value."""
  totals = np.cumsum(list(weights.values()))
  return list(weights)[int(np.searchsorted(totals, rng.random() * totals[-1], side="right"))]


def route(
  rng: np.random.Generator, start: Cell, goals: Collection[Cell], free: Collection[Cell]
) -> tuple[list[str], Cell] | None:
  """Returns a random shortest route over `free` cells to the nearest goal, and that goal.

  Returns None if no goal can be reached.
  """
  routes: dict[Cell, list[str]] = {start: []}
  queue = collections.deque([start])
  while queue:
    cell = queue.popleft()
    if cell in goals:
      return routes[cell], cell
    options = list(neighbours(cell))
    first = int(rng.random() * 4)
    for move, other in options[first:] + options[:first]:
      if other not in routes and (other in free or other in goals):
        routes[other] = [*routes[cell], move]
        queue.append(other)
  return None


def wander(
  rng: np.random.Generator, start: Cell, free: Collection[Cell], stops: Collection[Cell], count: int
) -> tuple[list[str], Cell]:
  """Returns up to `count` random moves over `free` cells, and where they end.

  A move towards one of `stops` is allowed too, and goes nowhere.
  """
  moves, cell = [], start
  for _ in range(count):
    options = [(move, to) for move, to in neighbours(cell) if to in free or to in stops]
    if not options:
      break
    move, to = pick(rng, options)
    moves.append(move)
    cell = to if to in free else cell
  return moves, cell


def read_size(value: Any) -> int:
  """Parses the side of a square grid."""
  if (size := whole_number(value)) is None or not 2 <= size <= MAX_SIZE:
    raise ValueError(f"grid size {value!r:.40} is not a whole number from 2 to {MAX_SIZE}")
  return size


def read_shape(value: Any) -> Size:
  """Parses a grid's size, which is a side, or rows and columns as in `[4, 12]` or `4x12`."""
  pair = value.lower().split("x") if isinstance(value, str) else value
  if not isinstance(pair, list | tuple) or len(pair) != 2:
    return read_size(value)
  rows, columns = (whole_number(each) or 0 for each in pair)
  if min(rows, columns) < 1 or not 2 <= max(rows, columns) <= MAX_SIZE:
    raise ValueError(f"grid size {value!r:.40} is not rows and columns, each from 1 to {MAX_SIZE}")
  return rows if rows == columns else (rows, columns)


def read_cell(value: Any, size: int) -> Cell:
  """Parses a `[row, column]` that must lie on the grid."""
  match list(map(whole_number, value)) if isinstance(value, list | tuple) else None:
    case [int(row), int(col)] if inside((row, col), size):
      return row, col
  raise ValueError(f"{value!r} is not a [row, column] of a {size}x{size} grid")
