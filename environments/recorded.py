"""Problems with no simulator: JSON Lines of text and picture files. See docs/own_tasks.md."""

import hashlib
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from etils import epath

from mvot_jax.environments import fields, files, grid, simulation
from mvot_jax.environments.protocol import Problem, Wording, checked_answer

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
  with fields.noting_unknown(path) as note:
    for where, number, record in files.read_records(path):
      with files.within(where):
        problems.append(_problem(record, path.parent, f"{path.stem}-{number}", note))
  return problems


def is_record(record: Any) -> bool:
  """Whether it has the prompt that no other layout has."""
  return isinstance(record, dict) and "prompt" in {key.strip().lower() for key in record}


def sentences(text: str) -> list[str]:
  return [_tidy(part) for part in _SENTENCE_GAP.split(_checked(text)) if part.strip()]


def _problem(given: Any, folder: epath.Path, default_id: str, note: fields.Note) -> Problem:
  record = _lowered(given, {"id", *_FIELDS}, note)
  if "layout" in record and "prompt" not in record:
    raise ValueError("this is a split of one of our datasets, and needs its dataset.json beside it")
  prompt = sentences(_text(record, "prompt"))
  steps = fields.get(record, "steps", list) if record.get("steps") else []
  if not prompt or max(len(prompt), len(steps)) > simulation.MAX_ACTIONS:
    raise ValueError(f"a problem has 1 to {simulation.MAX_ACTIONS} sentences, and no more steps")
  words, captions, paths = [], [], [_picture_path(folder, _text(record, "image"))]
  for number, given_step in enumerate(steps, 1):
    with files.within(f"step {number}"):
      step = _lowered(given_step, _STEP_FIELDS, note)
      words.append(_step_text(_text(step, "text")))
      captions.append(_step_text(_text(step, "caption")) if step.get("caption") else "")
      paths.append(_picture_path(folder, _text(step, "image")))
  pixels = hashlib.sha256(files.read_picture(paths[0]).tobytes()).hexdigest()
  return Problem(
    id=str(record.get("id", default_id)),
    task=NAME,
    key=simulation.problem_key(pixels, prompt),
    actions=tuple(prompt),
    answer=checked_answer(_tidy(_answer(record))),
    frames=simulation.LazyFrames(files.read_picture, paths),
    captions=("", *(caption and f"{caption} " for caption in captions)),
    size=grid.read_shape(_DEFAULT_SIZE if record.get("size") is None else record["size"]),
    step_words=tuple(words),
  )


def _lowered(given: Any, known: set[str], note: fields.Note) -> dict[str, Any]:
  record = {
    key.strip().lower() if key.strip().lower() in known else key: value
    for key, value in fields.as_object(given, known).items()
  }
  note(record, known)
  return record


def _text(record: Mapping[str, Any], name: str) -> str:
  text = fields.get(record, name, str)
  with files.within(f"the field {name!r}"):
    return _checked(text)


def _answer(record: Mapping[str, Any]) -> str:
  return _text({"answer": fields.text_or_number(record, "answer")}, "answer")


def _step_text(text: str) -> str:
  if "The answer is" in text:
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


def _picture_path(folder: epath.Path, name: str) -> epath.Path:
  name = name.strip().replace("\\", "/")
  path = epath.Path(name) if files.is_remote(name) else folder / name
  if not name or not path.exists():
    raise ValueError(f"{path}: no such picture")
  return path
