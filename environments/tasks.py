"""The tasks by name."""

import importlib
import inspect
import os
import re
import sys
import types

from mvot_jax.environments import bugs, frozenlake, maze, minibehavior, recorded
from mvot_jax.environments.mathworld import task as mathworld
from mvot_jax.environments.protocol import Task, TaskText
from mvot_jax.environments.simulator import SimulatedTask, Simulator
from mvot_jax.environments.typed_actions import letters
from mvot_jax.environments.typed_actions import read_action as read_action
from mvot_jax.environments.typed_actions import read_actions as read_actions

_BUILT_IN: dict[str, Task] = {t.NAME: t for t in (maze, minibehavior, frozenlake, mathworld)}
_imported: dict[str, Task] = {}


def task_name(given: str) -> str:
  """Reads what a user gave as the task. This alone imports code: a name in a file never does."""
  if ":" not in given:
    return get_text(given).NAME
  task = SimulatedTask(_import_simulator(*given.rsplit(":", 1)))
  if letters(task.NAME) in (*_BUILT_IN, recorded.NAME):
    raise ValueError(f"{given} takes the name of the built-in task {task.NAME}; choose another")
  _imported[task.NAME] = task
  return task.NAME


def get_task(name: str) -> Task:
  if task := _imported.get(name) or _BUILT_IN.get(letters(name)):
    return task
  if letters(name) == recorded.NAME:
    raise ValueError("problems from JSON Lines have no simulator to draw more with")
  cause = f"unknown task {name!r}" if name else "say which task with --task"
  raise ValueError(f"{cause}; choose from {', '.join(_BUILT_IN)}, or give yours as module:name")


def is_users_own(name: str) -> bool:
  """Then its rules, art and texts may be anything, and may change between runs."""
  return name not in _BUILT_IN


def get_text(name: str) -> TaskText:
  """The words of a task, which need no simulator."""
  return recorded if letters(name) == recorded.NAME else get_task(name)


def _import_simulator(source: str, name: str) -> Simulator:
  found = getattr(_import(source), name, None)
  if isinstance(found, type) and issubclass(found, Simulator):
    if missing := sorted(found.__abstractmethods__):
      raise ValueError(f"{name} must define {', '.join(missing)}")
    try:
      inspect.signature(found).bind()
    except TypeError as error:
      raise ValueError(f"cannot make {name}(); name an instance of it instead: {error}") from error
    try:
      return found()
    except Exception as error:
      raise ValueError(f"a bug in {name}() {bugs.describe(error)}") from error
  if not isinstance(found, Simulator):
    raise ValueError(f"{source} has no mvot_jax.Simulator named {name!r}")
  return found


def _import(source: str) -> types.ModuleType:
  """Takes a module, or a file. A console script would not look in the working directory."""
  folder, module = os.getcwd(), source
  if source.endswith(".py"):
    folder, module = os.path.split(os.path.abspath(os.path.expanduser(source))[:-3])
  if not module or module.startswith("."):
    raise ValueError(f"cannot import the task from {source!r}; give module:name or file.py:name")
  sys.path.insert(0, folder)
  importlib.invalidate_caches()
  try:
    found = importlib.import_module(module)
  except (ImportError, SyntaxError) as error:
    is_utf16 = re.search("null bytes|Non-UTF-8|can't decode", str(error))
    advice = "; if it is UTF-16, save it again as UTF-8" if is_utf16 else ""
    raise ValueError(f"cannot import the task from {source}: {error}{advice}") from error
  except Exception as error:
    raise ValueError(f"cannot import the task: a bug in {source} {bugs.describe(error)}") from error
  finally:
    sys.path.remove(folder)
  if source.endswith(".py") and os.path.dirname(getattr(found, "__file__", "") or "") != folder:
    raise ValueError(f"{source} has the name of another module, {module}; rename the file")
  return found
