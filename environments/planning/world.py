"""A planning problem as a graph, and the breadth-first search that a planner learns to draw."""

import abc
import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.art.canvas import mosaic
from mvot_jax.environments.art.search_marks import FRONT, WALKED
from mvot_jax.environments.protocol import Cell, Frame

Node = tuple[Cell, int]  # Where the agent stands, and how many parts of its job are done.
Moves = Mapping[Node, Mapping[str, Node]]


class Look(NamedTuple):
  """All that one cell shows."""

  ground: Any
  marks: tuple[str | None, ...]  # For each part of the job, the action that the search found.
  shade: str = ""
  agent: int | None = None  # If it stands here, how many parts of its job are done.


class Search(NamedTuple):
  """For each node from which a goal can be reached, how far that is and what to do first."""

  distances: Mapping[Node, int]
  best: Mapping[Node, str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class World(abc.ABC):
  """A grid with an agent and a goal."""

  PARTS: ClassVar[int] = 1  # Of the job.
  ARTS: ClassVar[Sequence[str]] = ()  # Beside our own.

  size: int
  start: Cell

  @classmethod
  @abc.abstractmethod
  def random(cls, rng: np.random.Generator, size: int, broad: bool) -> Self:
    """Draws a map. Its start is yet to be chosen, among the nodes of `moves`."""

  @classmethod
  @abc.abstractmethod
  def from_layout(cls, layout: Mapping[str, Any]) -> Self: ...

  @classmethod
  @abc.abstractmethod
  def from_grounds(cls, size: int, start: Cell, grounds: Mapping[Cell, Any]) -> Self:
    """Returns the world with these grounds, or raises ValueError if they make no problem."""

  @classmethod
  @abc.abstractmethod
  def looks(cls) -> Iterator[Look]:
    """Every kind of cell, so that a tokenizer has a code for the rarest too."""

  @staticmethod
  @abc.abstractmethod
  def tile(look: Look, art: str) -> Frame: ...

  @abc.abstractmethod
  def to_layout(self) -> dict[str, Any]: ...

  @abc.abstractmethod
  def identity(self) -> str:
    """The map without its start, since the search is the same from every start."""

  @abc.abstractmethod
  def describe(self) -> str: ...

  @abc.abstractmethod
  def legal_moves(self) -> Moves:
    """For each node, where each legal action leads. A goal has none. Ties go to the first."""

  @abc.abstractmethod
  def is_goal(self, node: Node) -> bool: ...

  @abc.abstractmethod
  def estimate(self, node: Node) -> int:
    """How many actions the job would take from here with nothing in the way."""

  @abc.abstractmethod
  def grounds(self, agent: Node) -> Sequence[Any]:
    """What lies in each cell, row by row."""

  def is_fatal(self, node: Node, action: str) -> bool:
    """Whether an illegal action ends the episode. Otherwise it does nothing."""
    return False

  @property
  def first(self) -> Node:
    return self.start, 0

  @functools.cached_property
  def moves(self) -> Moves:
    return self.legal_moves()

  @functools.cached_property
  def search(self) -> Search:
    """Spreads backwards from the goal."""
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
    return Search(distances, best)

  def shortest_plan(self) -> list[str] | None:
    if (node := self.first) not in self.search.distances:
      return None
    plan = []
    while not self.is_goal(node):
      plan.append(self.search.best[node])
      node = self.moves[node][plan[-1]]
    return plan


class Scene(NamedTuple):
  """One frame: the agent, the rings that the search has spread, and the cells walked since."""

  world: World
  agent: Node
  rings: int = 0
  walked: Sequence[Cell] = ()


def render(scene: Scene, art: str = "drawn") -> Frame:
  world, (place, done), rings, walked = scene
  marks, shades = dict[Cell, list[str | None]](), {}
  for (cell, part), action in world.search.best.items() if rings else ():
    if (distance := world.search.distances[cell, part]) > rings:
      break
    marks.setdefault(cell, [None] * world.PARTS)[part] = action
    if distance == rings and not walked:
      shades[cell] = FRONT
  if world.PARTS == 1:  # In a job of several parts, the way may cross itself.
    shades |= dict.fromkeys(walked, WALKED)
  unmarked = (None,) * world.PARTS
  looks = (
    Look(ground, tuple(marks.get(at, unmarked)), shades.get(at, ""), done if at == place else None)
    for at, ground in zip(grid.cells(world.size), world.grounds(scene.agent), strict=True)
  )
  return mosaic([world.tile(look, art) for look in looks], world.size)


def looks_on(ground: Any, arrows: Sequence[str]) -> Iterator[Look]:
  """Those of a cell that the agent may enter, in a job of one part."""
  yield from (Look(ground, (None,), "", agent) for agent in (None, 0))
  for arrow in arrows:
    yield Look(ground, (arrow,), WALKED)
    yield from (Look(ground, (arrow,), shade, at) for shade in ("", FRONT) for at in (None, 0))


def manhattan(a: Cell, b: Cell) -> int:
  return abs(a[0] - b[0]) + abs(a[1] - b[1])
