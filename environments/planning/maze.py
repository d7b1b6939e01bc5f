"""A maze to find a way through. It may have loops, and parts that are walled off."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from mvot_jax.environments import grid, maze
from mvot_jax.environments.art import maze_tiles, search_marks
from mvot_jax.environments.art.reading import only
from mvot_jax.environments.planning.world import Look, Moves, Node, World, looks_on, manhattan
from mvot_jax.environments.protocol import Cell, Frame

_OPENED_CHANCE, _CLOSED_CHANCE = 0.4, 0.3  # That a perfect maze loses some walls, or gains some.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Maze(World):
  goal: Cell
  passages: frozenset[maze.Passage]

  @classmethod
  def random(cls, rng: np.random.Generator, size: int, broad: bool) -> Self:
    pairs = [pair for pair in maze.pairs(size) if grid.inside(pair[1], size)]
    if broad:
      is_open = rng.random(len(pairs)) < rng.uniform(0.45, 0.9)
      passages = set(itertools.compress(pairs, is_open))
    else:
      passages = _perfect(rng, size, depth_first=grid.pick(rng, (1.0, 1.0, 0.7, 0.0)))
      if rng.random() < _OPENED_CHANCE:
        passages |= {grid.pick(rng, pairs) for _ in range(size**2 // 4)}
      if rng.random() < _CLOSED_CHANCE:
        passages -= {grid.pick(rng, pairs) for _ in range(size)}
    goal = grid.pick(rng, grid.cells(size))
    return cls(size=size, start=goal, goal=goal, passages=frozenset(passages))

  @classmethod
  def from_layout(cls, layout: Mapping[str, Any]) -> Self:
    size = grid.read_size(layout["size"])
    start, goal = (grid.read_cell(layout[name], size) for name in ("start", "goal"))
    if start == goal:
      raise ValueError("the start and the goal must be different cells")
    passages = maze.read_passages(layout["passages"], size)
    return cls(size=size, start=start, goal=goal, passages=passages)

  @classmethod
  def from_grounds(cls, size: int, start: Cell, grounds: Mapping[Cell, Any]) -> Self:
    goal = only("goal", [cell for cell, (_, is_goal) in grounds.items() if is_goal])
    passages = passages_between({cell: walls for cell, (walls, _) in grounds.items()})
    return cls(size=size, start=start, goal=goal, passages=passages)

  @classmethod
  def looks(cls) -> Iterator[Look]:
    for walls in (x for count in range(5) for x in itertools.combinations(grid.MOVES, count)):
      yield from looks_on((walls, False), [side for side in grid.MOVES if side not in walls])
      yield from looks_on((walls, True), ())

  @staticmethod
  @functools.cache
  def tile(look: Look, art: str) -> Frame:
    (walls, is_goal), has_agent = look.ground, look.agent is not None
    plain = maze_tiles.planning_tile(walls, is_goal, has_agent)
    return search_marks.with_arrow(plain, look.marks[0], look.shade, has_agent)

  def to_layout(self) -> dict[str, Any]:
    flags = maze.passage_flags(self.passages, self.size)
    return {"size": self.size, "passages": flags, "start": [*self.start], "goal": [*self.goal]}

  def identity(self) -> str:
    return f"{maze.passage_flags(self.passages, self.size)} {self.goal}"

  def describe(self) -> str:
    return f"The goal is at {list(self.goal)}. The agent is at {list(self.start)}."

  def legal_moves(self) -> Moves:
    moves = {
      (cell, 0): {move: (to, 0) for move, to in grid.neighbours(cell) if move not in walls}
      for cell, walls in maze.walls_of(self.size, self.passages).items()
    }
    return moves | {(self.goal, 0): {}}

  def is_goal(self, node: Node) -> bool:
    return node[0] == self.goal

  def estimate(self, node: Node) -> int:
    return manhattan(node[0], self.goal)

  def grounds(self, agent: Node) -> Sequence[tuple[tuple[str, ...], bool]]:
    walls = maze.walls_of(self.size, self.passages)
    return [(sides, cell == self.goal) for cell, sides in walls.items()]


def passages_between(walls: Mapping[Cell, Collection[str]]) -> frozenset[maze.Passage]:
  """Returns the pairs of neighbours of which neither has a wall towards the other.

  A gap in the outer wall leads to no cell, and so is no passage.
  """
  return frozenset(
    (cell, to)
    for cell in walls
    for side, opposite in (("down", "up"), ("right", "left"))
    if (to := grid.moved(cell, side)) in walls
    and side not in walls[cell]
    and opposite not in walls[to]
  )


def _perfect(rng: np.random.Generator, size: int, depth_first: float) -> set[maze.Passage]:
  """The growing-tree algorithm: it goes on from its newest cell with that chance, else from any."""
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
