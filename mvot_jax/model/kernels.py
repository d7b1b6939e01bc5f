"""Masked attention, five ways with one result. All but `dense` never store the score matrix."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from mvot_jax.model import flash_attention, hardware, sharding, triton_attention
from mvot_jax.model.ops import MASKED, Heads

ByHead = Float[Array, "B H T C"]
Mask = Bool[Array | np.ndarray, "#B T S"]  # Every query must see at least one key.
# Both kinds have as many key heads as query heads.
WithMask = Callable[[ByHead, ByHead, ByHead, Mask], ByHead]
WithRanges = Callable[
  [flash_attention.Tiling, flash_attention.Tiling, Array, Array, Array, flash_attention.RangeMask],
  Array,
]

_DENSE_SCORES = 2**18  # A head with no more scores than this is faster in one piece.
_SPLASH_BLOCK = 256
_CUDNN_HEAD_SIZES = range(8, 129, 8)


def dense(q: ByHead, k: ByHead, v: ByHead, mask: Mask) -> ByHead:
  """Attends with the whole score matrix. On a CPU it trains much faster than JAX's own form."""
  # The barrier keeps XLA from computing the mask again for each head.
  bias = jax.lax.optimization_barrier(jnp.where(mask, 0, MASKED))
  return _attend_with_bias(q * q.shape[-1] ** -0.5, k, v, bias[:, None])


def _exp_scores(q: ByHead, k: ByHead, bias: Array) -> Float[Array, "B H T S"]:
  """Returns the numerators of the softmax, shifted so that each query's largest is 1."""
  scores = jnp.einsum("bhtc,bhsc->bhts", q, k, preferred_element_type=jnp.float32) + bias
  return jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))


@jax.custom_jvp
def _attend_with_bias(q: ByHead, k: ByHead, v: ByHead, bias: Array) -> ByHead:
  weights = _exp_scores(q, k, bias)
  return (weights.astype(v.dtype) @ v / weights.sum(axis=-1, keepdims=True)).astype(v.dtype)


@_attend_with_bias.defjvp
def _attend_with_bias_jvp(
  primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[ByHead, ByHead]:
  """Returns the output and its tangent, in a form whose transpose is fast on a CPU.

  XLA's fast CPU matmul takes no transposed left operand, so none may arise going backward.
  """
  q, k, v, bias = primals
  d_q, d_k, d_v, _ = tangents
  barrier = jax.lax.optimization_barrier
  product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
  weights = _exp_scores(q, k, bias)
  rounded = weights.astype(v.dtype)
  total = weights.sum(axis=-1, keepdims=True)
  output = rounded @ v / total
  d_scores = product("bhtc,bhsc->bhts", d_q, k) + product(
    "bhct,bhcs->bhts", barrier(q.mT), barrier(d_k.mT)
  )
  d_weights = weights * d_scores
  d_numerator = (
    d_weights.astype(v.dtype) @ v + barrier(product("bhcs,bhts->bhct", barrier(d_v.mT), rounded)).mT
  )
  d_output = (d_numerator - output * d_weights.sum(axis=-1, keepdims=True)) / total
  return output.astype(v.dtype), d_output.astype(v.dtype)


def blocked(q: ByHead, k: ByHead, v: ByHead, mask: Mask) -> ByHead:
  """Attends one tile of scores at a time, on any device. Wholly masked tiles cost nothing."""
  tile_mask = flash_attention.DenseMask(jnp.broadcast_to(mask, (len(q), *mask.shape[1:])))
  queries, keys = (flash_attention.Tiling.from_segments([x.shape[2]]) for x in (q, k))
  q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
  return blocked_tiles(queries, keys, q, k, v, tile_mask).swapaxes(1, 2)


def blocked_tiles(
  queries: flash_attention.Tiling,
  keys: flash_attention.Tiling,
  q: Array,
  k: Array,
  v: Array,
  mask: flash_attention.Mask,
) -> flash_attention.Queries:
  """Runs `flash_attention.attend` over the given tilings, on each device's rows and heads."""
  return _on_each_device(functools.partial(flash_attention.attend, queries, keys), q, k, v, mask)


def triton(
  queries: flash_attention.Tiling,
  keys: flash_attention.Tiling,
  q: Array,
  k: Array,
  v: Array,
  mask: flash_attention.RangeMask,
  interpret: bool = False,
) -> flash_attention.Queries:
  """Attends with our kernel for NVIDIA GPUs, or with `blocked_tiles` if it cannot take `q`."""
  if not triton_attention.supports(q):
    return blocked_tiles(queries, keys, q, k, v, mask)

  def attend(q: Array, k: Array, v: Array, mask: flash_attention.RangeMask) -> Array:
    return triton_attention.attend(q, k, v, mask.starts, mask.stops, interpret)

  return _on_each_device(attend, q, k, v, mask)


def splash(q: ByHead, k: ByHead, v: ByHead, mask: Mask, interpret: bool = False) -> ByHead:
  """Attends with the TPU's fused kernel, which also skips blocks that are wholly masked."""
  from jax.experimental.pallas.ops.tpu import splash_attention

  names = ["q", "kv", "q_dkv", "kv_dkv", "q_dq", "kv_dq"]
  sizes = splash_attention.BlockSizes(**{f"block_{name}": _SPLASH_BLOCK for name in names})  # type: ignore[arg-type]

  def one_row(q: Array, k: Array, v: Array, mask: Array) -> Array:
    kernel = splash_attention.make_splash_mha(
      mask[None], head_shards=1, q_seq_shards=1, block_sizes=sizes, interpret=interpret
    )
    # jax 0.10.2 turns this flag into a tracer when the mask is one, and then fails to test it.
    kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
    return kernel(q * q.shape[-1] ** -0.5, k, v)  # type: ignore[return-value]

  return _run_fused(jax.vmap(one_row), (_SPLASH_BLOCK, _SPLASH_BLOCK), q, k, v, mask)


def cudnn(q: ByHead, k: ByHead, v: ByHead, mask: Mask, interpret: bool = False) -> ByHead:
  """Attends with NVIDIA's fused kernel, which skips no tile. `interpret` uses XLA's instead."""
  if q.shape[-1] not in _CUDNN_HEAD_SIZES:
    raise ValueError(f"cuDNN takes no heads of size {q.shape[-1]}; use --attention=blocked")

  def attend(q: Array, k: Array, v: Array, mask: Array) -> Array:
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    out = jax.nn.dot_product_attention(
      q, k, v, mask=mask[:, None], implementation="xla" if interpret else "cudnn"
    )
    return out.swapaxes(1, 2)

  return _run_fused(attend, (8, 8), q, k, v, mask)


@dataclasses.dataclass(frozen=True)
class Kernel:
  """An implementation of masked attention.

  Attributes:
    with_mask: Takes any mask.
    with_ranges: Takes a whole prefix tree in place, with each query's ranges of keys.
    dense_scores: A head with no more scores than this gets `dense` attention instead.
  """

  with_mask: WithMask
  with_ranges: WithRanges | None = None
  dense_scores: int = 0

  def __call__(self, q: Heads, k: Heads, v: Heads, mask: Mask) -> Heads:
    """Returns attention under the mask. Several query heads may share a key/value head."""
    k, v = (jnp.repeat(x.swapaxes(1, 2), q.shape[2] // x.shape[2], axis=1) for x in (k, v))
    is_short = q.shape[1] * k.shape[2] <= self.dense_scores
    attend = dense if is_short else self.with_mask
    return attend(q.swapaxes(1, 2), k, v, mask).swapaxes(1, 2)

  def causal(self, q: Heads, k: Heads, v: Heads, window: Mask | None = None) -> Heads:
    """Returns causal attention. Where `q` is shorter than `k`, it holds the last tokens."""
    mask = jnp.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], bool)[None]
    return self(q, k, v, mask if window is None else mask & window)

  def for_long_rows(self) -> "Kernel":
    """Returns a kernel that is this one for long rows, and `dense` for short ones."""
    return dataclasses.replace(self, dense_scores=_DENSE_SCORES)


KERNELS = {
  "dense": Kernel(dense),
  "blocked": Kernel(blocked, blocked_tiles),
  "splash": Kernel(splash),
  "cudnn": Kernel(cudnn),
  "triton": Kernel(blocked, triton),  # A window cannot be written as ranges.
}
PORTABLE = KERNELS["blocked"].for_long_rows()


def available_kernels(device: jax.Device, dtype: DTypeLike) -> dict[str, Kernel]:
  """Returns the kernels that run on this device in this type. The last is the default."""
  fused = hardware.device_profile(device).fused_kernels
  names = [name for name, dtypes in fused.items() if jnp.dtype(dtype).name in dtypes]
  return {name: KERNELS[name] for name in ("dense", "blocked", *names)}


def choose_kernel(name: str, device: jax.Device, dtype: DTypeLike) -> Kernel:
  """Returns the kernel of that name. "auto" is dense for short rows, else the device's default."""
  kernels = available_kernels(device, dtype)
  kernels["auto"] = [*kernels.values()][-1].for_long_rows()
  if name not in kernels:
    raise ValueError(f"no attention {name!r} for this device and dtype; use {', '.join(kernels)}")
  return kernels[name]


def _on_each_device(
  attend: Callable[..., Array], q: Array, k: Array, v: Array, mask: flash_attention.Mask
) -> flash_attention.Queries:
  """Calls `attend` on each device's share of the rows and the heads."""
  axes = [("batch", None, "heads")] * 3 + [("batch",)]
  return sharding.on_each_device(attend, (q, k, v, mask), axes)


def _run_fused(
  kernel: Callable[..., Array], block: tuple[int, int], q: ByHead, k: ByHead, v: ByHead, mask: Mask
) -> ByHead:
  """Pads the inputs to whole blocks, and runs a fused kernel on each device's rows and heads."""
  length = q.shape[2]
  q, k, v, mask = _pad_to_blocks(q, k, v, mask, *block)
  mask = jnp.broadcast_to(mask, (len(q), *mask.shape[1:]))
  heads = ("batch", "heads")
  out = sharding.on_each_device(kernel, (q, k, v, mask), (heads, heads, heads, ("batch",)))
  return out[:, :, :length]


def _pad_to_blocks(
  q: ByHead, k: ByHead, v: ByHead, mask: Mask, query_block: int, key_block: int
) -> tuple[ByHead, ByHead, ByHead, Array]:
  """Returns (q, k, v, mask), padded to whole blocks of queries and of keys."""
  queries, keys = -q.shape[2] % query_block, -k.shape[2] % key_block

  def pad(x: ByHead, extra: int) -> ByHead:
    return jnp.pad(x, [(0, 0), (0, 0), (0, extra), (0, 0)])

  # A padding query copies the last query's mask, since an empty mask would divide by zero.
  mask = jnp.pad(jnp.pad(mask, [(0, 0), (0, queries), (0, 0)], "edge"), [(0, 0), (0, 0), (0, keys)])
  return pad(q, queries), pad(k, keys), pad(v, keys), mask
