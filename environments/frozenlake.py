"""FrozenLake, not slippery: does the walker reach the gift (A), fall in (B), or neither (C)?

A hole or the gift ends the episode. A move into the border turns the walker and goes nowhere.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.art import frozenlake_tiles, gymnasium_tiles
from mvot_jax.environments.art.canvas import mosaic
from mvot_jax.environments.protocol import Cell, Focus, Frame, Wording

NAME = "frozenlake"
WORDING = Wording(
  instruction=(
    "Cross the lake, one cell a move, until a hole or the gift stops you. "
    "Answer A for the gift, B for a hole and C for neither.\n"
  ),
  actions=grid.MOVE_SENTENCES,
  ending="Action sequence stopped. ",
)
RULES = (
  "The walker is the penguin, the holes are dark blue pools, and a flag marks the start. Up, down, "
  "left and right are directions in the picture. The walker never slips. A move into the border "
  "goes nowhere. Once it is on a hole or the gift, the rest of the list is ignored."
)
SIZE_WEIGHTS: Mapping[int, float] = {3: 1481, 4: 1722, 5: 1823, 6: 1820}  # The paper's train set.
MAX_ACTIONS = 32
STEERED_ANSWERS = "ABC"
HAS_FEW_ANSWERS = True
ARTS = ("gymnasium",)
TILES = {"drawn": frozenlake_tiles.tile, "gymnasium": gymnasium_tiles.tile}

_ANSWER_WEIGHTS = {"A": 3043, "B": 2377, "C": 1426}
_HOLE_SHARES = {3: 2.70 / 7, 4: 3.67 / 14, 5: 5.47 / 23, 6: 7.65 / 34}  # From the paper's Table 7.
_MEAN_WANDER = {"A": 3.4, "B": 3.4, "C": 5.2}  # Tuned to the paper's 6.56 actions a problem.


@dataclasses.dataclass(frozen=True)
class State:
  size: int
  lake: str  # Row by row: S start, F ice, H hole, G gift.
  agent: Cell
  facing: str = "down"


def step(state: State, action: str) -> State:
  to = grid.moved(state.agent, action)
  return State(state.size, state.lake, to if grid.inside(to, state.size) else state.agent, action)


def is_over(state: State) -> bool:
  return answer(state) != "C"


def answer(state: State) -> str:
  return {"G": "A", "H": "B"}.get(state.lake[_index(state)], "C")


def render(state: State, art: str = "drawn") -> Frame:
  tiles = [TILES[art](ground, None) for ground in state.lake]
  tiles[_index(state)] = TILES[art](state.lake[_index(state)], state.facing)
  return mosaic(tiles, state.size)


def cells(art: str) -> Iterator[Frame]:
  """Yields every kind of cell."""
  return (TILES[art](ground, facing) for ground in "SFHG" for facing in (None, *grid.MOVES))


def caption(state: State) -> str:
  return ""


def describe(state: State) -> str:
  gifts, holes = (
    [list(divmod(index, state.size)) for index, ground in enumerate(state.lake) if ground == kind]
    for kind in "GH"
  )
  return f"Gift: {gifts}. Holes: {holes}. The agent is at {list(state.agent)}."


def focus(state: State) -> Focus:
  return Focus(state.agent)


def identity(state: State) -> str:
  return state.lake


def to_layout(state: State) -> dict[str, Any]:
  return {"size": state.size, "lake": state.lake}


def from_layout(layout: Mapping[str, Any]) -> State:
  size, lake = grid.read_size(layout["size"]), read_lake(layout["lake"])
  if len(lake) != size**2 or set(lake) - set("SFHG") or lake.count("S") != 1:
    raise ValueError(f"a lake must be a square of the letters S, F, H and G with one S: {lake!r}")
  return State(size, lake, divmod(lake.index("S"), size))


def read_lake(given: Any) -> str:
  """Takes one text, or rows as Gymnasium does: lines of text, or lists of letters."""
  rows = given if isinstance(given, list | tuple) else str(given).split()
  rows = ["".join(map(str, row)) if isinstance(row, list | tuple) else str(row) for row in rows]
  widths = {len(row.strip()) for row in rows}
  if len(rows) > 1 and widths not in ({len(rows)}, {1}):
    raise ValueError(
      f"a lake must be a square, with as many rows as letters in each: {given!r:.80}"
    )
  return "".join(map(str.strip, rows)).upper()


def sample(
  rng: np.random.Generator, size: int, broad: bool, answers: Mapping[str, float] | None = None
) -> tuple[State, list[str]]:
  wanted = grid.pick_weighted(rng, answers or _ANSWER_WEIGHTS)
  while True:
    hole_share = rng.uniform(0, 0.45) if broad else _HOLE_SHARES.get(size, 0.22)
    lake = ["H" if draw < hole_share else "F" for draw in rng.random(size**2)]
    start, gift = rng.permutation(size**2)[:2]
    lake[start], lake[gift] = "S", "G"
    state = State(size, "".join(lake), divmod(int(start), size))
    actions = _walk(rng, state, wanted, broad)
    if 0 < len(actions) <= MAX_ACTIONS:
      return state, actions


def _walk(rng: np.random.Generator, state: State, wanted: str, broad: bool) -> list[str]:
  """Wanders, then heads for the wanted end. Returns no actions if the lake does not allow it."""
  ground = dict(zip(grid.cells(state.size), state.lake, strict=True))
  ice = {cell for cell, kind in ground.items() if kind in "SF"}
  bumps = rng.random() < (0.7 if broad else 0.25)
  border = {to for cell in ice for _, to in grid.neighbours(cell) if bumps and to not in ground}
  mean = _MEAN_WANDER[wanted]
  count = rng.integers(MAX_ACTIONS) if broad else rng.negative_binomial(2, 2 / (2 + mean))
  actions, cell = grid.wander(rng, state.agent, ice, border, int(count) + (wanted == "C"))
  if wanted == "C":
    return actions
  ends = [cell for cell, kind in ground.items() if kind == ("G" if wanted == "A" else "H")]
  if not ends or not (found := grid.route(rng, cell, [grid.pick(rng, ends)], ice)):
    return []
  actions += found[0]
  if (wanted == "B" or broad) and rng.random() < 0.5:
    # Listed but never executed, so the list's end does not tell where the episode ends.
    extra = rng.integers(1, 13 if broad else 5)
    actions += [grid.pick(rng, list(grid.MOVES)) for _ in range(extra)]
  return actions


def _index(state: State) -> int:
  return state.agent[0] * state.size + state.agent[1]
