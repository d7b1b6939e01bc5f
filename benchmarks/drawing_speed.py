"""Times two models of one task on the same test problems, in turns: the way that each one draws.

  python benchmarks/drawing_speed.py runs/sequential runs/parallel

Both decode with drafts, which is the default. Encoding the pictures and compiling are not timed.
"""

import statistics
import sys
import time

import mvot_jax

_PROBLEMS, _ALONE, _REPEATS = 128, 16, 3


def main(folders: list[str]) -> None:
  models = [mvot_jax.load(folder) for folder in folders]
  problems = mvot_jax.draw_problems(models[0].task, _PROBLEMS, split="test")
  prompts = [[model.prompt(x.frames[0], x.actions) for x in problems] for model in models]
  for name, size, count in (("in batches", _PROBLEMS, _PROBLEMS), ("one at a time", 1, _ALONE)):
    seconds, passes = [[] for _ in models], []
    for _ in range(1 + _REPEATS):  # The first round compiles.
      for model, own, times in zip(models, prompts, seconds, strict=True):
        start = time.perf_counter()
        traces = [x for i in range(0, count, size) for _, x in model.generate(own[i : i + size])]
        times.append((time.perf_counter() - start) / count)
        passes.append(statistics.fmean(trace.passes for trace in traces))
    for model, times, mean in zip(models, seconds, passes, strict=False):
      ms = 1000 * statistics.median(times[1:])
      print(f"{name}, {model.draw}: {ms:.1f} ms and {mean:.0f} passes a trace")


if __name__ == "__main__":
  main(sys.argv[1:])
