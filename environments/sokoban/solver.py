"""A Sokoban solver: weighted A* over pushes, with the keeper's shortest walk before each.

Its plans are short, but need not be the shortest.
"""

import functools
import heapq
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from mvot_jax.environments.puzzle import Ending, Solution
from mvot_jax.environments.sokoban.rules import MAX_MOVES, Level, each_cell, rings, shifted

MAX_STATES = 20_000
_MOVES_FOR_A_PUSH = 3  # What the search expects each remaining push to cost.
_NEVER = 10**4

# The last push of a plan, as the crate's cell and the move, with the pushes before it.
_Pushes = tuple[int, str, "_Pushes"] | None


def solve(level: Level, max_states: int = MAX_STATES) -> Solution:
  """Searches for a plan of at most 120 moves, through at most so many states."""
  strides, pushes_needed = level.strides(), _push_estimator(level)
  order, ending = itertools.count(), Ending.NO_PATH
  frontier: list[tuple[int, int, int, int, int, _Pushes]] = []
  frontier.append((0, next(order), 0, level.crates, level.keeper, None))
  visited = dict[int, int]()  # For each place of the crates, where the keeper could walk.
  while frontier and max_states:
    _, _, moves, crates, keeper, pushes = heapq.heappop(frontier)
    if crates == level.targets:
      return Solution(Ending.SOLVED, _spell_out(level, pushes))
    if keeper & visited.get(crates, 0):
      continue
    free, max_states = level.floor & ~crates, max_states - 1
    near = rings(keeper, free, level.size)
    visited[crates] = visited.get(crates, 0) | (reach := sum(near))
    for move, stride in strides.items():
      for crate in each_cell(shifted(reach, stride) & crates & shifted(free, -stride)):
        after = crates ^ crate ^ shifted(crate, stride)
        if crate & visited.get(after, 0) or (needed := pushes_needed(after)) >= _NEVER:
          continue
        total = moves + _ring_of(shifted(crate, -stride), near) + 1
        if total + needed > MAX_MOVES:
          ending = Ending.TOO_DEEP
          continue
        cost = total + _MOVES_FOR_A_PUSH * needed
        heapq.heappush(frontier, (cost, next(order), total, after, crate, (crate, move, pushes)))
  return Solution(Ending.TOO_MANY_STATES if frontier else ending)


def with_shortest_walks(level: Level, plan: Sequence[str]) -> tuple[str, ...]:
  """Returns a plan with the same pushes, and with the walks between them that `solve` takes."""
  pushes: _Pushes = None
  state = level
  for move in plan:
    before, state = state, state.after(move)
    if state.crates != before.crates:
      pushes = state.keeper, move, pushes
  return _spell_out(level, pushes)


def _push_estimator(level: Level) -> Callable[[int], int]:
  """Returns a lower bound on the pushes that some crates need: each has a target of its own."""
  from scipy.optimize import linear_sum_assignment  # It is slow to import.

  distances = np.full((level.size**2 + 1, level.targets.bit_count()), _NEVER)
  for column, ring in enumerate(each_cell(level.targets)):
    unseen, distance = level.floor, 0
    while ring:
      distances[[cell.bit_length() for cell in each_cell(ring)], column] = distance
      unseen &= ~ring
      pulled = [shifted(ring, x) & shifted(level.floor, -x) for x in level.strides().values()]
      ring, distance = functools.reduce(int.__or__, pulled) & unseen, distance + 1

  @functools.cache
  def pushes_needed(crates: int) -> int:
    solid, size = crates | ~level.floor, level.size
    blocks = solid & solid >> 1 & solid >> size & solid >> size + 1
    if (blocks | blocks << 1 | blocks << size | blocks << size + 1) & crates & ~level.targets:
      return _NEVER  # No crate can leave a square of four crates and walls.
    costs = distances[[cell.bit_length() for cell in each_cell(crates)]]
    return sum(costs[linear_sum_assignment(costs)].tolist())

  return pushes_needed


def _ring_of(cell: int, near: list[int]) -> int:
  return next(distance for distance, ring in enumerate(near) if ring & cell)


def _spell_out(level: Level, pushes: _Pushes) -> tuple[str, ...]:
  """Returns the moves that make these pushes. Of equally good moves, the first is taken."""
  in_order, plan, strides = [], [], level.strides()
  while pushes:
    crate, push, pushes = pushes
    in_order.append((crate, push))
  for crate, push in reversed(in_order):
    near = rings(shifted(crate, -strides[push]), level.floor & ~level.crates, level.size)
    for ring in reversed(near[: _ring_of(level.keeper, near)]):
      plan.append(next(x for x in strides if shifted(level.keeper, strides[x]) & ring))
      level = level.after(plan[-1])
    plan.append(push)
    level = level.after(push)
  return tuple(plan)
