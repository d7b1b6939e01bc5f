"""Patch VQs that keep the shape of an oblong picture."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from mvot_jax.episode import Frame, Size, sides
from mvot_jax.tokenizers import letterbox
from mvot_jax.tokenizers.interface import UnfamiliarPictureError
from mvot_jax.tokenizers.patch_vq import BLANK, PatchVQ


class OblongVQ(PatchVQ):
  """For grids whose rows and columns differ in number, or whose cells are oblong."""

  keeps_shape = True

  def settings(self) -> dict[str, Any]:
    return super().settings() | {"oblong": True}

  def encode_frame(self, frame: Frame) -> Int[np.ndarray, "h w"]:
    size, codes, error = self._best_grid(frame, self.sizes)
    if error > self.error_limit:
      raise UnfamiliarPictureError(
        f"the picture is unlike this model's training pictures (reconstruction error {error:.2f}, "
        f"limit {self.error_limit:.2f}); it must show the whole grid and nothing else"
      )
    return self._padded(codes, size)

  def _size_of(self, codes: Int[np.ndarray, "B h w"]) -> Size:
    rows, columns = 1 + np.argwhere(codes != BLANK)[:, 1:].max(axis=0, initial=0)
    return rows, min(columns, self.shape[1] - self.end_rows)


class MosaicVQ(OblongVQ):
  """For pictures that show no grid. It fits any into its one size, and refuses none."""

  def __init__(self, tiles: np.ndarray, sizes: Sequence[Size], error_limit: float, end_rows: bool):
    super().__init__(tiles, sizes, error_limit, end_rows)
    (rows, columns), (height, width) = sides(sizes[0]), tiles.shape[1:3]
    self.picture_shape = rows * height, columns * width

  def settings(self) -> dict[str, Any]:
    return PatchVQ.settings(self) | {"mosaic": True}

  def encode_frame(self, frame: Frame) -> Int[np.ndarray, "h w"]:
    size = self.sizes[0]
    return self._padded(self._quantize(letterbox.fitted(frame, self.picture_shape), size)[0], size)

  def encode_known_frame(
    self, frame: Frame, size: Size | None, exactly: bool = False
  ) -> Int[np.ndarray, "h w"]:
    return self.encode_frame(frame)

  def check_size(self, size: Size | None) -> None:
    """It knows nothing of grids, so any will do."""

  def _size_of(self, codes: Int[np.ndarray, "B h w"]) -> Size:
    return self.sizes[0]
