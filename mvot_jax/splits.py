"""The rule that gives a problem its split, and even samples of a split."""

import enum
import hashlib
from collections.abc import Sequence
from typing import TypeVar

_T = TypeVar("_T")

SPLITS = ("train", "validation", "test")


class SplitRules(enum.IntEnum):
  """The rules that divide data into splits. A run resumes under the rules that it began with."""

  ORIGINAL = 1  # For runs begun before version 0.3. They can let test prompts into training.
  DISJOINT = 2


def split_of_key(key: str) -> str:
  """Returns a key's split: 80% are train, 10% validation and 10% test, on any machine."""
  digest = hashlib.sha256(key.encode()).digest()
  return {0: "test", 1: "validation"}.get(int.from_bytes(digest[:8], "big") % 10, "train")


def problem_key(identity: str, actions: Sequence[str]) -> str:
  """Returns the key of a first state with a list of actions."""
  return f"{identity} {','.join(actions)}"


def spread(items: Sequence[_T], count: int) -> list[_T]:
  """Takes up to `count` items at even intervals, since files are often in order of grid size."""
  count = min(count, len(items))
  return [items[index * len(items) // count] for index in range(count)]
