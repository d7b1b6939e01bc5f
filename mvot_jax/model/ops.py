"""Array operations that the layers and the losses use, in forms that save time or memory.

`hardware.DeviceProfile` says which sums and products each kind of device gets.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, Int, UInt32

Heads = Float[Array, "B T H C"]  # Queries, keys or values: batch, tokens, heads and channels.
MASKED = -1e30  # The attention score of a masked key.

_Tree = TypeVar("_Tree")
_Module = TypeVar("_Module", bound=nnx.Module)

# Sums and products in the forms that XLA makes fast on a CPU.


def cpu_row_sums(x: Float[Array, "... N"]) -> Float[Array, "... 1"]:
  """Sums as a product. A plain sum draws earlier steps into a library that is slow at them."""
  return (x @ jax.lax.optimization_barrier(jnp.ones(x.shape[-1], x.dtype)))[..., None]


def cpu_spread(column: Float[Array, "... 1"], like: Float[Array, "... N"]) -> Array:
  """Broadcasts as a product, so that the gradient is a sum in the form of `cpu_row_sums`."""
  return column @ jax.lax.optimization_barrier(jnp.ones((1, like.shape[-1]), column.dtype))


def cpu_materialize(found: _Tree) -> _Tree:
  """Computes a value once. XLA would fuse it, even across a barrier, into each of its readers."""
  always = jax.lax.optimization_barrier(True)
  return jax.lax.cond(always, lambda: found, lambda: jax.tree.map(jnp.zeros_like, found))


def cpu_argmax(x: Float[Array, "... N"]) -> Int[Array, "..."]:
  """Takes two maxima. XLA takes a value together with its index one element at a time."""
  is_best = (x == cpu_materialize(x.max(axis=-1, keepdims=True))) | jnp.isnan(x)
  from_the_end = cpu_materialize(jnp.where(is_best, jnp.arange(x.shape[-1], 0, -1, jnp.float32), 0))
  return x.shape[-1] - from_the_end.max(axis=-1).astype(jnp.int32)


@jax.custom_jvp
def cpu_linear(x: Float[Array, "... I"], kernel: Float[Array, "I O"]) -> Float[Array, "... O"]:
  return x @ kernel


def _by_kernel(d_kernel: Array, output: Array, x: Array, _: Array) -> Array:
  """The fast matmul takes no transposed left operand, so the kernel's gradient gets a copy."""
  columns = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)
  return jax.lax.dot_general(columns, d_kernel, (((0,), (0,)), ((), ()))).reshape(output.shape)


cpu_linear.defjvps(lambda d_x, _, __, kernel: d_x @ kernel, _by_kernel)


# Products of bfloat16 arrays on a GPU whose tensor cores take only float16, such as a T4.
#
# XLA would compute them in float32, at an eighth of the peak rate. float16 has more digits than
# bfloat16 but a narrow range. Weights lie within it. Activations and gradients need not, so each of
# their rows is scaled into it first, and the sums are in float32. No loss scaling is needed.


_PEAK = 2.0**14  # What the largest value of a row becomes. float16 ends just below 2**16.
_LEAST_PEAK = 1e-30
_TILE = 8  # Rows, for the tensor cores.


def float16_linear(x: Float[Array, "... I"], kernel: Float[Array, "I O"]) -> Float[Array, "... O"]:
  """Returns `x @ kernel`, for a kernel in bfloat16 or float16. Other types take the plain form."""
  if x.dtype != jnp.bfloat16 or kernel.dtype.itemsize != 2:
    return x @ kernel
  rows = x.reshape(-1, x.shape[-1])
  # For a single row, XLA would first copy the whole kernel in float32.
  padded = jnp.pad(rows, [(0, -len(rows) % _TILE), (0, 0)])
  return _float16_linear(padded, kernel)[: len(rows)].reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _float16_linear(x: Float[Array, "T I"], kernel: Float[Array, "I O"]) -> Float[Array, "T O"]:
  return _float16_product(x, kernel).astype(x.dtype)


def _float16_backward(saved: tuple[Array, Array], d_output: Array) -> tuple[Array, Array]:
  x, kernel = saved
  columns, units = _to_float16(d_output.T)
  d_kernel = _float16_product(x.T, columns.T) * units.T
  return _float16_product(d_output, kernel.T).astype(x.dtype), d_kernel.astype(kernel.dtype)


_float16_linear.defvjp(
  lambda x, kernel: (_float16_linear(x, kernel), (x, kernel)), _float16_backward
)


def _float16_product(left: Float[Array, "M K"], right: Float[Array, "K N"]) -> Float[Array, "M N"]:
  """Returns it in float32. `right` lies within float16's range."""
  rows, units = _to_float16(left)
  return jnp.matmul(rows, right.astype(jnp.float16), preferred_element_type=jnp.float32) * units


def _to_float16(x: Float[Array, "M K"]) -> tuple[Float[Array, "M K"], Float[Array, "M 1"]]:
  """Returns `x` in float16, and the unit that each row is then counted in."""
  peak = jnp.abs(x).max(axis=1, keepdims=True).astype(jnp.float32)
  units = jnp.maximum(peak, _LEAST_PEAK) / _PEAK
  return (x / units).astype(jnp.float16), units


# Dropout whose mask is a hash of a key and of each value's index.


class DropoutKey(nnx.Variable):
  """Random bits for one batch. Without them a model has only floats, as `jax.grad` needs."""


def dropped(x: Array, key: UInt32[Array, " 2"], rate: float) -> Array:
  """With MurmurHash3's mixing. JAX's own generator took a tenth of a step on a CPU."""
  width = x.shape[-1]
  starts = jnp.arange(0, x.size, width, dtype=jnp.uint32).reshape(*x.shape[:-1], 1)
  # Every array of x's size depends on the key. Or a scan over layers would store it for them all.
  bits = (starts + (key[0] & 0)) + jnp.arange(width, dtype=jnp.uint32)
  for word in key:
    bits ^= word
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
  return x / (1 - rate) * (bits >= np.uint32(rate * 2**32))


def with_other_masks(module: _Module, number: UInt32[Array, ""]) -> _Module:
  """A copy that shares the weights. Each number gives it masks of its own."""
  graph, keys, *rest = nnx.split(module, DropoutKey, ...)
  keys = jax.tree.map(lambda key: key + number * np.uint32(0x9E3779B9), keys)
  return nnx.merge(graph, keys, *rest, copy=True)


# Work on logits, a few positions at a time: all of a 7B row's logits would take gigabytes.


# (weights, inputs, labels) -> their term of the sum, and figures for each position.
Part = Callable[[Any, Array, Any], tuple[Array, Any]]


def mapped_in_chunks(
  function: Callable[[Array, Any], Any], inputs: Float[Array, "B T D"], labels: Any, most: int
) -> Any:
  """Returns `function(inputs, labels)`. The backward pass computes each chunk again."""
  if inputs.shape[1] <= most:
    return function(inputs, labels)
  found = jax.lax.map(lambda chunk: jax.checkpoint(function)(*chunk), _cut((inputs, labels), most))
  return _joined(found, inputs.shape[1])


def summed_in_chunks(
  part: Part, weights: Any, inputs: Float[Array, "B T D"], labels: Any, most: int
) -> tuple[Float[Array, ""], Any]:
  """Returns `part(weights, inputs, labels)`. Positions whose labels are zero must add nothing.

  A chunk's gradient is taken while its logits are at hand, so they are neither kept nor computed
  twice. The figures get no gradient.
  """
  if inputs.shape[1] <= most:
    return part(weights, inputs, labels)

  fixed, chunks = jax.lax.stop_gradient((weights, _cut((inputs, labels), most)))

  def add(total: Any, chunk: tuple[Array, Any]) -> Any:
    found, (d_weights, d_inputs) = jax.value_and_grad(part, (0, 1), has_aux=True)(fixed, *chunk)
    return optax.tree.add(total, d_weights), (found, d_inputs)

  d_weights, ((terms, figures), d_inputs) = jax.lax.scan(add, optax.tree.zeros_like(fixed), chunks)
  figures, d_inputs = _joined((figures, d_inputs), inputs.shape[1])
  return _with_gradient((weights, inputs), terms.sum(), (d_weights, d_inputs)), figures


@jax.custom_vjp
def _with_gradient(arguments: Any, value: Array, gradient: Any) -> Array:
  """`part` stays outside, since a custom rule may not close over the arrays that a user's holds."""
  return value


def _scaled(gradient: Any, d_value: Array) -> Any:
  return jax.tree.map(lambda x: x * d_value.astype(x.dtype), gradient), d_value, None


_with_gradient.defvjp(lambda _, value, gradient: (value, gradient), _scaled)


def _cut(tree: Any, most: int) -> Any:
  def cut(x: Array) -> Array:
    rows, length = x.shape[:2]
    count = -(-length // most)
    size = -(-length // (8 * count)) * 8
    padded = jnp.pad(x, [(0, 0), (0, count * size - length), *[(0, 0)] * (x.ndim - 2)])
    return padded.reshape(rows, count, size, *x.shape[2:]).swapaxes(0, 1)

  return jax.tree.map(cut, tree)


def _joined(tree: Any, length: int) -> Any:
  return jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3)[:, :length], tree)
