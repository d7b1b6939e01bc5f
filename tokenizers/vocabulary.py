"""The joint vocabulary, how a frame is spelled in it, and which tokens may follow which."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
from jaxtyping import Bool, Int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Vocabulary:
  """The ids of a model's tokens. As in Chameleon, code `c` is token `first_code + c`."""

  size: int
  first_code: int
  num_codes: int
  bos: int
  pad: int
  sep: int  # Closes a context, and closes a target.
  begin_image: int
  end_image: int

  @classmethod
  def small(cls, num_codes: int, num_pieces: int) -> "Vocabulary":
    """Returns a small model's vocabulary: special tokens, then codes, then text."""
    return cls(
      size=5 + num_codes + num_pieces,
      first_code=5,
      num_codes=num_codes,
      bos=0,
      pad=1,
      sep=2,
      begin_image=3,
      end_image=4,
    )

  @property
  def codes(self) -> slice:
    """The ids of the image codes."""
    return slice(self.first_code, self.first_code + self.num_codes)

  @property
  def opening(self) -> tuple[int, ...]:
    """The tokens that every sequence starts with."""
    return (self.bos,)

  @property
  def handover(self) -> tuple[int, ...]:
    """The tokens before the first generated part in a sequence. `sep` comes before the others."""
    return (self.sep,)

  def is_code(self, ids: Any) -> Any:
    """Returns which ids, in a NumPy or a JAX array, are image codes."""
    return (ids >= self.codes.start) & (ids < self.codes.stop)

  def is_marker(self, ids: Any) -> Any:
    """Returns which ids open or close a frame. Sampling forces those."""
    return (ids == self.begin_image) | (ids == self.end_image)

  def is_text(self, ids: Any) -> Any:
    """Returns which ids are text, and so neither special tokens nor parts of a frame."""
    is_special = (ids == self.bos) | (ids == self.pad) | (ids == self.sep) | (ids >= self.size)
    return ~(is_special | self.is_code(ids) | self.is_marker(ids))

  def text_mask(self) -> Bool[np.ndarray, " V"]:
    """Returns, for each token of the vocabulary, whether it is text."""
    return self.is_text(np.arange(self.size))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatVocabulary(Vocabulary):
  """A language model's ids: its own tokens, and then any new ones for padding, markers and codes.

  A context is the user's turn in the model's chat template, and `sep` is its end of a turn.

  Attributes:
    text_size: The ids from here on are not its tokenizer's.
    special: Its tokenizer's special tokens, which are no text.
    user_start: What the template puts before the user's words.
    reply_start: What it puts between those and the reply.
  """

  text_size: int
  special: tuple[int, ...]
  user_start: tuple[int, ...]
  reply_start: tuple[int, ...]

  def with_codes(self, num_codes: int) -> "ChatVocabulary":
    """Returns this vocabulary of text with new tokens after it, of which the codes come last."""
    first = self.size
    return dataclasses.replace(
      self,
      pad=first,
      begin_image=first + 1,
      end_image=first + 2,
      first_code=first + 3,
      num_codes=num_codes,
      size=first + 3 + num_codes,
    )

  @property
  def opening(self) -> tuple[int, ...]:
    return self.user_start

  @property
  def handover(self) -> tuple[int, ...]:
    return self.reply_start

  def is_text(self, ids: Any) -> Any:
    xp = ids.__array_namespace__() if hasattr(ids, "__array_namespace__") else np
    return (ids < self.text_size) & ~xp.isin(ids, np.array(self.special))


BEGIN, CODE, END, TEXT = range(4)  # The kinds of token that a position may take.


class ImageFormat(Protocol):
  """A way to spell a frame in tokens and to draw it, which hides the format from other code.

  Attributes:
    has_canvas: Whether a model that draws reads the frame before, its canvas, in place of the
      tokens that it draws. No code then waits for another.
  """

  has_canvas: ClassVar[bool]

  @property
  def vocabulary(self) -> Vocabulary:
    """The vocabulary that the tokens belong to."""

  def tokens(self, codes: Int[np.ndarray, "h w"]) -> list[int]:
    """Returns the tokens by which a model reads a frame."""

  def drawn(self, codes: Int[np.ndarray, "h w"]) -> list[int]:
    """Returns the tokens by which a model draws a frame. They are as many as it reads."""

  def codes(self, drawn: Sequence[int], shape: tuple[int, int]) -> Int[np.ndarray, "h w"]:
    """Returns the frame that the first of the `drawn` tokens spell, and ignores any after it."""

  def slots(self, codes: int) -> list[int]:
    """Returns the kind of each drawn token of a frame. Its codes lie together, and are sampled."""


@dataclasses.dataclass(frozen=True)
class CodeByCode:
  """Chameleon's `ImageFormat`: a marker, the codes row by row, and another marker."""

  has_canvas: ClassVar[bool] = False
  vocabulary: Vocabulary

  def tokens(self, codes: Int[np.ndarray, "h w"]) -> list[int]:
    ids = (codes.ravel() + self.vocabulary.first_code).tolist()
    return [self.vocabulary.begin_image, *ids, self.vocabulary.end_image]

  def drawn(self, codes: Int[np.ndarray, "h w"]) -> list[int]:
    return self.tokens(codes)

  def codes(self, drawn: Sequence[int], shape: tuple[int, int]) -> Int[np.ndarray, "h w"]:
    return np.reshape(drawn[1 : 1 + math.prod(shape)], shape) - self.vocabulary.first_code

  def slots(self, codes: int) -> list[int]:
    return [BEGIN, *[CODE] * codes, END]


@dataclasses.dataclass(frozen=True)
class InOnePass(CodeByCode):
  """The `ImageFormat` in which each code of the frame before predicts the code that replaces it.

  A token predicts the next drawn one, so both markers are drawn first:

      read    SEP    BEGIN  old 0  old 1  ...  old n  END
      drawn   BEGIN  END    new 0  new 1  ...  new n  (the caption)
  """

  has_canvas: ClassVar[bool] = True

  def drawn(self, codes: Int[np.ndarray, "h w"]) -> list[int]:
    begin, *ids, end = self.tokens(codes)
    return [begin, end, *ids]

  def codes(self, drawn: Sequence[int], shape: tuple[int, int]) -> Int[np.ndarray, "h w"]:
    return super().codes(drawn[1:], shape)

  def slots(self, codes: int) -> list[int]:
    return [BEGIN, END, *[CODE] * codes]


SEQUENTIAL = "sequential"
IMAGE_FORMATS: dict[str, type[CodeByCode]] = {SEQUENTIAL: CodeByCode, "parallel": InOnePass}


def image_format_named(draw: str) -> type[CodeByCode]:
  """Returns the image format that a value of `--draw` names."""
  if draw not in IMAGE_FORMATS:
    raise ValueError(f"draw must be {' or '.join(IMAGE_FORMATS)}; got {draw!r:.60}")
  return IMAGE_FORMATS[draw]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grammar:
  """The tokens that sampling allows. A part runs through a range of states, or stops early."""

  candidates: Bool[np.ndarray, "K V"]  # The tokens of each kind.
  kinds: Int[np.ndarray, " N"]  # The kind of each state.
  stop: int
  other_stops: tuple[int, ...] = ()  # These end a part too, and count as `stop`.
  pad: int
  words: range  # The states of a text alone.
  frames: Mapping[int, range]  # The states of a frame and its caption, by its number of codes.
  has_canvas: bool = False  # As in `ImageFormat`.

  def for_free_replies(self, stops: Sequence[int]) -> "Grammar":
    """Returns a grammar in which a text may have any token at all, and `stops` end it too."""
    candidates = self.candidates.copy()
    candidates[TEXT] = True
    return dataclasses.replace(self, candidates=candidates, other_stops=tuple(stops))

  @property
  def largest_frame(self) -> range:
    """The states of the largest frame."""
    return self.frames[max(self.frames)]


def make_grammar(
  image_format: ImageFormat, frame_codes: int, text_tokens: int, others: Collection[int] = ()
) -> Grammar:
  """Returns the grammar of words and frames. `others` count the codes in frames of other shapes."""
  vocabulary = image_format.vocabulary
  candidates = np.zeros((4, vocabulary.size), bool)
  ids = np.arange(vocabulary.size)
  candidates[BEGIN], candidates[END] = ids == vocabulary.begin_image, ids == vocabulary.end_image
  candidates[CODE, vocabulary.codes] = True
  candidates[TEXT] = vocabulary.text_mask()
  candidates[TEXT, vocabulary.sep] = True
  kinds: list[int] = []
  frames = {}
  # Smaller frames come first, so that their states do not depend on the larger ones.
  for codes in sorted({frame_codes, *others}):
    start = len(kinds)
    kinds += [*image_format.slots(codes), *[TEXT] * (text_tokens + 1)]
    frames[codes] = range(start, len(kinds))
  return Grammar(
    candidates=candidates,
    kinds=np.array(kinds, np.int32),
    stop=vocabulary.sep,
    pad=vocabulary.pad,
    words=frames[min(frames)][-text_tokens - 1 :],
    frames=frames,
    has_canvas=image_format.has_canvas,
  )
