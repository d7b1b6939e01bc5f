"""`mvot generate`: writes a dataset."""

import dataclasses

from etils import epath

from mvot_jax.environments import game
from mvot_jax.environments.formats import datasets
from mvot_jax.environments.game import GameTask
from mvot_jax.environments.registry import PAPER_TASKS, TASK_HELP, resolve_game_task
from mvot_jax.experiments import jobs
from mvot_jax.experiments.jobs import REQUIRED, Job, Listed, read_numbers, to_path
from mvot_jax.experiments.report.published import dataset_statistics
from mvot_jax.io import outputs
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import lock_folder
from mvot_jax.options import option
from mvot_jax.splits import SPLITS
from mvot_jax.task import Problem

_DEFAULT_COUNT = 5000
_Splits = dict[str, list[Problem]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateJob(Job):
  """The flags of `mvot generate`."""

  task: str = option(REQUIRED, f"{TASK_HELP}.")
  out: Location = option(REQUIRED, "The dataset's folder.")
  count: int | None = option(
    None, f"Problems in all ({_DEFAULT_COUNT}): 80% train, 10% validation, 10% test.", at_most=10**6
  )
  seed: int = option(0, "The same seed gives the same dataset.", at_least=0)
  sizes: Listed = option(
    "", "Grid sizes, such as 3,4; for mathworld, depths. By default the paper's."
  )
  broad: bool = option(False, "Long lists, blocked moves and odd layouts, not the paper's mix.")
  unusual: bool = option(False, "Lists that step back in a maze, or handle the printer anywhere.")
  paper: bool = option(False, "The paper's count of problems at each size, with its statistics.")
  tfds: bool = option(False, "Write that dataset with TFDS, pictures and all, in this data_dir.")


def generate(job: GenerateJob) -> epath.Path:
  """Writes a dataset, prints its statistics, and returns its folder."""
  task = resolve_game_task(job.task)
  is_paper_dataset = job.paper or job.tfds
  if job.unusual:
    game.check_has_unusual(task)
    if job.broad:
      raise ValueError("choose one of --broad and --unusual")
  if is_paper_dataset:
    _check_paper_flags(job, task)
  elif job.count is None:
    job = dataclasses.replace(job, count=_DEFAULT_COUNT)
  out = to_path(job.out)
  with lock_folder(out):
    if job.tfds:
      splits, out = _write_tfds(task, out)
    else:
      splits = _write_dataset(task, out, job)
    jobs.write_flag_file(out, job)
  if is_paper_dataset:
    for name, ours, theirs in [("", "ours", "the paper's"), *dataset_statistics(splits)]:
      print(f"{name:26}{ours:28}{theirs}")
  else:
    for split, problems in splits.items():
      print(f"{split}: {task.describe_problems(problems)}")
  print(f"Wrote {out}")
  return out


def _check_paper_flags(job: GenerateJob, task: GameTask) -> None:
  """Refuses the flags that would make the dataset differ from the paper's."""
  if task.name not in PAPER_TASKS:
    raise ValueError(f"--paper and --tfds are for {', '.join(PAPER_TASKS)}")
  changes = {"count": job.has("count"), "sizes": job.sizes, "broad": job.broad}
  changes |= {"unusual": job.unusual, "seed": job.tfds and job.seed != 0}
  if ignored := [name for name, value in changes.items() if value]:
    raise ValueError(
      f"--{ignored[0]} cannot change the {'TFDS' if job.tfds else 'paper-size'} dataset"
    )


def _write_dataset(task: GameTask, out: epath.Path, job: GenerateJob) -> _Splits:
  """Generates a dataset, writes it to `out`, and returns its splits."""
  sizes = read_numbers(job.sizes)
  count = _DEFAULT_COUNT if job.count is None else job.count
  settings = dataclasses.asdict(job) | {"task": task.name, "sizes": sizes, "count": count}
  del settings["out"]
  outputs.check_free(out, "generate", settings, datasets.OUTPUTS)
  if job.paper:
    paper = PAPER_TASKS[task.name]
    splits = {split: paper.generate_paper_split(split, job.seed) for split in SPLITS}
  else:
    splits = game.generate_dataset(task, count, job.seed, sizes, job.broad, job.unusual)
  outputs.claim(out, "generate", settings, datasets.OUTPUTS)
  datasets.write_dataset(out, splits, job.seed)
  return splits


def _write_tfds(task: GameTask, data_dir: epath.Path) -> tuple[_Splits, epath.Path]:
  """Writes the paper's dataset with TFDS, and returns its splits and its folder."""
  from mvot_jax.environments.formats.tfds import BUILDERS  # TFDS is slow to import.

  builder = BUILDERS[task.name](data_dir=data_dir)
  builder.download_and_prepare()
  return datasets.read_splits(builder.data_path), builder.data_path
