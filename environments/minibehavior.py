"""MiniBehavior's InstallingAPrinter: pick up the printer, drop it on the table, switch it on.

The outer wall, the table and the printer block moves. The other actions need their object in a
cell that shares an edge with the agent's. The first action that fails ends the episode. The answer
is D if the printer or the table is missing, else C for a failed pick-up, B for a failed drop and A
for success. No option describes a failed toggle or an unfinished job.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.art import minibehavior_tiles
from mvot_jax.environments.art.canvas import mosaic
from mvot_jax.environments.protocol import Cell, Focus, Frame, Wording

NAME = "minibehavior"
WORDING = Wording(
  instruction=(
    "Steer the red triangle to fetch the printer, put it on the table and switch it on. "
    "Answer A for success, B for a failed drop, C for a failed pick-up, D for a missing object.\n"
  ),
  actions={**grid.MOVE_SENTENCES, "pick up": "Pick up. ", "drop": "Drop. ", "toggle": "Toggle. "},
  ending="Action sequence stopped. ",
  first_caption="Carrying objects: None. ",
)
RULES = (
  "Up, down, left and right are directions in the picture, and a move is one cell. Walls, the "
  "table and the printer block moves. Pick up needs the printer in a cell that shares an edge with "
  "the triangle's; drop needs the printer in hand and the table in such a cell; toggle needs the "
  "printer on the table in such a cell. The first action that fails ends the run. If the picture "
  "lacks the printer or the table, the answer is D whatever happens."
)
SIZE_WEIGHTS: Mapping[int, float] = {7: 1, 8: 1, 9: 1, 10: 1}  # The outer wall included.
MAX_ACTIONS = 28
STEERED_ANSWERS = "ABCD"
HAS_FEW_ANSWERS = True

_ANSWER_WEIGHTS = {"A": 3321, "B": 1092, "C": 1456, "D": 531}  # The paper's train set.
_UNUSUAL_ANSWER_WEIGHTS = {"A": 2, "B": 3, "C": 3, "D": 2}
_DEEDS = ("pick up", "drop", "toggle")
_TABLE_ROWS, _TABLE_COLS = 2, 3
_DETOUR_CHANCE = 0.15


@dataclasses.dataclass(frozen=True)
class State:
  size: int
  agent: Cell
  printer: Cell | None  # None while carried, or if missing.
  table: tuple[Cell, ...]  # Empty if missing.
  facing: str = "right"
  carrying: bool = False
  switched_on: bool = False
  failed: str | None = None  # The action that failed.


def step(state: State, action: str) -> State:
  if action in grid.MOVES:
    to = grid.moved(state.agent, action)
    return dataclasses.replace(
      state, agent=to if _is_free(state, to) else state.agent, facing=action
    )
  near = [to for _, to in grid.neighbours(state.agent)]
  spot = next((cell for cell in near if cell in state.table), None)
  if action == "pick up" and state.printer in near:
    return dataclasses.replace(state, printer=None, carrying=True)
  if action == "drop" and state.carrying and spot:
    return dataclasses.replace(state, printer=spot, carrying=False)
  if action == "toggle" and spot and state.printer == spot:
    return dataclasses.replace(state, switched_on=not state.switched_on)
  return dataclasses.replace(state, failed=action)


def is_over(state: State) -> bool:
  return state.failed is not None


def answer(state: State) -> str:
  if not state.table or not (state.printer or state.carrying):
    return "D"
  if state.failed in ("pick up", "drop"):
    return "C" if state.failed == "pick up" else "B"
  if state.failed or not state.switched_on or state.carrying:
    raise ValueError("no option fits: no pick-up or drop fails, yet the printer is not installed")
  return "A"


def render(state: State) -> Frame:
  size, tile = state.size, minibehavior_tiles.tile
  inner_row = [tile("wall"), *[tile("floor")] * (size - 2), tile("wall")]
  tiles = [tile("wall")] * size + inner_row * (size - 2) + [tile("wall")] * size
  placed = dict.fromkeys(state.table, tile("table"))
  placed[state.agent] = tile("floor", state.facing)
  if state.printer:
    ground = "table" if state.printer in state.table else "floor"
    placed[state.printer] = tile(ground, "printer on" if state.switched_on else "printer off")
  for (row, col), picture in placed.items():
    tiles[row * size + col] = picture
  return mosaic(tiles, size)


def cells(art: str) -> Iterator[Frame]:
  """Yields every kind of cell. The printer can only be switched on where it stands on the table."""
  things: dict[str, list[str | None]] = {
    "wall": [None],
    "floor": [None, "printer off", *grid.MOVES],
    "table": [None, "printer off", "printer on"],
  }
  return (minibehavior_tiles.tile(ground, thing) for ground in things for thing in things[ground])


def caption(state: State) -> str:
  return "Carrying objects: printer_0. " if state.carrying else WORDING.first_caption


def describe(state: State) -> str:
  printer = list(state.printer) if state.printer else "carried" if state.carrying else "missing"
  table = [list(cell) for cell in state.table] or "missing"
  return f"Printer: {printer}. Table: {table}. The agent is at {list(state.agent)}."


def focus(state: State) -> Focus:
  return Focus(state.agent)


def identity(state: State) -> str:
  return f"{state.size} {state.agent} {state.printer} {state.table[:1]}"


def to_layout(state: State) -> dict[str, Any]:
  return {
    "size": state.size,
    "agent": list(state.agent),
    "printer": list(state.printer) if state.printer else None,
    "table": list(state.table[0]) if state.table else None,  # Its top left cell.
  }


def from_layout(layout: Mapping[str, Any]) -> State:
  size = grid.read_size(layout["size"])
  agent = grid.read_cell(layout["agent"], size)
  printer = None if layout["printer"] is None else grid.read_cell(layout["printer"], size)
  table = () if layout["table"] is None else _table_at(grid.read_cell(layout["table"], size))
  taken = [cell for cell in (agent, printer, *table) if cell]
  if len(set(taken)) != len(taken) or not set(taken) <= set(_floor(size)):
    raise ValueError("the agent, printer and table must stand apart, inside the outer wall")
  return State(size, agent, printer, table)


def sample(
  rng: np.random.Generator, size: int, broad: bool, answers: Mapping[str, float] | None = None
) -> tuple[State, list[str]]:
  """Plans a success, then spoils it as the paper does: by moving or removing an object."""
  if size < _TABLE_COLS + 3:
    raise ValueError(f"a {size}x{size} room has no space to walk around the table")
  wanted = grid.pick_weighted(rng, answers or _ANSWER_WEIGHTS)
  while True:
    table = _random_table(rng, size)
    spare = [cell for cell in _floor(size) if cell not in table]
    agent, printer = (spare[i] for i in rng.permutation(len(spare))[:2])
    state = State(size, agent, printer, table)
    actions = _plan(rng, state, broad)
    if not 0 < len(actions) <= MAX_ACTIONS:
      continue
    if broad and wanted in "BC":
      actions = _slip(rng, actions)
    elif wanted != "A":
      state = _spoil(rng, state, wanted)
    if _outcome(state, actions, allow_blocked=broad) == wanted:
      return state, actions


def sample_unusual(rng: np.random.Generator, size: int) -> tuple[State, list[str]]:
  """A list that picks up, drops and toggles anywhere, in any order and any number of times."""
  wanted = grid.pick_weighted(rng, _UNUSUAL_ANSWER_WEIGHTS)
  while True:
    state, actions = sample(rng, size, rng.random() < 0.5, {"A": 1})
    if wanted == "D":
      state = _spoil(rng, state, wanted)
    for _ in range(rng.integers(1, 4)):
      actions = _rearranged(rng, state, actions)
    if 0 < len(actions) <= MAX_ACTIONS and _outcome(state, actions, allow_blocked=True) == wanted:
      return state, actions


def _rearranged(rng: np.random.Generator, state: State, actions: list[str]) -> list[str]:
  at, kind = int(rng.integers(len(actions) + 1)), rng.random()
  deeds = [index for index, action in enumerate(actions) if action not in grid.MOVES]
  if kind < 0.3 and deeds:  # One of them comes elsewhere.
    index = grid.pick(rng, deeds)
    rest = actions[:index] + actions[index + 1 :]
    return [*rest[:at], actions[index], *rest[at:]]
  if kind < 0.4:
    return actions[:at]
  if kind < 0.7:
    return [*actions[:at], grid.pick(rng, [*_DEEDS, *WORDING.actions]), *actions[at:]]
  # It goes on at random from there, mostly with actions that work.
  actions = actions[:at]
  state = functools.reduce(step, actions, state)
  for _ in range(rng.integers(1, 9)):
    working = [deed for deed in _DEEDS if not is_over(step(state, deed))]
    options = working if working and rng.random() < 0.6 else list(WORDING.actions)
    actions.append(grid.pick(rng, options))
    state = step(state, actions[-1])
  return actions


def _plan(rng: np.random.Generator, state: State, broad: bool) -> list[str]:
  """Returns actions that install the printer, with detours, or none if it is out of reach."""
  assert state.printer
  actions: list[str] = []
  cell, free = state.agent, {cell for cell in _floor(state.size) if _is_free(state, cell)}
  for objects, deeds in (([state.printer], ["pick up"]), (state.table, ["drop", "toggle"])):
    count = rng.integers(10) if broad else rng.integers(1, 3) * (rng.random() < _DETOUR_CHANCE)
    blocked = set(grid.cells(state.size)) - free if broad else ()
    detour, cell = grid.wander(rng, cell, free, blocked, int(count))
    beside = {to for thing in objects for _, to in grid.neighbours(thing)} & free
    if not (found := grid.route(rng, cell, beside, free)):
      return []
    moves, cell = found
    actions += detour + moves + deeds
    free.add(state.printer)
  return actions


def _spoil(rng: np.random.Generator, state: State, wanted: str) -> State:
  if wanted == "D" and rng.random() < 0.5:
    return dataclasses.replace(state, printer=None)
  if wanted == "D":
    return dataclasses.replace(state, table=())
  if wanted == "C":
    spare = [cell for cell in _floor(state.size) if _is_free(state, cell) and cell != state.agent]
    return dataclasses.replace(state, printer=grid.pick(rng, spare))
  table = _random_table(rng, state.size)
  clashes = state.agent in table or state.printer in table
  return state if clashes else dataclasses.replace(state, table=table)


def _slip(rng: np.random.Generator, actions: list[str]) -> list[str]:
  """Leaves out one action, which makes near misses and empty-handed drops."""
  index = rng.integers(len(actions))
  return actions[:index] + actions[index + 1 :]


def _outcome(state: State, actions: list[str], allow_blocked: bool) -> str | None:
  for action in actions:
    before, state = state, step(state, action)
    if action in grid.MOVES and state.agent == before.agent and not allow_blocked:
      return None
    if is_over(state):
      break
  try:
    return answer(state)
  except ValueError:
    return None


def _is_free(state: State, cell: Cell) -> bool:
  on_floor = 0 < cell[0] < state.size - 1 and 0 < cell[1] < state.size - 1
  return on_floor and cell != state.printer and cell not in state.table


def _floor(size: int) -> list[Cell]:
  return [(row + 1, col + 1) for row, col in grid.cells(size - 2)]


def _random_table(rng: np.random.Generator, size: int) -> tuple[Cell, ...]:
  row, col = (int(rng.integers(1, size - extent)) for extent in (_TABLE_ROWS, _TABLE_COLS))
  return _table_at((row, col))


def _table_at(corner: Cell) -> tuple[Cell, ...]:
  return tuple(
    (corner[0] + row, corner[1] + col) for row in range(_TABLE_ROWS) for col in range(_TABLE_COLS)
  )
