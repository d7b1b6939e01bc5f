"""Continuous batching: each row serves one rollout, and goes to the next when that one is done."""

import collections
import dataclasses
import zlib
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from mvot_jax.io import hosts
from mvot_jax.model import sharding
from mvot_jax.sampling import decode_loop, kv_cache
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.decode_loop import ShardedWeights
from mvot_jax.sampling.speculative import FIRST_HITS, idle_state, pack_state, unpack_state
from mvot_jax.sequences.processor import shared_prefix_length
from mvot_jax.tokenizers.vocabulary import Grammar

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
  """A client's request that the sampler continue a context."""

  context: Sequence[int]
  grammar_states: range  # The indices into `Grammar.kinds` that the reply runs through.
  draft: Sequence[int] = ()  # A guess at the reply. It changes the time taken and nothing else.
  canvas: Sequence[int] = ()  # What the model reads in place of the reply's first tokens.
  sample: int = 0  # Requests that differ only in this get independent replies.
  # The vectors of the context's latent ids. If they are set, the reply has `hidden`.
  vectors: Sequence[np.ndarray] | None = None


class Reply(NamedTuple):
  """The continuation that the sampler wrote for a request."""

  tokens: list[int]
  has_stopped: bool  # False if it ran out of grammar states, or the model out of positions.
  passes: int
  log_probability: float = 0.0
  token_log_probs: Sequence[float] = ()  # At the sampling temperature, with the stop token's.
  hidden: np.ndarray | None = None  # The last layer's state before the last token.


Client = Generator[Request, Reply, _Result]  # A rollout, as the sampler sees it.


def cache_length(slots: int) -> int:
  """Rounds a number of slots up to one of few cache lengths, since each compiles once."""
  return slots + -slots % max(kv_cache.LENGTH_STEP, 2 ** slots.bit_length() // 16)


class Sampler:
  """A decoder of `count` sequences at once, which reuses each row's cached prefix.

  A client's successive contexts share their trunk, so only the tokens after it are prefilled again.
  """

  def __init__(
    self, model: ShardedWeights, grammar: Grammar, config: DecodeConfig, count: int, slots: int
  ):
    """Makes a sampler for sequences of about `slots` tokens. Longer ones cause a recompilation."""
    self._model, self._config = model, config
    self._stop = grammar.stop
    tables = grammar.candidates, grammar.kinds, np.array(config.guidance, np.float32)
    self._tables = [sharding.put(table, model.mesh) for table in tables]
    self._sequences = count * config.sequences()
    loop = decode_loop.make_loop(model, grammar, config, self._sequences)
    self._loop = decode_loop.jit_loop(loop)
    self._state = idle_state(count, 0)
    self._cache: kv_cache.Cache = []
    self._requests: dict[int, Request] = {}  # The request that each row is working on.
    self._running: jax.Array | None = None
    self._reserve(slots)

  def run(
    self, clients: Iterable[Client[_Result]], prompts: Sequence[int] | None = None
  ) -> Iterator[tuple[int, _Result]]:
    """Answers every client's requests, and yields each client's index and result when it ends.

    Clients with the same number in `prompts` have the same prompt. One row serves them in turn, so
    that their prompt is prefilled only once, unless other rows would be idle.
    """
    return take_turns([self], clients, prompts)

  def serve(self, queue: "ClientQueue[_Result]") -> list[tuple[int, _Result]]:
    """Advances decoding by one round, and returns the index and result of each finished client.

    It waits for the running passes, gives each idle row its next request, and starts more passes.
    """
    if self._running is not None:
      self._state = unpack_state(hosts.gather(self._running).copy(), self._state.vectors)
    finished = []
    for row in np.flatnonzero(~self._state.is_active).tolist():
      while not self._state.is_active[row]:
        number = queue.assign_client((self, row))
        if number is None:
          break
        answered = self._requests.pop(row, None)
        reply: Any = None if answered is None else self._make_reply(row, answered)
        try:
          self._requests[row] = queue.clients[number].send(reply)
          self._start_request(row, self._requests[row])
        except StopIteration as ended:
          finished.append((queue.finish((self, row)), ended.value))
    self._running = self._launch() if self._requests else None
    return finished

  def _start_request(self, row: int, request: Request) -> None:
    """Loads a request into a row, and keeps the cached prefix that the new context shares."""
    start = len(request.context)
    limit = min(start + len(request.grammar_states), self._model.config.max_position_embeddings)
    self._state.passes[row] = self._state.log_probability[row] = 0
    if start >= limit:
      self._state.committed[row] = self._state.cached[row] = 0
      return
    self._reserve(limit)
    if request.vectors is not None:
      self._set_vectors(row, request.vectors)
    state = self._state
    draft = request.draft if self._config.decoding == "draft" else ()
    ahead = [*request.canvas, *draft[len(request.canvas) :]]
    tokens = np.array([*request.context, *ahead][:limit], np.int32)
    reusable = min(state.cached[row], start - 1)
    state.cached[row] = shared_prefix_length(state.tokens[row, :reusable].tolist(), request.context)
    state.tokens[row, : len(tokens)] = tokens
    state.first_draft[row] = state.tokens[row]
    state.committed[row], state.draft_end[row], state.limit[row] = start, len(tokens), limit
    state.canvas_end[row] = min(start + len(request.canvas), limit)
    state.grammar_offset[row] = request.grammar_states.start - start
    state.is_active[row] = True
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
    has_stopped = tokens[-1:] == [self._stop]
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


def take_turns(
  samplers: Sequence[Sampler],
  clients: Iterable[Client[_Result]],
  prompts: Sequence[int] | None = None,
) -> Iterator[tuple[int, _Result]]:
  """Answers clients as `Sampler.run` does, serving one sampler while another's passes run."""
  queue = ClientQueue(clients, prompts)
  while queue.unfinished:
    for sampler in samplers:
      yield from sampler.serve(queue)  # The caller scores these while the devices work.


class ClientQueue(Generic[_Result]):
  """The clients that wait for a row, in one queue (a "line") for each prompt."""

  def __init__(self, clients: Iterable[Client[_Result]] = (), prompts: Sequence[int] | None = None):
    self.clients = list(clients)
    self.unfinished = len(self.clients)
    by_prompt: dict[int, list[int]] = {}
    for number in range(len(self.clients)):
      by_prompt.setdefault(prompts[number] if prompts else number, []).append(number)
    self._unstarted = collections.deque(by_prompt.values())
    self._lines: dict[Hashable, list[int]] = {}  # The line that each row takes clients from.
    self._serving: dict[Hashable, int] = {}

  def add(self, client: Client[_Result]) -> None:
    """Adds a client, in a line of its own. It may come while the others are being served."""
    self._unstarted.append([len(self.clients)])
    self.clients.append(client)
    self.unfinished += 1

  def assign_client(self, row: Hashable) -> int | None:
    """Returns the number of a row's client, or None if there is none left for it.

    A free row takes the next client of its own prompt, of a new prompt, or of the longest line.
    """
    if row not in self._serving:
      line = self._lines.get(row)
      if not line and self._unstarted:
        line = self._unstarted.popleft()
      line = line or max(self._lines.values(), key=len, default=[])
      if not line:
        return None
      self._lines[row] = line
      self._serving[row] = line.pop(0)
    return self._serving[row]

  def finish(self, row: Hashable) -> int:
    """Frees a row, and returns the number of the client that it served."""
    self.unfinished -= 1
    return self._serving.pop(row)
