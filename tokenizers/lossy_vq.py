"""A patch VQ with a VQGAN's habits: many near-duplicate codes, and round trips that drift.

The encoder adds a tint to each cell, which the cells around it decide in no orderly way. So one
kind of cell takes many codes, a change disturbs its neighbours' codes, and a decoded picture, being
tinted, encodes to other codes again. Rare cells that look alike may be mistaken for each other.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int, UInt8

from mvot_jax.tokenizers import cells
from mvot_jax.tokenizers.interface import Frame
from mvot_jax.tokenizers.patch_vq import BLANK, PatchVQ, nearest_code

TINT = 0.08  # The most that is added to a colour channel, of a range of 2.


class LossyVQ(PatchVQ):
  """An `ImageTokenizer`. `tint` is stored with it, since its codes depend on that."""

  def __init__(
    self,
    tiles: UInt8[np.ndarray, "K P P 3"],
    sizes: Sequence[int],
    error_limit: float,
    end_rows: bool,
    tint: float,
  ):
    super().__init__(tiles, sizes, error_limit, end_rows)
    self.tint = tint

  def settings(self) -> dict[str, Any]:
    return super().settings() | {"tint": self.tint}

  def round_trip(self, codes: Int[np.ndarray, "h w"]) -> Int[np.ndarray, "h w"]:
    size = self._size_of(codes[None])
    return self._padded(self._nearest(self.codebook[codes[:size, :size].ravel()], size)[0], size)

  def _known_codes(self, frame: Frame, size: int, exactly: bool) -> np.ndarray:
    return self._quantize(frame, size)[0]  # A code depends on the cells around, so none is kept.

  def _quantize(self, frame: Frame, size: int) -> tuple[np.ndarray, np.ndarray]:
    return self._nearest(cells.features(frame, size), size)

  def _nearest(self, latents: Float[np.ndarray, "N D"], size: int) -> tuple[np.ndarray, np.ndarray]:
    shifts = np.tile(self.tint * _chaos(latents, size), latents.shape[1] // 3)
    codes, errors = nearest_code(latents + shifts, self.codebook[BLANK + 1 :])
    return codes + BLANK + 1, errors


def _chaos(latents: Float[np.ndarray, "N D"], size: int) -> Float[np.ndarray, "N 3"]:
  """Three numbers in [-1, 1] for each cell: bytes of a hash of the 3 x 3 cells around it."""
  hashes = np.array([zlib.crc32(latent.tobytes()) for latent in latents], "<u4")
  around = np.lib.stride_tricks.sliding_window_view(np.pad(hashes.reshape(size, size), 1), (3, 3))
  mixed = np.array([zlib.crc32(window.tobytes()) for window in around.reshape(-1, 9)], "<u4")
  return cells.to_float(mixed.view(np.uint8).reshape(-1, 4)[:, :3])
