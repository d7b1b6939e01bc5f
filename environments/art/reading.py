"""Reading a picture back into the kinds of cell that drew it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from mvot_jax.environments import grid
from mvot_jax.environments.protocol import Cell, Frame

_Kind = TypeVar("_Kind")

_PIXELS = 16  # Cells are compared at this size.
_MOST_ERROR = 20  # RMS grey levels. A tile with another mark on it is further off.
_REMEMBERED_CELLS = 4096


class TileReader(Generic[_Kind]):
  """Tells which of some kinds of cell each cell of a picture shows."""

  def __init__(self, kinds: Iterable[_Kind], draw: Callable[[_Kind], Frame]):
    self._kinds, self._draw = list(kinds), draw
    self._kind_of = functools.lru_cache(_REMEMBERED_CELLS)(self._nearest_kind)

  def read(self, picture: Frame, size: int) -> dict[Cell, _Kind]:
    """Returns the kind of each cell, row by row, but leaves out those that are like no tile."""
    kinds = (self._kind_of(cell.tobytes()) for cell in cut(picture, size))
    found = zip(grid.cells(size), kinds, strict=True)
    return {cell: kind for cell, kind in found if kind is not None}

  def read_grid(self, picture: Frame, sizes: Sequence[int]) -> tuple[int, dict[Cell, _Kind]] | None:
    """Returns the size at which most cells are known, and those cells. None means other art."""
    fits = {}
    for size in sorted(sizes, key=lambda size: len(picture) % size > 0):
      fits[size] = self.read(picture, size)
      if len(fits[size]) == size**2:
        break
    size = max(fits, key=lambda size: len(fits[size]) / size**2)
    return (size, fits[size]) if 2 * len(fits[size]) > size**2 else None

  @functools.cached_property
  def _tiles(self) -> np.ndarray:
    return np.array([cut(self._draw(kind), 1).ravel() for kind in self._kinds], np.float32)

  def _nearest_kind(self, pixels: bytes) -> _Kind | None:
    errors = np.mean(np.square(self._tiles - np.frombuffer(pixels, np.uint8)), axis=1)
    return self._kinds[errors.argmin()] if errors.min() < _MOST_ERROR**2 else None


def cut(picture: Frame, size: int) -> UInt8[np.ndarray, "N P P 3"]:
  """Returns the cells row by row, each scaled to 16 pixels a side."""
  small = np.asarray(Image.fromarray(picture).resize((size * _PIXELS,) * 2, Image.Resampling.BOX))
  return small.reshape(size, _PIXELS, size, -1).swapaxes(1, 2).reshape(-1, _PIXELS, _PIXELS, 3)


def only(name: str, places: Sequence[Cell]) -> Cell:
  """Returns the one place of something that a picture must show once."""
  if len(places) != 1:
    raise ValueError(f"the picture shows {len(places)} {name}s, not one")
  return places[0]


def check_first_state(odd_cells: Sequence[Cell]) -> None:
  """Refuses a picture with cells that no first frame has."""
  if odd_cells:
    raise ValueError(f"the picture is no first state: see cell {list(odd_cells[0])}")
