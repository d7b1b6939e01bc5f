"""The steps of a block that treat each token alone, a chunk at a time (Liu and Abbeel, 2023).

The backward pass computes each chunk again. On a CPU, that is faster than keeping its results.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from mvot_jax.model import dropout, profiles, sharding, tiled

_LONG_ROW = 4096  # Tokens.


class Chunked(NamedTuple):
  """Which steps of a block go a chunk at a time."""

  heads: bool = False  # Those before attention.
  output: bool = False  # Those after it.


def for_row(length: int, is_rematerialized: bool) -> Chunked:
  """A block that is computed again anyway saves most of its MLP's memory at no further cost."""
  profile = profiles.current()
  if length > profile.long_row:
    return Chunked(heads=True, output=True)
  # Chunks need whole weights, and the `tensor` axis divides the MLP's memory already.
  is_split = jax.sharding.get_abstract_mesh().shape.get("tensor", 1) > 1
  return Chunked(output=is_rematerialized and length > _LONG_ROW and not is_split)


def keeping_only_attention(mix: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
  """The backward pass makes the queries, keys and values again. It saves a third of the memory."""
  return jax.checkpoint(mix, policy=jax.checkpoint_policies.save_only_these_names(tiled.OUTPUTS))


def apply(method: Callable[..., Any], module: nnx.Module, *inputs: Any) -> Any:
  """Returns `method(module, *inputs)`. All the arrays start with the axes [B, T]."""
  rows, length = inputs[0].shape[:2]
  fewest = math.ceil(length / profiles.current().token_chunk)
  count = next((n for n in range(fewest, 2 * fewest) if length % n == 0), fewest)
  graph, weights = nnx.split(module)

  def cut(x: jax.Array) -> jax.Array:
    padded = jnp.pad(x, [(0, 0), (0, -length % count), *[(0, 0)] * (x.ndim - 2)])
    return padded.reshape(len(x) * count, 1, -1, *x.shape[2:])

  def joined(x: jax.Array) -> jax.Array:
    return x.reshape(len(x) // count, -1, *x.shape[3:])[:, :length]

  def own_rows(inputs: Any, numbers: jax.Array, weights: nnx.State) -> Any:
    @jax.checkpoint
    def chunk(parts: Any) -> Any:
      return method(dropout.with_other_masks(nnx.merge(graph, weights), parts[1]), *parts[0])

    return jax.tree.map(joined, jax.lax.map(chunk, (jax.tree.map(cut, inputs), numbers.ravel())))

  # Each device by itself, or they would add up the weights' gradients after every chunk.
  numbers = jnp.arange(rows * count, dtype=jnp.uint32).reshape(rows, count)
  return sharding.on_each_device(own_rows, (inputs, numbers, weights), [("batch",), ("batch",), ()])
