"""Finding a grid of known cells in a screenshot: inside margins and bars, or a pixel short.

Peeling margins and bars gives rough boxes, whose edges are then moved to fit the codebook.
"""

import heapq
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float
from PIL import Image

from mvot_jax.episode import Frame
from mvot_jax.tokenizers import image_ops

_Box = tuple[int, int, int, int]  # Left, top, right and bottom, which may lie outside the picture.
_Codebook = Float[np.ndarray, "K D"]

_MAX_SIDE = 1200  # A larger picture is reduced first, to bound the time.
_LAYERS = 5  # A desktop, a window's border, two bars and a margin.
_SAME_LEVELS = 20  # Above most of JPEG's noise.
_OBLONG = 0.2
_RANKED, _TRIED = 16, 2  # How many boxes get a first move, and how many all of them.
_GROW = (-1, -1, 1, 1)  # A dark margin takes a dark outer wall with it.
_MOVES = [(1, 1, 0, 0), (0, 0, 1, 1), (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1)]
_MOST_CUT_OFF = 1 / 24  # Of a cell. With more gone, a thin wall at the edge could be lost.
_SIDES = (np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1])
_LARGEST_NAMED, _LEAST_CELL_PIXELS = 256, 8  # Of a grid that is only measured, to refuse it.
_PROBES = 12  # Cells along the diagonal.


def grids(frame: Frame, sizes: Sequence[int], codebook: _Codebook) -> Iterator[tuple[Frame, int]]:
  """Yields the likeliest crops with their sizes. None is a part of a larger grid."""
  frame = np.asarray(Image.fromarray(frame).reduce(-(-max(frame.shape[:2]) // _MAX_SIDE)))
  every = itertools.product(filter(_is_square, _rough_boxes(frame)), sizes)
  pairs = heapq.nsmallest(_RANKED, every, key=lambda p: _misfit(frame, p[0], p[1], codebook))
  grown = sorted((*_aligned(frame, *pair, codebook, [_GROW], 32), pair[1]) for pair in pairs)
  for _, box, size in grown[:_TRIED]:
    for part in (32, 32, 96):
      _, box = _aligned(frame, box, size, codebook, _MOVES, part)
    if not _goes_on(frame, box, size, codebook):
      yield _crop(frame, box), size


def has_margin(frame: Frame, size: int, tiles: Float[np.ndarray, "N D"]) -> bool:
  """Whether a side's cells are plain though their `tiles` are not: a margin, taken for floor."""
  seen, drawn = (
    x.reshape(size, size, -1, 3).var(axis=2) for x in (image_ops.cell_features(frame, size), tiles)
  )
  return any(10 * seen[side].mean() + 1e-4 < drawn[side].mean() for side in _SIDES)


def likely_size_above(frame: Frame, size: int, codebook: _Codebook) -> int | None:
  """Guesses how many cells a side has, if they are more than `size`. It reads only a few cells."""
  picture, misfits = Image.fromarray(frame), {}
  most = min(_LARGEST_NAMED, min(picture.size) // _LEAST_CELL_PIXELS)
  for count in range(size + 1, most + 1):
    width, height = picture.width / count, picture.height / count
    probes = []
    for index in np.linspace(0, count - 1, _PROBES).round():
      box = np.rint(np.outer([index, index + 1], [width, height])).ravel()
      probes.append(image_ops.cell_features(np.asarray(picture.crop(tuple(box))), 1))
    misfits[count] = _mean_distance(np.concatenate(probes), codebook)
  return min(misfits, key=misfits.__getitem__, default=None)


def _rough_boxes(frame: Frame) -> list[_Box]:
  layer = found = [(0, 0, frame.shape[1], frame.shape[0])]
  for _ in range(_LAYERS):
    inner = dict.fromkeys(each for box in layer for each in _peeled(frame, box))
    layer = [
      box for box in inner if box not in found and min(_extent(box)) >= image_ops.FEATURE_PIXELS
    ]
    found = found + layer
  return found


def _peeled(frame: Frame, box: _Box) -> Iterator[_Box]:
  """The box without a plain margin, and without a bar at its top or its bottom."""
  left, top, right, bottom = box
  rows = frame[top:bottom, left:right].astype(np.int16)
  columns = rows.swapaxes(0, 1)
  up, down, before, after = (_depth(x, 0.98) for x in (rows, rows[::-1], columns, columns[::-1]))
  yield left + before, top + up, right - after, bottom - down
  yield left, top + _depth(rows, 0.4), right, bottom
  yield left, top, right, bottom - _depth(rows[::-1], 0.4)
  if (extra := len(rows) - len(columns)) > 0:
    yield left, top + extra, right, bottom  # A bar may be shaded, or the colour of the grid.


def _depth(lines: np.ndarray, share: float) -> int:
  """How many of the first lines have the outermost one's colour in that `share` of their pixels."""
  colour = np.median(lines[0], axis=0).astype(np.int16)
  others = (np.mean(np.abs(line - colour).max(axis=1) <= _SAME_LEVELS) < share for line in lines)
  return next((index for index, is_other in enumerate(others) if is_other), 0)


def _extent(box: _Box) -> tuple[int, int]:
  return box[2] - box[0], box[3] - box[1]


def _is_square(box: _Box) -> bool:
  return min(_extent(box)) > (1 - _OBLONG) * max(_extent(box))


def _aligned(
  frame: Frame, box: _Box, size: int, codebook: _Codebook, moves: Sequence[_Box], part: int
) -> tuple[float, _Box]:
  """Makes each move as far as fits best, by up to two of that `part` of a cell."""
  cell = max(_extent(box)) / size
  step, slack = max(1, round(cell / part)), max(1, int(cell * _MOST_CUT_OFF))
  ends = np.array(frame.shape[1::-1] * 2) + slack
  best = _misfit(frame, box, size, codebook), box
  for move in moves:
    places = best[1] + step * np.outer([-2, -1, 1, 2], move)
    boxes = set(map(tuple, np.clip(places, -slack, ends).tolist())) - {best[1]}
    best = min([best, *((_misfit(frame, x, size, codebook), x) for x in filter(_is_square, boxes))])
  return best


def _misfit(frame: Frame, box: _Box, size: int, codebook: _Codebook) -> float:
  return _mean_distance(image_ops.cell_features(_crop(frame, box), size), codebook)


def _mean_distance(latents: Float[np.ndarray, "N D"], codebook: _Codebook) -> float:
  """Returns the mean squared distance from each latent to its nearest code."""
  nearest = np.min(np.sum(codebook**2, axis=1) - 2 * latents @ codebook.T, axis=1)
  return float(np.mean(nearest + np.sum(latents**2, axis=1)))


def _crop(frame: Frame, box: _Box) -> Frame:
  """Repeats the outermost pixels for those that are missing."""
  left, top, right, bottom = box
  height, width = frame.shape[:2]
  missing = np.maximum(0, [(-top, bottom - height), (-left, right - width), (0, 0)])
  return np.pad(frame[max(0, top) : bottom, max(0, left) : right], missing, "edge")


def _goes_on(frame: Frame, box: _Box, size: int, codebook: _Codebook) -> bool:
  """Whether what lies beyond a side of the box is more like cells than like one colour."""
  across, down = (round(length / size) for length in _extent(box))
  wider = box[0] - across, box[1] - down, box[2] + across, box[3] + down
  latents, shown = (
    image_ops.cell_features(np.asarray(Image.fromarray(x).crop(wider)), size + 2).reshape(
      size + 2, size + 2, -1
    )
    for x in (frame, np.full_like(frame, 255))
  )
  for side in _SIDES:
    strip, mask = latents[side][1:-1], (shown[side][1:-1] == 1).astype(np.float32)
    if mask.mean() < 1 / 4:
      continue
    distances = mask @ (codebook**2).T - 2 * (mask * strip) @ codebook.T
    as_cells = (distances.min(axis=1).sum() + np.sum(mask * strip**2)) / mask.sum()
    if as_cells < strip[mask > 0].reshape(-1, 3).var(axis=0).mean() / 2:
      return True
  return False
