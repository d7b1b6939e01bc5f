"""The transformer's weights under Hugging Face's names and in its layout."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.transformer import Transformer


def to_tensors(transformer: Transformer) -> dict[str, np.ndarray]:
  # safetensors writes a transposed view's memory as it lies, so make it contiguous.
  return {
    _name(path): np.ascontiguousarray(_turned(path, np.asarray(param[...])))
    for path, param in nnx.to_flat_state(nnx.state(transformer))
  }


def from_tensors(
  config: TransformerConfig, tensors: Mapping[str, np.ndarray], dtype: DTypeLike = jnp.float32
) -> Transformer:
  graph, state = nnx.split(_without_values(config, dtype))
  params = dict(nnx.to_flat_state(state))
  if extra := set(tensors) - set(map(_name, params)):
    raise ValueError(f"the model has no place for the tensor {min(extra)}")
  for path, param in params.items():
    if (name := _name(path)) not in tensors:
      raise ValueError(f"the tensor {name} is missing")
    value = _turned(path, tensors[name])
    if value.shape != param.shape:
      raise ValueError(f"the tensor {name} has shape {tensors[name].shape}, unlike the config's")
    param.set_value(jax.device_put(value.astype(dtype)))
  return nnx.merge(graph, state)


def tensor_shapes(config: TransformerConfig) -> dict[str, tuple[int, ...]]:
  params = nnx.to_flat_state(nnx.state(_without_values(config, jnp.float32)))
  return {_name(path): _turned(path, np.broadcast_to(0, p.shape)).shape for path, p in params}


def _without_values(config: TransformerConfig, dtype: DTypeLike) -> Transformer:
  return nnx.eval_shape(lambda: Transformer(config, rngs=nnx.Rngs(0), dtype=dtype))


def _name(path: tuple[Any, ...]) -> str:
  prefix = "" if path[0] == "lm_head" else "model."
  return prefix + ".".join(map(str, [*path[:-1], "bias" if path[-1] == "bias" else "weight"]))


def _turned(path: tuple[Any, ...], value: np.ndarray) -> np.ndarray:
  """Flax keeps a linear layer as (in, out), and PyTorch as (out, in)."""
  return value.T if path[-1] == "kernel" else value
