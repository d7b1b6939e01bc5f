"""Sampling one part of an episode: a text, a frame or latent vectors, as requests to a sampler."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from mvot_jax.episode import Episode, Image, Latent, Part, Text, words_of
from mvot_jax.sampling.clients import Client, Reply, Request
from mvot_jax.sampling.refining import draw_and_refine
from mvot_jax.sampling.speculative import Transitions
from mvot_jax.sequences import methods
from mvot_jax.sequences.processor import Processor, latent_vectors
from mvot_jax.tokenizers.vocabulary import CODE, Grammar

SampledPart = Client[tuple[Part, Sequence[float]]]  # With each sampled token's log probability.


@dataclasses.dataclass
class PartSampler:
  """Samples the parts of one trace, and adds up what they cost.

  Attributes:
    transitions: Earlier changes of frames, to draft by.
    sample: Which of the seed's independent samples to generate.
    refine: The most refining passes for a frame that is drawn on a canvas.
    passes: The forward passes so far.
    log_probability: That of all the parts so far, at temperature 1.
  """

  processor: Processor
  grammar: Grammar
  transitions: Transitions | None = None
  sample: int = 0
  refine: int = 0
  passes: int = dataclasses.field(default=0, init=False)
  log_probability: float = dataclasses.field(default=0.0, init=False)

  def generate(self, episode: Episode, wanted: Part) -> SampledPart:
    """Samples the part that the method wants after an episode."""
    draft = methods.draft_part(self.processor.task, episode, wanted)
    if self.transitions and draft is not wanted and isinstance(draft, Image):
      return self._sample_with_transitions(episode, draft, self.transitions)
    return self._sample_part(episode, draft)

  def score(self, episode: Episode, words: str) -> SampledPart:
    """Returns what `generate` would, had the model chosen these words."""
    processor = self.processor
    forced = [*processor.text.encode(words), processor.vocabulary.sep]
    if len(forced) > len(self.grammar.words):
      raise ValueError(
        f"a step of this model has at most {len(self.grammar.words) - 1} tokens; got {words!r:.60}"
      )
    reply = yield from self._request(episode, self.grammar.words[: len(forced)], forced=forced)
    return self._text_of(reply), reply.token_log_probs

  def grammar_states(self, episode: Episode, part: Part) -> range:
    """Returns the grammar's states for sampling a part, one for each token that it may have."""
    if isinstance(part, Latent):
      return range(len(part.vectors))
    if isinstance(part, Text):
      steps = self.processor.task.steps_in_a_response(episode)
      return self.grammar.words[: self.processor.max_tokens(steps) + 1]
    num_codes = math.prod(self.processor.code_shape(part))
    if num_codes not in self.grammar.frames:
      raise ValueError("a picture to be drawn must have the size of the one before")
    return self.grammar.frames[num_codes]

  def _text_of(self, reply: Reply) -> Text:
    text, ids = self.processor.text.decode(reply.tokens), tuple(reply.tokens)
    return Text(text, generated=True, ids=ids, cut_off=not reply.has_stopped)

  def _sample_part(self, episode: Episode, draft: Part) -> SampledPart:
    """Samples a part of the draft's kind. The draft's content only speeds decoding up."""
    processor = self.processor
    if isinstance(draft, Latent):
      part = yield from self._sample_latent(episode, len(draft.vectors))
      return part, ()
    is_blank = isinstance(draft, Image) and draft.source is None and draft.codes is None
    draft_ids = [] if is_blank else processor.tokens([draft], episode)
    reply = yield from self._request(
      episode,
      self.grammar_states(episode, draft),
      draft=[*draft_ids, processor.vocabulary.sep],
      canvas=processor.canvas_tokens(episode, draft) if isinstance(draft, Image) else (),
    )
    ids, log_probs = tuple(reply.tokens), reply.token_log_probs
    if isinstance(draft, Text):
      return self._text_of(reply), log_probs
    shape = processor.code_shape(draft)
    slots = processor.image_format.slots(math.prod(shape))
    # A frame's other tokens were forced, so only its codes and its caption count as sampled.
    first = slots.index(CODE)
    log_probs = [*log_probs[first : first + math.prod(shape)], *log_probs[len(slots) :]]
    if not reply.has_stopped:
      return Image(generated=True, ids=ids, cut_off=True), log_probs
    codes = processor.image_format.codes(ids, shape)
    pixels = functools.partial(processor.images.decode_frame, codes)
    caption = processor.text.decode(ids[len(slots) :])
    return Image(pixels, caption, generated=True, codes=codes, ids=ids), log_probs

  def _sample_with_transitions(
    self, episode: Episode, previous: Image, transitions: Transitions
  ) -> SampledPart:
    """Samples a frame, with a draft that applies a recorded transition to the previous frame.

    If the model's frame differs from the draft, the new transition is recorded.
    """
    if previous.codes is None:
      return (yield from self._sample_part(episode, previous))
    words = words_of(episode.parts[-1])
    guess = transitions.draft(words, previous.codes)
    draft = dataclasses.replace(previous, codes=guess)
    part, log_probs = yield from self._sample_part(episode, draft)
    if isinstance(part, Image) and part.codes is not None and (part.codes != guess).any():
      transitions.add(words, previous.codes, part.codes)
    return part, log_probs

  def _sample_latent(self, episode: Episode, count: int) -> Client[Part]:
    """Generates `count` latent vectors, each the final hidden state of the position before it."""
    marker_state = self.grammar.largest_frame[:1]  # It allows one token, so nothing is chosen.
    vectors = list[np.ndarray]()
    for _ in range(count):
      reply = yield from self._request(episode, marker_state, vectors)
      if reply.hidden is None or not reply.passes:
        return Text(generated=True, cut_off=True)
      vectors.append(reply.hidden)
    return Latent(np.array(vectors), generated=True)

  def _request(
    self,
    episode: Episode,
    states: range,
    new_vectors: Sequence[np.ndarray] | None = None,
    **ahead: Sequence[int],
  ) -> Client[Reply]:
    """Asks for the tokens after an episode and any `new_vectors`. `ahead` goes to the `Request`."""
    vocabulary = self.processor.vocabulary
    old_vectors = latent_vectors(episode)
    vectors = [*old_vectors, *(new_vectors or ())]
    new_ids = range(vocabulary.size + len(old_vectors), vocabulary.size + len(vectors))
    context = self.processor.context_tokens(episode)
    request = Request(
      context=[*context, *self.processor.part_opening(episode), *new_ids],
      grammar_states=states,
      sample=self.sample,
      vectors=vectors if vectors or new_vectors is not None else None,
      **ahead,
    )
    if request.canvas and self.refine:
      reply = yield from draw_and_refine(request, self.refine, vocabulary.pad)
    else:
      reply = yield request
    self.passes += reply.passes
    self.log_probability += reply.log_probability
    return reply


def as_given(processor: Processor, part: Part) -> Part:
  """Returns the part marked as not generated, and with its codes if it is an image."""
  if isinstance(part, Image) and part.codes is None and not part.cut_off:
    return dataclasses.replace(part, generated=False, codes=processor.codes(part))
  return dataclasses.replace(part, generated=False) if part.generated else part


def next_wanted(processor: Processor, episode: Episode) -> Part | None:
  """Returns the part that the method wants after an episode, or None at the end."""
  wanted = processor.method.next_part(episode)
  if not isinstance(wanted, Part | None):
    name = processor.method.name
    raise ValueError(f"{name}.next_part must return a part or None; got {wanted!r:.60}")
  return wanted


def is_cut_off(part: Part) -> bool:
  """Returns whether sampling reached a limit within a part."""
  return not isinstance(part, Latent) and part.cut_off
