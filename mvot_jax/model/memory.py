"""How much memory the accelerators have left."""

import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

_MIB = 2**20


def free_bytes(mesh: Mesh) -> int | None:
  """On the fullest device, so that all hosts plan alike. None for CPUs, which do not tell."""
  stats = [device.memory_stats() or {} for device in mesh.local_devices]
  if not all("bytes_limit" in each for each in stats):
    return None
  own = min(each["bytes_limit"] - each["bytes_in_use"] for each in stats) // _MIB
  return int(multihost_utils.process_allgather(np.int32(own)).min()) * _MIB
