"""The presets in which every method has one budget and the paper's datasets, as a `Study`."""

import dataclasses
from collections.abc import Sequence

from mvot_jax.experiments.study import example, measurements, page
from mvot_jax.experiments.study.design import Cell, Design
from mvot_jax.experiments.study.folder import Folder


@dataclasses.dataclass(frozen=True)
class EqualBudgets:
  design: Design
  folder: Folder

  def missing(self, cell: Cell) -> list[str]:
    return measurements.missing(self.design, self.folder, cell)

  def prepare(self, cells: Sequence[Cell]) -> None:
    """The datasets are all that it needs."""

  def complete(self, cell: Cell) -> None:
    measurements.complete(self.design, self.folder, cell)

  def finish(self) -> None:
    example.complete(self.design, self.folder)

  def write_report(self, preset: str, left: Sequence[Cell]) -> None:
    page.write_report(self.design, self.folder, preset, left)
