"""How a generated trace is held against the true one where no grid can judge it."""

import numpy as np
import pytest

from mvot_jax.scoring.frames import compare_episodes


def test_words_and_pictures_are_compared_apart(lake_model, lakes):
  problem = next(p for p in lakes if len(p.executed) > 1 and p.focus[1].agent != p.focus[2].agent)
  true, processor = lake_model.episode(problem), lake_model.processor
  words, picture, _, next_picture = true.trace[:4]
  one_step = true.with_trace([words, picture])

  def scores(*parts):
    return compare_episodes(processor, one_step, true.with_trace(parts))

  error = np.mean((picture.pixels.astype(float) - next_picture.pixels) ** 2)
  assert scores(words, next_picture) == {
    "same_words": 1,
    "same_pictures": 0,
    "picture_psnr": pytest.approx(10 * np.log10(255**2 / error)),
  }
  assert scores(words) == {"same_words": 1, "same_pictures": 0}
  wordless = scores(picture)
  assert (wordless["same_words"], wordless["same_pictures"]) == (0, 1)
