"""The machine's measured limits, for utilisation figures."""

import functools
import math
import timeit
from typing import Any

import jax
import jax.numpy as jnp

from mvot_jax.experiments.bench.ours import Ours, all_cores_or_one_accelerator
from mvot_jax.model import hardware, sharding

_TRIES = 8
_STREAMED_BYTES = 2**30  # Far more than any cache holds.


class Machine(Ours):
  def __init__(self, dtype: str):
    super().__init__()
    self._dtype = dtype

  def check(self) -> dict[str, Any]:
    return {"device": jax.devices()[0].device_kind, "jax": jax.__version__, **limits(self._dtype)}


def limits(dtype: str) -> dict[str, float]:
  """Of one accelerator, or of all cores: the best of several tries."""
  meshes = {sharding.make_mesh(), all_cores_or_one_accelerator(64)}
  # An accelerator reads those bytes in about the time that a call takes, so calls are queued.
  side, queued = (1024, 1) if jax.default_backend() == "cpu" else (8192, 32)
  dtype = hardware.current_profile().operand_dtype(dtype).name
  rows = _STREAMED_BYTES // jnp.dtype(dtype).itemsize // 4096
  product = functools.partial(_least_seconds, meshes, dtype)
  return {
    "matmul_flops_a_second": 8 * side**3 / product((4 * side, side), (side, side), 1),
    "memory_bytes_a_second": _STREAMED_BYTES / product((rows, 4096), (4096,), queued),
  }


def _least_seconds(
  meshes: set[jax.sharding.Mesh],
  dtype: str,
  shared: tuple[int, ...],
  whole: tuple[int, ...],
  queued: int,
) -> float:
  def multiply(x: jax.Array, y: jax.Array) -> None:
    jax.block_until_ready([x @ y for _ in range(queued)])

  best = math.inf
  for mesh in meshes:
    x = jnp.ones(shared, dtype, device=sharding.named_sharding(mesh, shared, "batch"))
    y = jnp.ones(whole, dtype, device=sharding.named_sharding(mesh, whole))
    best = min(best, *timeit.repeat(functools.partial(multiply, x, y), number=1, repeat=_TRIES))
  return best / queued
