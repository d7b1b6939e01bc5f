"""The paper's Figures 2 and 3, with 95% intervals."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.figure import Figure

from mvot_jax.experiments.probe import arms, statistics
from mvot_jax.experiments.probe.tables import Series
from mvot_jax.experiments.report.escapes import for_plots
from mvot_jax.experiments.report.figures import with_legend, with_panels
from mvot_jax.experiments.report.table import Share

_MARKERS = "osD^v<>"


def by_depth(series: Sequence[Series]) -> Figure:
  """Figure 2. Controls are dashed, in their method's colour."""
  figure, (axes,) = with_panels(1, height=4.8)
  shown = [each for each in series if each.method not in (arms.ORACLE, statistics.FALLBACK)]
  colours = list(dict.fromkeys((each.model, each.method.split("+")[0]) for each in shown))
  for index, each in enumerate(shown):
    groups, (method, *controls) = each.by_depth(), each.method.split("+")
    values, errors = _bars([t.is_right for t in group] for group in groups.values())
    model = f"{each.model}: " * (len({model for model, _ in colours}) > 1)
    axes.errorbar(
      np.array(list(groups)) + 0.3 * (index / len(shown) - 0.5),  # Or equal ones hide each other.
      values,
      errors,
      fmt=_MARKERS[index % len(_MARKERS)] + ("--" if controls else "-"),
      color=f"C{colours.index((each.model, method))}",
      elinewidth=0.7,
      label=for_plots(f"{model}{each.label}"),
    )
  depths = sorted({depth for each in shown for depth in each.by_depth()})
  axes.set(xlabel="depth", ylabel="accuracy", xticks=depths, ylim=(-0.03, 1.03))
  return with_legend(figure)


def switch_by_step(series: Sequence[Series]) -> Figure | None:
  """Figure 3, for the first model that has both arms, at its greatest depth."""
  if not (oracle := next((each for each in series if each.method == arms.ORACLE), None)):
    return None
  depth, switched = max(oracle.by_depth().items())
  own = {each.method: each.transcripts for each in series if each.model == oracle.model}
  text, vision = ([t for t, _ in statistics.pairs(own[m], switched)] for m in ("text_mm", "vis_mm"))
  steps, count = np.arange(depth + 1), len(switched)
  of_text, of_switch, of_vision = (
    [
      count * part
      for part in _bars([t.turns[k].error is None for t in group] for k in steps.tolist())
    ]
    for group in (text, switched, vision)
  )
  figure, (axes,) = with_panels(1)
  axes.bar(steps, of_text[0], color="C0", label="text_mm")
  added = of_switch[0] - of_text[0]
  axes.bar(steps, added, bottom=of_text[0], color="C2", label="added by the oracle switch")
  for shift, (values, errors) in ((-0.2, of_text), (0.2, of_switch)):
    axes.errorbar(steps + shift, values, errors, fmt="none", color="black", elinewidth=0.8)
  axes.errorbar(steps, of_vision[0], of_vision[1], fmt="o-", color="C1", label="vis_mm")
  axes.set(xlabel=f"step, at depth {depth}", ylabel=f"right, of {count}", xticks=steps)
  axes.set_ylim(0, 1.03 * count)
  return with_legend(figure)


def _bars(groups: Iterable[Sequence[bool]]) -> tuple[np.ndarray, np.ndarray]:
  shares = [Share.of(sum(flags), len(flags)) for flags in groups]
  values = np.array([each.value for each in shares])
  return values, np.abs(np.array([each.interval for each in shares]).T - values)
