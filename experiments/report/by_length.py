"""Planners' shortest paths against the length of the path, as a plot."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from mvot_jax.experiments.report import figures
from mvot_jax.experiments.report.escapes import for_plots


def draw_by_length(runs: Mapping[str, Sequence[Mapping[str, Any]]]) -> bytes:
  """Each label has the metrics of its seeds, on one test set. A band spans the seeds."""
  figure, (axes,) = figures.with_panels(1)
  first = next(iter(runs.values()))[0]["by_length"]
  lengths = list(map(int, first))
  for (label, seeds), marker in zip(runs.items(), itertools.cycle("os^D"), strict=False):
    shares = 100 * np.array([[x["shortest"] for x in run["by_length"].values()] for run in seeds])
    axes.plot(lengths, shares.mean(axis=0), marker=marker, label=for_plots(label))
    axes.fill_between(lengths, shares.min(axis=0), shares.max(axis=0), alpha=0.2)
  rule = [100 * each["towards_goal"] for each in first.values()]
  axes.plot(lengths, rule, "--", color="grey", label="walking towards the goal")
  axes.set(xlabel="moves in a shortest path", ylabel="shortest paths found, %", ylim=(-3, 103))
  axes.xaxis.set_major_locator(MaxNLocator(integer=True))
  return figures.png_of(figures.with_legend(figure))
