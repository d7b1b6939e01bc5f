"""Threads that Ctrl-C need not wait for. Python joins a `ThreadPoolExecutor`'s before it exits."""

import concurrent.futures
import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Workers:
  """For one call of `map`."""

  def __init__(self, count: int):
    self._count = count
    self._calls = queue.SimpleQueue[Callable[[], object]]()  # For the thread that is in `map`.
    self._is_over = threading.Event()

  def map(
    self, work: Callable[[_Item], _Result], items: Sequence[_Item], on_done: Callable[[], object]
  ) -> list[_Result]:
    """Returns the results in order. One worker is the calling thread itself."""
    results, waiting = dict[int, _Result](), queue.SimpleQueue[int]()
    for index in range(len(items)):
      waiting.put(index)

    def finish(index: int, get: Callable[[], _Result]) -> None:
      results[index] = get()
      on_done()

    def serve() -> None:
      with contextlib.suppress(queue.Empty):
        while not self._is_over.is_set():
          index, future = waiting.get_nowait(), concurrent.futures.Future[_Result]()
          try:
            future.set_result(work(items[index]))
          except BaseException as error:
            future.set_exception(error)
          self._calls.put(functools.partial(finish, index, future.result))

    try:
      if self._count == 1:
        for index, item in enumerate(items):
          finish(index, functools.partial(work, item))
      for _ in range(min(self._count, len(items) - len(results))):
        threading.Thread(target=serve, daemon=True).start()
      while len(results) < len(items):
        self._calls.get()()
    finally:
      self._is_over.set()
    return [results[index] for index in range(len(items))]

  def in_caller(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Has the thread that is in `map` make a worker's call. JAX must run there.

    Ctrl-C reaches only that thread, and a worker that is in JAX at exit aborts the process.
    """
    if self._count == 1:
      return function(*arguments)
    future = concurrent.futures.Future[_Result]()
    self._calls.put(lambda: future.set_result(function(*arguments)))
    while not concurrent.futures.wait([future], timeout=1).done:
      if self._is_over.is_set():
        raise concurrent.futures.CancelledError
    return future.result()
