"""Chameleon's image tokenizer: the VQGAN with its preprocessing."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from mvot_jax.tokenizers.interface import Frame, checked_codes, checked_pixels
from mvot_jax.tokenizers.vqgan_network import Network, VQConfig

# What each recipe multiplies a grey level by, before it takes away 1. Hugging Face's is rounded.
PIXEL_SCALES = {"hf": 0.0078, "meta": 2 / 255}
_STRETCHED_SIDE = 256  # The MVoT authors' loader stretches every frame to this square first.


class VQGAN:
  """An `ImageTokenizer` for any picture. It runs on one device of each host."""

  sizes, blank = (), None

  def __init__(self, config: VQConfig, tensors: Mapping[str, np.ndarray], recipe: str):
    self.config, self.recipe = config, recipe
    self.shape = (config.side, config.side)
    self.codebook = tensors["quantize.embedding.weight"].astype(np.float32)
    self._tensors = jax.device_put({name: t.astype(np.float32) for name, t in tensors.items()})

  def encode(self, pixels: Float[np.ndarray, "B H W 3"]) -> Int[np.ndarray, "B h w"]:
    return np.asarray(_apply(Network.encode, self.config, self._tensors, checked_pixels(pixels)))

  def decode(self, codes: Int[np.ndarray, "B h w"]) -> Float[np.ndarray, "B H W 3"]:
    codes = checked_codes(codes, len(self.codebook))
    return np.asarray(_apply(Network.decode, self.config, self._tensors, codes))

  def encode_frame(self, frame: Frame) -> Int[np.ndarray, "h w"]:
    stretched = Image.fromarray(frame).resize((_STRETCHED_SIDE, _STRETCHED_SIDE))
    return self._encode_picture(np.asarray(stretched))

  def encode_known_frame(self, frame: Frame, size: int | None) -> Int[np.ndarray, "h w"]:
    return self.encode_frame(frame)

  def decode_frame(self, codes: Int[np.ndarray, "h w"]) -> Frame:
    levels = (self.decode(codes[None])[0] + 1) / PIXEL_SCALES[self.recipe]
    return np.clip(levels, 0, 255).astype(np.uint8)

  def round_trip(self, codes: Int[np.ndarray, "h w"]) -> Int[np.ndarray, "h w"]:
    return self._encode_picture(self.decode_frame(codes))

  def check_size(self, size: int | None) -> None:
    """It knows nothing of grids, so any will do."""

  def _encode_picture(self, picture: Frame) -> Int[np.ndarray, "h w"]:
    return self.encode(preprocess(picture, self.config.resolution, self.recipe)[None])[0]


def preprocess(picture: np.ndarray, side: int, recipe: str) -> Float[np.ndarray, "S S 3"]:
  """Blends RGBA over white, scales the short side to `side`, crops the centre, and normalizes."""
  if picture.shape[-1] == 4:
    alpha = picture[..., 3:] / 255
    picture = ((1 - alpha) * 255 + alpha * picture[..., :3]).astype(np.uint8)
  whole: Callable[[float], int] = int if recipe == "hf" else round
  height, width = (whole(side * length / min(picture.shape[:2])) for length in picture.shape[:2])
  resized = np.asarray(Image.fromarray(picture).resize((width, height), Image.Resampling.LANCZOS))
  top, left = (height - side) // 2, (width - side) // 2
  return (resized[top : top + side, left : left + side] * PIXEL_SCALES[recipe] - 1).astype(
    np.float32
  )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(method: Any, config: VQConfig, tensors: Mapping[str, jax.Array], x: Any) -> jax.Array:
  return method(Network(config, lambda name, _: tensors[name]), x)
