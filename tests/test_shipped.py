import re
from pathlib import Path

import pytest

import mvot_jax
from mvot_jax.checkpoints.folders import find_folder
from mvot_jax.environments import game
from mvot_jax.environments.registry import resolve_task
from mvot_jax.experiments.jobs import parse
from mvot_jax.experiments.train import TrainJob

TASKS = ["frozenlake", "maze", "minibehavior"]


@pytest.mark.parametrize(("task", "fewer"), [("frozenlake", 5), ("maze", 5), ("minibehavior", 10)])
@pytest.mark.usefixtures("all_widths")
def test_a_shipped_model_draws_unseen_problems_in_few_passes(task, fewer):
  model = mvot_jax.load(f"{task}-small")
  problems = game.generate_split(resolve_task(task), "test", 40, seed=11)
  traces = [model.solve(problem) for problem in problems if len(problem.actions) < 9]
  answers = [problem.answer for problem in problems if len(problem.actions) < 9]
  assert len(traces) > 15 and [trace.answer for trace in traces] == answers
  codes = sum(step.codes.size for trace in traces for step in trace.steps)
  assert fewer * sum(trace.passes for trace in traces) < codes + 6 * sum(
    len(t.steps) for t in traces
  )


@pytest.mark.parametrize(
  ("name", "task"),
  [
    *((f"{task}-small", task) for task in TASKS),
    *((f"{task}-planner", f"{task}-plan") for task in [*TASKS, "grid"]),
    ("sudoku-solver", "sudoku"),
  ],
)
def test_a_shipped_model_is_small_and_its_card_has_a_command_that_fits_it(name, task):
  folder = Path(find_folder(name))
  assert sum(path.stat().st_size for path in folder.iterdir()) < 5e6
  lines = re.findall(r"^mvot train (.*)$", (folder / "README.md").read_text(), re.MULTILINE)
  jobs, model = [parse(TrainJob, line.split()) for line in lines], mvot_jax.load(folder)
  assert jobs[0].task == model.task == task
  assert [job.model for job in jobs[1:]] == [job.out for job in jobs[:-1]]
  assert jobs[-1].steps == model.history[-1]["step"]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["maze", "minibehavior"])
def test_a_shipped_model_follows_unusual_lists(task):
  drawn = game.generate_split(resolve_task(task), "test", 40, seed=11, unusual=True)
  problems, model = [p for p in drawn if len(p.actions) < 12], mvot_jax.load(f"{task}-small")
  found = [(trace.answer, trace.doubts) for trace in map(model.solve, problems)]
  assert len(found) > 10 and found == [(problem.answer, ()) for problem in problems]


def test_the_shipped_maze_model_solves_the_authors_mazes(authors_samples):
  mazes, model = mvot_jax.read_problems(authors_samples, task="maze"), mvot_jax.load("maze-small")
  assert "".join(model.solve(maze).answer for maze in mazes) == "ACABAC"


def test_solve_with_no_picture_draws_a_problem(mvot, mvot_error, tmp_path):
  printed = mvot("solve", model="Maze-small", seed=3, out=tmp_path)
  (problem,) = game.generate_split(resolve_task("maze"), "test", 1, seed=3, sizes=[3, 4, 5, 6])
  assert ", ".join(problem.actions) in printed
  assert printed.endswith(f"The answer is {problem.answer}.\n")
  assert (tmp_path / "trace.png").exists()
  assert "needs --image" in mvot_error("solve", model="maze-small", actions="up")
  assert "grid-planner, maze-planner, maze-small" in mvot_error("solve", model="maze")
