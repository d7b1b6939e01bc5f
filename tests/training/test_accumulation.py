"""However a batch is cut up, the step is that of the whole batch."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

from mvot_jax import mvot_loss
from mvot_jax.model import hardware, sharding
from mvot_jax.sequences.batch import pad
from mvot_jax.sequences.rows import covering_shape, make_row
from mvot_jax.training.stepper import Stepper

SETTINGS = {"discrepancy_sum": True, "label_smoothing": 0.1}


@pytest.fixture(scope="module")
def batches(room_model, room_corpus):
  """The whole batch, and four parts. Some have two steps a row, and one has no frame at all."""
  processor, rows = room_model.processor, []
  for index, problem in enumerate(room_corpus.validation[:8]):
    steps = [len(problem.executed)] if index < 2 else [0, 1][: 1 + (index > 4)]
    rows.append(make_row(processor, processor.episode(problem), steps, change_weight=10))
  shape = covering_shape([row.shape() for row in rows])
  parts = [pad(rows[start : start + 2], shape, processor.vocabulary) for start in range(0, 8, 2)]
  return pad(rows, shape, processor.vocabulary), parts


@pytest.fixture(scope="module")
def expected(room_model, batches):
  loss = mvot_loss(room_model, **SETTINGS)

  def means(params):
    terms = loss(room_model.with_params(params), batches[0])
    figures = {name: total / count for name, (total, count, *_) in terms.items()}
    return figures["loss"], figures

  return jax.jit(jax.grad(means, has_aux=True))(room_model.params)


@pytest.fixture
def make(room_model):
  """A stepper whose optimizer keeps the gradient as its state."""
  keep = optax.GradientTransformation(optax.tree.zeros_like, lambda found, *_: (found, found))

  def made(mesh="data=1", **options):
    return Stepper(room_model.with_mesh(mesh), mvot_loss(room_model, **SETTINGS), keep, **options)

  return made


def relative_error(found, wanted):
  found, wanted = (np.concatenate(list(map(np.ravel, jax.tree.leaves(x)))) for x in (found, wanted))
  return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("cut", ["accumulated", "into micro-batches"])
def test_the_gradient_and_the_figures_are_the_whole_batchs(
  make, batches, expected, cut, room_model
):
  whole, parts = batches
  made, given = (
    (make(), parts) if cut == "accumulated" else (make("data=2", micro_batch=1), [whole])
  )
  first = made.first_state(sharding.place(room_model.params, made.mesh))
  state, figures = made.step(first, enumerate(given))
  print(f"relative error {relative_error(state.optimizer, expected[0]):.1e}")
  assert relative_error(state.optimizer, expected[0]) < 1e-5
  validated = made.validate(first, given)
  for name, value in expected[1].items():
    np.testing.assert_allclose([figures[name], validated[name]], value, rtol=1e-5)


def test_the_parts_differ_enough_for_a_mean_of_means_to_be_wrong(batches):
  weights = [part.weights.sum() for part in batches[1]]
  assert max(weights) > 3 * min(weights)


def test_a_micro_batch_keeps_each_row_on_its_device(make, batches, room_model):
  numbered = dataclasses.replace(batches[0], forks=np.arange(8)[:, None])
  found = make("data=2", micro_batch=3)._micro_batches(room_model.params, numbered)
  shards = [[s.data.ravel().tolist() for s in part.forks.addressable_shards] for part in found]
  assert shards == [[[0, 2], [4, 6]], [[1, 3], [5, 7]]]


def test_micro_batches_grow_with_the_devices_memory(make, batches, monkeypatch, room_model):
  def stepper_with(free):
    monkeypatch.setattr(hardware, "free_bytes", lambda _: free)
    made = make()
    return made, len(made._micro_batches(room_model.params, batches[0])[0].tokens)

  roomy, rows = stepper_with(2**40)
  one_row = 2**40 // roomy._rows_that_fit[batches[0].shape, 0]
  assert [rows, *(stepper_with(free)[1] for free in (None, int(3.9 * one_row), 0))] == [8, 8, 2, 1]


def test_free_memory_is_that_of_the_fullest_device():
  def device(used):
    stats = {"bytes_limit": 40 * 2**30, "bytes_in_use": used * 2**30}
    return type("Device", (), {"memory_stats": lambda _: stats})()

  assert (
    hardware.free_bytes(type("Mesh", (), {"local_devices": [device(14), device(15)]})) == 25 << 30
  )
  assert hardware.free_bytes(sharding.make_mesh("data=1")) is None
