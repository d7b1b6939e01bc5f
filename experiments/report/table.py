"""A table of results as CSV, LaTeX and Markdown, and the escapes that keep users' text inert."""

import csv
import dataclasses
import io
import re
from collections.abc import Iterable, Mapping, Sequence

from etils import epath

from mvot_jax.intervals import wilson_interval

_MAX_EXTRA_DIGITS = 9
# Line breaks, other control characters, and the bytes of a file's name that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
# An underscore within a word is no emphasis. The last three keep an address from becoming a link.
_MARKDOWN = re.compile(r"[\\`*\[\]|~$&]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@", re.I)
_LATEX = {character: f"\\{character}" for character in "%&#_${}"} | {
  "\\": r"\textbackslash{}",
  "~": r"\textasciitilde{}",
  "^": r"\textasciicircum{}",
  "<": r"\textless{}",
  ">": r"\textgreater{}",
  "|": r"\textbar{}",
  "`": r"\textasciigrave{}",
  # At the start of a row, these would be arguments of the command that ends the row before.
  "[": "{[}",
  "]": "{]}",
  "*": "{*}",
}


def escape_unprintable(text: str) -> str:
  r"""Returns one line of valid Unicode, with each other character spelled out, as in `\n`."""
  return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def escape_markdown(text: str) -> str:
  """Returns the text for a cell of a Markdown table."""
  return _MARKDOWN.sub(r"\\\g<0>", escape_unprintable(text)).replace("<", "&lt;")


def escape_latex(text: str) -> str:
  """Returns the text for LaTeX. Only the name of the discrepancy loss is set as mathematics."""
  escaped = re.sub("-(?=-)", "-{}", escape_unprintable(text).translate(str.maketrans(_LATEX)))
  return re.sub(r"(?<![\w/=.-])L\\_D(?![\w\\])", "$L_D$", escaped)


def escape_csv(text: str) -> str:
  """Returns the text for a cell, such that no spreadsheet runs it as a formula."""
  text = escape_unprintable(text)
  return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def escape_plot_text(text: str) -> str:
  """Returns the text for Matplotlib, which reads `$` as mathematics and hides labels like `_a`."""
  escaped = escape_unprintable(text).replace("$", r"\$")
  return f"\N{ZERO WIDTH SPACE}{escaped}" if escaped.startswith("_") else escaped


@dataclasses.dataclass(frozen=True)
class Share:
  """A proportion and its 95% interval, shown in per cent and stored in CSV as fractions."""

  value: float
  interval: tuple[float, float] | None = None

  @classmethod
  def of(cls, successes: int, count: int) -> "Share":
    """Returns the share of successes, with its Wilson interval."""
    return cls(successes / count, wilson_interval(successes, count))

  def __str__(self) -> str:
    """Formats the value with as many digits as it takes to tell the interval's ends apart."""
    if not self.interval:
      return self._format(self.value, 0)
    for extra in range(_MAX_EXTRA_DIGITS):
      value, low, high = (self._format(each, extra) for each in (self.value, *self.interval))
      if float(low) != float(high):
        break
    return f"{value} ({low} to {high})"

  def _format(self, number: float, extra_digits: int) -> str:
    return f"{100 * number:.{1 + extra_digits}f}"


@dataclasses.dataclass(frozen=True)
class Mean(Share):
  """A number that is not a proportion, with its interval."""

  def _format(self, number: float, extra_digits: int) -> str:
    return f"{number:.{3 + extra_digits}g}"


class PValue(float):
  """A p-value, which keeps its digits however small it is."""


Value = str | int | float | Share | None
Row = Mapping[str, Value]


@dataclasses.dataclass(frozen=True)
class Table:
  """Rows of values by column. `name` is the stem of its files."""

  name: str
  title: str
  note: str
  rows: Sequence[Row]

  @property
  def columns(self) -> list[str]:
    """The columns that any row has, in the order in which they first occur."""
    return _columns(self.rows)

  def texts(self) -> list[list[str]]:
    """Returns the text of each cell, row by row."""
    return [
      [escape_unprintable(_format_value(row.get(column))) for column in self.columns]
      for row in self.rows
    ]

  def as_csv(self) -> str:
    """Returns CSV in which each metric is a plain number, and an interval two more columns."""
    rows = [dict(_csv_cells(row)) for row in self.rows]
    text = io.StringIO()
    names = (f"{column}{end}" for column in self.columns for end in ("", " low", " high"))
    writer = csv.DictWriter(text, [name for name in names if name in _columns(rows)])
    writer.writerow({name: escape_csv(name) for name in writer.fieldnames})
    writer.writerows(rows)
    return text.getvalue()

  def as_latex(self) -> str:
    """Returns a LaTeX table with its caption."""
    rows = (self.columns, *self.texts())
    head, *body = (" & ".join(map(escape_latex, row)) + r" \\" for row in rows)
    aligned = "".join("l" if self.is_label(column) else "r" for column in self.columns)
    lines = [
      r"% Needs \usepackage{booktabs,graphicx}.",
      r"\begin{table}",
      rf"\caption{{{escape_latex(self.title)}. {escape_latex(self.note)}}}",
      r"\centering\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
      *(rf"\begin{{tabular}}{{{aligned}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
      r"\end{tabular}}",
      r"\end{table}",
    ]
    return "\n".join(lines) + "\n"

  def as_markdown(self) -> str:
    """Returns a Markdown table, which commands also print."""
    rows = (self.columns, ["---"] * len(self.columns), *self.texts())
    return "".join(f"| {' | '.join(map(escape_markdown, row))} |\n" for row in rows)

  def write(self, folder: epath.Path) -> None:
    """Writes the table in all three formats."""
    texts = {"csv": self.as_csv(), "tex": self.as_latex(), "md": self.as_markdown()}
    for suffix, text in texts.items():
      (folder / f"{self.name}.{suffix}").write_bytes(text.encode())

  def is_label(self, column: str) -> bool:
    """Returns whether a column holds text, and so is aligned left."""
    return any(isinstance(row.get(column), str) for row in self.rows)


def _columns(rows: Iterable[Mapping[str, object]]) -> list[str]:
  return list(dict.fromkeys(column for row in rows for column in row))


def _format_value(value: Value) -> str:
  if isinstance(value, float):
    return f"{value:.2g}" if isinstance(value, PValue) else f"{value:.3f}"
  return "-" if value is None else str(value)


def _csv_cells(row: Row) -> Iterable[tuple[str, object]]:
  for column, value in row.items():
    if isinstance(value, Share):
      digits = 8 if isinstance(value, Mean) else 4
      yield column, round(value.value, digits)
      for end, bound in zip(("low", "high"), value.interval or (), strict=False):
        yield f"{column} {end}", round(bound, digits)
    elif isinstance(value, float) and not isinstance(value, PValue):
      yield column, round(value, 4)
    else:
      yield column, escape_csv(value) if isinstance(value, str) else value
