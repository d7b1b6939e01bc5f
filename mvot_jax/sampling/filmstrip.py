"""A trace as one picture, or as an animation."""

import functools
import importlib.util
import io
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from mvot_jax.episode import Frame

Panel = tuple[Frame, str]  # A frame, and the words above it.

_SIDE, _GAP, _TEXT_HEIGHT, _COLUMNS = 192, 12, 42, 8
_LARGE_FRAME = 512  # In pixels. A drawn frame beyond it has too many cells for the usual side.
_LINE_CHARACTERS, _VERDICT_CHARACTERS = 27, 400
_FONT = "mpl-data/fonts/ttf/DejaVuSans.ttf"
_FRAME_MS, _LAST_FRAME_MS = 700, 2500


def draw_filmstrip(panels: Sequence[Panel], verdict: str, side: int = 0) -> Frame:
  columns, rows = max(1, min(len(panels), _COLUMNS)), -(-len(panels) // _COLUMNS)
  side = side or _side(panels)
  tallest = max((frame.shape[0] / frame.shape[1] for frame, _ in panels), default=1)
  height = max(_GAP, round(side * min(1, tallest)))
  across, down = side + _GAP, height + _TEXT_HEIGHT + _GAP
  sheet = Image.new("RGB", (_GAP + columns * across, rows * down + _TEXT_HEIGHT + _GAP), "white")
  draw, font = ImageDraw.Draw(sheet), _font(13)
  for index, (frame, words) in enumerate(panels):
    x, y = _GAP + index % columns * across, _TEXT_HEIGHT + index // columns * down
    lines = textwrap.fill(words, _LINE_CHARACTERS, max_lines=2, placeholder="...")
    draw.text((x, y - 4), lines, "black", font, anchor="ld", spacing=2)
    picture = ImageOps.contain(Image.fromarray(frame), (side, height), Image.Resampling.LANCZOS)
    sheet.paste(picture, (x, y))
  verdict = textwrap.shorten(verdict, _VERDICT_CHARACTERS, placeholder="...")
  size = 20 * min(1, (sheet.width - 2 * _GAP) / max(_font(20).getlength(verdict), 1))
  draw.text((_GAP, rows * down + _GAP), verdict, "black", _font(max(int(size), 6)))
  return np.asarray(sheet)


def _side(panels: Sequence[Panel]) -> int:
  return _SIDE * (2 if any(len(frame) > _LARGE_FRAME for frame, _ in panels[1:]) else 1)


def _font(size: int) -> ImageFont.FreeTypeFont:
  """Pillow's own has little beyond ASCII. Importing Matplotlib for its font would be slow."""
  package = importlib.util.find_spec("matplotlib")
  assert package and package.origin
  return ImageFont.truetype(Path(package.origin).parent / _FONT, size)


def gif_bytes(panels: Sequence[Panel], verdict: str) -> bytes:
  """One panel at a time, and the verdict under the last."""
  draw = functools.partial(draw_filmstrip, side=_side(panels))
  stills = [*(draw([panel], "") for panel in panels[:-1]), draw(panels[-1:], verdict)]
  size = max(still.shape[1::-1] for still in stills)
  first, *rest = (
    ImageOps.pad(Image.fromarray(x), size, color="white", centering=(0, 0)) for x in stills
  )
  durations, buffer = [*[_FRAME_MS] * len(rest), _LAST_FRAME_MS], io.BytesIO()
  first.save(buffer, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
  return buffer.getvalue()
