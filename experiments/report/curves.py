"""Training curves, as SVG."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from mvot_jax.experiments.report.escapes import for_plots

_PANELS = {
  "Loss": {"cross_entropy": "cross-entropy", "discrepancy": "token discrepancy"},
  "Wholly right, teacher-forced": {"words_right": "words", "frames_right": "frames"},
}
_GRPO = {"Reward": {"reward": "mean"}, "Groups of equal rewards": {"equal_groups": "in a step"}}
_OTHERS = (
  "step",
  "loss",
  "gradient_norm",
  "skipped",
  "tokens",
  "cpu_seconds",
)  # Beside the terms of a user's own loss.


def draw_curves(history: Sequence[Mapping[str, Any]]) -> bytes:
  figure = Figure(figsize=(10, 3.1), layout="constrained")
  names = dict.fromkeys(name for line in history for name in line)
  own = [name for name in names if name not in _OTHERS and not name.startswith("validation_")]
  others = {"Loss": {"loss": "loss"}, "Terms": {name: name for name in own}}
  panels = _PANELS if "cross_entropy" in names else _GRPO if "equal_groups" in names else others
  for axes, (title, series) in zip(figure.subplots(1, 2), panels.items(), strict=True):
    for index, (name, label) in enumerate(series.items()):
      for key, style, split in ((name, "-", "train"), (f"validation_{name}", "o", "validation")):
        if points := [(line["step"], line[key]) for line in history if key in line]:
          steps, values = zip(*points, strict=True)
          axes.plot(steps, values, style, color=f"C{index}", label=for_plots(f"{label}, {split}"))
    axes.set(
      title=title,
      xlabel="step",
      yscale="log" if title == "Loss" and panels is _PANELS else "linear",
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9)
  buffer = io.BytesIO()
  with matplotlib.rc_context({"svg.hashsalt": "curves"}):  # Or its ids are random.
    figure.savefig(buffer, format="svg", metadata={"Date": None})
  return buffer.getvalue()
