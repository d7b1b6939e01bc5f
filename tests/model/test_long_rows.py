"""The forms that long rows take on a CPU, against the plain ones."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from flax import nnx

from mvot_jax.model import flash_attention, hardware, kernels, lora, ops, sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.transformer import Transformer, _apply_in_chunks, _choose_chunking, stack_layers
from mvot_jax.model.tree_mask import TreeAttention
from mvot_jax.sequences.rows import TreeShape

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="these forms are a CPU's")
SHORT_CHUNKS = dataclasses.replace(hardware.CPU, long_row=8, token_chunk=8)
SIZES = TransformerConfig(
  vocab_size=20,
  hidden_size=16,
  intermediate_size=24,
  num_hidden_layers=1,
  num_attention_heads=4,
  num_key_value_heads=2,
)


def assert_close(actual, expected, tolerance=2e-5):
  for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
    np.testing.assert_allclose(got, want, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("seed", "mesh"), [(0, "data=1"), (1, "data=1"), (2, "fsdp=2,tensor=2")])
def test_attention_in_place_matches_attention_by_branch(monkeypatch, seed, mesh):
  monkeypatch.setattr(flash_attention, "_MAX_TILE", 16)
  rng = np.random.default_rng(seed)
  trunk, stem, words, picture = rng.integers(3, 40, 4).tolist()
  shape = TreeShape(trunk=trunk, branches=3, stem=stem, words=words, frame=picture)
  forks = rng.integers(1, trunk + 1, (2, 3))
  stems, leaves = (rng.integers(0, most + 1, (2, 3)) for most in (stem, shape.leaves))
  stems[0, 0], leaves[0, 1], leaves[1, 2] = 0, 0, shape.leaves
  length = shape.context + 3 * shape.leaves
  q, k, v = (rng.normal(size=(2, length, heads, 8)).astype("f") for heads in (4, 2, 2))
  q = q[:, shape.context * (seed % 2) :]  # The last layer has no queries for the context.
  weights = rng.normal(size=q.shape).astype("f")

  def output_and_gradients(kernel):
    attend = TreeAttention(shape, *map(jnp.asarray, (forks, stems, leaves)), kernel)
    output, pull_back = jax.vjp(lambda *qkv: attend(0, *qkv), q, k, v)
    return output, pull_back(weights)

  compiled = jax.jit(output_and_gradients, static_argnums=0)
  expected = compiled(kernels.KERNELS["dense"])
  monkeypatch.delattr(TreeAttention, "_attend_by_branch")
  with jax.set_mesh(sharding.make_mesh(mesh)):
    assert_close(compiled(kernels.KERNELS["blocked"]), expected)


def loss_and_gradients(transformer, tokens, mesh="data=1"):
  graph, params, rest = nnx.split(transformer, nnx.Param, ...)

  def loss(params):
    return jnp.sin(nnx.merge(graph, params, rest)(tokens)).mean()

  with jax.set_mesh(mesh := sharding.make_mesh(mesh)):
    return jax.jit(jax.value_and_grad(loss))(sharding.place(params, mesh))


@pytest.mark.parametrize(("length", "mesh"), [(24, "data=1"), (23, "fsdp=2,tensor=2")])
def test_a_row_in_chunks_has_the_gradients_of_a_whole_one(monkeypatch, length, mesh):
  transformer = Transformer(SIZES, rngs=nnx.Rngs(0))
  tokens = np.random.default_rng(0).integers(20, size=(2, length))
  expected = loss_and_gradients(transformer, tokens)
  monkeypatch.setattr(hardware, "CPU", SHORT_CHUNKS)
  assert _choose_chunking(length, is_rematerialized=False) == (True, True)
  assert_close(loss_and_gradients(transformer, tokens, mesh), expected)


def test_an_accelerators_chunks_of_a_rematerialized_block_change_no_gradient(monkeypatch):
  transformer = Transformer(SIZES, rngs=nnx.Rngs(0))
  stack_layers(transformer)
  tokens = np.random.default_rng(0).integers(20, size=(2, 23))
  expected = loss_and_gradients(transformer, tokens)
  monkeypatch.setattr(hardware, "CPU", dataclasses.replace(hardware.PLAIN, token_chunk=8))
  monkeypatch.setattr("mvot_jax.model.transformer._LONG_ROW", 8)
  assert _choose_chunking(23, is_rematerialized=True) == (False, True)
  assert_close(loss_and_gradients(transformer, tokens, "fsdp=2"), expected)


def test_each_chunk_and_row_has_a_dropout_mask_of_its_own(monkeypatch):
  class Dropping(nnx.Module):
    def __init__(self):
      self.key = ops.DropoutKey(jnp.array([1, 2], jnp.uint32))

    def __call__(self, x):
      return ops.dropout(x, self.key[...], 0.5)

  monkeypatch.setattr(hardware, "CPU", SHORT_CHUNKS)
  x = jnp.ones((2, 24, 16))
  output, pull_back = jax.vjp(lambda x: _apply_in_chunks(Dropping.__call__, Dropping(), x), x)
  assert len(np.unique(output.reshape(6, -1), axis=0)) == 6
  np.testing.assert_array_equal(pull_back(x)[0], output)  # The same masks going backward.


def test_dropout_is_unbiased_and_independent_between_places_and_keys():
  keys = np.array([[7, 9], [7, 10], [8, 9]], np.uint32)
  found = np.array([ops.dropout(jnp.ones((512, 256)), key, 0.1) for key in keys])
  np.testing.assert_allclose(np.unique(found), [0, 1 / 0.9], rtol=1e-6)
  first, *others = gone = found == 0
  assert scipy.stats.binomtest(gone.sum(), gone.size, 0.1).pvalue > 1e-3
  for other in (*others, np.roll(first, 1, 0), np.roll(first, 1, 1)):
    assert scipy.stats.pearsonr(first.ravel() * 1.0, other.ravel() * 1.0).pvalue > 1e-3


def test_the_cpus_forms_change_no_derivative_in_either_mode():
  x, kernel = np.random.default_rng(0).normal(size=(2, 3, 5, 5)).astype("f")

  def derivatives(forms):
    def function(x, kernel):
      y = forms.materialize(jnp.tanh(forms.linear(x, kernel)))
      return jnp.sin(y * forms.spread(forms.row_sums(y * y), y)).sum()

    return jax.jit(jax.vmap(jax.hessian(function, (0, 1))))(x, kernel)

  assert_close(derivatives(hardware.CPU), derivatives(hardware.PLAIN), 1e-4)


def test_dropout_keys_have_32_bits_whatever_jaxs_default():
  transformer = Transformer(SIZES, rngs=nnx.Rngs(0))
  projections = transformer.layers[0].self_attn
  config = lora.LoraConfig(rank=2, alpha=2, dropout=0.5, targets=("q_proj",), trains_head=False)
  lora.add_lora(transformer, config)
  with jax.enable_x64(True):
    lora.start_dropout(transformer, jax.random.key(0))
    found = ops.dropout(jnp.ones(10_000), projections.q_proj.key[...], 0.5)
  assert np.mean(np.asarray(found) == 0) == pytest.approx(0.5, abs=0.02)
