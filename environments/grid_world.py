"""A grid with an agent and a goal as a graph, and the search that a planner draws on it."""

import abc
import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.art import (
  FRONT,
  WALKED,
  TileReader,
  check_first_state,
  mosaic,
  only_cell,
)
from mvot_jax.episode import Cell, Frame

Node = tuple[Cell, int]  # Where the agent stands, and how many stages of its job are done.
Moves = Mapping[Node, Mapping[str, Node]]


class CellView(NamedTuple):
  """All that one cell shows."""

  ground: Any
  marks: tuple[str | None, ...]  # For each stage of the job, the action that the search found.
  shade: str = ""
  agent: int | None = None  # The stages that the agent has done, or None if it is elsewhere.


class Routes(NamedTuple):
  """The distance to a goal and the best first action, for each node that can reach a goal."""

  distances: Mapping[Node, int]
  best: Mapping[Node, str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class World(abc.ABC):
  """A grid with an agent and a goal."""

  STAGES: ClassVar[int] = 1  # The stages of the agent's job, such as fetching and carrying.

  size: int
  start: Cell

  @classmethod
  @abc.abstractmethod
  def random(cls, rng: np.random.Generator, size: int, broad: bool) -> Self:
    """Samples a map. The caller then chooses the start among the nodes of `moves`."""

  @classmethod
  @abc.abstractmethod
  def from_layout(cls, layout: Mapping[str, Any]) -> Self:
    """Inverts `to_layout`, or raises ValueError."""

  @classmethod
  @abc.abstractmethod
  def from_terrain(cls, size: int, start: Cell, terrain: Mapping[Cell, Any]) -> Self:
    """Returns the world with this terrain, or raises ValueError if it makes no problem."""

  @classmethod
  def from_foreign(cls, image: Frame, start: str) -> Self | None:
    """Returns the world in other people's art, or None if the reader serves no such worlds."""
    return None

  @classmethod
  @abc.abstractmethod
  def cell_views(cls) -> Iterator[CellView]:
    """Yields every kind of cell, so that a tokenizer has a code even for the rarest."""

  @staticmethod
  @abc.abstractmethod
  def tile(view: CellView, art: str) -> Frame:
    """Draws one cell."""

  @abc.abstractmethod
  def to_layout(self) -> dict[str, Any]:
    """Returns the world as a dataset stores it."""

  @abc.abstractmethod
  def identity(self) -> str:
    """Returns the map without its start, since the search is the same from every start."""

  @abc.abstractmethod
  def describe(self) -> str:
    """Returns the layout in words."""

  @abc.abstractmethod
  def legal_moves(self) -> Moves:
    """Returns where each legal action leads from each node. Ties go to the first action."""

  @abc.abstractmethod
  def is_goal(self, node: Node) -> bool:
    """Returns whether the job is done. A goal has no legal moves."""

  @abc.abstractmethod
  def lower_bound(self, node: Node) -> int:
    """Returns how many actions the job would take from a node with nothing in the way."""

  @abc.abstractmethod
  def terrain(self, agent: Node) -> Sequence[Any]:
    """Returns what lies in each cell, row by row."""

  def is_fatal(self, node: Node, action: str) -> bool:
    """Returns whether an illegal action ends the episode, rather than doing nothing."""
    return False

  @property
  def first(self) -> Node:
    """The node that the agent starts on."""
    return self.start, 0

  @functools.cached_property
  def moves(self) -> Moves:
    """The cached `legal_moves`."""
    return self.legal_moves()

  @functools.cached_property
  def routes(self) -> Routes:
    """The result of a breadth-first search backwards from the goal."""
    sources = collections.defaultdict(list)
    for node, ways in self.moves.items():
      for to in ways.values():
        sources[to].append(node)
    distances, best = dict.fromkeys(filter(self.is_goal, self.moves), 0), {}
    queue = collections.deque(distances)
    while queue:
      reached = queue.popleft()
      for node in (node for node in sources[reached] if node not in distances):
        ring, ways = distances[reached], self.moves[node]
        best[node] = next(action for action, to in ways.items() if distances.get(to) == ring)
        distances[node] = ring + 1
        queue.append(node)
    return Routes(distances, best)

  def with_faint_walls(self, image: Frame) -> Self:
    """Returns the world plus any walls too faint in the image to match a tile. By default, none."""
    return self

  def shortest_plan(self, node: Node) -> list[str] | None:
    """Returns the actions that lead from a node to a goal, or None if there is no way."""
    if node not in self.routes.distances:
      return None
    plan = []
    while not self.is_goal(node):
      plan.append(self.routes.best[node])
      node = self.moves[node][plan[-1]]
    return plan


@dataclasses.dataclass(frozen=True, kw_only=True)
class GoalWorld(World):
  """A world in which the whole job is to walk to one cell."""

  goal: Cell

  def describe(self) -> str:
    return f"The goal is at {list(self.goal)}. The agent is at {list(self.start)}."

  def is_goal(self, node: Node) -> bool:
    return node[0] == self.goal

  def lower_bound(self, node: Node) -> int:
    return manhattan(node[0], self.goal)


def scatter_obstacles(
  rng: np.random.Generator, size: int, share: float
) -> tuple[Cell, frozenset[Cell]]:
  """Samples a goal, and blocks each other cell with this probability."""
  cells = grid.cells(size)
  goal = grid.pick(rng, cells)
  blocked = {cell for cell, draw in zip(cells, rng.random(size**2), strict=True) if draw < share}
  return goal, frozenset(blocked - {goal})


class Scene(NamedTuple):
  """One frame: the agent, the rings that the search has spread, and the cells walked since."""

  world: World
  agent: Node
  rings: int = 0
  walked: tuple[Cell, ...] = ()

  @property
  def size(self) -> int:
    """The cells along a side."""
    return self.world.size


def render(scene: Scene, art: str = "drawn") -> Frame:
  """Draws a scene."""
  world, (agent, done), rings, walked = scene
  marks, shades = dict[Cell, list[str | None]](), {}
  for (cell, stage), action in world.routes.best.items() if rings else ():
    if (distance := world.routes.distances[cell, stage]) > rings:
      break
    marks.setdefault(cell, [None] * world.STAGES)[stage] = action
    if distance == rings and not walked:
      shades[cell] = FRONT
  if world.STAGES == 1:  # In a job of several stages, the way may cross itself.
    shades |= dict.fromkeys(walked, WALKED)
  unmarked = (None,) * world.STAGES
  views = (
    CellView(
      ground, tuple(marks.get(at, unmarked)), shades.get(at, ""), done if at == agent else None
    )
    for at, ground in zip(grid.cells(world.size), world.terrain(scene.agent), strict=True)
  )
  return mosaic([world.tile(view, art) for view in views], world.size)


def views_of_free_cell(ground: Any, arrows: Sequence[str]) -> Iterator[CellView]:
  """Yields the views of a cell that the agent may enter, in a job of one stage."""
  yield from (CellView(ground, (None,), "", agent) for agent in (None, 0))
  for arrow in arrows:
    yield CellView(ground, (arrow,), WALKED)
    yield from (CellView(ground, (arrow,), shade, at) for shade in ("", FRONT) for at in (None, 0))


def manhattan(a: Cell, b: Cell) -> int:
  """Returns the number of moves between two cells with nothing in the way."""
  return abs(a[0] - b[0]) + abs(a[1] - b[1])


def read_world(
  kind: type[World], image: Frame, sizes: Sequence[int], art: str = "drawn"
) -> World | None:
  """Returns the world in an image of a grid with no margin, or None if it is in other art.

  Raises ValueError if the image shows no problem: one with no goal, say.
  """
  found = _reader(kind, art).read_grid(image, sizes)
  if found is None:
    return None
  size, views = found
  if len(views) < size**2:
    return None
  check_first_state([cell for cell, view in views.items() if any(view.marks)])
  start = only_cell("agent", [cell for cell, view in views.items() if view.agent is not None])
  check_first_state([start] if views[start].agent else [])  # The agent has already done a stage.
  world = kind.from_terrain(size, start, {cell: view.ground for cell, view in views.items()})
  if world.is_goal(world.first):
    raise ValueError("the agent already stands on the goal")
  return world


@functools.cache
def _reader(kind: type[World], art: str) -> TileReader[CellView]:
  return TileReader(kind.cell_views(), lambda view: kind.tile(view, art))
