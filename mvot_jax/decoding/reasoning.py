"""MVoT's loop (Equations 1 and 2): write a step, draw it, read the drawing, until an answer."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Int

from mvot_jax.data.codec import MAX_STEP_TOKENS, Codec
from mvot_jax.data.script import alone, position, read_answer
from mvot_jax.decoding import cache
from mvot_jax.decoding.config import DecodeConfig
from mvot_jax.decoding.decoder import Decoder, Request, Writer, cache_length
from mvot_jax.decoding.grammar import Grammar, make_grammar
from mvot_jax.decoding.placed import Placed
from mvot_jax.decoding.trace import Step, Trace
from mvot_jax.model import memory, sharding

_CPU_ROWS = 16
_SPARE_STEPS = 2  # Allowed beyond the listed actions, so that the limit never prompts an answer.
_MIN_TEXT_TOKENS = 24
_LAYOUT_CELLS = 12  # About the most that a layout lists.

Edit = Callable[[Sequence[Step]], Step]  # From the steps so far to the last, as it is to be read.


@dataclasses.dataclass(frozen=True)
class Question:
  """All that a model gets to see of a problem."""

  actions: Sequence[str]
  codes: Int[np.ndarray, "h w"]  # Of the first frame.
  edit: Edit | None = None
  dictated: int | None = None  # If set, it is given this many steps' words, and only draws.
  on_step: Callable[[Step], object] | None = None
  sample: int = 0


def reason(
  model: Placed, codec: Codec, questions: Sequence[Question], config: DecodeConfig
) -> Iterator[tuple[int, Trace]]:
  """Yields each question's index and trace. The longest start first, so the batch ends together."""
  if config.guidance and not codec.method.draws:
    raise ValueError(f"guidance is for frames, and a {codec.method.name} model draws none")
  order = sorted(range(len(questions)), key=lambda index: -len(questions[index].actions))
  shards = sharding.batch_shards(model.mesh)  # Rows that they do not divide would be on all.
  fitting = cache.traces_that_fit(model, config, memory.free_bytes(model.mesh))
  rows, grammar = -(-min(batch_rows(len(questions)), fitting) // shards), grammar_of(codec)
  slots = [cache_length(_expected_slots(each, codec, grammar)) for each in questions].__getitem__
  # Or one long problem would make all the others attend over its longer cache.
  for length, members in itertools.groupby(sorted(order, key=slots, reverse=True), slots):
    group, decoder = list(members), Decoder(model, grammar, config, rows * shards, length)
    for number, trace in decoder.run(think(questions[index], codec, grammar) for index in group):
      yield group[number], trace
    del decoder  # Its cache goes before the next one comes.


def drawing(model: Placed, codec: Codec, question: Question) -> Callable[[str], Step | None]:
  """Returns a function that draws where the next action leads. The caller chooses the actions."""
  grammar = grammar_of(codec)
  thought = Thought(question, codec, grammar)
  decoder = Decoder(model, grammar, DecodeConfig(), 1, _expected_slots(question, codec, grammar))

  def draw(action: str) -> Step | None:
    ((_, is_drawn),) = decoder.run([thought.draw(codec.script.step(len(thought.steps), action))])
    return thought.steps[-1] if is_drawn else None

  return draw


def think(question: Question, codec: Codec, grammar: Grammar) -> Writer[Trace]:
  """Asks for one trace, piece by piece. The prompt drafts the words, and each frame the next."""
  thought = Thought(question, codec, grammar)
  if not codec.method.takes_steps:
    return thought.trace((yield from thought.write("")) or "")
  if codec.method.is_streamed:
    return (yield from _streamed(question, codec, thought))
  if question.dictated is not None:
    for step in codec.script.steps(question.actions[: question.dictated]):
      if not (yield from thought.draw(step)):
        break
    return thought.trace("")
  last = (
    codec.script.max_actions if codec.script.is_open else len(question.actions)
  ) + _SPARE_STEPS
  for number, guess in enumerate(_guessed_words(question, codec)):
    words = yield from thought.write(guess)
    if words is not None and read_answer(words) is not None:
      return thought.trace(words)
    if words is None or number == last:
      break
    if not codec.method.draws:
      thought.note(words)
    elif not (yield from thought.draw(words)):
      break
  return thought.trace("")


def _streamed(question: Question, codec: Codec, thought: "Thought") -> Writer[Trace]:
  """Tells the model one action at a time, and then asks it to read its own last state."""
  for told in map(alone, question.actions):
    if not (yield from (thought.draw if codec.method.draws else thought.restate)(told)):
      return thought.trace("")
  return thought.trace((yield from thought.write("", alone(codec.script.wording.ending))) or "")


class Thought:
  """A trace in progress. Its methods are writers, for `yield from`."""

  def __init__(self, question: Question, codec: Codec, grammar: Grammar):
    self._codec, self._grammar = codec, grammar
    self._edit, self._on_step, self._sample = question.edit, question.on_step, question.sample
    self._words = grammar.words[: _text_tokens(codec, len(question.actions)) + 1]
    self._context = codec.context_for(question.actions, question.codes)
    self._frame = codec.vocabulary.frame_tokens(question.codes)
    self._caption = codec.script.wording.first_caption
    self.steps: list[Step] = []
    self._notes, self._passes, self._surprise = "", 0, 0.0

  def write(self, guess: str, told: str = "") -> Writer[str | None]:
    """Returns the next words, or None if they ran on."""
    tokens = yield from self._ask(told, self._words, self._codec.text.encode(guess))
    return None if tokens is None else self._codec.text.decode(tokens)

  def note(self, words: str) -> None:
    """Adds a step that has no frame."""
    self._context = self._context.after(words, (), "")
    self._notes += words

  def restate(self, told: str) -> Writer[bool]:
    """Writes the state that a streamed action leads to, unless that ran on."""
    if (state := (yield from self.write(self._caption, told))) is None:
      return False
    self._caption, self._context = state, self._context.after("", (), state)
    self._notes += f"{state.strip()} "
    return True

  def draw(self, words: str) -> Writer[bool]:
    """Adds the step of these words, unless its caption ran on."""
    codec, length = self._codec, len(self._frame)
    draft = [*self._frame, *codec.text.encode(self._caption)]
    if (tokens := (yield from self._ask(words, self._grammar.picture, draft))) is None:
      return False
    codes = np.reshape(tokens[1 : length - 1], codec.images.shape) - codec.vocabulary.first_code
    self._caption, draw = codec.text.decode(tokens[length:]), codec.images.decode_frame
    step = Step(text=words.strip(), codes=codes, caption=self._caption.strip(), _draw=draw)
    if self._edit:
      drawn, step = step, self._edit((*self.steps, step))
      if step.caption != drawn.caption:  # Keep the space that ends a caption.
        self._caption = step.caption + self._caption[len(self._caption.rstrip()) :]
    self.steps.append(step)
    if self._on_step:
      self._on_step(step)
    self._frame = codec.vocabulary.frame_tokens(step.codes)
    self._context = self._context.after(words, self._frame, self._caption)
    return True

  def trace(self, ending: str) -> Trace:
    return Trace(
      steps=tuple(self.steps),
      ending=self._notes + ending,
      answer=read_answer(ending),
      passes=self._passes,
      log_probability=-self._surprise,
    )

  def _ask(self, words: str, places: range, draft: Sequence[int]) -> Writer[list[int] | None]:
    context, sep = self._context.tokens(self._codec.text, words), self._codec.vocabulary.sep
    reply = yield Request(
      context=[*context, sep], places=places, draft=[*draft, sep], sample=self._sample
    )
    self._passes += reply.passes
    self._surprise += reply.surprise
    return reply.tokens if reply.has_stopped else None


def grammar_of(codec: Codec) -> Grammar:
  frame_codes = int(np.prod(codec.images.shape))
  return make_grammar(codec.vocabulary, frame_codes, _text_tokens(codec, codec.script.max_actions))


def _guessed_words(question: Question, codec: Codec) -> Iterator[str]:
  yield from codec.script.steps(question.actions)
  yield from (codec.script.ending(steps, "A") for steps in itertools.count(len(question.actions)))


def _text_tokens(codec: Codec, actions: int) -> int:
  """The most that a model may write at a stretch: twice what it can need."""
  script, encode = codec.script, codec.text.encode
  if script.is_open:
    return _MIN_TEXT_TOKENS if codec.method.is_streamed else 2 * MAX_STEP_TOKENS
  sentences = [script.ending(0, "A"), *script.wording.actions.values()]
  needed = max(len(encode(sentence)) for sentence in sentences)
  if codec.method.takes_steps and not codec.method.draws:
    needed += len(encode(script.wording.first_caption))
  if codec.method.gives_cells:
    cell = len(encode(position((1, 1)) + script.wording.first_caption))
    needed += actions * (needed + cell) + _LAYOUT_CELLS * cell * codec.method.gives_layout
  return max(_MIN_TEXT_TOKENS, 2 * needed, 2 * codec.longest_text)


def batch_rows(questions: int) -> int:
  """A power of two, so that datasets of many sizes share a compiled program."""
  most = _CPU_ROWS if jax.default_backend() == "cpu" else cache.MOST_TRACES
  return min(most, 2 ** (questions - 1).bit_length())


def _expected_slots(question: Question, codec: Codec, grammar: Grammar) -> int:
  """The length of the last picture's row, if the model keeps to the listed actions."""
  context = codec.context_for(question.actions, question.codes)
  if not codec.method.takes_steps:
    return len(context.tokens(codec.text)) + 2 + _text_tokens(codec, len(question.actions))
  frame = codec.vocabulary.frame_tokens(question.codes) if codec.method.draws else []
  for words in codec.script.steps(question.actions):
    context = context.after(words, frame, codec.script.wording.first_caption)
  told = max(question.actions, key=len) if codec.method.is_streamed else ""
  return len(context.tokens(codec.text, told)) + 1 + len(frame) + len(grammar.words)
