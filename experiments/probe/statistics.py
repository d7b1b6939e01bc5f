"""Comparing arms on the same stories."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import stats

from mvot_jax.experiments.probe.arms import ORACLE
from mvot_jax.experiments.probe.transcripts import Transcript, Turn

FALLBACK = "fallback"


@dataclasses.dataclass(frozen=True)
class Paired:
  """How many stories both arms got right, each alone, and neither."""

  both: int
  first: int
  second: int
  neither: int

  @property
  def p_value(self) -> float:
    """McNemar's exact test, two-sided."""
    differing = self.first + self.second
    return float(stats.binomtest(self.first, differing).pvalue) if differing else 1.0


def pairs(a: Sequence[Transcript], b: Sequence[Transcript]) -> list[tuple[Transcript, Transcript]]:
  others = {(each.id, each.story): each for each in b}
  return [(each, others[key]) for each in a if (key := (each.id, each.story)) in others]


def paired(a: Sequence[Transcript], b: Sequence[Transcript]) -> Paired:
  counts = collections.Counter((x.is_right, y.is_right) for x, y in pairs(a, b))
  return Paired(*(counts[x, y] for x in (True, False) for y in (True, False)))


def holm(p_values: Sequence[float]) -> list[float]:
  """Adjusts for making several tests (Holm, 1979)."""
  order = np.argsort(p_values)
  scaled = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
  return np.minimum(scaled, 1)[np.argsort(order)].tolist()


def switched(
  kind: str, text: Sequence[Transcript], vision: Sequence[Transcript]
) -> list[Transcript]:
  """Takes each step from the vision run where the text run's is wrong (the oracle) or unparsed.

  The runs are independent, so this is their union. Only the oracle needs the truth to choose.
  """

  def is_kept(turn: Turn) -> bool:
    return turn.error is None if kind == ORACLE else turn.predicted is not None

  def merged(a: Transcript, b: Transcript) -> Transcript:
    turns = [x if is_kept(x) else y for x, y in zip(a.turns, b.turns, strict=True)]
    return dataclasses.replace(a, method=kind, turns=turns)

  return [merged(a, b) for a, b in pairs(text, vision)]
