"""The outcome of one check."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike


@dataclasses.dataclass(frozen=True)
class Check:
  name: str
  passed: bool
  detail: str


def within(name: str, error: float, tolerance: float) -> Check:
  """An error of NaN fails."""
  return Check(name, bool(error <= tolerance), f"off by {error:.1e}, of {tolerance:.0e} allowed")


def relative_error(found: Sequence[ArrayLike], expected: Sequence[ArrayLike]) -> float:
  """The worst of the arrays' largest differences, each as a share of its largest value."""
  pairs = [np.array(pair, np.float64) for pair in zip(found, expected, strict=True)]
  return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))
