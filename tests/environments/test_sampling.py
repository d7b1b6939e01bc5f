import collections

import numpy as np
import pytest
from sources import fresh_problems

from mvot_jax import splits
from mvot_jax.environments import game
from mvot_jax.environments.frozenlake.rules import TASK as FROZENLAKE
from mvot_jax.environments.maze.rules import TASK as MAZE
from mvot_jax.environments.minibehavior.rules import TASK as MINIBEHAVIOR
from mvot_jax.environments.registry import resolve_task


@pytest.mark.slow
@pytest.mark.parametrize(
  ("task", "sizes", "mean_actions", "answers"),
  [
    (MAZE, {3, 4, 5, 6}, 9.11, [1187, 1269, 1305, 1246]),
    (MINIBEHAVIOR, {7, 8, 9, 10}, 7.83, [3321, 1092, 1456, 531]),
    (FROZENLAKE, {3, 4, 5, 6}, 6.56, [3043, 2377, 1426]),
  ],
)
def test_statistics_are_within_a_tenth_of_the_papers(task, sizes, mean_actions, answers):
  problems = game.generate_split(task, "train", sum(answers), seed=0)
  assert len({problem.key for problem in problems}) == len(problems)
  assert {problem.size for problem in problems} == sizes
  assert np.mean([len(p.actions) for p in problems]) == pytest.approx(mean_actions, rel=0.1)
  assert np.mean([len(p.executed) for p in problems]) == pytest.approx(mean_actions, rel=0.1)
  counts = collections.Counter(problem.answer for problem in problems)
  assert [counts[letter] for letter in sorted(counts)] == pytest.approx(answers, rel=0.1)


def test_a_seed_gives_one_dataset():
  first, again, other = (game.generate_dataset(FROZENLAKE, 30, seed) for seed in (1, 1, 2))
  assert first == again != other


def test_training_never_draws_a_test_problem_even_where_there_are_few():
  def route(problem):
    return tuple(focus.agent for focus in problem.focus)

  drawn = set(map(route, fresh_problems(MAZE, 3000, [3], broad_share=0.5)))
  test = {route(problem) for problem in game.generate_split(MAZE, "test", 40, seed=9, sizes=[3])}
  assert len(drawn) > 400  # Of 644 paths.
  assert not drawn & test


def test_held_out_problems_are_not_drawn():
  usual = fresh_problems(MAZE, 50, [3])
  others = fresh_problems(MAZE, 50, [3], held_out=usual)
  assert not {x.key for x in usual} & {x.key for x in others}


def test_unexecuted_actions_do_not_make_another_problem():
  state = FROZENLAKE.game.from_json({"size": 3, "lake": "SHFFFFFFG"})
  short, padded = (FROZENLAKE.simulate(state, ["right", *extra]) for extra in ([], ["up"]))
  assert short.key == padded.key


def test_asking_for_more_problems_than_exist_fails():
  with pytest.raises(ValueError, match=r"found only \d+ different maze problems"):
    game.generate_split(MAZE, "test", 200, seed=0, sizes=[3])


def test_a_subset_spans_the_whole_list():
  assert splits.spread(list(range(8)), 4) == [0, 2, 4, 6]
  assert splits.spread([1, 2], 5) == [1, 2]


def test_a_seed_gives_the_broad_problems_that_it_always_gave():
  train = game.generate_dataset(MINIBEHAVIOR, 40, seed=0, broad=True)["train"]
  assert [sum(p.answer == letter for p in train) for letter in "ABCD"] == [20, 6, 5, 1]


def test_broad_answers_steer_broad_problems_only():
  plain, broad = (
    {x.answer for x in fresh_problems(MINIBEHAVIOR, 20, [7], share, broad_answers={"D": 1})}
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
    np.mean(
      list(map(is_unusual, game.generate_split(resolve_task(name), "test", 80, 0, unusual=kind)))
    )
    for kind in (False, True)
  )
  assert usual == 0 and unusual > 0.6
