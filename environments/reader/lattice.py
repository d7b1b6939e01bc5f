"""Guessing where a picture's grid lies, and cutting it into cells. The network then judges."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from mvot_jax.episode import Frame

PATCH = 24  # The network sees this many pixels along a side, round the centre of a cell.
# Ink, and faint grid lines, differ from the margin by more grey levels than these.
_INK_LEVELS, _FAINT_LEVELS = 40, 8
_LEAST_CELL_PIXELS = 5
_MOST_OBLONG = 1.25
_HARMONICS = np.arange(1, 5)
# An outer wall reaches beyond the grid by its half width, which is one of these, in cells.
_OVERHANGS = np.array([0.0, 0.04, 0.08, 0.12, 0.16])
_SIZES_PER_BOX = 5

_Box = tuple[int, int, int, int]  # Left, top, right and bottom.


class Lattice(NamedTuple):
  """A square grid of `size` cells a side, and its edges in a picture's pixels."""

  left: float
  top: float
  right: float
  bottom: float
  size: int

  @property
  def pitch(self) -> float:
    """A cell's width in pixels."""
    return (self.right - self.left) / self.size

  def middle(self, most: int) -> "Lattice":
    """Returns the part round the centre that has at most so many cells a side."""
    size, (left, top, right, bottom) = min(most, self.size), self[:4]
    width, height = (right - left) / self.size, (bottom - top) / self.size
    x, y = (edge + (self.size - size) // 2 * step for edge, step in ((left, width), (top, height)))
    return Lattice(x, y, x + size * width, y + size * height, size)


def guess_lattices(picture: Frame, sizes: Sequence[int]) -> Iterator[Lattice]:
  """Yields the likeliest grids: for each box that may hold one, the sizes at which edges repeat."""
  for left, top, right, bottom in dict.fromkeys(_boxes(picture)):
    width, height = right - left, bottom - top
    possible = np.array([n for n in sizes if n * _LEAST_CELL_PIXELS <= min(width, height)])
    if not possible.size or max(width, height) > _MOST_OBLONG * min(width, height):
      continue
    inner = picture[top:bottom, left:right].astype(np.float32)
    scores = _periodicity(inner, possible) + _periodicity(inner.swapaxes(0, 1), possible)
    for index in np.argsort(-scores.max(axis=1))[:_SIZES_PER_BOX]:
      size, overhang = int(possible[index]), _OVERHANGS[scores[index].argmax()]
      x, y = (overhang * length / (size + 2 * overhang) for length in (width, height))
      yield Lattice(left + x, top + y, right - x, bottom - y, size)


def resample(picture: Frame, lattice: Lattice, cell_pixels: int) -> Float[np.ndarray, "H H 3"]:
  """Returns the grid in [0, 1] at so many pixels a cell, with the margin that its patches need."""
  left, top, right, bottom, size = lattice
  margin = (PATCH - cell_pixels) / 2 / cell_pixels
  x, y = margin * (right - left) / size, margin * (bottom - top) / size
  box = np.array([left - x, top - y, right + x, bottom + y])
  beyond = math.ceil(max(0, *-box[:2], *(box[2:] - picture.shape[1::-1])))
  padded = Image.fromarray(np.pad(picture, [(beyond, beyond)] * 2 + [(0, 0)], "edge"))
  side = (size - 1) * cell_pixels + PATCH
  resized = padded.resize((side, side), Image.Resampling.HAMMING, tuple(box + beyond))
  return np.asarray(resized, np.float32) / 255


def cut_patches(
  pixels: Float[np.ndarray, "H H C"], cell_pixels: int
) -> Float[np.ndarray, "N P P C"]:
  """Returns the patch of each cell of a resampled grid, row by row."""
  windows = np.lib.stride_tricks.sliding_window_view(pixels, (PATCH, PATCH), axis=(0, 1))
  cells = windows[::cell_pixels, ::cell_pixels]
  return np.moveaxis(cells, 2, -1).reshape(-1, PATCH, PATCH, pixels.shape[-1])


def _boxes(picture: Frame) -> Iterator[_Box]:
  """Yields the whole picture, its faint lines, its ink, and its largest figure without ticks."""
  from scipy import ndimage

  height, width = picture.shape[:2]
  yield 0, 0, width, height
  border = np.concatenate([picture[0], picture[-1], picture[:, 0], picture[:, -1]])
  levels = np.abs(picture - np.median(border, axis=0).astype(np.int16)).max(axis=-1)
  if not (is_ink := levels > _INK_LEVELS).any():
    return
  yield _span(levels > _FAINT_LEVELS, 0.4)
  yield _span(is_ink, 0.0)
  yield _span(is_ink, 0.4)
  figures, _ = ndimage.label(is_ink)
  extents = ndimage.find_objects(figures)
  areas = [(rows.stop - rows.start) * (columns.stop - columns.start) for rows, columns in extents]
  yield _span(figures == 1 + np.argmax(areas), 0.4)


def _span(is_ink: np.ndarray, share: float) -> _Box:
  """Returns the box of the columns and rows that have over this share of the most ink in any."""
  columns, rows = (np.flatnonzero(x > share * x.max()) for x in (is_ink.sum(0), is_ink.sum(1)))
  return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1


def _periodicity(pixels: Float[np.ndarray, "H W 3"], sizes: np.ndarray) -> Float[np.ndarray, "S O"]:
  """Returns how strongly the horizontal edges repeat, for each size and each overhang.

  Cells are about symmetric, so only the cosines that are in phase with the grid count.
  """
  edges = np.abs(np.diff(pixels, axis=0)).mean(axis=(1, 2))
  cells = (sizes[:, None] + 2 * _OVERHANGS)[..., None] * np.arange(1, len(pixels)) / len(pixels)
  phases = 2 * np.pi * (cells - _OVERHANGS[:, None]).astype(np.float32)
  waves = [np.cos(phases * h) @ (edges - edges.mean()) / h**0.5 for h in _HARMONICS]
  return np.abs(waves).sum(axis=0)
