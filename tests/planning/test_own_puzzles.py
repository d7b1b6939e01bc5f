"""A user's `Puzzle` gets what the built-in planning tasks get."""

import collections
import itertools
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from sources import fresh_problems

import mvot_jax
from mvot_jax import Image, Text, commands
from mvot_jax.checkpoints.data_record import DataSource
from mvot_jax.data.problems import fresh_source, with_random_walks
from mvot_jax.environments import puzzle
from mvot_jax.environments.game import generate_split
from mvot_jax.environments.registry import resolve_task
from mvot_jax.experiments.train import set_up
from mvot_jax.scoring.frames import judge_frames
from mvot_jax.sequences.methods import MVoT
from mvot_jax.task import Outcome

EXAMPLE = Path(__file__).parents[2] / "examples" / "sliding_puzzle.py"
SLIDING = runpy.run_path(str(EXAMPLE))
MOVES = SLIDING["MOVES"]
TINY = {"width": 16, "layers": 1, "heads": 2, "batch_size": 4}


class ShortSlide(SLIDING["Slide"]):
  max_actions = 8


class Fetch(mvot_jax.Puzzle):
  """A state is the agent's cell and the goal's, on a grid with no walls."""

  name, instruction = "fetch", "Reach the green cell."
  actions = {move: f"Go {move}." for move in MOVES}  # noqa: RUF012

  def __init__(self, side=6):
    self.side, self.sizes, self.max_actions = side, (side,), 2 * side - 2

  def sample(self, rng, size):
    return tuple(tuple(cell) for cell in rng.integers(size, size=(2, 2)).tolist())

  def step(self, state, action):
    cell = state[0][0] + MOVES[action][0], state[0][1] + MOVES[action][1]
    return (cell, state[1]) if min(cell) >= 0 and max(cell) < self.side else state

  def is_goal(self, state):
    return state[0] == state[1]

  def render(self, state):
    cells = np.full((self.side, self.side, 3), 255, np.uint8)
    cells[state[1]], cells[state[0]] = (0, 160, 0), (200, 0, 0)
    return cells.repeat(16, 0).repeat(16, 1)


class Thinking(Fetch):
  def thoughts(self, state):
    yield "Picture the end.", (state[1], state[1])
    yield "Look again.", self.render(state)


class Stepping(Fetch):
  """Its solver goes sideways first, where the default search would go up or down."""

  def solve(self, state):
    down, right = np.subtract(state[1], state[0]).tolist()
    return ["right"] * right + ["left"] * -right + ["down"] * down + ["up"] * -down


def variant(**members):
  return type("Variant", (Fetch,), members)


def distances_to_the_goal(game, depth):
  """Searches backwards from the solved board, as the product does not."""
  distances, queue = {SLIDING["GOAL"]: 0}, collections.deque([SLIDING["GOAL"]])
  while queue and distances[state := queue.popleft()] < depth:
    for after in (game.step(state, move) for move in MOVES):
      if after not in distances:
        distances[after] = distances[state] + 1
        queue.append(after)
  return distances


def problem_of(state, game=Fetch):
  return resolve_task(game).problem(state, 6)


@pytest.fixture(scope="module")
def slide():
  return resolve_task(ShortSlide)


def test_the_example_is_short_and_needs_only_the_base_class():
  source = EXAMPLE.read_text()
  assert len(source.splitlines()) < 40
  assert source.count("mvot_jax") == 2 and "mvot_jax.Puzzle" in source


def test_the_default_search_finds_shortest_plans(slide):
  distances = distances_to_the_goal(slide.game, 8)
  for problem in mvot_jax.draw_problems(slide, 40):
    assert len(problem.executed) == distances[problem.states[0]]
    played = mvot_jax.replay(problem, problem.executed)
    assert played.reached and played.shortest and all(played.legal)
    assert played.distances == tuple(distances[state] for state in problem.states)


def test_no_training_trace_or_walk_passes_through_a_held_out_start(slide):
  starts = collections.defaultdict(set)
  for state in distances_to_the_goal(slide.game, 8):
    starts[slide.split_of(state, 4)].add(state)
  assert len(starts["test"]) > 30 and len(starts["validation"]) > 30
  assert {x.states[0] for x in mvot_jax.draw_problems(slide, 30, split="test")} <= starts["test"]
  walks = with_random_walks(fresh_source(slide, 0, (), 0.0, validation_count=0)).sample(0, 100)
  for problems in fresh_problems(slide, 600), walks:
    shown = {state for problem in problems for state in problem.states}
    assert len(shown) > 200 and not shown & (starts["test"] | starts["validation"])


def test_a_split_key_keeps_whole_maps_apart():
  game = variant(split_key=lambda self, state: state[1])
  goals = [
    {problem.states[0][1] for problem in mvot_jax.draw_problems(game, 30, split=split)}
    for split in ("train", "validation", "test")
  ]
  assert all(first.isdisjoint(second) for first, second in itertools.combinations(goals, 2))


def test_an_instance_brings_its_options():
  (usual,), (larger,) = mvot_jax.draw_problems(Fetch, 1), mvot_jax.draw_problems(Fetch(side=9), 1)
  assert (usual.size, usual.frames[0].shape[0]) == (6, 96)
  assert (larger.size, larger.frames[0].shape[0]) == (9, 144)


def test_a_solver_of_its_own_writes_the_trace():
  state = (0, 0), (1, 2)
  assert problem_of(state).executed == ("down", "right", "right")
  assert problem_of(state, Stepping).executed == ("right", "right", "down")


def test_a_longer_plan_is_right_unless_it_must_be_shortest():
  state, plan = ((0, 0), (0, 1)), ["down", "right", "up"]
  for game, correct in (Fetch, 1.0), (variant(must_be_shortest=True), 0.0):
    problem = problem_of(state, game)
    scores = problem.definition.score(problem, Outcome(", ".join(plan), plan))
    assert scores == {"correct": correct, "reached": 1.0, "shortest": 0.0, "illegal": 0.0}


def test_replay_marks_a_move_that_does_nothing():
  played = mvot_jax.replay(problem_of(((0, 0), (0, 1))), ["up", "down", "up", "right"])
  assert played == mvot_jax.Replay((False, True, True, True), (1, 1, 2, 1, 0), True, False)


def test_a_start_with_no_way_to_the_goal_is_answered_so():
  game = variant(step=lambda self, state, action: state)
  assert problem_of(((0, 0), (1, 1)), game).answer == "no path"


def test_thoughts_come_before_the_moves():
  problem = problem_of(state := ((0, 0), (0, 2)), Thinking)
  trace = mvot_jax.new_model([problem], method="search", context="full").episode(problem).trace
  words = [part.text.strip() for part in trace if isinstance(part, Text)]
  assert words[:4] == ["Picture the end.", "Look again.", "Go right.", "Go right."]
  drawn = [part.pixels for part in trace if isinstance(part, Image)]
  states = [((0, 2), (0, 2)), state, ((0, 1), (0, 2)), ((0, 2), (0, 2))]
  np.testing.assert_array_equal(drawn, [Fetch().render(each) for each in states])


def test_frames_are_judged_against_the_moves_that_the_model_made():
  problem, frame = problem_of(((0, 0), (1, 1))), Image(codes=np.zeros((6, 6), int), generated=True)
  assert problem.executed == ("down", "right")
  trace = [Text("Go right. ", generated=True), frame, Text("Go down. ", generated=True), frame]
  sampled = problem.definition.true_episode(problem).with_trace(trace)
  reference = problem.definition.expected_frames(problem, sampled, MVoT())
  states = [(cell, (1, 1)) for cell in [(0, 0), (0, 1), (1, 1)]]
  np.testing.assert_array_equal(reference.frames, [Fetch().render(each) for each in states])


def test_a_stored_dataset_reads_back_and_a_wrong_plan_in_it_is_refused(mvot, tmp_path):
  mvot("generate", task=f"{__file__}:Fetch", count=20, out=tmp_path)
  stored = mvot_jax.read_problems(tmp_path, task=Fetch)
  drawn = mvot_jax.draw_problems(Fetch, 2, split="test")
  assert [(x.states, x.answer) for x in stored] == [(x.states, x.answer) for x in drawn]
  first, *rest = (tmp_path / "test.jsonl").read_text().splitlines()
  spoiled = json.dumps(json.loads(first) | {"answer": "no path"})
  (tmp_path / "test.jsonl").write_text("\n".join([spoiled, *rest]))
  with pytest.raises(ValueError, match="but a search gives"):
    mvot_jax.read_problems(tmp_path, task=Fetch)


@pytest.mark.parametrize(
  ("members", "cause"),
  [
    ({"sample": lambda *_: [(0, 0), (1, 1)]}, "sample must return a state that can be hashed"),
    ({"step": lambda *_: None}, "step"),
    ({"step": lambda *_: 1 / 0}, r"a bug in fetch\.step"),
    ({"is_goal": lambda *_: True}, "found only 0 different"),
    ({"solve": lambda *_: "up"}, "must return a list of actions"),
    ({"solve": lambda *_: ["up", "down"]}, "only its last may reach a goal"),
    ({"thoughts": lambda *_: ["Think."]}, "must give words and images"),
    ({"thoughts": lambda _, state: [("Go up.", state)]}, "nor hold a move's sentence"),
    ({"thoughts": lambda _, state: [("Hm.", state)] * 21}, "over twice"),
  ],
)
def test_a_faulty_puzzle_is_refused_with_the_cause(members, cause):
  with pytest.raises(ValueError, match=cause):
    mvot_jax.new_model(mvot_jax.draw_problems(variant(**members), 5), method="search")


def test_a_search_that_is_too_large_asks_for_a_solver(monkeypatch):
  monkeypatch.setattr(puzzle, "MAX_SEARCHED_STATES", 5)
  with pytest.raises(ValueError, match="define `solve`"):
    mvot_jax.draw_problems(Fetch, 5)


def test_a_solver_that_calls_the_default_search_never_takes_too_deep_for_no_path():
  game = variant(solve=lambda self, state: Fetch.solve(self, state))()
  game.max_actions = 3
  assert {len(x.executed) for x in mvot_jax.draw_problems(game, 40)} == {1, 2, 3}


def test_after_a_blocked_move_only_the_unchanged_frame_is_right():
  problem = problem_of(((0, 0), (1, 1)))
  first = problem.frames[0]
  verdicts = judge_frames(problem, [first] * 3, [first, 255 - first])
  assert [verdict.agent_right for verdict in verdicts] == [True, False]


def test_walks_avoid_the_starts_that_are_held_out():
  task = resolve_task(Fetch)
  held_out = mvot_jax.draw_problems(task, 100)
  source = fresh_source(task, 0, (), 0.0, held_out, validation_count=0)

  def starts_met(walks):
    shown = {state for problem in walks.sample(0, 100) for state in problem.states}
    return shown & {problem.states[0] for problem in held_out}

  assert starts_met(with_random_walks(source))
  assert not starts_met(with_random_walks(source, held_out))


def test_a_models_record_knows_its_training_states_under_another_instances_splits(slide):
  source = fresh_source(slide, 0, (), 0.0, validation_count=0)
  shown = {state for problem in source.sample(0, 300) for state in problem.states}
  (origin,) = source.record().sources
  stored = DataSource.from_json(json.loads(json.dumps(origin.to_json())))
  shallower = resolve_task(type("Shallower", (ShortSlide,), {"max_actions": 4}))
  assert shallower.split_anchors([4]) != slide.split_anchors([4])
  tests = generate_split(shallower, "test", 20, 0, at_most=True)
  leaked = [problem for problem in tests if problem.states[0] in shown]
  assert leaked and all(map(stored.may_hold, leaked))
  assert not any(map(stored.may_hold, mvot_jax.draw_problems(slide, 20, split="test")))


def test_a_mixture_reads_a_dataset_of_its_own_puzzle(mvot, tmp_path):
  task, data = f"{__file__}:Fetch", tmp_path / "stored"
  mvot("generate", task=task, count=20, out=data)
  mixed = set_up(commands.TrainJob(mix=f"{task},{data}", out=tmp_path / "a")).source
  assert [(part.task.name, bool(part.stored)) for part in mixed.parts] == [
    ("fetch", False),
    ("fetch", True),
  ]
  job = commands.TrainJob(mix=f"{task},frozenlake", hold_out=data, out=tmp_path / "b")
  assert len(set_up(job).source.record().sources[0].spared) >= 16


@pytest.mark.slow
def test_it_is_trained_scored_and_then_tuned_by_reward(mvot, few_samples, tmp_path):
  task, first, second = f"{__file__}:Fetch", tmp_path / "supervised", tmp_path / "grpo"
  printed = mvot("run", task=task, steps=3, test_count=6, out=first, **TINY)
  assert "Moving at random" in printed and "Moving at random" in (first / "report.html").read_text()
  grpo = {"objective": "grpo", "reward": "progress", "steps": 2, "batch_size": 2}
  mvot("train", task=task, model=first, out=second, **grpo)
  (line,) = map(json.loads, (second / "train.jsonl").read_text().splitlines())
  assert -5 <= line["reward"] <= 1
  (problem,) = mvot_jax.draw_problems(Fetch, 1, split="test")
  assert set(mvot_jax.load(second).solve(problem).plan) <= set(MOVES)
