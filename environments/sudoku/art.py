"""Sudoku's cells: a large digit, small pencil marks, or nothing while any digit may go there."""

import functools

import numpy as np

from mvot_jax.environments.art import Canvas, TileReader, mosaic
from mvot_jax.environments.sudoku import rules
from mvot_jax.environments.sudoku.rules import SIZE, Digits, Marks
from mvot_jax.episode import Frame

# A kind of cell is a number with one bit for each mark.
KINDS = range(1, 2**SIZE)
_BITS = 2 ** np.arange(SIZE)


@functools.cache
def tile(kind: int) -> Frame:
  """Draws a cell."""
  canvas = Canvas("#aab0bc")
  canvas.box((0.5, 0.5), (31.5, 31.5), "white")
  digits = np.flatnonzero(kind & _BITS) + 1
  if len(digits) == 1:
    canvas.text((16, 16), str(digits[0]), 26, "#1c2230")
  elif len(digits) < SIZE:
    for digit in digits:
      row, column = divmod(digit - 1, 3)
      canvas.text((6.5 + 9.5 * column, 6.3 + 9.7 * row), str(digit), 11, "#1646c8")
  return canvas.pixels()


def render(marks: Marks) -> Frame:
  """Draws a grid."""
  return mosaic(list(map(tile, (marks @ _BITS).tolist())), SIZE)


def read_frame(frame: Frame) -> Digits:
  """Returns the large digits of a frame in this art, and 0 for any other cell."""
  kinds = np.zeros((SIZE, SIZE), int)
  for cell, kind in _READER.read(frame, SIZE).items():
    kinds[cell] = kind
  return rules.filled_digits(kinds.reshape(-1, 1) & _BITS > 0)


_READER = TileReader(KINDS, tile)
