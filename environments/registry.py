"""Looking up a task by what a user types, or by the name that a file stores."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mvot_jax.environments.blocks import planning as block_planning
from mvot_jax.environments.formats import jsonl
from mvot_jax.environments.frozenlake import planning as lake_planning
from mvot_jax.environments.frozenlake import rules as frozenlake
from mvot_jax.environments.game import Game, GameTask, generate_split
from mvot_jax.environments.gym import envs
from mvot_jax.environments.gym.simulator import GymSimulator
from mvot_jax.environments.gym.task import GymTask
from mvot_jax.environments.interleaved import task as interleaved
from mvot_jax.environments.mathworld import task as mathworld
from mvot_jax.environments.maze import planning as maze_planning
from mvot_jax.environments.maze import rules as maze
from mvot_jax.environments.minibehavior import planning as room_planning
from mvot_jax.environments.minibehavior import rules as minibehavior
from mvot_jax.environments.paper_task import PaperTask
from mvot_jax.environments.plan_task import PlanTask
from mvot_jax.environments.puzzle import Puzzle
from mvot_jax.environments.puzzle_task import PuzzleTask
from mvot_jax.environments.simulator import ListTask, Simulator, SimulatorTask
from mvot_jax.environments.sokoban import task as sokoban
from mvot_jax.environments.sudoku import task as sudoku
from mvot_jax.environments.typed_actions import normalize_name
from mvot_jax.io import plugins
from mvot_jax.splits import SPLITS
from mvot_jax.task import Problem, Task, Wording

TaskLike = str | Task | Game | type[Game]

TASK_HELP = (
  "maze, minibehavior or frozenlake, each also with -plan; grid-plan; sokoban-plan; sudoku; "
  "mathworld; gym:ID; yours as module:name"
)
PAPER_TASKS: dict[str, PaperTask] = {
  task.name: task for task in (maze.TASK, minibehavior.TASK, frozenlake.TASK)
}
_PLANNING = (
  lake_planning.TASK,
  maze_planning.TASK,
  room_planning.TASK,
  block_planning.TASK,
  sokoban.TASK,
)
BUILT_IN: dict[str, GameTask] = {
  task.name: task for task in (*PAPER_TASKS.values(), mathworld.TASK, *_PLANNING, sudoku.TASK)
}
_BY_LETTERS = {normalize_name(task.name): task for task in (*BUILT_IN.values(), jsonl.TASK)}
_TASK_CLASSES = {GymSimulator: GymTask, Simulator: SimulatorTask, Puzzle: PuzzleTask}
_WORDS_CLASSES = {each.kind: each for each in (ListTask, PlanTask, interleaved.TraceTask)}


def resolve_task(given: TaskLike) -> Task:
  """Returns the task for a name, `gym:ID`, `file.py:Name`, or a game's class or instance.

  This may import a user's code, so a name that was read from a file must go to `task_named`.
  """
  if isinstance(given, Task):
    return given
  if not isinstance(given, str):
    return _task_of_game(
      given, f"expected a task's name, a Simulator or a Puzzle; got {given!r:.60}"
    )
  if ":" not in given:
    return task_named(given)
  source, _, rest = given.partition(":")
  if source == envs.PREFIX:
    return GymTask(GymSimulator(*envs.parse_typed_name(rest)))
  source, name = given.rsplit(":", 1)
  refusal = f"{source} has no mvot_jax.Simulator or Puzzle named {name!r}"
  return _task_of_game(plugins.find(given, "task"), refusal)


def resolve_game_task(given: TaskLike) -> GameTask:
  """Returns what `resolve_task` does, but refuses a task that cannot generate problems."""
  task = resolve_task(given)
  if not isinstance(task, GameTask):
    raise ValueError("problems from JSON Lines or parquet have no simulator to draw more with")
  return task


def task_named(name: str, own: Task | None = None) -> Task:
  """Returns the task that a file names: the user's `own` if that has the name, or one of ours."""
  if own and own.name == name:
    return own
  if name == interleaved.TASK.name:
    return interleaved.TASK
  if task := _BY_LETTERS.get(normalize_name(name)):
    return task
  if found := envs.find_stored_name(name):
    return GymTask(GymSimulator(*found))
  cause = f"unknown task {name!r}" if name else "say which task with --task"
  choices = ", ".join(BUILT_IN)
  raise ValueError(f"{cause}; choose from {choices}, gym:ID, or give yours as module:name")


def stored_task(name: str, record: Mapping[str, Any]) -> Task:
  """Rebuilds a task from a model's record. A user's task gets only its wording, not its code."""
  wording = Wording(**record["wording"])
  words = {"wording": wording, "max_actions": record["max_actions"], "numbered": record["numbered"]}
  if name in BUILT_IN:
    return BUILT_IN[name].with_words(**words)
  return _WORDS_CLASSES[record["kind"]](name, **words)


def ends_in_option(given: str) -> bool:
  """Returns whether the last `=` sets an environment's option, rather than a mixture's weight."""
  return bool(re.fullmatch(rf"{envs.PREFIX}:.*:\w+=[^:=]*", given))


def draw_problems(
  task: TaskLike, count: int, *, split: str = "train", seed: int = 0, sizes: Sequence[int] = ()
) -> list[Problem]:
  """Returns `count` different problems from a task's simulator.

  Args:
    task: A built-in one's name; your `Simulator` or `Puzzle`, as a class or an instance; or
      `file.py:Name`.
    count: How many to generate.
    split: "train", "validation" or "test". No problem is in two of them, whatever the seed.
    seed: The random seed.
    sizes: Grid sizes. By default, the task's own mix.
  """
  if split not in SPLITS:
    raise ValueError(f"unknown split {split!r}; choose from {', '.join(SPLITS)}")
  return generate_split(resolve_game_task(task), split, count, seed, sizes)


def _task_of_game(game: Any, refusal: str) -> Task:
  """Returns the task of a user's game or of its class, and refuses anything else."""
  kind = game if isinstance(game, type) else type(game)
  task_class = next((x for base, x in _TASK_CLASSES.items() if issubclass(kind, base)), None)
  if task_class is None:
    raise ValueError(refusal)
  task = task_class(plugins.instantiate(game))
  if normalize_name(task.name) in _BY_LETTERS or task.name == interleaved.TASK.name:
    raise ValueError(
      f"{kind.__name__} takes the name of the built-in task {task.name}; choose another"
    )
  return task
