"""The Sudoku task. The answer is not written: it is the 81 digits of the model's last frame."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.environments.game import Game, GameTask, Variety
from mvot_jax.environments.plan_task import PlanTask
from mvot_jax.environments.reader import reading
from mvot_jax.environments.sudoku import rules
from mvot_jax.environments.sudoku.art import KINDS, read_frame, render, tile
from mvot_jax.environments.sudoku.rules import GUESS, MARK, SIZE, Digits, Marks
from mvot_jax.episode import Cell, Episode, Frame, LazyFrames, Size, format_answer, last_image
from mvot_jax.errors import UnfamiliarPictureError
from mvot_jax.io import fields, files
from mvot_jax.splits import split_of_key
from mvot_jax.task import Defaults, GridImage, Outcome, Problem, Reasoning, Wording

_STUCK = "Stuck. "  # The caption of a frame that is the same as the one before.
_WITHHELD = (0, 1, 2, 3)  # A training puzzle lacks one of these numbers of the clues that it needs.
_SURVEYED = 50
_FLAGS = {
  "steps": 10_000,
  "save_every": 1000,
  "change_weight": 3.0,
  "embedding_rate": 1e-3,  # Most kinds of cell are rare, and their first embeddings are good.
  "number_steps": False,
  "window": SIZE - 1,
  "boxes": True,
  # A puzzle takes long to generate, so each teaches many of its steps.
  "batch_size": 3,
  "branches": 4,
  "validation_rows": 64,
}


class Sudoku(Game):
  name = "sudoku"
  instruction = "Fill in the Sudoku."
  actions = {MARK: "Mark.", GUESS: "Guess."}  # noqa: RUF012
  sizes = (SIZE,)
  max_actions = 100

  def render(self, state: Marks) -> Frame:
    return render(state)


class SudokuTask(GameTask, PlanTask):
  """Sudoku by pencil marks. Any grid that keeps the clues and the rules is right."""

  kind = "solve"
  is_built_in = True
  unanswered = "the model could not fill every cell, perhaps after a wrong guess"
  reads_own_art = False  # A printed digit is near enough to some pencil marks to pass for them.
  defaults = Defaults(
    context="recent",
    draw="parallel",
    broad_share=0.0,
    flags=_FLAGS,
  )

  def __init__(self) -> None:
    super().__init__(Sudoku())
    self.has_fixed_sizes = True

  # Words

  def ending_text(self, steps_taken: int, answer: str) -> str:
    return format_answer("the last picture")

  def stock_texts(self) -> list[str]:
    return [*super().stock_texts(), _STUCK]

  def check_method(self, method: Reasoning) -> None:
    if method.name != "mvot":
      raise ValueError("a Sudoku's answer is the last frame that is drawn, so use --method=mvot")

  def parse(self, episode: Episode) -> Outcome:
    last = last_image(episode.parts)
    if episode.answer is None or last is None:
      return Outcome(None)
    return Outcome(rules.spell(read_frame(last.pixels)))

  def outcome_of(self, answer: str | None) -> Outcome:
    return Outcome(answer)

  def _read_wording(self, game: Game) -> Wording:
    wording = super()._read_wording(game)
    return Wording(
      instruction=wording.instruction, actions=wording.actions, ending="", before_picture=""
    )

  # Problems

  def problem(self, clues: Digits, solution: Digits | None = None, id: str = "") -> Problem:
    """Returns the problem of some clues, with the true trace that leads to a solution."""
    if solution is None and (solution := next(rules.solutions(clues), None)) is None:
      raise ValueError("the Sudoku has no solution")
    steps = list(rules.true_steps(clues, solution))
    names = tuple(name for name, _ in steps)
    return Problem(
      id=id,
      definition=self,
      key=rules.spell(clues),
      actions=(),
      answer=rules.spell(solution),
      frames=LazyFrames(render, [rules.first_marks(clues), *(marks for _, marks in steps)]),
      captions=(*(_STUCK if name == GUESS else "" for name in names), ""),
      size=SIZE,
      layout={"size": SIZE, "clues": rules.spell(clues)},
      step_words=names,
    )

  def from_record(self, record: Mapping[str, Any]) -> Problem:
    with files.record_errors_at("layout"):
      clues = rules.read_digits(fields.get(fields.get(record, "layout", dict), "clues", str))
    solution = rules.read_digits(fields.get(record, "answer", str))
    if not rules.is_solution(solution, clues):
      raise ValueError("the answer is no solution of the clues")
    return self.problem(clues, solution, str(fields.get(record, "id")))

  def generate_problem(
    self, rng: np.random.Generator, size: Size, variety: Variety, split: str = ""
  ) -> Problem | None:
    """Generates a puzzle, or returns None if it has a second solution, or is not in a `split`."""
    clues, solution = rules.random_puzzle(rng, withheld=int(rng.integers(2)))
    if split and split_of_key(rules.spell(clues)) != split:
      return None
    has_another = next(itertools.islice(rules.solutions(clues), 1, None), None) is not None
    return None if has_another else self.problem(clues, solution)

  def generate_for_training(
    self, rng: np.random.Generator, size: Size, variety: Variety, held_out: Collection[str]
  ) -> Problem:
    """Generates a puzzle that may have several solutions, since those teach the most guesses."""
    while True:
      problem = self.problem(*rules.random_puzzle(rng, int(rng.choice(_WITHHELD))))
      if problem.split == "train" and problem.key not in held_out:
        return problem

  def generate_distinct(
    self, rng: np.random.Generator, split: str, weights: Mapping[Size, float], variety: Variety
  ) -> Iterator[Problem]:
    """Yields puzzles with one solution. There are too many for any to come twice."""
    while True:
      if problem := self.generate_problem(rng, SIZE, variety, split):
        yield problem

  def describe_problems(self, problems: Sequence[Problem]) -> str:
    clues = [rules.CELLS - problem.key.count("0") for problem in problems]
    guessed = sum(GUESS in problem.executed for problem in problems)
    return f"{len(problems)} puzzles of {min(clues)} to {max(clues)} clues, {guessed} with a guess"

  def problems_to_survey(self, most: int) -> int:
    return min(most, _SURVEYED)

  def listed_cells(self, art: str) -> Iterator[Frame]:
    return map(tile, KINDS)

  def tile_examples(
    self, sampled: Sequence[Problem], stored: Sequence[Problem], validation: Sequence[Problem]
  ) -> Iterator[GridImage]:
    """Returns every kind of cell, whatever the problems."""
    return ((cell, 1) for cell in self.listed_cells("drawn"))

  # Scoring

  def score(self, problem: Problem, outcome: Outcome) -> dict[str, float]:
    return {"correct": float(self.find_fault(problem, outcome, None) is None)}

  def mean_scores(self, scores: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    return {}

  def summarize(
    self, problems: Sequence[Problem], scores: Sequence[Mapping[str, float]]
  ) -> dict[str, Any]:
    puzzles = ((rules.read_digits(x.key), rules.read_digits(x.answer)) for x in problems)
    guesses = [GUESS in dict(rules.true_steps(*puzzle)) for puzzle in puzzles]
    right = sum(each["correct"] for each, needed in zip(scores, guesses, strict=True) if needed)
    return {"need_a_guess": sum(guesses), "right_with_a_guess": int(right)}

  def describe_metrics(self, metrics: Mapping[str, Any]) -> list[str]:
    needed, right = metrics["need_a_guess"], metrics["right_with_a_guess"]
    return [
      f"The rule that it is taught solves {metrics['count'] - needed} with no guess. "
      f"Of the other {needed}, the model got {right} right."
    ]

  def expected_frames(self, problem: Problem, sampled: Episode, method: Reasoning) -> None:
    """Returns None, since a pencil mark is too small for frames to be judged by their pixels."""

  def find_fault(
    self, problem: Problem, outcome: Outcome, agents: Sequence[Sequence[Cell]] | None
  ) -> str | None:
    if outcome.answer is None or not re.fullmatch("[1-9]{81}", outcome.answer):
      return "the last frame has cells that are not filled"
    digits = np.array(list(map(int, outcome.answer)))
    if not rules.is_solution(digits, rules.read_digits(problem.key)):
      return "the last frame breaks a rule of Sudoku, perhaps after a wrong guess"
    return None

  # Reading an image

  def read_problem(
    self, image: Frame, actions: Sequence[str], sizes: Sequence[int], art: str
  ) -> Problem:
    return self.problem(rules.read_digits(rules.spell(read_frame(image))))

  def read_foreign(self, image: Frame, start: str) -> Iterator[Frame]:
    ours = render(rules.first_marks(read_frame(image)))
    if not np.array_equal(image, ours):
      clues = reading.read_sudoku(image)
      if cell := rules.first_conflict(clues):
        raise UnfamiliarPictureError(
          f"the reader sees a digit twice in the row, column or box of the cell {list(cell)}"
        )
      ours = render(rules.first_marks(clues))
    yield ours


TASK = SudokuTask()
