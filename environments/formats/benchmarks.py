"""The VSP and VPRL benchmarks as their authors ship them, each with its own rule for scoring."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from mvot_jax.environments import grid
from mvot_jax.environments.frozenlake.planning import Lake, LakePlanTask, LakePuzzle
from mvot_jax.environments.frozenlake.rules import FrozenLakeTask, State
from mvot_jax.environments.interleaved import tables
from mvot_jax.environments.minibehavior.planning import RoomPlanTask, RoomPuzzle
from mvot_jax.environments.typed_actions import read_actions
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
