"""A patch VQ whose frames have the shape of their own grid, of whatever size."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from mvot_jax.episode import Size, sides, size_name
from mvot_jax.tokenizers import cells, screenshots
from mvot_jax.tokenizers.interface import Frame, UnfamiliarPictureError
from mvot_jax.tokenizers.patch_vq import BLANK, EXACT_ERROR, GRID_SIZES, PatchVQ

_LARGEST_SCREENSHOT = 16  # In cells. Searching for a grid takes time by the square of its size.


class UnpaddedVQ(PatchVQ):
  """A blank closes each row, and no other. `shape` is that of the largest training grid."""

  def settings(self) -> dict[str, Any]:
    return super().settings() | {"unpadded": True}

  def shape_for(self, size: Size | None) -> tuple[int, int]:
    return (sides(size)[0], sides(size)[1] + 1) if size else self.shape

  @property
  def supported_sizes(self) -> Sequence[int]:
    return GRID_SIZES

  def find_grid(self, frame: Frame) -> tuple[Int[np.ndarray, "h w"], Frame, int]:
    try:
      return super().find_grid(frame)
    except UnfamiliarPictureError as error:
      raise UnfamiliarPictureError(
        f"{error}. This model takes square grids of up to {GRID_SIZES[-1]} cells a side, with "
        "about 32 pixels or more to a cell"
      ) from None

  def _unsupported(self, size: Size) -> str:
    return f"the grid is {size_name(size)}, which this model does not support"

  def _crops(self, frame: Frame) -> Iterator[tuple[Frame, Sequence[int]]]:
    yield cells.trim_margin(frame), GRID_SIZES
    yield cells.without_margin(frame), GRID_SIZES
    sizes = [size for size in GRID_SIZES if size <= _LARGEST_SCREENSHOT]
    for crop, size in screenshots.grids(frame, sizes, self.codebook[BLANK + 1 :]):
      yield crop, [size]

  def _best_grid(self, frame: Frame, sizes: Sequence[int]) -> tuple[int, np.ndarray, float]:
    """Most pictures are at the scale of the tiles, and trying every size takes a hundred times."""
    if (size := len(frame) // self.tiles.shape[1]) in sizes:
      found = super()._best_grid(frame, [size])
      if found[-1] < EXACT_ERROR:
        return found
    return super()._best_grid(frame, sizes)

  def _size_of(self, codes: Int[np.ndarray, "B h w"]) -> int:
    return codes.shape[1]
