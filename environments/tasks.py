"""The tasks by name."""

import re
import statistics
from collections.abc import Sequence
from typing import Any

from mvot_jax.environments import frozenlake, maze, minibehavior, plugins, recorded
from mvot_jax.environments.gym import names as gym_names
from mvot_jax.environments.gym import registry
from mvot_jax.environments.gym.task import GymTask
from mvot_jax.environments.gym_simulator import GymSimulator
from mvot_jax.environments.interleaved import task as traces
from mvot_jax.environments.mathworld import task as mathworld
from mvot_jax.environments.planning import task as planning
from mvot_jax.environments.protocol import Problem, Task, TaskText
from mvot_jax.environments.simulator import SimulatedTask, Simulator
from mvot_jax.environments.split_rules import SplitRules
from mvot_jax.environments.typed_actions import letters
from mvot_jax.environments.typed_actions import read_action as read_action
from mvot_jax.environments.typed_actions import read_actions as read_actions
from mvot_jax.environments.waiting import with_progress

_TASKS = (maze, minibehavior, frozenlake, mathworld, *planning.TASKS)
_BUILT_IN: dict[str, Any] = {letters(task.NAME): task for task in _TASKS}
NAMES = tuple(task.NAME for task in _TASKS)
TASKS = (
  "maze, minibehavior or frozenlake, each also with -plan; mathworld; gym:ID; yours as module:name"
)
_OF_FILES: dict[str, Any] = {recorded.NAME: recorded, traces.NAME: traces}
_imported: dict[str, Task] = {}


def task_name(given: str) -> str:
  """Reads what a user gave as the task. Only this imports a simulator."""
  if ":" not in given:
    return get_text(given).NAME
  source, _, rest = given.partition(":")
  if source == gym_names.PREFIX:
    return _add(GymSimulator(*gym_names.read_typed(rest)), given)
  return _add(_import_simulator(given), given)


def _add(simulator: Simulator, given: str) -> str:
  task = GymTask(simulator) if isinstance(simulator, GymSimulator) else SimulatedTask(simulator)
  if letters(task.NAME) in (*_BUILT_IN, recorded.NAME) or task.NAME == traces.NAME:
    raise ValueError(f"{given} takes the name of the built-in task {task.NAME}; choose another")
  _imported[task.NAME] = task
  return task.NAME


def get_task(name: str, rules: SplitRules = SplitRules.DISJOINT) -> Any:
  """Returns a `Task` or a `PlanningTask`, which draws the problems of a run under `rules`."""
  if task := _imported.get(name) or _BUILT_IN.get(letters(name)):
    return task.original if isinstance(task, GymTask) and rules is SplitRules.ORIGINAL else task
  if _of_files(name):
    raise ValueError("problems from JSON Lines or parquet have no simulator to draw more with")
  if found := registry.find(name):
    return get_task(_add(GymSimulator(*found), name), rules)
  cause = f"unknown task {name!r}" if name else "say which task with --task"
  raise ValueError(f"{cause}; choose from {', '.join(NAMES)}, gym:ID, or give yours as module:name")


def ends_in_option(given: str) -> bool:
  """Whether its last `=` sets an option of an environment, and so is no weight in a mixture."""
  return bool(re.fullmatch(rf"{gym_names.PREFIX}:.*:\w+=[^:=]*", given))


def is_users_own(name: str) -> bool:
  """Then its rules, art and texts may be anything, and may change between runs."""
  return name not in NAMES


def is_simulated(name: str) -> bool:
  """Whether it is a user's simulator or a Gymnasium environment."""
  return name in _imported


def shows_grid(name: str) -> bool:
  """Whether its pictures are meant to be made of a few kinds of cell."""
  return getattr(_imported.get(name), "SHOWS_GRID", True)


def lists_all_cells(name: str) -> bool:
  """Whether it is an environment whose every cell is known without drawing problems."""
  return getattr(_imported.get(name), "LISTS_ALL_CELLS", False)


def best_possible_accuracy(problems: Sequence[Problem]) -> float | None:
  """Returns what the likeliest answers would score, if the moves of their task involve chance."""
  task = _imported.get(problems[0].task)
  if not (isinstance(task, GymTask) and task.HAS_CHANCE):
    return None
  chances = map(task.best_chance, problems)
  return statistics.fmean(with_progress(chances, "weighing chance", len(problems)))


def keeps_a_total(name: str) -> bool:
  return isinstance(_imported.get(name), GymTask)


def is_planning(name: str) -> bool:
  return any(name == task.NAME for task in planning.TASKS)


def get_text(name: str, rules: SplitRules = SplitRules.DISJOINT) -> TaskText:
  """The words of a task, which need no simulator."""
  return _of_files(name) or get_task(name, rules)


def is_of_files(name: str) -> bool:
  return bool(_of_files(name))


def _of_files(name: str) -> Any:
  return _OF_FILES.get(recorded.NAME if letters(name) == recorded.NAME else name)


def _import_simulator(spec: str) -> Simulator:
  found = plugins.find(spec, "task")
  if not issubclass(found if isinstance(found, type) else type(found), Simulator):
    source, name = spec.rsplit(":", 1)
    raise ValueError(f"{source} has no mvot_jax.Simulator named {name!r}")
  return plugins.instance(found)
