"""Maze: follow a path through a perfect maze, and name the letter where it ends.

A path never crosses a wall, and only an unusual one steps back. Frames are cumulative: each cell
shows the last move by which the agent left it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.art import TileReader, mosaic, only_cell
from mvot_jax.environments.game import Variety
from mvot_jax.environments.maze import art
from mvot_jax.environments.paper_task import WINDOW_FLAGS, PaperTask, Statistics, TileKind
from mvot_jax.environments.simulator import Simulator
from mvot_jax.episode import Cell, Frame, Size
from mvot_jax.task import Defaults, Focus, Problem

_LETTERS = "ABCD"
_NOWHERE = (-1, -1)  # The position of a letter that is missing from an image.
_MIN_MOVES = 2  # Gives the paper's mean of 9.11. Broad problems cover single moves.
Passage = tuple[Cell, Cell]  # Two neighbours with no wall between, in sorted order.


@dataclasses.dataclass(frozen=True)
class State:
  """A maze, with the path walked so far."""

  size: int
  passages: frozenset[Passage]
  letters: tuple[Cell, ...]  # Where A, B, C and D stand.
  path: tuple[Cell, ...]  # The start first, the agent last.


class Maze(Simulator):
  name = "maze"
  instruction = "Walk the maze from the red dot, one cell a move. Name the letter where you stop."
  actions = grid.MOVE_SENTENCES
  sizes = (3, 4, 5, 6)
  max_actions = 35  # A path through every cell of the largest maze.

  def sample(
    self, rng: np.random.Generator, size: int, variety: Variety = Variety()
  ) -> tuple[State, list[str]]:
    if variety.unusual:
      return _sample_unusual(rng, size)
    path, passages = (_maze_around_path if variety.broad else _depth_first_maze)(rng, size)
    return _with_letters(rng, size, path, passages)

  def step(self, state: State, action: str) -> State:
    here, to = state.path[-1], grid.moved(state.path[-1], action)
    if _passage(here, to) not in state.passages:
      raise ValueError(f"the path goes through a wall: {action} from {list(here)}")
    return State(state.size, state.passages, state.letters, (*state.path, to))

  def answer(self, state: State) -> str:
    if state.path[-1] not in state.letters:
      raise ValueError(f"the path ends at {list(state.path[-1])}, which has no letter")
    return _LETTERS[state.letters.index(state.path[-1])]

  def render(self, state: State) -> Frame:
    letters = dict(zip(state.letters, _LETTERS, strict=True))
    marks = {a: grid.move_between(a, b) for a, b in itertools.pairwise(state.path)}
    marks[state.path[-1]] = "agent"
    tiles = [
      art.tile(walls, letters.get(cell), marks.get(cell), cell == state.path[0])
      for cell, walls in walls_of(state.size, state.passages).items()
    ]
    return mosaic(tiles, state.size)

  def rare_cells(self) -> Iterator[Frame]:
    """Yields every kind of cell that a generated problem can show. No start has a letter."""
    for count in range(len(grid.MOVES)):
      for walls in itertools.combinations(grid.MOVES, count):
        marks = ["agent", *(move for move in grid.MOVES if move not in walls)]
        for letter, mark in itertools.product((None, *_LETTERS), (None, *marks)):
          yield art.tile(walls, letter, mark, False)
        yield from (art.tile(walls, None, mark, True) for mark in marks)

  def agent(self, state: State) -> Cell:
    return state.path[-1]

  def describe(self, state: State) -> str:
    named = [*zip(_LETTERS, state.letters, strict=True), ("The agent", state.path[-1])]
    return " ".join(f"{name} is at {list(cell)}." for name, cell in named)

  def to_json(self, state: State) -> dict[str, Any]:
    return {
      "size": state.size,
      "passages": passage_flags(state.passages, state.size),
      "letters": [list(cell) for cell in state.letters],
      "start": list(state.path[0]),
    }

  def from_json(self, record: Mapping[str, Any]) -> State:
    size = grid.read_size(record["size"])
    passages = read_passages(record["passages"], size)
    letters = tuple(grid.read_cell(cell, size) for cell in record["letters"])
    if len(letters) != len(_LETTERS) or len(set(letters)) != len(letters):
      raise ValueError("a maze needs four different lettered cells")
    return State(size, passages, letters, (grid.read_cell(record["start"], size),))


class MazeTask(PaperTask):
  rules = "Up, down, left and right are directions in the picture. The letters are A, B, C and D."
  defaults = Defaults(
    flags={"steps": 9000, "end_rows": False},  # The outer wall marks the end of a row.
    window_flags={**WINDOW_FLAGS, "steps": 1200, "ending_share": 0.5},
  )
  statistics = Statistics(
    by_size={"train": (308, 1080, 1397, 2222), "test": (78, 271, 350, 556)},
    by_answer={"train": (1187, 1269, 1305, 1246), "test": (323, 326, 293, 313)},
    mean_actions=9.11,
    mean_entities=(5, 5, 5, 5),
  )
  has_unusual = True
  early_answers = ()
  tile_reader = TileReader[TileKind](
    (
      (walls, letter, *marks)
      for count in range(5)
      for walls in itertools.combinations(grid.MOVES, count)
      for letter in (None, *_LETTERS)
      for marks in ((None, False), ("agent", True), ("agent", False))
    ),
    lambda kind: art.tile(*kind),
  )

  def __init__(self) -> None:
    super().__init__(Maze(), self.statistics.by_size["train"])
    self.wording = dataclasses.replace(self.wording, ending="Action sequence finished. ")

  def focus(self, state: State) -> Focus:
    return Focus(state.path[-1], state.path[:-1])

  def identity(self, state: State, size: Size) -> str:
    """Returns only the size and the start.

    Walls never affect where a path ends, so equal paths count as one problem, as in the paper.
    """
    return f"{state.size} {state.path[0]}"

  def count_entities(self, problem: Problem) -> int:
    return 1 + len(_LETTERS)

  def _has_agent(self, kind: TileKind) -> bool:
    return kind[2] == "agent"

  def _read_state(self, cells: Mapping[Cell, TileKind], size: int, agent: Cell) -> State:
    letters = []
    for letter in _LETTERS:
      found = [cell for cell, (_, shown, _, _) in cells.items() if shown == letter]
      letters.append(only_cell(f"letter {letter}", found) if found else _NOWHERE)
    passages = passages_between({cell: walls for cell, (walls, *_) in cells.items()})
    return State(size, passages, tuple(letters), (agent,))


TASK = MazeTask()


def passage_flags(passages: Collection[Passage], size: int) -> str:
  """Spells a maze's passages as the authors do: T or F for each of its `pairs`."""
  return "".join("FT"[pair in passages] for pair in pairs(size))


def read_passages(given: object, size: int) -> frozenset[Passage]:
  """Inverts `passage_flags`."""
  flags = str(given).upper()
  if len(flags) != 2 * size**2 or set(flags) - set("TF"):
    raise ValueError(f"the walls of a {size}x{size} maze must be {2 * size**2} letters T or F")
  return frozenset(
    pair
    for pair, flag in zip(pairs(size), flags, strict=True)
    if flag == "T" and grid.inside(pair[1], size)
  )


def passages_between(walls: Mapping[Cell, Collection[str]]) -> frozenset[Passage]:
  """Returns the pairs of neighbours of which neither has a wall towards the other.

  A gap in the outer wall leads to no cell, and so is no passage.
  """
  return frozenset(
    (cell, to)
    for cell in walls
    for side, opposite in (("down", "up"), ("right", "left"))
    if (to := grid.moved(cell, side)) in walls
    and side not in walls[cell]
    and opposite not in walls[to]
  )


def _sample_unusual(rng: np.random.Generator, size: int) -> tuple[State, list[str]]:
  """Samples a maze with a walk that steps back at least once, and sometimes often."""
  path, passages = (_maze_around_path if rng.random() < 0.3 else _depth_first_maze)(rng, size)
  start, turns_back = path[0], grid.pick(rng, (0.05, 0.15, 0.4))
  while len(set(path)) == len(path) or path[-1] == start:
    path, length = [start], rng.integers(3, grid.pick(rng, (10, 18, Maze.max_actions)) + 1)
    while len(path) <= length:
      ways = [to for _, to in grid.neighbours(path[-1]) if _passage(path[-1], to) in passages]
      onward = [to for to in ways if [to] != path[-2:-1]]
      # After stepping back, the walk often turns again at once.
      has_turned = path[-3:-2] == path[-1:]
      is_turning = len(path) > 1 and rng.random() < (0.5 if has_turned else turns_back)
      path.append(path[-2] if is_turning or not onward else grid.pick(rng, onward))
  return _with_letters(rng, size, path, passages)


def _with_letters(
  rng: np.random.Generator, size: int, path: list[Cell], passages: set[Passage]
) -> tuple[State, list[str]]:
  """Puts letters on a path's end and three other cells, and returns the maze and its moves."""
  others = [cell for cell in grid.cells(size) if cell not in (path[0], path[-1])]
  lettered = [path[-1], *(others[i] for i in rng.permutation(len(others))[:3])]
  letters = tuple(lettered[i] for i in rng.permutation(4))
  actions = [grid.move_between(a, b) for a, b in itertools.pairwise(path)]
  return State(size, frozenset(passages), letters, (path[0],)), actions


def _depth_first_maze(rng: np.random.Generator, size: int) -> tuple[list[Cell], set[Passage]]:
  """Carves a maze by depth-first search, and returns its path between two random cells."""
  cells = grid.cells(size)
  stack = [grid.pick(rng, cells)]
  from_root, passages = {stack[0]: list(stack)}, set()
  while stack:
    options = _unvisited(stack[-1], from_root, size)
    if not options:
      stack.pop()
      continue
    stack.append(grid.pick(rng, options))
    from_root[stack[-1]] = list(stack)
    passages.add(_passage(stack[-2], stack[-1]))
  path: list[Cell] = []
  while not _MIN_MOVES <= len(path) - 1 <= Maze.max_actions:
    up, down = (from_root[grid.pick(rng, cells)] for _ in range(2))
    shared = len(set(up) & set(down))
    path = up[shared - 1 :][::-1] + down[shared:]
  return path, passages


def _maze_around_path(rng: np.random.Generator, size: int) -> tuple[list[Cell], set[Passage]]:
  """Walks a path of any length, then joins the other cells to it as Prim's algorithm does."""
  length = rng.integers(2, min(size**2, Maze.max_actions + 1) + 1)
  path = [grid.pick(rng, grid.cells(size))]
  while len(path) < length and (options := _unvisited(path[-1], path, size)):
    # Warnsdorff's rule: taking the most enclosed cell first lets a walk fill the grid.
    exits = [len(_unvisited(cell, path, size)) + 1.5 * rng.random() for cell in options]
    path.append(options[exits.index(min(exits))])
  passages, joined = {_passage(a, b) for a, b in itertools.pairwise(path)}, set(path)
  frontier = [(cell, to) for cell in path for to in _unvisited(cell, joined, size)]
  while frontier:
    cell, to = frontier.pop(int(rng.random() * len(frontier)))
    if to not in joined:
      joined.add(to)
      passages.add(_passage(cell, to))
      frontier += [(to, other) for other in _unvisited(to, joined, size)]
  return path, passages


def _unvisited(cell: Cell, visited: Collection[Cell], size: int) -> list[Cell]:
  return [to for _, to in grid.neighbours(cell) if to not in visited and grid.inside(to, size)]


def _passage(a: Cell, b: Cell) -> Passage:
  return (a, b) if a < b else (b, a)


@functools.cache
def pairs(size: int) -> Sequence[Passage]:
  """Pairs each cell with the one below it, and then each with the one to its right."""
  return [(cell, grid.moved(cell, move)) for move in ("down", "right") for cell in grid.cells(size)]


@functools.lru_cache(maxsize=256)  # Every frame of an episode has the same walls.
def walls_of(size: int, passages: frozenset[Passage]) -> dict[Cell, tuple[str, ...]]:
  """Returns the sides of each cell that have a wall."""
  return {
    cell: tuple(side for side, to in grid.neighbours(cell) if _passage(cell, to) not in passages)
    for cell in grid.cells(size)
  }
