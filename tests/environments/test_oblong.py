import dataclasses
import json

import numpy as np
import pytest

import mvot_jax
from mvot_jax.scoring.frames import judge_frames
from mvot_jax.tokenizers.codec import Stretch

TINY = {"width": 8, "layers": 1, "heads": 2}


class Corridor(mvot_jax.Simulator):
  name, instruction, max_actions = "corridor", "Where does it end?", 9
  actions, sizes, cell = {"on": "On.", "down": "Down."}, ((2, 5), (3, 4)), (16, 16)

  def sample(self, rng, size):
    sides = np.broadcast_to(size, 2).tolist()
    return (*sides, *rng.integers(sides).tolist()), rng.choice(["on", "down"], 5).tolist()

  def step(self, state, action):
    rows, columns, row, column = state
    return rows, columns, (row + (action == "down")) % rows, (column + (action == "on")) % columns

  def answer(self, state):
    return str(state[3])

  def render(self, state):
    tile = np.full((*self.cell, 3), 250, np.uint8)
    tile[0] = tile[:, 0] = 0
    picture = np.tile(tile, (*state[:2], 1))
    top, left = np.multiply(state[2:], self.cell)
    picture[top + 3 : top + 13, left + 3 : left + 13] = (200, 0, 0)
    return picture


class WideCells(Corridor):
  name, sizes, cell = "wide", (3,), (16, 40)


@pytest.mark.parametrize("task", [Corridor, WideCells])
def test_a_new_model_gives_back_each_picture_in_its_own_shape(task, tmp_path):
  problems = mvot_jax.draw_problems(task, 30)
  mvot_jax.new_model(problems, **TINY).save(tmp_path)
  model = mvot_jax.load(tmp_path)
  for problem in problems:
    codes = model.prompt(problem.frames[0], "on").parts[1].codes
    np.testing.assert_array_equal(model.image_tokenizer.decode_frame(codes), problem.frames[0])
    true = list(problem.frames)
    assert all(verdict.exact for verdict in judge_frames(problem, true, true[1:]))
    assert not any(verdict.agent_right for verdict in judge_frames(problem, true, true))


def test_a_model_of_square_tiles_still_stretches(tmp_path):
  """As every model did that an earlier release stored."""
  problems = mvot_jax.draw_problems(WideCells, 30)
  squared = [dataclasses.replace(x, frames=list(map(Stretch(), x.frames))) for x in problems]
  mvot_jax.new_model(squared, **TINY).save(tmp_path)
  model = mvot_jax.load(tmp_path)
  found, wanted = (model.pack([model.episode(x[0])]).tokens for x in (problems, squared))
  np.testing.assert_array_equal(found, wanted)
  assert json.loads((tmp_path / "mvot.json").read_text())["images"]["resize"] == {"kind": "stretch"}
