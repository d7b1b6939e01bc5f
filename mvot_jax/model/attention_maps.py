"""One layer's attention over an episode, to look at."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mvot_jax.model import grid_positions, kernels, profiles
from mvot_jax.model.attention import Heads
from mvot_jax.model.grid_positions import GridConfig
from mvot_jax.model.network import Network
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.rows import Row


class Attention(NamedTuple):
  """The pair that `Model.attention` returns.

  Attributes:
    weights: [heads, T, T]. Row t is what token t attends to, and is 0 where it may not look.
    labels: The T tokens, each as its text, or as `<code 7>`, `<sep>` and so on.
  """

  weights: Float[np.ndarray, "H T T"]
  labels: list[str]


def attention(network: Network, processor: Processor, row: Row, layer: int) -> Attention:
  """Tokens are in reading order: the trunk, and then each branch's stem and leaves."""
  if not -(layers := network.config.num_hidden_layers) <= layer < layers:
    raise ValueError(f"layer must be from 0 to {layers - 1}; got {layer}")
  tokens, paths = list[int](), list[list[int]]()

  def add(ids: list[int], path: list[int]) -> list[int]:
    for token in ids:
      paths.append(path := [*path, len(tokens)])
      tokens.append(token)
    return path

  trunk = add(list(row.trunk), [])
  for branch in row.branches:
    stem = add(list(branch.stem), trunk[: branch.fork])
    for leaf in (branch.words, branch.picture):
      add(list(leaf.tokens[:-1]), stem)
  mask = np.zeros((len(tokens), len(tokens)), bool)
  for index, path in enumerate(paths):
    mask[index, path] = True
  vectors, positions = np.array([row.vectors]) if row.vectors else None, mask.sum(axis=1) - 1
  if isinstance(config := network.config, GridConfig):
    on_paths = np.zeros((len(tokens), positions.max() + 1), np.int32)
    on_paths[np.arange(on_paths.shape[1]) <= positions[:, None]] = np.array(tokens)[
      mask.nonzero()[1]
    ]
    positions = _coordinates(on_paths, config)[np.arange(len(tokens)), positions]
    mask &= np.asarray(grid_positions.sees(positions, positions, config))
  weights = _weights(network, np.array([tokens]), positions[None], mask, vectors, layer % layers)
  return Attention(np.asarray(weights), [_label(processor, token) for token in tokens])


_coordinates = jax.jit(grid_positions.coordinates, static_argnums=1)


@functools.partial(jax.jit, static_argnums=5)
def _weights(
  network: Network,
  tokens: Int[Array, "1 T"],
  positions: Array,
  mask: Bool[Array, "T T"],
  vectors: Array,
  layer: int,
) -> Float[Array, "H T T"]:
  found = []

  def attend(_: int, q: Heads, k: Heads, v: Heads) -> Heads:
    q, k, v = (jnp.repeat(x.swapaxes(1, 2), q.shape[2] // x.shape[2], axis=1) for x in (q, k, v))
    scores = jnp.einsum("htc,hsc->hts", q[0], k[0], preferred_element_type=jnp.float32)
    found.append(jax.nn.softmax(scores * q.shape[-1] ** -0.5, where=mask))
    return kernels.PORTABLE(q, k, v, mask[None]).swapaxes(1, 2)

  with profiles.exact_products(network.dtype):
    network.transformer().hidden(tokens, positions, attend, scan=False, vectors=vectors)
  return found[layer]


def _label(processor: Processor, token: int) -> str:
  vocabulary = processor.vocabulary
  for name in ("bos", "sep", "begin_image", "end_image"):
    if token == getattr(vocabulary, name):
      return f"<{name}>"
  if vocabulary.is_code(token):
    return f"<code {token - vocabulary.first_code}>"
  return processor.text.decode([token]) if token < vocabulary.size else "<vector>"
