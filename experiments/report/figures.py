"""What the plots share."""

import io

import matplotlib
from etils import epath
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def with_panels(count: int, height: float = 3.6) -> tuple[Figure, list[Axes]]:
  figure = Figure(figsize=(11, height), layout="constrained")
  all_axes = list(figure.subplots(1, count, squeeze=False)[0])
  for axes in all_axes:
    axes.spines[["top", "right"]].set_visible(False)
  return figure, all_axes


def with_legend(figure: Figure) -> Figure:
  """Names each kind of mark once."""
  pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
  marks = {label: handle for of_axes in pairs for handle, label in of_axes}
  figure.legend(marks.values(), marks.keys(), loc="outside lower center", ncols=3, frameon=False)
  return figure


def png_of(figure: Figure) -> bytes:
  figure.savefig(png := io.BytesIO(), format="png", dpi=110)
  return png.getvalue()


def write_for_print(figure: Figure, folder: epath.Path, name: str) -> bytes:
  """Writes it as PDF and as SVG, the same bytes each time, and returns the SVG."""
  # Publishers refuse the Type 3 fonts that are the default.
  with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": name}):
    for kind, date in (("pdf", "CreationDate"), ("svg", "Date")):
      figure.savefig(made := io.BytesIO(), format=kind, metadata={date: None})
      (folder / f"{name}.{kind}").write_bytes(made.getvalue())
  return made.getvalue()
