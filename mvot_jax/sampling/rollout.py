"""MVoT's loop (Equations 1 and 2): write a step, draw it, read the drawing, until an answer."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Int

from mvot_jax.model import memory, sharding
from mvot_jax.sampling import cache
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.sampler import Request, Sampler, Writer, cache_length
from mvot_jax.sampling.sharded import ShardedWeights
from mvot_jax.sampling.trace import Step, Trace
from mvot_jax.sequences.processor import MAX_STEP_TOKENS, Processor
from mvot_jax.sequences.template import alone, position, read_answer
from mvot_jax.tokenizers.grammar import Grammar, make_grammar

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
  model: ShardedWeights, processor: Processor, questions: Sequence[Question], config: DecodeConfig
) -> Iterator[tuple[int, Trace]]:
  """Yields each question's index and trace. The longest start first, so the batch ends together."""
  if config.guidance and not processor.method.draws:
    raise ValueError(f"guidance is for frames, and a {processor.method.name} model draws none")
  order = sorted(range(len(questions)), key=lambda index: -len(questions[index].actions))
  shards = sharding.batch_shards(model.mesh)  # Rows that they do not divide would be on all.
  fitting = cache.traces_that_fit(model, config, memory.free_bytes(model.mesh))
  rows, grammar = -(-min(batch_rows(len(questions)), fitting) // shards), grammar_of(processor)
  slots = [
    cache_length(_expected_slots(each, processor, grammar)) for each in questions
  ].__getitem__
  # Or one long problem would make all the others attend over its longer cache.
  for length, members in itertools.groupby(sorted(order, key=slots, reverse=True), slots):
    group, decoder = list(members), Sampler(model, grammar, config, rows * shards, length)
    for number, trace in decoder.run(
      think(questions[index], processor, grammar) for index in group
    ):
      yield group[number], trace
    del decoder  # Its cache goes before the next one comes.


def drawing(
  model: ShardedWeights, processor: Processor, question: Question
) -> Callable[[str], Step | None]:
  """Returns a function that draws where the next action leads. The caller chooses the actions."""
  grammar = grammar_of(processor)
  thought = Rollout(question, processor, grammar)
  decoder = Sampler(
    model, grammar, DecodeConfig(), 1, _expected_slots(question, processor, grammar)
  )

  def draw(action: str) -> Step | None:
    ((_, is_drawn),) = decoder.run(
      [thought.draw(processor.template.step(len(thought.steps), action))]
    )
    return thought.steps[-1] if is_drawn else None

  return draw


def think(question: Question, processor: Processor, grammar: Grammar) -> Writer[Trace]:
  """Asks for one trace, piece by piece. The prompt drafts the words, and each frame the next."""
  thought = Rollout(question, processor, grammar)
  if not processor.method.takes_steps:
    return thought.trace((yield from thought.write("")) or "")
  if processor.method.is_streamed:
    return (yield from _streamed(question, processor, thought))
  if question.dictated is not None:
    for step in processor.template.steps(question.actions[: question.dictated]):
      if not (yield from thought.draw(step)):
        break
    return thought.trace("")
  last = (
    processor.template.max_actions if processor.template.is_open else len(question.actions)
  ) + _SPARE_STEPS
  for number, guess in enumerate(_guessed_words(question, processor)):
    words = yield from thought.write(guess)
    if words is not None and read_answer(words) is not None:
      return thought.trace(words)
    if words is None or number == last:
      break
    if not processor.method.draws:
      thought.note(words)
    elif not (yield from thought.draw(words)):
      break
  return thought.trace("")


def _streamed(question: Question, processor: Processor, thought: "Rollout") -> Writer[Trace]:
  """Tells the model one action at a time, and then asks it to read its own last state."""
  for told in map(alone, question.actions):
    if not (yield from (thought.draw if processor.method.draws else thought.restate)(told)):
      return thought.trace("")
  return thought.trace(
    (yield from thought.write("", alone(processor.template.wording.ending))) or ""
  )


class Rollout:
  """A trace in progress. Its methods are writers, for `yield from`."""

  def __init__(self, question: Question, processor: Processor, grammar: Grammar):
    self._processor, self._grammar = processor, grammar
    self._edit, self._on_step, self._sample = question.edit, question.on_step, question.sample
    self._words = grammar.words[: _text_tokens(processor, len(question.actions)) + 1]
    self._context = processor.context_for(question.actions, question.codes)
    self._frame = processor.vocabulary.frame_tokens(question.codes)
    self._caption = processor.template.wording.first_caption
    self.steps: list[Step] = []
    self._notes, self._passes, self._surprise = "", 0, 0.0

  def write(self, guess: str, told: str = "") -> Writer[str | None]:
    """Returns the next words, or None if they ran on."""
    tokens = yield from self._ask(told, self._words, self._processor.text.encode(guess))
    return None if tokens is None else self._processor.text.decode(tokens)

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
    processor, length = self._processor, len(self._frame)
    draft = [*self._frame, *processor.text.encode(self._caption)]
    if (tokens := (yield from self._ask(words, self._grammar.picture, draft))) is None:
      return False
    codes = (
      np.reshape(tokens[1 : length - 1], processor.images.shape) - processor.vocabulary.first_code
    )
    self._caption, draw = processor.text.decode(tokens[length:]), processor.images.decode_frame
    step = Step(text=words.strip(), codes=codes, caption=self._caption.strip(), _draw=draw)
    if self._edit:
      drawn, step = step, self._edit((*self.steps, step))
      if step.caption != drawn.caption:  # Keep the space that ends a caption.
        self._caption = step.caption + self._caption[len(self._caption.rstrip()) :]
    self.steps.append(step)
    if self._on_step:
      self._on_step(step)
    self._frame = processor.vocabulary.frame_tokens(step.codes)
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
    context, sep = self._context.tokens(self._processor.text, words), self._processor.vocabulary.sep
    reply = yield Request(
      context=[*context, sep], places=places, draft=[*draft, sep], sample=self._sample
    )
    self._passes += reply.passes
    self._surprise += reply.surprise
    return reply.tokens if reply.has_stopped else None


def grammar_of(processor: Processor) -> Grammar:
  frame_codes = int(np.prod(processor.images.shape))
  return make_grammar(
    processor.vocabulary, frame_codes, _text_tokens(processor, processor.template.max_actions)
  )


def _guessed_words(question: Question, processor: Processor) -> Iterator[str]:
  yield from processor.template.steps(question.actions)
  yield from (
    processor.template.ending(steps, "A") for steps in itertools.count(len(question.actions))
  )


def _text_tokens(processor: Processor, actions: int) -> int:
  """The most that a model may write at a stretch: twice what it can need."""
  template, encode = processor.template, processor.text.encode
  if template.is_open:
    return _MIN_TEXT_TOKENS if processor.method.is_streamed else 2 * MAX_STEP_TOKENS
  sentences = [template.ending(0, "A"), *template.wording.actions.values()]
  needed = max(len(encode(sentence)) for sentence in sentences)
  if processor.method.takes_steps and not processor.method.draws:
    needed += len(encode(template.wording.first_caption))
  if processor.method.gives_cells:
    cell = len(encode(position((1, 1)) + template.wording.first_caption))
    needed += actions * (needed + cell) + _LAYOUT_CELLS * cell * processor.method.gives_layout
  return max(_MIN_TEXT_TOKENS, 2 * needed, 2 * processor.longest_text)


def batch_rows(questions: int) -> int:
  """A power of two, so that datasets of many sizes share a compiled program."""
  most = _CPU_ROWS if jax.default_backend() == "cpu" else cache.MOST_TRACES
  return min(most, 2 ** (questions - 1).bit_length())


def _expected_slots(question: Question, processor: Processor, grammar: Grammar) -> int:
  """The length of the last picture's row, if the model keeps to the listed actions."""
  context = processor.context_for(question.actions, question.codes)
  if not processor.method.takes_steps:
    return len(context.tokens(processor.text)) + 2 + _text_tokens(processor, len(question.actions))
  frame = processor.vocabulary.frame_tokens(question.codes) if processor.method.draws else []
  for words in processor.template.steps(question.actions):
    context = context.after(words, frame, processor.template.wording.first_caption)
  told = max(question.actions, key=len) if processor.method.is_streamed else ""
  return len(context.tokens(processor.text, told)) + 1 + len(frame) + len(grammar.words)
