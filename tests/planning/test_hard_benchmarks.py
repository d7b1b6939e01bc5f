"""Maze-Hard and DiffThinker: small copies in their layouts, and the real ones if at hand."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mvot_jax
from mvot_jax.task import Outcome

# Of the two shortest paths, the rule of ties takes the one that goes down first.
INPUT, LABEL = [3, 2, 2, 2, 1, 2, 2, 2, 4], [3, 2, 2, 5, 1, 2, 5, 5, 4]
OTHER_LABEL = [3, 5, 5, 2, 1, 5, 2, 2, 4]


def write_maze_hard(folder, labels):
  folder.mkdir(parents=True, exist_ok=True)
  np.save(folder / "all__inputs.npy", np.array([INPUT] * len(labels), np.uint8))
  np.save(folder / "all__labels.npy", np.array(labels, np.uint8))
  (folder / "dataset.json").write_text('{"seq_len": 9}')


def write_problem(folder, text, below=""):
  (folder / below).mkdir(parents=True)
  (folder / below / "2_1_001.txt").write_text(text.replace("\n", "\r\n"), "utf-8-sig")
  for name in ("2_1_001.png", "2_1_001_solution.png"):
    Image.new("RGB", (8, 8)).save(folder / name)


def scores(problem, moves):
  plan = [{"U": "up", "D": "down", "L": "left", "R": "right"}[move] for move in moves]
  return problem.definition.score(problem, Outcome(", ".join(plan), plan, "planned"))


def test_maze_hard_counts_only_the_labelled_path(mvot, mvot_error, tmp_path):
  write_maze_hard(tmp_path / "hard/test", [LABEL, OTHER_LABEL])
  write_maze_hard(tmp_path / "hard/train", [LABEL])
  assert len(mvot_jax.read_problems(tmp_path / "hard/test")) == 2
  mvot("evaluate", model="grid-planner", data=tmp_path / "hard", out=tmp_path / "out")
  metrics = json.loads((tmp_path / "out/metrics.json").read_text())
  assert (metrics["exact"], metrics["accuracy"], metrics["shortest"]) == (0.5, 0.5, 1.0)
  assert "is a test set" in mvot_error("train", data=tmp_path / "hard", out=tmp_path / "run")


def test_a_broken_copy_of_maze_hard_is_refused(tmp_path):
  write_maze_hard(tmp_path, [LABEL, INPUT])
  with pytest.raises(ValueError, match="maze 1: the label is no shortest path"):
    mvot_jax.read_problems(tmp_path)
  np.save(tmp_path / "all__labels.npy", np.array([{}], object))
  with pytest.raises(ValueError, match="no array of numbers"):
    mvot_jax.read_problems(tmp_path)


def test_diffthinkers_maze_must_end_on_the_goal_and_cross_no_wall(tmp_path):
  write_problem(tmp_path / "Maze/2_test", "2\n0 0\n1 0\n7 9\n7 10\n")
  (maze,) = mvot_jax.read_problems(tmp_path)
  assert (maze.answer, maze.art, maze.frames[0].shape) == ("right, down, left", "given", (8, 8, 3))
  plans = ["RDL", "RLRDL", "DRDL", "RDLR", "RD"]
  assert [scores(maze, plan)["correct"] for plan in plans] == [1, 1, 0, 0, 0]


def test_diffthinkers_lake_is_scored_with_its_limit_and_without(tmp_path):
  table = "| | Col 1 | Col 2 |\n| Row 1 | @ | _ |\n| Row 2 | # | * |"
  write_problem(tmp_path / "FrozenLake/2_test", table, "table")
  write_problem(tmp_path / "Sudoku/0_test", "0" * 81)
  (lake,) = mvot_jax.read_problems(tmp_path, task="frozenlake-plan")
  found = [scores(lake, plan) for plan in ("RL" * 49 + "RD", "RL" * 50 + "RD", "DR")]
  assert [(x["correct"], x["reached"]) for x in found] == [(1, 1), (0, 1), (0, 0)]
  (tmp_path / "Sudoku/0_test/2_1_002.txt").write_text("0" * 81)
  with pytest.raises(FileNotFoundError, match=r"2_1_002\.png: no such picture"):
    mvot_jax.read_problems(tmp_path, task="sudoku")


@pytest.mark.slow
@pytest.mark.parametrize(
  ("model", "data"),
  [
    ("maze-planner", "Maze/8_test"),
    ("frozenlake-planner", "FrozenLake/16_test"),
    ("sudoku-solver", "Sudoku/35_test"),
  ],
)
def test_a_shipped_model_solves_diffthinkers_first_picture(model, data):
  if not (path := Path(__file__).parents[3] / "shared/benchmarks/diffthinker" / data).exists():
    pytest.skip("the public benchmarks are not here")
  problem = mvot_jax.read_problems(path)[0]
  trace = mvot_jax.load(model).solve(problem)
  assert trace.answer == problem.answer and trace.as_read is not None
