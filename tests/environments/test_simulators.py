import itertools

import gymnasium
import numpy as np
import pytest

from mvot_jax.environments import grid
from mvot_jax.environments.frozenlake.rules import TASK as FROZENLAKE
from mvot_jax.environments.game import Variety
from mvot_jax.environments.maze.rules import TASK as MAZE
from mvot_jax.environments.maze.rules import State as MazeState
from mvot_jax.environments.minibehavior.rules import TASK as MINIBEHAVIOR
from mvot_jax.environments.registry import resolve_task
from mvot_jax.environments.typed_actions import read_action, read_actions

TASKS = (MAZE, MINIBEHAVIOR, FROZENLAKE)


def samples(task, count):
  rng, sizes = np.random.default_rng(0), itertools.cycle(task.sizes)
  return [task.sample(rng, next(sizes), Variety(broad=rng.random() < 0.5)) for _ in range(count)]


def test_frozenlake_steps_as_gymnasium_does():
  bumps = 0
  for state, actions in samples(FROZENLAKE, 150):
    rows = np.array(list(state.lake), "c").reshape(state.size, state.size)
    env = gymnasium.make("FrozenLake-v1", desc=rows, is_slippery=False)
    cells, ended, reward = [env.reset()[0]], False, 0
    for action in actions:
      cell, reward, ended, _, _ = env.step(["left", "down", "right", "up"].index(action))
      bumps += cell == cells[-1]
      cells.append(cell)
      if ended:
        break
    problem = FROZENLAKE.simulate(state, actions)
    assert [focus.agent for focus in problem.focus] == [divmod(c, state.size) for c in cells]
    assert problem.answer == ("A" if reward else "B" if ended else "C")
  assert bumps > 50


def test_mazes_are_perfect_and_the_answer_is_the_net_displacement():
  for state, actions in samples(MAZE, 200):
    reached = {state.path[0]}
    for _ in range(state.size**2):
      reached |= {cell for pair in state.passages if reached & set(pair) for cell in pair}
    assert len(reached) == state.size**2 == len(state.passages) + 1
    end = np.add(state.path[0], np.sum([grid.MOVES[action] for action in actions], axis=0))
    assert state.letters["ABCD".index(MAZE.simulate(state, actions).answer)] == tuple(end)
    assert state.path[0] not in state.letters


def test_broad_mazes_have_every_path_length():
  rng = np.random.default_rng(0)
  assert {len(MAZE.sample(rng, 6, Variety(broad=True))[1]) for _ in range(1000)} == set(
    range(1, 36)
  )


def test_large_mazes_stay_within_the_action_limit():
  rng = np.random.default_rng(0)
  assert (
    max(len(MAZE.sample(rng, 9, Variety(broad=False))[1]) for _ in range(100)) <= MAZE.max_actions
  )


def test_states_in_words():
  lake = FROZENLAKE.step(FROZENLAKE.game.from_json({"size": 2, "lake": "HSGF"}), "down")
  assert (
    FROZENLAKE.game.describe(lake) == "Gift: [[1, 0]]. Holes: [[0, 0]]. The agent is at [1, 1]."
  )
  room = MINIBEHAVIOR.game.from_json(PAPER_ROOM | {"table": None})
  assert (
    MINIBEHAVIOR.game.describe(room) == "Printer: [8, 3]. Table: missing. The agent is at [7, 2]."
  )
  state = MazeState(3, frozenset(), ((0, 0), (0, 1), (1, 1), (2, 2)), ((1, 0), (2, 0)))
  assert MAZE.game.describe(state).endswith(
    "C is at [1, 1]. D is at [2, 2]. The agent is at [2, 0]."
  )


PAPER_ROOM = {"size": 10, "agent": [7, 2], "printer": [8, 3], "table": [6, 5]}
PAPER_ACTIONS = ["up", "up", "right", "down", "down", "pick up", "right", "drop", "toggle"]


@pytest.mark.parametrize(
  ("change", "answer", "executed"),
  [
    ({}, "A", 9),
    ({"table": [1, 5]}, "B", 8),
    ({"printer": [1, 1]}, "C", 6),
    ({"printer": None}, "D", 6),
    ({"table": None}, "D", 8),
    ({"table": None, "printer": [1, 1]}, "D", 6),
  ],
)
def test_minibehavior_on_the_papers_example(change, answer, executed):
  problem = MINIBEHAVIOR.simulate(MINIBEHAVIOR.game.from_json(PAPER_ROOM | change), PAPER_ACTIONS)
  assert (problem.answer, len(problem.executed)) == (answer, executed)
  if answer == "A":
    assert problem.focus[-1].agent == (7, 4)
    assert ["printer" in caption for caption in problem.captions] == [0] * 6 + [1, 1, 0, 0]


@pytest.mark.parametrize(
  ("agent", "move"), [([1, 1], "up"), ([8, 8], "right"), ([7, 4], "right"), ([7, 3], "down")]
)
def test_wall_table_and_printer_block_moves(agent, move):
  state = MINIBEHAVIOR.step(MINIBEHAVIOR.game.from_json(PAPER_ROOM | {"agent": agent}), move)
  assert (list(state.agent), state.facing) == (agent, move)


@pytest.mark.parametrize("task", TASKS)
def test_layouts_round_trip_and_frames_change_where_the_agent_is(task):
  for state, actions in samples(task, 20):
    assert task.game.from_json(task.game.to_json(state)) == state
    problem = task.simulate(state, actions)
    for step, (before, after) in enumerate(itertools.pairwise(problem.focus), 1):
      if before.agent != after.agent:
        changed = problem.frames[step] != problem.frames[step - 1]
        cells = changed.reshape(state.size, 32, state.size, -1).any(axis=(1, 3))
        assert set(map(tuple, np.argwhere(cells))) == {before.agent, after.agent}


def test_action_spellings():
  known = MINIBEHAVIOR.wording.actions
  assert {read_action(s, known) for s in ("Go up.", "UP", "up-1", " go_up ", "\ufeffup")} == {"up"}
  assert {read_action(s, known) for s in ("Pick up.", "pick_up", "PICKUP")} == {"pick up"}
  assert read_actions("Go right. Pick up.\r\nleft-1, DROP;", known) == read_actions(
    "right,pick up,left,drop", known
  )
  for text in ("up-2", "", "up up", "2 up"):
    with pytest.raises(ValueError, match="unknown action"):
      read_action(text, known)
  with pytest.raises(ValueError, match="unknown action '↘'"):
    read_actions("right,↘,up", known)
  assert resolve_task("Frozen-Lake") is FROZENLAKE
