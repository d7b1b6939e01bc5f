"""The study's plots."""

import numpy as np
from matplotlib.figure import Figure

from mvot_jax.experiments.report.figures import with_legend, with_panels
from mvot_jax.experiments.study import published
from mvot_jax.experiments.study.design import ABLATED, BASELINES, PICTURED, TASKS, VARIANTS
from mvot_jax.experiments.study.findings import Findings
from mvot_jax.experiments.study.paper_tables import accuracy

_CURVES = {"v_acc": "V-Acc (higher is better)", "v_red": "V-Red by frame (lower is better)"}
_MODES = {"forced": ("image editing, teacher-forced", "--o"), "free": ("recursive", "-s")}


def accuracies(found: Findings) -> Figure | None:
  figure, panels = with_panels(len(TASKS))
  variants, is_drawn = (*BASELINES, *ABLATED), False
  for index, (axes, (task, title)) in enumerate(zip(panels, TASKS.items(), strict=True)):
    for row, variant in enumerate(variants):
      tests = list(found.tests(task, variant).values())
      if (share := accuracy(tests)) and share.interval:
        error = np.abs(np.array(share.interval)[:, None] - share.value)
        axes.barh(row, share.value, xerr=error, color="C0", label="ours")
        axes.axvline(tests[0]["majority_class_accuracy"], color="grey", label="majority class")
        is_drawn = True
    theirs = [published.ACCURACY[variant][index] for variant in variants]
    axes.plot(theirs, range(len(variants)), "D", color="C1", label="paper (7B)")
    axes.set_yticks(
      range(len(variants)), [VARIANTS[v].label if not index else "" for v in variants]
    )
    axes.set(title=title, xlim=(0, 1.03), ylim=(len(variants) - 0.5, -0.5), xlabel="accuracy")
  return with_legend(figure) if is_drawn else None


def curves(found: Findings) -> Figure | None:
  """Figure 5."""
  if not (records := list(found.each("curve", ABLATED))):
    return None
  figure, panels = with_panels(len(_CURVES))
  for axes, (key, title) in zip(panels, _CURVES.items(), strict=True):
    for cell, record in records:
      for mode, (name, style) in _MODES.items():
        steps, values = zip(*((p["step"], p[mode][key]) for p in record["points"]), strict=True)
        colour, label = f"C{ABLATED.index(cell.variant)}", f"{VARIANTS[cell.variant].label}, {name}"
        axes.plot(steps, values, style, color=colour, label=label, markersize=4)
    axes.set(title=title, xlabel="step")
  return with_legend(figure)


def overlaps(found: Findings) -> Figure | None:
  """Figure 6."""
  if not (records := list(found.each("embeddings", PICTURED))):
    return None
  figure, panels = with_panels(len(TASKS))
  for cell, record in records:
    axes, counts = panels[list(TASKS).index(cell.task)], np.array(record["neighbours"])
    colour, label = f"C{PICTURED.index(cell.variant)}", VARIANTS[cell.variant].label
    axes.plot(counts, record["overlap"], "-o", color=colour, label=label, markersize=4)
    axes.plot(counts, counts / (record["codes"] - 1), ":", color="grey", label="chance")
  for axes, title in zip(panels, TASKS.values(), strict=True):
    axes.plot(*zip(*published.OVERLAP.items(), strict=True), "kD", label="paper (7B), roughly")
    axes.set(title=title, xlabel="nearest neighbours, k", ylabel="share in common", ylim=(0, 1.03))
  return with_legend(figure)
