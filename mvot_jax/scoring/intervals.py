"""How sure a measured share or mean is."""

import statistics
from collections.abc import Sequence


def wilson_interval(successes: float, count: int) -> tuple[float, float]:
  """The 95% interval of a proportion. Unlike the normal one, it holds near 0 and 1."""
  share, z = int(successes) / count, statistics.NormalDist().inv_cdf(0.975)
  centre, scale = share + z**2 / (2 * count), 1 + z**2 / count
  reach = z * (share * (1 - share) / count + (z / (2 * count)) ** 2) ** 0.5
  return (centre - reach) / scale if share else 0.0, (centre + reach) / scale if share < 1 else 1.0


def t_interval(values: Sequence[float]) -> tuple[float, float]:
  """The 95% interval of the mean of two or more values."""
  from scipy import stats  # It takes seconds to import, and most commands need none of it.

  mean, error = statistics.fmean(values), statistics.stdev(values) / len(values) ** 0.5
  reach = float(stats.t.ppf(0.975, len(values) - 1)) * error
  return mean - reach, mean + reach
