"""Work on logits, a few positions at a time: all of a 7B row's would take gigabytes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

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
