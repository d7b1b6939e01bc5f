"""A progress bar for work that is quick for the built-in tasks, and may be slow for a user's."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm.auto import tqdm

_T = TypeVar("_T")
_QUIET_SECONDS = 3


def with_progress(items: Iterable[_T], what: str, total: int) -> Iterator[_T]:
  """Yields the items, and shows a bar once that has taken a few seconds, also in a log file."""
  with tqdm(items, what, total, leave=False, delay=_QUIET_SECONDS, mininterval=2) as bar:
    yield from bar
