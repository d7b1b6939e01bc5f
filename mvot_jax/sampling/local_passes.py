"""The passes of a model with a `LocalConfig`, which never hold a whole frame.

The keys and values of a frame's cells come from a table by code. Times count from the latest frame.

Shapes: B rows of T words; N cells with W neighbours each; K codes; H heads of C channels.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mvot_jax.model import hardware
from mvot_jax.model.canvas_config import CanvasPosition, LocalConfig
from mvot_jax.model.config import NO_CELL
from mvot_jax.model.ops import MASKED, Heads
from mvot_jax.model.transformer import Transformer
from mvot_jax.sampling.choice import FREE, chosen_log_probs

# For each layer, the key of each code at each place of a window, and the value of each code.
CodeTables = Sequence[tuple[Float[Array, "W K H C"], Float[Array, "K H C"]]]
Choices = Float[Array, "2 N"]  # The ids, and their log probabilities. One array is one transfer.
NO_CODE = -1  # A neighbour that lies outside the frame.


def code_tables(transformer: Transformer, config: LocalConfig) -> CodeTables:
  """Returns the keys and values that a cell of the context has, for each code."""
  side = 2 * config.window + 1
  rows, columns = np.divmod(np.arange(side**2)[:, None], side)
  tokens = np.tile(config.first_code + np.arange(config.num_codes), (side**2, 1))
  positions = _positions(np.zeros_like(tokens), 0, rows, columns, 0, 0)
  tables = []

  def attend(_: int, q: Heads, k: Heads, v: Heads) -> Heads:
    tables.append((k, v[0]))
    return v  # A cell sees only itself.

  transformer.hidden(jnp.asarray(tokens), positions, attend, scan=False)
  return tables


def next_words(
  transformer: Transformer,
  config: LocalConfig,
  tables: CodeTables,
  is_allowed: Bool[Array, " V"],
  words: Int[Array, "B T"],
  indices: Int[Array, "B T"],
  counts: Int[Array, "B K"],
  forced: Int[Array, " B"] | None = None,
) -> Choices:
  """Returns the likeliest allowed token after each row's last two words, row after row.

  Args:
    transformer: The model.
    config: Its config.
    tables: Its `code_tables`.
    is_allowed: The tokens that may be chosen.
    words: The tokens so far, without their codes.
    indices: Each one's index among all the tokens, or 0 in the padding.
    counts: How often each code is in the latest frame of the context.
    forced: For each row, the token to score after its last word in place of the likeliest.
  """
  at = CanvasPosition.unpack(config.positions(words))
  frame_time = jnp.sum(at.frames < at.frames[:, -1:], axis=1, keepdims=True)
  positions = at._replace(index=indices, time=at.time - frame_time).pack()
  sees_words = config.window_mask(positions, positions) & np.tri(words.shape[1], dtype=bool)
  sees_codes = (at.in_reply > 0)[..., None] & (counts > 0)[:, None]
  # Cells with one code have one score, so a code's weight is that of one cell times their number.
  code_bias = jnp.where(sees_codes, jnp.log(jnp.maximum(counts, 1))[:, None], MASKED)
  bias = jnp.concatenate([jnp.where(sees_words, 0, MASKED), code_bias], axis=-1)

  def attend(layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
    keys, values = tables[layer]
    scores = [jnp.einsum("bthc,bshc->bhts", q, k), jnp.einsum("bthc,khc->bhtk", q, keys[0])]
    on_words, on_codes = _split_softmax(scores, bias[:, None], q)
    from_words = jnp.einsum("bhts,bshc->bthc", on_words, v)
    return from_words + jnp.einsum("bhtk,khc->bthc", on_codes, values)

  hidden = transformer.hidden(words, positions, attend, scan=False)
  last_two = jnp.argmax(indices, axis=1)[:, None] + np.arange(-1, 1)
  last = hidden[np.arange(len(words))[:, None], last_two].reshape(-1, hidden.shape[-1])
  logits = jnp.where(is_allowed, transformer.logits(last), -jnp.inf)
  return _choose(logits, None if forced is None else forced.repeat(2).at[::2].set(FREE))


def next_codes(
  transformer: Transformer,
  config: LocalConfig,
  tables: CodeTables,
  words: Int[Array, " T"],
  length: Int[Array, ""],
  cells: Int[Array, "N 1+W"],
) -> Choices:
  """Returns the likeliest new code of each cell, given its own code and then its neighbours'.

  The first `length` of `words` are the tokens between the latest frame's codes and the separator.
  """
  count, own, neighbours = len(words), cells[:, 0], cells[:, 1:]
  word_positions = _positions(np.arange(count), np.arange(1, count + 1), NO_CELL, NO_CELL, 1, 0)
  canvas_time = length + 2  # The separator and a marker come first.
  cell_positions = _positions(0 * own, canvas_time, config.window, config.window, 1, 1)
  tokens = jnp.concatenate([words, config.first_code + own])
  # The words see the earlier words and no neighbours. The cells come later, and so see every word.
  sees_words = jnp.arange(count) < jnp.minimum(jnp.arange(1, len(tokens) + 1), length)[:, None]
  neighbours = jnp.pad(neighbours, [(count, 0), (0, 0)], constant_values=NO_CODE)
  bias = jnp.where(jnp.concatenate([sees_words, neighbours != NO_CODE], axis=1), 0, MASKED)

  def attend(layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
    keys, values = tables[layer]
    near_keys = keys[np.arange(len(keys)), neighbours]
    scores = [
      jnp.einsum("nhc,shc->nhs", q[0], k[0, :count]),
      jnp.einsum("nhc,nwhc->nhw", q[0], near_keys),
    ]
    on_words, on_cells = _split_softmax(scores, bias[:, None], q)
    from_words = jnp.einsum("nhs,shc->nhc", on_words, v[0, :count])
    return (from_words + jnp.einsum("nhw,nwhc->nhc", on_cells, values[neighbours]))[None]

  positions = jnp.concatenate([word_positions, cell_positions])
  hidden = transformer.hidden(tokens[None], positions[None], attend, scan=False)[0, count:]
  codes = slice(config.first_code, config.first_code + config.num_codes)
  return _choose(transformer.logits(hidden)[:, codes])


def _positions(*fields: Array | np.ndarray | int) -> Array:
  return CanvasPosition(*map(jnp.asarray, fields)).pack()


def _split_softmax(scores: Sequence[Array], bias: Array, q: Heads) -> list[Array]:
  """Returns the weights of two sets of keys, under one softmax, in the type of the queries."""
  joined = jnp.concatenate(scores, axis=-1).astype(jnp.float32) * q.shape[-1] ** -0.5 + bias
  return jnp.split(jax.nn.softmax(joined).astype(q.dtype), [scores[0].shape[-1]], axis=-1)


def _choose(logits: Float[Array, "N V"], forced: Int[Array, " N"] | None = None) -> Choices:
  chosen = hardware.current_profile().argmax(logits)
  if forced is not None:
    chosen = jnp.where(forced == FREE, chosen, forced)
  return jnp.stack([chosen, chosen_log_probs(chosen, logits)])
