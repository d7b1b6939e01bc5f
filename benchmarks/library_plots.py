"""Solves mazes from the pictures that the maze-dataset library plots, which the reader never met.

pip install maze-dataset "muutils<0.9" "zanj<0.6"
python benchmarks/library_plots.py 100
"""

import collections
import io
import random
import sys

import matplotlib.pyplot as plt
import numpy as np
from maze_dataset import TargetedLatticeMaze
from maze_dataset.generation.generators import GENERATORS_MAP
from maze_dataset.plotting import MazePlot
from PIL import Image

import mvot_jax

_MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_PIXEL = 12  # The library's pixel pictures have one pixel for each block, so they are enlarged.


def line_plot(maze, start, goal) -> Image.Image:
  plot = MazePlot(maze)
  plot.mark_coords([start], marker="o", color="green").mark_coords([goal], marker="x", color="red")
  plot.plot()
  plt.savefig(file := io.BytesIO(), format="png")
  plt.close("all")
  return Image.open(file)


def pixel_picture(maze, start, goal) -> Image.Image:
  pixels = TargetedLatticeMaze.from_lattice_maze(maze, start, goal).as_pixels()
  return Image.fromarray(pixels.repeat(_PIXEL, axis=0).repeat(_PIXEL, axis=1))


def outcome(model, picture: Image.Image, path: np.ndarray, moves_per_cell: int) -> str:
  """Compares the plan with the library's own path, which is the only one in a perfect maze."""
  try:
    trace = model.solve_picture(picture, start="green")
  except ValueError:
    return "refused"
  wanted = np.diff(path, axis=0).repeat(moves_per_cell, axis=0)
  return "solved" if np.array_equal([_MOVES[move] for move in trace.plan], wanted) else "wrong"


def main(count: int, seed: int = 0) -> None:
  random.seed(seed)  # The library draws from both global generators.
  np.random.seed(seed)
  styles = [(line_plot, "maze-planner", 1), (pixel_picture, "grid-planner", 2)]
  for draw, name, moves_per_cell in styles:
    model, outcomes = mvot_jax.load(name), collections.Counter()
    for number in range(count):
      size = random.randint(5, 15)
      maze = GENERATORS_MAP[("gen_dfs", "gen_wilson")[number % 2]](np.array([size, size]))
      start, goal = (np.array(divmod(x, size)) for x in random.sample(range(size**2), 2))
      path = maze.find_shortest_path(start, goal)
      outcomes[outcome(model, draw(maze, start, goal), path, moves_per_cell)] += 1
    print(f"{draw.__name__}, {name}: {dict(outcomes)}")


if __name__ == "__main__":
  main(*map(int, sys.argv[1:]))
