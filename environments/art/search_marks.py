"""What a drawn search adds to a cell: an arrow, and a glow if it is in the newest ring."""

from collections.abc import Sequence

import numpy as np

from mvot_jax.environments.art.canvas import Canvas, Point, turned
from mvot_jax.environments.protocol import Frame

FRONT, WALKED = "front", "walked"
_GLOW, _GLOW_SHARE = np.array([255, 190, 20]), 0.45
_BLUE, _RED, _CYAN, _GREEN = "#1646c8", "#e0241c", "#38c8ff", "#5ce05c"
_HEAD: list[Point] = [(21, 8), (29.5, 16), (21, 24)]
_RIM: list[Point] = [(19, 4), (30, 14), (30, 18), (19, 28)]  # Sets the head off from the agent.
_ARROW: list[Point] = [(7, 13.5), (18, 13.5), (18, 8), (28, 16), (18, 24), (18, 18.5), (7, 18.5)]
_SQUARE: list[Point] = [(7, 7), (25, 7), (25, 25), (7, 25)]


def with_arrow(tile: Frame, move: str | None, shade: str, has_agent: bool) -> Frame:
  canvas = Canvas(_shaded(tile, shade))
  if move and has_agent:
    canvas.polygon(turned(_RIM, move), "white")
  if move:
    shape = _HEAD if has_agent else _ARROW
    canvas.polygon(turned(shape, move), _RED if shade == WALKED else _BLUE)
  return canvas.pixels()


def with_two_marks(tile: Frame, actions: Sequence[str | None], shade: str) -> Frame:
  """One for each part of a job, in opposite corners. An action that is no move is a square."""
  canvas = Canvas(_shaded(tile, shade))
  for action, colour, corner in zip(actions, (_CYAN, _GREEN), (-1, 13), strict=True):
    if action:
      shape = turned(_ARROW, action) if action in ("up", "down", "left", "right") else _SQUARE
      canvas.polygon([(corner + 0.62 * x, corner + 0.62 * y) for x, y in shape], colour)
  return canvas.pixels()


def _shaded(tile: Frame, shade: str) -> Frame:
  share = _GLOW_SHARE * (shade == FRONT)
  return np.rint((1 - share) * tile + share * _GLOW).astype(np.uint8)
