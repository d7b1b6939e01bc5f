"""Speculative decoding: where each sequence of a batch stands, and how a pass moves it on.

A pass prefills uncached tokens and verifies draft tokens alike.

tokens    [ cached | uncached | draft      | anything ]
                   ^cached    ^committed   ^draft_end

A draft may start with a canvas. Those tokens stay as they are, whatever the model chooses there.
"""

import collections
import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from mvot_jax.sampling.kv_cache import WIDEST_PASS
from mvot_jax.tokenizers.codec import Codes

_DECAY = 0.85  # Each pass multiplies the counts of hits and misses by this.
_CONFIDENT = math.log(0.5)  # A choice that is likelier than this outweighs the draft.
FIRST_HITS = 60.0  # A new draft counts as good until it proves otherwise.

Values = Array | np.ndarray


class DecodeState(NamedTuple):
  """B sequences of up to S tokens. A token's index is its position, and its slot in the cache."""

  tokens: Int[Values, "B S"]
  first_draft: Int[Values, "B S"]  # `tokens` before any pass, but on a canvas the choices.
  cached: Int[Values, " B"]  # Counts the cached tokens. The last committed token is never cached.
  committed: Int[Values, " B"]  # Tokens that are given, or that the model chose.
  canvas_end: Int[Values, " B"]
  forced_end: Int[Values, " B"]  # Up to here, each choice must be the token of `first_draft`.
  draft_end: Int[Values, " B"]
  limit: Int[Values, " B"]  # The most tokens that may be committed.
  grammar_offset: Int[Values, " B"]  # Turns a position into its state in the grammar.
  is_active: Bool[Values, " B"]
  hits: Float[Values, " B"]  # A decaying count of the draft tokens that were accepted.
  misses: Float[Values, " B"]  # A decaying count of the passes that rejected a draft token.
  passes: Int[Values, " B"]
  log_probability: Float[Values, " B"]  # The sum over the chosen tokens, at temperature 1.
  token_log_probs: Float[Values, "B S"]  # At the temperature that each token was sampled at.
  keys: UInt32[Values, "B 2"]  # Random keys.
  # These two are None until a latent part comes up.
  vectors: Float[Values, "B M D"] | None = None  # What the latent ids stand for.
  hidden: Float[Values, "B D"] | None = None  # The last layer's state before the latest choice.


def idle_state(count: int, slots: int) -> DecodeState:
  """Returns a state in NumPy arrays in which no row is active."""
  return DecodeState(
    tokens=np.zeros((count, slots), np.int32),
    first_draft=np.zeros((count, slots), np.int32),
    cached=np.zeros(count, np.int32),
    committed=np.zeros(count, np.int32),
    canvas_end=np.zeros(count, np.int32),
    forced_end=np.zeros(count, np.int32),
    draft_end=np.zeros(count, np.int32),
    limit=np.zeros(count, np.int32),
    grammar_offset=np.zeros(count, np.int32),
    is_active=np.zeros(count, bool),
    hits=np.ones(count, np.float32),
    misses=np.ones(count, np.float32),
    passes=np.zeros(count, np.int32),
    log_probability=np.zeros(count, np.float32),
    token_log_probs=np.zeros((count, slots), np.float32),
    keys=np.zeros((count, 2), np.uint32),
  )


def pack_state(state: DecodeState) -> Int[Values, "B N"]:
  """Packs every field but `vectors` into one array, since a transfer costs a small pass's time."""
  fields = state._replace(is_active=state.is_active.astype(np.int32), vectors=None)
  columns = [x.view(np.int32).reshape(len(x), -1) for x in fields if x is not None]
  return (np if isinstance(state.cached, np.ndarray) else jnp).concatenate(columns, axis=1)


def unpack_state(table: Int[Values, "B N"], vectors: Float[Values, "B M D"] | None) -> DecodeState:
  """Undoes `pack_state`."""
  columns = _packed_columns(table.shape[1], 0 if vectors is None else vectors.shape[-1])
  fields = {name: table[:, at].view(dtype) for name, at, dtype in columns}
  return DecodeState(**fields | {"is_active": fields["is_active"] != 0}, vectors=vectors)


@functools.cache
def _packed_columns(count: int, width: int) -> list[tuple[str, int | slice, Any]]:
  """Returns each field's name, index and type among `count` columns, if `hidden` takes `width`."""
  slots = (count - width - pack_state(idle_state(1, 0)).size) // 3  # Three fields have a slot axis.
  like = idle_state(1, slots)._replace(is_active=np.zeros(1, np.int32))
  if width:
    like = like._replace(hidden=np.zeros((1, width), np.float32))
  columns: list[tuple[str, int | slice, Any]] = []
  start = 0
  for name, x in like._asdict().items():
    if x is not None:
      columns.append((name, slice(start, start + x.size) if x.ndim > 1 else start, x.dtype))
      start += x.size
  return columns


def advance(
  state: DecodeState,
  chosen: Int[Array, "B T"],
  log_probs: Float[Array, "2 B T"],
  stop: int,
  drafts: bool,
  reach: Int[Array, " B"] | None = None,
) -> DecodeState:
  """Verifies the draft against the tokens that the model chose after T tokens from `cached` on.

  Choices are committed up to and including the first that differs from the draft, since until then
  the model read only what plain decoding would have. The later ones go into a new draft.
  `log_probs` are the choices' at temperature 1, and then at the sampling temperature. With
  `reach`, each row has read only so many tokens, and its other choices mean nothing.
  """
  width = chosen.shape[1]
  is_read = np.ones((1, width), bool) if reach is None else jnp.arange(width) < reach[:, None]
  row = jnp.arange(len(chosen))[:, None]
  plain, tempered = log_probs
  positions = state.cached[:, None] + 1 + jnp.arange(width)
  draft = jnp.asarray(state.tokens).at[row, positions].get(mode="clip")
  first_draft = jnp.asarray(state.first_draft).at[row, positions].get(mode="clip")
  is_new = positions >= state.committed[:, None]
  is_open = is_new & (positions >= state.canvas_end[:, None])
  matches = ~is_open | (drafts & (chosen == draft))
  ends = is_new & ((chosen == stop) | (positions + 1 >= state.limit[:, None]))
  accepted = jnp.min(jnp.where(matches & ~ends, width, jnp.arange(width)), axis=1, keepdims=True)
  is_committed = (jnp.arange(width) <= accepted) & is_read
  is_writable = is_open & is_read & state.is_active[:, None]
  fallback = jnp.where(plain > _CONFIDENT, chosen, first_draft)
  new_draft = _redraft(draft, *(jnp.where(is_writable, x, draft) for x in (chosen, fallback)))
  cached = state.cached + state.is_active * is_committed.sum(axis=1)
  is_verified = is_open & is_committed
  is_scored = is_new & is_committed & state.is_active[:, None]
  decay = jnp.where(is_read[:, 0], _DECAY, 1)
  out_of_bounds = state.tokens.shape[1]
  return state._replace(
    tokens=jnp.asarray(state.tokens).at[row, positions].set(new_draft, mode="drop"),
    cached=cached,
    committed=jnp.maximum(state.committed, cached + 1),
    is_active=state.is_active & ~jnp.any(ends & is_committed, axis=1),
    hits=decay * state.hits + jnp.sum(is_verified & matches, axis=1),
    misses=decay * state.misses + jnp.sum(is_verified & ~matches, axis=1),
    passes=state.passes + (state.is_active & is_read[:, 0]),
    log_probability=state.log_probability + jnp.sum(plain, axis=1, where=is_scored),
    token_log_probs=jnp.asarray(state.token_log_probs)
    .at[row, jnp.where(is_scored, positions, out_of_bounds)]
    .set(tempered, mode="drop"),
  )


def keep_drawn(before: DecodeState, after: DecodeState, chosen: Int[Array, "B T"]) -> DecodeState:
  """Returns the state `after` a pass, with the choices that it committed on a canvas."""
  positions = before.cached[:, None] + 1 + jnp.arange(chosen.shape[1])
  end = jnp.minimum(after.committed, before.canvas_end)
  is_drawn = (positions >= before.committed[:, None]) & (positions < end[:, None])
  at = jnp.arange(len(chosen))[:, None], jnp.where(is_drawn, positions, before.tokens.shape[1])
  return after._replace(first_draft=jnp.asarray(after.first_draft).at[at].set(chosen, mode="drop"))


def _redraft(
  before: Int[Array, "B T"], chosen: Int[Array, "B T"], fallback: Int[Array, "B T"]
) -> Int[Array, "B T"]:
  """Returns a new draft: the choice where the token before is unchanged, and else the fallback.

  A choice that follows a wrong token is often noise. If it stayed, the next pass would build on
  it, and so spoil a good draft one token further each time.
  """
  at = jnp.arange(before.shape[1])
  if_chosen, if_fallback = chosen == before, fallback == before
  # Whether a token stays is either certain, or follows from whether the one before does.
  is_certain = if_chosen == if_fallback
  flips = ~if_chosen & if_fallback
  last_certain = jax.lax.cummax(jnp.where(is_certain, at, 0), axis=1)
  flip_counts = jnp.cumsum(flips, axis=1)
  parity = jnp.take_along_axis(if_chosen - flip_counts, last_certain, axis=1) + flip_counts
  stays = parity % 2 == 1
  return jnp.where(jnp.pad(stays[:, :-1], [(0, 0), (1, 0)], constant_values=True), chosen, fallback)


# How many tokens of each sequence the next pass should read.


_LONG_FRAME_WIDTHS = (1, 8, 16, 32, WIDEST_PASS)
_CACHE_COST = 8  # In tokens: each further row has a cache of its own to read.
_PACKING_COST = 12  # In tokens: for a product with more than one, a CPU lays the weights out anew.
_DISTANT_ERROR_RATE = 0.01  # The share of choices that a wrong token further back changes.
_STEP_WORDS = 8  # Room for a step's words beside its frame.


def pass_widths(frame_tokens: int, drafts: bool, is_brief: bool = False) -> tuple[int, ...]:
  """Returns the widths that a pass may have. They are few, as each compiles the model again.

  With `is_brief` there is one width fewer, since compiling it would take longer than it saves.
  """
  step = frame_tokens + _STEP_WORDS
  if step > _LONG_FRAME_WIDTHS[-1]:
    return _LONG_FRAME_WIDTHS if drafts else (1, _LONG_FRAME_WIDTHS[-1])
  quarter, half, whole = (8 * math.ceil(step * share / 8) for share in (0.25, 0.5, 1))
  if not drafts:
    return 1, whole
  return (1, half) if is_brief else (1, quarter, whole)


def best_width(state: DecodeState, widths: tuple[int, ...], overhead: int) -> Int[Array, ""]:
  """Returns the width that is expected to move the batch on by the most tokens for its cost."""
  tokens = len(state.cached) * np.array(widths)
  packing = np.where(tokens > 1, _PACKING_COST, 0)
  costs = overhead + _CACHE_COST * (len(state.cached) - 1) + packing + tokens
  return jnp.array(widths)[jnp.argmax(expected_gains(state, widths).sum(axis=1) / costs)]


def expected_gains(state: DecodeState, widths: Sequence[int]) -> Float[Array, "W B"]:
  """Returns by how many tokens each sequence is expected to move on, if it reads so many."""
  candidates = np.array(widths)[:, None]
  known = jnp.maximum(state.committed, state.canvas_end)
  uncached = jnp.minimum(known - state.cached, candidates)
  verified = jnp.clip(state.draft_end - known, 0, candidates - uncached)
  error_rate = 1 - state.hits / (state.hits + state.misses + 1e-6)
  # A pass also mends the draft past its first wrong token, except where two wrong ones adjoin.
  mended_rate = error_rate**2 + _DISTANT_ERROR_RATE
  accepted = _expected_accepted(error_rate, verified) + _expected_accepted(mended_rate, verified)
  return (uncached + accepted / 2) * state.is_active


def _expected_accepted(error_rate: Values, verified: Int[Array, "W B"]) -> Float[Array, "W B"]:
  """Returns how many of the verified tokens come before the first wrong one, on average."""
  acceptance = jnp.clip(1 - error_rate, 0, 0.999)
  return acceptance * (1 - acceptance**verified) / (1 - acceptance)


# At most this many codes are kept for each sentence, so that a look-up is faster than a pass.
_MAX_CODES = 2**14
_MAX_SENTENCES = 256  # Free text hardly ever repeats.
_STEP_NUMBER = re.compile(r"\d+")


class Transitions:
  """A store of frame transitions, for retrieval-based drafts (He et al., 2024).

  It guesses that a frame changes as earlier frames did after the same words. It holds only frames
  that the model generated during this call. A draft affects the speed, and never the tokens.
  """

  def __init__(self) -> None:
    # For some words and a shape, [2, N, L]: frames before, and the frames that followed them.
    self._seen = collections.OrderedDict[tuple[str, tuple[int, ...]], np.ndarray]()

  def draft(self, words: str, last: Codes) -> Codes:
    """Returns a draft of the next frame, by repeating the transition that best fits `last`."""
    seen = self._seen.get(_transition_key(words, last))
    if seen is None:
      return last
    before, after = seen
    is_same, has_changed = before == last.ravel(), before != after
    hits, changes = (is_same & has_changed).sum(axis=1), has_changed.sum(axis=1)
    # The unchanged cells break ties, such as between a move and a move that a wall blocks.
    scores = np.where(2 * hits > changes, hits / np.maximum(changes, 1), 0) * last.size
    best = np.argmax(scores + is_same.mean(axis=1))
    if not scores[best]:
      return last
    return np.where(is_same[best], after[best], last.ravel()).reshape(last.shape)

  def add(self, words: str, last: Codes, drawn: Codes) -> None:
    """Records that the model drew the frame `drawn` after the frame `last` and these words."""
    key = _transition_key(words, last)
    new = np.stack([last, drawn]).reshape(2, 1, -1).astype(np.int32)
    seen = np.concatenate([new, self._seen.pop(key, new[:, :0])], axis=1)
    self._seen[key] = seen[:, : max(1, _MAX_CODES // last.size)]
    if len(self._seen) > _MAX_SENTENCES:
      self._seen.popitem(last=False)


def _transition_key(words: str, last: Codes) -> tuple[str, tuple[int, ...]]:
  return _STEP_NUMBER.sub("", words), last.shape
