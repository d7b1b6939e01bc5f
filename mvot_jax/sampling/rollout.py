"""Rollouts. For MVoT that is Equations 1 and 2: write a step, draw it, read the drawing, repeat."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
import PIL.Image

from mvot_jax.episode import Episode, Image, Latent, Part, Text, last_image, words_of
from mvot_jax.model import hardware, sharding
from mvot_jax.model.canvas_config import LocalConfig
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.decode_loop import ShardedWeights
from mvot_jax.sampling.local_sampler import LocalSampler
from mvot_jax.sampling.refining import draw_and_refine
from mvot_jax.sampling.sampler import Client, Reply, Request, Sampler, cache_length, take_turns
from mvot_jax.sampling.speculative import Transitions
from mvot_jax.sampling.trace import Step, Trace, collect_steps, make_trace
from mvot_jax.sequences import methods
from mvot_jax.sequences.batch import round_up
from mvot_jax.sequences.processor import Processor, latent_vectors
from mvot_jax.sequences.prompts import ImageLike, encode_image
from mvot_jax.tokenizers.vocabulary import CODE, Grammar, make_grammar

_SHORT_CACHE = 256
_PACKED_CACHE_STEP = 512

EditFrame = Callable[[Sequence[Step]], ImageLike | Step | None]  # An array of two axes is codes.
EditWords = Callable[[Episode], str | None]
_SampledPart = Client[tuple[Part, Sequence[float]]]  # With each sampled token's log probability.


@dataclasses.dataclass
class Rollout:
  """An episode that is being continued. All the parts that it starts with count as given.

  Attributes:
    sample: Which of the seed's independent samples to generate.
    edit: Called after each generated part. It may return a part to be given in its place.
    max_parts: If set, it stops after generating this many.
    is_greedy: Whether it samples at temperature 0. If so, a loop ends it with no answer.
    refine: The most refining passes for a frame that is drawn on a canvas.
  """

  processor: Processor
  episode: Episode
  sample: int = 0
  edit: Callable[[Episode], Part | None] | None = None
  max_parts: int | None = None
  is_greedy: bool = False
  refine: int = 0
  _passes: int = dataclasses.field(default=0, init=False)
  _log_probability: float = dataclasses.field(default=0.0, init=False)

  def __post_init__(self) -> None:
    parts = tuple(map(self._as_given, self.episode.parts))
    self.episode = dataclasses.replace(self.episode, parts=parts)

  def run(self, grammar: Grammar, transitions: Transitions | None = None) -> Client[Trace]:
    """Asks the sampler for each part that the method wants next, and returns the finished trace."""
    method, task, start = self.processor.method, self.processor.task, self.episode
    texts_left, max_length = methods.rollout_limits(task, method, self.episode)
    parts_left = max_length if self.max_parts is None else self.max_parts
    token_log_probs = list[float]()
    seen_contexts = set[Hashable]()
    while texts_left and parts_left and len(self.episode.parts) < max_length:
      if (wanted := method.next_part(self.episode)) is None:
        break
      if not isinstance(wanted, Part):
        raise ValueError(f"{method.name}.next_part must return a part or None; got {wanted!r:.60}")
      if not wanted.generated:
        self.episode = self.episode.then(self._as_given(wanted))
        continue
      may_loop = self.is_greedy and isinstance(wanted, Text)
      if may_loop and task.is_stuck(self._context_hash, seen_contexts):
        break
      draft = methods.draft_part(task, self.episode, wanted)
      if transitions and draft is not wanted and isinstance(draft, Image):
        part, log_probs = yield from self._sample_with_transitions(draft, grammar, transitions)
      else:
        part, log_probs = yield from self._sample_part(draft, grammar)
      is_cut_off = not isinstance(part, Latent) and part.cut_off
      edited = self.edit(self.episode.then(part)) if self.edit and not is_cut_off else None
      if edited is None or edited is part:
        token_log_probs += log_probs
      else:
        part = self._as_given(edited)
        seen_contexts.clear()
      self.episode = self.episode.then(part)
      if is_cut_off:
        break
      parts_left -= 1
      if isinstance(part, Text):
        texts_left -= 1
    finished, self.episode = self.episode, start  # Only the caller decides to keep a long trace.
    return make_trace(
      self.processor, finished, token_log_probs, self._log_probability, self._passes
    )

  def codes_per_frame(self) -> int:
    """Returns the number of codes in the episode's last frame. Later frames have as many."""
    return math.prod(self.processor.code_shape(last_image(self.episode.parts) or Image()))

  def expected_cache_slots(self, grammar: Grammar) -> int:
    """Returns the most cache slots that the rollout needs if the model accepts every draft."""
    processor = self.processor
    expected = methods.expected_episode(processor.task, processor.method, self.episode)
    generated = [i for i, part in enumerate(expected.parts) if part.generated][: self.max_parts]
    last_two = generated[-2:]  # These have the longest contexts.
    read = (processor.context_tokens(expected.before(i), processor.blank_codes) for i in last_two)
    written = (self._grammar_states(expected.parts[i], grammar) for i in last_two)
    opening = len(processor.vocabulary.handover)
    return max(map(len, read), default=0) + opening + max(map(len, written), default=0)

  def _sample_part(self, draft: Part, grammar: Grammar) -> _SampledPart:
    """Samples a part of the draft's kind. The draft's content only speeds decoding up."""
    processor = self.processor
    if isinstance(draft, Latent):
      part = yield from self._sample_latent(len(draft.vectors), grammar)
      return part, ()
    is_blank = isinstance(draft, Image) and draft.source is None and draft.codes is None
    draft_ids = [] if is_blank else processor.tokens([draft], self.episode)
    states = self._grammar_states(draft, grammar)
    canvas = processor.canvas_tokens(self.episode, draft) if isinstance(draft, Image) else ()
    reply = yield from self._request(states, [*draft_ids, processor.vocabulary.sep], canvas=canvas)
    ids, log_probs = tuple(reply.tokens), reply.token_log_probs
    if isinstance(draft, Text):
      text = processor.text.decode(ids)
      return Text(text, generated=True, ids=ids, cut_off=not reply.has_stopped), log_probs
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
    self, previous: Image, grammar: Grammar, transitions: Transitions
  ) -> _SampledPart:
    """Samples a frame, with a draft that applies a recorded transition to the previous frame.

    If the model's frame differs from the draft, the new transition is recorded.
    """
    if previous.codes is None:
      return (yield from self._sample_part(previous, grammar))
    words = words_of(self.episode.parts[-1])
    guess = transitions.draft(words, previous.codes)
    draft = dataclasses.replace(previous, codes=guess)
    part, log_probs = yield from self._sample_part(draft, grammar)
    if isinstance(part, Image) and part.codes is not None and (part.codes != guess).any():
      transitions.add(words, previous.codes, part.codes)
    return part, log_probs

  def _sample_latent(self, count: int, grammar: Grammar) -> Client[Part]:
    """Generates `count` latent vectors, each the final hidden state of the position before it."""
    marker_state = grammar.largest_frame[:1]  # It allows one token, so nothing is chosen.
    vectors = list[np.ndarray]()
    for _ in range(count):
      reply = yield from self._request(marker_state, (), vectors)
      if reply.hidden is None or not reply.passes:
        return Text(generated=True, cut_off=True)
      vectors.append(reply.hidden)
    return Latent(np.array(vectors), generated=True)

  def _request(
    self,
    states: range,
    draft: Sequence[int],
    new_vectors: Sequence[np.ndarray] | None = None,
    canvas: Sequence[int] = (),
  ) -> Client[Reply]:
    """Asks the sampler for the tokens that follow the episode so far and any `new_vectors`."""
    vocabulary = self.processor.vocabulary
    old_vectors = latent_vectors(self.episode)
    vectors = [*old_vectors, *(new_vectors or ())]
    new_ids = range(vocabulary.size + len(old_vectors), vocabulary.size + len(vectors))
    context = self.processor.context_tokens(self.episode)
    request = Request(
      context=[*context, *self.processor.part_opening(self.episode), *new_ids],
      grammar_states=states,
      draft=draft,
      canvas=canvas,
      sample=self.sample,
      vectors=vectors if vectors or new_vectors is not None else None,
    )
    if canvas and self.refine:
      reply = yield from draw_and_refine(request, self.refine, vocabulary.pad)
    else:
      reply = yield request
    self._passes += reply.passes
    self._log_probability += reply.log_probability
    return reply

  def _grammar_states(self, part: Part, grammar: Grammar) -> range:
    """Returns the grammar's states for sampling a part, one for each token that it may have."""
    if isinstance(part, Latent):
      return range(len(part.vectors))
    if isinstance(part, Text):
      steps = self.processor.task.steps_in_a_response(self.episode)
      return grammar.words[: self.processor.max_tokens(steps) + 1]
    num_codes = math.prod(self.processor.code_shape(part))
    if num_codes not in grammar.frames:
      raise ValueError("a picture to be drawn must have the size of the one before")
    return grammar.frames[num_codes]

  def _context_hash(self) -> int:
    """Returns a hash of the tokens that the model reads next."""
    return hash(tuple(self.processor.context_tokens(self.episode)))

  def _as_given(self, part: Part) -> Part:
    """Returns the part marked as not generated, and with its codes if it is an image."""
    if isinstance(part, Image) and part.codes is None and not part.cut_off:
      return dataclasses.replace(part, generated=False, codes=self.processor.codes(part))
    return dataclasses.replace(part, generated=False) if part.generated else part


def run_all(
  model: ShardedWeights, rollouts: Sequence[Rollout], config: DecodeConfig
) -> Iterator[tuple[int, Trace]]:
  """Runs rollouts in batches, and yields each one's index and trace as soon as it ends."""
  processor = rollouts[0].processor
  if _can_sample_locally(model, rollouts, config):
    grammar = build_grammar(processor, rollouts)
    yield from LocalSampler(model, grammar).run([rollout.run(grammar) for rollout in rollouts])
    return
  lengths = _cache_lengths(rollouts, build_grammar(processor, rollouts))
  free = hardware.free_bytes(model.mesh)
  max_traces = model.cache_spec.traces_that_fit(config, free, max(lengths))
  # A batch that the shards do not divide would be copied to every device.
  rows = round_up(min(batch_rows(len(rollouts)), max_traces), sharding.batch_shards(model.mesh))
  if model.packs_passes(config, rows):  # Those read only the filled slots, so one length serves.
    lengths = [round_up(max(lengths), _PACKED_CACHE_STEP)] * len(lengths)
  drafts_frames = config.decoding == "draft" and not processor.image_format.has_canvas
  transitions = Transitions() if drafts_frames else None
  # The rollouts with the most actions start first, so that a batch's rows end together.
  order = sorted(range(len(rollouts)), key=lambda index: -len(rollouts[index].episode.actions))
  # Each cache length has its own batches, so that short problems do not attend over a long cache.
  for length in sorted(set(lengths), reverse=True):
    group = [index for index in order if lengths[index] == length]
    grammar = build_grammar(processor, [rollouts[index] for index in group])
    num_samplers = 2 if model.is_tiny and min(len(group), max_traces) >= 2 * rows else 1
    samplers = [Sampler(model, grammar, config, rows, length) for _ in range(num_samplers)]
    clients = (rollouts[index].run(grammar, transitions) for index in group)
    # The samples of a problem are neighbours, and count from 0.
    prompts = [index - rollouts[index].sample for index in group]
    for number, trace in take_turns(samplers, clients, prompts):
      yield group[number], trace
    del samplers  # This frees their caches before the next ones are made.


def _can_sample_locally(
  model: ShardedWeights, rollouts: Sequence[Rollout], config: DecodeConfig
) -> bool:
  """Returns whether a `LocalSampler` serves: it is greedy, and reads no latent vectors."""
  if not isinstance(model.config, LocalConfig) or not rollouts[0].processor.method.is_built_in:
    return False
  has_latents = any(latent_vectors(rollout.episode) for rollout in rollouts)
  return config.decoding == "draft" and not (config.sampling() or has_latents)


def build_grammar(processor: Processor, rollouts: Sequence[Rollout] = ()) -> Grammar:
  """Returns the grammar of the words and the frames that the rollouts may generate.

  It also has the frames of every smaller grid, so that other sets of sizes share a program.
  """
  text_tokens = processor.max_tokens(processor.task.max_actions)
  in_training = math.prod(processor.images.shape)
  largest = max((rollout.codes_per_frame() for rollout in rollouts), default=in_training)
  sizes = range(2, math.isqrt(largest) + 1)
  counts = (math.prod(processor.images.shape_for(size)) for size in sizes)
  smaller = [count for count in counts if count < largest]
  return make_grammar(processor.image_format, largest, text_tokens, smaller)


def batch_rows(rollouts: int) -> int:
  """Returns the rows of a batch: a power of two, so that many datasets share a compiled program."""
  return min(hardware.current_profile().max_traces, 2 ** (rollouts - 1).bit_length())


def _cache_lengths(rollouts: Sequence[Rollout], grammar: Grammar) -> list[int]:
  """Returns the cache length of each rollout. The samples of a problem share theirs."""
  lengths = list[int]()
  for rollout in rollouts:
    if rollout.sample > 0 and lengths:
      lengths.append(lengths[-1])
    else:
      lengths.append(cache_length(rollout.expected_cache_slots(grammar)))
  # All short caches share one length, since compiling another program takes more time than a
  # shorter cache saves.
  shortest = max((length for length in lengths if length <= _SHORT_CACHE), default=0)
  return [max(length, shortest) for length in lengths]


@dataclasses.dataclass
class Hooks:
  """The callbacks of one call of `Model.solve`, joined into a rollout's `edit` function.

  Attributes:
    steps: The steps so far, as the very objects that the callbacks were shown.
    has_edited: Whether a callback has replaced a text or a frame.
  """

  processor: Processor
  edit_frame: EditFrame | None = None
  edit_words: EditWords | None = None
  on_step: Callable[[Step], object] | None = None
  steps: list[Step] = dataclasses.field(default_factory=list)
  has_edited: bool = False

  def __call__(self, episode: Episode) -> Part | None:
    """Shows the callbacks the episode's last part, and returns the part to keep in its place.

    None means that the last part stays as it is.
    """
    part = episode.parts[-1]
    if isinstance(part, Text) and self.edit_words:
      words = self.edit_words(episode)
      if not isinstance(words, str | None):
        raise ValueError(f"edit_words must return words or None; got {words!r:.60}")
      if words is None or words == part.text:
        return None
      self.has_edited = True
      return Text(words)
    if not isinstance(part, Image):
      return None
    # A step is at most the last few parts, and collecting all of them would take quadratic time.
    trace = episode.trace
    first = next((i for i in range(len(trace) - 2, 0, -1) if isinstance(trace[i], Image)), 0)
    recent = episode.with_trace(trace[first:])
    step = collect_steps(recent, self.processor.images.decode_frame)[-1]
    replacement = self.edit_frame((*self.steps, step)) if self.edit_frame else None
    if replacement is not None:
      self.has_edited = True
      part = self._to_frame(replacement, part.caption)
      step = dataclasses.replace(step, codes=np.array(part.codes), caption=part.caption.strip())
    self.steps.append(step)
    if self.on_step:
      self.on_step(step)
    return part

  def _to_frame(self, given: ImageLike | Step, caption: str) -> Image:
    """Returns the frame for the image, the codes or the step that `edit_frame` gave."""
    if isinstance(given, Step):
      if given.caption != caption.strip():  # The space that ends a caption is kept.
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
