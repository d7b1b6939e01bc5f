"""Each example runs, for a few steps, and does what it says."""

import ast
from pathlib import Path

import numpy as np
import pytest

import mvot_jax

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = ["focal_loss", "reinforce"]


@pytest.fixture
def example(monkeypatch, few_samples):
  monkeypatch.syspath_prepend(EXAMPLES)
  return __import__


@pytest.mark.parametrize("name", NAMES)
def test_it_is_short_and_on_public_names(name):
  source = (EXAMPLES / f"{name}.py").read_text()
  assert len(source.splitlines()) < 80
  used = set()
  for node in ast.walk(ast.parse(source)):
    if isinstance(node, ast.ImportFrom) and node.module.startswith("mvot_jax"):
      used |= {f"{node.module}.{each.name}" for each in node.names}
    elif isinstance(node, ast.Attribute):
      assert not node.attr.startswith("_") and node.attr not in ("network", "processor", "origin")
      used |= {f"mvot_jax.{node.attr}"} if ast.unparse(node.value) == "mvot_jax" else set()
  assert used and used <= {f"mvot_jax.{each}" for each in (*mvot_jax.__all__, "commands")}


@pytest.mark.slow
def test_the_focal_loss_falls_and_stays_below_the_plain_one(example, tmp_path):
  (line,) = example("focal_loss").main(4, tmp_path, tests=8).history
  assert 0 < line["focal"] == pytest.approx(line["loss"])
  assert line["focal"] < line["nll"] < np.log(mvot_jax.load(tmp_path).logits([[0]]).shape[-1])


@pytest.mark.slow
def test_reinforce_makes_right_traces_likelier_than_wrong_ones(example, tmp_path):
  module = example("reinforce")
  trained = module.main(1, tmp_path, tests=1)
  batch = trained.pack(module.rollouts(0, base := trained.without_lora()))
  assert np.abs(batch.extras["advantage"]).max() > 0
  after, before = (module.reinforce(model, batch)["policy"][0] for model in (trained, base))
  assert after < before
  assert mvot_jax.load(tmp_path).fingerprint == trained.fingerprint
