"""`mvot generate`: writes a dataset."""

import collections
import dataclasses
import statistics
from collections.abc import Sequence

from etils import epath

from mvot_jax import outputs
from mvot_jax.environments import datasets, paper, sampling
from mvot_jax.environments.planning.drawing import needs_detour
from mvot_jax.environments.planning.replay import world_of
from mvot_jax.environments.protocol import Problem, Task
from mvot_jax.environments.tasks import TASKS, get_task, is_planning, task_name
from mvot_jax.experiments import launch_record
from mvot_jax.experiments.jobs import REQUIRED, Job, Listed, Location, read_numbers, to_path
from mvot_jax.experiments.report.published import dataset_statistics
from mvot_jax.folder_lock import exclusive
from mvot_jax.options import option

_COUNT, _LISTED_ANSWERS = 5000, 6
_Splits = dict[str, list[Problem]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateJob(Job):
  task: str = option(REQUIRED, f"{TASKS}.")
  out: Location = option(REQUIRED, "The dataset's folder.")
  count: int | None = option(
    None, f"Problems in all ({_COUNT}): 80% train, 10% validation, 10% test.", at_most=10**6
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
  """Writes a dataset, and returns its folder."""
  task, is_the_papers = get_task(task_name(job.task)), job.paper or job.tfds
  if job.unusual:
    sampling.check_has_unusual(task)
    if job.broad:
      raise ValueError("choose one of --broad and --unusual")
  if is_the_papers:
    _check_for_the_paper(job, task)
  elif job.count is None:
    job = dataclasses.replace(job, count=_COUNT)
  with exclusive(out := to_path(job.out)):
    splits, out = _write_tfds(task, out) if job.tfds else (_write(task, out, job), out)
    launch_record.record(out, job)
  if is_the_papers:
    for name, ours, theirs in [("", "ours", "the paper's"), *dataset_statistics(splits)]:
      print(f"{name:26}{ours:28}{theirs}")
  else:
    for split, problems in splits.items():
      print(f"{split}: {_describe(problems)}")
  print(f"Wrote {out}")
  return out


def _check_for_the_paper(job: GenerateJob, task: Task) -> None:
  if task.NAME not in paper.STATISTICS:
    raise ValueError(f"--paper and --tfds are for {', '.join(paper.STATISTICS)}")
  changes = {"count": job.has("count"), "sizes": job.sizes, "broad": job.broad}
  changes |= {"unusual": job.unusual, "seed": job.tfds and job.seed != 0}
  if ignored := [name for name, value in changes.items() if value]:
    raise ValueError(
      f"--{ignored[0]} cannot change the {'TFDS' if job.tfds else 'paper-size'} dataset"
    )


def _write(task: Task, out: epath.Path, job: GenerateJob) -> _Splits:
  sizes, count = read_numbers(job.sizes), _COUNT if job.count is None else job.count
  settings = dataclasses.asdict(job) | {"task": task.NAME, "sizes": sizes, "count": count}
  del settings["out"]
  outputs.check_free(out, "generate", settings, datasets.OUTPUTS)
  if job.paper:
    splits = {split: paper.draw_split(task, split, job.seed) for split in sampling.SPLITS}
  else:
    splits = sampling.draw_dataset(task, count, job.seed, sizes, job.broad, job.unusual)
  outputs.claim(out, "generate", settings, datasets.OUTPUTS)
  datasets.write_dataset(out, splits, job.seed)
  return splits


def _write_tfds(task: Task, data_dir: epath.Path) -> tuple[_Splits, epath.Path]:
  from mvot_jax.environments.tfds_builders import BUILDERS  # TFDS is slow to import.

  builder = BUILDERS[task.NAME](data_dir=data_dir)
  builder.download_and_prepare()
  return datasets.read_splits(builder.data_path), builder.data_path


def _describe(problems: Sequence[Problem]) -> str:
  if is_planning(problems[0].task):
    lengths = [len(problem.executed) for problem in problems if problem.executed]
    detours = sum(needs_detour(world_of(problem)) for problem in problems)
    return (
      f"{len(problems)} problems, {len(problems) - len(lengths)} with no path and {detours} with "
      f"a detour; shortest paths of {min(lengths, default=0)} to {max(lengths, default=0)} moves"
    )
  listed = statistics.mean(len(problem.actions) for problem in problems)
  executed = statistics.mean(len(problem.executed) for problem in problems)
  counts = collections.Counter(problem.answer for problem in problems)
  answers = sorted(counts.most_common(_LISTED_ANSWERS))
  return (
    f"{len(problems)} problems, {listed:.2f} actions listed and {executed:.2f} executed, answers "
    + ", ".join(f"{answer} {count}" for answer, count in answers)
    + f" and {len(counts) - len(answers)} others" * (len(counts) > len(answers))
  )
