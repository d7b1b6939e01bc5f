"""The keys that tell whether two prompts are the same, or one is shown within another."""

import dataclasses
import hashlib
import json
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from mvot_jax.environments.interleaved.pictures import Picture
from mvot_jax.environments.protocol import Frame, Problem

_HALF = 16  # A key's first half is of the words alone, so it is known with no picture decoded.
_LONGEST_EXCERPT = 4  # In questions.

Item = str | Picture


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowProblem(Problem):
  """A problem of an interleaved dataset. It may be a later turn of a chat.

  Attributes:
    opening_key: The key of the row's first problem. A split by hash keeps a chat whole by it.
    inner_keys: The keys of the other prompts that its own prompt shows.
  """

  opening_key: str = dataclasses.field(repr=False, compare=False)
  inner_keys: frozenset[str] = dataclasses.field(default=frozenset(), repr=False, compare=False)


def shown_keys(problem: Problem) -> frozenset[str]:
  """Returns the key of every prompt that training on this problem shows to a model."""
  inner = problem.inner_keys if isinstance(problem, RowProblem) else frozenset()
  return inner | {problem.key}


def opening_key(problem: Problem) -> str:
  """Returns the key whose hash gives the problem's split, where no file's name does."""
  return problem.opening_key if isinstance(problem, RowProblem) else problem.key


class Question(NamedTuple):
  """The digests of what is given between two replies. Spacing and a picture's place are ignored."""

  words: str
  pictures: tuple[str, ...]

  @classmethod
  def of(cls, items: Sequence[Item]) -> "Question":
    pictures = tuple(_pixel_digest(item()) for item in items if not isinstance(item, str))
    return cls(words_digest(items), pictures)


def words_digest(items: Sequence[Item]) -> str:
  text = " ".join(item for item in items if isinstance(item, str))
  return _digest(unicodedata.normalize("NFC", text).split())


def key_of(questions: Sequence[Question]) -> str:
  """Returns the key of a prompt. Earlier replies do not count: they may be worded in many ways."""
  return words_key([question.words for question in questions]) + _digest(questions)[:_HALF]


def words_key(digests: Sequence[str]) -> str:
  """Returns how the key of a prompt with these words starts."""
  return _digest(digests)[:_HALF]


def words_part(key: str) -> str:
  return key[:_HALF]


def keys_ending_at(questions: Sequence[Question], system: Sequence[Question]) -> set[str]:
  """Returns the keys of the shorter chats that end as this one does, with and without `system`."""
  excerpts = [questions[-count:] for count in (*range(1, _LONGEST_EXCERPT + 1), len(questions))]
  return {key_of([*start, *excerpt]) for excerpt in excerpts for start in ((), system)}


def original_key(given: Sequence[Item]) -> str:
  """Returns the one key that `SplitRules.ORIGINAL` has for a row, from all of its given turns."""
  parts = [item.split() if isinstance(item, str) else _pixel_digest(item()) for item in given]
  return _digest(list(filter(None, parts)))[:32]


def _pixel_digest(frame: Frame) -> str:
  return hashlib.sha256(repr(frame.shape).encode() + frame.tobytes()).hexdigest()


def _digest(value: Any) -> str:
  return hashlib.sha256(json.dumps(value).encode()).hexdigest()
