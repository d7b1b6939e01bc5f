import dataclasses
import json
import types

import jax
import numpy as np
import optax
import pytest
from etils import epath

from mvot_jax import load
from mvot_jax.data.batches import Batches
from mvot_jax.data.problems import listed_source
from mvot_jax.environments import game
from mvot_jax.environments.frozenlake.rules import TASK as FROZENLAKE
from mvot_jax.sequences.rows import make_row
from mvot_jax.training import log, runs
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.stepper import Stepper, _stacked_muon

CONFIG = TrainConfig.from_flags(
  steps=6, width=16, layers=1, heads=2, batch_size=4, log_every=1, save_every=2, mesh="data=1"
)


def train(corpus, config, out):
  runs.train(corpus, config, out)
  return load(out)


@pytest.fixture(scope="module")
def corpus():
  splits = game.generate_dataset(FROZENLAKE, 300, seed=0, sizes=[3])
  splits["train"] = [problem for problem in splits["train"] if len(problem.actions) == 2]
  return listed_source(FROZENLAKE, splits, "drawn")


@pytest.fixture(scope="module")
def unbroken(corpus, tmp_path_factory):
  return train(corpus, CONFIG, epath.Path(tmp_path_factory.mktemp("unbroken")))


def test_data_with_no_validation_problem_trains_all_the_same(corpus, unbroken, tmp_path):
  model = train(dataclasses.replace(corpus, validation=[]), CONFIG, epath.Path(tmp_path))
  assert [line["step"] for line in model.history] == [line["step"] for line in unbroken.history]
  assert "validation_loss" not in model.history[-1]


def losses(model):
  return [line["loss"] for line in model.history]


def test_an_interrupted_run_resumes_to_the_same_model(corpus, unbroken, tmp_path, monkeypatch):
  asked, batch = [], Batches.__getitem__

  def interrupted_once(self, step):
    asked.append(step)
    if asked == [0, 1, 2, 3]:
      raise KeyboardInterrupt
    return batch(self, step)

  monkeypatch.setattr(Batches, "__getitem__", interrupted_once)
  with pytest.raises(KeyboardInterrupt):
    train(corpus, CONFIG, epath.Path(tmp_path))
  with (tmp_path / "train.jsonl").open("a") as file:
    file.write('{"step": 4, "lo')
  before = len(asked)
  resumed = train(corpus, CONFIG, epath.Path(tmp_path))
  assert asked[before:] == [2, 3, 4, 5]
  assert resumed.fingerprint == unbroken.fingerprint
  logged = [json.loads(line) for line in (tmp_path / "train.jsonl").read_text().splitlines()]
  speeds = [[line.pop("tokens_a_second"), line.pop("flop_utilisation")] for line in logged]
  assert logged == unbroken.history and min(map(min, speeds)) > 0
  assert any((tmp_path / "tensorboard").glob("events.*"))


@pytest.mark.slow
def test_a_sharded_run_has_the_same_losses(corpus, unbroken, tmp_path):
  config = CONFIG.with_flags(mesh="fsdp=2,tensor=2")
  sharded = train(corpus, config, epath.Path(tmp_path))
  np.testing.assert_allclose(losses(sharded), losses(unbroken), atol=1e-4)


def test_the_host_stays_within_a_few_batches_of_the_devices(corpus, tmp_path, monkeypatch):
  """Far ahead, CPU devices deadlock now and then. Here a result is late until it is waited for."""
  launched, awaited, ahead, start = [], [], [], Stepper.__init__

  def watched(self, *arguments):
    start(self, *arguments)
    gradients = self.gradients

    def launch(*arguments):
      ahead.append(len(launched) - len(awaited))
      found = gradients(*arguments)
      launched.append(found[1])
      return found

    self.gradients = launch

  monkeypatch.setattr(Stepper, "__init__", watched)
  monkeypatch.setattr(jax, "block_until_ready", awaited.append)
  config = CONFIG.with_flags(steps=40, log_every=50, save_every=50)
  train(dataclasses.replace(corpus, validation=[]), config, epath.Path(tmp_path))
  assert ahead == [0, 1, 2, 3, *[4] * 36]
  assert all(own is theirs for own, theirs in zip(launched[:36], awaited, strict=True))


def test_the_model_is_the_checkpoint_that_validated_best(corpus, tmp_path, monkeypatch):
  seen, scores = [], iter([3.0, 1.0, 2.0])

  def validate(self, state, batches):
    seen.append(np.asarray(state.params["lm_head"]["kernel"][...]))
    return {"loss": next(scores)}

  monkeypatch.setattr(Stepper, "validate", validate)
  head = train(corpus, CONFIG, epath.Path(tmp_path)).network.transformer().lm_head.kernel[...]
  assert [np.array_equal(head, kernel) for kernel in seen] == [False, True, False]


def test_stacked_muon_gives_the_updates_of_plain_muon():
  rng = np.random.default_rng(0)
  matrices = [rng.normal(size=shape).astype("f") for shape in [(4, 4), (4, 8), (8, 4), (4, 4)]]
  ours, plain = (
    jax.jit(optimizer.update)(matrices, optimizer.init(matrices), matrices)[0]
    for optimizer in (_stacked_muon(0.1), optax.contrib.muon(0.1))
  )
  for got, want in zip(ours, plain, strict=True):
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_speed_counts_no_padding(lake_model, lakes, monkeypatch):
  model = lake_model.with_mesh("data=1")
  episodes = [model.episode(problem) for problem in lakes[:2]]
  monkeypatch.setattr(log, "matmul_peak", lambda *_: 1e9)
  monkeypatch.setattr(log, "time", types.SimpleNamespace(perf_counter=iter([0, 2, 6]).__next__))
  meter, batch = log.Meter(model), model.pack(episodes)
  meter.count([batch])
  found, tokens = meter.read(), sum(make_row(model.processor, x).count_tokens() for x in episodes)
  assert found["tokens_a_second"] == tokens / 2 and tokens < batch.tokens.size
  weights = sum(x.size for x in jax.tree.leaves(model.params))
  assert 0.5 < found["flop_utilisation"] * 2e9 / (6 * weights * tokens) < 3  # The rule of thumb.
  assert meter.read() == {"tokens_a_second": 0, "flop_utilisation": 0}
