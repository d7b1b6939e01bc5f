"""Judging a plan by playing it in the simulator, after the model is done."""

import dataclasses
import functools
import json
from collections.abc import Sequence

from mvot_jax.environments import tasks
from mvot_jax.environments.planning.task import NO_PATH, PlanningTask
from mvot_jax.environments.planning.world import World
from mvot_jax.environments.protocol import VSP, Problem


@dataclasses.dataclass(frozen=True)
class Replay:
  """What a plan did. An illegal move does nothing, unless it ends the episode, as a hole does.

  Attributes:
    legal: For each move that was played, whether the rules allow it.
    distances: How many moves the goal is away, at the start and after each move that was played.
      It is None where there is no way.
    reached: Whether the goal was reached. Moves after that are not played.
    shortest: Whether the whole plan is a shortest path.
  """

  legal: tuple[bool, ...]
  distances: tuple[int | None, ...]
  reached: bool
  shortest: bool


def replay(problem: Problem, plan: Sequence[str]) -> Replay:
  """Plays a list of action names in a planning problem's simulator."""
  world, known = world_of(problem), tasks.get_text(problem.task).WORDING.actions
  if isinstance(plan, str) or plan is None:
    raise ValueError(f"a plan is a list of action names, such as ['up', 'left']; got {plan!r:.60}")
  return _play(world, [tasks.read_action(action, known) for action in plan])


def fault(world: World, plan: Sequence[str] | None) -> str | None:
  """Says why a plan is no shortest path. A `plan` of None is the claim that there is no path."""
  played = _play(world, plan or ())
  shortest = played.distances[0]
  if plan is None:
    return None if shortest is None else "the model says that there is no path, but there is one"
  if not all(played.legal):
    index = played.legal.index(False)
    return f"move {index + 1} of the plan, {plan[index]}, is illegal"
  if not played.reached:
    return "the plan does not reach the goal"
  if not played.shortest:
    return f"the plan has {len(plan)} moves, but a shortest one has {shortest}"
  return None


def _play(world: World, plan: Sequence[str]) -> Replay:
  node, legal, far = world.first, list[bool](), world.search.distances
  distances = [far.get(node)]
  for action in plan:
    if world.is_goal(node):
      break
    legal.append(action in world.moves[node])
    if not legal[-1] and world.is_fatal(node, action):
      distances.append(None)
      break
    node = world.moves[node].get(action, node)
    distances.append(far.get(node))
  reached = world.is_goal(node)
  return Replay(tuple(legal), tuple(distances), reached, reached and len(plan) == distances[0])


def scores(problem: Problem, plan: Sequence[str], answer: str | None) -> dict[str, float]:
  """`answer` is None if the plan was cut off, which is wrong wherever its moves led."""
  played = replay(problem, plan)
  illegal = {"illegal": float(not all(played.legal))}
  if played.distances[0] is None:
    return dict.fromkeys(("correct", "no_path_found"), float(answer == NO_PATH)) | illegal
  counts = answer not in (None, NO_PATH)
  reached, shortest = float(counts and played.reached), float(counts and played.shortest)
  correct = reached if problem.benchmark == VSP else shortest
  return {"correct": correct, "reached": reached, "shortest": shortest} | illegal


def towards_goal(problem: Problem) -> list[str]:
  """A baseline with no search. It takes the first legal action that looks like a step closer."""
  world = world_of(problem)
  node, plan = world.first, []
  while closer := [
    action for action, to in world.moves[node].items() if world.estimate(to) < world.estimate(node)
  ]:
    plan.append(closer[0])
    node = world.moves[node][closer[0]]
  return plan


def world_of(problem: Problem) -> World:
  if not tasks.is_planning(problem.task):
    raise ValueError(f"{problem.task} is no planning task; those have names that end in -plan")
  return _world(tasks.get_task(problem.task), json.dumps(problem.layout))


@functools.lru_cache(256)  # A group of rollouts asks about one problem many times.
def _world(task: PlanningTask, layout: str) -> World:
  return task.from_layout(json.loads(layout))
