"""The tasks by name, and the actions as people spell them."""

import re
from collections.abc import Collection

from mvot_jax.environments import frozenlake, maze, minibehavior
from mvot_jax.environments.protocol import Task

_TASKS: tuple[Task, ...] = (maze, minibehavior, frozenlake)


def get_task(name: str) -> Task:
  for task in _TASKS:
    if _letters(name) == task.NAME:
      return task
  cause = f"unknown task {name!r}" if name else "say which task with --task"
  raise ValueError(f"{cause}; choose from {', '.join(task.NAME for task in _TASKS)}")


def read_action(text: str, known: Collection[str]) -> str:
  """Returns the action that `Go up.`, `UP`, `up-1` or `pick_up` stands for."""
  spelling = re.sub(r"^\W*go\b|-1\W*$", "", str(text).casefold().replace("_", " "))
  for action in known:
    if _letters(spelling) == _letters(action):
      return action
  raise ValueError(f"unknown action {text!r}; choose from {', '.join(known)}")


def read_actions(text: str, known: Collection[str]) -> list[str]:
  """Reads a list such as `right,up` or `Go right. Go up.`"""
  parts = (part.strip() for part in re.split(r"[,;.\n]", text))
  return [read_action(part, known) for part in parts if part]


def _letters(text: str) -> str:
  return re.sub(r"[\W_]", "", text.casefold())
