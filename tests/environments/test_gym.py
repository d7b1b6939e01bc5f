import json
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

import mvot_jax
from mvot_jax.environments import sampling, tasks

CLIFF = "gym:CliffWalking-v1"
MOVES = ["up", "right", "down", "left"]


class WhichRow(mvot_jax.GymSimulator):
  env_id, name, instruction = "CliffWalking-v1", "cliff_row", "In which row does the walk end?"

  def answer(self, state):
    return str(state.observation // 12)


@pytest.fixture(scope="module")
def walks():
  return mvot_jax.draw_problems(CLIFF, 60, split="test")


def replayed(env_id, seed, numbers):
  env, total, is_over = gymnasium.make(env_id, render_mode="rgb_array"), 0, False
  env.reset(seed=seed)
  for number in numbers:
    _, reward, terminated, truncated, _ = env.step(number)
    total, is_over = total + reward, terminated or truncated
  return env.render(), total, is_over


def test_a_problem_is_what_gymnasium_makes_of_its_moves(walks):
  rooms = mvot_jax.draw_problems("gym:MiniGrid-LavaGapS5-v0", 4)
  names = ["left", "right", "forward", "pickup", "drop", "toggle", "done"]
  for env_id, problems, order in [
    ("CliffWalking-v1", walks[:8], MOVES),
    ("MiniGrid-LavaGapS5-v0", rooms, names),
  ]:
    for problem in problems:
      seed, numbers = problem.layout["state"]["seed"], map(order.index, problem.executed)
      picture, total, is_over = replayed(env_id, seed, numbers)
      np.testing.assert_array_equal(problem.frames[-1], picture)
      assert problem.answer == f"{round(total, 3):g}, {'over' if is_over else 'not over'}"
  assert (walks[0].size, rooms[0].size) == ((4, 12), 5)


def test_lists_reach_the_goal_and_no_seed_brings_a_test_list_into_training(walks):
  assert any(problem.answer.endswith(", over") for problem in walks)
  task, rng = tasks.get_task("gym-CliffWalking-v1"), np.random.default_rng(0)
  drawn = {sampling.draw_for_training(task, rng, task.SIZE_WEIGHTS, 0).executed for _ in range(800)}
  assert (
    len(shortest := {x.executed for x in walks if len(x.executed) <= 3}) and not drawn & shortest
  )


def test_a_user_asks_another_question():
  for problem in mvot_jax.draw_problems(WhichRow, 5):
    env = gymnasium.make("CliffWalking-v1")
    env.reset()
    last = [env.step(MOVES.index(move))[0] for move in problem.executed][-1]
    assert problem.answer == str(last // 12)


def test_a_dataset_needs_no_task_again_and_a_model_keeps_its_shape(mvot, tmp_path, walks):
  mvot("generate", task=CLIFF, count=10, out=tmp_path)
  tasks._imported.clear()
  (problem,) = mvot_jax.read_problems(tmp_path)
  mvot_jax.new_model(walks[:12], width=8, layers=1, heads=2).save(tmp_path / "model")
  model = mvot_jax.load(tmp_path / "model")
  codes = model.prompt(problem.frames[0], "up").parts[1].codes
  assert codes.shape == (4, 13)
  text = model.processor.text
  assert [text.decode([x]) for x in text.encode("Total -803 so far. ")][:2] == ["Total -", "8"]
  drawn = model.image_tokenizer.decode_frame(codes)
  assert drawn.shape == (240, 720, 3) and np.abs(drawn - problem.frames[0].astype(int)).mean() < 2
  assert json.loads((tmp_path / "model/mvot.json").read_text())["format_version"] == 8


@pytest.mark.parametrize(
  ("task", "cause"),
  [("gym:Pendulum-v1", "discrete actions"), ("gym:Cliff-v9", "cannot make"), ("gym:", "name the")],
)
def test_an_environment_that_does_not_suit_is_refused(mvot_error, tmp_path, task, cause):
  assert cause in mvot_error("run", task=task, out=tmp_path)


def test_rendering_leaves_sigterm_alone():
  code = "import mvot_jax, os; mvot_jax.GymSimulator('CliffWalking-v1'); os.kill(os.getpid(), 15)"
  assert subprocess.run([sys.executable, "-c", code]).returncode == -15
