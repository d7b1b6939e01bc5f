"""MiniBehavior cells: wall, floor or table, under a printer or the agent's triangle."""

import functools

from mvot_jax.environments.art import Canvas, turned
from mvot_jax.episode import Frame

_GROUNDS = {  # Edge and fill.
  "wall": ("#5d6169", "#7b808a"),
  "floor": ("#3a3d45", "#101114"),
  "table": ("#a67c48", "#c99c63"),
}


@functools.cache
def tile(ground: str, thing: str | None = None) -> Frame:
  """Draws a cell. `thing` is "printer off", "printer on", or the way that the agent faces."""
  edge, fill = _GROUNDS[ground]
  canvas = Canvas(edge)
  canvas.box((1, 1), (31, 31), fill)
  if thing in ("printer off", "printer on"):
    _draw_printer(canvas, switched_on=thing == "printer on")
  elif thing:
    canvas.polygon(turned([(5, 5), (28, 16), (5, 27)], thing), "#f0281e")
  return canvas.pixels()


def with_load(agent: Frame) -> Frame:
  """Draws the printer in the agent's hands, for a task that has no caption to say so."""
  canvas = Canvas(agent)
  canvas.box((4, 17), (16, 28), "white")
  canvas.box((6, 22), (14, 24), "#30333a")
  return canvas.pixels()


def _draw_printer(canvas: Canvas, switched_on: bool) -> None:
  canvas.box((9, 4), (23, 12), "#c8ccd4")
  canvas.box((3, 11), (29, 24), "white")
  canvas.box((7, 19), (25, 21), "#30333a")
  if switched_on:
    canvas.box((9, 21), (23, 29), "#22c55e")
  canvas.disc((25, 15), 2, "#22c55e" if switched_on else "#30333a")
