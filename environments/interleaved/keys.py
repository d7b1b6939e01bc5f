"""The keys that tell whether two prompts are the same, or one is shown within another.

A key covers the words and the pixels that a prompt gives. Spacing and the place of a picture among
the words do not count. Nor do earlier replies, which another chat may word in another way.
Models store these keys, so how they are made must not change.
"""

import dataclasses
import hashlib
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from mvot_jax.environments.interleaved import layouts
from mvot_jax.environments.interleaved.layouts import Speaker, Turn
from mvot_jax.episode import Frame
from mvot_jax.task import Problem

_HALF = 16  # A key's first half is of the words alone, so it is known with no picture decoded.
_LONGEST_EXCERPT = 4  # In given turns.


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowProblem(Problem):
  """A problem from a row of a user's file. It may be a later turn of a chat.

  Attributes:
    question_key: The key of its prompt, whatever the file's format. `key` is another one in simple
      JSON Lines, and under `SplitRules.ORIGINAL`.
    opening_key: The key of the row's first problem. A split by hash keeps a chat whole by it.
    inner_keys: The keys of the other prompts that its own prompt shows.
  """

  question_key: str = dataclasses.field(repr=False, compare=False)
  opening_key: str = dataclasses.field(repr=False, compare=False)
  inner_keys: frozenset[str] = dataclasses.field(default=frozenset(), repr=False, compare=False)

  @property
  def prompt_key(self) -> str:
    return self.question_key

  @property
  def shown_keys(self) -> frozenset[str]:
    return self.inner_keys | {self.key, self.question_key}


class Keys(NamedTuple):
  own: str
  inner: frozenset[str]


class _Given(NamedTuple):
  words: str
  pictures: str


def key_of(items: Sequence[Any]) -> str:
  """Returns the key of one question, given as words and as functions that return pixels."""
  return _key([_given(Turn(Speaker.USER, items))])


def opening_key(problem: Problem) -> str:
  """Returns the key whose hash gives the problem's split, where no file's name does."""
  return problem.opening_key if isinstance(problem, RowProblem) else problem.key


def row_keys(turns: Sequence[Turn]) -> list[Keys]:
  """Returns the keys of each reply's prompt. A picture among the turns' items gives its pixels.

  A prompt shows every earlier prompt of its chat. It also shows each question, and each short run
  of questions, as if a chat began there, with the system prompt or without it.
  """
  starts = {reply.start for reply in layouts.replies(turns)}
  system, asked, shown, found = list[_Given](), list[_Given](), set[str](), []
  for index, turn in enumerate(turns[: max(starts) + 1]):
    if index in starts:
      own = _key([*system, *asked])
      found.append(Keys(own, frozenset(shown - {own})))
      shown.add(own)
    elif turn.speaker in (Speaker.SYSTEM, Speaker.USER):
      if not any(given := _given(turn)):
        continue
      if turn.speaker == Speaker.SYSTEM and not asked:
        system.append(given)
        continue
      asked.append(given)
      for count in {*range(1, min(_LONGEST_EXCERPT, len(asked))), _LONGEST_EXCERPT, len(asked)}:
        shown |= {_key(asked[-count:]), _key([*system, *asked[-count:]])}
  return found


def opening_words_key(turns: Sequence[Turn]) -> str:
  """Returns the `words_key` of a row's first problem, and decodes no picture."""
  before = turns[: next((reply.start for reply in layouts.replies(turns)), 0)]
  return words_key(_key([_Given(_words(x), "") for x in before if x.speaker != Speaker.HISTORY]))


def words_key(key: str) -> str:
  """Returns the part of a key that prompts with the same words share."""
  return key[:_HALF]


def pixel_digest(frame: Frame) -> str:
  return hashlib.sha256(repr(frame.shape).encode() + frame.tobytes()).hexdigest()


def _given(turn: Turn) -> _Given:
  frames = (item() for item in turn.items if not isinstance(item, str))
  return _Given(_words(turn), "".join(map(pixel_digest, frames)))


def _words(turn: Turn) -> str:
  text = " ".join(item for item in turn.items if isinstance(item, str))
  return " ".join(unicodedata.normalize("NFC", text).split())


def _key(prompt: Sequence[_Given]) -> str:
  words = " ".join(given.words for given in prompt if given.words)
  pictures = "".join(given.pictures for given in prompt)
  return "".join(hashlib.sha256(x.encode()).hexdigest()[:_HALF] for x in (words, pictures))
