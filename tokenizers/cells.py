"""Cutting a picture into the cells that tile it."""

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from mvot_jax.episode import Frame, Size, sides

FEATURE_PIXELS = 16  # Cells are compared at this size, which averages out JPEG noise.
_CONTENT_LEVELS, _PLAIN_LEVELS = 64, 10  # How far from the margin's colour each may be.
_JPEG_BLOCK = 16  # JPEG rings for up to this many pixels around the content.
_SQUARE_TOLERANCE = 0.04


def trim_margin(frame: Frame) -> Frame:
  """Crops a plot of a square grid to the grid. Cells tile a square picture already."""
  return frame if _is_square(frame) else without_margin(frame)


def without_margin(frame: Frame) -> Frame:
  """Returns the square inside a margin of one plain colour, or the whole picture if none is."""
  offsets = np.abs(frame.astype(np.int16) - frame[0, 0]).max(axis=-1)
  rows, cols = (np.flatnonzero((offsets > _CONTENT_LEVELS).any(axis=axis)) for axis in (1, 0))
  if not rows.size:
    return frame
  top, left = (max(0, lines[0] - _JPEG_BLOCK) for lines in (rows, cols))
  offsets[top : rows[-1] + _JPEG_BLOCK, left : cols[-1] + _JPEG_BLOCK] = 0
  inner = frame[rows[0] : rows[-1] + 1, cols[0] : cols[-1] + 1]
  return inner if _is_square(inner) and offsets.max() <= _PLAIN_LEVELS else frame


def _is_square(frame: Frame) -> bool:
  return abs(frame.shape[0] / frame.shape[1] - 1) <= _SQUARE_TOLERANCE


def cut(frame: Frame, size: Size, pixels: Size) -> UInt8[np.ndarray, "N P Q 3"]:
  """Returns the cells of a grid, row by row, each scaled to `pixels`."""
  (rows, columns), (height, width) = sides(size), sides(pixels)
  if frame.shape[:2] != (shape := (rows * height, columns * width)):
    frame = np.asarray(Image.fromarray(frame).resize(shape[::-1], Image.Resampling.BOX))
  return frame.reshape(rows, height, columns, -1).swapaxes(1, 2).reshape(-1, height, width, 3)


def features(frame: Frame, size: Size) -> Float[np.ndarray, "N D"]:
  """Returns each cell as a vector in [-1, 1]."""
  return to_float(cut(frame, size, FEATURE_PIXELS)).reshape(-1, 3 * FEATURE_PIXELS**2)


def tile_features(tiles: UInt8[np.ndarray, "N P Q 3"]) -> Float[np.ndarray, "N D"]:
  """Returns the vector of each picture of one cell."""
  return np.concatenate([features(tile, 1) for tile in tiles])


def to_float(pixels: UInt8[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
  return pixels.astype(np.float32) / 127.5 - 1


def to_uint8(pixels: Float[np.ndarray, "..."]) -> UInt8[np.ndarray, "..."]:
  return np.clip(np.rint((pixels + 1) * 127.5), 0, 255).astype(np.uint8)
