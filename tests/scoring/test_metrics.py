import itertools

import numpy as np
import pytest
import scipy.stats
from gymnasium_episodes import write_episodes

from mvot_jax import Step, Trace, read_problems
from mvot_jax.environments import game
from mvot_jax.environments.frozenlake.rules import TASK as FROZENLAKE
from mvot_jax.environments.registry import resolve_task
from mvot_jax.experiments.report.page import render_report
from mvot_jax.intervals import wilson_interval
from mvot_jax.scoring.frames import cells_differ, judge_frames
from mvot_jax.scoring.metrics import Result, summarize
from mvot_jax.tokenizers import image_ops


def lake(actions, tiles="SFFFFFFFG", id=""):
  return FROZENLAKE.simulate(FROZENLAKE.game.from_json({"size": 3, "lake": tiles}), actions, id)


def result(problem, frames, answer, text=""):
  steps = tuple(Step(text=text, codes=frame, caption="", decode=np.asarray) for frame in frames)
  return Result(
    problem=problem,
    trace=Trace(steps=steps, ending="", answer=answer, passes=0),
    verdicts=judge_frames(problem, problem.frames, frames),
    ceiling=judge_frames(problem, problem.frames, problem.frames[1:]),
  )


@pytest.mark.parametrize(("successes", "count"), [(0, 10), (7, 12), (500, 500), (471, 500)])
def test_intervals_match_scipy(successes, count):
  expected = scipy.stats.binomtest(successes, count).proportion_ci(method="wilson")
  assert wilson_interval(successes, count) == pytest.approx(tuple(expected), abs=1e-6)


def test_scores_of_traces_with_known_faults():
  actions = ["right", "down", "down", "right"]
  problem = lake(actions)
  true = list(problem.frames[1:])
  with_extra_hole = list(lake(actions, "SFHFFFFFG").frames[1:])
  results = [
    result(problem, true, "A"),
    result(problem, [true[0], true[0], true[2], true[3]], "A"),  # The agent lags once.
    result(problem, [*true[:3], with_extra_hole[3]], "B"),
    result(problem, true[:1], None),
    result(problem, [*true, true[3]], "A"),
  ]
  scores = summarize(results)
  assert [r.first_wrong_frame for r in results] == [None, 2, 4, 2, 5]
  assert (scores["accuracy"], scores["unanswered"]) == (3 / 5, 1)
  assert scores["v_acc"] == (4 + 3 + 4 + 1 + 4) / 21
  assert (scores["v_red"], scores["v_red_episodes"]) == (2 / 17, 2 / 5)
  assert scores["v_steps"] == (4 + 1 + 4 + 1 + 4) / 5
  assert scores["v_ratio"] == pytest.approx(14 / 20)
  assert scores["tokenizer_ceiling"]["v_acc"] == 1


def check_true_frames_pass_and_frozen_ones_fail(problems):
  for problem in problems:
    frames = list(problem.frames)
    assert all(verdict.exact for verdict in judge_frames(problem, frames, frames[1:]))
    moves = [a.agent != b.agent for a, b in itertools.pairwise(problem.focus)]
    lagging = judge_frames(problem, frames, frames[:-1])
    assert not any(verdict.agent_right for verdict in itertools.compress(lagging, moves))


@pytest.mark.parametrize("name", ["maze", "minibehavior", "frozenlake"])
def test_reading_our_art(name):
  problems = game.generate_split(resolve_task(name), "train", 60, seed=0)
  check_true_frames_pass_and_frozen_ones_fail(problems)
  seen = [image_ops.cell_features(frame, p.size) for p in problems for frame in p.frames]
  distinct = {tile.tobytes(): tile for frame in seen for tile in frame}
  tiles = np.reshape(list(distinct.values()), (-1, 256, 3))
  assert all(cells_differ(tiles, tile).sum() == len(tiles) - 1 for tile in tiles)


def test_reading_gymnasiums_art(tmp_path):
  write_episodes(tmp_path, 20)
  check_true_frames_pass_and_frozen_ones_fail(read_problems(tmp_path))


def test_reading_the_authors_art(authors_samples):
  check_true_frames_pass_and_frozen_ones_fail(read_problems(authors_samples))


def test_the_report_marks_a_failure_and_keeps_text_as_text():
  problem = lake(["right", "down"], id="<script>alert(1)</script>")
  results = [result(problem, [problem.frames[1]] * 2, "A", text="<b>go</b>")]
  page = render_report(
    {"task": "t", "method": "mvot", "frames": "drawn", **summarize(results)}, results, []
  )
  assert page.count("<b>first wrong frame</b>") == 1
  assert "&lt;script&gt;" in page and "<script" not in page and "<b>go" not in page
