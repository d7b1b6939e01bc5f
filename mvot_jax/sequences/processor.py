"""Everything that stands between a problem and its tokens."""

import dataclasses
import functools
import itertools
import math
import operator
import os
import typing
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
from etils import epath
from jaxtyping import Float

from mvot_jax.environments.simulator import ListTask
from mvot_jax.episode import Episode, Frame, Image, Latent, Text, words_of
from mvot_jax.io import image_files
from mvot_jax.sequences import contexts, methods
from mvot_jax.sequences.contexts import ContextPolicy, Separator
from mvot_jax.sequences.methods import Lengths, Method, MVoT, describe_cell
from mvot_jax.task import Problem, Task, Wording
from mvot_jax.tokenizers.codec import Codes, FrameCodec, check_codes
from mvot_jax.tokenizers.text import TextTokenizer, UnfamiliarInputError
from mvot_jax.tokenizers.vocabulary import CodeByCode, ImageFormat, Vocabulary

_STEP_TOKENS = 256  # For a step's words, where neither a task's sentences nor its data tell.
_MIN_TEXT_TOKENS = 24
_NO_TASK = ListTask("", Wording(instruction="", actions={}, ending=""), max_actions=0)

Encode = Callable[[Image], Codes]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Processor:
  """A model's tasks, tokenizers, method and context policy.

  Attributes:
    tasks: By name, the tasks that the model was trained on, in its own words.
    task_name: The one of them that it is set up for. Weights from elsewhere have none.
    longest_text: In tokens, where the wording does not tell: for users' own tasks and methods.
  """

  tasks: Mapping[str, Task] = dataclasses.field(default_factory=dict)
  task_name: str = ""
  text: TextTokenizer
  images: FrameCodec
  vocabulary: Vocabulary
  method: Method = dataclasses.field(default_factory=MVoT)
  context: ContextPolicy = contexts.latest_frame
  longest_text: int = 0
  # For as long as an image's source lives, its codes after 0, 1, ... round trips.
  _known: weakref.WeakKeyDictionary[Any, list[Codes]] = dataclasses.field(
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
    """How its frames are spelled."""
    return CodeByCode(self.vocabulary)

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

  def episode(self, problem: Problem) -> Episode:
    """The problem's true trace, as the method trains on it."""
    if (other := self.for_task(problem.task)) is not self:
      return other.episode(problem)
    episode = self.method.episode(self.task.true_episode(problem))
    if not isinstance(episode, Episode):
      raise ValueError(f"{self.method.name}.episode must return an Episode; got {episode!r:.60}")
    if not self.method.is_built_in:
      self._check_can_be_sampled(episode)
    return episode

  def context_tokens(self, episode: Episode, encode: Encode | None = None) -> list[int]:
    """What the model reads before the part that follows `episode`, in training and in sampling."""
    return [
      self.vocabulary.bos,
      *self.tokens(contexts.apply_policy(self.context, episode), episode, encode),
    ]

  def tokens(
    self, items: contexts.Context, episode: Episode, encode: Encode | None = None
  ) -> list[int]:
    """The ids of some of an episode's parts. Its nth latent vector is `vocabulary.size + n`."""
    ids = list[int]()
    for item in items:
      if isinstance(item, Separator):
        ids.append(self.vocabulary.sep)
      elif isinstance(item, Latent):
        if item not in episode.parts:
          raise ValueError("a context policy must return the episode's own Latent, not a copy")
        first = self.vocabulary.size + len(
          latent_vectors(episode.before(episode.parts.index(item)))
        )
        ids += range(first, first + len(item.vectors))
      elif not isinstance(item, Text | Image):
        raise ValueError(f"a context policy must return parts and separators; got {item!r:.60}")
      elif item.cut_off:
        ids += item.ids or ()
      elif isinstance(item, Text):
        ids += self._spelled(item.text, item.ids)
      else:
        frame = self.image_format.tokens((encode or self.codes)(item))
        ids += [*frame, *self._spelled(item.caption, item.ids and item.ids[len(frame) :])]
    return ids

  def training_codes(self, image: Image, round_trips: int = 0) -> Codes:
    """Returns what `codes` does, but refuses an image that exact tile codes cannot reconstruct."""
    return self.codes(image, round_trips, exactly=True)

  def for_noisy_files(self) -> "Processor":
    """Returns one that trains on noisy files, and of a user's refuses only what `encode` would."""
    quantizer = self.images.quantizer.for_noisy_files(checks_cells=not self.task.has_margins)
    return dataclasses.replace(self, images=dataclasses.replace(self.images, quantizer=quantizer))

  def codes(self, image: Image, round_trips: int = 0, exactly: bool = False) -> Codes:
    """Returns an image's codes after so many round trips through the tokenizer."""
    known = self._known.get(image.source) if image.codes is None and image.source else None
    if image.codes is not None:
      known = [self.check_codes(image.codes)]
    elif known is None:
      codes = self.images.encode_known_frame(image.pixels, image.size, exactly)
      known = self._known[image.source] = [codes]
    while len(known) <= round_trips:
      known.append(self.images.round_trip(known[-1]))
    return known[round_trips]

  def check_codes(self, codes: Codes) -> Codes:
    codes, count = np.asarray(codes), self.vocabulary.num_codes
    if codes.shape != (shape := self.images.shape_for(len(codes) if codes.ndim else None)):
      raise ValueError(f"codes must have shape {shape}; got {codes.shape}")
    # Every context checks its frames, so the usual case takes one reduction.
    if codes.dtype == np.int64 and codes.view(np.uint64).max() < count:
      return codes
    return check_codes(codes[None], count)[0].astype(int)

  def blank_codes(self, image: Image, *_: object) -> Codes:
    """Stands in for a picture's codes, where only lengths matter."""
    return np.zeros(self.code_shape(image), np.int32)

  def code_shape(self, image: Image) -> tuple[int, int]:
    return self.images.shape_for(image.size if image.codes is None else len(image.codes))

  @property
  def frame_length(self) -> int:
    """The tokens of the largest frame in training."""
    return len(self.image_format.slots(math.prod(self.images.shape)))

  def max_tokens(self, actions: int) -> int:
    """The most tokens of text in one generated part, for a list of so many actions."""
    lengths = self._lengths._replace(actions=actions)
    measured = self.longest_text or (0 if self.method.is_built_in else _STEP_TOKENS)
    return max(_MIN_TEXT_TOKENS, self.method.max_tokens(lengths), 2 * measured)

  @functools.cached_property
  def draws(self) -> bool:
    return any(isinstance(part, Image) and part.generated for part in self._typical.parts)

  @functools.cached_property
  def is_causal(self) -> bool:
    return contexts.is_causal(self.context, self._typical)

  @functools.cached_property
  def sees_prompt(self) -> bool:
    return contexts.sees_prompt(self.context, self._typical)

  @functools.cached_property
  def _typical(self) -> Episode:
    return methods.typical_episode(self.task, self.method, "Go.")

  @functools.cached_property
  def _lengths(self) -> Lengths:
    if not self.task.wording.actions:
      return Lengths(_STEP_TOKENS, caption=0, cell=0, actions=0)
    wording, encode = self.task.wording, self.text.encode
    sentences = [self.task.ending_text(0, "A"), *wording.actions.values()]
    longest, caption = max(len(encode(each)) for each in sentences), wording.first_caption
    try:
      cell = len(encode(describe_cell((1, 1)) + caption))
    except ValueError:  # A small model that never learned to write cells cannot spell one.
      cell = 0
    return Lengths(longest, len(encode(caption)), cell, actions=0)

  def _check_can_be_sampled(self, episode: Episode) -> None:
    """Or a model would learn traces that sampling cuts off."""
    generated = [part for part in episode.trace if part.generated]
    needs = {
      "max_texts": (
        sum(isinstance(part, Text) for part in generated),
        methods.rollout_limits(self.task, self.method, episode)[0],
      ),
      "max_tokens": (
        max((len(self.text.encode(words_of(x))) for x in generated), default=0),
        self.max_tokens(self.task.max_steps(episode)),
      ),
    }
    for name, (needed, allowed) in needs.items():
      if needed > allowed:
        raise ValueError(
          f"{self.method.name}.{name} allows {allowed}, but an episode needs {needed}; override it"
        )

  def _spelled(self, text: str, ids: Sequence[int] | None) -> Sequence[int]:
    return ids if ids and self.text.decode(ids) == text else self.text.encode(text)


def latent_vectors(episode: Episode) -> list[Float[np.ndarray, " D"]]:
  return [vector for part in episode.parts if isinstance(part, Latent) for vector in part.vectors]


def shared_prefix_length(a: Sequence[object], b: Sequence[object]) -> int:
  differences = itertools.compress(itertools.count(), map(operator.ne, a, b))
  return next(differences, min(len(a), len(b)))


ImageLike = Frame | PIL.Image.Image | str | os.PathLike[str] | Callable[[], Frame]


def make_prompt(
  processor: Processor,
  picture: ImageLike | Sequence[ImageLike],
  actions: str | Sequence[str],
  positions: int,
  mission: str = "",
) -> Episode:
  """Returns the prompt, or refuses a list, a text or an image that the model cannot read."""
  task = processor.task.with_mission(mission)
  names = task.read_actions(actions)
  if task.is_free_form:
    pictures: Any = picture if isinstance(picture, list | tuple) else [picture]
    start = task.prompt(names, *(encode_image(processor, each) for each in pictures))
    _check_room(processor, len(processor.context_tokens(start)), positions, UnfamiliarInputError)
    return start
  if isinstance(picture, list | tuple) and (not picture or np.ndim(picture[0]) != 2):
    raise ValueError("this model takes one picture; only those of interleaved data take a list")
  needed, frames = len(processor.text.encode(task.prompt_text(names))), 2 if processor.draws else 1
  _check_room(processor, needed + frames * processor.frame_length, positions)
  return task.prompt(names, _first_frame(processor, typing.cast(ImageLike, picture)))


def encode_image(processor: Processor, picture: ImageLike) -> Image:
  """A picture that is a function is not kept in memory."""
  frame = _pixels(picture)
  return _encoded(processor, picture, frame, processor.images.encode_frame(frame))


def _first_frame(processor: Processor, picture: ImageLike) -> Image:
  """Encodes a prompt's image. A task may first redraw its cells as they looked in training."""
  images, frame = processor.images, _pixels(picture)
  found = images.quantizer.find_grid(images.resize(frame)) if images.sizes else None
  if found is None:
    return _encoded(processor, picture, frame, images.encode_frame(frame))
  redrawn = processor.task.redraw(
    found.crop, images.quantizer.decode_frame(found.codes), found.size
  )
  codes = (
    images.pad(found.codes) if redrawn is None else images.encode_known_frame(redrawn, found.size)
  )
  return _encoded(processor, picture, frame, codes)


def _pixels(picture: ImageLike) -> Frame:
  if isinstance(picture, str | os.PathLike):
    return image_files.read_picture(epath.Path(picture).expanduser())
  return image_files.as_frame(picture() if callable(picture) else picture)


def _encoded(processor: Processor, picture: ImageLike, frame: Frame, codes: Codes) -> Image:
  size = len(codes) if processor.images.is_unpadded else None
  return Image(picture if callable(picture) else frame, codes=codes, size=size)


def _check_room(
  processor: Processor, needed: int, positions: int, error: type[ValueError] = ValueError
) -> None:
  if needed >= positions and processor.sees_prompt:
    raise error(
      f"the prompt and its first frames need {needed} positions; the model has {positions}"
    )
