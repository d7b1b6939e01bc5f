"""A row's pictures, inline or by path. Each is decoded when it is needed. No URL is fetched."""

import base64
import binascii
import dataclasses
import re
from typing import Any

from etils import epath

from mvot_jax.environments.formats import broken_rows
from mvot_jax.episode import Frame
from mvot_jax.io import files, image_files

_DATA_URL = re.compile(r"data:[\w/+.;=-]*?base64,")
_LONGEST_PATH = 1024
_BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")  # Of PNG, JPEG, GIF and WebP.
_INNER_FIELDS = ("bytes", "path", "image", "image_url", "url")


@dataclasses.dataclass(frozen=True, eq=False)
class Picture:
  place: str
  content: bytes | epath.Path
  shrinks: bool = True  # Whether one that is over the limit is scaled down, or refused.

  def __call__(self) -> Frame:
    with broken_rows.reading(self.place):
      if isinstance(self.content, bytes):
        return image_files.decode_picture(self.content, shrink=self.shrinks)
      return image_files.read_picture(self.content, shrink=self.shrinks)


def is_empty(value: Any) -> bool:
  """As a column is, in a row that has fewer pictures than others."""
  if isinstance(value, dict):
    return all(is_empty(value.get(name)) for name in _INNER_FIELDS)
  return value is None or value != value or value in ("", b"", [])


def content_of(value: Any, folder: epath.Path) -> bytes | epath.Path:
  """Takes bytes, base64, a path, or an object that holds one of those."""
  if is_empty(value):
    raise ValueError("the picture is missing")
  if isinstance(value, dict):
    return content_of(next(x for x in map(value.get, _INNER_FIELDS) if not is_empty(x)), folder)
  if isinstance(value, bytes):
    return value
  if not isinstance(value, str):
    raise ValueError(f"expected a picture's bytes or path; got {value!r:.60}")
  start = _DATA_URL.match(value := value.strip())
  if start or value.startswith(_BASE64_STARTS) or len(value) > _LONGEST_PATH:
    try:
      return base64.b64decode(value[start.end() if start else 0 :])
    except (binascii.Error, ValueError) as error:
      raise ValueError(f"the picture is truncated or invalid base64: {error}") from error
  if files.is_remote(name := value.removeprefix("file://").replace("\\", "/")):
    raise ValueError(f"{name:.80} is a URL, and none is fetched; download it, and give its path")
  for base in (folder, folder.parent):  # A set's shards often lie in a subfolder.
    if (path := base / name).exists() and not path.is_dir():
      return path
  raise ValueError(f"{folder / name}: no such picture")
