"""Naming, finding and making an environment. A stored name can only select a registered one.

```text
typed:   gym:FrozenLake-v1:is_slippery=false:desc=SFF/FHG
stored:  gym-FrozenLake-v1--desc-SFF-FHG--is_slippery-false
```

Neither form has a comma, a space or a character that a shell reads. The stored one is also a
folder's name. It can spell only numbers and plain words, and so no path and no module to import.
"""

import copy
import importlib
import importlib.util
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.episode import Frame, Size

PREFIX = "gym"
_CONSTANTS = {"true": True, "false": False, "none": None}
_NUMBER = re.compile(r"-?\d{1,18}(\.\d{1,18})?")
_STORED_NUMBER = re.compile(r"m?\d+(p\d+)?")  # With m for minus, and p for the point.
_LONGEST_NAME = 200


def parse_typed_name(text: str) -> tuple[str, dict[str, Any]]:
  """Returns the id and the options of what follows `gym:`."""
  env_id, *items = re.split(r":(?=[^:]*=)", text)
  if re.search(r"[=?&,\s]", env_id):
    raise ValueError(
      f"cannot read {text!r:.80}; write options as in gym:FrozenLake-v1:is_slippery=false"
    )
  options = {}
  for item in items:
    option, _, value = item.partition("=")
    if not option.isidentifier() or option in options:
      raise ValueError(f"write each option of {env_id} once, as :name=value; got {item!r:.60}")
    values = [_read_value(word) for word in value.split("/")]
    options[option] = values if len(values) > 1 else values[0]
  return env_id, options


def typed_name(env_id: str, options: Mapping[str, Any]) -> str:
  """Returns what a user types as the task."""
  items = (f"{option}={'/'.join(_words(value))}" for option, value in options.items())
  return ":".join([PREFIX, env_id, *items])


def stored_name(env_id: str, options: Mapping[str, Any]) -> str:
  """Returns the name that models and datasets remember."""
  name = f"{PREFIX}-" + re.sub(r"[^\w-]", "_", env_id.rpartition(":")[2])
  for option, value in sorted(options.items()):
    item = "-".join([option, *map(_stored_word, _words(value))])
    name += f"--{item}"
    if not re.fullmatch(r"\w+(-\w+)+", item) or _words(
      parse_stored_options(item)[option]
    ) != _words(value):
      raise ValueError(
        f"the option {option} must be true, false, none, a number, a plain word, or a list of them "
        "such as SFF/FHG; for any other, derive a class from GymSimulator and set its `options`"
      )
  if len(name) > _LONGEST_NAME:
    raise ValueError(
      f"a task's name has at most {_LONGEST_NAME} characters; for so many options, derive a class "
      "from GymSimulator and set its `options`"
    )
  return name


def parse_stored_options(text: str) -> dict[str, Any]:
  """Returns the options in a stored name, from what follows the id and its two hyphens."""
  options = {}
  for item in filter(None, text.split("--")):
    option, *words = item.split("-")
    values = [_read_value(_typed_word(word)) for word in words]
    options[option] = values[0] if len(values) == 1 else values
  return options


def _read_value(word: str) -> Any:
  if word.lower() in _CONSTANTS:
    return _CONSTANTS[word.lower()]
  if _NUMBER.fullmatch(word):
    return float(word) if "." in word else int(word)
  return word


def _words(value: Any) -> list[str]:
  return [_word(each) for each in value] if isinstance(value, list | tuple) else [_word(value)]


def _word(value: Any) -> str:
  if isinstance(value, float):
    return np.format_float_positional(value, trim="0")
  return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _stored_word(word: str) -> str:
  return word.replace("-", "m").replace(".", "p") if _NUMBER.fullmatch(word) else word


def _typed_word(word: str) -> str:
  return word.replace("m", "-").replace("p", ".") if _STORED_NUMBER.fullmatch(word) else word


# The packages that register their environments when they are imported, and how their ids look.
_PACKAGES = {
  "minigrid": re.compile(r"(MiniGrid|BabyAI)-.*"),
  "ale_py": re.compile(r"ALE[/_].*|\w+NoFrameskip(-v\d)?"),
}


def make(env_id: str, options: Mapping[str, Any]) -> Any:
  """Returns a new environment that renders to arrays."""
  if not env_id:
    raise ValueError("name the environment, as in gym:CliffWalking-v1, or set `env_id`")
  gymnasium = _gymnasium()
  is_known = ":" in env_id or env_id in _ids(env_id)
  try:
    with warnings.catch_warnings(action="ignore"):  # What they say of a bad id, the error says.
      env = gymnasium.make(env_id, render_mode="rgb_array", disable_env_checker=True, **options)
  except Exception as error:  # A bad option may fail anywhere in the environment's own code.
    cause = str(error) if isinstance(error, gymnasium.error.Error) else repr(error)
    advice = "" if is_known else " For another package's, write gym:package:ID."
    raise ValueError(f"Gymnasium cannot make {env_id}: {cause}{advice}") from error
  if "rgb_array" not in env.metadata.get("render_modes", ()):
    raise ValueError(f"{env_id} has no rgb_array rendering")
  return with_quick_resets(env)


def find_stored_name(name: str) -> tuple[str, dict[str, Any]] | None:
  """Returns the id and the options that a task's stored name stands for, if it is such a name."""
  if not re.fullmatch(rf"{PREFIX}-[\w-]+", name):
    return None
  start, _, options = name.partition("--")
  for env_id in _ids(start.removeprefix(f"{PREFIX}-")):
    if stored_name(env_id, {}) == start:
      return env_id, parse_stored_options(options)
  return None


def _ids(wanted: str) -> Iterator[str]:
  """Yields the registered ids, with and without their versions, and then those of each package."""
  gymnasium = _gymnasium()
  yield from _registered(gymnasium)
  for package, pattern in sorted(_PACKAGES.items(), key=lambda x: not x[1].fullmatch(wanted)):
    if importlib.util.find_spec(package):
      importlib.import_module(package)
      yield from _registered(gymnasium)
    elif pattern.fullmatch(wanted):
      raise ValueError(f"{wanted} needs its package: pip install {package.replace('_', '-')}")


def _registered(gymnasium: Any) -> list[str]:
  return [x for env_id in gymnasium.registry for x in (env_id, re.sub(r"-v\d+$", "", env_id))]


def _gymnasium() -> Any:
  os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
  if not importlib.util.find_spec("gymnasium"):
    raise ValueError("this task needs Gymnasium: pip install 'mvot-jax[gymnasium]'")
  return importlib.import_module("gymnasium")


def with_quick_resets(env: Any) -> Any:
  """Returns an Atari game with no chance in it as a `SavedStart`, and anything else as it is."""
  settings = env.spec.kwargs
  is_firm = (
    settings.get("repeat_action_probability") == 0 and type(settings.get("frameskip")) is int
  )
  has_other_state = env.spec.max_episode_steps or not is_unaltered(env)  # In a wrapper.
  if is_firm and hasattr(env.unwrapped, "clone_state") and not has_other_state:
    return SavedStart(env)
  return env


class SavedStart:
  """A game that starts alike from every seed, so that a reset can restore one saved state."""

  def __init__(self, env: Any):
    self.env, self._first = env, env.reset(seed=0)
    self._first_picture = env.render()
    self._saved = env.unwrapped.clone_state(include_rng=True)
    self._has_moved = False

  def __getattr__(self, name: str) -> Any:
    return getattr(self.env, name)

  def reset(self, *, seed: int) -> Any:
    self.env.unwrapped.restore_state(self._saved)
    self._has_moved = False
    return self._first

  def step(self, action: int) -> Any:
    self._has_moved = True
    return self.env.step(action)

  def render(self) -> Any:
    """The emulator does not restore its screen, which shows the last game until the next move."""
    return self.env.render() if self._has_moved else self._first_picture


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
