"""Rollouts. For MVoT that is Equations 1 and 2: write a step, draw it, read the drawing, repeat."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
import PIL.Image

from mvot_jax.episode import Episode, Image, Latent, Part, Text, words_of
from mvot_jax.model import hardware, sharding
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.decode_loop import ShardedWeights
from mvot_jax.sampling.sampler import Client, Reply, Request, Sampler, cache_length, take_turns
from mvot_jax.sampling.speculative import Transitions
from mvot_jax.sampling.trace import Step, Trace, collect_steps
from mvot_jax.sequences import methods
from mvot_jax.sequences.processor import ImageLike, Processor, encode_image, latent_vectors
from mvot_jax.tokenizers.vocabulary import CODE, Grammar, make_grammar

_SHORT_CACHE = 256


@dataclasses.dataclass
class Rollout:
  """An episode being continued. All that it starts with counts as given.

  Attributes:
    sample: Which of the seed's independent samples to draw.
    edit: Called after each generated part. It may return a part to be given in its place.
    max_parts: If set, it stops after generating this many.
    is_greedy: Whether it samples at temperature 0. It then ends with no answer if it is stuck.
  """

  processor: Processor
  episode: Episode
  sample: int = 0
  edit: Callable[[Episode], Part | None] | None = None
  max_parts: int | None = None
  is_greedy: bool = False
  _passes: int = dataclasses.field(default=0, init=False)
  _log_probability: float = dataclasses.field(default=0.0, init=False)

  def __post_init__(self) -> None:
    self.episode = dataclasses.replace(
      self.episode, parts=tuple(map(self._given, self.episode.parts))
    )

  def run(self, grammar: Grammar, transitions: Transitions | None = None) -> Client[Trace]:
    """Asks the sampler for each part that the method wants next."""
    method, task, log_probs = self.processor.method, self.processor.task, list[float]()
    texts, most = methods.rollout_limits(task, method, self.episode)
    parts, contexts = most if self.max_parts is None else self.max_parts, set[Hashable]()
    while texts and parts and len(self.episode.parts) < most:
      if (wanted := method.next_part(self.episode)) is None:
        break
      if not isinstance(wanted, Part):
        raise ValueError(f"{method.name}.next_part must return a part or None; got {wanted!r:.60}")
      if not wanted.generated:
        self.episode = self.episode.then(self._given(wanted))
        continue
      if self.is_greedy and isinstance(wanted, Text) and task.is_stuck(self._context, contexts):
        break
      draft = methods.draft_part(task, self.episode, wanted)
      if transitions and draft is not wanted and isinstance(draft, Image):
        part, scores = yield from self._draw(draft, grammar, transitions)
      else:
        part, scores = yield from self._generate(draft, grammar)
      is_cut_off = not isinstance(part, Latent) and part.cut_off
      edited = self.edit(self.episode.then(part)) if self.edit and not is_cut_off else None
      if edited is None or edited is part:
        log_probs += scores
      else:
        part, contexts = self._given(edited), set()
      self.episode = self.episode.then(part)
      texts, parts = texts - isinstance(part, Text), 0 if is_cut_off else parts - 1
    return Trace(
      steps=collect_steps(self.episode, self.processor.images.decode_frame),
      ending=method.ending(self.episode),
      passes=self._passes,
      log_probability=self._log_probability,
      episode=self.episode,
      token_log_probs=np.array(log_probs, np.float32),
      **task.parse(self.episode)._asdict(),
    )

  def _context(self) -> int:
    """Returns a hash of the tokens that the model reads next."""
    return hash(tuple(self.processor.context_tokens(self.episode)))

  def frame_codes(self) -> int:
    """How many codes its last picture has, and so those that it will draw."""
    last = next((x for x in self.episode.parts[::-1] if isinstance(x, Image)), Image())
    return math.prod(self.processor.code_shape(last))

  def expected_slots(self, grammar: Grammar) -> int:
    """The most tokens that it will need in the cache, if the model keeps to its drafts."""
    processor = self.processor
    guess = methods.expected_episode(processor.task, processor.method, self.episode)
    turns = [(i, part) for i, part in enumerate(guess.parts) if part.generated][: self.max_parts]
    seen = (processor.context_tokens(guess.before(i), processor.blank_codes) for i, _ in turns[-2:])
    places = (self._places(part, grammar) for _, part in turns[-2:])  # The last two see the most.
    return max(map(len, seen), default=0) + 1 + max(map(len, places), default=0)

  def _draw(
    self, last: Image, grammar: Grammar, transitions: Transitions
  ) -> Client[tuple[Part, Sequence[float]]]:
    if last.codes is None:
      return (yield from self._generate(last, grammar))
    words = words_of(self.episode.parts[-1])
    guess = transitions.draft(words, last.codes)
    part, scores = yield from self._generate(dataclasses.replace(last, codes=guess), grammar)
    if isinstance(part, Image) and part.codes is not None and (part.codes != guess).any():
      transitions.add(words, last.codes, part.codes)
    return part, scores

  def _generate(self, draft: Part, grammar: Grammar) -> Client[tuple[Part, Sequence[float]]]:
    processor, sep = self.processor, self.processor.vocabulary.sep
    if isinstance(draft, Latent):
      return (yield from self._think(len(draft.vectors), grammar)), ()
    is_blank = isinstance(draft, Image) and draft.source is None and draft.codes is None
    guess = [] if is_blank else processor.tokens([draft], self.episode)
    reply = yield from self._ask(self._places(draft, grammar), [*guess, sep])
    ids, scores, cut_off = tuple(reply.tokens), reply.token_log_probs, not reply.has_stopped
    if isinstance(draft, Text):
      return Text(processor.text.decode(ids), generated=True, ids=ids, cut_off=cut_off), scores
    shape, images = processor.code_shape(draft), processor.images
    slots = processor.image_format.slots(math.prod(shape))
    length = len(slots)
    drawn = (score for score, slot in zip(scores, slots, strict=False) if slot == CODE)
    scores = [*drawn, *scores[length:]]  # The frame's other tokens were forced.
    if cut_off:
      return Image(generated=True, ids=ids, cut_off=True), scores
    codes = processor.image_format.codes(ids, shape)
    pixels, caption = (
      functools.partial(images.decode_frame, codes),
      processor.text.decode(ids[length:]),
    )
    return Image(pixels, caption, generated=True, codes=codes, ids=ids), scores

  def _think(self, count: int, grammar: Grammar) -> Client[Part]:
    """Each vector is the last layer's state after the one before. No token is chosen."""
    vectors = list[np.ndarray]()
    for _ in range(count):
      reply = yield from self._ask(
        grammar.largest_frame[:1], (), vectors
      )  # A marker: it has no choice.
      if reply.hidden is None or not reply.passes:
        return Text(generated=True, cut_off=True)
      vectors.append(reply.hidden)
    return Latent(np.array(vectors), generated=True)

  def _ask(
    self, places: range, draft: Sequence[int], latent: Sequence[np.ndarray] | None = None
  ) -> Client[Reply]:
    vocabulary, known = self.processor.vocabulary, latent_vectors(self.episode)
    vectors = [*known, *(latent or ())]
    so_far = range(vocabulary.size + len(known), vocabulary.size + len(vectors))
    reply = yield Request(
      context=[*self.processor.context_tokens(self.episode), vocabulary.sep, *so_far],
      grammar_states=places,
      draft=draft,
      sample=self.sample,
      vectors=vectors if vectors or latent is not None else None,
    )
    self._passes += reply.passes
    self._log_probability += reply.log_probability
    return reply

  def _places(self, part: Part, grammar: Grammar) -> range:
    if isinstance(part, Latent):
      return range(len(part.vectors))
    steps = self.processor.task.steps_in_a_response(self.episode)
    words = grammar.words[: self.processor.max_tokens(steps) + 1]
    if isinstance(part, Text):
      return words
    if (codes := math.prod(self.processor.code_shape(part))) not in grammar.frames:
      raise ValueError("a picture to be drawn must have the size of the one before")
    return grammar.frames[codes]

  def _given(self, part: Part) -> Part:
    if isinstance(part, Image) and part.codes is None and not part.cut_off:
      return dataclasses.replace(part, generated=False, codes=self.processor.codes(part))
    return dataclasses.replace(part, generated=False) if part.generated else part


def run_all(
  model: ShardedWeights, rollouts: Sequence[Rollout], config: DecodeConfig
) -> Iterator[tuple[int, Trace]]:
  """Yields each rollout's index and trace. The longest start first, so the batch ends together."""
  order = sorted(range(len(rollouts)), key=lambda index: -len(rollouts[index].episode.actions))
  shards = sharding.batch_shards(model.mesh)  # Rows that they do not divide would be on all.
  fitting = model.cache_spec.traces_that_fit(config, hardware.free_bytes(model.mesh))
  rows = -(-min(batch_rows(len(rollouts)), fitting) // shards) * shards
  grammar = build_grammar(rollouts[0].processor, rollouts)
  slots = _cache_lengths(rollouts, grammar).__getitem__
  transitions = Transitions() if config.decoding == "draft" else None
  # Or one long problem would make all the others attend over its longer cache.
  for length, members in itertools.groupby(sorted(order, key=slots, reverse=True), slots):
    group = list(members)
    own = build_grammar(rollouts[0].processor, [rollouts[index] for index in group])
    takes_two = model.is_tiny and min(len(group), fitting) >= 2 * rows
    samplers = [Sampler(model, own, config, rows, length) for _ in range(1 + takes_two)]
    clients = (rollouts[index].run(own, transitions) for index in group)
    # The samples of a problem are neighbours, and count from 0.
    prompts = [index - rollouts[index].sample for index in group]
    for number, trace in take_turns(samplers, clients, prompts):
      yield group[number], trace
    del samplers  # Their caches go before the next ones come.


def _cache_lengths(rollouts: Sequence[Rollout], grammar: Grammar) -> list[int]:
  """Returns the cache length of each rollout. The samples of a problem share theirs.

  So do all the short ones, since another program would take longer to compile than it saves.
  """
  lengths = list[int]()
  for rollout in rollouts:
    is_another_sample = rollout.sample > 0 and lengths
    lengths.append(
      lengths[-1] if is_another_sample else cache_length(rollout.expected_slots(grammar))
    )
  shortest = max((length for length in lengths if length <= _SHORT_CACHE), default=0)
  return [max(length, shortest) for length in lengths]


def build_grammar(processor: Processor, rollouts: Sequence[Rollout] = ()) -> Grammar:
  """With the frames of every size up to theirs, so that other sets of sizes share a program."""
  longest = processor.max_tokens(processor.task.max_actions)
  most = max((each.frame_codes() for each in rollouts), default=math.prod(processor.images.shape))
  shapes = (math.prod(processor.images.shape_for(size)) for size in range(2, math.isqrt(most) + 1))
  return make_grammar(processor.image_format, most, longest, [x for x in shapes if x < most])


def batch_rows(rollouts: int) -> int:
  """A power of two, so that datasets of many sizes share a compiled program."""
  return min(hardware.current_profile().max_traces, 2 ** (rollouts - 1).bit_length())


EditFrame = Callable[[Sequence[Step]], ImageLike | Step | None]  # Two axes mean codes.
EditWords = Callable[[Episode], str | None]


@dataclasses.dataclass
class Hooks:
  """Of one trace. `steps` are the very objects that the hooks were shown."""

  processor: Processor
  frame: EditFrame | None = None
  words: EditWords | None = None
  on_step: Callable[[Step], object] | None = None
  steps: list[Step] = dataclasses.field(default_factory=list)
  has_edited: bool = False

  def __call__(self, episode: Episode) -> Part | None:
    last, decode = episode.parts[-1], self.processor.images.decode_frame
    if isinstance(last, Text) and self.words:
      if not isinstance(words := self.words(episode), str | None):
        raise ValueError(f"edit_words must return words or None; got {words!r:.60}")
      if words is None or words == last.text:
        return None
      self.has_edited = True
      return Text(words)
    if not isinstance(last, Image):
      return None
    step = collect_steps(episode, decode)[-1]
    if self.frame and (given := self.frame((*self.steps, step))) is not None:
      last, self.has_edited = self._replaced(last, given), True
      step = dataclasses.replace(step, codes=np.array(last.codes), caption=last.caption.strip())
    self.steps.append(step)
    if self.on_step:
      self.on_step(step)
    return last

  def _replaced(self, drawn: Image, given: ImageLike | Step) -> Image:
    caption = drawn.caption
    if isinstance(given, Step):
      if given.caption != caption.strip():  # Keep the space that ends a caption.
        caption = given.caption + caption[len(caption.rstrip()) :]
      given = given.codes
    if (
      callable(given)
      or isinstance(given, str | os.PathLike | PIL.Image.Image)
      or np.ndim(given) != 2
    ):
      return dataclasses.replace(encode_image(self.processor, given), caption=caption)
    codes = self.processor.check_codes(given)
    return Image(functools.partial(self.processor.images.decode_frame, codes), caption, codes=codes)
