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
_LARGEST_MATRIX = 2**26  # In the 7B, only the embeddings and the head have more weights.


class LazyTensors(Mapping[str, np.ndarray]):
  """A mapping that reads a tensor each time that it is asked for, and keeps none."""

  def __init__(self, readers: Mapping[str, Callable[[], np.ndarray]]):
    self.readers = dict(readers)

  @classmethod
  def from_function(cls, read: Callable[[str], np.ndarray], names: Iterable[str]) -> "LazyTensors":
    """Returns the tensors that `read` gives for these names."""
    return cls({name: functools.partial(read, name) for name in names})

  def __or__(self, other: "LazyTensors") -> "LazyTensors":
    return LazyTensors(self.readers | other.readers)

  def __getitem__(self, name: str) -> np.ndarray:
    return self.readers[name]()

  def __contains__(self, name: object) -> bool:
    return name in self.readers

  def __iter__(self) -> Any:
    return iter(self.readers)

  def __len__(self) -> int:
    return len(self.readers)


def to_tensors(transformer: Transformer, which: nnx.filterlib.Filter = nnx.Param) -> LazyTensors:
  """Returns a transformer's weights under Hugging Face's names and in its layout.

  On several hosts, all must read the same tensors in the same order. A quantized layer gives the
  weights that it computes with, in the model's dtype.
  """
  quantized = quantized_layers(transformer)

  def read(path: _Path, param: nnx.Variable, layer: int | None) -> np.ndarray:
    if path in quantized:
      dtype = transformer.embed_tokens.embedding.dtype
      value = hosts.gather(quantized[path].weights(layer).astype(dtype))
    else:
      value = hosts.gather(param[...] if layer is None else param[layer])
    # safetensors writes a transposed view's memory as it lies, so make it contiguous.
    return np.ascontiguousarray(_transpose_if_linear(path, value))

  weights = _named_weights(transformer, which)
  return LazyTensors.from_function(lambda name: read(*weights[name]), weights)


def from_tensors(
  config: TransformerConfig,
  tensors: Mapping[str, np.ndarray],
  dtype: DTypeLike = jnp.float32,
  mesh: Mesh | None = None,
  scheme: quantization.Scheme | None = None,
) -> Transformer:
  """Builds a transformer from tensors. A `scheme` quantizes each block's matrices as they come."""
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
  params = {
    _tensor_name(path): (path, param) for path, param in params_in_load_order(transformer, which)
  }
  check_names(params, tensors)
  quantized = quantized_layers(transformer)
  for name, (path, param) in params.items():
    value = _transpose_if_linear(
      path, check_tensor(name, tensors[name], _stored_shape(path, param))
    )
    value = np.ascontiguousarray(value, None if path in quantized else param.dtype)
    placed = jax.device_put(value) if mesh is None else sharding.put(value, mesh, *param.axes)
    if path in quantized:
      quantized[path].set_weights(placed)
    else:
      param.set_value(placed.block_until_ready())


def quantized_layers(transformer: Transformer) -> dict[_Path, quantization.QuantizedLinear]:
  """Returns a transformer's quantized layers, each by the path of its kernel."""
  return {
    (*path, "kernel"): module
    for path, module in nnx.iter_modules(transformer)
    if isinstance(module, quantization.QuantizedLinear)
  }


def params_in_load_order(
  transformer: Transformer, which: nnx.filterlib.Filter = nnx.Param
) -> list[tuple[_Path, nnx.Variable]]:
  """Returns the embeddings and the head, then every `down_proj`, every `gate_proj`, and so on.

  The embeddings and the head need the most memory to read, so they come while the device is still
  empty. The order of the rest avoids fragmentation, since a GPU's allocator never compacts memory:
  stacking one kind of weight frees one large block, which the next stack can use.
  """

  def order(item: tuple[_Path, nnx.Variable]) -> tuple[bool, list[str]]:
    path = item[0]
    return path[0] == "layers", [part for part in path if isinstance(part, str)]

  return sorted(nnx.to_flat_state(nnx.state(transformer, which)), key=order)


def fingerprint(tensors: Mapping[str, np.ndarray], names: Iterable[str] | None = None) -> str:
  """Returns a short digest of the tensors' bytes, or of those with these `names`."""
  digest = hashlib.sha256()
  for name in sorted(tensors if names is None else names):
    digest.update(np.ascontiguousarray(tensors[name]).view(np.uint8).data)
  return digest.hexdigest()[:8]


def checksums(transformer: Transformer) -> dict[str, int]:
  """Returns a checksum of each weight but an adapter's, however it is stacked or sharded."""
  weights = _named_weights(transformer, nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam)))
  sums = {
    name: _checksum(param[...] if layer is None else param[layer])
    for name, (_, param, layer) in weights.items()
  }
  return {name: int(hosts.gather(value)) for name, value in sums.items()}


@jax.jit
def _checksum(weight: jax.Array) -> jax.Array:
  """Returns a checksum of one weight's bits, computed on its devices."""
  if jnp.issubdtype(weight.dtype, jnp.floating):
    weight = jax.lax.bitcast_convert_type(weight, f"uint{8 * weight.dtype.itemsize}")
  if weight.size <= _LARGEST_MATRIX:
    return _checksum_of_rows(weight, jnp.uint32(0))
  # A CPU would store a whole table in 32 bits, so it is summed a block of rows at a time.
  rows = math.gcd(len(weight), 64)
  starts = jnp.arange(0, len(weight), rows, dtype=jnp.uint32)

  def block_checksum(first: jax.Array) -> jax.Array:
    return _checksum_of_rows(jax.lax.dynamic_slice_in_dim(weight, first, rows), first)

  return jax.lax.map(block_checksum, starts).sum()


def _checksum_of_rows(rows: jax.Array, first: jax.Array) -> jax.Array:
  """Returns the checksum of a block of rows that starts at row `first`."""
  bits = rows.astype(jnp.uint32)
  for axis in range(bits.ndim):  # Mixing in the indices makes it notice values that swap.
    index = jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis) + (first if axis == 0 else 0)
    bits = (bits ^ (bits >> 15)) * (2 * index + 3)
  return bits.sum()


def check_names(wanted: Iterable[str], found: Iterable[str]) -> None:
  """Raises ValueError unless the tensors that were found are exactly the wanted ones."""
  if missing := set(wanted) - set(found):
    raise ValueError(f"the tensor {min(missing)} is missing")
  if extra := set(found) - set(wanted):
    raise ValueError(f"the model has no place for the tensor {min(extra)}")


def check_tensor(name: str, tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
  """Returns a tensor, or raises ValueError if it has another shape or does not hold floats."""
  if tensor.shape != shape:
    raise ValueError(f"the tensor {name} has shape {tensor.shape}; the config needs {shape}")
  if not jnp.issubdtype(tensor.dtype, jnp.floating):
    raise ValueError(f"the tensor {name} holds {tensor.dtype}, not floating-point numbers")
  return tensor


def tensor_shapes(config: TransformerConfig) -> dict[str, tuple[int, ...]]:
  """Returns the name and the stored shape of every tensor that a config calls for."""
  return param_shapes(abstract_transformer(config, jnp.float32))


def param_shapes(transformer: Transformer) -> dict[str, tuple[int, ...]]:
  """Returns the name and the stored shape of each of a transformer's parameters."""
  params = nnx.to_flat_state(nnx.state(transformer, nnx.Param))
  return {_tensor_name(path): _stored_shape(path, param) for path, param in params}


def abstract_transformer(
  config: TransformerConfig, dtype: DTypeLike, scheme: quantization.Scheme | None = None
) -> Transformer:
  """Returns a new transformer that has shapes in place of weights."""
  transformer = nnx.clone(_trace_transformer(config, jnp.dtype(dtype)))
  if scheme:
    quantization.insert_quantized_layers(transformer.layers, scheme)
  return transformer


@functools.lru_cache(maxsize=32)
def _trace_transformer(config: TransformerConfig, dtype: np.dtype) -> Transformer:
  """Returns a transformer of abstract shapes. It is cached, as one load asks for it many times."""
  return nnx.eval_shape(lambda: Transformer(config, rngs=nnx.Rngs(0), dtype=dtype))


def _named_weights(
  transformer: Transformer, which: nnx.filterlib.Filter
) -> dict[str, tuple[_Path, nnx.Variable, int | None]]:
  """Returns each tensor's path, its parameter, and its index there if the layers are stacked."""
  weights: dict[str, tuple[_Path, nnx.Variable, int | None]] = {}
  for path, param in nnx.to_flat_state(nnx.state(transformer, which)):
    if param.ndim == len(param.axes):
      weights[_tensor_name(path)] = path, param, None
    else:
      for layer in range(len(param)):
        weights[_tensor_name((path[0], layer, *path[1:]))] = path, param, layer
  return weights


def _tensor_name(path: _Path) -> str:
  """Returns Hugging Face's name for the parameter at a path."""
  parts = [str(part) for part in path if part not in ("base", "kernel", "scale", "embedding")]
  prefix = "" if path[0] == "lm_head" else "model."
  return prefix + ".".join(parts if path[-1] == "bias" else [*parts, "weight"])


def _transpose_if_linear(path: _Path, value: np.ndarray) -> np.ndarray:
  """Converts a linear layer between Flax's (in, out) layout and PyTorch's (out, in)."""
  return value.T if path[-1] in ("kernel", "lora_A", "lora_B") else value


def _stored_shape(path: _Path, param: nnx.Variable) -> tuple[int, ...]:
  return _transpose_if_linear(path, np.broadcast_to(0, param.shape)).shape
