"""A maze whose walls are whole cells. Of equally short ways, the solver takes Maze-Hard's."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.art import Canvas, only_cell, with_arrow
from mvot_jax.environments.grid_puzzle import DIRECTIONS, GridPlanTask, GridPuzzle
from mvot_jax.environments.grid_world import (
  CellView,
  GoalWorld,
  Moves,
  Node,
  scatter_obstacles,
  views_of_free_cell,
)
from mvot_jax.environments.maze.art import planning_tile
from mvot_jax.environments.maze.planning import MazePuzzle
from mvot_jax.environments.reader import reading
from mvot_jax.episode import Cell, Frame
from mvot_jax.io import fields

WALL, FREE, START, GOAL = "#.SG"
# Of the moves that get closer to the goal, the first in this order is taken.
TIE_ORDER = ("down", "left", "right", "up")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockMaze(GoalWorld):
  """Free cells and wall cells, and a goal."""

  walls: frozenset[Cell]

  @classmethod
  def random(cls, rng: np.random.Generator, size: int, broad: bool) -> Self:
    share = rng.uniform(0, 0.55) if broad else rng.uniform(0.15, 0.42)
    goal, walls = scatter_obstacles(rng, size, share)
    return cls(size=size, start=goal, goal=goal, walls=walls)

  @classmethod
  def from_layout(cls, layout: Mapping[str, Any]) -> Self:
    size, cells = grid.read_size(layout["size"]), fields.get(layout, "cells", str)
    if len(cells) != size**2 or set(cells) - {WALL, FREE, START, GOAL}:
      raise ValueError(f"cells must be {size**2} of #, ., S and G; got {cells!r:.80}")
    terrain = dict(zip(grid.cells(size), cells, strict=True))
    if cells.count(START) != 1 or cells.count(GOAL) != 1:
      raise ValueError(f"cells must have one S and one G; got {cells!r:.80}")
    return cls.from_terrain(size, divmod(cells.index(START), size), terrain)

  @classmethod
  def from_terrain(cls, size: int, start: Cell, terrain: Mapping[Cell, Any]) -> Self:
    goal = only_cell("goal", [cell for cell, ground in terrain.items() if ground == GOAL])
    walls = frozenset(cell for cell, ground in terrain.items() if ground == WALL)
    return cls(size=size, start=start, goal=goal, walls=walls)

  @classmethod
  def from_foreign(cls, image: Frame, start: str) -> Self:
    size, blocked, first, goal = reading.read_block_maze(image, start)
    return cls(size=size, start=first, goal=goal, walls=frozenset(blocked))

  @classmethod
  def cell_views(cls) -> Iterator[CellView]:
    yield CellView(WALL, (None,))
    yield from views_of_free_cell(FREE, TIE_ORDER)
    yield from views_of_free_cell(GOAL, ())

  @staticmethod
  @functools.cache
  def tile(view: CellView, art: str) -> Frame:
    if view.ground == WALL:
      canvas = Canvas("#3a4256")
      canvas.box((1, 1), (31, 31), "#1c2230")
      return canvas.pixels()
    has_agent = view.agent is not None
    plain = planning_tile((), view.ground == GOAL, has_agent)
    return with_arrow(plain, view.marks[0], view.shade, has_agent)

  def to_layout(self) -> dict[str, Any]:
    cells = list(self.terrain(self.first))
    cells[self.start[0] * self.size + self.start[1]] = START
    return {"size": self.size, "cells": "".join(cells)}

  def identity(self) -> str:
    return "".join(self.terrain(self.first))

  def legal_moves(self) -> Moves:
    free = set(grid.cells(self.size)) - self.walls
    moves: dict[Node, dict[str, Node]] = {}
    for cell in sorted(free):
      ways = dict(grid.neighbours(cell))
      moves[cell, 0] = {move: (ways[move], 0) for move in TIE_ORDER if ways[move] in free}
    return moves | {(self.goal, 0): {}}

  def terrain(self, agent: Node) -> Sequence[str]:
    kinds = {**dict.fromkeys(self.walls, WALL), self.goal: GOAL}
    return [kinds.get(cell, FREE) for cell in grid.cells(self.size)]


class BlockPuzzle(GridPuzzle):
  name = "grid-plan"
  instruction = MazePuzzle.instruction  # It has the same markers.
  sizes = range(3, 9)
  world = BlockMaze


class BlockPlanTask(GridPlanTask):
  rules = f"{DIRECTIONS}The dark cells are walls, which no move may enter."
  least_detour = 4
  takes_start = True
  defaults = dataclasses.replace(GridPlanTask.defaults, draw="parallel")


TASK = BlockPlanTask(BlockPuzzle())
