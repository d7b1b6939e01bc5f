"""An attention kernel on the devices: its error against the formula in float64, and its speed."""

import functools
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from mvot_jax.experiments.doctor.check import relative_error
from mvot_jax.model import hardware, sharding
from mvot_jax.model.kernels import Kernel
from mvot_jax.model.tree_mask import TreeAttention
from mvot_jax.sequences.rows import TreeShape

_HEADS, _CHANNELS = 2, 128  # The 7B's size of head.
# Each part ends partway through one of a kernel's tiles.
_SHAPE = TreeShape(trunk=171, branches=2, stem=75, words=10, picture=131)
_TIMED_RUNS = 3


def error(kernel: Kernel, dtype: str) -> float:
  """Returns the error of the output and the three gradients, with a row on each device."""
  mesh, rng = sharding.make_mesh("data=all"), np.random.default_rng(0)
  k, v = rng.normal(size=(2, mesh.size, _SHAPE.length, _HEADS, _CHANNELS)).astype(dtype)
  # As in a last layer, only the leaves have queries.
  q, d_output = rng.normal(size=(2, *k[:, _SHAPE.context :].shape)).astype(dtype)
  forks = rng.integers(1, _SHAPE.trunk + 1, (mesh.size, _SHAPE.branches), np.int32)
  placed = [sharding.put(x, mesh, "batch") for x in (q, k, v, forks, d_output)]
  with jax.set_mesh(mesh), hardware.exact_products(dtype):
    found = jax.device_get(_output_and_gradients(kernel, _SHAPE, *placed))
  return relative_error(found, _by_formula(q, k, v, _leaf_mask(forks), d_output))


def seconds(kernel: Kernel, dtype: str, shape: TreeShape, heads: int) -> float:
  """Returns the time of one layer's forward and backward pass over one row, on one device."""
  mesh = sharding.make_mesh()
  x = jax.random.normal(jax.random.key(0), (1, shape.length, heads, _CHANNELS), dtype)
  forks = jnp.full((1, shape.branches), shape.trunk)

  def run() -> None:
    jax.block_until_ready(_output_and_gradients(kernel, shape, x, x, x, forks, x))

  with jax.set_mesh(mesh):
    return min(timeit.repeat(run, number=1, repeat=1 + _TIMED_RUNS))  # The first compiles.


@functools.partial(jax.jit, static_argnums=(0, 1))
def _output_and_gradients(
  kernel: Kernel, shape: TreeShape, q: Array, k: Array, v: Array, forks: Array, d_output: Array
) -> list[Array]:
  stems, leaves = (jnp.full(forks.shape, length) for length in (shape.stem, shape.leaves))
  attend = TreeAttention(shape, forks, stems, leaves, kernel)
  output, pull_back = jax.vjp(functools.partial(attend, 0), q, k, v)
  return [output, *pull_back(d_output)]


def _leaf_mask(forks: Int[np.ndarray, "B R"]) -> Bool[np.ndarray, "B Q K"]:
  """A leaf's token sees the trunk up to its fork, its branch's stem, and its own leaf so far."""
  shape, queries = _SHAPE, _SHAPE.branches * _SHAPE.leaves
  mask = np.zeros((len(forks), queries, shape.context + queries), bool)
  for row, query in np.ndindex(mask.shape[:2]):
    branch, place = divmod(query, shape.leaves)
    stem, own = shape.trunk + branch * shape.stem, shape.context + query
    in_its_leaf = place if place < shape.words else place - shape.words
    mask[row, query, : forks[row, branch]] = True
    mask[row, query, stem : stem + shape.stem] = True
    mask[row, query, own - in_its_leaf : own + 1] = True
  return mask


def _by_formula(
  q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray, d_output: np.ndarray
) -> list[np.ndarray]:
  q, k, v, d_output = (x.astype(np.float64).swapaxes(1, 2) for x in (q, k, v, d_output))
  weights = np.exp(q @ k.mT / _CHANNELS**0.5) * mask[:, None]
  weights /= weights.sum(axis=-1, keepdims=True)
  output = weights @ v
  mean = np.sum(d_output * output, axis=-1, keepdims=True)
  d_products = weights * (d_output @ v.mT - mean) / _CHANNELS**0.5
  found = output, d_products @ k, d_products.mT @ q, weights.mT @ d_output
  return [x.swapaxes(1, 2) for x in found]
