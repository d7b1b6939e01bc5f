"""How sure a measured share is."""


def wilson_interval(successes: float, count: int) -> tuple[float, float]:
  """The 95% interval of a proportion. Unlike the normal one, it holds near 0 and 1."""
  from scipy import stats  # It takes 70 MB, and most commands compute no interval.

  low, high = stats.binomtest(int(successes), count).proportion_ci(method="wilson")
  return float(low), float(high)
