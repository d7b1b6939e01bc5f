"""Rows of frames as one picture."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mvot_jax.environments.protocol import Frame

_SIDE, _GAP, _LABEL_WIDTH = 120, 6, 170


def draw_sheet(rows: Mapping[str, Sequence[Frame]], titles: Sequence[str]) -> Frame:
  """Each row has a label, and each column a title. Frames beyond the last title are left out."""
  pitch, top, font = _SIDE + _GAP, 24, ImageFont.load_default(14)
  sheet = Image.new("RGB", (_LABEL_WIDTH + len(titles) * pitch, top + len(rows) * pitch), "white")
  draw = ImageDraw.Draw(sheet)
  for column, title in enumerate(titles):
    draw.text((_LABEL_WIDTH + column * pitch, top - 4), title, "black", font, anchor="ld")
  for row, (label, frames) in enumerate(rows.items()):
    draw.text((_GAP, top + row * pitch + _SIDE // 2), label, "black", font, anchor="lm")
    for column, frame in enumerate(frames[: len(titles)]):
      small = Image.fromarray(frame).resize((_SIDE, _SIDE), Image.Resampling.BOX)
      sheet.paste(small, (_LABEL_WIDTH + column * pitch, top + row * pitch))
  return np.asarray(sheet)
