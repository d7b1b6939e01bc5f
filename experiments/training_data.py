"""From the flags of `train` and `run` to their sources of problems: a task, files, or a mixture."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from mvot_jax.backbones.base import Index
from mvot_jax.checkpoints import store
from mvot_jax.checkpoints.data_record import DataRecord
from mvot_jax.data import problems as sources
from mvot_jax.data.source import Generated, HeldOut, Source
from mvot_jax.data.streams import StreamedData
from mvot_jax.environments import registry
from mvot_jax.environments.formats import datasets
from mvot_jax.environments.game import GameTask, draw_split
from mvot_jax.environments.interleaved.task import TASK as TRACE_TASK
from mvot_jax.environments.registry import resolve_game_task, resolve_task
from mvot_jax.episode import sides
from mvot_jax.experiments.jobs import Listed, read_list, read_numbers, to_path
from mvot_jax.experiments.training_flags import SourceFlags, TrainingFlags
from mvot_jax.io import files
from mvot_jax.options import flag_names
from mvot_jax.splits import SplitRules, spread
from mvot_jax.task import Problem, Task
from mvot_jax.training import runs
from mvot_jax.training.config import TrainConfig


@dataclasses.dataclass(frozen=True)
class Found:
  """What the flags name, before the settings that its `Source` needs are known."""

  job: TrainingFlags
  task: Task
  frames: str | None
  splits: Mapping[str, Sequence[Problem]]
  streamed: Mapping[str, Sequence[epath.Path]]
  rules: SplitRules = SplitRules.DISJOINT

  @property
  def art(self) -> str:
    """The art to train on: the one that was asked for, or else the data's or the task's."""
    stored = _all(self.splits)
    return self.frames or (stored[0].art if stored else self.task.arts[0])

  @functools.cached_property
  def rows(self) -> StreamedData:
    """Its interleaved dataset, which is opened once."""
    needs_tests = self.job.command() == "run"
    return StreamedData(self.streamed, needs_tests, self.job.skip_broken, self.rules)


def run_folder(job: TrainingFlags, names: Iterable[str]) -> epath.Path:
  """Returns the folder of the run on the sources that have these names."""
  return to_path(getattr(job, "out", "") or f"runs/{'+'.join(names)}")


def mixed_jobs(job: TrainingFlags) -> dict[str, tuple[TrainingFlags, float]]:
  """By a name for its folder, each part of `--mix` as a job of its own, and its weight."""
  if job.task:
    raise ValueError("--mix names the tasks; leave out --task")
  if given := [name for name in (*flag_names(SourceFlags), "wording") if getattr(job, name)]:
    raise ValueError(f"--{given[0]} is for one task or dataset, and does not go with --mix")
  jobs = dict[str, tuple[TrainingFlags, float]]()
  for item in filter(None, map(str.strip, str(job.mix).split(","))):
    what, weight = _weighted(item)
    is_task = what in registry.BUILT_IN or not to_path(what).exists()
    if is_task and ":" not in what and re.search(r"[./]", what):
      raise FileNotFoundError(f"{what}: no such file or folder")
    name = resolve_task(what).name if is_task else re.sub(r"\W+", "-", to_path(what).stem) or "data"
    if is_task and name in jobs:
      raise ValueError(f"--mix names {name} twice")
    if name in (*jobs, "model", "checkpoints", "tensorboard"):
      name += f"-{len(jobs) + 1}"
    flag: dict[str, Any] = {"task" if is_task else "data": what}
    jobs[name] = dataclasses.replace(job, mix="", **flag), weight
  if len(jobs) < 2:
    raise ValueError("--mix takes two or more tasks or files, with commas; for one, give --task")
  return jobs


def _weighted(item: str) -> tuple[str, float]:
  what, has_weight, text = item.rpartition("=")
  if not has_weight or registry.ends_in_option(item) or to_path(item).exists():
    return item, 1.0
  if not re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*", text) or not 0 < float(text) < math.inf:
    raise ValueError(f"in --mix, the weight of {what} must be a number above 0; got {text!r:.40}")
  return what.strip(), float(text)


def find(job: TrainingFlags, index: Index, default_task: str) -> Found:
  """Finds the job's one source, by the split rules of its run. `index` is the base model's."""
  # With --data, a model of several tasks leaves it to the data which of them it is.
  name = store.only_task_name(index) if job.data else index.get("task")
  task = resolve_task(job.task or name) if job.task or name else None  # type: ignore[arg-type]
  # With no --out the folder is named after the task, which only the data may tell.
  likely = runs.split_rules(run_folder(job, [task.name if task else index.get("task", "")]))
  found = _find(job, task, index.get("frames"), default_task, likely)
  rules = runs.split_rules(run_folder(job, [found.task.name]))
  return found if rules == likely else _find(job, task, index.get("frames"), default_task, rules)


def find_parts(job: TrainingFlags) -> tuple[dict[str, Found], list[float]]:
  """Returns the parts of `--mix` by their names, and their weights."""
  jobs = mixed_jobs(job)
  rules, found = runs.split_rules(run_folder(job, jobs)), {}
  for name, (part, _) in jobs.items():
    found[name] = _find(part, resolve_task(part.task) if part.task else None, None, "", rules)
  return found, [weight for _, weight in jobs.values()]


def _find(
  job: TrainingFlags,
  task: Task | None,
  trained_on: str | None,
  default_task: str,
  rules: SplitRules,
) -> Found:
  """Reads any `--data`. `trained_on` is the art of the model to go on from."""
  frames = _art(job) or job.frames or trained_on or None
  streamed = datasets.interleaved_files(job.data, frames, rules) if job.data else {}
  splits = {}
  if streamed:
    if task and task.name != TRACE_TASK.name:
      raise ValueError(f"{job.data}: holds interleaved traces, but the task is {task.name}")
    task = TRACE_TASK
  elif job.data:
    splits = datasets.read_splits(
      job.data, frames=frames, task=task, skip_broken=job.skip_broken, rules=rules
    )
  if public := next((problem.benchmark for problem in _all(splits) if problem.benchmark), None):
    raise ValueError(f"{public} is a test set: give it to mvot evaluate, and here as --hold_out")
  task = task or (datasets.only_task(_all(splits)) if _all(splits) else resolve_task(default_task))
  share = task.defaults.broad_share if job.broad_share is None else job.broad_share
  job = dataclasses.replace(job, task=job.task or task.name, broad_share=share)
  return Found(job, task.under(rules), frames, splits, streamed, rules)


def read_source(name: str, found: Found, config: TrainConfig) -> Source:
  """Returns the source of a run that has only one."""
  hold_out = _hold_out(found, is_mixed=False)
  return _source(name, found, config, hold_out, HeldOut.from_splits({"test": hold_out}))


def read_parts(parts: Mapping[str, Found], config: TrainConfig) -> list[Source]:
  """Returns the sources of a mixture. None trains on the tests or the validation of any."""
  first = next(iter(parts.values()))
  hold_out = _hold_out(first, is_mixed=True)
  if first.rules == SplitRules.ORIGINAL:
    return [_source(name, found, config, hold_out, HeldOut()) for name, found in parts.items()]
  others = _kept_by_any(list(parts.values()), hold_out)
  stored = [problem for found in parts.values() for problem in _all(_untrained(found.splits))]
  read = []
  for name, found in parts.items():
    # A simulator is told which problems not to draw. Files are read, and then checked.
    spared = [] if found.job.data else [x for x in stored if x.task == found.task.name]
    read.append(_source(name, found, config, [*hold_out, *spared], others))
  return read


def _kept_by_any(parts: Sequence[Found], hold_out: Sequence[Problem]) -> HeldOut:
  """Returns what the parts of a mixture, and `--hold_out`, keep out of training."""
  kept = [HeldOut.from_splits({"test": hold_out})]
  for found in parts:
    if found.streamed:
      kept.append(found.rows.held_out())
    elif found.job.data:
      kept.append(HeldOut.from_splits(found.splits))
    else:
      kept.append(HeldOut.from_simulator(found.task.name))
  return HeldOut.union(kept)


def _source(
  name: str, found: Found, config: TrainConfig, held_out: Sequence[Problem], others: HeldOut
) -> Source:
  """Returns one source. It trains on none of `held_out`, and on nothing that `others` keep."""
  job, epochs = found.job, config.supervised.epochs
  if job.random_walks and (job.data or epochs or not config.rows.sample_branches):
    raise ValueError("--random_walks is for fresh problems of a planning task")
  if job.data or epochs or not config.rows.sample_branches:
    if job.unusual_share:
      raise ValueError("--unusual_share is for fresh problems; see mvot generate --unusual")
    if given := [flag for flag in ("longest_list", "restart_share") if getattr(job, flag)]:
      raise ValueError(f"--{given[0]} is for fresh problems with lists of actions")
    if job.curriculum:
      raise ValueError("--curriculum is for fresh problems")
  if job.data and job.sizes:
    raise ValueError("--sizes is for generated problems; --data brings its own sizes")
  source: Source
  if found.streamed:
    keys = {problem.key for problem in held_out}
    source = found.rows.source(config.seed, keys, others, _data_name(job))
  elif job.data:
    source = _stored(found, config, held_out, others)
  else:
    source = _simulated(found, config, held_out)
  return dataclasses.replace(source, name=name)


def _simulated(found: Found, config: TrainConfig, held_out: Sequence[Problem]) -> Source:
  """Returns the source of a task's own problems, with its tests and any curriculum."""
  job, task, sizes = found.job, resolve_game_task(found.task), read_numbers(found.job.sizes)

  def tests(count: int) -> list[Problem]:
    problems = draw_split(task, "test", count, config.seed, sizes, at_most=True)
    return [problem.with_frames(found.art) for problem in problems]

  source = dataclasses.replace(_generated(found, config, held_out, sizes), tests=tests)
  if found.rules == SplitRules.ORIGINAL:  # It counts as any model of an earlier release does.
    source = dataclasses.replace(source, record=lambda: DataRecord.unknown([task.name]))
  if not (job.curriculum and isinstance(source, Generated)):
    return source
  order = sorted(task.size_weights(sizes), key=sides)
  rows = job.curriculum * config.rows.batch_size * config.supervised.accumulate
  stages = [
    (_generated(found, config, held_out, order[:count], validation_count=0), count * rows)
    for count in range(1, len(order))
  ]
  return dataclasses.replace(source, curriculum=stages).with_identity(curriculum=job.curriculum)


def _hold_out(found: Found, is_mixed: bool) -> list[Problem]:
  """Returns the problems that `--hold_out` names."""
  if not (given := found.job.hold_out):
    return []
  paths = [given] if to_path(given).exists() else str(given).split(",")
  options: dict[str, Any] = {} if is_mixed else {"frames": found.task.arts[0], "task": found.task}
  options |= {"skip_broken": found.job.skip_broken, "rules": found.rules}
  return [x for at in paths for x in _all(datasets.read_splits(at, **options))]


def _data_name(job: TrainingFlags) -> str:
  """Returns the name alone, since a model that is shared should not give away paths."""
  return files.absolute(to_path(job.data)).name


def _stored(
  found: Found, config: TrainConfig, held_out: Sequence[Problem], others: HeldOut
) -> Source:
  """Returns the source of a dataset that has been read whole."""
  method, _ = config.reasoning.resolve()
  has_only_answers = all(x.art == "given" and not x.executed for x in _all(found.splits))
  if has_only_answers and method.needs_steps:
    raise ValueError(f"{found.job.data}: no problem has `steps`; give them, or use --method=direct")
  splits = dict(found.splits)
  if found.rules != SplitRules.ORIGINAL:  # Its own files, too, may have a problem in two splits.
    kept = HeldOut.union([HeldOut.from_splits(splits), others])
    splits["train"] = [x for x in splits["train"] if not kept.bars_training(x)]
    splits["validation"] = [x for x in splits["validation"] if not kept.shows_test(x)]
    if found.splits["train"] and not splits["train"]:
      raise ValueError(f"{found.job.data}: every training problem is also a test, or is held out")
  source = sources.listed_source(found.task, splits, found.art, held_out, _data_name(found.job))
  return dataclasses.replace(source, tests=functools.partial(spread, found.splits["test"]))


def _generated(
  found: Found, config: TrainConfig, held_out: Sequence[Problem], sizes: Sequence[Any], **fresh: Any
) -> Source:
  """Returns a source of problems of these sizes: a fixed set for epochs, or else fresh ones."""
  job, task, art = found.job, resolve_game_task(found.task), found.art
  if art not in ("drawn", *datasets.ARTS):
    raise ValueError(f"generated problems have drawn frames; for {art!r} ones, give --data")
  if config.supervised.epochs or not config.rows.sample_branches:
    source = sources.fixed_source(task, task.epoch_size, config.seed, sizes, held_out)
  else:
    answers, broad = _read_answers(job.broad_answers, task), job.broad_share or 0.0
    source = sources.fresh_source(
      task, config.seed, sizes, broad, held_out, answers, job.unusual_share or 0.0, **fresh
    )
  if job.restart_share:
    source = sources.with_restarts(source, job.restart_share, held_out)
  if job.longest_list:
    source = sources.with_short_lists(source, job.longest_list)
  if job.random_walks:
    source = sources.with_random_walks(source)
  return source if art == "drawn" else sources.with_art(source, art)


def _art(job: TrainingFlags) -> str:
  if job.art not in ("", "ours", *datasets.ARTS):
    raise ValueError(f"unknown art {job.art!r}; choose from ours, {', '.join(datasets.ARTS)}")
  if job.art and job.frames not in ("", "drawn"):
    raise ValueError(f"--art draws the pictures, so it does not go with --frames={job.frames}")
  return "drawn" if job.art == "ours" else job.art


def _read_answers(text: Listed, task: GameTask) -> dict[str, float] | None:
  parts, letters = read_list(text), task.steered_answers
  if not parts:
    return None
  if len(parts) != len(letters) or not all(part.isdecimal() and int(part) for part in parts):
    wanted = f"{len(letters)} positive whole numbers" if letters else "no weights"
    raise ValueError(f"broad_answers takes {wanted} for {task.name}; got {text!r}")
  return dict(zip(letters, map(float, parts), strict=True))


def _untrained(splits: Mapping[str, Sequence[Problem]]) -> dict[str, Sequence[Problem]]:
  return {split: problems for split, problems in splits.items() if split != "train"}


def _all(splits: Mapping[str, Sequence[Problem]]) -> list[Problem]:
  return [problem for split in splits.values() for problem in split]
