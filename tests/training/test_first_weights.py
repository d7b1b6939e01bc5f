import numpy as np
import pytest
import scipy.spatial.distance
import scipy.stats

from mvot_jax.training.first_weights import _code_vectors


def codebook_with_ties():
  """Twelve codes with singular values 8, 4, 4, 2 and 2, as symmetric art has, and then zeros."""
  rng = np.random.default_rng(0)
  left = np.linalg.qr(np.c_[np.ones(12), rng.normal(size=(12, 5))])[0][:, 1:]
  return left * [8, 4, 4, 2, 2] @ scipy.stats.ortho_group.rvs(30, random_state=rng)[:5], left


@pytest.mark.parametrize("width", [3, 4, 16])
def test_code_embeddings_do_not_depend_on_the_basis_that_svd_picks(width):
  codebook, _ = codebook_with_ties()
  order = np.random.default_rng(1).permutation(len(codebook))  # Makes it pick another.
  first = _code_vectors(codebook, width, np.random.default_rng(2))
  second = _code_vectors(codebook[order], width, np.random.default_rng(2))
  np.testing.assert_allclose(second, first[order], atol=1e-6)


def test_code_embeddings_keep_the_half_whitened_distances():
  codebook, left = codebook_with_ties()
  found = scipy.spatial.distance.pdist(_code_vectors(codebook, 16, np.random.default_rng(0)))
  expected = scipy.spatial.distance.pdist(left * np.sqrt([8, 4, 4, 2, 2]))
  np.testing.assert_allclose(found / found.mean(), expected / expected.mean(), rtol=1e-6)
