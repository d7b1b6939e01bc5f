"""What a built-in task's rules make of a picture and a list of actions.

This is asked only after a model has answered, and the model never learns of it.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mvot_jax.environments import frozenlake, grid, maze, minibehavior
from mvot_jax.environments.art import frozenlake_tiles, maze_tiles, minibehavior_tiles
from mvot_jax.environments.art.reading import TileReader, check_first_state, only
from mvot_jax.environments.planning.maze import passages_between
from mvot_jax.environments.protocol import Cell, Frame, Problem
from mvot_jax.environments.simulation import simulate

_Kind = tuple[Any, ...]  # The arguments that draw a cell.
_Cells = Mapping[Cell, _Kind]
_LETTERS, _PRINTERS = "ABCD", ("printer off", "printer on")
_NOWHERE = (-1, -1)  # Where a letter stands that the picture lacks.
# The answers that an episode can have if it ends before its list does.
_EARLY_ANSWERS = {maze.NAME: (), frozenlake.NAME: ("A", "B"), minibehavior.NAME: ("B", "C", "D")}


class _Reading(NamedTuple):
  """How the pictures of one task are read."""

  rules: Any
  tiles: TileReader[_Kind]
  has_agent: Callable[[_Kind], bool]
  read_state: Callable[[_Cells, int, Cell], Any]  # From the cells, the size and the agent's cell.


def may_end_early(task: str, answer: str | None) -> bool:
  return task not in _EARLY_ANSWERS or answer in _EARLY_ANSWERS[task]


def read_problem(
  task: str, picture: Frame, actions: Sequence[str], sizes: Sequence[int] = ()
) -> Problem | None:
  """Returns the true trace from a picture, or None if that is not in a built-in task's own art.

  Raises ValueError if the rules have no answer to the question. `sizes` are given for a picture
  that is known to be a grid of whole cells, and else the task's usual sizes are tried.
  """
  if task not in _READINGS:
    return None
  rules, tiles, has_agent, read_state = _READINGS[task]
  found = tiles.read_grid(picture, sizes or list(rules.SIZE_WEIGHTS))
  if found is None:
    return None
  size, cells = found
  odd = [cell for cell in grid.cells(size) if cell not in cells]
  if odd and not sizes:
    return None
  check_first_state(odd)
  agent = only("agent", [cell for cell, kind in cells.items() if has_agent(kind)])
  return simulate(rules, read_state(cells, size, agent), actions)


def shows_agent(task: str, tile: Frame) -> bool:
  """Returns whether the picture of one cell has the agent on it."""
  reading = _READINGS[task]
  return any(map(reading.has_agent, reading.tiles.read(tile, 1).values()))


def _maze(cells: _Cells, size: int, agent: Cell) -> maze.State:
  letters = []
  for letter in _LETTERS:
    places = [cell for cell, (_, shown, _, _) in cells.items() if shown == letter]
    letters.append(only(f"letter {letter}", places) if places else _NOWHERE)
  passages = passages_between({cell: walls for cell, (walls, *_) in cells.items()})
  return maze.State(size, passages, tuple(letters), (agent,))


def _lake(cells: _Cells, size: int, agent: Cell) -> frozenlake.State:
  return frozenlake.State(size, "".join(ground for ground, _ in cells.values()), agent)


def _room(cells: _Cells, size: int, agent: Cell) -> minibehavior.State:
  for cell, (ground, _) in cells.items():
    if (ground == "wall") != (min(cell) == 0 or max(cell) == size - 1):
      raise ValueError(
        f"a room of this task has walls all round and none inside: see cell {list(cell)}"
      )
  printers = [cell for cell, (_, thing) in cells.items() if thing in _PRINTERS]
  printer = only("printer", printers) if printers else None
  table = tuple(cell for cell, (ground, _) in cells.items() if ground == "table")
  is_on = printer is not None and cells[printer][1] == "printer on"
  return minibehavior.State(size, agent, printer, table, switched_on=is_on)


_MAZE_CELLS = [
  (walls, letter, *marks)
  for count in range(5)
  for walls in itertools.combinations(grid.MOVES, count)
  for letter in (None, *_LETTERS)
  for marks in ((None, False), ("agent", True), ("agent", False))
]
_LAKE_CELLS = list(itertools.product("FSHG", (None, *grid.MOVES)))
_ROOM_CELLS = [
  ("wall", None),
  *itertools.product(("floor", "table"), (None, *_PRINTERS)),
  *itertools.product(("floor",), grid.MOVES),
]
_READINGS = {
  maze.NAME: _Reading(
    maze,
    TileReader[_Kind](_MAZE_CELLS, lambda kind: maze_tiles.tile(*kind)),
    lambda kind: kind[2] == "agent",
    _maze,
  ),
  frozenlake.NAME: _Reading(
    frozenlake,
    TileReader[_Kind](_LAKE_CELLS, lambda kind: frozenlake_tiles.tile(*kind)),
    lambda kind: kind[1] is not None,
    _lake,
  ),
  minibehavior.NAME: _Reading(
    minibehavior,
    TileReader[_Kind](_ROOM_CELLS, lambda kind: minibehavior_tiles.tile(*kind)),
    lambda kind: kind[1] in grid.MOVES,
    _room,
  ),
}
