"""Batches, losses and greedy traces that no refactoring may change.

After a change that is meant to alter them, `python tests/test_pinned.py` writes them anew.
"""

import functools
import json
import zlib
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import mvot_jax
from mvot_jax.backbones import scratch_weights
from mvot_jax.data.batches import Batches, RowSettings
from mvot_jax.data.source import Listed
from mvot_jax.environments import game
from mvot_jax.environments.registry import resolve_task
from mvot_jax.task import Task, ends_and_middles
from mvot_jax.tokenizers.tiles import Tiles, learn_tiles
from mvot_jax.training import new_model
from mvot_jax.training.config import TrainConfig

FIXTURES = Path(__file__).parent / "fixtures"
PINNED = FIXTURES / "pinned.json"
METHODS = ["mvot", "interleaved", "cot", "cot_no_layout", "direct"]
SIZES = {"frozenlake": 3, "maze": 3, "minibehavior": 7, "mathworld": 2}
TRAININGS = [
  *(f"{task} {method} latest" for task in [*SIZES][:3] for method in METHODS),
  *("frozenlake mvot full", "minibehavior mvot full", "maze interleaved full"),
  *("mathworld mvot step", "mathworld cot step", "mathworld direct latest"),
]
MODELS = ["frozenlake-small", "maze-small", "minibehavior-small", "v4/words", "v4/drawn"]


@functools.cache
def problems(task, split):
  return game.generate_split(resolve_task(task), split, 12, seed=0, sizes=[SIZES[task]])


def digest(*arrays):
  return zlib.crc32(json.dumps([np.asarray(array).tolist() for array in arrays]).encode())


def sorted_tiles(*arguments):
  """The machine's rounding orders the codes of mirror-image cells."""
  learned = learn_tiles(*arguments)
  blank, *tiles = learned.tiles
  tiles = np.stack([blank, *sorted(tiles, key=np.ndarray.tobytes)])
  return Tiles(tiles, learned.sizes, learned.error_limit)


def random_code_vectors(codebook, width, rng):
  """The machine's SVD picks the signs of the real ones."""
  return rng.normal(size=(len(codebook), width))


def few_frames(task, sampled, stored, validation):
  """The pins' codes are those of three frames of each problem, and of no other cell."""
  return ends_and_middles(sampled)


@mock.patch.object(Task, "tile_examples", few_frames)
@mock.patch.object(new_model, "learn_tiles", sorted_tiles)
@mock.patch.object(scratch_weights, "_code_vectors", random_code_vectors)
def training(name):
  """The first batch of a new model, and that model's losses on it."""
  task, method, context = name.split()
  corpus = Listed(task=resolve_task(task), stored=problems(task, "train"))
  config = TrainConfig.from_flags(method=method, context=context, width=16, layers=1, heads=2)
  model = new_model.for_source(corpus, config)
  rows = RowSettings(batch_size=2, branches=2, sample_branches=True, change_weight=10)
  batch = Batches(corpus, model.processor, rows, seed=0)[0]
  terms = jax.jit(mvot_jax.mvot_loss(model, raw_distances=True))(model, batch)
  figures = {name: total / max(count, 1) for name, (total, count, *_) in terms.items()}
  losses = {key: float(figures[key]) for key in ("loss", "cross_entropy", "discrepancy")}
  layout = batch.tokens, batch.positions, batch.forks, batch.stem_lengths, batch.targets
  return {"batch": digest(*layout, batch.weights + batch.marker_weights), "losses": losses}


def trace(name):
  model = mvot_jax.load(FIXTURES / name if "/" in name else name)
  found = model.solve(problems(model.task, "test")[0])
  words = [part for step in found.steps for part in (step.text, step.caption)]
  return {"words": [*words, found.ending], "codes": digest(*(step.codes for step in found.steps))}


@pytest.mark.parametrize("name", TRAININGS)
def test_a_batch_and_its_losses(name):
  found, pinned = training(name), json.loads(PINNED.read_text())[name]
  assert found["batch"] == pinned["batch"]
  assert found["losses"] == pytest.approx(pinned["losses"], rel=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_greedy_trace(name):
  assert trace(name) == json.loads(PINNED.read_text())[name]


if __name__ == "__main__":
  pins = {name: training(name) for name in TRAININGS} | {name: trace(name) for name in MODELS}
  PINNED.write_text(json.dumps(pins, indent=1) + "\n")
