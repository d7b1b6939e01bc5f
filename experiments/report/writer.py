"""The helpers for plots and pages that all commands with a report share."""

import base64
import dataclasses
import io
from collections.abc import Sequence
from typing import Any

import jinja2
import matplotlib
from etils import epath
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mvot_jax.experiments.report.table import Table

REPORT, FIGURES = "report.html", "figures"
_MEDIA_TYPES = {"png": "image/png", "svg": "image/svg+xml", "webp": "image/webp"}
# Without a date, the same figure gives the same bytes each time.
_NO_DATE = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


@dataclasses.dataclass(frozen=True)
class Plot:
  """A finished plot or image.

  Attributes:
    name: The stem of its files.
    files: Its bytes by format, such as "pdf". A page embeds the last.
  """

  name: str
  title: str
  files: dict[str, bytes]

  @classmethod
  def from_figure(cls, name: str, title: str, figure: Figure, formats: Sequence[str]) -> "Plot":
    """Removes the top and right edge of each panel, and saves the figure in each format."""
    for axes in figure.axes:
      axes.spines[["top", "right"]].set_visible(False)
    files = {}
    # Publishers refuse the default Type 3 fonts, and without a salt an SVG's ids are random.
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": name}):
      for suffix in formats:
        buffer = io.BytesIO()
        figure.savefig(buffer, format=suffix, dpi=110, metadata=_NO_DATE.get(suffix))
        files[suffix] = buffer.getvalue()
    return cls(name, title, files)

  @property
  def url(self) -> str:
    """The data URL by which a page embeds it."""
    return data_url(*list(self.files.items())[-1])


def new_figure(panels: int, height: float = 3.6) -> tuple[Figure, list[Axes]]:
  """Returns a page-wide figure and its panels, which stand side by side."""
  figure = Figure(figsize=(11, height), layout="constrained")
  return figure, list(figure.subplots(1, panels, squeeze=False)[0])


def add_legend(figure: Figure, columns: int = 3, **style: Any) -> Figure:
  """Adds one legend below all panels, which names each kind of mark once."""
  marks: dict[str, Any] = {}
  for axes in figure.axes:
    handles, labels = axes.get_legend_handles_labels()
    marks.update(zip(labels, handles, strict=True))
  figure.legend(
    marks.values(), marks.keys(), loc="outside lower center", ncols=columns, frameon=False, **style
  )
  return figure


def data_url(suffix: str, data: bytes) -> str:
  """Returns a URL that holds an image's bytes, so that a page needs no other file."""
  return f"data:{_MEDIA_TYPES[suffix]};base64,{base64.b64encode(data).decode()}"


def render(template: str, **values: Any) -> str:
  """Fills in a template such as "report/tables", and escapes all text as HTML."""
  loader = jinja2.PackageLoader("mvot_jax.experiments", "")
  environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
  environment.filters["percent"] = "{:.1%}".format
  return environment.get_template(f"{template}.html.jinja").render(values)


def write_page(
  out: epath.Path,
  template: str,
  tables: Sequence[Table],
  plots: Sequence[Plot],
  plot_folder: str = FIGURES,
  **values: Any,
) -> None:
  """Writes `report.html`, and each of its tables and plots as files of their own."""
  for table in tables:
    table.write(out)
  (out / plot_folder).mkdir(exist_ok=True)
  for plot in plots:
    for suffix, data in plot.files.items():
      (out / plot_folder / f"{plot.name}.{suffix}").write_bytes(data)
  page = render(template, tables=tables, plots=plots, plot_folder=plot_folder, **values)
  (out / REPORT).write_bytes(page.encode())
