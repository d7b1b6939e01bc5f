"""A comparison's page, with each table and plot also as files."""

from collections.abc import Sequence

from etils import epath

from mvot_jax.experiments.compare.groups import Group
from mvot_jax.experiments.compare.plots import plots
from mvot_jax.experiments.report.figures import write_for_print
from mvot_jax.experiments.report.html import data_url, render
from mvot_jax.experiments.report.table import Table

REPORT, FIGURES = "report.html", "figures"


def write_page(
  out: epath.Path, title: str, about: str, tables: Sequence[Table], plotted: Sequence[Group]
) -> None:
  (out / FIGURES).mkdir(exist_ok=True)
  shown = [
    (name, caption, data_url("image/svg+xml", write_for_print(figure, out / FIGURES, name)))
    for name, caption, figure in plots(plotted)
  ]
  for table in (tables := [table for table in tables if table.rows]):
    table.write(out)
  page = render(
    __package__, "compare.html.jinja", title=title, about=about, tables=tables, figures=shown
  )
  (out / REPORT).write_bytes(page.encode())
