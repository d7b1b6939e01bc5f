"""FrozenLake, not slippery: does the walker reach the gift (A), fall in (B), or neither (C)?

A hole or the gift ends the episode. A move into the border turns the walker and goes nowhere.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.art import TileReader, mosaic
from mvot_jax.environments.frozenlake.art import TILES
from mvot_jax.environments.game import Variety
from mvot_jax.environments.paper_task import WINDOW_FLAGS, PaperTask, Statistics, TileKind
from mvot_jax.environments.simulator import Simulator
from mvot_jax.episode import Cell, Frame, Size
from mvot_jax.task import Defaults, Problem

_ANSWER_WEIGHTS = {"A": 3043, "B": 2377, "C": 1426}
_HOLE_SHARES = {3: 2.70 / 7, 4: 3.67 / 14, 5: 5.47 / 23, 6: 7.65 / 34}  # From the paper's Table 7.
_MEAN_WANDER = {"A": 3.4, "B": 3.4, "C": 5.2}  # Tuned to the paper's 6.56 actions a problem.


@dataclasses.dataclass(frozen=True)
class State:
  """A lake, with the walker on it."""

  size: int
  lake: str  # Row by row: S start, F ice, H hole, G gift.
  agent: Cell
  facing: str = "down"


class FrozenLake(Simulator):
  name = "frozenlake"
  instruction = (
    "Cross the lake, one cell a move, until a hole or the gift stops you. "
    "Answer A for the gift, B for a hole and C for neither."
  )
  actions = grid.MOVE_SENTENCES
  sizes = (3, 4, 5, 6)
  max_actions = 32

  def sample(
    self, rng: np.random.Generator, size: int, variety: Variety = Variety()
  ) -> tuple[State, list[str]]:
    wanted = grid.pick_weighted(rng, variety.answers or _ANSWER_WEIGHTS)
    while True:
      hole_share = rng.uniform(0, 0.45) if variety.broad else _HOLE_SHARES.get(size, 0.22)
      lake = ["H" if draw < hole_share else "F" for draw in rng.random(size**2)]
      start, gift = rng.permutation(size**2)[:2]
      lake[start], lake[gift] = "S", "G"
      state = State(size, "".join(lake), divmod(int(start), size))
      actions = _walk(rng, state, wanted, variety.broad)
      if 0 < len(actions) <= self.max_actions:
        return state, actions

  def step(self, state: State, action: str) -> State:
    to = grid.moved(state.agent, action)
    return State(state.size, state.lake, to if grid.inside(to, state.size) else state.agent, action)

  def is_over(self, state: State) -> bool:
    return state.lake[_agent_index(state)] in "GH"

  def answer(self, state: State) -> str:
    return {"G": "A", "H": "B"}.get(state.lake[_agent_index(state)], "C")

  def render(self, state: State, art: str = "drawn") -> Frame:
    tiles = [TILES[art](ground, None) for ground in state.lake]
    tiles[_agent_index(state)] = TILES[art](state.lake[_agent_index(state)], state.facing)
    return mosaic(tiles, state.size)

  def agent(self, state: State) -> Cell:
    return state.agent

  def describe(self, state: State) -> str:
    gifts, holes = (
      [list(divmod(index, state.size)) for index, ground in enumerate(state.lake) if ground == kind]
      for kind in "GH"
    )
    return f"Gift: {gifts}. Holes: {holes}. The agent is at {list(state.agent)}."

  def to_json(self, state: State) -> dict[str, Any]:
    return {"size": state.size, "lake": state.lake}

  def from_json(self, record: Mapping[str, Any]) -> State:
    size, lake = grid.read_size(record["size"]), read_lake(record["lake"])
    if len(lake) != size**2 or set(lake) - set("SFHG") or lake.count("S") != 1:
      raise ValueError(f"a lake must be a square of the letters S, F, H and G with one S: {lake!r}")
    return State(size, lake, divmod(lake.index("S"), size))


class FrozenLakeTask(PaperTask):
  rules = (
    "The walker is the penguin, the holes are dark blue pools, and a flag marks the start. Up, "
    "down, left and right are directions in the picture. The walker never slips. A move into the "
    "border goes nowhere. Once it is on a hole or the gift, the rest of the list is ignored."
  )
  defaults = Defaults(
    flags={"steps": 2000}, window_flags={**WINDOW_FLAGS, "steps": 800, "ending_share": 0.4}
  )
  statistics = Statistics(
    by_size={"train": (1481, 1722, 1823, 1820), "test": (334, 418, 462, 450)},
    by_answer={"train": (3043, 2377, 1426), "test": (735, 580, 349)},
    mean_actions=6.56,
    mean_entities=(4.70, 5.67, 7.47, 9.65),
  )
  arts = tuple(TILES)
  steered_answers = "ABC"
  early_answers = ("A", "B")
  goal_answer = "A"
  tile_reader = TileReader[TileKind](
    itertools.product("FSHG", (None, *grid.MOVES)), lambda kind: TILES["drawn"](*kind)
  )

  def __init__(self) -> None:
    super().__init__(FrozenLake(), self.statistics.by_size["train"])

  def render(self, state: State, art: str = "drawn") -> Frame:
    return self.game.render(state, art)

  def listed_cells(self, art: str) -> Iterator[Frame]:
    return (TILES[art](ground, facing) for ground in "SFHG" for facing in (None, *grid.MOVES))

  def identity(self, state: State, size: Size) -> str:
    """Returns the lake's letters, which include the start."""
    return state.lake

  def layout_split_key(self, problem: Problem) -> str:
    """Returns the lake's holes and gift, without the start."""
    return problem.layout["lake"].replace("S", "F")

  def count_entities(self, problem: Problem) -> int:
    return problem.layout["lake"].count("H") + 2

  def _has_agent(self, kind: TileKind) -> bool:
    return kind[1] is not None

  def _read_state(self, cells: Mapping[Cell, TileKind], size: int, agent: Cell) -> State:
    return State(size, "".join(ground for ground, _ in cells.values()), agent)


TASK = FrozenLakeTask()


def read_lake(given: Any) -> str:
  """Reads a lake from one text, or from rows: lines of text, or lists of letters."""
  rows = given if isinstance(given, list | tuple) else str(given).split()
  rows = ["".join(map(str, row)) if isinstance(row, list | tuple) else str(row) for row in rows]
  widths = {len(row.strip()) for row in rows}
  if len(rows) > 1 and widths not in ({len(rows)}, {1}):
    raise ValueError(
      f"a lake must be a square, with as many rows as letters in each: {given!r:.80}"
    )
  return "".join(map(str.strip, rows)).upper()


def _walk(rng: np.random.Generator, state: State, wanted: str, broad: bool) -> list[str]:
  """Samples moves that wander and then head for the `wanted` answer, or none if it is blocked."""
  ground = dict(zip(grid.cells(state.size), state.lake, strict=True))
  ice = {cell for cell, kind in ground.items() if kind in "SF"}
  bumps = rng.random() < (0.7 if broad else 0.25)
  border = {to for cell in ice for _, to in grid.neighbours(cell) if bumps and to not in ground}
  mean = _MEAN_WANDER[wanted]
  count = (
    rng.integers(FrozenLake.max_actions) if broad else rng.negative_binomial(2, 2 / (2 + mean))
  )
  actions, cell = grid.wander(rng, state.agent, ice, border, int(count) + int(wanted == "C"))
  if wanted == "C":
    return actions
  ends = [cell for cell, kind in ground.items() if kind == ("G" if wanted == "A" else "H")]
  if not ends or not (found := grid.route(rng, cell, [grid.pick(rng, ends)], ice)):
    return []
  actions += found[0]
  if (wanted == "B" or broad) and rng.random() < 0.5:
    # These extra moves are never executed, so the list's length does not reveal where the episode
    # ends.
    extra = rng.integers(1, 13 if broad else 5)
    actions += [grid.pick(rng, list(grid.MOVES)) for _ in range(extra)]
  return actions


def _agent_index(state: State) -> int:
  return state.agent[0] * state.size + state.agent[1]
