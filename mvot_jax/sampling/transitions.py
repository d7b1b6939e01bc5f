"""Retrieval-based drafts (He et al., 2024): a frame changes as it did after the same words before.

All that it holds is what the model drew during this call. A draft changes no token, only the time.
"""

import collections
import re

import numpy as np

from mvot_jax.sequences.processor import Codes

_MOST_CODES = 2**14  # Kept for each sentence, so that a look-up takes less time than a pass.
_MOST_SENTENCES = 256  # Free text hardly ever repeats.
_STEP_NUMBER = re.compile(r"\d+")


class Transitions:
  def __init__(self) -> None:
    # For some words and a shape, [2, N, L]: frames before, and the frames that followed them.
    self._seen = collections.OrderedDict[tuple[str, tuple[int, ...]], np.ndarray]()

  def draft(self, words: str, last: Codes) -> Codes:
    """Repeats the transition whose changed codes were most like those of `last`."""
    if (seen := self._seen.get(_key(words, last))) is None:
      return last
    before, after = seen
    is_same, has_changed = before == last.ravel(), before != after
    hits, changes = (is_same & has_changed).sum(axis=1), has_changed.sum(axis=1)
    # What stayed as it was breaks ties, such as between a move and a wall that stops it.
    scores = np.where(2 * hits > changes, hits / np.maximum(changes, 1), 0) * last.size
    best = np.argmax(scores + is_same.mean(axis=1))
    if not scores[best]:
      return last
    return np.where(is_same[best], after[best], last.ravel()).reshape(last.shape)

  def add(self, words: str, last: Codes, drawn: Codes) -> None:
    new, key = np.stack([last, drawn]).reshape(2, 1, -1).astype(np.int32), _key(words, last)
    seen = np.concatenate([new, self._seen.pop(key, new[:, :0])], axis=1)
    self._seen[key] = seen[:, : max(1, _MOST_CODES // last.size)]
    if len(self._seen) > _MOST_SENTENCES:
      self._seen.popitem(last=False)


def _key(words: str, last: Codes) -> tuple[str, tuple[int, ...]]:
  return _STEP_NUMBER.sub("", words), last.shape
