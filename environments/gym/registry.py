"""Finding and making an environment. A stored name can only select one that is registered."""

import importlib
import importlib.util
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from mvot_jax.environments.gym import atari, names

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
  return atari.with_quick_resets(env)


def find(name: str) -> tuple[str, dict[str, Any]] | None:
  """Returns the id and the options that a task's stored name stands for, if it is such a name."""
  if not re.fullmatch(rf"{names.PREFIX}-[\w-]+", name):
    return None
  start, _, options = name.partition("--")
  for env_id in _ids(start.removeprefix(f"{names.PREFIX}-")):
    if names.stored(env_id, {}) == start:
      return env_id, names.read_stored(options)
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
