"""Looking up a study's stored results."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from mvot_jax.experiments.study.design import TASKS, Cell, Design
from mvot_jax.experiments.study.folder import Folder, Record
from mvot_jax.scoring.ensemble import Attempts


@dataclasses.dataclass(frozen=True)
class Findings:
  design: Design
  folder: Folder

  def tests(self, task: str, variant: str) -> dict[int, Record]:
    """By seed, for the seeds that have finished."""
    cells = (cell for cell in self.design.cells if (cell.task, cell.variant) == (task, variant))
    return {cell.seed: test for cell in cells if (test := self.folder.read(cell, "test"))}

  def each(self, name: str, variants: Sequence[str]) -> Iterator[tuple[Cell, Record]]:
    """A measurement of the first seed, wherever it has been taken."""
    for cell in (Cell(task, variant, 0) for task in TASKS for variant in variants):
      if record := self.folder.read(cell, name):
        yield cell, record


def attempts(record: Record) -> Attempts:
  answers, predicted, logs = (
    np.array(record[key].split()) for key in ("answers", "predicted", "log_probabilities")
  )
  return Attempts(answers == predicted, logs.astype(float))
