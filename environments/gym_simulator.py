"""Any Gymnasium environment that renders to arrays and has discrete actions, as a simulator."""

import collections
import copy
import functools
import hashlib
import importlib
import importlib.util
import os
import pickle
import re
import threading
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from mvot_jax.environments import files, grid
from mvot_jax.environments.art.gymnasium_tiles import headless
from mvot_jax.environments.protocol import Frame
from mvot_jax.environments.simulator import SimulatedTask, Simulator
from mvot_jax.episode import Size

PREFIX = "gym"
# Gymnasium only numbers its actions.
_ACTION_NAMES = {
  "CliffWalking": ("up", "right", "down", "left"),
  "FrozenLake": ("left", "down", "right", "up"),
  "Taxi": ("south", "north", "east", "west", "pickup", "dropoff"),
}
# And from the last action. Their few pictures are kept: rendering would be half of training.
_DRAWN_FROM_THE_OBSERVATION = ("CliffWalking", "FrozenLake")
_REGISTERED_BY = {"MiniGrid": "minigrid", "BabyAI": "minigrid", "ALE": "ale_py"}
_GRID_ATTRIBUTES = (("nrow", "ncol"), ("height", "width"))
_USUAL_CELLS, _MOST_ACTIONS = 8, 256
_SEEDS = 2**31
_SEARCHED_SEEDS, _SEARCHED_STATES, _ROUTE_SHARE = 16, 100, 0.4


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
  """

  env_id: str = ""
  options: Mapping[str, Any] = {}
  instruction = "Follow the moves. What is the total reward, and is the episode over?"
  max_actions = 20

  def __init__(self, env_id: str = "") -> None:
    self.env_id, self._lock = env_id or self.env_id, threading.RLock()
    self._env, self._at = _make(self.env_id, self.options), Play(-1)
    space = self._env.action_space
    if type(space).__name__ != "Discrete" or space.n > _MOST_ACTIONS:
      raise ValueError(
        f"{self.env_id} needs up to {_MOST_ACTIONS} discrete actions; it has {space}"
      )
    # A subclass may ask another question, so its models must not pass for those of gym:ID.
    usual = name_for(self.env_id) if type(self) is GymSimulator else type(self).__name__
    self.name = getattr(self, "name", usual)
    if not hasattr(self, "actions"):
      self.actions = {name: f"{name.capitalize()}." for name in _action_names(self._env)}
    if len(self.actions) != space.n:
      raise ValueError(
        f"{self.env_id} has {space.n} actions, but `actions` has {len(self.actions)}"
      )
    self._numbers = {name: int(space.start) + n for n, name in enumerate(self.actions)}
    self._picture = functools.lru_cache(32)(self._draw)
    self._drawn = dict[Any, Frame]()
    with headless():
      first = self._picture(0, ())
    self.shows_grid = False
    self.sizes = getattr(self, "sizes", [_grid_size(self._env.unwrapped, first)])

  def sample(self, rng: np.random.Generator, size: Size) -> tuple[Play, list[str]]:
    names, length = list(self.actions), int(rng.integers(1, self.max_actions + 1))
    if not self._routes or rng.random() >= _ROUTE_SHARE:
      habits = rng.dirichlet(np.ones(len(names)))  # An even walk would stay near its start.
      return self._after(int(rng.integers(_SEEDS)), ()), rng.choice(
        names, length, p=habits
      ).tolist()
    seed, route = grid.pick(rng, self._routes)
    moves = list(route)
    for _ in range(rng.integers(self.max_actions - len(route) + 1)):
      moves.insert(rng.integers(len(moves) + 1), grid.pick(rng, names))
    return self._after(seed, ()), moves

  def step(self, state: Play, action: str) -> Play:
    return self._after(state.seed, (*state.moves, action))

  def is_over(self, state: Play) -> bool:
    return state.is_over

  def answer(self, state: Play) -> str:
    return f"{_rounded(state.total_reward)}, {'over' if state.is_over else 'not over'}"

  def caption(self, state: Play) -> str:
    """The total reward so far, and whether the episode is over, which no picture need show."""
    total = f"Total {_rounded(state.total_reward)} so far.{' Over.' * state.is_over}"
    return total if state.moves else ""

  def render(self, state: Play) -> Frame:
    if not self._env.spec.name.startswith(_DRAWN_FROM_THE_OBSERVATION):
      return self._picture(state.seed, state.moves)
    if (key := (state.observation, state.moves[-1:])) not in self._drawn:
      self._drawn[key] = self._draw(state.seed, state.moves)
    return self._drawn[key]

  def to_json(self, state: Play) -> Any:
    return {"seed": state.seed}

  def from_json(self, record: Any) -> Play:
    if (seed := files.whole_number(record["seed"])) is None or seed < 0:
      raise ValueError(f"the seed must be a whole number, 0 or more; got {record['seed']!r:.40}")
    return self._after(seed, ())

  def _draw(self, seed: int, moves: tuple[str, ...]) -> Frame:
    with self._lock:
      self._after(seed, moves)
      try:
        return files.as_frame(np.array(self._env.render(), order="C"))
      except Exception as error:  # Most often a missing library, which Gymnasium names.
        raise ValueError(f"{self.env_id} does not render: {error}") from error

  def _after(self, seed: int, moves: tuple[str, ...]) -> Play:
    with self._lock:  # Batches are made in a thread of their own.
      at = self._at
      if at.seed != seed or moves[: len(at.moves)] != at.moves:
        at = Play(seed, observation=self._env.reset(seed=seed)[0])
      for move in moves[len(at.moves) :]:
        observation, reward, terminated, truncated, _ = self._env.step(self._numbers[move])
        total, is_over = at.total_reward + float(reward), bool(terminated or truncated)
        at = Play(seed, (*at.moves, move), total, is_over, observation)
      self._at = at
      return at._replace(observation=copy.copy(at.observation))

  @functools.cached_property
  def _routes(self) -> list[tuple[int, tuple[str, ...]]]:
    """Lists that end an episode, which chance may never find: for some seeds, one a total."""
    routes = []
    for seed in range(_SEARCHED_SEEDS):
      queue, seen = collections.deque([self._after(seed, ())]), set[bytes]()
      endings = dict[float, tuple[str, ...]]()
      while queue and len(seen) < _SEARCHED_STATES:
        state = queue.popleft()
        for after in (self.step(state, action) for action in self.actions):
          if after.is_over:
            endings.setdefault(after.total_reward, after.moves)
          elif (key := pickle.dumps(after.observation)) not in seen:
            seen.add(key)
            queue += [after] * (len(after.moves) < self.max_actions)
      routes += [(seed, moves) for moves in endings.values()]
    return routes


class GymTask(SimulatedTask):
  def __init__(self, simulator: GymSimulator):
    super().__init__(simulator)
    self.HAS_FIXED_SIZES = True
    self._identities = dict[Any, str]()

  def identity(self, state: Any) -> str:
    """Seeds with the same first picture are one problem, or tests would occur in training."""
    # An observation that is one number is the whole state, and rendering takes most of a draw.
    number = state.state.observation if isinstance(state.state.observation, Integral) else None
    if number is None or number not in self._identities:
      self._identities[number] = hashlib.sha256(self.render(state).tobytes()).hexdigest()
    return self._identities[number]


def name_for(env_id: str) -> str:
  return f"{PREFIX}-" + re.sub(r"[^\w-]", "_", env_id.rpartition(":")[2])


def registered_id(name: str) -> str | None:
  """The environment that a stored task's name stands for. It imports nothing that a file names."""
  if not name.startswith(f"{PREFIX}-"):
    return None
  registry = _gymnasium(name.removeprefix(f"{PREFIX}-")).registry
  return next((env_id for env_id in registry if name_for(env_id) == name), None)


def _gymnasium(env_id: str) -> Any:
  os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
  if not importlib.util.find_spec("gymnasium"):
    raise ValueError("this task needs Gymnasium: pip install 'mvot-jax[gymnasium]'")
  if package := _REGISTERED_BY.get(re.split(r"[-/_]", env_id)[0]):
    if not importlib.util.find_spec(package):
      raise ValueError(f"{env_id} needs its package: pip install {package}")
    importlib.import_module(package)
  return importlib.import_module("gymnasium")


def _make(env_id: str, options: Mapping[str, Any]) -> Any:
  if not env_id:
    raise ValueError("name the environment, as in gym:CliffWalking-v1, or set `env_id`")
  gymnasium = _gymnasium(env_id)
  try:
    with warnings.catch_warnings(action="ignore"):  # What they say of a bad id, the error says.
      env = gymnasium.make(env_id, render_mode="rgb_array", disable_env_checker=True, **options)
  except (gymnasium.error.Error, ImportError, TypeError) as error:
    raise ValueError(f"Gymnasium cannot make {env_id}: {error}") from error
  if "rgb_array" not in env.metadata.get("render_modes", ()):
    raise ValueError(f"{env_id} has no rgb_array rendering")
  return env


def _action_names(env: Any) -> Sequence[str]:
  own, count = env.unwrapped, env.action_space.n
  names: Sequence[str] = next(
    (names for start, names in _ACTION_NAMES.items() if env.spec.name.startswith(start)), ()
  )
  if hasattr(own, "get_action_meanings"):
    names = [name.lower() for name in own.get_action_meanings()]
  elif hasattr(getattr(own, "actions", None), "__members__"):
    names = [name.lower() for name in own.actions.__members__][:count]
  return names if len(set(names)) == count else [f"action {n}" for n in range(count)]


def _grid_size(env: Any, picture: Frame) -> Size:
  """The environment's own grid if it tells of one, and else cells that are about square."""
  told = [[getattr(env, name, 0) for name in pair] for pair in _GRID_ATTRIBUTES]
  for pair in (getattr(env, "shape", ()), *told):
    if len(pair) == 2 and all(isinstance(n, int) and 2 <= n <= grid.MAX_SIZE for n in pair):
      return grid.read_shape(pair)
  longest = max(picture.shape[:2])
  return grid.read_shape([max(1, round(_USUAL_CELLS * n / longest)) for n in picture.shape[:2]])


def _rounded(reward: float) -> str:
  return f"{round(reward, 3) + 0:.10g}"
