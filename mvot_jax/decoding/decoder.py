"""Greedy decoding of a batch, from a KV cache that keeps whatever prefix is still valid."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Int

from mvot_jax import hosts
from mvot_jax.data.codec import shared_prefix
from mvot_jax.model import sharding
from mvot_jax.model.attention import Cache, CachedAttention
from mvot_jax.model.transformer import Transformer

_CACHE_BLOCK = 96  # The cache grows by this many slots, and each new length compiles once.


class Decoder:
  """Continues the contexts of `rows` sequences, call after call.

  Each context shares its trunk with the one before, so only what follows the trunk is read again.
  """

  def __init__(
    self, transformer: Transformer, mesh: jax.sharding.Mesh, rows: int, chunk: int, stop: int
  ):
    """`chunk` tokens of context are read in one pass, and the token `stop` ends a continuation."""
    self._graph, params = nnx.split(transformer)
    self._params, self._mesh = sharding.place(params, mesh), mesh
    self._rows, self._chunk, self._stop = rows, chunk, stop
    config, dtype = transformer.config, transformer.embed_tokens.embedding.dtype
    empty = np.zeros((rows, config.num_key_value_heads, 1, config.head_dim), dtype)
    self._cache: Cache = [(empty, empty)] * config.num_hidden_layers  # type: ignore[list-item]
    self._cached: list[Sequence[int]] = [()] * rows
    self.passes = np.zeros(rows, int)

  def continue_(
    self, contexts: Mapping[int, Sequence[int]], allowed: Bool[np.ndarray, "N V"]
  ) -> dict[int, list[int] | None]:
    """Returns up to N - 1 new tokens for each given row, or None if it had not stopped by then.

    Row i of `allowed` lists the candidates for the i-th new token.
    """
    self._reserve(max(map(len, contexts.values())) + len(allowed))
    last, positions = np.zeros((2, self._rows), np.int32)
    for row, context in contexts.items():
      last[row], positions[row] = context[-1], len(context) - 1
    idle = np.array([row not in contexts for row in range(self._rows)])
    with jax.set_mesh(self._mesh):
      self._read({row: context[:-1] for row, context in contexts.items()})
      self._cache, written = _write(
        self._graph, self._params, self._cache, last, positions, idle, allowed, self._stop
      )
    results: dict[int, list[int] | None] = {}
    for row, tokens in enumerate(hosts.gather(written).tolist()):
      if row in contexts:
        count = tokens.index(self._stop) if self._stop in tokens else None
        results[row] = None if count is None else tokens[:count]
        self.passes[row] += len(tokens) if count is None else count + 1
    return results

  def _read(self, contexts: Mapping[int, Sequence[int]]) -> None:
    """Puts `contexts` in the cache. Other rows' slots are overwritten, so they forget theirs."""
    starts = np.zeros(self._rows, np.int32)
    for row, context in contexts.items():
      starts[row] = shared_prefix(self._cached[row], context)
    while unread := {r: c[starts[r] :] for r, c in contexts.items() if starts[r] < len(c)}:
      tokens = np.zeros((self._rows, self._chunk), np.int32)
      for row, rest in unread.items():
        tokens[row, : len(rest)] = rest[: self._chunk]
        self.passes[row] += 1
      self._cache = _prefill(self._graph, self._params, self._cache, tokens, starts)
      starts = starts + self._chunk
    self._cached = [contexts.get(row, ()) for row in range(self._rows)]

  def _reserve(self, slots: int) -> None:
    missing = -(-slots // _CACHE_BLOCK) * _CACHE_BLOCK - self._cache[0][0].shape[2]
    if missing > 0:
      with jax.set_mesh(self._mesh):
        self._cache = _grown(self._cache, missing)


@functools.partial(jax.jit, static_argnums=1)
def _grown(cache: Cache, slots: int) -> Cache:
  def grow(part: Array) -> Array:
    return sharding.constrain(jnp.pad(part, [(0, 0), (0, 0), (0, slots), (0, 0)]), "batch", "heads")

  return jax.tree.map(grow, cache)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _prefill(
  graph: nnx.GraphDef[Transformer],
  params: nnx.State,
  cache: Cache,
  tokens: Int[Array, "B T"],
  starts: Int[Array, " B"],
) -> Cache:
  positions = starts[:, None] + jnp.arange(tokens.shape[1])
  attend = CachedAttention(cache, positions)
  nnx.merge(graph, params).hidden(tokens, positions, attend)
  return attend.cache


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _write(
  graph: nnx.GraphDef[Transformer],
  params: nnx.State,
  cache: Cache,
  last: Int[Array, " B"],
  positions: Int[Array, " B"],
  idle: Bool[Array, " B"],
  allowed: Bool[Array, "N V"],
  stop: int,
) -> tuple[Cache, Int[Array, "B N"]]:
  """Writes one token a pass until every row has stopped, or N tokens."""
  Carry = tuple[Array, Cache, Array, Array, Array]

  def unfinished(carry: Carry) -> Array:
    index, *_, stopped = carry
    return (index < len(allowed)) & ~jnp.all(stopped)

  def one_pass(carry: Carry) -> Carry:
    index, cache, token, written, stopped = carry
    transformer, at = nnx.merge(graph, params), (positions + index)[:, None]
    attend = CachedAttention(cache, at)
    logits = transformer.logits(transformer.hidden(token[:, None], at, attend))[:, 0]
    token = jnp.argmax(jnp.where(allowed[index], logits, -jnp.inf), axis=-1)
    return (
      index + 1,
      attend.cache,
      token,
      written.at[:, index].set(token),
      stopped | (token == stop),
    )

  written = jnp.full((len(last), len(allowed)), -1)
  _, cache, _, written, _ = jax.lax.while_loop(
    unfinished, one_pass, (jnp.int32(0), cache, last, written, idle)
  )
  return cache, written
