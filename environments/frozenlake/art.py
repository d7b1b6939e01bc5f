"""FrozenLake cells: patterned ice, holes, a gift, a flag at the start, and a penguin."""

import functools
import importlib.util
import os
import warnings

import numpy as np

from mvot_jax.environments.art import Canvas, headless
from mvot_jax.episode import Frame

_NAVY, _ORANGE = "#1b2340", "#ff9a1f"


@functools.cache
def tile(ground: str, facing: str | None) -> Frame:
  """Draws a cell of the lake, with the penguin on it unless `facing` is None."""
  canvas = _draw_ice()
  if draw := {"S": _draw_flag, "H": _draw_hole, "G": _draw_gift}.get(ground):
    draw(canvas)
  if facing and ground == "H":
    _draw_splash(canvas)
  elif facing:
    _draw_penguin(canvas, facing)
  return canvas.pixels()


def _draw_ice() -> Canvas:
  canvas = Canvas("#9cc3de")
  canvas.box((0.5, 0.5), (31.5, 31.5), "#dceefa")
  for x, y, length in [(3, 10, 7), (6, 12, 4), (19, 29, 9), (23, 9, 5), (3, 27, 4)]:
    canvas.line([(x, y), (x + length, y - length * 0.7)], 1.25, "white")
  canvas.line([(11, 20), (15, 17), (19, 18), (24, 14), (29, 16)], 0.75, "#a9cfe8")
  canvas.line([(15, 17), (14, 12), (17, 6)], 0.75, "#a9cfe8")
  for centre in [(5, 19), (12, 27), (28, 26), (13, 4)]:
    canvas.disc(centre, 0.8, "#b5d7ee")
  return canvas


def _draw_hole(canvas: Canvas) -> None:
  angles = np.linspace(0, 2 * np.pi, 14, endpoint=False)
  radii = np.resize([14.0, 11.5, 13.0, 11.0, 13.5], 14)
  for scale, colour in [(1.0, "white"), (0.87, "#2a7ab8"), (0.62, "#17568f")]:
    xs, ys = (16 + scale * radii * wave(angles) for wave in (np.cos, np.sin))
    canvas.polygon(list(zip(xs, ys, strict=True)), colour)
  for x, y in [(10, 13), (15, 20)]:
    canvas.line([(x, y), (x + 2, y - 1), (x + 4, y), (x + 6, y - 1)], 0.75, "#8fd0f5")


def _draw_splash(canvas: Canvas) -> None:
  canvas.disc((16, 18), 7, "#d8f1ff")
  canvas.disc((16, 19), 5, _NAVY)
  for x, lean in [(13.5, -3), (18.5, 3)]:
    canvas.line([(x, 18), (x + lean, 11)], 2, _ORANGE)
    canvas.polygon([(x + lean, 12), (x + lean - 3.5, 6.5), (x + lean + 3.5, 6.5)], _ORANGE)


def _draw_gift(canvas: Canvas) -> None:
  canvas.box((4, 13), (28, 29), "#c62f4a")
  canvas.box((2.5, 9), (29.5, 14), "#e84a64")
  for centre in [(7, 18), (11, 24), (21, 18), (25, 24)]:
    canvas.disc(centre, 1.1, "#ffd9df")
  canvas.box((14, 9), (18, 29), "#ffd23e")
  canvas.polygon([(16, 9), (9, 2.5), (8.5, 9)], "#f5b800")
  canvas.polygon([(16, 9), (23, 2.5), (23.5, 9)], "#f5b800")


def _draw_flag(canvas: Canvas) -> None:
  canvas.line([(4.5, 4), (4.5, 27)], 1.5, "#7a5230")
  canvas.polygon([(5, 3.5), (16, 7.5), (5, 12)], "#1f9d55")


def _draw_penguin(canvas: Canvas, facing: str) -> None:
  lean = {"left": -1, "right": 1}.get(facing, 0)
  for x in (12.5, 19.5):
    canvas.disc((x + 1.5 * lean, 27.5), 2.2, _ORANGE)
  canvas.disc((16, 20), 7.5, _NAVY)
  canvas.disc((16, 10.5), 5.5, _NAVY)
  if facing != "up":
    canvas.disc((16 + 3 * lean, 21), 4.8 - 0.6 * abs(lean), "white")
    for x in [16 + 2.3 * lean] if lean else [13.7, 18.3]:
      canvas.disc((x, 9.3), 1.3, "white")
    tip = (16 + 9.5 * lean, 12) if lean else (16, 14)
    base = [(16 + 4 * lean, 10), (16 + 4 * lean, 13.5)] if lean else [(14, 11), (18, 11)]
    canvas.polygon([*base, tip], _ORANGE)
  canvas.line([(10.5, 15.3), (21.5, 15.3)], 2, "#e0241c")


_ACTIONS = ("left", "down", "right", "up")
_REDRAWN_IN = (1, 4)
_INSTALL = "pip install 'mvot-jax[gymnasium]'"


def has_gymnasium() -> bool:
  return all(map(importlib.util.find_spec, ("gymnasium", "pygame")))


@functools.cache
def gymnasium_tile(ground: str, facing: str | None) -> Frame:
  """Draws a cell as the installed Gymnasium does. None of its art is stored here."""
  # The lake has two cells, with the walker on this one or on the other.
  lake = _lake_class()("rgb_array", [f"{ground}S"], is_slippery=False)
  lake.s, lake.lastaction = (0, _ACTIONS.index(facing)) if facing else (1, None)
  with headless():
    image = lake.render()
  lake.close()
  return image[:, : len(image)].copy()


@functools.cache
def _lake_class() -> type:
  os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
  if not has_gymnasium():
    raise ValueError(f"Gymnasium's art needs Gymnasium and pygame: {_INSTALL}")
  import gymnasium
  from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv

  if tuple(map(int, gymnasium.__version__.split(".")[:2])) >= _REDRAWN_IN:
    warnings.warn(
      f"Gymnasium {gymnasium.__version__} does not draw VSP's art; for that, {_INSTALL}",
      stacklevel=1,
    )
  return FrozenLakeEnv


TILES = {"drawn": tile, "gymnasium": gymnasium_tile}
