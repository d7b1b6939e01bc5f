"""The 15-puzzle as a planning task: `mvot run --task=examples/sliding_puzzle.py:Slide`."""

import numpy as np
from PIL import Image, ImageDraw

import mvot_jax

GOAL = (*range(1, 16), 0)  # The tiles, row by row. The gap is 0.
MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
TILES = [Image.new("RGB", (24, 24), f"hsl({22 * n}, 70%, {75 if n else 0}%)") for n in range(16)]
for number, tile in enumerate(TILES):
  ImageDraw.Draw(tile).text((12, 12), str(number), "black", anchor="mm", font_size=14)


class Slide(mvot_jax.Puzzle):
  name, instruction = "slide", "Move the gap until the tiles are in order."
  actions = {move: f"Go {move}." for move in MOVES}  # noqa: RUF012
  sizes, max_actions = (4,), 10

  def sample(self, rng, size):
    states = [GOAL]
    for _ in range(self.max_actions):
      onward = [after for move in MOVES if (after := self.step(states[-1], move)) not in states]
      states.append(onward[rng.integers(len(onward))])
    return states[-1]

  def step(self, state, action):
    tiles, gap, (down, right) = list(state), state.index(0), MOVES[action]
    if 0 <= gap // 4 + down < 4 and 0 <= gap % 4 + right < 4:
      other = gap + 4 * down + right
      tiles[gap], tiles[other] = tiles[other], 0
    return tuple(tiles)

  def is_goal(self, state):
    return state == GOAL

  def render(self, state):
    return np.vstack([np.hstack([TILES[n] for n in row]) for row in np.reshape(state, (4, 4))])
