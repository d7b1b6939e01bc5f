"""Painting the cells of a frame, for a model that has one code for each cell."""

import functools
from collections.abc import Sequence

import numpy as np

from mvot_jax.episode import Cell, Frame
from mvot_jax.tokenizers.codec import BLANK, Codes, FrameCodec


class Palette:
  """A model's kinds of cell, as brushes.

  Attributes:
    codes: Those of its brushes. The kinds that first frames show come first, the commonest first.
  """

  def __init__(self, codec: FrameCodec, first_frames: Sequence[Codes]):
    self._codec, count = codec, len(codec.codebook)
    counts = np.array([np.bincount(x.ravel(), minlength=count) for x in first_frames], int)
    counts = counts.reshape(-1, count)
    order = np.argsort(-counts.sum(axis=0), stable=True).tolist()
    self._blank = BLANK if codec.quantizer.has_blank else None
    self.codes = [code for code in order if code != self._blank] if codec.sizes else []
    # A kind that each first frame shows once, such as the goal, is moved and not multiplied.
    self._is_marker = (counts == 1).all(axis=0) & bool(first_frames)

  @functools.cached_property
  def tiles(self) -> list[Frame]:
    """The image of each brush."""
    return [self._codec.quantizer.decode_frame(np.array([[code]])) for code in self.codes]

  def cell_at(self, x: float, y: float) -> Cell:
    """Returns the cell that holds a pixel of a decoded frame."""
    if not self.codes:
      raise ValueError("this model's codes are not cells, so there is nothing to paint with")
    height, width, _ = self.tiles[0].shape
    return int(y // height), int(x // width)

  def paint(self, frame: Codes, cell: Cell, brush: int, moves_markers: bool = False) -> Codes:
    """Returns a frame with the brush of that number in one cell."""
    is_inside = all(0 <= at < side for at, side in zip(cell, frame.shape, strict=True))
    if not (is_inside and frame[cell] != self._blank and 0 <= brush < len(self.codes)):
      raise ValueError("choose a kind of cell, and then click on a cell of the grid")
    code, painted = self.codes[brush], np.array(frame)
    if moves_markers and self._is_marker[code]:
      painted[painted == code] = self.codes[0]
    painted[cell] = code
    return painted
