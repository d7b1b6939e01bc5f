"""95% confidence intervals of proportions, means and differences."""

import math
import statistics
from collections.abc import Iterable, Sequence

Interval = tuple[float, float]

_Z = statistics.NormalDist().inv_cdf(0.975)
_BISECTIONS = 50


def wilson_interval(successes: float, count: int) -> Interval:
  """Returns Wilson's interval of a proportion. Unlike the normal one, it holds near 0 and 1."""
  share = float(successes) / count
  centre = share + _Z**2 / (2 * count)
  scale = 1 + _Z**2 / count
  half_width = _Z * (share * (1 - share) / count + (_Z / (2 * count)) ** 2) ** 0.5
  low = (centre - half_width) / scale if share else 0.0
  high = (centre + half_width) / scale if share < 1 else 1.0
  return low, high


def t_interval(values: Sequence[float]) -> Interval | None:
  """Returns Student's interval of the mean, or None for fewer than two distinct values."""
  from scipy import stats  # It takes seconds to import, and most commands need none of it.

  if len(values) < 2 or math.isclose(min(values), max(values), abs_tol=1e-12):
    return None
  mean = statistics.fmean(values)
  error = statistics.stdev(values) / len(values) ** 0.5
  half_width = float(stats.t.ppf(0.975, len(values) - 1)) * error
  return mean - half_width, mean + half_width


def paired_interval(gaps: Sequence[float]) -> Interval:
  """Returns Tango's score interval of the difference of two accuracies on the same problems.

  Each gap is one problem's: 1 if only the first was right, -1 if only the second, and else 0. It
  may be a mean of those over seeds. Unlike a t interval, this stays wide when few problems differ.
  """
  count, net = len(gaps), sum(gaps)
  differing = max(sum(gap**2 for gap in gaps), abs(net))  # For means too, this gives the variance.
  wins, losses = (differing + net) / 2, (differing - net) / 2

  def is_plausible(difference: float) -> bool:
    # The likeliest share of losses, given this difference, solves a quadratic equation.
    b = (2 * count - wins + losses) * difference - wins - losses
    c = -losses * difference * (1 - difference)
    lost = (math.sqrt(max(b * b - 8 * count * c, 0)) - b) / (4 * count)
    variance = count * (2 * lost + difference * (1 - difference))
    return (wins - losses - count * difference) ** 2 <= _Z**2 * variance

  def bisect_towards(outside: float) -> float:
    inside = (wins - losses) / count
    for _ in range(_BISECTIONS):
      middle = (inside + outside) / 2
      inside, outside = (middle, outside) if is_plausible(middle) else (inside, middle)
    return inside

  return bisect_towards(-1.0), bisect_towards(1.0)


def unpaired_interval(share: float, count: int, other: float, other_count: int) -> Interval:
  """Returns Newcombe's interval of `share - other`, which combines their Wilson intervals."""
  low, high = wilson_interval(share * count, count)
  other_low, other_high = wilson_interval(other * other_count, other_count)
  down = math.hypot(share - low, other_high - other)
  up = math.hypot(high - share, other - other_low)
  return share - other - down, share - other + up


def unseen_interval(value: float, count: int, least: float, most: float) -> Interval:
  """Returns the narrowest interval that a mean over so many problems can claim.

  Even if all `count` problems score the same, the sample may have missed a rare kind of problem
  that scores `least` or `most`.
  """
  _, missed = wilson_interval(0, count)
  return value + missed * (least - value), value + missed * (most - value)


def span(intervals: Iterable[Interval | None]) -> Interval | None:
  """Returns the smallest interval that covers the given ones, or None if there are none."""
  ends = [end for interval in intervals if interval for end in interval]
  return (min(ends), max(ends)) if ends else None
