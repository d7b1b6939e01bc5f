"""A table of results, as CSV, LaTeX and Markdown."""

import csv
import dataclasses
import io
from collections.abc import Iterable, Mapping, Sequence

from etils import epath

from mvot_jax.experiments.report.escapes import for_csv, for_latex, for_markdown, printable
from mvot_jax.scoring.intervals import wilson_interval

_MOST_DIGITS = 9


@dataclasses.dataclass(frozen=True)
class Share:
  """Shown as a percentage, and stored in CSV as a fraction."""

  value: float
  interval: tuple[float, float] | None = None

  @classmethod
  def of(cls, successes: int, count: int) -> "Share":
    return cls(successes / count, wilson_interval(successes, count))

  def __str__(self) -> str:
    """Takes more digits where fewer would show both ends of the interval as one number."""
    if not self.interval:
      return self._shown(self.value, 0)
    for more in range(_MOST_DIGITS):
      value, low, high = (self._shown(each, more) for each in (self.value, *self.interval))
      if float(low) != float(high):
        break
    return f"{value} ({low} to {high})"

  def _shown(self, number: float, more_digits: int) -> str:
    return f"{100 * number:.{1 + more_digits}f}"


@dataclasses.dataclass(frozen=True)
class Mean(Share):
  """A number of any kind, which is shown as it is."""

  def _shown(self, number: float, more_digits: int) -> str:
    return f"{number:.{3 + more_digits}g}"


class PValue(float):
  """Keeps its digits however small it is."""


Value = str | int | float | Share | None
Row = Mapping[str, Value]


@dataclasses.dataclass(frozen=True)
class Table:
  name: str  # Of its files.
  title: str
  note: str
  rows: Sequence[Row]

  @property
  def columns(self) -> list[str]:
    return _columns(self.rows)

  def texts(self) -> list[list[str]]:
    return [[printable(_text(row.get(column))) for column in self.columns] for row in self.rows]

  def as_csv(self) -> str:
    """Every figure is a plain number, and an interval is two more columns."""
    rows, text = [dict(_flat(row)) for row in self.rows], io.StringIO()
    names = (f"{column}{end}" for column in self.columns for end in ("", " low", " high"))
    writer = csv.DictWriter(text, [name for name in names if name in _columns(rows)])
    writer.writerow({name: for_csv(name) for name in writer.fieldnames})
    writer.writerows(rows)
    return text.getvalue()

  def as_latex(self) -> str:
    rows = (self.columns, *self.texts())
    head, *body = (" & ".join(map(for_latex, row)) + r" \\" for row in rows)
    aligned = "".join("l" if self.is_label(column) else "r" for column in self.columns)
    lines = [
      r"% Needs \usepackage{booktabs,graphicx}.",
      r"\begin{table}",
      rf"\caption{{{for_latex(self.title)}. {for_latex(self.note)}}}",
      r"\centering\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
      *(rf"\begin{{tabular}}{{{aligned}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
      r"\end{tabular}}",
      r"\end{table}",
    ]
    return "\n".join(lines) + "\n"

  def as_markdown(self) -> str:
    rows = (self.columns, ["---"] * len(self.columns), *self.texts())
    return "".join(f"| {' | '.join(map(for_markdown, row))} |\n" for row in rows)

  def write(self, folder: epath.Path) -> None:
    texts = {"csv": self.as_csv(), "tex": self.as_latex(), "md": self.as_markdown()}
    for suffix, text in texts.items():
      (folder / f"{self.name}.{suffix}").write_bytes(text.encode())

  def is_label(self, column: str) -> bool:
    return any(isinstance(row.get(column), str) for row in self.rows)


def _columns(rows: Iterable[Mapping[str, object]]) -> list[str]:
  return list(dict.fromkeys(column for row in rows for column in row))


def _text(value: Value) -> str:
  if isinstance(value, float):
    return f"{value:.2g}" if isinstance(value, PValue) else f"{value:.3f}"
  return "-" if value is None else str(value)


def _flat(row: Row) -> Iterable[tuple[str, object]]:
  for column, value in row.items():
    if isinstance(value, str):
      value = for_csv(value)
    if not isinstance(value, Share):
      yield (
        column,
        round(value, 4) if isinstance(value, float) and not isinstance(value, PValue) else value,
      )
      continue
    digits = 8 if isinstance(value, Mean) else 4
    yield column, round(value.value, digits)
    for end, bound in zip(("low", "high"), value.interval or (), strict=False):
      yield f"{column} {end}", round(bound, digits)
