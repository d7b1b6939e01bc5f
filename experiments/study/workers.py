"""Running jobs side by side. Small models train faster on a core each than on all cores in turn."""

import concurrent.futures
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax

from mvot_jax.experiments import host

_Job = TypeVar("_Job")
_MOST = 8  # Each takes up to 2 GB.


def default_count() -> int:
  """An accelerator takes one job at a time."""
  return min(len(host.cores()), _MOST) if jax.default_backend() == "cpu" else 1


def run(
  work: Callable[[_Job], None], jobs: Sequence[_Job], count: int
) -> Iterator[tuple[_Job, float]]:
  """Yields each job as it finishes, with the seconds that it took."""
  if count == 1 or len(jobs) <= 1:
    yield from ((job, _timed(work, job)) for job in jobs)
    return
  context, cores = multiprocessing.get_context("spawn"), host.cores()
  seats = context.SimpleQueue()
  for index in range(count):
    seats.put(cores[index % len(cores)])
  pool = concurrent.futures.ProcessPoolExecutor(count, context, _take_seat, (seats,))
  try:
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Workers inherit this: we stop them.
    futures = {pool.submit(_timed, work, job): job for job in jobs}
    signal.signal(signal.SIGINT, handler)
    yield from ((futures[f], f.result()) for f in concurrent.futures.as_completed(futures))
  except concurrent.futures.BrokenExecutor:
    raise OSError("a worker was killed; if memory ran out, lower --workers") from None
  except BaseException:
    for child in multiprocessing.active_children():
      child.kill()  # Its last checkpoint is whole.
    raise
  finally:
    pool.shutdown(cancel_futures=True)


def _timed(work: Callable[[_Job], None], job: _Job) -> float:
  start = time.monotonic()
  work(job)
  jax.clear_caches()  # Or every cell's programs would stay in memory.
  return time.monotonic() - start


def _take_seat(seats: Any) -> None:
  host.prepare_worker(seats.get())
  jax.config.update("jax_num_cpu_devices", 1)
  threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
  """An orphan would go on writing to the folder that a new run resumes in."""
  parent = multiprocessing.parent_process()
  assert parent
  parent.join()
  os._exit(1)
