"""Whether a picture and a list make a question that a built-in task's rules can answer.

This is asked after a model has answered, and never of what it answered.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from mvot_jax.environments import frozenlake, grid, maze, minibehavior
from mvot_jax.environments.art import frozenlake_tiles, maze_tiles, minibehavior_tiles
from mvot_jax.environments.planning.task import TASKS
from mvot_jax.environments.planning.world import Look, World
from mvot_jax.environments.protocol import Cell, Frame
from mvot_jax.environments.simulation import simulate

_PIXELS = 16  # Cells are compared at this size.
_MOST_ERROR = 20  # RMS grey levels. A tile with another mark on it is further off.
_Cells = Mapping[Cell, tuple[Any, ...]]  # The arguments that draw each cell.
# The answers that an episode can have if it ends before its list does.
_EARLY_ANSWERS = {maze.NAME: (), frozenlake.NAME: ("A", "B"), minibehavior.NAME: ("B", "C", "D")}


def may_end_early(task: str, answer: str | None) -> bool:
  return task not in _EARLY_ANSWERS or answer in _EARLY_ANSWERS[task]


def flaw(
  task: str, picture: Frame, actions: Sequence[str], sizes: Sequence[int] = ()
) -> str | None:
  """Says what is wrong with the question, if the picture is in the task's own art."""
  if task not in _READERS:
    return None
  rules, _, _, read_state = _READERS[task]
  fits = []
  for size in sorted(sizes or rules.SIZE_WEIGHTS, key=lambda size: len(picture) % size > 0):
    fits.append(_nearest_tiles(task, picture, size))
    if len(fits[-1][1]) == size**2:
      break
  size, cells = max(fits, key=lambda fit: len(fit[1]) / fit[0] ** 2)
  if 2 * len(cells) <= size**2 or (len(cells) < size**2 and not sizes):
    return None
  try:
    if odd := [cell for cell in grid.cells(size) if cell not in cells]:
      raise ValueError(f"the picture is no first state: see cell {list(odd[0])}")
    if state := read_state(cells, size):
      simulate(rules, state, actions)
  except ValueError as error:
    return str(error)
  return None


def _nearest_tiles(task: str, picture: Frame, size: int) -> tuple[int, _Cells]:
  """Leaves out the cells that are like no tile."""
  seen, tiles = _cut(picture, size), _tiles(task)
  squared = np.sum(seen**2, axis=1)[:, None] - 2 * seen @ tiles.T + np.sum(tiles**2, axis=1)
  found = zip(grid.cells(size), squared.argmin(axis=1), squared.min(axis=1), strict=True)
  kinds, most = _READERS[task][2], _MOST_ERROR**2 * seen.shape[1]
  return size, {cell: kinds[index] for cell, index, error in found if error < most}


@functools.cache
def _tiles(task: str) -> np.ndarray:
  _, draw, kinds, _ = _READERS[task]
  return np.concatenate([_cut(draw(*kind), 1) for kind in kinds])


def _cut(picture: Frame, size: int) -> np.ndarray:
  small = Image.fromarray(picture).resize((size * _PIXELS,) * 2, Image.Resampling.BOX)
  cells = np.asarray(small, np.float64).reshape(size, _PIXELS, size, -1).swapaxes(1, 2)
  return cells.reshape(size**2, -1)


def _only(name: str, places: Sequence[Cell]) -> Cell:
  if len(places) != 1:
    raise ValueError(f"the picture shows {len(places)} {name}s, not one")
  return places[0]


def _maze(cells: _Cells, size: int) -> maze.State:
  agent = _only("agent", [cell for cell, (_, _, mark, _) in cells.items() if mark])
  letters = sorted((letter, cell) for cell, (_, letter, _, _) in cells.items() if letter)
  passages = frozenset(
    (min(cell, to), max(cell, to))
    for cell, (walls, *_) in cells.items()
    for side, to in grid.neighbours(cell)
    if side not in walls and grid.inside(to, size)
  )
  return maze.State(size, passages, tuple(cell for _, cell in letters), (agent,))


def _lake(cells: _Cells, size: int) -> frozenlake.State:
  agent = _only("agent", [cell for cell, (_, facing) in cells.items() if facing])
  return frozenlake.State(size, "".join(ground for ground, _ in cells.values()), agent)


def _room(cells: _Cells, size: int) -> minibehavior.State:
  agent = _only("agent", [cell for cell, (_, thing) in cells.items() if thing in grid.MOVES])
  printers = [cell for cell, (_, thing) in cells.items() if thing in _PRINTERS]
  printer = _only("printer", printers) if printers else None
  table = tuple(cell for cell, (ground, _) in cells.items() if ground == "table")
  is_on = printer is not None and cells[printer][1] == "printer on"
  return minibehavior.State(size, agent, printer, table, switched_on=is_on)


def _planning(cells: _Cells, size: int) -> None:
  looks = {cell: Look(*kind) for cell, kind in cells.items()}
  if marked := [cell for cell, look in looks.items() if any(look.marks)]:
    raise ValueError(f"the picture is no first state: see cell {list(marked[0])}")
  _only("agent", [cell for cell, look in looks.items() if look.agent is not None])
  is_room = any(look.ground == "floor" for look in looks.values())
  goals = [cell for cell, look in looks.items() if _is_goal(look.ground)]
  _only("printer" if is_room else "goal", goals)
  if is_room and not any(look.ground == "table" for look in looks.values()):
    raise ValueError("the picture shows no table")


def _is_goal(ground: Any) -> bool:
  return ground[1] if isinstance(ground, tuple) else ground in ("G", "printer")


def _tile(kind: type[World], *look: Any) -> Frame:
  return kind.tile(Look(*look), "drawn")


_PRINTERS = ("printer off", "printer on")
_MAZE_CELLS = [
  (walls, letter, *marks)
  for count in range(5)
  for walls in itertools.combinations(grid.MOVES, count)
  for letter in (None, *"ABCD")
  for marks in ((None, False), ("agent", True), ("agent", False))
]
_LAKE_CELLS = list(itertools.product("FSHG", (None, *grid.MOVES)))
_ROOM_CELLS = [
  ("wall", None),
  *itertools.product(("floor", "table"), (None, *_PRINTERS)),
  *itertools.product(("floor",), grid.MOVES),
]
# A task's rules, what draws a cell, the cells of its first pictures, and what reads them.
_READERS: dict[str, tuple[Any, Callable[..., Frame], Sequence[Any], Callable[..., Any]]] = {
  maze.NAME: (maze, maze_tiles.tile, _MAZE_CELLS, _maze),
  frozenlake.NAME: (frozenlake, frozenlake_tiles.tile, _LAKE_CELLS, _lake),
  minibehavior.NAME: (minibehavior, minibehavior_tiles.tile, _ROOM_CELLS, _room),
  **{x.NAME: (x, functools.partial(_tile, x.kind), [*x.kind.looks()], _planning) for x in TASKS},
}
