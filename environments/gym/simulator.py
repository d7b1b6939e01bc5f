"""Any Gymnasium environment that renders to arrays and has discrete actions, as a simulator."""

import collections
import copy
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.gym import registry, traits
from mvot_jax.environments.gym.player import Play, Player
from mvot_jax.environments.simulator import Simulator
from mvot_jax.episode import Frame, Size
from mvot_jax.io import files

CHANCE = "chance"  # The one option that is ours, and not the environment's.
_MOST_ACTIONS = 256
_SURVEYED_GRIDS = 200

DrawList = Callable[[np.random.Generator], tuple[int, list[str]]]  # Gives a seed and its moves.


class GymSimulator(Simulator):
  """A Gymnasium environment as a task. Its question is how a list of moves ends.

  To ask another, derive a class that sets `env_id` and `instruction`, and defines `answer`.
  A state has the `seed` of its reset, its `moves` so far, their `total_reward`, `is_over`, and the
  environment's `observation`. `actions` and `sizes` are read from the environment unless you set
  them; `actions` must be in the order of its action space.

  Attributes:
    env_id: Such as "CliffWalking-v1".
    options: Further arguments for `gymnasium.make`.
    chance: Whether the moves may involve chance. An option such as `is_slippery=True` sets it too.
  """

  env_id: str = ""
  options: Mapping[str, Any] = {}
  chance: bool = False
  instruction = "Follow the moves. What is the total reward, and is the episode over?"
  max_actions = 20

  def __init__(self, env_id: str = "", options: Mapping[str, Any] | None = None) -> None:
    self.env_id, given = env_id or self.env_id, {**self.options, **(options or {})}
    if not hasattr(self, "name"):
      # A subclass may ask another question, so its models must not pass for those of gym:ID.
      is_derived = type(self) is not GymSimulator
      self.name = type(self).__name__ if is_derived else registry.stored(self.env_id, given)
    self.options = {option: value for option, value in given.items() if option != CHANCE}
    self.chance = _asks_for_chance(given) or self.chance
    env = registry.make(self.env_id, self.options)
    space = env.action_space
    if type(space).__name__ != "Discrete" or space.n > _MOST_ACTIONS:
      raise ValueError(
        f"{self.env_id} needs up to {_MOST_ACTIONS} discrete actions; it has {space}"
      )
    if not hasattr(self, "actions"):
      self.actions = {name: f"{name.capitalize()}." for name in traits.action_names(env)}
    if len(self.actions) != space.n:
      raise ValueError(
        f"{self.env_id} has {space.n} actions, but `actions` has {len(self.actions)}"
      )
    self.player = Player(env, {name: int(space.start) + n for n, name in enumerate(self.actions)})
    self._draw_list: DrawList | None = None
    self._read_grid(env)

  def _read_grid(self, env: Any) -> None:
    first = self.player.picture(self.player.after(0, ()))
    own_grid, has_sizes = traits.own_grid(env, first), hasattr(self, "sizes")
    shows_grid = bool(own_grid or has_sizes) and not traits.is_known_to_be_gridless(env)
    self.shows_grid = self.shows_grid and shows_grid
    self.original_sizes: Sequence[Size] = (
      self.sizes if has_sizes else [traits.original_grid(env, first)]
    )
    if not has_sizes:
      self.sizes = [own_grid or traits.even_grid(first)]

  def with_lists(self, draw_list: DrawList) -> Self:
    """Returns a copy whose `sample` takes its seed and its moves from a function of the `rng`."""
    other = copy.copy(self)
    other._draw_list = draw_list  # noqa: SLF001
    return other

  def sample(self, rng: np.random.Generator, size: Size) -> tuple[Play, list[str]]:
    if self._draw_list:
      seed, moves = self._draw_list(rng)
    else:
      seed = int(rng.integers(SEEDS))
      moves = random_moves(rng, list(self.actions), self.max_actions)
    return self.player.after(seed, ()), moves

  def step(self, state: Play, action: str) -> Play:
    return self.player.after(state.seed, (*state.moves, action))

  def is_over(self, state: Play) -> bool:
    return state.is_over

  def answer(self, state: Play) -> str:
    return f"{_rounded(state.total_reward)}, {'over' if state.is_over else 'not over'}"

  def caption(self, state: Play) -> str:
    """The total reward so far, and whether the episode is over, which no picture need show."""
    if not state.moves:
      return ""
    return f"Total {_rounded(state.total_reward)} so far.{' Over.' if state.is_over else ''}"

  def mission(self, state: Play) -> str:
    """The words for the prompt of a first state. By default, its observation's `mission`."""
    found = state.observation.get("mission") if isinstance(state.observation, Mapping) else None
    if found is None and traits.is_minigrid(self.player.env):  # A wrapper may have taken it out.
      found = self.player.read_at_start(state.seed, "mission")
    return found if isinstance(found, str) else ""

  def render(self, state: Play) -> Frame:
    return self.player.picture(state)

  @property
  def lists_all_cells(self) -> bool:
    """Whether `rare_cells` gives every cell that a frame can have."""
    has_own_pictures = type(self).render is not GymSimulator.render
    return traits.is_minigrids_own(self.player.env) and not has_own_pictures

  def rare_cells(self) -> Iterable[Frame]:
    env = self.player.env
    if not traits.is_minigrid(env) or type(self).render is not GymSimulator.render:
      return ()
    objects = dict[tuple[int, ...], Any]()
    for seed in range(_SURVEYED_GRIDS):
      self.player.replay(seed, ())
      objects |= traits.minigrid_objects(env)
    return traits.minigrid_cells(env, objects.values())

  def to_json(self, state: Play) -> Any:
    return {"seed": state.seed}

  def from_json(self, record: Any) -> Play:
    if (seed := files.whole_number(record["seed"])) is None or seed < 0:
      raise ValueError(f"the seed must be a whole number, 0 or more; got {record['seed']!r:.40}")
    return self.player.after(seed, ())


def _asks_for_chance(options: Mapping[str, Any]) -> bool:
  for option in (CHANCE, *traits.FIRM_OPTIONS):
    if not isinstance(options.get(option, False), int | float):  # Any word would count as true.
      raise ValueError(f"{option} must be true, false or a number; got {options[option]!r:.40}")
  return any(options.get(option) for option in (CHANCE, *traits.FIRM_OPTIONS))


def _rounded(reward: float) -> str:
  return f"{round(reward, 3) + 0:.10g}"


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


def find_routes(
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
