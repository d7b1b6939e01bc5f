"""The tasks by name, and the actions as people spell them."""

import importlib
import os
import re
import sys
import types
from collections.abc import Collection, Mapping

from mvot_jax.environments import files, frozenlake, maze, minibehavior, recorded
from mvot_jax.environments.mathworld import task as mathworld
from mvot_jax.environments.protocol import Task, TaskText
from mvot_jax.environments.simulator import SimulatedTask, Simulator

_BUILT_IN: dict[str, Task] = {t.NAME: t for t in (maze, minibehavior, frozenlake, mathworld)}
_imported: dict[str, Task] = {}


def task_name(given: str) -> str:
  """Reads what a user gave as the task. This alone imports code: a name in a file never does."""
  if ":" not in given:
    return get_text(given).NAME
  task = SimulatedTask(_import_simulator(*given.rsplit(":", 1)))
  if _letters(task.NAME) in (*_BUILT_IN, recorded.NAME):
    raise ValueError(f"{given} takes the name of the built-in task {task.NAME}; choose another")
  _imported[task.NAME] = task
  return task.NAME


def get_task(name: str) -> Task:
  if task := _imported.get(name) or _BUILT_IN.get(_letters(name)):
    return task
  if _letters(name) == recorded.NAME:
    raise ValueError("problems from JSON Lines have no simulator to draw more with")
  cause = f"unknown task {name!r}" if name else "say which task with --task"
  raise ValueError(f"{cause}; choose from {', '.join(_BUILT_IN)}, or give yours as module:name")


def is_users_own(name: str) -> bool:
  """Then its rules, art and texts may be anything, and may change between runs."""
  return name not in _BUILT_IN


def get_text(name: str) -> TaskText:
  """The words of a task, which need no simulator."""
  return recorded if _letters(name) == recorded.NAME else get_task(name)


def read_action(text: str, known: Collection[str]) -> str:
  """Returns the action that `Go up.`, `UP`, `up-1` or `pick_up` stands for.

  A task that lists no actions takes any sentence.
  """
  if not known:
    return " ".join(recorded.sentences(text))
  if text in known:
    return text
  given = str(text).strip().casefold()
  spelling = re.sub(r"^\W*go\b|-1\W*$", "", given.replace("_", " "))
  sentences = known if isinstance(known, Mapping) else {}
  for matches in (
    [name for name in known if name.casefold() == given],
    [name for name in known if _letters(name) in {_letters(spelling), _letters(given)} - {""}],
    [name for name in sentences if _letters(sentences[name]) in {_letters(given)} - {""}],
  ):
    if len(matches) == 1:
      return matches[0]
  raise ValueError(f"unknown action {text!r}; choose from {', '.join(known)}")


def read_actions(text: str, known: Collection[str]) -> list[str]:
  """Reads a list such as `right,up` or `Go right. Go up.`"""
  if not known:
    return recorded.sentences(text)
  parts = (part.strip() for part in re.split(r"[,;.\n]", text))
  return [read_action(part, known) for part in parts if part]


def _import_simulator(source: str, name: str) -> Simulator:
  found = getattr(_import(source), name, None)
  if isinstance(found, type) and issubclass(found, Simulator):
    if missing := sorted(found.__abstractmethods__):
      raise ValueError(f"{name} must define {', '.join(missing)}")
    with files.located(f"cannot make {name}(); name an instance of it instead"):
      return found()
  if not isinstance(found, Simulator):
    raise ValueError(f"{source} has no mvot_jax.Simulator named {name!r}")
  return found


def _import(source: str) -> types.ModuleType:
  """Takes a module, or a file. A console script would not look in the working directory."""
  folder, module = os.getcwd(), source
  if source.endswith(".py"):
    folder, module = os.path.split(os.path.abspath(os.path.expanduser(source))[:-3])
  sys.path.insert(0, folder)
  importlib.invalidate_caches()
  try:
    found = importlib.import_module(module)
  except (ImportError, SyntaxError, TypeError) as error:
    raise ValueError(f"cannot import the task from {source}: {error}") from error
  finally:
    sys.path.remove(folder)
  if source.endswith(".py") and os.path.dirname(getattr(found, "__file__", "") or "") != folder:
    raise ValueError(f"{source} has the name of another module, {module}; rename the file")
  return found


def _letters(text: str) -> str:
  return re.sub(r"[\W_]", "", text.casefold())
