"""What format version 1 wrote must open in every release. Other tests use its model."""

import numpy as np
import pytest
from PIL import Image

import mvot_jax
from mvot_jax.environments.datasets import read_splits
from mvot_jax.environments.sampling import split_of


@pytest.mark.parametrize("task", ["maze", "minibehavior", "frozenlake"])
def test_a_stored_dataset_keeps_its_splits_and_its_art(fixtures, task):
  folder = fixtures / "v1" / task
  assert all(split_of(problem) == split for split, (problem,) in read_splits(folder).items())
  (problem,) = mvot_jax.read_problems(folder)
  # Pillow's releases may shade an edge a little differently.
  stored = np.asarray(Image.open(folder / "pictures/test-0.png"), int)
  assert np.abs(problem.frames[0] - stored).mean() < 0.5


def test_a_newer_format_is_refused(tmp_path):
  (tmp_path / "mvot.json").write_text('{"format_version": 99}')
  with pytest.raises(ValueError, match="format version 99 needs a newer"):
    mvot_jax.load(tmp_path)
