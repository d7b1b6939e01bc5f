"""How much memory the accelerators have left, and what fits in it."""

import math
import re
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

GIB, _MIB = 2**30, 2**20
_USABLE = 0.9  # Of what is free; the allocator cannot fill every gap.
_GRADIENT_COPIES = 4  # A batch's and their sum, with room for the optimizer's new state.


class Footprint(NamedTuple):
  """What a network takes on a device, in bytes: throughout, and more while it runs."""

  weights: int
  working: int


def free_bytes(mesh: Mesh) -> int | None:
  """On the fullest device, so that all hosts plan alike. None for CPUs, which do not tell."""
  stats = [device.memory_stats() or {} for device in mesh.local_devices]
  if not all("bytes_limit" in each for each in stats):
    return None
  own = min(each["bytes_limit"] - each["bytes_in_use"] for each in stats) // _MIB
  return _least_of_all_hosts(own) * _MIB


def peak_bytes(mesh: Mesh) -> int | None:
  """Since the process began, on the fullest device. A TPU counts programs' scratch space apart."""
  stats = [device.memory_stats() or {} for device in mesh.local_devices]
  peaks = (each.get("peak_bytes_in_use", 0) + each.get("peak_bytes_reserved", 0) for each in stats)
  return max(peaks) or None


def bytes_on_a_device(tree: Any) -> int:
  """Of arrays, or of shapes that have a layout."""
  bits = (
    math.prod(x.sharding.shard_shape(x.shape)) * jax.dtypes.itemsize_bits(x.dtype)
    for x in jax.tree.leaves(tree)
  )
  return sum(bits) // 8


def rows_that_fit(scratch: int, gradient: int, free: int) -> int:
  """Returns how many rows fit on a device, given the bytes that one needs. It is at least one."""
  room = _USABLE * free - _GRADIENT_COPIES * gradient
  # Hosts may tune kernels differently, but must split a batch alike.
  return _least_of_all_hosts(np.clip(room // max(1, scratch), 1, 2**30))


def has_run_out(error: Exception) -> bool:
  """A GPU's autotuner reports it under another status."""
  return bool(re.search("RESOURCE_EXHAUSTED|(?i:out of memory)", str(error)))


def _least_of_all_hosts(value: float) -> int:
  return int(multihost_utils.process_allgather(np.int32(value)).min())
