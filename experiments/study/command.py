"""The command: running the cells that are missing, and then the report."""

import dataclasses
import typing
from collections.abc import Mapping, Sequence

from etils import epath

from mvot_jax import hosts, outputs
from mvot_jax.experiments import launch_record
from mvot_jax.experiments.jobs import REQUIRED, Job, Listed, Location, overrides, to_path
from mvot_jax.experiments.study import data, workers
from mvot_jax.experiments.study.claims import design as claims
from mvot_jax.experiments.study.claims.study import ClaimsStudy
from mvot_jax.experiments.study.design import Cell, Design, Scale, preset
from mvot_jax.experiments.study.equal_budgets import EqualBudgets
from mvot_jax.experiments.study.folder import OUTPUTS, REPORT, Folder
from mvot_jax.folder_lock import exclusive
from mvot_jax.options import option
from mvot_jax.training.config import TrainConfig
from mvot_jax.weights import store

if typing.TYPE_CHECKING:
  ScaleOverrides = Scale
else:
  ScaleOverrides = overrides(Scale)

_BATCHING = ("batch_size", "accumulate", "branches")
_SCALES_DISTANCES = "scales_distances"
_CLAIMS = Design(claims.CELLS, Scale(probed=100))


class Study(typing.Protocol):
  def missing(self, cell: Cell) -> Sequence[str]:
    """The measurements that the cell still lacks."""

  def prepare(self, cells: Sequence[Cell]) -> None:
    """Makes what these cells share, other than their datasets."""

  def complete(self, cell: Cell) -> None:
    """Trains or resumes, and measures. It may run in another process."""

  def finish(self) -> None:
    """Takes the measurements that need several cells."""

  def write_report(self, preset: str, left: Sequence[Cell]) -> None: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyJob(Job, ScaleOverrides):
  out: Location = option(REQUIRED, "The study's folder.")
  preset: str = option("quick", "claims, quick, small or anole-7b. It sets the other defaults.")
  cells: Listed = option("*", "Run only these now, such as maze/*,*/cot-0. Empty for the report.")
  workers: int = option(0, "Cells at once. By default one for each CPU core.", at_least=0)
  coordinator: str = option("", "auto, for a TPU pod or Slurm.")
  batch_size: int = option(0, "As for mvot train. By default, the preset's.")
  accumulate: int = option(0, "The same.")
  branches: int = option(0, "The same.")
  mesh: str = option("", "The same.")


def study(job: StudyJob) -> epath.Path:
  """Trains and compares every method, and returns the report's path.

  With several workers, a script must guard it with `__main__`.
  """
  folder = Folder(to_path(job.out))
  design = _read_design(job, outputs.recorded(folder.root, "study"))
  chosen = design.matching(str(job.cells))
  kind = ClaimsStudy if job.preset == "claims" else EqualBudgets
  plan: Study = kind(design, folder)
  hosts.connect(job.coordinator, 1, 0)
  with exclusive(folder.root):
    cells = [cell for cell in chosen if plan.missing(cell)]
    if cells and design.scale.model:
      store.read_index(design.scale.model)  # A misspelt name must not claim the folder.
    batching = {name: design.batching.get(name) for name in _BATCHING}
    settings = {"preset": job.preset, **dataclasses.asdict(design.scale), **batching}
    if design.scale.model:
      settings[_SCALES_DISTANCES] = not design.batching.get("raw_distances")
    _claim(folder, settings)
    if cells:
      launch_record.record(folder.root, job, design.scale, [] if design.scale.model else ["model"])
    _complete(job, plan, design, folder, cells)
    if hosts.is_first():
      _report(plan, design, folder, job.preset)
  return folder.root / REPORT


def _complete(
  job: StudyJob, plan: Study, design: Design, folder: Folder, cells: Sequence[Cell]
) -> None:
  for task in dict.fromkeys(cell.task for cell in cells):
    data.prepare(folder, task, design.scale.data_share)
  plan.prepare(cells)
  needs_every_device = design.scale.model or job.coordinator
  count = job.workers or (1 if needs_every_device else workers.default_count())
  done = workers.run(plan.complete, cells, count)
  for number, (cell, seconds) in enumerate(done, 1):
    accuracy = (folder.read(cell, "test") or {})["accuracy"]
    print(f"{number} of {len(cells)}: {cell}, accuracy {accuracy:.1%}, {seconds:.0f} s", flush=True)
  plan.finish()


def _read_design(job: StudyJob, begun: Mapping[str, object]) -> Design:
  """`begun` holds the settings of the study in the folder, whose cells must share one loss."""
  design = _CLAIMS if job.preset == "claims" else preset(job.preset)
  if job.has("model") and not design.scale.model:
    raise ValueError(f"--model is for --preset=anole-7b; {job.preset} trains from scratch")
  if job.workers > 1 and job.coordinator:
    raise ValueError("several hosts train one cell together; leave out --workers")
  given = {name: getattr(job, name) for name in (*_BATCHING, "mesh") if getattr(job, name)}
  if design.scale.model and begun and not begun.get(_SCALES_DISTANCES):
    given["raw_distances"] = True
  design = Design(design.cells, job.over(design.scale), given)
  TrainConfig(**given)  # Checks the values.
  return design


def _claim(folder: Folder, settings: dict[str, object]) -> None:
  outputs.check_free(folder.root, "study", settings, OUTPUTS)
  hosts.wait_for_all("checked the folder")
  if hosts.is_first():
    outputs.claim(folder.root, "study", settings, OUTPUTS)


def _report(plan: Study, design: Design, folder: Folder, name: str) -> None:
  left = [cell for cell in design.cells if plan.missing(cell)]
  plan.write_report(name, left)
  if left:
    print(f"{len(left)} of {len(design.cells)} cells are still to run.")
  print(f"The report is {folder.root / REPORT}")
