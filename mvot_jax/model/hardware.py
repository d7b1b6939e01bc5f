"""What differs between devices: the operations that suit each, its memory, and its compiler.

Every form of an operation gives the same result as the plain one, up to rounding.
"""

import contextlib
import dataclasses
import importlib.util
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils, topologies
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from mvot_jax.model import ops, triton_attention

GIB, _MIB, _KIB = 2**30, 2**20, 2**10
_AMPERE = 8  # The first compute capability with bfloat16 units, and the least that Triton takes.
_VOLTA = 7  # The first with float16 tensor cores.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class DeviceProfile:
  """The constants and operations for one kind of device. The defaults suit an accelerator.

  Attributes:
    linear: `x @ kernel`.
    row_sums: The sum over the last axis, which it keeps.
    spread: Broadcasts a column to the shape of its second argument, or leaves that to the caller.
    materialize: Keeps XLA from computing a value anew for each of its readers.
    argmax: The argmax of the last axis.
    half_dtype: The 16-bit type in which it multiplies matrices.
    fused_kernels: The attention kernels that it has beside `dense` and `blocked`, best last, each
      with the types that it takes.
    cache_form: The name of the way in which the KV cache is laid out, written and read.
    row_multiple: A training row is padded to a multiple of this many tokens.
    long_row: A row with more tokens goes through all of a block's steps in chunks.
    token_chunk: The most tokens in such a chunk.
    logits_chunk: The fewest positions whose logits are computed at once in training.
    pass_cost: What a decoding pass costs however narrow it is, in tokens. That is about the
      device's FLOPs for each byte that it reads.
    max_traces: How many traces are decoded at once, if they fit.
    panelled_bytes: The sizes of model whose matrices are cut into panels for decoding.
    packed_weights: A model with at least so many weights decodes a batch in packed passes.
    matmul_side: The side of a product that is large enough to reach the device's peak.
    compiler_options: XLA's options for the training step and the decoding loop.
    tiny_decoding_options: Further options, for decoding with a tiny model.
  """

  linear: Callable[[Array, Array], Array] = jnp.matmul
  row_sums: Callable[[Array], Array] = lambda x: x.sum(axis=-1, keepdims=True)
  spread: Callable[[Array, Array], Array] = lambda column, like: column
  materialize: Callable[[Any], Any] = lambda value: value
  argmax: Callable[[Array], Array] = lambda x: x.argmax(axis=-1)
  half_dtype: DTypeLike = jnp.bfloat16
  fused_kernels: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
  cache_form: Literal["sliced", "scattered", "triton"] = "sliced"
  row_multiple: int = 1
  long_row: float = math.inf
  token_chunk: int = 3072
  logits_chunk: int = 512
  pass_cost: int = 200
  max_traces: int = 64
  panelled_bytes: range = range(0)
  packed_weights: float = math.inf
  matmul_side: int = 8192
  compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  tiny_decoding_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

  def operand_dtype(self, dtype: DTypeLike) -> np.dtype:
    """Returns the type that a kernel should have, to be multiplied with activations of `dtype`."""
    return jnp.dtype(self.half_dtype if jnp.dtype(dtype) == jnp.bfloat16 else dtype)


# XLA would join the matrices of products that share an input, and so copy them for every token.
_GPU_OPTIONS = {"xla_gpu_dot_merger_threshold_mb": 0}

PLAIN = DeviceProfile()
TPU = DeviceProfile(fused_kernels={"splash": ("float32", "bfloat16")})
GPU = DeviceProfile(
  fused_kernels={"cudnn": ("bfloat16",), "triton": ("bfloat16",)},
  cache_form="triton",
  row_multiple=triton_attention.TILE,
  compiler_options=_GPU_OPTIONS,
)
FLOAT16_GPU = DeviceProfile(
  linear=ops.float16_linear, half_dtype=jnp.float16, row_multiple=64, compiler_options=_GPU_OPTIONS
)
CPU = DeviceProfile(
  linear=ops.cpu_linear,
  row_sums=ops.cpu_row_sums,
  spread=ops.cpu_spread,
  materialize=ops.cpu_materialize,
  argmax=ops.cpu_argmax,
  cache_form="scattered",
  long_row=2048,
  token_chunk=768,
  logits_chunk=256,
  pass_cost=12,
  max_traces=16,
  # Smaller models stay in the processor's cache, and larger ones fit in memory only once.
  panelled_bytes=range(2**24, 2**32),
  packed_weights=2**25,
  matmul_side=768,
  compiler_options={
    # By default XLA orders its work to overlap, which takes half as much memory again.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_prefer_vector_width": 512,
  },
  # For a tiny model, waking another thread takes longer than a matrix product, and compiling takes
  # longer than generating a whole reasoning trace.
  tiny_decoding_options={
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
  },
)


def device_profile(device: jax.Device) -> DeviceProfile:
  """Returns the profile that suits a device."""
  # AMD's GPUs give a name, such as gfx942, in place of a compute capability.
  version = re.fullmatch(r"(\d+)\.\d+\w?", str(getattr(device, "compute_capability", "")))
  return _select_profile(device.platform, int(version[1]) if version else 0)


def mesh_profile(mesh: jax.sharding.Mesh) -> DeviceProfile:
  """Returns the profile that suits a mesh's devices."""
  return device_profile(mesh.devices.flat[0])


def current_profile() -> DeviceProfile:
  """Returns the profile of the devices that JAX is compiling for, which need not be present."""
  target = jax.sharding.get_abstract_mesh().abstract_device
  if target is None:
    return device_profile(jax.devices()[0])
  # During JAX tracing, the device's name is known, but not its compute capability.
  for device in jax.devices():
    if device.device_kind == target.device_kind:
      return device_profile(device)
  capabilities = {gpu.name: gpu.capability[0] for gpu in _GPUS.values()}
  return _select_profile(target.platform, capabilities.get(target.device_kind, 0))


def linear(x: Float[Array, "... I"], kernel: Float[Array, "I O"], *_: Any, **__: Any) -> Array:
  """Returns `x @ kernel` in the current profile's form. It serves as a layer's `dot_general`."""
  return current_profile().linear(x, kernel)


def exact_products(dtype: DTypeLike) -> contextlib.AbstractContextManager[Any]:
  """Keeps an accelerator from rounding the operands of a float32 model's products.

  A bfloat16 model has nothing to gain, and the TPU's kernel compiler refuses the request.
  """
  if jnp.dtype(dtype) == jnp.float32:
    return jax.default_matmul_precision("highest")
  return contextlib.nullcontext()


def _select_profile(platform: str, major_capability: int) -> DeviceProfile:
  if platform == "cpu":
    return CPU
  if platform == "tpu":
    return TPU
  if major_capability >= _AMPERE:
    return GPU
  return FLOAT16_GPU if major_capability == _VOLTA else PLAIN


# How much memory the accelerators have left, and what fits in it.


_USABLE = 0.9  # The share of free memory to use. The allocator cannot fill every gap.
# One batch's gradient, the accumulated gradient, and room for the optimizer's new state.
_GRADIENT_COPIES = 4


class Footprint(NamedTuple):
  """The bytes that a network takes on a device: its weights, and more while it runs."""

  weights: int
  working: int


def free_bytes(mesh: Mesh) -> int | None:
  """Returns the free bytes of the fullest device on any host, or None if unknown, as on a CPU."""
  stats = [device.memory_stats() or {} for device in mesh.local_devices]
  if not all("bytes_limit" in each for each in stats):
    return None
  free_mib = min(each["bytes_limit"] - each["bytes_in_use"] for each in stats) // _MIB
  return _min_over_hosts(free_mib) * _MIB


def peak_bytes(mesh: Mesh) -> int | None:
  """Returns the peak memory use of any local device, or None if unknown, as on a CPU.

  A TPU counts its programs' scratch space apart, so that is added.
  """
  stats = [device.memory_stats() or {} for device in mesh.local_devices]
  peaks = (each.get("peak_bytes_in_use", 0) + each.get("peak_bytes_reserved", 0) for each in stats)
  return max(peaks) or None


def bytes_on_a_device(tree: Any) -> int:
  """Returns the bytes that a pytree of arrays, or of sharded shapes, takes on one device."""
  bits = (
    math.prod(x.sharding.shard_shape(x.shape)) * jax.dtypes.itemsize_bits(x.dtype)
    for x in jax.tree.leaves(tree)
  )
  return sum(bits) // 8


def rows_that_fit(scratch: int, gradient: int, free: int) -> int:
  """Returns how many rows fit on a device, given the bytes that one needs. It is at least one."""
  room = _USABLE * free - _GRADIENT_COPIES * gradient
  # Hosts may tune kernels differently, but must split a batch alike.
  return _min_over_hosts(np.clip(room // max(1, scratch), 1, 2**30))


def is_out_of_memory(error: Exception) -> bool:
  """Returns whether an error reports a lack of memory, as XLA or a GPU's autotuner words it."""
  return bool(re.search("RESOURCE_EXHAUSTED|(?i:out of memory)", str(error)))


def _min_over_hosts(value: float) -> int:
  return int(multihost_utils.process_allgather(np.int32(value)).min())


# GPUs and TPU slices as their compilers describe them, with no device at hand.


GPU_SHARE = 0.9  # The share of a GPU's memory that our commands let JAX take.
_MAX_GPUS = 64
_TPU_MEMORY = {"v4": 32 * GIB, "v5e": 16 * GIB, "v5p": 95 * GIB, "v6e": 32 * GIB}
_TPU_RESERVED = GIB // 4  # The runtime keeps this much of a v5e chip for itself.
# One chip, as Colab lends, is taken from the smallest slice that the compiler describes.
_2D_SLICES = {
  1: "2x2",
  4: "2x2",
  8: "2x4",
  16: "4x4",
  32: "4x8",
  64: "8x8",
  128: "8x16",
  256: "16x16",
}
# These slices are named by their number of cores, of which a chip has two.
_3D_SLICES = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4"}


class _GpuSpec(NamedTuple):
  """A GPU's data sheet. Its memory is what CUDA reports, which is less than the label says."""

  name: str
  capability: tuple[int, int]
  memory_gib: float
  gigabytes_per_second: int
  cores: int
  lanes: int  # For float32, in each core.
  gigahertz: float
  threads: int  # In each core.
  shared_kib: int  # The most for one block.
  l2_mib: int

  def target_config(self) -> str:
    """Returns XLA's `GpuTargetConfigProto`, as text."""
    fields = {
      "core_count": self.cores,
      "fpus_per_core": self.lanes,
      "clock_rate_ghz": self.gigahertz,
      "device_memory_size": int(self.memory_gib * GIB),
      "memory_bandwidth": self.gigabytes_per_second * 10**9,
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
    device = " ".join(f"{name}: {value}" for name, value in fields.items())
    capability = "cuda_compute_capability {{ major: {} minor: {} }}".format(*self.capability)
    return (
      f'platform_name: "CUDA" device_description_str: "{self.name}" '
      f"gpu_device_info {{ {capability} {device} }} "
      "dnn_version_info { major: 9 minor: 10 } runtime_version { major: 12 minor: 9 }"
    )


_GPUS = {
  "h100": _GpuSpec("NVIDIA H100 80GB HBM3", (9, 0), 79.1, 3352, 132, 128, 1.98, 2048, 227, 50),
  "a100-40": _GpuSpec("NVIDIA A100-SXM4-40GB", (8, 0), 39.4, 1555, 108, 64, 1.41, 2048, 163, 40),
  "l4": _GpuSpec("NVIDIA L4", (8, 9), 22.0, 300, 58, 128, 2.04, 1536, 99, 48),
  "t4": _GpuSpec("Tesla T4", (7, 5), 14.7, 320, 40, 64, 1.59, 1024, 64, 4),
}


class Program(NamedTuple):
  """A compiled program. Sizes are bytes on each chip."""

  scratch: int
  outputs: int  # The outputs that reuse no argument's memory.
  text: str

  @property
  def working(self) -> int:
    """The bytes that the program needs beside its arguments."""
    return self.scratch + self.outputs


@dataclasses.dataclass(frozen=True)
class Chips:
  """Devices that programs can be compiled for, but not run on."""

  devices: Sequence[jax.Device]
  capacity: int  # Bytes on each.
  compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

  def compile(self, traced: jax.stages.Traced) -> Program | None:
    """Compiles a program for these chips, or returns None if it does not fit in their memory."""
    try:
      with warnings.catch_warnings():  # With no device, JAX cannot load a program that it kept.
        warnings.filterwarnings("ignore", "Error reading persistent compilation cache")
        compiled = traced.lower().compile(dict(self.compiler_options))
    except jax.errors.JaxRuntimeError as error:
      if is_out_of_memory(error):
        return None
      raise
    use: Any = compiled.memory_analysis()
    outputs = use.output_size_in_bytes - use.alias_size_in_bytes
    return Program(use.temp_size_in_bytes, outputs, compiled.as_text() or "")


def named_chips(topology: str) -> Chips:
  """Returns the chips of a name such as "l4", "h100x8" or "v5e-8"."""
  name = topology.lower().replace("litepod", "e")
  if match := re.fullmatch(rf"({'|'.join(_GPUS)})(?:x([1-9]\d*))?", name):
    return _describe_gpus(_GPUS[match[1]], int(match[2] or 1))
  match = re.fullmatch(rf"({'|'.join(_TPU_MEMORY)})-(\d+)", name)
  slices = _2D_SLICES if match and match[1].endswith("e") else _3D_SLICES
  if not match or int(match[2]) not in slices:
    raise ValueError(
      f"unknown topology {topology!r:.40}; name a GPU ({', '.join(_GPUS)}), several such as "
      "h100x8, or a TPU slice such as v5e-8, v6e-16, v4-32 or v5p-8"
    )
  if not importlib.util.find_spec("libtpu"):
    raise ValueError("this needs the TPU compiler: pip install 'jax[tpu]'")
  count = int(match[2])
  devices = topologies.get_topology_desc(f"{match[1]}:{slices[count]}", "tpu").devices
  return Chips(devices[:count], _TPU_MEMORY[match[1]] - _TPU_RESERVED)


def _describe_gpus(gpu: _GpuSpec, count: int) -> Chips:
  if count > _MAX_GPUS:
    raise ValueError(f"a topology has at most {_MAX_GPUS} GPUs; got {count:,}")
  try:
    topology = topologies.get_topology_desc(
      platform="cuda", target_config=gpu.target_config(), topology=f"1x1x{count}"
    )
  except RuntimeError as error:  # JAX also raises this when it does not know the platform.
    raise ValueError(
      "this needs the GPU compiler, which the extra `compile` installs on Linux: pip install "
      "'.[compile]'. From Python, on a machine with no GPU, also set JAX_PLATFORMS=cpu"
    ) from error
  # Autotuning would run kernels.
  options = {"xla_gpu_autotune_level": 0}
  return Chips(topology.devices, int(GPU_SHARE * gpu.memory_gib * GIB), options)
