"""The pictures that the probe shows: one step of a story, or all of it."""

import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mvot_jax.environments.mathworld.stories import State, Story, Transfer
from mvot_jax.episode import Frame

_WIDTH, _STEP_HEIGHT = 512, 224
_BOX_WIDTH, _BOX_HEIGHT = 168, 84
_CHAIN_PITCH, _CHAIN_ROWS = 156, 4
_INK, _FILL = "#14181f", "#e8eefb"

_Point = tuple[float, float]


def signed_step(first: State, transfer: Transfer) -> Frame:
  """The paper's picture: two unknown quantities, linked by the signed change."""
  boxes = [(f"{first.agent}, {when}", "?") for when in ("before", "after")]
  return _step(boxes, f"{transfer.change:+d}", first.things)


def named_step(first: State, transfer: Transfer) -> Frame:
  """Says what the sentence says: who hands how many to whom. The sign is left to infer."""
  people = [transfer.other or "Someone", first.agent]
  boxes = [("", name) for name in (people if transfer.change > 0 else people[::-1])]
  return _step(boxes, f"gives {abs(transfer.change)}", first.things)


def whole_story(story: Story) -> Frame:
  """The first quantity and every change, as a chain that winds down and up the columns."""
  places = [divmod(step, _CHAIN_ROWS) for step in range(story.depth + 1)]
  centres = [
    (128 + 300 * col, 72 + _CHAIN_PITCH * (_CHAIN_ROWS - 1 - row if col % 2 else row))
    for col, row in places
  ]
  width, height = (max(axis) for axis in zip(*centres, strict=True))
  sheet = _Sheet(max(_WIDTH // 2, width + 128), height + 112)
  for step, centre in enumerate(centres):
    when = "at first" if not step else "at the end" if step == story.depth else "then"
    sheet.box(centre, f"{story.first.agent}, {when}", "?" if step else str(story.first.quantity))
  for start, end, transfer in zip(centres, centres[1:], story.transfers, strict=False):
    sheet.link(start, end, f"{transfer.change:+d}")
  sheet.text((sheet.image.width / 2, height + 80), story.first.things, 24, _WIDTH // 2)
  return np.asarray(sheet.image)


def _step(boxes: list[tuple[str, str]], label: str, things: str) -> Frame:
  sheet = _Sheet(_WIDTH, _STEP_HEIGHT)
  left, right = (100, 96), (_WIDTH - 100, 96)
  for centre, (title, content) in zip((left, right), boxes, strict=True):
    sheet.box(centre, title, content)
  sheet.link(left, right, label)
  sheet.text((_WIDTH / 2, 184), things, 28, _WIDTH)
  return np.asarray(sheet.image)


class _Sheet:
  def __init__(self, width: int, height: int):
    self.image = Image.new("RGB", (width, height), "white")
    self._draw = ImageDraw.Draw(self.image)

  def text(self, centre: _Point, text: str, size: float, room: float) -> None:
    size *= min(1, (room - 12) / max(1, ImageFont.load_default(size).getlength(text)))
    self._draw.text(centre, text, _INK, ImageFont.load_default(max(size, 1)), anchor="mm")

  def box(self, centre: _Point, title: str, content: str) -> None:
    (x, y), across, down = centre, _BOX_WIDTH / 2, _BOX_HEIGHT / 2
    self._draw.rounded_rectangle((x - across, y - down, x + across, y + down), 10, _FILL, _INK, 3)
    self.text((x, y - 22), title, 20, _BOX_WIDTH)
    self.text((x, y + 14 * bool(title)), content, 40, _BOX_WIDTH)

  def link(self, start: _Point, end: _Point, label: str) -> None:
    """An arrow between two boxes in a row or a column."""
    length = math.dist(start, end)
    along = np.subtract(end, start) / length
    aside, gap = np.abs(along[::-1]), 4 + np.abs(along) @ (_BOX_WIDTH / 2, _BOX_HEIGHT / 2)
    tail, tip = start + gap * along, end - gap * along
    self._draw.line([tuple(tail), tuple(tip - 14 * along)], _INK, 4)
    barbs = [tip - 18 * along + side * aside for side in (-10, 10)]
    self._draw.polygon([tuple(point) for point in (tip, *barbs)], _INK)
    x, y = (tail + tip) / 2 + aside * (52, -30)
    self.text((x, y), label, 38, 136)
