"""Drawing planning problems that spread evenly over path lengths, most of them with a detour.

Left to chance, paths are short and straight, and walking towards the goal solves four in five.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.planning.task import PlanningTask
from mvot_jax.environments.planning.world import World
from mvot_jax.environments.protocol import Problem

_DETOUR_SHARE = 0.56  # Of a set. It stays above half when small grids run out of detours.
_DETOUR_CHANCE = 0.8  # In training, where the length allows one.
_PATIENCE, _TRAINING_PATIENCE = 2000, 20  # Maps drawn in search of one kind of problem.
_MOST_CELLS = 64 * _PATIENCE  # In those maps. A large maze has no long path without a detour.

IsNew = Callable[[str], bool]  # Of a map's key: whether it may be used.


def draw_one(
  task: PlanningTask, rng: np.random.Generator, size: int, broad: bool, allows: IsNew
) -> World:
  """A broad one has any share of obstacles, and its start anywhere."""
  for _ in range(_PATIENCE):
    length = grid.pick(rng, _lengths(task, size))
    detour = bool(length and length >= task.least_detour and rng.random() < _DETOUR_CHANCE)
    kind = None if broad else (length, detour)
    if world := _find(task, rng, size, kind, allows, _TRAINING_PATIENCE):
      return world
  raise ValueError(f"{task.NAME} has too few different problems of size {size} to train on")


def draw_many(
  task: PlanningTask, rng: np.random.Generator, sizes: Collection[int], broad: bool, allows: IsNew
) -> Iterator[Problem]:
  """Takes the sizes in turn, and each one's lengths in turn, until no new map is to be found."""
  keys, used_up, detours = set[str](), set[object](), 0
  turns: Mapping[int, list[int | None]] = {size: [] for size in sizes}

  def find(size: int, kind: tuple[int | None, bool] | None) -> World | None:
    if (size, kind) in used_up:
      return None
    patience = min(_PATIENCE, _MOST_CELLS // size**2)
    world = _find(task, rng, size, kind, lambda key: key not in keys and allows(key), patience)
    used_up.update([(size, kind)] * (world is None))
    return world

  def next_of(size: int) -> World | None:
    lengths = _lengths(task, size)
    for _ in range(2 * len(lengths)):
      if not turns[size]:
        turns[size].extend(lengths[index] for index in rng.permutation(len(lengths)))
      length, is_due = turns[size].pop(), detours < _DETOUR_SHARE * (len(keys) + len(lengths))
      options = (is_due, not is_due) if length and length >= task.least_detour else (False,)
      for detour in options:
        if world := find(size, None if broad else (length, detour)):
          return world
    return None

  live = sorted(sizes)
  for size in itertools.takewhile(lambda _: live, itertools.cycle(list(live))):
    if size in live and (world := next_of(size)):
      keys.add(world.identity())
      detours += needs_detour(world)
      yield task.problem(world)
    elif size in live:
      live.remove(size)


def needs_detour(world: World) -> bool:
  """Whether its shortest plan is longer than it would be with nothing in the way."""
  return world.search.distances.get(world.first, 0) > world.estimate(world.first)


def _lengths(task: PlanningTask, size: int) -> list[int | None]:
  """None stands for no path."""
  return [None, *range(task.least_length, 2 * size + 1)]


def _find(
  task: PlanningTask,
  rng: np.random.Generator,
  size: int,
  kind: tuple[int | None, bool] | None,
  allows: IsNew,
  patience: int,
) -> World | None:
  """A world whose plan has that length and is or is not a detour; with no `kind`, a broad one."""
  if kind and kind[0] and not kind[1] and kind[0] > 2 * (size - 1) * task.kind.PARTS:
    return None
  for _ in range(patience):
    if not allows((world := task.kind.random(rng, size, kind is None)).identity()):
      continue
    starts = [node for node in world.moves if node[1] == 0 and not world.is_goal(node)]
    if kind:
      length, detour = kind
      starts = [node for node in starts if world.search.distances.get(node) == length]
      starts = [node for node in starts if not length or (length > world.estimate(node)) == detour]
    if starts:
      return dataclasses.replace(world, start=grid.pick(rng, starts)[0])
  return None
