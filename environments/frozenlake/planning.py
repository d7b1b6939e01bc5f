"""A lake to cross. A move into a hole ends the episode, and one into the border does nothing."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.art import only_cell, with_arrow
from mvot_jax.environments.frozenlake.art import TILES, has_gymnasium
from mvot_jax.environments.frozenlake.rules import FrozenLake
from mvot_jax.environments.grid_puzzle import DIRECTIONS, GridPlanTask, GridPuzzle
from mvot_jax.environments.grid_world import (
  CellView,
  GoalWorld,
  Moves,
  Node,
  scatter_obstacles,
  views_of_free_cell,
)
from mvot_jax.environments.reader import reading
from mvot_jax.episode import Cell, Frame
from mvot_jax.task import Problem


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lake(GoalWorld):
  """Ice with holes in it, and a gift."""

  holes: frozenset[Cell]

  @classmethod
  def random(cls, rng: np.random.Generator, size: int, broad: bool) -> Self:
    share = rng.uniform(0, 0.5) if broad else rng.uniform(0.15, 0.35)
    goal, holes = scatter_obstacles(rng, size, share)
    return cls(size=size, start=goal, goal=goal, holes=holes)

  @classmethod
  def from_layout(cls, layout: Mapping[str, Any]) -> Self:
    state = FrozenLake().from_json(layout)
    if state.lake.count("G") != 1:
      raise ValueError(f"a lake to plan on must have one G: {state.lake!r:.80}")
    holes = (divmod(index, state.size) for index, kind in enumerate(state.lake) if kind == "H")
    goal = divmod(state.lake.index("G"), state.size)
    return cls(size=state.size, start=state.agent, goal=goal, holes=frozenset(holes))

  @classmethod
  def from_terrain(cls, size: int, start: Cell, terrain: Mapping[Cell, Any]) -> Self:
    goal = only_cell("goal", [cell for cell, ground in terrain.items() if ground == "G"])
    holes = frozenset(cell for cell, ground in terrain.items() if ground == "H")
    return cls(size=size, start=start, goal=goal, holes=holes)

  @classmethod
  def from_foreign(cls, image: Frame, start: str) -> Self:
    size, blocked, first, goal = reading.read_block_maze(image, start)
    return cls(size=size, start=first, goal=goal, holes=frozenset(blocked))

  @classmethod
  def cell_views(cls) -> Iterator[CellView]:
    yield CellView("H", (None,))
    for ground in "FSG":
      yield from views_of_free_cell(ground, () if ground == "G" else list(grid.MOVES))

  @staticmethod
  @functools.cache
  def tile(view: CellView, art: str) -> Frame:
    has_agent = view.agent is not None
    plain = TILES[art](view.ground, "down" if has_agent else None)
    return with_arrow(plain, view.marks[0], view.shade, has_agent)

  def to_layout(self) -> dict[str, Any]:
    return {"size": self.size, "lake": "".join(self.terrain(self.first))}

  def identity(self) -> str:
    return "".join(self.terrain(self.first)).replace("S", "F")

  def describe(self) -> str:
    return FrozenLake().describe(FrozenLake().from_json(self.to_layout()))

  def legal_moves(self) -> Moves:
    ice = [cell for cell in grid.cells(self.size) if cell not in self.holes]
    is_ice = set(ice).__contains__
    moves = {(x, 0): {move: (to, 0) for move, to in grid.neighbours(x) if is_ice(to)} for x in ice}
    return moves | {(self.goal, 0): {}}

  def is_fatal(self, node: Node, action: str) -> bool:
    return grid.moved(node[0], action) in self.holes

  def terrain(self, agent: Node) -> Sequence[str]:
    kinds = {**dict.fromkeys(self.holes, "H"), self.start: "S", self.goal: "G"}
    return [kinds.get(cell, "F") for cell in grid.cells(self.size)]


class LakePuzzle(GridPuzzle):
  name = "frozenlake-plan"
  instruction = "Find a shortest way over the ice to the gift, or say that there is no path."
  sizes = range(3, 9)
  world = Lake


class LakePlanTask(GridPlanTask):
  rules = (
    f"{DIRECTIONS}The walker never slips. It must stay on the lake and out of the holes, which "
    "are the dark blue pools."
  )
  arts = tuple(TILES)
  least_detour = 4
  takes_start = True

  def read_problem(
    self, image: Frame, actions: Sequence[str], sizes: Sequence[int], art: str
  ) -> Problem | None:
    """Reads the problem in an image, or returns None if the art is unknown or not installed."""
    if art == "gymnasium" and not has_gymnasium():
      return None
    return super().read_problem(image, actions, sizes, art)


TASK = LakePlanTask(LakePuzzle())
