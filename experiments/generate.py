"""`mvot generate`: writes a dataset."""

import collections
import dataclasses
import statistics
from collections.abc import Sequence

from etils import epath

from mvot_jax import outputs
from mvot_jax.environments import datasets, paper, sampling
from mvot_jax.environments.protocol import Problem, Task
from mvot_jax.environments.tasks import get_task
from mvot_jax.experiments.arguments import REQUIRED, Arguments, read_sizes
from mvot_jax.experiments.report.dataset_statistics import beside_the_paper
from mvot_jax.options import check_bounds, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags:
  task: str = option(REQUIRED, "maze, minibehavior or frozenlake.")
  out: str = option(REQUIRED, "The dataset's folder.")
  count: int = option(5000, "Problems in all: 80% train, 10% validation, 10% test.")
  seed: int = option(0, "The same seed gives the same dataset.", at_least=0)
  sizes: str = option("", "Grid sizes, such as 3,4. By default the paper's, in its proportions.")
  broad: bool = option(False, "Long lists, blocked moves and odd layouts, not the paper's mix.")
  paper: bool = option(False, "The paper's count of problems at each size, with its statistics.")
  tfds: bool = option(
    False, "Write that dataset with TFDS, pictures and all; --out is its data_dir."
  )


def main(argv: Sequence[str]) -> None:
  arguments = Arguments("generate", argv, Flags)
  flags = arguments.over(Flags())
  check_bounds(flags)
  fixed = ("count", "sizes", "broad", *(["seed"] if flags.tfds else []))
  if (flags.paper or flags.tfds) and (ignored := [name for name in fixed if arguments.has(name)]):
    raise ValueError(
      f"--{ignored[0]} cannot change the {'TFDS' if flags.tfds else 'paper-size'} dataset"
    )
  task, out = get_task(flags.task), epath.Path(flags.out).expanduser()
  splits, out = _write_tfds(task, out) if flags.tfds else (_write(task, out, flags), out)
  if flags.paper or flags.tfds:
    for name, ours, theirs in [("", "ours", "the paper's"), *beside_the_paper(splits)]:
      print(f"{name:26}{ours:28}{theirs}")
  else:
    for split, problems in splits.items():
      print(f"{split}: {_describe(problems)}")
  print(f"Wrote {out}")


def _write(task: Task, out: epath.Path, flags: Flags) -> dict[str, list[Problem]]:
  sizes = read_sizes(flags.sizes)
  settings = dataclasses.asdict(flags) | {"task": task.NAME, "sizes": sizes}
  del settings["out"]
  outputs.check_free(out, "generate", settings, datasets.OUTPUTS)
  if flags.paper:
    splits = {split: paper.draw_split(task, split, flags.seed) for split in sampling.SPLITS}
  else:
    splits = sampling.draw_dataset(task, flags.count, flags.seed, sizes, flags.broad)
  outputs.claim(out, "generate", settings, datasets.OUTPUTS)
  datasets.write_dataset(out, splits, flags.seed)
  return splits


def _write_tfds(task: Task, data_dir: epath.Path) -> tuple[dict[str, list[Problem]], epath.Path]:
  from mvot_jax.environments.tfds_builders import BUILDERS  # TFDS is slow to import.

  outputs.check_free(data_dir, "generate", None, ())
  builder = BUILDERS[task.NAME](data_dir=data_dir)
  builder.download_and_prepare()
  return datasets.read_splits(builder.data_path), builder.data_path


def _describe(problems: Sequence[Problem]) -> str:
  listed = statistics.mean(len(problem.actions) for problem in problems)
  executed = statistics.mean(len(problem.executed) for problem in problems)
  answers = sorted(collections.Counter(problem.answer for problem in problems).items())
  return (
    f"{len(problems)} problems, {listed:.2f} actions listed and {executed:.2f} executed, answers "
    + ", ".join(f"{answer} {count}" for answer, count in answers)
  )
