"""Process-wide settings, mostly for speed on a CPU. The library never sets them."""

import ctypes
import functools
import gc
import logging
import os
import platform
import sys
import threading
import time
import types
from typing import Any

_MAX_CPU_DEVICES = 4
_NO_ACCELERATOR = {
  "JAX_PLATFORMS": "cpu",
  "TPU_SKIP_MDS_QUERY": "1",
  "TPU_ACCELERATOR_TYPE": "v5litepod-8",  # If these two are unset, JAX prints harmless errors.
  "TPU_WORKER_HOSTNAMES": "localhost",
}
# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD, from malloc.h, and their new values.
_MALLOC_OPTIONS = {-1: 2**30, -2: 2**26, -3: 2**25}
_NO_MMAP, _ONE_ARENA = {-4: 0}, {-8: 1}  # M_MMAP_MAX and M_ARENA_MAX.
_GC_THRESHOLD = 50_000
_SECONDS_BETWEEN_TRIMS = 3
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def prepare(compiles_only: bool = False) -> None:
  """Configures this process for a command. Call it before importing NumPy or JAX.

  With `compiles_only`, JAX looks for no accelerator.
  """
  if compiles_only:
    os.environ.update(_NO_ACCELERATOR)
  _quiet_cuda_with_no_driver(needs_compiler=compiles_only)
  _quiet_failed_saves()
  cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
  os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(cache, "mvot-jax", "compiled"))
  # XLA spreads small operations poorly over cores, so give each core a share of the batch instead.
  if "xla_force_host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(min(len(cores()), _MAX_CPU_DEVICES)))
  # Otherwise NumPy's threads spin on XLA's cores for a tenth of a second after each product.
  os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")
  # XLA allocates its scratch memory anew at every step. If glibc returns it to the kernel each
  # time, page faults take up to 40% of the step.
  _tune_malloc(_MALLOC_OPTIONS)
  gc.set_threshold(_GC_THRESHOLD)  # Importing and tracing make many objects, and free few.


def keep_freed_memory() -> None:
  """Makes glibc keep even the largest freed blocks, which speeds up a small model's steps."""
  _tune_malloc(_NO_MMAP)


@functools.cache
def return_freed_memory() -> None:
  """Returns freed memory to the system every few seconds, for large models.

  Each step's old weights leave gaps in glibc's arenas, which would add up.
  """

  def trim_periodically() -> None:
    while True:
      time.sleep(_SECONDS_BETWEEN_TRIMS)
      ctypes.CDLL(None).malloc_trim(0)

  if _HAS_GLIBC:
    threading.Thread(target=trim_periodically, daemon=True).start()


@functools.cache
def free_memory_after_compiling() -> None:
  """Returns freed memory to the system after each long compilation.

  The compiler frees hundreds of MB in small blocks, which a step's scratch memory cannot use.
  """
  import jax  # It must not be imported before `prepare`.

  def trim(event: str, duration_secs: float, **_: object) -> None:
    if event.endswith("backend_compile_duration") and duration_secs > 1:
      ctypes.CDLL(None).malloc_trim(0)

  if _HAS_GLIBC:
    jax.monitoring.register_event_duration_secs_listener(trim)


def take_most_of_a_gpu() -> None:
  """Lets JAX take 90% of a GPU's memory, which leaves enough for NCCL and CUDA.

  JAX's default of three quarters is too little to train the 7B on 32 GB.
  """
  if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX raises if both variables are set.
    os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.9")


def cores() -> list[int]:
  """Returns the CPU cores that this process may run on."""
  is_known = hasattr(os, "sched_getaffinity")
  return sorted(os.sched_getaffinity(0) if is_known else range(os.cpu_count() or 1))


def prepare_worker(core: int) -> None:
  """Configures a process that trains small models on one core, beside others."""
  if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [core])
  prepare()
  # Any arena but the main one would use mmap for blocks of over 64 MB.
  _tune_malloc(_NO_MMAP | _ONE_ARENA)


def prepare_contender() -> None:
  """Configures a benchmark's process to share the GPU, and to compile with no cache."""
  os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_ENABLE_COMPILATION_CACHE="false")
  os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # This is true float32, as in PyTorch.
  prepare()


def _tune_malloc(options: dict[int, int]) -> None:
  if _HAS_GLIBC:
    for parameter, value in options.items():
      ctypes.CDLL(None).mallopt(parameter, value)


def _quiet_cuda_with_no_driver(needs_compiler: bool) -> None:
  """Keeps JAX's CUDA plugin, which the extra `compile` installs, from complaining at each start."""
  try:
    ctypes.CDLL("libcuda.so.1")
  except OSError:
    modules: dict[str, Any] = sys.modules
    modules.setdefault("jax_cuda12_plugin", None)  # This makes its kernels fail to import.
    logging.getLogger("jax_plugins").setLevel(logging.ERROR)
    if not needs_compiler:
      modules.setdefault("jax_plugins.xla_cuda12", types.SimpleNamespace(initialize=lambda: None))


def _quiet_failed_saves() -> None:
  """Keeps Orbax and gcsfs from also logging the failures that they raise."""

  def report(unraisable: Any) -> None:
    # After one write has failed, Orbax's other writes find their event loop closed.
    if str(unraisable.exc_value) != "Event loop is closed":
      sys.__unraisablehook__(unraisable)

  for name in ("absl", "asyncio", "gcsfs"):
    logging.getLogger(name).setLevel(logging.CRITICAL)
  sys.unraisablehook = report
