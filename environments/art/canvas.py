"""Drawing one cell, and tiling cells into a frame."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mvot_jax.environments.protocol import Frame

CELL_PIXELS = 32
_OVERSAMPLING = 4  # Pillow does not smooth edges, so draw large and shrink.

Point = tuple[float, float]


class Canvas:
  """One cell, in coordinates (x, y) from 0 to 32."""

  def __init__(self, background: str | Frame):
    """The background is a colour, or a cell of any size to draw on."""
    if isinstance(background, str):
      self._image = Image.new("RGB", (CELL_PIXELS * _OVERSAMPLING,) * 2, background)
    else:
      self._image = Image.fromarray(background.repeat(_OVERSAMPLING, 0).repeat(_OVERSAMPLING, 1))
    self._draw, self._scale = ImageDraw.Draw(self._image), self._image.width / CELL_PIXELS

  def box(self, corner: Point, opposite: Point, colour: str) -> None:
    xs, ys = (sorted(axis) for axis in zip(*self._scaled([corner, opposite]), strict=True))
    self._draw.rectangle((xs[0], ys[0], xs[1] - 1, ys[1] - 1), colour)

  def disc(self, centre: Point, radius: float, colour: str) -> None:
    x, y = centre
    self._draw.ellipse(self._scaled([(x - radius, y - radius), (x + radius, y + radius)]), colour)

  def polygon(self, points: Sequence[Point], colour: str) -> None:
    self._draw.polygon(self._scaled(points), colour)

  def line(self, points: Sequence[Point], width: float, colour: str) -> None:
    self._draw.line(self._scaled(points), colour, round(width * self._scale), joint="curve")

  def text(self, centre: Point, text: str, height: int, colour: str) -> None:
    font = ImageFont.load_default(height * self._scale)
    self._draw.text(self._scaled([centre])[0], text, colour, font, anchor="mm")

  def pixels(self) -> Frame:
    return np.asarray(self._image.reduce(_OVERSAMPLING))

  def _scaled(self, points: Sequence[Point]) -> list[Point]:
    return [(x * self._scale, y * self._scale) for x, y in points]


def turned(points: Sequence[Point], direction: str) -> list[Point]:
  """Turns a shape that points right about the cell's centre."""
  for _ in range(["right", "down", "left", "up"].index(direction)):
    points = [(CELL_PIXELS - y, x) for x, y in points]
  return list(points)


def mosaic(tiles: Sequence[Frame], size: int) -> Frame:
  """Lays out tiles row by row."""
  side = len(tiles[0])
  blocks = np.concatenate(tiles).reshape(size, size, side, side * 3)
  return blocks.swapaxes(1, 2).reshape(size * side, size * side, 3)
