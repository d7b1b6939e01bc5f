"""A user's image tokenizer, with what the library needs beyond its three members."""

import hashlib

import numpy as np
from jaxtyping import Float, Int

from mvot_jax.episode import Size
from mvot_jax.tokenizers import cells
from mvot_jax.tokenizers.interface import Frame, ImageTokenizer, checked_codes


class PlainTokenizer:
  """A `FrameTokenizer` that takes any picture. `shape` is that of every frame's codes."""

  sizes, blank, keeps_shape = (), None, False

  def __init__(self, own: ImageTokenizer, shape: tuple[int, int]):
    self.own, self.shape, self.codebook = own, shape, _codebook(own)

  @classmethod
  def of(cls, own: ImageTokenizer, frame: Frame) -> "PlainTokenizer":
    """Takes the shape from one picture."""
    count = len(_codebook(own))
    _, rows, columns = checked_codes(own.encode(cells.to_float(frame)[None]), count).shape
    return cls(own, (rows, columns))

  def settings(self) -> dict[str, object]:
    """What a saved model knows it by."""
    digest = hashlib.sha256(self.codebook.tobytes()).hexdigest()[:16]
    return {"name": type(self.own).__name__, "shape": list(self.shape), "codebook": digest}

  def encode(self, pixels: Float[np.ndarray, "B H W 3"]) -> Int[np.ndarray, "B h w"]:
    codes = checked_codes(self.own.encode(pixels), len(self.codebook))
    if codes.shape[1:] != self.shape:
      raise ValueError(
        f"every picture must give codes of shape {self.shape}; got {codes.shape[1:]}"
      )
    return codes

  def decode(self, codes: Int[np.ndarray, "B h w"]) -> Float[np.ndarray, "B H W 3"]:
    return np.asarray(self.own.decode(codes))

  def encode_frame(self, frame: Frame) -> Int[np.ndarray, "h w"]:
    return self.encode(cells.to_float(frame)[None])[0]

  def encode_known_frame(self, frame: Frame, size: Size | None) -> Int[np.ndarray, "h w"]:
    return self.encode_frame(frame)

  def decode_frame(self, codes: Int[np.ndarray, "h w"]) -> Frame:
    return cells.to_uint8(self.decode(codes[None])[0])

  def round_trip(self, codes: Int[np.ndarray, "h w"]) -> Int[np.ndarray, "h w"]:
    return self.encode_frame(self.decode_frame(codes))

  def shape_for(self, size: Size | None) -> tuple[int, int]:
    return self.shape

  def check_size(self, size: Size | None) -> None:
    """It knows nothing of grids, so any will do."""


def _codebook(own: ImageTokenizer) -> Float[np.ndarray, "K D"]:
  if missing := [name for name in ("encode", "decode", "codebook") if not hasattr(own, name)]:
    raise ValueError(f"the image tokenizer {type(own).__name__} lacks {', '.join(missing)}")
  if (codebook := np.asarray(own.codebook, np.float32)).ndim != 2:
    raise ValueError(f"a codebook has shape [K, D]; got {codebook.shape}")
  return codebook
