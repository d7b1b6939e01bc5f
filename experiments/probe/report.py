"""Table 1 of "Beyond Pattern Recognition: Probing Mental Representations of LMs"."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from etils import epath
from scipy import stats

from mvot_jax.experiments.hosted.replies import DEFAULT_TEMPERATURE, TokenLimit
from mvot_jax.experiments.probe import prompts
from mvot_jax.experiments.probe.dialogue import ERRORS, Transcript, Turn
from mvot_jax.experiments.probe.prompts import ORACLE
from mvot_jax.experiments.report import writer
from mvot_jax.experiments.report.table import PValue, Row, Share, Table, Value, escape_plot_text
from mvot_jax.experiments.report.writer import Plot, add_legend, new_figure

ACCURACY = {  # Percent right at depths 1 to 6.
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


# Pairs that differ in one thing, beside those that a control makes.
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
_SWITCHES = (prompts.ORACLE, FALLBACK)


@dataclasses.dataclass(frozen=True)
class Series:
  """One model's transcripts in one arm."""

  model: str
  method: str
  transcripts: Sequence[Transcript]

  @property
  def label(self) -> str:
    if self.method == prompts.ORACLE:
      return "oracle (chosen with the truth)"
    return self.method + " (teacher-forced)" * ("true_state" in self.method)

  def by_depth(self) -> dict[int, list[Transcript]]:
    depths = sorted({each.depth for each in self.transcripts})
    return {depth: [each for each in self.transcripts if each.depth == depth] for depth in depths}

  def names(self) -> dict[str, Value]:
    return {"Model": self.model, "Method": self.label}


def gather(runs: Sequence[Sequence[Transcript]]) -> list[Series]:
  """Adds the switches to each run that has both `text_mm` and `vis_mm`."""
  series: list[Series] = []
  for number, run in enumerate(filter(None, runs), 1):
    is_twin = any(each.model == run[0].model for each in series)
    groups = collections.defaultdict[str, list[Transcript]](list)
    for each in run:
      groups[each.method].append(each)
    for kind in _SWITCHES:
      groups[kind] = switched(kind, groups["text_mm"], groups["vis_mm"])
    model = run[0].model + f" ({number})" * is_twin
    series += [Series(model, method, group) for method, group in groups.items() if group]
  return series


def all_tables(series: Sequence[Series]) -> list[Table]:
  asked = [each for each in series if each.method not in _SWITCHES]
  made = [
    accuracy(series),
    *(f(asked) for f in (_outcomes, _paired, _errors, _steps, _compounding)),
  ]
  return [table for table in (*made, _published()) if table.rows]


def accuracy(series: Sequence[Series]) -> Table:
  depths = sorted({depth for each in series for depth in each.by_depth()})

  def row(each: Series) -> Row:
    groups = each.by_depth()
    shares = {f"Depth {d}": share(t.is_right for t in groups.get(d, ())) for d in depths}
    return {**each.names(), **shares, "Fewest stories": min(map(len, groups.values()))}

  note = (
    "Percent right, with 95% intervals. A last reply that is unparseable, cut off or refused is "
    "not right; a failed request is left out. Where text_mm's step is wrong, the oracle takes "
    "vis_mm's; the fallback does so only where it gives no state."
  )
  return Table("table1", "Table 1: accuracy by depth", note, list(map(row, series)))


def share(flags: Iterable[bool | None]) -> Share | None:
  known = [flag for flag in flags if flag is not None]
  return Share.of(sum(known), len(known)) if known else None


def _outcomes(series: Sequence[Series]) -> Table:
  def row(each: Series) -> Row:
    last = [t.turns[-1] for t in each.transcripts]
    turns = [turn for t in each.transcripts for turn in t.turns]
    parsed = [turn for turn in last if turn.predicted is not None]
    right = sum(turn.error is None for turn in last)
    return each.names() | {
      "Right": right,
      "Wrong": len(parsed) - right,
      "Unparseable": sum(turn.error == "format" for turn in last),
      "Cut off": sum(turn.error == "cut_off" for turn in last),
      "Refused": sum(turn.error == "refused" for turn in last),
      "Right, if parsed": share(turn.error is None for turn in parsed),
      "Whole state right": share(turn.is_whole for turn in last),
      "Every step right": share(
        t.first_wrong_step is None for t in each.transcripts if t.is_stepwise
      ),
      "Replies truncated": share(turn.is_truncated for turn in turns),
    }

  note = "Stories of all depths, by their last reply. The last column counts every reply."
  return Table("outcomes", "Wrong, or unparseable", note, list(map(row, series)))


def _contrasts(series: Sequence[Series]) -> Iterator[tuple[Series, Series, str]]:
  for a, b in itertools.permutations(series, 2):
    cause = _CONTRASTS.get((a.method, b.method))
    if a.model == b.model and b.method.rpartition("+")[0] == a.method:
      yield a, b, f"the control {b.method.rpartition('+')[2]}"
    elif cause and (a.model == b.model or a.method in prompts.TRAINED):
      yield a, b, cause
    elif a.method == b.method and series.index(a) < series.index(b):
      yield a, b, "the model"


def _paired(series: Sequence[Series]) -> Table:
  has_several = len({each.model for each in series}) > 1
  found = [
    (a, b, cause, paired(a.transcripts, b.transcripts))
    for a, b, cause in _contrasts(series)
    if pairs(a.transcripts, b.transcripts)
  ]
  adjusted = holm([counts.p_value for *_, counts in found]) if found else []
  rows: list[Row] = [
    {
      "A": f"{a.model}: " * has_several + a.method,
      "B": f"{b.model}: " * has_several + b.method,
      "Differ in": cause,
      "Both right": counts.both,
      "Only A": counts.first,
      "Only B": counts.second,
      "Neither": counts.neither,
      "p": PValue(counts.p_value),
      "p, Holm": PValue(holm),
    }
    for (a, b, cause, counts), holm in zip(found, adjusted, strict=True)
  ]
  note = (
    "McNemar's exact test on the stories that both arms finished, of all depths. Only a gap at one "
    "level of sign is evidence about vision."
  )
  return Table("paired", "Paired tests", note, rows)


def _errors(series: Sequence[Series]) -> Table:
  def row(each: Series) -> Row:
    counts = collections.Counter(turn.error for t in each.transcripts for turn in t.turns)
    return each.names() | {"Steps": counts.total()} | {kind: counts[kind] for kind in ERRORS}

  note = (
    "Wrong steps. format: no state parsed. person: another person's state. sign: the change "
    "reversed. unchanged: the change ignored. carried: a right update of a wrong state. "
    "cut_off: the token limit ended the reply. refused: the model or a content filter declined."
  )
  return Table("errors", "Kinds of error", note, list(map(row, _stepwise(series))))


def _steps(series: Sequence[Series]) -> Table:
  rows: list[Row] = []
  for each in _stepwise(series):
    for step in range(max(each.by_depth()) + 1):
      stories = [t for t in each.transcripts if t.depth >= step]
      turns = [t.turns[step] for t in stories]
      figures: Row = {
        "Step": step,
        "Stories": len(stories),
        "First wrong here": sum(t.first_wrong_step == step for t in stories),
        "Right": share(turn.error is None for turn in turns),
        "Parsed": share(turn.predicted is not None for turn in turns),
        "Right, if parsed": share(t.error is None for t in turns if t.predicted is not None),
        "Truncated": share(turn.is_truncated for turn in turns),
      }
      rows.append({**each.names(), **figures})
  return Table("steps", "Step by step", "Step 0 is the opening sentence.", rows)


def _compounding(series: Sequence[Series]) -> Table:
  rows: list[Row] = []
  for forced in (each for each in series if each.method.endswith("+true_state")):
    name = (forced.model, forced.method.removesuffix("+true_state"))
    free = next((each.by_depth() for each in series if (each.model, each.method) == name), {})
    # Each depth has its own rates: longer stories reach larger totals, where steps are harder.
    for depth, group in forced.by_depth().items():
      opening = share(t.turns[0].error is None for t in group)
      update = share(turn.error is None for t in group for turn in t.turns[1:])
      assert opening and update
      unbroken = share(t.first_wrong_step is None for t in free.get(depth, ()))
      rows.append(
        {
          "Model": name[0],
          "Method": name[1],
          "Depth": depth,
          "One update, teacher-forced": update,
          "Predicted": Share(opening.value * update.value**depth),
          "Every step right, free-running": unbroken,
        }
      )
  note = "Predicted is the chance of no error, if steps failed independently at that depth's rates."
  return Table("compounding", "Single-step errors and accumulated ones", note, rows)


def _published() -> Table:
  rows: list[Row] = [
    {"Model": model, "Method": method, **{f"Depth {d}": x for d, x in enumerate(percents, 1)}}
    for (model, method), percents in ACCURACY.items()
  ]
  note = "Percent right, as Miller and Shridhar report it, with their own problems and prompts."
  return Table("table1_paper", "The paper's Table 1", note, rows)


def _stepwise(series: Sequence[Series]) -> list[Series]:
  return [each for each in series if each.transcripts[0].is_stepwise]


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
  series: Sequence[Series],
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
  writer.write_page(out, "probe/probe", all_tables(series), plots, "", **values)


def plot_by_depth(series: Sequence[Series]) -> Plot:
  """Plots accuracy against depth (Figure 2). Controls are dashed, in their method's colour."""
  figure, (axes,) = new_figure(1, height=4.8)
  shown = [each for each in series if each.method not in (prompts.ORACLE, FALLBACK)]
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
  """Plots the right answers at each step (Figure 3).

  It shows the first model that has both arms, at its greatest depth.
  """
  oracle = next((each for each in series if each.method == prompts.ORACLE), None)
  if not oracle:
    return None
  depth, switched = max(oracle.by_depth().items())
  own = {each.method: each.transcripts for each in series if each.model == oracle.model}
  text, vision = ([t for t, _ in pairs(own[m], switched)] for m in ("text_mm", "vis_mm"))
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
