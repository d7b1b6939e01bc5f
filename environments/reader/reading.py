"""Reading a picture into cells: the likeliest grid, what each cell shows, and which marker starts.

No search helps the reading. A picture that the network is unsure of is refused.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool, Float, Int
from PIL import Image, ImageColor

from mvot_jax.environments import grid
from mvot_jax.environments.reader import dark_floor, network
from mvot_jax.environments.reader.lattice import Lattice, guess_lattices
from mvot_jax.environments.reader.network import Kind
from mvot_jax.episode import Cell, Frame
from mvot_jax.errors import OpenStartError, UnfamiliarPictureError

_Reading = TypeVar("_Reading")
_Logits = Float[np.ndarray, "R C outputs"]

_MAZE_SIZES = range(3, grid.MAX_SIZE + 1)
_MOST_PIXELS = 1600  # A picture with a longer side is reduced first, to bound the time.
_LEAST_FIT = 0.7
_JUDGED_CELLS = 9  # A grid is first judged by so many cells a side, in its middle.
_SAME_PITCH = 0.03
_SURE = 1.0  # The least size of a logit that is believed.
_SIDES = {"top": (0, 1), "bottom": (0, -1), "left": (1, 1), "right": (1, -1)}  # Axis, direction.
_MARKER_LEVELS = 50  # A marker's pixels differ from the usual cell's by more than this.
_CLEARLY_NEARER, _SAME_HUE = 0.6, 0.7


class Maze(NamedTuple):
  """What a picture of a maze shows.

  Attributes:
    walls: For a line maze, the sides of each cell that have a wall. For a block maze, only the
      cells that are walls, each with all four sides.
  """

  size: int
  walls: Mapping[Cell, Sequence[str]]
  start: Cell
  goal: Cell


class _Unsure(Exception):
  """The cells of one grid make no clear problem."""


def read_line_maze(picture: Frame, start: str) -> Maze:
  """Reads a maze with walls between its cells, and two markers or two gaps in its outer wall."""
  picture = _reduced(picture)
  lattice, (walls, ends) = _read(picture, network.LINES, _MAZE_SIZES, _lines_and_ends, "line maze")
  return Maze(lattice.size, walls, *_start_and_goal(picture, lattice, ends, start))


def read_block_maze(picture: Frame, start: str) -> Maze:
  """Reads a grid of light free cells and darker blocked ones, with two markers."""
  picture, name = _reduced(picture), "grid of free and blocked cells"
  lattice, (is_wall, ends) = _read(picture, network.BLOCKS, _MAZE_SIZES, _blocks_and_ends, name)
  corners = _cut_cells(picture, lattice)[:, :, [2, 2, -3, -3], [2, -3, 2, -3]]
  if sign := dark_floor.find_sign(np.median(corners, axis=2), is_wall, ends):
    raise UnfamiliarPictureError(
      f"the reader takes light cells to be free, but {sign}; invert a picture with a dark floor"
    )
  walls = {cell: list(grid.MOVES) for cell in _cells_where(is_wall)}
  return Maze(lattice.size, walls, *_start_and_goal(picture, lattice, ends, start))


def read_sudoku(picture: Frame) -> Int[np.ndarray, " 81"]:
  """Reads the digits of a printed Sudoku, row by row, with 0 for an empty cell."""
  return _read(_reduced(picture), network.DIGITS, [9], _digits, "Sudoku")[1]


def _reduced(picture: Frame) -> Frame:
  return np.asarray(Image.fromarray(picture).reduce(-(-max(picture.shape) // _MOST_PIXELS)))


def _read(
  picture: Frame,
  kind: Kind,
  sizes: Sequence[int],
  interpret: Callable[[_Logits], _Reading],
  name: str,
) -> tuple[Lattice, _Reading]:
  """Returns the best-fitting grid whose cells make a clear problem, and that problem."""
  fits = []
  for lattice in dict.fromkeys(guess_lattices(picture, sizes)):
    middle = lattice.middle(_JUDGED_CELLS)
    if (fit := _fit(kind.logits(picture, middle))) >= _LEAST_FIT:
      fits.append((fit, lattice))
  causes = []
  for lattice in _outermost_first([lattice for _, lattice in sorted(fits, reverse=True)]):
    if _fit(logits := kind.logits(picture, lattice)) < _LEAST_FIT:
      continue
    try:
      return lattice, interpret(logits[:, 1:].reshape(lattice.size, lattice.size, -1))
    except _Unsure as cause:
      causes.append(f"sees a {name} of {lattice.size} x {lattice.size} cells, but {cause}")
  raise UnfamiliarPictureError(f"the reader {causes[0] if causes else f'finds no {name}'}")


def _outermost_first(lattices: Sequence[Lattice]) -> list[Lattice]:
  """Moves the grids that extend the first by whole cells ahead of it.

  A part of a grid fits as well as the whole, but lacks the way round its edge.
  """

  def size_if_aligned(lattice: Lattice) -> int:
    return lattice.size if abs(lattice.pitch / lattices[0].pitch - 1) < _SAME_PITCH else 0

  return sorted(lattices, key=lambda lattice: -size_if_aligned(lattice))


def _fit(logits: Float[np.ndarray, "N 1+outputs"]) -> float:
  """Returns the mean probability that a cell lies where the grid says."""
  return float(np.mean(1 + np.tanh(logits[:, 0] / 2))) / 2


def _lines_and_ends(logits: _Logits) -> tuple[dict[Cell, list[str]], list[Cell]]:
  sides, size = logits[..., :4].copy(), len(logits)
  up, down, left, right = np.moveaxis(sides, -1, 0)
  up[1:] = down[:-1] = (up[1:] + down[:-1]) / 2
  left[:, 1:] = right[:, :-1] = (left[:, 1:] + right[:, :-1]) / 2
  _check_sure(np.abs(down[:-1]), "the wall below")
  _check_sure(np.abs(right[:, :-1]), "the wall to the right of")
  _check_sure(np.abs(logits[..., 4]), "a marker in")
  walls = {
    cell: [side for side, logit in zip(grid.MOVES, sides[cell], strict=True) if logit > 0]
    for cell in grid.cells(size)
  }
  gaps = [
    cell
    for cell in walls
    for side, to in grid.neighbours(cell)
    if side not in walls[cell] and not grid.inside(to, size)
  ]
  markers = _cells_where(logits[..., 4] > 0)
  return walls, _two_ends(gaps if not markers and len(set(gaps)) == 2 else markers)


def _blocks_and_ends(logits: _Logits) -> tuple[Bool[np.ndarray, "R C"], list[Cell]]:
  kinds = _likeliest(logits, "what is in")
  return kinds == 1, _two_ends(_cells_where(kinds == 2))


def _digits(logits: _Logits) -> Int[np.ndarray, " 81"]:
  digits = _likeliest(logits, "the digit in").ravel()
  if not digits.any():
    raise _Unsure("no digit")
  return digits


def _likeliest(logits: _Logits, subject: str) -> Int[np.ndarray, "R C"]:
  """Returns each cell's class, if one is likely and well ahead of the others."""
  second, best = np.moveaxis(np.sort(logits)[..., -2:], -1, 0)
  _check_sure(np.minimum(best + _SURE, (best - second) / 2), subject)
  return logits.argmax(axis=-1)


def _check_sure(margins: Float[np.ndarray, "R C"], subject: str) -> None:
  if doubtful := _cells_where(margins < _SURE):
    raise _Unsure(f"is unsure of {subject} the cell {list(doubtful[0])}")


def _cells_where(mask: np.ndarray) -> list[Cell]:
  return [(row, column) for row, column in np.argwhere(mask).tolist()]


def _two_ends(cells: Sequence[Cell]) -> list[Cell]:
  if len(ends := list(dict.fromkeys(cells))) != 2:
    raise _Unsure(f"{len(ends)} markers, where a start and a goal make two")
  return ends


def _start_and_goal(
  picture: Frame, lattice: Lattice, ends: Sequence[Cell], start: str
) -> tuple[Cell, Cell]:
  """Orders the two ends by what the user says of the start: a cell, a side or a colour."""
  name = "".join(str(start).lower().split()).strip("[]()")
  if name in _SIDES:
    axis, direction = _SIDES[name]
    distances = [float(direction * cell[axis]) for cell in ends]
    is_clear = distances[0] != distances[1]
  elif name in ImageColor.colormap or re.fullmatch("#[0-9a-f]{6}", name):
    distances = [_colour_distance(picture, lattice, cell, name) for cell in ends]
    is_clear = min(distances) < min(_SAME_HUE, _CLEARLY_NEARER * max(distances))
  else:
    distances = [float(name != "{},{}".format(*cell)) for cell in ends]
    is_clear = not all(distances)
  if not is_clear:
    cause = f"the start {start!r:.40} picks neither" if start else "nothing says which is the start"
    first, second = ("{},{}".format(*cell) for cell in ends)
    raise OpenStartError(
      f"{cause} of the two ends, which are the cells {first} and {second}; name it with --start or "
      f"start=, as its cell ({first}), its colour (red), or its side (top, bottom, left, right)"
    )
  return (ends[0], ends[1]) if distances[0] < distances[1] else (ends[1], ends[0])


def _colour_distance(picture: Frame, lattice: Lattice, cell: Cell, colour: str) -> float:
  """Returns how far from a colour the nearest twentieth of a marker's pixels are."""
  middles = _cut_cells(picture, lattice)[:, :, 3:-3, 3:-3]
  offsets = np.linalg.norm(middles[cell] - np.quantile(middles, 0.8, axis=(0, 1)), axis=-1)
  pixels = middles[cell][offsets > _MARKER_LEVELS]
  if not len(pixels):
    return np.inf
  named = _hue_points(np.array(ImageColor.getrgb(colour)[:3], np.float32))
  return float(np.quantile(np.linalg.norm(_hue_points(pixels) - named, axis=-1), 0.05))


def _cut_cells(picture: Frame, lattice: Lattice) -> Float[np.ndarray, "R C 16 16 3"]:
  size, side = lattice.size, 16
  box = np.clip(lattice[:4], 0, picture.shape[1::-1] * 2)
  resized = Image.fromarray(picture).resize((side * size,) * 2, box=tuple(box))
  return np.asarray(resized, np.float32).reshape(size, side, size, side, 3).swapaxes(1, 2)


def _hue_points(colours: Float[np.ndarray, "... 3"]) -> Float[np.ndarray, "... 3"]:
  """Places colours so that hue counts most, as it does when people name them."""
  grey = colours.mean(axis=-1, keepdims=True)
  chroma = np.linalg.norm(colours - grey, axis=-1, keepdims=True)
  return (colours - grey) / np.maximum(chroma, _MARKER_LEVELS) + 0.3 * grey / 255
