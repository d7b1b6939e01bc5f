"""The probe's report: the paper's Table 1 and Figures 2 and 3, and paired tests between arms.

Every share has a 95% Wilson interval.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from etils import epath
from scipy import stats

from mvot_jax.experiments.hosted.replies import TEMPERATURE_WARNING, TokenLimit
from mvot_jax.experiments.probe.dialogue import ERRORS, Transcript
from mvot_jax.experiments.probe.prompts import ORACLE, TRAINED
from mvot_jax.experiments.report import writer
from mvot_jax.experiments.report.table import PValue, Row, Share, Table, Value, escape_plot_text
from mvot_jax.experiments.report.writer import Plot, add_legend, new_figure

_SWITCHES = (ORACLE, "fallback")  # These are computed from text_mm and vis_mm, and never asked.
_MARKERS = "osD^v<>"
# Each pair of methods differs in exactly one thing, which the value names.
_CONTRASTS = {
  ("cot", "text_mm"): "whole story or one sentence at a time",
  ("cot", "voi"): "modality, whole story",
  ("voi", "vis_mm"): "whole picture or one at a time",
  ("text_mm", "vis_mm"): "the paper's: modality and sign at once",
  ("text_mm", "vis_named"): "modality, sign left to infer",
  ("text_signed", "vis_mm"): "modality, sign given",
  ("text_mm", "text_signed"): "sign, in text",
  ("vis_named", "vis_mm"): "sign, in pictures",
  ("words_mm", "drawn_mm"): "state in words or drawn",
}
# Table 1 of "Beyond Pattern Recognition: Probing Mental Representations of LMs".
_PUBLISHED = {  # Percent right at depths 1 to 6.
  ("Llama 3.2 3B", "cot"): (94, 93, 91, 81, 70, 64),
  ("Llama 3.2 3B", "text_mm"): (48, 23, 13, 8, 7, 5),
  ("Llama 3.3 70B", "cot"): (96, 95, 97, 97, 93, 91),
  ("Llama 3.3 70B", "text_mm"): (75, 59, 46, 42, 30, 27),
  ("R1-Distill-Qwen 32B", "cot"): (98, 99, 100, 99, 99, 99),
  ("R1-Distill-Qwen 32B", "text_mm"): (90, 83, 73, 67, 64, 62),
  ("R1-Distill-Llama 70B", "cot"): (92, 95, 98, 99, 100, 100),
  ("R1-Distill-Llama 70B", "text_mm"): (99, 99, 98, 97, 98, 97),
  ("Llama 3.2 Vision 11B", "cot"): (90, 96, 96, 96, 95, 94),
  ("Llama 3.2 Vision 11B", "text_mm"): (22, 10, 6, 3, 2, 2),
  ("Llama 3.2 Vision 11B", "vis_mm"): (95, 92, 86, 84, 84, 79),
  ("Llama 3.2 Vision 90B", "cot"): (99, 99, 99, 99, 99, 99),
  ("Llama 3.2 Vision 90B", "text_mm"): (72, 57, 42, 32, 26, 20),
  ("Llama 3.2 Vision 90B", "vis_mm"): (85, 73, 66, 63, 48, 45),
}


@dataclasses.dataclass(frozen=True)
class Series:
  """One model's transcripts in one arm."""

  model: str
  method: str
  transcripts: Sequence[Transcript]

  @property
  def label(self) -> str:
    """The arm's name, with a warning if the arm uses the true states."""
    if self.method == ORACLE:
      return "oracle (chosen with the truth)"
    return f"{self.method} (teacher-forced)" if "true_state" in self.method else self.method

  @property
  def name_cells(self) -> dict[str, Value]:
    """The cells that start its row in a table."""
    return {"Model": self.model, "Method": self.label}

  def by_depth(self) -> dict[int, list[Transcript]]:
    """Returns the transcripts of each depth, in rising order of depth."""
    depths = sorted({each.depth for each in self.transcripts})
    return {depth: [each for each in self.transcripts if each.depth == depth] for depth in depths}


def write_report(
  out: epath.Path,
  own: Sequence[Transcript],
  others: Sequence[Sequence[Transcript]],
  failed: int,
  limit: TokenLimit,
) -> None:
  """Writes the page with its tables and plots, and prints the accuracy.

  The runs in `others` join the tables and plots, but only the transcripts of `own` are shown.
  """
  series = _group_into_series([own, *others])
  asked = [each for each in series if each.method not in _SWITCHES]
  stepwise = [each for each in asked if each.transcripts[0].is_stepwise]
  tables = [
    accuracy_table(series),
    _outcomes_table(asked),
    _paired_table(asked),
    _errors_table(stepwise),
    _steps_table(stepwise),
    _compounding_table(asked),
    _published_table(),
  ]
  tables = [table for table in tables if table.rows]
  plots = list(filter(None, [plot_by_depth(series), plot_switch_by_step(series)]))
  warnings = _list_warnings(own, others, limit)
  model = own[0].model
  shown = [each for each in asked if each.model == model]
  values = {"model": model, "asked": shown, "failed": failed, "notes": warnings}
  writer.write_page(out, "probe/probe", tables, plots, "", **values)
  print(tables[0].as_markdown(), end="")
  print(*warnings, f"The report is {out / writer.REPORT}", sep="\n")


def _group_into_series(runs: Sequence[Sequence[Transcript]]) -> list[Series]:
  """Returns a series for each arm of each run, and for each switch if the run has its two arms."""
  series: list[Series] = []
  for number, run in enumerate(filter(None, runs), 1):
    model = run[0].model
    if any(each.model == model for each in series):
      model += f" ({number})"
    groups = collections.defaultdict[str, list[Transcript]](list)
    for each in run:
      groups[each.method].append(each)
    for switch in _SWITCHES:
      groups[switch] = apply_switch(switch, run)
    series += [Series(model, method, group) for method, group in groups.items() if group]
  return series


def apply_switch(switch: str, run: Sequence[Transcript]) -> list[Transcript]:
  """Returns the stories of `text_mm`, with each failed step replaced by that of `vis_mm`.

  The oracle uses the truth, and replaces wrong steps. The fallback replaces only unparsed ones.
  The two arms ran independently, so the result is their union.
  """
  text, vision = ([each for each in run if each.method == m] for m in ("text_mm", "vis_mm"))
  switched = []
  for first, second in _pair_by_story(text, vision):
    turns = []
    for own, other in zip(first.turns, second.turns, strict=True):
      is_kept = own.error is None if switch == ORACLE else own.predicted is not None
      turns.append(own if is_kept else other)
    switched.append(dataclasses.replace(first, method=switch, turns=turns))
  return switched


def _pair_by_story(
  first: Sequence[Transcript], second: Sequence[Transcript]
) -> list[tuple[Transcript, Transcript]]:
  by_story = {(each.id, each.story): each for each in second}
  return [(t, by_story[t.id, t.story]) for t in first if (t.id, t.story) in by_story]


def _list_warnings(
  own: Sequence[Transcript], others: Sequence[Sequence[Transcript]], limit: TokenLimit
) -> list[str]:
  """Returns the warnings that a reader of the accuracy needs, such as of cut-off replies."""
  turns = [turn for each in own for turn in each.turns]
  warnings = []
  if count := sum(turn.error == "cut_off" for turn in turns):
    cut_off = f"{count} of {len(turns)} replies were cut off, and are not right; {limit.advice}."
    warnings.append(cut_off)
  if count := sum(turn.error == "refused" for turn in turns):
    warnings.append(f"{count} of {len(turns)} replies were refused, and are not right.")
  if any(turn.has_default_temperature for turn in turns):
    warnings.append(TEMPERATURE_WARNING)
  transcripts = itertools.chain(own, *others)
  if count := sum(any(turn.is_outdated for turn in each.turns) for each in transcripts):
    warnings.append(
      f"{count} stories are from a release that could take reasoning for an answer; "
      "their own command scores them anew."
    )
  return warnings


def _share_true(flags: Iterable[bool | None]) -> Share | None:
  """Returns the share of true flags among those that are not None, if there are any."""
  known = [flag for flag in flags if flag is not None]
  return Share.of(sum(known), len(known)) if known else None


def accuracy_table(series: Sequence[Series]) -> Table:
  """Returns each series' accuracy at each depth (Table 1)."""
  depths = sorted({depth for each in series for depth in each.by_depth()})
  rows = []
  for each in series:
    groups = each.by_depth()
    shares = {f"Depth {d}": _share_true(t.is_right for t in groups.get(d, ())) for d in depths}
    rows.append(each.name_cells | shares | {"Fewest stories": min(map(len, groups.values()))})
  note = (
    "Percent right, with 95% intervals. A last reply that is unparseable, cut off or refused is "
    "not right; a failed request is left out. Where text_mm's step is wrong, the oracle takes "
    "vis_mm's; the fallback does so only where it gives no state."
  )
  return Table("table1", "Table 1: accuracy by depth", note, rows)


def _outcomes_table(series: Sequence[Series]) -> Table:
  """Returns how many last replies were right, wrong, unparseable, cut off or refused."""
  rows = []
  for each in series:
    stories = each.transcripts
    last = [t.turns[-1] for t in stories]
    parsed = [turn for turn in last if turn.predicted is not None]
    errors = collections.Counter(turn.error for turn in last)
    cells: dict[str, Value] = {
      "Right": errors[None],
      "Wrong": len(parsed) - errors[None],
      "Unparseable": errors["format"],
      "Cut off": errors["cut_off"],
      "Refused": errors["refused"],
      "Right, if parsed": _share_true(turn.error is None for turn in parsed),
      "Whole state right": _share_true(turn.is_whole for turn in last),
      "Every step right": _share_true(t.first_wrong_step is None for t in stories if t.is_stepwise),
      "Replies truncated": _share_true(turn.is_truncated for t in stories for turn in t.turns),
    }
    rows.append(each.name_cells | cells)
  note = "Stories of all depths, by their last reply. The last column counts every reply."
  return Table("outcomes", "Wrong, or unparseable", note, rows)


def _paired_table(series: Sequence[Series]) -> Table:
  """Returns a paired test for every two series that differ in one thing."""
  has_several_models = len({each.model for each in series}) > 1
  rows: list[dict[str, Value]] = []
  p_values = []
  for a, b, difference in _find_contrasts(series):
    pairs = _pair_by_story(a.transcripts, b.transcripts)
    if not pairs:
      continue
    counts = collections.Counter((x.is_right, y.is_right) for x, y in pairs)
    p_values.append(mcnemar_p_value(counts[True, False], counts[False, True]))
    rows.append(
      {
        "A": f"{a.model}: {a.method}" if has_several_models else a.method,
        "B": f"{b.model}: {b.method}" if has_several_models else b.method,
        "Differ in": difference,
        "Both right": counts[True, True],
        "Only A": counts[True, False],
        "Only B": counts[False, True],
        "Neither": counts[False, False],
        "p": PValue(p_values[-1]),
      }
    )
  if rows:
    for row, adjusted in zip(rows, holm_adjust(p_values), strict=True):
      row["p, Holm"] = PValue(adjusted)
  note = (
    "McNemar's exact test on the stories that both arms finished, of all depths. Only a gap at one "
    "level of sign is evidence about vision."
  )
  return Table("paired", "Paired tests", note, rows)


def _find_contrasts(series: Sequence[Series]) -> Iterator[tuple[Series, Series, str]]:
  """Yields every two series that differ in one thing, and the words for that thing."""
  for a, b in itertools.permutations(series, 2):
    difference = _CONTRASTS.get((a.method, b.method))
    without_control, _, control = b.method.rpartition("+")
    if a.model == b.model and without_control == a.method:
      yield a, b, f"the control {control}"
    elif difference and (a.model == b.model or a.method in TRAINED):
      yield a, b, difference
    elif a.method == b.method and series.index(a) < series.index(b):
      yield a, b, "the model"


def mcnemar_p_value(only_first: int, only_second: int) -> float:
  """Returns McNemar's exact two-sided p-value, from the stories that only one arm got right."""
  differing = only_first + only_second
  return float(stats.binomtest(only_first, differing).pvalue) if differing else 1.0


def holm_adjust(p_values: Sequence[float]) -> list[float]:
  """Adjusts p-values for making several tests (Holm, 1979)."""
  order = np.argsort(p_values)
  scaled = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
  return np.minimum(scaled, 1)[np.argsort(order)].tolist()


def _errors_table(series: Sequence[Series]) -> Table:
  """Returns how many steps had each kind of error."""
  rows = []
  for each in series:
    counts = collections.Counter(turn.error for t in each.transcripts for turn in t.turns)
    by_kind = {kind: counts[kind] for kind in ERRORS}
    rows.append(each.name_cells | {"Steps": counts.total()} | by_kind)
  note = (
    "Wrong steps. format: no state parsed. person: another person's state. sign: the change "
    "reversed. unchanged: the change ignored. carried: a right update of a wrong state. "
    "cut_off: the token limit ended the reply. refused: the model or a content filter declined."
  )
  return Table("errors", "Kinds of error", note, rows)


def _steps_table(series: Sequence[Series]) -> Table:
  """Returns the metrics of each step, over all the stories that reach it."""
  rows = []
  for each in series:
    for step in range(max(each.by_depth()) + 1):
      stories = [t for t in each.transcripts if t.depth >= step]
      turns = [t.turns[step] for t in stories]
      cells: dict[str, Value] = {
        "Step": step,
        "Stories": len(stories),
        "First wrong here": sum(t.first_wrong_step == step for t in stories),
        "Right": _share_true(turn.error is None for turn in turns),
        "Parsed": _share_true(turn.predicted is not None for turn in turns),
        "Right, if parsed": _share_true(t.error is None for t in turns if t.predicted is not None),
        "Truncated": _share_true(turn.is_truncated for turn in turns),
      }
      rows.append(each.name_cells | cells)
  return Table("steps", "Step by step", "Step 0 is the opening sentence.", rows)


def _compounding_table(series: Sequence[Series]) -> Table:
  """Returns the accuracy that teacher-forced steps predict, beside the free-running one."""
  by_name = {(each.model, each.method): each.by_depth() for each in series}
  rows: list[Row] = []
  for forced in (each for each in series if each.method.endswith("+true_state")):
    method = forced.method.removesuffix("+true_state")
    free = by_name.get((forced.model, method), {})
    # Each depth has its own rates: longer stories reach larger totals, where steps are harder.
    for depth, group in forced.by_depth().items():
      opening = _share_true(t.turns[0].error is None for t in group)
      update = _share_true(turn.error is None for t in group for turn in t.turns[1:])
      assert opening and update
      all_right = _share_true(t.first_wrong_step is None for t in free.get(depth, ()))
      rows.append(
        {
          "Model": forced.model,
          "Method": method,
          "Depth": depth,
          "One update, teacher-forced": update,
          "Predicted": Share(opening.value * update.value**depth),
          "Every step right, free-running": all_right,
        }
      )
  note = "Predicted is the chance of no error, if steps failed independently at that depth's rates."
  return Table("compounding", "Single-step errors and accumulated ones", note, rows)


def _published_table() -> Table:
  """Returns the accuracies that the paper reports."""
  rows: list[Row] = [
    {"Model": model, "Method": method, **{f"Depth {d}": x for d, x in enumerate(percents, 1)}}
    for (model, method), percents in _PUBLISHED.items()
  ]
  note = "Percent right, as Miller and Shridhar report it, with their own problems and prompts."
  return Table("table1_paper", "The paper's Table 1", note, rows)


def plot_by_depth(series: Sequence[Series]) -> Plot:
  """Plots accuracy against depth (Figure 2). Controls are dashed, in their method's colour."""
  figure, (axes,) = new_figure(1, height=4.8)
  shown = [each for each in series if each.method not in _SWITCHES]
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


def plot_switch_by_step(series: Sequence[Series]) -> Plot | None:
  """Plots the right answers at each step (Figure 3), or returns None if there is no oracle series.

  It shows the first model that has both `text_mm` and `vis_mm`, at its greatest depth.
  """
  oracle = next((each for each in series if each.method == ORACLE), None)
  if not oracle:
    return None
  depth, switched = max(oracle.by_depth().items())
  own = {each.method: each.transcripts for each in series if each.model == oracle.model}
  text, vision = ([t for t, _ in _pair_by_story(own[m], switched)] for m in ("text_mm", "vis_mm"))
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
