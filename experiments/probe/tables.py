"""The probe's tables. Every share has a 95% Wilson interval."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from mvot_jax.experiments.probe import arms, published, statistics
from mvot_jax.experiments.probe.dialogue import ERRORS
from mvot_jax.experiments.probe.transcripts import Transcript
from mvot_jax.experiments.report.table import PValue, Row, Share, Table, Value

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
_SWITCHES = (arms.ORACLE, statistics.FALLBACK)


@dataclasses.dataclass(frozen=True)
class Series:
  """One model's transcripts in one arm."""

  model: str
  method: str
  transcripts: Sequence[Transcript]

  @property
  def label(self) -> str:
    if self.method == arms.ORACLE:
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
      groups[kind] = statistics.switched(kind, groups["text_mm"], groups["vis_mm"])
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
    elif cause and (a.model == b.model or a.method in arms.TRAINED):
      yield a, b, cause
    elif a.method == b.method and series.index(a) < series.index(b):
      yield a, b, "the model"


def _paired(series: Sequence[Series]) -> Table:
  has_several = len({each.model for each in series}) > 1
  found = [
    (a, b, cause, statistics.paired(a.transcripts, b.transcripts))
    for a, b, cause in _contrasts(series)
    if statistics.pairs(a.transcripts, b.transcripts)
  ]
  adjusted = statistics.holm([counts.p_value for *_, counts in found]) if found else []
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
    for (model, method), percents in published.ACCURACY.items()
  ]
  note = "Percent right, as Miller and Shridhar report it, with their own problems and prompts."
  return Table("table1_paper", "The paper's Table 1", note, rows)


def _stepwise(series: Sequence[Series]) -> list[Series]:
  return [each for each in series if each.transcripts[0].is_stepwise]
