"""Reading the world that a picture shows. Nothing here searches it."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from mvot_jax.environments.art import reading
from mvot_jax.environments.planning.maze import Maze
from mvot_jax.environments.planning.world import Look, World
from mvot_jax.environments.protocol import Frame

# In grey levels, over the two rows of a cut cell that meet at an edge. The line between two open
# cells has about 13, and the half of a wall that one cell draws has 220.
_LEAST_WALL_INK = 40
_MIDDLE = slice(4, 12)  # Of an edge, clear of the walls that end at its corners.


def read_world(
  kind: type[World], picture: Frame, sizes: Sequence[int], art: str = "drawn"
) -> World | None:
  """Returns the world in a picture of a grid with no margin, or None if it is in other art.

  Raises ValueError if the picture shows no problem: one with no goal, say.
  """
  found = _reader(kind, art).read_grid(picture, sizes)
  if found is None:
    return None
  size, looks = found
  if len(looks) < size**2:
    return None
  reading.check_first_state([cell for cell, look in looks.items() if any(look.marks)])
  start = reading.only("agent", [cell for cell, look in looks.items() if look.agent is not None])
  reading.check_first_state([start] if looks[start].agent else [])  # It has begun its job.
  world = kind.from_grounds(size, start, {cell: look.ground for cell, look in looks.items()})
  if world.is_goal(world.first):
    raise ValueError("the agent already stands on the goal")
  return world


def with_faint_walls(world: World, picture: Frame) -> World:
  """Closes each passage of a maze that has a line across it, too thin or pale for a wall's tile."""
  if not isinstance(world, Maze):
    return world
  grey = reading.cut(picture, world.size).mean(axis=-1)
  ink = (np.median(grey) - grey).reshape(world.size, world.size, *grey.shape[1:])
  passages = set()
  for first, second in world.passages:
    if first[1] == second[1]:
      edge = ink[first][-1, _MIDDLE] + ink[second][0, _MIDDLE]
    else:
      edge = ink[first][_MIDDLE, -1] + ink[second][_MIDDLE, 0]
    if edge.mean() < _LEAST_WALL_INK:
      passages.add((first, second))
  return dataclasses.replace(world, passages=frozenset(passages))


@functools.cache
def _reader(kind: type[World], art: str) -> reading.TileReader[Look]:
  return reading.TileReader(kind.looks(), lambda look: kind.tile(look, art))
