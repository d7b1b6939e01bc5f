"""The command line."""

import dataclasses
import functools
from collections.abc import Sequence

from etils import epath

from mvot_jax import hosts, outputs
from mvot_jax.experiments.arguments import REQUIRED, Arguments
from mvot_jax.experiments.study import data, example, measurements, workers
from mvot_jax.experiments.study.design import Design, Scale, preset
from mvot_jax.experiments.study.folder import OUTPUTS, REPORT, Folder
from mvot_jax.experiments.study.page import write_report
from mvot_jax.options import check_bounds, option
from mvot_jax.weights import store


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags:
  out: str = option(REQUIRED, "The study's folder.")
  preset: str = option("quick", "quick, small or anole-7b. It sets the defaults below.")
  cells: str = option(
    "*", "Run only these now, such as maze/*,*/cot-0. Empty for the report alone."
  )
  workers: int = option(0, "Cells at once. By default one for each CPU core.", at_least=0)
  coordinator: str = option("", "auto, for a TPU pod or Slurm.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batching:
  batch_size: int = option(0, "As for mvot train. By default, the preset's.")
  accumulate: int = option(0, "The same.")
  branches: int = option(0, "The same.")
  mesh: str = option("", "The same.")


def main(argv: Sequence[str]) -> None:
  arguments = Arguments("study", argv, Flags, Scale, Batching)
  flags = arguments.over(Flags())
  check_bounds(flags)
  design = _read_design(flags, arguments)
  chosen, folder = design.matching(flags.cells), Folder(epath.Path(flags.out).expanduser())
  hosts.connect(flags.coordinator, 1, 0)
  cells = [cell for cell in chosen if measurements.missing(design, folder, cell)]
  if cells and design.scale.model:
    store.read_index(design.scale.model)  # A misspelt name must not claim the folder.
  batching = {name: design.batching.get(name) for name in ("batch_size", "accumulate", "branches")}
  _claim(folder, {"preset": flags.preset, **dataclasses.asdict(design.scale), **batching})
  for task in dict.fromkeys(cell.task for cell in cells):
    data.prepare(folder, task, design.scale.data_share)
  needs_every_device = design.scale.model or flags.coordinator
  count = flags.workers or (1 if needs_every_device else workers.default_count())
  done = workers.run(functools.partial(measurements.complete, design, folder), cells, count)
  for number, (cell, seconds) in enumerate(done, 1):
    accuracy = (folder.read(cell, "test") or {})["accuracy"]
    print(f"{number} of {len(cells)}: {cell}, accuracy {accuracy:.1%}, {seconds:.0f} s", flush=True)
  example.complete(design, folder)
  if hosts.is_first():
    _report(design, folder, flags.preset)


def _read_design(flags: Flags, arguments: Arguments) -> Design:
  design = preset(flags.preset)
  if arguments.has("model") and not design.scale.model:
    raise ValueError(f"--model is for --preset=anole-7b; {flags.preset} trains from scratch")
  if flags.workers > 1 and flags.coordinator:
    raise ValueError("several hosts train one cell together; leave out --workers")
  given = dataclasses.asdict(arguments.over(Batching()))
  design = Design(design.cells, arguments.over(design.scale), {k: v for k, v in given.items() if v})
  design.config(design.cells[0])  # Checks the values.
  return design


def _claim(folder: Folder, settings: dict[str, object]) -> None:
  outputs.check_free(folder.root, "study", settings, OUTPUTS)
  hosts.wait_for_all("checked the folder")
  if hosts.is_first():
    outputs.claim(folder.root, "study", settings, OUTPUTS)


def _report(design: Design, folder: Folder, name: str) -> None:
  left = [cell for cell in design.cells if measurements.missing(design, folder, cell)]
  write_report(design, folder, name, left)
  if left:
    print(f"{len(left)} of {len(design.cells)} cells are still to run.")
  print(f"The report is {folder.root / REPORT}")
