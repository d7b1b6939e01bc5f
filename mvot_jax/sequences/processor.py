"""The `Processor`, which turns problems into episodes and episodes into tokens."""

import dataclasses
import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from mvot_jax.environments.simulator import ListTask
from mvot_jax.episode import Episode, Image, Latent, Text, last_image, words_of
from mvot_jax.sequences import contexts, methods
from mvot_jax.sequences.contexts import ContextPolicy, Separator
from mvot_jax.sequences.methods import Lengths, Method, MVoT, describe_cell
from mvot_jax.task import Problem, Task, Wording
from mvot_jax.tokenizers.codec import Codes, FrameCodec, check_codes
from mvot_jax.tokenizers.text import TextTokenizer
from mvot_jax.tokenizers.vocabulary import SEQUENTIAL, ImageFormat, Vocabulary, image_format_named

_STEP_TOKENS = 256  # A step's length, where neither a task's sentences nor its data give one.
_MIN_TEXT_TOKENS = 24
_NO_TASK = ListTask("", Wording(instruction="", actions={}, ending=""), max_actions=0)

Encode = Callable[[Image], Codes]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Processor:
  """A model's tasks, tokenizers, method and context policy.

  Attributes:
    tasks: The tasks that the model was trained on, by name and in its own words.
    task_name: The one of them that it is set up for. Weights from elsewhere have none.
    draw: The name of its image format.
    longest_text: The tokens in the longest text of the training data. It is measured only for
      users' own tasks and methods, whose wording does not give it.
  """

  tasks: Mapping[str, Task] = dataclasses.field(default_factory=dict)
  task_name: str = ""
  text: TextTokenizer
  images: FrameCodec
  vocabulary: Vocabulary
  method: Method = dataclasses.field(default_factory=MVoT)
  context: ContextPolicy = contexts.latest_frame
  draw: str = SEQUENTIAL
  longest_text: int = 0
  # An image's codes after 0, 1, ... round trips are cached for as long as its source exists.
  _cached_codes: weakref.WeakKeyDictionary[Any, list[Codes]] = dataclasses.field(
    default_factory=weakref.WeakKeyDictionary, init=False
  )
  _by_task: dict[str, "Processor"] = dataclasses.field(default_factory=dict, init=False)

  @property
  def task(self) -> Task:
    """The task that it is set up for."""
    return self.tasks.get(self.task_name, _NO_TASK)

  @property
  def has_free_form(self) -> bool:
    """True if one of its tasks has texts and images of any length and number."""
    return any(task.is_free_form for task in self.tasks.values())

  @functools.cached_property
  def image_format(self) -> ImageFormat:
    """The format that turns a frame's codes into tokens."""
    return image_format_named(self.draw)(self.vocabulary)

  @property
  def frame_length(self) -> int:
    """The number of tokens in the largest frame of training."""
    return len(self.image_format.slots(math.prod(self.images.shape)))

  @functools.cached_property
  def draws(self) -> bool:
    """True if its method generates frames."""
    return any(isinstance(part, Image) and part.generated for part in self._typical_episode.parts)

  @functools.cached_property
  def is_causal(self) -> bool:
    """True if each context of a typical episode extends the one before it."""
    return contexts.is_causal(self.context, self._typical_episode)

  @property
  def is_one_sequence(self) -> bool:
    """True if training reads a typical episode as one causal sequence, with no branches."""
    return self.is_causal and not (self.image_format.has_canvas and self.draws)

  @property
  def has_separators(self) -> bool:
    """True if its context policy keeps the separators between generated parts."""
    return Separator() in contexts.apply_policy(self.context, self._typical_episode)

  @functools.cached_property
  def sees_prompt(self) -> bool:
    """True if the prompt stays in the context to the end of a trace."""
    return contexts.sees_prompt(self.context, self._typical_episode)

  def for_task(self, name: str) -> "Processor":
    """Returns the processor set up for one of its tasks, or itself if it has none of that name."""
    if name == self.task_name or name not in self.tasks:
      return self
    if name not in self._by_task:
      self._by_task[name] = dataclasses.replace(self, task_name=name)
    return self._by_task[name]

  def with_tasks(self, tasks: Sequence[Task]) -> "Processor":
    """Returns a processor that has these tasks beside its others, and is set up for the first."""
    by_name = {**self.tasks, **{task.name: task for task in tasks}}
    images = self.images.with_stretching(not all(task.has_margins for task in by_name.values()))
    return dataclasses.replace(self, tasks=by_name, task_name=tasks[0].name, images=images)

  def for_noisy_files(self) -> "Processor":
    """Returns a processor that trains on images which its tile codes only approximate.

    It still refuses a user's image that sampling would refuse.
    """
    quantizer = self.images.quantizer.for_noisy_files(checks_cells=not self.task.has_margins)
    return dataclasses.replace(self, images=dataclasses.replace(self.images, quantizer=quantizer))

  def episode(self, problem: Problem) -> Episode:
    """Returns the problem's true trace, as the method trains on it."""
    processor = self.for_task(problem.task)
    if processor is not self:
      return processor.episode(problem)
    episode = self.method.episode(self.task.true_episode(problem))
    if not isinstance(episode, Episode):
      raise ValueError(f"{self.method.name}.episode must return an Episode; got {episode!r:.60}")
    if not self.method.is_built_in:
      self._check_can_be_sampled(episode)
    return episode

  def context_tokens(self, episode: Episode, encode: Encode | None = None) -> list[int]:
    """Returns the ids that the model reads before the next part, in training and in sampling."""
    context = contexts.apply_policy(self.context, episode)
    return [*self.vocabulary.opening, *self.tokens(context, episode, encode)]

  def part_opening(self, episode: Episode) -> tuple[int, ...]:
    """Returns the ids between the context and the next generated part."""
    handover, sep = self.vocabulary.handover, (self.vocabulary.sep,)
    if handover == sep or Separator() in contexts.apply_policy(self.context, episode):
      return sep
    return handover

  def tokens(
    self, items: contexts.Context, episode: Episode, encode: Encode | None = None
  ) -> list[int]:
    """Returns the ids of some of an episode's parts. Latent vector n has `vocabulary.size + n`."""
    ids = list[int]()
    separator = self.vocabulary.handover
    for item in items:
      if isinstance(item, Separator):
        ids += separator
        separator = (self.vocabulary.sep,)
      elif isinstance(item, Latent):
        if item not in episode.parts:
          raise ValueError("a context policy must return the episode's own Latent, not a copy")
        earlier = latent_vectors(episode.before(episode.parts.index(item)))
        first = self.vocabulary.size + len(earlier)
        ids += range(first, first + len(item.vectors))
      elif not isinstance(item, Text | Image):
        raise ValueError(f"a context policy must return parts and separators; got {item!r:.60}")
      elif item.cut_off:
        ids += item.ids or ()
      elif isinstance(item, Text):
        ids += self._text_tokens(item.text, item.ids)
      else:
        frame = self.image_format.tokens((encode or self.codes)(item))
        ids += [*frame, *self._text_tokens(item.caption, (item.ids or ())[len(frame) :])]
    return ids

  def canvas_tokens(
    self, episode: Episode, frame: Image, encode: Encode | None = None
  ) -> list[int]:
    """Returns the ids that the model reads while it draws `frame` next, if they are not its own.

    They spell the episode's last image, or only the first code if it has none of that shape.
    """
    if not self.image_format.has_canvas:
      return []
    last = last_image(episode.parts)
    if last and (frame.cut_off or self.code_shape(last) == self.code_shape(frame)):
      return self.image_format.tokens((encode or self.codes)(last))
    return self.image_format.tokens(self.blank_codes(frame))

  def codes(self, image: Image, round_trips: int = 0, exactly: bool = False) -> Codes:
    """Returns an image's codes after `round_trips` decodings and re-encodings. They are cached."""
    if image.codes is not None:
      by_trips = [self.check_codes(image.codes)]
    elif image.source in self._cached_codes:
      by_trips = self._cached_codes[image.source]
    else:
      by_trips = [self.images.encode_known_frame(image.pixels, image.size, exactly)]
      self._cached_codes[image.source] = by_trips
    while len(by_trips) <= round_trips:
      by_trips.append(self.images.round_trip(by_trips[-1]))
    return by_trips[round_trips]

  def training_codes(self, image: Image, round_trips: int = 0) -> Codes:
    """Returns what `codes` does, but refuses an image that exact tile codes cannot reconstruct."""
    return self.codes(image, round_trips, exactly=True)

  def blank_codes(self, image: Image, round_trips: int = 0) -> Codes:
    """Returns zeros in the shape of an image's codes, for when only lengths matter."""
    return np.zeros(self.code_shape(image), np.int32)

  def code_shape(self, image: Image) -> tuple[int, int]:
    """Returns the rows and columns of an image's codes, without encoding it."""
    return self.images.shape_for(image.size if image.codes is None else len(image.codes))

  def check_codes(self, codes: Codes) -> Codes:
    """Returns a frame's codes as int64, and refuses a wrong shape or an unknown code."""
    codes, count = np.asarray(codes), self.vocabulary.num_codes
    shape = self.images.shape_for(len(codes) if codes.ndim else None)
    if codes.shape != shape:
      raise ValueError(f"codes must have shape {shape}; got {codes.shape}")
    # Every context checks its frames, so the usual case takes one reduction.
    if codes.dtype == np.int64 and codes.view(np.uint64).max() < count:
      return codes
    return check_codes(codes[None], count)[0].astype(int)

  def max_tokens(self, actions: int) -> int:
    """Returns the most tokens of text in one generated part, for a list of so many actions."""
    allowed = self.method.max_tokens(self._text_lengths._replace(actions=actions))
    longest = self.longest_text
    if not longest and not self.method.is_built_in:
      longest = _STEP_TOKENS
    return max(_MIN_TEXT_TOKENS, allowed, 2 * longest)

  @functools.cached_property
  def _typical_episode(self) -> Episode:
    return methods.typical_episode(self.task, self.method, "Go.")

  @functools.cached_property
  def _text_lengths(self) -> Lengths:
    """The token counts of the task's texts, for a prompt that lists no actions."""
    wording, encode = self.task.wording, self.text.encode
    if not wording.actions:
      return Lengths(_STEP_TOKENS, caption=0, cell=0, actions=0)
    sentences = [self.task.ending_text(0, "A"), *wording.actions.values()]
    longest = max(len(encode(sentence)) for sentence in sentences)
    try:
      cell = len(encode(describe_cell((1, 1)) + wording.first_caption))
    except ValueError:  # A small model that never learned to write cells cannot spell one.
      cell = 0
    return Lengths(longest, len(encode(wording.first_caption)), cell, actions=0)

  def _check_can_be_sampled(self, episode: Episode) -> None:
    """Refuses a training episode that is longer than sampling would let a trace grow."""
    generated = [part for part in episode.trace if part.generated]
    texts = sum(isinstance(part, Text) for part in generated)
    tokens = max((len(self.text.encode(words_of(part))) for part in generated), default=0)
    for name, needed, allowed in (
      ("max_texts", texts, methods.rollout_limits(self.task, self.method, episode)[0]),
      ("max_tokens", tokens, self.max_tokens(self.task.max_steps(episode))),
    ):
      if needed > allowed:
        raise ValueError(
          f"{self.method.name}.{name} allows {allowed}, but an episode needs {needed}; override it"
        )

  def _text_tokens(self, text: str, sampled: Sequence[int] | None) -> Sequence[int]:
    """Returns the sampled ids if they still spell the text, and else the text's encoding."""
    return sampled if sampled and self.text.decode(sampled) == text else self.text.encode(text)


def latent_vectors(episode: Episode) -> list[Float[np.ndarray, " D"]]:
  """Returns the vectors of all of an episode's `Latent` parts, in order."""
  return [vector for part in episode.parts if isinstance(part, Latent) for vector in part.vectors]


def shared_prefix_length(a: Sequence[object], b: Sequence[object]) -> int:
  """Returns how many items two sequences have in common at their start."""
  differences = itertools.compress(itertools.count(), map(operator.ne, a, b))
  return next(differences, min(len(a), len(b)))
