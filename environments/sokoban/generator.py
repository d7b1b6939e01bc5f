"""Random levels. A room is dug by a random walk, and its crates are pulled off their targets."""

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.sokoban.rules import SIZE, Level, each_cell, rings, shifted

_CRATES = (1, 2, 3, 3, 4, 4, 4, 4)
_FLOOR_CELLS = range(22, 44)
_TURN_CHANCE = 0.35
_RUNS_FOR_A_CRATE, _LONGEST_RUN = 4, 4  # A run pulls one crate in one direction.


def random_level(rng: np.random.Generator) -> Level:
  """Returns a level that can be solved, since it was played backwards from its end."""
  while True:
    floor = _dig_room(rng)
    cells = list(each_cell(floor))
    keeper, *targets = (
      cells[x] for x in rng.permutation(len(cells))[: 1 + grid.pick(rng, _CRATES)]
    )
    level = Level(SIZE, floor, sum(targets), sum(targets), keeper)
    visited = [level := _pull(rng, level) for _ in range(_RUNS_FOR_A_CRATE * len(targets))]
    if fresh := [x for x in visited if not x.crates & x.targets]:
      return fresh[-1]._replace(keeper=grid.pick(rng, list(each_cell(_reach(fresh[-1])))))


def _dig_room(rng: np.random.Generator) -> int:
  """Returns the cells that a walker passes, with some of those beside its way."""
  inner = sum(1 << SIZE * (row + 1) + column + 1 for row, column in grid.cells(SIZE - 2))
  strides, wanted = (1, -1, SIZE, -SIZE), grid.pick(rng, _FLOOR_CELLS)
  floor = walker = grid.pick(rng, list(each_cell(inner)))
  stride = grid.pick(rng, strides)
  while floor.bit_count() < wanted:
    if rng.random() < _TURN_CHANCE:
      stride = grid.pick(rng, strides)
    walker = shifted(walker, stride) & inner or walker
    floor |= walker | shifted(walker, grid.pick(rng, strides)) & inner
  return floor


def _pull(rng: np.random.Generator, level: Level) -> Level:
  """Returns the level after the keeper has walked to some crate and pulled it a few cells."""
  free, reach = level.floor & ~level.crates, _reach(level)
  pulls = [
    (keeper, stride)
    for stride in level.strides().values()
    for keeper in each_cell(reach & shifted(level.crates, stride) & shifted(free, -stride))
  ]
  if not pulls:
    return level
  keeper, stride = grid.pick(rng, pulls)
  crates = level.crates
  for _ in range(1 + rng.integers(_LONGEST_RUN)):
    if shifted(keeper, stride) & free:
      crates ^= keeper | shifted(keeper, -stride)
      keeper = shifted(keeper, stride)
  return level._replace(crates=crates, keeper=keeper)


def _reach(level: Level) -> int:
  return sum(rings(level.keeper, level.floor & ~level.crates, level.size))
