"""Which tokens may stand at each place of a step's words, and of its picture."""

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np
from jaxtyping import Bool, Int

from mvot_jax.tokenizers.vocabulary import Vocabulary

BEGIN, CODE, END, TEXT = range(4)  # The kinds of place.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grammar:
  """A continuation runs through a range of places, unless `stop` ends it sooner."""

  candidates: Bool[np.ndarray, "K V"]  # The tokens of each kind.
  kinds: Int[np.ndarray, " N"]  # Of each place.
  stop: int
  pad: int
  words: range
  pictures: Mapping[int, range]  # By its number of codes: a frame, then its caption.

  @property
  def picture(self) -> range:
    """That of the largest frame."""
    return self.pictures[max(self.pictures)]


def make_grammar(
  vocabulary: Vocabulary, frame_codes: int, text_tokens: int, others: Collection[int] = ()
) -> Grammar:
  """`others` are the numbers of codes in frames of other shapes."""
  candidates = np.zeros((4, vocabulary.size), bool)
  candidates[BEGIN, vocabulary.begin_image] = candidates[END, vocabulary.end_image] = True
  candidates[CODE, vocabulary.codes] = True
  candidates[TEXT] = vocabulary.text_mask()
  candidates[TEXT, vocabulary.sep] = True
  kinds, pictures = list[int](), {}
  for codes in sorted({frame_codes, *others}):  # So that a place does not depend on larger frames.
    start = len(kinds)
    kinds += [BEGIN, *[CODE] * codes, END, *[TEXT] * (text_tokens + 1)]
    pictures[codes] = range(start, len(kinds))
  return Grammar(
    candidates=candidates,
    kinds=np.array(kinds, np.int32),
    stop=vocabulary.sep,
    pad=vocabulary.pad,
    words=pictures[min(pictures)][min(pictures) + 2 :],
    pictures=pictures,
  )
