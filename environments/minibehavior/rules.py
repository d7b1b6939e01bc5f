"""MiniBehavior's InstallingAPrinter: pick up the printer, drop it on the table, switch it on.

The outer wall, the table and the printer block moves. The other actions need their object in a
cell that shares an edge with the agent's. The first action that fails ends the episode. The answer
is D if the printer or the table is missing, else C for a failed pick-up, B for a failed drop and A
for success. No option describes a failed toggle or an unfinished job.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.art import TileReader, mosaic, only_cell
from mvot_jax.environments.game import Variety
from mvot_jax.environments.minibehavior import art
from mvot_jax.environments.paper_task import WINDOW_FLAGS, PaperTask, Statistics, TileKind
from mvot_jax.environments.simulator import Simulator
from mvot_jax.episode import Cell, Frame, Size
from mvot_jax.task import Defaults, Problem

_ANSWER_WEIGHTS = {"A": 3321, "B": 1092, "C": 1456, "D": 531}  # The paper's train set.
_UNUSUAL_ANSWER_WEIGHTS = {"A": 2, "B": 3, "C": 3, "D": 2}
_INTERACTIONS = ("pick up", "drop", "toggle")  # The actions that are no moves.
_PRINTERS = ("printer off", "printer on")
_EMPTY_HANDED = "Carrying objects: None. "
_TABLE_ROWS, _TABLE_COLS = 2, 3
_DETOUR_PROBABILITY = 0.15


@dataclasses.dataclass(frozen=True)
class State:
  """A room, with the agent, the printer and the table."""

  size: int
  agent: Cell
  printer: Cell | None  # None while carried, or if missing.
  table: tuple[Cell, ...]  # Empty if missing.
  facing: str = "right"
  carrying: bool = False
  switched_on: bool = False
  failed: str | None = None  # The action that failed.


class MiniBehavior(Simulator):
  name = "minibehavior"
  instruction = (
    "Steer the red triangle to fetch the printer, put it on the table and switch it on. "
    "Answer A for success, B for a failed drop, C for a failed pick-up, D for a missing object."
  )
  actions = grid.MOVE_SENTENCES | {"pick up": "Pick up.", "drop": "Drop.", "toggle": "Toggle."}
  sizes = (7, 8, 9, 10)  # The outer wall included.
  max_actions = 28

  def sample(
    self, rng: np.random.Generator, size: int, variety: Variety = Variety()
  ) -> tuple[State, list[str]]:
    if variety.unusual:
      return _sample_unusual(rng, size)
    return _sample_planned(rng, size, variety.broad, variety.answers)

  def step(self, state: State, action: str) -> State:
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

  def is_over(self, state: State) -> bool:
    return state.failed is not None

  def answer(self, state: State) -> str:
    if not state.table or not (state.printer or state.carrying):
      return "D"
    if state.failed in ("pick up", "drop"):
      return "C" if state.failed == "pick up" else "B"
    if state.failed or not state.switched_on or state.carrying:
      raise ValueError("no option fits: no pick-up or drop fails, yet the printer is not installed")
    return "A"

  def render(self, state: State) -> Frame:
    size, tile = state.size, art.tile
    inner_row = [tile("wall"), *[tile("floor")] * (size - 2), tile("wall")]
    tiles = [tile("wall")] * size + inner_row * (size - 2) + [tile("wall")] * size
    placed = dict.fromkeys(state.table, tile("table"))
    placed[state.agent] = tile("floor", state.facing)
    if state.printer:
      ground = "table" if state.printer in state.table else "floor"
      placed[state.printer] = tile(ground, "printer on" if state.switched_on else "printer off")
    for (row, col), image in placed.items():
      tiles[row * size + col] = image
    return mosaic(tiles, size)

  def rare_cells(self) -> Iterator[Frame]:
    """Yields every kind of cell. The printer can only be switched on while it is on the table."""
    things: dict[str, list[str | None]] = {
      "wall": [None],
      "floor": [None, "printer off", *grid.MOVES],
      "table": [None, "printer off", "printer on"],
    }
    return (art.tile(ground, thing) for ground in things for thing in things[ground])

  def caption(self, state: State) -> str:
    return "Carrying objects: printer_0. " if state.carrying else _EMPTY_HANDED

  def describe(self, state: State) -> str:
    absence = "carried" if state.carrying else "missing"
    printer = list(state.printer) if state.printer else absence
    table = [list(cell) for cell in state.table] or "missing"
    return f"Printer: {printer}. Table: {table}. The agent is at {list(state.agent)}."

  def agent(self, state: State) -> Cell:
    return state.agent

  def to_json(self, state: State) -> dict[str, Any]:
    return {
      "size": state.size,
      "agent": list(state.agent),
      "printer": list(state.printer) if state.printer else None,
      "table": list(state.table[0]) if state.table else None,  # Its top left cell.
    }

  def from_json(self, record: Mapping[str, Any]) -> State:
    size = grid.read_size(record["size"])
    agent = grid.read_cell(record["agent"], size)
    printer = None if record["printer"] is None else grid.read_cell(record["printer"], size)
    table = () if record["table"] is None else _table_at(grid.read_cell(record["table"], size))
    taken = [cell for cell in (agent, printer, *table) if cell]
    if len(set(taken)) != len(taken) or not set(taken) <= set(_floor(size)):
      raise ValueError("the agent, printer and table must stand apart, inside the outer wall")
    return State(size, agent, printer, table)


class MiniBehaviorTask(PaperTask):
  rules = (
    "Up, down, left and right are directions in the picture, and a move is one cell. Walls, the "
    "table and the printer block moves. Pick up needs the printer in a cell that shares an edge "
    "with the triangle's; drop needs the printer in hand and the table in such a cell; toggle "
    "needs the printer on the table in such a cell. The first action that fails ends the run. If "
    "the picture lacks the printer or the table, the answer is D whatever happens."
  )
  defaults = Defaults(
    flags={"steps": 2500, "end_rows": False},  # The outer wall marks the end of a row.
    window_flags={
      **WINDOW_FLAGS,
      "steps": 1800,  # Its answers are learned late. With 1,400, one seed in three is under 99%.
      "ending_share": 0.4,
      "swap_first_frame": 0.5,
    },
    unusual_share=0.2,
    restart_share=0.25,
  )
  statistics = Statistics(
    by_size={"train": (1600,) * 4, "test": (401,) * 4},
    by_answer={"train": (3321, 1092, 1456, 531), "test": (834, 297, 349, 124)},
    mean_actions=7.83,
    mean_entities=(3, 3, 3, 3),
  )
  has_unusual = True
  steered_answers = "ABCD"
  early_answers = ("B", "C", "D")
  tile_reader = TileReader[TileKind](
    [
      ("wall", None),
      *itertools.product(("floor", "table"), (None, *_PRINTERS)),
      *itertools.product(("floor",), grid.MOVES),
    ],
    lambda kind: art.tile(*kind),
  )

  def __init__(self) -> None:
    super().__init__(_GAME, (1, 1, 1, 1))
    self.wording = dataclasses.replace(self.wording, first_caption=_EMPTY_HANDED)

  def identity(self, state: State, size: Size) -> str:
    return f"{state.size} {state.agent} {state.printer} {state.table[:1]}"

  def count_entities(self, problem: Problem) -> int:
    return 1 + sum(bool(problem.layout[thing]) for thing in ("printer", "table"))

  def _has_agent(self, kind: TileKind) -> bool:
    return kind[1] in grid.MOVES

  def _read_state(self, cells: Mapping[Cell, TileKind], size: int, agent: Cell) -> State:
    for cell, (ground, _) in cells.items():
      if (ground == "wall") != (min(cell) == 0 or max(cell) == size - 1):
        raise ValueError(
          f"a room of this task has walls all round and none inside: see cell {list(cell)}"
        )
    printers = [cell for cell, (_, thing) in cells.items() if thing in _PRINTERS]
    printer = only_cell("printer", printers) if printers else None
    table = tuple(cell for cell, (ground, _) in cells.items() if ground == "table")
    is_on = printer is not None and cells[printer][1] == "printer on"
    return State(size, agent, printer, table, switched_on=is_on)


_GAME = MiniBehavior()
TASK = MiniBehaviorTask()


def _sample_planned(
  rng: np.random.Generator, size: int, broad: bool, answers: Mapping[str, float] | None = None
) -> tuple[State, list[str]]:
  """Samples a successful list, and spoils it if the wanted answer is a failure.

  As in the paper, spoiling moves or removes an object. With `broad`, a failed pick-up or drop comes
  from omitting an action instead.
  """
  if size < _TABLE_COLS + 3:
    raise ValueError(f"a {size}x{size} room has no space to walk around the table")
  wanted = grid.pick_weighted(rng, answers or _ANSWER_WEIGHTS)
  while True:
    table = _random_table(rng, size)
    spare = [cell for cell in _floor(size) if cell not in table]
    agent, printer = (spare[i] for i in rng.permutation(len(spare))[:2])
    state = State(size, agent, printer, table)
    actions = _plan(rng, state, broad)
    if not 0 < len(actions) <= _GAME.max_actions:
      continue
    if broad and wanted in "BC":
      actions = _omit_one_action(rng, actions)
    elif wanted != "A":
      state = _spoil(rng, state, wanted)
    if _answer_of(state, actions, allow_blocked=broad) == wanted:
      return state, actions


def _sample_unusual(rng: np.random.Generator, size: int) -> tuple[State, list[str]]:
  """Samples a list that may pick up, drop and toggle anywhere, in any order, and repeatedly."""
  wanted = grid.pick_weighted(rng, _UNUSUAL_ANSWER_WEIGHTS)
  while True:
    state, actions = _sample_planned(rng, size, rng.random() < 0.5, {"A": 1})
    if wanted == "D":
      state = _spoil(rng, state, wanted)
    for _ in range(rng.integers(1, 4)):
      actions = _rearrange(rng, state, actions)
    if (
      0 < len(actions) <= _GAME.max_actions
      and _answer_of(state, actions, allow_blocked=True) == wanted
    ):
      return state, actions


def _rearrange(rng: np.random.Generator, state: State, actions: list[str]) -> list[str]:
  """Edits a list at a random point: moves or inserts an action, truncates, or replaces the tail."""
  at, kind = int(rng.integers(len(actions) + 1)), rng.random()
  interactions = [index for index, action in enumerate(actions) if action not in grid.MOVES]
  if kind < 0.3 and interactions:  # Moves one interaction to another point.
    index = grid.pick(rng, interactions)
    rest = actions[:index] + actions[index + 1 :]
    return [*rest[:at], actions[index], *rest[at:]]
  if kind < 0.4:
    return actions[:at]
  if kind < 0.7:
    return [*actions[:at], grid.pick(rng, [*_INTERACTIONS, *_GAME.actions]), *actions[at:]]
  # The rest of the list is replaced by random actions, most of which succeed.
  actions = actions[:at]
  state = functools.reduce(_GAME.step, actions, state)
  for _ in range(rng.integers(1, 9)):
    working = [
      interaction
      for interaction in _INTERACTIONS
      if not _GAME.is_over(_GAME.step(state, interaction))
    ]
    options = working if working and rng.random() < 0.6 else list(_GAME.actions)
    actions.append(grid.pick(rng, options))
    state = _GAME.step(state, actions[-1])
  return actions


def _plan(rng: np.random.Generator, state: State, broad: bool) -> list[str]:
  """Returns actions that install the printer, with detours, or none if it is out of reach."""
  assert state.printer
  actions: list[str] = []
  cell, free = state.agent, {cell for cell in _floor(state.size) if _is_free(state, cell)}
  for objects, interactions in (([state.printer], ["pick up"]), (state.table, ["drop", "toggle"])):
    count = int(rng.integers(10) if broad else rng.integers(1, 3))
    if not broad and rng.random() >= _DETOUR_PROBABILITY:
      count = 0
    blocked = set(grid.cells(state.size)) - free if broad else ()
    detour, cell = grid.wander(rng, cell, free, blocked, count)
    beside = {to for thing in objects for _, to in grid.neighbours(thing)} & free
    if not (found := grid.route(rng, cell, beside, free)):
      return []
    moves, cell = found
    actions += detour + moves + interactions
    free.add(state.printer)
  return actions


def _spoil(rng: np.random.Generator, state: State, wanted: str) -> State:
  """Moves or removes an object, so that a successful list may end in the `wanted` answer."""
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


def _omit_one_action(rng: np.random.Generator, actions: list[str]) -> list[str]:
  """Leaves out one action, which makes near misses and empty-handed drops."""
  index = rng.integers(len(actions))
  return actions[:index] + actions[index + 1 :]


def _answer_of(state: State, actions: list[str], allow_blocked: bool) -> str | None:
  """Returns a list's answer, or None if it has none or has a blocked move that is not allowed."""
  for action in actions:
    before, state = state, _GAME.step(state, action)
    if action in grid.MOVES and state.agent == before.agent and not allow_blocked:
      return None
    if _GAME.is_over(state):
      break
  try:
    return _GAME.answer(state)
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
