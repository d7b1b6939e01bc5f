"""The probe's report, with the paper's Figures 2 and 3."""

from collections.abc import Iterable, Sequence

import numpy as np
from etils import epath

from mvot_jax.experiments.hosted.replies import DEFAULT_TEMPERATURE
from mvot_jax.experiments.hosted.token_limit import TokenLimit
from mvot_jax.experiments.probe import arms, statistics, tables
from mvot_jax.experiments.probe.transcripts import Transcript
from mvot_jax.experiments.report import writer
from mvot_jax.experiments.report.table import Share, escape_plot_text
from mvot_jax.experiments.report.writer import Plot, add_legend, new_figure

REPORT, PICTURES = writer.REPORT, "pictures"
_MARKERS = "osD^v<>"


def notes(
  own: Sequence[Transcript], others: Sequence[Sequence[Transcript]], limit: TokenLimit
) -> list[str]:
  """Returns the warnings that a reader of the accuracy needs, such as of cut-off replies."""
  turns = [turn for each in own for turn in each.turns]
  cut_off, refused = (sum(turn.error == kind for turn in turns) for kind in ("cut_off", "refused"))
  outdated = sum(any(t.is_outdated for t in each.turns) for run in (own, *others) for each in run)
  counted = {
    f"{cut_off} of {len(turns)} replies were cut off, and are not right; {limit.advice}.": cut_off,
    f"{refused} of {len(turns)} replies were refused, and are not right.": refused,
    DEFAULT_TEMPERATURE: any(turn.has_default_temperature for turn in turns),
    f"{outdated} stories are from a release that could take reasoning for an answer; "
    "their own command scores them anew.": outdated,
  }
  return [note for note, count in counted.items() if count]


def write_report(
  out: epath.Path,
  series: Sequence[tables.Series],
  own: Sequence[Transcript],
  failed: int,
  notes: Sequence[str],
) -> None:
  """Writes the page, its tables and its plots. Only the transcripts of `own` are shown."""
  plots = list(filter(None, [plot_by_depth(series), plot_switch_by_step(series)]))
  model = own[0].model
  methods = {each.method for each in own}
  asked = [each for each in series if each.model == model and each.method in methods]
  values = {"model": model, "asked": asked, "failed": failed, "notes": notes}
  writer.write_page(out, "probe/probe", tables.all_tables(series), plots, "", **values)


def plot_by_depth(series: Sequence[tables.Series]) -> Plot:
  """Plots accuracy against depth (Figure 2). Controls are dashed, in their method's colour."""
  figure, (axes,) = new_figure(1, height=4.8)
  shown = [each for each in series if each.method not in (arms.ORACLE, statistics.FALLBACK)]
  colours = list(dict.fromkeys((each.model, each.method.split("+")[0]) for each in shown))
  has_several_models = len({each.model for each in shown}) > 1
  for index, each in enumerate(shown):
    groups = each.by_depth()
    method, *controls = each.method.split("+")
    values, errors = _shares_and_errors([t.is_right for t in group] for group in groups.values())
    label = f"{each.model}: {each.label}" if has_several_models else each.label
    offset = 0.3 * (index / len(shown) - 0.5)  # Equal values would hide each other.
    axes.errorbar(
      np.array(list(groups)) + offset,
      values,
      errors,
      fmt=_MARKERS[index % len(_MARKERS)] + ("--" if controls else "-"),
      color=f"C{colours.index((each.model, method))}",
      elinewidth=0.7,
      label=escape_plot_text(label),
    )
  depths = sorted({depth for each in shown for depth in each.by_depth()})
  axes.set(xlabel="depth", ylabel="accuracy", xticks=depths, ylim=(-0.03, 1.03))
  return Plot.from_figure("figure2", "Figure 2: accuracy by depth", add_legend(figure), ["png"])


def plot_switch_by_step(series: Sequence[tables.Series]) -> Plot | None:
  """Plots the right answers at each step (Figure 3).

  It shows the first model that has both arms, at its greatest depth.
  """
  oracle = next((each for each in series if each.method == arms.ORACLE), None)
  if not oracle:
    return None
  depth, switched = max(oracle.by_depth().items())
  own = {each.method: each.transcripts for each in series if each.model == oracle.model}
  text, vision = ([t for t, _ in statistics.pairs(own[m], switched)] for m in ("text_mm", "vis_mm"))
  steps, count = np.arange(depth + 1), len(switched)

  def count_right(group: Sequence[Transcript]) -> tuple[np.ndarray, np.ndarray]:
    by_step = ([t.turns[step].error is None for t in group] for step in range(depth + 1))
    shares, errors = _shares_and_errors(by_step)
    return count * shares, count * errors

  text_bars, switch_bars, vision_bars = map(count_right, (text, switched, vision))
  figure, (axes,) = new_figure(1)
  axes.bar(steps, text_bars[0], color="C0", label="text_mm")
  added = switch_bars[0] - text_bars[0]
  axes.bar(steps, added, bottom=text_bars[0], color="C2", label="added by the oracle switch")
  for shift, (values, errors) in ((-0.2, text_bars), (0.2, switch_bars)):
    axes.errorbar(steps + shift, values, errors, fmt="none", color="black", elinewidth=0.8)
  axes.errorbar(steps, vision_bars[0], vision_bars[1], fmt="o-", color="C1", label="vis_mm")
  axes.set(xlabel=f"step, at depth {depth}", ylabel=f"right, of {count}", xticks=steps)
  axes.set_ylim(0, 1.03 * count)
  title = "Figure 3: right answers at each step, with the oracle switch"
  return Plot.from_figure("figure3", title, add_legend(figure), ["png"])


def _shares_and_errors(groups: Iterable[Sequence[bool]]) -> tuple[np.ndarray, np.ndarray]:
  """Returns each group's share of true values, and the distances to its interval's two ends."""
  shares = [Share.of(sum(flags), len(flags)) for flags in groups]
  values = np.array([each.value for each in shares])
  return values, np.abs(np.array([each.interval for each in shares]).T - values)
