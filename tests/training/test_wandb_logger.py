import sys
from unittest import mock

import pytest

import mvot_jax


def test_one_run_gets_every_line_under_our_own_step(monkeypatch):
  monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock())
  logger = mvot_jax.WandbLogger(project="mazes")
  wandb.init.assert_not_called()
  logger(50, {"loss": 2.0})
  logger(100, {"loss": 1.0})
  wandb.init.assert_called_once_with(reinit="finish_previous", project="mazes")
  assert wandb.init.return_value.mock_calls == [
    mock.call.define_metric("*", step_metric="step"),
    mock.call.log({"step": 50, "loss": 2.0}),
    mock.call.log({"step": 100, "loss": 1.0}),
  ]


def test_without_the_extra_it_says_what_to_install(monkeypatch):
  monkeypatch.setitem(sys.modules, "wandb", None)
  with pytest.raises(ValueError, match=r"mvot-jax\[wandb\]"):
    mvot_jax.WandbLogger()
