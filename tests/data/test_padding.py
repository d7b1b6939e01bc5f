import dataclasses
import types

import numpy as np

from mvot_jax.data.batches import choose_padding
from mvot_jax.sequences.rows import TreeShape


def test_frames_of_several_sizes_make_three_shapes_that_cover_their_rows():
  images = types.SimpleNamespace(is_unpadded=True)
  processor = types.SimpleNamespace(has_free_form=False, is_one_sequence=False, images=images)
  lengths = np.random.default_rng(0).integers(1, 100, (300, 3)).tolist()
  rows = [TreeShape(trunk=a, branches=2, stem=b, words=3, frame=c) for a, b, c in lengths]
  padding = choose_padding(processor, rows)
  assert len({str(padding.batch_lengths(row)) for row in rows}) == 3
  for row in [*rows, dataclasses.replace(rows[0], trunk=500)]:
    assert all(getattr(row, part) <= n for part, n in padding.batch_lengths(row).items())
