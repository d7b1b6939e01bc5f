"""Sokoban's cells: walls, floor, targets, crates and the keeper."""

import functools

import numpy as np

from mvot_jax.environments.art import Canvas, TileReader, mosaic
from mvot_jax.environments.sokoban.rules import Kind, Level
from mvot_jax.episode import Frame

WITH_KEEPER = (Kind.KEEPER, Kind.KEEPER_ON_TARGET)
_FLOOR, _TARGET = "#efe9dc", "#f08a80"


@functools.cache
def tile(kind: Kind) -> Frame:
  """Draws a cell."""
  if kind == Kind.WALL:
    canvas = Canvas("#2b3040")
    for left, top, right in ((1, 1, 15), (17, 1, 31), (0, 17, 7), (9, 17, 23), (25, 17, 32)):
      canvas.box((left, top), (right, top + 14), "#4a5268")
    return canvas.pixels()
  canvas = Canvas("#d9d2c2")
  is_target = kind in (Kind.TARGET, Kind.CRATE_ON_TARGET, Kind.KEEPER_ON_TARGET)
  canvas.box((0.5, 0.5), (31.5, 31.5), _TARGET if is_target else _FLOOR)
  if kind == Kind.TARGET:
    canvas.disc((16, 16), 6, "#c8281e")
  elif kind in WITH_KEEPER:
    canvas.polygon([(7, 29), (10, 15), (22, 15), (25, 29)], "#1646c8")
    canvas.disc((16, 9), 6, "#1646c8")
  elif kind != Kind.FLOOR:
    dark, light = ("#1d6b34", "#4cb868") if is_target else ("#7a4a14", "#d99a3c")
    canvas.box((3, 3), (29, 29), dark)
    canvas.box((5.5, 5.5), (26.5, 26.5), light)
    canvas.line([(5, 5), (27, 27)], 2.5, dark)
    canvas.line([(5, 27), (27, 5)], 2.5, dark)
  return canvas.pixels()


def render(level: Level) -> Frame:
  """Draws a level."""
  return mosaic([tile(Kind(kind)) for kind in level.board().ravel().tolist()], level.size)


def read_level(image: Frame, sizes: list[int]) -> Level | None:
  """Returns the level in an image, or None if that is in other art. Raises if it is no level."""
  size, kinds = READER.read_grid(image, sizes) or (0, {})
  if not size or len(kinds) < size**2:
    return None
  return Level.from_board(np.reshape(list(kinds.values()), (size, size)))


READER = TileReader(Kind, tile)
