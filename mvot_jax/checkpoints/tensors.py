"""The transformer's weights under Hugging Face's names and in its layout, one tensor at a time."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from mvot_jax.io import hosts
from mvot_jax.model import quantization, sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.transformer import Transformer

_Path = tuple[Any, ...]
_LARGEST_MATRIX = 2**26  # Weights. Of the 7B, only the two tables have more.


class LazyTensors(Mapping[str, np.ndarray]):
  """Reads a tensor each time that it is asked for, and keeps none."""

  def __init__(self, readers: Mapping[str, Callable[[], np.ndarray]]):
    self.readers = dict(readers)

  def __getitem__(self, name: str) -> np.ndarray:
    return self.readers[name]()

  def __contains__(self, name: object) -> bool:
    return name in self.readers

  def __iter__(self) -> Any:
    return iter(self.readers)

  def __len__(self) -> int:
    return len(self.readers)


def to_tensors(transformer: Transformer, which: nnx.filterlib.Filter = nnx.Param) -> LazyTensors:
  """On several hosts, all must read the same tensors in the same order.

  A quantized layer gives the weights that it computes with, in the model's type.
  """
  quantized = quantized_layers(transformer)

  def read(path: _Path, param: nnx.Variable, layer: int | None) -> np.ndarray:
    if path in quantized:
      dtype = transformer.embed_tokens.embedding.dtype
      value = hosts.gather(quantized[path].weights(layer).astype(dtype))
    else:
      value = hosts.gather(param[...] if layer is None else param[layer])
    # safetensors writes a transposed view's memory as it lies, so make it contiguous.
    return np.ascontiguousarray(_turned(path, value))

  readers = {}
  for path, param in nnx.to_flat_state(nnx.state(transformer, which)):
    if param.ndim == len(param.axes):
      readers[_name(path)] = functools.partial(read, path, param, None)
    else:
      for layer in range(len(param)):
        readers[_name((path[0], layer, *path[1:]))] = functools.partial(read, path, param, layer)
  return LazyTensors(readers)


def from_tensors(
  config: TransformerConfig,
  tensors: Mapping[str, np.ndarray],
  dtype: DTypeLike = jnp.float32,
  mesh: Mesh | None = None,
  scheme: quantization.Scheme | None = None,
) -> Transformer:
  """With a `scheme`, the blocks' matrices are quantized one by one as they are read."""
  transformer = abstract_transformer(config, dtype, scheme)
  assign(transformer, tensors, mesh)
  return transformer


def assign(
  transformer: Transformer,
  tensors: Mapping[str, np.ndarray],
  mesh: Mesh | None,
  which: nnx.filterlib.Filter = nnx.Param,
) -> None:
  """Sets the selected weights. Each tensor goes to its devices before the next is read."""
  params = {_name(path): (path, param) for path, param in params_in_load_order(transformer, which)}
  check_names(params, tensors)
  quantized = quantized_layers(transformer)
  for name, (path, param) in params.items():
    value = _turned(path, check_tensor(name, tensors[name], _stored_shape(path, param)))
    value = np.ascontiguousarray(value, None if path in quantized else param.dtype)
    placed = jax.device_put(value) if mesh is None else sharding.put(value, mesh, *param.axes)
    if path in quantized:
      quantized[path].set_weights(placed)
    else:
      param.set_value(placed.block_until_ready())


def quantized_layers(transformer: Transformer) -> dict[_Path, quantization.QuantizedLinear]:
  """Returns each by the path of its kernel."""
  return {
    (*path, "kernel"): module
    for path, module in nnx.iter_modules(transformer)
    if isinstance(module, quantization.QuantizedLinear)
  }


def params_in_load_order(
  transformer: Transformer, which: nnx.filterlib.Filter = nnx.Param
) -> list[tuple[_Path, nnx.Variable]]:
  """Returns the two tables, then every layer's `down_proj`, then every `gate_proj`, and so on.

  The tables need the most memory to read, so they come while the model is still empty. And a GPU's
  allocator moves nothing: weights made in this order leave one large gap when they are stacked,
  which the next stack can use, and not many small ones.
  """

  def order(item: tuple[_Path, nnx.Variable]) -> tuple[bool, list[str]]:
    path = item[0]
    return path[0] == "layers", [part for part in path if isinstance(part, str)]

  return sorted(nnx.to_flat_state(nnx.state(transformer, which)), key=order)


def fingerprint(tensors: Mapping[str, np.ndarray], names: Iterable[str] | None = None) -> str:
  digest = hashlib.sha256()
  for name in sorted(tensors if names is None else names):
    digest.update(np.ascontiguousarray(tensors[name]).view(np.uint8).data)
  return digest.hexdigest()[:8]


def checksums(transformer: Transformer) -> dict[str, int]:
  """Of each weight but an adapter's, however it is stacked or sharded. Devices compute them."""
  found = {}
  for path, param in nnx.to_flat_state(
    nnx.state(transformer, nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam)))
  ):
    if param.ndim == len(param.axes):
      found[_name(path)] = _checksum(param[...])
    else:
      found |= {_name((path[0], n, *path[1:])): _checksum(param[n]) for n in range(len(param))}
  return {name: int(hosts.gather(value)) for name, value in found.items()}


@jax.jit
def _checksum(weight: jax.Array) -> jax.Array:
  """Takes a table a block of rows at a time. A CPU would store all of it in 32 bits."""
  if jnp.issubdtype(weight.dtype, jnp.floating):
    weight = jax.lax.bitcast_convert_type(weight, f"uint{8 * weight.dtype.itemsize}")
  if weight.size <= _LARGEST_MATRIX:
    return _checksum_of_rows(weight, jnp.uint32(0))
  rows = math.gcd(len(weight), 64)
  firsts = jnp.arange(0, len(weight), rows, dtype=jnp.uint32)

  def of_block(first: jax.Array) -> jax.Array:
    return _checksum_of_rows(jax.lax.dynamic_slice_in_dim(weight, first, rows), first)

  return jax.lax.map(of_block, firsts).sum()


def _checksum_of_rows(rows: jax.Array, first: jax.Array) -> jax.Array:
  bits = rows.astype(jnp.uint32)
  for axis in range(bits.ndim):  # Or it would not notice values that change places.
    index = jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis) + (first if axis == 0 else 0)
    bits = (bits ^ (bits >> 15)) * (2 * index + 3)
  return bits.sum()


def check_names(wanted: Mapping[str, Any], found: Mapping[str, Any]) -> None:
  if missing := set(wanted) - set(found):
    raise ValueError(f"the tensor {min(missing)} is missing")
  if extra := set(found) - set(wanted):
    raise ValueError(f"the model has no place for the tensor {min(extra)}")


def check_tensor(name: str, tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
  if tensor.shape != shape:
    raise ValueError(f"the tensor {name} has shape {tensor.shape}; the config needs {shape}")
  if not jnp.issubdtype(tensor.dtype, jnp.floating):
    raise ValueError(f"the tensor {name} holds {tensor.dtype}, not floating-point numbers")
  return tensor


def tensor_shapes(config: TransformerConfig) -> dict[str, tuple[int, ...]]:
  return param_shapes(abstract_transformer(config, jnp.float32))


def param_shapes(transformer: Transformer) -> dict[str, tuple[int, ...]]:
  params = nnx.to_flat_state(nnx.state(transformer, nnx.Param))
  return {_name(path): _stored_shape(path, param) for path, param in params}


def abstract_transformer(
  config: TransformerConfig, dtype: DTypeLike, scheme: quantization.Scheme | None = None
) -> Transformer:
  """Returns a new transformer that has shapes in place of weights."""
  transformer = nnx.clone(_traced(config, jnp.dtype(dtype)))
  if scheme:
    quantization.insert_quantized_layers(transformer.layers, scheme)
  return transformer


@functools.lru_cache(maxsize=32)
def _traced(config: TransformerConfig, dtype: np.dtype) -> Transformer:
  """Traces the initializers once for each size, since one load asks for the shapes many times."""
  return nnx.eval_shape(lambda: Transformer(config, rngs=nnx.Rngs(0), dtype=dtype))


def _name(path: _Path) -> str:
  parts = [str(part) for part in path if part not in ("base", "kernel", "scale", "embedding")]
  prefix = "" if path[0] == "lm_head" else "model."
  return prefix + ".".join(parts if path[-1] == "bias" else [*parts, "weight"])


def _turned(path: _Path, value: np.ndarray) -> np.ndarray:
  """Flax keeps a linear layer as (in, out), and PyTorch as (out, in)."""
  return value.T if path[-1] in ("kernel", "lora_A", "lora_B") else value


def _stored_shape(path: _Path, param: nnx.Variable) -> tuple[int, ...]:
  return _turned(path, np.broadcast_to(0, param.shape)).shape
