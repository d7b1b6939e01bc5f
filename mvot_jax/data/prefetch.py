"""Making batches in a thread, ahead of the device."""

import collections
import concurrent.futures
import itertools
from collections.abc import Callable, Generator, Iterable

from mvot_jax.sequences.rows import Batch

_AHEAD = 16  # Enough to cover the planning of a pool, which comes in one burst.


def prefetched(
  make: Callable[[int], Batch], numbers: Iterable[int]
) -> Generator[tuple[int, Batch], None, None]:
  """Yields each number with its batch. An error is raised when its batch is due, not sooner."""
  pool = concurrent.futures.ThreadPoolExecutor(1)
  ordered = ((number, pool.submit(make, number)) for number in numbers)
  try:
    queue = collections.deque(itertools.islice(ordered, _AHEAD))
    while queue:
      number, batch = queue.popleft()
      queue.extend(itertools.islice(ordered, 1))
      yield number, batch.result()
  finally:
    pool.shutdown(cancel_futures=True)
