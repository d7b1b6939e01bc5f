"""The task of a `Puzzle`: its solved problems and their splits, and the replay of a plan."""

import dataclasses
import itertools
import statistics
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from mvot_jax.environments import grid, typed_actions
from mvot_jax.environments.game import PATIENCE, Game, GameTask, Variety, generate_split, with_space
from mvot_jax.environments.plan_task import BASELINES, NO_PATH, UNFINISHED, PlanTask, as_answer
from mvot_jax.environments.puzzle import (
  MAX_SEARCHED_STATES,
  Ending,
  Puzzle,
  SearchLimitError,
  Solution,
  breadth_first_search,
)
from mvot_jax.episode import Cell, Episode, Frame, Image, LazyFrames, Size, Text, size_name
from mvot_jax.io import fields, files
from mvot_jax.splits import split_of_key
from mvot_jax.task import Defaults, Outcome, Problem, Reasoning, Reference, Wording

PLANNER_FLAGS = {"steps": 2000, "number_steps": False, "ending_share": 0.3}
# Plans share their last moves, so first moves are rare. Training takes more steps of each trace.
_USER_PUZZLE_FLAGS = PLANNER_FLAGS | {"steps": 4000, "ending_share": 0.1, "branches": 4}
_CLOSER, _LEGAL, _ILLEGAL = 1.0, 0.0, -5.0  # VPRL's rewards for a move.
_CACHED_SOLUTIONS = 2**17
_SURVEYED_STARTS = 200
# A split key must take this many values among the surveyed starts, if it can. With fewer, the test
# split would have too few keys to be representative.
_MANY_STATES = 50


@dataclasses.dataclass(frozen=True)
class Replay:
  """What a plan did. An illegal move does nothing, unless it ends the episode, as a hole does.

  Attributes:
    legal: For each move that was played, whether the rules allow it.
    distances: How many moves the goal is away, at the start and after each move that was played.
      It is None where the solver finds no way.
    reached: Whether the goal was reached. Moves after that are not played.
    shortest: Whether the whole plan is as short as the solver's.
  """

  legal: tuple[bool, ...]
  distances: tuple[int | None, ...]
  reached: bool
  shortest: bool


class _Playout(NamedTuple):
  """The states that a plan passes through, and the fields of its `Replay` other than distances."""

  states: list[Any]  # The last is None if a fatal move ended the episode.
  legal: tuple[bool, ...]
  reached: bool
  shortest: bool


def replay(problem: Problem, plan: Sequence[str]) -> Replay:
  """Plays a list of action names in a planning problem's simulator."""
  if not isinstance(problem, PuzzleProblem):
    raise ValueError(f"{problem.task} is no planning task, such as maze-plan or a Puzzle of yours")
  if isinstance(plan, str) or plan is None:
    raise ValueError(f"a plan is a list of action names, such as ['up', 'left']; got {plan!r:.60}")
  task = problem.definition
  return task.replay(problem, [typed_actions.read_action(x, task.wording.actions) for x in plan])


@dataclasses.dataclass(frozen=True, kw_only=True)
class PuzzleProblem(Problem):
  """A first state to plan from.

  Attributes:
    states: The first state, and then one after each move of the true trace.
    assigned_split: Its split, which comes from `PuzzleTask.split_of` and not from hashing `key`.
    is_random_walk: Whether its moves were sampled at random, so that no thoughts led to them.
  """

  definition: "PuzzleTask" = dataclasses.field(repr=False, compare=False)
  states: tuple[Any, ...] = dataclasses.field(repr=False, compare=False)
  assigned_split: str = dataclasses.field(repr=False, compare=False)
  is_random_walk: bool = dataclasses.field(default=False, repr=False, compare=False)
  size: Size

  @property
  def split(self) -> str:
    return self.assigned_split

  @property
  def shown_keys(self) -> frozenset[str]:
    """The keys of all states on the trace, since the trace also solves each as a problem."""
    return frozenset(self.definition.identity(state, self.size) for state in self.states)

  @property
  def thoughts(self) -> Sequence[str]:
    return [words for words, _ in self.definition.thoughts(self.states[0])]

  @property
  def can_show_search(self) -> bool:
    return not self.is_random_walk and self.art != "given"

  @property
  def search_frames(self) -> Sequence[Frame] | None:
    """The frame of each thought and then of each move, or None unless `can_show_search`."""
    if not self.can_show_search:
      return None
    task, count = self.definition, len(self.thoughts)

    def draw(index: int) -> Frame:
      if index < count:
        return task.thought_frame(self.states[0], index, self.art)
      moves_made = index - count + 1
      return task.frame_after_thoughts(self.states[: moves_made + 1], self.art)

    return LazyFrames(draw, range(count + len(self.executed)))


class PuzzleTask(GameTask, PlanTask):
  """The task of a `Puzzle`.

  Attributes:
    must_be_shortest: Whether only a plan as short as the solver's is right.
    baseline: The key in `BASELINES` of the policy that is reported beside the model.
    starts_anywhere: Whether any state on the way to a goal could be a problem's first.
  """

  has_progress = True
  baseline = "random_moves"
  starts_anywhere = True

  def __init__(self, puzzle: Puzzle):
    super().__init__(puzzle)
    self.must_be_shortest = puzzle.must_be_shortest
    if not self.is_built_in:
      # The thoughts must stay in view while the model moves, and so must every frame.
      thinks = type(puzzle).thoughts is not Puzzle.thoughts
      method, context = ("search", "full") if thinks else ("mvot", "recent")
      self.defaults = Defaults(method=method, context=context, flags=_USER_PUZZLE_FLAGS)
    self._solutions = dict[Hashable, Solution]()
    self._split_anchor_distances = dict[Size, int]()
    self._last_thoughts: tuple[Any, list[tuple[str, Any]]] | None = None

  # The puzzle's functions

  def step(self, state: Any, action: str) -> Any:
    """Returns the next state. A goal is the end, and stays as it is."""
    if self.call("is_goal", state):
      return state
    return self._checked_state("step", self.call("step", state, action))

  def is_fatal(self, state: Any, action: str) -> bool:
    """Returns whether an illegal action ends the episode, rather than doing nothing."""
    return False

  def legal_actions(self, state: Any) -> list[str]:
    """Returns the actions that change a state."""
    return [action for action in self.wording.actions if self.step(state, action) != state]

  def solve(self, state: Any) -> Solution:
    """Returns the solver's result for a state, from a cache if the state has been solved before."""
    if state not in self._solutions:
      if len(self._solutions) >= _CACHED_SOLUTIONS:
        self._solutions.clear()
      solver = self._search if type(self.game).solve is Puzzle.solve else self._call_solver
      self._solutions[state] = solution = solver(state)
      return solution
    return self._solutions[state]

  def distance(self, state: Any) -> int | None:
    """Returns how many moves the solver needs from a state, or None if it finds no plan."""
    plan = self.solve(state).plan
    return None if plan is None else len(plan)

  def thoughts(self, state: Any) -> list[tuple[str, Any]]:
    """Returns the words and the image of each step before the first move."""
    last = self._last_thoughts
    if last is None or last[0] != state:
      drawn = self.guard("thoughts", lambda: list(self.game.thoughts(state)))
      self._last_thoughts = last = state, self._checked_thoughts(drawn)
    return last[1]

  def thought_frame(self, state: Any, index: int, art: str) -> Frame:
    """Draws one of a first state's thoughts."""
    _, image = self.thoughts(state)[index]
    if isinstance(image, np.ndarray | PIL.Image.Image):
      return self.to_frame("thoughts", image)
    return self.render(image, art)

  def frame_after_thoughts(self, states: Sequence[Any], art: str) -> Frame:
    """Draws the last of the states that a trace has moved through since its thoughts."""
    return self.render(states[-1], art)

  def _search(self, state: Any) -> Solution:
    """Runs breadth-first search, and also caches the remaining plan of each state on the path."""
    solution = self.guard("step", breadth_first_search, self.game, state)
    plan = solution.plan or ()
    for index, later in enumerate(self._states_along(state, plan)[1:], 1):
      self._solutions[later] = Solution(Ending.SOLVED, plan[index:])
    return solution

  def _call_solver(self, state: Any) -> Solution:
    """Calls the puzzle's own `solve`, and checks its plan."""

    def plan_or_limit() -> Any:
      try:
        return self.game.solve(state)
      except SearchLimitError as error:
        return error.ending

    if self.call("is_goal", state):
      return Solution(Ending.SOLVED, ())
    plan = self.guard("solve", plan_or_limit)
    if isinstance(plan, Ending):
      return Solution(plan)
    if plan is None:
      return Solution(Ending.NO_PATH)
    if not isinstance(plan, list | tuple) or set(map(str, plan)) - set(self.wording.actions):
      raise ValueError(f"{self.name}.solve must return a list of actions or None; got {plan!r:.60}")
    states = self._states_along(state, plan)
    is_legal = all(before != after for before, after in itertools.pairwise(states))
    if not (is_legal and self.call("is_goal", states[-1])):
      raise ValueError(
        f"{self.name}.solve gave {plan!r:.60} for {state!r:.80}; each move of a plan must change "
        "the state, and only its last may reach a goal"
      )
    return Solution(Ending.SOLVED, tuple(map(str, plan)))

  def _states_along(self, state: Any, plan: Sequence[str]) -> tuple[Any, ...]:
    return tuple(itertools.accumulate(plan, self.step, initial=state))

  def _checked_state(self, method: str, state: Any) -> Any:
    try:
      is_hashable = state is not None and hash(state) is not None
    except TypeError:
      is_hashable = False
    if not is_hashable or type(state).__eq__ is object.__eq__:
      raise ValueError(
        f"{self.name}.{method} must return a state that can be hashed and compared, such as a "
        f"tuple or a frozen dataclass; got {state!r:.60}"
      )
    return state

  def _checked_thoughts(self, thoughts: Sequence[Any]) -> list[tuple[str, Any]]:
    if len(thoughts) > 2 * self.game.max_actions and not self.is_built_in:
      raise ValueError(
        f"{self.name}.thoughts gave {len(thoughts)} steps, which is over twice `max_actions`"
      )
    for thought in thoughts:
      if not (isinstance(thought, list | tuple) and len(thought) == 2):
        raise ValueError(f"{self.name}.thoughts must give words and images; got {thought!r:.60}")
    for words in {str(words) for words, _ in thoughts}:
      if not words.strip() or self.moves_in(words) or "The answer is" in words:
        raise ValueError(
          f"the words of a thought must not be empty, nor hold a move's sentence or `The answer "
          f"is`; {self.name}.thoughts gave {words!r:.60}"
        )
    return [(with_space(str(words)), image) for words, image in thoughts]

  def _read_wording(self, game: Game) -> Wording:
    return dataclasses.replace(super()._read_wording(game), ending="", before_picture="")

  # Problems and their splits

  def problem(self, state: Any, size: Size, id: str = "") -> PuzzleProblem:
    """Returns the problem that starts in a state, with the solver's plan as its true trace."""
    ending, plan = self.solve(state)
    if ending is Ending.TOO_MANY_STATES:
      raise ValueError(
        f"the search for a plan of {self.name} gave up after {MAX_SEARCHED_STATES:,} states; "
        "define `solve`, or sample states that are nearer to a goal"
      )
    if ending is Ending.TOO_DEEP or not self._is_short_enough(plan or ()):
      raise ValueError(
        f"{self.name} has no plan of at most {self.game.max_actions} moves for {state!r:.80}; "
        "raise `max_actions`"
      )
    return self._problem(state, size, plan or (), as_answer(plan), id)

  def first_state(self, problem: Problem) -> Any:
    """Returns the state that a problem starts in."""
    assert isinstance(problem, PuzzleProblem)
    return problem.states[0]

  def split_of(self, state: Any, size: Size, anchor: int | None = None) -> str:
    """Returns the split of the problem that starts in a state. `Puzzle.split_key` has the rule.

    `anchor` takes the place of this instance's own `_split_anchor_distance`.
    """
    if (key := self.call("split_key", state)) is not None:
      return split_of_key(str(key))
    ending, plan = self.solve(state)
    if ending is Ending.NO_PATH:
      return split_of_key(self.identity(state, size))
    if anchor is None:
      anchor = self._split_anchor_distance(size)
    if plan is None or len(plan) < max(1, anchor):
      return "train"  # The state is too far from the goal, or too near it, to be a test problem.
    states = self._states_along(state, plan)
    return split_of_key(self.identity(states[-1 - anchor], size))

  def split_anchors(self, sizes: Iterable[Size]) -> dict[str, int]:
    if self.is_built_in:  # These are split by their maps.
      return {}
    return {size_name(size): self._split_anchor_distance(size) for size in sizes}

  def split_under(self, problem: Problem, anchors: Mapping[str, int]) -> str:
    assert isinstance(problem, PuzzleProblem)
    anchor = anchors.get(size_name(problem.size))
    return self.split_of(problem.states[0], problem.size, anchor)

  def random_walk(
    self, problem: Problem, rng: np.random.Generator, held_out: Collection[str]
  ) -> Problem | None:
    """Returns a problem with the same start and random legal moves, or None if that is rejected.

    This is rejection sampling: a walk is kept with a probability in proportion to its length.
    Training takes as many steps from a short walk as from a long one, and would otherwise favour
    the moves that reach the goal.
    """
    assert isinstance(problem, PuzzleProblem)
    state, walk, most = problem.states[0], list[str](), self._longest_walk(problem.size)
    while len(walk) < most and (legal := self.legal_actions(state)):
      action = grid.pick(rng, legal)
      after = self.step(state, action)
      if problem.split == "train" and not self._may_train_on(after, problem.size, held_out):
        break
      state = after
      walk.append(action)
    has_arrived = bool(self.call("is_goal", state))
    if not walk or rng.random() * (most + 1) > len(walk) + int(has_arrived):
      return None
    answer = as_answer(walk) if has_arrived else UNFINISHED
    walked = self._problem(problem.states[0], problem.size, walk, answer)
    return dataclasses.replace(walked, is_random_walk=True)

  def from_record(self, record: Mapping[str, Any]) -> Problem:
    layout, stated = fields.get(record, "layout", dict), str(fields.get(record, "answer")).strip()
    with files.record_errors_at("layout"):
      state, size = self.read_layout(layout)
      problem = self.problem(self._checked_state("from_json", state), size)
    if stated.casefold() != problem.answer.casefold():  # Any plan as short as the solver's will do.
      is_plan = stated.casefold() != NO_PATH
      plan = typed_actions.read_actions(stated, self.wording.actions) if is_plan else []
      if not self.replay(problem, plan).shortest:
        raise ValueError(f"the answer is {stated!r:.60}, but a search gives {problem.answer!r:.60}")
    return dataclasses.replace(problem, id=str(fields.get(record, "id")))

  def generate_problem(
    self, rng: np.random.Generator, size: Size, variety: Variety
  ) -> PuzzleProblem | None:
    """Generates a problem, or returns None if the sampled start is solved or too deep to search."""
    state = self._sample_start(rng, size)
    return None if state is None else self.problem(state, size)

  def generate_for_training(
    self, rng: np.random.Generator, size: Size, variety: Variety, held_out: Collection[str]
  ) -> Problem:
    self.check()
    for _ in range(PATIENCE):
      problem = self.generate_problem(rng, size, variety)
      if problem and self._belongs_in(problem, "train"):
        is_held_out = held_out and any(key in held_out for key in problem.shown_keys)
        if not is_held_out:
          return problem
    raise ValueError(
      f"{self.name} has too few different problems of size {size} to train on; its `sample` must "
      "give many states that are no goals, and that `max_actions` moves can solve"
    )

  def generate_distinct(
    self, rng: np.random.Generator, split: str, weights: Mapping[Size, float], variety: Variety
  ) -> Iterator[Problem]:
    self.check()
    seen, weights = set[Hashable](), dict(weights)
    while weights:
      size = grid.pick_weighted(rng, weights)
      for _ in range(PATIENCE):
        state = self._sample_start(rng, size)
        if state is None or state in seen:
          continue
        seen.add(state)
        if self._belongs_in(problem := self.problem(state, size), split):
          yield problem
          break
      else:
        del weights[size]

  def generate_example(self, seed: int, sizes: Sequence[Size]) -> Problem:
    """Generates a few test problems, and returns the one with the longest plan."""
    drawn = generate_split(
      self, "test", len(sizes) + 3, seed, sizes
    )  # A single problem might need only one move.
    return max(drawn, key=lambda problem: len(problem.executed))

  def fine_tuning_sizes(self, trained: Sequence[int], objective: str) -> Sequence[int]:
    """Returns the sizes that the model was trained on, for any objective."""
    return trained

  def describe_problems(self, problems: Sequence[Problem]) -> str:
    lengths = [len(problem.executed) for problem in problems if problem.executed]
    return (
      f"{len(problems)} problems, {len(problems) - len(lengths)} with no path; plans of "
      f"{min(lengths, default=0)} to {max(lengths, default=0)} moves"
    )

  def _problem(
    self, start: Any, size: Size, moves: Sequence[str], answer: str, id: str = ""
  ) -> PuzzleProblem:
    states = self._states_along(start, moves)
    return PuzzleProblem(
      id=id,
      key=self.identity(start, size),
      actions=(),
      answer=answer,
      captions=("",) * len(states),
      step_words=tuple(moves),
      states=states,
      assigned_split=self.split_of(start, size),
      **self.problem_fields(states, size),
    )

  def _sample_start(self, rng: np.random.Generator, size: Size) -> Any:
    """Samples a first state, or returns None if it is a goal or too deep for the default search."""
    state = self._checked_state("sample", self.call("sample", rng, size))
    if self.call("is_goal", state) or self.solve(state).ending is Ending.TOO_DEEP:
      return None
    return state

  def _belongs_in(self, problem: PuzzleProblem, split: str) -> bool:
    """Returns whether a problem is in `split`, and its trace leaks no more held-out problem.

    A training trace may pass through no validation or test start, and a validation trace through no
    test start.
    """
    if problem.split != split:
      return False
    barred = {"train": ("validation", "test"), "validation": ("test",), "test": ()}[split]
    return not any(self.split_of(state, problem.size) in barred for state in problem.states[1:-1])

  def _may_train_on(self, state: Any, size: Size, held_out: Collection[str]) -> bool:
    """Returns whether a random walk may show a state.

    A state beyond the search's depth has no known split, and a deeper search could make it a test.
    """
    if held_out and self.identity(state, size) in held_out:
      return False
    if self.call("split_key", state) is None and self.solve(state).ending is Ending.TOO_DEEP:
      return False
    return self.split_of(state, size) == "train"

  def _split_anchor_distance(self, size: Size) -> int:
    """Returns how many moves before the goal a plan passes the state that decides its split.

    Plans merge as they near the goal, so this is the least distance at which a survey of plans
    still passes through many different states. The result is cached.
    """
    if size not in self._split_anchor_distances:
      rng = np.random.default_rng(0)
      starts = {self._sample_start(rng, size) for _ in range(_SURVEYED_STARTS)} - {None}
      traces = [self._states_along(x, plan) for x in starts if (plan := self.solve(x).plan)]
      counts = [
        len({states[-1 - distance] for states in traces if len(states) > distance})
        for distance in range(max(map(len, traces), default=1))
      ]
      enough = min(_MANY_STATES, max(counts))
      self._split_anchor_distances[size] = next(
        n for n, count in enumerate(counts) if count >= enough
      )
    return self._split_anchor_distances[size]

  def _is_short_enough(self, plan: Sequence[str]) -> bool:
    return len(plan) <= self.game.max_actions

  def _longest_walk(self, size: Any) -> int:
    return self.game.max_actions

  # Judging a plan, after the model is done

  def replay(self, problem: Problem, plan: Sequence[str]) -> Replay:
    """Plays a plan, and asks the solver how far the goal is after each move."""
    playout = self._play(problem, plan)
    distances = tuple(None if state is None else self.distance(state) for state in playout.states)
    return Replay(playout.legal, distances, playout.reached, playout.shortest)

  def score(self, problem: Problem, outcome: Outcome) -> dict[str, float]:
    _, legal, reached, shortest = self._play(problem, outcome.plan or ())
    illegal = {"illegal": float(not all(legal))}
    if problem.answer == NO_PATH and not reached:
      return dict.fromkeys(("correct", "no_path_found"), float(outcome.answer == NO_PATH)) | illegal
    if outcome.answer in (None, NO_PATH):  # A plan that was cut off is wrong wherever it led.
      reached = shortest = False
    correct = shortest if self.must_be_shortest else reached
    found = {"correct": correct, "reached": reached, "shortest": shortest}
    return {name: float(value) for name, value in found.items()} | illegal

  def progress_reward(self, problem: Problem, outcome: Outcome, episode: Episode) -> float:
    """Returns the mean of VPRL's rewards for the moves that the model sampled.

    A move earns 1 if it gets closer to the goal, 0 if it is merely legal, and -5 if it is illegal
    or follows the goal. An ending counts as one more move. Taking the mean makes a detour earn
    less.
    """
    plan, rewards = outcome.plan or (), []
    played = self.replay(problem, plan)
    steps = zip(played.legal, itertools.pairwise(played.distances), strict=True)
    for is_legal, (before, after) in steps:
      if not is_legal:
        rewards.append(_ILLEGAL)
      elif after is not None and (before is None or after < before):
        rewards.append(_CLOSER)
      else:
        rewards.append(_LEGAL)
    if played.reached:
      rewards += [_ILLEGAL] * (len(plan) - len(rewards))
    given = (x.text for x in episode.trace if isinstance(x, Text) and not x.generated)
    rewards = rewards[sum(text in self.wording.actions.values() for text in given) :]
    if outcome.answer is not None:
      is_true = played.distances[0] is None if outcome.answer == NO_PATH else played.reached
      rewards.append(_CLOSER if is_true else _ILLEGAL)
    return statistics.fmean(rewards or [_ILLEGAL])

  def find_fault(
    self, problem: Problem, outcome: Outcome, agents: Sequence[Sequence[Cell]] | None
  ) -> str | None:
    if outcome.answer == NO_PATH:
      has_path = problem.answer != NO_PATH
      return "the model says that there is no path, but there is one" if has_path else None
    plan = outcome.plan or []
    _, legal, reached, shortest = self._play(problem, plan)
    if not all(legal):
      return f"move {legal.index(False) + 1} of the plan, {plan[legal.index(False)]}, is illegal"
    if not reached:
      return "the plan does not reach the goal"
    if self.must_be_shortest and not shortest:
      return f"the plan has {len(plan)} moves, but a shortest one has {len(problem.executed)}"
    return None

  def expected_frames(
    self, problem: Problem, sampled: Episode, method: Reasoning
  ) -> Reference | None:
    """Returns the frames that the model's own moves lead to, or None if no frame can be judged.

    The solver's frames are not used, because the model's plan may differ and be just as good.
    """
    assert isinstance(problem, PuzzleProblem)
    trace = sampled.trace
    drawn = [at for at, x in enumerate(trace) if isinstance(x, Image) and x.codes is not None]
    if problem.art == "given" or not drawn:
      return None
    thinks = method.style == "search"
    thoughts = len(problem.thoughts) if thinks else 0
    states, frames, moves = [problem.states[0]], [problem.frames[0]], list[str]()
    for part in trace[: drawn[-1] + 1]:
      if isinstance(part, Text):
        moves += self.moves_in(part.text)
      elif moves:
        states += self._states_along(states[-1], moves)[1:]
        if thinks:
          frames.append(self.frame_after_thoughts(states, problem.art))
        else:
          frames.append(self.render(states[-1], problem.art))
        moves = []
      elif len(states) == 1 and len(frames) <= thoughts:
        frames.append(self.thought_frame(states[0], len(frames) - 1, problem.art))
      else:
        break
    return Reference(range(1, len(frames)), frames)

  def baseline_plan(self, problem: PuzzleProblem) -> list[str]:
    """Returns the baseline's plan: random legal moves, up to as many as a model may make."""
    rng = np.random.default_rng(list(problem.key.encode()))
    state, plan = problem.states[0], list[str]()
    while len(plan) < 2 * self.game.max_actions and (legal := self.legal_actions(state)):
      plan.append(grid.pick(rng, legal))
      state = self.step(state, plan[-1])
    return plan

  def score_baseline(self, problem: PuzzleProblem) -> dict[str, float]:
    """Returns the scores of the baseline's plan."""
    plan = self.baseline_plan(problem)
    return self.score(problem, Outcome(as_answer(plan), plan))

  def summarize(
    self, problems: Sequence[Any], scores: Sequence[Mapping[str, float]]
  ) -> dict[str, Any]:
    name, lengths = self.baseline, [self.distance(problem.states[0]) for problem in problems]
    theirs, by_length = list(map(self.score_baseline, problems)), {}
    for length in sorted(set(filter(None, lengths))):
      chosen = [index for index, each in enumerate(lengths) if each == length]
      by_length[str(length)] = {
        "count": len(chosen),
        **self.mean_scores([scores[index] for index in chosen]),
        name: self.mean_scores([theirs[index] for index in chosen])["shortest"],
      }
    return {
      "must_be_shortest": self.must_be_shortest,
      "solvable": sum(length is not None for length in lengths),
      name: self.mean_scores(theirs),
      "by_length": by_length,
    }

  @property
  def scoring_rule(self) -> str:
    if self.must_be_shortest:
      return "Only a shortest path is right."
    return "Any plan that reaches the goal is right."

  def describe_metrics(self, metrics: Mapping[str, Any]) -> list[str]:
    def rate(rates: Mapping[str, Any], name: str) -> str:
      low, high = rates[f"{name}_interval"]
      return f"{rates[name]:.1%} ({low:.1%} to {high:.1%})"

    def both(rates: Mapping[str, Any]) -> str:
      return f"reached {rate(rates, 'reached')}, shortest {rate(rates, 'shortest')}."

    lines = []
    if metrics["solvable"]:
      detours = f", {metrics['detours']} need a detour" if "detours" in metrics else ""
      lines.append(f"Of the {metrics['solvable']} with a path{detours}: {both(metrics)}")
      lines.append(f"{BASELINES[self.baseline]}: {both(metrics[self.baseline])}")
    if metrics["no_path_found"] is not None:
      without, found = metrics["count"] - metrics["solvable"], rate(metrics, "no_path_found")
      lines.append(f"Of the {without} with no path, it says so for {found}.")
    return [*lines, f"Plans with an illegal move: {rate(metrics, 'illegal')}."]

  def _play(self, problem: Problem, plan: Sequence[str]) -> _Playout:
    """Plays a plan from the first state, until the plan ends, reaches a goal or is fatal."""
    assert isinstance(problem, PuzzleProblem)
    states, legal = [problem.states[0]], list[bool]()
    for action in plan:
      if self.call("is_goal", states[-1]):
        break
      after = self.step(states[-1], action)
      legal.append(after != states[-1])
      if not legal[-1] and self.is_fatal(after, action):
        return _Playout([*states, None], tuple(legal), reached=False, shortest=False)
      states.append(after)
    reached, best = bool(self.call("is_goal", states[-1])), self.distance(states[0])
    shortest = reached and (best is None or len(plan) <= best)
    return _Playout(states, tuple(legal), reached, shortest)
