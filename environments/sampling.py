"""Drawing problems, and assigning each to a split by its hash."""

import dataclasses
import hashlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.planning import drawing
from mvot_jax.environments.planning.task import PlanningTask
from mvot_jax.environments.protocol import Problem, Task
from mvot_jax.environments.simulation import simulate
from mvot_jax.environments.waiting import with_progress
from mvot_jax.episode import size_name

_T = TypeVar("_T")

SPLITS = ("train", "validation", "test")
MAX_COUNT = 1_000_000
_PATIENCE = 3000  # Draws without a new problem before a grid size counts as used up.


def split_of(problem: Problem) -> str:
  return split_of_key(problem.key)


def split_of_key(key: str) -> str:
  """80% train, 10% validation, 10% test, whatever the seed, the dataset or the machine."""
  digest = hashlib.sha256(key.encode()).digest()
  return {0: "test", 1: "validation"}.get(int.from_bytes(digest[:8], "big") % 10, "train")


def size_weights(task: Task, sizes: Sequence[Any] = ()) -> dict[Any, float]:
  """Equal weights for `sizes`, or the task's own if there are none."""
  known = [*task.SIZE_WEIGHTS, *getattr(task, "ORIGINAL_SIZES", ())]  # An older model's too.
  for size in (size for size in sizes if size not in known):
    if getattr(task, "HAS_FIXED_SIZES", False):
      own = ", ".join(map(size_name, task.SIZE_WEIGHTS))
      raise ValueError(f"{task.NAME} has only the grid sizes {own}; got {size}")
    if not min(task.SIZE_WEIGHTS) <= size <= grid.MAX_SIZE:
      raise ValueError(
        f"{task.NAME} grid sizes run from {min(task.SIZE_WEIGHTS)} to {grid.MAX_SIZE}; got {size}"
      )
  return dict.fromkeys(sizes, 1.0) if sizes else dict(task.SIZE_WEIGHTS)


def check_has_unusual(task: Task) -> None:
  if not hasattr(task, "sample_unusual"):
    raise ValueError(f"only maze and minibehavior have unusual lists; {task.NAME} has none")


def _for_split(task: Task, split: str) -> Task:
  """Returns a task that draws only the starts of that split, if it divides its starts."""
  return task.for_split(split) if hasattr(task, "for_split") else task


def _draw(
  task: Any,
  rng: np.random.Generator,
  size: int,
  broad: bool,
  unusual: bool,
  answers: Mapping[str, float] | None = None,
) -> Problem:
  drawn = task.sample_unusual(rng, size) if unusual else task.sample(rng, size, broad, answers)
  return simulate(task, *drawn)


def draw_for_training(
  task: Task,
  rng: np.random.Generator,
  weights: Mapping[int, float],
  broad_share: float,
  held_out: Collection[str] = (),
  broad_answers: Mapping[str, float] | None = None,
  unusual_share: float = 0.0,
) -> Problem:
  """Draws a problem of the train split whose key is not `held_out`."""
  size, kind = grid.pick_weighted(rng, weights), rng.random()
  broad, unusual = kind < broad_share, kind >= 1 - unusual_share
  if isinstance(task, PlanningTask):
    world = drawing.draw_one(
      task, rng, size, broad, lambda key: key not in held_out and split_of_key(key) == "train"
    )
    return task.problem(world)
  task = _for_split(task, "train")
  for _ in range(_PATIENCE):
    problem = _draw(task, rng, size, broad, unusual, broad_answers if broad else None)
    if split_of(problem) == "train" and problem.key not in held_out:
      return problem
  raise ValueError(f"{task.NAME} has too few different problems of size {size} to train on")


def draw_split(
  task: Task,
  split: str,
  count: int,
  seed: int,
  sizes: Sequence[Any] = (),
  broad: bool = False,
  at_most: bool = False,
  unusual: bool = False,
) -> list[Problem]:
  """Draws `count` different problems of one split, or `at_most` that many.

  Other grid sizes fill in for one that is used up.
  """
  rng = np.random.default_rng([seed, SPLITS.index(split)])
  weights = size_weights(task, sizes)
  if isinstance(task, PlanningTask):
    drawn = drawing.draw_many(task, rng, weights, broad, lambda key: split_of_key(key) == split)
  else:
    drawn = _different(task, rng, split, weights, broad, unusual)
  if hasattr(task, "for_split"):  # A user's simulator may be slow.
    drawn = with_progress(itertools.islice(drawn, count), f"drawing {split} problems", count)
  numbered = zip(range(count), drawn, strict=False)
  found = [dataclasses.replace(problem, id=f"{split}-{index}") for index, problem in numbered]
  if len(found) < count and not at_most:
    raise ValueError(
      f"found only {len(found)} different {task.NAME} problems for the {split} split, not {count}; "
      "ask for fewer or for larger grids"
    )
  return found


def _different(
  task: Task,
  rng: np.random.Generator,
  split: str,
  weights: dict[Any, float],
  broad: bool,
  unusual: bool,
) -> Iterator[Problem]:
  task, keys = _for_split(task, split), set[str]()
  while weights:
    size, wanted = grid.pick_weighted(rng, weights), None
    for _ in range(_PATIENCE):
      problem = _draw(task, rng, size, broad, unusual)
      # Some answers repeat sooner than others, so a redraw must keep the first draw's answer.
      wanted = wanted if wanted and task.HAS_FEW_ANSWERS else problem.answer
      if problem.answer == wanted and problem.key not in keys and split_of(problem) == split:
        keys.add(problem.key)
        yield problem
        break
    else:
      del weights[size]


def draw_dataset(
  task: Task,
  count: int,
  seed: int,
  sizes: Sequence[Any] = (),
  broad: bool = False,
  unusual: bool = False,
) -> dict[str, list[Problem]]:
  """Draws `count` different problems in all."""
  if not len(SPLITS) <= count <= MAX_COUNT:
    raise ValueError(f"count must be from {len(SPLITS)} to {MAX_COUNT}; got {count}")
  tenth = max(1, count // 10)
  counts = {"train": count - 2 * tenth, "validation": tenth, "test": tenth}
  return {s: draw_split(task, s, counts[s], seed, sizes, broad, unusual=unusual) for s in SPLITS}


def spread(problems: Sequence[_T], count: int) -> list[_T]:
  """Takes up to `count` problems at even intervals: files are often in order of grid size."""
  count = min(count, len(problems))
  return [problems[index * len(problems) // count] for index in range(count)]
