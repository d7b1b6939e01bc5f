"""Intervals that stay honest on few problems."""

import itertools

import pytest
from scipy import optimize, stats

from mvot_jax import intervals
from mvot_jax.experiments.report.table import Mean, Share


def gaps(wins, losses, count):
  return [1] * wins + [-1] * losses + [0] * (count - wins - losses)


def score_statistic(wins, losses, count, difference):
  """Tango's, with the likeliest share of losses found by search."""

  def unlikelihood(lost):
    shares = [lost + difference, lost, 1 - 2 * lost - difference]
    return -stats.multinomial.logpmf([wins, losses, count - wins - losses], count, shares)

  bounds = max(0, -difference), (1 - difference) / 2
  lost = optimize.minimize_scalar(unlikelihood, bounds=bounds, options={"xatol": 1e-9}).x
  variance = count * (2 * lost + difference * (1 - difference))
  return (wins - losses - count * difference) / variance**0.5


@pytest.mark.parametrize("counts", [(0, 0, 5), (1, 0, 5), (3, 7, 40), (30, 10, 100)])
def test_a_paired_interval_ends_where_the_score_test_rejects(counts):
  found = [score_statistic(*counts, end) for end in intervals.paired_interval(gaps(*counts))]
  assert found == pytest.approx([1.96, -1.96], abs=1e-3)


@pytest.mark.parametrize(("won", "lost"), [(0.1, 0.0), (0.3, 0.3), (0.05, 0.5), (0.9, 0.0)])
def test_a_paired_interval_on_five_problems_covers_the_truth(won, lost):
  covered = 0.0
  for wins, losses in itertools.product(range(6), repeat=2):
    if wins + losses <= 5:
      low, high = intervals.paired_interval(gaps(wins, losses, 5))
      chance = stats.multinomial.pmf(
        [wins, losses, 5 - wins - losses], 5, [won, lost, 1 - won - lost]
      )
      covered += chance * (low <= won - lost <= high)
  assert covered > 0.9


def test_one_model_right_on_all_and_the_other_on_none():
  assert intervals.paired_interval([1] * 5) == pytest.approx((0.1310, 1), abs=1e-4)


def test_an_unpaired_interval_matches_newcombes_example():
  found = intervals.unpaired_interval(56 / 70, 70, 48 / 80, 80)
  assert found == pytest.approx((0.0524, 0.3339), abs=1e-4)


@pytest.mark.parametrize("values", [[0.5], [2.0, 2.0], [0.7 - 0.6, 0.3 - 0.2], [0.0, 1e-17]])
def test_values_with_no_spread_have_no_t_interval(values):
  assert intervals.t_interval(values) is None


def test_rounding_does_not_close_an_interval():
  assert str(Share.of(20000, 20000)) == "100.00 (99.98 to 100.00)"
  assert str(Mean(1000.0, (999.9, 1000.1))) == "1000 (999.9 to 1000)"
  assert str(Share(0.5, (0.25, 0.75))) == "50.0 (25.0 to 75.0)"
