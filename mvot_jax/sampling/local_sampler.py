"""Greedy decoding for a model with a `LocalConfig`, at a cost that follows what changes.

A cell is computed again only if its neighbourhood differs from the last time that the trace drew a
frame after the same words. That is exact, since a new code depends on nothing else.
"""

import collections
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Float, Int

from mvot_jax.io import hosts
from mvot_jax.model.canvas_config import LocalConfig
from mvot_jax.sampling import local_passes, rounds
from mvot_jax.sampling.choice import FREE
from mvot_jax.sampling.clients import Client, Reply, Request
from mvot_jax.sampling.decode_loop import ShardedWeights
from mvot_jax.sampling.local_passes import NO_CODE
from mvot_jax.sequences.batch import double_until
from mvot_jax.tokenizers.codec import BLANK
from mvot_jax.tokenizers.vocabulary import TEXT, Grammar

_Result = TypeVar("_Result")
_Choices = Float[np.ndarray, "2 N"]

_TRACES_AT_ONCE = 16
_CELLS_FOR_ONE, _CELLS_FOR_MANY = 64, 256  # In a pass, by the number of traces.
_FEWEST_WORDS, _FEWEST_STEP_WORDS = 8, 4  # Tokens are padded to these, doubled until they fit.
_REMEMBERED_STEPS = 16  # A trace keeps the last frame of so many different words.


class _WordQuery(NamedTuple):
  """A trace's need of its next words. The fields are a row of `local_passes.next_words`."""

  words: Sequence[int]
  indices: Sequence[int]
  counts: Int[np.ndarray, " K"]
  forced: int


class _CellQuery(NamedTuple):
  """A trace's need of the new codes of some cells, as `local_passes.next_codes` takes them."""

  words: tuple[int, ...]
  cells: Int[np.ndarray, "N 1+W"]


_Queries = Generator[_WordQuery | _CellQuery, _Choices, _Result]
# By a step's words: every cell with its neighbours, and what the model made of it.
_Memory = collections.OrderedDict[tuple[int, ...], tuple[np.ndarray, _Choices]]


class LocalSampler:
  """A greedy sampler that gives the replies of a `Sampler`, on one device of each host."""

  def __init__(self, model: ShardedWeights, grammar: Grammar, is_alone: bool):
    """Makes a sampler whose passes are sized for one client, or else for many."""
    assert isinstance(model.config, LocalConfig)
    self._config, self._stop, self._is_alone = model.config, grammar.stop, is_alone
    compiled = functools.partial(rounds.jit_pass, model.skeleton, model.dtype)
    if LocalSampler not in model.derived:
      weights = jax.device_put([hosts.gather(x) for x in model.weights])
      model.derived[LocalSampler] = weights, compiled(local_passes.code_tables)(weights)
    self._weights, self._tables = model.derived[LocalSampler]
    self._next_words = compiled(local_passes.next_words)
    self._next_codes = compiled(local_passes.next_codes)
    self._is_text = jax.device_put(grammar.candidates[TEXT])

  def run(self, clients: Sequence[Client[_Result]]) -> Iterator[tuple[int, _Result]]:
    """Answers every client's requests, and yields each client's index and result when it ends."""
    rows, cells = (1, _CELLS_FOR_ONE) if self._is_alone else (_TRACES_AT_ONCE, _CELLS_FOR_MANY)

    def answer(queries: dict[int, Any]) -> dict[int, _Choices]:
      for_words = {n: x for n, x in queries.items() if isinstance(x, _WordQuery)}
      for_cells = {n: x for n, x in queries.items() if isinstance(x, _CellQuery)}
      return self._choose_words(for_words, rows) | self._choose_codes(for_cells, cells)

    return rounds.run_in_rounds(list(map(self._serve, clients)), rows, answer)

  def _serve(self, client: Client[_Result]) -> _Queries[_Result]:
    """Turns a client's requests into queries, and returns its result."""
    memory, reply = _Memory(), None
    last_words: Sequence[int] = ()
    while True:
      try:
        request = client.send(reply)  # type: ignore[arg-type]
      except StopIteration as ended:
        return ended.value
      if request.canvas or request.forced:
        reply = yield from self._reply(request, memory, ())
      else:
        reply = yield from self._reply(request, memory, last_words)
        last_words = reply.tokens

  def _reply(self, request: Request, memory: _Memory, draft: Sequence[int]) -> _Queries[Reply]:
    """Draws on the request's canvas, if it has one, and then writes until the model stops.

    Each pass also reads the draft's next word. If that was right, the pass gives two words.
    """
    if request.vectors is not None:
      raise ValueError('with latent vectors, this model needs decoding="plain"')
    config, start = self._config, len(request.context)
    room = min(len(request.grammar_states), config.max_position_embeddings - start)
    context = request.context_array
    is_code = (context >= config.first_code) & (context < config.first_code + config.num_codes)
    indices = np.flatnonzero(~is_code).tolist()
    words = context[indices].tolist()
    latest, step_words = self._split_at_latest_frame(context, words, indices)
    tokens, log_probs, passes = list[int](), list[float](), 0
    if request.canvas:
      canvas = np.fromiter(request.canvas, np.int32)[1:-1] - config.first_code
      codes, code_log_probs = yield from self._draw(step_words, latest, canvas, memory)
      markers = [config.begin_image, config.end_image]
      tokens = [*markers, *(codes.astype(int) + config.first_code).tolist()]
      log_probs, passes = [0.0, 0.0, *code_log_probs.tolist()], 1
      words += markers
      indices += [start, start + len(tokens) - 1]
    counts = np.bincount(latest, minlength=config.num_codes)
    while len(tokens) < room and tokens[-1:] != [self._stop]:
      guess = list(draft[len(tokens) : len(tokens) + 1])
      at = [start + len(tokens)] if guess else []
      forced = request.forced[len(tokens)] if request.forced else FREE
      choices = yield _WordQuery(words + guess, indices + at, counts, forced)
      if not guess:
        choices = choices[:, 1:]
      elif choices[0, 0] != guess[0]:
        choices = choices[:, :1]
      for token, log_prob in choices.T.tolist():
        words.append(int(token))
        indices.append(start + len(tokens))
        tokens.append(int(token))
        log_probs.append(log_prob)
      passes += 1
    return rounds.make_reply(tokens, log_probs, room, self._stop, passes)

  def _split_at_latest_frame(
    self, context: Int[np.ndarray, " S"], words: Sequence[int], indices: Sequence[int]
  ) -> tuple[Int[np.ndarray, " N"], tuple[int, ...]]:
    """Returns the codes of a context's latest frame, and the tokens up to the separator."""
    if self._config.end_image not in words:
      return context[:0], tuple(words[:-1])
    end = len(words) - 1 - words[::-1].index(self._config.end_image)
    codes = context[indices[end - 1] + 1 : indices[end]] - self._config.first_code
    return codes, tuple(words[end:-1])

  def _draw(
    self,
    words: tuple[int, ...],
    latest: Int[np.ndarray, " M"],
    canvas: Int[np.ndarray, " N"],
    memory: _Memory,
  ) -> _Queries[_Choices]:
    """Returns each cell's new code with its log probability, and asks only for those not known."""
    row_ends = ((x == BLANK).tobytes() for x in (latest, canvas))
    near = rounds.neighbour_indices(*row_ends, self._config.window)
    neighbours = np.append(latest, NO_CODE)[near]
    cells = np.column_stack([canvas, neighbours]).astype(np.int32)
    known, choices = memory.pop(words, (cells[:0], np.zeros(0)))
    if known.shape == cells.shape:
      changed = np.unique(np.flatnonzero(known != cells) // cells.shape[1])
    else:
      changed, choices = np.arange(len(cells)), np.zeros((2, len(cells)), np.float32)
    if len(changed):
      choices[:, changed] = yield _CellQuery(words, cells[changed])
    memory[words] = cells, choices
    if len(memory) > _REMEMBERED_STEPS:
      memory.popitem(last=False)
    return choices

  def _choose_words(self, queries: dict[int, _WordQuery], rows: int) -> dict[int, _Choices]:
    """Answers the queries in one pass of so many rows."""
    if not queries:
      return {}
    length = double_until(max(len(query.words) for query in queries.values()), _FEWEST_WORDS)
    words, indices = np.zeros((2, rows, length), np.int32)
    counts = np.zeros((rows, self._config.num_codes), np.int32)
    for row, query in enumerate(queries.values()):
      words[row, : len(query.words)] = query.words
      indices[row, : len(query.words)] = query.indices
      counts[row] = query.counts
    arguments: tuple[Any, ...] = self._weights, self._tables, self._is_text, words, indices, counts
    forced = [query.forced for query in queries.values()]
    if max(forced) != FREE:  # It would cost every other pass a transfer.
      arguments += (np.pad(forced, (0, rows - len(forced))),)
    choices = np.asarray(self._next_words(*arguments))
    return {number: choices[:, 2 * row : 2 * row + 2] for row, number in enumerate(queries)}

  def _choose_codes(self, queries: dict[int, _CellQuery], size: int) -> dict[int, _Choices]:
    """Answers the queries in passes of `size` cells, which all follow the same words."""
    answers = dict[int, _Choices]()
    for words in dict.fromkeys(query.words for query in queries.values()):
      group = {number: query.cells for number, query in queries.items() if query.words == words}
      padded_words = np.zeros(double_until(len(words), _FEWEST_STEP_WORDS), np.int32)
      padded_words[: len(words)] = words
      ends = np.cumsum([len(cells) for cells in group.values()])
      padding = np.zeros((-ends[-1] % size, queries[next(iter(group))].cells.shape[1]), np.int32)
      cells = np.concatenate([*group.values(), padding])
      arguments = self._weights, self._tables, padded_words, np.int32(len(words))
      passes = [self._next_codes(*arguments, x) for x in cells.reshape(-1, size, cells.shape[1])]
      choices = np.concatenate([np.asarray(each) for each in passes], axis=1)
      answers.update(zip(group, np.split(choices, ends, axis=1), strict=False))
    return answers
