"""The small models' text tokenizer: whole sentences where they recur, else single characters."""

import collections
import functools
import re
from collections.abc import Iterable, Sequence

_SENTENCE = re.compile(r".*?(?:[.?!] |\n)|.+")
_CELL = re.compile(
  r"(\[\d+, \d+\])"
)  # The same token wherever it stands, so that it can be matched.
_MAX_SENTENCES = 1024


def learn_pieces(texts: Iterable[str]) -> list[str]:
  """Returns the commonest sentences and cells of `texts`, and every character."""
  spans = (span for text in texts for span in _CELL.split(text))
  counts = collections.Counter(part for span in spans for part in _SENTENCE.findall(span))
  sentences = {sentence for sentence, _ in counts.most_common(_MAX_SENTENCES)}
  return sorted(sentences | set("".join(counts)))


class PieceTokenizer:
  """Takes the longest matching piece, from left to right."""

  def __init__(self, pieces: Sequence[str], first_id: int):
    self.pieces = tuple(pieces)
    self._first_id = first_id
    self._ids = {piece: first_id + index for index, piece in enumerate(pieces)}
    longest_first = sorted(pieces, key=len, reverse=True)
    self._pattern = re.compile("|".join([*map(re.escape, longest_first), "."]), re.DOTALL)
    self._encode = functools.lru_cache(maxsize=4096)(self._split)  # Steps repeat a few sentences.

  def encode(self, text: str) -> Sequence[int]:
    return self._encode(text)

  def decode(self, ids: Sequence[int]) -> str:
    return "".join(self.pieces[token - self._first_id] for token in ids)

  def _split(self, text: str) -> tuple[int, ...]:
    try:
      return tuple(self._ids[piece] for piece in self._pattern.findall(text))
    except KeyError as error:
      raise ValueError(f"the character {error} was not in this model's training text") from None
