"""The study's report: one self-contained page, and each table and figure as files."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mvot_jax.environments import files
from mvot_jax.experiments.report.figures import png_of
from mvot_jax.experiments.report.html import data_url, render
from mvot_jax.experiments.study import example, further_tables, paper_tables, plots
from mvot_jax.experiments.study.design import PICTURED, TASKS, VARIANTS, Cell, Design
from mvot_jax.experiments.study.findings import Findings
from mvot_jax.experiments.study.folder import FIGURES, REPORT, Folder

_FRAME_FIGURES = {"frozenlake": 4, "maze": 7, "minibehavior": 8}
_PLOTS = {
  "table2": (plots.accuracies, "Table 2 as a plot"),
  "figure5": (plots.curves, "Figure 5: Maze frames over training, on validation problems"),
  "figure6": (plots.overlaps, "Figure 6: neighbours that the embeddings and the codebook share"),
}


class _Picture(NamedTuple):
  name: str
  title: str
  png: bytes


def write_report(design: Design, folder: Folder, preset: str, left: Sequence[Cell]) -> None:
  found = Findings(design, folder)
  papers, further = (
    [table for table in module.tables(found) if table.rows]
    for module in (paper_tables, further_tables)
  )
  pictures = sorted([*_plots(found), *_sheets(found)], key=lambda picture: picture.name != "table2")
  (folder.root / FIGURES).mkdir(exist_ok=True)
  for table in (*papers, *further):
    table.write(folder.root)
  for picture in pictures:
    (folder.root / FIGURES / f"{picture.name}.png").write_bytes(picture.png)
  page = render(
    __package__,
    "study.html.jinja",
    preset=preset,
    scale=design.scale,
    left=left,
    papers=papers,
    further=further,
    pictures=[(picture.title, data_url("image/png", picture.png)) for picture in pictures],
    example=folder.read(example.TASK, "example"),
  )
  (folder.root / REPORT).write_text(page)


def _plots(found: Findings) -> Iterator[_Picture]:
  for name, (draw, title) in _PLOTS.items():
    if figure := draw(found):
      yield _Picture(name, title, png_of(figure))


def _sheets(found: Findings) -> Iterator[_Picture]:
  wanted: list[tuple[object, str, str, str]] = []
  for task, number in _FRAME_FIGURES.items():
    for variant in PICTURED:
      title = f"Figure {number}: {TASKS[task]} frames of {VARIANTS[variant].label}"
      wanted.append((Cell(task, variant, 0), "frames", f"figure{number}_{variant}", title))
  for cell, _ in found.each("embeddings", ("mvot", "lossy")):
    title = f"Figure 9: each code swapped for its nearest neighbour, {VARIANTS[cell.variant].label}"
    wanted.append((cell, "embeddings", f"figure9_{cell.task}_{cell.variant}", title))
  wanted.append((example.TASK, "example", "figure10", "Figure 10: MVoT on a lake that CoT misses"))
  for owner, result, name, title in wanted:
    if (frame := found.folder.picture(owner, result)) is not None:
      yield _Picture(name, title, files.png_bytes(frame))
