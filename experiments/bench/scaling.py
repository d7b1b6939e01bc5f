"""Whether evaluation's time and memory keep in proportion when the dataset grows tenfold."""

from typing import Any

from mvot_jax.api import load
from mvot_jax.environments import sampling
from mvot_jax.environments.tasks import get_task
from mvot_jax.experiments.bench.comparison import Comparison, Rules
from mvot_jax.experiments.bench.ours import Ours
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.scoring.evaluate import results_of

_MODEL = "frozenlake-small"
_WARM_UP_PROBLEMS = 16


def measure(count: int, rules: Rules) -> dict[str, Any]:
  with Comparison(rules) as comparison:
    comparison.enter("small", "scaling:Evaluation", count)
    comparison.enter("tenfold", "scaling:Evaluation", 10 * count)
    timings = comparison.time()
  small, tenfold = timings.values()
  return {
    "model": _MODEL,
    "problems": [count, 10 * count],
    "timings": {name: timing.record() for name, timing in timings.items()},
    "time_ratio": tenfold.median / small.median,
    "memory_ratio": tenfold.peak_bytes / small.peak_bytes,
  }


class Evaluation(Ours):
  def __init__(self, count: int):
    super().__init__()
    self._model = load(_MODEL)
    self._problems = sampling.draw_split(get_task(self._model.task), "test", count, seed=0)

  def check(self) -> None:
    """A problem of each length compiles the same programs as all of them do."""
    lengths = {len(problem.actions): problem for problem in self._problems}
    results_of(
      self._model, [*lengths.values(), *self._problems[:_WARM_UP_PROBLEMS]], DecodeConfig()
    )

  def run(self) -> None:
    results_of(self._model, self._problems, DecodeConfig())
