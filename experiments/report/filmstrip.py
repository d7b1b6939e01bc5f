"""A trace as one picture."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mvot_jax.decoding.trace import Trace
from mvot_jax.environments.protocol import Frame

_SIDE, _GAP, _TEXT_HEIGHT, _COLUMNS = 192, 12, 42, 8


def draw_filmstrip(first: Frame, trace: Trace) -> Frame:
  """The given picture, each imagined frame under its words, and the answer."""
  panels = [(first, "Given"), *((s.image, f"{s.text}\n{s.caption}") for s in trace.steps)]
  columns, rows = min(len(panels), _COLUMNS), -(-len(panels) // _COLUMNS)
  across, down = _SIDE + _GAP, _SIDE + _TEXT_HEIGHT + _GAP
  sheet = Image.new("RGB", (_GAP + columns * across, rows * down + _TEXT_HEIGHT + _GAP), "white")
  draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
  for index, (frame, words) in enumerate(panels):
    x, y = _GAP + index % columns * across, _TEXT_HEIGHT + index // columns * down
    draw.text((x, y - 4), words.strip(), "black", font, anchor="ld", spacing=2)
    sheet.paste(Image.fromarray(frame).resize((_SIDE, _SIDE), Image.Resampling.LANCZOS), (x, y))
  verdict = "No answer." if trace.answer is None else f"The answer is {trace.answer}."
  draw.text((_GAP, rows * down + _GAP), verdict, "black", ImageFont.load_default(22))
  return np.asarray(sheet)
