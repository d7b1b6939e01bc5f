"""Products and sums in the forms that XLA makes fast on a CPU. Other devices get the plain ones."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_Tree = TypeVar("_Tree")
_OPTIONS = {
  # By default XLA orders its work to overlap, which takes half as much memory again.
  "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
  "xla_cpu_prefer_vector_width": 512,
}
# Waking another thread takes longer than a tiny model's product, and compiling longer than a trace.
_TINY_OPTIONS = {
  "xla_cpu_multi_thread_eigen": False,
  "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
}


def is_the_device() -> bool:
  """Of the code being traced, which `mvot memory` compiles for a TPU that is not here."""
  device = jax.sharding.get_abstract_mesh().abstract_device
  return (device.device_kind if device else jax.default_backend()) == "cpu"


def compiler_options(mesh: jax.sharding.Mesh, is_tiny: bool = False) -> dict[str, Any] | None:
  if mesh.devices.flat[0].platform != "cpu":
    return None
  return _OPTIONS | _TINY_OPTIONS if is_tiny else _OPTIONS


def row_sums(x: Float[Array, "... N"]) -> Float[Array, "... 1"]:
  """As a product. A plain sum draws the steps before it into a library that is slow at them."""
  if not is_the_device():
    return x.sum(axis=-1, keepdims=True)
  return (x @ jax.lax.optimization_barrier(jnp.ones(x.shape[-1], x.dtype)))[..., None]


def spread(column: Float[Array, "... 1"], like: Float[Array, "... N"]) -> Array:
  """Broadcasts it as a product, so that its gradient is a sum in the form of `row_sums`."""
  if not is_the_device():
    return column
  return column @ jax.lax.optimization_barrier(jnp.ones((1, like.shape[-1]), column.dtype))


def stored(found: _Tree) -> _Tree:
  """Computes once. XLA would fuse it, even across a barrier, into each loop that reads it."""
  if not is_the_device():
    return found
  always = jax.lax.optimization_barrier(True)
  return jax.lax.cond(always, lambda: found, lambda: jax.tree.map(jnp.zeros_like, found))


def argmax(x: Float[Array, "... N"]) -> Int[Array, "..."]:
  """As two maxima. XLA takes a value together with its index one element at a time."""
  if not is_the_device():
    return jnp.argmax(x, axis=-1)
  is_best = (x == stored(x.max(axis=-1, keepdims=True))) | jnp.isnan(x)
  from_the_end = stored(jnp.where(is_best, jnp.arange(x.shape[-1], 0, -1, jnp.float32), 0))
  return x.shape[-1] - from_the_end.max(axis=-1).astype(jnp.int32)


def linear(x: Float[Array, "... I"], kernel: Float[Array, "I O"], *_: Any, **__: Any) -> Array:
  """`x @ kernel`, as the `dot_general` of an `nnx.Linear`."""
  return _product(x, kernel) if is_the_device() else x @ kernel


@jax.custom_jvp
def _product(x: Array, kernel: Array) -> Array:
  return x @ kernel


def _by_kernel(d_kernel: Array, output: Array, x: Array, _: Array) -> Array:
  """The fast matmul takes no transposed left operand, so the kernel's gradient gets a copy."""
  columns = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)
  return jax.lax.dot_general(columns, d_kernel, (((0,), (0,)), ((), ()))).reshape(output.shape)


_product.defjvps(lambda d_x, _, __, kernel: d_x @ kernel, _by_kernel)
