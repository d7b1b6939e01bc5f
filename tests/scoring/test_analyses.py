import dataclasses

import numpy as np
import pytest
from scipy.spatial import distance

from mvot_jax.environments import game
from mvot_jax.environments.frozenlake.rules import TASK as FROZENLAKE
from mvot_jax.environments.registry import resolve_task
from mvot_jax.experiments.study import analyses
from mvot_jax.sampling.trace import Trace
from mvot_jax.scoring import interventions
from mvot_jax.scoring.evaluate import evaluate_teacher_forced
from mvot_jax.scoring.metrics import Result

LAKE = FROZENLAKE.game.from_json({"size": 3, "lake": "SFGFFHFFF"})


@pytest.mark.parametrize(
  ("old", "new", "cause"),
  [
    ("[[1, 2]]", "[[2, 2]]", "layout"),
    ("at [0, 0]", "at [1, 0]", "layout"),
    ("at [0, 1]", "at [1, 1]", "position"),
    ("2. Go right. The agent is at [0, 2]. 3. ", "2. ", "step"),
    ("is A.", "is C.", "answer"),
    (None, "", "endless"),
  ],
)
def test_a_chain_of_thought_is_blamed_on_its_first_wrong_sentence(old, new, cause):
  problem = FROZENLAKE.simulate(LAKE, ["right", "right"])
  task = FROZENLAKE.with_words(max_actions=9, numbered=True)
  written = analyses.true_chain(task, problem).replace(old, new) if old else new
  trace = Trace(steps=(), ending=written, answer="C", passes=0)
  result = Result(problem=problem, trace=trace, verdicts=(), ceiling=())
  assert analyses.classify_error(task, result) == cause
  assert analyses.misplaces_holes(result) == (old == "[[1, 2]]")


def test_overlaps_are_those_of_sets_of_nearest_neighbours():
  a = np.random.default_rng(0).normal(size=(30, 5))
  b = a[:, :4] * np.arange(1, 31)[:, None]
  ranked = [np.argsort(distance.cdist(x, x, "cosine"))[:, 1:] for x in (a, b)]
  expected = [
    np.mean([len(set(p[:k]) & set(q[:k])) / k for p, q in zip(*ranked, strict=True)])
    for k in (1, 7, 29)
  ]
  assert analyses.neighbour_overlaps(a, b, (1, 7, 29)) == pytest.approx(expected)
  assert expected[0] < expected[2] == 1


def test_the_ensemble_beats_both_models_though_their_probabilities_differ_in_scale():
  rng = np.random.default_rng(0)

  def attempts(scale):
    doubt = rng.normal(size=2000)
    is_right = rng.random(2000) > 1 / (1 + np.exp(-3 * doubt + 1))
    return analyses.Attempts(is_right, -scale * np.exp(doubt))

  validations, tests = ((attempts(100), attempts(0.01)) for _ in range(2))
  chosen = analyses.score_ensemble(validations, tests)
  assert chosen.mean() > max(test.is_right.mean() for test in tests) + 0.1
  assert chosen.mean() < (tests[0].is_right | tests[1].is_right).mean() - 0.02
  always_right = analyses.Attempts(np.ones(9, bool), np.zeros(9))
  assert analyses.calibrate(always_right, np.zeros(1)) > 0.99


@pytest.mark.parametrize("name", ["maze", "minibehavior", "frozenlake"])
def test_a_frozen_frame_is_expected_to_end_as_the_list_without_that_action_does(name):
  task = resolve_task(name)
  problems = game.generate_split(task, "test", 60, seed=0)
  trials = interventions.plan_trials(task, problems, "freeze", 5)
  assert trials
  for trial in trials:
    problem, step = trial.problem, trial.step
    shorter = problem.actions[: step - 1] + problem.actions[step:]
    assert task.simulate(task.game.from_json(problem.layout), shorter).answer == trial.expected
    assert trial.expected != problem.answer and 0 < step < len(problem.executed)


def test_a_model_that_reads_its_frames_follows_each_edit_through_solve(lake_model, lakes):
  for kind in ("replace", "freeze"):
    trials = interventions.plan_trials(FROZENLAKE, lakes, kind, 8)
    hooks = [interventions.edit_hook(lake_model, trial) for trial in trials]
    traces = [lake_model.solve(t.problem, edit=hook) for t, hook in zip(trials, hooks, strict=True)]
    assert sum(x.answer == t.expected for x, t in zip(traces, trials, strict=True)) >= 6


def test_teacher_forcing_scores_what_was_drawn_from_the_true_frame_before(lake_model):
  """The "true" frames jump to the bottom row, where no action leads."""
  problem = FROZENLAKE.simulate(LAKE, ["right", "right"])
  below = FROZENLAKE.simulate(LAKE, ["down", "down", "right", "right"])
  jumped = dataclasses.replace(
    problem,
    frames=[problem.frames[0], *below.frames[3:]],
    focus=(problem.focus[0], *below.focus[3:]),
  )
  (result,) = evaluate_teacher_forced(lake_model, [jumped])
  drawn = [step.image for step in result.trace.steps]
  np.testing.assert_array_equal(drawn, [problem.frames[1], below.frames[4]])
  assert [verdict.exact for verdict in result.verdicts] == [False, True]
