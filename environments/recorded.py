"""Problems with no simulator: JSON Lines of text and picture files. See docs/own_tasks.md."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from etils import epath

from mvot_jax.environments import episodes, files, grid
from mvot_jax.environments.protocol import Frame, Problem, Wording, checked_answer

NAME = "jsonl"
WORDING = Wording(instruction="", actions={}, ending="")
RULES = ""
MAX_ACTIONS = 32  # Or as many sentences or steps as the training data has.

_DEFAULT_SIZE = 8
_MAX_CHARACTERS = 20_000
_FIELDS, _STEP_FIELDS = {"prompt", "image", "steps", "answer", "size"}, {"text", "image", "caption"}
_SENTENCE_GAP = re.compile(r"(?<=[.?!])\s+|\s*[\r\n]\s*")


def read(path: epath.Path) -> list[Problem]:
  problems = []
  for number, record in files.read_json_lines(path):
    with files.located(f"{path}, line {number}"):
      problems.append(_problem(record, path.parent, f"{path.stem}-{number}"))
  return problems


def sentences(text: str) -> list[str]:
  return [_tidy(part) for part in _SENTENCE_GAP.split(_checked(text)) if part.strip()]


def _problem(given: Mapping[str, Any], folder: epath.Path, default_id: str) -> Problem:
  record = _lowered(given, {"id", *_FIELDS})
  if "layout" in given and "prompt" not in record:
    raise ValueError("this is a split of one of our datasets, and needs its dataset.json beside it")
  steps = [_lowered(step, _STEP_FIELDS) for step in record.get("steps") or ()]
  prompt = sentences(record["prompt"])
  if not prompt or max(len(prompt), len(steps)) > episodes.MAX_ACTIONS:
    raise ValueError(f"a problem has 1 to {episodes.MAX_ACTIONS} sentences, and no more steps")
  words = tuple(_step_text(step["text"]) for step in steps)
  captions = [_step_text(step.get("caption") or "") for step in steps]
  paths = [_picture_path(folder, part["image"]) for part in (record, *steps)]
  pixels = hashlib.sha256(files.read_picture(paths[0]).tobytes()).hexdigest()
  return Problem(
    id=str(record.get("id", default_id)),
    task=NAME,
    key=episodes.problem_key(pixels, prompt),
    actions=tuple(prompt),
    answer=checked_answer(_tidy(_number_as_text(record["answer"]))),
    frames=episodes.LazyFrames(_picture, paths),
    captions=("", *(caption and f"{caption} " for caption in captions)),
    size=grid.read_size(_DEFAULT_SIZE if record.get("size") is None else record["size"]),
    step_words=words,
  )


def _lowered(record: Mapping[str, Any], known: set[str]) -> dict[str, Any]:
  """Other fields are the user's own."""
  if not isinstance(record, dict):
    raise ValueError(f"expected an object with {', '.join(sorted(known))}; got {record!r:.60}")
  return {key.strip().lower(): v for key, v in record.items() if key.strip().lower() in known}


def _number_as_text(value: Any) -> str:
  """A spreadsheet turns the answer 3 into 3.0."""
  if not isinstance(value, int | float) or value != value:  # NaN stands for a missing value.
    return _checked(value)
  return json.dumps(value).removesuffix(".0")


def _step_text(text: str) -> str:
  if "The answer is" in _checked(text):
    raise ValueError("a step may not say `The answer is`, which ends a trace")
  return _tidy(text)


def _checked(text: Any) -> str:
  if not isinstance(text, str):
    raise ValueError(f"expected text in quotes; got {text!r:.60}")
  if len(text) > _MAX_CHARACTERS:
    raise ValueError(f"a text has {len(text)} characters; the limit is {_MAX_CHARACTERS}")
  text.encode()  # JSON can spell half of a surrogate pair, which nothing can store.
  return text


def _tidy(text: str) -> str:
  return " ".join(unicodedata.normalize("NFC", text).split())


def _picture(path: epath.Path) -> Frame:
  return files.squared(files.read_picture(path))


def _picture_path(folder: epath.Path, name: str) -> epath.Path:
  name = _checked(name).strip().replace("\\", "/")
  path = epath.Path(name) if files.is_remote(name) else folder / name
  if not name or not path.exists():
    raise ValueError(f"{path}: no such picture")
  return path
