"""The constants and the forms of operations that suit each kind of device.

Every form gives the same result as the plain one, up to rounding.
"""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from mvot_jax.model import cpu_forms, float16, kv_cache, triton_attention

_AMPERE = 8  # The first compute capability with bfloat16 units, and the least that Triton takes.
_VOLTA = 7  # The first with float16 tensor cores.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class DeviceProfile:
  """What differs between devices. The defaults are the plain forms, which suit an accelerator.

  Attributes:
    linear: `x @ kernel`.
    row_sums: The sum over the last axis, which it keeps.
    spread: Broadcasts a column to the shape of its second argument, or leaves that to the caller.
    materialize: Keeps XLA from computing a value anew for each of its readers.
    argmax: Over the last axis.
    half_dtype: The 16-bit type in which it multiplies matrices.
    fused_kernels: The attention kernels that it has beside `dense` and `blocked`, best last, each
      with the types that it takes.
    cache: How the KV cache is laid out, written and read.
    row_multiple: A training row is padded to a multiple of this many tokens.
    long_row: A row with more tokens goes through all of a block's steps in chunks.
    token_chunk: The most tokens in such a chunk.
    logits_chunk: The fewest positions whose logits are computed at once in training.
    pass_cost: What a decoding pass costs however narrow it is, in tokens. That is about the
      device's FLOPs for each byte that it reads.
    most_traces: How many traces are decoded at once, if they fit.
    panelled_bytes: The sizes of model whose matrices are cut into panels for decoding.
    matmul_side: The side of a product that is large enough to reach the device's peak.
    compiler_options: For the training step and the decoding loop.
    tiny_decoding_options: Further ones, for decoding with a tiny model.
  """

  linear: Callable[[Array, Array], Array] = jnp.matmul
  row_sums: Callable[[Array], Array] = lambda x: x.sum(axis=-1, keepdims=True)
  spread: Callable[[Array, Array], Array] = lambda column, like: column
  materialize: Callable[[Any], Any] = lambda found: found
  argmax: Callable[[Array], Array] = lambda x: x.argmax(axis=-1)
  half_dtype: DTypeLike = jnp.bfloat16
  fused_kernels: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
  cache: kv_cache.CacheForm = dataclasses.field(default_factory=kv_cache.SlicedCache)
  row_multiple: int = 1
  long_row: float = math.inf
  token_chunk: int = 3072
  logits_chunk: int = 512
  pass_cost: int = 200
  most_traces: int = 64
  panelled_bytes: range = range(0)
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
  cache=kv_cache.TritonCache(),
  row_multiple=triton_attention.TILE,
  compiler_options=_GPU_OPTIONS,
)
FLOAT16_GPU = DeviceProfile(
  linear=float16.linear, half_dtype=jnp.float16, row_multiple=64, compiler_options=_GPU_OPTIONS
)
CPU = DeviceProfile(
  linear=cpu_forms.linear,
  row_sums=cpu_forms.row_sums,
  spread=cpu_forms.spread,
  materialize=cpu_forms.materialize,
  argmax=cpu_forms.argmax,
  cache=kv_cache.ScatteredCache(),
  long_row=2048,
  token_chunk=768,
  logits_chunk=256,
  pass_cost=12,
  most_traces=16,
  # Smaller models stay in the processor's cache, and larger ones fit in memory only once.
  panelled_bytes=range(2**24, 2**32),
  matmul_side=768,
  compiler_options={
    # By default XLA orders its work to overlap, which takes half as much memory again.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_prefer_vector_width": 512,
  },
  # Waking another thread takes longer than a tiny model's product, and compiling than its trace.
  tiny_decoding_options={
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
  },
)

# While JAX traces, it tells the name of the device, but not its compute capability.
_BY_DEVICE_KIND: dict[str, DeviceProfile] = {}


def for_device(device: jax.Device) -> DeviceProfile:
  if device.platform == "cpu":
    profile = CPU
  elif device.platform == "tpu":
    profile = TPU
  elif (capability := _cuda_capability(device)) >= _AMPERE:
    profile = GPU
  else:
    profile = FLOAT16_GPU if capability == _VOLTA else PLAIN
  _BY_DEVICE_KIND[device.device_kind] = profile
  return profile


def for_mesh(mesh: jax.sharding.Mesh) -> DeviceProfile:
  return for_device(mesh.devices.flat[0])


def current() -> DeviceProfile:
  """Returns the profile for the code being traced, whose devices need not be here."""
  device = jax.sharding.get_abstract_mesh().abstract_device
  if device and device.device_kind in _BY_DEVICE_KIND:
    return _BY_DEVICE_KIND[device.device_kind]
  return for_device(jax.devices()[0])


def linear(x: Float[Array, "... I"], kernel: Float[Array, "I O"], *_: Any, **__: Any) -> Array:
  """Returns `x @ kernel` in the current profile's form. It serves as a layer's `dot_general`."""
  return current().linear(x, kernel)


def exact_products(dtype: DTypeLike) -> contextlib.AbstractContextManager[Any]:
  """Keeps an accelerator from rounding the operands of a float32 model's products.

  A bfloat16 model has nothing to gain, and the TPU's kernel compiler refuses the request.
  """
  if jnp.dtype(dtype) == jnp.float32:
    return jax.default_matmul_precision("highest")
  return contextlib.nullcontext()


def _cuda_capability(device: jax.Device) -> int:
  """Returns the major version, or 0 for other devices. AMD's GPUs give a name, such as gfx942."""
  version = re.fullmatch(r"(\d+)\.\d+\w?", str(getattr(device, "compute_capability", "")))
  return int(version[1]) if version else 0
