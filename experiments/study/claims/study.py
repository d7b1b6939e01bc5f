"""The preset as a `Study`."""

import dataclasses
from collections.abc import Sequence

from mvot_jax.experiments.compare.page import write_page
from mvot_jax.experiments.study.claims import measurements, tables
from mvot_jax.experiments.study.claims.design import VARIANTS
from mvot_jax.experiments.study.design import Cell, Design
from mvot_jax.experiments.study.folder import Folder

_ABOUT = (
  "Small models train from scratch on fresh problems, each method with priors and a budget of its "
  "own, and are scored free-running on the paper-size test sets, or a sample of them. "
  "Shaded columns are the paper's results for Anole-7B, which these models do not reproduce."
)


@dataclasses.dataclass(frozen=True)
class ClaimsStudy:
  design: Design
  folder: Folder

  def missing(self, cell: Cell) -> list[str]:
    return measurements.missing(self.folder, cell)

  def prepare(self, cells: Sequence[Cell]) -> None:
    if any(VARIANTS[cell.variant].has_learned_codes for cell in cells):
      measurements.train_tokenizer(self.folder, self.design.scale)

  def complete(self, cell: Cell) -> None:
    measurements.complete(self.folder, self.design.scale, self.design.batching, cell)

  def finish(self) -> None:
    """No result needs several cells."""

  def write_report(self, preset: str, left: Sequence[Cell]) -> None:
    about = _ABOUT + f" Still to run: {', '.join(map(str, left))}." * bool(left)
    shown, plotted = list(tables.tables(self.folder)), tables.methods(self.folder)
    write_page(self.folder.root, f"MVoT study: {preset}", about, shown, plotted)
