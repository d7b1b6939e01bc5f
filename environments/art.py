"""Drawing tools for the built-in games: cells, search marks, and a reader of an image's cells."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar
from unittest import mock

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageDraw, ImageFont

from mvot_jax.environments import grid
from mvot_jax.episode import Cell, Frame

CELL_PIXELS = 32
_OVERSAMPLING = 4  # Pillow does not smooth edges, so draw large and shrink.

Point = tuple[float, float]


class Canvas:
  """One cell to draw shapes on, in coordinates (x, y) from 0 to 32."""

  def __init__(self, background: str | Frame):
    """Starts from a background, which is a colour or the image of a cell of any size."""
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
  """Joins tiles, which are given row by row, into the image of a square grid."""
  side = len(tiles[0])
  blocks = np.concatenate(tiles).reshape(size, size, side, side * 3)
  return blocks.swapaxes(1, 2).reshape(size * side, size * side, 3)


_Kind = TypeVar("_Kind")

_PIXELS = 16  # Cells are compared at this size.
_MAX_ERROR = 20  # In RMS grey levels. A tile with a different mark has a larger error.
_CACHED_CELLS = 4096


class TileReader(Generic[_Kind]):
  """A nearest-neighbour classifier that matches an image's cells to known tiles."""

  def __init__(self, kinds: Iterable[_Kind], draw: Callable[[_Kind], Frame]):
    self._kinds, self._draw = list(kinds), draw
    self._kind_of = functools.lru_cache(_CACHED_CELLS)(self._nearest_kind)

  def read(self, image: Frame, size: int) -> dict[Cell, _Kind]:
    """Returns the kind of each cell, row by row, and leaves out cells that match no tile."""
    kinds = (self._kind_of(cell.tobytes()) for cell in cut_cells(image, size))
    found = zip(grid.cells(size), kinds, strict=True)
    return {cell: kind for cell, kind in found if kind is not None}

  def read_grid(self, image: Frame, sizes: Sequence[int]) -> tuple[int, dict[Cell, _Kind]] | None:
    """Returns the grid size at which the largest share of cells match a tile, and those cells.

    Returns None if at most half of the cells match, which means that the image is in other art.
    """
    fits = {}
    for size in sorted(sizes, key=lambda size: len(image) % size > 0):
      fits[size] = self.read(image, size)
      if len(fits[size]) == size**2:
        break
    size = max(fits, key=lambda size: len(fits[size]) / size**2)
    return (size, fits[size]) if 2 * len(fits[size]) > size**2 else None

  @functools.cached_property
  def _tiles(self) -> np.ndarray:
    return np.array([cut_cells(self._draw(kind), 1).ravel() for kind in self._kinds], np.float32)

  def _nearest_kind(self, pixels: bytes) -> _Kind | None:
    """Returns the kind of the most similar tile, or None if no tile is close enough."""
    errors = np.mean(np.square(self._tiles - np.frombuffer(pixels, np.uint8)), axis=1)
    return self._kinds[errors.argmin()] if errors.min() < _MAX_ERROR**2 else None


def cut_cells(image: Frame, size: int) -> UInt8[np.ndarray, "N P P 3"]:
  """Returns the cells row by row, each scaled to 16 pixels a side."""
  small = to_reading_scale(image, size)
  return small.reshape(size, _PIXELS, size, -1).swapaxes(1, 2).reshape(-1, _PIXELS, _PIXELS, 3)


def to_reading_scale(image: Frame, size: int) -> Frame:
  """Returns the image of a grid with 16 pixels to a cell's side, at which cells are compared."""
  side = size * _PIXELS
  if image.shape[:2] == (side, side):
    return image
  return np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.BOX))


def only_cell(name: str, found: Sequence[Cell]) -> Cell:
  """Returns the only cell in `found`, or raises ValueError if there is not exactly one."""
  if len(found) != 1:
    raise ValueError(f"the picture shows {len(found)} {name}s, not one")
  return found[0]


def check_first_state(odd_cells: Sequence[Cell]) -> None:
  """Raises ValueError if there are any `odd_cells`, the cells that no first frame can have."""
  if odd_cells:
    raise ValueError(f"the picture is no first state: see cell {list(odd_cells[0])}")


FRONT, WALKED = "front", "walked"
_GLOW, _GLOW_SHARE = np.array([255, 190, 20]), 0.45
_BLUE, _RED, _CYAN, _GREEN = "#1646c8", "#e0241c", "#38c8ff", "#5ce05c"
_HEAD: list[Point] = [(21, 8), (29.5, 16), (21, 24)]
# A white outline that separates the arrow's head from the agent.
_RIM: list[Point] = [(19, 4), (30, 14), (30, 18), (19, 28)]
_ARROW: list[Point] = [(7, 13.5), (18, 13.5), (18, 8), (28, 16), (18, 24), (18, 18.5), (7, 18.5)]
_SQUARE: list[Point] = [(7, 7), (25, 7), (25, 25), (7, 25)]


def with_arrow(tile: Frame, move: str | None, shade: str, has_agent: bool) -> Frame:
  """Draws a search's arrow on a tile, or only the arrow's head where the agent stands."""
  canvas = Canvas(_shaded(tile, shade))
  if move and has_agent:
    canvas.polygon(turned(_RIM, move), "white")
  if move:
    shape = _HEAD if has_agent else _ARROW
    canvas.polygon(turned(shape, move), _RED if shade == WALKED else _BLUE)
  return canvas.pixels()


def with_two_marks(tile: Frame, actions: Sequence[str | None], shade: str) -> Frame:
  """Draws two actions in opposite corners of a tile: an arrow for a move, or else a square."""
  canvas = Canvas(_shaded(tile, shade))
  for action, colour, corner in zip(actions, (_CYAN, _GREEN), (-1, 13), strict=True):
    if action:
      shape = turned(_ARROW, action) if action in ("up", "down", "left", "right") else _SQUARE
      canvas.polygon([(corner + 0.62 * x, corner + 0.62 * y) for x, y in shape], colour)
  return canvas.pixels()


def _shaded(tile: Frame, shade: str) -> Frame:
  """Returns a tile, with a glow if it is on the frontier of the search."""
  share = _GLOW_SHARE if shade == FRONT else 0.0
  return np.rint((1 - share) * tile + share * _GLOW).astype(np.uint8)


def headless() -> Any:
  """Returns a context in which pygame needs no screen or sound card, and sets no signal handler."""
  drivers = {"SDL_AUDIODRIVER": "dummy", "SDL_VIDEODRIVER": "dummy"}
  return mock.patch.dict(os.environ, drivers, SDL_NO_SIGNAL_HANDLERS="1")
