"""Operations on pixels: cutting a grid into its cells, and letterboxing an image of any shape."""

import math
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from mvot_jax.episode import Frame, Size, sides

FEATURE_PIXELS = 16  # Cells are compared at this size, which averages out JPEG noise.
_CONTENT_LEVELS = 64  # Content differs from the margin's colour by more grey levels than this.
_PLAIN_LEVELS = 10  # A plain margin varies by no more than this.
_JPEG_BLOCK = 16  # JPEG rings for up to this many pixels around the content.
_SQUARE_TOLERANCE = 0.04
_LEAST_ERROR = 1e-10  # Equal images get a PSNR of 100 dB, since JSON cannot hold infinity.

Shape = tuple[int, int]  # Height and width.


def trim_margin(frame: Frame) -> Frame:
  """Crops a plot of a square grid to the grid. A square image is returned as it is."""
  return frame if _is_square(frame) else without_margin(frame)


def without_margin(frame: Frame) -> Frame:
  """Returns the square inside a margin of one plain colour, or else the whole image."""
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


def cut_cells(frame: Frame, size: Size, pixels: Size) -> UInt8[np.ndarray, "N P Q 3"]:
  """Returns the cells of a grid, row by row, each scaled to `pixels`."""
  (rows, columns), (height, width) = sides(size), sides(pixels)
  if frame.shape[:2] != (shape := (rows * height, columns * width)):
    frame = np.asarray(Image.fromarray(frame).resize(shape[::-1], Image.Resampling.BOX))
  return frame.reshape(rows, height, columns, -1).swapaxes(1, 2).reshape(-1, height, width, 3)


def cell_features(frame: Frame, size: Size) -> Float[np.ndarray, "N D"]:
  """Returns each cell as a vector in [-1, 1]."""
  return to_float(cut_cells(frame, size, FEATURE_PIXELS)).reshape(-1, 3 * FEATURE_PIXELS**2)


def tile_features(tiles: UInt8[np.ndarray, "N P Q 3"]) -> Float[np.ndarray, "N D"]:
  """Returns the vector of each tile, which is an image of one cell."""
  return np.concatenate([cell_features(tile, 1) for tile in tiles])


def to_float(pixels: UInt8[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
  """Converts uint8 pixels to floats in [-1, 1]."""
  return pixels.astype(np.float32) / 127.5 - 1


def to_uint8(pixels: Float[np.ndarray, "..."]) -> UInt8[np.ndarray, "..."]:
  """Converts floats in [-1, 1] to uint8 pixels."""
  return np.clip(np.rint((pixels + 1) * 127.5), 0, 255).astype(np.uint8)


def median_shape(frames: Iterable[Frame], side: int, stride: int) -> Shape:
  """Returns a shape of the frames' median proportions and longer side `side`, in whole strides."""
  if side % stride or side < stride:
    raise ValueError(f"a picture's side must be a multiple of {stride} pixels; got {side}")
  ratio = float(np.median([frame.shape[0] / frame.shape[1] for frame in frames] or 1))
  short = stride * max(1, round(side / stride * min(ratio, 1 / ratio)))
  return (side, short) if ratio > 1 else (short, side)


def scale_to_fit(frame: Frame, within: Shape) -> Frame:
  """Scales an image to the largest size that fits `within`, and keeps its proportions."""
  height, width = _fitted_shape(frame.shape, within)
  return np.asarray(Image.fromarray(frame).resize((width, height)))


def white_image(shape: Shape) -> Frame:
  """Returns a white image of this height and width."""
  return np.full((*shape, 3), 255, np.uint8)


def letterbox(frame: Frame, shape: Shape) -> Frame:
  """Scales an image into the top left of `shape`, and fills the rest with white bars."""
  inner, whole = scale_to_fit(frame, shape), white_image(shape)
  whole[: inner.shape[0], : inner.shape[1]] = inner
  return whole


def without_bars(decoded: Frame, original: Frame) -> Frame:
  """Crops a letterboxed image to the part that shows `original`."""
  height, width = _fitted_shape(original.shape, decoded.shape)
  return decoded[:height, :width]


def resize_like(frame: Frame, other: Frame) -> Frame:
  """Stretches an image to the height and width of another."""
  return np.asarray(Image.fromarray(frame).resize(other.shape[1::-1]))


def psnr(a: np.ndarray, b: np.ndarray) -> float:
  """Returns the peak signal-to-noise ratio between uint8 images, in decibels."""
  error = np.mean(np.square((a.astype(np.float32) - b) / 255), dtype=np.float64)
  return -10 * math.log10(max(error, _LEAST_ERROR))


def _fitted_shape(own: tuple[int, ...], within: tuple[int, ...]) -> Shape:
  scale = min(within[0] / own[0], within[1] / own[1])
  return max(1, round(own[0] * scale)), max(1, round(own[1] * scale))
