"""Writes mazes that the maze-dataset library carves and solves, in the MVoT authors' layout.

Nothing of mvot-jax takes part. There are no pictures, so models read them with drawn frames.

  pip install maze-dataset "muutils<0.9" "zanj<0.6"
  python benchmarks/library_mazes.py runs/library-mazes 20000
"""

import argparse
import itertools
import json
import random
from pathlib import Path

import numpy as np
from maze_dataset.generation.generators import GENERATORS_MAP

_SIZES = (3, 4, 5, 6)
_GENERATORS = ("gen_dfs", "gen_wilson", "gen_kruskal")
_PATHS_IN_A_MAZE = 4
_MOVES = {(-1, 0): "up-1", (1, 0): "down-1", (0, -1): "left-1", (0, 1): "right-1"}


def write_mazes(root: Path, count: int, seed: int) -> None:
  random.seed(seed)  # The library draws from both global generators.
  np.random.seed(seed)
  (root / "maze").mkdir(parents=True)
  for size in _SIZES:
    generators, records = itertools.cycle(_GENERATORS), []
    while len(records) < count // len(_SIZES):
      maze = GENERATORS_MAP[next(generators)](np.array([size, size]))
      records += [_record(maze, size, len(records) + k) for k in range(_PATHS_IN_A_MAZE)]
    (root / "maze" / f"grid{size}.json").write_text(json.dumps(records))


def _record(maze, size: int, path_id: int) -> dict[str, object]:
  start, end, *others = random.sample(list(itertools.product(range(size), repeat=2)), 5)
  path = maze.find_shortest_path(start, end)
  return {
    "path_id": path_id,
    "grid_num": size,
    "file_prefix": f"maze/grid{size}/{path_id}",
    "path_locs": path.tolist(),
    "action_list": [_MOVES[tuple(move)] for move in np.diff(path, axis=0).tolist()],
    "candidate_locs": random.sample([end, *others], 4),
    "maze_info": "".join("FT"[int(is_open)] for is_open in maze.connection_list.ravel()),
  }


if __name__ == "__main__":
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("folder", type=Path)
  parser.add_argument("count", type=int)
  parser.add_argument("--seed", type=int, default=0)
  arguments = parser.parse_args()
  write_mazes(arguments.folder, arguments.count, arguments.seed)
