"""MVoT's loop (Equations 1 and 2): write a step, draw it, read the drawing, until an answer."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Int

from mvot_jax.data.codec import Codec
from mvot_jax.data.script import read_answer
from mvot_jax.decoding.config import DecodeConfig
from mvot_jax.decoding.decoder import Decoder, Request, Writer
from mvot_jax.decoding.grammar import Grammar, make_grammar
from mvot_jax.decoding.placed import Placed
from mvot_jax.decoding.trace import Step, Trace
from mvot_jax.model import sharding

_CPU_ROWS, _ACCELERATOR_ROWS = 16, 64
_CACHE_BYTES = 2**32  # On each device. The 7B's cache takes up to 2 GiB for one trace.
_SPARE_STEPS = 2  # Allowed beyond the listed actions, so that the limit never prompts an answer.
_MIN_TEXT_TOKENS = 24


@dataclasses.dataclass(frozen=True)
class Question:
  """All that a model gets to see of a problem."""

  actions: Sequence[str]
  codes: Int[np.ndarray, "h w"]  # Of the first frame.


def reason(
  model: Placed, codec: Codec, questions: Sequence[Question], config: DecodeConfig
) -> Iterator[tuple[int, Trace]]:
  """Yields each question's index and trace. The longest start first, so the batch ends together."""
  order = sorted(range(len(questions)), key=lambda index: -len(questions[index].actions))
  shards = sharding.batch_shards(model.mesh)  # Rows that they do not divide would be on all.
  rows = -(-min(batch_rows(len(questions)), _rows_that_fit(model)) // shards)
  grammar = grammar_of(codec)
  slots = _expected_slots(questions[order[0]], codec, grammar)
  decoder = Decoder(model, grammar, config, rows * shards, slots)
  for number, trace in decoder.run(think(questions[index], codec, grammar) for index in order):
    yield order[number], trace


def think(question: Question, codec: Codec, grammar: Grammar) -> Writer[Trace]:
  """Asks for one trace, piece by piece. The prompt drafts the words, and each frame the next."""
  text, sep = codec.text, codec.vocabulary.sep
  context = codec.first_context(question.actions, question.codes)
  listed, frame = (
    codec.script.steps(question.actions),
    codec.vocabulary.frame_tokens(question.codes),
  )
  picture = [*frame, *text.encode(codec.script.wording.first_caption)]
  steps: list[Step] = []
  ending, passes = "", 0
  while True:
    guess = listed[len(steps)] if len(steps) < len(listed) else codec.script.ending(len(steps), "A")
    reply = yield Request(
      context=[*context.tokens(text), sep], places=grammar.words, draft=[*text.encode(guess), sep]
    )
    passes += reply.passes
    if not reply.has_stopped:
      break
    words = text.decode(reply.tokens)
    if read_answer(words) is not None:
      ending = words
    if ending or len(steps) == len(listed) + _SPARE_STEPS:
      break
    reply = yield Request(
      context=[*context.tokens(text, words), sep], places=grammar.picture, draft=[*picture, sep]
    )
    passes += reply.passes
    if not reply.has_stopped:
      break
    picture = reply.tokens
    frame, caption = picture[: len(frame)], text.decode(picture[len(frame) :])
    codes = np.reshape(frame[1:-1], codec.images.shape) - codec.vocabulary.first_code
    draw = codec.images.decode_frame
    steps.append(Step(text=words.strip(), codes=codes, caption=caption.strip(), _draw=draw))
    context = context.after(words, frame, caption)
  return Trace(steps=tuple(steps), ending=ending, answer=read_answer(ending), passes=passes)


def grammar_of(codec: Codec) -> Grammar:
  sentences = [codec.script.ending(0, "A"), *codec.script.wording.actions.values()]
  longest = max(len(codec.text.encode(sentence)) for sentence in sentences)
  frame_codes = int(np.prod(codec.images.shape))
  return make_grammar(codec.vocabulary, frame_codes, max(_MIN_TEXT_TOKENS, 2 * longest))


def batch_rows(questions: int) -> int:
  """A power of two, so that datasets of many sizes share a compiled program."""
  most = _CPU_ROWS if jax.default_backend() == "cpu" else _ACCELERATOR_ROWS
  return min(most, 2 ** (questions - 1).bit_length())


def _expected_slots(question: Question, codec: Codec, grammar: Grammar) -> int:
  """The length of the last picture's row, if the model keeps to the listed actions."""
  context = codec.first_context(question.actions, question.codes)
  frame, caption = codec.vocabulary.frame_tokens(question.codes), codec.script.wording.first_caption
  for words in codec.script.steps(question.actions):
    context = context.after(words, frame, caption)
  return len(context.tokens(codec.text)) + 1 + len(grammar.picture)


def _rows_that_fit(model: Placed) -> int:
  config, size = model.config, model.dtype.itemsize
  token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * size
  return max(1, _CACHE_BYTES * model.mesh.size // (token * config.max_position_embeddings))
