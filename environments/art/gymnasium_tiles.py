"""FrozenLake cells as the installed Gymnasium draws them. None of its art is stored here."""

import functools
import importlib.util
import os
import warnings
from typing import Any
from unittest import mock

from mvot_jax.environments.protocol import Frame

_ACTIONS = ("left", "down", "right", "up")
_REDRAWN_IN = (1, 4)
_INSTALL = "pip install 'mvot-jax[gymnasium]'"


def is_installed() -> bool:
  return all(map(importlib.util.find_spec, ("gymnasium", "pygame")))


def headless() -> Any:
  """Or pygame, as it starts, would look for a screen and a sound card, and swallow SIGTERM."""
  drivers = {"SDL_AUDIODRIVER": "dummy", "SDL_VIDEODRIVER": "dummy"}
  return mock.patch.dict(os.environ, drivers, SDL_NO_SIGNAL_HANDLERS="1")


@functools.cache
def tile(ground: str, facing: str | None) -> Frame:
  """Draws a lake of two cells, with the walker on this one or on the other, and cuts it out."""
  lake = _lake_class()("rgb_array", [f"{ground}S"], is_slippery=False)
  lake.s, lake.lastaction = (0, _ACTIONS.index(facing)) if facing else (1, None)
  with headless():
    picture = lake.render()
  lake.close()
  return picture[:, : len(picture)].copy()


@functools.cache
def _lake_class() -> type:
  os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
  if not is_installed():
    raise ValueError(f"Gymnasium's art needs Gymnasium and pygame: {_INSTALL}")
  import gymnasium
  from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv

  if tuple(map(int, gymnasium.__version__.split(".")[:2])) >= _REDRAWN_IN:
    warnings.warn(
      f"Gymnasium {gymnasium.__version__} does not draw VSP's art; for that, {_INSTALL}",
      stacklevel=1,
    )
  return FrozenLakeEnv
