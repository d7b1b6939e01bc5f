"""What the model needs from an image tokenizer and from a text tokenizer."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Float, Int


class UnfamiliarInputError(ValueError):
  """A small model has no tokens for this picture or text."""


class UnfamiliarPictureError(UnfamiliarInputError):
  """The codes of a picture would not say what it shows."""


class ImageTokenizer(Protocol):
  """Pixels to codebook indices and back. Any object with these three members will do."""

  @property
  def codebook(self) -> Float[np.ndarray, "K D"]:
    """[K, D]: a vector for each code. The discrepancy loss measures distances between them."""

  def encode(self, pixels: Float[np.ndarray, "B H W 3"]) -> Int[np.ndarray, "B h w"]:
    """Turns pixels [B, H, W, 3] in [-1, 1] into codes [B, h, w], of one shape for any picture."""

  def decode(self, codes: Int[np.ndarray, "B h w"]) -> Float[np.ndarray, "B H W 3"]:
    """Turns codes back into such pixels."""


class TextTokenizer(Protocol):
  """Text to token ids and back."""

  def encode(self, text: str) -> Sequence[int]: ...

  def decode(self, ids: Sequence[int]) -> str: ...


def checked_pixels(pixels: Float[np.ndarray, "B H W 3"]) -> Float[np.ndarray, "B H W 3"]:
  pixels = np.asarray(pixels)
  if pixels.ndim != 4 or pixels.shape[-1] != 3 or np.issubdtype(pixels.dtype, np.integer):
    raise ValueError(f"expected floats [B, H, W, 3] in [-1, 1]; got {pixels.dtype}{pixels.shape}")
  return pixels.astype(np.float32)


def checked_codes(codes: Int[np.ndarray, "B h w"], count: int) -> Int[np.ndarray, "B h w"]:
  codes = np.asarray(codes)
  if codes.ndim != 3 or not np.issubdtype(codes.dtype, np.integer):
    raise ValueError(f"expected integer codes [B, h, w]; got {codes.dtype}{codes.shape}")
  if codes.min() < 0 or codes.max() >= count:
    raise ValueError(f"codes run from 0 to {count - 1}; got {codes.min()} to {codes.max()}")
  return codes
