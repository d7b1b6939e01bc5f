"""The mental-modelling authors' problem files, `linear_mwps_<depth>_trans.jsonl`."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from etils import epath

from mvot_jax.environments.mathworld import sentences
from mvot_jax.environments.mathworld.stories import MAX_DEPTH, Story
from mvot_jax.io import files


def read_stories(path: epath.Path) -> list[Story]:
  """Reads one file, or those of a folder. Every story is replayed against its answer."""
  paths = [path]
  if path.is_dir():
    paths = sorted(each for each in path.iterdir() if each.suffix.lower() == ".jsonl")
    paths = [each for each in paths if each.name.lower().startswith("linear_mwps")] or paths
  stories = []
  for file in paths:
    for index, (number, record) in enumerate(files.read_json_lines(file)):
      with files.located(f"{file}, line {number}"):
        stories.append(_story(record, f"{file.stem}-{index}"))
  if not stories:
    raise ValueError(f"{path}: holds no problems; expected linear_mwps_<depth>_trans.jsonl")
  return stories


def _story(record: Mapping[str, Any], id: str) -> Story:
  opening, *rest = (f"{part.rstrip('.')}." for part in re.split(r"\. ", _tidy(record["body"])))
  if not 1 <= len(rest) <= MAX_DEPTH:
    raise ValueError(f"a story has 1 to {MAX_DEPTH} transfers; this has {len(rest)}")
  first = sentences.read_opening(opening)
  story = Story(
    id=id,
    opening=opening,
    first=first,
    transfers=tuple(sentences.read_transfer(sentence, first.agent) for sentence in rest),
    question=_tidy(_first(record["questions"])),
  )
  if files.whole_number(stated := _first(record["answers"])) != story.answer:
    raise ValueError(f"the answer is {stated!r:.40}, but the sentences give {story.answer}")
  return story


def _first(values: Any) -> Any:
  return values[0] if isinstance(values, list) else values


def _tidy(text: str) -> str:
  text.encode()  # JSON can spell half of a surrogate pair, which nothing can store.
  return " ".join(unicodedata.normalize("NFC", text).split())
