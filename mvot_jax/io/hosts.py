"""Working as one of several processes. With one process, all of this does nothing."""

import jax
import numpy as np
from jax.experimental import multihost_utils


def connect(coordinator: str, count: int, index: int) -> None:
  """Starts distributed JAX at `coordinator`. Call it before any other use of JAX.

  With "auto", the TPU pod or Slurm supplies the settings. An empty `coordinator` means one process.
  """
  if not coordinator and (count, index) != (1, 0):
    raise ValueError("num_processes and process_id need --coordinator")
  if coordinator:
    # The compilation cache is turned off because only the first process writes to it. A process
    # with a cache hit skips its share of the GPUs' autotuning, and the others would wait for it for
    # ever.
    jax.config.update("jax_enable_compilation_cache", False)
  if coordinator == "auto":
    jax.distributed.initialize()
  elif coordinator:
    if not 0 <= index < count:
      raise ValueError(f"process_id must be from 0 to {count - 1}; got {index}")
    is_local = coordinator.startswith(("127.", "localhost:"))
    jax.distributed.initialize(
      coordinator,
      count,
      index,
      cluster_detection_method="deactivate",
      coordinator_bind_address=coordinator if is_local else None,
    )


def is_first() -> bool:
  """Returns whether this is the first process, which alone writes files other than checkpoints."""
  return not jax.distributed.is_initialized() or jax.process_index() == 0


def print_on_first(text: str) -> None:
  """Prints at once, and only on the first process."""
  if is_first():
    print(text, flush=True)


def wait_for_all(name: str) -> None:
  """Waits until every process has reached the barrier of this name."""
  if jax.distributed.is_initialized():
    multihost_utils.sync_global_devices(name)


def gather(array: jax.Array) -> np.ndarray:
  """Returns the whole array on every host."""
  if isinstance(array, np.ndarray) or array.is_fully_addressable:
    return np.asarray(array)
  return multihost_utils.process_allgather(array, tiled=True)
