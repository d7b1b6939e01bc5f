"""Bringing one environment to any state, by replaying the moves from a seed."""

import contextlib
import copy
import functools
import random
import threading
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mvot_jax.environments.art import headless
from mvot_jax.environments.gym import traits
from mvot_jax.episode import Frame
from mvot_jax.io import image_files, plugins

_KEPT_STATES, _KEPT_PICTURES = 256, 32
_KEPT_BYTES = 2**27  # Of pictures that recur, whose rendering would be half of training.


class Play(NamedTuple):
  """A state. The environment itself is brought there by replaying the moves from the seed."""

  seed: int
  moves: tuple[str, ...] = ()
  total_reward: float = 0.0
  is_over: bool = False
  observation: Any = None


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
    self._pictures_recur = traits.is_drawn_from_observation(env)
    self._renders_without_trace = traits.renders_without_trace(env)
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
  for layer in traits.layers(env):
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
