"""Any Gymnasium environment that renders to arrays and has discrete actions, as a simulator."""

import collections
import contextlib
import copy
import functools
import pickle
import random
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.art import headless
from mvot_jax.environments.gym import envs
from mvot_jax.environments.simulator import Simulator
from mvot_jax.episode import Frame, Size
from mvot_jax.io import files, image_files, plugins

CHANCE = "chance"  # The one option that is ours, and not the environment's.
_MOST_ACTIONS = 256
_SURVEYED_GRIDS = 200

DrawList = Callable[[np.random.Generator], tuple[int, list[str]]]  # Gives a seed and its moves.


class Play(NamedTuple):
  """A state. The environment itself is brought there by replaying the moves from the seed."""

  seed: int
  moves: tuple[str, ...] = ()
  total_reward: float = 0.0
  is_over: bool = False
  observation: Any = None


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
      self.name = type(self).__name__ if is_derived else envs.stored_name(self.env_id, given)
    self.options = {option: value for option, value in given.items() if option != CHANCE}
    self.chance = _asks_for_chance(given) or self.chance
    env = envs.make(self.env_id, self.options)
    space = env.action_space
    if type(space).__name__ != "Discrete" or space.n > _MOST_ACTIONS:
      raise ValueError(
        f"{self.env_id} needs up to {_MOST_ACTIONS} discrete actions; it has {space}"
      )
    if not hasattr(self, "actions"):
      self.actions = {name: f"{name.capitalize()}." for name in envs.action_names(env)}
    if len(self.actions) != space.n:
      raise ValueError(
        f"{self.env_id} has {space.n} actions, but `actions` has {len(self.actions)}"
      )
    self.player = Player(env, {name: int(space.start) + n for n, name in enumerate(self.actions)})
    self._draw_list: DrawList | None = None
    self._read_grid(env)

  def _read_grid(self, env: Any) -> None:
    first = self.player.picture(self.player.after(0, ()))
    own_grid, has_sizes = envs.own_grid(env, first), hasattr(self, "sizes")
    shows_grid = bool(own_grid or has_sizes) and not envs.is_known_to_be_gridless(env)
    self.shows_grid = self.shows_grid and shows_grid
    self.original_sizes: Sequence[Size] = (
      self.sizes if has_sizes else [envs.original_grid(env, first)]
    )
    if not has_sizes:
      self.sizes = [own_grid or envs.even_grid(first)]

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
    if found is None and envs.is_minigrid(self.player.env):  # A wrapper may have taken it out.
      found = self.player.read_at_start(state.seed, "mission")
    return found if isinstance(found, str) else ""

  def render(self, state: Play) -> Frame:
    return self.player.picture(state)

  @property
  def lists_all_cells(self) -> bool:
    """Whether `rare_cells` gives every cell that a frame can have."""
    has_own_pictures = type(self).render is not GymSimulator.render
    return envs.is_minigrids_own(self.player.env) and not has_own_pictures

  def rare_cells(self) -> Iterable[Frame]:
    env = self.player.env
    if not envs.is_minigrid(env) or type(self).render is not GymSimulator.render:
      return ()
    objects = dict[tuple[int, ...], Any]()
    for seed in range(_SURVEYED_GRIDS):
      self.player.replay(seed, ())
      objects |= envs.minigrid_objects(env)
    return envs.minigrid_cells(env, objects.values())

  def to_json(self, state: Play) -> Any:
    return {"seed": state.seed}

  def from_json(self, record: Any) -> Play:
    if (seed := files.whole_number(record["seed"])) is None or seed < 0:
      raise ValueError(f"the seed must be a whole number, 0 or more; got {record['seed']!r:.40}")
    return self.player.after(seed, ())


def _asks_for_chance(options: Mapping[str, Any]) -> bool:
  for option in (CHANCE, *envs.FIRM_OPTIONS):
    if not isinstance(options.get(option, False), int | float):  # Any word would count as true.
      raise ValueError(f"{option} must be true, false or a number; got {options[option]!r:.40}")
  return any(options.get(option) for option in (CHANCE, *envs.FIRM_OPTIONS))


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


_KEPT_STATES, _KEPT_PICTURES = 256, 32
_KEPT_BYTES = 2**27  # Of pictures that recur, whose rendering would be half of training.


class Player:
  """Gives the state and the picture after any moves, whatever it was asked for before.

  Args:
    env: A Gymnasium environment, which nothing else may use.
    numbers: Each move's action in it.
  """

  def __init__(self, env: Any, numbers: Mapping[str, int]):
    self.env, self.numbers = env, numbers
    self._at: Play | None = None  # Where the environment stands, if it may go on from there.
    self._lock = threading.RLock()  # Batches are made in a thread of their own.
    self._pictures = dict[Hashable, Frame]()
    self._pictures_recur = envs.is_drawn_from_observation(env)
    self._renders_without_trace = envs.renders_without_trace(env)
    self.after = functools.lru_cache(_KEPT_STATES)(self._advance)
    with headless():
      self.picture(self.after(0, ()))

  def look(self, state: Play) -> Hashable:
    """Returns a key that two states share only if they have the same picture."""
    if self._pictures_recur:
      return int(state.observation), state.moves[-1:]
    return state.seed, state.moves

  def picture(self, state: Play) -> Frame:
    """Returns what the environment renders first after a reset and the state's moves."""
    with self._lock:
      if (frame := self._pictures.pop(key := self.look(state), None)) is None:
        if not is_same(self._advance(state.seed, state.moves).observation, state.observation):
          raise ignores_its_seed(self.env)
        frame = self._render()
      self._pictures[key] = frame
      most = _KEPT_BYTES // frame.nbytes if self._pictures_recur else _KEPT_PICTURES
      if len(self._pictures) > most:
        del self._pictures[next(iter(self._pictures))]  # The one that was used longest ago.
      return frame

  def replay(self, seed: int, moves: tuple[str, ...], luck: int | None = None) -> Play:
    """Plays from a reset until the moves or the episode end. It uses nothing that was kept.

    With `luck`, whatever the environment draws after its reset comes from that other seed.
    """
    with self._lock:
      state = self._reset(seed)
      with contextlib.nullcontext() if luck is None else _other_luck(self.env, luck):
        for move in moves:
          if not state.is_over:
            state = self._step(state, move)
      return copy.deepcopy(state)

  def read_at_start(self, seed: int, attribute: str) -> Any:
    """Returns an attribute of the environment itself, as it is just after a reset."""
    with self._lock:
      self._reset(seed)
      return getattr(self.env.unwrapped, attribute)

  def replay_and_render(
    self, seed: int, moves: tuple[str, ...], luck: int | None = None
  ) -> tuple[Play, Frame]:
    """Returns the last state of `replay`, and its picture."""
    with self._lock:
      return self.replay(seed, moves, luck), self._render()

  def _advance(self, seed: int, moves: tuple[str, ...]) -> Play:
    with self._lock:
      state, self._at = self._at, None  # It stays so if a step fails.
      if state is None or state.seed != seed or moves[: len(state.moves)] != state.moves:
        state = self._reset(seed)
      for move in moves[len(state.moves) :]:
        state = self._step(state, move)
      self._at = state
      return state._replace(observation=copy.deepcopy(state.observation))

  def _reset(self, seed: int) -> Play:
    self._at = None
    try:
      return Play(seed, observation=self.env.reset(seed=seed)[0])
    except Exception as error:
      raise ValueError(
        f"{self.env.spec.id} does not reset {plugins.describe_error(error)}"
      ) from error

  def _step(self, state: Play, move: str) -> Play:
    try:
      observation, reward, terminated, truncated, _ = self.env.step(self.numbers[move])
    except Exception as error:
      raise ValueError(
        f"{self.env.spec.id} does not step {plugins.describe_error(error)}"
      ) from error
    total, is_over = state.total_reward + float(reward), bool(terminated or truncated)
    return Play(state.seed, (*state.moves, move), total, is_over, observation)

  def _render(self) -> Frame:
    if not self._renders_without_trace:
      self._at = None
    try:
      frame = image_files.as_frame(np.array(self.env.render(), order="C"))
    except Exception as error:  # Most often a missing library, which Gymnasium names.
      raise ValueError(f"{self.env.spec.id} does not render: {error}") from error
    frame.flags.writeable = False
    return frame


def is_same(a: Any, b: Any) -> bool:
  """Returns whether two states, observations or pictures are equal, at any depth.

  An object of a class that is not known here may not say, and counts as equal.
  """
  if isinstance(a, Mapping):
    return a.keys() == b.keys() and all(is_same(a[key], b[key]) for key in a)
  if isinstance(a, tuple | list):
    return len(a) == len(b) and all(map(is_same, a, b))
  if isinstance(a, np.ndarray) and a.dtype != object:
    return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
  return not isinstance(a, int | float | str | np.generic) or a == b or (a != a and b != b)


def ignores_its_seed(env: Any) -> ValueError:
  return ValueError(
    f"{env.spec.id} ignores its seed: the same seed and moves gave two results, so answers would "
    "contradict their pictures. Its `reset` must call super().reset(seed=seed), all of its chance "
    "must come from self.np_random, and nothing may carry over from one episode to the next"
  )


@contextlib.contextmanager
def _other_luck(env: Any, seed: int) -> Iterator[None]:
  """Seeds the generators of the environment and its wrappers, and for a while the global ones."""
  for layer in envs.layers(env):
    for name, value in list(vars(layer).items()):
      if isinstance(value, np.random.Generator):
        setattr(layer, name, np.random.default_rng(seed))
      elif isinstance(value, np.random.RandomState | random.Random):
        setattr(layer, name, type(value)(seed))
  numpy_state, python_state = np.random.get_state(), random.getstate()
  np.random.seed(seed)
  random.seed(seed)
  try:
    yield
  finally:
    np.random.set_state(numpy_state)
    random.setstate(python_state)
