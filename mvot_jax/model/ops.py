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
from jaxtyping import Array, Bool, Float, Int, UInt32

Heads = Float[Array, "B T H C"]  # Queries, keys or values: batch, tokens, heads and channels.
MASKED = -1e30  # The attention score of a masked key.
_NARROW = 16  # An output this many times narrower than the input is an adapter's.
_ROUNDED_SIDE = 128  # Rounding a narrower matrix, such as an adapter's, costs more than it saves.

_Tree = TypeVar("_Tree")
_Module = TypeVar("_Module", bound=nnx.Module)

# Sums and products in the forms that XLA makes fast on a CPU.


def cpu_row_sums(x: Float[Array, "... N"]) -> Float[Array, "... 1"]:
  """Returns the sums over the last axis, computed as a product.

  With a plain sum, XLA fuses the preceding operations into a library call that is slow at them.
  """
  return (x @ jax.lax.optimization_barrier(jnp.ones(x.shape[-1], x.dtype)))[..., None]


def cpu_spread(column: Float[Array, "... 1"], like: Float[Array, "... N"]) -> Array:
  """Broadcasts a column as a product, so that its gradient has the form of `cpu_row_sums`."""
  return column @ jax.lax.optimization_barrier(jnp.ones((1, like.shape[-1]), column.dtype))


def cpu_materialize(value: _Tree) -> _Tree:
  """Computes a value once. XLA would fuse it, even across a barrier, into each of its readers."""
  always = jax.lax.optimization_barrier(True)
  return jax.lax.cond(always, lambda: value, lambda: jax.tree.map(jnp.zeros_like, value))


def cpu_argmax(x: Float[Array, "... N"]) -> Int[Array, "..."]:
  """Returns the argmax of the last axis from two maxima, since XLA's own is not vectorized."""
  is_best = (x == cpu_materialize(x.max(axis=-1, keepdims=True))) | jnp.isnan(x)
  from_the_end = cpu_materialize(jnp.where(is_best, jnp.arange(x.shape[-1], 0, -1, jnp.float32), 0))
  return x.shape[-1] - from_the_end.max(axis=-1).astype(jnp.int32)


def cpu_linear(x: Float[Array, "... I"], kernel: Float[Array, "I O"]) -> Float[Array, "... O"]:
  """Returns `x @ kernel`, in a form that XLA computes fast on a CPU, as it does the gradient.

  Under `jax.default_matmul_precision("bfloat16")`, which XLA itself ignores on a CPU, the operands
  of a large float32 product are rounded to bfloat16. The sums stay in float32.
  """
  may_round = jax.default_matmul_precision.value == "bfloat16" and x.dtype == jnp.float32
  if may_round and min(x.size // x.shape[-1], *kernel.shape) >= _ROUNDED_SIDE:
    return _rounded_linear(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], -1)
  return _exact_linear(x, kernel)


@jax.custom_jvp
def _exact_linear(x: Float[Array, "... I"], kernel: Float[Array, "I O"]) -> Float[Array, "... O"]:
  return x @ kernel


def _kernel_jvp(d_kernel: Array, output: Array, x: Array, _: Array) -> Array:
  """Returns `x @ d_kernel`, in a form whose transpose has no transposed left operand.

  The fast matmul takes none, so `x` is copied, or the output's gradient if that is far narrower.
  """
  barrier, rows = jax.lax.optimization_barrier, x.reshape(-1, x.shape[-1])
  if _NARROW * output.shape[-1] <= x.shape[-1]:
    return barrier(jnp.einsum("oi,ti->ot", barrier(d_kernel.T), rows)).T.reshape(output.shape)
  columns = barrier(rows.T)
  return jax.lax.dot_general(columns, d_kernel, (((0,), (0,)), ((), ()))).reshape(output.shape)


_exact_linear.defjvps(lambda d_x, _, __, kernel: d_x @ kernel, _kernel_jvp)


@jax.custom_vjp
def _rounded_linear(x: Float[Array, "T I"], kernel: Float[Array, "I O"]) -> Float[Array, "T O"]:
  left, right = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
  return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def _rounded_backward(saved: tuple[Array, Array], d_output: Array) -> tuple[Array, Array]:
  x, kernel = saved
  # XLA may transpose the kernel's gradient, and has no bfloat16 product that runs in that form.
  return _rounded_linear(d_output, _copy_transposed(kernel)), x.T @ d_output


_rounded_linear.defvjp(
  lambda x, kernel: (_rounded_linear(x, kernel), (x, kernel)), _rounded_backward
)


def _copy_transposed(x: Float[Array, "M N"]) -> Float[Array, "N M"]:
  """Returns `x.T` as a copy. XLA would fold a plain one into the product, and widen it again."""
  return jax.lax.optimization_barrier(x.T.ravel()).reshape(x.shape[::-1])


# Products of bfloat16 arrays on a GPU whose tensor cores take only float16, such as a T4.
#
# XLA would compute them in float32, at an eighth of the peak rate. float16 has more digits than
# bfloat16 but a narrow range. Weights lie within it. Activations and gradients need not, so each of
# their rows is scaled into it first, and the sums are in float32. No loss scaling is needed.


_PEAK = 2.0**14  # What the largest value of a row becomes. float16 ends just below 2**16.
_MIN_PEAK = 1e-30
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
  columns, scales = _to_float16(d_output.T)
  d_kernel = _float16_product(x.T, columns.T) * scales.T
  return _float16_product(d_output, kernel.T).astype(x.dtype), d_kernel.astype(kernel.dtype)


_float16_linear.defvjp(
  lambda x, kernel: (_float16_linear(x, kernel), (x, kernel)), _float16_backward
)


def _float16_product(left: Float[Array, "M K"], right: Float[Array, "K N"]) -> Float[Array, "M N"]:
  """Returns `left @ right` in float32. `right` must lie within float16's range."""
  rows, scales = _to_float16(left)
  return jnp.matmul(rows, right.astype(jnp.float16), preferred_element_type=jnp.float32) * scales


def _to_float16(x: Float[Array, "M K"]) -> tuple[Float[Array, "M K"], Float[Array, "M 1"]]:
  """Returns `x` in float16, and the scale by which each row was divided."""
  peak = jnp.abs(x).max(axis=1, keepdims=True).astype(jnp.float32)
  scales = jnp.maximum(peak, _MIN_PEAK) / _PEAK
  return (x / scales).astype(jnp.float16), scales


# Dropout whose mask is a hash of a key and of each value's index.


class DropoutKey(nnx.Variable):
  """A layer's random bits for one batch. A model otherwise has only floats, as `jax.grad` needs."""


def dropout(x: Array, key: UInt32[Array, " 2"], rate: float) -> Array:
  """Applies dropout with MurmurHash3's mixing. JAX's generator took a tenth of a step on a CPU."""
  width = x.shape[-1]
  starts = jnp.arange(0, x.size, width, dtype=jnp.uint32).reshape(*x.shape[:-1], 1)
  # Every array of x's size depends on the key, so that a scan over layers does not store it.
  bits = (starts + (key[0] & 0)) + jnp.arange(width, dtype=jnp.uint32)
  for word in key:
    bits ^= word
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
  return x / (1 - rate) * (bits >= np.uint32(rate * 2**32))


def fold_in_dropout(module: _Module, number: UInt32[Array, ""]) -> _Module:
  """Returns a copy of a module that shares its weights, with dropout masks specific to `number`."""
  graph, keys, *rest = nnx.split(module, DropoutKey, ...)
  keys = jax.tree.map(lambda key: key + number * np.uint32(0x9E3779B9), keys)
  return nnx.merge(graph, keys, *rest, copy=True)


# Work on logits, a few positions at a time: all of a 7B row's logits would take gigabytes.


# (weights, inputs, labels) -> their term of the sum, and metrics for each position.
ChunkTerm = Callable[[Any, Array, Any], tuple[Array, Any]]


def map_in_chunks(
  function: Callable[[Array, Any], Any], inputs: Float[Array, "B T D"], labels: Any, max_chunk: int
) -> Any:
  """Returns `function(inputs, labels)`. The backward pass computes each chunk again."""
  if inputs.shape[1] <= max_chunk:
    return function(inputs, labels)
  outputs = jax.lax.map(
    lambda chunk: jax.checkpoint(function)(*chunk), _split_chunks((inputs, labels), max_chunk)
  )
  return _join_chunks(outputs, inputs.shape[1])


def sum_in_chunks(
  term: ChunkTerm,
  weights: Any,
  inputs: Float[Array, "B T D"],
  labels: Any,
  max_chunk: int,
  is_needed: Callable[[Any], Array] | None = None,
) -> tuple[Float[Array, ""], Any]:
  """Returns `term(weights, inputs, labels)`. Positions whose labels are zero must add nothing.

  A chunk's gradient is taken while its logits are at hand, so they are neither kept nor computed
  twice. The metrics get no gradient. A chunk is skipped, and has metrics of zero, if `is_needed`
  says so of its labels.
  """
  if inputs.shape[1] <= max_chunk:
    return term(weights, inputs, labels)

  constants, chunks = jax.lax.stop_gradient((weights, _split_chunks((inputs, labels), max_chunk)))

  def add(total: Any, chunk: tuple[Array, Any]) -> Any:
    def compute() -> Any:
      return jax.value_and_grad(term, (0, 1), has_aux=True)(constants, *chunk)

    def skip() -> Any:
      return optax.tree.zeros_like(jax.eval_shape(compute))

    found = jax.lax.cond(is_needed(chunk[1]), compute, skip) if is_needed else compute()
    outputs, (d_weights, d_inputs) = found
    return optax.tree.add(total, d_weights), (outputs, d_inputs)

  d_weights, ((terms, metrics), d_inputs) = jax.lax.scan(
    add, optax.tree.zeros_like(constants), chunks
  )
  metrics, d_inputs = _join_chunks((metrics, d_inputs), inputs.shape[1])
  return _with_gradient((weights, inputs), terms.sum(), (d_weights, d_inputs)), metrics


def sum_where(
  term: ChunkTerm,
  weights: Any,
  inputs: Float[Array, "B T D"],
  labels: Any,
  where: Bool[Array, "B T"],
  max_chunk: int,
) -> tuple[Float[Array, ""], Any]:
  """Returns what `sum_in_chunks` does, but pays only for the positions in `where`.

  Those move to the front of their rows, and the chunks behind them are skipped. Labels and metrics
  are [B, T], and are taken as zero at the other positions.
  """
  order = jnp.argsort(~where, axis=1, stable=True)
  row = jnp.arange(len(order))[:, None]
  kept = jax.tree.map(lambda x: jnp.where(where, x, 0)[row, order], labels)
  total, metrics = sum_in_chunks(
    lambda weights, chunk, pair: term(weights, chunk, pair[0]),
    weights,
    inputs[row, order],
    (kept, where[row, order]),
    max_chunk,
    is_needed=lambda pair: pair[1].any(),
  )
  back = jnp.argsort(order, axis=1)
  return total, jax.tree.map(lambda x: jnp.where(where, x[row, back], jnp.zeros_like(x)), metrics)


@jax.custom_vjp
def _with_gradient(arguments: Any, value: Array, gradient: Any) -> Array:
  """Returns `value`, and declares `gradient` to be its gradient with respect to `arguments`.

  The term is computed outside, since a custom rule may not close over a user's arrays.
  """
  return value


def _scale_gradient(gradient: Any, d_value: Array) -> Any:
  """Returns `_with_gradient`'s cotangents: the declared gradient, times `d_value`."""
  return jax.tree.map(lambda x: x * d_value.astype(x.dtype), gradient), d_value, None


_with_gradient.defvjp(lambda _, value, gradient: (value, gradient), _scale_gradient)


def _split_chunks(tree: Any, max_chunk: int) -> Any:
  """Pads arrays [B, T, ...] and cuts them into [chunks, B, size, ...]."""

  def cut(x: Array) -> Array:
    rows, length = x.shape[:2]
    count = -(-length // max_chunk)
    size = -(-length // (8 * count)) * 8
    padded = jnp.pad(x, [(0, 0), (0, count * size - length), *[(0, 0)] * (x.ndim - 2)])
    return padded.reshape(rows, count, size, *x.shape[2:]).swapaxes(0, 1)

  return jax.tree.map(cut, tree)


def _join_chunks(tree: Any, length: int) -> Any:
  """Undoes `_split_chunks`, for arrays of `length` positions."""
  return jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3)[:, :length], tree)
