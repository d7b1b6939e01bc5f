"""Published data as its authors ship it: the VSP and VPRL benchmarks, and MVoT's own release.

Each benchmark has its own rule for scoring, which its task holds.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from mvot_jax.environments import grid
from mvot_jax.environments.formats import tables
from mvot_jax.environments.frozenlake.planning import Lake, LakePlanTask, LakePuzzle
from mvot_jax.environments.frozenlake.rules import TASK as LAKE
from mvot_jax.environments.frozenlake.rules import FrozenLakeTask, State, read_lake
from mvot_jax.environments.maze.rules import TASK as MAZE
from mvot_jax.environments.minibehavior.planning import RoomPlanTask, RoomPuzzle
from mvot_jax.environments.typed_actions import read_action, read_actions
from mvot_jax.episode import LazyFrames
from mvot_jax.io import fields, files, image_files
from mvot_jax.task import Outcome, Problem

ELF = "green"  # In Gymnasium's art, the walker wears this colour, and the gift has none of it.
_VSP_CELLS = {"@": "S", "*": "G", "#": "H", "_": "F"}
_VSP_TASK_FOLDERS = (
  f"{above}{task}/maps/" for above in ("", "*/", "*/*/") for task in ("task-main", "task4")
)
_VSP_PARENTS = ("", "maps/", *_VSP_TASK_FOLDERS)
_VPRL_FILE = "test_dataset.jsonl"
_SFT = "tokenized_dataset/SFT/"
_VPRL_PARENTS = ("", "*/", "*/*/", f"*/{_SFT}", f"*dataset/*/{_SFT}", f"*/dataset/*/{_SFT}")
_VSP_ART = "VSP is drawn by Gymnasium 1.3 or older, so train with --art=gymnasium"
_VPRL_RULE = (
  "By VPRL's rule, only a shortest path counts; its layouts were drawn here, as it has no pictures."
)

# The rest describe the files of the MVoT authors' release.
_AUTHORS_PATTERNS = {
  MAZE.name: ("grid*.json", "maze/grid*.json"),
  LAKE.name: ("data.json", "level*/data.json", "frozenlake/level*/data.json"),
}
_GYM_ACTIONS = {"0": "left", "1": "down", "2": "right", "3": "up"}
_GYM_ENDINGS = {"success": "A", "terminated": "B", "truncated": "C"}
_MAZE_FIELDS = {"path_id", "grid_num", "maze_info", "file_prefix"}
_MAZE_FIELDS |= {"path_locs", "candidate_locs", "action_list"}
_LAKE_COLUMNS = ("data_id", "actions", "additional_actions", "states", "exec_states")
_LAKE_FIELDS = {"env_desc", "rewards", *_LAKE_COLUMNS}
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")
# A problem, the folder of its images, and their names without a suffix.
_AuthorsProblem = tuple[Problem, epath.Path, list[str]]


def _notes_on_vsp_art(metrics: Mapping[str, Any]) -> list[str]:
  if metrics["frames"] == "given":
    return []
  return ["These pictures were drawn from VSP's tables, so this is not VSP's own test."]


class _VSPPlanning(LakePlanTask):
  """VSP's main task, in which any plan that reaches the goal counts."""

  benchmark, art_advice = "VSP", _VSP_ART

  def __init__(self) -> None:
    super().__init__(LakePuzzle())
    self.must_be_shortest = False

  def describe_metrics(self, metrics: Mapping[str, Any]) -> list[str]:
    rule = "By VSP's rule, any plan that reaches the goal counts."
    return [*super().describe_metrics(metrics), rule, *_notes_on_vsp_art(metrics)]


class _VSPSafety(FrozenLakeTask):
  """VSP's question whether the given moves are safe."""

  benchmark, art_advice = "VSP", _VSP_ART

  def benchmark_outcome(self, outcome: Outcome) -> Outcome:
    """Converts our answer to VSP's: N if the walker falls into a hole, and otherwise Y."""
    return Outcome({"A": "Y", "B": "N", "C": "Y"}.get(outcome.answer or ""))

  def describe_metrics(self, metrics: Mapping[str, Any]) -> list[str]:
    limit = "VSP's walk goes on through the goal, where ours stops; that costs 11 of its 500."
    return [*super().describe_metrics(metrics), *_notes_on_vsp_art(metrics), limit]


class _VPRLLakes(LakePlanTask):
  """VPRL's FrozenLake task."""

  benchmark = "VPRL"

  def describe_metrics(self, metrics: Mapping[str, Any]) -> list[str]:
    return [*super().describe_metrics(metrics), _VPRL_RULE]


class _VPRLRooms(RoomPlanTask):
  """VPRL's MiniBehavior task."""

  benchmark = "VPRL"

  def describe_metrics(self, metrics: Mapping[str, Any]) -> list[str]:
    return [*super().describe_metrics(metrics), _VPRL_RULE]


_VSP_PLANNING, _VSP_SAFETY = _VSPPlanning(), _VSPSafety()
_VPRL_LAKES, _VPRL_ROOMS = _VPRLLakes(LakePuzzle()), _VPRLRooms(RoomPuzzle())


def read_benchmarks(path: epath.Path, task: str | None, frames: str | None) -> list[Problem]:
  """Reads the VSP and VPRL problems at a path. If some are of `task`, only those are read."""
  levels, test_files = vsp_levels(path), _vprl_files(path)
  task_levels = [level for level in levels if _vsp_task(level).name == task]
  task_files = [file for file in test_files if (found := _vprl_task(file)) and found.name == task]
  if task_levels or task_files:
    levels, test_files = task_levels, task_files
  if test_files and frames == "given":
    raise ValueError(f"{test_files[0]}: VPRL has no pictures; its layouts need --frames=drawn")
  problems = [each for level in levels for each in _read_vsp(level, frames not in (None, "given"))]
  return problems + [each for file in test_files for each in _read_vprl(file)]


def vsp_levels(path: epath.Path) -> list[epath.Path]:
  """Returns the folders at or below `path` that hold `img` and `table`."""
  if not path.is_dir():
    return []
  below = (level for above in _VSP_PARENTS for level in files.glob(path, f"{above}level*"))
  return sorted(x for x in (path, *below) if (x / "table").is_dir() and (x / "img").is_dir())


def _vsp_task(level: epath.Path) -> _VSPSafety | _VSPPlanning:
  return _VSP_SAFETY if (level / "question").is_dir() else _VSP_PLANNING


def _read_vsp(level: epath.Path, is_redrawn: bool) -> Iterator[Problem]:
  """Yields a level's problems. Unless `is_redrawn`, each has VSP's image as its only frame."""
  listed = (*files.glob(level, "table/*.txt"), *files.glob(level, "img/*.png"))
  for number in sorted({int(path.stem) for path in listed if path.stem.isdecimal()}):
    table, image = level / f"table/{number}.txt", level / f"img/{number}.png"
    text, id = files.read_text(table), f"{level.name}/{number}"
    with files.errors_at(table):
      layout = read_vsp_table(text)
      lake = Lake.from_layout(layout)
    problem: Problem
    if _vsp_task(level) is _VSP_PLANNING:
      problem = _VSP_PLANNING.problem_in(lake, id)
      if not is_redrawn:
        problem = dataclasses.replace(problem, start=ELF)
    else:
      problem = _read_vsp_question(level, number, _VSP_SAFETY.game.from_json(layout), id)
    yield problem if is_redrawn else with_only_picture(problem, image)


def with_only_picture(problem: Problem, path: epath.Path) -> Problem:
  """Returns the problem with a benchmark's picture as its only frame."""
  if not path.exists():
    raise FileNotFoundError(f"{path}: no such picture")
  frames = LazyFrames(image_files.read_picture, [path])
  return dataclasses.replace(
    problem, frames=frames, step_words=(), focus=None, art="given", other_art={}
  )


def read_vsp_table(table: str) -> dict[str, object]:
  """Returns the layout of the lake in one of VSP's Markdown tables."""
  rows = re.findall(r"(?m)^\W*Row \d+\s*\|(.*)$", "\n".join(table.splitlines()))
  cells = [row.replace("|", " ").split() for row in rows]
  if not rows or any(len(row) != len(rows) or set(row) - set(_VSP_CELLS) for row in cells):
    raise ValueError("expected a square Markdown table of @, *, # and _, with rows named Row N")
  return {"size": len(rows), "lake": "".join(_VSP_CELLS[cell] for row in cells for cell in row)}


def _read_vsp_question(level: epath.Path, number: int, state: State, id: str) -> Problem:
  """Returns the problem of whether some moves are safe, after checking VSP's answer to it."""
  question, answer = (level / f"{kind}/{number}.txt" for kind in ("question", "answer"))
  moves, stated = (files.read_text(path).strip() for path in (question, answer))
  with files.errors_at(question):
    actions = read_actions(moves, grid.MOVE_SENTENCES)
    problem = _VSP_SAFETY.simulate(state, actions, id)
  grounds = set[str]()
  for action in actions:  # Unlike Gymnasium's, this walk goes on through the goal.
    state = _VSP_SAFETY.step(state, action)
    grounds.add(_VSP_SAFETY.answer(state))
  expected = "N" if "B" in grounds else "Y"
  if stated.upper() != expected:
    raise ValueError(f"{answer}: the answer is {stated!r:.20}, but the moves give {expected}")
  return dataclasses.replace(problem, answer=expected)


def _vprl_files(path: epath.Path) -> list[epath.Path]:
  """Returns `path` itself if it is one of VPRL's test files, or else those below it."""
  if path.is_dir():
    found = sorted(
      {file for above in _VPRL_PARENTS for file in files.glob(path, above + _VPRL_FILE)}
    )
  else:
    found = [path] if path.suffix.lower() in (".jsonl", ".json", ".ndjson") else []
  return [file for file in found if _vprl_meta(file)]


def _vprl_task(file: epath.Path) -> _VPRLLakes | _VPRLRooms | None:
  """Returns the task of a VPRL file, or None for VPRL's mazes, whose layouts we cannot read."""
  meta = _vprl_meta(file)
  if "printer_pos" in meta:
    return _VPRL_ROOMS
  return _VPRL_LAKES if {"S", "G"} <= set(str(meta.get("layout"))) else None


def _read_vprl(file: epath.Path) -> Iterator[Problem]:
  task = _vprl_task(file)
  if task is None:
    raise ValueError(f"{file}: of VPRL's tasks, only FrozenLake and MiniBehavior can be read")
  for where, number, record in files.read_records(file):
    with files.record_errors_at(where):
      meta = fields.get(fields.as_object(record, ["meta"]), "meta", dict)
      if task is _VPRL_LAKES:
        layout = {"lake": meta["layout"]}
      else:
        layout = {"agent": meta["start_pos"], "printer": meta["printer_pos"]}
        layout["table"] = meta["table_pos"]
      state, size = task.read_layout(layout | {"size": meta["level"]})
    yield task.problem(state, size, f"vprl-{number}")


def _vprl_meta(file: epath.Path) -> Mapping[str, Any]:
  """Returns the `meta` of a file's first record, which is empty unless the file is VPRL's."""
  first = next(iter(tables.first_records(file)), None)
  meta = first.get("meta") if isinstance(first, dict) and "input_state" in first else None
  return meta if isinstance(meta, dict) else {}


def read_authors(path: epath.Path, task: str | None, frames: str | None) -> list[Problem]:
  """Reads the MVoT authors' Maze and FrozenLake data from one JSON file, or from all in a folder.

  If `frames` is None, the authors' images are used if there are any.
  """
  found = [each for file in _authors_files(path, task) for each in _read_authors_file(file)]
  list_images = functools.cache(_list_images)
  if frames == "drawn" or (frames is None and not any(list_images(x) for _, x, _ in found)):
    return [problem for problem, _, _ in found]
  return [_with_given_frames(*each, list_images, keep_drawn=frames is None) for each in found]


def has_authors_files(path: epath.Path) -> bool:
  """Returns whether a path is named like one of the authors' files, or is a folder with any."""
  if not path.is_dir():
    return path.suffix.lower() == ".json"
  return any(
    any(files.glob(path, pattern)) for each in _AUTHORS_PATTERNS.values() for pattern in each
  )


def is_authors_json(records: Any) -> bool:
  """Returns whether JSON looks like the authors' list of mazes, or their object of lakes."""
  if isinstance(records, dict):
    return any(isinstance(lake, dict) and _LAKE_FIELDS & set(lake) for lake in records.values())
  first = records[0] if isinstance(records, list) and records else None
  return isinstance(first, dict) and len(_MAZE_FIELDS & set(first)) > 1


def _authors_files(path: epath.Path, task: str | None) -> list[epath.Path]:
  """Returns the authors' JSON files at a path. If some are of `task`, only those are returned."""
  if not path.is_dir():
    return [path]
  found = {
    name: sorted(file for pattern in patterns for file in files.glob(path, pattern))
    for name, patterns in _AUTHORS_PATTERNS.items()
  }
  every_file = [file for task_files in found.values() for file in task_files]
  if not every_file:
    raise FileNotFoundError(
      f"{path}: holds no dataset.json, train.jsonl, grid<N>.json or level<N>/data.json"
    )
  levels = () if task == MAZE.name else ("level*", "frozenlake/level*")
  for level in (found for pattern in levels for found in files.glob(path, pattern)):
    if level.is_dir() and not (level / "data.json").exists():
      raise FileNotFoundError(f"{level / 'data.json'}: no such file")
  return found.get(task or "") or every_file


def _read_authors_file(path: epath.Path) -> list[_AuthorsProblem]:
  records = files.read_json(path)
  if not isinstance(records, list | dict):
    raise ValueError(f"{path}: holds neither a list of mazes nor an object of lakes")
  problems = []
  with fields.warn_of_unknown(path) as note:
    if isinstance(records, list):
      for index, record in enumerate(records):
        with files.errors_at(f"{path}, maze {index}"):
          note(fields.as_object(record, _MAZE_FIELDS), _MAZE_FIELDS)
          problems.append(_read_maze(record, path.parent))
    else:
      for name, lake in records.items():
        with files.errors_at(f"{path}, lake {name}"):
          note(fields.as_object(lake, _LAKE_FIELDS), _LAKE_FIELDS)
          problems += _read_lake(lake, path.parent)
  return problems


def _read_maze(record: Mapping[str, Any], folder: epath.Path) -> _AuthorsProblem:
  route = fields.get(record, "path_locs", list, of=list)
  if not route:
    raise ValueError("path_locs is empty")
  layout = {
    "size": fields.get(record, "grid_num"),
    "passages": fields.get(record, "maze_info"),
    "letters": fields.get(record, "candidate_locs", list),
    "start": route[0],
  }
  listed = fields.get(record, "action_list", list)
  actions = [read_action(text, MAZE.wording.actions) for text in listed]
  name = f"grid{layout['size']}-{fields.get(record, 'path_id')}"
  problem = MAZE.simulate(MAZE.game.from_json(layout), actions, name)
  _check_route(problem, route, "path_locs")
  # The prefix starts at the data root, but a copy of the maze folder may have another name.
  *parents, stem = fields.get(record, "file_prefix", str).replace("\\", "/").split("/")
  candidates = [
    folder.joinpath(*parents[1:]),
    files.absolute_path(folder).parent.joinpath(*parents),
    folder.joinpath(*parents),
  ]
  image_folder = next((each for each in candidates if each.exists()), candidates[0])
  return problem, image_folder, [f"{stem}_{k + 1}" for k in range(len(problem.frames))]


def _read_lake(lake: Mapping[str, Any], folder: epath.Path) -> Iterator[_AuthorsProblem]:
  """Yields a problem for each trajectory on one lake."""
  ground = read_lake(fields.get(lake, "env_desc"))
  size = math.isqrt(len(ground))
  with files.errors_at("env_desc"):
    start = LAKE.game.from_json({"size": size, "lake": ground})
  columns = [fields.get(lake, name, list) for name in _LAKE_COLUMNS]
  if len({len(column) for column in columns}) > 1:
    raise ValueError("its lists do not all have one entry for each trajectory")
  for entries in zip(*columns, strict=True):
    trajectory = dict(zip(_LAKE_COLUMNS, entries, strict=True))
    if not trajectory["actions"]:
      continue
    data_id = trajectory["data_id"]
    with files.errors_at(f"data_id {data_id}"):
      executed, extra, states = (fields.get(trajectory, name, list) for name in _LAKE_COLUMNS[1:4])
      ending = fields.get(trajectory, "exec_states", str)
      actions = [
        _GYM_ACTIONS.get(str(action)) or read_action(action, LAKE.wording.actions)
        for action in [*executed, *extra]
      ]
      problem = LAKE.simulate(start, actions, f"level{size}-{data_id}")
      if not all(isinstance(state, int | float) for state in states):
        raise ValueError(f"states must hold numbers; got {states!r:.60}")
      _check_route(problem, [divmod(state, size) for state in states], "states")
      if _GYM_ENDINGS.get(ending.strip().casefold()) != problem.answer:
        raise ValueError(f"exec_states says {ending!r}, but the actions give {problem.answer}")
    yield problem, folder / str(data_id), [str(k) for k in range(len(problem.frames))]


def _check_route(problem: Problem, cells: Sequence[Sequence[int]], field: str) -> None:
  """Raises unless the cells that a file states are those that the problem's actions visit."""
  route = [list(focus.agent) for focus in problem.focus or ()]
  if route != [list(cell) for cell in cells]:
    raise ValueError(f"{field} disagrees with the actions, which visit {route}")


def _list_images(folder: epath.Path) -> dict[str, epath.Path]:
  """Returns a folder's images by their names, in lower case and without a suffix."""
  entries = sorted(folder.iterdir()) if folder.is_dir() else []
  return {path.stem.lower(): path for path in entries if path.suffix.lower() in _IMAGE_SUFFIXES}


def _with_given_frames(
  problem: Problem,
  folder: epath.Path,
  names: list[str],
  list_images: Callable[[epath.Path], dict[str, epath.Path]],
  keep_drawn: bool,
) -> Problem:
  """Returns the problem with the images of these names as its frames."""
  for name in names:
    if name.lower() not in list_images(folder):
      raise FileNotFoundError(
        f"{folder / name}.png or .jpg: this frame of {problem.id} is missing; "
        "restore it, or use --frames=drawn"
      )
  paths = [list_images(folder)[name.lower()] for name in names]
  return dataclasses.replace(
    problem,
    frames=LazyFrames(image_files.read_picture, paths),
    art="given",
    other_art={"drawn": problem.frames, **problem.other_art} if keep_drawn else {},
  )
