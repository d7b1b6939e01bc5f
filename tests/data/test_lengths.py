"""What is too long for the model never stops a run that has started."""

import dataclasses
import itertools
import json

import numpy as np
import pytest
from etils import epath

from mvot_jax.data import lengths
from mvot_jax.data.batches import Batches, RowSettings
from mvot_jax.data.source import Listed
from mvot_jax.training import new_model, runs
from mvot_jax.training.config import TrainConfig

SETTINGS = RowSettings(batch_size=4, branches=2, sample_branches=True, change_weight=1)


def test_rows_that_fit_are_trained_on_though_their_padding_does_not(room_corpus, room_model):
  by_length = sorted(room_corpus.validation, key=lambda problem: len(problem.actions))
  short, long = by_length[0], by_length[-1]
  wordy = dataclasses.replace(short, captions=(*short.captions[:-1], short.captions[-1] * 3))
  corpus = Listed(task=room_corpus.task, stored=[wordy, long])
  needed = [
    length.positions for length in lengths.check_source(corpus, room_model.processor, 10**6)
  ]
  lengths.check_source(corpus, room_model.processor, max(needed))
  batches = Batches(corpus, room_model.processor, SETTINGS, 0, positions=max(needed))
  assert max(batch.positions.max() for _, batch in batches.stream(range(200))) >= max(needed)
  with pytest.raises(
    ValueError, match=f"{corpus.stored[np.argmax(needed)].id} needs {max(needed)}"
  ):
    lengths.check_source(corpus, room_model.processor, max(needed) - 1)


def test_fresh_rows_that_are_too_long_are_skipped_unless_most_are(room_corpus, room_model):
  def longest_target(batches):
    found = (batch for _, batch in batches.stream(range(16)))
    return max(b.positions[:, -b.weights.shape[1] :][b.weights > 0].max() + 1 for b in found)

  limit = longest_target(Batches(room_corpus, room_model.processor, SETTINGS, 0)) - 20
  batches = Batches(room_corpus, room_model.processor, SETTINGS, 0, positions=limit)
  assert longest_target(batches) <= limit
  assert f"the model has {limit}" in batches.skipped[0][0]
  with pytest.raises(ValueError, match="most problems cannot be trained on: a row needs"):
    Batches(room_corpus, room_model.processor, SETTINGS, 0, positions=100)


def test_a_run_counts_the_fresh_problems_that_it_skips(room_corpus, tmp_path, monkeypatch):
  monkeypatch.setattr(new_model, "_SAMPLED_PROBLEMS", 50)
  drawn, told = itertools.count(), []

  def now_and_then_unreadable(rng):
    problem = room_corpus.generate_problem(rng)
    is_odd = next(drawn) > 50 and rng.random() < 0.2
    return dataclasses.replace(problem, answer="\N{SNOWMAN}") if is_odd else problem

  corpus = dataclasses.replace(room_corpus, generate_problem=now_and_then_unreadable, validation=[])
  config = TrainConfig.from_flags(
    steps=1, width=8, layers=1, heads=2, batch_size=2, ending_share=1.0, mesh="data=1"
  )
  runs.train(corpus, config, epath.Path(tmp_path), tell=told.append)
  skipped = json.loads((tmp_path / "train.jsonl").read_text())["skipped"]
  assert 2 <= skipped <= 20 and told[-1].startswith(f"{skipped} fresh problems did not fit")
