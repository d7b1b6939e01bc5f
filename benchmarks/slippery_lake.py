"""Counts the impossible frames that a model draws on the slippery lake, with refining and without.

  mvot train --task=gym:FrozenLake-v1:chance=true --draw=parallel --reveal_share=0.7 \\
    --steps=3000 --out=runs/slip
  python benchmarks/slippery_lake.py runs/slip

Each frame is sampled at temperature 1, teacher-forced, after a true trace of the test split.
It is possible if it is the picture of a cell to which Gymnasium's table lets the move lead.
"""

import sys
from collections.abc import Iterator

import gymnasium
import numpy as np

import mvot_jax
from mvot_jax.intervals import wilson_interval

_PROBLEMS = 200
_MOVES = ("left", "down", "right", "up")  # In Gymnasium's order.


def true_steps(model: mvot_jax.Model) -> Iterator[tuple[mvot_jax.Episode, list[np.ndarray]]]:
  """Yields each episode that a frame is to follow, with the codes of the frames that may."""
  env = gymnasium.make("FrozenLake-v1", render_mode="rgb_array").unwrapped
  env.reset()
  codes = {}
  for cell, action in np.ndindex(len(env.P), len(_MOVES)):
    env.s, env.lastaction = cell, action
    codes[cell, action] = model.processor.images.encode_frame(env.render())
  for problem in mvot_jax.draw_problems("gym:FrozenLake-v1:chance=true", _PROBLEMS, split="test"):
    episode, cell = model.episode(problem), 0
    frames = [i for i, part in enumerate(episode.parts) if isinstance(part, mvot_jax.Image)][1:]
    for index, action in zip(frames, map(_MOVES.index, problem.executed), strict=True):
      reachable = {to: codes[to, action] for _, to, _, _ in env.P[cell][action]}
      yield episode.before(index), list(reachable.values())
      true = model.processor.codes(episode.parts[index])
      (cell,) = [to for to, frame in reachable.items() if np.array_equal(frame, true)]


def main(folder: str) -> None:
  model = mvot_jax.load(folder)
  starts, possible = zip(*true_steps(model), strict=True)
  for refine in (0, 2, 4) if "reveal_share" in model.priors else (0,):
    wrong = passes = 0
    for index, trace in model.generate(starts, max_parts=1, temperature=1.0, refine=refine):
      drawn = trace.episode.parts[-1].codes
      wrong += not any(np.array_equal(drawn, frame) for frame in possible[index])
      passes += trace.passes
    low, high = wilson_interval(wrong, len(starts))
    print(
      f"refine={refine}: {wrong / len(starts):.1%} ({low:.1%} to {high:.1%}) of {len(starts)} "
      f"frames are impossible; {passes / len(starts):.1f} passes each, with prompt and caption"
    )


if __name__ == "__main__":
  main(sys.argv[1])
