"""Naming, finding and making an environment. A stored name can only select a registered one.

```text
typed:   gym:FrozenLake-v1:is_slippery=false:desc=SFF/FHG
stored:  gym-FrozenLake-v1--desc-SFF-FHG--is_slippery-false
```

Neither form has a comma, a space or a character that a shell reads. The stored one is also a
folder's name. It can spell only numbers and plain words, and so no path and no module to import.
"""

import importlib
import importlib.util
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mvot_jax.environments.gym import traits

PREFIX = "gym"
_CONSTANTS = {"true": True, "false": False, "none": None}
_NUMBER = re.compile(r"-?\d{1,18}(\.\d{1,18})?")
_STORED_NUMBER = re.compile(r"m?\d+(p\d+)?")  # With m for minus, and p for the point.
_LONGEST_NAME = 200


def read_typed(text: str) -> tuple[str, dict[str, Any]]:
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


def typed(env_id: str, options: Mapping[str, Any]) -> str:
  """Returns what a user types as the task."""
  items = (f"{option}={'/'.join(_words(value))}" for option, value in options.items())
  return ":".join([PREFIX, env_id, *items])


def stored(env_id: str, options: Mapping[str, Any]) -> str:
  """Returns the name that models and datasets remember."""
  name = f"{PREFIX}-" + re.sub(r"[^\w-]", "_", env_id.rpartition(":")[2])
  for option, value in sorted(options.items()):
    item = "-".join([option, *map(_stored_word, _words(value))])
    name += f"--{item}"
    if not re.fullmatch(r"\w+(-\w+)+", item) or _words(read_stored(item)[option]) != _words(value):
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


def read_stored(text: str) -> dict[str, Any]:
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


def find(name: str) -> tuple[str, dict[str, Any]] | None:
  """Returns the id and the options that a task's stored name stands for, if it is such a name."""
  if not re.fullmatch(rf"{PREFIX}-[\w-]+", name):
    return None
  start, _, options = name.partition("--")
  for env_id in _ids(start.removeprefix(f"{PREFIX}-")):
    if stored(env_id, {}) == start:
      return env_id, read_stored(options)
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
  has_other_state = env.spec.max_episode_steps or not traits.is_unaltered(env)  # In a wrapper.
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
