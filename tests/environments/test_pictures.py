"""Pictures as cameras and instruments save them."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from mvot_jax.io import image_files

RAMP = np.arange(256).reshape(16, 16)


def saved(pixels, kind, **options):
  Image.fromarray(pixels).save(buffer := io.BytesIO(), kind, **options)
  return buffer.getvalue()


def pgm(white):
  return f"P5 16 16 {white}\n".encode() + np.rint(RAMP * white / 255).astype(">u2").tobytes()


@pytest.mark.parametrize(
  "data",
  [
    pgm(65535),
    pgm(1023),
    saved((RAMP * 257).astype(np.uint16), "PNG"),
    saved((RAMP * 257).astype(">u2"), "TIFF"),
    saved((RAMP * 257).astype(np.int32), "TIFF"),
    saved(RAMP.astype(np.int32), "TIFF"),
    saved((RAMP / 255).astype(np.float32), "TIFF"),
    saved(RAMP.astype(np.float32), "TIFF"),
  ],
  ids=range(8),
)
def test_a_deep_ramp_is_the_ramp(data):
  np.testing.assert_allclose(image_files.decode_picture(data), np.dstack([RAMP] * 3), atol=1)


@pytest.mark.parametrize(
  "levels",
  [
    RAMP.astype(np.uint16),
    (RAMP * 16).astype(np.uint16),
    (RAMP << 20).astype(np.int32),
    (RAMP - 9).astype(np.int32),
    (RAMP * 9.5).astype(np.float32),
    np.where(RAMP, RAMP / 255, np.nan).astype(np.float32),
  ],
)
def test_a_deep_picture_with_no_clear_white_is_refused(levels):
  with pytest.raises(ValueError, match="unclear which one is white; save it with 8 bits"):
    image_files.decode_picture(saved(levels, "TIFF"))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_as_pillow_turns_it(kind, orientation):
  exif = Image.Exif()
  exif[0x0112] = orientation
  data = saved(
    np.random.default_rng(0).integers(256, size=(3, 5, 3), dtype=np.uint8), kind, exif=exif
  )
  upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
  np.testing.assert_array_equal(image_files.decode_picture(data), upright)


@pytest.mark.parametrize("tag", [0x010F, 0x011A, 0x0128, 0x8769, 0x8825])
def test_an_exif_field_of_the_wrong_type_does_no_harm(tag):
  for kind in range(1, 14):
    entries = struct.pack("<HHIIHHI4s", 0x0112, 3, 1, 6, tag, kind, 1, b"\x08\0\0\0")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4)
    data = saved(np.zeros((2, 4, 3), np.uint8), "JPEG", exif=exif)
    assert image_files.decode_picture(data).shape == (4, 2, 3)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_large_picture_is_scaled_down_if_that_is_asked(kind):
  halves = np.repeat(np.array([[0, 255]] * 16, np.uint8), 8192, axis=1)
  frame = image_files.decode_picture(saved(halves, kind), shrink=True)
  assert frame.shape == (4, 4096, 3) and frame[0, [2000, 2100], 0].tolist() == [0, 255]


def test_a_picture_too_large_to_scale_is_refused_by_its_header():
  with pytest.raises(ValueError, match="over the limit of 170,000,000 pixels"):
    image_files.decode_picture(b"P5 13100 13100 255\n", shrink=True)
