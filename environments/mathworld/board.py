"""A state as a picture: the person's badge, then a bead for each thing held, ten to a cell."""

import colorsys
import functools

import numpy as np

from mvot_jax.environments.art import CELL_PIXELS, Canvas, mosaic
from mvot_jax.environments.mathworld.generator import MOST_HELD, NAMES
from mvot_jax.episode import Frame

SIZE = 4
_BEADS_IN_A_CELL = 10


def draw(agent: str, quantity: int) -> Frame:
  """With no `agent`, the empty board that a story starts from."""
  if agent not in ("", *NAMES) or not 0 <= quantity <= MOST_HELD:
    raise ValueError(f"the board shows up to {MOST_HELD} things, of one of {', '.join(NAMES)}")
  starts = range(0, MOST_HELD, _BEADS_IN_A_CELL)
  counts = (min(max(quantity - start, 0), _BEADS_IN_A_CELL) for start in starts)
  return mosaic([_badge(agent), *map(_beads, counts)], SIZE)


def read(frame: Frame) -> tuple[str, int] | None:
  """The badge's owner and the number of beads; None unless the first cell alone is a badge."""
  if frame.shape[:2] != (SIZE * CELL_PIXELS,) * 2:
    return None
  cells = frame.reshape(SIZE, CELL_PIXELS, SIZE, -1).swapaxes(1, 2).reshape(SIZE**2, -1)
  meanings, tiles = _known_tiles()
  nearest = np.argmax(cells @ (2 * tiles.T) - np.sum(tiles**2, axis=1), axis=1)
  agent, *counts = (meanings[index] for index in nearest)
  beads = [count for count in counts if isinstance(count, int)]
  return (agent, sum(beads)) if agent in NAMES and len(beads) == len(counts) else None  # type: ignore[return-value]


@functools.cache
def _known_tiles() -> tuple[list[str | int], np.ndarray]:
  names, counts = ["", *NAMES], range(_BEADS_IN_A_CELL + 1)
  tiles = np.array([*map(_badge, names), *map(_beads, counts)], float)
  return [*names, *counts], tiles.reshape(len(tiles), -1)


@functools.cache
def _badge(agent: str) -> Frame:
  canvas, colour = Canvas("white"), "#8a8f99"
  if agent:
    channels = colorsys.hsv_to_rgb(NAMES.index(agent) / len(NAMES), 0.85, 0.7)
    colour = "#" + bytes(round(255 * channel) for channel in channels).hex()
  canvas.disc((16, 16), 15, colour)
  canvas.text((16, 16), agent[:1] or "?", 24, "white")
  return canvas.pixels()


@functools.cache
def _beads(count: int) -> Frame:
  canvas = Canvas("white")
  canvas.box((1, 1), (31, 31), "#f1ead9")
  for row, col in (divmod(bead, 5) for bead in range(count)):
    x, y = 2.5 + 5.6 * col, 3 + 14 * row
    canvas.box((x, y), (x + 4.5, y + 12), "#23407a")
  return canvas.pixels()
