import numpy as np
import pytest
import scipy.spatial.distance
import scipy.special
import torch

from mvot_jax import codebook_distances, token_discrepancy_loss
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.training.loss import LossConfig, score_tokens, total_loss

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


def test_smoothing_weight_and_sum():
  vocabulary = Vocabulary.small(num_codes=7, num_pieces=3)
  targets = np.array([[13, *vocabulary.frame_tokens(np.array([[0, 6, 2]])), 2, 5]])
  weights = np.array([[1.0] * 7 + [0.0]])
  logits = np.random.default_rng(2).normal(size=(1, 8, vocabulary.size)).astype("f")
  config = LossConfig(label_smoothing=0.1, discrepancy_weight=0.5, discrepancy_sum=True)
  scores = score_tokens(logits, targets, codebook_distances(CODEBOOK), vocabulary, config)
  loss, _ = total_loss(scores, targets, weights, vocabulary, config)
  cross_entropy = torch.nn.functional.cross_entropy(
    torch.tensor(logits[0, :7]), torch.tensor(targets[0, :7]), label_smoothing=0.1
  )
  summed = np.sum(scipy.special.softmax(logits[0, 2:5, 5:12], axis=1) * SQUARED[[0, 6, 2]] / 5)
  assert loss == pytest.approx(cross_entropy.item() + 0.5 * summed, rel=1e-5)
