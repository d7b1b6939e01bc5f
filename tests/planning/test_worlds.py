"""The planning tasks, against the simulators that follow given moves and a slow, obvious search."""

import collections
import itertools
import json

import gymnasium
import numpy as np
import pytest
from etils import epath

import mvot_jax
from mvot_jax.data.problems import fresh_source, with_random_walks
from mvot_jax.environments import game
from mvot_jax.environments.formats import datasets
from mvot_jax.environments.frozenlake.rules import TASK as FROZENLAKE
from mvot_jax.environments.grid_puzzle import needs_detour
from mvot_jax.environments.maze.rules import read_passages
from mvot_jax.environments.registry import resolve_task
from mvot_jax.task import Outcome

TASKS = ["frozenlake-plan", "maze-plan", "minibehavior-plan"]
MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}


def lake(*rows):
  task = resolve_task("frozenlake-plan")
  return task.problem(task.game.from_json({"size": len(rows), "lake": rows}), len(rows))


def scores(problem, plan, answer):
  return problem.definition.score(problem, Outcome(answer, plan))


def on_a_lake(layout):
  def after(state):
    moved = (FROZENLAKE.step(state, move) for move in MOVES)
    return [each for each in moved if FROZENLAKE.answer(each) != "B"]

  return FROZENLAKE.game.from_json(layout), after, lambda state: FROZENLAKE.answer(state) == "A"


def in_a_maze(layout):
  passages = read_passages(layout["passages"], layout["size"])

  def after(cell):
    return [other for pair in passages if cell in pair for other in pair]

  return tuple(layout["start"]), after, lambda cell: list(cell) == layout["goal"]


def in_a_room(layout):
  def after(state):
    (row, column), deeds = state
    near = [[row + down, column + across] for down, across in MOVES.values()]
    blocked = layout["table"] + layout["walls"] + [layout["printer"]] * (deeds == 0)
    free = [x for x in near if x not in blocked and 0 <= min(x) <= max(x) < layout["size"]]
    can_act = any(x in ([layout["printer"]] if deeds == 0 else layout["table"]) for x in near)
    return [(tuple(x), deeds) for x in free] + [((row, column), deeds + 1)] * can_act

  return (tuple(layout["agent"]), 0), after, lambda state: state[1] == 2


@pytest.mark.parametrize(
  ("task", "rules"), [*zip(TASKS, (on_a_lake, in_a_maze, in_a_room), strict=True)]
)
@pytest.mark.parametrize("broad", [False, True])
def test_a_plan_is_as_short_as_a_forward_search_finds(task, rules, broad):
  problems = game.generate_split(resolve_task(task), "test", 60, 1, [5, 6], broad)
  for problem in problems:
    first, after, is_done = rules(problem.layout)
    ring, seen, length = {first}, set(), 0
    while ring and not any(map(is_done, ring)):
      seen |= ring
      ring, length = {to for state in ring for to in after(state)} - seen, length + 1
    assert len(problem.executed) == (length if ring else 0)
    assert (problem.answer == "no path") == (not ring)
    assert mvot_jax.replay(problem, problem.executed).shortest == bool(ring)
  assert {problem.answer == "no path" for problem in problems} == {False, True}


def test_a_replay_reaches_the_goal_when_gymnasium_does():
  rng, endings = np.random.default_rng(0), set()
  for problem in mvot_jax.draw_problems("frozenlake-plan", 100, sizes=[4]):
    rows = [problem.layout["lake"][start : start + 4] for start in range(0, 16, 4)]
    env = gymnasium.make("FrozenLake-v1", desc=rows, is_slippery=False)
    env.reset()
    plan = [*rng.choice(list(MOVES), rng.integers(3)), *problem.executed, "up"]
    for move in plan:
      _, reward, is_over, *_ = env.step(["left", "down", "right", "up"].index(move))
      if is_over:
        break
    endings.add((reward, is_over))
    assert mvot_jax.replay(problem, plan).reached == bool(reward)
  assert len(endings) == 3


@pytest.mark.parametrize(
  ("plan", "answer", "expected"),
  [
    ("right down", "given", {"correct": 1, "reached": 1, "shortest": 1, "illegal": 0}),
    ("down right", "given", {"correct": 1, "reached": 1, "shortest": 1, "illegal": 0}),
    ("up right down", "given", {"correct": 0, "reached": 1, "shortest": 0, "illegal": 1}),
    ("right down up", "given", {"correct": 0, "reached": 1, "shortest": 0, "illegal": 0}),
    ("right right down left", "given", {"correct": 0, "reached": 0, "shortest": 0, "illegal": 1}),
    ("right down", None, {"correct": 0, "reached": 0, "shortest": 0, "illegal": 0}),
    ("", "no path", {"correct": 0, "reached": 0, "shortest": 0, "illegal": 0}),
  ],
)
def test_any_shortest_path_counts_and_nothing_else(plan, answer, expected):
  assert scores(lake("SFH", "FGF", "FFF"), plan.split(), answer) == expected


def test_no_path_must_be_said():
  closed = lake("SHF", "HFF", "FFG")
  assert [scores(closed, [], x)["correct"] for x in ("no path", None, "")] == [1, 0, 0]


@pytest.mark.parametrize("task", TASKS)
def test_a_test_set_is_even_over_lengths_and_half_of_it_needs_a_detour(task):
  problems = mvot_jax.draw_problems(task, 130, split="test", sizes=[6])
  lengths = collections.Counter(len(problem.executed) for problem in problems)
  assert max(lengths) == 12 and len(lengths) >= 12 and np.ptp(list(lengths.values())) <= 1
  assert sum(needs_detour(problem.states[0].world) for problem in problems) >= 65
  assert len({problem.key for problem in problems}) == 130
  assert (
    np.mean([mvot_jax.replay(x, x.definition.baseline_plan(x)).reached for x in problems]) < 0.45
  )


def test_training_meets_no_map_of_another_split_or_that_is_held_out():
  held_out = mvot_jax.draw_problems("frozenlake-plan", 150, sizes=[3])
  test = mvot_jax.draw_problems("frozenlake-plan", 80, split="test", sizes=[3])
  corpus = fresh_source(resolve_task("frozenlake-plan"), 0, [3], 0.3, held_out)
  met = itertools.islice(corpus.read(np.random.default_rng(0)), 400)

  def maps(problems):
    return {problem.layout["lake"].replace("S", "F") for problem in problems}

  assert not maps(met) & maps([*held_out, *test])


@pytest.mark.parametrize("task", TASKS)
def test_every_cell_of_a_search_is_among_the_tokenizers(task):
  tiles = [tile.tobytes() for tile in resolve_task(task).listed_cells("drawn")]
  assert len(set(tiles)) == len(tiles)
  for problem in game.generate_split(resolve_task(task), "test", 40, 2, [5], broad=True):
    for frame in (*problem.frames, *problem.search_frames):
      cells = frame.reshape(5, 32, 5, 32, 3).swapaxes(1, 2).reshape(25, -1)
      assert {cell.tobytes() for cell in cells} <= set(tiles)


def test_random_walks_do_not_favour_the_goal():
  """Training takes as many steps from each walk, so each walk has the same weight here."""
  corpus = with_random_walks(fresh_source(resolve_task("frozenlake-plan"), 0, [4], 0.0))
  taken = chance = 0
  for walk in itertools.islice(corpus.read(np.random.default_rng(0)), 1000):
    world, played = walk.states[0].world, mvot_jax.replay(walk, walk.executed)
    assert all(played.legal) and walk.search_frames is None
    weight = 1 / (len(walk.executed) + played.reached)
    for focus, before, after in zip(
      walk.focus, played.distances, played.distances[1:], strict=False
    ):
      taken += weight * (after == 0)
      chance += weight * (before == 1) / len(world.moves[focus.agent, 0])
  assert chance > 20 and taken == pytest.approx(chance, rel=0.2)


@pytest.mark.parametrize("task", TASKS)
def test_a_dataset_comes_back(task, mvot, tmp_path):
  assert "with no path" in mvot("generate", task=task, count=30, sizes=5, out=tmp_path)
  again = mvot_jax.draw_problems(task, 3, split="test", sizes=[5])
  assert mvot_jax.read_problems(tmp_path) == again


def test_a_stored_answer_may_be_any_shortest_plan(tmp_path):
  datasets.write_dataset(epath.Path(tmp_path), {"test": [lake("SFH", "FGF", "FFF")]}, 0)
  record = json.loads((tmp_path / "test.jsonl").read_text())
  for answer in ("Right, Down", "down right"):
    (tmp_path / "test.jsonl").write_text(json.dumps(record | {"answer": answer}))
    assert len(mvot_jax.read_problems(tmp_path)) == 1
  for answer in ("no path", "down, down, right, up"):
    (tmp_path / "test.jsonl").write_text(json.dumps(record | {"answer": answer}))
    with pytest.raises(ValueError, match=r"line 1: the answer is .* but a search gives"):
      mvot_jax.read_problems(tmp_path)
