"""What the model needs from an image tokenizer and from a text tokenizer."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Float, Int

from mvot_jax.episode import Frame as Frame
from mvot_jax.episode import Size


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


class FrameTokenizer(ImageTokenizer, Protocol):
  """An image tokenizer as the library's own layers use it."""

  @property
  def shape(self) -> tuple[int, int]:
    """Rows and columns of codes in a frame, at the most in training."""

  def shape_for(self, size: Size | None) -> tuple[int, int]:
    """Those of a grid of this size. For most tokenizers that is `shape`, whatever the size."""

  @property
  def sizes(self) -> Sequence[Size]:
    """The grid sizes that it knows; none if it takes any picture."""

  @property
  def keeps_shape(self) -> bool:
    """Whether it takes an oblong picture as it is. If not, a user's is stretched to a square."""

  @property
  def blank(self) -> int | None:
    """The code that pads a frame and shows nothing, if it has one."""

  def encode_frame(self, frame: Frame) -> Int[np.ndarray, "h w"]:
    """Encodes a picture to reason from, or raises `UnfamiliarPictureError`."""

  def encode_known_frame(self, frame: Frame, size: Size | None) -> Int[np.ndarray, "h w"]:
    """Encodes a dataset's picture, unchecked. `size` is its cells along a side, if known."""

  def decode_frame(self, codes: Int[np.ndarray, "h w"]) -> Frame: ...

  def round_trip(self, codes: Int[np.ndarray, "h w"]) -> Int[np.ndarray, "h w"]:
    """Decodes to pixels and encodes again."""

  def check_size(self, size: Size | None) -> None:
    """Raises ValueError if it cannot encode a grid of this size."""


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
