"""Judging an imagined frame against the true one, cell by cell, from pixels alone.

The released code counts red pixels, which fails a third of the true Maze frames and cannot read
FrozenLake. Comparing with the true frame works for any art, and true frames always pass.
"""

import dataclasses
import statistics
from collections.abc import Iterable, Sequence

import einops
import numpy as np
import PIL.Image
from jaxtyping import Bool, Float

from mvot_jax.episode import Episode, Frame, Image, Text, sides
from mvot_jax.sequences.processor import Processor
from mvot_jax.splits import spread
from mvot_jax.task import Problem
from mvot_jax.tokenizers import image_ops
from mvot_jax.tokenizers.tiles import nearest_code

# A cell differs if over 2% of its pixels are off by a fifth of the range. That lets JPEG noise
# through, and tells apart any two cells of our art.
_PIXEL_TOLERANCE = 0.4
_SHARE_TOLERANCE = 0.02
_COMPARED_SIZE = (48, 48)
_READER_PIXELS = 8  # A `CellReader` compares cells at this many pixels along a side.
_READER_PROBLEMS = 200
_READER_CELLS = 4096


@dataclasses.dataclass(frozen=True)
class Verdict:
  """How one imagined frame compares with the true one."""

  agent_right: bool  # The cell where the agent should be looks as it should (V-Acc).
  stray_marks: bool  # A cell that is neither the agent's nor on its trail looks wrong (V-Red).
  exact: bool  # Every cell looks as it should.
  squared_error: float = 0.0  # This is the mean over its pixels.


def judge_frames(
  problem: Problem, true: Sequence[Frame], imagined: Sequence[Frame]
) -> list[Verdict]:
  """Judges each imagined frame that has a true one. `true` starts with the given frame."""
  if problem.size is None:
    return []
  true_cells = [_cell_features(frame, problem) for frame in true]
  verdicts = []
  for step, frame in enumerate(imagined[: len(true) - 1], 1):
    drawn = _cell_features(frame, problem)
    before, after = true_cells[step - 1], true_cells[step]
    wrong = cells_differ(drawn, after)
    if problem.focus is None:  # With no agent, the step shows in whichever cells it changes.
      changed = cells_differ(after, before)
      judged = wrong[changed] if changed.any() else wrong  # A blocked move must change nothing.
      is_step_right, has_strays = not judged.any(), bool(wrong[~changed].any())
      verdicts.append(Verdict(is_step_right, has_strays, not wrong.any()))
      continue
    agent = problem.focus[step].agent
    if agent != problem.focus[step - 1].agent:
      # A faint mark may pass the tolerance, so the cell must also be no nearer to its old look.
      to_before, to_after = (np.sum((drawn[agent] - x[agent]) ** 2) for x in (before, after))
      wrong[agent] |= to_before < to_after
      if not cells_differ(after[agent], before[agent]):
        # Some art hides a fallen agent. Then only its absence elsewhere shows the move.
        wrong[agent] = wrong.any()
    elsewhere = wrong.copy()
    for cell in (agent, *problem.focus[step].trail):
      elsewhere[cell] = False
    verdicts.append(Verdict(not wrong[agent], bool(elsewhere.any()), not wrong.any()))
  return verdicts


def cells_differ(
  a: Float[np.ndarray, "... P 3"], b: Float[np.ndarray, "... P 3"]
) -> Bool[np.ndarray, "..."]:
  """Returns whether each pair of cells, of P pixels, differs by more than noise."""
  red, green, blue = np.moveaxis(np.abs(a - b) > _PIXEL_TOLERANCE, -1, 0)  # `any` is slower.
  return np.mean(red | green | blue, axis=-1) > _SHARE_TOLERANCE


def differing_cells(a: Frame, b: Frame, problem: Problem) -> Bool[np.ndarray, "R C"]:
  """Returns a mask of the cells in which two frames of a problem differ."""
  return cells_differ(_cell_features(a, problem), _cell_features(b, problem))


def squared_error(imagined: Frame, true: Frame) -> float:
  """Returns the mean squared error of pixels that run from 0 to 1, with both frames at one size."""
  a, b = (
    np.asarray(PIL.Image.fromarray(x).resize(_COMPARED_SIZE, PIL.Image.Resampling.BOX), np.float32)
    for x in (imagined, true)
  )
  return float(np.mean((a - b) ** 2)) / 255**2


def crop_to_grid(frame: Frame, problem: Problem) -> Frame:
  """Returns the part of a frame that its cells tile, without the margin of a plot."""
  return image_ops.trim_margin(frame) if problem.definition.has_margins else frame


def _cell_features(frame: Frame, problem: Problem) -> Float[np.ndarray, "R C P 3"]:
  size = problem.size or 1
  return image_ops.cell_features(crop_to_grid(frame, problem), size).reshape(*sides(size), -1, 3)


class CellReader:
  """A reader of small or blurred frames, which replaces each cell with the nearest true cell."""

  def __init__(self, problems: Sequence[Problem]):
    self._known_cells = dict[bytes, None]()
    for problem in spread(problems, _READER_PROBLEMS):
      for frame in problem.frames if problem.size else ():
        if len(self._known_cells) < _READER_CELLS:
          self._known_cells |= _distinct_cells([frame], problem)

  def redraw(self, frames: Sequence[Frame], true: Sequence[Frame], problem: Problem) -> list[Frame]:
    """Returns each frame with every cell replaced by the nearest known true cell.

    `true` holds the problem's own true frames, whose cells are added to the known ones.
    """
    side, rows = image_ops.FEATURE_PIXELS, sides(problem.size or 1)[0]
    known = self._known_cells | _distinct_cells(true, problem)
    tiles = np.frombuffer(b"".join(known), np.uint8).reshape(-1, side, side, 3)
    pooling = "n (h y) (w x) c -> n (h w c)"
    coarse = einops.reduce(
      image_ops.to_float(tiles), pooling, "mean", h=_READER_PIXELS, w=_READER_PIXELS
    )
    redrawn = []
    for frame in frames:
      cells = image_ops.to_float(_cut_cells(frame, problem, _READER_PIXELS))
      nearest = tiles[nearest_code(cells.reshape(len(cells), -1), coarse)[0]]
      redrawn.append(einops.rearrange(nearest, "(h w) y x c -> (h y) (w x) c", h=rows))
    return redrawn

  def reads_as(self, frame: Frame, true: Frame, problem: Problem) -> bool:
    """Returns whether every cell of `frame` is read as that of `true`."""
    (redrawn,) = self.redraw([frame], [true], problem)
    cells = image_ops.cut_cells(redrawn, problem.size or 1, image_ops.FEATURE_PIXELS)
    return np.array_equal(cells, _cut_cells(true, problem))


def _cut_cells(frame: Frame, problem: Problem, side: int = image_ops.FEATURE_PIXELS) -> np.ndarray:
  """Returns a frame's cells, each resized to `side` pixels along a side."""
  return image_ops.cut_cells(crop_to_grid(frame, problem), problem.size or 1, side)


def _distinct_cells(frames: Iterable[Frame], problem: Problem) -> dict[bytes, None]:
  """Returns the bytes of each different cell in the frames, as an ordered set."""
  return dict.fromkeys(cell.tobytes() for frame in frames for cell in _cut_cells(frame, problem))


def compare_episodes(processor: Processor, true: Episode, sampled: Episode) -> dict[str, float]:
  """Returns scores for how alike two free-form traces are, with their images paired in order."""
  true_texts, true_images = _generated_parts(true)
  texts, images = _generated_parts(sampled)
  scores = {"same_words": float(true_texts == texts)}
  if not processor.draws:
    return scores
  pairs = list(zip(true_images, images, strict=False))
  are_same = (np.array_equal(processor.codes(a), processor.codes(b)) for a, b in pairs)
  scores["same_pictures"] = float(len(true_images) == len(images) and all(are_same))
  if pairs:
    scores["picture_psnr"] = statistics.fmean(
      _psnr(processor, a.pixels, b.pixels) for a, b in pairs
    )
  return scores


def _generated_parts(episode: Episode) -> tuple[list[str], list[Image]]:
  """Returns a trace's generated texts, and its generated images that are complete."""
  parts = [part for part in episode.trace if part.generated]
  images = [part for part in parts if isinstance(part, Image) and not part.cut_off]
  return [part.text for part in parts if isinstance(part, Text)], images


def _psnr(processor: Processor, true: np.ndarray, drawn: np.ndarray) -> float:
  drawn = processor.images.resize.without_bars(drawn, true)
  return image_ops.psnr(drawn, image_ops.resize_like(true, drawn))
