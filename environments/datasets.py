"""Our dataset format, and one way in for it, the authors' layout and plain JSON Lines."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from mvot_jax.environments import (
  authors_layout,
  broken_rows,
  fields,
  files,
  frozenlake,
  recorded,
  split_files,
  unread_formats,
)
from mvot_jax.environments.interleaved import dataset as interleaved
from mvot_jax.environments.interleaved import discovery, layouts, tables
from mvot_jax.environments.planning import benchmarks, replay, vsp
from mvot_jax.environments.planning.task import NO_PATH, PlanningTask
from mvot_jax.environments.protocol import VSP, Problem, Task
from mvot_jax.environments.sampling import SPLITS, draw_split, split_of
from mvot_jax.environments.simulation import simulate
from mvot_jax.environments.split_files import scored_split
from mvot_jax.environments.split_rules import SplitRules
from mvot_jax.environments.tasks import get_task, is_of_files, task_name
from mvot_jax.environments.typed_actions import read_action, read_actions

FORMAT_VERSION = 1
ARTS = frozenlake.ARTS
FRAME_KINDS = ("drawn", "given", *ARTS)
_INDEX, _TFDS_INDEX = "dataset.json", "dataset_info.json"
_PICTURES = "pictures"
OUTPUTS = (_INDEX, _PICTURES, *(f"{split}.jsonl" for split in SPLITS))
_PICTURE_COUNT = 20
_FIELDS = ("id", "layout", "actions", "answer")


def write_dataset(folder: epath.Path, splits: Mapping[str, Sequence[Problem]], seed: int) -> None:
  """Stores first states and actions, and a few first frames to try `mvot solve` on."""
  _check_storable(splits["test"][0])
  (folder / _PICTURES).mkdir(parents=True, exist_ok=True)
  for split, problems in splits.items():
    files.write_json_lines(
      folder / f"{split}.jsonl",
      (
        {"id": p.id, "layout": p.stored_layout, "actions": p.actions, "answer": p.answer}
        for p in problems
      ),
    )
  for problem in splits["test"][:_PICTURE_COUNT]:
    (folder / _PICTURES / f"{problem.id}.png").write_bytes(files.png_bytes(problem.frames[0]))
  index = {
    "format_version": FORMAT_VERSION,
    "task": splits["test"][0].task,
    "seed": seed,
    "counts": {split: len(problems) for split, problems in splits.items()},
  }
  files.write_json(folder / _INDEX, index)


def _check_storable(problem: Problem) -> None:
  last = problem.frames[-1]
  with files.within("a stored first state does not come back; define to_json and from_json"):
    task = get_task(problem.task)
    state = task.from_layout(problem.stored_layout)
    is_planning = isinstance(task, PlanningTask)
    again = task.problem(state) if is_planning else simulate(task, state, problem.actions)
    if not np.array_equal(again.frames[-1], last):
      raise ValueError("its last frame differs")


def holds_dataset(folder: epath.Path) -> bool:
  return (folder / _INDEX).exists()


def has_splits(folder: epath.Path, rules: SplitRules = SplitRules.DISJOINT) -> bool:
  """Whether it is one of our datasets, or has a train file."""
  is_ours = _our_folder(folder) or _tfds_folder(folder, None)
  return bool(is_ours) or "train" in _recorded_files(folder, None, rules)


def read_problems(
  path: str | os.PathLike[str],
  *,
  frames: str | None = None,
  task: str | None = None,
  count: int = 0,
  skip_broken: bool = False,
  rules: SplitRules = SplitRules.DISJOINT,
) -> list[Problem]:
  """Reads the test split of a dataset, or all of a benchmark, the authors' layout or one file.

  Args:
    path: A folder, one of the authors' JSON files, or one of our splits, such as `train.jsonl`.
      A folder may be one of our TFDS datasets. It may be VSP's, and a file VPRL's. Any other JSON
      or parquet file holds text and pictures. Where no file is named as the test, those
      of no split are read; or else the validation files; or else all rows.
    frames: "given" for the pictures on disk, "drawn" for our art, or "gymnasium" for lakes in
      that library's. By default `Problem.frames` are the pictures if there are any, and a model
      reads the kind that it was trained on. VSP's own pictures are redrawn only if you ask.
    task: Which task to take from a folder that holds several. Data of another task is an error.
      A dataset of your own simulator needs it, as "module:name".
    count: If above 0, only the first so many. Of an interleaved dataset no more are then read.
    skip_broken: Whether to leave out a row that cannot be read, and name it on standard error.
    rules: Which rules tell the splits. A run stores those that it began with.
  """
  if count < 0:
    raise ValueError(f"count must be 0 or more; got {count}")
  found = each_problem(path, frames=frames, task=task, skip_broken=skip_broken, rules=rules)
  return _of_task(list(itertools.islice(broken_rows.skipped(found), count or None)), None, path)


def each_problem(
  path: str | os.PathLike[str],
  *,
  frames: str | None = None,
  task: str | None = None,
  skip_broken: bool = False,
  rules: SplitRules = SplitRules.DISJOINT,
) -> Iterator[Problem]:
  """Returns what `read_problems` does, but reads an interleaved dataset only as far as it is asked.

  With `skip_broken`, a row that cannot be read comes as a problem with a `flaw`.
  """
  art, frames = (frames, "drawn") if frames in ARTS else (None, frames)
  source, task = _checked(path, frames), task and task_name(task)
  if folder := _our_folder(source):
    problems = _read_split(folder, source if _is_split(source) else folder / "test.jsonl", frames)
  elif folder := _tfds_folder(source, task):
    problems = _read_tfds(folder, "test", frames)
  elif splits := interleaved_files(source, frames, rules):
    rows = interleaved.Dataset(_files_to_score(source, splits), skip_broken, rules).in_order()
    return itertools.chain(_of_task([next(rows)], task, path), rows)
  elif public := benchmarks.read(source, task, frames):
    problems = public
  elif splits := _recorded_files(source, frames, rules):
    problems = recorded.read(_files_to_score(source, splits), skip_broken)
  else:
    problems = _read_authors_layout(source, task, frames)
  if frames == "given":
    problems = [dataclasses.replace(problem, other_art={}) for problem in problems]
  problems = _of_task(problems, task, path)
  return iter(in_art(problems, art) if art else problems)


def _files_to_score(source: epath.Path, splits: split_files.Splits) -> list[epath.Path]:
  if (split := scored_split(splits)) == "train" and source.is_dir():
    unread_formats.check_no_test_is_missed(source, splits[split])
  return splits[split]


def _read_authors_layout(source: epath.Path, task: str | None, frames: str | None) -> list[Problem]:
  """Reads the last format that `source` may be in. If it is not, says what it is instead."""
  if not authors_layout.is_at(source):
    unread_formats.check(source)
    for file in discovery.json_files(source) if source.is_dir() else ():
      if file.suffix.lower() != ".json" or split_files.split_of_path(file, source):
        for row in itertools.islice(tables.all_rows(tables.open_table(file)), 1):
          with files.within(row.place):
            layouts.layout_of(row.record())
  return authors_layout.read(source, task, frames)


def interleaved_files(
  path: str | os.PathLike[str], frames: str | None = None, rules: SplitRules = SplitRules.DISJOINT
) -> dict[str, list[epath.Path]]:
  """The files of each split, if it is an interleaved dataset."""
  source = _checked(path, frames)
  found = {} if _our_folder(source) else discovery.find(source, rules)
  if found and frames not in (None, "given"):
    raise ValueError(f"{path}: there is no simulator to draw these problems' frames with")
  return found


def in_art(problems: Sequence[Problem], art: str) -> list[Problem]:
  if odd := next((problem.task for problem in problems if art not in problem.other_art), None):
    raise ValueError(f"{art} draws only frozenlake and frozenlake-plan, not {odd}")
  return [problem.with_frames(art) for problem in problems]


def frames_for(path: str | os.PathLike[str], trained_on: str | None) -> str | None:
  """The kind that a model gets unless it is told otherwise. VSP's test is its own pictures."""
  return None if vsp.levels(epath.Path(path).expanduser()) else trained_on or None


def read_splits(
  path: str | os.PathLike[str],
  *,
  frames: str | None = None,
  task: str | None = None,
  skip_broken: bool = False,
  rules: SplitRules = SplitRules.DISJOINT,
) -> dict[str, list[Problem]]:
  """Reads every split. The authors' layout has none, so its problems are split by their hash.

  Files of no split are the test if there is no other. Or else they come as a fourth split, "other".
  """
  if frames in ARTS:
    drawn = read_splits(path, frames="drawn", task=task, skip_broken=skip_broken, rules=rules)
    return {split: in_art(problems, frames) for split, problems in drawn.items()}
  source = _checked(path, frames)
  if folder := _our_folder(source):
    if _is_split(source):
      raise ValueError(f"{path} is one split; training needs the dataset's folder")
    return {s: read_problems(folder / f"{s}.jsonl", frames=frames, task=task) for s in SPLITS}
  if folder := _tfds_folder(source, task):
    return {split: _of_task(_read_tfds(folder, split, frames), task, path) for split in SPLITS}
  if found := interleaved_files(source, frames, rules):
    data = {s: interleaved.Dataset(found[s], skip_broken, rules) for s in found}
    read = {split: list(broken_rows.skipped(each.in_order())) for split, each in data.items()}
    return {split: [] for split in SPLITS} | _with_others_as_tests(read)
  found = _recorded_files(source, frames, rules) if source.is_dir() else {}
  if "train" in found or (found and rules != SplitRules.ORIGINAL):
    given = {}
    for split, paths in found.items():
      sound = broken_rows.skipped(recorded.read(paths, skip_broken))
      given[split] = _of_task(list(sound), task, paths[0])
    return _kept_apart(_with_others_as_tests(given))
  problems = read_problems(path, frames=frames, task=task, skip_broken=skip_broken, rules=rules)
  return _by_hash(problems)


def _with_others_as_tests(splits: dict[str, list[Problem]]) -> dict[str, list[Problem]]:
  if "test" in splits:
    return splits
  return {"test" if name == split_files.OTHER else name: each for name, each in splits.items()}


def _by_hash(problems: Sequence[Problem]) -> dict[str, list[Problem]]:
  return {split: [p for p in problems if split_of(p) == split] for split in SPLITS}


def _kept_apart(given: Mapping[str, list[Problem]]) -> dict[str, list[Problem]]:
  """A split with no file is cut from the train file by hash. A problem in two keeps the later."""
  found = _by_hash(given.get("train", [])) | dict(given)
  splits, taken = {}, set[str]()
  for split in ("test", split_files.OTHER, "validation", "train"):
    if split in found:
      splits[split] = [problem for problem in found[split] if problem.key not in taken]
      taken |= {problem.key for problem in splits[split]}
  return splits


def draw_problems(
  task: str | type, count: int, *, split: str = "train", seed: int = 0, sizes: Sequence[int] = ()
) -> list[Problem]:
  """Returns `count` different problems from a task's simulator.

  Args:
    task: A built-in one's name, your `Simulator` class, or `file.py:Name`.
    count: How many to draw.
    split: "train", "validation" or "test". No problem is in two of them, whatever the seed.
    seed: Seeds the draw.
    sizes: Grid sizes. By default, the task's own mix.
  """
  if split not in SPLITS:
    raise ValueError(f"unknown split {split!r}; choose from {', '.join(SPLITS)}")
  name = task_name(task if isinstance(task, str) else f"{task.__module__}:{task.__name__}")
  return draw_split(get_task(name), split, count, seed, sizes)


def only_task(problems: Sequence[Problem]) -> str | None:
  if len(names := {problem.task for problem in problems}) > 1:
    raise ValueError(f"the data holds {' and '.join(sorted(names))}; choose one with --task")
  return names.pop() if names else None


def default_frames(problems: Sequence[Problem]) -> str:
  """The kind of frames in problems that were read with none named."""
  first = problems[0]
  is_given = is_of_files(first.task) or (first.benchmark == VSP and not first.other_art)
  return "given" if first.drawn_frames or is_given else "drawn"


def _checked(path: str | os.PathLike[str], frames: str | None) -> epath.Path:
  if frames not in (None, *FRAME_KINDS):
    raise ValueError(f"frames must be {' or '.join(FRAME_KINDS)}; got {frames!r}")
  if not (found := epath.Path(path).expanduser()).exists():
    raise FileNotFoundError(f"{path}: no such file or folder")
  return found


def _of_task(problems: list[Problem], task: str | None, path: object) -> list[Problem]:
  if not problems:
    raise ValueError(f"{path}: holds no problems")
  if task and (other := next((p.task for p in problems if p.task != task), None)):
    raise ValueError(f"{path}: holds {other} problems, but the task is {task}")
  return problems


def _our_folder(path: epath.Path) -> epath.Path | None:
  if path.is_dir():
    return path if _holds_index(path) else None
  is_ours = path.name == _INDEX or _is_split(path)
  return path.parent if is_ours and _holds_index(path.parent) else None


def _is_split(path: epath.Path) -> bool:
  suffix = path.suffix.lower()
  return not path.is_dir() and (suffix == ".jsonl" or (suffix == ".json" and path.stem in SPLITS))


def _holds_index(folder: epath.Path) -> bool:
  """A user's array of problems may have the name of our index."""
  return holds_dataset(folder) and not isinstance(files.read_json(folder / _INDEX), list)


def _recorded_files(path: epath.Path, frames: str | None, rules: SplitRules) -> split_files.Splits:
  found = recorded.find(path, rules)
  if found and frames == "drawn":
    raise ValueError(f"{path}: there is no simulator to draw these problems' frames with")
  return found


def _tfds_folder(path: epath.Path, task: str | None) -> epath.Path | None:
  """Finds a prepared dataset in a TFDS data_dir, or in the folder of its name or its version."""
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
  from mvot_jax.environments import tfds_builders  # TFDS is slow to import.

  _check_drawn(folder, frames)
  if not (folder / "metadata.json").exists():
    raise ValueError(
      f"{folder}: it has no metadata.json, so it is a TFDS dataset that mvot did not write; "
      "convert it to parquet or JSON Lines"
    )
  index = files.read_versioned(folder / "metadata.json", tfds_builders.FORMAT_VERSION)
  with files.within(f"{folder}, {split} split"):
    task = get_task(fields.get(index, "task", str))
    return [_problem(task, record) for record in tfds_builders.read_records(folder, split)]


def _read_split(folder: epath.Path, path: epath.Path, frames: str | None) -> list[Problem]:
  _check_drawn(folder, frames)
  index = files.read_versioned(folder / _INDEX, FORMAT_VERSION)
  with files.within(folder / _INDEX):
    task = get_task(fields.get(index, "task", str))
    count = files.whole_number(fields.get(index, "counts", dict).get(path.stem, 0))
    if count is None:
      raise ValueError("the counts must be whole numbers")
  problems = []
  with fields.noting_unknown(path) as note:
    for where, _, record in files.read_records(path):
      with files.within(where):
        problems.append(_problem(task, fields.as_object(record, _FIELDS)))
      note(record, _FIELDS)
      note(record["layout"], problems[-1].stored_layout)
  if len(problems) < count:
    raise ValueError(f"{path}: truncated: has {len(problems)} of the {count} problems in {_INDEX}")
  return problems


def _check_drawn(folder: epath.Path, frames: str | None) -> None:
  if frames == "given":
    raise ValueError(f"{folder}: this dataset has no given pictures; it needs --frames=drawn")


def _planning_problem(task: PlanningTask, record: Mapping[str, Any]) -> Problem:
  """Its answer may be any shortest plan."""
  layout, stated = fields.get(record, "layout", dict), str(fields.get(record, "answer")).strip()
  with files.located("layout"):
    problem = task.problem(task.from_layout(layout), str(fields.get(record, "id")))
  if stated.casefold() == problem.answer:
    return problem
  plan = [] if stated.casefold() == NO_PATH else read_actions(stated, task.WORDING.actions)
  if not replay.replay(problem, plan).shortest:
    raise ValueError(f"the answer is {stated!r:.60}, but a search gives {problem.answer!r:.60}")
  return problem


def _problem(task: Task | PlanningTask, record: Mapping[str, Any]) -> Problem:
  if isinstance(task, PlanningTask):
    return _planning_problem(task, record)
  actions = [
    read_action(each, task.WORDING.actions) for each in fields.get(record, "actions", list)
  ]
  layout = fields.get(record, "layout", dict)
  with files.located("layout"):
    state = task.from_layout(layout)
  problem = simulate(task, state, actions, str(fields.get(record, "id")))
  stated = str(fields.get(record, "answer")).strip()
  if problem.answer.casefold() not in (stated.casefold(), str(files.whole_number(stated))):
    raise ValueError(f"the answer is {record['answer']!r}, but the actions give {problem.answer}")
  return problem
