import re
from pathlib import Path

import pytest

import mvot_jax
from mvot_jax.environments import sampling
from mvot_jax.environments.tasks import get_task
from mvot_jax.experiments.arguments import parse
from mvot_jax.experiments.train import TrainJob
from mvot_jax.weights.origin import find_folder

TASKS = ["frozenlake", "maze", "minibehavior"]


@pytest.mark.parametrize(("task", "fewer"), [("frozenlake", 5), ("maze", 5), ("minibehavior", 10)])
def test_a_shipped_model_draws_unseen_problems_in_few_passes(task, fewer):
  model = mvot_jax.load(f"{task}-small")
  problems = sampling.draw_split(get_task(task), "test", 40, seed=11)
  traces = [model.solve(problem) for problem in problems if len(problem.actions) < 9]
  answers = [problem.answer for problem in problems if len(problem.actions) < 9]
  assert len(traces) > 15 and [trace.answer for trace in traces] == answers
  codes = sum(step.codes.size for trace in traces for step in trace.steps)
  assert fewer * sum(trace.passes for trace in traces) < codes + 6 * sum(
    len(t.steps) for t in traces
  )


@pytest.mark.parametrize("task", TASKS)
def test_a_shipped_model_is_small_and_its_card_has_a_command_that_fits_it(task):
  folder = Path(find_folder(f"{task}-small"))
  assert sum(path.stat().st_size for path in folder.iterdir()) < 5e6
  (command,) = re.findall(r"^mvot train (.*)$", (folder / "README.md").read_text(), re.MULTILINE)
  job = parse(TrainJob, command.split())
  model = mvot_jax.load(folder)
  assert job.task == model.task == task
  assert job.steps == model.history[-1]["step"]


def test_solve_with_no_picture_draws_a_problem(mvot, mvot_error, tmp_path):
  printed = mvot("solve", model="Maze-small", seed=3, out=tmp_path)
  (problem,) = sampling.draw_split(get_task("maze"), "test", 1, seed=3, sizes=[3, 4, 5, 6])
  assert ", ".join(problem.actions) in printed
  assert printed.endswith(f"The answer is {problem.answer}.\n")
  assert (tmp_path / "trace.png").exists()
  assert "needs --image" in mvot_error("solve", model="maze-small", actions="up")
  assert "shipped are frozenlake-small, maze-small" in mvot_error("solve", model="maze")
