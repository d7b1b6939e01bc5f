"""Trains the three ways to plan on the same budget, and prints their table and draws their plot.

    python benchmarks/ways_to_plan.py runs/ways

It resumes. Each run has its own folder there, and the plot is by_length.png.
"""

import json
import statistics
import sys
from pathlib import Path

from mvot_jax import commands
from mvot_jax.experiments.report.page import plot_by_length

TASK, SIZES, SEEDS, TOKENS = "frozenlake-plan", [3, 4, 5, 6], (0, 1, 2), 2_000_000
WAYS = {"moves": "moves in words", "mvot": "a frame after each move", "search": "a drawn search"}
RATES = ("shortest", "reached", "illegal", "no_path_found")


def scores_of(out: Path, method: str, seed: int) -> dict:
  run = out / f"{method}-{seed}"
  if not (run / "metrics.json").exists():
    budget = {"sizes": SIZES, "tokens": TOKENS, "seed": seed}
    model = commands.train(commands.TrainJob(task=TASK, method=method, out=run, **budget))
    commands.evaluate(commands.EvaluateJob(model=model, data=out / "data", out=run))
  return json.loads((run / "metrics.json").read_text())


def main(out: Path) -> None:
  if not (out / "data/dataset.json").exists():
    job = commands.GenerateJob(task=TASK, sizes=SIZES, count=6000, seed=1, out=out / "data")
    commands.generate(job)
  runs = {way: [scores_of(out, method, seed) for seed in SEEDS] for method, way in WAYS.items()}
  (out / "by_length.png").write_bytes(plot_by_length(runs).files["png"])
  print(f"| way | shortest, by seed | {' | '.join(RATES)} |")
  for way, seeds in runs.items():
    each = (
      "{:.1%} ({:.1%} to {:.1%})".format(x["shortest"], *x["shortest_interval"]) for x in seeds
    )
    means = (f"{statistics.fmean(x[name] for x in seeds):.1%}" for name in RATES)
    print(f"| {way} | {', '.join(each)} | {' | '.join(means)} |")
  print("Walking towards the goal:", seeds[0]["towards_goal"])


if __name__ == "__main__":
  main(Path(sys.argv[1]))
