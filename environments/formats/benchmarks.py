"""The VSP and VPRL benchmarks as their authors ship them, each with its own rule for scoring."""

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

_GROUNDS = {"@": "S", "*": "G", "#": "H", "_": "F"}
_TASKS = (f"{above}{task}/maps/" for above in ("", "*/", "*/*/") for task in ("task-main", "task4"))
_ABOVE_LEVELS = ("", "maps/", *_TASKS)
_FILE = "test_dataset.jsonl"
_SFT = "tokenized_dataset/SFT/"
_ABOVE_FILES = ("", "*/", "*/*/", f"*/{_SFT}", f"*dataset/*/{_SFT}", f"*/dataset/*/{_SFT}")
_VSP_ART = "VSP is drawn by Gymnasium 1.3 or older, so train with --art=gymnasium"
_VPRL_RULE = (
  "By VPRL's rule, only a shortest path counts; its layouts were drawn here, as it has no pictures."
)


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
    return Outcome({"A": "Y", "B": "N", "C": "Y"}.get(outcome.answer or ""))

  def describe_metrics(self, metrics: Mapping[str, Any]) -> list[str]:
    limit = "VSP's walk goes on through the goal, where ours stops; that costs 11 of its 500."
    return [*super().describe_metrics(metrics), *_notes_on_vsp_art(metrics), limit]


class _VPRLLakes(LakePlanTask):
  benchmark = "VPRL"

  def describe_metrics(self, metrics: Mapping[str, Any]) -> list[str]:
    return [*super().describe_metrics(metrics), _VPRL_RULE]


class _VPRLRooms(RoomPlanTask):
  benchmark = "VPRL"

  def describe_metrics(self, metrics: Mapping[str, Any]) -> list[str]:
    return [*super().describe_metrics(metrics), _VPRL_RULE]


_VSP_PLANNING, _VSP_SAFETY = _VSPPlanning(), _VSPSafety()
_VPRL_LAKES, _VPRL_ROOMS = _VPRLLakes(LakePuzzle()), _VPRLRooms(RoomPuzzle())


def read(path: epath.Path, task: str | None, frames: str | None) -> list[Problem]:
  """Reads the benchmarks' problems of `task` at a path, or else all. Other data gives none."""
  levels, test_files = vsp_levels(path), vprl_files(path)
  own_levels = [level for level in levels if _vsp_task(level).name == task]
  own_files = [file for file in test_files if (found := _vprl_task(file)) and found.name == task]
  if own_levels or own_files:
    levels, test_files = own_levels, own_files
  if test_files and frames == "given":
    raise ValueError(f"{test_files[0]}: VPRL has no pictures; its layouts need --frames=drawn")
  problems = [each for level in levels for each in _read_vsp(level, frames not in (None, "given"))]
  return problems + [each for file in test_files for each in _read_vprl(file)]


def vsp_levels(path: epath.Path) -> list[epath.Path]:
  """Returns the folders at or below `path` that hold `img` and `table`."""
  if not path.is_dir():
    return []
  below = (level for above in _ABOVE_LEVELS for level in files.glob(path, f"{above}level*"))
  return sorted(x for x in (path, *below) if (x / "table").is_dir() and (x / "img").is_dir())


def _vsp_task(level: epath.Path) -> _VSPSafety | _VSPPlanning:
  return _VSP_SAFETY if (level / "question").is_dir() else _VSP_PLANNING


def _read_vsp(level: epath.Path, is_redrawn: bool) -> Iterator[Problem]:
  """Reads a level. Unless it is redrawn from its table, a problem has only its own image."""
  listed = (*files.glob(level, "table/*.txt"), *files.glob(level, "img/*.png"))
  for number in sorted({int(path.stem) for path in listed if path.stem.isdecimal()}):
    table, image = level / f"table/{number}.txt", level / f"img/{number}.png"
    text, id = files.read_text(table), f"{level.name}/{number}"
    with files.within(table):
      layout = _read_vsp_table(text)
      lake = Lake.from_layout(layout)
    problem: Problem
    if _vsp_task(level) is _VSP_PLANNING:
      problem = _VSP_PLANNING.problem_in(lake, id)
    else:
      problem = _read_vsp_question(level, number, _VSP_SAFETY.game.from_json(layout), id)
    if not is_redrawn:
      if not image.exists():
        raise FileNotFoundError(f"{image}: no such picture")
      frames = LazyFrames(image_files.read_picture, [image])
      problem = dataclasses.replace(
        problem, frames=frames, step_words=(), focus=None, art="given", other_art={}
      )
    yield problem


def _read_vsp_table(table: str) -> dict[str, object]:
  rows = re.findall(r"(?m)^\W*Row \d+\s*\|(.*)$", "\n".join(table.splitlines()))
  cells = [row.replace("|", " ").split() for row in rows]
  if not rows or any(len(row) != len(rows) or set(row) - set(_GROUNDS) for row in cells):
    raise ValueError("expected a square Markdown table of @, *, # and _, with rows named Row N")
  return {"size": len(rows), "lake": "".join(_GROUNDS[cell] for row in cells for cell in row)}


def _read_vsp_question(level: epath.Path, number: int, state: State, id: str) -> Problem:
  question, answer = (level / f"{kind}/{number}.txt" for kind in ("question", "answer"))
  moves, stated = (files.read_text(path).strip() for path in (question, answer))
  with files.within(question):
    actions = read_actions(moves, grid.MOVE_SENTENCES)
    problem = _VSP_SAFETY.simulate(state, actions, id)
  grounds = set[str]()
  for action in actions:  # Unlike Gymnasium's, this walk goes on through the goal.
    state = _VSP_SAFETY.step(state, action)
    grounds.add(_VSP_SAFETY.answer(state))
  true = "N" if "B" in grounds else "Y"
  if stated.upper() != true:
    raise ValueError(f"{answer}: the answer is {stated!r:.20}, but the moves give {true}")
  return dataclasses.replace(problem, answer=true)


def vprl_files(path: epath.Path) -> list[epath.Path]:
  """Returns `path` itself if it is one of VPRL's test files, or else those below it."""
  if path.is_dir():
    found = sorted({file for above in _ABOVE_FILES for file in files.glob(path, above + _FILE)})
  else:
    found = [path] if path.suffix.lower() in (".jsonl", ".json", ".ndjson") else []
  return [file for file in found if _first_meta(file)]


def _vprl_task(file: epath.Path) -> _VPRLLakes | _VPRLRooms | None:
  """Returns the task of a file, or None for their mazes, whose layouts we cannot read."""
  meta = _first_meta(file)
  if "printer_pos" in meta:
    return _VPRL_ROOMS
  return _VPRL_LAKES if {"S", "G"} <= set(str(meta.get("layout"))) else None


def _read_vprl(file: epath.Path) -> Iterator[Problem]:
  task = _vprl_task(file)
  if task is None:
    raise ValueError(f"{file}: of VPRL's tasks, only FrozenLake and MiniBehavior can be read")
  for where, number, record in files.read_records(file):
    with files.located(where):
      meta = fields.get(fields.as_object(record, ["meta"]), "meta", dict)
      if task is _VPRL_LAKES:
        layout = {"lake": meta["layout"]}
      else:
        layout = {"agent": meta["start_pos"], "printer": meta["printer_pos"]}
        layout["table"] = meta["table_pos"]
      state, size = task.read_layout(layout | {"size": meta["level"]})
    yield task.problem(state, size, f"vprl-{number}")


def _first_meta(file: epath.Path) -> Mapping[str, Any]:
  """Returns the `meta` of a file's first record, if the file is one of theirs."""
  first = next(iter(tables.first_records(file)), None)
  meta = first.get("meta") if isinstance(first, dict) and "input_state" in first else None
  return meta if isinstance(meta, dict) else {}


_PATTERNS = {
  MAZE.name: ("grid*.json", "maze/grid*.json"),
  LAKE.name: ("data.json", "level*/data.json", "frozenlake/level*/data.json"),
}
_GYM_ACTIONS = {"0": "left", "1": "down", "2": "right", "3": "up"}
_GYM_ENDINGS = {"success": "A", "terminated": "B", "truncated": "C"}
_MAZE_FIELDS = {"path_id", "grid_num", "maze_info", "file_prefix"}
_MAZE_FIELDS |= {"path_locs", "candidate_locs", "action_list"}
_LAKE_COLUMNS = ("data_id", "actions", "additional_actions", "states", "exec_states")
_LAKE_FIELDS = {"env_desc", "rewards", *_LAKE_COLUMNS}
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")

# A problem, the folder of its pictures, and their names without a suffix.
_Episode = tuple[Problem, epath.Path, list[str]]


def read_authors(path: epath.Path, task: str | None, frames: str | None) -> list[Problem]:
  """Reads one JSON file, or all in a folder. With no `frames`, uses pictures if there are any."""
  episodes = [episode for file in _json_files(path, task) for episode in _read_file(file)]
  pictures = functools.cache(_pictures_in)
  if frames == "drawn" or (frames is None and not any(pictures(f) for _, f, _ in episodes)):
    return [problem for problem, _, _ in episodes]
  return [_with_pictures(*episode, pictures, keep_drawn=frames is None) for episode in episodes]


def has_authors_files(path: epath.Path) -> bool:
  """Whether it is named as one of their files is, or is a folder that holds any."""
  if not path.is_dir():
    return path.suffix.lower() == ".json"
  return any(any(files.glob(path, pattern)) for each in _PATTERNS.values() for pattern in each)


def is_authors_json(records: Any) -> bool:
  """Whether a file's JSON looks like their list of mazes, or their object of lakes."""
  if isinstance(records, dict):
    return any(isinstance(lake, dict) and _LAKE_FIELDS & set(lake) for lake in records.values())
  first = records[0] if isinstance(records, list) and records else None
  return isinstance(first, dict) and len(_MAZE_FIELDS & set(first)) > 1


def _json_files(path: epath.Path, task: str | None) -> list[epath.Path]:
  if not path.is_dir():
    return [path]
  found = {
    name: sorted(file for pattern in patterns for file in files.glob(path, pattern))
    for name, patterns in _PATTERNS.items()
  }
  every_file = [file for of_task in found.values() for file in of_task]
  if not every_file:
    raise FileNotFoundError(
      f"{path}: holds no dataset.json, train.jsonl, grid<N>.json or level<N>/data.json"
    )
  levels = () if task == MAZE.name else ("level*", "frozenlake/level*")
  for level in (found for pattern in levels for found in files.glob(path, pattern)):
    if level.is_dir() and not (level / "data.json").exists():
      raise FileNotFoundError(f"{level / 'data.json'}: no such file")
  return found.get(task or "") or every_file


def _read_file(path: epath.Path) -> list[_Episode]:
  records = files.read_json(path)
  if not isinstance(records, list | dict):
    raise ValueError(f"{path}: holds neither a list of mazes nor an object of lakes")
  episodes = []
  with fields.noting_unknown(path) as note:
    if isinstance(records, list):
      for index, record in enumerate(records):
        with files.within(f"{path}, maze {index}"):
          note(fields.as_object(record, _MAZE_FIELDS), _MAZE_FIELDS)
          episodes.append(_read_maze(record, path.parent))
    else:
      for name, lake in records.items():
        with files.within(f"{path}, lake {name}"):
          note(fields.as_object(lake, _LAKE_FIELDS), _LAKE_FIELDS)
          episodes += _read_lake(lake, path.parent)
  return episodes


def _read_maze(record: Mapping[str, Any], folder: epath.Path) -> _Episode:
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
  places = [folder.joinpath(*parents[1:]), files.absolute(folder).parent.joinpath(*parents)]
  place = next(
    (place for place in [*places, folder.joinpath(*parents)] if place.exists()), places[0]
  )
  return problem, place, [f"{stem}_{k + 1}" for k in range(len(problem.frames))]


def _read_lake(lake: Mapping[str, Any], folder: epath.Path) -> Iterator[_Episode]:
  ground = read_lake(fields.get(lake, "env_desc"))
  size = math.isqrt(len(ground))
  with files.within("env_desc"):
    start = LAKE.game.from_json({"size": size, "lake": ground})
  columns = [fields.get(lake, name, list) for name in _LAKE_COLUMNS]
  if len({len(column) for column in columns}) > 1:
    raise ValueError("its lists do not all have one entry for each trajectory")
  for entries in zip(*columns, strict=True):
    trajectory = dict(zip(_LAKE_COLUMNS, entries, strict=True))
    if not trajectory["actions"]:
      continue
    with files.within(f"data_id {(data_id := trajectory['data_id'])}"):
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
  route = [list(focus.agent) for focus in problem.focus or ()]
  if route != [list(cell) for cell in cells]:
    raise ValueError(f"{field} disagrees with the actions, which visit {route}")


def _pictures_in(folder: epath.Path) -> dict[str, epath.Path]:
  entries = sorted(folder.iterdir()) if folder.is_dir() else []
  return {path.stem.lower(): path for path in entries if path.suffix.lower() in _PICTURE_SUFFIXES}


def _with_pictures(
  problem: Problem,
  folder: epath.Path,
  names: list[str],
  pictures: Callable[[epath.Path], dict[str, epath.Path]],
  keep_drawn: bool,
) -> Problem:
  for name in names:
    if name.lower() not in pictures(folder):
      raise FileNotFoundError(
        f"{folder / name}.png or .jpg: this frame of {problem.id} is missing; "
        "restore it, or use --frames=drawn"
      )
  paths = [pictures(folder)[name.lower()] for name in names]
  return dataclasses.replace(
    problem,
    frames=LazyFrames(image_files.read_picture, paths),
    art="given",
    other_art={"drawn": problem.frames, **problem.other_art} if keep_drawn else {},
  )
