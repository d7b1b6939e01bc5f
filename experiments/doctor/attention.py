"""An attention kernel on the devices, against the formula in float64 on the host."""

import jax
import numpy as np

from mvot_jax.experiments.doctor.check import relative_error
from mvot_jax.model import sharding
from mvot_jax.model.kernels import Kernel

# The 7B's size of head, and lengths that end partway through a kernel's second and third tiles.
_HEADS, _CHANNELS, _QUERIES, _KEYS = 2, 128, 301, 603


def error(kernel: Kernel, dtype: str) -> float:
  """Of the output and the three gradients, with a row on each device."""
  mesh, rng = sharding.make_mesh("data=all"), np.random.default_rng(0)
  q, d_output = rng.normal(size=(2, mesh.size, _HEADS, _QUERIES, _CHANNELS)).astype(dtype)
  k, v = rng.normal(size=(2, mesh.size, _HEADS, _KEYS, _CHANNELS)).astype(dtype)
  # As in a branch: a query sees the trunk up to its row's fork, and its own leaf so far.
  keys, forks = np.arange(_KEYS), rng.integers(1, _KEYS - _QUERIES, (mesh.size, 1, 1))
  mask = np.tri(_QUERIES, _KEYS, _KEYS - _QUERIES, bool) & (keys >= _KEYS - _QUERIES)
  inputs = q, k, v, mask | (keys < forks), d_output

  @jax.jit
  def run(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, d: jax.Array) -> list:
    output, pull_back = jax.vjp(lambda q, k, v: kernel(q, k, v, mask), q, k, v)
    return [output, *pull_back(d)]

  placed = [sharding.put(x, mesh, "batch") for x in inputs]
  with jax.set_mesh(mesh), jax.default_matmul_precision("highest" if dtype == "float32" else None):
    found = jax.device_get(run(*placed))
  return relative_error(found, _by_formula(*inputs))


def _by_formula(
  q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray, d_output: np.ndarray
) -> list:
  q, k, v, d_output = (x.astype(np.float64) for x in (q, k, v, d_output))
  weights = np.exp(q @ k.mT / _CHANNELS**0.5) * mask[:, None]
  weights /= weights.sum(axis=-1, keepdims=True)
  output = weights @ v
  mean = np.sum(d_output * output, axis=-1, keepdims=True)
  d_products = weights * (d_output @ v.mT - mean) / _CHANNELS**0.5
  return [output, d_products @ k, d_products.mT @ q, weights.mT @ d_output]
