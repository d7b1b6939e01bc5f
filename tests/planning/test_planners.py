"""Planners as users meet them: the shipped ones, the commands, and hosted models."""

import base64
import io
import json
import re

import numpy as np
import pytest
from etils import epath
from PIL import Image

import mvot_jax
from mvot_jax.environments.formats import datasets
from mvot_jax.environments.registry import resolve_task
from mvot_jax.experiments.hosted.parsing import parse_plan
from mvot_jax.scoring.evaluate import Progress
from mvot_jax.sequences import methods

SEARCHING = {"model": "maze-planner", "objective": "grpo"}

pytestmark = pytest.mark.usefixtures("few_samples")


@pytest.fixture(scope="module")
def planner():
  return mvot_jax.load("frozenlake-planner")


@pytest.fixture(scope="module")
def lakes():
  """One of each length, and one with no path."""
  drawn = mvot_jax.draw_problems("frozenlake-plan", 11, split="test", sizes=[5])
  return sorted(drawn, key=lambda problem: len(problem.executed))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["frozenlake", "maze", "minibehavior"])
def test_a_shipped_planner_draws_the_true_search_on_a_grid_larger_than_it_trained_on(
  task, optimized
):
  model = mvot_jax.load(f"{task}-planner")
  problems = mvot_jax.draw_problems(f"{task}-plan", 2, split="test", sizes=[12], seed=1)
  assert max(model.image_tokenizer.sizes) == 10
  for problem, trace in zip(problems, model.solve_all(problems), strict=True):
    assert trace.answer == problem.answer and not trace.doubts
    np.testing.assert_array_equal([step.image for step in trace.steps], list(problem.search_frames))


def test_solve_plans_from_a_picture(mvot, mvot_error, lakes, tmp_path):
  for problem, status in [(lakes[0], "no_path"), (lakes[4], "planned")]:
    picture = Image.fromarray(problem.frames[0]).resize((333, 333))
    picture.save(image := tmp_path / "lake.jpg", quality=85)
    printed = mvot("solve", model="frozenlake-planner", image=image, out=tmp_path / status)
    record = json.loads((tmp_path / status / "trace.json").read_text())
    assert (record["status"], record["plan"]) == (status, list(problem.executed))
    assert printed.endswith(f" is {problem.answer}.\n")
    assert Image.open(tmp_path / status / "trace.gif").n_frames == 1 + len(problem.search_frames)
  assert "finds the moves" in mvot_error("solve", model="frozenlake-planner", actions="up")
  assert "unlike" in mvot_error("solve", model="maze-planner", image=image, out=tmp_path / "maze")


def test_a_picture_with_no_goal_is_an_error(planner, lakes):
  picture, at = lakes[4].frames[0].copy(), lakes[4].layout["lake"].index
  (y, x), (row, column) = (32 * np.array(divmod(at(kind), 5)) for kind in "GH")
  picture[y : y + 32, x : x + 32] = picture[row : row + 32, column : column + 32]
  with pytest.raises(mvot_jax.PlanError, match="0 goals") as raised:
    planner.solve_picture(picture)
  assert raised.value.trace.doubts == ("the picture shows 0 goals, not one",)


class Hasty(mvot_jax.Search):
  """Says at once that there is no path."""

  def next_part(self, episode):
    return None if episode.trace else mvot_jax.Text("The answer is no path.")


def test_a_plan_that_fails_is_an_error_but_is_scored_as_it_was_said(
  planner, lakes, mvot_error, tmp_path
):
  hasty, cause = planner.with_method(Hasty()), "says that there is no path, but there is one"
  assert hasty.solve(lakes[0]).replayed
  with pytest.raises(mvot_jax.PlanError, match=cause):
    hasty.solve(lakes[4])
  for trace in (hasty.solve(lakes[4], check=False), *hasty.solve_all([lakes[4]])):
    assert trace.answer == "no path" and cause in trace.doubts[0]
  with pytest.raises(mvot_jax.PlanError, match=cause):  # A hook that only looks is no edit.
    hasty.solve(lakes[4], edit_words=lambda _: None)
  edited = planner.solve(lakes[4], edit_words=lambda _: "The answer is no path.")
  assert edited.answer == "no path" and not edited.doubts
  scores = mvot_jax.evaluate(hasty, [lakes[0], lakes[4]])
  assert (scores["accuracy"], scores["no_path_found"], scores["unanswered"]) == (0.5, 1, 0)

  Image.fromarray(lakes[4].frames[0]).save(image := tmp_path / "lake.png")
  flags = {"model": "frozenlake-planner", "method": f"{__name__}:Hasty", "image": image}
  assert cause in mvot_error("solve", out=tmp_path, **flags)
  assert cause in json.loads((tmp_path / "trace.json").read_text())["doubts"][0]


def test_a_grid_beyond_the_limit_is_refused(planner, lakes, fixtures):
  with pytest.raises(ValueError, match=r"is 65x65.* grids of up to 64 cells"):
    planner.prompt(np.tile(lakes[4].frames[0], (13, 13, 1)))
  cells = np.tile(lakes[4].frames[0], (10, 10, 1))
  with pytest.raises(ValueError, match="need over 5100 positions; the model has 4096"):
    mvot_jax.load(fixtures / "v7/model").prompt(cells)


def test_a_trace_that_is_cut_off_at_the_goal_is_wrong_and_stays_so(planner, lakes, tmp_path):
  ((_, trace),) = planner.generate([planner.prompt(lakes[2].frames[0])], max_parts=8)
  assert (trace.plan, trace.status, trace.answer) == (list(lakes[2].executed), "cut_off", None)
  Progress(epath.Path(tmp_path)).add(0, trace)
  assert Progress(epath.Path(tmp_path)).read(lambda x: x)[0].record() == trace.record()


def test_a_greedy_planner_stops_in_a_loop(planner, lakes):
  class Stuck(mvot_jax.Search):
    def next_part(self, episode):
      is_words = isinstance(episode.parts[-1], mvot_jax.Text)
      return episode.prompt[-1] if is_words else mvot_jax.Text(generated=True)

  trace = planner.with_method(Stuck()).solve(lakes[4])
  assert trace.status == "cut_off" and len(trace.episode.trace) <= 6


def test_evaluate_reports_plans_beside_the_rule(mvot, lakes, tmp_path):
  datasets.write_dataset(epath.Path(tmp_path / "data"), {"test": lakes}, 0)
  mvot("evaluate", model="frozenlake-planner", data=tmp_path / "data", out=tmp_path)
  scores = json.loads((tmp_path / "metrics.json").read_text())
  assert [scores[x] for x in ("accuracy", "reached", "shortest", "illegal")] == [1, 1, 1, 0]
  assert (
    scores["solvable"] == 10 and scores["towards_goal"]["shortest"] <= 1 - scores["detours"] / 10
  )
  assert list(scores["by_length"]) == [str(length) for length in range(1, 11)]
  lines = map(json.loads, (tmp_path / "predictions.jsonl").read_text().splitlines())
  assert [line["plan"] for line in lines] == [list(problem.executed) for problem in lakes]
  assert "Walking towards the goal" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("method", "frames"), [("moves", 0), ("mvot", 3), ("search", 6)])
def test_each_way_to_plan_has_the_same_prompt_and_plan(planner, hub_model, lakes, method, frames):
  for model in (planner, hub_model):
    model = model.with_task("frozenlake-plan").with_method(method, "latest")
    episode = model.episode(lakes[3])
    assert sum(isinstance(part, mvot_jax.Image) for part in episode.trace) == frames
    assert model.processor.task.parse(episode).plan == list(lakes[3].executed)
    assert episode.actions == () and "Go " not in episode.prompt[0].text
    assert model.pack([episode]).weights.any()


@pytest.mark.parametrize("task", ["maze", "mathworld", "gym-CliffWalking-v1", "jsonl"])
def test_the_method_moves_is_refused_where_the_moves_are_given(task):
  methods.check_fits_tasks(methods.Moves(), [resolve_task("maze-plan")])
  with pytest.raises(ValueError, match=f"{task} gives its moves in the prompt"):
    methods.check_fits_tasks(methods.Moves(), [resolve_task("maze-plan"), resolve_task(task)])


def test_no_model_is_given_a_method_that_does_not_fit_its_task(planner, lake_model, hub_model):
  for make, cause in [
    (lambda: lake_model.with_method("moves"), "only copy them"),
    (lambda: lake_model.with_method(mvot_jax.Moves()), "only copy them"),
    (lambda: mvot_jax.load("frozenlake-small", method="moves"), "only copy them"),
    (lambda: hub_model.with_method("moves").with_task("maze"), "only copy them"),
    (lambda: lake_model.with_method("search"), "search is for planning"),
    (lambda: planner.with_method("direct", "latest"), "use --method=moves"),
  ]:
    with pytest.raises(ValueError, match=cause):
      make()


@pytest.mark.slow
def test_moves_in_words_are_learned_by_heart(lakes, optimized):
  model = mvot_jax.new_model(chosen := lakes[:4], method="moves", width=32, layers=1)
  model = mvot_jax.Trainer(model, batch_size=4).fit(list(map(model.episode, chosen)), 300)
  assert [trace.answer for trace in model.solve_all(chosen)] == [x.answer for x in chosen]


@pytest.mark.parametrize(
  ("flags", "cause"),
  [
    ({"task": "maze-plan", "method": "direct"}, "use --method=moves"),
    ({"task": "maze", "method": "search"}, "search is for"),
    ({"task": "maze-plan", "art": "gymnasium"}, "draws only frozenlake"),
    ({"task": "maze-plan", "art": "oil"}, "unknown art"),
    ({"task": "maze", "random_walks": True}, "planning task"),
    ({"task": "maze-plan", "heads": 16}, "heads of 8 channels"),
    ({"task": "maze-plan", "reward": "progress"}, "--objective=grpo"),
    ({"task": "maze-plan", "objective": "grpo"}, "needs a --model"),
    ({"model": "maze-small", "objective": "grpo", "reward": "progress"}, "for planning tasks"),
    ({"model": "maze-small", "objective": "grpo", "reward": "luck"}, "unknown reward"),
    ({"model": "maze-small", "objective": "grpo", "reward": "math:sqrt"}, "a problem and a trace"),
    (SEARCHING | {"reward": "progress", "rollout_parts": 2}, "use whole rollouts"),
    ({"model": "maze-small", "objective": "grpo", "round_trips": 3}, "--round_trips has no effect"),
  ],
)
def test_flags_that_do_not_fit_are_refused(mvot_error, tmp_path, flags, cause):
  assert cause in mvot_error("train", sizes=4, out=tmp_path, **flags)


@pytest.mark.parametrize(
  ("reply", "plan"),
  [
    ("<ANSWER>up, left</ANSWER>", "up, left"),
    (
      "<think><ANSWER>up</ANSWER></think>Not <answer>down</answer> but <answer>**RRD**</answer>",
      "right, right, down",
    ),
    (r"So \boxed{\text{Left, Left}}.", "left, left"),
    ("There are holes.\nThe plan is: go up, then go right.", "up, right"),
    ("down, down", "down, down"),
    ("<ANSWER>No path.</ANSWER>", "no path"),
    ("<ANSWER>There's no path</ANSWER>", "no path"),
    ("<ANSWER>up \u2192 up \u2192 left</ANSWER>", "up, up, left"),
    ("No path to the left is safe, so go up, then right.", None),
    ("<ANSWER>jump</ANSWER>", None),
    ("<ANSWER></ANSWER>", None),
    ("I might go up, but I cannot tell.", None),
  ],
)
def test_a_hosted_models_plan_is_read(reply, plan):
  assert parse_plan(reply, resolve_task("frozenlake-plan").wording.actions) == plan


@pytest.mark.parametrize("mode", ["direct", "plugin"])
def test_a_hosted_model_plans_with_and_without_the_search(mvot, server, lakes, tmp_path, mode):
  datasets.write_dataset(epath.Path(tmp_path / "data"), {"test": lakes[:3]}, 0)
  replies = iter(["<ANSWER>no path</ANSWER>", f"<ANSWER>{lakes[1].answer}</ANSWER>", "Hm."])
  server.respond = lambda _: next(replies)
  flags = {"base_url": server.url, "data": tmp_path / "data", "concurrency": 1, "out": tmp_path}
  mvot("hosted", model="m", mode=mode, **flags)
  for lake, request in zip(lakes, server.requests, strict=False):
    urls = re.findall(r'base64,([^"]+)', json.dumps(request))
    shown = [np.asarray(Image.open(io.BytesIO(base64.b64decode(url)))) for url in urls]
    search = [lake.search_frames[-1 - len(lake.executed)]] * (mode == "plugin")
    np.testing.assert_array_equal(shown, [lake.frames[0], *search])
  scores = json.loads((tmp_path / "metrics.json").read_text())
  assert [scores[x] for x in ("accuracy", "shortest", "no_path_found")] == [2 / 3, 1 / 2, 1]
  lines = map(json.loads, (tmp_path / "predictions.jsonl").read_text().splitlines())
  assert [line["status"] for line in lines] == ["no_path", "planned", "cut_off"]


def test_a_hosted_model_has_each_of_its_moves_drawn(mvot, server, planner, lakes, tmp_path):
  datasets.write_dataset(epath.Path(tmp_path / "data"), {"test": [lake := lakes[1]]}, 0)
  planner.with_method("mvot").save(tmp_path / "drawer")
  replies = iter([f"Action: {lake.answer}", f"Action: up\n<ANSWER>{lake.answer}</ANSWER>"])
  server.respond = lambda _: next(replies)
  flags = {"base_url": server.url, "data": tmp_path / "data", "drawer": tmp_path / "drawer"}
  mvot("hosted", model="m", mode="plugin", out=tmp_path / "out", **flags)
  line = json.loads((tmp_path / "out/predictions.jsonl").read_text())
  assert line["actions"] == line["plan"] == list(lake.executed)
  assert json.dumps(server.requests[1]).count("base64,") == 2
