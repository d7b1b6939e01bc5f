"""How much memory the accelerators have left, and what fits in it."""

import math
import re
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

GIB, _MIB = 2**30, 2**20
_USABLE = 0.9  # Of what is free; the allocator cannot fill every gap.
_GRADIENT_COPIES = 4  # A batch's, their sum, and the latest and the best weights.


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
  leaves = jax.tree.leaves(tree)
  return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def compiled_use(program: jax.stages.Lowered) -> Any:
  """The compiler's `memory_analysis`, or None if it found no room."""
  try:
    return program.compile().memory_analysis()
  except jax.errors.JaxRuntimeError as error:
    if has_run_out(error):
      return None
    raise


def rows_that_fit(one_row: Any, free: int) -> int:
  """On a device, by the compiler's `memory_analysis` of the gradient of one. At least one."""
  room = _USABLE * free - _GRADIENT_COPIES * one_row.output_size_in_bytes
  # Hosts may tune kernels differently, but must split a batch alike.
  return _least_of_all_hosts(np.clip(room // max(1, one_row.temp_size_in_bytes), 1, 2**30))


def has_run_out(error: Exception) -> bool:
  """A GPU's autotuner reports it under another status."""
  return bool(re.search("RESOURCE_EXHAUSTED|(?i:out of memory)", str(error)))


def _least_of_all_hosts(value: float) -> int:
  return int(multihost_utils.process_allgather(np.int32(value)).min())
