"""The probe's report, and each table and figure as files."""

from collections.abc import Sequence

from etils import epath

from mvot_jax.experiments.probe import plots, tables
from mvot_jax.experiments.report.figures import png_of
from mvot_jax.experiments.report.html import data_url, render
from mvot_jax.probe.transcripts import Transcript

REPORT, PICTURES = "report.html", "pictures"
_FIGURES = {
  "figure2": (plots.by_depth, "Figure 2: accuracy by depth"),
  "figure3": (plots.switch_by_step, "Figure 3: right answers at each step, with the oracle switch"),
}


def write_report(
  out: epath.Path, series: Sequence[tables.Series], own: Sequence[Transcript], failed: int
) -> None:
  made, figures = tables.all_tables(series), []
  for table in made:
    table.write(out)
  for name, (draw, title) in _FIGURES.items():
    if figure := draw(series):
      (out / f"{name}.png").write_bytes(png := png_of(figure))
      figures.append((title, data_url("image/png", png)))
  methods = {each.method for each in own}
  asked = [each for each in series if each.model == own[0].model and each.method in methods]
  values = {"tables": made, "figures": figures, "asked": asked, "failed": failed}
  (out / REPORT).write_text(render(__package__, "probe.html.jinja", model=own[0].model, **values))
