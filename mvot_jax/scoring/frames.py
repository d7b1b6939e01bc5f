"""Judging an imagined frame against the true one, cell by cell, from pixels alone.

The released code counts red pixels, which fails a third of the true Maze frames and cannot read
FrozenLake. Comparing with the true picture works for any art, and true frames always pass.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image

from mvot_jax.environments.protocol import Frame, Problem
from mvot_jax.episode import sides
from mvot_jax.scoring.cell_reader import whole_grid
from mvot_jax.tokenizers import cells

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


def judge(problem: Problem, true: Sequence[Frame], imagined: Sequence[Frame]) -> list[Verdict]:
  """Judges each imagined frame that has a true one. `true` starts with the given frame."""
  focus = problem.focus
  if problem.size is None:
    return []
  truth = [_cells(frame, problem) for frame in true]
  verdicts = []
  for step, frame in enumerate(imagined[: len(true) - 1], 1):
    seen = _cells(frame, problem)
    wrong = differs(seen, truth[step])
    if focus is None:  # With no agent, the step shows in whichever cells it changes.
      changed = differs(truth[step], truth[step - 1])
      verdicts.append(
        Verdict(not wrong[changed].any(), bool(wrong[~changed].any()), not wrong.any())
      )
      continue
    agent = focus[step].agent
    if agent != focus[step - 1].agent:
      # A faint mark may pass the tolerance, so the cell must also look more arrived at than not.
      now, before = (np.sum((seen[agent] - truth[k][agent]) ** 2) for k in (step, step - 1))
      wrong[agent] |= before < now
      if not differs(truth[step][agent], truth[step - 1][agent]):
        # Some art hides a fallen agent. Then only its absence elsewhere shows the move.
        wrong[agent] = wrong.any()
    elsewhere = wrong.copy()
    for cell in (agent, *focus[step].trail):
      elsewhere[cell] = False
    verdicts.append(Verdict(not wrong[agent], bool(elsewhere.any()), not wrong.any()))
  return verdicts


def differs(
  a: Float[np.ndarray, "... P 3"], b: Float[np.ndarray, "... P 3"]
) -> Bool[np.ndarray, "..."]:
  red, green, blue = np.moveaxis(np.abs(a - b) > _PIXEL_TOLERANCE, -1, 0)  # Faster than `any`.
  return np.mean(red | green | blue, axis=-1) > _SHARE_TOLERANCE


def differing_cells(a: Frame, b: Frame, problem: Problem) -> Bool[np.ndarray, "R C"]:
  return differs(_cells(a, problem), _cells(b, problem))


def _cells(frame: Frame, problem: Problem) -> Float[np.ndarray, "R C P 3"]:
  size = problem.size or 1
  return cells.features(whole_grid(frame, problem), size).reshape(*sides(size), -1, 3)


def squared_error(imagined: Frame, true: Frame) -> float:
  """The mean over pixels that run from 0 to 1, with both pictures at one size."""
  a, b = (
    np.asarray(Image.fromarray(x).resize(_COMPARED_SIZE, Image.Resampling.BOX), np.float32)
    for x in (imagined, true)
  )
  return float(np.mean((a - b) ** 2)) / 255**2
