"""Which tokens may stand at each place of a step's words, and of its picture."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Int

from mvot_jax.tokenizers.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grammar:
  """A continuation runs through a range of places, unless `stop` ends it sooner."""

  candidates: Bool[np.ndarray, "K V"]  # The tokens of each kind.
  kinds: Int[np.ndarray, " N"]  # Of each place.
  stop: int
  words: range
  picture: range  # A frame, then its caption.


def make_grammar(vocabulary: Vocabulary, frame_codes: int, text_tokens: int) -> Grammar:
  begin, code, end, text = range(4)
  candidates = np.zeros((4, vocabulary.size), bool)
  candidates[begin, vocabulary.begin_image] = candidates[end, vocabulary.end_image] = True
  candidates[code, vocabulary.codes] = True
  candidates[text] = vocabulary.text_mask()
  candidates[text, vocabulary.sep] = True
  kinds = np.array([begin, *[code] * frame_codes, end, *[text] * (text_tokens + 1)], np.int32)
  return Grammar(
    candidates=candidates,
    kinds=kinds,
    stop=vocabulary.sep,
    words=range(frame_codes + 2, len(kinds)),
    picture=range(len(kinds)),
  )
