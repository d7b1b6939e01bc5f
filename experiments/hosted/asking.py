"""Putting many problems to a model, and giving up when its requests keep failing."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from tqdm.auto import tqdm

from mvot_jax.experiments.hosted.replies import RequestFailed
from mvot_jax.experiments.hosted.workers import Workers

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
