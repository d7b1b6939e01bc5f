"""Speculative decoding: where each sequence of a batch stands, and how a pass moves it on.

A pass prefills unread tokens and checks draft tokens alike.

tokens    [ read | unread | draft | anything ]
                 ^read    ^settled ^drafted
"""

import collections
import functools
import math
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from mvot_jax.sampling.kv_cache import WIDEST_PASS
from mvot_jax.sequences.processor import Codes

_MEMORY = 0.85  # What a pass leaves of the counts of hits and misses.
_SURE = math.log(0.5)  # A choice that is likelier than this outweighs the draft.
FIRST_HITS = 60.0  # A new draft counts as good until it proves otherwise.

Values = Array | np.ndarray


class Rows(NamedTuple):
  """B sequences of up to S tokens. A token's index is its position, and its slot in the cache."""

  tokens: Int[Values, "B S"]
  first_draft: Int[Values, "B S"]  # `tokens` before any pass.
  read: Int[Values, " B"]  # Tokens in the cache. The last settled one never is.
  settled: Int[Values, " B"]  # Tokens that are given, or that the model chose.
  drafted: Int[Values, " B"]
  limit: Int[Values, " B"]  # The most tokens that may be settled.
  place_offset: Int[Values, " B"]  # Turns an index into its place in the grammar.
  is_active: Bool[Values, " B"]
  hits: Float[Values, " B"]  # Recent draft tokens that the model agreed with,
  misses: Float[Values, " B"]  # and recent passes that a wrong one cut short.
  passes: Int[Values, " B"]
  log_probability: Float[Values, " B"]  # Of the tokens chosen so far, at temperature 1.
  token_log_probs: Float[Values, "B S"]  # Of each, at the temperature that it was sampled at.
  keys: UInt32[Values, "B 2"]
  # Only once a latent part has come up: what its ids stand for, and the state before a choice.
  vectors: Float[Values, "B M D"] | None = None
  hidden: Float[Values, "B D"] | None = None


def idle_rows(count: int, slots: int) -> Rows:
  read, settled, drafted, limit, place_offset, passes = np.zeros((6, count), np.int32)
  hits, misses = np.ones((2, count), np.float32)
  return Rows(
    tokens=np.zeros((count, slots), np.int32),
    first_draft=np.zeros((count, slots), np.int32),
    read=read,
    settled=settled,
    drafted=drafted,
    limit=limit,
    place_offset=place_offset,
    is_active=np.zeros(count, bool),
    hits=hits,
    misses=misses,
    passes=passes,
    log_probability=np.zeros(count, np.float32),
    token_log_probs=np.zeros((count, slots), np.float32),
    keys=np.zeros((count, 2), np.uint32),
  )


def packed(rows: Rows) -> Int[Values, "B N"]:
  """All but `vectors`, as one array: sending each takes about as long as a small model's pass."""
  fields = rows._replace(is_active=rows.is_active.astype(np.int32), vectors=None)
  columns = [x.view(np.int32).reshape(len(x), -1) for x in fields if x is not None]
  return (np if isinstance(rows.read, np.ndarray) else jnp).concatenate(columns, axis=1)


def unpacked(table: Int[Values, "B N"], vectors: Float[Values, "B M D"] | None) -> Rows:
  columns = _columns(table.shape[1], 0 if vectors is None else vectors.shape[-1])
  found = {name: table[:, at].view(dtype) for name, at, dtype in columns}
  return Rows(**found | {"is_active": found["is_active"] != 0}, vectors=vectors)


@functools.cache
def _columns(count: int, width: int) -> list[tuple[str, int | slice, Any]]:
  """Where each field lies among `count` packed columns, if `hidden` takes `width` of them."""
  like = idle_rows(1, (count - width - packed(idle_rows(1, 0)).size) // 3)
  like = like._replace(is_active=like.read, hidden=np.zeros((1, width), "f") if width else None)
  found, start = list[tuple[str, int | slice, Any]](), 0
  for name, x in like._asdict().items():
    if x is not None:
      found.append((name, slice(start, start + x.size) if x.ndim > 1 else start, x.dtype))
      start += x.size
  return found


def advance(
  rows: Rows, chosen: Int[Array, "B T"], log_probs: Float[Array, "2 B T"], stop: int, drafts: bool
) -> Rows:
  """Takes in the token that the model chose to follow each of T tokens from `rows.read` on.

  Choices are settled up to and including the first that differs from the draft, since until then
  the model read only what plain decoding would have. The later ones go into a new draft.
  `log_probs` are the choices' at temperature 1, and then at the sampling temperature.
  """
  width, each, (plain, tempered) = chosen.shape[1], jnp.arange(len(chosen))[:, None], log_probs
  at = rows.read[:, None] + 1 + jnp.arange(width)
  before, first = (
    jnp.asarray(x).at[each, at].get(mode="clip") for x in (rows.tokens, rows.first_draft)
  )
  is_new = at >= rows.settled[:, None]
  agrees = ~is_new | (drafts & (chosen == before))
  ends = is_new & ((chosen == stop) | (at + 1 >= rows.limit[:, None]))
  run = jnp.min(jnp.where(agrees & ~ends, width, jnp.arange(width)), axis=1, keepdims=True)
  is_settled = jnp.arange(width) <= run
  is_open = is_new & rows.is_active[:, None]
  fallback = jnp.where(plain > _SURE, chosen, first)
  after = _redrafted(before, *(jnp.where(is_open, x, before) for x in (chosen, fallback)))
  read = rows.read + rows.is_active * is_settled.sum(axis=1)
  judged = is_new & is_settled
  counts = judged & rows.is_active[:, None]
  beyond = rows.tokens.shape[1]
  return rows._replace(
    tokens=jnp.asarray(rows.tokens).at[each, at].set(after, mode="drop"),
    read=read,
    settled=jnp.maximum(rows.settled, read + 1),
    is_active=rows.is_active & ~jnp.any(ends & is_settled, axis=1),
    hits=_MEMORY * rows.hits + jnp.sum(judged & agrees, axis=1),
    misses=_MEMORY * rows.misses + jnp.sum(judged & ~agrees, axis=1),
    passes=rows.passes + rows.is_active,
    log_probability=rows.log_probability + jnp.sum(plain, axis=1, where=counts),
    token_log_probs=jnp.asarray(rows.token_log_probs)
    .at[each, jnp.where(counts, at, beyond)]
    .set(tempered, mode="drop"),
  )


def _redrafted(
  before: Int[Array, "B T"], chosen: Int[Array, "B T"], fallback: Int[Array, "B T"]
) -> Int[Array, "B T"]:
  """Takes the choice wherever the token before it stays as it was read, and else the fallback.

  A choice that follows a wrong token is often noise. If it stayed, the next pass would build on
  it, and so spoil a good draft one token further each time.
  """
  at = jnp.arange(before.shape[1])
  if_chosen, if_not = chosen == before, fallback == before
  # Whether a token stays is either certain, or follows from whether the one before does.
  is_certain, turns = if_chosen == if_not, ~if_chosen & if_not
  last_certain = jax.lax.cummax(jnp.where(is_certain, at, 0), axis=1)
  turned = jnp.cumsum(turns, axis=1)
  stays = (jnp.take_along_axis(if_chosen - turned, last_certain, axis=1) + turned) % 2 == 1
  return jnp.where(jnp.pad(stays[:, :-1], [(0, 0), (1, 0)], constant_values=True), chosen, fallback)


# How many tokens of each sequence the next pass should read.


_LONG_LADDER = (1, 8, 16, 32, WIDEST_PASS)
_CACHE_COST = 8  # In tokens: each further row has a cache of its own to read.
_PACKING_COST = 12  # In tokens: for a product with more than one, a CPU lays the weights out anew.
_SWAYED = 0.01  # The share of choices that a wrong token further back changes.
_WORDS = 8  # Room for a step's words beside its frame.


def ladder(frame_tokens: int, drafts: bool, is_brief: bool = False) -> tuple[int, ...]:
  """The widths on offer. They are few, because each compiles the whole model again.

  Work that `is_brief` takes less time than compiling one more would.
  """
  step = frame_tokens + _WORDS
  if step > _LONG_LADDER[-1]:
    return _LONG_LADDER if drafts else (1, _LONG_LADDER[-1])
  quarter, half, whole = (8 * math.ceil(step * share / 8) for share in (0.25, 0.5, 1))
  if not drafts:
    return 1, whole
  return (1, half) if is_brief else (1, quarter, whole)


def best_width(rows: Rows, widths: tuple[int, ...], overhead: int) -> Int[Array, ""]:
  """Returns the width that is expected to move the batch on by the most tokens for its cost."""
  offered = np.array(widths)[:, None]
  unread = jnp.minimum(rows.settled - rows.read, offered)
  checked = jnp.clip(rows.drafted - rows.settled, 0, offered - unread)
  wrong = 1 - rows.hits / (rows.hits + rows.misses + 1e-6)
  # A pass also mends the draft past its first wrong token, except where two wrong ones adjoin.
  accepted = (_run_length(wrong, checked) + _run_length(wrong**2 + _SWAYED, checked)) / 2
  gains = jnp.sum((unread + accepted) * rows.is_active, axis=1)
  tokens = len(rows.read) * offered[:, 0]
  costs = overhead + _CACHE_COST * (len(rows.read) - 1) + _PACKING_COST * (tokens > 1) + tokens
  return jnp.array(widths)[jnp.argmax(gains / costs)]


def _run_length(wrong: Values, checked: Int[Array, "W B"]) -> Float[Array, "W B"]:
  """How many of the checked tokens come before the first wrong one, on average."""
  chance = jnp.clip(1 - wrong, 0, 0.999)
  return chance * (1 - chance**checked) / (1 - chance)


_MOST_CODES = 2**14  # Kept for each sentence, so that a look-up takes less time than a pass.
_MOST_SENTENCES = 256  # Free text hardly ever repeats.
_STEP_NUMBER = re.compile(r"\d+")


class Transitions:
  """Retrieval-based drafts (He et al., 2024): a frame changes as it did after the same words.

  It holds only what the model drew during this call. A draft changes no token, only the time.
  """

  def __init__(self) -> None:
    # For some words and a shape, [2, N, L]: frames before, and the frames that followed them.
    self._seen = collections.OrderedDict[tuple[str, tuple[int, ...]], np.ndarray]()

  def draft(self, words: str, last: Codes) -> Codes:
    """Repeats the transition whose changed codes were most like those of `last`."""
    if (seen := self._seen.get(_key(words, last))) is None:
      return last
    before, after = seen
    is_same, has_changed = before == last.ravel(), before != after
    hits, changes = (is_same & has_changed).sum(axis=1), has_changed.sum(axis=1)
    # What stayed as it was breaks ties, such as between a move and a wall that stops it.
    scores = np.where(2 * hits > changes, hits / np.maximum(changes, 1), 0) * last.size
    best = np.argmax(scores + is_same.mean(axis=1))
    if not scores[best]:
      return last
    return np.where(is_same[best], after[best], last.ravel()).reshape(last.shape)

  def add(self, words: str, last: Codes, drawn: Codes) -> None:
    new, key = np.stack([last, drawn]).reshape(2, 1, -1).astype(np.int32), _key(words, last)
    seen = np.concatenate([new, self._seen.pop(key, new[:, :0])], axis=1)
    self._seen[key] = seen[:, : max(1, _MOST_CODES // last.size)]
    if len(self._seen) > _MOST_SENTENCES:
      self._seen.popitem(last=False)


def _key(words: str, last: Codes) -> tuple[str, tuple[int, ...]]:
  return _STEP_NUMBER.sub("", words), last.shape
