"""Searches, votes, the imagined environment and the closed loop, judged by the simulators."""

import collections
import dataclasses
import json

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from PIL import Image

import mvot_jax
from mvot_jax.environments.frozenlake.rules import TASK as FROZENLAKE
from mvot_jax.environments.frozenlake.rules import FrozenLake, State
from mvot_jax.imagining import searches, voting
from mvot_jax.imagining.closed_loop import act

DETOUR = State(4, "SHGFFHHFFHFFFFFH", (0, 0))
AROUND = ["down"] * 3 + ["right"] * 2 + ["up", "right", "up", "up", "left"]
WALLED = State(3, "SFHFHFHFG", (0, 0))


@pytest.fixture(scope="module")
def model():
  return mvot_jax.load("frozenlake-small")


@pytest.fixture(scope="module")
def planner():
  return mvot_jax.load("frozenlake-planner")


@pytest.mark.parametrize("search", [mvot_jax.search, mvot_jax.beam_search])
def test_it_finds_the_only_way_with_no_simulator(model, search, monkeypatch):
  prompt, events = model.prompt(FROZENLAKE.render(DETOUR)), []
  step, result = FrozenLake.step, searches._result
  monkeypatch.setattr(FrozenLake, "step", lambda *x: events.append("step") or step(*x))
  monkeypatch.setattr(searches, "_result", lambda *x: events.append("found") or result(*x))
  trace = search(model, prompt, 300)
  assert (trace.plan, trace.status, trace.doubts, trace.replayed) == (AROUND, "planned", (), True)
  assert events[:2] == ["found", "step"]
  parents = {node.parent for node in trace.tree}
  assert len({node.key for node in parents}) == len(parents)  # No frame is followed twice.
  assert trace.nodes == len(trace.tree) <= 4 * len(parents)
  assert model.pack([trace.episode]).weights.sum() > 10 * 16


@pytest.mark.parametrize("search", [mvot_jax.search, mvot_jax.beam_search])
def test_a_planner_is_not_misled_by_what_unlikely_moves_draw(planner, search):
  lakes = mvot_jax.draw_problems("frozenlake-plan", 12, split="test")
  for lake in sorted(lakes, key=lambda lake: len(lake.executed))[::4]:
    assert search(planner, lake.frames[0]).answer == lake.answer


def test_a_thought_may_repeat_a_frame(planner):
  (lake,) = mvot_jax.draw_problems("frozenlake-plan", 1, sizes=[4])
  root = planner.session().root(planner.prompt(lake.frames[0]))
  thought, blocked = (dataclasses.replace(root, action=action) for action in ("", "up"))
  assert searches._unseen([thought, blocked], {root.key: 0.0}) == [thought]
  assert searches._unseen([blocked], {root.key: -9.0}) == [blocked]


def test_it_stops_at_its_budget_or_when_no_frame_is_new(model):
  short = mvot_jax.search(model, FROZENLAKE.render(DETOUR), budget=13)
  assert (short.nodes, short.answer, short.plan, short.status) == (13, None, [], "cut_off")
  walled = mvot_jax.search(model, FROZENLAKE.render(WALLED))
  assert walled.answer is None and walled.nodes < 50


@pytest.mark.parametrize(
  "search", [mvot_jax.search, lambda *x, **more: mvot_jax.beam_search(*x, width=1, **more)]
)
def test_a_good_score_saves_frames(model, search):
  picture = FROZENLAKE.render(State(4, "S" + "F" * 14 + "G", (0, 0)))

  def score(node):
    moves = collections.Counter(node.episode.actions)
    return min(moves["down"], 3) + min(moves["right"], 3) - moves["up"] - moves["left"]

  guided = search(model, picture, score=score)
  assert sorted(guided.plan) == ["down"] * 3 + ["right"] * 3
  assert 3 * guided.nodes < mvot_jax.search(model, picture).nodes
  with pytest.raises(ValueError, match="must return a number"):
    search(model, picture, score=lambda node: None)


def test_a_plan_that_works_only_in_imagination_has_doubts(model):
  trace = mvot_jax.search(model, FROZENLAKE.render(WALLED), goal="B")
  assert (trace.answer, len(trace.plan), trace.doubts) == ("B", 2, ())
  node = next(x for x in trace.tree if x.answer == "B")
  claim = dataclasses.replace(node.episode.parts[-1], text="The answer is A.")
  wishful = dataclasses.replace(node, episode=node.episode.before(-1).then(claim))
  assert "does not lead to A" in searches._result(model, wishful, [wishful]).doubts[0]


@pytest.mark.slow
def test_the_commands_search_and_act(mvot, mvot_error, tmp_path):
  Image.fromarray(FROZENLAKE.render(DETOUR)).save(picture := tmp_path / "lake.png")
  flags = {"model": "frozenlake-small", "image": picture, "out": tmp_path / "solved"}
  assert f"The plan is {', '.join(AROUND)}." in mvot("solve", search=300, **flags)
  assert "another run" in mvot_error("solve", search=200, **flags)
  assert "found no plan" in mvot_error("solve", search=5, **flags | {"out": tmp_path / "short"})
  assert "leave out --actions" in mvot_error("solve", search=5, actions="up", **flags)

  mvot("generate", task="frozenlake-plan", sizes=4, count=60, out=(data := tmp_path / "data"))
  flags = {"model": "frozenlake-planner", "data": data}
  assert "true simulator reaches" in mvot("evaluate", search=100, out=tmp_path / "a", **flags)
  scores = json.loads((tmp_path / "a/metrics.json").read_text())
  found = scores["search"]
  assert (scores["accuracy"], scores["mode"], found["only_in_imagination"]) == (
    1,
    "free-running",
    0,
  )
  moves = [len(x.executed) for x in mvot_jax.read_problems(data) if x.executed]
  for most, share in found["reached_within"].items():  # It draws a ring and a frame for each move.
    assert share == np.mean([2 * count <= int(most) for count in moves])
  assert found["true_search_within"]["1"] < found["true_search_within"]["100"] == 1
  assert "closed-loop" in mvot("evaluate", closed_loop=True, out=tmp_path / "b", **flags)
  assert "Closed-loop" in (tmp_path / "b/report.html").read_text()
  assert json.loads((tmp_path / "b/metrics.json").read_text())["v_acc"] is None
  assert "another run" in mvot_error("evaluate", out=tmp_path / "b", **flags)
  mvot("compare " + str(tmp_path / "b"), out=tmp_path / "c")
  assert "accuracy is closed-loop" in (tmp_path / "c/report.html").read_text()
  assert "with search=100" in mvot("compare " + str(tmp_path / "a"), out=tmp_path / "c")
  both = mvot_error("evaluate", search=5, closed_loop=True, out=tmp_path / "d", **flags)
  assert "do not go together" in both


def test_a_closed_loop_shows_the_true_frames_and_no_search(planner, monkeypatch):
  lakes = mvot_jax.draw_problems("frozenlake-plan", 6, split="test", sizes=[4])
  shown, generate = [], mvot_jax.Model.generate
  monkeypatch.setattr(
    mvot_jax.Model, "generate", lambda m, x, **k: shown.extend(x) or generate(m, x, **k)
  )
  traces = dict(act(planner, lakes, [planner.prompt(lake.frames[0]) for lake in lakes]))
  for index, lake in enumerate(lakes):
    assert traces[index].answer == lake.answer
    for step, true in zip(traces[index].steps, lake.frames[1:], strict=True):
      assert np.abs(step.image.astype(int) - true).max() < 8
  assert len(shown) == sum(max(1, len(lake.executed)) for lake in lakes)
  assert not any(episode.trace for episode in shown)
  rooms = mvot_jax.draw_problems("minibehavior-plan", 1, split="test")
  with pytest.raises(ValueError, match="halfway through its job"):
    mvot_jax.evaluate(mvot_jax.load("minibehavior-planner"), rooms, closed_loop=True)


def test_a_closed_loop_puts_the_true_frame_in_place_of_a_drawn_one(planner, monkeypatch):
  lakes = mvot_jax.draw_problems("frozenlake-plan", 6, split="test", sizes=[4])
  lake = max(lakes, key=lambda lake: len(lake.executed))

  def generate(model, contexts, max_parts):  # It makes the right move only after the true frame.
    (context,), step = contexts, len(contexts[0].trace) // 2
    assert max_parts == 1 and np.array_equal(context.parts[-1].pixels, lake.frames[step])
    episode = context.then(mvot_jax.Text(f"Go {lake.executed[step]}. ", generated=True))
    yield 0, mvot_jax.Trace(steps=(), ending="", answer=None, passes=1, episode=episode)

  monkeypatch.setattr(mvot_jax.Model, "generate", generate)
  model = planner.with_method("mvot")
  ((_, trace),) = act(model, [lake], [model.prompt(lake.frames[0])])
  assert (trace.answer, trace.passes) == (lake.answer, len(lake.executed))


def test_a_vote_takes_the_likeliest_trace_of_the_commonest_answer(lake_model, lakes):
  problems, sampling = lakes[:2], {"temperature": 2.0, "seed": 3}
  traces = lake_model.solve_all(problems, samples=4, **sampling)
  winners = [voting._winner(traces[:4]), voting._winner(traces[4:])]
  won = mvot_jax.vote(lake_model, problems[1].frames[0], problems[1].actions, samples=4, **sampling)
  assert won.log_probability == pytest.approx(winners[1].log_probability, abs=1e-3)
  scorer = lambda _, trace: {"likelihood": trace.log_probability}  # noqa: E731
  scores = mvot_jax.evaluate(lake_model, problems, votes=4, scorer=scorer, **sampling)
  expected = np.mean([trace.log_probability for trace in winners])
  assert scores["scores"]["likelihood"] == pytest.approx(expected, abs=1e-3)
  assert (scores["strategy"], scores["sampling"]["temperature"]) == ({"votes": 4}, 2)

  def trace(answer, log_probability):
    return dataclasses.replace(traces[0], answer=answer, log_probability=log_probability)

  cast = [trace(None, 0)] * 3 + [trace("A", -1), trace("B", -9), trace("B", -5)]
  assert voting._winner(cast) is cast[-1]
  assert voting._winner(cast[:-1]) is cast[3]
  with pytest.raises(ValueError, match="give a temperature"):
    mvot_jax.evaluate(lake_model, problems, votes=3)


def test_the_imagined_environment_passes_gymnasiums_checker_and_follows_the_rules(model):
  env = mvot_jax.ImaginedEnv(model, FROZENLAKE.render(DETOUR), render_mode="rgb_array")
  with pytest.warns(UserWarning, match="alternative render modes"):
    check_env(env)
  for moves, reward, answer in [(AROUND, 1, "A"), (["up", "right"], 0, "B")]:
    env.reset()
    true = FROZENLAKE.simulate(DETOUR, moves)
    *before, last = [env.step(env.actions.index(move)) for move in moves]
    assert [step[1:] for step in before] == [(0, False, False, {})] * len(before)
    assert last[1:] == (reward, True, False, {"answer": answer})
    assert np.abs(last[0].astype(int) - true.frames[-1]).max() < 8
  env.reset()
  endless = [env.step(env.actions.index("up"))[2:4] for _ in range(FROZENLAKE.max_actions)]
  assert endless == [(False, False)] * 31 + [(False, True)]
