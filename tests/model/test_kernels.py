import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import test_util
from jax._src.cudnn import fused_attention_stablehlo

from mvot_jax.model import kernels, sharding


def obvious(q, k, v, mask):
  scores = jnp.einsum("bhtc,bhsc->bhts", q, k) / q.shape[-1] ** 0.5
  return jax.nn.softmax(jnp.where(mask[:, None], scores, -jnp.inf)) @ v


def compare(kernel, mesh, dtype, tolerance):
  rng = np.random.default_rng(0)
  q, k, v, weights = (rng.normal(size=(2, 2, n, 16)).astype(dtype) for n in (261, 301, 301, 261))
  mask = np.tri(261, 301, 40, bool) & (rng.random((2, 1, 301)) < 0.7) | (np.arange(301) == 0)

  def output_and_gradients(attend, *qkv):
    output, pull_back = jax.vjp(lambda *qkv: attend(*qkv, jnp.asarray(mask)), *qkv)
    return output, *pull_back(weights.astype(output.dtype))

  with jax.default_matmul_precision("highest"):
    expected = jax.jit(output_and_gradients, static_argnums=0)(
      obvious, *(x.astype("f") for x in (q, k, v))
    )
  with jax.set_mesh(sharding.make_mesh(mesh)):
    actual = jax.jit(output_and_gradients, static_argnums=0)(kernel, q, k, v)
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


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU or a TPU")
def test_the_fused_kernel_on_its_own_device():
  compare(
    kernels.splash if jax.default_backend() == "tpu" else kernels.cudnn, "", jnp.bfloat16, 0.1
  )


def test_blocked_attention_never_holds_the_score_matrix():
  x, mask = jax.ShapeDtypeStruct((1, 8, 2048, 16), "f"), jax.ShapeDtypeStruct((1, 2048, 2048), bool)

  def scratch(kernel):
    gradient = jax.jit(jax.grad(lambda *inputs: kernel(*inputs).sum(), (0, 1, 2)))
    return gradient.lower(x, x, x, mask).compile().memory_analysis().temp_size_in_bytes

  assert scratch(kernels.by_size) < 8 * 2048 * 2048 * 4 / 2 < scratch(kernels.dense)


def test_blocked_attention_never_touches_a_masked_tile():
  """Multiplying by a zero weight would still spread these NaNs."""
  q, kv = np.ones((1, 1, 256, 8), "f"), np.ones((1, 1, 512, 8), "f")
  kv[:, :, 256:] = np.nan
  mask = np.broadcast_to(np.arange(512) < 256, (1, 256, 512))
  gradients = jax.jit(jax.grad(lambda *qkv: kernels.blocked(*qkv, mask).sum(), (0, 1, 2)))
  assert all(np.isfinite(gradient).all() for gradient in gradients(q, kv, kv))


def test_cudnn_is_not_asked_for_the_masks_gradient(monkeypatch):
  """Lowered for a GPU, not run."""
  monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
  x = jax.ShapeDtypeStruct((1, 2, 64, 128), jnp.bfloat16)
  gradient = jax.jit(jax.grad(lambda *inputs: kernels.cudnn(*inputs).astype("f").sum(), (0, 1, 2)))
  traced = gradient.trace(x, x, x, jax.ShapeDtypeStruct((1, 64, 64), bool))
  text = traced.lower(lowering_platforms=("cuda",)).as_text()
  (call,) = re.findall(r"fmhaScaleBiasSoftmaxBackward.* : \((.*)\) -> \((.*)\)", text)
  assert ["1x1x64x64" in types for types in call] == [True, False]


def test_heads_that_cudnn_refuses_get_blocked_attention():
  x, mask = jax.ShapeDtypeStruct((1, 1, 600, 12), jnp.bfloat16), np.ones((1, 600, 600), bool)
  auto = functools.partial(kernels.by_size, large=kernels.cudnn)
  assert jax.eval_shape(auto, x, x, x, mask).shape == x.shape
  with pytest.raises(ValueError, match="--attention=blocked"):
    jax.eval_shape(kernels.cudnn, x, x, x, mask)


def test_dense_attention_has_derivatives_in_both_modes_and_of_second_order():
  q, k, v = np.random.default_rng(0).normal(size=(3, 2, 2, 5, 4)).astype("f")
  attend = jax.jit(lambda *x: kernels.dense(*x, np.tri(5, dtype=bool)[None]))
  test_util.check_grads(attend, (q, k, v), order=2, eps=1e-2, atol=0.05, rtol=0.05)
