"""Sudoku's rules against a slow version, and the shipped solver."""

import itertools

import numpy as np
import pytest

import mvot_jax
from mvot_jax.environments.sudoku import art, rules
from mvot_jax.environments.sudoku.task import TASK
from mvot_jax.task import Outcome

CELLS = list(itertools.product(range(9), repeat=2))


def units_of(row, column):
  return [
    [(r, c) for r, c in CELLS if (r, c) != (row, column) and is_in(r, c)]
    for is_in in (
      lambda r, c: r == row,
      lambda r, c: c == column,
      lambda r, c: (r // 3, c // 3) == (row // 3, column // 3),
    )
  ]


def slow_mark(marks):
  digits = {cell: set(np.flatnonzero(x)) for cell, x in zip(CELLS, marks, strict=True)}
  after = np.zeros_like(marks)
  for index, cell in enumerate(CELLS):
    units, own = units_of(*cell), digits[cell]
    only_here = {d for d in own for unit in units if not any(d in digits[x] for x in unit)}
    taken = {min(digits[x]) for unit in units for x in unit if len(digits[x]) == 1}
    after[index, list(only_here or own - taken)] = True
  return after


@pytest.mark.parametrize("seed", range(3))
def test_each_step_is_the_slow_rules_and_keeps_the_solution(seed):
  clues, solution = rules.random_puzzle(np.random.default_rng(seed), withheld=2)
  before = rules.first_marks(clues)
  for name, marks in rules.true_steps(clues, solution):
    if name == "mark":
      np.testing.assert_array_equal(marks, slow_mark(before))
    else:
      assert (marks != before).any(axis=1).sum() == 1 and (slow_mark(before) == before).all()
    assert marks[np.arange(81), solution - 1].all()
    before = marks
  np.testing.assert_array_equal(art.read_frame(art.render(before)), solution)


def test_the_search_finds_every_solution_and_no_other():
  solution = rules.random_puzzle(np.random.default_rng(0), 0)[1]
  found = list(rules.solutions(solution * (solution > 2)))  # The ones and the twos may swap.
  swapped = np.where(solution > 2, solution, 3 - solution)
  assert {rules.spell(solution), rules.spell(swapped)} <= set(map(rules.spell, found))
  assert all(rules.is_solution(x, solution * (solution > 2)) for x in found)
  with pytest.raises(ValueError, match="no solution"):
    TASK.problem(rules.read_digits("12345678." + "." * 8 + "9" + "." * 63))
  with pytest.raises(ValueError, match=r"a digit is twice .* cell \[0, 0\]"):
    rules.read_digits("11" + "0" * 79)


def test_only_a_grid_that_keeps_the_clues_and_the_rules_is_right():
  first, second = mvot_jax.draw_problems("sudoku", 2)
  swapped = first.answer[1::-1] + first.answer[2:]
  answers = [first.answer, second.answer, swapped, "0" + first.answer[1:], None]
  assert [TASK.score(first, Outcome(x))["correct"] for x in answers] == [1, 0, 0, 0, 0]


def test_the_shipped_solver_is_scored_on_a_stored_dataset(mvot, mvot_error, server, tmp_path):
  mvot("generate", task="sudoku", count=20, out=tmp_path / "data")
  printed = mvot("evaluate", model="sudoku-solver", data=tmp_path / "data", out=tmp_path)
  assert "2 problems: accuracy 100.0%" in printed
  problem = mvot_jax.read_problems(tmp_path / "data")[0]
  assert f'"predicted": "{problem.answer}"' in (tmp_path / "predictions.jsonl").read_text()
  unreached = {"model": "none", "base_url": server.url, "out": tmp_path / "hosted"}
  assert "needs a planning task" in mvot_error("hosted", data=tmp_path / "data", **unreached)
  assert "use --method=mvot" in mvot_error("train", task="sudoku", method="cot", out=tmp_path / "x")
