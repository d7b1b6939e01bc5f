import functools
import io

import numpy as np
import pytest
import scipy.cluster.vq
from gymnasium_episodes import write_episodes
from PIL import Image

from mvot_jax import read_problems
from mvot_jax.environments import game
from mvot_jax.environments.registry import resolve_task
from mvot_jax.errors import UnfamiliarPictureError
from mvot_jax.tokenizers import image_ops
from mvot_jax.tokenizers.tiles import learn_tiles, nearest_code

NAMES = ("maze", "minibehavior", "frozenlake")


def learn(problems, restyle=lambda frame: frame):
  pictures = ((restyle(frame), p.size) for p in problems for frame in p.frames)
  return learn_tiles(pictures, [problem.size for problem in problems]).codec()


@functools.cache
def learned(name):
  task = resolve_task(name)
  tokenizer = learn(game.generate_split(task, "train", 1500 if name == "maze" else 200, seed=0))
  return tokenizer, game.generate_split(task, "test", 12, seed=0)


def resaved(frame, side=None, **options):
  image, buffer = Image.fromarray(frame), io.BytesIO()
  image.resize((side, side) if side else image.size).save(buffer, "JPEG", **options)
  return np.asarray(Image.open(buffer))


def test_nearest_code_matches_scipy():
  rng = np.random.default_rng(0)
  latents, codebook = rng.normal(size=(50, 4)), rng.normal(size=(32, 4))
  expected, distances = scipy.cluster.vq.vq(latents, codebook)
  codes, errors = nearest_code(latents, codebook)
  np.testing.assert_array_equal(codes, expected)
  np.testing.assert_allclose(errors, distances / 2)


@pytest.mark.parametrize("name", NAMES)
def test_unseen_frames_come_back_exactly_with_their_size_found_from_pixels(name):
  tokenizer, problems = learned(name)
  for problem in problems:
    pixels = image_ops.to_float(np.stack(list(problem.frames)))
    codes = tokenizer.encode(pixels)
    np.testing.assert_array_equal(tokenizer.decode(codes), pixels)
    for frame, expected in zip(problem.frames, codes, strict=True):
      np.testing.assert_array_equal(tokenizer.encode_known_frame(frame, problem.size), expected)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("options", [{}, {"quality": 40}, {"side": 500}, {"side": 256}])
def test_jpeg_and_rescaling_change_no_code(name, options):
  tokenizer, problems = learned(name)
  for frame in (problem.frames[-1] for problem in problems):
    codes = tokenizer.encode_frame(resaved(frame, **options))
    np.testing.assert_array_equal(codes, tokenizer.encode_frame(frame))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_other_art_and_other_tasks_are_refused(name, tmp_path):
  write_episodes(tmp_path, 8)
  strangers = [p.frames[0] for other in NAMES if other != name for p in learned(other)[1][:2]]
  strangers += [problem.frames[0] for problem in read_problems(tmp_path)[:2]]
  strangers += [np.full((96, 96, 3), grey, np.uint8) for grey in (0, 128, 230, 255)]
  strangers.append(np.random.default_rng(0).integers(256, size=(99, 130, 3), dtype=np.uint8))
  for frame in strangers:
    with pytest.raises(UnfamiliarPictureError, match=r"unlike|blank"):
      learned(name)[0].encode_frame(frame)


def test_a_grid_that_is_too_large_is_named():
  (problem,) = game.generate_split(resolve_task("frozenlake"), "train", 1, seed=0, sizes=[8])
  with pytest.raises(ValueError, match="the grid is 8x8; this model supports sizes 3, 4, 5, 6"):
    learned("frozenlake")[0].encode_frame(problem.frames[0])


def test_it_learns_noisy_pictures_of_one_size_whatever_the_grid():
  task, restyle = resolve_task("frozenlake"), functools.partial(resaved, side=250)
  tokenizer = learn(game.generate_split(task, "train", 60, seed=0), restyle)
  for problem in game.generate_split(task, "test", 8, seed=0):
    decoded = tokenizer.decode_frame(tokenizer.encode_frame(restyle(problem.frames[0])))
    difference = image_ops.cell_features(decoded, problem.size) - image_ops.cell_features(
      problem.frames[0], problem.size
    )
    assert np.sqrt(np.mean(difference**2, axis=1)).max() < 0.12


def test_the_margin_of_a_plot_is_cropped():
  tokenizer, (problem, *_) = learned("maze")
  plot = np.pad(problem.frames[1], [(20, 31), (90, 70), (0, 0)], constant_values=255)
  np.testing.assert_array_equal(
    tokenizer.decode_frame(tokenizer.encode_frame(plot)), problem.frames[1]
  )


@pytest.mark.parametrize("name", NAMES)
def test_a_stretched_picture_keeps_its_content_and_a_framed_one_loses_its_frame(name):
  tokenizer, problems = learned(name)
  for frame in (problem.frames[0] for problem in problems):
    stretched = np.asarray(Image.fromarray(frame).resize((640, 512)))
    framed = np.pad(frame, [(25, 25), (25, 25), (0, 0)], constant_values=255)
    assert image_ops.trim_margin(stretched).shape == stretched.shape
    for picture in (stretched, framed):
      np.testing.assert_array_equal(tokenizer.encode_frame(picture), tokenizer.encode_frame(frame))


@pytest.mark.parametrize("codes", [[[[999]]], [[[-1]]], [[1]], [[[0.5]]]])
def test_bad_codes_are_refused(codes):
  with pytest.raises(ValueError, match="codes"):
    learned("frozenlake")[0].decode(np.array(codes))
