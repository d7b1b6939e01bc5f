"""Times `maze-planner` on mazes of 32 x 32 cells, here and in another checkout.

  git worktree add ../baseline 45ada2c
  python benchmarks/large_maze.py ../baseline

Each checkout solves the same pictures in a process of its own. The first maze warms it up.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

import mvot_jax

_MAZES = 3


def time_mazes(pictures: list[str]) -> None:
  model, seconds, plans = mvot_jax.load("maze-planner"), [], []
  for picture in pictures:
    start = time.perf_counter()
    plans.append(model.solve_picture(picture).plan)
    seconds.append(time.perf_counter() - start)
  print(json.dumps({"seconds": seconds, "plans": plans}))


def main(baseline: Path) -> None:
  drawn = mvot_jax.draw_problems("maze-plan", 12, split="test", sizes=[32])
  mazes = sorted(drawn, key=lambda maze: len(maze.executed))
  mazes = [next(maze for maze in mazes if maze.executed), *mazes[-_MAZES:]]
  print(f"Their paths have {[len(maze.executed) for maze in mazes[1:]]} moves.")
  totals = []
  with tempfile.TemporaryDirectory() as folder:
    pictures = [f"{folder}/{number}.png" for number in range(len(mazes))]
    for maze, picture in zip(mazes, pictures, strict=True):
      Image.fromarray(maze.frames[0]).save(picture)
    for checkout in (baseline.resolve(), Path(__file__).resolve().parents[1]):
      command = [sys.executable, __file__, "--time", *pictures]
      environment = os.environ | {"PYTHONPATH": str(checkout)}
      found = json.loads(subprocess.check_output(command, env=environment))
      assert found["plans"] == [list(maze.executed) for maze in mazes], f"{checkout} is wrong"
      first, *seconds = found["seconds"]
      totals.append(sum(seconds))
      print(f"{checkout}: {sum(seconds) / _MAZES:.2f} s a maze, after {first:.1f} s for the first")
  print(f"This checkout is {totals[0] / totals[1]:.1f} times as fast.")


if __name__ == "__main__":
  if sys.argv[1] == "--time":
    time_mazes(sys.argv[2:])
  else:
    main(Path(sys.argv[1]))
