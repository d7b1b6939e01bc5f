"""Which tokens may stand at each place of a step's words, and of its picture."""

import dataclasses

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
  picture: range  # A frame, then its caption.


def make_grammar(vocabulary: Vocabulary, frame_codes: int, text_tokens: int) -> Grammar:
  candidates = np.zeros((4, vocabulary.size), bool)
  candidates[BEGIN, vocabulary.begin_image] = candidates[END, vocabulary.end_image] = True
  candidates[CODE, vocabulary.codes] = True
  candidates[TEXT] = vocabulary.text_mask()
  candidates[TEXT, vocabulary.sep] = True
  kinds = np.array([BEGIN, *[CODE] * frame_codes, END, *[TEXT] * (text_tokens + 1)], np.int32)
  return Grammar(
    candidates=candidates,
    kinds=kinds,
    stop=vocabulary.sep,
    pad=vocabulary.pad,
    words=range(frame_codes + 2, len(kinds)),
    picture=range(len(kinds)),
  )
