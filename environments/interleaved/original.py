"""How files and rows are read under `SplitRules.ORIGINAL`.

A run that began under those rules resumes only if it gets the very same rows. Nothing here may
change, and no new run uses it.
"""

import hashlib
import json
import re
from collections.abc import Sequence

from etils import epath

from mvot_jax.environments.formats import split_files
from mvot_jax.environments.interleaved import keys, layouts
from mvot_jax.environments.interleaved.pictures import Picture

SPLIT_WORDS = {"train": "train"} | dict.fromkeys(("test", "testing", "testmini"), "test")
SPLIT_WORDS |= dict.fromkeys(("validation", "val", "valid", "dev", "eval"), "validation")
_DIGESTED_BYTES = 2**20  # At each end of a file.
_TAGGED = re.compile("<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_STATED = re.compile(r"(?is).*(?:the (?:final )?answer is|answer\**:)[:*\s]*([^\n]+?)[*.\s]*")


def split_of(file: epath.Path, root: epath.Path) -> str | None:
  *folders, name = (part.lower() for part in split_files.names_below(file, root))
  words = [*folders, *re.findall("[a-z]+", name)]
  return next((SPLIT_WORDS[word] for word in words[::-1] if word in SPLIT_WORDS), None)


def digest(paths: Sequence[epath.Path]) -> str:
  found = hashlib.sha256()
  for path in paths:
    with path.open("rb") as file:
      found.update(str(size := path.stat().length).encode() + file.read(_DIGESTED_BYTES))
      file.seek(max(0, size - _DIGESTED_BYTES))
      found.update(file.read())
  return found.hexdigest()[:16]


def prepared(layout: layouts.Layout, record: layouts.Record) -> layouts.Record:
  return {**record, "answer": None, "num_input_images": None} if layout is layouts.BAGEL else record


def split_answer(texts: Sequence[str], stated: str | None) -> tuple[str, str]:
  *earlier, text = texts
  if tagged := _TAGGED.findall(text):
    return _TAGGED.sub("", text), tagged[-1] if stated is None else stated
  if stated is not None:
    return text, stated
  if tagged := [tag for each in earlier for tag in _TAGGED.findall(each)]:
    return text, tagged[-1]
  if found := _STATED.fullmatch(layouts.without_think_marks(text)):
    return text, found[1]
  thought, _, answer = text.rpartition("</think>")
  return thought, answer


def row_keys(turns: Sequence[layouts.Turn]) -> list[keys.Keys]:
  """All of a row's problems have one key, made of all of its given turns."""
  given = [item for turn in turns if turn.speaker != layouts.Speaker.MODEL for item in turn.items]
  parts = [keys.pixel_digest(x()) if isinstance(x, Picture) else x.split() for x in given]
  key = hashlib.sha256(json.dumps(list(filter(None, parts))).encode()).hexdigest()[:32]
  return [keys.Keys(key, frozenset())] * len(layouts.replies(turns))
