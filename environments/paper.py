"""The MVoT paper's datasets: their published statistics, and our own draw at their sizes."""

import dataclasses
import math
from collections.abc import Mapping

from mvot_jax.environments import sampling
from mvot_jax.environments.protocol import Problem, Task

_VALIDATION_PROBLEMS = 400


@dataclasses.dataclass(frozen=True, kw_only=True)
class Statistics:
  """Tables 1 and 5 to 7. "test" is their dev set; Table 6 has Maze and FrozenLake swapped."""

  by_size: Mapping[str, tuple[int, ...]]  # For each split, smallest grid first.
  by_answer: Mapping[str, tuple[int, ...]]
  mean_actions: float
  mean_entities: tuple[float, ...]  # By size.


STATISTICS = {
  "maze": Statistics(
    by_size={"train": (308, 1080, 1397, 2222), "test": (78, 271, 350, 556)},
    by_answer={"train": (1187, 1269, 1305, 1246), "test": (323, 326, 293, 313)},
    mean_actions=9.11,
    mean_entities=(5, 5, 5, 5),
  ),
  "minibehavior": Statistics(
    by_size={"train": (1600,) * 4, "test": (401,) * 4},
    by_answer={"train": (3321, 1092, 1456, 531), "test": (834, 297, 349, 124)},
    mean_actions=7.83,
    mean_entities=(3, 3, 3, 3),
  ),
  "frozenlake": Statistics(
    by_size={"train": (1481, 1722, 1823, 1820), "test": (334, 418, 462, 450)},
    by_answer={"train": (3043, 2377, 1426), "test": (735, 580, 349)},
    mean_actions=6.56,
    mean_entities=(4.70, 5.67, 7.47, 9.65),
  ),
}


def draw_split(task: Task, split: str, seed: int = 0, share: float = 1.0) -> list[Problem]:
  """The paper's count at each grid size; the next size makes up for one that has too few problems.

  The paper has no validation split, so ours is extra. A `share` below 1 scales every count.
  """
  if split == "validation":
    return sampling.draw_split(task, split, math.ceil(share * _VALIDATION_PROBLEMS), seed)
  problems: list[Problem] = []
  wanted = 0
  for size, count in zip(task.SIZE_WEIGHTS, STATISTICS[task.NAME].by_size[split], strict=True):
    wanted += math.ceil(share * count)
    problems += sampling.draw_split(task, split, wanted - len(problems), seed, [size], at_most=True)
  return [dataclasses.replace(p, id=f"{split}-{index}") for index, p in enumerate(problems)]


def scenery(problem: Problem) -> str:
  """What a split by layout keeps apart: the walls, the holes and gift, or the printer and table."""
  layout = problem.layout or {}
  if "lake" in layout:
    return layout["lake"].replace("S", "F")
  return str([layout.get(part) for part in ("size", "passages", "printer", "table")])


def entities(problem: Problem) -> int:
  """Things on the grid, as we read the paper's count. The agent is one, and walls are none."""
  layout = problem.layout or {}
  if "lake" in layout:
    return layout["lake"].count("H") + 2
  return 1 + len(layout.get("letters", ())) + sum(bool(layout.get(o)) for o in ("printer", "table"))
