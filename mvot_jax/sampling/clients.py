"""What a sampler is asked and what it answers, and the queue of the clients that ask."""

import collections
import dataclasses
import functools
from collections.abc import Generator, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Int

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
  """A client's request that the sampler continue a context."""

  context: Sequence[int]
  grammar_states: range  # The indices into `Grammar.kinds` that the reply runs through.
  draft: Sequence[int] = ()  # A guess at the reply. It changes the time taken and nothing else.
  canvas: Sequence[int] = ()  # What the model reads in place of the reply's first tokens.
  forced: Sequence[int] = ()  # A whole reply of words, with its stop token, that is only scored.
  sample: int = 0  # Requests that differ only in this get independent replies.
  # The vectors of the context's latent ids. If they are set, the reply has `hidden`.
  vectors: Sequence[np.ndarray] | None = None

  @functools.cached_property
  def context_array(self) -> Int[np.ndarray, " N"]:
    """The context, in a form that is quick to compare."""
    return np.fromiter(self.context, np.int32, len(self.context))


class Reply(NamedTuple):
  """The continuation that the sampler wrote for a request."""

  tokens: list[int]
  has_stopped: bool  # False if it ran out of grammar states, or the model out of positions.
  passes: int
  log_probability: float = 0.0
  token_log_probs: Sequence[float] = ()  # At the sampling temperature, with the stop token's.
  hidden: np.ndarray | None = None  # The last layer's state before the last token.


Client = Generator[Request, Reply, _Result]  # A rollout, as the sampler sees it.


class ClientQueue(Generic[_Result]):
  """Numbered clients, which samplers start in order. More may come while others are served."""

  def __init__(self, clients: Iterable[Client[_Result]] = ()):
    self._clients = dict(enumerate(clients))
    self._count = len(self._clients)
    self._finished: list[tuple[int, _Result]] = []
    self.unstarted = collections.deque(self._clients)

  @property
  def unfinished(self) -> int:
    """How many clients have not ended."""
    return len(self._clients)

  def add(self, client: Client[_Result]) -> None:
    """Adds a client, with the next number."""
    self._clients[self._count] = client
    self.unstarted.append(self._count)
    self._count += 1

  def next_request(self, number: int, reply: Reply | None = None) -> Request | None:
    """Sends a client the reply to its last request, and returns its next one, if it has any."""
    try:
      return self._clients[number].send(reply)  # type: ignore[arg-type]
    except StopIteration as ended:
      del self._clients[number]
      self._finished.append((number, ended.value))
      return None

  def take_finished(self) -> list[tuple[int, _Result]]:
    """Returns the number and the result of each client that has ended since the last call."""
    finished, self._finished = self._finished, []
    return finished
