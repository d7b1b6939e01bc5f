"""Fitting a picture of any shape into a tokenizer's, with white bars and no stretching."""

import math
from collections.abc import Iterable

import numpy as np
from PIL import Image

from mvot_jax.episode import Frame

Shape = tuple[int, int]  # Height and width.
_LEAST_ERROR = 1e-10  # So that equal pictures get a number, 100 dB, which JSON can hold.


def usual_shape(frames: Iterable[Frame], side: int, stride: int) -> Shape:
  """The median proportions, with `side` pixels along the longer side, in whole `stride`s."""
  if side % stride or side < stride:
    raise ValueError(f"a picture's side must be a multiple of {stride} pixels; got {side}")
  ratio = float(np.median([frame.shape[0] / frame.shape[1] for frame in frames] or 1))
  short = stride * max(1, round(side / stride * min(ratio, 1 / ratio)))
  return (side, short) if ratio > 1 else (short, side)


def scaled(frame: Frame, within: Shape) -> Frame:
  height, width = _extent(frame.shape, within)
  return np.asarray(Image.fromarray(frame).resize((width, height)))


def blank(shape: Shape) -> Frame:
  return np.full((*shape, 3), 255, np.uint8)


def fitted(frame: Frame, shape: Shape) -> Frame:
  """The picture lies at the top left."""
  inner, whole = scaled(frame, shape), blank(shape)
  whole[: inner.shape[0], : inner.shape[1]] = inner
  return whole


def without_bars(decoded: Frame, original: Frame) -> Frame:
  height, width = _extent(original.shape, decoded.shape)
  return decoded[:height, :width]


def resized_like(frame: Frame, other: Frame) -> Frame:
  return np.asarray(Image.fromarray(frame).resize(other.shape[1::-1]))


def psnr(a: np.ndarray, b: np.ndarray) -> float:
  """The peak signal-to-noise ratio of uint8 pixels, in decibels."""
  error = np.mean(np.square((a.astype(np.float32) - b) / 255), dtype=np.float64)
  return -10 * math.log10(max(error, _LEAST_ERROR))


def _extent(own: tuple[int, ...], within: tuple[int, ...]) -> Shape:
  scale = min(within[0] / own[0], within[1] / own[1])
  return max(1, round(own[0] * scale)), max(1, round(own[1] * scale))
