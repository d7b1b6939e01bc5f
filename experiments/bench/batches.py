"""Many problems in batches, against the same call for each of them. Neither side scores."""

from typing import Any

from mvot_jax.api import load
from mvot_jax.environments import sampling
from mvot_jax.environments.tasks import get_task
from mvot_jax.experiments.bench.comparison import Comparison, Rules, require
from mvot_jax.experiments.bench.ours import Ours

_MODEL = "frozenlake-small"
_STRIDE = 10  # One by one, no problem bears on another's time, so a sample stands for all.


def measure(count: int, rules: Rules) -> dict[str, Any]:
  with Comparison(rules) as comparison:
    together = comparison.enter("batched", "batches:Solving", count, True)
    alone = comparison.enter("one_by_one", "batches:Solving", count, False)
    require(together[::_STRIDE] == alone, "other traces in batches than one by one")
    timings = comparison.time()
  problems = {"batched": len(together), "one_by_one": len(alone)}
  seconds = {name: timing.median / problems[name] for name, timing in timings.items()}
  return {
    "model": _MODEL,
    "problems": problems,
    "seconds_a_problem": seconds,
    "timings": {name: timing.record() for name, timing in timings.items()},
    "speedup": seconds["one_by_one"] / seconds["batched"],
  }


class Solving(Ours):
  def __init__(self, count: int, in_batches: bool):
    super().__init__()
    self._model, self._in_batches = load(_MODEL), in_batches
    self._problems = sampling.draw_split(get_task(self._model.task), "test", count, seed=0)

  def check(self) -> list[dict[str, Any]]:
    self.run()
    return [trace.record() for trace in self._traces]

  def run(self) -> None:
    if self._in_batches:
      self._traces = self._model.solve_all(self._problems)
    else:
      self._traces = [self._model.solve(problem) for problem in self._problems[::_STRIDE]]
