"""What all of our contenders share."""

import jax

from mvot_jax.model import sharding


class Ours:
  """Counts the time that JAX spends compiling."""

  def __init__(self) -> None:
    self.compile_seconds = 0.0
    jax.monitoring.register_event_duration_secs_listener(self._count)

  def device_peak_bytes(self) -> int | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

  def rest(self) -> None:
    """JAX's allocator keeps what it has."""

  def platform(self) -> str:
    return jax.default_backend()

  def _count(self, event: str, duration_secs: float, **_: object) -> None:
    if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
      self.compile_seconds += duration_secs


def all_cores_or_one_accelerator(rows: int) -> jax.sharding.Mesh:
  """The same hardware as the peer's."""
  return sharding.make_mesh(sharding.data_parallel(rows) if jax.default_backend() == "cpu" else "")
