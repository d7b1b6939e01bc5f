"""Frozen linear layers whose weights are small integers. Activations keep their type."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from mvot_jax.model import hardware


@dataclasses.dataclass(frozen=True)
class Scheme:
  """Symmetric rounding to the nearest level. A group's largest weight sets its step.

  Attributes:
    dtype: The integer type of the levels.
    group: How many inputs of an output share a step; 0 for all of them.
  """

  dtype: DTypeLike
  group: int = 0

  def groups(self, inputs: int) -> int:
    """Returns the number of groups in a layer with this many inputs."""
    if self.group and inputs % self.group:
      raise ValueError(
        f"{jnp.dtype(self.dtype)} takes layers whose inputs are a multiple of {self.group}, "
        f"and one has {inputs}; use int8"
      )
    return inputs // self.group if self.group else 1


SCHEMES = {"int8": Scheme(jnp.int8), "int4": Scheme(jnp.int4, group=32)}


def scheme_named(name: str) -> Scheme | None:
  """Returns the scheme of that name, or None for an empty name, which means no quantization."""
  if name and name not in SCHEMES:
    raise ValueError(f"quantize must be {' or '.join(SCHEMES)}, or empty; got {name!r:.40}")
  return SCHEMES.get(name)


class Steps(nnx.Variable):
  """The scale factors that the levels of a quantized layer are multiplied by."""


class QuantizedLinear(nnx.Module):
  """A linear layer whose weights are integer levels, with a step size for each output.

  A weight is its level, times its group's share of the output's step, times that step. The step
  is applied after the product, so that what is multiplied fits float16 too.
  """

  def __init__(self, like: nnx.Linear, scheme: Scheme):
    """Makes a layer that has shapes in place of weights, until `set_weights` is called."""
    (inputs, outputs), axes = like.kernel.shape, like.kernel.axes
    self.scheme = scheme
    groups = scheme.groups(inputs)
    self.kernel = nnx.Param(jax.ShapeDtypeStruct((inputs, outputs), scheme.dtype), axes=axes)
    self.steps = Steps(jax.ShapeDtypeStruct((outputs,), jnp.float32), axes=axes[1:])
    shares = Steps(jax.ShapeDtypeStruct((groups, outputs), jnp.bfloat16), axes=axes)
    self.shares = shares if scheme.group else nnx.data(None)
    self.bias = nnx.data(like.bias)

  def __call__(self, x: Float[Array, "... I"]) -> Float[Array, "... O"]:
    dtype = hardware.current_profile().operand_dtype(x.dtype)
    kernel = _scale_levels(self.kernel[...], self._shares(), dtype)
    y = (hardware.linear(x, kernel) * self.steps[...]).astype(x.dtype)
    return y if self.bias is None else y + self.bias[...]

  def set_weights(self, weights: Float[Array, "I O"]) -> None:
    """Quantizes and stores weights, on the devices that they are on."""
    levels, steps, shares = jax.block_until_ready(_quantize(weights, self.scheme))
    self.kernel.set_value(levels)
    self.steps.set_value(steps)
    if self.shares is not None:
      self.shares.set_value(shares)

  def weights(self, layer: int | None = None) -> Float[Array, "I O"]:
    """Returns the weights that it computes with, in float32. Stacked layers need a `layer`."""
    parts = self.kernel[...], self._shares(), self.steps[...]
    levels, shares, steps = parts if layer is None else jax.tree.map(lambda x: x[layer], parts)
    return _scale_levels(levels, shares, jnp.float32) * steps

  def _shares(self) -> Float[Array, "G O"] | None:
    return None if self.shares is None else self.shares[...]


def insert_quantized_layers(layers: nnx.Module, scheme: Scheme) -> None:
  """Puts a quantized layer, which has no weights yet, in the place of each linear one."""
  for _, owner in list(nnx.iter_modules(layers)):
    for name, child in list(vars(owner).items()):
      if isinstance(child, nnx.Linear):
        setattr(owner, name, QuantizedLinear(child, scheme))


def _scale_levels(
  levels: Int[Array, "I O"], shares: Float[Array, "G O"] | None, dtype: DTypeLike
) -> Float[Array, "I O"]:
  """Returns the weights in units of each output's step."""
  if shares is None:
    return levels.astype(dtype)
  grouped = levels.astype(dtype).reshape(len(shares), -1, levels.shape[1])
  return (grouped * shares[:, None].astype(dtype)).reshape(levels.shape)


@functools.partial(jax.jit, static_argnums=1)
def _quantize(
  weights: Float[Array, "I O"], scheme: Scheme
) -> tuple[Int[Array, "I O"], Float[Array, " O"], Float[Array, "G O"]]:
  """Returns the levels, each output's step, and each group's share of that step."""
  # As in qwix, the largest weight lies half a step beyond the last level, which wastes none.
  last = jnp.iinfo(scheme.dtype).max
  tiny = jnp.finfo(jnp.float32).tiny
  grouped = weights.astype(jnp.float32).reshape(scheme.groups(len(weights)), -1, weights.shape[1])
  group_steps = jnp.abs(grouped).max(axis=1) / (last + 0.5)
  steps = jnp.maximum(group_steps.max(axis=0), tiny)
  bits = jnp.finfo(jnp.bfloat16)
  shares = jax.lax.reduce_precision(group_steps / steps, bits.nexp, bits.nmant)
  levels = jnp.round(grouped / jnp.maximum(shares * steps, tiny)[:, None]).clip(-last - 1, last)
  return levels.reshape(weights.shape).astype(scheme.dtype), steps, shares.astype(jnp.bfloat16)
