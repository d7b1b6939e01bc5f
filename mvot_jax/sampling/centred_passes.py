"""The passes of a model with a `CentredConfig`, which compute nothing for a context's tokens.

Their keys and values come from tables. The passes are differentiable, so they also train a model.

Shapes: B rows of R tokens; N cells; K codes; V tokens in the vocabulary; H heads of C channels.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mvot_jax.model.centred_config import CentredConfig
from mvot_jax.model.config import NO_CELL
from mvot_jax.model.ops import MASKED, Heads
from mvot_jax.model.transformer import Transformer, rotate
from mvot_jax.sampling.local_passes import NO_CODE


class LayerTables(NamedTuple):
  """One layer's keys and values: of each code in each cell, and then of each word."""

  cell_keys: Float[Array, "H C K*N"]
  cell_values: Float[Array, "H K*N C"]
  word_keys: Float[Array, "H C V"]
  word_values: Float[Array, "H V C"]


class Replies(NamedTuple):
  """The beginnings of replies, with all that they see of their contexts.

  Attributes:
    tokens: The words of each reply from its separator on, or one cell of its canvas.
    place: The row and the column in which those stand.
    codes: The code in each cell of the tables.
    words: How often each word is among those that the reply sees in its context.
  """

  tokens: Int[Array | np.ndarray, "B R"]
  place: Int[Array | np.ndarray, "B 2"]
  codes: Int[Array | np.ndarray, "B N"]
  words: Int[Array | np.ndarray, "B V"]


def make_tables(
  transformer: Transformer, config: CentredConfig, cells: Int[Array | np.ndarray, "2 N"]
) -> list[LayerTables]:
  """Returns the tables for frames that have cells in these rows and columns, which start at 0."""
  tokens = np.arange(config.vocab_size)
  codes = slice(config.first_code, config.first_code + config.num_codes)
  places = np.full((1, len(tokens), 2), NO_CELL)
  places[:, codes] = 0
  cos, sin = config.turn_at(*cells)
  tables = []

  def attend(_: int, q: Heads, k: Heads, v: Heads) -> Heads:
    keys, values = (rotate(x[0, codes, None], cos, sin).reshape(-1, *x.shape[2:]) for x in (k, v))
    heads_first = (x.swapaxes(0, 1) for x in (keys, values, k[0], v[0]))
    keys, values, word_keys, word_values = heads_first
    tables.append(LayerTables(keys.mT, values, word_keys.mT, word_values))
    return v  # Each sees only itself.

  transformer.hidden(jnp.asarray(tokens[None]), jnp.asarray(places), attend, scan=False)
  return tables


def reply_logits(
  transformer: Transformer, config: CentredConfig, tables: Sequence[LayerTables], replies: Replies
) -> Float[Array, "B R V"]:
  """Returns the logits at each token of the replies."""
  tokens, place, codes, words = map(jnp.asarray, replies)
  (rows, length), cells = tokens.shape, codes.shape[1]
  has_code = jax.nn.one_hot(codes, config.num_codes, axis=1)[:, None]
  # Equal words have one score, so a word's weight is that of one times their number.
  bias = [
    jnp.where(codes == NO_CODE, MASKED, 0)[:, None],
    jnp.where(words > 0, jnp.log(jnp.maximum(words, 1)), MASKED)[:, None],
    jnp.where(np.tri(length, dtype=bool), 0, MASKED),
  ]

  def attend(layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
    table = tables[layer]
    q, k, v = (x.transpose(2, 0, 1, 3) for x in (q * q.shape[-1] ** -0.5, k, v))
    scores = [
      _pick(_times(q, table.cell_keys), has_code),
      _times(q, table.word_keys),
      jnp.sum(q[..., None, :] * k[:, :, None], axis=-1),
    ]
    joined = jnp.concatenate([x + y for x, y in zip(scores, bias, strict=True)], axis=-1)
    ends = [cells, cells + config.vocab_size]
    on_cells, on_words, on_own = jnp.split(jax.nn.softmax(joined), ends, axis=-1)
    found = _times(_spread(on_cells, has_code), table.cell_values)
    found += _times(on_words, table.word_values)
    found += jnp.sum(on_own[..., None] * v[:, :, None], axis=-2)
    return found.transpose(1, 2, 0, 3).astype(q.dtype)

  places = jnp.broadcast_to(place[:, None], (rows, length, 2))
  return transformer.logits(transformer.hidden(tokens, places, attend, scan=False))


def _times(x: Float[Array, "H B R I"], table: Float[Array, "H I O"]) -> Float[Array, "H B R O"]:
  return (x.reshape(len(x), -1, x.shape[-1]) @ table).reshape(*x.shape[:-1], -1)


# These two are each other's transposes. The ones that JAX derives take ten times as long on a CPU.


@jax.custom_vjp
def _pick(x: Float[Array, "H B R K*N"], has_code: Float[Array, "B 1 K N"]) -> Array:
  """Returns for each cell the number that belongs to its code."""
  by_code = jnp.split(x, has_code.shape[2], axis=-1)
  return functools.reduce(jnp.add, (x * has_code[:, :, n] for n, x in enumerate(by_code)))


@jax.custom_vjp
def _spread(x: Float[Array, "H B R N"], has_code: Float[Array, "B 1 K N"]) -> Array:
  """Returns each cell's number in the place of its code, and zeros for its other codes."""
  return jnp.concatenate([x * has_code[:, :, n] for n in range(has_code.shape[2])], axis=-1)


_pick.defvjp(lambda x, has: (_pick(x, has), has), lambda has, d: (_spread(d, has), None))
_spread.defvjp(lambda x, has: (_spread(x, has), has), lambda has, d: (_pick(d, has), None))
