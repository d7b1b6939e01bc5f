"""Cutting a picture into the cells that tile it."""

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from mvot_jax.tokenizers.interface import Frame

FEATURE_PIXELS = 16  # Cells are compared at this size, which averages out JPEG noise.
_MARGIN_TOLERANCE = 64  # Grey levels. JPEG rings around the content's edge.


def trim_margin(frame: Frame) -> Frame:
  """Crops the plain margin of an oblong picture, such as a plot of a square grid."""
  if frame.shape[0] == frame.shape[1]:
    return frame
  content = np.abs(frame.astype(np.int16) - frame[0, 0]).max(axis=-1) > _MARGIN_TOLERANCE
  rows, cols = np.flatnonzero(content.any(axis=1)), np.flatnonzero(content.any(axis=0))
  return frame[rows[0] : rows[-1] + 1, cols[0] : cols[-1] + 1] if rows.size else frame


def cut(frame: Frame, size: int, pixels: int) -> UInt8[np.ndarray, "N P P 3"]:
  """Returns the cells of a `size` x `size` grid, row by row, each scaled to `pixels` a side."""
  side = size * pixels
  if frame.shape[:2] != (side, side):
    frame = np.asarray(Image.fromarray(frame).resize((side, side), Image.Resampling.BOX))
  return frame.reshape(size, pixels, size, -1).swapaxes(1, 2).reshape(-1, pixels, pixels, 3)


def features(frame: Frame, size: int) -> Float[np.ndarray, "N D"]:
  """Returns each cell as a vector in [-1, 1]."""
  return to_float(cut(frame, size, FEATURE_PIXELS)).reshape(size**2, -1)


def to_float(pixels: UInt8[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
  return pixels.astype(np.float32) / 127.5 - 1


def to_uint8(pixels: Float[np.ndarray, "..."]) -> UInt8[np.ndarray, "..."]:
  return np.clip(np.rint((pixels + 1) * 127.5), 0, 255).astype(np.uint8)
