"""The machine's measured limits, for utilisation figures."""

import functools
import math
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mvot_jax.bench.ours import Ours, all_cores_or_one_accelerator
from mvot_jax.model import sharding

_TRIES = 8
_STREAMED_BYTES = 2**30  # Far more than any cache holds.


class Machine(Ours):
  def __init__(self, dtype: str):
    super().__init__()
    self._dtype = dtype

  def check(self) -> dict[str, Any]:
    """The best of several tries, with the work whole on one device and shared out over all."""
    dtype, device = self._dtype, jax.devices()[0]
    meshes = {sharding.make_mesh(), all_cores_or_one_accelerator(64)}
    side = 1024 if jax.default_backend() == "cpu" else 8192
    rows = _STREAMED_BYTES // jnp.dtype(dtype).itemsize // 4096
    product = functools.partial(_least_seconds, meshes, dtype, lambda x, y: x @ y)
    return {
      "device": device.device_kind,
      "jax": jax.__version__,
      "matmul_flops_a_second": 8 * side**3 / product((4 * side, side), (side, side)),
      "memory_bytes_a_second": _STREAMED_BYTES / product((rows, 4096), (4096,)),
    }


def _least_seconds(
  meshes: set[jax.sharding.Mesh],
  dtype: str,
  function: Callable[..., jax.Array],
  shared: tuple[int, ...],
  whole: tuple[int, ...],
) -> float:
  best, compiled = math.inf, jax.jit(function)
  for mesh in meshes:
    x = jnp.ones(shared, dtype, device=sharding.named(mesh, shared, "batch"))
    y = jnp.ones(whole, dtype, device=sharding.named(mesh, whole))
    call = functools.partial(lambda *xy: compiled(*xy).block_until_ready(), x, y)
    best = min(best, *timeit.repeat(call, number=1, repeat=_TRIES))
  return best
