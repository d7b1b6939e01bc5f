import collections
import dataclasses
import socket

import numpy as np
import pytest
import tensorflow_datasets as tfds

import mvot_jax
from mvot_jax.environments import paper_task, simulator
from mvot_jax.environments.formats import datasets
from mvot_jax.environments.maze.rules import TASK as MAZE
from mvot_jax.environments.registry import PAPER_TASKS


def test_larger_mazes_make_up_for_the_small_ones_that_a_split_lacks(monkeypatch):
  wanted = dataclasses.replace(MAZE.statistics, by_size={"test": (78, 3, 2, 1)})
  monkeypatch.setattr(MAZE, "statistics", wanted)
  monkeypatch.setattr(simulator, "PATIENCE", 300)
  problems = MAZE.generate_paper_split("test")
  counts = collections.Counter(problem.size for problem in problems)
  assert len({problem.key for problem in problems}) == len({p.id for p in problems}) == 84
  assert counts[3] < 78 and (counts[3] + counts[4], counts[5], counts[6]) == (81, 2, 1)
  assert {problem.split for problem in problems} == {"test"}


def test_tfds_holds_the_same_problems_and_frames_as_our_format(
  mvot, mvot_error, tmp_path, monkeypatch
):
  few = {"train": (3, 2, 2, 2), "test": (1, 1, 1, 1)}
  for task in PAPER_TASKS.values():
    monkeypatch.setattr(task, "statistics", dataclasses.replace(task.statistics, by_size=few))
  monkeypatch.setattr(paper_task, "_VALIDATION_PROBLEMS", 2)
  monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("used the network"))
  printed = mvot("generate", task="frozenlake", paper=True, out=tmp_path / "own")
  assert "3, 2, 2, 2" in printed and "3043, 2377, 1426" in printed
  for task in ("frozenlake", "minibehavior"):
    mvot("generate", task=task, tfds=True, out=tmp_path / "tfds")
  expected = datasets.read_splits(tmp_path / "own")
  for path in ("tfds", "tfds/mvot_frozenlake", "tfds/mvot_frozenlake/1.0.0"):
    assert datasets.read_splits(tmp_path / path, task="frozenlake") == expected
  record = tfds.data_source("mvot_frozenlake", split="test", data_dir=tmp_path / "tfds")[3]
  np.testing.assert_array_equal(record["frames"], list(expected["test"][3].frames))

  with pytest.raises(ValueError, match="choose one with --task"):
    mvot_jax.read_problems(tmp_path / "tfds")
  assert "--count cannot" in mvot_error("generate", task="maze", paper=True, count=9, out=tmp_path)
  (shard,) = tmp_path.glob("tfds/mvot_frozenlake/1.0.0/*test.array_record*")
  shard.write_bytes(shard.read_bytes()[:1000])
  flags = {"task": "frozenlake", "data": tmp_path / "tfds", "out": tmp_path / "run"}
  assert "test split" in mvot_error("train", **flags)
