"""The built-in planning tasks: puzzles on a `World`, whose thoughts are a search from the goal."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.art import CELL_PIXELS, to_reading_scale
from mvot_jax.environments.game import Variety
from mvot_jax.environments.grid_world import Scene, World, read_world, render
from mvot_jax.environments.puzzle import Ending, Puzzle, Solution
from mvot_jax.environments.puzzle_task import PLANNER_FLAGS, PuzzleProblem, PuzzleTask
from mvot_jax.episode import Cell, Episode, Frame, Image, Size, sides
from mvot_jax.splits import split_of_key
from mvot_jax.task import Defaults, GridImage, Problem

DIRECTIONS = "Up, down, left and right are directions in the picture, and a move is one cell. "
_SPREAD = "Spread. "  # The words before each ring of a search.
# The share of problems that need a detour. A dataset aims a little above half, because small grids
# run out of detours.
_DETOUR_SHARE, _TRAINING_DETOUR_SHARE = 0.56, 0.8
_PATIENCE, _TRAINING_PATIENCE = 2000, 20  # How many maps are sampled in search of one problem.
# Large maps get fewer tries, since a large maze has no long path without a detour.
_MAX_SAMPLED_CELLS = 64 * _PATIENCE

# The wanted plan's length and whether it needs a detour, or None for any plan.
_Wanted = tuple[int | None, bool] | None


class GridPuzzle(Puzzle):
  """A puzzle whose state is a `Scene` of one kind of `world`."""

  world: type[World]
  actions = grid.MOVE_SENTENCES
  max_actions = 64  # A larger grid has room for more.
  must_be_shortest = True

  def sample(self, rng: np.random.Generator, size: int) -> Scene:
    while not (world := find_world(self.world, rng, size, None, lambda _: True, _PATIENCE)):
      pass
    return Scene(world, world.first)

  def step(self, state: Scene, action: str) -> Scene:
    return Scene(state.world, state.world.moves[state.agent].get(action, state.agent))

  def is_goal(self, state: Scene) -> bool:
    return state.world.is_goal(state.agent)

  def render(self, state: Scene, art: str = "drawn") -> Frame:
    return render(state, art)

  def solve(self, state: Scene) -> Sequence[str] | None:
    return state.world.shortest_plan(state.agent)

  def thoughts(self, state: Scene) -> list[tuple[str, Scene]]:
    """Returns one step for each ring of a breadth-first search that spreads from the goal."""
    return [(_SPREAD, state._replace(rings=n)) for n in range(1, _count_rings(state) + 1)]

  def split_key(self, state: Scene) -> str:
    """Returns the map without its start, so that all starts on a map are in one split."""
    return state.world.identity()

  def agent(self, state: Scene) -> Cell:
    return state.agent[0]

  def describe(self, state: Scene) -> str:
    return state.world.describe()

  def to_json(self, state: Scene) -> dict[str, Any]:
    return state.world.to_layout()

  def from_json(self, record: Mapping[str, Any]) -> Scene:
    world = self.world.from_layout(record)
    return Scene(world, world.first)


class GridPlanTask(PuzzleTask):
  """The task of a `GridPuzzle`. Its problems spread evenly over lengths, and most need a detour.

  On random maps, paths are short and straight, and walking towards the goal solves four in five.

  Attributes:
    least_length: The length of the shortest plan that is generated.
    least_detour: The length of the shortest plan that can include a detour.
  """

  least_length = 1
  least_detour: int
  is_built_in = True
  has_margins = True
  baseline = "towards_goal"
  # The steps of a search are local, so it can use a window. Other methods must see the whole grid.
  defaults = Defaults(
    method="search", context="recent", flags=PLANNER_FLAGS, search_flags={"window": 1}
  )

  def __init__(self, puzzle: GridPuzzle):
    super().__init__(puzzle)
    self.starts_anywhere = puzzle.world.STAGES == 1

  def max_steps(self, episode: Episode) -> int:
    first = episode.prompt[-1]
    size = first.size if isinstance(first, Image) else None
    # A shortest way passes each cell at most once in each stage of the job.
    return max(self.max_actions, self.game.world.STAGES * math.prod(sides(size or 0)))

  def stock_texts(self) -> list[str]:
    return [*super().stock_texts(), _SPREAD]

  def render(self, state: Scene, art: str = "drawn") -> Frame:
    return render(state, art)

  def frame_after_thoughts(self, states: Sequence[Scene], art: str) -> Frame:
    """Draws the last state over the finished search, with the cells walked so far."""
    walked = tuple(state.agent[0] for state in states[:-1])
    return render(states[-1]._replace(rings=_count_rings(states[0]), walked=walked), art)

  def listed_cells(self, art: str) -> Iterator[Frame]:
    return (self.game.world.tile(view, art) for view in self.game.world.cell_views())

  def tile_examples(
    self, sampled: Sequence[Problem], stored: Sequence[Problem], validation: Sequence[Problem]
  ) -> Iterator[GridImage]:
    """Returns every kind of cell. The problems only supply the art, since the list is complete."""
    return ((cell, 1) for cell in self.listed_cells(sampled[0].art))

  def identity(self, state: Scene, size: Size) -> str:
    """Returns the map without its start, so that all starts on a map count as one problem."""
    return state.world.identity()

  def is_fatal(self, state: Scene, action: str) -> bool:
    return state.world.is_fatal(state.agent, action)

  def legal_actions(self, state: Scene) -> list[str]:
    return list(state.world.moves[state.agent])

  def solve(self, state: Scene) -> Solution:
    plan = self.game.solve(state)  # The world caches its own search.
    return Solution(Ending.NO_PATH) if plan is None else Solution(Ending.SOLVED, tuple(plan))

  def distance(self, state: Scene) -> int | None:
    return state.world.routes.distances.get(state.agent)

  def problem_in(self, world: World, id: str = "") -> PuzzleProblem:
    """Returns the problem that starts where a world's agent stands."""
    return self.problem(Scene(world, world.first), world.size, id)

  def _is_short_enough(self, plan: Sequence[str]) -> bool:
    """Returns True, because a larger grid may need plans longer than `max_actions`."""
    return True

  def _longest_walk(self, size: int) -> int:
    return 2 * size

  # Generating problems

  def generate_for_training(
    self, rng: np.random.Generator, size: Any, variety: Variety, held_out: Collection[str]
  ) -> Problem:
    def allows(key: str) -> bool:
      return key not in held_out and split_of_key(key) == "train"

    for _ in range(_PATIENCE):
      length = grid.pick(rng, self._lengths(size))
      detour = bool(
        length and length >= self.least_detour and rng.random() < _TRAINING_DETOUR_SHARE
      )
      wanted = None if variety.broad else (length, detour)
      if world := find_world(self.game.world, rng, size, wanted, allows, _TRAINING_PATIENCE):
        return self.problem_in(world)
    raise ValueError(f"{self.name} has too few different problems of size {size} to train on")

  def generate_distinct(
    self, rng: np.random.Generator, split: str, weights: Mapping[Any, float], variety: Variety
  ) -> Iterator[Problem]:
    """Yields problems on distinct maps, cycling through the sizes and each size's plan lengths.

    Only the keys of `weights` are used, so every size is equally frequent until it runs out.
    """
    keys, used_up, detours = set[str](), set[tuple[int, _Wanted]](), 0
    lengths_to_come: dict[int, list[int | None]] = {size: [] for size in weights}

    def allows(key: str) -> bool:
      return key not in keys and split_of_key(key) == split

    def next_world(size: int) -> World | None:
      lengths, to_come = self._lengths(size), lengths_to_come[size]
      patience = min(_PATIENCE, _MAX_SAMPLED_CELLS // size**2)
      for _ in range(2 * len(lengths)):
        if not to_come:
          to_come += [lengths[index] for index in rng.permutation(len(lengths))]
        length, is_due = to_come.pop(), detours < _DETOUR_SHARE * (len(keys) + len(lengths))
        for detour in (is_due, not is_due) if length and length >= self.least_detour else (False,):
          wanted = None if variety.broad else (length, detour)
          if (size, wanted) in used_up:
            continue
          if world := find_world(self.game.world, rng, size, wanted, allows, patience):
            return world
          used_up.add((size, wanted))
      return None

    sizes = sorted(weights)
    while sizes:
      for size in list(sizes):
        if world := next_world(size):
          keys.add(world.identity())
          detours += int(needs_detour(world))
          yield self.problem_in(world)
        else:
          sizes.remove(size)

  def describe_problems(self, problems: Sequence[Any]) -> str:
    lengths = [len(problem.executed) for problem in problems if problem.executed]
    return (
      f"{len(problems)} problems, {len(problems) - len(lengths)} with no path and "
      f"{_count_detours(problems)} with a detour; shortest paths of {min(lengths, default=0)} to "
      f"{max(lengths, default=0)} moves"
    )

  def _lengths(self, size: int) -> list[int | None]:
    """Returns the plan lengths to generate. None stands for no path."""
    return [None, *range(self.least_length, 2 * size + 1)]

  # Scoring

  def baseline_plan(self, problem: PuzzleProblem) -> list[str]:
    """Returns the greedy plan, which takes the first legal action that lowers `lower_bound`."""
    world, node, plan = problem.states[0].world, problem.states[0].agent, []
    while closer := [
      move
      for move, to in world.moves[node].items()
      if world.lower_bound(to) < world.lower_bound(node)
    ]:
      plan.append(closer[0])
      node = world.moves[node][closer[0]]
    return plan

  def summarize(
    self, problems: Sequence[Any], scores: Sequence[Mapping[str, float]]
  ) -> dict[str, Any]:
    return super().summarize(problems, scores) | {"detours": _count_detours(problems)}

  # Reading an image

  def read_problem(
    self, image: Frame, actions: Sequence[str], sizes: Sequence[int], art: str
  ) -> Problem | None:
    likely = min(max(len(image) // CELL_PIXELS, 2), grid.MAX_SIZE)
    sizes = sizes or [likely, *self.game.sizes]
    if len(sizes) == 1:  # A large image is then scaled once, and not for each use.
      image = to_reading_scale(image, sizes[0])
    world = read_world(self.game.world, image, sizes, art if art in self.arts else "drawn")
    return self.problem_in(world.with_faint_walls(image)) if world else None

  def read_state(self, image: Frame, sizes: Sequence[int], art: str) -> Scene | None:
    problem = self.read_problem(image, (), sizes, art)
    return problem.states[0] if isinstance(problem, PuzzleProblem) else None

  def redraw(self, crop: Frame, decoded: Frame, size: int) -> Frame | None:
    """Reads the world in a given image and renders it in our art, or returns None if unreadable.

    Training images have a closed outer wall, walls that both neighbouring cells draw, and a flag
    under the walker, which a user's image may lack. `crop` is tried before `decoded`, because a
    lossy code may decode to the wrong cell.
    """
    kind, crop = self.game.world, to_reading_scale(crop, size)
    try:
      world = read_world(kind, crop, [size]) or read_world(kind, decoded, [size])
    except ValueError:
      return None  # The checks of the finished trace say what is wrong with the image.
    return render(Scene(world.with_faint_walls(crop), world.first)) if world else None

  def read_foreign(self, image: Frame, start: str) -> Iterator[Frame]:
    if world := self.game.world.from_foreign(image, start):
      yield from (render(Scene(world, world.first), art) for art in self.arts)


def needs_detour(world: World) -> bool:
  """Returns whether the shortest plan is longer than it would be with nothing in the way."""
  return world.routes.distances.get(world.first, 0) > world.lower_bound(world.first)


def find_world(
  kind: type[World],
  rng: np.random.Generator,
  size: int,
  wanted: _Wanted,
  allows: Callable[[str], bool],
  patience: int,
) -> World | None:
  """Returns a random world whose map `allows` accepts and whose shortest plan is as `wanted`.

  Returns None if `patience` maps give no such world. If `wanted` is None, any plan is accepted, and
  the maps vary more in their share of obstacles.
  """
  length, detour = wanted or (None, False)
  if length and not detour and length > 2 * (size - 1) * kind.STAGES:
    return None
  for _ in range(patience):
    world = kind.random(rng, size, broad=wanted is None)
    if not allows(world.identity()):
      continue
    starts = [node for node in world.moves if node[1] == 0 and not world.is_goal(node)]
    if wanted:
      starts = [node for node in starts if world.routes.distances.get(node) == length]
    if length:
      starts = [node for node in starts if (length > world.lower_bound(node)) == detour]
    if starts:
      return dataclasses.replace(world, start=grid.pick(rng, starts)[0])
  return None


def _count_rings(start: Scene) -> int:
  """Returns how many rings the search takes. If there is no path, the last ring adds no cell."""
  distances = start.world.routes.distances
  return distances.get(start.agent) or max(distances.values(), default=0) + 1


def _count_detours(problems: Sequence[PuzzleProblem]) -> int:
  return sum(needs_detour(problem.states[0].world) for problem in problems)
