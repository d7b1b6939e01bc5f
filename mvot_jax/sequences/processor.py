"""Everything that stands between a problem and its tokens."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from mvot_jax.environments.protocol import Problem
from mvot_jax.sequences.methods import Method
from mvot_jax.sequences.template import Template, alone, verdict
from mvot_jax.tokenizers.interface import ImageTokenizer, TextTokenizer
from mvot_jax.tokenizers.vocabulary import Vocabulary

MAX_STEP_TOKENS = 256  # Of a step's words or caption, where a task has no fixed sentences.


@dataclasses.dataclass(frozen=True)
class Context:
  """What the model sees: the prompt, the first frame, all the words, and only the latest frame.

  Text stays text until it is needed, since a BPE's tokens depend on the words that follow.
  """

  opening: Sequence[int]  # Up to the end of the first frame.
  earlier_text: str
  frame: Sequence[int]  # Empty before the first step.
  later_text: str

  def after(self, words: str, frame: Sequence[int], caption: str) -> "Context":
    return Context(self.opening, self.earlier_text + self.later_text + words, frame, caption)

  def tokens(self, text: TextTokenizer, words: str = "") -> list[int]:
    earlier, later = text.encode(self.earlier_text), text.encode(self.later_text + words)
    return [*self.opening, *earlier, *self.frame, *later]


@dataclasses.dataclass(frozen=True)
class History:
  """A context that keeps every frame: all that was asked and written, as one sequence."""

  written: Sequence[int]
  processor: "Processor"

  def after(self, words: str, frame: Sequence[int], caption: str) -> "History":
    text, sep = self.processor.text, self.processor.vocabulary.sep
    return History([*self.tokens(text, words), sep, *frame, *text.encode(caption)], self.processor)

  def tokens(self, text: TextTokenizer, words: str = "") -> list[int]:
    return [*self.written, *([self.processor.vocabulary.sep, *text.encode(words)] if words else [])]


@dataclasses.dataclass(frozen=True)
class LastState:
  """A context that keeps nothing else: a frame, or words. The next action goes before it."""

  bos: int
  frame: Sequence[int] = ()
  state: str = ""

  def after(self, words: str, frame: Sequence[int], caption: str) -> "LastState":
    return LastState(self.bos, frame, caption)

  def tokens(self, text: TextTokenizer, words: str = "") -> list[int]:
    return [self.bos, *text.encode(words), *self.frame, *text.encode(self.state)]


@dataclasses.dataclass(frozen=True)
class Example:
  """A problem of n steps, ready to become rows. Lists count steps from 0.

  If streamed, `words` are what it is told, and `captions` what it writes, with the answer last.
  """

  actions: Sequence[str]
  words: Sequence[str]  # n actions, then the ending; or one whole response.
  captions: Sequence[str]  # n + 1, one for each frame.
  codes: Callable[[int, int], np.ndarray]  # Of a frame after some round trips. Encodes on demand.
  shows_frames: bool = True  # If not, those after the first are left out.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Processor:
  template: Template
  text: TextTokenizer
  images: ImageTokenizer
  vocabulary: Vocabulary
  method: Method = dataclasses.field(default_factory=Method)
  longest_text: int = 0  # In tokens, where the wording does not tell: for users' simulators.

  def first_context(self, actions: Sequence[str], first_codes: np.ndarray) -> Context:
    prompt, wording = self.text.encode(self.template.prompt(actions)), self.template.wording
    opening = [self.vocabulary.bos, *prompt, *self.vocabulary.frame_tokens(first_codes)]
    return Context(opening, "", (), wording.first_caption + wording.after_picture)

  def context_for(
    self, actions: Sequence[str], first_codes: np.ndarray
  ) -> Context | History | LastState:
    """The first context, of the kind that the method keeps."""
    if self.method.is_streamed:
      frame = self.vocabulary.frame_tokens(first_codes) if self.method.draws else []
      return LastState(self.vocabulary.bos, frame)
    first = self.first_context(actions, first_codes)
    return History(first.tokens(self.text), self) if self.method.context == "full" else first

  def example(self, problem: Problem) -> Example:
    known: dict[int, list[np.ndarray]] = {}  # Each frame's codes after 0, 1, ... round trips.

    def codes(index: int, round_trips: int) -> np.ndarray:
      if index not in known:
        known[index] = [self.images.encode_known_frame(problem.frames[index], problem.size)]
      while len(known[index]) <= round_trips:
        known[index].append(self.images.round_trip(known[index][-1]))
      return known[index][round_trips]

    if self.method.is_streamed:
      return Example(problem.actions, *streamed_texts(self.template, self.method, problem), codes)
    if not self.method.takes_steps:
      response = self.template.response(self.method, problem)
      return Example(problem.actions, [response], problem.captions[:1], codes)
    executed = problem.executed
    words = [*self.template.steps(executed), self.template.ending(len(executed), problem.answer)]
    captions = problem.captions
    if self.template.is_open:
      self._check_lengths(problem, [*words, *captions])
    if not self.method.draws:  # With no frame between them, a step and its caption are one text.
      words = [step + caption for step, caption in zip(words, [*captions[1:], ""], strict=True)]
      captions = (captions[0], *[""] * len(executed))
    return Example(problem.actions, words, captions, codes)

  def _check_lengths(self, problem: Problem, texts: Sequence[str]) -> None:
    if (longest := max(len(self.text.encode(text)) for text in texts)) > MAX_STEP_TOKENS:
      raise ValueError(
        f"problem {problem.id}: a step has {longest} tokens; the limit is {MAX_STEP_TOKENS}"
      )


def streamed_texts(
  template: Template, method: Method, problem: Problem
) -> tuple[list[str], list[str]]:
  """What the model is told at each step, and its state in words before the first and after each."""
  if not template.is_open or problem.step_words is not None:
    raise ValueError("--context=step is for a task whose captions say its whole state: mathworld")
  told = [*problem.actions, template.wording.ending]
  states = ["" if method.draws else caption for caption in problem.captions]
  return list(map(alone, told)), [*map(alone, states), verdict(problem.answer)]


def shared_prefix(a: Sequence[int], b: Sequence[int]) -> int:
  differences = (index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
  return next(differences, min(len(a), len(b)))
