"""Rollouts. For MVoT that is Equations 1 and 2: write a step, draw it, read the drawing, repeat."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
import PIL.Image

from mvot_jax.episode import Episode, Image, Part, Text, last_image
from mvot_jax.model import hardware, sharding
from mvot_jax.model.canvas_config import LocalConfig
from mvot_jax.model.centred_config import CentredConfig
from mvot_jax.sampling.centred_sampler import CentredSampler
from mvot_jax.sampling.clients import Client
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.decode_loop import ShardedWeights
from mvot_jax.sampling.local_sampler import LocalSampler
from mvot_jax.sampling.parts import PartSampler, as_given, is_cut_off, next_wanted
from mvot_jax.sampling.sampler import Sampler, cache_length, take_turns
from mvot_jax.sampling.speculative import Transitions
from mvot_jax.sampling.trace import Step, Trace, collect_steps, make_trace
from mvot_jax.sequences import methods
from mvot_jax.sequences.batch import round_up
from mvot_jax.sequences.processor import Processor, latent_vectors
from mvot_jax.sequences.prompts import ImageLike, encode_image
from mvot_jax.tokenizers.vocabulary import Grammar, make_grammar

_SHORT_CACHE = 256
_LOCAL_SAMPLERS: dict[type, type[LocalSampler | CentredSampler]] = {
  LocalConfig: LocalSampler,
  CentredConfig: CentredSampler,
}
_PACKED_CACHE_STEP = 512

EditFrame = Callable[[Sequence[Step]], ImageLike | Step | None]  # An array of two axes is codes.
EditWords = Callable[[Episode], str | None]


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

  def __post_init__(self) -> None:
    parts = tuple(as_given(self.processor, part) for part in self.episode.parts)
    self.episode = dataclasses.replace(self.episode, parts=parts)

  def run(self, grammar: Grammar, transitions: Transitions | None = None) -> Client[Trace]:
    """Asks the sampler for each part that the method wants next, and returns the finished trace."""
    processor, task, start = self.processor, self.processor.task, self.episode
    parts = PartSampler(processor, grammar, transitions, self.sample, self.refine)
    texts_left, max_length = methods.rollout_limits(task, processor.method, self.episode)
    parts_left = max_length if self.max_parts is None else self.max_parts
    token_log_probs = list[float]()
    seen_contexts = set[Hashable]()
    while texts_left and parts_left and len(self.episode.parts) < max_length:
      if (wanted := next_wanted(processor, self.episode)) is None:
        break
      if not wanted.generated:
        self.episode = self.episode.then(as_given(processor, wanted))
        continue
      may_loop = self.is_greedy and isinstance(wanted, Text)
      if may_loop and task.is_stuck(self._context_hash, seen_contexts):
        break
      part, log_probs = yield from parts.generate(self.episode, wanted)
      edited = self.edit(self.episode.then(part)) if self.edit and not is_cut_off(part) else None
      if edited is None or edited is part:
        token_log_probs += log_probs
      else:
        part = as_given(processor, edited)
        seen_contexts.clear()
      self.episode = self.episode.then(part)
      if is_cut_off(part):
        break
      parts_left -= 1
      if isinstance(part, Text):
        texts_left -= 1
    finished, self.episode = self.episode, start  # Only the caller decides to keep a long trace.
    return make_trace(processor, finished, token_log_probs, parts.log_probability, parts.passes)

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
    parts = PartSampler(processor, grammar)
    written = (parts.grammar_states(self.episode, expected.parts[i]) for i in last_two)
    opening = len(processor.vocabulary.handover)
    return max(map(len, read), default=0) + opening + max(map(len, written), default=0)

  def _context_hash(self) -> int:
    """Returns a hash of the tokens that the model reads next."""
    return hash(tuple(self.processor.context_tokens(self.episode)))


def run_all(
  model: ShardedWeights, rollouts: Sequence[Rollout], config: DecodeConfig
) -> Iterator[tuple[int, Trace]]:
  """Runs rollouts in batches, and yields each one's index and trace as soon as it ends."""
  processor = rollouts[0].processor
  if local := local_sampler_class(model, processor, [x.episode for x in rollouts], config):
    grammar = build_grammar(processor, rollouts)
    sampler = local(model, grammar, is_alone=len(rollouts) == 1)
    yield from sampler.run([rollout.run(grammar) for rollout in rollouts])
    return
  lengths = _cache_lengths(rollouts, build_grammar(processor, rollouts))
  rows, max_traces = rows_that_fit(model, config, batch_rows(len(rollouts)), max(lengths))
  if model.packs_passes(config, rows):  # Those read only the filled slots, so one length serves.
    lengths = [round_up(max(lengths), _PACKED_CACHE_STEP)] * len(lengths)
  transitions = new_transitions(processor, config)
  # The rollouts with the most actions start first, so that a batch's rows end together.
  order = sorted(range(len(rollouts)), key=lambda index: -len(rollouts[index].episode.actions))
  # Each cache length has its own batches, so that short problems do not attend over a long cache.
  for length in sorted(set(lengths), reverse=True):
    group = [index for index in order if lengths[index] == length]
    grammar = build_grammar(processor, [rollouts[index] for index in group])
    num_samplers = 2 if model.is_tiny and min(len(group), max_traces) >= 2 * rows else 1
    samplers = [Sampler(model, grammar, config, rows, length) for _ in range(num_samplers)]
    clients = (rollouts[index].run(grammar, transitions) for index in group)
    for number, trace in take_turns(samplers, clients):
      yield group[number], trace
    del samplers  # This frees their caches before the next ones are made.


def rows_that_fit(
  model: ShardedWeights, config: DecodeConfig, wanted: int, slots: int
) -> tuple[int, int]:
  """Returns the rows for a sampler, up to about `wanted`, and how many traces fit in memory."""
  most = model.cache_spec.traces_that_fit(config, hardware.free_bytes(model.mesh), slots)
  # A batch that the shards do not divide would be copied to every device.
  return round_up(min(wanted, most), sharding.batch_shards(model.mesh)), most


def new_transitions(processor: Processor, config: DecodeConfig) -> Transitions | None:
  """Returns an empty store to draft frames by, or None if frames are not drafted."""
  drafts_frames = config.decoding == "draft" and not processor.image_format.has_canvas
  return Transitions() if drafts_frames else None


def local_sampler_class(
  model: ShardedWeights, processor: Processor, episodes: Sequence[Episode], config: DecodeConfig
) -> type[LocalSampler | CentredSampler] | None:
  """Returns the faster sampler of a local rule, if one serves. It is greedy, with no latents."""
  local = _LOCAL_SAMPLERS.get(type(model.config))
  if not (local and processor.method.is_built_in and config.decoding == "draft"):
    return None
  if not processor.images.quantizer.is_square:  # It would attend to all of a learned codebook.
    return None
  return None if config.sampling() or any(map(latent_vectors, episodes)) else local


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
      part = given_frame(self.processor, replacement, part.caption)
      step = dataclasses.replace(step, codes=np.array(part.codes), caption=part.caption.strip())
    self.steps.append(step)
    if self.on_step:
      self.on_step(step)
    return part


def given_frame(processor: Processor, given: ImageLike | Step, caption: str) -> Image:
  """Returns the frame for a user's image, codes or step, which replaces one with this caption."""
  if isinstance(given, Step):
    if given.caption != caption.strip():  # The space that ends a caption is kept.
      caption = given.caption + caption[len(caption.rstrip()) :]
    given = given.codes
  if (
    callable(given) or isinstance(given, str | os.PathLike | PIL.Image.Image) or np.ndim(given) != 2
  ):
    return dataclasses.replace(encode_image(processor, given), caption=caption)
  codes = processor.check_codes(given)
  return Image(functools.partial(processor.images.decode_frame, codes), caption, codes=codes)
