"""Products and sums in the forms that XLA makes fast on a CPU. `profiles.CPU` gathers them."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_Tree = TypeVar("_Tree")


def row_sums(x: Float[Array, "... N"]) -> Float[Array, "... 1"]:
  """Sums as a product. A plain sum draws earlier steps into a library that is slow at them."""
  return (x @ jax.lax.optimization_barrier(jnp.ones(x.shape[-1], x.dtype)))[..., None]


def spread(column: Float[Array, "... 1"], like: Float[Array, "... N"]) -> Array:
  """Broadcasts as a product, so that the gradient is a sum in the form of `row_sums`."""
  return column @ jax.lax.optimization_barrier(jnp.ones((1, like.shape[-1]), column.dtype))


def materialize(found: _Tree) -> _Tree:
  """Computes a value once. XLA would fuse it, even across a barrier, into each of its readers."""
  always = jax.lax.optimization_barrier(True)
  return jax.lax.cond(always, lambda: found, lambda: jax.tree.map(jnp.zeros_like, found))


def argmax(x: Float[Array, "... N"]) -> Int[Array, "..."]:
  """Takes two maxima. XLA takes a value together with its index one element at a time."""
  is_best = (x == materialize(x.max(axis=-1, keepdims=True))) | jnp.isnan(x)
  from_the_end = materialize(jnp.where(is_best, jnp.arange(x.shape[-1], 0, -1, jnp.float32), 0))
  return x.shape[-1] - from_the_end.max(axis=-1).astype(jnp.int32)


@jax.custom_jvp
def linear(x: Float[Array, "... I"], kernel: Float[Array, "I O"]) -> Float[Array, "... O"]:
  return x @ kernel


def _by_kernel(d_kernel: Array, output: Array, x: Array, _: Array) -> Array:
  """The fast matmul takes no transposed left operand, so the kernel's gradient gets a copy."""
  columns = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)
  return jax.lax.dot_general(columns, d_kernel, (((0,), (0,)), ((), ()))).reshape(output.shape)


linear.defjvps(lambda d_x, _, __, kernel: d_x @ kernel, _by_kernel)
