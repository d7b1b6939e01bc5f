"""The problems of a Gymnasium environment: its starts and lists by split, and its missions."""

import collections
import copy
import dataclasses
import functools
import hashlib
import inspect
import itertools
import pickle
import statistics
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.game import FEW_PROBLEMS, Variety
from mvot_jax.environments.gym import envs
from mvot_jax.environments.gym.simulator import (
  CHANCE,
  NUM_SEEDS,
  GymSimulator,
  GymState,
  Player,
  ignored_seed_error,
  is_same,
  random_moves,
)
from mvot_jax.environments.simulator import SimulatorTask
from mvot_jax.episode import Frame, LazyFrames, Size
from mvot_jax.io.plugins import with_progress
from mvot_jax.splits import SPLITS, SplitRules, split_of_key
from mvot_jax.task import MISSION, Problem

Trial = tuple[int, tuple[str, ...]]  # A seed and its moves.
_REPEATED_TRIALS = 12
_SURVEYED_SEEDS = 64
# First frames decide the split only if the surveyed seeds give this many different ones. With
# fewer, the test split would have too few starts to be representative.
_MANY_STARTS = 32
# The most lists that are tried for one start. One list in ten is in the test split.
_LISTS_PER_START = 50
_CACHED_IDENTITIES = 2**14
_PLAYS_PER_PROBLEM = 100
# A route is a list of moves that ends the episode, which random moves may never do.
_ROUTE_SHARE = 0.4  # This share of the problems follow a route.
_ROUTE_SEEDS = 16
_SEARCHED_STATES = 100


class GymTask(SimulatorTask):
  """An environment's task. Splits share no seed, and no first frame if there are many of those."""

  game: GymSimulator
  counts_in_captions = True

  def __init__(self, simulator: GymSimulator):
    super().__init__(simulator)
    self.has_fixed_sizes = True
    self.is_random = simulator.chance
    self.is_pure = type(simulator).step is GymSimulator.step
    self.original_sizes = [grid.read_shape(size) for size in simulator.original_sizes]
    self.original_wording = self.wording
    self._split = "train"
    self._identities = dict[Hashable, str]()
    self._routes = dict[Hashable, list[tuple[str, ...]]]()
    self._route_seeds = dict[str, list[int]]()
    self._best_accuracies = dict[Hashable, float]()
    self._common_mission = self._find_common_mission()
    if self._common_mission != "" and not self.wording.needs_mission:
      instruction = f"Mission: {self._common_mission or MISSION}\n{self.wording.instruction}"
      self.wording = dataclasses.replace(self.wording, instruction=instruction)

  def under(self, rules: SplitRules) -> "GymTask":
    """Returns this task, or an `OriginalGymTask` for a run from before version 0.3."""
    return OriginalGymTask(self) if rules is SplitRules.ORIGINAL else self

  def splits_by_hash(self, rules: SplitRules = SplitRules.DISJOINT) -> bool:
    return rules is not SplitRules.ORIGINAL

  def problems_to_survey(self, most: int) -> int:
    return (
      min(most, FEW_PROBLEMS) if self.game.lists_all_cells else super().problems_to_survey(most)
    )

  def check(self) -> None:
    if not self._is_checked:
      self._check_environment()
    super().check()

  def for_split(self, split: str) -> "GymTask":
    """Checks the environment, and returns a copy of the task that samples one split's seeds."""
    self.check()
    other = copy.copy(self)  # The copy shares the environment and all caches.
    other._split = split  # noqa: SLF001
    return other

  def sample(
    self, rng: np.random.Generator, size: Size, variety: Variety
  ) -> tuple[GymState, list[str]]:
    """Samples a start, and then tries lists of moves until the problem is in this task's split.

    The start is kept across tries, because finding one is slow. If no try succeeds, the last list
    is returned.
    """
    seed, route = self._sample_start(rng)
    game = self.game.with_lists(lambda rng: (seed, self._sample_moves(rng, route)))
    for _ in range(_LISTS_PER_START):
      drawn = self._checked_sample(game, rng, size)
      if self.simulate(*drawn, size=size).split == self._split:
        break
    return drawn

  def problem_fields(self, states: Sequence[GymState], size: Size) -> dict[str, Any]:
    frames = LazyFrames(self.render, states, self.frame_key)
    mission = self.mission(states[0])
    return super().problem_fields(states, size) | {"frames": frames, "mission": mission}

  def summarize(
    self, problems: Sequence[Problem], scores: Sequence[Mapping[str, float]]
  ) -> dict[str, Any]:
    """Returns the best possible accuracy if the moves are random, and otherwise nothing."""
    if not self.is_random:
      return {}
    best = with_progress(map(self.best_accuracy, problems), "weighing chance", len(problems))
    return {"best_possible_accuracy": statistics.fmean(best)}

  def identity(self, state: GymState, size: Size = 0) -> str:
    """Returns a hash of the state's frame.

    Seeds with the same first frame count as one problem, or test problems would leak into training.
    """
    key = self.frame_key(state)
    identity = self._identities.get(key)
    if identity is None:
      identity = hashlib.sha256(self.render(state).tobytes()).hexdigest()
      if len(self._identities) >= _CACHED_IDENTITIES:
        self._identities.clear()
      self._identities[key] = identity
    return identity

  def frame_key(self, state: GymState) -> Hashable:
    """Returns a key that two states share only if they have the same frame."""
    if type(self.game).render is GymSimulator.render:
      return self.game.player.frame_key(state)
    return state.seed, state.moves

  def mission(self, state: GymState) -> str:
    """Returns the words that a first state adds to the prompt."""
    mission = self.call_for_text("mission", state)
    if not self.wording.needs_mission and mission != self._common_mission:
      raise ValueError(
        f"seed {state.seed} of {self.name} has the rare mission {mission!r:.60}; derive a "
        f"class from GymSimulator whose `instruction` has {MISSION} in it"
      )
    return mission

  def best_accuracy(self, problem: Problem) -> float:
    """Estimates the probability of the likeliest answer, by replaying the list many times."""
    start = self.first_state(problem)
    key = (self._start_key(start), problem.actions)
    if key not in self._best_accuracies:
      seeds = itertools.cycle(self._seeds_by_start.get(key[0], [start.seed]))
      rng = np.random.default_rng([start.seed, len(problem.actions)])
      answers = collections.Counter[str]()
      for noise_seed in rng.integers(NUM_SEEDS, size=_PLAYS_PER_PROBLEM).tolist():
        last = self.game.player.replay(next(seeds), problem.actions, noise_seed)
        answers[self.answer(last)] += 1
      self._best_accuracies[key] = max(answers.values()) / answers.total()
    return self._best_accuracies[key]

  def _check_other_size(self, size: Any) -> None:
    if size not in self.original_sizes:  # Models from before version 0.3 use these sizes.
      super()._check_other_size(size)

  def _check_environment(self) -> None:
    """Raises if the environment ignores its seed, or is random without having said so."""
    rng = np.random.default_rng(0)
    trials = [
      (seed, tuple(rng.choice(list(self.game.actions), self.game.max_actions).tolist()))
      for seed in range(_SURVEYED_SEEDS)
    ]
    _check_respects_seed(self.game, trials)
    if not self.is_random:
      twins = list(self._seeds_by_start.values())
      _check_is_deterministic(self.game, trials, twins)
      # The randomness may lie only in the last step, as in a random prize at the goal.
      ends = (
        (seed, x) for seed in self._seeds_for_routes("train") for x in self._routes_from(seed)
      )
      _check_is_deterministic(self.game, ends, twins)

  def _find_common_mission(self) -> str | None:
    """Returns the mission that every seed has, which may be empty, or None if they differ."""
    missions = (
      self.call_for_text("mission", self._first_state(seed)) for seed in range(_SURVEYED_SEEDS)
    )
    if not (first := next(missions)):
      return ""
    return first if all(mission == first for mission in missions) else None

  def _first_state(self, seed: int) -> GymState:
    return self.game.player.state_after(seed, ())

  def _start_key(self, start: GymState) -> tuple[str, str]:
    """Returns a start's frame hash and mission, which is all that a model is shown of it."""
    return self.identity(start), self.call_for_text("mission", start)

  @functools.cached_property
  def _seeds_by_start(self) -> dict[tuple[str, str], list[int]]:
    """The surveyed seeds, grouped by their `_start_key`."""
    groups = collections.defaultdict(list)
    for seed in range(_SURVEYED_SEEDS):
      groups[self._start_key(self._first_state(seed))].append(seed)
    return dict(groups)

  @functools.cached_property
  def _has_many_starts(self) -> bool:
    """True if the first frames differ enough to be divided among the splits."""
    frames = {frame for frame, _ in self._seeds_by_start}
    return len(frames) >= _MANY_STARTS and set(map(split_of_key, frames)) == set(SPLITS)

  def _split_of_seed(self, seed: int) -> str:
    return split_of_key(
      self.identity(self._first_state(seed)) if self._has_many_starts else str(seed)
    )

  def _sample_start(self, rng: np.random.Generator) -> tuple[int, Sequence[str]]:
    """Samples a seed of this task's split, and a route to follow, which may be empty."""
    # With random moves, a route ends well only for its own seed, which a model cannot know.
    may_have_route = not (self.is_random and self._has_many_starts)
    route: Sequence[str] = ()
    if may_have_route and rng.random() < _ROUTE_SHARE:
      seed = grid.pick(rng, self._seeds_for_routes(self._split))
      if routes := self._routes_from(seed):
        route = grid.pick(rng, routes)
        if not self.is_random:
          return seed, route
    seeds = (int(rng.integers(NUM_SEEDS)) for _ in itertools.count())
    return next(self._seeds_in_split(seeds, self._split)), route

  def _sample_moves(self, rng: np.random.Generator, route: Sequence[str]) -> list[str]:
    names = list(self.wording.actions)
    if route:
      return _with_detours(rng, route, names, self.game.max_actions)
    return random_moves(rng, names, self.game.max_actions)

  def _seeds_in_split(self, seeds: Iterator[int], split: str) -> Iterator[int]:
    return (seed for seed in seeds if self._split_of_seed(seed) == split)

  def _seeds_for_routes(self, split: str) -> list[int]:
    """Returns the first few seeds of a split, from which routes are searched for."""
    if split not in self._route_seeds:
      seeds = self._seeds_in_split(itertools.count(), split)
      self._route_seeds[split] = list(itertools.islice(seeds, _ROUTE_SEEDS))
    return self._route_seeds[split]

  def _routes_from(self, seed: int) -> list[tuple[str, ...]]:
    """Returns the cached routes from a seed's start.

    The search uses the lowest surveyed seed with that start, so the order of calls does not matter.
    """
    first = self._seeds_by_start.get(self._start_key(self._first_state(seed)), [seed])[0]
    if first not in self._routes:
      self._routes[first] = _find_routes(self.game, first)
    return self._routes[first]


class OriginalGymTask(GymTask):
  """The problems of a run from before version 0.3. All splits share their seeds."""

  def __init__(self, task: GymTask):
    vars(self).update(vars(task))
    self.wording = task.original_wording
    self.is_random = False
    self.sizes = dict.fromkeys(task.original_sizes, 1)
    self.game = self.game.with_lists(self._sample_list)

  def for_split(self, split: str) -> GymTask:
    """Returns this task unchanged, because all splits share their seeds."""
    return self

  def sample(
    self, rng: np.random.Generator, size: Size, variety: Variety
  ) -> tuple[GymState, list[str]]:
    return self._checked_sample(self.game, rng, size)

  def mission(self, state: GymState) -> str:
    """Returns no mission, because prompts from before version 0.3 had none."""
    return ""

  def _sample_list(self, rng: np.random.Generator) -> tuple[int, list[str]]:
    names = list(self.wording.actions)
    length = int(rng.integers(1, self.game.max_actions + 1))
    if self._all_routes and rng.random() < _ROUTE_SHARE:
      seed, route = grid.pick(rng, self._all_routes)
      return seed, _with_detours(rng, route, names, self.game.max_actions)
    weights = rng.dirichlet(np.ones(len(names)))
    return int(rng.integers(NUM_SEEDS)), rng.choice(names, length, p=weights).tolist()

  @functools.cached_property
  def _all_routes(self) -> list[Trial]:
    return [(seed, x) for seed in range(_ROUTE_SEEDS) for x in _find_routes(self.game, seed)]


def _find_routes(simulator: GymSimulator, seed: int) -> list[tuple[str, ...]]:
  """Returns a route from a seed's start for each total reward, by breadth-first search."""
  queue = collections.deque([simulator.player.state_after(seed, ())])
  seen = set[bytes]()
  routes = dict[float, tuple[str, ...]]()
  while queue and len(seen) < _SEARCHED_STATES:
    state = queue.popleft()
    for after in (simulator.step(state, name) for name in simulator.actions):
      if after.is_over:
        routes.setdefault(after.total_reward, after.moves)
      elif (key := pickle.dumps(after.observation)) not in seen:
        seen.add(key)
        if len(after.moves) < simulator.max_actions:
          queue.append(after)
  return list(routes.values())


def _with_detours(
  rng: np.random.Generator, route: Sequence[str], names: Sequence[str], max_moves: int
) -> list[str]:
  """Returns the route with random moves put in, up to `max_moves` in all."""
  moves = list(route)
  for _ in range(rng.integers(max_moves - len(route) + 1)):
    moves.insert(rng.integers(len(moves) + 1), grid.pick(rng, names))
  return moves


def _check_respects_seed(simulator: GymSimulator, trials: Sequence[Trial]) -> None:
  """Raises unless some trials end alike when replayed in reverse order on a new environment."""
  player = simulator.player
  other = Player(envs.make(simulator.env_id, simulator.options), player.numbers)
  plays = [(seed, x) for seed, moves in trials[:_REPEATED_TRIALS] for x in ((), moves)]
  firsts = [player.replay_and_render(*play) for play in plays]
  for play, first in zip(plays[::-1], firsts[::-1], strict=True):
    if not is_same(first, other.replay_and_render(*play)):
      raise ignored_seed_error(player.env)


def _check_is_deterministic(
  simulator: GymSimulator, trials: Iterable[Trial], twins: Sequence[Sequence[int]]
) -> None:
  """Refuses an environment in which the same moves from the same start can end in two ways.

  Args:
    simulator: A simulator whose environment respects its seed.
    trials: Each trial is played once as given, and once with other noise from a twin of its seed.
    twins: Groups of seeds that have the same first frame.
  """
  player = simulator.player
  twin_of = {a: b for group in twins for a, b in itertools.pairwise(group)}
  for noise_seed, (seed, moves) in enumerate(trials, NUM_SEEDS):  # No reset uses these seeds.
    twin = twin_of.get(seed, seed)
    # A frame may hide part of the state, as CartPole's does its speed. That is not random.
    starts = [player.state_after(each, ()).observation for each in (seed, twin)]
    if envs.is_minigrid(player.env) or not is_same(*starts):
      twin = seed
    first = player.replay_and_render(seed, moves)
    if not is_same(_outcome(*first), _outcome(*player.replay_and_render(twin, moves, noise_seed))):
      raise ValueError(
        f"the moves of {simulator.env_id} involve chance, so a picture and a list do not decide "
        f"the answer; {_randomness_advice(simulator)}"
      )


def _outcome(state: GymState, frame: Frame) -> tuple[int, float, bool, np.ndarray]:
  """Returns what must be equal when two plays of one problem end."""
  return len(state.moves), state.total_reward, state.is_over, frame


def _randomness_advice(simulator: GymSimulator) -> str:
  """Returns how to make an environment's moves deterministic, or to keep them random."""
  env = simulator.player.env
  settings = dict(env.spec.kwargs)
  # Under other wrappers, the options may not reach the environment's class.
  if envs.has_only_usual_wrappers(env):
    parameters = inspect.signature(type(env.unwrapped)).parameters
    settings = {name: x.default for name, x in parameters.items()} | settings
  changes = {
    name: value for name, value in envs.DETERMINISTIC_OPTIONS.items() if settings.get(name)
  }
  if isinstance(settings.get("frameskip"), tuple):  # Atari then skips a random number of frames.
    changes["frameskip"] = 4
  if type(simulator) is GymSimulator:
    take_out = f"give --task={envs.typed_name(simulator.env_id, {**simulator.options, **changes})}"
    keep = f"add :{CHANCE}=true to the task"
  else:
    take_out = f"put {changes} in its `options`"
    keep = f"set `{CHANCE} = True`"
  keep += " to keep the chance, and be told the best possible accuracy"
  return f"{take_out} for firm moves, or {keep}" if changes else keep
