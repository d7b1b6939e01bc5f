"""Putting many problems to a hosted model, and scoring those that it got to answer."""

import concurrent.futures
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

from tqdm.auto import tqdm

from mvot_jax.environments.protocol import Problem
from mvot_jax.evaluation.metrics import wilson_interval
from mvot_jax.hosted.client import RequestFailed
from mvot_jax.hosted.modes import Conversation

FORMAT_VERSION = 1
_FAILURES_IN_A_ROW = 8  # Then the server is down or refuses this kind of request: stop asking.


@dataclasses.dataclass(frozen=True)
class Outcome:
  problem: Problem
  conversation: Conversation | None
  failure: str | None = None


def ask_all(
  problems: Sequence[Problem], converse: Callable[[Problem], Conversation], concurrency: int
) -> list[Outcome]:
  """Returns an outcome for each problem, in order."""
  given_up, failures = threading.Event(), list[str]()

  def one(problem: Problem) -> Outcome:
    if given_up.is_set():
      return Outcome(problem, None, "not asked, after other requests had failed")
    try:
      conversation = converse(problem)
    except RequestFailed as error:
      failures.append(str(error))
      if error.is_fatal or len(failures) >= _FAILURES_IN_A_ROW:
        given_up.set()
      return Outcome(problem, None, str(error))
    failures.clear()
    return Outcome(problem, conversation)

  pool = concurrent.futures.ThreadPoolExecutor(concurrency)
  try:
    return list(tqdm(pool.map(one, problems), "asking", len(problems), leave=False, disable=None))
  finally:
    pool.shutdown(wait=False, cancel_futures=True)  # After Ctrl-C, let the caller close the client.


def summarize(outcomes: Sequence[Outcome]) -> dict[str, Any]:
  """A failed request is left out. A reply with no answer in it counts as wrong."""
  answers = [(o.conversation.answer, o.problem.answer) for o in outcomes if o.conversation]
  right = sum(given == true for given, true in answers)
  return {
    "format_version": FORMAT_VERSION,
    "count": len(answers),
    "accuracy": right / len(answers) if answers else None,
    "accuracy_interval": wilson_interval(right, len(answers)) if answers else None,
    "unanswered": sum(given is None for given, _ in answers),
    "failed": len(outcomes) - len(answers),
  }
