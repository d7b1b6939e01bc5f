"""Whole commands, each in a new process: start-up, and the main job beside another checkout's."""

import os
import pathlib
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from mvot_jax.environments import files
from mvot_jax.experiments.bench.comparison import Comparison, Rules, peak_bytes

_MVOT = "import sys; from mvot_jax.experiments.cli import main; sys.exit(main())"


def measure_startup(models: Sequence[str], rules: Rules) -> dict[str, Any]:
  """The first time, no compiled program is at hand. Each run solves another problem."""
  found = {}
  for model in models:
    with Comparison(rules) as comparison:
      for name, keeps_programs in ("first", False), ("later", True):
        comparison.enter(name, "launches:Solve", dict(os.environ), model, keeps_programs)
      timings = comparison.time()
    found[model] = {"timings": {name: timing.record() for name, timing in timings.items()}}
  return found


def measure_run(baseline: str, flags: Sequence[str], rules: Rules) -> dict[str, Any]:
  with Comparison(rules) as comparison:
    comparison.enter("ours", "launches:Run", dict(os.environ), flags)
    comparison.enter("baseline", "launches:Run", {**os.environ, "PYTHONPATH": baseline}, flags)
    timings = comparison.time()
    cpu, accuracy = (
      {name: comparison.ask(name, figure) for name in timings}
      for figure in ("cpu_seconds", "accuracy")
    )
  return {
    "baseline": baseline,
    "cpu_seconds": cpu,
    "accuracy": accuracy,
    "timings": {name: timing.record() for name, timing in timings.items()},
    "cpu_time_ratio": statistics.median(cpu["ours"]) / statistics.median(cpu["baseline"]),
  }


class _Command:
  """It has the environment of `mvot bench` itself, and not the one that contenders get."""

  compile_seconds = 0.0  # Its times include compiling.

  def __init__(self, environment: Mapping[str, str]):
    self._environment, self._folder = environment, tempfile.TemporaryDirectory()

  def device_peak_bytes(self) -> int:
    return peak_bytes(resource.RUSAGE_CHILDREN)

  def rest(self) -> None:
    """Its process has ended."""

  def platform(self) -> str:
    return "any"

  def _new_folder(self) -> pathlib.Path:
    return pathlib.Path(tempfile.mkdtemp(dir=self._folder.name))

  def _launch(self, programs: pathlib.Path, *arguments: str) -> pathlib.Path:
    """Returns the command's output folder."""
    folder = self._new_folder()
    done = subprocess.run(
      [sys.executable, "-c", _MVOT, *arguments, "--out=out"],
      cwd=folder,
      env={**self._environment, "JAX_COMPILATION_CACHE_DIR": str(programs)},
      capture_output=True,
      text=True,
      check=False,
    )
    if done.returncode:
      cause = done.stderr.strip().rpartition("\n")[2]
      raise OSError(f"mvot {arguments[0]} ended with status {done.returncode}: {cause}")
    return folder / "out"


class Solve(_Command):
  def __init__(self, environment: Mapping[str, str], model: str, keeps_programs: bool):
    super().__init__(environment)
    self._model, self._seed = model, 0
    self._programs = self._new_folder() if keeps_programs else None

  def check(self) -> None:
    self.run()

  def run(self) -> None:
    flags = f"--model={self._model}", f"--seed={self._seed}"
    self._launch(self._programs or self._new_folder(), "solve", *flags)
    self._seed += 1


class Run(_Command):
  """As on a fresh machine, with no compiled program at hand."""

  def __init__(self, environment: Mapping[str, str], flags: Sequence[str]):
    super().__init__(environment)
    self._flags, self._cpu_seconds, self._accuracy = flags, list[float](), list[float]()

  def check(self) -> None:
    self._launch(self._new_folder(), "run", "--help")  # Python's files get into memory.

  def run(self) -> None:
    start = _cpu_seconds_of_children()
    out = self._launch(self._new_folder(), "run", *self._flags)
    self._cpu_seconds.append(_cpu_seconds_of_children() - start)
    self._accuracy.append(files.read_json(out / "metrics.json")["accuracy"])

  def cpu_seconds(self) -> list[float]:
    return self._cpu_seconds

  def accuracy(self) -> list[float]:
    return self._accuracy


def _cpu_seconds_of_children() -> float:
  used = resource.getrusage(resource.RUSAGE_CHILDREN)
  return used.ru_utime + used.ru_stime
