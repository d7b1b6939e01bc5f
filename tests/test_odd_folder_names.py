"""A folder's name may look like a pattern, as a sweep's often does. It is a name all the same."""

import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath

import mvot_jax
from mvot_jax.io import files
from mvot_jax.training.checkpoints import Checkpoints, TrainState


@pytest.mark.parametrize("name", ["a[1]", "a*", "a?", "a**"])
def test_only_the_folder_itself_is_searched(tmp_path, name):
  for folder in (name, "a1"):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "rows.json").touch()
  folder = epath.Path(tmp_path / name)
  assert list(files.glob(folder, "*.json")) == [folder / "rows.json"]


def test_a_checkpoint_is_restored(tmp_path):
  def state(value):
    weights = {"w": jnp.full(8, value, jnp.float32)}
    return TrainState(params=weights, optimizer=(), best_params=weights, best_loss=jnp.zeros(()))

  with Checkpoints(folder := epath.Path(tmp_path / "lr[1e-3]/steps")) as checkpoints:
    checkpoints.save(1, state(3))
  with Checkpoints(folder) as checkpoints:
    np.testing.assert_array_equal(checkpoints.restore(state(0))[1].params["w"], 3)


def test_a_dataset_is_not_taken_for_its_neighbour(fixtures, tmp_path):
  own = shutil.copytree(fixtures / "original_splits/a", tmp_path / "rows[1]")
  shutil.copytree(fixtures / "original_splits/b", tmp_path / "rows1")
  found, wanted = map(mvot_jax.read_problems, (own, fixtures / "original_splits/a"))
  assert [problem.key for problem in found] == [problem.key for problem in wanted]


def test_chameleons_weights_are_found(chameleon, hub_model, tmp_path):
  model = mvot_jax.load(shutil.copytree(chameleon / "hub", tmp_path / "anole[1]"))
  assert model.network.config == hub_model.network.config
