"""MVoT's loop (Equations 1 and 2): write a step, draw it, read the drawing, until an answer."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Bool
from tqdm.auto import tqdm

from mvot_jax.data.codec import Codec, Context
from mvot_jax.data.script import read_answer
from mvot_jax.decoding.decoder import Decoder
from mvot_jax.decoding.trace import Step, Trace
from mvot_jax.model import sharding
from mvot_jax.model.transformer import Transformer

BATCH_ROWS = 64
_CACHE_BYTES = 2**32  # On each device. The 7B's cache takes up to 2 GiB for one trace.
_SPARE_STEPS = 2  # Allowed beyond the listed actions, so that the limit never prompts an answer.
_MIN_TEXT_TOKENS = 24


@dataclasses.dataclass(frozen=True)
class Question:
  """All that a model gets to see of a problem."""

  context: Context
  num_actions: int


@dataclasses.dataclass
class _Thought:
  """A trace in progress."""

  context: Context
  max_steps: int
  words: str = ""  # Those of the step that it is about to draw.
  steps: list[Step] = dataclasses.field(default_factory=list)
  ending: str = ""


def reason(
  transformer: Transformer, codec: Codec, questions: Sequence[Question], mesh: jax.sharding.Mesh
) -> list[Trace]:
  """Returns a trace for each question. Those of like length share a batch."""
  order = sorted(range(len(questions)), key=lambda index: questions[index].num_actions)
  shards = sharding.batch_shards(mesh)  # Rows that they do not divide would be on every device.
  rows = (
    -(-min(BATCH_ROWS, len(questions), _rows_that_fit(transformer, mesh.size)) // shards) * shards
  )
  chunk = int(np.prod(codec.images.shape)) + 10  # A step's frame and words, in one pass.
  traces: dict[int, Trace] = {}
  starts = range(0, len(order), rows)
  for start in tqdm(starts, "reasoning", leave=False, disable=None if len(starts) > 1 else True):
    batch = order[start : start + rows]
    decoder = Decoder(transformer, mesh, rows, chunk, codec.vocabulary.sep)
    thoughts = [
      _Thought(questions[i].context, questions[i].num_actions + _SPARE_STEPS) for i in batch
    ]
    _think(thoughts, decoder, codec, transformer.config.max_position_embeddings)
    for index, thought, passes in zip(batch, thoughts, decoder.passes.tolist(), strict=False):
      answer = read_answer(thought.ending)
      traces[index] = Trace(
        steps=tuple(thought.steps), ending=thought.ending, answer=answer, passes=passes
      )
  return [traces[index] for index in range(len(questions))]


def _think(thoughts: list[_Thought], decoder: Decoder, codec: Codec, max_positions: int) -> None:
  words_grammar, picture_grammar = _grammars(codec)

  def continuations(rows: Sequence[int], grammar: np.ndarray) -> dict[int, list[int]]:
    sep = codec.vocabulary.sep
    contexts = {r: [*thoughts[r].context.tokens(codec.text, thoughts[r].words), sep] for r in rows}
    contexts = {row: c for row, c in contexts.items() if len(c) + len(grammar) <= max_positions}
    written = decoder.continue_(contexts, grammar) if contexts else {}
    return {row: tokens for row, tokens in written.items() if tokens is not None}

  thinking = list(range(len(thoughts)))
  while thinking:
    drawing = []
    for row, words in continuations(thinking, words_grammar).items():
      thought, text = thoughts[row], codec.text.decode(words)
      if read_answer(text) is not None:
        thought.ending = text
      elif len(thought.steps) < thought.max_steps:
        thought.words = text
        drawing.append(row)
    pictures = continuations(drawing, picture_grammar)
    for row, picture in pictures.items():
      _take_step(thoughts[row], picture, codec)
    thinking = list(pictures)


def _take_step(thought: _Thought, picture: list[int], codec: Codec) -> None:
  """Moves the step's words to the trunk, and makes its picture the only later frame in view."""
  count = int(np.prod(codec.images.shape))
  codes = np.reshape(picture[1 : 1 + count], codec.images.shape) - codec.vocabulary.first_code
  caption = codec.text.decode(picture[count + 2 :])
  draw = codec.images.decode_frame
  thought.steps.append(
    Step(text=thought.words.strip(), codes=codes, caption=caption.strip(), _draw=draw)
  )
  thought.context = thought.context.after(thought.words, picture[: count + 2], caption)
  thought.words = ""


def _rows_that_fit(transformer: Transformer, devices: int) -> int:
  config, size = transformer.config, transformer.embed_tokens.embedding.dtype.itemsize
  token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * size
  return max(1, _CACHE_BYTES * devices // (token * config.max_position_embeddings))


def _grammars(codec: Codec) -> tuple[Bool[np.ndarray, "N V"], Bool[np.ndarray, "M V"]]:
  """The kinds of token that may stand at each place of a step's words, and of its picture."""
  vocabulary, count = codec.vocabulary, int(np.prod(codec.images.shape))
  sentences = [codec.script.ending(0, "A"), *codec.script.wording.actions.values()]
  longest = max(len(codec.text.encode(sentence)) for sentence in sentences)
  text = np.tile(vocabulary.text_mask(), (max(_MIN_TEXT_TOKENS, 2 * longest) + 1, 1))
  text[:, vocabulary.sep] = True
  frame = np.zeros((count + 2, vocabulary.size), bool)
  frame[0, vocabulary.begin_image] = frame[-1, vocabulary.end_image] = True
  frame[1:-1, vocabulary.codes] = True
  return text, np.concatenate([frame, text])
