"""A trace says when it answers another question, or one that has no answer."""

import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

import mvot_jax
from mvot_jax.environments import game
from mvot_jax.environments.art import mosaic
from mvot_jax.environments.maze import art
from mvot_jax.environments.maze.rules import TASK as MAZE
from mvot_jax.environments.minibehavior.art import tile
from mvot_jax.environments.registry import resolve_task
from mvot_jax.sampling.checks import check_against_image
from mvot_jax.sampling.trace import Step, Trace

TASKS = ["maze", "frozenlake", "minibehavior"]


def problems(task, count=30, **kind):
  return game.generate_split(resolve_task(task), "test", count, seed=2, **kind)


def flaw(task, picture, actions, sizes=()):
  try:
    resolve_task(task).read_problem(picture, actions, sizes, "drawn")
  except ValueError as error:
    return str(error)
  return None


def departure(trace, task, may_skip=False):
  steps = [step.text for step in trace.steps]
  return task.find_departure(["up", "left", "down"], steps, trace.ending, trace.answer, may_skip)


def with_two_agents(problem):
  """Copies the agent's cell over the next cell that it stands on."""
  picture, cells = problem.frames[0].copy(), [focus.agent for focus in problem.focus]
  own, other = (
    np.s_[32 * r : 32 * r + 32, 32 * c : 32 * c + 32] for r, c in [*dict.fromkeys(cells)][:2]
  )
  picture[other] = picture[own]
  return picture


@pytest.mark.parametrize("task", TASKS)
def test_generated_questions_have_no_flaw_and_a_second_agent_is_one(task):
  for problem in [*problems(task), *problems(task, broad=True)]:
    assert flaw(task, problem.frames[0], problem.actions) is None
    if len({focus.agent for focus in problem.focus}) > 1:
      assert "2 agents" in flaw(task, with_two_agents(problem), problem.actions)


def test_a_flaw_is_what_the_simulator_says_of_the_true_state():
  rng, found = np.random.default_rng(0), set()
  for problem in problems("maze", 60):
    actions = [*problem.actions[:-1], rng.choice(list(MAZE.wording.actions))][: rng.integers(1, 12)]
    try:
      MAZE.simulate(MAZE.game.from_json(problem.layout), actions)
      wanted = None
    except ValueError as error:
      wanted = str(error)
    assert flaw("maze", problem.frames[0], actions) == wanted
    found.add(wanted and wanted.split()[2])
  assert found == {None, "goes", "ends"}


def test_a_later_frame_is_a_flaw_and_other_art_is_not_judged():
  problem = problems("maze", 1)[0]
  assert "no first state" in flaw("maze", problem.frames[1], ["up"], [problem.size])
  assert flaw("maze", 255 - problem.frames[0], ["up"] * 9) is None
  room = problems("minibehavior", 30)
  unfinished = next(p for p in room if p.answer == "A")
  assert "no option fits" in flaw("minibehavior", unfinished.frames[0], ["up"])


@pytest.mark.parametrize(
  ("task", "written", "answer", "doubt"),
  [
    ("frozenlake", "up left down", "C", None),
    ("frozenlake", "up", "B", None),
    ("frozenlake", "up", "C", "the trace has 1 steps, but the list has 3"),
    ("maze", "up left", "B", "the trace has 2 steps, but the list has 3"),
    ("maze", "up left down down", "B", "the trace has 4 steps, but the list has 3"),
    ("maze", "up right down", "B", "step 2 says 'Go right.', but the list says 'Go left.'"),
  ],
)
@pytest.mark.parametrize("method", ["mvot", "cot"])
def test_steps_that_leave_the_list(lake_model, task, written, answer, doubt, method):
  task = resolve_task(task).with_words_of(lake_model.processor.task)
  words = task.step_texts(written.split())
  steps = [Step(text=text.strip(), codes=None, caption="", decode=None) for text in words]
  trace = Trace(steps=tuple(steps), ending="", answer=answer, passes=0)
  if method == "cot":
    trace = dataclasses.replace(trace, steps=(), ending="The agent is at [0, 0]. ".join(words))
  assert departure(trace, task) == doubt


def test_a_method_of_ones_own_may_skip_steps_but_not_change_them(lake_model):
  task = lake_model.processor.task
  for written, is_doubted in [("", False), ("up down", False), ("down up", True), ("right", True)]:
    ending = "Hm. " + "".join(task.step_texts(written.split()))
    trace = Trace(steps=(), ending=ending, answer="C", passes=0)
    doubt = departure(trace, task, may_skip=True)
    assert bool(doubt) == is_doubted


def test_a_wall_that_one_cell_draws_stops_a_path_and_a_letter_may_be_missing():
  tiles = [
    art.tile(("right",), None, "agent", True),
    art.tile((), "B", None, False),
    art.tile((), "D", None, False),
    art.tile((), None, None, False),
  ]
  picture = mosaic(tiles, 2)
  assert MAZE.read_problem(picture, ["down"], [2], "drawn").answer == "D"
  assert "through a wall" in flaw("maze", picture, ["right"], [2])
  assert "through a wall" in flaw("maze", picture, ["up"], [2])


def test_a_wall_inside_a_room_is_a_flaw():
  room = problems("minibehavior", 1)[0]
  picture = room.frames[0].copy()
  picture[32:64, 32:64] = tile("wall")
  assert "none inside: see cell [1, 1]" in flaw("minibehavior", picture, room.actions)


@pytest.mark.parametrize("task", TASKS)
def test_a_true_trace_has_no_doubt_but_a_wrong_frame_or_answer_has(task):
  model = mvot_jax.load(f"{task}-small")
  images = model.image_tokenizer
  for problem in problems(task, 6):
    codes = [images.encode_known_frame(frame, problem.size) for frame in problem.frames]
    steps = [Step(text="", codes=x, caption="", decode=images.decode_frame) for x in codes]
    start = model.prompt(problem.frames[0], problem.actions)
    true = Trace(steps=tuple(steps[1:]), ending="", answer=problem.answer, passes=0, episode=start)

    def doubts(is_edited=False, true=true, **changes):
      trace = dataclasses.replace(true, **changes)
      return "; ".join(check_against_image(trace, model.processor, "drawn", is_edited).doubts)

    assert doubts() == doubts(is_edited=True, answer="Z") == ""
    assert "does not lead to Z" in doubts(answer="Z")
    assert "but the rules allow" in doubts(steps=tuple(steps))
    if problem.focus[0].agent != problem.focus[1].agent:
      assert "frame 1 is impossible" in doubts(steps=(steps[0], *steps[2:]))


def test_solve_gives_no_answer_that_is_doubtful(mvot_error, tmp_path):
  model, problem = mvot_jax.load("maze-small"), problems("maze", 1, sizes=[5])[0]
  assert model.solve(problem).doubts == ()
  assert "2 agents" in model.solve_picture(with_two_agents(problem), problem.actions).doubts[0]
  letters = [tuple(cell) for cell in problem.layout["letters"]]
  moves = next(n for n, focus in enumerate(problem.focus) if n and focus.agent not in letters)
  Image.fromarray(problem.frames[0]).resize((500, 500)).save(picture := tmp_path / "maze.jpg")
  actions = ",".join(problem.actions[:moves])
  error = mvot_error("solve", model="maze-small", image=picture, actions=actions, out=tmp_path)
  assert "no answer can be trusted, since the path ends at" in error
  assert "has no letter" in json.loads((tmp_path / "trace.json").read_text())["doubts"][0]
