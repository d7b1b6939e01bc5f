"""The problems of a Gymnasium environment: its starts and lists by split, and its missions."""

import collections
import copy
import dataclasses
import functools
import hashlib
import inspect
import itertools
import statistics
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.game import FEW_PROBLEMS, Variety
from mvot_jax.environments.gym import envs
from mvot_jax.environments.gym.simulator import (
  CHANCE,
  ROUTE_SEEDS,
  ROUTE_SHARE,
  SEEDS,
  GymSimulator,
  Play,
  Player,
  find_routes,
  ignores_its_seed,
  is_same,
  random_moves,
  with_detours,
)
from mvot_jax.environments.simulator import SimulatorTask
from mvot_jax.episode import Frame, LazyFrames, Size
from mvot_jax.io.plugins import with_progress
from mvot_jax.splits import SPLITS, SplitRules, split_of_key
from mvot_jax.task import MISSION, Problem

Trial = tuple[int, tuple[str, ...]]  # A seed and its moves.
_REPEATED_TRIALS = 12
_SURVEYED_SEEDS = 64
_MANY_STARTS = 32  # Among those seeds. With fewer, a tenth of the starts would be no fair test.
_LISTS_FOR_A_START = 50  # The most that are tried, of which one in ten is a test.
_KEPT_IDENTITIES = 2**14
_PLAYS_OF_A_PROBLEM = 100


class GymTask(SimulatorTask):
  """An environment's task. Each seed is of one split, as is each first frame if many differ."""

  game: GymSimulator
  counts_in_captions = True

  def __init__(self, simulator: GymSimulator):
    super().__init__(simulator)
    self.has_fixed_sizes, self.is_random = True, simulator.chance
    self.is_pure = type(simulator).step is GymSimulator.step
    self.original_sizes = [grid.read_shape(size) for size in simulator.original_sizes]
    self.original_wording, self._split = self.wording, "train"
    self._identities = dict[Hashable, str]()
    self._routes = dict[Hashable, list[tuple[str, ...]]]()
    self._route_seeds = dict[str, list[int]]()
    self._best_chances = dict[Hashable, float]()
    self._common_mission = self._find_common_mission()
    if self._common_mission != "" and not self.wording.needs_mission:
      instruction = f"Mission: {self._common_mission or MISSION}\n{self.wording.instruction}"
      self.wording = dataclasses.replace(self.wording, instruction=instruction)

  def under(self, rules: SplitRules) -> "GymTask":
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
    self.check()
    other = copy.copy(self)  # It shares the environment, and all that is known of it.
    other._split = split  # noqa: SLF001
    return other

  def sample(
    self, rng: np.random.Generator, size: Size, variety: Variety
  ) -> tuple[Play, list[str]]:
    """Keeps a start while it tries lists for the split, since a start is slow to find."""
    seed, route = self._draw_start(rng)
    own = self.game.with_lists(lambda rng: (seed, self._draw_moves(rng, route)))
    for _ in range(_LISTS_FOR_A_START):
      drawn = self._checked_sample(own, rng, size)
      if self.simulate(*drawn, size=size).split == self._split:
        break
    return drawn

  def problem_fields(self, states: Sequence[Play], size: Size) -> dict[str, Any]:
    frames = LazyFrames(self.render, states, self.frame_key)
    own = {"frames": frames, "mission": self.mission(states[0])}
    return super().problem_fields(states, size) | own

  def summarize(
    self, problems: Sequence[Problem], scores: Sequence[Mapping[str, float]]
  ) -> dict[str, Any]:
    if not self.is_random:
      return {}
    chances = with_progress(map(self.best_chance, problems), "weighing chance", len(problems))
    return {"best_possible_accuracy": statistics.fmean(chances)}

  def identity(self, state: Play, size: Size = 0) -> str:
    # Seeds with the same first frame are one problem, or tests would occur in training.
    if (identity := self._identities.get(key := self.frame_key(state))) is None:
      identity = hashlib.sha256(self.render(state).tobytes()).hexdigest()
      if len(self._identities) >= _KEPT_IDENTITIES:
        self._identities.clear()
      self._identities[key] = identity
    return identity

  def frame_key(self, state: Play) -> Hashable:
    """Returns a key that two states share only if they have the same picture."""
    if type(self.game).render is GymSimulator.render:
      return self.game.player.look(state)
    return state.seed, state.moves

  def mission(self, state: Play) -> str:
    """Returns the words that a first state adds to the prompt."""
    mission = self.call_for_text("mission", state)
    if not self.wording.needs_mission and mission != self._common_mission:
      raise ValueError(
        f"seed {state.seed} of {self.name} has the rare mission {mission!r:.60}; derive a "
        f"class from GymSimulator whose `instruction` has {MISSION} in it"
      )
    return mission

  def best_chance(self, problem: Problem) -> float:
    """Returns how often the likeliest answer is right, from many plays of the problem's list."""
    start = self.first_state(problem)
    if (key := (self._start_key(start), problem.actions)) not in self._best_chances:
      seeds = itertools.cycle(self._starts.get(key[0], [start.seed]))
      rng = np.random.default_rng([start.seed, len(problem.actions)])
      answers = collections.Counter[str]()
      for luck in rng.integers(SEEDS, size=_PLAYS_OF_A_PROBLEM).tolist():
        last = self.game.player.replay(next(seeds), problem.actions, luck)
        answers[self.answer(last)] += 1
      self._best_chances[key] = max(answers.values()) / answers.total()
    return self._best_chances[key]

  def _check_other_size(self, size: Any) -> None:
    if size not in self.original_sizes:  # An older model has those.
      super()._check_other_size(size)

  def _check_environment(self) -> None:
    rng, own = np.random.default_rng(0), self.game
    trials = [
      (seed, tuple(rng.choice(list(own.actions), own.max_actions).tolist()))
      for seed in range(_SURVEYED_SEEDS)
    ]
    _check_heeds_its_seed(own, trials)
    if not self.is_random:
      twins = list(self._starts.values())
      _check_is_firm(own, trials, twins)
      # Chance may lie only in the last step, as in a random prize at the goal.
      ends = (
        (seed, x) for seed in self._seeds_for_routes("train") for x in self._routes_from(seed)
      )
      _check_is_firm(own, ends, twins)

  def _find_common_mission(self) -> str | None:
    """Returns the mission that every seed has, which may be empty, or None if they differ."""
    missions = (self.call_for_text("mission", self._start(seed)) for seed in range(_SURVEYED_SEEDS))
    if not (first := next(missions)):
      return ""
    return first if all(mission == first for mission in missions) else None

  def _start(self, seed: int) -> Play:
    return self.game.player.after(seed, ())

  def _start_key(self, start: Play) -> tuple[str, str]:
    """Returns all that a model is shown of a start."""
    return self.identity(start), self.call_for_text("mission", start)

  @functools.cached_property
  def _starts(self) -> dict[tuple[str, str], list[int]]:
    """The first seeds, grouped by what a model is shown of them."""
    groups = collections.defaultdict(list)
    for seed in range(_SURVEYED_SEEDS):
      groups[self._start_key(self._start(seed))].append(seed)
    return dict(groups)

  @functools.cached_property
  def _has_many_starts(self) -> bool:
    pictures = {picture for picture, _ in self._starts}
    return len(pictures) >= _MANY_STARTS and set(map(split_of_key, pictures)) == set(SPLITS)

  def _split_of_seed(self, seed: int) -> str:
    return split_of_key(self.identity(self._start(seed)) if self._has_many_starts else str(seed))

  def _draw_start(self, rng: np.random.Generator) -> tuple[int, Sequence[str]]:
    """Returns a seed of the split, and perhaps a route from there."""
    # With chance, a route ends well only by the luck of its own seed, which a model cannot know.
    may_have_route = not (self.is_random and self._has_many_starts)
    route: Sequence[str] = ()
    if may_have_route and rng.random() < ROUTE_SHARE:
      seed = grid.pick(rng, self._seeds_for_routes(self._split))
      if routes := self._routes_from(seed):
        route = grid.pick(rng, routes)
        if not self.is_random:
          return seed, route
    seeds = (int(rng.integers(SEEDS)) for _ in itertools.count())
    return next(self._of_split(seeds, self._split)), route

  def _draw_moves(self, rng: np.random.Generator, route: Sequence[str]) -> list[str]:
    names = list(self.wording.actions)
    if route:
      return with_detours(rng, route, names, self.game.max_actions)
    return random_moves(rng, names, self.game.max_actions)

  def _of_split(self, seeds: Iterator[int], split: str) -> Iterator[int]:
    return (seed for seed in seeds if self._split_of_seed(seed) == split)

  def _seeds_for_routes(self, split: str) -> list[int]:
    if split not in self._route_seeds:
      seeds = self._of_split(itertools.count(), split)
      self._route_seeds[split] = list(itertools.islice(seeds, ROUTE_SEEDS))
    return self._route_seeds[split]

  def _routes_from(self, seed: int) -> list[tuple[str, ...]]:
    """Searches once for each start. Its first seed does that, so that no order of draws matters."""
    twins = self._starts.get(self._start_key(self._start(seed)), [seed])
    if (first := twins[0]) not in self._routes:
      own, start = self.game, self._start(first)
      self._routes[first] = find_routes(start, own.step, list(own.actions), own.max_actions)
    return self._routes[first]


class OriginalGymTask(GymTask):
  """The problems of a run from before version 0.3. All splits share their seeds."""

  def __init__(self, task: GymTask):
    vars(self).update(vars(task))
    self.wording, self.is_random = task.original_wording, False
    self.sizes = dict.fromkeys(task.original_sizes, 1)
    self.game = self.game.with_lists(self._draw_list)

  def for_split(self, split: str) -> GymTask:
    return self

  def sample(
    self, rng: np.random.Generator, size: Size, variety: Variety
  ) -> tuple[Play, list[str]]:
    return self._checked_sample(self.game, rng, size)

  def mission(self, state: Play) -> str:
    return ""

  def _draw_list(self, rng: np.random.Generator) -> tuple[int, list[str]]:
    names, length = list(self.wording.actions), int(rng.integers(1, self.game.max_actions + 1))
    if self._all_routes and rng.random() < ROUTE_SHARE:
      seed, route = grid.pick(rng, self._all_routes)
      return seed, with_detours(rng, route, names, self.game.max_actions)
    habits = rng.dirichlet(np.ones(len(names)))
    return int(rng.integers(SEEDS)), rng.choice(names, length, p=habits).tolist()

  @functools.cached_property
  def _all_routes(self) -> list[tuple[int, Any]]:
    own, names = self.game, list(self.wording.actions)
    return [
      (seed, route)
      for seed in range(ROUTE_SEEDS)
      for route in find_routes(own.player.after(seed, ()), own.step, names, own.max_actions)
    ]


def _check_heeds_its_seed(simulator: GymSimulator, trials: Sequence[Trial]) -> None:
  """Plays some trials here, and again in the reverse order on an environment that is made anew."""
  player = simulator.player
  other = Player(envs.make(simulator.env_id, simulator.options), player.numbers)
  plays = [(seed, x) for seed, moves in trials[:_REPEATED_TRIALS] for x in ((), moves)]
  firsts = [player.replay_and_render(*play) for play in plays]
  for play, first in zip(plays[::-1], firsts[::-1], strict=True):
    if not is_same(first, other.replay_and_render(*play)):
      raise ignores_its_seed(player.env)


def _check_is_firm(
  simulator: GymSimulator, trials: Iterable[Trial], twins: Sequence[Sequence[int]]
) -> None:
  """Refuses an environment in which the same moves from the same start can end in two ways.

  Args:
    simulator: Its environment must heed its seed.
    trials: Each is played with its own luck and with another's, and from a twin of its seed.
    twins: Groups of seeds that have the same first picture.
  """
  player = simulator.player
  twin_of = {a: b for group in twins for a, b in itertools.pairwise(group)}
  for luck, (seed, moves) in enumerate(trials, SEEDS):  # No seed has such luck of its own.
    twin = twin_of.get(seed, seed)
    # A picture may hide part of the state, as CartPole's does its speed. That is not chance.
    starts = [player.after(each, ()).observation for each in (seed, twin)]
    if envs.is_minigrid(player.env) or not is_same(*starts):
      twin = seed
    own = player.replay_and_render(seed, moves)
    if not is_same(_outcome(*own), _outcome(*player.replay_and_render(twin, moves, luck))):
      raise ValueError(
        f"the moves of {simulator.env_id} involve chance, so a picture and a list do not decide "
        f"the answer; {_ways_out(simulator)}"
      )


def _outcome(state: Play, picture: Frame) -> tuple[int, float, bool, np.ndarray]:
  return len(state.moves), state.total_reward, state.is_over, picture


def _ways_out(simulator: GymSimulator) -> str:
  env = simulator.player.env
  settings = dict(env.spec.kwargs)
  if envs.is_unaltered(env):  # Otherwise its options may not reach the environment's class.
    parameters = inspect.signature(type(env.unwrapped)).parameters
    settings = {name: x.default for name, x in parameters.items()} | settings
  firm = {name: value for name, value in envs.FIRM_OPTIONS.items() if settings.get(name)}
  if isinstance(settings.get("frameskip"), tuple):  # Atari then skips a random number of frames.
    firm["frameskip"] = 4
  if type(simulator) is GymSimulator:
    take_out = f"give --task={envs.typed_name(simulator.env_id, {**simulator.options, **firm})}"
    keep = f"add :{CHANCE}=true to the task"
  else:
    take_out, keep = f"put {firm} in its `options`", f"set `{CHANCE} = True`"
  keep += " to keep the chance, and be told the best possible accuracy"
  return f"{take_out} for firm moves, or {keep}" if firm else keep
