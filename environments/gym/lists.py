"""Lists of moves for a start: random ones, and routes that end the episode."""

import collections
import pickle
from collections.abc import Callable, Sequence

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.gym.player import Play

SEEDS = 2**31
ROUTE_SHARE, ROUTE_SEEDS = 0.4, 16
_SEARCHED_STATES = 100


def random_moves(rng: np.random.Generator, names: Sequence[str], most: int) -> list[str]:
  """Returns 1 to `most` moves, of which some are favoured: an even walk stays near its start."""
  length = int(rng.integers(1, most + 1))
  return rng.choice(names, length, p=rng.dirichlet(np.ones(len(names)))).tolist()


def with_detours(
  rng: np.random.Generator, route: Sequence[str], names: Sequence[str], most: int
) -> list[str]:
  """Returns the route with random moves put in, up to `most` in all."""
  moves = list(route)
  for _ in range(rng.integers(most - len(route) + 1)):
    moves.insert(rng.integers(len(moves) + 1), grid.pick(rng, names))
  return moves


def routes(
  start: Play, step: Callable[[Play, str], Play], names: Sequence[str], most: int
) -> list[tuple[str, ...]]:
  """Returns lists that end the episode, which chance may never find: one for each total reward."""
  queue, seen = collections.deque([start]), set[bytes]()
  endings = dict[float, tuple[str, ...]]()
  while queue and len(seen) < _SEARCHED_STATES:
    state = queue.popleft()
    for after in (step(state, name) for name in names):
      if after.is_over:
        endings.setdefault(after.total_reward, after.moves)
      elif (key := pickle.dumps(after.observation)) not in seen:
        seen.add(key)
        if len(after.moves) < most:
          queue.append(after)
  return list(endings.values())
