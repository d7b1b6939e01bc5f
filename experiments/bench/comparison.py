"""Timing contenders against each other. Each has its own process, and so its own peak memory."""

import concurrent.futures
import contextlib
import dataclasses
import multiprocessing
import pkgutil
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from tqdm.auto import tqdm


class Contender(Protocol):
  compile_seconds: float

  def check(self) -> Any:
    """Compiles or warms up, and returns what must equal a rival's."""

  def run(self) -> None:
    """The work that is timed."""

  def device_peak_bytes(self) -> int | None:
    """None on a CPU."""

  def rest(self) -> None:
    """Frees what memory it can for a rival's turn."""

  def platform(self) -> str:
    """JAX's name for its kind of device."""


_contender: Contender  # In a worker process.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Timing:
  """`first_seconds` is the checked first call, which includes compilation and is no sample."""

  seconds: list[float]
  first_seconds: float
  compile_seconds: float
  peak_bytes: int

  @property
  def median(self) -> float:
    return statistics.median(self.seconds)

  def record(self) -> dict[str, Any]:
    spread = (max(self.seconds) - min(self.seconds)) / self.median
    return {"median_seconds": self.median, "spread": spread, **dataclasses.asdict(self)}


@dataclasses.dataclass(frozen=True)
class Rules:
  repeats: int
  prepare: Callable[[], None]  # Sets up each process, ours and the peer's alike.


class Comparison(contextlib.ExitStack):
  def __init__(self, rules: Rules):
    super().__init__()
    self._rules = rules
    self._workers: dict[str, concurrent.futures.Executor] = {}
    self._first_seconds: dict[str, float] = {}

  def enter(self, name: str, kind: str, *arguments: Any) -> Any:
    """Builds `kind`, such as "peer:Training", and returns the result of its `check`.

    A name, not a class, so that the peer's process need not import JAX, nor ours PyTorch.
    """
    spawn = multiprocessing.get_context("spawn")
    worker = concurrent.futures.ProcessPoolExecutor(1, spawn, self._rules.prepare)
    self._workers[name] = self.enter_context(worker)
    self._call(name, _build, kind, arguments)
    platforms = sorted({self.ask(rival, "platform") for rival in self._workers})
    require(len(platforms) == 1, f"JAX and PyTorch are installed for {' and '.join(platforms)}")
    self._first_seconds[name], checked = self._call(name, _timed, "check")
    return checked

  def ask(self, name: str, method: str) -> Any:
    return self._call(name, _timed, method)[1]

  def time(self) -> Mapping[str, Timing]:
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    seconds: dict[str, list[float]] = {name: [] for name in self._workers}
    for name in tqdm([*seconds] * self._rules.repeats, "timing", leave=False, disable=None):
      seconds[name].append(self._call(name, _timed, "run")[0])
    return {
      name: Timing(
        seconds=times, first_seconds=self._first_seconds[name], **self._call(name, _used)
      )
      for name, times in seconds.items()
    }

  def _call(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
      return self._workers[name].submit(function, *arguments).result()
    except concurrent.futures.BrokenExecutor as error:
      raise OSError(f"the process for {name} died, perhaps for lack of memory") from error


def require(agrees: object, difference: str) -> None:
  if not agrees:
    raise FloatingPointError(f"the contenders disagree, so they were not timed: {difference}")


def _build(kind: str, arguments: tuple[Any, ...]) -> None:
  global _contender
  _contender = pkgutil.resolve_name(f"{__package__}.{kind}")(*arguments)


def _timed(method: str) -> tuple[float, Any]:
  start = time.perf_counter()
  result = getattr(_contender, method)()
  seconds = time.perf_counter() - start
  _contender.rest()
  return seconds, result


def peak_bytes(who: int) -> int:
  """Of this process, or of its largest child."""
  return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _used() -> dict[str, Any]:
  peak = _contender.device_peak_bytes() or peak_bytes(resource.RUSAGE_SELF)
  return {"compile_seconds": _contender.compile_seconds, "peak_bytes": peak}
