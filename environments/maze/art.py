"""Maze cells: walls, a letter, and the red marks of the path."""

import functools

from mvot_jax.environments.art import Canvas, Point, turned
from mvot_jax.episode import Frame

_INK, _RED = "#1c2230", "#e0241c"
# Strokes, because fonts differ between machines. They sit in a corner, clear of the arrows.
_LETTERS: dict[str, list[list[Point]]] = {
  "A": [[(3.5, 13), (7.5, 3.5), (11.5, 13)], [(5, 10), (10, 10)]],
  "B": [
    [(4.5, 8), (4.5, 4), (9, 4), (10, 6), (8.5, 8), (11, 10), (9.5, 12.5), (4.5, 12.5), (4.5, 8)],
    [(4.5, 8), (8.5, 8)],
  ],
  "C": [[(11, 5), (8.5, 3.8), (5.5, 4.8), (4.2, 8.2), (5.5, 11.6), (8.5, 12.6), (11, 11.4)]],
  "D": [[(4.5, 8), (4.5, 4), (8, 4), (10.5, 5.8), (11.2, 8.2), (10.5, 10.7), (8, 12.5), (4.5, 12.5),
         (4.5, 8)]],
}  # fmt: skip
_ARROW = [(15, 14.8), (24, 14.8), (24, 12), (31.5, 16), (24, 20), (24, 17.2), (15, 17.2)]


@functools.cache
def tile(walls: tuple[str, ...], letter: str | None, mark: str | None, is_start: bool) -> Frame:
  """Draws a cell. `mark` is "agent", or the move by which the agent left."""
  canvas = Canvas("#e4e6ea")
  canvas.box((0.5, 0.5), (31.5, 31.5), "white")
  for side in walls:
    corner, opposite = turned([(30, 0), (32, 32)], side)
    canvas.box(corner, opposite, _INK)
  for stroke in _LETTERS.get(letter or "", []):
    canvas.line(stroke, 1.75, _INK)
  if is_start:
    canvas.disc((16, 16), 4.5, _RED)
  if mark == "agent":
    canvas.line([(12, 12), (22, 22)], 3, _RED)
    canvas.line([(12, 22), (22, 12)], 3, _RED)
  elif mark:
    canvas.polygon(turned(_ARROW, mark), _RED)
  return canvas.pixels()


def planning_tile(walls: tuple[str, ...], is_goal: bool, has_agent: bool) -> Frame:
  """Draws a cell of a planning maze, before the search marks it."""
  canvas = Canvas(tile(walls, None, None, False))
  if is_goal:
    canvas.box((6, 6), (26, 26), "#1f9d55")
  if has_agent:
    canvas.disc((16, 16), 7, _RED)
  return canvas.pixels()
