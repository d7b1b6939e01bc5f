"""Threads that Ctrl-C need not wait for. Python joins a `ThreadPoolExecutor`'s before it exits."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from tqdm.auto import tqdm

from mvot_jax.experiments.hosted.replies import RequestFailed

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


_Problem = TypeVar("_Problem")
_Conversation = TypeVar("_Conversation")
_FAILURES_IN_A_ROW = 8  # Then the server is down or refuses this kind of request: stop asking.
NOT_ASKED = "not asked, after other requests had failed"


@dataclasses.dataclass(frozen=True)
class Outcome(Generic[_Problem, _Conversation]):
  problem: _Problem
  conversation: _Conversation | None
  failure: str | None = None


def ask_all(
  problems: Sequence[_Problem],
  converse: Callable[[_Problem], _Conversation],
  workers: Workers,
  kind: Callable[[_Problem], Hashable] = lambda _: None,
) -> list[Outcome[_Problem, _Conversation]]:
  """Returns an outcome for each problem, in order. It gives up on each `kind` apart."""
  given_up, failures = threading.Event(), collections.Counter[Hashable]()

  def one(problem: _Problem) -> Outcome[_Problem, _Conversation]:
    if given_up.is_set() or failures[kind(problem)] >= _FAILURES_IN_A_ROW:
      return Outcome(problem, None, NOT_ASKED)
    try:
      conversation = converse(problem)
    except RequestFailed as error:
      failures[kind(problem)] += 1
      if error.is_fatal:
        given_up.set()
      return Outcome(problem, None, str(error))
    if failures[kind(problem)] < _FAILURES_IN_A_ROW:
      failures[kind(problem)] = 0
    return Outcome(problem, conversation)

  with tqdm(desc="asking", total=len(problems), leave=False, disable=None) as progress:
    return workers.map(one, problems, progress.update)


def raise_failures(outcomes: Sequence[Outcome[_Problem, _Conversation]]) -> None:
  if failures := [outcome.failure for outcome in outcomes if outcome.failure]:
    cause = next(failure for failure in failures if failure != NOT_ASKED)
    raise OSError(
      f"{cause}; {len(failures)} of {len(outcomes)} problems are not scored, and the same "
      "command asks about them again"
    )
