"""Greedy decoding for a model with a `CentredConfig`, which computes nothing twice.

It remembers what the model said after each context, and what it drew for each neighbourhood of a
cell. That is exact, since the model's outputs depend on nothing else.
"""

import collections
import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mvot_jax.io import hosts
from mvot_jax.model.centred_config import CentredConfig
from mvot_jax.model.transformer import Transformer
from mvot_jax.sampling import centred_passes, rounds
from mvot_jax.sampling.centred_passes import LayerTables, Replies
from mvot_jax.sampling.clients import Client, Reply, Request
from mvot_jax.sampling.decode_loop import ShardedWeights
from mvot_jax.sampling.local_passes import NO_CODE
from mvot_jax.sequences.batch import double_until
from mvot_jax.tokenizers.codec import BLANK
from mvot_jax.tokenizers.vocabulary import CODE, TEXT, Grammar

_Result = TypeVar("_Result")
_LogProbs = Float[np.ndarray, "B R V"]

_TRACES_AT_ONCE = 32
_ROWS = 8  # In a pass.
_UNPADDED = 3  # A longer reply is padded to twice this many tokens, doubled until it fits.
_REMEMBERED_CONTEXTS, _REMEMBERED_CELLS, _REMEMBERED_SHAPES = 2**10, 2**18, 8
_WINDOW = None  # Among the shapes of frames, this stands for a cell's window.


class _Query(NamedTuple):
  """A trace's need of some rows of a pass. `shape` has a byte for each code, 1 at a row's end."""

  shape: bytes | None
  replies: Replies


_Queries = Generator[_Query, _LogProbs, _Result]


@dataclasses.dataclass(frozen=True)
class _Context:
  """What a reply sees of a context, and the log probabilities after each beginning of a reply."""

  codes: Int[np.ndarray, " N"]
  shape: bytes
  place: Int[np.ndarray, " 2"]
  words: Int[np.ndarray, " V"]
  step_words: tuple[int, ...]
  said: dict[tuple[int, ...], Float[np.ndarray, " V"]] = dataclasses.field(default_factory=dict)


class _Memory:
  """What is kept of one model between samplers."""

  def __init__(self, model: ShardedWeights, grammar: Grammar):
    assert isinstance(model.config, CentredConfig)
    self.weights = jax.device_put([hosts.gather(x) for x in model.weights])
    self.is_text, self.is_code = (jax.device_put(grammar.candidates[x]) for x in (TEXT, CODE))
    self.tables = functools.lru_cache(_REMEMBERED_SHAPES)(self._make_tables)
    self.read = functools.lru_cache(_REMEMBERED_CONTEXTS)(self._read)
    # By a step's words, and by a cell with its neighbours: its new token and log probability.
    self.drawn = collections.defaultdict[tuple[int, ...], dict[bytes, tuple[int, float]]](dict)
    self._config = config = model.config
    self._tables_of = rounds.jit_pass(model.skeleton, model.dtype, centred_passes.make_tables)
    self._shows_agent = np.isin(np.arange(config.num_codes), config.agent_codes)
    self._window = config.window_offsets() + config.window
    self.in_square = np.ravel_multi_index(tuple(self._window), (2 * config.window + 1,) * 2)

  def _make_tables(self, shape: bytes | None) -> Sequence[LayerTables]:
    cells = self._window if shape is _WINDOW else rounds.rows_and_columns(shape)
    return self._tables_of(self.weights, cells)

  def _read(self, context: tuple[int, ...]) -> _Context:
    """Takes apart a context, whose last token is the separator."""
    config = self._config
    tokens = np.array(context[:-1], np.int32)
    codes = tokens - config.first_code
    is_code = (codes >= 0) & (codes < config.num_codes)
    words = np.bincount(tokens[~is_code], minlength=config.vocab_size).astype(np.int32)
    end = start = 0
    if config.end_image in context:
      end = len(context) - 1 - context[::-1].index(config.end_image)
      start = end - context[:end][::-1].index(config.begin_image)
    latest = codes[start:end]
    shape, (agents,) = (latest == BLANK).tobytes(), self._shows_agent[latest].nonzero()
    place = rounds.rows_and_columns(shape)[:, agents[-1]] if len(agents) else np.zeros(2, int)
    return _Context(latest, shape, place, words, context[end:-1])


class CentredSampler:
  """A greedy sampler that gives the replies of a `Sampler`, on one device of each host."""

  def __init__(self, model: ShardedWeights, grammar: Grammar, is_alone: bool):
    assert isinstance(model.config, CentredConfig)
    if CentredSampler not in model.derived:
      model.derived[CentredSampler] = _Memory(model, grammar)
    self._config, self._stop = model.config, grammar.stop
    self._memory: _Memory = model.derived[CentredSampler]
    self._log_probs = rounds.jit_pass(model.skeleton, model.dtype, _log_probs)

  def run(self, clients: Sequence[Client[_Result]]) -> Iterator[tuple[int, _Result]]:
    """Answers every client's requests, and yields each client's index and result when it ends."""
    return rounds.run_in_rounds(list(map(self._serve, clients)), _TRACES_AT_ONCE, self._answer)

  def _serve(self, client: Client[_Result]) -> _Queries[_Result]:
    """Turns a client's requests into queries, and returns its result."""
    reply = None
    while True:
      try:
        request = client.send(reply)  # type: ignore[arg-type]
      except StopIteration as ended:
        return ended.value
      reply = yield from self._reply(request)

  def _reply(self, request: Request) -> _Queries[Reply]:
    """Draws on the request's canvas, if it has one, and then writes until the model stops."""
    if request.vectors is not None:
      raise ValueError('with latent vectors, this model needs decoding="plain"')
    config, context = self._config, self._memory.read(tuple(request.context))
    room = min(len(request.grammar_states), config.max_position_embeddings - len(request.context))
    words: tuple[int, ...] = (config.sep,)
    tokens, log_probs, passes = list[int](), list[float](), 0
    if request.canvas:
      codes, code_log_probs = zip(*(yield from self._draw(context, request.canvas)), strict=True)
      markers = config.begin_image, config.end_image
      words += markers
      tokens, log_probs, passes = [*markers, *codes], [0.0, 0.0, *code_log_probs], 1
    while len(tokens) < room and tokens[-1:] != [self._stop]:
      if words not in context.said:
        yield from self._say(context, words)
      after = context.said[words]
      token = request.forced[len(tokens)] if request.forced else int(after.argmax())
      words += (token,)
      tokens.append(token)
      log_probs.append(after.item(token))
      passes += 1
    return rounds.make_reply(tokens, log_probs, room, self._stop, passes)

  def _say(self, context: _Context, words: tuple[int, ...]) -> _Queries[None]:
    """Finds what may follow some words of a reply, and remembers it."""
    length = len(words) if len(words) <= _UNPADDED else double_until(len(words), 2 * _UNPADDED)
    tokens = np.array([words + (0,) * (length - len(words))])
    row = Replies(tokens, context.place[None], context.codes[None], context.words[None])
    context.said[words] = (yield _Query(context.shape, row))[0, len(words) - 1]

  def _draw(self, context: _Context, canvas: Sequence[int]) -> _Queries[list[tuple[int, float]]]:
    """Returns each cell's new token with its log probability, and asks only for those not known."""
    config, memory = self._config, self._memory
    own = np.array(canvas[1:-1]) - config.first_code
    near = rounds.neighbour_indices(context.shape, (own == BLANK).tobytes(), config.window)
    cells = np.empty((len(own), 1 + len(memory.in_square)), np.int8)
    cells[:, 0], cells[:, 1:] = own, np.append(context.codes, NO_CODE)[near[:, memory.in_square]]
    keys = cells.view(f"V{cells.shape[1]}").ravel().tolist()
    if sum(map(len, memory.drawn.values())) > _REMEMBERED_CELLS:
      memory.drawn.clear()
    known = memory.drawn[context.step_words]
    if new := sorted(set(keys).difference(known)):
      asked = np.frombuffer(b"".join(new), np.int8).reshape(len(new), -1).astype(np.int32)
      words = np.bincount(context.step_words, minlength=config.vocab_size)
      place, words = np.full((len(new), 2), config.window), np.tile(words, (len(new), 1))
      rows = Replies(asked[:, :1] + config.first_code, place, asked[:, 1:], words)
      found = (yield _Query(_WINDOW, rows))[:, 0]
      choices = zip(found.argmax(axis=1).tolist(), found.max(axis=1).tolist(), strict=True)
      known.update(zip(new, choices, strict=True))
    return [known[key] for key in keys]

  def _answer(self, queries: dict[int, _Query]) -> dict[int, _LogProbs]:
    """Answers the queries in passes, each for one shape of frame and one length of reply."""
    memory, answers = self._memory, dict[int, _LogProbs]()
    groups = collections.defaultdict[Any, dict[int, Replies]](dict)
    for number, (shape, replies) in queries.items():
      groups[shape, replies.tokens.shape[1]][number] = replies
    for (shape, _), group in groups.items():
      fields = [np.concatenate(x, dtype=np.int32) for x in zip(*group.values(), strict=True)]
      count, tables = len(fields[0]), memory.tables(shape)
      allowed = memory.is_code if shape is _WINDOW else memory.is_text
      passes = [
        self._log_probs(memory.weights, tables, allowed, Replies(*(x[rows] for x in fields)))
        for rows in (np.arange(count + -count % _ROWS) % count).reshape(-1, _ROWS)
      ]
      found, start = np.concatenate([np.asarray(each) for each in passes]), 0
      for number, replies in group.items():
        answers[number] = found[start : (start := start + len(replies.tokens))]
    return answers


def _log_probs(
  transformer: Transformer,
  config: CentredConfig,
  tables: Sequence[LayerTables],
  is_allowed: Bool[Array, " V"],
  replies: Replies,
) -> Float[Array, "B R V"]:
  logits = centred_passes.reply_logits(transformer, config, tables, replies)
  return jax.nn.log_softmax(jnp.where(is_allowed, logits, -jnp.inf))
