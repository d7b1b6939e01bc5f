"""Problems with no simulator, as JSON Lines of text and of the names of image files."""

import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from mvot_jax import episode, splits, task
from mvot_jax.environments import grid
from mvot_jax.environments.formats import benchmarks, split_files, tables
from mvot_jax.environments.interleaved import discovery, keys, layouts
from mvot_jax.environments.simulator import ListTask
from mvot_jax.environments.typed_actions import check_text, normalize_text, split_sentences
from mvot_jax.episode import Frame
from mvot_jax.io import fields, files, image_files
from mvot_jax.splits import SPLITS, SplitRules
from mvot_jax.task import Problem, Wording, checked_answer

# A model takes 32 sentences or steps, or as many as its training data has.
TASK = ListTask("jsonl", Wording(instruction="", actions={}, ending=""), 32)

_DEFAULT_SIZE = 8
_FIELDS, _STEP_FIELDS = {"prompt", "image", "steps", "answer", "size"}, {"text", "image", "caption"}
_SPLIT_SPELLINGS = dict.fromkeys(("dev", "val", "valid"), "validation")


def find(path: epath.Path, rules: SplitRules = SplitRules.DISJOINT) -> split_files.Splits:
  """Returns the files of each split, or nothing if `path` is not in this format."""
  if not path.is_dir():
    found = {"train": [path]} if _may_hold_records(path) else {}
  else:
    found = {split: [file] for split, file in _files_named_after_splits(path).items()}
  if rules == SplitRules.ORIGINAL:
    return found
  if path.is_dir():
    candidates = discovery.json_files(path)
    known = [
      file for file in candidates if any(map(_has_prompt_and_answer, tables.first_records(file)))
    ]
    known += [file for each in found.values() for file in each]
    shards = discovery.with_broken_shards(candidates, known)
    twins = {file.with_suffix(".json") for file in shards if file.suffix == ".jsonl"}
    # A `.json` twin repeats the rows of its `.jsonl` file.
    shards = [file for file in shards if file not in twins]
    found = discovery.drop_unrelated_files(split_files.divide(shards, path))
  for file in found.get("train", ()):
    discovery.check_holds_one_split(file, path)
  return found


def read(paths: Sequence[epath.Path], skip_broken: bool = False) -> list[Problem]:
  """Reads the files. With `skip_broken`, a row that cannot be read is a problem with a `flaw`."""
  problems: list[Problem] = []
  for path in paths:
    first = [record for record in tables.first_records(path) if isinstance(record, dict)]
    if first and not any(_has_prompt(record) or "layout" in record for record in first):
      with files.errors_at(path):
        layouts.require_layout(first[0])
    with fields.warn_of_unknown(path) as note:
      parse = functools.partial(_parse_row, path=path, note=note)
      for row in _read_rows(path):
        problems += tables.parse_row(row, parse, TASK, skip_broken)
  return problems


def _has_prompt(record: Any) -> bool:
  return isinstance(record, dict) and "prompt" in layouts.lower_keys(record)


def _has_prompt_and_answer(record: Any) -> bool:
  """Returns whether a record is a problem. A `prompt` with no answer is only an image's caption."""
  return _has_prompt(record) and "answer" in layouts.lower_keys(record)


def _files_named_after_splits(folder: epath.Path) -> dict[str, epath.Path]:
  found = {}
  for file in sorted(folder.iterdir()):  # In this order .jsonl wins over .json.
    split = _SPLIT_SPELLINGS.get(file.stem.lower(), file.stem.lower())
    if split in SPLITS and _may_hold_records(file):
      found[split] = file
  return found


def _may_hold_records(path: epath.Path) -> bool:
  """Returns whether a file is JSON, and not one of the MVoT authors' files."""
  if path.suffix.lower() != ".json":
    return path.suffix.lower() in discovery.JSON_SUFFIXES
  try:
    records = files.read_json(path)
  except ValueError:  # It is JSON Lines, or else `read_records` names what is wrong.
    return bool(tables.first_records(path) or list(files.read_records(path)))
  first = records[0] if isinstance(records, list) and records else records
  return _has_prompt(first) or not benchmarks.is_authors_json(records)


def _read_rows(path: epath.Path) -> Iterable[tables.FileRow]:
  """Returns a file's records, which may span lines. If any JSON is invalid, each line is a row."""
  try:
    return [tables.FileRow(*record) for record in files.read_records(path)]
  except ValueError:
    return tables.all_rows(tables.open_table(path))


def _parse_row(row: tables.FileRow, path: epath.Path, note: fields.Note) -> list[Problem]:
  """Parses a row, and returns its one problem in a list."""
  given = row.record()
  files.check_nesting(given)
  record = _normalize_fields(given, {"id", *_FIELDS}, note)
  if "layout" in record and "prompt" not in record:
    raise ValueError("this is a split of one of our datasets, and needs its dataset.json beside it")
  prompt = split_sentences(_text_field(record, "prompt"))
  steps = fields.get(record, "steps", list) if record.get("steps") else []
  if not prompt or max(len(prompt), len(steps)) > task.MAX_ACTIONS:
    raise ValueError(f"a problem has 1 to {task.MAX_ACTIONS} sentences, and no more steps")
  words, captions = [], [""]
  paths = [_image_path(record, path.parent)]
  for number, given_step in enumerate(steps, 1):
    with files.errors_at(f"step {number}"):
      step = _normalize_fields(given_step, _STEP_FIELDS, note)
      words.append(_step_text(step, "text"))
      caption = _step_text(step, "caption") if step.get("caption") else ""
      captions.append(f"{caption} " if caption else "")
      paths.append(_image_path(step, path.parent))
  image = image_files.read_picture(paths[0], shrink=True)
  answer = _text_field({"answer": fields.text_or_number(record, "answer")}, "answer")
  question_key = keys.question_key([*" ".join(prompt).split(layouts.IMAGE_MARK), lambda: image])
  problem = keys.RowProblem(
    id=str(record.get("id", f"{path.stem}-{row.number}")),
    definition=TASK,
    art="given",
    key=splits.problem_key(hashlib.sha256(image.tobytes()).hexdigest(), prompt),
    question_key=question_key,
    opening_key=question_key,
    actions=tuple(prompt),
    answer=checked_answer(normalize_text(answer)),
    frames=episode.LazyFrames(functools.partial(_read_frame, row.place), paths),
    captions=tuple(captions),
    size=grid.read_shape(_DEFAULT_SIZE if record.get("size") is None else record["size"]),
    step_words=tuple(words),
  )
  return [problem]


def _read_frame(place: str, path: epath.Path) -> Frame:
  with tables.report_broken_row(place):
    return image_files.read_picture(path, shrink=True)


def _normalize_fields(given: Any, known: set[str], note: fields.Note) -> dict[str, Any]:
  """Returns a record with its known fields' names in lower case, and notes its unknown ones."""
  record = {
    key.strip().lower() if key.strip().lower() in known else key: value
    for key, value in fields.as_object(given, known).items()
  }
  note(record, known)
  return record


def _text_field(record: Mapping[str, Any], name: str) -> str:
  text = fields.get(record, name, str)
  with files.errors_at(f"the field {name!r}"):
    return check_text(text)


def _step_text(step: Mapping[str, Any], name: str) -> str:
  text = _text_field(step, name)
  if "The answer is" in text:
    raise ValueError("a step may not say `The answer is`, which ends a trace")
  return normalize_text(text)


def _image_path(record: Mapping[str, Any], folder: epath.Path) -> epath.Path:
  name = _text_field(record, "image").strip().replace("\\", "/")
  path = epath.Path(name) if files.is_remote(name) else folder / name
  if not name or not path.exists():
    raise ValueError(f"{path}: no such picture")
  return path
