"""Reading the state from a small or blurred picture, such as a trained tokenizer decodes.

Each cell is taken for the nearest of the cells that the true pictures have.
"""

from collections.abc import Iterable, Sequence

import einops
import numpy as np

from mvot_jax.environments import tasks
from mvot_jax.environments.protocol import Frame, Problem
from mvot_jax.environments.sampling import spread
from mvot_jax.episode import sides
from mvot_jax.tokenizers import cells
from mvot_jax.tokenizers.patch_vq import nearest_code

_PIXELS = 8  # Along a side of a cell, as it is compared.
_PROBLEMS, _MOST_CELLS = 200, 4096


class CellReader:
  def __init__(self, problems: Sequence[Problem]):
    shown = ((x, frame) for x in spread(problems, _PROBLEMS) if x.size for frame in x.frames)
    self._known = dict[bytes, None]()
    for problem, frame in shown:
      if len(self._known) < _MOST_CELLS:
        self._known |= _distinct([frame], problem)

  def redrawn(
    self, frames: Sequence[Frame], true: Sequence[Frame], problem: Problem
  ) -> list[Frame]:
    """Each frame, made of true cells. `true` are the problem's own, which may have rare ones."""
    side, size = cells.FEATURE_PIXELS, problem.size or 1
    known = self._known | _distinct(true, problem)
    tiles = np.frombuffer(b"".join(known), np.uint8).reshape(-1, side, side, 3)
    coarse = einops.reduce(
      cells.to_float(tiles), "n (h y) (w x) c -> n (h w c)", "mean", h=_PIXELS, w=_PIXELS
    )

    def redrawn(frame: Frame) -> Frame:
      seen = cells.to_float(cells.cut(whole_grid(frame, problem), size, _PIXELS))
      nearest = tiles[nearest_code(seen.reshape(len(seen), -1), coarse)[0]]
      return einops.rearrange(nearest, "(h w) y x c -> (h y) (w x) c", h=sides(size)[0])

    return list(map(redrawn, frames))

  def shows(self, frame: Frame, true: Frame, problem: Problem) -> bool:
    """Whether every cell of the frame is read as the true one."""
    (read,), size = self.redrawn([frame], [true], problem), problem.size or 1
    a, b = (cells.cut(x, size, cells.FEATURE_PIXELS) for x in (read, whole_grid(true, problem)))
    return np.array_equal(a, b)


def whole_grid(frame: Frame, problem: Problem) -> Frame:
  """The part that the cells tile. Only a built-in task's plots may have a margin."""
  return frame if tasks.is_users_own(problem.task) else cells.trim_margin(frame)


def _distinct(frames: Iterable[Frame], problem: Problem) -> dict[bytes, None]:
  cut = (cells.cut(whole_grid(x, problem), problem.size or 1, cells.FEATURE_PIXELS) for x in frames)
  return dict.fromkeys(cell.tobytes() for each in cut for cell in each)
