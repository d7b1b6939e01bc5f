"""The art that the reader trains on: grids in random colours, lines, fonts, markers and margins."""

import functools
import io
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from mvot_jax.environments.grid import pick
from mvot_jax.environments.reader.lattice import Lattice
from mvot_jax.episode import Frame
from mvot_jax.io.image_files import matplotlib_font

_CELL = 64  # A grid is drawn at this scale, and then resized.
_PAD = _CELL // 2
# These come with Matplotlib. An empty name stands for Pillow's own.
_FONTS = (
  *("", "", "DejaVuSans", "DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono"),
  *("DejaVuSansMono-Bold", "DejaVuSerif", "DejaVuSerif-Bold", "STIXGeneral", "STIXGeneralBol"),
  *("STIXGeneralItalic", "cmb10", "cmr10", "cmss10", "cmss10", "cmtt10"),
)
_OTHER_SIGNS = "???#*@%&+xXkmwEFHKMNRUVW"
_SHAPES = ("disc", "disc", "ring", "square", "fill", "cross", "plus", "polygon", "letter", "sprite")

Colour = tuple[int, ...]


class Example(NamedTuple):
  """A picture, where its grid lies, and which of the network's outputs are true of each cell."""

  picture: Frame
  lattice: Lattice
  labels: Bool[np.ndarray, "N outputs"]


def line_maze(rng: np.random.Generator, size: int, markers: int) -> Example:
  """Draws thin or thick walls between cells, perhaps over a faint grid."""
  floor, ink = _floor_and_ink(rng, may_be_dark=True)
  sheet = _Sheet(size, floor)
  share, half = rng.uniform(0.25, 0.6), round(_CELL * _log_uniform(rng, 0.015, 0.15))
  across, down = rng.random((2, size + 1, size)) < share
  for walls in (across, down):
    walls[[0, -1]] = rng.random((2, size)) < pick(rng, (1.0, 1.0, 0.9))
  if rng.random() < 0.6:
    faint, width = _mix(floor, ink, rng.uniform(0.03, 0.22)), int(rng.integers(1, half + 1))
    for index in range(size + 1):
      sheet.bar((0, index), (size, index), width, faint)
      sheet.bar((index, 0), (index, size), width, faint)
  is_marked = _choose_cells(rng, size, markers)
  for row, column in np.argwhere(is_marked):
    _draw_marker(rng, sheet, (row, column), [floor], ink, reach=0.5 - half / _CELL)
  for line, cell in np.argwhere(across):
    sheet.bar((cell, line), (cell + 1, line), half, ink)
  for line, cell in np.argwhere(down):
    sheet.bar((line, cell), (line, cell + 1), half, ink)
  if rng.random() < 0.3:
    for corner in np.ndindex(size + 1, size + 1):
      sheet.bar(corner, corner, half, ink)
  labels = np.stack([across[:-1], across[1:], down[:-1].T, down[1:].T, is_marked], axis=-1)
  return Example(*sheet.photograph(rng, half, least_cell=10), labels.reshape(size**2, -1))


def block_maze(rng: np.random.Generator, size: int, markers: int) -> Example:
  """Draws walls that are whole cells, either plain or as textured tiles such as pools in ice."""
  floor, ink = _floor_and_ink(rng, may_be_dark=False)
  sheet, is_wall = _Sheet(size, floor), rng.random((size, size)) < rng.uniform(0.12, 0.55)
  if size > 5 and rng.random() < 0.3:
    is_wall[[0, -1]] = is_wall[:, [0, -1]] = True
  is_marked = _choose_cells(rng, size, markers)
  is_wall &= ~is_marked | (rng.random((size, size)) < 0.1)
  tiles = _block_tiles(rng, floor, ink)
  for row, column in np.ndindex(size, size):
    sheet.image.paste(tiles[int(is_wall[row, column])], sheet.point(column, row))
  for row, column in np.argwhere(is_marked):
    _draw_marker(rng, sheet, (row, column), [floor, ink], None, may_fill=not is_wall[row, column])
  labels = np.stack([~is_wall & ~is_marked, is_wall & ~is_marked, is_marked & ~is_wall], axis=-1)
  return Example(*sheet.photograph(rng, 0, least_cell=8), labels.reshape(size**2, -1))


def sudoku(rng: np.random.Generator, size: int, markers: int) -> Example:
  """Prints random digits in a grid, each a little distorted. It ignores `markers`."""
  floor, ink = _floor_and_ink(rng, may_be_dark=True)
  sheet, digits = _Sheet(size, floor), rng.integers(1, 10, (size, size))
  digits *= rng.random((size, size)) < rng.uniform(0.3, 0.9)
  digits[rng.random((size, size)) < 0.08] = -1  # Another sign, which is of no class.
  shade, shading = _mix(floor, _random_colour(rng), 0.2), pick(rng, (0, 0, 1, 3))
  font, height, shift = pick(rng, _FONTS), rng.uniform(0.4, 0.9), rng.normal(0, 0.04, 2)
  weight, colour = pick(rng, (-2, -1, -1, 0, 0, 0, 1)), _mix(ink, _random_colour(rng), 0.2)
  for row, column in np.ndindex(size, size):
    corner = sheet.point(column, row)
    if shading and (row // shading + column // shading) % 2:
      sheet.image.paste(shade, (*corner, *sheet.point(column + 1, row + 1)))
    if digits[row, column]:
      sign = str(digits[row, column]) if digits[row, column] > 0 else pick(rng, _OTHER_SIGNS)
      glyph = _glyph(sign, font, weight)
      sheet.image.paste(colour, corner, _distorted(rng, glyph, height, shift))
  thin = int(rng.integers(1, 3))
  thick, line = thin + int(rng.integers(3)), _mix(floor, ink, pick(rng, (1.0, 1.0, 0.6, 0.25)))
  for index in sorted(range(size + 1), key=lambda index: index % 3 == 0):
    style = (thick, ink) if index % 3 == 0 and thick > thin else (thin, line)
    sheet.bar((0, index), (size, index), *style)
    sheet.bar((index, 0), (index, size), *style)
  labels = digits.reshape(-1, 1) == np.arange(10)
  return Example(*sheet.photograph(rng, thick, least_cell=22), labels)


class _Sheet:
  """A grid that is being drawn, in coordinates (x, y) that count cells."""

  def __init__(self, size: int, floor: Colour):
    self._size, self._floor = size, floor
    self.image = Image.new("RGB", (size * _CELL + 2 * _PAD,) * 2, floor)
    self.draw = ImageDraw.Draw(self.image)

  def point(self, x: float, y: float) -> tuple[int, int]:
    return round(_PAD + x * _CELL), round(_PAD + y * _CELL)

  def bar(self, start: tuple[int, ...], end: tuple[int, ...], half: int, colour: Colour) -> None:
    """Draws a line that is twice `half` pixels wide."""
    (left, top), (right, bottom) = self.point(*start), self.point(*end)
    self.draw.rectangle((left - half, top - half, right + half - 1, bottom + half - 1), colour)

  def photograph(
    self, rng: np.random.Generator, overhang: int, least_cell: int
  ) -> tuple[Frame, Lattice]:
    """Returns the grid as a file might hold it: resized, in a margin, blurred and compressed."""
    kept = pick(rng, (0, overhang, overhang))
    image = self.image.crop((_PAD - kept,) * 2 + (self.image.width - _PAD + kept,) * 2)
    side = round(image.width * _log_uniform(rng, least_cell, _CELL) / _CELL)
    edge = kept * side / image.width
    image = image.resize((side, side), pick(rng, (Image.Resampling.BOX, Image.Resampling.BICUBIC)))
    left, top = rng.integers(4, 40, 2) * (rng.random() < 0.5)
    paper = pick(rng, (self._floor, (255, 255, 255)))
    page = Image.new("RGB", (side + 2 * left, side + 2 * top), paper)
    page.paste(image, (left, top))
    if rng.random() < 0.15:
      page = page.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 0.8)))
    if rng.random() < 0.3:
      page.save(file := io.BytesIO(), "JPEG", quality=int(rng.integers(50, 95)))
      page = Image.open(file)
    box = left + edge, top + edge, left + side - edge, top + side - edge
    return np.asarray(page), Lattice(*box, self._size)


def _block_tiles(rng: np.random.Generator, floor: Colour, ink: Colour) -> list[Image.Image]:
  """Returns the tile of a floor and that of a wall."""
  is_textured, has_lines = rng.random(2) < 0.45
  tiles = [Image.new("RGB", (_CELL, _CELL), floor) for _ in range(2)]
  inset = rng.uniform(0, 0.15) * _CELL
  x, y = rng.uniform(-1, 1, 2) * inset
  shape = x + inset, y + inset, x + _CELL - inset, y + _CELL - inset
  if is_textured:
    outline, rim = _mix(ink, _random_colour(rng), 0.5), int(rng.integers(2, 7))
    radius = int(rng.integers(int(_CELL / 2 - inset - 2)))
    ImageDraw.Draw(tiles[1]).rounded_rectangle(shape, radius, ink, outline, rim)
  else:
    tiles[1].paste(ink, (0, 0, _CELL, _CELL))
  line, width = _mix(floor, ink, rng.uniform(0.1, 0.9)), int(rng.integers(1, 6))
  for tile, colour, strength in zip(
    tiles, (floor, ink), (0.25, rng.uniform(0.2, 0.7)), strict=True
  ):
    draw = ImageDraw.Draw(tile)
    for _ in range(int(rng.integers(6, 30)) * is_textured):
      stroke = rng.uniform(0.1, 0.9, 2) * _CELL + rng.normal(0, 5, (2, 2))
      draw.line(stroke.ravel().tolist(), _mix(colour, _random_colour(rng), strength), 4)
    if has_lines:
      draw.rectangle((0, 0, _CELL - 1, _CELL - 1), None, line, width)
  return tiles


def _draw_marker(
  rng: np.random.Generator,
  sheet: _Sheet,
  cell: tuple[int, int],
  unlike: list[Colour],
  ink: Colour | None,
  reach: float = 0.5,
  may_fill: bool = True,
) -> None:
  """Draws a shape within `reach` of a cell's centre, in a colour `unlike` these, or in `ink`."""
  shape, colour = pick(rng, _SHAPES), _colour_unlike(rng, unlike)
  if shape == "fill" and may_fill:
    colour, radius = _colour_unlike(rng, [*unlike, ink or unlike[0]]), reach * _CELL
  else:
    radius = rng.uniform(0.11, min(0.42, reach - 0.04)) * _CELL
    colour = ink if ink and rng.random() < 0.1 else colour
  x, y = sheet.point(cell[1] + 0.5, cell[0] + 0.5)
  draw, box = sheet.draw, (x - radius, y - radius, x + radius, y + radius)
  width = max(3, round(radius * rng.uniform(0.2, 0.5)))
  if shape in ("square", "fill"):
    draw.rectangle(box, colour)
  elif shape in ("disc", "ring"):
    draw.ellipse(box, colour if shape == "disc" else None, colour, width)
  elif shape in ("cross", "plus"):
    for dx, dy in [(1, 1), (1, -1)] if shape == "cross" else [(1, 0), (0, 1)]:
      draw.line((x - dx * radius, y - dy * radius, x + dx * radius, y + dy * radius), colour, width)
  elif shape == "polygon":
    draw.regular_polygon((x, y, radius + 2), int(rng.integers(3, 6)), rng.uniform(0, 360), colour)
  elif shape == "letter":
    font = _font(pick(rng, _FONTS), round(max(26, 2.2 * radius)))
    draw.text((x, y), pick(rng, "SGEABX"), colour, font, "mm", stroke_width=1)
  else:
    for dx, dy in rng.uniform(-0.5, 0.5, (6, 2)) * radius:
      draw.circle((x + dx, y + dy), 2 + radius / 2, _colour_unlike(rng, unlike))


@functools.cache
def _font(name: str, height: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
  return matplotlib_font(name, height) if name else ImageFont.load_default(height)


@functools.cache
def _glyph(sign: str, font: str, weight: int) -> Image.Image:
  """Returns the mask of a sign in the middle of a square, with thinner or thicker strokes."""
  side = 4 * _CELL
  mask = Image.new("L", (side, side))
  left, top, right, bottom = _font(font, side).getbbox(sign)
  corner = (side - left - right) / 2, (side - top - bottom) / 2
  ImageDraw.Draw(mask).text(corner, sign, 255, _font(font, side))
  if weight > 0:
    mask = mask.filter(ImageFilter.MaxFilter(7))
  elif weight < 0 and not font.startswith(("cmr", "cmb", "STIX")):  # Hairlines would vanish.
    mask = mask.filter(ImageFilter.MinFilter(1 - 4 * weight))
  return mask.reduce(4)


def _distorted(
  rng: np.random.Generator, glyph: Image.Image, height: float, shift: np.ndarray
) -> Image.Image:
  """Returns a glyph at a share of its height, shifted by some cells, and bent at random."""
  corners = np.array([(-1, -1), (-1, 1), (1, 1), (1, -1)]) * [rng.uniform(0.85, 1.25), 1]
  corners = (corners + rng.normal(0, 0.07, (4, 2)) - 2 * shift) / height
  quad = ((corners + 1) * _CELL / 2).ravel().tolist()
  return glyph.transform(glyph.size, Image.Transform.QUAD, quad, Image.Resampling.BILINEAR)


def _choose_cells(rng: np.random.Generator, size: int, count: int) -> np.ndarray:
  return (rng.permutation(size**2) < count).reshape(size, size)


def _floor_and_ink(rng: np.random.Generator, may_be_dark: bool) -> tuple[Colour, Colour]:
  floor = _mix((255, 255, 255), _random_colour(rng), pick(rng, (0.0, 0.1, 0.3)))
  ink = _mix((0, 0, 0), _random_colour(rng), pick(rng, (0.0, 0.3, 0.6, 1.0)))
  if np.mean(floor) - np.mean(ink) < 50:
    ink = _mix(ink, (0, 0, 0), 0.35)
  return (ink, floor) if may_be_dark and rng.random() < 0.15 else (floor, ink)


def _colour_unlike(rng: np.random.Generator, others: list[Colour]) -> Colour:
  while True:
    colour = _random_colour(rng)
    if np.linalg.norm(np.subtract(others, colour), axis=1).min() > 100:
      return colour


def _random_colour(rng: np.random.Generator) -> Colour:
  return tuple(np.clip(rng.integers(-60, 316, 3), 0, 255).tolist())


def _mix(first: Colour, second: Colour, share: float) -> Colour:
  return tuple(round(a + share * (b - a)) for a, b in zip(first, second, strict=True))


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
  return low * (high / low) ** rng.random()
