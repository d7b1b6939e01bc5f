"""What the samplers of models with a local rule share. They need no KV cache.

Each turns a client's requests into small queries, and answers those of many clients in one round.
"""

import collections
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Int

from mvot_jax.model import hardware
from mvot_jax.sampling.clients import Reply
from mvot_jax.sampling.decode_loop import Skeleton

_Result = TypeVar("_Result")


def run_in_rounds(
  traces: Sequence[Generator[Any, Any, _Result]],
  at_once: int,
  answer: Callable[[dict[int, Any]], dict[int, Any]],
) -> Iterator[tuple[int, _Result]]:
  """Yields each trace's index and result when it ends. `answer` takes their queries, by index."""
  waiting = collections.deque(range(len(traces)))
  answers: dict[int, Any] = {}
  while answers or waiting:
    while waiting and len(answers) < at_once:
      answers[waiting.popleft()] = None
    queries = {}
    for number, each in answers.items():
      try:
        queries[number] = traces[number].send(each)
      except StopIteration as ended:
        yield number, ended.value
    answers = answer(queries)


def make_reply(
  tokens: list[int], log_probs: list[float], room: int, stop: int, passes: int
) -> Reply:
  """Returns the reply of as many tokens as there is room for, without its stop token."""
  tokens, log_probs = tokens[: max(room, 0)], log_probs[: max(room, 0)]
  has_stopped = tokens[-1:] == [stop]
  kept = tokens[:-1] if has_stopped else tokens
  return Reply(kept, has_stopped, passes, sum(log_probs), log_probs)


@functools.lru_cache(maxsize=32)
def jit_pass(skeleton: Skeleton, dtype: np.dtype, function: Callable[..., Any]) -> Any:
  """Returns a function of a model and its config, jitted, that takes the weights in their place."""

  def on_weights(weights: Sequence[jax.Array], *arguments: Any) -> Any:
    transformer = skeleton.with_weights(weights)
    with hardware.exact_products(dtype):
      return function(transformer, transformer.config, *arguments)

  profile = hardware.current_profile()
  options = {**profile.compiler_options, **profile.tiny_decoding_options}
  return jax.jit(on_weights, compiler_options=options)


@functools.lru_cache(maxsize=64)
def neighbour_indices(frame: bytes, canvas: bytes, window: int) -> Int[np.ndarray, "N W"]:
  """Returns where each cell of a canvas has its neighbours in a frame, or -1 if it lacks one.

  Each of the two is given as a byte for each code, which is 1 where the code ends a row.
  """
  frame_cells, canvas_cells = rows_and_columns(frame), rows_and_columns(canvas)
  side = 2 * window + 1
  grid = np.full(np.concatenate([frame_cells, canvas_cells], axis=1).max(axis=1) + side, -1)
  grid[tuple(frame_cells + window)] = np.arange(len(frame))
  offsets = np.stack(np.divmod(np.arange(side**2), side))
  return grid[tuple(canvas_cells[:, :, None] + offsets[:, None])]


@functools.lru_cache(maxsize=64)
def rows_and_columns(row_ends: bytes) -> Int[np.ndarray, "2 N"]:
  """Returns the cell of each code of a frame, given a byte for each that is 1 at a row's end."""
  is_end = np.frombuffer(row_ends, bool)
  rows = np.cumsum(is_end) - is_end
  return np.stack([rows, np.arange(len(rows)) - np.searchsorted(rows, rows)])
