"""A maze to find a way through. It may have loops, and parts that are walled off."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.art import cut_cells, only_cell, with_arrow
from mvot_jax.environments.grid_puzzle import DIRECTIONS, GridPlanTask, GridPuzzle
from mvot_jax.environments.grid_world import (
  CellView,
  GoalWorld,
  Moves,
  Node,
  views_of_free_cell,
)
from mvot_jax.environments.maze import rules
from mvot_jax.environments.maze.art import planning_tile
from mvot_jax.environments.reader import reading
from mvot_jax.episode import Cell, Frame

# The shares of perfect mazes that lose some walls, and that gain some.
_OPENED_SHARE, _CLOSED_SHARE = 0.4, 0.3
# An edge counts as a wall if it is this much darker than the floor, in grey levels summed over the
# two pixel rows that meet there. The line between two open cells measures about 13, and a wall that
# only one cell draws measures 220.
_LEAST_WALL_INK = 40
_MIDDLE = slice(4, 12)  # The part of an edge that is clear of the walls that end at its corners.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Labyrinth(GoalWorld):
  """Cells with walls between some of them, and a goal."""

  passages: frozenset[rules.Passage]

  @classmethod
  def random(cls, rng: np.random.Generator, size: int, broad: bool) -> Self:
    pairs = [pair for pair in rules.pairs(size) if grid.inside(pair[1], size)]
    if broad:
      is_open = rng.random(len(pairs)) < rng.uniform(0.45, 0.9)
      passages = set(itertools.compress(pairs, is_open))
    else:
      passages = _carve_perfect_maze(rng, size, depth_first=grid.pick(rng, (1.0, 1.0, 0.7, 0.0)))
      if rng.random() < _OPENED_SHARE:
        passages |= {grid.pick(rng, pairs) for _ in range(size**2 // 4)}
      if rng.random() < _CLOSED_SHARE:
        passages -= {grid.pick(rng, pairs) for _ in range(size)}
    goal = grid.pick(rng, grid.cells(size))
    return cls(size=size, start=goal, goal=goal, passages=frozenset(passages))

  @classmethod
  def from_layout(cls, layout: Mapping[str, Any]) -> Self:
    size = grid.read_size(layout["size"])
    start, goal = (grid.read_cell(layout[name], size) for name in ("start", "goal"))
    if start == goal:
      raise ValueError("the start and the goal must be different cells")
    passages = rules.read_passages(layout["passages"], size)
    return cls(size=size, start=start, goal=goal, passages=passages)

  @classmethod
  def from_terrain(cls, size: int, start: Cell, terrain: Mapping[Cell, Any]) -> Self:
    goal = only_cell("goal", [cell for cell, (_, is_goal) in terrain.items() if is_goal])
    passages = rules.passages_between({cell: walls for cell, (walls, _) in terrain.items()})
    return cls(size=size, start=start, goal=goal, passages=passages)

  @classmethod
  def from_foreign(cls, image: Frame, start: str) -> Self:
    size, walls, first, goal = reading.read_line_maze(image, start)
    return cls(size=size, start=first, goal=goal, passages=rules.passages_between(walls))

  @classmethod
  def cell_views(cls) -> Iterator[CellView]:
    for walls in (x for count in range(5) for x in itertools.combinations(grid.MOVES, count)):
      yield from views_of_free_cell(
        (walls, False), [side for side in grid.MOVES if side not in walls]
      )
      yield from views_of_free_cell((walls, True), ())

  @staticmethod
  @functools.cache
  def tile(view: CellView, art: str) -> Frame:
    (walls, is_goal), has_agent = view.ground, view.agent is not None
    plain = planning_tile(walls, is_goal, has_agent)
    return with_arrow(plain, view.marks[0], view.shade, has_agent)

  def to_layout(self) -> dict[str, Any]:
    flags = rules.passage_flags(self.passages, self.size)
    return {"size": self.size, "passages": flags, "start": [*self.start], "goal": [*self.goal]}

  def identity(self) -> str:
    return f"{rules.passage_flags(self.passages, self.size)} {self.goal}"

  def with_faint_walls(self, image: Frame) -> Self:
    """Returns the maze without the passages whose edge in the image is dark enough to be a wall."""
    grey = cut_cells(image, self.size) @ np.full(3, 1 / 3, np.float32)
    ink = (np.median(grey) - grey).reshape(self.size, self.size, *grey.shape[1:])
    below = (ink[:-1, :, -1, _MIDDLE] + ink[1:, :, 0, _MIDDLE]).mean(axis=-1)
    beside = (ink[:, :-1, _MIDDLE, -1] + ink[:, 1:, _MIDDLE, 0]).mean(axis=-1)
    passages = [
      (first, second)
      for first, second in self.passages
      if (below if first[1] == second[1] else beside)[first] < _LEAST_WALL_INK
    ]
    return dataclasses.replace(self, passages=frozenset(passages))

  def legal_moves(self) -> Moves:
    moves = {
      (cell, 0): {move: (to, 0) for move, to in grid.neighbours(cell) if move not in walls}
      for cell, walls in rules.walls_of(self.size, self.passages).items()
    }
    return moves | {(self.goal, 0): {}}

  def terrain(self, agent: Node) -> Sequence[tuple[tuple[str, ...], bool]]:
    walls = rules.walls_of(self.size, self.passages)
    return [(sides, cell == self.goal) for cell, sides in walls.items()]


class MazePuzzle(GridPuzzle):
  name = "maze-plan"
  instruction = (
    "Find a shortest way from the red dot to the green square, or say that there is no path."
  )
  sizes = range(3, 9)
  world = Labyrinth


class MazePlanTask(GridPlanTask):
  rules = f"{DIRECTIONS}The thick dark lines are walls, which no move may cross."
  least_detour = 3
  takes_start = True


TASK = MazePlanTask(MazePuzzle())


def _carve_perfect_maze(
  rng: np.random.Generator, size: int, depth_first: float
) -> set[rules.Passage]:
  """Grows a tree from its newest cell with probability `depth_first`, and else from any cell."""
  active = [grid.pick(rng, grid.cells(size))]
  left, passages = set(grid.cells(size)) - {active[0]}, set()
  while left:
    index = -1 if rng.random() < depth_first else int(rng.random() * len(active))
    if not (options := [to for _, to in grid.neighbours(active[index]) if to in left]):
      del active[index]
      continue
    left.remove(to := grid.pick(rng, options))
    passages.add((min(active[index], to), max(active[index], to)))
    active.append(to)
  return passages
