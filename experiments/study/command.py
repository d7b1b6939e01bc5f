"""`mvot study`: runs the cells that are missing, side by side, and then writes the report."""

import concurrent.futures
import dataclasses
import functools
import multiprocessing
import os
import signal
import threading
import time
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
from etils import epath

from mvot_jax.checkpoints import store
from mvot_jax.experiments import host, jobs
from mvot_jax.experiments.jobs import REQUIRED, Job, Listed, overrides, to_path
from mvot_jax.experiments.report.writer import REPORT
from mvot_jax.experiments.study import measurements
from mvot_jax.experiments.study.designs import DESIGNS, Cell, Design, Scale
from mvot_jax.experiments.study.report import write_report
from mvot_jax.experiments.study.results import OUTPUTS, Study
from mvot_jax.experiments.train import TrainJob
from mvot_jax.io import hosts, outputs
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import lock_folder
from mvot_jax.options import option

if typing.TYPE_CHECKING:
  ScaleOverrides = Scale
else:
  ScaleOverrides = overrides(Scale)

_BATCHING = ("batch_size", "accumulate", "branches")
_SCALES_DISTANCES = "scales_distances"
_MAX_WORKERS = 8  # Each takes up to 2 GB.
_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyJob(Job, ScaleOverrides):
  """The flags of `mvot study`."""

  out: Location = option(REQUIRED, "The study's folder.")
  preset: str = option(
    "quick", "language-model, claims, quick, small or anole-7b. It sets the other defaults."
  )
  cells: Listed = option("*", "Run only these now, such as maze/*,*/cot-0. Empty for the report.")
  workers: int = option(0, "Cells at once. By default one for each CPU core.", at_least=0)
  coordinator: str = option("", "auto, for a TPU pod or Slurm.")
  batch_size: int = option(0, "As for mvot train. By default, the preset's.")
  accumulate: int = option(0, "The same.")
  branches: int = option(0, "The same.")
  mesh: str = option("", "The same.")


def study(job: StudyJob) -> epath.Path:
  """Runs the study's missing cells, writes the report, and returns the report's path.

  With several workers, a script must guard it with `__main__`.
  """
  out = to_path(job.out)
  design = read_design(job, outputs.recorded_settings(out, "study"))
  selected = design.select_cells(str(job.cells))
  current = Study(design, out)
  hosts.connect(job.coordinator, 1, 0)
  with lock_folder(out):
    cells = [cell for cell in selected if current.missing_measurements(cell)]
    if cells and design.scale.model:
      store.read_index(design.scale.model)  # A misspelt name must not claim the folder.
    _claim_folder(current, job.preset)
    if cells:
      jobs.write_flag_file(out, job, design.scale, [] if design.scale.model else ["model"])
    _run_cells(job, current, cells)
    if hosts.is_first():
      left = [cell for cell in design.cells if current.missing_measurements(cell)]
      write_report(current, job.preset, left)
      if left:
        print(f"{len(left)} of {len(design.cells)} cells are still to run.")
      print(f"The report is {out / REPORT}")
  return out / REPORT


def read_design(job: StudyJob, recorded: Mapping[str, object]) -> Design:
  """Returns the preset with the job's flags over it. `recorded` are the folder's settings."""
  if job.preset not in DESIGNS:
    raise ValueError(f"unknown preset {job.preset!r}; choose from {', '.join(DESIGNS)}")
  design = DESIGNS[job.preset]
  if job.has("model") and not design.scale.model:
    pretrained = " or ".join(name for name, each in DESIGNS.items() if each.scale.model)
    raise ValueError(f"--model is for --preset={pretrained}; {job.preset} trains from scratch")
  if job.workers > 1 and job.coordinator:
    raise ValueError("several hosts train one cell together; leave out --workers")
  given = {name: getattr(job, name) for name in (*_BATCHING, "mesh") if getattr(job, name)}
  # All cells must share one loss, so a study that began with raw distances keeps them.
  if design.scale.model and recorded and not recorded.get(_SCALES_DISTANCES):
    given["raw_distances"] = True
  TrainJob(**given, out=job.out)  # This checks the values.
  return dataclasses.replace(design, scale=job.apply_to(design.scale), user_flags=given)


def _claim_folder(current: Study, preset: str) -> None:
  """Records the study's settings in its folder, and raises if that holds another study."""
  scale, given = current.design.scale, current.design.user_flags
  settings = {"preset": preset, **dataclasses.asdict(scale), **{x: given.get(x) for x in _BATCHING}}
  if scale.model:
    settings[_SCALES_DISTANCES] = not given.get("raw_distances")
  outputs.check_free(current.root, "study", settings, OUTPUTS)
  hosts.wait_for_all("checked the folder")
  if hosts.is_first():
    outputs.claim(current.root, "study", settings, OUTPUTS)


def _run_cells(job: StudyJob, current: Study, cells: Sequence[Cell]) -> None:
  measurements.prepare_data(current, cells)
  needs_every_device = current.design.scale.model or job.coordinator
  workers = 1
  # Small models train faster on a core each than on all cores in turn.
  if not needs_every_device and jax.default_backend() == "cpu":
    workers = min(len(host.cores()), _MAX_WORKERS)
  work = functools.partial(measurements.run_cell, current)
  # A stage waits for all cells at earlier stages, since the one it continues may be among them.
  stages = {cell: len(current.design.earlier_stages(cell)) for cell in cells}
  waves = ([x for x in cells if stages[x] == stage] for stage in sorted(set(stages.values())))
  finished = (x for wave in waves for x in run_in_workers(work, wave, job.workers or workers))
  for number, (cell, seconds) in enumerate(finished, 1):
    accuracy = current.read(cell, "test")["accuracy"]
    print(f"{number} of {len(cells)}: {cell}, accuracy {accuracy:.1%}, {seconds:.0f} s", flush=True)
  measurements.find_example(current)


def run_in_workers(
  work: Callable[[_Item], None], items: Sequence[_Item], count: int
) -> Iterator[tuple[_Item, float]]:
  """Calls `work` in `count` processes, and yields each finished item with its seconds."""
  if count == 1 or len(items) <= 1:
    yield from ((item, _time_call(work, item)) for item in items)
    return
  context = multiprocessing.get_context("spawn")
  cores = host.cores()
  free_cores = context.SimpleQueue()
  for index in range(count):
    free_cores.put(cores[index % len(cores)])
  pool = concurrent.futures.ProcessPoolExecutor(count, context, _start_worker, (free_cores,))
  try:
    # The workers inherit this and ignore Ctrl-C, since this process stops them.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    futures = {pool.submit(_time_call, work, item): item for item in items}
    signal.signal(signal.SIGINT, handler)
    yield from ((futures[f], f.result()) for f in concurrent.futures.as_completed(futures))
  except concurrent.futures.BrokenExecutor:
    raise OSError("a worker was killed; if memory ran out, lower --workers") from None
  except BaseException:
    for child in multiprocessing.active_children():
      child.kill()  # Killing is safe, because the last checkpoint is complete.
    raise
  finally:
    pool.shutdown(cancel_futures=True)


def _time_call(work: Callable[[_Item], None], item: _Item) -> float:
  start = time.monotonic()
  work(item)
  jax.clear_caches()  # Every cell's compiled programs would otherwise stay in memory.
  return time.monotonic() - start


def _start_worker(free_cores: Any) -> None:
  host.prepare_worker(free_cores.get())
  jax.config.update("jax_num_cpu_devices", 1)
  threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
  """Exits when the parent process does, so that no orphan writes to a folder that is resumed."""
  parent = multiprocessing.parent_process()
  assert parent
  parent.join()
  os._exit(1)
