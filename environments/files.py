"""Reading JSON and pictures, with errors that name the file and the cause."""

import contextlib
import glob as patterns
import io
import json
import re
import struct
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath
from PIL import ExifTags, Image

from mvot_jax.environments import bugs, fields
from mvot_jax.environments.protocol import Frame

MAX_PICTURE_SIDE = 4096
MAX_SHRUNK_PIXELS = 170_000_000  # Pillow itself refuses a little more.
_MAX_NESTING = 100
_DARKEST_DEEP_PICTURE = 2**12  # With 16 bits, all levels below this come out nearly black.
_UPRIGHT = {
  2: Image.Transpose.FLIP_LEFT_RIGHT,
  3: Image.Transpose.ROTATE_180,
  4: Image.Transpose.FLIP_TOP_BOTTOM,
  5: Image.Transpose.TRANSPOSE,
  6: Image.Transpose.ROTATE_270,
  7: Image.Transpose.TRANSVERSE,
  8: Image.Transpose.ROTATE_90,
}
_PILLOW_ERRORS = (OSError, SyntaxError, TypeError, KeyError, IndexError, EOFError, struct.error)
_TOO_DEEP = "the JSON is nested too deeply"
_NOT_UTF8 = "not UTF-8 text; if it is UTF-16 or in a Windows code page, save it again as UTF-8"
_NOT_SPACE = re.compile(r"\S")


@contextlib.contextmanager
def within(where: object) -> Iterator[None]:
  """Says where bad data is. Only a ValueError is bad data: any other error passes, as a bug."""
  try:
    yield
  except json.JSONDecodeError as error:
    raise ValueError(f"{where}: truncated or invalid JSON: {error}") from error
  except UnicodeDecodeError as error:
    raise ValueError(f"{where}: {_NOT_UTF8}") from error
  except ValueError as error:
    raise ValueError(f"{where}: {error}") from error


@contextlib.contextmanager
def located(where: object) -> Iterator[None]:
  """`within`, for a few lines that take a record apart with no checks of their own.

  There a TypeError is most likely the record's fault. It may be a bug, so its place is given too.
  """
  with within(where):
    try:
      yield
    except (KeyError, TypeError, IndexError, AttributeError, RecursionError) as error:
      is_missing = isinstance(error, KeyError)
      cause = f"the field {error} is missing" if is_missing else "a field has the wrong type"
      raise ValueError(f"{cause}, or else this is a bug {bugs.describe(error)}") from error


def is_remote(path: object) -> bool:
  """Whether it is in a bucket, such as gs://."""
  return "://" in str(path)


def absolute(path: epath.Path) -> epath.Path:
  """`resolve` would take a bucket's path for a relative one."""
  return path if is_remote(path) else path.resolve()


def glob(folder: epath.Path, pattern: str) -> Iterator[epath.Path]:
  """Yields the matches below a folder. `folder.glob` would take a name like lr[1] for a pattern."""
  return (folder if is_remote(folder) else epath.Path(patterns.escape(str(folder)))).glob(pattern)


def read_bytes(path: epath.Path) -> bytes:
  if not path.exists():
    raise FileNotFoundError(f"{path}: no such file")
  return path.read_bytes()


def read_text(path: epath.Path) -> str:
  with within(path):
    text = read_bytes(path).decode("utf-8-sig")
    if "\0" in text[:2]:  # UTF-16 with no byte-order mark is valid UTF-8, half of it zeros.
      raise ValueError(_NOT_UTF8)
  return text


def read_json(path: epath.Path) -> Any:
  with _parsing(path):
    return json.loads(read_bytes(path))


def parse_json(text: str, checks_nesting: bool = True) -> Any:
  try:
    value = json.loads(text)
  except RecursionError:
    raise ValueError(_TOO_DEEP) from None
  if checks_nesting:
    check_nesting(value)
  return value


def check_nesting(value: Any) -> None:
  """Refuses lists and objects so deep that printing or comparing them could exhaust the stack."""
  level = [value]
  for _ in range(_MAX_NESTING):
    containers = [item for item in level if isinstance(item, dict | list)]
    if not containers:
      return
    level = [x for each in containers for x in (each.values() if isinstance(each, dict) else each)]
  raise ValueError(f"{_TOO_DEEP}; the limit is {_MAX_NESTING} levels")


def read_optional_json(path: epath.Path) -> Any:
  """A missing file reads as an empty object."""
  return read_json(path) if path.exists() else {}


def read_versioned(path: epath.Path, newest_version: int) -> dict[str, Any]:
  record = read_json(path)
  with within(path):
    record = fields.as_object(record, ["format_version"])
    check_version(fields.get(record, "format_version"), newest_version)
  return record


def check_version(version: Any, newest_version: int) -> None:
  if not isinstance(version, int | float):
    raise ValueError(f"format_version must be a number; got {version!r:.40}")
  if version > newest_version:
    raise ValueError(f"format version {version} needs a newer mvot-jax")


def read_records(path: epath.Path) -> Iterator[tuple[str, int, Any]]:
  """Reads JSON Lines, or one JSON array. A record may spread over several lines.

  Yields each record after its place, for messages, and its number: its line, or in an array the
  line that it would have in JSON Lines.
  """
  text, decoder = io.StringIO(read_text(path), newline=None).read(), json.JSONDecoder()
  start = number = 0
  line, following = 1, _after_space(text, 0)
  while following < len(text):
    line, start = line + text.count("\n", start, following), following
    with _parsing(where := f"{path}, line {line}"):
      record, end = decoder.raw_decode(text, start)
    following = _after_space(text, end)
    if isinstance(record, list) and not number and following == len(text):
      yield from ((f"{path}, item {n}", n, item) for n, item in enumerate(record, 1))
    else:
      yield where, (number := max(line, number + 1)), record


def read_json_lines(path: epath.Path) -> Iterator[tuple[int, Any]]:
  """Yields each record with its number."""
  return ((number, record) for _, number, record in read_records(path))


def _after_space(text: str, start: int) -> int:
  return found.start() if (found := _NOT_SPACE.search(text, start)) else len(text)


@contextlib.contextmanager
def _parsing(where: object) -> Iterator[None]:
  with within(where):
    try:
      yield
    except RecursionError:
      raise ValueError(_TOO_DEEP) from None


def whole_number(value: Any) -> int | None:
  """Reads 3, and the 3.0 or "3" that a data frame or a spreadsheet makes of it."""
  match = re.fullmatch(r"\s*([+-]?\d{1,15})(?:\.0*)?\s*", str(value))
  return int(match[1]) if match else None


def write_json(path: epath.Path, record: Any) -> None:
  _write_whole(path, json.dumps(record, indent=2) + "\n")


def write_json_lines(path: epath.Path, records: Any) -> None:
  _write_whole(path, "".join(json.dumps(record) + "\n" for record in records))


def read_picture(path: epath.Path, shrink: bool = False) -> Frame:
  data = read_bytes(path)
  with within(path):
    return decode_picture(data, shrink)


def decode_picture(data: bytes, shrink: bool = False) -> Frame:
  """Decodes a picture's file. The size in its header is checked before any pixel is decoded.

  Args:
    data: The file's bytes.
    shrink: Whether to scale down a picture that is over `MAX_PICTURE_SIDE`, and not refuse it.
  """
  limit = f"{MAX_SHRUNK_PIXELS:,} pixels" if shrink else f"{MAX_PICTURE_SIDE} pixels a side"
  too_large = ValueError(f"the picture is over the limit of {limit}")
  try:
    with warnings.catch_warnings():
      warnings.simplefilter("ignore")  # Of its size, where our limit is lower, and of odd EXIF.
      image = Image.open(io.BytesIO(data))
      if max(image.size) <= MAX_PICTURE_SIDE:
        return as_frame(image)
      if not shrink or image.width * image.height > MAX_SHRUNK_PIXELS:
        raise too_large
      scale = MAX_PICTURE_SIDE / max(image.size)
      image.draft(None, (max(1, int(image.width * scale)), max(1, int(image.height * scale))))
      shrunk = _upright_rgb(image)
      shrunk.thumbnail((MAX_PICTURE_SIDE, MAX_PICTURE_SIDE), Image.Resampling.BOX)
      return np.asarray(shrunk)
  except Image.DecompressionBombError:
    raise too_large from None
  except _PILLOW_ERRORS as error:
    raise ValueError("truncated, or not a picture") from error


def _upright_rgb(image: Image.Image) -> Image.Image:
  """Turns it as its EXIF says, and blends transparency over white."""
  image.load()  # This turns a TIFF, and drops its tag.
  turn = _turn_upright(image)
  if image.mode == "F" or image.mode.startswith("I"):
    image = _with_eight_bits(image)
  if image.has_transparency_data:
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
  image = image.convert("RGB")
  return image if turn is None else image.transpose(turn)


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
  """`ImageOps.exif_transpose` writes all the fields again, and fails on any that is malformed."""
  try:
    return _UPRIGHT.get(whole_number(image.getexif().get(ExifTags.Base.Orientation)) or 1)
  except (*_PILLOW_ERRORS, ValueError):
    return None


def _with_eight_bits(image: Image.Image) -> Image.Image:
  """Scales a grey picture of 16 or 32 bits, which Pillow would clip at 255.

  Each picture's own darkest and brightest pixel are no guide: a problem's frames must agree.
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
  elif least >= 0 and _DARKEST_DEEP_PICTURE <= most < 2**16 and image.mode != "F":
    scaled = levels >> 8
  else:
    raise ValueError(
      f"the picture has {16 if has_16_bits else 32} bits and values from {least:g} to {most:g}, so "
      "it is unclear which one is white; save it with 8 bits"
    )
  if "transparency" in image.info:
    scaled = np.where(levels == image.info["transparency"], 255, scaled)
  return Image.fromarray(scaled.astype(np.uint8))


def as_frame(picture: Image.Image | np.ndarray) -> Frame:
  """Takes a PIL image, or uint8 pixels with or without alpha."""
  if not isinstance(picture, Image.Image):
    pixels = np.asarray(picture)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[-1] not in (3, 4):
      raise ValueError(f"expected a uint8 picture [H, W, 3 or 4]; got {pixels.dtype}{pixels.shape}")
    if pixels.shape[-1] == 3 and 0 < min(pixels.shape) <= max(pixels.shape) <= MAX_PICTURE_SIDE:
      return pixels
    picture = Image.fromarray(pixels)
  if not 0 < min(picture.size) <= max(picture.size) <= MAX_PICTURE_SIDE:
    raise ValueError(f"a picture has 1 to {MAX_PICTURE_SIDE} pixels a side; got {picture.size}")
  return np.asarray(_upright_rgb(picture))


def squared(frame: Frame) -> Frame:
  """Stretches a user's picture. An oblong one would be taken for a plot, and lose its margin."""
  if (side := max(frame.shape[:2])) == min(frame.shape[:2]):
    return frame
  return np.asarray(Image.fromarray(frame).resize((side, side), Image.Resampling.NEAREST))


def png_bytes(frame: Frame) -> bytes:
  buffer = io.BytesIO()
  Image.fromarray(frame).save(buffer, "PNG")
  return buffer.getvalue()


def _write_whole(path: epath.Path, text: str) -> None:
  """An interrupted write leaves the old file, and two threads' writes do not mix."""
  if is_remote(path):  # An upload shows whole or not at all.
    path.write_text(text)
    return
  partial = path.parent / f"{path.name}.{threading.get_ident()}.partial"
  try:
    partial.write_text(text)
  except OSError as error:  # Such as a full disk.
    partial.unlink(missing_ok=True)
    raise OSError(error.errno, error.strerror or str(error), str(path)) from error
  partial.replace(path)
