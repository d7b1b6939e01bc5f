import numpy as np

from mvot_jax.experiments.study.analyses import draw_sheet


def test_a_sheet_has_a_row_for_each_label_and_a_column_for_each_title():
  red, green, blue = (np.full((8, 8, 3), colour, np.uint8) for colour in 255 * np.eye(3))
  sheet = draw_sheet({"first": [red, green, blue], "second": [green]}, ["one", "two"])

  def pixels_of(frame):
    return np.argwhere((sheet == frame[0, 0]).all(axis=-1))

  assert [len(pixels_of(frame)) for frame in (red, green, blue)] == [120**2, 2 * 120**2, 0]
  top, left = pixels_of(red)[0]
  assert sheet[top, left + 126].tolist() == sheet[top + 126, left].tolist() == [0, 255, 0]
