"""A transformer's weights on the devices, laid out for sampling."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import einops
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from mvot_jax.model import sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.network import Network
from mvot_jax.model.transformer import Transformer

# Smaller models stay in the cache, and larger ones fit in memory only once.
_PANELLED_BYTES = range(2**24, 2**32)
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
  mesh = network.mesh or sharding.make_mesh(sharding.data_parallel(rows))
  if mesh not in network.derived:
    network.derived[mesh] = place(network.transformer(), mesh)
  return network.derived[mesh]


def place(transformer: Transformer, mesh: jax.sharding.Mesh) -> ShardedWeights:
  sizes = [x.size * x.dtype.itemsize for x in jax.tree.leaves(nnx.state(transformer))]
  if mesh.devices.flat[0].platform == "cpu" and sum(sizes) in _PANELLED_BYTES:
    transformer = _in_panels(transformer)
  return _placed(transformer, mesh)


def place_shapes(
  config: TransformerConfig, dtype: DTypeLike, mesh: jax.sharding.Mesh
) -> ShardedWeights:
  """With shapes in place of weights, to compile for devices that are not here."""
  return _placed(nnx.eval_shape(lambda: Transformer(config, rngs=nnx.Rngs(0), dtype=dtype)), mesh)


def _placed(transformer: Transformer, mesh: jax.sharding.Mesh) -> ShardedWeights:
  graph, params = nnx.split(transformer)
  weights, tree = jax.tree.flatten(sharding.place(params, mesh))
  return ShardedWeights(
    skeleton=Skeleton(graph, tree),
    weights=weights,
    mesh=mesh,
    config=transformer.config,
    dtype=transformer.embed_tokens.embedding.dtype,
  )


class _PanelLinear(nnx.Module):
  """Cut into panels of a few outputs, which the CPU's matmul reads from memory in order."""

  def __init__(self, linear: nnx.Linear):
    panels = einops.rearrange(linear.kernel[...], "i (n p) -> n i p", p=_PANEL)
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
