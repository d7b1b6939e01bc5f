import collections

import numpy as np
import pytest

from mvot_jax.environments import frozenlake, maze, minibehavior, sampling
from mvot_jax.environments.simulation import simulate
from mvot_jax.environments.tasks import get_task


@pytest.mark.slow
@pytest.mark.parametrize(
  ("task", "sizes", "mean_actions", "answers"),
  [
    (maze, {3, 4, 5, 6}, 9.11, [1187, 1269, 1305, 1246]),
    (minibehavior, {7, 8, 9, 10}, 7.83, [3321, 1092, 1456, 531]),
    (frozenlake, {3, 4, 5, 6}, 6.56, [3043, 2377, 1426]),
  ],
)
def test_statistics_are_within_a_tenth_of_the_papers(task, sizes, mean_actions, answers):
  problems = sampling.draw_split(task, "train", sum(answers), seed=0)
  assert len({problem.key for problem in problems}) == len(problems)
  assert {problem.size for problem in problems} == sizes
  assert np.mean([len(p.actions) for p in problems]) == pytest.approx(mean_actions, rel=0.1)
  assert np.mean([len(p.executed) for p in problems]) == pytest.approx(mean_actions, rel=0.1)
  counts = collections.Counter(problem.answer for problem in problems)
  assert [counts[letter] for letter in sorted(counts)] == pytest.approx(answers, rel=0.1)


def test_a_seed_gives_one_dataset():
  first, again, other = (sampling.draw_dataset(frozenlake, 30, seed) for seed in (1, 1, 2))
  assert first == again != other


def test_training_never_draws_a_test_problem_even_where_there_are_few():
  def route(problem):
    return tuple(focus.agent for focus in problem.focus)

  rng = np.random.default_rng(0)
  drawn = {route(sampling.draw_for_training(maze, rng, {3: 1}, 0.5)) for _ in range(3000)}
  test = {route(problem) for problem in sampling.draw_split(maze, "test", 40, seed=9, sizes=[3])}
  assert len(drawn) > 400  # Of 644 paths.
  assert not drawn & test


def test_held_out_problems_are_not_drawn():
  def keys(held_out):
    rng = np.random.default_rng(0)
    return {sampling.draw_for_training(maze, rng, {3: 1}, 0, held_out).key for _ in range(50)}

  assert not keys(()) & keys(keys(()))


def test_unexecuted_actions_do_not_make_another_problem():
  state = frozenlake.from_layout({"size": 3, "lake": "SHFFFFFFG"})
  short, padded = (simulate(frozenlake, state, ["right", *extra]) for extra in ([], ["up"]))
  assert short.key == padded.key


def test_asking_for_more_problems_than_exist_fails():
  with pytest.raises(ValueError, match=r"found only \d+ different maze problems"):
    sampling.draw_split(maze, "test", 200, seed=0, sizes=[3])


def test_a_subset_spans_the_whole_list():
  assert sampling.spread(list(range(8)), 4) == [0, 2, 4, 6]
  assert sampling.spread([1, 2], 5) == [1, 2]


def test_a_seed_gives_the_broad_problems_that_it_always_gave():
  train = sampling.draw_dataset(minibehavior, 40, seed=0, broad=True)["train"]
  assert [sum(p.answer == letter for p in train) for letter in "ABCD"] == [20, 6, 5, 1]


def test_broad_answers_steer_broad_problems_only():
  task, rng = minibehavior, np.random.default_rng(0)
  plain, broad = (
    {sampling.draw_for_training(task, rng, {7: 1}, share, (), {"D": 1}).answer for _ in range(20)}
    for share in (0, 1)
  )
  assert "A" in plain and broad == {"D"}


@pytest.mark.parametrize("name", ["maze", "minibehavior"])
def test_unusual_lists_are_unlike_the_usual_ones(name):
  def is_unusual(problem):
    if name == "maze":
      return len({focus.agent for focus in problem.focus}) < len(problem.focus)
    deeds = [action for action in problem.actions if action in ("pick up", "drop", "toggle")]
    return deeds != ["pick up", "drop", "toggle"]

  usual, unusual = (
    np.mean(list(map(is_unusual, sampling.draw_split(get_task(name), "test", 80, 0, unusual=kind))))
    for kind in (False, True)
  )
  assert usual == 0 and unusual > 0.6
