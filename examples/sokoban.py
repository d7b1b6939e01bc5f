"""Sokoban as a task of your own: `mvot run --task=examples/sokoban.py:Sokoban`.

The keeper pushes a crate by walking into it, unless a wall, the edge or another crate is behind it.
The question is what stands on the target after the last move.
"""

import dataclasses
import functools

import numpy as np
from PIL import Image, ImageDraw

import mvot_jax

MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
Cell = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Room:
  size: int
  keeper: Cell
  crates: tuple[Cell, ...]
  walls: tuple[Cell, ...]
  target: Cell = (0, 0)

  def is_free(self, cell: Cell) -> bool:
    return min(cell) >= 0 and max(cell) < self.size and cell not in self.walls + self.crates


class Sokoban(mvot_jax.Simulator):
  name = "sokoban"
  instruction = "Push the crates. Answer A if one ends on the target, B if you do, and else C."
  actions = {move: f"Go {move}." for move in MOVES}  # noqa: RUF012
  sizes = (4, 5)
  max_actions = 10
  State = Room

  def step(self, state: Room, action: str) -> Room:
    (row, col), (down, right) = state.keeper, MOVES[action]
    ahead, behind = (row + down, col + right), (row + 2 * down, col + 2 * right)
    if ahead in state.crates and state.is_free(behind):
      crates = tuple(behind if crate == ahead else crate for crate in state.crates)
      return dataclasses.replace(state, keeper=ahead, crates=crates)
    return dataclasses.replace(state, keeper=ahead) if state.is_free(ahead) else state

  def answer(self, state: Room) -> str:
    return "A" if state.target in state.crates else "B" if state.target == state.keeper else "C"

  def agent(self, state: Room) -> Cell:
    return state.keeper

  def describe(self, state: Room) -> str:
    parts = {"Walls": state.walls, "Crates": state.crates, "Target": [state.target]}
    listed = "".join(f"{name}: {list(map(list, cells))}. " for name, cells in parts.items())
    return f"{listed}The agent is at {list(state.keeper)}."

  def sample(self, rng: np.random.Generator, size: int) -> tuple[Room, list[str]]:
    """Walks at random until a crate has moved, then lays the target for an answer drawn evenly."""
    wanted = "ABC"[rng.integers(3)]
    while True:
      keeper, *cells = (divmod(int(index), size) for index in rng.permutation(size**2)[:5])
      states = [Room(size, keeper, tuple(sorted(cells[:2])), tuple(sorted(cells[2:])))]
      actions = []
      for _ in range(rng.integers(3, self.max_actions + 1)):
        tried = [list(MOVES)[index] for index in rng.integers(4, size=3)]  # Few moves are blocked.
        moving = (move for move in tried if self.step(states[-1], move) != states[-1])
        actions.append(next(moving, tried[0]))
        states.append(self.step(states[-1], actions[-1]))
      # The target starts bare and is always touched, so that nearness gives no answer away.
      touched = {cell for state in states for cell in (state.keeper, *state.crates)}
      targets = [
        cell
        for cell in sorted(touched - {keeper, *states[0].crates})
        if self.answer(dataclasses.replace(states[-1], target=cell)) == wanted
      ]
      if targets and states[-1].crates != states[0].crates:
        return dataclasses.replace(states[0], target=targets[rng.integers(len(targets))]), actions

  def render(self, state: Room) -> np.ndarray:
    things = dict.fromkeys(state.walls, "wall") | dict.fromkeys(state.crates, "crate")
    things[state.keeper] = "keeper"
    rows = [[(row, col) for col in range(state.size)] for row in range(state.size)]
    return np.vstack([np.hstack([tile(things.get(c), c == state.target) for c in r]) for r in rows])


@functools.cache
def tile(thing: str | None, is_target: bool) -> np.ndarray:
  image = Image.new("RGB", (32, 32), "#7bd88f" if is_target else "#efe8d8")
  draw = ImageDraw.Draw(image)
  draw.rectangle((0, 0, 31, 31), "#4a4f5c" if thing == "wall" else None, "#cfc6b0")
  if thing == "crate":
    draw.rectangle((6, 6, 25, 25), "#c8792b", "#6e3d0e", 2)
    draw.line((6, 6, 25, 25), "#6e3d0e", 2)
  if thing == "keeper":
    draw.ellipse((6, 6, 25, 25), "#2456c9")
  return np.asarray(image)
