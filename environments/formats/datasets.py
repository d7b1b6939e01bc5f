"""Our dataset format, and the one entry point for reading it and every other format."""

import dataclasses
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from mvot_jax.environments.formats import (
  benchmarks,
  hard_benchmarks,
  jsonl,
  sokoban_levels,
  split_files,
  tables,
)
from mvot_jax.environments.interleaved import dataset as interleaved
from mvot_jax.environments.interleaved import discovery, layouts
from mvot_jax.environments.registry import TaskLike, resolve_game_task, resolve_task, task_named
from mvot_jax.io import fields, files, image_files
from mvot_jax.splits import SPLITS, SplitRules
from mvot_jax.task import Problem, Task

FORMAT_VERSION = 1
ARTS = ("gymnasium",)  # The styles of drawing other than our own.
FRAME_KINDS = ("drawn", "given", *ARTS)
_INDEX, _TFDS_INDEX = "dataset.json", "dataset_info.json"
_IMAGE_FOLDER = "pictures"
OUTPUTS = (_INDEX, _IMAGE_FOLDER, *(f"{split}.jsonl" for split in SPLITS))
_IMAGE_COUNT = 20
_FIELDS = ("id", "layout", "actions", "answer")


def write_dataset(folder: epath.Path, splits: Mapping[str, Sequence[Problem]], seed: int) -> None:
  """Writes each split's first states and actions, an index, and a few images for `mvot solve`."""
  _check_storable(splits["test"][0])
  (folder / _IMAGE_FOLDER).mkdir(parents=True, exist_ok=True)
  for split, problems in splits.items():
    files.write_json_lines(folder / f"{split}.jsonl", map(_to_record, problems))
  for problem in splits["test"][:_IMAGE_COUNT]:
    (folder / _IMAGE_FOLDER / f"{problem.id}.png").write_bytes(
      image_files.png_bytes(problem.frames[0])
    )
  index = {
    "format_version": FORMAT_VERSION,
    "task": splits["test"][0].task,
    "seed": seed,
    "counts": {split: len(problems) for split, problems in splits.items()},
  }
  files.write_json(folder / _INDEX, index)


def _to_record(problem: Problem) -> dict[str, Any]:
  layout = problem.definition.stored_layout(problem)
  return {"id": problem.id, "layout": layout, "actions": problem.actions, "answer": problem.answer}


def _check_storable(problem: Problem) -> None:
  """Raises if a problem changes when it is written as JSON and read back."""
  last = problem.frames[-1]
  record = json.loads(json.dumps(_to_record(problem)))
  with files.errors_at("a stored first state does not come back; define to_json and from_json"):
    again = resolve_game_task(problem.definition).from_record(record)
    if not np.array_equal(again.frames[-1], last):
      raise ValueError("its last frame differs")


def holds_dataset(folder: epath.Path) -> bool:
  """Returns whether a folder has the index of one of our datasets."""
  return (folder / _INDEX).exists() and not hard_benchmarks.is_maze_hard(folder)


def has_splits(folder: epath.Path, rules: SplitRules = SplitRules.DISJOINT) -> bool:
  """Returns whether a folder is one of our datasets, or has a train file."""
  is_ours = _dataset_folder(folder) or _tfds_folder(folder, None)
  return bool(is_ours) or "train" in (
    _jsonl_files(folder, None, rules) or sokoban_levels.find(folder)
  )


def read_problems(
  path: str | os.PathLike[str],
  *,
  frames: str | None = None,
  task: TaskLike | None = None,
  count: int = 0,
  skip_broken: bool = False,
  rules: SplitRules = SplitRules.DISJOINT,
) -> list[Problem]:
  """Reads the test split of a dataset, or all of a benchmark, the authors' layout or one file.

  Args:
    path: A folder, one of the authors' JSON files, or one of our splits, such as `train.jsonl`.
      It may also be one of our TFDS datasets, Sokoban levels as text, or the files of VSP, VPRL,
      Maze-Hard or DiffThinker.
      Any other JSON or parquet file holds text and pictures. If no file is named as the test split,
      the files that name no split are read; or else the validation files; or else all rows.
    frames: "given" for the pictures on disk, "drawn" for our art, or "gymnasium" for lakes in
      that library's. By default `Problem.frames` are the pictures if there are any, and a model
      reads the kind that it was trained on. A benchmark's pictures are redrawn only if you ask.
    task: Which task to take from a folder that holds several. Data of another task is an error.
      A dataset of your own simulator or puzzle needs it, as for `draw_problems`.
    count: If above 0, the most problems to return. An interleaved dataset is read only that far.
    skip_broken: Whether to leave out a row that cannot be read, and name it on standard error.
    rules: The rules that assign data to splits. A run stores the rules that it began with.
  """
  if count < 0:
    raise ValueError(f"count must be 0 or more; got {count}")
  found = iter_problems(path, frames=frames, task=task, skip_broken=skip_broken, rules=rules)
  return _check_task(list(itertools.islice(tables.drop_broken(found), count or None)), None, path)


def iter_problems(
  path: str | os.PathLike[str],
  *,
  frames: str | None = None,
  task: TaskLike | None = None,
  skip_broken: bool = False,
  rules: SplitRules = SplitRules.DISJOINT,
) -> Iterator[Problem]:
  """Iterates over the problems of `read_problems`, and reads an interleaved dataset lazily.

  With `skip_broken`, a row that cannot be read is yielded as a problem with a `flaw`.
  """
  if frames in ARTS:
    drawn = iter_problems(path, frames="drawn", task=task, skip_broken=skip_broken, rules=rules)
    return iter(with_art(list(drawn), frames))
  source = _existing_path(path, frames)
  task = resolve_task(task) if task else None
  name = task.name if task else None
  if folder := _dataset_folder(source):
    file = source if _is_split_file(source) else folder / "test.jsonl"
    problems = _read_split(folder, file, frames, task)
  elif folder := _tfds_folder(source, name):
    problems = _read_tfds(folder, "test", frames)
  elif public := hard_benchmarks.read_hard_benchmarks(source, name, frames):
    problems = public
  elif splits := interleaved_files(source, frames, rules):
    rows = interleaved.Dataset(_files_to_score(source, splits), skip_broken, rules).in_order()
    return itertools.chain(_check_task([next(rows)], name, path), rows)
  elif public := benchmarks.read_benchmarks(source, name, frames):
    problems = public
  elif splits := _jsonl_files(source, frames, rules):
    problems = jsonl.read(_files_to_score(source, splits), skip_broken)
  elif splits := _level_files(source, frames):
    levels = sokoban_levels.read_problems(splits[split_files.scored_split(splits)])
    return itertools.chain(_check_task(list(itertools.islice(levels, 1)), name, path), levels)
  else:
    problems = _read_authors_layout(source, name, frames)
  if frames == "given":
    problems = [dataclasses.replace(problem, other_art={}) for problem in problems]
  return iter(_check_task(problems, name, path))


def read_splits(
  path: str | os.PathLike[str],
  *,
  frames: str | None = None,
  task: TaskLike | None = None,
  skip_broken: bool = False,
  rules: SplitRules = SplitRules.DISJOINT,
) -> dict[str, list[Problem]]:
  """Reads every split. The authors' layout has none, so its problems are split by their hash.

  Files that name no split become the test split if there is no test file. Otherwise they form a
  fourth split, "other".
  """
  if frames in ARTS:
    drawn = read_splits(path, frames="drawn", task=task, skip_broken=skip_broken, rules=rules)
    return {split: with_art(problems, frames) for split, problems in drawn.items()}
  source = _existing_path(path, frames)
  task = resolve_task(task) if task else None
  name = task.name if task else None
  if folder := _dataset_folder(source):
    if _is_split_file(source):
      raise ValueError(f"{path} is one split; training needs the dataset's folder")
    return {s: read_problems(folder / f"{s}.jsonl", frames=frames, task=task) for s in SPLITS}
  if folder := _tfds_folder(source, name):
    return {split: _check_task(_read_tfds(folder, split, frames), name, path) for split in SPLITS}
  if public := hard_benchmarks.read_hard_benchmarks(source, name, frames):
    return _split_by_hash(_check_task(public, name, path))
  if found := interleaved_files(source, frames, rules):
    data = {s: interleaved.Dataset(found[s], skip_broken, rules) for s in found}
    read = {split: list(tables.drop_broken(each.in_order())) for split, each in data.items()}
    return {split: [] for split in SPLITS} | _with_others_as_tests(read)
  found = _jsonl_files(source, frames, rules) if source.is_dir() else {}
  if "train" in found or (found and rules != SplitRules.ORIGINAL):
    given = {}
    for split, paths in found.items():
      readable = tables.drop_broken(jsonl.read(paths, skip_broken))
      given[split] = _check_task(list(readable), name, paths[0])
    return _make_disjoint(_with_others_as_tests(given))
  if not found and (found := _level_files(source, frames)):
    given = {s: _check_task([*sokoban_levels.read_problems(found[s])], name, path) for s in found}
    splits = _make_disjoint(_with_others_as_tests(given))
    return splits | {s: sokoban_levels.without_unsolved(splits[s]) for s in ("train", "validation")}
  problems = read_problems(path, frames=frames, task=task, skip_broken=skip_broken, rules=rules)
  return _split_by_hash(problems)


def _files_to_score(source: epath.Path, splits: split_files.Splits) -> list[epath.Path]:
  split = split_files.scored_split(splits)
  if split == "train" and source.is_dir():
    split_files.check_no_test_is_missed(source, splits[split])
  return splits[split]


def _read_authors_layout(source: epath.Path, task: str | None, frames: str | None) -> list[Problem]:
  """Reads the MVoT authors' files, or raises an error that says why `source` cannot be read."""
  if not benchmarks.has_authors_files(source):
    split_files.check_format(source)
    for file in discovery.json_files(source) if source.is_dir() else ():
      if file.suffix.lower() != ".json" or split_files.split_of_path(file, source):
        for row in itertools.islice(tables.all_rows(tables.open_table(file)), 1):
          with files.errors_at(row.place):
            layouts.require_layout(row.record())
  return benchmarks.read_authors(source, task, frames)


def interleaved_files(
  path: str | os.PathLike[str], frames: str | None = None, rules: SplitRules = SplitRules.DISJOINT
) -> dict[str, list[epath.Path]]:
  """Returns the files of each split, or nothing if `path` is not an interleaved dataset."""
  source = _existing_path(path, frames)
  found = {} if _dataset_folder(source) else discovery.find(source, rules)
  if found and frames not in (None, "given"):
    raise ValueError(f"{path}: there is no simulator to draw these problems' frames with")
  return found


def with_art(problems: Sequence[Problem], art: str) -> list[Problem]:
  """Returns the problems with their frames drawn in one of `ARTS`."""
  if odd := next((problem.task for problem in problems if art not in problem.other_art), None):
    raise ValueError(f"{art} draws only frozenlake and frozenlake-plan, not {odd}")
  return [problem.with_frames(art) for problem in problems]


def default_frames(path: str | os.PathLike[str], trained_on: str | None) -> str | None:
  """Returns the kind of frames that the model was trained on, or None to use the data's own.

  VSP and DiffThinker always give None, because their tests are defined on their own images.
  """
  source = epath.Path(path).expanduser()
  if benchmarks.vsp_levels(source) or hard_benchmarks.diffthinker_sets(source):
    return None
  return trained_on or None


def _with_others_as_tests(splits: dict[str, list[Problem]]) -> dict[str, list[Problem]]:
  """Renames the files of no split to "test", unless there is a test split."""
  if "test" in splits:
    return splits
  return {"test" if name == split_files.OTHER else name: each for name, each in splits.items()}


def _split_by_hash(problems: Sequence[Problem]) -> dict[str, list[Problem]]:
  return {split: [p for p in problems if p.split == split] for split in SPLITS}


def _make_disjoint(given: Mapping[str, list[Problem]]) -> dict[str, list[Problem]]:
  """Returns splits that share no problem. A duplicate stays in the more held-out of its splits.

  A split that has no file is taken from the train file by hash.
  """
  found = _split_by_hash(given.get("train", [])) | dict(given)
  splits, taken = {}, set[str]()
  for split in ("test", split_files.OTHER, "validation", "train"):
    if split in found:
      splits[split] = [problem for problem in found[split] if problem.key not in taken]
      taken |= {problem.key for problem in splits[split]}
  return splits


def task_of_dataset(path: str | os.PathLike[str], tasks: Iterable[Task]) -> Task | None:
  """Returns the one of `tasks` that a dataset of our own format names, if there is one."""
  folder = _dataset_folder(_existing_path(path, None))
  if folder is None:
    return None
  name = files.read_versioned(folder / _INDEX, FORMAT_VERSION).get("task")
  return next((task for task in tasks if task.name == name), None)


def only_task(problems: Sequence[Problem]) -> Task:
  """Returns the one task of some problems, or refuses problems of several."""
  names = {problem.task for problem in problems}
  if len(names) > 1:
    raise ValueError(f"the data holds {' and '.join(sorted(names))}; choose one with --task")
  return problems[0].definition


def _existing_path(path: str | os.PathLike[str], frames: str | None) -> epath.Path:
  """Returns `path` with its `~` expanded, after checking that it exists and `frames` is known."""
  if frames not in (None, *FRAME_KINDS):
    raise ValueError(f"frames must be {' or '.join(FRAME_KINDS)}; got {frames!r}")
  found = epath.Path(path).expanduser()
  if not found.exists():
    raise FileNotFoundError(f"{path}: no such file or folder")
  return found


def _check_task(problems: list[Problem], task: str | None, path: object) -> list[Problem]:
  """Returns the problems, after checking that there are some and that all are of `task`."""
  if not problems:
    raise ValueError(f"{path}: holds no problems")
  if task and (other := next((p.task for p in problems if p.task != task), None)):
    raise ValueError(f"{path}: holds {other} problems, but the task is {task}")
  return problems


def _dataset_folder(path: epath.Path) -> epath.Path | None:
  """Returns the folder of our dataset that `path` is or lies in, if there is one."""
  if path.is_dir():
    return path if _holds_index(path) else None
  is_ours = path.name == _INDEX or _is_split_file(path)
  return path.parent if is_ours and _holds_index(path.parent) else None


def _is_split_file(path: epath.Path) -> bool:
  suffix = path.suffix.lower()
  return not path.is_dir() and (suffix == ".jsonl" or (suffix == ".json" and path.stem in SPLITS))


def _holds_index(folder: epath.Path) -> bool:
  """Returns whether a folder's `dataset.json` is our index, and not a user's array of problems."""
  return holds_dataset(folder) and not isinstance(files.read_json(folder / _INDEX), list)


def _jsonl_files(path: epath.Path, frames: str | None, rules: SplitRules) -> split_files.Splits:
  """Returns the files of each split, or nothing if `path` is not in our JSON Lines format."""
  found = jsonl.find(path, rules)
  if found and frames == "drawn":
    raise ValueError(f"{path}: there is no simulator to draw these problems' frames with")
  return found


def _level_files(path: epath.Path, frames: str | None) -> split_files.Splits:
  """Returns the files of each split, or nothing if `path` holds no Sokoban levels."""
  found = sokoban_levels.find(path)
  if found:
    _check_drawn(path, frames)
  return found


def _tfds_folder(path: epath.Path, task: str | None) -> epath.Path | None:
  """Returns the prepared TFDS dataset in a data_dir, name folder or version folder, or None."""
  patterns = ("", "*.*.*/", "mvot_*/*.*.*/") if path.is_dir() else ()
  found = [
    file.parent for part in patterns for file in sorted(files.glob(path, part + _TFDS_INDEX))
  ]
  # Hugging Face's and LLaMA-Factory's folders have an index of the same name.
  found = [
    x for x in found if (x / "metadata.json").exists() or any(files.glob(x, "*record-*-of-*"))
  ]
  found = [folder for folder in found if folder.parent.name == f"mvot_{task}"] or found
  if len({folder.parent for folder in found}) > 1:
    raise ValueError(f"{path}: holds several datasets; choose one with --task")
  return found[-1] if found else None


def _read_tfds(folder: epath.Path, split: str, frames: str | None) -> list[Problem]:
  from mvot_jax.environments.formats import tfds  # TFDS is slow to import.

  _check_drawn(folder, frames)
  if not (folder / "metadata.json").exists():
    raise ValueError(
      f"{folder}: it has no metadata.json, so it is a TFDS dataset that mvot did not write; "
      "convert it to parquet or JSON Lines"
    )
  index = files.read_versioned(folder / "metadata.json", tfds.FORMAT_VERSION)
  with files.errors_at(f"{folder}, {split} split"):
    task = resolve_game_task(task_named(fields.get(index, "task", str)))
    return [task.from_record(record) for record in tfds.read_records(folder, split)]


def _read_split(
  folder: epath.Path, path: epath.Path, frames: str | None, own: Task | None
) -> list[Problem]:
  """Reads one split of our own format. `own` is the user's task, which the index may name."""
  _check_drawn(folder, frames)
  index = files.read_versioned(folder / _INDEX, FORMAT_VERSION)
  with files.errors_at(folder / _INDEX):
    task = resolve_game_task(task_named(fields.get(index, "task", str), own))
    count = files.whole_number(fields.get(index, "counts", dict).get(path.stem, 0))
    if count is None:
      raise ValueError("the counts must be whole numbers")
  problems = []
  with fields.warn_of_unknown(path) as note:
    for where, _, record in files.read_records(path):
      with files.errors_at(where):
        problems.append(task.from_record(fields.as_object(record, _FIELDS)))
      note(record, _FIELDS)
      note(record["layout"], task.stored_layout(problems[-1]))
  if len(problems) < count:
    raise ValueError(f"{path}: truncated: has {len(problems)} of the {count} problems in {_INDEX}")
  return problems


def _check_drawn(folder: epath.Path, frames: str | None) -> None:
  """Raises if given frames are asked of a dataset that stores only states and actions."""
  if frames == "given":
    raise ValueError(f"{folder}: this dataset has no given pictures; it needs --frames=drawn")
