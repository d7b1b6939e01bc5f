"""The `Episode`: texts and images in order, as data, training, sampling and scoring share them."""

import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
from jaxtyping import Float, Int, UInt8
from numpy.typing import ArrayLike

Frame = UInt8[np.ndarray, "H W 3"]
Cell = tuple[int, int]  # (row, column), from the top left.
Size = int | tuple[int, int]  # A grid's cells along a side, or its rows and columns.

_ANSWER = re.compile(r"The answer is (.+?)\.(?:\s|$)")
OPEN_ANSWER, CLOSE_ANSWER = "<answer>", "</answer>"


@dataclasses.dataclass(frozen=True, slots=True)
class Text:
  """A part of an episode that is text.

  Attributes:
    generated: Whether the model writes it, and so learns it. If not, it is given.
    ids: The tokens that were sampled. They are used for as long as they spell `text`.
    cut_off: Whether sampling reached a limit before the model had closed this part.
  """

  text: str = ""
  _: dataclasses.KW_ONLY
  generated: bool = False
  ids: tuple[int, ...] | None = dataclasses.field(default=None, repr=False)
  cut_off: bool = False


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Image:
  """A part of an episode that is an image, with its caption.

  `generated`, `ids` and `cut_off` are as in `Text`.

  Attributes:
    source: uint8 pixels [H, W, 3], or a function that returns them when they are needed.
    codes: What the model reads in place of the pixels, if set. A sampled image has them.
    step: How many actions led to it, in a problem's true trace.
    size: Cells along a side, or rows and columns, if it shows a grid.
  """

  source: Frame | Callable[[], Frame] | None = dataclasses.field(default=None, repr=False)
  caption: str = ""
  _: dataclasses.KW_ONLY
  generated: bool = False
  codes: Int[np.ndarray, "h w"] | None = dataclasses.field(default=None, repr=False)
  ids: tuple[int, ...] | None = dataclasses.field(default=None, repr=False)
  cut_off: bool = False
  step: int | None = None
  size: Size | None = dataclasses.field(default=None, repr=False)

  def __post_init__(self) -> None:
    if self.source is not None and not callable(self.source):
      pixels = _read_only_copy(self.source)
      if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        raise ValueError(f"expected a uint8 picture [H, W, 3]; got {pixels.dtype}{pixels.shape}")
      # Encodings are cached by source, and an array cannot be a key.
      object.__setattr__(self, "source", functools.partial(np.asarray, pixels))
    if self.codes is not None:
      object.__setattr__(self, "codes", _read_only_copy(self.codes))

  @property
  def pixels(self) -> Frame:
    """The image as uint8 [H, W, 3]."""
    if not callable(self.source):
      raise ValueError("this Image has no pixels")
    return self.source()


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Latent:
  """Continuous vectors of the model's width, which it reads in place of token embeddings.

  Each generated vector is the last layer's hidden state at the position before it.
  """

  vectors: Float[np.ndarray, "N D"] = dataclasses.field(repr=False)
  _: dataclasses.KW_ONLY
  generated: bool = False

  def __post_init__(self) -> None:
    object.__setattr__(self, "vectors", _read_only_copy(self.vectors, np.float32))
    if self.vectors.ndim != 2 or not len(self.vectors):
      raise ValueError(f"expected one or more vectors [N, D]; got shape {self.vectors.shape}")


Part = Text | Image | Latent


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Episode:
  """A prompt and the trace that follows it, as parts that are each given or generated.

  Attributes:
    prompt_length: How many parts are the prompt. By default, those before the first generated one.
    actions: The actions that the prompt lists.
    notes: Facts that a method may put into words. A problem's true trace has its `description`,
      and the agent's `cells` if it has an agent. An episode that is being sampled has neither.
    extras: Numbers for a loss, each for the whole episode or for each of its sampled tokens.
    answer_tags: Whether it ends in `<answer>X</answer>`, where X may be any text, as the traces of
      interleaved datasets do.
  """

  parts: tuple[Part, ...]
  _: dataclasses.KW_ONLY
  prompt_length: int = -1
  actions: tuple[str, ...] = ()
  notes: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
  extras: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
  answer_tags: bool = dataclasses.field(default=False, repr=False)

  def __post_init__(self) -> None:
    parts = tuple(self.parts)
    object.__setattr__(self, "parts", parts)
    if invalid := set(map(type, parts)) - {Text, Image, Latent}:
      raise ValueError(f"a part is a Text, an Image or a Latent; got {invalid.pop().__name__}")
    if self.prompt_length < 0:
      first = next((index for index, part in enumerate(parts) if part.generated), len(parts))
      object.__setattr__(self, "prompt_length", first)

  @property
  def prompt(self) -> tuple[Part, ...]:
    """The parts that state the problem."""
    return self.parts[: self.prompt_length]

  @property
  def trace(self) -> tuple[Part, ...]:
    """The parts after the prompt."""
    return self.parts[self.prompt_length :]

  @property
  def answer(self) -> str | None:
    """The X of a final `The answer is X.` or `<answer>X</answer>`, or None if there is none."""
    last = self.parts[-1] if len(self.parts) > self.prompt_length else None
    if not isinstance(last, Text) or last.cut_off:
      return None
    if self.answer_tags:
      _, opened, rest = last.text.rpartition(OPEN_ANSWER)
      return rest.removesuffix(CLOSE_ANSWER) if opened and rest.endswith(CLOSE_ANSWER) else None
    match = _ANSWER.search(last.text)
    return match[1] if match else None

  def with_trace(self, parts: Iterable[Part]) -> "Episode":
    """Returns the same prompt, followed by these parts."""
    return self._with_parts((*self.prompt, *parts))

  def with_extras(self, **extras: ArrayLike) -> "Episode":
    """Adds numbers that `Model.pack` lays out beside the tokens, in `batch.extras`."""
    arrays = {name: _read_only_copy(value, np.float32) for name, value in extras.items()}
    if invalid := [name for name, values in arrays.items() if np.isnan(values).any()]:
      raise ValueError(f"the extra {invalid[0]} is not a number: {extras[invalid[0]]!r:.60}")
    return dataclasses.replace(self, extras={**self.extras, **arrays})

  def before(self, index: int) -> "Episode":
    """Returns the episode as it stood before `parts[index]`."""
    return self._with_parts(self.parts[:index])

  def then(self, *parts: Part) -> "Episode":
    """Returns the episode with more parts at its end."""
    return self._with_parts(self.parts + parts)

  def _with_parts(self, parts: tuple[Part, ...]) -> "Episode":
    """Returns a copy with other parts, faster than `dataclasses.replace`: every row needs many."""
    return Episode(
      parts,
      prompt_length=self.prompt_length,
      actions=self.actions,
      notes=self.notes,
      extras=self.extras,
      answer_tags=self.answer_tags,
    )


def format_answer(answer: str | None, tags: bool = False) -> str:
  """Returns the words that end a trace with this answer, in a sentence or in answer tags."""
  return f"{OPEN_ANSWER}{answer}{CLOSE_ANSWER}" if tags else f"The answer is {answer}."


def sides(size: Size) -> tuple[int, int]:
  """Returns the rows and columns of a grid."""
  return size if isinstance(size, tuple) else (size, size)


def size_name(size: Size) -> str:
  """Returns a grid's size as text, such as "4x6"."""
  return "{}x{}".format(*sides(size))


def _read_only_copy(values: Any, dtype: type | None = None) -> np.ndarray:
  array = np.array(values, dtype)
  array.flags.writeable = False
  return array


def words_of(part: Part) -> str:
  """Returns a text's words or an image's caption. Latent vectors have none."""
  if isinstance(part, Text):
    return part.text
  return part.caption if isinstance(part, Image) else ""


def last_image(parts: Sequence[Part]) -> Image | None:
  """Returns the last image among the parts, or None if they have no image."""
  return next((part for part in reversed(parts) if isinstance(part, Image)), None)


class LazyFrames(Sequence[Frame]):
  """Frames that are made on demand from states or paths, so that a dataset holds no pixels.

  The optional `frame_key` gives equal keys to sources that have the same frame, so that duplicates
  can be skipped without rendering them.
  """

  def __init__(
    self,
    make: Callable[[Any], Frame],
    sources: Sequence[Any],
    frame_key: Callable[[Any], Hashable] | None = None,
  ):
    self._make, self._sources, self._frame_key = make, sources, frame_key

  def skip_seen(self, seen: set[Hashable]) -> Iterator[Frame]:
    """Yields the frames, except those whose key is in `seen`, and adds their keys to it."""
    for source in self._sources:
      if self._frame_key:
        key = self._frame_key(source)
        if key in seen:
          continue
        seen.add(key)
      yield self._make(source)

  def __len__(self) -> int:
    return len(self._sources)

  @overload
  def __getitem__(self, index: int) -> Frame: ...
  @overload
  def __getitem__(self, index: slice) -> Sequence[Frame]: ...
  def __getitem__(self, index: int | slice) -> Frame | Sequence[Frame]:
    if isinstance(index, slice):
      return LazyFrames(self._make, self._sources[index], self._frame_key)
    return self._make(self._sources[index])
