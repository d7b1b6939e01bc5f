import dataclasses

import jax
import numpy as np
import pytest
import scipy.spatial.distance
import scipy.special
import torch

from mvot_jax import codebook_distances, mvot_loss, token_discrepancy_loss
from mvot_jax.sequences.batch import pad
from mvot_jax.sequences.rows import make_row
from mvot_jax.training import loss as losses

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
  each = token_discrepancy_loss(logits, codes, codebook_distances(CODEBOOK), per_token=True)
  np.testing.assert_allclose(each, np.reshape(terms, (2, 3, 7)).sum(-1), rtol=1e-5)


@pytest.fixture(scope="module")
def unsure(lake_model, lakes):
  """A model with its weights shrunk, so that it spreads its odds; a batch; and its logits."""
  model = lake_model.with_params(jax.tree.map(lambda x: 0.5 * x, lake_model.params))
  batch = model.pack([model.episode(problem) for problem in lakes[:2]])
  return model, batch, np.float64(model.map_logits(lambda logits, _: logits, batch))


def equation_4(model, batch, logits, metric="sqeuclidean", by_mean=False):
  """In float64, as a mean over the codes that the model draws."""
  codebook, span = np.float64(model.image_tokenizer.codebook), model.code_ids
  matrix = scipy.spatial.distance.cdist(codebook, codebook, metric)
  matrix /= matrix.mean() if by_mean else codebook.shape[1] if metric == "sqeuclidean" else 1
  drawn = (batch.weights > 0) & (batch.targets >= span.start) & (batch.targets < span.stop)
  pairs = zip(logits[drawn], batch.targets[drawn] - span.start, strict=True)
  return np.mean([scipy.special.softmax(row[span]) @ matrix[code] for row, code in pairs])


def means(loss, model, batch):
  terms = jax.jit(lambda loss, model, batch: loss(model, batch))(loss, model, batch)
  return {name: float(total / count) for name, (total, count, *_) in terms.items()}


@pytest.mark.parametrize("units", [1, 10, 1e-3])
def test_training_has_equation_4_on_the_matrix_over_its_mean_in_any_units(unsure, units):
  model, batch, logits = unsure
  codebook = units * np.asarray(model.image_tokenizer.codebook)
  loss = mvot_loss(model) if units == 1 else losses.for_codebook(codebook, 1, losses.LossConfig())
  found, wanted = means(loss, model, batch), equation_4(model, batch, logits, by_mean=True)
  assert wanted > 0.05
  assert found["discrepancy"] == pytest.approx(wanted, abs=1e-5)
  assert found["loss"] - found["cross_entropy"] == pytest.approx(wanted, abs=1e-5)


def test_the_papers_and_the_released_losses_keep_their_raw_units(unsure):
  model, batch, logits = unsure
  squared, codes = equation_4(model, batch, logits), model.processor.frame_length - 2
  wanted = {
    "raw_distances": squared,
    "discrepancy_sum": squared * codes,
    "euclidean": equation_4(model, batch, logits, "euclidean"),
  }
  for flag, value in wanted.items():
    found = means(mvot_loss(model, **{flag: True}), model, batch)["discrepancy"]
    assert found == pytest.approx(value, rel=1e-5), flag


def test_training_reads_the_precomputed_matrix_through_the_public_loss(unsure):
  model, batch, _ = unsure
  loss = mvot_loss(model)
  (matrix,) = jax.tree.leaves(loss)
  assert matrix.shape == (len(model.image_tokenizer.codebook),) * 2
  assert "name=token_discrepancy_loss" in str(jax.make_jaxpr(loss)(model, batch))
  doubled = means(jax.tree.map(lambda x: 2 * x, loss), model, batch)["discrepancy"]
  assert doubled == pytest.approx(2 * means(loss, model, batch)["discrepancy"], rel=1e-5)


def test_the_scale_is_told():
  scale = f"their mean of {SQUARED.mean() / 5:.4g}."
  config = losses.LossConfig()
  assert losses.describe_scale(losses.for_codebook(CODEBOOK, 1, config)).endswith(
    f"divided by {scale}"
  )
  raw = losses.for_codebook(CODEBOOK, 1, dataclasses.replace(config, raw_distances=True))
  assert losses.describe_scale(raw).endswith(f"in raw units, with {scale}")


def test_a_codebook_of_equal_codes_has_no_discrepancy():
  (matrix,) = losses.for_codebook(np.ones((3, 2)), 1, losses.LossConfig()).args
  np.testing.assert_array_equal(matrix, np.zeros((3, 3)))


def test_a_loss_goes_back_to_raw_units_only_for_a_run_that_recorded_them():
  loss = losses.for_codebook(CODEBOOK, 1, losses.LossConfig())
  begun = losses.restore_raw_distances(
    loss, "mvot_loss[1.0, False, False, 0.0]"
  )  # As version 0.2 names it.
  np.testing.assert_allclose(begun.args[0], SQUARED / 5, atol=1e-5)
  assert losses.restore_raw_distances(loss, loss.func.__name__) is loss
  assert losses.restore_raw_distances(loss, "mvot_loss[0.5, False, False, 0.0]") is loss


def test_the_ending_weight_is_on_the_last_words_alone(lake_model, lakes):
  episode = lake_model.episode(lakes[0])
  usual, raised = (
    make_row(lake_model.processor, episode, change_weight=7, ending_weight=x) for x in (0, 30)
  )
  assert raised.branches[:-1] == usual.branches[:-1]
  assert [set(row.branches[-1].words.weights) for row in (usual, raised)] == [{7}, {30}]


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
  weights = np.r_[row.branches[0].words.weights, row.branches[0].frame.weights]
  assert float(total / count) == pytest.approx(np.average(each, weights=weights), rel=1e-5)
