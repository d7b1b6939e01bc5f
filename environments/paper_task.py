"""What the MVoT paper's three tasks share: their datasets, and the reading of their art."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.environments import grid
from mvot_jax.environments.art import TileReader, check_first_state, only_cell
from mvot_jax.environments.game import Variety, generate_split
from mvot_jax.environments.simulator import Simulator, SimulatorTask
from mvot_jax.episode import Cell, Frame, Size
from mvot_jax.task import GridImage, Outcome, Problem, ends_and_middles

TileKind = tuple[Any, ...]  # The arguments that draw a cell.

# The default for MVoT on these tasks. docs/reference/priors.md explains each setting.
WINDOW_FLAGS = {"window": 1, "coupled_steps": True, "number_steps": False, "keep_last": True}
_VALIDATION_PROBLEMS = 400


@dataclasses.dataclass(frozen=True, kw_only=True)
class Statistics:
  """The paper's Tables 1 and 5 to 7. "test" is its dev set; Table 6 swaps Maze and FrozenLake."""

  by_size: Mapping[str, tuple[int, ...]]  # For each split, smallest grid first.
  by_answer: Mapping[str, tuple[int, ...]]
  mean_actions: float
  mean_entities: tuple[float, ...]  # By size.


class PaperTask(SimulatorTask):
  """One of the paper's tasks. Its simulator's `sample` also takes a `Variety`."""

  statistics: Statistics
  tile_reader: TileReader[TileKind]  # Knows every cell that a first frame may have.
  is_built_in = True
  has_margins = True
  is_pure = True
  has_few_answers = True

  def __init__(self, simulator: Simulator, size_weights: Sequence[float]):
    super().__init__(simulator)
    self.sizes = dict(zip(self.sizes, size_weights, strict=True))
    self.epoch_size = sum(self.statistics.by_size["train"])

  def fine_tuning_sizes(self, trained: Sequence[int], objective: str) -> Sequence[int]:
    """Returns the trained sizes for GRPO, and otherwise none, which means the task's own mix."""
    return trained if objective == "grpo" else ()

  def sample(self, rng: np.random.Generator, size: Size, variety: Variety) -> tuple[Any, list[str]]:
    return self.game.sample(rng, size, variety)

  def tile_examples(
    self, sampled: Sequence[Problem], stored: Sequence[Problem], validation: Sequence[Problem]
  ) -> Iterator[GridImage]:
    """Returns the images from which a new model's tile codes are learned.

    Stored data is handled by the base class. For generated data, some frames of the sampled
    problems are followed by every cell that the task can draw.
    """
    if stored:
      return super().tile_examples(sampled, stored, validation)
    cells = ((cell, 1) for cell in self.listed_cells(sampled[0].art))  # The list is complete.
    return itertools.chain(ends_and_middles(sampled), cells)

  # The paper's datasets

  def generate_paper_split(self, split: str, seed: int = 0, share: float = 1.0) -> list[Problem]:
    """Generates as many problems of each grid size as the paper's split has.

    If one size has too few distinct problems, the next size makes up the difference. The paper has
    no validation split, so ours is extra. A `share` below 1 scales every count.
    """
    if split == "validation":
      return generate_split(self, split, math.ceil(share * _VALIDATION_PROBLEMS), seed)
    problems, wanted = list[Problem](), 0
    for size, count in zip(self.sizes, self.statistics.by_size[split], strict=True):
      wanted += math.ceil(share * count)
      problems += generate_split(self, split, wanted - len(problems), seed, [size], at_most=True)
    return [dataclasses.replace(p, id=f"{split}-{index}") for index, p in enumerate(problems)]

  def layout_split_key(self, problem: Problem) -> str:
    """Returns a problem's fixed scenery, such as a maze's walls, as a key to split by layout."""
    return str([problem.layout.get(part) for part in ("size", "passages", "printer", "table")])

  @abc.abstractmethod
  def count_entities(self, problem: Problem) -> int:
    """Counts the things on the grid, as we read the paper: the agent is one, and walls are none."""

  # Reading an image. This only checks a finished answer, and the model never sees the result.

  @abc.abstractmethod
  def _has_agent(self, kind: TileKind) -> bool: ...

  @abc.abstractmethod
  def _read_state(self, cells: Mapping[Cell, TileKind], size: int, agent: Cell) -> Any:
    """Returns the state that has these cells, or raises ValueError."""

  def read_problem(
    self, image: Frame, actions: Sequence[str], sizes: Sequence[int], art: str
  ) -> Problem | None:
    state = self.read_state(image, sizes, art)
    return None if state is None else self.simulate(state, actions)

  def read_state(self, image: Frame, sizes: Sequence[int], art: str) -> Any:
    """Reads the state in an image, or returns None if the image is not in our art.

    A cell that matches no tile gives None too, but raises ValueError if the caller gave `sizes`.
    """
    found = self.tile_reader.read_grid(image, sizes or self.game.sizes)
    if found is None:
      return None
    size, cells = found
    unknown = [cell for cell in grid.cells(size) if cell not in cells]
    if unknown and not sizes:
      return None
    check_first_state(odd_cells=unknown)
    agent = only_cell("agent", [cell for cell, kind in cells.items() if self._has_agent(kind)])
    return self._read_state(cells, size, agent)

  def shows_agent(self, tile: Frame) -> bool:
    return any(map(self._has_agent, self.tile_reader.read(tile, 1).values()))

  def find_fault(
    self, problem: Problem, outcome: Outcome, agents: Sequence[Sequence[Cell]] | None
  ) -> str | None:
    if agents is not None and problem.focus:
      if len(agents) != len(problem.executed):
        return f"the trace has {len(agents)} steps, but the rules allow {len(problem.executed)}"
      for number, (cells, focus) in enumerate(zip(agents, problem.focus[1:], strict=True), 1):
        if list(cells) != [focus.agent]:
          return f"frame {number} is impossible: the agent must be at {list(focus.agent)} alone"
    return super().find_fault(problem, outcome, agents)
