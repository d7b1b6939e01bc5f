"""A transformer's weights on the devices, laid out for sampling."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mvot_jax.model import profiles, sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.network import Network
from mvot_jax.model.transformer import Transformer

_FEW_WEIGHTS = 2**20
_PANEL = 256  # Outputs. Narrower panels are slow for more than one token.


@dataclasses.dataclass(frozen=True)
class Skeleton:
  """A transformer without its weights. Equal ones share compiled programs."""

  graph: nnx.GraphDef[Transformer]
  tree: jax.tree_util.PyTreeDef

  def __hash__(self) -> int:
    return hash(self.tree.num_leaves)  # Hashing the graph takes longer than several passes.

  def filled(self, weights: Sequence[jax.Array]) -> Transformer:
    return nnx.merge(self.graph, jax.tree.unflatten(self.tree, weights))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardedWeights:
  """The weights are a flat list, since taking a module apart costs as much as many small passes."""

  skeleton: Skeleton
  weights: Sequence[jax.Array]
  mesh: jax.sharding.Mesh
  config: TransformerConfig
  dtype: np.dtype

  @functools.cached_property
  def is_tiny(self) -> bool:
    """Whether the host's work on a token is as much as the device's."""
    return sum(x.size for x in self.weights) < _FEW_WEIGHTS


def for_sampling(network: Network, rows: int) -> ShardedWeights:
  """A network that has no mesh yet goes to the one that shares out a batch of `rows`."""
  if jax.default_backend() == "cpu" and jax.process_count() == 1:
    rows = math.gcd(rows, max(1, jax.device_count() // 2))  # The rollouts need a core too.
  mesh = sampling_mesh(network) or sharding.make_mesh(sharding.data_parallel(rows))
  if mesh not in network.derived:
    network.derived[mesh] = place(network.transformer(), mesh)
  return network.derived[mesh]


def sampling_mesh(network: Network) -> jax.sharding.Mesh | None:
  """Returns the network's devices, arranged so that a pass need not gather any weight."""
  return network.mesh and sharding.without_fsdp(network.mesh, network.config.num_key_value_heads)


def place(transformer: Transformer, mesh: jax.sharding.Mesh) -> ShardedWeights:
  """Works on shapes as well as on arrays, to compile for devices that are not here."""
  sizes = [x.size * x.dtype.itemsize for x in jax.tree.leaves(nnx.state(transformer))]
  if sum(sizes) in profiles.for_mesh(mesh).panelled_bytes:
    transformer = _in_panels(transformer)
  graph, params = nnx.split(transformer)
  dtype = transformer.embed_tokens.embedding.dtype
  # A head trains in float32, and each pass would round all of it again.
  params["lm_head"] = jax.tree.map(functools.partial(_rounded, dtype), params["lm_head"])
  weights, tree = jax.tree.flatten(sharding.place(params, mesh))
  return ShardedWeights(
    skeleton=Skeleton(graph, tree),
    weights=weights,
    mesh=mesh,
    config=transformer.config,
    dtype=dtype,
  )


def _rounded(dtype: np.dtype, weight: Any) -> Any:
  if isinstance(weight, jax.ShapeDtypeStruct):
    return jax.ShapeDtypeStruct(weight.shape, dtype)
  return weight if weight.dtype == dtype else weight.astype(dtype)


class _PanelLinear(nnx.Module):
  """Cut into panels of a few outputs, which the CPU's matmul reads from memory in order."""

  def __init__(self, linear: nnx.Linear):
    cut = functools.partial(einops.rearrange, pattern="i (n p) -> n i p", p=_PANEL)
    kernel = linear.kernel.get_value()
    panels = cut(kernel) if isinstance(kernel, jax.Array) else jax.eval_shape(cut, kernel)
    self.kernel = nnx.Param(panels, axes=(*linear.kernel.axes[::-1], None))

  def __call__(self, x: jax.Array) -> jax.Array:
    tokens, panels = x.reshape(-1, x.shape[-1]), self.kernel[...]
    each = jnp.broadcast_to(tokens, (len(panels), *tokens.shape)) @ panels
    return each.swapaxes(0, 1).reshape(*x.shape[:-1], -1)


def _in_panels(transformer: Transformer) -> Transformer:
  def cut(_: object, node: nnx.Module) -> nnx.Module:
    fits = isinstance(node, nnx.Linear) and node.kernel.shape[-1] % _PANEL == 0
    return _PanelLinear(node) if fits else node  # type: ignore[arg-type]

  return nnx.recursive_map(cut, transformer)
