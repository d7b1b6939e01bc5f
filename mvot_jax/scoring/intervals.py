"""How sure a measured share or mean is."""

import statistics
from collections.abc import Sequence


def wilson_interval(successes: float, count: int) -> tuple[float, float]:
  """The 95% interval of a proportion. Unlike the normal one, it holds near 0 and 1."""
  from scipy import stats  # It takes 70 MB, and most commands compute no interval.

  low, high = stats.binomtest(int(successes), count).proportion_ci(method="wilson")
  return float(low), float(high)


def t_interval(values: Sequence[float]) -> tuple[float, float]:
  """The 95% interval of the mean of two or more values."""
  from scipy import stats

  mean, error = statistics.fmean(values), statistics.stdev(values) / len(values) ** 0.5
  reach = float(stats.t.ppf(0.975, len(values) - 1)) * error
  return mean - reach, mean + reach
