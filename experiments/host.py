"""Process-wide settings that make small models fast on a CPU. The library never sets them."""

import ctypes
import os
import platform

_MAX_CPU_DEVICES = 4
# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD, from malloc.h, and their new values.
_MALLOC_OPTIONS = {-1: 2**30, -2: 2**26, -3: 2**25}


def prepare() -> None:
  """Call this before JAX is imported."""
  # XLA spreads small operations poorly over cores, so give each core a share of the batch instead.
  if "xla_force_host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(min(cores or 1, _MAX_CPU_DEVICES)))
  # XLA allocates its scratch memory anew at every step. If glibc returns it to the kernel each
  # time, page faults take up to 40% of the step.
  if platform.libc_ver()[0] == "glibc":
    for parameter, value in _MALLOC_OPTIONS.items():
      ctypes.CDLL(None).mallopt(parameter, value)
