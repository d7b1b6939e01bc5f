"""Decoding image files into uint8 RGB pixels, however they were saved, and encoding them as PNG."""

import importlib.util
import io
import struct
import warnings
from pathlib import Path

import numpy as np
from etils import epath
from PIL import ExifTags, Image, ImageFont

from mvot_jax.episode import Frame
from mvot_jax.io import files

MAX_PICTURE_SIDE = 4096
MAX_SHRUNK_PIXELS = 170_000_000  # Pillow itself refuses a little more.
_LEAST_16_BIT_WHITE = 2**12  # With 16 bits, all levels below this come out nearly black.
_EXIF_TRANSPOSES = {
  2: Image.Transpose.FLIP_LEFT_RIGHT,
  3: Image.Transpose.ROTATE_180,
  4: Image.Transpose.FLIP_TOP_BOTTOM,
  5: Image.Transpose.TRANSPOSE,
  6: Image.Transpose.ROTATE_270,
  7: Image.Transpose.TRANSVERSE,
  8: Image.Transpose.ROTATE_90,
}
_PILLOW_ERRORS = (OSError, SyntaxError, TypeError, KeyError, IndexError, EOFError, struct.error)


def read_picture(path: epath.Path, shrink: bool = False) -> Frame:
  """Returns the pixels of an image file. `shrink` is as in `decode_picture`."""
  data = files.read_bytes(path)
  with files.errors_at(path):
    return decode_picture(data, shrink)


def decode_picture(data: bytes, shrink: bool = False) -> Frame:
  """Decodes an image file. The size in its header is checked before any pixel is decoded.

  Args:
    data: The file's bytes.
    shrink: Whether to scale down an image that is over `MAX_PICTURE_SIDE`, and not refuse it.
  """
  limit = f"{MAX_SHRUNK_PIXELS:,} pixels" if shrink else f"{MAX_PICTURE_SIDE} pixels a side"
  too_large = ValueError(f"the picture is over the limit of {limit}")
  try:
    with warnings.catch_warnings():
      warnings.simplefilter("ignore")  # Pillow warns of large sizes and of odd EXIF.
      image = Image.open(io.BytesIO(data))
      if max(image.size) <= MAX_PICTURE_SIDE:
        return as_frame(image)
      if not shrink or image.width * image.height > MAX_SHRUNK_PIXELS:
        raise too_large
      scale = MAX_PICTURE_SIDE / max(image.size)
      image.draft(None, (max(1, int(image.width * scale)), max(1, int(image.height * scale))))
      shrunk = _to_upright_rgb(image)
      shrunk.thumbnail((MAX_PICTURE_SIDE, MAX_PICTURE_SIDE), Image.Resampling.BOX)
      return np.asarray(shrunk)
  except Image.DecompressionBombError:
    raise too_large from None
  except _PILLOW_ERRORS as error:
    raise ValueError("truncated, or not a picture") from error


def _to_upright_rgb(image: Image.Image) -> Image.Image:
  """Returns an image in RGB, turned as its EXIF says, with transparency blended over white."""
  image.load()  # This turns a TIFF, and drops its tag.
  transpose = _exif_transpose(image)
  if image.mode == "F" or image.mode.startswith("I"):
    image = _scale_to_8_bits(image)
  if image.has_transparency_data:
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
  if image.mode != "RGB":
    image = image.convert("RGB")
  return image if transpose is None else image.transpose(transpose)


def _exif_transpose(image: Image.Image) -> Image.Transpose | None:
  """Returns the transpose that an image's EXIF orientation asks for, or None if it needs none.

  `ImageOps.exif_transpose` writes all the fields again, and fails on any that is malformed.
  """
  try:
    return _EXIF_TRANSPOSES.get(
      files.whole_number(image.getexif().get(ExifTags.Base.Orientation)) or 1
    )
  except (*_PILLOW_ERRORS, ValueError):
    return None


def _scale_to_8_bits(image: Image.Image) -> Image.Image:
  """Scales a grey image of 16 or 32 bits, which Pillow would clip at 255.

  The scale is not fitted to each image's own range, since all of a problem's frames need the same
  scale.
  """
  levels = np.asarray(image)
  least, most = levels.min(), levels.max()
  has_16_bits = image.mode.startswith("I;16")
  if image.format == "PPM" and image.mode != "F":  # Pillow scales by the white in its header.
    scaled = levels >> 8
  elif least >= 0 and most <= 1 and (image.mode == "F" or most == 0):
    scaled = np.rint(levels * 255)
  elif least >= 0 and 16 <= most <= 255 and not has_16_bits:
    scaled = levels
  elif least >= 0 and _LEAST_16_BIT_WHITE <= most < 2**16 and image.mode != "F":
    scaled = levels >> 8
  else:
    raise ValueError(
      f"the picture has {16 if has_16_bits else 32} bits and values from {least:g} to {most:g}, so "
      "it is unclear which one is white; save it with 8 bits"
    )
  if "transparency" in image.info:
    scaled = np.where(levels == image.info["transparency"], 255, scaled)
  return Image.fromarray(scaled.astype(np.uint8))


def as_frame(image: Image.Image | np.ndarray) -> Frame:
  """Returns the uint8 RGB pixels of a PIL image, or of uint8 pixels with or without alpha."""
  if not isinstance(image, Image.Image):
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[-1] not in (3, 4):
      raise ValueError(f"expected a uint8 picture [H, W, 3 or 4]; got {pixels.dtype}{pixels.shape}")
    if pixels.shape[-1] == 3 and 0 < min(pixels.shape) <= max(pixels.shape) <= MAX_PICTURE_SIDE:
      return pixels
    image = Image.fromarray(pixels)
  if not 0 < min(image.size) <= max(image.size) <= MAX_PICTURE_SIDE:
    raise ValueError(f"a picture has 1 to {MAX_PICTURE_SIDE} pixels a side; got {image.size}")
  return np.asarray(_to_upright_rgb(image))


def png_bytes(frame: Frame) -> bytes:
  """Returns a frame encoded as PNG."""
  buffer = io.BytesIO()
  Image.fromarray(frame).save(buffer, "PNG")
  return buffer.getvalue()


def matplotlib_font(name: str, size: int) -> ImageFont.FreeTypeFont:
  """Loads one of the fonts that come with Matplotlib, without that slow import."""
  package = importlib.util.find_spec("matplotlib")
  assert package and package.origin
  return ImageFont.truetype(Path(package.origin).parent / f"mpl-data/fonts/ttf/{name}.ttf", size)
