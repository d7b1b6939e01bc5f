"""Naming and making a Gymnasium environment, and what we know of it that Gymnasium does not say.

```text
typed:   gym:FrozenLake-v1:is_slippery=false:desc=SFF/FHG
stored:  gym-FrozenLake-v1--desc-SFF-FHG--is_slippery-false
```

Neither form has a comma, a space or a character that a shell reads. The stored one is also a
folder's name. It holds only numbers and plain words, so it cannot name a path or a module.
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
_STORED_NUMBER = re.compile(r"m?\d+(p\d+)?")  # m stands for a minus sign, and p for the point.
_MAX_NAME_LENGTH = 200
# The packages that register their environments when they are imported, and how their ids look.
_PACKAGES = {
  "minigrid": re.compile(r"(MiniGrid|BabyAI)-.*"),
  "ale_py": re.compile(r"ALE[/_].*|\w+NoFrameskip(-v\d)?"),
}
# The options that make the moves random, each with the value that turns it off.
DETERMINISTIC_OPTIONS = {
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
_PURE_RENDERERS = ("minigrid.", "gymnasium.envs.classic_control.", "ale_py.")
_USUAL_WRAPPERS = ("TimeLimit", "OrderEnforcing", "SavedStart")
_GRID_ATTRIBUTES = (("nrow", "ncol"), ("height", "width"))
_DEFAULT_CELLS = 8
# A grid whose cells would be more elongated than this is not the frame's grid.
_MAX_CELL_ASPECT = 2


def make(env_id: str, options: Mapping[str, Any]) -> Any:
  """Returns a new environment that renders to arrays."""
  if not env_id:
    raise ValueError("name the environment, as in gym:CliffWalking-v1, or set `env_id`")
  gymnasium = _import_gymnasium()
  is_known = ":" in env_id or env_id in _known_ids(env_id)
  try:
    # The error already says what Gymnasium's warning about a bad id says.
    with warnings.catch_warnings(action="ignore"):
      env = gymnasium.make(env_id, render_mode="rgb_array", disable_env_checker=True, **options)
  except Exception as error:  # A bad option may fail anywhere in the environment's own code.
    cause = str(error) if isinstance(error, gymnasium.error.Error) else repr(error)
    advice = "" if is_known else " For another package's, write gym:package:ID."
    raise ValueError(f"Gymnasium cannot make {env_id}: {cause}{advice}") from error
  if "rgb_array" not in env.metadata.get("render_modes", ()):
    raise ValueError(f"{env_id} has no rgb_array rendering")
  return _with_quick_resets(env)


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
    values = [_parse_value(word) for word in value.split("/")]
    options[option] = values if len(values) > 1 else values[0]
  return env_id, options


def typed_name(env_id: str, options: Mapping[str, Any]) -> str:
  """Returns what a user types as the task."""
  items = (f"{option}={'/'.join(_format_values(value))}" for option, value in options.items())
  return ":".join([PREFIX, env_id, *items])


def stored_name(env_id: str, options: Mapping[str, Any]) -> str:
  """Returns the name that models and datasets remember."""
  name = f"{PREFIX}-" + re.sub(r"[^\w-]", "_", env_id.rpartition(":")[2])
  for option, value in sorted(options.items()):
    words = _format_values(value)
    item = "-".join([option, *map(_stored_word, words)])
    name += f"--{item}"
    is_plain = re.fullmatch(r"\w+(-\w+)+", item)
    if not is_plain or _format_values(parse_stored_options(item)[option]) != words:
      raise ValueError(
        f"the option {option} must be true, false, none, a number, a plain word, or a list of them "
        "such as SFF/FHG; for any other, derive a class from GymSimulator and set its `options`"
      )
  if len(name) > _MAX_NAME_LENGTH:
    raise ValueError(
      f"a task's name has at most {_MAX_NAME_LENGTH} characters; for so many options, derive a "
      "class from GymSimulator and set its `options`"
    )
  return name


def parse_stored_options(text: str) -> dict[str, Any]:
  """Returns the options in a stored name, from what follows the id and its two hyphens."""
  options = {}
  for item in filter(None, text.split("--")):
    option, *words = item.split("-")
    values = [_parse_value(_typed_word(word)) for word in words]
    options[option] = values[0] if len(values) == 1 else values
  return options


def find_stored_name(name: str) -> tuple[str, dict[str, Any]] | None:
  """Returns the id and options in a task's stored name, or None if it names no registered id."""
  if not re.fullmatch(rf"{PREFIX}-[\w-]+", name):
    return None
  start, _, options = name.partition("--")
  for env_id in _known_ids(start.removeprefix(f"{PREFIX}-")):
    if stored_name(env_id, {}) == start:
      return env_id, parse_stored_options(options)
  return None


def _parse_value(word: str) -> Any:
  if word.lower() in _CONSTANTS:
    return _CONSTANTS[word.lower()]
  if _NUMBER.fullmatch(word):
    return float(word) if "." in word else int(word)
  return word


def _format_values(value: Any) -> list[str]:
  return (
    [_format_value(each) for each in value]
    if isinstance(value, list | tuple)
    else [_format_value(value)]
  )


def _format_value(value: Any) -> str:
  if isinstance(value, float):
    return np.format_float_positional(value, trim="0")
  return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _stored_word(word: str) -> str:
  """Returns a value as a stored name spells it, with letters for a number's sign and point."""
  return word.replace("-", "m").replace(".", "p") if _NUMBER.fullmatch(word) else word


def _typed_word(word: str) -> str:
  """Returns a value of a stored name as a user types it."""
  return word.replace("m", "-").replace("p", ".") if _STORED_NUMBER.fullmatch(word) else word


def _known_ids(wanted: str) -> Iterator[str]:
  """Yields the registered ids, with and without versions, importing each known package in turn."""
  gymnasium = _import_gymnasium()
  yield from _registered_ids(gymnasium)
  for package, pattern in sorted(_PACKAGES.items(), key=lambda x: not x[1].fullmatch(wanted)):
    if importlib.util.find_spec(package):
      importlib.import_module(package)
      yield from _registered_ids(gymnasium)
    elif pattern.fullmatch(wanted):
      raise ValueError(f"{wanted} needs its package: pip install {package.replace('_', '-')}")


def _registered_ids(gymnasium: Any) -> list[str]:
  return [x for env_id in gymnasium.registry for x in (env_id, re.sub(r"-v\d+$", "", env_id))]


def _import_gymnasium() -> Any:
  os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
  if not importlib.util.find_spec("gymnasium"):
    raise ValueError("this task needs Gymnasium: pip install 'mvot-jax[gymnasium]'")
  return importlib.import_module("gymnasium")


def _with_quick_resets(env: Any) -> Any:
  """Returns a deterministic Atari game as a `SavedStart`, and any other environment as it is."""
  settings = env.spec.kwargs
  is_deterministic = (
    settings.get("repeat_action_probability") == 0 and type(settings.get("frameskip")) is int
  )
  has_wrapper_state = env.spec.max_episode_steps or not has_only_usual_wrappers(env)
  if is_deterministic and hasattr(env.unwrapped, "clone_state") and not has_wrapper_state:
    return SavedStart(env)
  return env


class SavedStart:
  """A wrapper for a game that starts alike from every seed, whose reset restores a saved state."""

  def __init__(self, env: Any):
    self.env = env
    self._first_reset = env.reset(seed=0)
    self._first_frame = env.render()
    self._saved = env.unwrapped.clone_state(include_rng=True)
    self._has_moved = False

  def __getattr__(self, name: str) -> Any:
    return getattr(self.env, name)

  def reset(self, *, seed: int) -> Any:
    """Restores the saved start, whatever the seed."""
    self.env.unwrapped.restore_state(self._saved)
    self._has_moved = False
    return self._first_reset

  def step(self, action: int) -> Any:
    """Takes one action."""
    self._has_moved = True
    return self.env.step(action)

  def render(self) -> Any:
    """Returns the screen. Before a move it is a saved frame, as `restore_state` restores none."""
    return self.env.render() if self._has_moved else self._first_frame


def action_names(env: Any) -> Sequence[str]:
  """Returns a name for each action, since Gymnasium only numbers them."""
  base = env.unwrapped
  count = env.action_space.n
  names: Sequence[str] = next(
    (names for start, names in _ACTION_NAMES.items() if env.spec.name.startswith(start)), ()
  )
  if hasattr(base, "get_action_meanings"):
    names = [name.lower() for name in base.get_action_meanings()]
  elif hasattr(getattr(base, "actions", None), "__members__"):
    names = [name.lower() for name in base.actions.__members__][:count]
  return names if len(set(names)) == count else [f"action {n}" for n in range(count)]


def wrapper_chain(env: Any) -> list[Any]:
  """Returns an environment's wrappers from the outside in, and last the environment itself."""
  return [env] if env is env.unwrapped else [env, *wrapper_chain(env.env)]


def has_only_usual_wrappers(env: Any) -> bool:
  """Returns whether an environment has only wrappers that change neither its moves nor frames."""
  return all(type(wrapper).__name__ in _USUAL_WRAPPERS for wrapper in wrapper_chain(env)[:-1])


def is_drawn_from_observation(env: Any) -> bool:
  """Returns whether an environment's observation and its last move decide its frame."""
  return _module_name(env) in _TOY_TEXT and has_only_usual_wrappers(env)


def is_known_to_be_gridless(env: Any) -> bool:
  """Returns whether an environment is of a family whose frames show no cells."""
  return _module_name(env).startswith(_GRIDLESS)


def renders_without_side_effects(env: Any) -> bool:
  """Returns whether rendering is known to change no state. Taxi's rendering turns the cab."""
  return _module_name(env).startswith(_PURE_RENDERERS) and has_only_usual_wrappers(env)


def is_minigrid(env: Any) -> bool:
  """Returns whether an environment derives from `MiniGridEnv`."""
  return any(kind.__name__ == "MiniGridEnv" for kind in type(env.unwrapped).__mro__)


def is_builtin_minigrid(env: Any) -> bool:
  """Returns whether an environment comes with MiniGrid, so that no object appears mid-episode."""
  return _module_name(env).startswith("minigrid.") and has_only_usual_wrappers(env)


def reported_grid(env: Any, frame: Frame) -> Size | None:
  """Returns the frame's rows and columns of cells, or None if no attribute gives them."""
  base = env.unwrapped
  height, width = frame.shape[:2]
  candidates: list[Any]
  if is_minigrid(env):  # It may show only what the agent sees.
    candidates = [(height // base.tile_size, width // base.tile_size)]
  else:
    candidates = [*_grid_attributes(base), getattr(getattr(base, "desc", None), "shape", ())]
    candidates += [(getattr(base, name, 0),) * 2 for name in ("size", "grid_size")]
  for rows, columns in filter(_is_grid, candidates):
    aspect = (height / rows) / (width / columns)
    if 1 / _MAX_CELL_ASPECT <= aspect <= _MAX_CELL_ASPECT or not (height % rows or width % columns):
      return grid.read_shape((rows, columns))
  return None


def even_grid(frame: Frame) -> Size:
  """Returns a grid of cells that are about square, for a frame that shows none."""
  longest = max(frame.shape[:2])
  return grid.read_shape([max(1, round(_DEFAULT_CELLS * n / longest)) for n in frame.shape[:2]])


def original_grid(env: Any, frame: Frame) -> Size:
  """Returns the grid that runs and models from before version 0.3 used for this environment."""
  candidates = next(filter(_is_grid, _grid_attributes(env.unwrapped)), None)
  return grid.read_shape(candidates) if candidates else even_grid(frame)


def minigrid_objects(env: Any) -> dict[tuple[int, ...], Any]:
  """Returns a MiniGrid's objects by their codes, with those in boxes and each state of a door."""
  things = [thing for thing in env.unwrapped.grid.grid if thing]
  things += [thing.contains for thing in things if thing.contains]
  for door in [thing for thing in things if thing.type == "door"]:
    for is_open, is_locked in [(True, False), (False, False), (False, True)]:
      other = copy.copy(door)
      other.is_open, other.is_locked = is_open, is_locked
      things.append(other)
  return {thing.encode(): copy.copy(thing) for thing in things}


def minigrid_cells(env: Any, objects: Iterable[Any]) -> Iterator[Frame]:
  """Yields every way in which MiniGrid may draw these objects, and an empty cell.

  Random moves seldom bring the agent onto, say, an open purple door.
  """
  base = env.unwrapped
  for thing in [None, *objects]:
    variants: list[tuple[int | None, bool]] = [(None, False), (None, base.highlight)]
    if base.agent_pov:  # The agent faces up, and stands on what it carries.
      if thing is None or thing.can_pickup():
        variants.append((3, base.highlight))
    elif thing is None or thing.can_overlap():
      variants += [(direction, base.highlight) for direction in range(4)]
    for direction, is_lit in variants:
      yield base.grid.render_tile(thing, direction, is_lit, base.tile_size).astype(np.uint8)


def _grid_attributes(base: Any) -> list[Any]:
  """Returns the pairs of attributes in which environments usually keep their rows and columns."""
  pairs = [tuple(getattr(base, name, 0) for name in pair) for pair in _GRID_ATTRIBUTES]
  return [getattr(base, "shape", ()), *pairs]


def _is_grid(pair: Any) -> bool:
  is_pair = isinstance(pair, Sequence) and len(pair) == 2
  return is_pair and all(isinstance(n, int) and 2 <= n <= grid.MAX_SIZE for n in pair)


def _module_name(env: Any) -> str:
  return type(env.unwrapped).__module__
