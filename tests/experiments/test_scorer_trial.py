"""A scorer with a bug fails before the long work, and the error says where the bug is."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

import mvot_jax
from mvot_jax.scoring.metrics import score_trace, true_trace, try_scorer

SCORERS = """import json

def misspelt(problem, trace):
  return {"steps": len(trace.stepz)}

def in_a_library(problem, trace):
  return json.loads(trace.ending)

def one_parameter(trace):
  return {}

class NoNumber:
  def __call__(self, problem, trace):
    return {"answer": trace.answer}
"""


@pytest.fixture(scope="module")
def scorers(tmp_path_factory):
  (path := tmp_path_factory.mktemp("scorers") / "buggy_scorers.py").write_text(SCORERS)
  return path


@pytest.mark.parametrize(
  ("name", "line", "cause"),
  [
    ("misspelt", 4, "AttributeError"),
    ("in_a_library", 7, "JSONDecodeError"),
    ("one_parameter", 9, "TypeError"),
    ("NoNumber", 13, "not a number"),
  ],
)
def test_evaluate_names_the_line_before_it_decodes(
  mvot_error, fixtures, scorers, tmp_path, monkeypatch, name, line, cause
):
  monkeypatch.delattr(mvot_jax.Model, "generate")
  flags = {"model": fixtures / "v1/model", "data": fixtures / "v1/frozenlake", "out": tmp_path}
  error = mvot_error("evaluate", scorer=f"{scorers}:{name}", **flags)
  assert f"{scorers}, line {line})" in error and cause in error


def test_run_tries_the_scorer_before_its_first_step(mvot_error, fixtures, scorers, tmp_path):
  flags = {"data": fixtures / "original_splits/a", "width": 8, "picture_side": 16}
  error = mvot_error("run", scorer=f"{scorers}:misspelt", steps=1, out=tmp_path / "run", **flags)
  assert f"{scorers}, line 4" in error
  assert not (tmp_path / "run/checkpoints").exists()


def test_the_trial_has_the_trace_that_a_perfect_model_samples(lake_model, lakes):
  sampled, true = lake_model.solve(lakes[0]), true_trace(lake_model, lakes[0])
  assert json.dumps(true.record()) == json.dumps(sampled.record())
  assert [x.ids for x in true.episode.trace] == [x.ids for x in sampled.episode.trace]


def test_a_planners_scorer_gets_a_plan():
  plans = []
  problems = mvot_jax.draw_problems("frozenlake-plan", 2, sizes=[4])
  model = mvot_jax.load("frozenlake-planner")
  try_scorer(lambda _, trace: plans.append(tuple(trace.plan)) or {}, model, problems)
  assert plans == [problem.executed for problem in problems]


def test_a_score_may_be_one_number_in_an_array(lake_model, lakes):
  trace = true_trace(lake_model, lakes[0])
  arrays = {"correct": jnp.bool(False), "half": jnp.bfloat16(0.5), "two": np.array([2])}
  assert score_trace(lambda *_: arrays, lakes[0], trace) == {"correct": 0, "half": 0.5, "two": 2}
  for value in (np.zeros(2), jnp.float32("nan")):
    with pytest.raises(ValueError, match="not a number"):
      score_trace(lambda *_, value=value: {"score": value}, lakes[0], trace)
