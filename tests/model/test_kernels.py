import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import test_util

from mvot_jax.experiments import recipes
from mvot_jax.experiments.diagnostics.doctor import attention_error
from mvot_jax.experiments.diagnostics.workloads import Workload
from mvot_jax.model import kernels, sharding, triton_attention
from mvot_jax.model.tree_mask import TreeAttention, TreeMask
from mvot_jax.sequences.rows import TreeShape

TRITON = kernels.Kernel(kernels.blocked, functools.partial(kernels.triton, interpret=True))


def obvious(q, k, v, mask):
  scores = jnp.einsum("bhtc,bhsc->bhts", q, k) / q.shape[-1] ** 0.5
  return jax.nn.softmax(jnp.where(mask[:, None], scores, -jnp.inf)) @ v


def compare(kernel, mesh, dtype, tolerance):
  rng = np.random.default_rng(0)
  q, k, v, weights = (rng.normal(size=(2, 2, n, 16)).astype(dtype) for n in (261, 301, 301, 261))
  mask = np.tri(261, 301, 40, bool) & (rng.random((2, 1, 301)) < 0.7) | (np.arange(301) == 0)

  def output_and_gradients(attend, mask, *qkv):
    output, pull_back = jax.vjp(lambda *qkv: attend(*qkv, mask), *qkv)
    return output, *pull_back(weights.astype(output.dtype))

  with jax.default_matmul_precision("highest"):
    expected = jax.jit(output_and_gradients, static_argnums=0)(
      obvious, mask, *(x.astype("f") for x in (q, k, v))
    )
  with jax.set_mesh(sharding.make_mesh(mesh)):
    actual = jax.jit(output_and_gradients, static_argnums=0)(kernel, mask, q, k, v)
  for got, want in zip(actual, expected, strict=True):
    np.testing.assert_allclose(np.asarray(got, "f"), want, atol=tolerance)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs four simulated devices")
@pytest.mark.parametrize(
  "kernel",
  [
    kernels.dense,
    kernels.blocked,
    functools.partial(kernels.splash, interpret=True),
    functools.partial(kernels.cudnn, interpret=True),
  ],
  ids=["dense", "blocked", "splash interpreted", "cudnn's wrapper around XLA"],
)
def test_outputs_and_gradients_match_obvious_attention(kernel):
  compare(kernel, "fsdp=2,tensor=2", np.float32, 2e-5)


def test_splash_interpreted_matches_obvious_attention_in_bfloat16():
  compare(functools.partial(kernels.splash, interpret=True), "data=1", jnp.bfloat16, 0.06)


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU or a TPU")
def test_each_kernel_on_its_own_device():
  for name, kernel in kernels.available_kernels(jax.devices()[0], "bfloat16").items():
    assert attention_error(kernel, "bfloat16") < 3e-2, name


def test_triton_interpreted_is_as_close_to_the_formula_as_blocked_in_bfloat16():
  errors = [attention_error(x, "bfloat16") for x in (TRITON, kernels.KERNELS["blocked"])]
  print("The relative errors of triton and of blocked:", errors)
  assert errors[0] <= errors[1] < 2e-2


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "mesh"), [(0, "data=1"), (1, "fsdp=2,tensor=2")])
def test_triton_interpreted_matches_dense_attention_on_random_trees(seed, mesh):
  rng = np.random.default_rng(seed)
  trunk, stem, words, picture = rng.integers(20, 200, 4).tolist()
  shape = TreeShape(trunk=trunk, branches=3, stem=stem, words=words, frame=picture)
  forks = rng.integers(1, trunk + 1, (2, 3))
  stems, leaves = (rng.integers(0, most + 1, (2, 3)) for most in (stem, shape.leaves))
  stems[0, 0], stems[1, 2], leaves[0, 1], leaves[1, 2] = 0, stem, 0, shape.leaves
  length = shape.context + 3 * shape.leaves
  q, k, v, weights = (
    rng.normal(size=(2, length, n, 16)).astype(jnp.bfloat16) for n in (4, 2, 2, 4)
  )

  @functools.partial(jax.jit, static_argnums=(0, 1))
  def output_and_gradients(kernel, dtype):
    attend = TreeAttention(shape, *map(jnp.asarray, (forks, stems, leaves)), kernel)
    output, pull_back = jax.vjp(functools.partial(attend, 0), *(x.astype(dtype) for x in (q, k, v)))
    return output, *pull_back(weights.astype(dtype))

  expected = output_and_gradients(kernels.KERNELS["dense"], "float32")
  with jax.set_mesh(sharding.make_mesh(mesh)):
    found = output_and_gradients(TRITON, "bfloat16")
  for got, want in zip(found, expected, strict=True):
    errors, sizes = np.abs(np.asarray(got, "f") - want), np.abs(want)
    assert (errors < 0.03 * (1 + sizes.max(axis=-1, keepdims=True))).all()
    assert errors.mean() < 0.01 * sizes.mean()


def test_every_form_of_the_tree_mask_shows_a_token_its_ancestors():
  shape = TreeShape(trunk=5, branches=2, stem=3, words=2, frame=4)
  forks, stem_lengths, leaf_lengths = [2, 5], [0, 2], [6, 3]
  expected = np.tri(shape.length, dtype=bool)
  expected[shape.trunk :, 1:] = False  # Padding sees the first key alone.
  own_keys = []
  for branch in range(2):
    stem = shape.trunk + branch * shape.stem + np.arange(shape.stem)
    leaves = shape.context + branch * shape.leaves + np.arange(shape.leaves)
    own_keys.append((stem, leaves, [*range(shape.trunk), *stem, *leaves]))
    for leaf in np.split(leaves[: leaf_lengths[branch]], [shape.words]):
      path = [*range(forks[branch]), *stem[: stem_lengths[branch]], *leaf]
      for depth, token in enumerate(path):
        expected[token, path[: depth + 1]] = True

  mask = TreeMask(shape, *jnp.array([[forks], [stem_lengths], [leaf_lengths]]))
  np.testing.assert_array_equal(jax.jit(mask.dense_mask)(np.arange(shape.length))[0], expected)
  of_stems, of_leaves = jax.jit(lambda: (mask.branch_mask("stem"), mask.branch_mask("leaves")))()
  for branch, (stem, leaves, keys) in enumerate(own_keys):
    np.testing.assert_array_equal(of_stems[branch], expected[stem][:, keys[: -shape.leaves]])
    np.testing.assert_array_equal(of_leaves[branch], expected[leaves][:, keys])


def test_triton_never_touches_a_masked_tile():
  q, kv = np.ones((1, 64, 1, 16), jnp.bfloat16), np.ones((1, 192, 1, 16), jnp.bfloat16)
  kv[:, 64:128] = np.nan
  starts, stops = (np.tile(np.array(x)[:, None], (1, 1, 64)) for x in ([0, 130], [64, 140]))

  def total(*qkv):
    return triton_attention.attend(*qkv, starts, stops, interpret=True).astype("f").sum()

  gradients = jax.jit(jax.grad(total, (0, 1, 2)))(q, kv, kv)
  assert all(np.isfinite(np.asarray(gradient, "f")).all() for gradient in gradients)


def test_triton_skips_most_tiles_of_the_7bs_longest_row():
  shape = Workload().with_longest_row(recipes.for_chameleon("anole-7b")).row
  length = shape.context + shape.branches * shape.leaves
  full = (np.full((1, shape.branches), n) for n in (shape.trunk, shape.stem, shape.leaves))
  mask = jax.jit(lambda *x: TreeAttention(shape, *x).range_mask(length))(*full)
  tile = triton_attention.TILE
  padded = triton_attention._pad_ranges(*mask, tile)
  is_open, _ = triton_attention._classify_tiles(*padded, length + -length % tile)
  skipped = 1 - is_open.mean()
  print(f"It skips {skipped:.1%} of the tiles.")
  masked = 1 - np.sum(np.subtract(mask.stops, mask.starts)) / length**2
  assert masked - 0.03 < skipped < masked and skipped > 0.7


def test_blocked_attention_never_holds_the_score_matrix():
  x, mask = jax.ShapeDtypeStruct((1, 2048, 8, 16), "f"), jax.ShapeDtypeStruct((1, 2048, 2048), bool)

  def scratch(kernel):
    gradient = jax.jit(jax.grad(lambda *inputs: kernel(*inputs).sum(), (0, 1, 2)))
    return gradient.lower(x, x, x, mask).compile().memory_analysis().temp_size_in_bytes

  assert scratch(kernels.PORTABLE) < 8 * 2048 * 2048 * 4 / 2 < scratch(kernels.KERNELS["dense"])


def test_blocked_attention_never_touches_a_masked_tile():
  """Multiplying by a zero weight would still spread these NaNs."""
  q, kv = np.ones((1, 1, 256, 8), "f"), np.ones((1, 1, 512, 8), "f")
  kv[:, :, 256:] = np.nan
  mask = np.broadcast_to(np.arange(512) < 256, (1, 256, 512))
  gradients = jax.jit(jax.grad(lambda *qkv: kernels.blocked(*qkv, mask).sum(), (0, 1, 2)))
  assert all(np.isfinite(gradient).all() for gradient in gradients(q, kv, kv))


def test_heads_that_a_fused_kernel_does_not_take_get_blocked_attention_or_an_error():
  shape, ones = TreeShape(trunk=8, branches=1, stem=2, words=2, frame=4), jnp.ones((1, 1), int)
  x = jax.ShapeDtypeStruct((1, 16, 1, 12), jnp.bfloat16)

  def traced(name):
    attend = TreeAttention(shape, ones, ones, ones, kernels.KERNELS[name])
    return str(jax.make_jaxpr(functools.partial(attend, 0))(x, x, x))

  assert "pallas_call" not in traced("triton")
  with pytest.raises(ValueError, match="--attention=blocked"):
    traced("cudnn")


def test_dense_attention_has_derivatives_in_both_modes_and_of_second_order():
  q, k, v = np.random.default_rng(0).normal(size=(3, 2, 2, 5, 4)).astype("f")
  attend = jax.jit(lambda *x: kernels.dense(*x, np.tri(5, dtype=bool)[None]))
  test_util.check_grads(attend, (q, k, v), order=2, eps=1e-2, atol=0.05, rtol=0.05)
