"""The probe's report, and each table and figure as files."""

from collections.abc import Sequence

from etils import epath

from mvot_jax.experiments.hosted.replies import DEFAULT_TEMPERATURE
from mvot_jax.experiments.hosted.token_limit import TokenLimit
from mvot_jax.experiments.probe import plots, tables
from mvot_jax.experiments.probe.transcripts import Transcript
from mvot_jax.experiments.report.figures import png_of
from mvot_jax.experiments.report.html import data_url, render

REPORT, PICTURES = "report.html", "pictures"
_FIGURES = {
  "figure2": (plots.by_depth, "Figure 2: accuracy by depth"),
  "figure3": (plots.switch_by_step, "Figure 3: right answers at each step, with the oracle switch"),
}


def notes(
  own: Sequence[Transcript], others: Sequence[Sequence[Transcript]], limit: TokenLimit
) -> list[str]:
  """What a reader of the accuracy must know."""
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
  made, figures = tables.all_tables(series), []
  for table in made:
    table.write(out)
  for name, (draw, title) in _FIGURES.items():
    if figure := draw(series):
      (out / f"{name}.png").write_bytes(png := png_of(figure))
      figures.append((title, data_url("image/png", png)))
  methods = {each.method for each in own}
  asked = [each for each in series if each.model == own[0].model and each.method in methods]
  values = {"tables": made, "figures": figures, "asked": asked, "failed": failed, "notes": notes}
  (out / REPORT).write_text(render(__package__, "probe.html.jinja", model=own[0].model, **values))
