"""Writes FrozenLake episodes that Gymnasium plays and renders, in the MVoT authors' layout.

Nothing of mvot-jax takes part, so they test a model on another generator and on other art.

  python benchmarks/gymnasium_episodes.py runs/gym 4000
"""

import argparse
import json
import os
from pathlib import Path

import gymnasium
import numpy as np
from PIL import Image

SIZES = (3, 4, 5, 6)
_MAX_STEPS = 20


def write_episodes(
  root: Path, count: int, seed: int = 0, sizes: tuple[int, ...] = SIZES, pictures: bool = True
) -> None:
  os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
  os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
  rng = np.random.default_rng(seed)
  for size in sizes:
    folder = root / "frozenlake" / f"level{size}"
    folder.mkdir(parents=True)
    numbers = range(count // len(sizes))
    lakes = {str(index): _play(rng, size, index, folder if pictures else None) for index in numbers}
    (folder / "data.json").write_text(json.dumps(lakes))


def _play(
  rng: np.random.Generator, size: int, data_id: int, folder: Path | None
) -> dict[str, object]:
  """One episode on a new lake. Each move is towards the goal, or a safe one, or any."""
  cells = rng.choice(["F", "H"], size**2, p=[0.78, 0.22])
  start, goal = rng.choice(size**2, 2, replace=False)
  cells[start], cells[goal] = "S", "G"
  rows = ["".join(row) for row in cells.reshape(size, size)]
  env = gymnasium.make("FrozenLake-v1", desc=rows, is_slippery=False, render_mode="rgb_array")
  states, frames, actions, ended, reward = [env.reset()[0]], [folder and env.render()], [], False, 0
  for _ in range(rng.integers(1, _MAX_STEPS + 1)):
    down, right = np.subtract(divmod(goal, size), divmod(states[-1], size))
    towards = np.flatnonzero([right < 0, down > 0, right > 0, down < 0])
    outcomes = env.unwrapped.P[states[-1]]
    safe = [move for move in range(4) if cells[outcomes[move][0][1]] != "H"] or [0]
    actions.append(int(rng.choice([towards, safe, range(4)][rng.choice(3, p=[0.25, 0.65, 0.1])])))
    state, reward, ended, _, _ = env.step(actions[-1])
    states.append(state)
    frames.append(folder and env.render())
    if ended:
      break
  if folder:
    (folder / str(data_id)).mkdir()
    for index, frame in enumerate(frames):
      Image.fromarray(frame).save(folder / str(data_id) / f"{index}.png", compress_level=1)
  fell = ended and not reward
  return {
    "env_desc": "".join(rows),
    "data_id": [data_id],
    "actions": [actions],
    "additional_actions": [rng.integers(4, size=rng.integers(4) * fell).tolist()],
    "states": [[int(state) for state in states]],
    "rewards": [float(reward)],
    "exec_states": ["success" if reward else "terminated" if fell else "truncated"],
  }


if __name__ == "__main__":
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("folder", type=Path)
  parser.add_argument("count", type=int)
  parser.add_argument("--seed", type=int, default=0)
  parser.add_argument("--pictures", action=argparse.BooleanOptionalAction, default=True)
  arguments = parser.parse_args()
  write_episodes(arguments.folder, arguments.count, arguments.seed, pictures=arguments.pictures)
