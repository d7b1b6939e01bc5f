"""Text that users write, in a file or on the command line, made tidy and cut into sentences."""

import re
import unicodedata
from typing import Any

_MAX_CHARACTERS = 20_000
_SENTENCE_GAP = re.compile(r"(?<=[.?!])\s+|[\r\n]")


def sentences(text: str) -> list[str]:
  return [tidy(part) for part in _SENTENCE_GAP.split(checked_text(text)) if part.strip()]


def checked_text(text: Any) -> str:
  if not isinstance(text, str):
    raise ValueError(f"expected text in quotes; got {text!r:.60}")
  if len(text) > _MAX_CHARACTERS:
    raise ValueError(f"a text has {len(text)} characters; the limit is {_MAX_CHARACTERS}")
  text.encode()  # JSON can spell half of a surrogate pair, which nothing can store.
  return text


def tidy(text: str) -> str:
  return " ".join(unicodedata.normalize("NFC", text).split())
