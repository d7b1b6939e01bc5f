"""The loop of forward passes, as one program that stays on the device."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mvot_jax.model import profiles, sharding
from mvot_jax.model.attention import in_sequence
from mvot_jax.model.transformer import Transformer
from mvot_jax.sampling.cache import Cache, CachedAttention, layout
from mvot_jax.sampling.choice import choose, log_probs_of
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.sharded import ShardedWeights, Skeleton
from mvot_jax.sampling.speculative import Rows, Values, advance, packed, unpacked
from mvot_jax.sampling.widths import best_width, ladder
from mvot_jax.tokenizers.grammar import CODE, TEXT, Grammar

_WAITING_SHARE = 0.25  # The loop returns for new work once this share of its rows has finished.
_CHOSEN_TOKENS = 512  # The most whose logits are computed at once, over all rows.
_FEW_TOKENS = 32

_Carry = tuple[Cache, Rows]
_Choices = tuple[Int[Array, "B T"], Float[Array, "2 B T"]]  # As `advance` takes them.
_Tables = Sequence[Array]  # A grammar's candidates and kinds, and the scale of guidance.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
  """All that the compiled program depends on, other than the shapes of its arguments."""

  skeleton: Skeleton
  dtype: np.dtype
  profile: profiles.DeviceProfile
  cache_layout: jax.sharding.NamedSharding
  widths: tuple[int, ...]
  overhead: int
  stop: int
  pad: int
  drafts: bool
  temperature: float
  top_p: float
  is_guided: bool
  is_tiny: bool


def loop_for(model: ShardedWeights, grammar: Grammar, config: DecodeConfig, sequences: int) -> Loop:
  mesh, drafts = model.mesh, config.decoding == "draft"
  is_brief, profile = sequences == 1 and model.is_tiny, profiles.for_mesh(mesh)
  return Loop(
    skeleton=model.skeleton,
    dtype=model.dtype,
    profile=profile,
    cache_layout=layout(model, sequences),
    widths=ladder(len(grammar.picture) - len(grammar.words), drafts, is_brief),
    overhead=profile.pass_cost * sharding.batch_shards(mesh),
    stop=grammar.stop,
    pad=grammar.pad,
    drafts=drafts,
    temperature=config.temperature,
    top_p=config.top_p,
    is_guided=bool(config.guidance),
    is_tiny=model.is_tiny,
  )


@functools.lru_cache(maxsize=32)
def compiled(loop: Loop) -> jax.stages.Wrapped:
  """It takes the weights, the tables, the cache, and the packed rows with their vectors.

  It returns the cache and the packed rows.
  """
  mesh: Any = loop.cache_layout.mesh
  everywhere, options = sharding.named(mesh, ()), dict(loop.profile.compiler_options)
  if loop.is_tiny:
    options |= loop.profile.tiny_decoding_options
  return jax.jit(
    functools.partial(_run, loop),
    donate_argnums=2,
    out_shardings=(loop.cache_layout, everywhere),
    compiler_options=options,
  )


def _run(
  loop: Loop,
  weights: Sequence[Array],
  tables: _Tables,
  cache: Cache,
  table: Array,
  vectors: Array | None = None,
) -> tuple[Cache, Values]:
  rows = unpacked(table, vectors)
  busy = jnp.sum(rows.is_active) * (1 - _WAITING_SHARE)

  def goes_on(carry: _Carry) -> Array:
    return jnp.sum(carry[1].is_active) > busy

  def suits(width: int, carry: _Carry) -> Array:
    return goes_on(carry) & (best_width(carry[1], loop.widths, loop.overhead) == width)

  def each_width(carry: _Carry) -> _Carry:
    for width in reversed(loop.widths):  # Loops, not a switch, which may copy the cache.
      one_pass = functools.partial(_pass, loop, weights, tables, width)
      carry = jax.lax.while_loop(functools.partial(suits, width), one_pass, carry)
    return carry

  with profiles.exact_products(loop.dtype):  # Or the rounding would depend on the width.
    cache, rows = jax.lax.while_loop(goes_on, each_width, (cache, rows))
  return cache, packed(rows)


def _pass(
  loop: Loop, weights: Sequence[Array], tables: _Tables, width: int, carry: _Carry
) -> _Carry:
  (cache, rows), candidates = carry, tables[0]
  transformer = loop.skeleton.filled(weights)
  positions = jnp.asarray(rows.read[:, None] + jnp.arange(width))
  tokens = jnp.take_along_axis(rows.tokens, positions, axis=1, mode="clip")
  vectors, (at, window) = (
    rows.vectors,
    in_sequence(jnp.asarray(rows.tokens), transformer.config, positions),
  )
  if loop.is_guided:  # Each row is followed by its twin with no text, so that they share a device.
    wordless = jnp.where(candidates[TEXT, tokens] & (tokens != loop.stop), loop.pad, tokens)
    tokens = jnp.stack([tokens, wordless], axis=1).reshape(-1, width)
    shared = positions, vectors, at, window
    positions, vectors, at, window = jax.tree.map(lambda x: jnp.repeat(x, 2, axis=0), shared)
  attend = CachedAttention(loop.profile.cache, cache, positions, window)
  hidden = transformer.hidden(tokens, at, attend, scan=False, vectors=vectors)
  if rows.hidden is not None:  # A row is active until the pass that reads its last token.
    last = jnp.clip(rows.settled - 1 - rows.read, 0, width - 1)
    found = hidden[:: 1 + loop.is_guided][jnp.arange(len(last)), last].astype(jnp.float32)
    rows = rows._replace(hidden=jnp.where(rows.is_active[:, None], found, rows.hidden))
  decide = functools.partial(_decide, loop, transformer, tables, rows)
  is_narrow = loop.drafts and len(rows.read) * width <= _FEW_TOKENS  # A loop would cost more.
  if loop.is_tiny or width == 1 or is_narrow:
    choices = decide(hidden, jnp.arange(width)[None])
  else:
    choices = _where_needed(loop, decide, rows, hidden)
  return attend.cache, advance(rows, *choices, loop.stop, loop.drafts)


def _decide(
  loop: Loop,
  transformer: Transformer,
  tables: _Tables,
  rows: Rows,
  hidden: Float[Array, "sequences T D"],
  offsets: Int[Array, "#B T"],
) -> _Choices:
  """Chooses the tokens that follow those at `offsets` in the pass, whose states are `hidden`."""
  candidates, kinds, guidance = tables
  places = jnp.clip(offsets + 1 + (rows.read + rows.place_offset)[:, None], 0, len(kinds) - 1)
  logits = transformer.logits(hidden)
  if loop.is_guided:
    conditional, unconditional = logits.reshape(-1, 2, *logits.shape[1:]).swapaxes(0, 1)
    scale = guidance * (kinds[places] == CODE)[..., None]
    logits = conditional + scale * (conditional - unconditional)
  logits = loop.profile.materialize(jnp.where(candidates[kinds[places]], logits, -jnp.inf))
  chosen = choose(logits, jnp.asarray(rows.keys), places, loop.temperature, loop.top_p)
  plain = tempered = log_probs_of(chosen, logits)
  if loop.temperature not in (0, 1):
    tempered = log_probs_of(chosen, logits / loop.temperature)
  return chosen, jnp.stack([plain, tempered])


def _where_needed(
  loop: Loop,
  decide: Callable[[Array, Array], _Choices],
  rows: Rows,
  hidden: Float[Array, "sequences T D"],
) -> _Choices:
  """Decides from each row's last settled token on, a chunk at a time. A prefill needs no logits."""
  count, width = len(rows.read), hidden.shape[1]
  first = rows.settled - 1 - rows.read
  most = jnp.minimum(width - first, rows.limit - rows.settled if loop.drafts else 1)
  needed = jnp.max(most * rows.is_active)
  size = min(width, max(1, _CHOSEN_TOKENS // count)) if loop.drafts else 1

  def add_chunk(number: Array, found: _Choices) -> _Choices:
    offsets = first[:, None] + number * size + jnp.arange(size)
    at = jnp.repeat(offsets, len(hidden) // count, axis=0)[..., None]
    chosen, log_probs = decide(jnp.take_along_axis(hidden, at, axis=1, mode="clip"), offsets)
    each = jnp.arange(count)[:, None]
    return (
      found[0].at[each, offsets].set(chosen, mode="drop"),
      found[1].at[:, each, offsets].set(log_probs, mode="drop"),
    )

  nothing = jnp.zeros((count, width), jnp.int32), jnp.zeros((2, count, width), jnp.float32)
  return jax.lax.fori_loop(0, -(-needed // size), add_chunk, nothing)
