"""Sokoban's rules, and the usual text form of a level."""

import enum
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int

from mvot_jax.environments import grid

SIZE = 10  # That of Boxoban's levels. A smaller level is walled in up to it.
MAX_MOVES = 120
CHARACTERS = "# .$*@+"  # One for each `Kind`.
OTHER_FLOORS = "-_\N{NO-BREAK SPACE}"  # Some collections, and web pages, write these for a space.


class Kind(enum.IntEnum):
  """What a cell shows."""

  WALL = 0
  FLOOR = 1
  TARGET = 2
  CRATE = 3
  CRATE_ON_TARGET = 4
  KEEPER = 5
  KEEPER_ON_TARGET = 6


Board = Int[np.ndarray, "S S"]  # The `Kind` of each cell.
# Whether each kind is in the floor, the targets, the crates and the keeper of a `Level`.
_IN_SETS = np.array([[x in kinds for x in CHARACTERS] for kinds in (" .$*@+", ".*+", "$*", "@+")])


class Level(NamedTuple):
  """A state. Each set of cells is a number, with the bit `size * row + column` for each cell.

  The outermost cells are always walls, so no move leaves the grid.
  """

  size: int
  floor: int
  targets: int
  crates: int
  keeper: int

  @classmethod
  def from_any_board(cls, board: Board) -> Self:
    """Returns what a board shows, unchecked."""
    sets = np.packbits(_IN_SETS[:, board.ravel()], axis=1, bitorder="little")
    return cls(len(board), *(int.from_bytes(cells.tobytes(), "little") for cells in sets))

  @classmethod
  def from_board(cls, board: Board) -> Self:
    """Returns the level that a board shows, or raises if that cannot be played."""
    level = cls.from_any_board(board)
    keepers, crates, targets = (x.bit_count() for x in (level.keeper, level.crates, level.targets))
    if keepers != 1:
      raise ValueError(f"the level has {keepers} keepers, not one")
    if not 0 < crates == targets:
      raise ValueError(f"the level has {crates} crates for {targets} targets")
    if board[[0, -1]].any() or board[:, [0, -1]].any():
      raise ValueError("the level's walls do not close it in")
    return level

  @classmethod
  def from_rows(cls, rows: Sequence[str]) -> Self:
    """Reads a level's text. Rows may be ragged, and the floor outside its walls becomes wall."""
    text = "\n".join(rows).translate(dict.fromkeys(map(ord, OTHER_FLOORS), " "))
    rows = [row.rstrip() for row in textwrap.dedent(text).splitlines()]
    size = max(SIZE, len(rows), *map(len, rows))
    if size > grid.MAX_SIZE:
      raise ValueError(f"a level has at most {grid.MAX_SIZE} cells along a side; this has {size}")
    board = np.full((size + 2, size + 2), Kind.FLOOR)  # With a ring of floor round it.
    for index, row in enumerate(rows):
      if odd := set(row) - set(CHARACTERS):
        raise ValueError(f"row {index + 1} has {min(odd)!r}, which is none of `{CHARACTERS}`")
      board[1 + index, 1 : 1 + len(row)] = [CHARACTERS.index(x) for x in row]
    outside = _joined_to_corner(board != Kind.WALL)
    if (board[outside] != Kind.FLOOR).any():
      raise ValueError("the level's walls do not close it in")
    return cls.from_board(np.where(outside, Kind.WALL, board)[1:-1, 1:-1])

  def board(self) -> Board:
    """Inverts `from_board`."""
    return boards([self])[0]

  def rows(self) -> list[str]:
    """Inverts `from_rows`."""
    return _spell(self.board())

  def map_key(self) -> str:
    """Returns the walls and the targets, in a form that no move, shift, turn or mirror changes."""
    board = self._replace(crates=0, keeper=0).board()
    rows, columns = board.nonzero()
    room = board[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    return "/".join(_spell(min(symmetries(room), key=lambda x: (x.shape, x.tobytes()))))

  @property
  def is_solved(self) -> bool:
    return self.crates == self.targets

  def strides(self) -> dict[str, int]:
    """Returns how many bits each move goes."""
    return {move: self.size * down + right for move, (down, right) in grid.MOVES.items()}

  def after(self, move: str) -> Self:
    """Returns the next state, which is the same one if the move is blocked."""
    down, right = grid.MOVES[move]
    ahead = shifted(self.keeper, stride := self.size * down + right)
    free = self.floor & ~self.crates
    if ahead & free:
      return type(self)(*self[:-1], ahead)
    if ahead & self.crates and (behind := shifted(ahead, stride)) & free:
      return self._replace(keeper=ahead, crates=self.crates ^ ahead ^ behind)
    return self


def boards(levels: Sequence[Level]) -> Int[np.ndarray, "B S S"]:
  """Returns the boards of levels of one size."""
  size = levels[0].size
  length = size**2 // 8 + 1
  sets = b"".join([cells.to_bytes(length, "little") for level in levels for cells in level[1:]])
  bits = np.unpackbits(np.frombuffer(sets, np.uint8).reshape(-1, length), 1, size**2, "little")
  floor, targets, crates, keeper = bits.reshape(-1, 4, size, size).swapaxes(0, 1)
  return floor + targets + 2 * crates + 4 * keeper


def shifted(cells: int, stride: int) -> int:
  """Moves every cell of a set by so many bits."""
  return cells << stride if stride > 0 else cells >> -stride


def each_cell(cells: int) -> Iterator[int]:
  """Yields each cell of a set, as a set of its own."""
  while cells:
    yield (lowest := cells & -cells)
    cells ^= lowest


def rings(start: int, free: int, size: int) -> list[int]:
  """Returns the free cells that are 0, 1, 2 and more moves from a start."""
  found, ring = [], start
  while ring:
    found.append(ring)
    free &= ~ring
    ring = (ring << 1 | ring >> 1 | ring << size | ring >> size) & free
  return found


def symmetries(board: Board) -> Iterator[Board]:
  """Yields a board in each of its eight turns and mirrors, first as it is."""
  for side in (board, board.T):
    yield from (side, side[::-1], side[:, ::-1], side[::-1, ::-1])


def _spell(board: Board) -> list[str]:
  return ["".join(CHARACTERS[kind] for kind in row) for row in board.tolist()]


def _joined_to_corner(is_open: np.ndarray) -> np.ndarray:
  from scipy import ndimage  # It is slow to import, and most commands need none of it.

  regions, _ = ndimage.label(is_open)
  return regions == regions[0, 0]
