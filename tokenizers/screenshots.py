"""Finding a grid of known cells in a screenshot: inside margins and bars, or a pixel short.

Peeling margins and bars gives rough boxes, whose edges are then moved to fit the codebook.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float
from PIL import Image

from mvot_jax.episode import Frame
from mvot_jax.tokenizers import image_ops

_Box = tuple[int, int, int, int]  # Left, top, right and bottom, which may lie outside the image.
_Codebook = Float[np.ndarray, "K D"]

_MAX_SIDE = 1200  # A larger image is reduced first, to bound the time.
_MAX_PEELS = 5  # This allows for a desktop, a window's border, two bars and a margin.
_SAME_COLOUR_LEVELS = 20  # This is above most of JPEG's noise.
_SQUARE_TOLERANCE = 0.2
_NUM_GROWN = 16  # So many of the best rough boxes are grown to fit.
_NUM_ALIGNED = 2  # So many of those are then aligned edge by edge.
_GROW = (-1, -1, 1, 1)  # Peeling a dark margin also removes a dark outer wall, so boxes may grow.
_MOVES = [(1, 1, 0, 0), (0, 0, 1, 1), (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1)]
_MOST_CUT_OFF = 1 / 24  # With more of a cell gone, a thin wall at the edge could be lost.
_SIDES = (np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1])
_LARGEST_GUESS, _LEAST_CELL_PIXELS = 256, 8  # These bound `likely_size_above`.
_PROBES = 12  # It reads so many cells along the diagonal.


def find_grids(
  frame: Frame, sizes: Sequence[int], codebook: _Codebook
) -> Iterator[tuple[Frame, int]]:
  """Yields the crops most likely to be a whole grid, each with its number of cells along a side."""
  factor = math.ceil(max(frame.shape[:2]) / _MAX_SIDE)
  frame = np.asarray(Image.fromarray(frame).reduce(factor))
  candidates = itertools.product(filter(_is_roughly_square, _rough_boxes(frame)), sizes)
  best = heapq.nsmallest(
    _NUM_GROWN, candidates, key=lambda x: _fit_error(frame, x[0], x[1], codebook)
  )
  grown = [(*_align_box(frame, box, size, codebook, [_GROW], 32), size) for box, size in best]
  for _, box, size in sorted(grown)[:_NUM_ALIGNED]:
    for steps_per_cell in (32, 32, 96):
      _, box = _align_box(frame, box, size, codebook, _MOVES, steps_per_cell)
    if not _grid_continues(frame, box, size, codebook):
      yield _crop(frame, box), size


def has_margin(frame: Frame, size: int, tiles: Float[np.ndarray, "N D"]) -> bool:
  """Returns whether a margin was mistaken for cells: one side is much plainer than its tiles."""
  seen = image_ops.cell_features(frame, size).reshape(size, size, -1, 3)
  drawn = tiles.reshape(size, size, -1, 3)
  variances = ([x[side].var(axis=1).mean() for x in (seen, drawn)] for side in _SIDES)
  return any(10 * of_image + 1e-4 < of_tiles for of_image, of_tiles in variances)


def likely_size_above(frame: Frame, size: int, codebook: _Codebook) -> int | None:
  """Returns the grid size above `size` that best fits a few probed cells.

  The result is None if the image is too small for any larger grid.
  """
  image = Image.fromarray(frame)
  errors = {}
  most = min(_LARGEST_GUESS, min(image.size) // _LEAST_CELL_PIXELS)
  for count in range(size + 1, most + 1):
    width, height = image.width / count, image.height / count
    probes = []
    for index in np.linspace(0, count - 1, _PROBES).round():
      box = np.rint(np.outer([index, index + 1], [width, height])).ravel()
      probes.append(image_ops.cell_features(np.asarray(image.crop(tuple(box))), 1))
    errors[count] = _mean_distance(np.concatenate(probes), codebook)
  return min(errors, key=errors.__getitem__, default=None)


def _rough_boxes(frame: Frame) -> list[_Box]:
  """Returns the whole image's box, and every box that peeling off margins and bars leaves."""
  layer = found = [(0, 0, frame.shape[1], frame.shape[0])]
  for _ in range(_MAX_PEELS):
    inner = dict.fromkeys(each for box in layer for each in _peel(frame, box))
    layer = [
      box for box in inner if box not in found and min(_box_size(box)) >= image_ops.FEATURE_PIXELS
    ]
    found = found + layer
  return found


def _peel(frame: Frame, box: _Box) -> Iterator[_Box]:
  """Yields the box without a plain margin, and without a bar at its top or its bottom."""
  left, top, right, bottom = box
  rows = frame[top:bottom, left:right].astype(np.int16)
  columns = rows.swapaxes(0, 1)
  up, down, before, after = (
    _plain_depth(x, 0.98) for x in (rows, rows[::-1], columns, columns[::-1])
  )
  yield left + before, top + up, right - after, bottom - down
  yield left, top + _plain_depth(rows, 0.4), right, bottom
  yield left, top, right, bottom - _plain_depth(rows[::-1], 0.4)
  extra = len(rows) - len(columns)
  if extra > 0:
    yield left, top + extra, right, bottom  # A bar may be shaded, or the colour of the grid.


def _plain_depth(lines: np.ndarray, share: float) -> int:
  """Counts the first lines that have the outermost one's colour in a `share` of their pixels."""
  colour = np.median(lines[0], axis=0).astype(np.int16)
  others = (
    np.mean(np.abs(line - colour).max(axis=1) <= _SAME_COLOUR_LEVELS) < share for line in lines
  )
  return next((index for index, is_other in enumerate(others) if is_other), 0)


def _box_size(box: _Box) -> tuple[int, int]:
  return box[2] - box[0], box[3] - box[1]


def _is_roughly_square(box: _Box) -> bool:
  return min(_box_size(box)) > (1 - _SQUARE_TOLERANCE) * max(_box_size(box))


def _align_box(
  frame: Frame,
  box: _Box,
  size: int,
  codebook: _Codebook,
  moves: Sequence[_Box],
  steps_per_cell: int,
) -> tuple[float, _Box]:
  """Moves a box by up to two steps along each of `moves`, and returns the best error and box."""
  cell = max(_box_size(box)) / size
  step, slack = max(1, round(cell / steps_per_cell)), max(1, int(cell * _MOST_CUT_OFF))
  ends = np.array(frame.shape[1::-1] * 2) + slack
  best = _fit_error(frame, box, size, codebook), box
  for move in moves:
    moved = best[1] + step * np.outer([-2, -1, 1, 2], move)
    boxes = set(map(tuple, np.clip(moved, -slack, ends).tolist())) - {best[1]}
    for other in filter(_is_roughly_square, boxes):
      best = min(best, (_fit_error(frame, other, size, codebook), other))
  return best


def _fit_error(frame: Frame, box: _Box, size: int, codebook: _Codebook) -> float:
  """Returns how far the cells in a box are from the codebook, if it holds a grid of `size`."""
  return _mean_distance(image_ops.cell_features(_crop(frame, box), size), codebook)


def _mean_distance(latents: Float[np.ndarray, "N D"], codebook: _Codebook) -> float:
  """Returns the mean squared distance from each latent to its nearest code."""
  nearest = np.min(np.sum(codebook**2, axis=1) - 2 * latents @ codebook.T, axis=1)
  return float(np.mean(nearest + np.sum(latents**2, axis=1)))


def _crop(frame: Frame, box: _Box) -> Frame:
  """Crops an image to a box, and repeats the outermost pixels where the box lies outside it."""
  left, top, right, bottom = box
  height, width = frame.shape[:2]
  missing = np.maximum(0, [(-top, bottom - height), (-left, right - width), (0, 0)])
  return np.pad(frame[max(0, top) : bottom, max(0, left) : right], missing, "edge")


def _grid_continues(frame: Frame, box: _Box, size: int, codebook: _Codebook) -> bool:
  """Returns whether what lies beyond a side of the box is more like cells than like one colour."""
  across, down = (round(length / size) for length in _box_size(box))
  wider = box[0] - across, box[1] - down, box[2] + across, box[3] + down

  def wider_cells(image: Frame) -> np.ndarray:
    crop = np.asarray(Image.fromarray(image).crop(wider))
    return image_ops.cell_features(crop, size + 2).reshape(size + 2, size + 2, -1)

  # Pillow pads a crop with black, so the same crop of a white image marks the real pixels.
  latents, shown = wider_cells(frame), wider_cells(np.full_like(frame, 255))
  for side in _SIDES:
    strip, mask = latents[side][1:-1], (shown[side][1:-1] == 1).astype(np.float32)
    if mask.mean() < 1 / 4:
      continue
    distances = mask @ (codebook**2).T - 2 * (mask * strip) @ codebook.T
    as_cells = (distances.min(axis=1).sum() + np.sum(mask * strip**2)) / mask.sum()
    if as_cells < strip[mask > 0].reshape(-1, 3).var(axis=0).mean() / 2:
      return True
  return False
