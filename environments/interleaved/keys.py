"""The keys that tell whether two prompts are the same, or one is shown within another.

A key covers a prompt's words and its pixels. Spacing and the position of an image among
the words do not count, and neither do earlier replies, which another chat may word differently.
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

_HALF_KEY = 16  # A key's first half covers the words alone, so it needs no image to be decoded.
_MAX_EXCERPT_TURNS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowProblem(Problem):
  """A problem from a row of a user's file. It may be a later turn of a chat.

  Attributes:
    question_key: The key of its prompt, which is the same in every file format. It differs from
      `key` in simple JSON Lines, and under `SplitRules.ORIGINAL`.
    opening_key: The key of the row's first problem. Splitting by it keeps a chat in one split.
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


class PromptKeys(NamedTuple):
  """A prompt's own key, and the keys of the other prompts that it shows."""

  own: str
  inner: frozenset[str]


class _TurnContent(NamedTuple):
  words: str
  image_digests: str


def question_key(items: Sequence[Any]) -> str:
  """Returns the key of one question, given as words and as functions that return pixels."""
  return _prompt_key([_turn_content(Turn(Speaker.USER, items))])


def opening_key(problem: Problem) -> str:
  """Returns the key whose hash decides the problem's split, if no file name decides it."""
  return problem.opening_key if isinstance(problem, RowProblem) else problem.key


def row_keys(turns: Sequence[Turn]) -> list[PromptKeys]:
  """Returns the keys of each reply's prompt. Each image in `turns` is a function that gives pixels.

  A prompt shows every earlier prompt of its chat. It also shows each question, and each short run
  of questions, as if a chat began there, with the system prompt or without it.
  """
  reply_starts = {reply.start for reply in layouts.reply_ranges(turns)}
  system: list[_TurnContent] = []
  questions: list[_TurnContent] = []
  shown: set[str] = set()
  found = []
  for index, turn in enumerate(turns[: max(reply_starts) + 1]):
    if index in reply_starts:
      own = _prompt_key([*system, *questions])
      found.append(PromptKeys(own, frozenset(shown - {own})))
      shown.add(own)
    elif turn.speaker in (Speaker.SYSTEM, Speaker.USER):
      content = _turn_content(turn)
      if not (content.words or content.image_digests):
        continue
      if turn.speaker == Speaker.SYSTEM and not questions:
        system.append(content)
        continue
      questions.append(content)
      for count in {*range(1, _MAX_EXCERPT_TURNS + 1), len(questions)}:
        excerpt = questions[-count:]
        shown |= {_prompt_key(excerpt), _prompt_key([*system, *excerpt])}
  return found


def opening_words_key(turns: Sequence[Turn]) -> str:
  """Returns the `words_key` of a row's first problem, and decodes no image."""
  first_reply = next((reply.start for reply in layouts.reply_ranges(turns)), 0)
  given = [turn for turn in turns[:first_reply] if turn.speaker != Speaker.HISTORY]
  return words_key(_prompt_key([_TurnContent(_normalized_words(turn), "") for turn in given]))


def words_key(key: str) -> str:
  """Returns the part of a key that prompts with the same words share."""
  return key[:_HALF_KEY]


def pixel_digest(frame: Frame) -> str:
  """Returns a hash of an image's shape and pixels."""
  return hashlib.sha256(repr(frame.shape).encode() + frame.tobytes()).hexdigest()


def _turn_content(turn: Turn) -> _TurnContent:
  frames = (item() for item in turn.items if not isinstance(item, str))
  return _TurnContent(_normalized_words(turn), "".join(map(pixel_digest, frames)))


def _normalized_words(turn: Turn) -> str:
  text = " ".join(item for item in turn.items if isinstance(item, str))
  return " ".join(unicodedata.normalize("NFC", text).split())


def _prompt_key(prompt: Sequence[_TurnContent]) -> str:
  """Returns a hash of a prompt's words, followed by a hash of its images."""
  words = " ".join(turn.words for turn in prompt if turn.words)
  images = "".join(turn.image_digests for turn in prompt)
  return "".join(hashlib.sha256(x.encode()).hexdigest()[:_HALF_KEY] for x in (words, images))
