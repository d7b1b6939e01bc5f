import numpy as np
import pytest
import scipy.spatial.distance
import scipy.special
import torch

from mvot_jax import codebook_distances, mvot_loss, token_discrepancy_loss
from mvot_jax.sequences.batch import pad
from mvot_jax.sequences.rows import make_row

CODEBOOK = np.random.default_rng(0).normal(size=(7, 5)).astype("f") + 100
SQUARED = scipy.spatial.distance.cdist(CODEBOOK, CODEBOOK, "sqeuclidean")


def test_distances_match_scipy():
  np.testing.assert_allclose(codebook_distances(CODEBOOK), SQUARED / 5, atol=1e-5)
  np.testing.assert_allclose(codebook_distances(CODEBOOK, euclidean=True), SQUARED**0.5, atol=1e-5)


def test_discrepancy_matches_the_papers_equation_written_as_loops():
  rng = np.random.default_rng(1)
  logits, codes = rng.normal(size=(2, 3, 7)), rng.integers(7, size=(2, 3))
  terms = [
    chance * np.mean((CODEBOOK[code] - other) ** 2)
    for row, code in zip(logits.reshape(-1, 7), codes.ravel(), strict=True)
    for chance, other in zip(scipy.special.softmax(row), CODEBOOK, strict=True)
  ]
  loss = token_discrepancy_loss(logits, codes, codebook_distances(CODEBOOK))
  assert loss == pytest.approx(sum(terms) / 6, rel=1e-5)


def test_smoothing_and_weights_match_pytorch(lake_model, lakes):
  row = make_row(lake_model.processor, lake_model.episode(lakes[0]), [0], change_weight=7)
  batch = pad([row], row.shape(), lake_model.processor.vocabulary)
  total, count, _ = mvot_loss(lake_model, label_smoothing=0.1)(lake_model, batch)["cross_entropy"]
  logits = np.array(lake_model.map_logits(lambda logits, _: logits, batch)[0])
  each = torch.nn.functional.cross_entropy(
    torch.tensor(logits),
    torch.tensor(batch.targets[0]).long(),
    label_smoothing=0.1,
    reduction="none",
  )
  weights = np.r_[row.branches[0].words.weights, row.branches[0].picture.weights]
  assert float(total / count) == pytest.approx(np.average(each, weights=weights), rel=1e-5)
