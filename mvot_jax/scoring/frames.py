"""Judging an imagined frame against the true one, cell by cell, from pixels alone.

The released code counts red pixels, which fails a third of the true Maze frames and cannot read
FrozenLake. Comparing with the true picture works for any art, and true frames always pass.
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


@dataclasses.dataclass(frozen=True)
class Verdict:
  agent_right: bool  # The cell where the agent should be looks as it should (V-Acc).
  stray_marks: bool  # A cell that is neither the agent's nor on its trail does not (V-Red).
  exact: bool  # Every cell looks as it should.
  squared_error: float = 0.0  # Of its pixels.


def judge_frames(
  problem: Problem, true: Sequence[Frame], imagined: Sequence[Frame]
) -> list[Verdict]:
  """Judges each imagined frame that has a true one. `true` starts with the given frame."""
  focus = problem.focus
  if problem.size is None:
    return []
  truth = [_cells(frame, problem) for frame in true]
  verdicts = []
  for step, frame in enumerate(imagined[: len(true) - 1], 1):
    seen = _cells(frame, problem)
    wrong = cells_differ(seen, truth[step])
    if focus is None:  # With no agent, the step shows in whichever cells it changes.
      changed = cells_differ(truth[step], truth[step - 1])
      verdicts.append(
        Verdict(not wrong[changed].any(), bool(wrong[~changed].any()), not wrong.any())
      )
      continue
    agent = focus[step].agent
    if agent != focus[step - 1].agent:
      # A faint mark may pass the tolerance, so the cell must also look more arrived at than not.
      now, before = (np.sum((seen[agent] - truth[k][agent]) ** 2) for k in (step, step - 1))
      wrong[agent] |= before < now
      if not cells_differ(truth[step][agent], truth[step - 1][agent]):
        # Some art hides a fallen agent. Then only its absence elsewhere shows the move.
        wrong[agent] = wrong.any()
    elsewhere = wrong.copy()
    for cell in (agent, *focus[step].trail):
      elsewhere[cell] = False
    verdicts.append(Verdict(not wrong[agent], bool(elsewhere.any()), not wrong.any()))
  return verdicts


def cells_differ(
  a: Float[np.ndarray, "... P 3"], b: Float[np.ndarray, "... P 3"]
) -> Bool[np.ndarray, "..."]:
  red, green, blue = np.moveaxis(np.abs(a - b) > _PIXEL_TOLERANCE, -1, 0)  # Faster than `any`.
  return np.mean(red | green | blue, axis=-1) > _SHARE_TOLERANCE


def differing_cells(a: Frame, b: Frame, problem: Problem) -> Bool[np.ndarray, "R C"]:
  return cells_differ(_cells(a, problem), _cells(b, problem))


def _cells(frame: Frame, problem: Problem) -> Float[np.ndarray, "R C P 3"]:
  size = problem.size or 1
  return image_ops.cell_features(crop_to_grid(frame, problem), size).reshape(*sides(size), -1, 3)


def squared_error(imagined: Frame, true: Frame) -> float:
  """The mean over pixels that run from 0 to 1, with both pictures at one size."""
  a, b = (
    np.asarray(PIL.Image.fromarray(x).resize(_COMPARED_SIZE, PIL.Image.Resampling.BOX), np.float32)
    for x in (imagined, true)
  )
  return float(np.mean((a - b) ** 2)) / 255**2


_PIXELS = 8  # Along a side of a cell, as it is compared.
_PROBLEMS, _MOST_CELLS = 200, 4096


class CellReader:
  """Reads a small or blurred image, taking each cell for the nearest cell of the true images."""

  def __init__(self, problems: Sequence[Problem]):
    shown = ((x, frame) for x in spread(problems, _PROBLEMS) if x.size for frame in x.frames)
    self._known = dict[bytes, None]()
    for problem, frame in shown:
      if len(self._known) < _MOST_CELLS:
        self._known |= _distinct([frame], problem)

  def redraw(self, frames: Sequence[Frame], true: Sequence[Frame], problem: Problem) -> list[Frame]:
    """Each frame, made of true cells. `true` are the problem's own, which may have rare ones."""
    side, size = image_ops.FEATURE_PIXELS, problem.size or 1
    known = self._known | _distinct(true, problem)
    tiles = np.frombuffer(b"".join(known), np.uint8).reshape(-1, side, side, 3)
    coarse = einops.reduce(
      image_ops.to_float(tiles), "n (h y) (w x) c -> n (h w c)", "mean", h=_PIXELS, w=_PIXELS
    )

    def redrawn(frame: Frame) -> Frame:
      seen = image_ops.to_float(image_ops.cut_cells(crop_to_grid(frame, problem), size, _PIXELS))
      nearest = tiles[nearest_code(seen.reshape(len(seen), -1), coarse)[0]]
      return einops.rearrange(nearest, "(h w) y x c -> (h y) (w x) c", h=sides(size)[0])

    return list(map(redrawn, frames))

  def reads_as(self, frame: Frame, true: Frame, problem: Problem) -> bool:
    """Whether every cell of the frame is read as the true one."""
    (read,), size = self.redraw([frame], [true], problem), problem.size or 1
    a, b = (
      image_ops.cut_cells(x, size, image_ops.FEATURE_PIXELS)
      for x in (read, crop_to_grid(true, problem))
    )
    return np.array_equal(a, b)


def crop_to_grid(frame: Frame, problem: Problem) -> Frame:
  """The part that the cells tile. Only a built-in task's plots may have a margin."""
  return image_ops.trim_margin(frame) if problem.definition.has_margins else frame


def _distinct(frames: Iterable[Frame], problem: Problem) -> dict[bytes, None]:
  cut = (
    image_ops.cut_cells(crop_to_grid(x, problem), problem.size or 1, image_ops.FEATURE_PIXELS)
    for x in frames
  )
  return dict.fromkeys(cell.tobytes() for each in cut for cell in each)


def compare_episodes(processor: Processor, true: Episode, made: Episode) -> dict[str, float]:
  """Pictures are paired in order. `picture_psnr` is left out if there is no pair."""
  (words, pictures), (own_words, own_pictures) = _generated(true), _generated(made)
  scores = {"same_words": float(words == own_words)}
  if not processor.draws:
    return scores
  pairs = list(zip(pictures, own_pictures, strict=False))
  are_same = (np.array_equal(processor.codes(a), processor.codes(b)) for a, b in pairs)
  scores["same_pictures"] = float(len(pictures) == len(own_pictures) and all(are_same))
  ratios = [_psnr(processor, a.pixels, b.pixels) for a, b in pairs]
  return scores | ({"picture_psnr": statistics.fmean(ratios)} if ratios else {})


def _generated(episode: Episode) -> tuple[list[str], list[Image]]:
  parts = [part for part in episode.trace if part.generated]
  pictures = [part for part in parts if isinstance(part, Image) and not part.cut_off]
  return [part.text for part in parts if isinstance(part, Text)], pictures


def _psnr(processor: Processor, true: np.ndarray, drawn: np.ndarray) -> float:
  drawn = processor.images.resize.without_bars(drawn, true)
  return image_ops.psnr(drawn, image_ops.resize_like(true, drawn))
