"""GPUs and TPU slices as their compilers describe them, with no device at hand."""

import dataclasses
import importlib.util
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from mvot_jax.model.memory import GIB, has_run_out

GPU_SHARE = 0.9  # Of a GPU's memory, which our commands let JAX take.
_MOST_GPUS = 64
_KIB, _MIB = 2**10, 2**20
_TPU_MEMORY = {"v4": 32 * GIB, "v5e": 16 * GIB, "v5p": 95 * GIB, "v6e": 32 * GIB}
_TPU_RESERVED = GIB // 4  # The runtime keeps this much of a v5e chip for itself.
# One chip, as Colab lends, is taken from the smallest slice that the compiler describes.
_FLAT_SLICES = {
  1: "2x2",
  4: "2x2",
  8: "2x4",
  16: "4x4",
  32: "4x8",
  64: "8x8",
  128: "8x16",
  256: "16x16",
}
# These go by their cores, of which a chip has two.
_SOLID_SLICES = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4"}


class _Gpu(NamedTuple):
  """The figures of a data sheet. Its memory is what CUDA reports, which is less than the label."""

  name: str
  capability: tuple[int, int]
  memory_gib: float
  gigabytes_a_second: int
  cores: int
  lanes: int  # For float32, in each core.
  gigahertz: float
  threads: int  # In each core.
  shared_kib: int  # The most for one block.
  l2_mib: int

  def target_config(self) -> str:
    """Returns XLA's `GpuTargetConfigProto`, as text."""
    figures = {
      "core_count": self.cores,
      "fpus_per_core": self.lanes,
      "clock_rate_ghz": self.gigahertz,
      "device_memory_size": int(self.memory_gib * GIB),
      "memory_bandwidth": self.gigabytes_a_second * 10**9,
      "l2_cache_size": self.l2_mib * _MIB,
      "threads_per_warp": 32,
      "threads_per_block_limit": 1024,
      "threads_per_core_limit": self.threads,
      "shared_memory_per_block": 48 * _KIB,
      "shared_memory_per_block_optin": self.shared_kib * _KIB,
      "shared_memory_per_core": self.shared_kib * _KIB,
      "registers_per_block_limit": 2**16,
      "registers_per_core_limit": 2**16,
      "block_dim_limit_x": 2**31 - 1,
      "block_dim_limit_y": 2**16 - 1,
      "block_dim_limit_z": 2**16 - 1,
    }
    device = " ".join(f"{name}: {value}" for name, value in figures.items())
    capability = "cuda_compute_capability {{ major: {} minor: {} }}".format(*self.capability)
    return (
      f'platform_name: "CUDA" device_description_str: "{self.name}" '
      f"gpu_device_info {{ {capability} {device} }} "
      "dnn_version_info { major: 9 minor: 10 } runtime_version { major: 12 minor: 9 }"
    )


_GPUS = {
  "h100": _Gpu("NVIDIA H100 80GB HBM3", (9, 0), 79.1, 3352, 132, 128, 1.98, 2048, 227, 50),
  "a100-40": _Gpu("NVIDIA A100-SXM4-40GB", (8, 0), 39.4, 1555, 108, 64, 1.41, 2048, 163, 40),
  "l4": _Gpu("NVIDIA L4", (8, 9), 22.0, 300, 58, 128, 2.04, 1536, 99, 48),
  "t4": _Gpu("Tesla T4", (7, 5), 14.7, 320, 40, 64, 1.59, 1024, 64, 4),
}


class Program(NamedTuple):
  """A compiled program. Sizes are bytes on each chip."""

  scratch: int
  outputs: int  # Those that take no argument's place.
  text: str

  @property
  def working(self) -> int:
    return self.scratch + self.outputs


@dataclasses.dataclass(frozen=True)
class Chips:
  devices: Sequence[jax.Device]
  capacity: int  # Bytes on each.
  compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

  def compile(self, traced: jax.stages.Traced) -> Program | None:
    """Returns None if the compiler found no room."""
    try:
      with warnings.catch_warnings():  # With no device, JAX cannot load a program that it kept.
        warnings.filterwarnings("ignore", "Error reading persistent compilation cache")
        compiled = traced.lower().compile(dict(self.compiler_options))
    except jax.errors.JaxRuntimeError as error:
      if has_run_out(error):
        return None
      raise
    use: Any = compiled.memory_analysis()
    outputs = use.output_size_in_bytes - use.alias_size_in_bytes
    return Program(use.temp_size_in_bytes, outputs, compiled.as_text() or "")


def named(topology: str) -> Chips:
  """Returns the chips of a name such as "l4", "h100x8" or "v5e-8"."""
  name = topology.lower().replace("litepod", "e")
  if match := re.fullmatch(rf"({'|'.join(_GPUS)})(?:x([1-9]\d*))?", name):
    return _gpus(_GPUS[match[1]], int(match[2] or 1))
  match = re.fullmatch(rf"({'|'.join(_TPU_MEMORY)})-(\d+)", name)
  slices = _FLAT_SLICES if match and match[1].endswith("e") else _SOLID_SLICES
  if not match or int(match[2]) not in slices:
    raise ValueError(
      f"unknown topology {topology!r:.40}; name a GPU ({', '.join(_GPUS)}), several such as "
      "h100x8, or a TPU slice such as v5e-8, v6e-16, v4-32 or v5p-8"
    )
  if not importlib.util.find_spec("libtpu"):
    raise ValueError("this needs the TPU compiler: pip install 'jax[tpu]'")
  shape = slices[count := int(match[2])]
  devices = topologies.get_topology_desc(f"{match[1]}:{shape}", "tpu").devices
  return Chips(devices[:count], _TPU_MEMORY[match[1]] - _TPU_RESERVED)


def _gpus(gpu: _Gpu, count: int) -> Chips:
  if count > _MOST_GPUS:
    raise ValueError(f"a topology has at most {_MOST_GPUS} GPUs; got {count:,}")
  try:
    topology = topologies.get_topology_desc(
      platform="cuda", target_config=gpu.target_config(), topology=f"1x1x{count}"
    )
  except RuntimeError as error:  # That JAX does not know the platform is one, too.
    raise ValueError(
      "this needs the GPU compiler, which the extra `compile` installs on Linux: pip install "
      "'.[compile]'. From Python, on a machine with no GPU, also set JAX_PLATFORMS=cpu"
    ) from error
  # Autotuning would run kernels.
  options = {"xla_gpu_autotune_level": 0}
  return Chips(topology.devices, int(GPU_SHARE * gpu.memory_gib * GIB), options)
