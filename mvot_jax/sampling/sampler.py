"""Continuous batching: each row serves one rollout, and goes to the next when that one is done."""

import dataclasses
import zlib
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from mvot_jax import hosts
from mvot_jax.model import sharding
from mvot_jax.sampling import decode_loop, kv_cache
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.decode_loop import ShardedWeights
from mvot_jax.sampling.speculative import FIRST_HITS, idle_rows, packed, unpacked
from mvot_jax.sequences.processor import shared_prefix
from mvot_jax.tokenizers.grammar import Grammar

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
  context: Sequence[int]
  places: range  # In the grammar.
  draft: Sequence[int] = ()  # A guess at the reply. It changes the time taken and nothing else.
  sample: int = 0  # Requests that differ only in this get independent replies.
  vectors: Sequence[np.ndarray] | None = None  # For latent ids. If set, the reply has `hidden`.


class Reply(NamedTuple):
  tokens: list[int]
  has_stopped: bool  # False if it ran out of places, or the model out of positions.
  passes: int
  log_probability: float = 0.0
  token_log_probs: Sequence[float] = ()  # At the sampling temperature, the stop's included.
  hidden: np.ndarray | None = None  # The last layer's state before the last token.


Client = Generator[Request, Reply, _Result]  # A rollout, as the sampler sees it.


def cache_length(slots: int) -> int:
  """Rounds up to one of few lengths, since each compiles once."""
  return slots + -slots % max(128, 2 ** slots.bit_length() // 16)


class Sampler:
  """Continues `count` sequences at once, from a KV cache that keeps the prefix which still holds.

  A client's contexts share their trunk, so only what follows the trunk is ever read again.
  """

  def __init__(
    self, model: ShardedWeights, grammar: Grammar, config: DecodeConfig, count: int, slots: int
  ):
    """`slots` is a guess at the longest sequence. A longer one costs a new compilation."""
    self._model, self._config, mesh = model, config, model.mesh
    self._stop, self._drafts = grammar.stop, config.decoding == "draft"
    tables = grammar.candidates, grammar.kinds, np.array(config.guidance, np.float32)
    self._tables = [sharding.put(table, mesh) for table in tables]
    self._sequences = count * config.sequences()
    loop = decode_loop.loop_for(model, grammar, config, self._sequences)
    self._loop, self._rows = decode_loop.compiled(loop), idle_rows(count, 0)
    self._cache: kv_cache.Cache = []
    self._asked = dict[int, Request]()  # By row.
    self._running: jax.Array | None = None
    self._reserve(slots)

  def run(
    self, clients: Iterable[Client[_Result]], prompts: Sequence[int] | None = None
  ) -> Iterator[tuple[int, _Result]]:
    """Answers every client's requests. Yields its number and its result when it has finished.

    Clients with the same number in `prompts` start alike. One row serves them in turn, and so
    reads their prompt once, unless other rows would be idle.
    """
    return take_turns([self], clients, prompts)

  def serve(self, queue: "_Queue[_Result]") -> list[tuple[int, _Result]]:
    """Waits for the running passes, gives each idle row its next request, and starts more."""
    if self._running is not None:
      self._rows = unpacked(hosts.gather(self._running).copy(), self._rows.vectors)
    finished = []
    for row in np.flatnonzero(~self._rows.is_active).tolist():
      while not self._rows.is_active[row] and (number := queue.client_of((self, row))) is not None:
        asked = self._asked.pop(row, None)
        try:
          reply: Any = asked and self._reply(row, asked)
          self._asked[row] = queue.clients[number].send(reply)
          self._start(row, self._asked[row])
        except StopIteration as ended:
          finished.append((queue.finish((self, row)), ended.value))
    self._running = self._launch() if self._asked else None
    return finished

  def _start(self, row: int, request: Request) -> None:
    start = len(request.context)
    limit = min(start + len(request.places), self._model.config.max_position_embeddings)
    self._rows.passes[row] = self._rows.log_probability[row] = 0
    if start >= limit:
      self._rows.settled[row] = self._rows.read[row] = 0
      return
    self._reserve(limit)
    if request.vectors is not None:
      self._set_vectors(row, request.vectors)
    rows, draft = self._rows, request.draft if self._drafts else ()
    tokens = np.array([*request.context, *draft][:limit], np.int32)
    kept = min(rows.read[row], start - 1)
    rows.read[row] = shared_prefix(rows.tokens[row, :kept].tolist(), request.context)
    rows.tokens[row, : len(tokens)] = tokens
    rows.first_draft[row] = rows.tokens[row]
    rows.settled[row], rows.drafted[row], rows.limit[row] = start, len(tokens), limit
    rows.place_offset[row] = request.places.start - start
    rows.is_active[row], rows.hits[row], rows.misses[row] = True, FIRST_HITS, 1
    if self._config.temperature:  # From the context, so that the batch and the row do not matter.
      entropy = [self._config.seed, zlib.crc32(tokens[:start].data)]
      branch = [sample] if (sample := self._config.sample + request.sample) else []
      rows.keys[row] = np.random.SeedSequence(entropy, spawn_key=branch).generate_state(2)

  def _reply(self, row: int, request: Request) -> Reply:
    rows = self._rows
    span = row, slice(len(request.context), rows.settled[row])
    tokens, hidden = (
      rows.tokens[span].tolist(),
      None if rows.hidden is None else np.array(rows.hidden[row]),
    )
    has_stopped = tokens[-1:] == [self._stop]
    written = tokens[:-1] if has_stopped else tokens
    scores = float(rows.log_probability[row]), rows.token_log_probs[span].tolist()
    return Reply(written, has_stopped, int(rows.passes[row]), *scores, hidden)

  def _set_vectors(self, row: int, vectors: Sequence[np.ndarray]) -> None:
    """The same id may have stood for another vector, so the cache ends where one has changed."""
    rows, sizes = self._rows, self._model.config
    if odd := [len(vector) for vector in vectors if len(vector) != sizes.hidden_size]:
      raise ValueError(
        f"latent vectors must be {sizes.hidden_size} wide, as the model is; got {odd[0]}"
      )
    if rows.vectors is None:
      hidden = np.zeros((len(rows.read), sizes.hidden_size), np.float32)
      rows = rows._replace(vectors=hidden[:, None][:, :0], hidden=hidden)
    assert rows.vectors is not None
    if (missing := cache_length(len(vectors) + 1) - rows.vectors.shape[1]) > 0:
      rows = rows._replace(vectors=np.pad(rows.vectors, [(0, 0), (0, missing), (0, 0)]))
    table = np.asarray(rows.vectors)[row]
    same = shared_prefix(table[: len(vectors)].tolist(), [vector.tolist() for vector in vectors])
    is_stale = rows.tokens[row, : rows.read[row]] >= sizes.vocab_size + same
    rows.read[row] = np.argmax(np.append(is_stale, True))
    table[: len(vectors)], self._rows = vectors or 0, rows

  def _launch(self) -> jax.Array:
    """Starts passes that go on until some rows finish, and does not wait for them."""
    weights, rows = self._model.weights, (packed(self._rows), self._rows.vectors)
    with jax.set_mesh(self._model.mesh):
      self._cache, running = self._loop(weights, self._tables, self._cache, *rows)
    return jax.copy_to_host_async(running)

  def _reserve(self, slots: int) -> None:
    """Makes a larger, empty cache if needed."""
    rows, config = self._rows, self._model.config
    slots = min(slots, config.max_position_embeddings)
    if slots <= rows.tokens.shape[1]:
      return
    slots = cache_length(slots)
    more = [(0, 0), (0, slots - rows.tokens.shape[1])]
    self._rows = rows._replace(
      tokens=np.pad(rows.tokens, more),
      first_draft=np.pad(rows.first_draft, more),
      token_log_probs=np.pad(rows.token_log_probs, more),
      read=np.zeros_like(rows.read),
    )
    self._cache = []  # The old one goes first: both might not fit.
    self._cache = self._model.cache_spec.allocate(self._sequences, slots)


def take_turns(
  samplers: Sequence[Sampler],
  clients: Iterable[Client[_Result]],
  prompts: Sequence[int] | None = None,
) -> Iterator[tuple[int, _Result]]:
  """As `Sampler.run`. The host attends to one sampler's clients while another's passes run."""
  queue = _Queue(clients, prompts)
  while queue.unfinished:
    for sampler in samplers:
      yield from sampler.serve(queue)  # The caller scores these while the devices work.


class _Queue(Generic[_Result]):
  """Hands clients out to rows."""

  def __init__(self, clients: Iterable[Client[_Result]], prompts: Sequence[int] | None):
    self.clients, alike = list(clients), dict[int, list[int]]()
    self.unfinished = len(self.clients)
    for number in range(len(self.clients)):
      alike.setdefault(prompts[number] if prompts else number, []).append(number)
    self._unstarted = iter(alike.values())
    self._lines, self._served = dict[Hashable, list[int]](), dict[Hashable, int]()

  def client_of(self, row: Hashable) -> int | None:
    """A row with none takes the next of its prompt, of a new prompt, or of the longest line."""
    if row not in self._served:
      lines = self._lines
      line = lines.get(row) or next(self._unstarted, []) or max(lines.values(), key=len)
      if not line:
        return None
      lines[row], self._served[row] = line, line.pop(0)
    return self._served[row]

  def finish(self, row: Hashable) -> int:
    self.unfinished -= 1
    return self._served.pop(row)
