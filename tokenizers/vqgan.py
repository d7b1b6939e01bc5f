"""Chameleon's image tokenizer: the VQGAN with its preprocessing."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, UInt8
from PIL import Image

from mvot_jax.episode import Frame
from mvot_jax.tokenizers import image_ops
from mvot_jax.tokenizers.codec import FrameCodec, Letterbox, Quantizer, check_codes, check_pixels
from mvot_jax.tokenizers.vqgan_network import CODEBOOK, VQConfig

# What each recipe multiplies a grey level by, before it takes away 1. Hugging Face's is rounded.
PIXEL_SCALES = {"hf": 0.0078, "meta": 2 / 255}
_STRETCHED_SIDE = 256  # The MVoT authors' loader stretches every frame to this square first.

Weights = Mapping[str, Array]


@dataclasses.dataclass(frozen=True)
class Resizing:
  """Chameleon's resize, which scales an image's short side and crops a square from its centre."""

  short_side: int
  crop: int
  resample: Image.Resampling = Image.Resampling.LANCZOS

  @classmethod
  def to(cls, side: int) -> "Resizing":
    """Returns the resizing that gives a square of `side` pixels, and crops as little as it can."""
    return cls(side, side)


class VQGAN(Quantizer):
  """A quantizer for any image, and an `ImageTokenizer`. It runs on one device of each host.

  To spread a batch over devices, call `encode_pixels` and `decode_codes` with its `config` and
  `weights`, between its `frame_pixels`, `to_frames` and `picture_pixels`.

  Attributes:
    resizing: The checkpoint's own preprocessing. With None, an image is taken as it comes.
  """

  kind = "vqgan"
  is_neural = True

  def __init__(
    self,
    config: VQConfig,
    tensors: Mapping[str, np.ndarray | Array],
    recipe: str,
    dtype: str = "float32",
    resizing: Resizing | None = None,
  ):
    self.config, self.recipe, self.dtype, self.resizing = config, recipe, dtype, resizing
    self.codebook = np.asarray(tensors[CODEBOOK], np.float32)
    self.weights: Weights = jax.device_put({name: t.astype(dtype) for name, t in tensors.items()})

  @property
  def side(self) -> int:
    """The pixels along a side of the images that its checkpoint was made for."""
    return self.resizing.crop if self.resizing else self.config.resolution

  def codec(self) -> FrameCodec:
    """Returns the codec with the checkpoint's own preprocessing."""
    return FrameCodec(self, (self.side // self.config.stride,) * 2)

  def letterboxed(self, shape: image_ops.Shape) -> FrameCodec:
    """Returns a codec that scales an image into `shape`, and neither stretches nor crops it."""
    (height, width), stride = shape, self.config.stride
    if min(height, width) < 1 or height % stride or width % stride:
      raise ValueError(
        f"a picture's sides must be multiples of {stride} pixels; got {height} x {width}"
      )
    vqgan = VQGAN(self.config, self.weights, self.recipe, self.dtype)
    return FrameCodec(vqgan, (height // stride, width // stride), Letterbox((height, width)))

  @functools.cached_property
  def digest(self) -> str:
    """A digest of all that decides an image's codes: the weights, the settings and the dtype."""
    resizing = self.resizing or Resizing.to(self.side)
    settings = self.config, self.recipe, resizing, _STRETCHED_SIDE, self.dtype
    digest = hashlib.sha256(json.dumps(settings, default=vars).encode())
    for name in sorted(self.weights):
      digest.update(np.asarray(self.weights[name]).tobytes())
    return digest.hexdigest()[:16]

  def encode(self, pixels: Float[np.ndarray, "B H W 3"]) -> Int[np.ndarray, "B h w"]:
    """Turns pixels in [-1, 1] into codes."""
    return np.asarray(encode_pixels(self.config, self.weights, check_pixels(pixels)))

  def decode(self, codes: Int[np.ndarray, "B h w"]) -> Float[np.ndarray, "B H W 3"]:
    """Turns codes back into such pixels."""
    codes = check_codes(codes, len(self.codebook))
    return np.asarray(decode_codes(self.config, self.weights, codes))

  def frame_pixels(self, frame: Frame) -> Float[np.ndarray, "H W 3"]:
    """Returns what the encoder takes for a task's frame."""
    if self.resizing:
      frame = np.asarray(Image.fromarray(frame).resize((_STRETCHED_SIDE, _STRETCHED_SIDE)))
    return self.picture_pixels(frame)

  def picture_pixels(self, image: Frame) -> Float[np.ndarray, "H W 3"]:
    """Returns what the encoder takes for an image that the decoder drew."""
    if self.resizing:
      return preprocess(image, self.resizing, self.recipe)
    return to_pixels(image, self.recipe)

  def to_frames(self, pixels: Float[np.ndarray, "*B H W 3"]) -> UInt8[np.ndarray, "*B H W 3"]:
    """Converts the decoder's output to uint8. Chameleon's own code truncates, and ours rounds."""
    if not self.resizing:
      pixels = pixels + PIXEL_SCALES[self.recipe] / 2
    return np.clip((pixels + 1) / PIXEL_SCALES[self.recipe], 0, 255).astype(np.uint8)

  def encode_frame(self, image: Frame) -> Int[np.ndarray, "h w"]:
    return self.encode(self.frame_pixels(image)[None])[0]

  def decode_frame(self, codes: Int[np.ndarray, "h w"]) -> Frame:
    return self.to_frames(self.decode(codes[None])[0])

  def round_trip(self, codes: Int[np.ndarray, "h w"]) -> Int[np.ndarray, "h w"]:
    return self.encode(self.picture_pixels(self.decode_frame(codes))[None])[0]

  def to_json(self) -> dict[str, Any]:
    return {"dtype": self.dtype}

  def as_image_tokenizer(self) -> "VQGAN":
    return self


def vqgan_of(codec: FrameCodec) -> VQGAN:
  """Returns the VQGAN of a codec that `is_neural`."""
  assert isinstance(codec.base_quantizer, VQGAN)
  return codec.base_quantizer


def vqgan_digest(codec: FrameCodec) -> str:
  """Returns a digest of all that decides the codes of a VQGAN's codec."""
  digest = vqgan_of(codec).digest
  return "{}-{}x{}".format(digest, *codec.largest) if codec.keeps_shape else digest


@functools.partial(jax.jit, static_argnums=0)
def encode_pixels(
  config: VQConfig, weights: Weights, pixels: Float[ArrayLike, "B H W 3"]
) -> Int[Array, "B h w"]:
  """Returns the codes of a batch of images. The batch may be sharded."""
  return config.network(lambda name, _: weights[name]).encode(jnp.asarray(pixels))


@functools.partial(jax.jit, static_argnums=0)
def decode_codes(
  config: VQConfig, weights: Weights, codes: Int[ArrayLike, "B h w"]
) -> Float[Array, "B H W 3"]:
  """Returns the pixels of a batch of codes. The batch may be sharded."""
  return config.network(lambda name, _: weights[name]).decode(jnp.asarray(codes))


def preprocess(image: np.ndarray, resizing: Resizing, recipe: str) -> Float[np.ndarray, "S S 3"]:
  """Returns an image as the encoder takes it: blended over white, resized and normalized."""
  if image.shape[-1] == 4:
    alpha = image[..., 3:] / 255
    image = ((1 - alpha) * 255 + alpha * image[..., :3]).astype(np.uint8)
  to_int: Callable[[float], int] = int if recipe == "hf" else round
  sides, crop = image.shape[:2], resizing.crop
  height, width = (to_int(resizing.short_side * length / min(sides)) for length in sides)
  resized = np.asarray(Image.fromarray(image).resize((width, height), resizing.resample))
  top, left = (height - crop) // 2, (width - crop) // 2
  return to_pixels(resized[top : top + crop, left : left + crop], recipe)


def to_pixels(frames: UInt8[np.ndarray, "..."], recipe: str) -> Float[np.ndarray, "..."]:
  """Scales uint8 pixels to about [-1, 1], by one of `PIXEL_SCALES`."""
  return (frames * PIXEL_SCALES[recipe] - 1).astype(np.float32)
