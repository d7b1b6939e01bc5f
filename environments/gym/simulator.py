"""Any Gymnasium environment that renders to arrays and has discrete actions, as a simulator."""

import contextlib
import copy
import functools
import random
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from mvot_jax.environments.art import headless
from mvot_jax.environments.gym import envs
from mvot_jax.environments.simulator import Simulator
from mvot_jax.episode import Frame, Size
from mvot_jax.io import files, image_files, plugins

CHANCE = "chance"  # This option belongs to mvot, and is not passed to the environment.
_MAX_ACTIONS = 256
_SURVEYED_GRIDS = 200
NUM_SEEDS = 2**31
_CACHED_STATES, _CACHED_FRAMES = 256, 32
# The cache size for frames that recur. Rendering them anew would take half of the training time.
_CACHED_BYTES = 2**27

ListSampler = Callable[[np.random.Generator], tuple[int, list[str]]]  # Gives a seed and its moves.


class GymState(NamedTuple):
  """A state of an environment, which can be restored by replaying the moves from the seed."""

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
    self.env_id = env_id or self.env_id
    given = {**self.options, **(options or {})}
    if not hasattr(self, "name"):
      # A subclass may ask another question, so its models must not pass for those of gym:ID.
      is_derived = type(self) is not GymSimulator
      self.name = type(self).__name__ if is_derived else envs.stored_name(self.env_id, given)
    self.options = {option: value for option, value in given.items() if option != CHANCE}
    self.chance = _options_are_random(given) or self.chance
    env = envs.make(self.env_id, self.options)
    space = env.action_space
    if type(space).__name__ != "Discrete" or space.n > _MAX_ACTIONS:
      raise ValueError(f"{self.env_id} needs up to {_MAX_ACTIONS} discrete actions; it has {space}")
    if not hasattr(self, "actions"):
      self.actions = {name: f"{name.capitalize()}." for name in envs.action_names(env)}
    if len(self.actions) != space.n:
      raise ValueError(
        f"{self.env_id} has {space.n} actions, but `actions` has {len(self.actions)}"
      )
    self.player = Player(env, {name: int(space.start) + n for n, name in enumerate(self.actions)})
    self._sample_list: ListSampler | None = None
    self._read_grid(env)

  def _read_grid(self, env: Any) -> None:
    """Sets `sizes`, `original_sizes` and `shows_grid` from the environment's first frame."""
    first = self.player.frame(self.player.state_after(0, ()))
    reported_grid = envs.reported_grid(env, first)
    has_sizes = hasattr(self, "sizes")
    shows_grid = bool(reported_grid or has_sizes) and not envs.is_known_to_be_gridless(env)
    self.shows_grid = self.shows_grid and shows_grid
    self.original_sizes: Sequence[Size] = (
      self.sizes if has_sizes else [envs.original_grid(env, first)]
    )
    if not has_sizes:
      self.sizes = [reported_grid or envs.even_grid(first)]

  def with_lists(self, draw_list: ListSampler) -> Self:
    """Returns a copy whose `sample` takes its seed and its moves from a function of the `rng`."""
    other = copy.copy(self)
    other._sample_list = draw_list  # noqa: SLF001
    return other

  def sample(self, rng: np.random.Generator, size: Size) -> tuple[GymState, list[str]]:
    if self._sample_list:
      seed, moves = self._sample_list(rng)
    else:
      seed = int(rng.integers(NUM_SEEDS))
      moves = random_moves(rng, list(self.actions), self.max_actions)
    return self.player.state_after(seed, ()), moves

  def step(self, state: GymState, action: str) -> GymState:
    return self.player.state_after(state.seed, (*state.moves, action))

  def is_over(self, state: GymState) -> bool:
    return state.is_over

  def answer(self, state: GymState) -> str:
    return f"{_format_reward(state.total_reward)}, {'over' if state.is_over else 'not over'}"

  def caption(self, state: GymState) -> str:
    """Returns the total reward so far and whether the episode is over, which no frame need show."""
    if not state.moves:
      return ""
    return f"Total {_format_reward(state.total_reward)} so far.{' Over.' if state.is_over else ''}"

  def mission(self, state: GymState) -> str:
    """Returns the words for a first state's prompt. By default, its observation's `mission`."""
    found = state.observation.get("mission") if isinstance(state.observation, Mapping) else None
    if found is None and envs.is_minigrid(self.player.env):  # A wrapper may have taken it out.
      found = self.player.read_at_start(state.seed, "mission")
    return found if isinstance(found, str) else ""

  def render(self, state: GymState) -> Frame:
    return self.player.frame(state)

  @property
  def lists_all_cells(self) -> bool:
    """True if `rare_cells` gives every cell that a frame can have."""
    overrides_render = type(self).render is not GymSimulator.render
    return envs.is_builtin_minigrid(self.player.env) and not overrides_render

  def rare_cells(self) -> Iterable[Frame]:
    env = self.player.env
    if not envs.is_minigrid(env) or type(self).render is not GymSimulator.render:
      return ()
    objects = dict[tuple[int, ...], Any]()
    for seed in range(_SURVEYED_GRIDS):
      self.player.replay(seed, ())
      objects |= envs.minigrid_objects(env)
    return envs.minigrid_cells(env, objects.values())

  def to_json(self, state: GymState) -> Any:
    """Returns only the seed, which determines a first state."""
    return {"seed": state.seed}

  def from_json(self, record: Any) -> GymState:
    if (seed := files.whole_number(record["seed"])) is None or seed < 0:
      raise ValueError(f"the seed must be a whole number, 0 or more; got {record['seed']!r:.40}")
    return self.player.state_after(seed, ())


def _options_are_random(options: Mapping[str, Any]) -> bool:
  """Returns whether any option asks for random moves."""
  for option in (CHANCE, *envs.DETERMINISTIC_OPTIONS):
    if not isinstance(options.get(option, False), int | float):  # Any word would count as true.
      raise ValueError(f"{option} must be true, false or a number; got {options[option]!r:.40}")
  return any(options.get(option) for option in (CHANCE, *envs.DETERMINISTIC_OPTIONS))


def _format_reward(reward: float) -> str:
  """Returns a reward to three decimals. Adding 0 turns -0.0 into 0.0."""
  return f"{round(reward, 3) + 0:.10g}"


def random_moves(rng: np.random.Generator, names: Sequence[str], max_moves: int) -> list[str]:
  """Samples 1 to `max_moves` moves with a random bias, as a uniform walk stays near its start."""
  length = int(rng.integers(1, max_moves + 1))
  return rng.choice(names, length, p=rng.dirichlet(np.ones(len(names)))).tolist()


class Player:
  """The driver of one environment, which gives the state and the frame after any moves.

  Args:
    env: A Gymnasium environment, which nothing else may use.
    numbers: Each move's action in it.
  """

  def __init__(self, env: Any, numbers: Mapping[str, int]):
    self.env, self.numbers = env, numbers
    # The environment's present state, or None if it must be reset before its next step.
    self._current: GymState | None = None
    self._lock = threading.RLock()  # Batches are made in a thread of their own.
    self._frames = dict[Hashable, Frame]()
    self._frames_recur = envs.is_drawn_from_observation(env)
    self._renders_without_side_effects = envs.renders_without_side_effects(env)
    self.state_after = functools.lru_cache(_CACHED_STATES)(self._advance)
    with headless():
      self.frame(self.state_after(0, ()))

  def frame_key(self, state: GymState) -> Hashable:
    """Returns a key that two states share only if they have the same frame."""
    if self._frames_recur:
      return int(state.observation), state.moves[-1:]
    return state.seed, state.moves

  def frame(self, state: GymState) -> Frame:
    """Returns what the environment renders first after a reset and the state's moves."""
    key = self.frame_key(state)
    with self._lock:
      frame = self._frames.pop(key, None)
      if frame is None:
        if not is_same(self._advance(state.seed, state.moves).observation, state.observation):
          raise ignored_seed_error(self.env)
        frame = self._render()
      self._frames[key] = frame
      max_frames = _CACHED_BYTES // frame.nbytes if self._frames_recur else _CACHED_FRAMES
      if len(self._frames) > max_frames:
        del self._frames[next(iter(self._frames))]  # Evicts the least recently used frame.
      return frame

  def replay(self, seed: int, moves: tuple[str, ...], noise_seed: int | None = None) -> GymState:
    """Plays from a reset until the moves or the episode end. It uses no cache.

    With `noise_seed`, all of the environment's randomness after its reset comes from that seed.
    """
    with self._lock:
      state = self._reset(seed)
      with contextlib.nullcontext() if noise_seed is None else _reseed(self.env, noise_seed):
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
    self, seed: int, moves: tuple[str, ...], noise_seed: int | None = None
  ) -> tuple[GymState, Frame]:
    """Returns the last state of `replay`, and its frame."""
    with self._lock:
      return self.replay(seed, moves, noise_seed), self._render()

  def _advance(self, seed: int, moves: tuple[str, ...]) -> GymState:
    """Steps the environment to the state after `moves`, and resets first only if it has to."""
    with self._lock:
      state = self._current
      self._current = None  # It stays None if a step fails.
      if state is None or state.seed != seed or moves[: len(state.moves)] != state.moves:
        state = self._reset(seed)
      for move in moves[len(state.moves) :]:
        state = self._step(state, move)
      self._current = state
      return state._replace(observation=copy.deepcopy(state.observation))

  def _reset(self, seed: int) -> GymState:
    self._current = None
    try:
      return GymState(seed, observation=self.env.reset(seed=seed)[0])
    except Exception as error:
      raise ValueError(
        f"{self.env.spec.id} does not reset {plugins.describe_error(error)}"
      ) from error

  def _step(self, state: GymState, move: str) -> GymState:
    try:
      observation, reward, terminated, truncated, _ = self.env.step(self.numbers[move])
    except Exception as error:
      raise ValueError(
        f"{self.env.spec.id} does not step {plugins.describe_error(error)}"
      ) from error
    total = state.total_reward + float(reward)
    is_over = bool(terminated or truncated)
    return GymState(state.seed, (*state.moves, move), total, is_over, observation)

  def _render(self) -> Frame:
    if not self._renders_without_side_effects:
      self._current = None
    try:
      frame = image_files.as_frame(np.array(self.env.render(), order="C"))
    except Exception as error:  # Most often a missing library, which Gymnasium names.
      raise ValueError(f"{self.env.spec.id} does not render: {error}") from error
    frame.flags.writeable = False
    return frame


def is_same(a: Any, b: Any) -> bool:
  """Returns whether two states, observations or frames are equal, at any depth.

  Objects of other classes may not be comparable, and count as equal.
  """
  if isinstance(a, Mapping):
    return a.keys() == b.keys() and all(is_same(a[key], b[key]) for key in a)
  if isinstance(a, tuple | list):
    return len(a) == len(b) and all(map(is_same, a, b))
  if isinstance(a, np.ndarray) and a.dtype != object:
    return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
  return not isinstance(a, int | float | str | np.generic) or a == b or (a != a and b != b)


def ignored_seed_error(env: Any) -> ValueError:
  """Returns the error for an environment in which one seed and its moves give two results."""
  return ValueError(
    f"{env.spec.id} ignores its seed: the same seed and moves gave two results, so answers would "
    "contradict their pictures. Its `reset` must call super().reset(seed=seed), all of its chance "
    "must come from self.np_random, and nothing may carry over from one episode to the next"
  )


@contextlib.contextmanager
def _reseed(env: Any, seed: int) -> Iterator[None]:
  """Reseeds the generators of the environment and its wrappers, and temporarily the global ones."""
  for layer in envs.wrapper_chain(env):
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
