"""Dropout whose mask is a hash of a key and of each value's index."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, UInt32

_Module = TypeVar("_Module", bound=nnx.Module)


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
