"""Sokoban as a `Puzzle`. Any plan of at most 120 moves that solves a level is right."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.art import CELL_PIXELS
from mvot_jax.environments.game import Variety
from mvot_jax.environments.plan_task import BASELINES, NO_PATH, UNFINISHED, as_answer
from mvot_jax.environments.puzzle import Ending, Puzzle, SearchLimitError
from mvot_jax.environments.puzzle_task import PLANNER_FLAGS, PuzzleProblem, PuzzleTask
from mvot_jax.environments.sokoban import art, generator, solver
from mvot_jax.environments.sokoban.rules import MAX_MOVES, SIZE, Kind, Level
from mvot_jax.episode import Cell, Episode, Frame, Size, Text
from mvot_jax.io import fields
from mvot_jax.task import Defaults, GridImage, Outcome, Problem

_BUMP_SHARE = 0.3  # In training, the chance of a blocked move where there is one to make.
_SURVEYED = 50
_FLAGS = PLANNER_FLAGS | {
  "steps": 6000,
  "width": 128,
  "layers": 4,
  "window": 2,
  "centred": True,
  "ending_share": 0.05,
  "batch_size": 4,
  "branches": 4,
}


class Sokoban(Puzzle):
  name = "sokoban-plan"
  instruction = "Push every crate onto a target."
  actions = grid.MOVE_SENTENCES
  sizes = (SIZE,)
  max_actions = MAX_MOVES

  def sample(self, rng: np.random.Generator, size: int) -> Level:
    return generator.random_level(rng)

  def step(self, state: Level, action: str) -> Level:
    return state.after(action)

  def is_goal(self, state: Level) -> bool:
    return state.is_solved

  def render(self, state: Level) -> Frame:
    return art.render(state)

  def solve(self, state: Level) -> Sequence[str] | None:
    ending, plan = solver.solve(state)
    if ending in (Ending.TOO_DEEP, Ending.TOO_MANY_STATES):
      raise SearchLimitError(ending)
    return plan

  def split_key(self, state: Level) -> str:
    return state.map_key()

  def agent(self, state: Level) -> Cell:
    return divmod(state.keeper.bit_length() - 1, state.size)

  def to_json(self, state: Level) -> dict[str, Any]:
    return {"rows": state.rows()}

  def from_json(self, record: Mapping[str, Any]) -> Level:
    return Level.from_rows([str(row) for row in fields.get(record, "rows", list)])


class SokobanTask(PuzzleTask):
  """Sokoban. Its solver may give up, and its plans need not be the shortest."""

  is_built_in = True
  scoring_rule = f"Any plan that solves the level within {MAX_MOVES} moves is right."
  rules = (
    "Up, down, left and right are directions in the picture, and a move is one cell. The blue "
    "keeper pushes one crate at a time, and never pulls. The red cells are targets, a crate on a "
    "target is green, and the dark cells are walls."
  )
  unanswered = "the model's likeliest moves did not solve the level; try --search=5000"
  defaults = Defaults(context="recent", draw="parallel", broad_share=0.0, flags=_FLAGS)

  def __init__(self) -> None:
    super().__init__(Sokoban())
    self.has_fixed_sizes = True

  def max_steps(self, episode: Episode) -> int:
    return self.max_actions

  def true_episode(self, problem: Problem) -> Episode:
    """Returns the true trace, in which a blocked move is given: only its frame is taught."""
    assert isinstance(problem, PuzzleProblem)
    true, states = super().true_episode(problem), problem.states
    trace = list(true.trace)
    for step, words in enumerate(self.step_texts(problem.executed)):
      if states[step] == states[step + 1]:
        trace[2 * step] = Text(words)
    return true.with_trace(trace)

  # Problems

  def identity(self, state: Level, size: Size) -> str:
    """Returns the map, so that all levels with the same walls and targets count as one problem."""
    return state.map_key()

  def problem(self, state: Level, size: Size, id: str = "") -> PuzzleProblem:
    """Returns a level's problem. If the solver gives up, it has no true trace to train on."""
    ending, plan = self.solve(state)
    answer = as_answer(plan) if ending in (Ending.SOLVED, Ending.NO_PATH) else UNFINISHED
    return self._problem(state, size, plan or (), answer, id)

  def generate_for_training(
    self, rng: np.random.Generator, size: Size, variety: Variety, held_out: Collection[str]
  ) -> Problem:
    """Generates a problem whose trace also bumps into things, as a search will."""
    solved = super().generate_for_training(rng, size, variety, held_out)
    assert isinstance(solved, PuzzleProblem)
    moves = list[str]()
    for state, move in zip(solved.states, solved.executed, strict=False):
      blocked = [each for each in grid.MOVES if state.after(each) == state]
      if blocked and rng.random() < _BUMP_SHARE:
        moves.append(grid.pick(rng, blocked))
      moves.append(move)
    if len(moves) > self.max_actions:
      return solved
    return self._problem(solved.states[0], size, moves, solved.answer)

  def _sample_start(self, rng: np.random.Generator, size: Size) -> Level | None:
    level = self.game.sample(rng, size)
    return level if self.solve(level).plan else None

  def _belongs_in(self, problem: PuzzleProblem, split: str) -> bool:
    return problem.split == split  # No move changes the map.

  def problems_to_survey(self, most: int) -> int:
    return min(most, _SURVEYED)

  def listed_cells(self, art_name: str) -> Iterator[Frame]:
    return map(art.tile, Kind)

  def tile_examples(
    self, sampled: Sequence[Problem], stored: Sequence[Problem], validation: Sequence[Problem]
  ) -> Iterator[GridImage]:
    """Returns every kind of cell, whatever the problems."""
    return ((cell, 1) for cell in self.listed_cells("drawn"))

  # Scoring

  def score(self, problem: Problem, outcome: Outcome) -> dict[str, float]:
    scores = super().score(problem, outcome._replace(plan=(outcome.plan or [])[:MAX_MOVES]))
    return {name: value for name, value in scores.items() if name != "shortest"}

  def summarize(
    self, problems: Sequence[Any], scores: Sequence[Mapping[str, float]]
  ) -> dict[str, Any]:
    return {
      "solvable": sum(problem.answer != NO_PATH for problem in problems),
      "beyond_the_solver": sum(problem.answer == UNFINISHED for problem in problems),
      self.baseline: self.mean_scores(list(map(self.score_baseline, problems))),
    }

  def describe_metrics(self, metrics: Mapping[str, Any]) -> list[str]:
    lines = [self.scoring_rule]
    if beyond := metrics["beyond_the_solver"]:
      lines.append(f"Our solver found no such plan for {beyond:,} levels, which may have none.")
    if metrics["solvable"]:
      lines.append(f"{BASELINES[self.baseline]} solves {metrics[self.baseline]['reached']:.1%}.")
    return [*lines, f"Plans with a blocked move: {metrics['illegal']:.1%}."]

  # Reading an image

  def read_problem(
    self, image: Frame, actions: Sequence[str], sizes: Sequence[int], art_name: str
  ) -> Problem | None:
    level = self.read_state(image, sizes, art_name)
    return self.problem(level, level.size) if level else None

  def read_state(self, image: Frame, sizes: Sequence[int], art_name: str) -> Level | None:
    likely = min(max(len(image) // CELL_PIXELS, SIZE), grid.MAX_SIZE)
    return art.read_level(image, list(sizes or (likely, SIZE)))

  def shows_agent(self, tile: Frame) -> bool:
    return art.READER.read(tile, 1).get((0, 0)) in art.WITH_KEEPER


TASK = SokobanTask()
