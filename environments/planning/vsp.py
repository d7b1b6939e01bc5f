"""The VSP benchmark's lakes, as its authors ship them. A table is for scoring only."""

import dataclasses
import re
from collections.abc import Iterator

from etils import epath

from mvot_jax.environments import files, frozenlake, grid
from mvot_jax.environments.planning.task import FROZENLAKE
from mvot_jax.environments.protocol import VSP, Problem
from mvot_jax.environments.simulation import LazyFrames, simulate
from mvot_jax.environments.typed_actions import read_actions

# What a FrozenLake model's answer says to VSP's question, whether the given moves are safe.
IS_SAFE = {"A": "Y", "B": "N", "C": "Y"}
_GROUNDS = {"@": "S", "*": "G", "#": "H", "_": "F"}
_TASKS = (f"{above}{task}/maps/" for above in ("", "*/", "*/*/") for task in ("task-main", "task4"))
_ABOVE_LEVELS = ("", "maps/", *_TASKS)


def levels(path: epath.Path) -> list[epath.Path]:
  """The folders at or below `path` that hold `img` and `table`."""
  if not path.is_dir():
    return []
  below = (level for above in _ABOVE_LEVELS for level in files.glob(path, f"{above}level*"))
  return sorted(x for x in (path, *below) if (x / "table").is_dir() and (x / "img").is_dir())


def task_of(level: epath.Path) -> str:
  return frozenlake.NAME if (level / "question").is_dir() else FROZENLAKE.NAME


def read(level: epath.Path, is_redrawn: bool) -> Iterator[Problem]:
  """Unless it `is_redrawn` from its table, a problem has its own picture and no other frame."""
  listed = (*files.glob(level, "table/*.txt"), *files.glob(level, "img/*.png"))
  for number in sorted({int(path.stem) for path in listed if path.stem.isdecimal()}):
    table, picture = level / f"table/{number}.txt", level / f"img/{number}.png"
    text, id = files.read_text(table), f"{level.name}/{number}"
    with files.within(table):
      layout = _layout(text)
      world = FROZENLAKE.from_layout(layout)
    if task_of(level) == FROZENLAKE.NAME:
      problem = FROZENLAKE.problem(world, id)
    else:
      problem = _with_given_moves(level, number, frozenlake.from_layout(layout), id)
    if not is_redrawn:
      if not picture.exists():
        raise FileNotFoundError(f"{picture}: no such picture")
      frames = LazyFrames(files.read_picture, [picture])
      problem = dataclasses.replace(
        problem, frames=frames, step_words=(), focus=None, search_frames=None, other_art={}
      )
    yield dataclasses.replace(problem, benchmark=VSP)


def _layout(table: str) -> dict[str, object]:
  rows = re.findall(r"(?m)^\W*Row \d+\s*\|(.*)$", "\n".join(table.splitlines()))
  cells = [row.replace("|", " ").split() for row in rows]
  if not rows or any(len(row) != len(rows) or set(row) - set(_GROUNDS) for row in cells):
    raise ValueError("expected a square Markdown table of @, *, # and _, with rows named Row N")
  return {"size": len(rows), "lake": "".join(_GROUNDS[cell] for row in cells for cell in row)}


def _with_given_moves(level: epath.Path, number: int, state: frozenlake.State, id: str) -> Problem:
  question, answer = (level / f"{kind}/{number}.txt" for kind in ("question", "answer"))
  moves, stated = (files.read_text(path).strip() for path in (question, answer))
  with files.within(question):
    problem = simulate(frozenlake, state, actions := read_actions(moves, grid.MOVE_SENTENCES), id)
  grounds = set[str]()
  for action in actions:  # Unlike Gymnasium's, this walk goes on through the goal.
    grounds.add(frozenlake.answer(state := frozenlake.step(state, action)))
  if stated.upper() != (true := "N" if "B" in grounds else "Y"):
    raise ValueError(f"{answer}: the answer is {stated!r:.20}, but the moves give {true}")
  return dataclasses.replace(problem, answer=true)
