"""Timing contenders against each other, each in its own process and so with its own peak memory.

This module imports neither JAX nor PyTorch, since every contender's process loads it.
"""

import concurrent.futures
import contextlib
import multiprocessing
import pathlib
import pkgutil
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

from mvot_jax.experiments import host
from mvot_jax.io import files

_MVOT = "import sys; from mvot_jax.experiments.cli import main; sys.exit(main())"


class Contender:
  """One side of a comparison. It is built and run in a worker process."""

  compile_seconds = 0.0
  platform = "any"  # JAX's name for its kind of device.

  def warm_up(self) -> Any:
    """Runs once untimed, so that compiling is done, and returns outputs to check against rivals."""
    return self.run()

  def run(self) -> Any:
    """Does the work that is timed."""
    raise NotImplementedError

  def peak_bytes(self) -> int:
    """Returns the most memory that it has used: the device's, or on a CPU the process's."""
    return _max_resident_bytes(resource.RUSAGE_SELF)

  def release_memory(self) -> None:
    """Frees device memory before a rival runs. By default it does nothing."""


class Comparison(contextlib.ExitStack):
  """A set of named contenders, whose processes end with the `with` block."""

  def __init__(self, repeats: int):
    super().__init__()
    self._repeats = repeats
    self._workers: dict[str, concurrent.futures.Executor] = {}
    self._first_seconds: dict[str, float] = {}

  def add(self, name: str, kind: str, *arguments: Any) -> Any:
    """Builds a contender in a new process, and returns the result of its `warm_up`.

    `kind` names its class, as in "peer:PeerTraining", so that the peer's process need not import
    JAX, nor ours PyTorch.
    """
    spawn = multiprocessing.get_context("spawn")
    worker = concurrent.futures.ProcessPoolExecutor(1, spawn, host.prepare_contender)
    self._workers[name] = self.enter_context(worker)
    self._submit(name, _build_contender, kind, arguments)
    platforms = sorted({self.get(rival, "platform") for rival in self._workers})
    require(len(platforms) == 1, f"JAX and PyTorch are installed for {' and '.join(platforms)}")
    self._first_seconds[name], result = self._submit(name, _time_method, "warm_up")
    return result

  def call(self, name: str, method: str) -> Any:
    """Calls a contender's method, and returns its result."""
    return self._submit(name, _time_method, method)[1]

  def get(self, name: str, attribute: str) -> Any:
    """Returns a contender's attribute."""
    return self._submit(name, _get_attribute, attribute)

  def time(self) -> dict[str, dict[str, Any]]:
    """Times each contender's `run`, and returns the `timings` of bench.json.

    The contenders take turns, so that any slowdown of the machine affects all of them alike.
    """
    samples: dict[str, list[float]] = {name: [] for name in self._workers}
    for name in tqdm([*samples] * self._repeats, "timing", leave=False, disable=None):
      samples[name].append(self._submit(name, _time_method, "run")[0])
    return {
      name: {
        "median_seconds": statistics.median(seconds),
        "spread": (max(seconds) - min(seconds)) / statistics.median(seconds),
        "seconds": seconds,
        "first_seconds": self._first_seconds[name],
        "compile_seconds": self.get(name, "compile_seconds"),
        "peak_bytes": self.call(name, "peak_bytes"),
      }
      for name, seconds in samples.items()
    }

  def _submit(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
      return self._workers[name].submit(function, *arguments).result()
    except concurrent.futures.BrokenExecutor as error:
      raise OSError(f"the process for {name} died, perhaps for lack of memory") from error


def require(agrees: object, difference: str) -> None:
  """Raises an error that names the `difference`, unless the contenders agree."""
  if not agrees:
    raise FloatingPointError(f"the contenders disagree, so they were not timed: {difference}")


_contender: Contender  # Each worker process has one.


def _build_contender(kind: str, arguments: tuple[Any, ...]) -> None:
  global _contender
  _contender = pkgutil.resolve_name(f"{__package__}.{kind}")(*arguments)


def _get_attribute(name: str) -> Any:
  return getattr(_contender, name)


def _time_method(method: str) -> tuple[float, Any]:
  start = time.perf_counter()
  result = getattr(_contender, method)()
  seconds = time.perf_counter() - start
  _contender.release_memory()
  return seconds, result


def _max_resident_bytes(who: int) -> int:
  return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class _Command(Contender):
  """A whole `mvot` command in a new process. Its times include compiling.

  The command gets the environment variables of `mvot bench`, not those of a contender's process.
  """

  def __init__(self, environment: Mapping[str, str]):
    self._environment = environment
    self._scratch = tempfile.TemporaryDirectory()

  def peak_bytes(self) -> int:
    return _max_resident_bytes(resource.RUSAGE_CHILDREN)

  def _new_folder(self) -> str:
    return tempfile.mkdtemp(dir=self._scratch.name)

  def _launch(self, *arguments: str, compilation_cache: str = "") -> pathlib.Path:
    """Runs a command, by default with no compiled programs, and returns its output folder."""
    folder = self._new_folder()
    cache = compilation_cache or self._new_folder()
    done = subprocess.run(
      [sys.executable, "-c", _MVOT, *arguments, "--out=out"],
      cwd=folder,
      env={**self._environment, "JAX_COMPILATION_CACHE_DIR": cache},
      capture_output=True,
      text=True,
    )
    if done.returncode:
      cause = done.stderr.strip().rpartition("\n")[2]
      raise OSError(f"mvot {arguments[0]} ended with status {done.returncode}: {cause}")
    return pathlib.Path(folder, "out")


class SolveCommand(_Command):
  """`mvot solve`, on another problem each time."""

  def __init__(self, environment: Mapping[str, str], model: str, keeps_programs: bool):
    super().__init__(environment)
    self._model = model
    self._seed = 0
    self._cache = self._new_folder() if keeps_programs else ""

  def run(self) -> None:
    flags = f"--model={self._model}", f"--seed={self._seed}"
    self._launch("solve", *flags, compilation_cache=self._cache)
    self._seed += 1


class RunCommand(_Command):
  """`mvot run` as on a fresh machine. It keeps the CPU time and the accuracy of each run."""

  def __init__(self, environment: Mapping[str, str], flags: Sequence[str]):
    super().__init__(environment)
    self._flags = flags
    self.cpu_seconds: list[float] = []
    self.accuracy: list[float] = []

  def warm_up(self) -> None:
    """Runs only `mvot run --help`, which loads Python's files into the system's file cache."""
    self._launch("run", "--help")

  def run(self) -> None:
    start = _cpu_seconds_of_children()
    out = self._launch("run", *self._flags)
    self.cpu_seconds.append(_cpu_seconds_of_children() - start)
    self.accuracy.append(files.read_json(out / "metrics.json")["accuracy"])


def _cpu_seconds_of_children() -> float:
  used = resource.getrusage(resource.RUSAGE_CHILDREN)
  return used.ru_utime + used.ru_stime
