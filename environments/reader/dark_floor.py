"""Signs that a block maze's free cells are its dark ones, which the reader would take for walls."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from mvot_jax.episode import Cell

_LEAST_CONTRAST = 50  # In levels, between the colours of light cells and of dark ones.
_SAME_COLOUR = 0.2  # As a share of that contrast.
_LEAST_PILLARS = 7


def find_sign(
  corners: Float[np.ndarray, "R C 3"], is_dark: Bool[np.ndarray, "R C"], ends: Sequence[Cell]
) -> str | None:
  """Returns why the floor seems to be dark, or None. `corners` is each cell's background colour."""
  is_end = np.zeros_like(is_dark)
  is_end[tuple(np.transpose(ends))] = True
  is_light = ~is_dark & ~is_end
  if not (is_dark.any() and is_light.any()):
    return None
  dark, light = (np.median(corners[cells], axis=0) for cells in (is_dark, is_light))
  contrast = np.linalg.norm(dark - light)
  from_dark = np.linalg.norm(corners[is_end] - dark, axis=-1)
  if contrast > _LEAST_CONTRAST and from_dark.max() < _SAME_COLOUR * contrast:
    return "both markers stand on the dark colour"
  # In a maze of corridors, every second cell of every second row is a room, or else a pillar.
  grids = [np.s_[row % 2 :: 2, column % 2 :: 2] for row, column in ends]
  if all(is_dark[at].sum() >= _LEAST_PILLARS and not is_light[at].any() for at in grids):
    return "both markers are in line with the dark rooms"
  if is_dark.mean() > 0.5 and _joins(~is_light, ends) and not _joins(~is_dark, ends):
    return "most cells are dark, and only those join the markers"
  return None


def _joins(cells: Bool[np.ndarray, "R C"], ends: Sequence[Cell]) -> bool:
  from scipy import ndimage  # It is slow to import, and most commands need none of it.

  regions, _ = ndimage.label(cells)
  return regions[ends[0]] == regions[ends[1]]
