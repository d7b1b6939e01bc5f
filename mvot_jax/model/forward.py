"""A network's differentiable outputs for a batch. Only a row's leaves get any."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from mvot_jax import hosts
from mvot_jax.model import lora, profiles, sharding
from mvot_jax.model.attention import TreeAttention, in_tree
from mvot_jax.model.chunks import mapped_in_chunks, summed_in_chunks
from mvot_jax.model.grid_positions import GridConfig
from mvot_jax.model.network import Network
from mvot_jax.sequences.batch import Batch
from mvot_jax.sequences.rows import TreeShape
from mvot_jax.tokenizers.vocabulary import Vocabulary

_CHUNK_LOGITS = 2**22  # Of each row.

OnLogits = Callable[[Float[Array, "B T V"], Int[Array, "B T"]], Any]


def _compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
  """`jax.jit`, unless the caller is under it already: each level would trace the model again."""
  jitted = jax.jit(function, **options)

  def call(*arguments: Any) -> Any:
    is_staged = isinstance(jax.lax.iota(jnp.int32, 1), jax.core.Tracer)
    return (function if is_staged else jitted)(*arguments)

  return call


def checked(batch: Batch) -> Batch:
  if not isinstance(batch, Batch):
    raise ValueError(f"expected a Batch, from model.pack(episodes); got {type(batch).__name__}")
  return batch


@_compiled
def hidden(network: Network, batch: Batch, key: Array | None) -> Float[Array, "B L D"]:
  transformer, shape = network.transformer(), batch.shape
  if key is not None:
    lora.start_dropout(transformer, key)
  forks, stems, leaves = map(jnp.asarray, (batch.forks, batch.stem_lengths, batch.leaf_lengths))
  tokens, positions, window = jnp.asarray(batch.tokens), jnp.asarray(batch.positions), None
  if extra := -tokens.shape[1] % profiles.current().row_multiple:
    tokens, positions = (_with_longer_trunk(x, shape, extra) for x in (tokens, positions))
    shape = dataclasses.replace(shape, trunk=shape.trunk + extra)
  if isinstance(network.config, GridConfig):
    window = (positions := in_tree(tokens, positions, shape, network.config)), network.config
  attend = TreeAttention(shape, forks, stems, leaves, network.kernel, window)
  with _on_its_mesh(network):
    return transformer.hidden(tokens, positions, attend, shape.context, vectors=batch.vectors)


def map_logits(network: Network, function: OnLogits, batch: Batch, key: Array | None) -> Any:
  @_compiled
  def mapped(network: Network, batch: Batch, key: Array | None) -> Any:
    logits, head = _head(network)

    def chunk(states: Array, targets: Array) -> Any:
      return _for_each_token(function(logits(head, states), targets), targets)

    with _on_its_mesh(network):
      return mapped_in_chunks(
        chunk, hidden(network, batch, key), jnp.asarray(batch.targets), _chunk(network)
      )

  return mapped(network, batch, key)


def sum_logits(
  network: Network, function: OnLogits, batch: Batch, weights: dict[str, Any], key: Array | None
) -> tuple[Float[Array, ""], Any]:
  @_compiled
  def summed(network: Network, batch: Batch, weights: dict[str, Array], key: Array | None) -> Any:
    logits, head = _head(network)

    def chunk(head: nnx.State, states: Array, labels: Any) -> tuple[Array, Any]:
      targets, weights = labels
      found = _for_each_token(function(logits(head, states), targets), targets)
      total = sum((jnp.sum(found[name] * weights[name]) for name in weights), jnp.zeros(()))
      return total, jax.lax.stop_gradient(found)

    labels = jnp.asarray(batch.targets), jax.lax.stop_gradient(weights)
    with _on_its_mesh(network):
      return summed_in_chunks(chunk, head, hidden(network, batch, key), labels, _chunk(network))

  return summed(network, batch, weights, key)


@functools.partial(_compiled, static_argnums=1)
def log_probs(
  network: Network, vocabulary: Vocabulary, batch: Batch, temperature: float, key: Array | None
) -> Float[Array, "B L"]:
  """Among the tokens that the grammar allows: codes where the target is one, and else text."""

  def of_targets(logits: Array, targets: Array) -> Array:
    ids, logits = jnp.arange(vocabulary.size), logits / temperature
    is_text = vocabulary.is_text(ids) | (ids == vocabulary.sep)
    allowed = jnp.where(vocabulary.is_code(targets)[..., None], vocabulary.is_code(ids), is_text)
    chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    return chosen - jax.nn.logsumexp(jnp.where(allowed, logits, -jnp.inf), axis=-1)

  with profiles.exact_products(network.dtype):  # As the sampler has it.
    return jnp.where(batch.weights != 0, map_logits(network, of_targets, batch, key), 0)


def embeddings(network: Network) -> Float[np.ndarray, "V D"]:
  if "embeddings" not in network.derived:
    table = network.transformer().embed_tokens.embedding.get_value()
    network.derived["embeddings"] = hosts.gather(table).astype(np.float32)
  return network.derived["embeddings"]


def causal_logits(network: Network, ids: Int[np.ndarray, "B T"]) -> Float[Array, "B T V"]:
  positions, size = network.config.max_position_embeddings, network.config.vocab_size
  if ids.ndim != 2 or not 0 < ids.shape[1] <= positions:
    raise ValueError(f"expected ids [B, T], T <= {positions}; got {ids.shape}")
  if ids.min() < 0 or ids.max() >= size:
    raise ValueError(f"token ids run from 0 to {size - 1}")
  with profiles.exact_products(network.dtype):
    return _causal_logits(network, ids)


@jax.jit
def _causal_logits(network: Network, ids: Int[Array, "B T"]) -> Float[Array, "B T V"]:
  return network.transformer()(ids)


def _with_longer_trunk(x: Int[Array, "B N"], shape: TreeShape, extra: int) -> Int[Array, "B M"]:
  """No branch sees the added places. Padding a row once spares every layer its own copies."""
  trunk, branches = jnp.split(x, [shape.trunk], axis=1)
  return jnp.concatenate([jnp.pad(trunk, [(0, 0), (0, extra)]), branches], axis=1)


def _head(network: Network) -> tuple[Callable[[nnx.State, Array], Array], nnx.State]:
  graph, head = nnx.split(network.transformer().head())

  def logits(head: nnx.State, states: Array) -> Array:
    return sharding.constrain(nnx.merge(graph, head)(states), "batch", None, "vocab")

  return logits, head


def _for_each_token(found: Any, targets: Array) -> Any:
  if odd := [jnp.shape(x) for x in jax.tree.leaves(found) if jnp.shape(x)[:2] != targets.shape]:
    raise ValueError(f"a function of logits must give numbers for each token; got shape {odd[0]}")
  return found


def _chunk(network: Network) -> int:
  return max(profiles.current().logits_chunk, _CHUNK_LOGITS // network.config.vocab_size)


def _on_its_mesh(network: Network) -> contextlib.AbstractContextManager[Any]:
  """So that a user's own jitted step is sharded as ours is, with no `jax.set_mesh`."""
  if network.mesh is None or network.mesh.size == 1 or not jax.sharding.get_abstract_mesh().empty:
    return contextlib.nullcontext()
  return jax.sharding.use_abstract_mesh(network.mesh.abstract_mesh)
