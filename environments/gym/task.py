"""The problems of a Gymnasium environment: its starts and lists by split, and its missions."""

import collections
import copy
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.gym import chance, lists
from mvot_jax.environments.gym_simulator import GymSimulator
from mvot_jax.environments.protocol import MISSION, Problem
from mvot_jax.environments.sampling import SPLITS, split_of, split_of_key
from mvot_jax.environments.simulation import simulate
from mvot_jax.environments.simulator import SimulatedTask, Sized
from mvot_jax.episode import Size

_SURVEYED_SEEDS = 64
_MANY_STARTS = 32  # Among those seeds. With fewer, a tenth of the starts would be no fair test.
_LISTS_FOR_A_START = 50  # The most that are tried, of which one in ten is a test.
_KEPT_IDENTITIES = 2**14
_PLAYS_OF_A_PROBLEM = 100


class GymTask(SimulatedTask):
  """Each seed belongs to one split, and so does each first picture, if there are many."""

  _own: GymSimulator

  def __init__(self, simulator: GymSimulator):
    super().__init__(simulator)
    self.HAS_FIXED_SIZES, self.HAS_CHANCE = True, simulator.chance
    self.LISTS_ALL_CELLS = simulator.lists_all_cells
    self.ORIGINAL_SIZES = [grid.read_shape(size) for size in simulator.original_sizes]
    self.original_wording, self._split = self.WORDING, "train"
    self._identities = dict[Hashable, str]()
    self._routes = dict[Hashable, list[tuple[str, ...]]]()
    self._route_seeds = dict[str, list[int]]()
    self._best_chances = dict[Hashable, float]()
    self._common_mission = self._find_common_mission()
    if self._common_mission != "" and not self.WORDING.needs_mission:
      instruction = f"Mission: {self._common_mission or MISSION}\n{self.WORDING.instruction}"
      self.WORDING = dataclasses.replace(self.WORDING, instruction=instruction)

  @functools.cached_property
  def original(self) -> "GymTask":
    """The same environment, with the problems of a run from before version 0.3."""
    return OriginalGymTask(self)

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
    self,
    rng: np.random.Generator,
    size: Size,
    broad: bool,
    answers: Mapping[str, float] | None = None,
  ) -> tuple[Sized, list[str]]:
    """Keeps a start while it tries lists for the split, since a start is slow to find."""
    seed, route = self._draw_start(rng)
    own = self._own.with_lists(lambda rng: (seed, self._draw_moves(rng, route)))
    for _ in range(_LISTS_FOR_A_START):
      drawn = self._sample_from(own, rng, size)
      if split_of(simulate(self, *drawn)) == self._split:
        break
    return drawn

  def step(self, state: Sized, action: str) -> Sized:
    if type(self._own).step is GymSimulator.step:  # It changes no state, so it needs no copy.
      return Sized(state.size, self._own.step(state.state, action))
    return super().step(state, action)

  def identity(self, state: Sized) -> str:
    """Seeds with the same first picture are one problem, or tests would occur in training."""
    if (identity := self._identities.get(key := self.look(state))) is None:
      identity = hashlib.sha256(self.render(state).tobytes()).hexdigest()
      if len(self._identities) >= _KEPT_IDENTITIES:
        self._identities.clear()
      self._identities[key] = identity
    return identity

  def look(self, state: Sized) -> Hashable:
    """Returns a key that two states share only if they have the same picture."""
    if type(self._own).render is GymSimulator.render:
      return self._own.player.look(state.state)
    return state.state.seed, state.state.moves

  def mission(self, state: Sized) -> str:
    mission = self._text("mission", state)
    if not self.WORDING.needs_mission and mission != self._common_mission:
      raise ValueError(
        f"seed {state.state.seed} of {self.NAME} has the rare mission {mission!r:.60}; derive a "
        f"class from GymSimulator whose `instruction` has {MISSION} in it"
      )
    return mission

  def best_chance(self, problem: Problem) -> float:
    """Returns how often the likeliest answer is right, from many plays of the problem's list."""
    start = self.from_layout(problem.stored_layout)
    if (key := (self._start_key(start), problem.actions)) not in self._best_chances:
      seeds = itertools.cycle(self._starts.get(key[0], [start.state.seed]))
      rng = np.random.default_rng([start.state.seed, len(problem.actions)])
      answers = collections.Counter[str]()
      for luck in rng.integers(lists.SEEDS, size=_PLAYS_OF_A_PROBLEM).tolist():
        last = self._own.player.replay(next(seeds), problem.actions, luck)
        answers[self.answer(Sized(start.size, last))] += 1
      self._best_chances[key] = max(answers.values()) / answers.total()
    return self._best_chances[key]

  def _check_environment(self) -> None:
    rng, own = np.random.default_rng(0), self._own
    trials = [
      (seed, tuple(rng.choice(list(own.actions), own.max_actions).tolist()))
      for seed in range(_SURVEYED_SEEDS)
    ]
    chance.check_heeds_its_seed(own, trials)
    if not self.HAS_CHANCE:
      twins = list(self._starts.values())
      chance.check_is_firm(own, trials, twins)
      # Chance may lie only in the last step, as in a random prize at the goal.
      ends = (
        (seed, x) for seed in self._seeds_for_routes("train") for x in self._routes_from(seed)
      )
      chance.check_is_firm(own, ends, twins)

  def _find_common_mission(self) -> str | None:
    """Returns the mission that every seed has, which may be empty, or None if they differ."""
    missions = (self._text("mission", self._start(seed)) for seed in range(_SURVEYED_SEEDS))
    if not (first := next(missions)):
      return ""
    return first if all(mission == first for mission in missions) else None

  def _start(self, seed: int) -> Sized:
    return Sized(next(iter(self.SIZE_WEIGHTS)), self._own.player.after(seed, ()))

  def _start_key(self, start: Sized) -> tuple[str, str]:
    """Returns all that a model is shown of a start."""
    return self.identity(start), self._text("mission", start)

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
    may_have_route = not (self.HAS_CHANCE and self._has_many_starts)
    route: Sequence[str] = ()
    if may_have_route and rng.random() < lists.ROUTE_SHARE:
      seed = grid.pick(rng, self._seeds_for_routes(self._split))
      if routes := self._routes_from(seed):
        route = grid.pick(rng, routes)
        if not self.HAS_CHANCE:
          return seed, route
    seeds = (int(rng.integers(lists.SEEDS)) for _ in itertools.count())
    return next(self._of_split(seeds, self._split)), route

  def _draw_moves(self, rng: np.random.Generator, route: Sequence[str]) -> list[str]:
    names = list(self.WORDING.actions)
    if route:
      return lists.with_detours(rng, route, names, self.MAX_ACTIONS)
    return lists.random_moves(rng, names, self.MAX_ACTIONS)

  def _of_split(self, seeds: Iterator[int], split: str) -> Iterator[int]:
    return (seed for seed in seeds if self._split_of_seed(seed) == split)

  def _seeds_for_routes(self, split: str) -> list[int]:
    if split not in self._route_seeds:
      seeds = self._of_split(itertools.count(), split)
      self._route_seeds[split] = list(itertools.islice(seeds, lists.ROUTE_SEEDS))
    return self._route_seeds[split]

  def _routes_from(self, seed: int) -> list[tuple[str, ...]]:
    """Searches once for each start. Its first seed does that, so that no order of draws matters."""
    twins = self._starts.get(self._start_key(self._start(seed)), [seed])
    if (first := twins[0]) not in self._routes:
      own, start = self._own, self._start(first).state
      self._routes[first] = lists.routes(start, own.step, list(own.actions), own.max_actions)
    return self._routes[first]


class OriginalGymTask(GymTask):
  """The problems of a run from before version 0.3. All splits share their seeds."""

  def __init__(self, task: GymTask):
    vars(self).update(vars(task))
    self.WORDING, self.HAS_CHANCE = task.original_wording, False
    self.SIZE_WEIGHTS = dict.fromkeys(task.ORIGINAL_SIZES, 1)
    self._own = self._own.with_lists(self._draw_list)

  def for_split(self, split: str) -> GymTask:
    return self

  def sample(
    self,
    rng: np.random.Generator,
    size: Size,
    broad: bool,
    answers: Mapping[str, float] | None = None,
  ) -> tuple[Sized, list[str]]:
    return self._sample_from(self._own, rng, size)

  def mission(self, state: Sized) -> str:
    return ""

  def _draw_list(self, rng: np.random.Generator) -> tuple[int, list[str]]:
    names, length = list(self.WORDING.actions), int(rng.integers(1, self.MAX_ACTIONS + 1))
    if self._all_routes and rng.random() < lists.ROUTE_SHARE:
      seed, route = grid.pick(rng, self._all_routes)
      return seed, lists.with_detours(rng, route, names, self.MAX_ACTIONS)
    habits = rng.dirichlet(np.ones(len(names)))
    return int(rng.integers(lists.SEEDS)), rng.choice(names, length, p=habits).tolist()

  @functools.cached_property
  def _all_routes(self) -> list[tuple[int, Any]]:
    own, names = self._own, list(self.WORDING.actions)
    return [
      (seed, route)
      for seed in range(lists.ROUTE_SEEDS)
      for route in lists.routes(own.player.after(seed, ()), own.step, names, own.max_actions)
    ]
