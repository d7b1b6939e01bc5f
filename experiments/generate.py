"""`mvot generate`: writes a dataset."""

import collections
import dataclasses
import statistics
from collections.abc import Sequence

from etils import epath

from mvot_jax import outputs
from mvot_jax.environments import datasets, sampling
from mvot_jax.environments.protocol import Problem
from mvot_jax.environments.tasks import get_task
from mvot_jax.experiments.arguments import REQUIRED, Arguments, read_sizes
from mvot_jax.options import check_bounds, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags:
  task: str = option(REQUIRED, "maze, minibehavior or frozenlake.")
  out: str = option(REQUIRED, "The dataset's folder.")
  count: int = option(5000, "Problems in all: 80% train, 10% validation, 10% test.")
  seed: int = option(0, "The same seed gives the same dataset.", at_least=0)
  sizes: str = option("", "Grid sizes, such as 3,4. By default the paper's, in its proportions.")
  broad: bool = option(False, "Long lists, blocked moves and odd layouts, not the paper's mix.")


def main(argv: Sequence[str]) -> None:
  flags = Arguments("generate", argv, Flags).over(Flags())
  check_bounds(flags)
  task, sizes, out = (
    get_task(flags.task),
    read_sizes(flags.sizes),
    epath.Path(flags.out).expanduser(),
  )
  settings = dataclasses.asdict(flags) | {"task": task.NAME, "sizes": sizes}
  del settings["out"]
  outputs.check_free(out, "generate", settings, datasets.OUTPUTS)
  splits = sampling.draw_dataset(task, flags.count, flags.seed, sizes, flags.broad)
  outputs.claim(out, "generate", settings, datasets.OUTPUTS)
  datasets.write_dataset(out, splits, flags.seed)
  for split, problems in splits.items():
    print(f"{split}: {_describe(problems)}")
  print(f"Wrote {out}")


def _describe(problems: Sequence[Problem]) -> str:
  listed = statistics.mean(len(problem.actions) for problem in problems)
  executed = statistics.mean(len(problem.executed) for problem in problems)
  answers = sorted(collections.Counter(problem.answer for problem in problems).items())
  return (
    f"{len(problems)} problems, {listed:.2f} actions listed and {executed:.2f} executed, answers "
    + ", ".join(f"{answer} {count}" for answer, count in answers)
  )
