"""The room that checkpoints take, on Google Drive and on the device."""

import dataclasses
import gc
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath

from mvot_jax.training.checkpoints import Checkpoints, TrainState
from mvot_jax.training.config import LoopConfig
from mvot_jax.training.loop import Loop


def state(step):
  weights = {"w": jnp.full(8, step, jnp.float32)}
  return TrainState(params=weights, optimizer=(), best_params=weights, best_loss=jnp.zeros(()))


@pytest.mark.parametrize("root", ["MyDrive", "disk"])
def test_deleted_checkpoints_take_no_room_on_drive_and_stay_whole_elsewhere(tmp_path, root):
  """A hard link stands in for Drive's bin: it keeps a deleted file at the size that it had."""
  (tmp_path / root).mkdir()
  (tmp_path / "shortcut").symlink_to(tmp_path / root)
  folder, numbers = tmp_path / "shortcut/steps", itertools.count()

  def binned(name):
    found = [path for path in (folder / name).rglob("*") if path.is_file()]
    links = [tmp_path / f"link-{next(numbers)}" for _ in found]
    for path, link in zip(found, links, strict=True):
      os.link(path, link)
    return links

  with Checkpoints(epath.Path(folder)) as checkpoints:
    checkpoints.save(1, state(1))
  (unfinished := folder / "2.orbax-checkpoint-tmp").mkdir()
  (unfinished / "half").write_bytes(b"written")
  deleted = [binned("1"), binned(unfinished.name)]

  with Checkpoints(epath.Path(folder)) as checkpoints:
    for step in (2, 3):
      checkpoints.save(step, state(step))
    assert not list(folder.glob("*/1"))  # Long runs cannot wait for the end.
  assert [any(link.stat().st_size for link in each) for each in deleted] == [root == "disk"] * 2
  assert {path.name for path in folder.iterdir()} == {"3", "metadata"}
  with Checkpoints(epath.Path(folder)) as checkpoints:
    np.testing.assert_array_equal(checkpoints.restore(state(0))[1].params["w"], 3)


def test_a_saved_state_leaves_the_device_after_one_more_step(tmp_path):
  shape, copies = (701, 1009), []

  def update(step):
    gc.collect()
    copies.append(len({x.unsafe_buffer_pointer() for x in jax.live_arrays() if x.shape == shape}))
    return dataclasses.replace(state(step), params={"w": jnp.full(shape, step)}), {"loss": 0.0}

  loop = Loop(state(0), LoopConfig(save_every=2), epath.Path(tmp_path), "steps")
  loop.run(4, update, lambda line, _: line, lambda _: {})
  assert copies == [0, 1, 1, 1]
