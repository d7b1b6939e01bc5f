import collections
import itertools
import json
import types

import numpy as np
import pytest

import mvot_jax
from mvot_jax.data.source import Mixture, Streamed


def counting(task):
  def read(first=0):
    return (types.SimpleNamespace(task=task, number=n) for n in itertools.count(first))

  named = types.SimpleNamespace(name=task)
  return Streamed(task=named, read_from=read, in_order=read, rows=9, max_held=9)


def test_parts_have_their_shares_and_a_stream_misses_no_row_across_pools():
  corpus, rng = (
    Mixture.from_weights([counting(x) for x in "abc"], [3, 1, 0.5]),
    np.random.default_rng(0),
  )
  pools = (itertools.islice(corpus.read(rng, first), 128) for first in range(0, 2304, 128))
  numbers = collections.defaultdict(list)
  for problem in itertools.chain.from_iterable(pools):
    numbers[problem.task].append(problem.number)
  assert all(each == list(range(len(each))) for each in numbers.values())
  np.testing.assert_allclose([len(numbers[x]) for x in "abc"], [1536, 512, 256], atol=2)


@pytest.mark.slow
@pytest.mark.usefixtures("few_samples")
def test_one_model_takes_a_task_and_a_file_and_is_scored_on_each(mvot, fixtures, tmp_path):
  mvot("generate", task="maze", sizes=3, count=100, out=tmp_path / "mazes")
  tiny = {"width": 16, "layers": 1, "heads": 2, "validation_rows": 2, "window": 0}
  mvot(
    "run", mix=f"frozenlake=3,{tmp_path}/mazes", steps=1, test_count=2, out=tmp_path / "run", **tiny
  )
  scores = json.loads((tmp_path / "run/metrics.json").read_text())["by_task"]
  assert {name: each["task"] for name, each in scores.items()} == {
    "frozenlake": "frozenlake",
    "mazes": "maze",
  }
  assert 'href="mazes/report.html"' in (tmp_path / "run/report.html").read_text()

  model = mvot_jax.load(tmp_path / "run")
  (lake,), (maze, *_) = (
    mvot_jax.read_problems(x) for x in (fixtures / "v1/frozenlake", tmp_path / "mazes")
  )
  assert model.tasks == ("frozenlake", "maze")
  for problem, trace in zip([maze, lake], model.solve_all([maze, lake]), strict=True):
    assert trace.episode.parts[0].text == model.episode(problem).parts[0].text
  assert (
    model.episode(lake).parts[0].text[:9] == "Cross the" != model.episode(maze).parts[0].text[:9]
  )
  with pytest.raises(
    ValueError, match="the model is for frozenlake and maze, but the task is mini"
  ):
    model.with_task("minibehavior")


@pytest.mark.parametrize(
  ("flags", "cause"),
  [
    ({"mix": "maze=0,frozenlake"}, "the weight of maze must be a number above 0"),
    ({"mix": "maze,maze"}, "names maze twice"),
    ({"mix": "maze"}, "two or more"),
    ({"mix": "maze,gone/a.parquet"}, "gone/a.parquet: no such file"),
    ({"task": "maze,frozenlak"}, "unknown task 'frozenlak'"),
    ({"mix": "maze,frozenlake", "sizes": 3}, "--sizes is for one task"),
  ],
)
def test_a_bad_mixture_is_refused(mvot_error, tmp_path, flags, cause):
  assert cause in mvot_error("train", out=tmp_path, **flags)
