import json

import numpy as np
import pytest
from etils import epath

import mvot_jax
from mvot_jax.checkpoints import store
from mvot_jax.data.problems import listed_source
from mvot_jax.environments.frozenlake.rules import TASK as FROZENLAKE
from mvot_jax.scoring.frames import judge_frames
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.new_model import for_source


@pytest.fixture(scope="module")
def model(lakes):
  corpus = listed_source(FROZENLAKE, {"train": lakes, "validation": []}, "drawn")
  return for_source(
    corpus, TrainConfig.from_flags(width=16, layers=1, heads=2, lossy_codes=128, largest_size=7)
  )


def test_one_kind_of_cell_takes_many_codes_that_all_look_like_it(model, lakes):
  images, ice, verdicts = model.image_tokenizer, set(), []
  for problem in lakes:
    codes = [images.encode_frame(frame) for frame in problem.frames]
    cells = codes[0][: problem.size, : problem.size].ravel()
    ice |= {code for code, kind in zip(cells, problem.layout["lake"], strict=True) if kind == "F"}
    copies = [images.decode_frame(each) for each in codes[1:]]
    assert not np.array_equal(copies[0], problem.frames[1])
    verdicts += judge_frames(problem, list(problem.frames), copies)
  assert len(ice) > 20
  assert np.mean([verdict.exact for verdict in verdicts]) > 0.95


def test_a_round_trip_is_a_decoding_and_an_encoding_and_it_drifts(model, lakes):
  images = model.image_tokenizer
  for problem in lakes[:6]:
    codes = images.encode_known_frame(problem.frames[0], problem.size)
    again = images.round_trip(codes)
    np.testing.assert_array_equal(again, images.encode_frame(images.decode_frame(codes)))
    assert np.mean((again != codes)[: problem.size, : problem.size]) > 0.3


def test_a_stored_model_encodes_alike_and_has_room_for_larger_grids(model, lakes, tmp_path):
  store.write(model, epath.Path(tmp_path))
  assert json.loads((tmp_path / "mvot.json").read_text())["format_version"] == 11
  images, frame = mvot_jax.load(tmp_path).image_tokenizer, lakes[0].frames[0]
  np.testing.assert_array_equal(
    images.encode_frame(frame), model.image_tokenizer.encode_frame(frame)
  )
  assert images.sizes == (3, 4, 5, 6, 7)
