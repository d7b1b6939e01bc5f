"""Problems with no simulator: JSON Lines of text and picture files. See docs/own_tasks.md."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from mvot_jax import episode, splits, task
from mvot_jax.environments import grid
from mvot_jax.environments.formats import benchmarks, split_files, tables
from mvot_jax.environments.interleaved import discovery, keys, layouts
from mvot_jax.environments.simulator import ListTask
from mvot_jax.environments.typed_actions import checked_text, sentences, tidy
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
    found = {split: [file] for split, file in _named_after_splits(path).items()}
  if rules == SplitRules.ORIGINAL:
    return found
  if path.is_dir():
    candidates = discovery.json_files(path)
    known = [file for file in candidates if any(map(_is_problem, tables.first_records(file)))]
    known += [file for each in found.values() for file in each]
    shards = discovery.with_broken_shards(candidates, known, lambda x: split_files.split_in(x.stem))
    twins = {file.with_suffix(".json") for file in shards if file.suffix == ".jsonl"}
    shards = [file for file in shards if file not in twins]  # An array of the same rows.
    found = discovery.without_strangers(split_files.divide(shards, path))
  for file in found.get("train", ()):
    discovery.check_holds_one_split(file, path)
  return found


def read(paths: Sequence[epath.Path], skip_broken: bool = False) -> list[Problem]:
  """Reads the files. With `skip_broken`, a row that cannot be read is a problem with a `flaw`."""
  return [problem for path in paths for problem in _read_file(path, skip_broken)]


def is_record(record: Any) -> bool:
  """Whether it has the prompt that no other layout has."""
  return isinstance(record, dict) and "prompt" in {key.strip().lower() for key in record}


def _is_problem(record: Any) -> bool:
  """Beside pictures, a `prompt` with no answer is only a caption."""
  return is_record(record) and "answer" in layouts.lowered(record)


def _named_after_splits(folder: epath.Path) -> dict[str, epath.Path]:
  found = {}
  for file in sorted(folder.iterdir()):  # So .jsonl wins over .json.
    split = _SPLIT_SPELLINGS.get(file.stem.lower(), file.stem.lower())
    if split in SPLITS and _may_hold_records(file):
      found[split] = file
  return found


def _may_hold_records(path: epath.Path) -> bool:
  """The authors' files are .json too."""
  if path.suffix.lower() != ".json":
    return path.suffix.lower() in discovery.JSON_SUFFIXES
  try:
    records = files.read_json(path)
  except ValueError:  # JSON Lines; or this names what is wrong.
    return bool(tables.first_records(path) or list(files.read_records(path)))
  first = records[0] if isinstance(records, list) and records else records
  return is_record(first) or not benchmarks.is_authors_json(records)


def _read_file(path: epath.Path, skip_broken: bool) -> Iterator[Problem]:
  firsts = [record for record in tables.first_records(path) if isinstance(record, dict)]
  if firsts and not any(is_record(record) or "layout" in record for record in firsts):
    with files.within(path):
      layouts.layout_of(firsts[0])
  with fields.noting_unknown(path) as note:
    for row in _rows(path):
      try:
        with tables.report_broken_row(row.place):
          problem = _problem(row, path, note)
        if skip_broken:  # Else a damaged picture is found only when it is too late to skip it.
          list(problem.frames)
      except tables.BrokenRowError as error:
        if not skip_broken:
          raise
        problem = tables.broken_problem(TASK, row.place, error)
      yield problem


def _rows(path: epath.Path) -> Iterable[tables.Row]:
  """Any record may spread over lines. If the JSON is broken, each line stands or falls alone."""
  try:
    return [tables.Row(*record) for record in files.read_records(path)]
  except ValueError:
    return tables.all_rows(tables.open_table(path))


def _problem(row: tables.Row, path: epath.Path, note: fields.Note) -> Problem:
  files.check_nesting(given := row.record())
  record, folder = _lowered(given, {"id", *_FIELDS}, note), path.parent
  if "layout" in record and "prompt" not in record:
    raise ValueError("this is a split of one of our datasets, and needs its dataset.json beside it")
  prompt = sentences(_text(record, "prompt"))
  steps = fields.get(record, "steps", list) if record.get("steps") else []
  if not prompt or max(len(prompt), len(steps)) > task.MAX_ACTIONS:
    raise ValueError(f"a problem has 1 to {task.MAX_ACTIONS} sentences, and no more steps")
  words, captions, paths = [], [], [_picture_path(folder, _text(record, "image"))]
  for number, given_step in enumerate(steps, 1):
    with files.within(f"step {number}"):
      step = _lowered(given_step, _STEP_FIELDS, note)
      words.append(_step_text(_text(step, "text")))
      captions.append(_step_text(_text(step, "caption")) if step.get("caption") else "")
      paths.append(_picture_path(folder, _text(step, "image")))
  picture = image_files.read_picture(paths[0], shrink=True)
  prompt_key = keys.key_of([*" ".join(prompt).split(layouts.IMAGE_MARK), lambda: picture])
  return keys.RowProblem(
    id=str(record.get("id", f"{path.stem}-{row.number}")),
    definition=TASK,
    art="given",
    key=splits.problem_key(hashlib.sha256(picture.tobytes()).hexdigest(), prompt),
    question_key=prompt_key,
    opening_key=prompt_key,
    actions=tuple(prompt),
    answer=checked_answer(tidy(_answer(record))),
    frames=episode.LazyFrames(functools.partial(_read_frame, row.place), paths),
    captions=("", *(caption and f"{caption} " for caption in captions)),
    size=grid.read_shape(_DEFAULT_SIZE if record.get("size") is None else record["size"]),
    step_words=tuple(words),
  )


def _read_frame(place: str, path: epath.Path) -> Frame:
  with tables.report_broken_row(place):
    return image_files.read_picture(path, shrink=True)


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
    return checked_text(text)


def _answer(record: Mapping[str, Any]) -> str:
  return _text({"answer": fields.text_or_number(record, "answer")}, "answer")


def _step_text(text: str) -> str:
  if "The answer is" in text:
    raise ValueError("a step may not say `The answer is`, which ends a trace")
  return tidy(text)


def _picture_path(folder: epath.Path, name: str) -> epath.Path:
  name = name.strip().replace("\\", "/")
  path = epath.Path(name) if files.is_remote(name) else folder / name
  if not name or not path.exists():
    raise ValueError(f"{path}: no such picture")
  return path
