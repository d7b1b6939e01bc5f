"""Putting many problems to a model from several threads, and giving up when requests keep failing.

The threads are daemons, so that Ctrl-C need not wait for a reply. Python would join those of a
`ThreadPoolExecutor` before it exits.
"""

import collections
import concurrent.futures
import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from tqdm.auto import tqdm

from mvot_jax.experiments.hosted.replies import RequestFailed

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# After this many, the server is taken to be down or to refuse such requests.
_MAX_FAILURES_IN_A_ROW = 8
_NOT_ASKED = "not asked, after other requests had failed"


def ask_all(
  problems: Sequence[_Item],
  converse: Callable[[_Item], _Result],
  workers: "Workers",
  group_key: Callable[[_Item], Hashable] = lambda _: None,
) -> list[_Result | RequestFailed]:
  """Returns what `converse` gives for each problem, in order, or the failure that it raised.

  Many failures in a row skip the rest of their group, and a fatal one skips all other problems.
  """
  has_given_up = threading.Event()
  failures = collections.Counter[Hashable]()

  def ask_one(problem: _Item) -> _Result | RequestFailed:
    group = group_key(problem)
    if has_given_up.is_set() or failures[group] >= _MAX_FAILURES_IN_A_ROW:
      return RequestFailed(_NOT_ASKED)
    try:
      result = converse(problem)
    except RequestFailed as error:
      failures[group] += 1
      if error.is_fatal:
        has_given_up.set()
      return error
    if failures[group] < _MAX_FAILURES_IN_A_ROW:
      failures[group] = 0
    return result

  with tqdm(desc="asking", total=len(problems), leave=False, disable=None) as progress:
    return workers.map(ask_one, problems, progress.update)


def raise_failures(outcomes: Sequence[object]) -> None:
  """Raises OSError, with the first cause, if any outcome of `ask_all` is a failure."""
  if causes := [str(each) for each in outcomes if isinstance(each, RequestFailed)]:
    first = next(cause for cause in causes if cause != _NOT_ASKED)
    raise OSError(
      f"{first}; {len(causes)} of {len(outcomes)} problems are not scored, and the same "
      "command asks about them again"
    )


class Workers:
  """A pool of daemon threads that serves one call of `map`. A pool of one starts no thread."""

  def __init__(self, count: int):
    self._count = count
    # The thread that called `map` runs these calls.
    self._calls = queue.SimpleQueue[Callable[[], object]]()
    self._is_over = threading.Event()
    self._thread_state = threading.local()

  def map(
    self, work: Callable[[_Item], _Result], items: Sequence[_Item], on_done: Callable[[], object]
  ) -> list[_Result]:
    """Returns `work(item)` for each item, in order, and calls `on_done` as each finishes."""
    results: dict[int, _Result] = {}
    waiting = collections.deque(enumerate(items))

    def finish(index: int, get_result: Callable[[], _Result]) -> None:
      results[index] = get_result()
      on_done()

    def serve() -> None:
      self._thread_state.is_worker = True
      with contextlib.suppress(IndexError):  # No item is waiting.
        while not self._is_over.is_set():
          index, item = waiting.popleft()
          future = concurrent.futures.Future[_Result]()
          try:
            future.set_result(work(item))
          except BaseException as error:
            future.set_exception(error)
          self._calls.put(functools.partial(finish, index, future.result))

    try:
      if self._count == 1:
        for index, item in waiting:
          finish(index, functools.partial(work, item))
      else:
        for _ in range(min(self._count, len(items))):
          threading.Thread(target=serve, daemon=True).start()
      while len(results) < len(items):
        self._calls.get()()
    finally:
      self._is_over.set()
    return [results[index] for index in range(len(items))]

  def is_worker(self) -> bool:
    """Returns whether the current thread is one of the pool's."""
    return getattr(self._thread_state, "is_worker", False)

  def call_soon(self, function: Callable[[], object]) -> None:
    """Has the thread that called `map` run a function in its turn."""
    self._calls.put(function)

  def run_in_caller(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Runs a function, on behalf of a worker, in the thread that called `map`.

    JAX must run there: Ctrl-C reaches only that thread, and a worker that is in JAX at exit
    aborts the process.
    """
    if not self.is_worker():
      return function(*arguments)
    future = concurrent.futures.Future[_Result]()
    self.call_soon(lambda: future.set_result(function(*arguments)))
    return self.wait_for(future)

  def wait_for(self, future: concurrent.futures.Future[_Result]) -> _Result:
    """Returns a future's result, or raises if `map` ends first, so that no worker is stranded."""
    while not concurrent.futures.wait([future], timeout=1).done:
      if self._is_over.is_set():
        raise concurrent.futures.CancelledError
    return future.result()
