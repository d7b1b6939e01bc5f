"""Everything that stands between a problem and its tokens."""

import copy
import dataclasses
import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from mvot_jax.environments import files, tasks
from mvot_jax.environments.protocol import Problem
from mvot_jax.episode import Episode, Frame, Image, Latent, Part, Text
from mvot_jax.sequences import contexts, drafts
from mvot_jax.sequences.contexts import ContextPolicy, Separator
from mvot_jax.sequences.methods import Lengths, Method, MVoT, is_users_own, position
from mvot_jax.sequences.template import Template
from mvot_jax.tokenizers import letterbox
from mvot_jax.tokenizers.interface import FrameTokenizer, TextTokenizer, checked_codes
from mvot_jax.tokenizers.patch_vq import PatchVQ
from mvot_jax.tokenizers.vocabulary import Vocabulary

_STEP_TOKENS = 256  # Of a step's words, where neither a task's sentences nor its data tell.
_MIN_TEXT_TOKENS = 24

Codes = Int[np.ndarray, "h w"]
Encode = Callable[[Image], Codes]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Processor:
  template: Template
  text: TextTokenizer
  images: FrameTokenizer
  vocabulary: Vocabulary
  method: Method = dataclasses.field(default_factory=MVoT)
  context: ContextPolicy = contexts.latest_frame
  longest_text: int = 0  # In tokens, where the wording does not tell: for users' own tasks.
  task: str = ""
  templates: Mapping[str, Template] = dataclasses.field(
    default_factory=dict
  )  # Of a mixture's tasks.
  # For as long as a picture's source lives, its codes after 0, 1, ... round trips.
  _known: weakref.WeakKeyDictionary[Any, list[Codes]] = dataclasses.field(
    default_factory=weakref.WeakKeyDictionary, init=False
  )

  _others: dict[str, "Processor"] = dataclasses.field(default_factory=dict, init=False)

  def for_task(self, task: str) -> "Processor":
    """Itself, unless that is another task of its mixture."""
    if task == self.task or task not in self.templates:
      return self
    if task not in self._others:
      self._others[task] = dataclasses.replace(self, task=task, template=self.templates[task])
    return self._others[task]

  def with_template(self, task: str, template: Template) -> "Processor":
    templates = {**self.templates, task: template} if self.templates else {}
    return dataclasses.replace(self, task=task, template=template, templates=templates)

  def fit(self, frame: Frame) -> Frame:
    """A picture as the image tokenizer is to get it."""
    return files.squared(frame) if self._stretches else frame

  def without_bars(self, decoded: Frame, true: Frame) -> Frame:
    """The part of a decoded picture that stands for `true`."""
    has_bars = hasattr(self.images, "picture_shape")
    return letterbox.without_bars(decoded, true) if has_bars else decoded

  @functools.cached_property
  def _stretches(self) -> bool:
    names = self.templates or filter(None, [self.task])
    return any(map(tasks.is_users_own, names)) and not self.images.keeps_shape

  def episode(self, problem: Problem) -> Episode:
    """The problem's true trace, as the method trains on it."""
    if (other := self.for_task(problem.task)) is not self:
      return other.episode(problem)
    episode = self.method.episode(self.template.true_episode(problem))
    if not isinstance(episode, Episode):
      raise ValueError(f"{self.method.name}.episode must return an Episode; got {episode!r:.60}")
    if is_users_own(self.method):
      self._check_can_be_sampled(episode)
    return episode

  def context_tokens(self, episode: Episode, encode: Encode | None = None) -> list[int]:
    """What the model reads before the part that follows `episode`, in training and in sampling."""
    return [
      self.vocabulary.bos,
      *self.tokens(contexts.seen_by(self.context, episode), episode, encode),
    ]

  def tokens(
    self, items: contexts.Seen, episode: Episode, encode: Encode | None = None
  ) -> list[int]:
    """The ids of some of an episode's parts. Its nth latent vector is `vocabulary.size + n`."""
    ids = list[int]()
    for item in items:
      if isinstance(item, Separator):
        ids.append(self.vocabulary.sep)
      elif isinstance(item, Latent):
        if item not in episode.parts:
          raise ValueError("a context policy must return the episode's own Latent, not a copy")
        first = self.vocabulary.size + len(vectors_of(episode.before(episode.parts.index(item))))
        ids += range(first, first + len(item.vectors))
      elif not isinstance(item, Text | Image):
        raise ValueError(f"a context policy must return parts and separators; got {item!r:.60}")
      elif item.cut_off:
        ids += item.ids or ()
      elif isinstance(item, Text):
        ids += self._spelled(item.text, item.ids)
      else:
        frame = self.vocabulary.frame_tokens((encode or self.codes)(item))
        ids += [*frame, *self._spelled(item.caption, item.ids and item.ids[len(frame) :])]
    return ids

  def training_codes(self, image: Image, round_trips: int = 0) -> Codes:
    """As `codes`, but refuses a picture that exact tile codes cannot reconstruct."""
    if isinstance(self.images, PatchVQ) and image.codes is None and image.source not in self._known:
      codes = self.images.encode_known_frame(self.fit(image.pixels), image.size, exactly=True)
      self._known[image.source] = [codes]
    return self.codes(image, round_trips)

  def with_inexact_codes(self) -> "Processor":
    """Returns one that trains on noisy files, and of a user's refuses only what `encode` would."""
    if not isinstance(self.images, PatchVQ) or self.images.tolerance is None:
      return self
    images = copy.copy(self.images)
    images.tolerance = images.error_limit if tasks.is_users_own(self.task) else None
    return dataclasses.replace(self, images=images)

  def codes(self, image: Image, round_trips: int = 0) -> Codes:
    known = self._known.get(image.source) if image.codes is None and image.source else None
    if image.codes is not None:
      known = [self.checked(image.codes)]
    elif known is None:
      codes = self.images.encode_known_frame(self.fit(image.pixels), image.size)
      known = self._known[image.source] = [codes]
    while len(known) <= round_trips:
      known.append(self.images.round_trip(known[-1]))
    return known[round_trips]

  def checked(self, codes: Codes) -> Codes:
    codes, count = np.asarray(codes), self.vocabulary.num_codes
    if codes.shape != (shape := self.images.shape_for(len(codes) if codes.ndim else None)):
      raise ValueError(f"codes must have shape {shape}; got {codes.shape}")
    # Every context checks its frames, so the usual case takes one reduction.
    if codes.dtype == np.int64 and codes.view(np.uint64).max() < count:
      return codes
    return checked_codes(codes[None], count)[0].astype(int)

  def blank(self, image: Image, *_: object) -> Codes:
    """Stands in for a picture's codes, where only lengths matter."""
    return np.zeros(self.shape_of(image), np.int32)

  def shape_of(self, image: Image) -> tuple[int, int]:
    return self.images.shape_for(image.size if image.codes is None else len(image.codes))

  @property
  def is_unpadded(self) -> bool:
    """Whether a frame has only as many codes as its own grid needs."""
    return self.images.shape_for(2) != self.images.shape_for(3)

  @property
  def frame_length(self) -> int:
    """The codes and the two markers of the largest frame in training."""
    return math.prod(self.images.shape) + 2

  def max_tokens(self, actions: int) -> int:
    """The most tokens of text in one generated part, for a list of so many actions."""
    lengths = self._lengths._replace(actions=actions)
    measured = self.longest_text or _STEP_TOKENS * is_users_own(self.method)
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
    return drafts.typical(self.template, self.method, "Go.")

  @functools.cached_property
  def _lengths(self) -> Lengths:
    if self.template.is_open:
      return Lengths(_STEP_TOKENS, caption=0, cell=0, actions=0)
    wording, encode = self.template.wording, self.text.encode
    sentences = [self.template.ending(0, "A"), *wording.actions.values()]
    longest, caption = max(len(encode(each)) for each in sentences), wording.first_caption
    try:
      cell = len(encode(position((1, 1)) + caption))
    except ValueError:  # A small model that never learned to write cells cannot spell one.
      cell = 0
    return Lengths(longest, len(encode(caption)), cell, actions=0)

  def _check_can_be_sampled(self, episode: Episode) -> None:
    """Or a model would learn traces that sampling cuts off."""
    generated = [part for part in episode.trace if part.generated]
    needs = {
      "max_texts": (
        sum(isinstance(part, Text) for part in generated),
        drafts.limits(self.template, self.method, episode)[0],
      ),
      "max_tokens": (
        max((len(self.text.encode(words_of(x))) for x in generated), default=0),
        self.max_tokens(self.template.most_steps(episode)),
      ),
    }
    for name, (needed, allowed) in needs.items():
      if needed > allowed:
        raise ValueError(
          f"{self.method.name}.{name} allows {allowed}, but an episode needs {needed}; override it"
        )

  def _spelled(self, text: str, ids: Sequence[int] | None) -> Sequence[int]:
    return ids if ids and self.text.decode(ids) == text else self.text.encode(text)


def words_of(part: Part) -> str:
  return part.text if isinstance(part, Text) else part.caption if isinstance(part, Image) else ""


def vectors_of(episode: Episode) -> list[Float[np.ndarray, " D"]]:
  return [vector for part in episode.parts if isinstance(part, Latent) for vector in part.vectors]


def shared_prefix(a: Sequence[object], b: Sequence[object]) -> int:
  differences = itertools.compress(itertools.count(), map(operator.ne, a, b))
  return next(differences, min(len(a), len(b)))
