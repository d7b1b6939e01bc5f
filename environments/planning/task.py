"""The planning tasks: their words, and how a world becomes a problem."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.planning.lake import Lake
from mvot_jax.environments.planning.maze import Maze
from mvot_jax.environments.planning.room import DROP, PICK_UP, Room
from mvot_jax.environments.planning.world import Node, Scene, World, render
from mvot_jax.environments.protocol import Focus, Frame, Problem, Wording
from mvot_jax.environments.simulation import LazyFrames

NO_PATH = "no path"
UNFINISHED = "unfinished"  # The answer of a random walk that has not reached the goal.
_DIRECTIONS = "Up, down, left and right are directions in the picture, and a move is one cell. "


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PlanningTask:
  """A `TaskText` whose problems list no actions.

  Attributes:
    least_length: Of a plan.
    least_detour: Of a plan that is longer than it would be with nothing in the way.
  """

  NAME: str
  WORDING: Wording
  RULES: str
  SIZE_WEIGHTS: Mapping[int, float]
  MAX_ACTIONS: int = 64
  kind: type[World]
  least_length: int = 1
  least_detour: int
  STEERED_ANSWERS: str = ""

  def from_layout(self, layout: Mapping[str, Any]) -> World:
    return self.kind.from_layout(layout)

  def cells(self, art: str) -> Iterator[Frame]:
    """A picture of every kind of cell."""
    return (self.kind.tile(look, art) for look in self.kind.looks())

  def problem(self, world: World, id: str = "") -> Problem:
    """With a shortest plan, and the search that finds it."""
    plan = world.shortest_plan()
    nodes = _nodes(world, plan or ())
    # With no way through, the search ends on a frame in which nothing is new.
    rings = len(plan) if plan else max(world.search.distances.values(), default=0) + 1
    cells = [cell for cell, _ in nodes]
    search = [Scene(world, world.first, ring) for ring in range(1, rings + 1)]
    search += [Scene(world, nodes[step], rings, cells[:step]) for step in range(1, len(nodes))]
    return self._problem(world, id, plan or (), as_answer(plan), search_frames=search)

  def random_walk(self, world: World, rng: np.random.Generator) -> Problem | None:
    """With legal actions at random, which no solver has chosen.

    A walk is kept with a chance in proportion to its length. Training takes as many steps from a
    short walk as from a long one, and would otherwise favour the moves that reach the goal.
    """
    node, walk = world.first, list[str]()
    while world.moves[node] and len(walk) < 2 * world.size:
      walk.append(grid.pick(rng, list(world.moves[node])))
      node = world.moves[node][walk[-1]]
    if not walk or rng.random() * (2 * world.size + 1) > len(walk) + world.is_goal(node):
      return None
    return self._problem(world, "", walk, as_answer(walk) if world.is_goal(node) else UNFINISHED)

  def _problem(
    self, world: World, id: str, steps: Sequence[str], answer: str, **scenes: Sequence[Scene]
  ) -> Problem:
    nodes = _nodes(world, steps)
    scenes["frames"] = [Scene(world, node) for node in nodes]

    def pictures(art: str) -> dict[str, Any]:
      draw = functools.partial(render, art=art)
      return {name: LazyFrames(draw, each) for name, each in scenes.items()}

    return Problem(
      id=id,
      task=self.NAME,
      key=world.identity(),
      actions=(),
      answer=answer,
      captions=("",) * len(nodes),
      size=world.size,
      focus=tuple(Focus(cell) for cell, _ in nodes),
      layout=world.to_layout(),
      description=world.describe(),
      step_words=tuple(steps),
      other_art={art: pictures(art) for art in world.ARTS},
      **pictures("drawn"),
    )


def as_answer(plan: Sequence[str] | None) -> str:
  return NO_PATH if plan is None else ", ".join(plan)


def _nodes(world: World, steps: Sequence[str]) -> list[Node]:
  return [*itertools.accumulate(steps, lambda node, x: world.moves[node][x], initial=world.first)]


def _wording(job: str, **deeds: str) -> Wording:
  actions = grid.MOVE_SENTENCES | deeds
  return Wording(instruction=f"{job}\n", actions=actions, ending="", before_picture="")


FROZENLAKE = PlanningTask(
  NAME="frozenlake-plan",
  WORDING=_wording("Find a shortest way over the ice to the gift, or say that there is no path."),
  RULES=(
    f"{_DIRECTIONS}The walker never slips. It must stay on the lake and out of the holes, which "
    "are the dark blue pools."
  ),
  SIZE_WEIGHTS=dict.fromkeys(range(3, 9), 1),
  kind=Lake,
  least_detour=4,
)
MAZE = PlanningTask(
  NAME="maze-plan",
  WORDING=_wording(
    "Find a shortest way from the red dot to the green square, or say that there is no path."
  ),
  RULES=f"{_DIRECTIONS}The thick dark lines are walls, which no move may cross.",
  SIZE_WEIGHTS=dict.fromkeys(range(3, 9), 1),
  kind=Maze,
  least_detour=3,
)
MINIBEHAVIOR = PlanningTask(
  NAME="minibehavior-plan",
  WORDING=_wording(
    "Find a shortest way to fetch the printer and drop it on the table, or say that there is no "
    "path.",
    **{PICK_UP: "Pick up. ", DROP: "Drop. "},
  ),
  RULES=(
    f"{_DIRECTIONS}You are the red triangle, and need not turn. Grey walls and the brown table "
    "block moves, and so does the printer until it is picked up. Pick up needs the printer in a "
    "cell that shares an edge with yours, and drop needs the table in such a cell."
  ),
  SIZE_WEIGHTS=dict.fromkeys(range(5, 9), 1),
  kind=Room,
  least_length=2,
  least_detour=6,
)
TASKS = (FROZENLAKE, MAZE, MINIBEHAVIOR)
