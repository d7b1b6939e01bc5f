"""A room in which to fetch the printer and drop it on the table, by VPRL's rules.

Each of the two needs its object in a cell that shares an edge with the agent's. Walls and the table
block moves, and so does the printer until it is picked up. VPRL's own rooms have no walls.
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.art import FRONT, check_first_state, only_cell, with_two_marks
from mvot_jax.environments.grid_puzzle import DIRECTIONS, GridPlanTask, GridPuzzle
from mvot_jax.environments.grid_world import CellView, Moves, Node, World, manhattan
from mvot_jax.environments.minibehavior.art import tile, with_load
from mvot_jax.episode import Cell, Frame
from mvot_jax.io import fields

PICK_UP, DROP = "pick up", "drop"
_FETCHING, _CARRYING, _DONE = range(3)
_TABLE_ROWS, _TABLE_COLUMNS = 2, 3
# The share of rooms with walls. A room with none always has a path, and seldom needs a detour.
_WALLED_PROBABILITY = 0.6


@dataclasses.dataclass(frozen=True, kw_only=True)
class Room(World):
  """A floor with a printer, a table and perhaps walls."""

  STAGES = 2

  printer: Cell
  table: frozenset[Cell]
  walls: frozenset[Cell] = frozenset()

  @classmethod
  def random(cls, rng: np.random.Generator, size: int, broad: bool) -> Self:
    rows, columns = rng.integers(1, 4, 2) if broad else (_TABLE_ROWS, _TABLE_COLUMNS)
    top, left = (int(rng.integers(size - extent + 1)) for extent in (rows, columns))
    table = frozenset(itertools.product(range(top, top + rows), range(left, left + columns)))
    floor = [cell for cell in grid.cells(size) if cell not in table]
    printer = grid.pick(rng, floor)
    share = rng.uniform(0.05, 0.4 if broad else 0.3)
    if rng.random() >= _WALLED_PROBABILITY:
      share = 0.0
    walls = frozenset(itertools.compress(floor, rng.random(len(floor)) < share)) - {printer}
    return cls(size=size, start=printer, printer=printer, table=table, walls=walls)

  @classmethod
  def from_layout(cls, layout: Mapping[str, Any]) -> Self:
    size = grid.read_size(layout["size"])
    start, printer = (grid.read_cell(layout[name], size) for name in ("agent", "printer"))
    table, walls = (
      frozenset(grid.read_cell(cell, size) for cell in fields.get({"walls": [], **layout}, x, list))
      for x in ("table", "walls")
    )
    if not table or len({start, printer, *table, *walls}) != 2 + len(table) + len(walls):
      raise ValueError("a room needs a table, and its agent, printer, table and walls stand apart")
    return cls(size=size, start=start, printer=printer, table=table, walls=walls)

  @classmethod
  def from_terrain(cls, size: int, start: Cell, terrain: Mapping[Cell, Any]) -> Self:
    def cells_of(kind: str) -> list[Cell]:
      return [cell for cell, ground in terrain.items() if ground == kind]

    printer = only_cell("printer", cells_of("printer"))
    check_first_state(cells_of("printer on table"))
    if not cells_of("table"):
      raise ValueError("the picture shows no table")
    table, walls = frozenset(cells_of("table")), frozenset(cells_of("wall"))
    return cls(size=size, start=start, printer=printer, table=table, walls=walls)

  @classmethod
  def cell_views(cls) -> Iterator[CellView]:
    yield from (CellView(ground, (None, None)) for ground in ("wall", "table", "printer on table"))
    for carry, shade in itertools.product((None, *grid.MOVES, DROP), ("", FRONT)):
      if shade and not carry:  # A cell on the search's frontier has at least one mark.
        continue
      yield CellView("printer", (None, carry), shade)
      for fetch in (None, *grid.MOVES, PICK_UP) if carry else (None,):
        agents = (None, _FETCHING) if shade else (None, _FETCHING, _CARRYING)
        yield from (CellView("floor", (fetch, carry), shade, agent) for agent in agents)

  @staticmethod
  @functools.cache
  def tile(view: CellView, art: str) -> Frame:
    agent = None if view.agent is None else "right"
    things = {"printer": ("floor", "printer off"), "printer on table": ("table", "printer off")}
    plain = tile(*things.get(view.ground, (view.ground, agent)))
    plain = with_load(plain) if view.agent == _CARRYING else plain
    return with_two_marks(plain, view.marks, view.shade)

  def to_layout(self) -> dict[str, Any]:
    return {
      "size": self.size,
      "agent": list(self.start),
      "printer": list(self.printer),
      "table": sorted(map(list, self.table)),
      "walls": sorted(map(list, self.walls)),
    }

  def identity(self) -> str:
    return f"{self.size} {self.printer} {sorted(self.table)} {sorted(self.walls)}"

  def describe(self) -> str:
    template = "Printer: {printer}. Table: {table}. Walls: {walls}. The agent is at {agent}."
    return template.format(**self.to_layout())

  def legal_moves(self) -> Moves:
    floor, moves = set(grid.cells(self.size)) - self.table - self.walls, {}
    for stage, interaction, objects in (
      (_FETCHING, PICK_UP, [self.printer]),
      (_CARRYING, DROP, self.table),
    ):
      free, beside = floor - {self.printer} if stage == _FETCHING else floor, self._beside(objects)
      for cell in sorted(free):
        ways = {interaction: (cell, stage + 1)} if cell in beside else {}
        moves[cell, stage] = ways | {
          x: (to, stage) for x, to in grid.neighbours(cell) if to in free
        }
    return moves | {(cell, _DONE): {} for cell in sorted(floor & self._beside(self.table))}

  def is_goal(self, node: Node) -> bool:
    return node[1] == _DONE

  def lower_bound(self, node: Node) -> int:
    cell, stage = node
    if stage == _FETCHING:
      ways = (manhattan(cell, x) + self.lower_bound((x, _CARRYING)) for x in self._pick_up_cells)
      return 1 + min(ways, default=0)
    return 0 if stage == _DONE else min(manhattan(cell, each) for each in self.table)

  def terrain(self, agent: Node) -> Sequence[str]:
    kinds = dict.fromkeys(self.walls, "wall") | dict.fromkeys(self.table, "table")
    if agent[1] == _FETCHING:
      kinds[self.printer] = "printer"
    elif agent[1] == _DONE:
      kinds[min(self._beside([agent[0]]) & self.table)] = "printer on table"
    return [kinds.get(cell, "floor") for cell in grid.cells(self.size)]

  @functools.cached_property
  def _pick_up_cells(self) -> set[Cell]:
    return self._beside([self.printer]) - self.table - self.walls

  def _beside(self, cells: Collection[Cell]) -> set[Cell]:
    return {to for cell in cells for _, to in grid.neighbours(cell) if grid.inside(to, self.size)}


class RoomPuzzle(GridPuzzle):
  name = "minibehavior-plan"
  instruction = (
    "Find a shortest way to fetch the printer and drop it on the table, or say that there is no "
    "path."
  )
  actions = grid.MOVE_SENTENCES | {PICK_UP: "Pick up.", DROP: "Drop."}
  sizes = range(5, 9)
  world = Room


class RoomPlanTask(GridPlanTask):
  rules = (
    f"{DIRECTIONS}You are the red triangle, and need not turn. Grey walls and the brown table "
    "block moves, and so does the printer until it is picked up. Pick up needs the printer in a "
    "cell that shares an edge with yours, and drop needs the table in such a cell."
  )
  defaults = dataclasses.replace(
    GridPlanTask.defaults, flags={**GridPlanTask.defaults.flags, "steps": 3000}
  )
  least_length = 2
  least_detour = 6


TASK = RoomPlanTask(RoomPuzzle())
