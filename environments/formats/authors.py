"""The Maze and FrozenLake files of the MVoT authors' release. docs/formats.md lists the fields."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from mvot_jax.environments.frozenlake.rules import TASK as LAKE
from mvot_jax.environments.frozenlake.rules import read_lake
from mvot_jax.environments.maze.rules import TASK as MAZE
from mvot_jax.environments.typed_actions import read_action
from mvot_jax.episode import LazyFrames
from mvot_jax.io import fields, files, image_files
from mvot_jax.task import Problem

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


def read(path: epath.Path, task: str | None, frames: str | None) -> list[Problem]:
  """Reads one JSON file, or all in a folder. With no `frames`, uses pictures if there are any."""
  episodes = [episode for file in _json_files(path, task) for episode in _read_file(file)]
  pictures = functools.cache(_pictures_in)
  if frames == "drawn" or (frames is None and not any(pictures(f) for _, f, _ in episodes)):
    return [problem for problem, _, _ in episodes]
  return [_with_pictures(*episode, pictures, keep_drawn=frames is None) for episode in episodes]


def is_at(path: epath.Path) -> bool:
  """Whether it is named as one of their files is, or is a folder that holds any."""
  if not path.is_dir():
    return path.suffix.lower() == ".json"
  return any(any(files.glob(path, pattern)) for each in _PATTERNS.values() for pattern in each)


def is_theirs(records: Any) -> bool:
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
