"""A screenshot gives the codes of the clean picture, or advice to crop it. Never other codes."""

import contextlib

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

import mvot_jax
from mvot_jax.environments import game
from mvot_jax.environments.registry import resolve_task
from mvot_jax.errors import UnfamiliarPictureError


@pytest.fixture(scope="module", params=["frozenlake", "maze", "minibehavior"])
def pictures(request):
  tokenizer = mvot_jax.load(f"{request.param}-small").image_tokenizer
  frames = [
    p.frames[0] for p in game.generate_split(resolve_task(request.param), "test", 3, seed=4)
  ]
  return tokenizer, [(Image.fromarray(frame), tokenizer.encode_frame(frame)) for frame in frames]


def titled(image, height=28):
  window = ImageOps.expand(image, (0, height, 0, 0), (58, 60, 66))
  ImageDraw.Draw(window).text((8, 8), "test-0.png", (240, 240, 240))
  return window


@pytest.mark.parametrize(
  "shoot",
  [
    lambda image: ImageOps.crop(image, (1, 0, 0, 0)),
    lambda image: ImageOps.crop(image, 1),
    lambda image: ImageOps.expand(image, 20, (30, 30, 30)),
    titled,
    lambda image: ImageOps.expand(titled(image), (31, 9, 12, 40), (20, 60, 90)),
  ],
  ids=["a column short", "a pixel short all round", "dark margin", "title bar", "on a desktop"],
)
def test_an_ordinary_screenshot_is_read(pictures, shoot):
  tokenizer, shown = pictures
  for image, codes in shown[:2]:
    np.testing.assert_array_equal(tokenizer.encode_frame(np.asarray(shoot(image))), codes)


def test_any_margin_is_read_right_or_refused(pictures):
  (tokenizer, shown), rng, read = pictures, np.random.default_rng(0), 0
  for image, codes in shown * 3:
    margins = tuple(rng.integers(70, size=4).tolist())
    colour = tuple(rng.integers(256, size=3).tolist())
    with contextlib.suppress(UnfamiliarPictureError):
      found = tokenizer.encode_frame(np.asarray(ImageOps.expand(image, margins, colour)))
      np.testing.assert_array_equal(found, codes)
      read += 1
  assert read >= 7


def test_a_picture_that_lacks_part_of_its_grid_is_refused_with_advice(pictures):
  tokenizer, ((image, _), *_) = pictures
  with pytest.raises(UnfamiliarPictureError, match="crop it to the whole grid"):
    tokenizer.encode_frame(np.asarray(ImageOps.crop(image, (17, 0, 0, 11))))
