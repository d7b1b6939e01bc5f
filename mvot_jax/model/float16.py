"""Products of bfloat16 arrays on a GPU whose tensor cores take only float16, such as a T4.

XLA would compute them in float32, at an eighth of the peak rate. float16 has more digits than
bfloat16 but a narrow range. Weights lie within it. Activations and gradients need not, so each of
their rows is scaled into it first, and the sums are in float32. No loss scaling is needed.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_PEAK = 2.0**14  # What the largest value of a row becomes. float16 ends just below 2**16.
_LEAST_PEAK = 1e-30
_TILE = 8  # Rows, for the tensor cores.


def linear(x: Float[Array, "... I"], kernel: Float[Array, "I O"]) -> Float[Array, "... O"]:
  """Returns `x @ kernel`, for a kernel in bfloat16 or float16. Other types take the plain form."""
  if x.dtype != jnp.bfloat16 or kernel.dtype.itemsize != 2:
    return x @ kernel
  rows = x.reshape(-1, x.shape[-1])
  # For a single row, XLA would first copy the whole kernel in float32.
  padded = jnp.pad(rows, [(0, -len(rows) % _TILE), (0, 0)])
  return _linear(padded, kernel)[: len(rows)].reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _linear(x: Float[Array, "T I"], kernel: Float[Array, "I O"]) -> Float[Array, "T O"]:
  return _product(x, kernel).astype(x.dtype)


def _backward(saved: tuple[Array, Array], d_output: Array) -> tuple[Array, Array]:
  x, kernel = saved
  columns, units = _scaled(d_output.T)
  d_kernel = _product(x.T, columns.T) * units.T
  return _product(d_output, kernel.T).astype(x.dtype), d_kernel.astype(kernel.dtype)


_linear.defvjp(lambda x, kernel: (_linear(x, kernel), (x, kernel)), _backward)


def _product(left: Float[Array, "M K"], right: Float[Array, "K N"]) -> Float[Array, "M N"]:
  """Returns it in float32. `right` lies within float16's range."""
  rows, units = _scaled(left)
  return jnp.matmul(rows, right.astype(jnp.float16), preferred_element_type=jnp.float32) * units


def _scaled(x: Float[Array, "M K"]) -> tuple[Float[Array, "M K"], Float[Array, "M 1"]]:
  """Returns `x` in float16, and the unit that each row is then counted in."""
  peak = jnp.abs(x).max(axis=1, keepdims=True).astype(jnp.float32)
  units = jnp.maximum(peak, _LEAST_PEAK) / _PEAK
  return (x / units).astype(jnp.float16), units
