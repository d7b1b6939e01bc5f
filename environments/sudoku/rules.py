"""Sudoku by pencil marks: the digits that each cell may still take. One mark is a filled cell."""

import functools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int

SIZE, CELLS = 9, 81
MARK, GUESS = "mark", "guess"
Digits = Int[np.ndarray, " 81"]  # Row by row, with 0 for an empty cell.
Marks = Bool[np.ndarray, "81 9"]

_ROWS = np.arange(CELLS).reshape(SIZE, SIZE)
_BOXES = _ROWS.reshape(3, 3, 3, 3).swapaxes(1, 2).reshape(SIZE, SIZE)
_UNITS = np.concatenate([_ROWS, _ROWS.T, _BOXES])  # The cells of each row, column and box.
_UNITS_OF_CELL = np.argsort(_UNITS.ravel(), stable=True).reshape(CELLS, 3) // SIZE
_MOST_BRANCHES = 20_000  # The hardest published puzzles take a few thousand.
_SEED_GRIDS = 64
_FIRST_CLUES = 17, 30


def read_digits(text: object) -> Digits:
  """Parses 81 digits, with 0 or a dot for an empty cell, and refuses a digit twice in a unit."""
  characters = "".join(str(text).split()).replace(".", "0")
  if len(characters) != CELLS or set(characters) - set("0123456789"):
    raise ValueError(f"a Sudoku is 81 digits, with 0 for an empty cell; got {text!r:.100}")
  digits = np.array(list(map(int, characters)))
  if cell := first_conflict(digits):
    raise ValueError(f"a digit is twice in the row, the column or the box of the cell {list(cell)}")
  return digits


def first_conflict(digits: Digits) -> tuple[int, int] | None:
  """Returns the first cell whose digit is twice in one of its units, or None if there is none."""
  filled = digits[:, None] == np.arange(1, 10)
  is_twice = (filled[_UNITS].sum(axis=1) > 1)[_UNITS_OF_CELL].any(axis=1)
  cells = np.flatnonzero((filled & is_twice).any(axis=1))
  return divmod(int(cells[0]), SIZE) if cells.size else None


def spell(digits: Digits) -> str:
  """Undoes `read_digits`."""
  return "".join(map(str, digits))


def is_solution(digits: Digits, clues: Digits) -> bool:
  """Returns whether a grid keeps the clues, and has each digit once in each unit."""
  keeps_clues = ((clues == 0) | (clues == digits)).all()
  return bool(keeps_clues and (np.sort(digits[_UNITS]) == np.arange(1, 10)).all())


def first_marks(clues: Digits) -> Marks:
  """Returns the marks before any step, when an empty cell may take any digit."""
  return (clues[:, None] == np.arange(1, 10)) | (clues[:, None] == 0)


def filled_digits(marks: Marks) -> Digits:
  """Returns the digits of the cells that have only one mark."""
  return (marks.sum(axis=1) == 1) * (marks.argmax(axis=1) + 1)


def mark(marks: Marks) -> Marks:
  """Returns the marks after one step, which each cell takes by its row, column and box alone.

  A cell that is a digit's last place in a unit takes that digit. Any other loses the digits that
  are filled in its units.
  """
  is_filled = marks.sum(axis=1, keepdims=True) == 1
  last_place = marks & (marks[_UNITS].sum(axis=1) == 1)[_UNITS_OF_CELL].any(axis=1)
  is_taken = (marks & is_filled)[_UNITS].any(axis=1)[_UNITS_OF_CELL].any(axis=1)
  return np.where(
    last_place.any(axis=1, keepdims=True), last_place, marks & (is_filled | ~is_taken)
  )


def true_steps(clues: Digits, solution: Digits) -> Iterator[tuple[str, Marks]]:
  """Yields each step's name and marks. After a step that changes nothing, one cell is guessed.

  That cell is the first with the fewest marks, and a true trace takes its digit from the solution.
  """
  marks = first_marks(clues)
  while marks.sum() > CELLS:
    before, marks = marks, mark(marks)
    yield MARK, marks
    if np.array_equal(before, marks):
      cell = _surest_cell(marks)
      marks = _with_digit(marks, cell, solution[cell])
      yield GUESS, marks


def solutions(clues: Digits, rng: np.random.Generator | None = None) -> Iterator[Digits]:
  """Yields every solution, by a search that backtracks. With `rng`, it branches at random."""
  stack = [first_marks(clues)]
  for _ in range(_MOST_BRANCHES):
    if not stack:
      return
    marks = _mark_until_stuck(stack.pop())
    if not marks.any(axis=1).all() or first_conflict(filled_digits(marks)):
      continue
    if marks.sum() == CELLS:
      yield filled_digits(marks)
      continue
    cell = _surest_cell(marks)
    options = np.flatnonzero(marks[cell]) + 1
    options = rng.permutation(options) if rng else options
    stack += [_with_digit(marks, cell, digit) for digit in options.tolist()]
  raise ValueError(f"the search for the Sudoku's solution gave up after {_MOST_BRANCHES:,} guesses")


def random_puzzle(rng: np.random.Generator, withheld: int) -> tuple[Digits, Digits]:
  """Returns clues and a solution. A clue is added wherever marking gets stuck.

  The last `withheld` of those are left out, so that it takes guesses, and may have other solutions.
  """
  solution = _random_solution(rng)
  clues = solution * (rng.permutation(CELLS) < rng.integers(*_FIRST_CLUES))
  marks, added = _mark_until_stuck(first_marks(clues)), []
  while marks.sum() > CELLS:
    added.append(rng.choice(np.flatnonzero(marks.sum(axis=1) > 1)))
    marks = _mark_until_stuck(_with_digit(marks, added[-1], solution[added[-1]]))
  given = added[: max(0, len(added) - withheld)]
  clues[given] = solution[given]
  return clues, solution


def _random_solution(rng: np.random.Generator) -> Digits:
  """Returns one of a few searched grids, with its digits, rows and columns shuffled."""

  def lines() -> np.ndarray:
    return np.concatenate([3 * band + rng.permutation(3) for band in rng.permutation(3)])

  grid = _seed_grid(int(rng.integers(_SEED_GRIDS))).reshape(SIZE, SIZE)[np.ix_(lines(), lines())]
  return (rng.permutation(SIZE) + 1)[grid.ravel() - 1]


@functools.cache
def _seed_grid(seed: int) -> Digits:
  return next(solutions(np.zeros(CELLS, int), np.random.default_rng(seed)))


def _mark_until_stuck(marks: Marks) -> Marks:
  while not np.array_equal(after := mark(marks), marks):
    marks = after
  return marks


def _surest_cell(marks: Marks) -> int:
  counts = marks.sum(axis=1)
  return int(np.where(counts > 1, counts, SIZE + 1).argmin())


def _with_digit(marks: Marks, cell: int, digit: int) -> Marks:
  after = marks.copy()
  after[cell] = np.arange(1, 10) == digit
  return after
