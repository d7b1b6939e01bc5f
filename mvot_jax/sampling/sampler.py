"""Continuous batching: each row serves one rollout, and goes to the next when that one is done.

A row keeps what it has read. A request goes on from the longest prefix that any row has, which is
copied if it lies in another. A prefix that several requests need is read by one, while the others
wait. Copying shares the work and not the memory, and it stays within a shard of the batch.
"""

import dataclasses
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Int

from mvot_jax.io import hosts
from mvot_jax.model import sharding
from mvot_jax.sampling import decode_loop, kv_cache
from mvot_jax.sampling.clients import Client, ClientQueue, Reply, Request
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.decode_loop import ShardedWeights
from mvot_jax.sampling.speculative import FIRST_HITS, Values, idle_state, pack_state, unpack_state
from mvot_jax.sequences.processor import shared_prefix_length
from mvot_jax.tokenizers.vocabulary import Grammar

_Result = TypeVar("_Result")
_LEAST_SHARED = 32  # Fewer tokens are read again sooner than they are copied or waited for.


@dataclasses.dataclass
class CacheStats:
  """Counts of the tokens in the contexts that were sampled from.

  Attributes:
    read: Those that the transformer had to read.
    reused: Those that were in the KV cache already.
  """

  read: int = 0
  reused: int = 0


def cache_length(slots: int) -> int:
  """Rounds a number of slots up to one of few cache lengths, since each compiles once."""
  return slots + -slots % max(kv_cache.LENGTH_STEP, 2 ** slots.bit_length() // 16)


class Sampler:
  """A decoder of `count` sequences at once, which keeps its cache from one run to the next."""

  def __init__(
    self,
    model: ShardedWeights,
    grammar: Grammar,
    config: DecodeConfig,
    count: int,
    slots: int,
    stats: CacheStats | None = None,
  ):
    """Makes a sampler for sequences of about `slots` tokens. Longer ones cause a recompilation."""
    assert count % sharding.batch_shards(model.mesh) == 0, "each shard must have as many rows"
    self._model, self._grammar, self._stats = model, grammar, stats or CacheStats()
    tables = grammar.candidates, grammar.kinds, np.array(config.guidance, np.float32)
    self._tables = [sharding.put(table, model.mesh) for table in tables]
    self._sequences = count * config.sequences()
    self._config, self._loop = config, self._jit_loop(config)
    self._state = idle_state(count, 0)
    self._cache: kv_cache.Cache = []
    self._shards = np.arange(count) * sharding.batch_shards(model.mesh) // count  # Of each row.
    self._clients: dict[int, int] = {}  # The number of the client that each row serves.
    self._requests: dict[int, Request] = {}  # The request that each row is working on.
    # The rows whose request has not begun. Such a row is active only to read a shared prefix.
    self._waiting: set[int] = set()
    self._running: jax.Array | None = None
    self._reserve(slots)

  def configure(self, config: DecodeConfig) -> None:
    """Sets how the next run samples. Its guidance must be the same as before."""
    if config != self._config:
      self._config, self._loop = config, self._jit_loop(config)

  def run(self, clients: Iterable[Client[_Result]]) -> Iterator[tuple[int, _Result]]:
    """Answers every client's requests, and yields each client's index and result when it ends."""
    return take_turns([self], clients)

  def serve(self, queue: ClientQueue[_Result]) -> list[tuple[int, _Result]]:
    """Advances decoding by one round, and returns the index and result of each finished client.

    It waits for the running passes, gives each idle row its next request, and starts more passes.
    """
    if self._running is not None:
      self._state = unpack_state(hosts.gather(self._running).copy(), self._state.vectors)
    while True:
      for row in self._answered_rows():
        reply = self._make_reply(row, self._requests.pop(row))
        number = self._clients.pop(row)
        if request := queue.next_request(number, reply):
          self._assign(row, number, request)
      self._admit(queue)
      for row in sorted(self._waiting):
        if not self._state.is_active[row]:
          self._start_or_wait(row)
      if not self._answered_rows():  # A request that leaves no room is answered with no pass.
        break
    self._running = self._launch() if self._requests else None
    return queue.take_finished()

  def _jit_loop(self, config: DecodeConfig) -> jax.stages.Wrapped:
    loop = decode_loop.make_loop(self._model, self._grammar, config, self._sequences)
    return decode_loop.jit_loop(loop)

  def _answered_rows(self) -> list[int]:
    begun = sorted(self._requests.keys() - self._waiting)
    return [row for row in begun if not self._state.is_active[row]]

  def _assign(self, row: int, number: int, request: Request) -> None:
    self._clients[row], self._requests[row] = number, request
    self._waiting.add(row)
    self._state.passes[row] = 0

  def _admit(self, queue: ClientQueue[_Result]) -> None:
    """Gives the free rows to new clients, each to the one that shares the most with it."""
    free = [row for row in range(len(self._shards)) if row not in self._requests]
    new = list[tuple[int, Request]]()
    while queue.unstarted and len(new) < len(free):
      number = queue.unstarted.popleft()
      if request := queue.next_request(number):
        new.append((number, request))
    shared = np.array([self._cached_prefixes(request)[free] for _, request in new])
    for _ in new:
      index, place = np.unravel_index(shared.argmax(), shared.shape)
      self._assign(free[place], *new[index])
      shared[index] = shared[:, place] = -1

  def _cached_prefixes(self, request: Request) -> Int[np.ndarray, " B"]:
    """Returns how many tokens of a context each row has cached. The last never counts."""
    shared = _shared_lengths(self._state.tokens, request.context_array[:-1])
    return np.minimum(shared, self._state.cached)

  def _start_or_wait(self, row: int) -> None:
    """Begins a row's request, unless a prefix that it shares with other rows must be read first."""
    request = self._requests[row]
    start = len(request.context)
    limit = min(start + len(request.grammar_states), self._model.config.max_position_embeddings)
    if start >= limit:
      self._state.committed[row] = self._state.cached[row] = self._state.log_probability[row] = 0
      self._waiting.remove(row)
      return
    self._reserve(limit)
    if request.vectors is not None:
      self._set_vectors(row, request.vectors)
    state = self._state
    reusable = state.tokens[row, : state.cached[row]]
    state.cached[row] = _shared_lengths(reusable, request.context_array[:-1])
    # A latent id stands for another vector in each row.
    if request.vectors is None and start - state.cached[row] > _LEAST_SHARED:
      self._copy_longest_prefix(row)
      shared = self._prefixes_shared_with_waiting(row)
      if any(state.is_active[other] for other in shared):
        return
      if shared:
        prefix = request.context[: max(shared.values())]
        self._load(row, Request(context=prefix, grammar_states=range(1)), len(prefix) + 1)
        return
    self._stats.reused += int(state.cached[row])
    self._waiting.remove(row)
    self._load(row, request, limit)

  def _copy_longest_prefix(self, row: int) -> None:
    """Copies another row's cache to this one, if that has much more of this row's context."""
    state = self._state
    lengths = self._cached_prefixes(self._requests[row]) * (self._shards == self._shards[row])
    source = int(lengths.argmax())
    if lengths[source] - state.cached[row] >= _LEAST_SHARED:
      slots = range(state.cached[row], lengths[source])
      self._cache = self._model.cache_spec.copy_row(self._cache, len(lengths), source, row, slots)
      state.tokens[row], state.cached[row] = state.tokens[source], lengths[source]

  def _prefixes_shared_with_waiting(self, row: int) -> dict[int, int]:
    """Returns by row the length of each long, uncached prefix that this row could share with it."""
    state, context, found = self._state, self._requests[row].context_array[:-1], {}
    for other in self._waiting - {row}:
      request = self._requests[other]
      if request.vectors is not None or self._shards[other] != self._shards[row]:
        continue
      offered = state.limit[other] - 1 if state.is_active[other] else len(request.context) - 1
      length = min(_shared_lengths(request.context_array, context), offered)
      if length - state.cached[row] >= _LEAST_SHARED:
        found[other] = int(length)
    return found

  def _load(self, row: int, request: Request, limit: int) -> None:
    """Makes a row active on a request, whose first `cached` tokens it holds already."""
    state, start = self._state, len(request.context)
    draft = request.draft if self._config.decoding == "draft" else ()
    ahead = request.forced or [*request.canvas, *draft[len(request.canvas) :]]
    tokens = np.concatenate([request.context_array, np.array(ahead, np.int32)])[:limit]
    self._stats.read += start - int(state.cached[row])
    state.tokens[row, : len(tokens)] = tokens
    state.first_draft[row] = state.tokens[row]
    state.committed[row], state.draft_end[row], state.limit[row] = start, len(tokens), limit
    state.canvas_end[row] = min(start + len(request.canvas), limit)
    state.forced_end[row] = min(start + len(request.forced), limit)
    state.grammar_offset[row] = request.grammar_states.start - start
    state.is_active[row], state.log_probability[row] = True, 0
    state.hits[row], state.misses[row] = FIRST_HITS, 1
    if self._config.temperature:
      # The key comes from the context, so that the batch and the row do not matter.
      entropy = [self._config.seed, zlib.crc32(tokens[:start].data)]
      sample = self._config.sample + request.sample
      seeds = np.random.SeedSequence(entropy, spawn_key=[sample] if sample else [])
      state.keys[row] = seeds.generate_state(2)

  def _make_reply(self, row: int, request: Request) -> Reply:
    state = self._state
    span = row, slice(len(request.context), state.committed[row])
    tokens = state.tokens[span].tolist()
    tokens[: len(request.canvas)] = state.first_draft[span][: len(request.canvas)].tolist()
    has_stopped = tokens[-1:] == [self._grammar.stop]
    return Reply(
      tokens=tokens[:-1] if has_stopped else tokens,
      has_stopped=has_stopped,
      passes=int(state.passes[row]),
      log_probability=float(state.log_probability[row]),
      token_log_probs=state.token_log_probs[span].tolist(),
      hidden=None if state.hidden is None else np.array(state.hidden[row]),
    )

  def _set_vectors(self, row: int, vectors: Sequence[np.ndarray]) -> None:
    """Stores a row's latent vectors, and ends its cache at the first id whose vector changed."""
    state, width = self._state, self._model.config.hidden_size
    for vector in vectors:
      if len(vector) != width:
        raise ValueError(f"latent vectors must be {width} wide, as the model is; got {len(vector)}")
    if state.vectors is None:
      hidden = np.zeros((len(state.cached), width), np.float32)
      state = state._replace(vectors=hidden[:, None][:, :0], hidden=hidden)
    assert state.vectors is not None
    missing = cache_length(len(vectors) + 1) - state.vectors.shape[1]
    if missing > 0:
      state = state._replace(vectors=np.pad(state.vectors, [(0, 0), (0, missing), (0, 0)]))
    table = np.asarray(state.vectors)[row]
    same = shared_prefix_length(
      table[: len(vectors)].tolist(), [vector.tolist() for vector in vectors]
    )
    is_stale = state.tokens[row, : state.cached[row]] >= self._model.config.vocab_size + same
    state.cached[row] = np.argmax(np.append(is_stale, True))
    if vectors:
      table[: len(vectors)] = vectors
    self._state = state

  def _launch(self) -> jax.Array:
    """Starts passes that go on until some rows finish, and does not wait for them."""
    state = pack_state(self._state), self._state.vectors
    with jax.set_mesh(self._model.mesh):
      self._cache, running = self._loop(self._model.weights, self._tables, self._cache, *state)
    return jax.copy_to_host_async(running)

  def _reserve(self, slots: int) -> None:
    """Replaces the cache with a larger, empty one if it has fewer than `slots` slots."""
    state = self._state
    slots = min(slots, self._model.config.max_position_embeddings)
    if slots <= state.tokens.shape[1]:
      return
    slots = cache_length(slots)
    more = [(0, 0), (0, slots - state.tokens.shape[1])]
    self._state = state._replace(
      tokens=np.pad(state.tokens, more),
      first_draft=np.pad(state.first_draft, more),
      token_log_probs=np.pad(state.token_log_probs, more),
      cached=np.zeros_like(state.cached),
    )
    self._cache = []  # The old cache is freed first, since both might not fit in memory.
    self._cache = self._model.cache_spec.allocate(self._sequences, slots)


def _shared_lengths(
  rows: Int[Values, "*B S"], context: Int[np.ndarray, " N"]
) -> Int[np.ndarray, "*B"]:
  """Returns how many tokens each row has in common with a context, at their start."""
  length = min(rows.shape[-1], len(context))
  differs = np.ones((*rows.shape[:-1], length + 1), bool)
  differs[..., :length] = rows[..., :length] != context[:length]
  return differs.argmax(axis=-1)


def take_turns(
  samplers: Sequence[Sampler], clients: Iterable[Client[_Result]]
) -> Iterator[tuple[int, _Result]]:
  """Answers clients as `Sampler.run` does, serving one sampler while another's passes run."""
  queue = ClientQueue(clients)
  while queue.unfinished:
    for sampler in samplers:
      yield from sampler.serve(queue)  # The caller scores these while the devices work.
