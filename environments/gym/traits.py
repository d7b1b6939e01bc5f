"""What can be read off an environment, or is known of its family, that Gymnasium does not say."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.episode import Frame, Size

# The options that bring chance into the moves, each with the value that takes it out.
FIRM_OPTIONS = {
  "is_slippery": False,
  "is_rainy": False,
  "fickle_passenger": False,
  "repeat_action_probability": 0,
}
_ACTION_NAMES = {
  "CliffWalking": ("up", "right", "down", "left"),
  "FrozenLake": ("left", "down", "right", "up"),
  "Taxi": ("south", "north", "east", "west", "pickup", "dropoff"),
}
_TOY_TEXT = tuple(f"gymnasium.envs.toy_text.{x}" for x in ("cliffwalking", "frozen_lake", "taxi"))
_GRIDLESS = ("gymnasium.envs.classic_control.", "gymnasium.envs.box2d.", "ale_py.")
_RENDERS_WITHOUT_TRACE = ("minigrid.", "gymnasium.envs.classic_control.", "ale_py.")
_USUAL_WRAPPERS = ("TimeLimit", "OrderEnforcing", "SavedStart")
_GRID_ATTRIBUTES = (("nrow", "ncol"), ("height", "width"))
_USUAL_CELLS = 8
_MOST_ASPECT = 2  # Of a cell. Numbers that give longer cells are not those of the picture's grid.


def action_names(env: Any) -> Sequence[str]:
  """Returns a name for each action, since Gymnasium only numbers them."""
  own, count = env.unwrapped, env.action_space.n
  names: Sequence[str] = next(
    (names for start, names in _ACTION_NAMES.items() if env.spec.name.startswith(start)), ()
  )
  if hasattr(own, "get_action_meanings"):
    names = [name.lower() for name in own.get_action_meanings()]
  elif hasattr(getattr(own, "actions", None), "__members__"):
    names = [name.lower() for name in own.actions.__members__][:count]
  return names if len(set(names)) == count else [f"action {n}" for n in range(count)]


def layers(env: Any) -> list[Any]:
  """Returns its wrappers from the outside in, and last the environment itself."""
  return [env] if env is env.unwrapped else [env, *layers(env.env)]


def is_unaltered(env: Any) -> bool:
  """Returns whether it has no wrapper that could change what is known of its family."""
  return all(type(wrapper).__name__ in _USUAL_WRAPPERS for wrapper in layers(env)[:-1])


def is_drawn_from_observation(env: Any) -> bool:
  """Returns whether its observation and its last move decide its picture."""
  return _module(env) in _TOY_TEXT and is_unaltered(env)


def is_known_to_be_gridless(env: Any) -> bool:
  return _module(env).startswith(_GRIDLESS)


def renders_without_trace(env: Any) -> bool:
  """Returns whether rendering is known to change nothing. Taxi's turns the cab, for one."""
  return _module(env).startswith(_RENDERS_WITHOUT_TRACE) and is_unaltered(env)


def is_minigrid(env: Any) -> bool:
  return any(kind.__name__ == "MiniGridEnv" for kind in type(env.unwrapped).__mro__)


def is_minigrids_own(env: Any) -> bool:
  """Returns whether it comes with MiniGrid, so that no object can appear during an episode."""
  return _module(env).startswith("minigrid.") and is_unaltered(env)


def own_grid(env: Any, picture: Frame) -> Size | None:
  """Returns the rows and columns of cells that the picture shows, if the environment tells."""
  own, (height, width) = env.unwrapped, picture.shape[:2]
  told: list[Any]
  if is_minigrid(env):  # It may show only what the agent sees.
    told = [(height // own.tile_size, width // own.tile_size)]
  else:
    told = [*_told_grids(own), getattr(getattr(own, "desc", None), "shape", ())]
    told += [(getattr(own, name, 0),) * 2 for name in ("size", "grid_size")]
  for rows, columns in filter(_is_grid, told):
    aspect = (height / rows) / (width / columns)
    if 1 / _MOST_ASPECT <= aspect <= _MOST_ASPECT or not (height % rows or width % columns):
      return grid.read_shape((rows, columns))
  return None


def even_grid(picture: Frame) -> Size:
  """Returns a grid of cells that are about square, for a picture that shows none."""
  longest = max(picture.shape[:2])
  return grid.read_shape([max(1, round(_USUAL_CELLS * n / longest)) for n in picture.shape[:2]])


def original_grid(env: Any, picture: Frame) -> Size:
  """Returns the grid of the runs and the models from before version 0.3."""
  told = next(filter(_is_grid, _told_grids(env.unwrapped)), None)
  return grid.read_shape(told) if told else even_grid(picture)


def minigrid_objects(env: Any) -> dict[tuple[int, ...], Any]:
  """Returns by its code each object in its grid or in a box, and each door in all of its states."""
  things = [thing for thing in env.unwrapped.grid.grid if thing]
  things += [thing.contains for thing in things if thing.contains]
  for door in [thing for thing in things if thing.type == "door"]:
    for is_open, is_locked in [(True, False), (False, False), (False, True)]:
      things.append(other := copy.copy(door))
      other.is_open, other.is_locked = is_open, is_locked
  return {thing.encode(): copy.copy(thing) for thing in things}


def minigrid_cells(env: Any, objects: Iterable[Any]) -> Iterator[Frame]:
  """Yields every way in which MiniGrid may draw these objects, and an empty cell.

  Random moves seldom bring the agent onto, say, an open purple door.
  """
  own = env.unwrapped
  for thing in [None, *objects]:
    looks: list[tuple[int | None, bool]] = [(None, False), (None, own.highlight)]
    if own.agent_pov:  # The agent faces up, and stands on what it carries.
      looks += [(3, own.highlight)] if thing is None or thing.can_pickup() else []
    elif thing is None or thing.can_overlap():
      looks += [(direction, own.highlight) for direction in range(4)]
    for direction, is_lit in looks:
      yield own.grid.render_tile(thing, direction, is_lit, own.tile_size).astype(np.uint8)


def _told_grids(own: Any) -> list[Any]:
  pairs = [tuple(getattr(own, name, 0) for name in pair) for pair in _GRID_ATTRIBUTES]
  return [getattr(own, "shape", ()), *pairs]


def _is_grid(pair: Any) -> bool:
  is_pair = isinstance(pair, Sequence) and len(pair) == 2
  return is_pair and all(isinstance(n, int) and 2 <= n <= grid.MAX_SIZE for n in pair)


def _module(env: Any) -> str:
  return type(env.unwrapped).__module__
