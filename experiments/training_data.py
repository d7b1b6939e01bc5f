"""Turns the flags of training into sources of problems: a task, a dataset, or a mixture."""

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
from mvot_jax.environments.game import GameTask, generate_split
from mvot_jax.environments.interleaved.task import TASK as TRACE_TASK
from mvot_jax.environments.registry import resolve_game_task, resolve_task
from mvot_jax.episode import sides
from mvot_jax.experiments.jobs import Listed, read_list, read_numbers, to_path
from mvot_jax.experiments.training_flags import SourceFlags, TrainingFlags
from mvot_jax.io import files
from mvot_jax.options import flag_names
from mvot_jax.splits import SplitRules, spread
from mvot_jax.task import Problem, Task
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.provenance import StoredRun


@dataclasses.dataclass(frozen=True)
class SourceSpec:
  """A task or dataset that the flags name. It becomes a `Source` once the config is known."""

  job: TrainingFlags
  task: Task
  frames: str | None
  splits: Mapping[str, Sequence[Problem]]
  streamed: Mapping[str, Sequence[epath.Path]]
  rules: SplitRules = SplitRules.DISJOINT

  @property
  def art(self) -> str:
    """The art to train on: the one that was asked for, or else the data's or the task's."""
    stored = _all_problems(self.splits)
    return self.frames or (stored[0].art if stored else self.task.arts[0])

  @functools.cached_property
  def rows(self) -> StreamedData:
    """The interleaved dataset, which is opened on first use and then cached."""
    needs_tests = self.job.command() == "run"
    return StreamedData(self.streamed, needs_tests, self.job.skip_broken, self.rules)

  def generates_fresh_problems(self, config: TrainConfig) -> bool:
    """Returns whether each step generates new problems, instead of reading a fixed set."""
    return config.rows.sample_branches and not (self.job.data or config.supervised.epochs)


def run_folder(job: TrainingFlags, names: Iterable[str]) -> epath.Path:
  """Returns the folder of the run on the sources that have these names."""
  return to_path(getattr(job, "out", "") or f"runs/{'+'.join(names)}")


def split_mix(job: TrainingFlags) -> dict[str, tuple[TrainingFlags, float]]:
  """Returns a job and a weight for each part of `--mix`, by the name of the part's folder."""
  if job.task:
    raise ValueError("--mix names the tasks; leave out --task")
  if given := [name for name in (*flag_names(SourceFlags), "wording") if getattr(job, name)]:
    raise ValueError(f"--{given[0]} is for one task or dataset, and does not go with --mix")
  jobs = dict[str, tuple[TrainingFlags, float]]()
  for item in filter(None, map(str.strip, str(job.mix).split(","))):
    what, weight = _split_weight(item)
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


def _split_weight(item: str) -> tuple[str, float]:
  """Splits an item of `--mix`, such as `maze=3`, into what it names and its weight."""
  what, has_weight, text = item.rpartition("=")
  if not has_weight or registry.ends_in_option(item) or to_path(item).exists():
    return item, 1.0
  if not re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*", text) or not 0 < float(text) < math.inf:
    raise ValueError(f"in --mix, the weight of {what} must be a number above 0; got {text!r:.40}")
  return what.strip(), float(text)


def find_source(job: TrainingFlags, index: Index, default_task: str) -> SourceSpec:
  """Finds the job's one source, by the split rules of its run. `index` is the base model's."""
  # If the model knows several tasks, --data decides which one is trained.
  name = store.only_task_name(index) if job.data else index.get("task")
  name = job.task or name
  task = resolve_task(name) if name else None
  # With no --out the folder is named after the task, which may be known only once the data is read.
  # So the split rules are guessed first, and the data is read again if the guess was wrong.
  likely_folder = run_folder(job, [task.name if task else index.get("task", "")])
  likely = StoredRun.read(likely_folder).split_rules
  spec = _read_spec(job, task, likely, index.get("frames"), default_task)
  rules = StoredRun.read(run_folder(job, [spec.task.name])).split_rules
  if rules != likely:
    spec = _read_spec(job, task, rules, index.get("frames"), default_task)
  return spec


def find_parts(job: TrainingFlags) -> tuple[dict[str, SourceSpec], list[float]]:
  """Returns the parts of `--mix` by their names, and their weights."""
  jobs = split_mix(job)
  rules = StoredRun.read(run_folder(job, jobs)).split_rules
  tasks = {name: resolve_task(part.task) for name, (part, _) in jobs.items() if part.task}
  specs = {}
  for name, (part, _) in jobs.items():
    task = tasks.get(name) or datasets.task_of_dataset(part.data, tasks.values())
    specs[name] = _read_spec(part, task, rules)
  return specs, [weight for _, weight in jobs.values()]


def _read_spec(
  job: TrainingFlags,
  task: Task | None,
  rules: SplitRules,
  base_art: str | None = None,
  default_task: str = "",
) -> SourceSpec:
  """Reads any `--data`, and determines the task. `base_art` is the base model's art."""
  frames = _requested_art(job) or job.frames or base_art or None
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
  stored = _all_problems(splits)
  if benchmark := next((problem.benchmark for problem in stored if problem.benchmark), None):
    raise ValueError(f"{benchmark} is a test set: give it to mvot evaluate, and here as --hold_out")
  if task is None:
    task = datasets.only_task(stored) if stored else resolve_task(default_task)
  share = task.defaults.broad_share if job.broad_share is None else job.broad_share
  job = dataclasses.replace(job, task=job.task or task.name, broad_share=share)
  return SourceSpec(job, task.under(rules), frames, splits, streamed, rules)


def read_source(spec: SourceSpec, config: TrainConfig) -> Source:
  """Returns the source of a run that has only one."""
  hold_out = _read_hold_out([spec])
  return _make_source(
    spec.task.name, spec, config, hold_out, HeldOut.from_splits({"test": hold_out})
  )


def read_parts(parts: Mapping[str, SourceSpec], config: TrainConfig) -> list[Source]:
  """Returns the sources of a mixture. No part trains on any part's tests or validation."""
  first = next(iter(parts.values()))
  hold_out = _read_hold_out(list(parts.values()))
  if first.rules == SplitRules.ORIGINAL:
    return [_make_source(name, spec, config, hold_out, HeldOut()) for name, spec in parts.items()]
  others = _held_out_by_any(list(parts.values()), hold_out)
  stored = []
  for spec in parts.values():
    stored += _all_problems({split: x for split, x in spec.splits.items() if split != "train"})
  parts_read = []
  for name, spec in parts.items():
    # A simulator is told in advance which problems to avoid. Problems from files are filtered by
    # `others` after reading.
    avoided = [] if spec.job.data else [x for x in stored if x.task == spec.task.name]
    parts_read.append(_make_source(name, spec, config, [*hold_out, *avoided], others))
  return parts_read


def _held_out_by_any(parts: Sequence[SourceSpec], hold_out: Sequence[Problem]) -> HeldOut:
  """Returns what the parts of a mixture, and `--hold_out`, keep out of training."""
  kept = [HeldOut.from_splits({"test": hold_out})]
  for spec in parts:
    if spec.streamed:
      kept.append(spec.rows.held_out())
    elif spec.job.data:
      kept.append(HeldOut.from_splits(spec.splits))
    else:
      kept.append(HeldOut.from_simulator(spec.task.name))
  return HeldOut.union(kept)


def _make_source(
  name: str, spec: SourceSpec, config: TrainConfig, held_out: Sequence[Problem], others: HeldOut
) -> Source:
  """Returns one source, whose training problems exclude `held_out` and what `others` hold out."""
  job = spec.job
  if not spec.generates_fresh_problems(config):
    if job.random_walks:
      raise ValueError("--random_walks is for fresh problems of a planning task")
    if job.unusual_share:
      raise ValueError("--unusual_share is for fresh problems; see mvot generate --unusual")
    if given := [flag for flag in ("longest_list", "restart_share") if getattr(job, flag)]:
      raise ValueError(f"--{given[0]} is for fresh problems with lists of actions")
    if job.curriculum:
      raise ValueError("--curriculum is for fresh problems")
  if job.data and job.sizes:
    raise ValueError("--sizes is for generated problems; --data brings its own sizes")
  source: Source
  if spec.streamed:
    keys = {problem.key for problem in held_out}
    source = spec.rows.source(config.seed, keys, others, _data_name(job))
  elif job.data:
    source = _stored_source(spec, config, held_out, others)
  else:
    source = _simulator_source(spec, config, held_out)
  return dataclasses.replace(source, name=name)


def _simulator_source(spec: SourceSpec, config: TrainConfig, held_out: Sequence[Problem]) -> Source:
  """Returns the source of a task's own problems, with its tests and any curriculum."""
  job, task = spec.job, resolve_game_task(spec.task)
  sizes = read_numbers(job.sizes)

  def tests(count: int) -> list[Problem]:
    problems = generate_split(task, "test", count, config.seed, sizes, at_most=True)
    return [problem.with_frames(spec.art) for problem in problems]

  source = dataclasses.replace(_generated_source(spec, config, held_out, sizes), tests=tests)
  if spec.rules == SplitRules.ORIGINAL:  # An earlier release kept no record of its data.
    source = dataclasses.replace(source, record=lambda: DataRecord.unknown([task.name]))
  if not (job.curriculum and isinstance(source, Generated)):
    return source
  order = sorted(task.size_weights(sizes), key=sides)
  rows = job.curriculum * config.rows.batch_size * config.supervised.accumulate
  stages = [
    (_generated_source(spec, config, held_out, order[:count], validation_count=0), count * rows)
    for count in range(1, len(order))
  ]
  return dataclasses.replace(source, curriculum=stages).with_identity(curriculum=job.curriculum)


def _read_hold_out(parts: Sequence[SourceSpec]) -> list[Problem]:
  """Returns the problems that `--hold_out` names, for one source or for the parts of a mixture."""
  first, problems = parts[0], []
  given = first.job.hold_out
  if not given:
    return []
  for path in [given] if to_path(given).exists() else str(given).split(","):
    options: dict[str, Any] = {"frames": first.task.arts[0], "task": first.task}
    if len(parts) > 1:
      options = {"task": datasets.task_of_dataset(path, [part.task for part in parts])}
    options |= {"skip_broken": first.job.skip_broken, "rules": first.rules}
    problems += _all_problems(datasets.read_splits(path, **options))
  return problems


def _data_name(job: TrainingFlags) -> str:
  """Returns the last part of `--data`, since a shared model should not give away paths."""
  return files.absolute_path(to_path(job.data)).name


def _stored_source(
  spec: SourceSpec, config: TrainConfig, held_out: Sequence[Problem], others: HeldOut
) -> Source:
  """Returns the source of a dataset that has been read whole."""
  method, _ = config.reasoning.resolve()
  has_only_answers = all(x.art == "given" and not x.executed for x in _all_problems(spec.splits))
  if has_only_answers and method.needs_steps:
    raise ValueError(f"{spec.job.data}: no problem has `steps`; give them, or use --method=direct")
  splits = dict(spec.splits)
  # Even one dataset's own files may have a problem in two splits.
  if spec.rules != SplitRules.ORIGINAL:
    kept = HeldOut.union([HeldOut.from_splits(splits), others])
    splits["train"] = [x for x in splits["train"] if not kept.bars_training(x)]
    splits["validation"] = [x for x in splits["validation"] if not kept.shows_test(x)]
    if spec.splits["train"] and not splits["train"]:
      raise ValueError(f"{spec.job.data}: every training problem is also a test, or is held out")
  source = sources.listed_source(spec.task, splits, spec.art, held_out, _data_name(spec.job))
  return dataclasses.replace(source, tests=functools.partial(spread, spec.splits["test"]))


def _generated_source(
  spec: SourceSpec,
  config: TrainConfig,
  held_out: Sequence[Problem],
  sizes: Sequence[Any],
  **fresh: Any,
) -> Source:
  """Returns a source of problems of these sizes: a fixed set for epochs, or else fresh ones."""
  job, task, art = spec.job, resolve_game_task(spec.task), spec.art
  if art not in ("drawn", *datasets.ARTS):
    raise ValueError(f"generated problems have drawn frames; for {art!r} ones, give --data")
  if not spec.generates_fresh_problems(config):
    source = sources.fixed_source(task, task.epoch_size, config.seed, sizes, held_out)
  else:
    answers = _read_answer_weights(job.broad_answers, task)
    broad, unusual = job.broad_share or 0.0, job.unusual_share or 0.0
    source = sources.fresh_source(
      task, config.seed, sizes, broad, held_out, answers, unusual, **fresh
    )
  if job.restart_share:
    source = sources.with_restarts(source, job.restart_share, held_out)
  if job.longest_list:
    source = sources.with_short_lists(source, job.longest_list)
  if job.random_walks:
    source = sources.with_random_walks(source, held_out)
  return source if art == "drawn" else sources.with_art(source, art)


def _requested_art(job: TrainingFlags) -> str:
  """Returns the art that `--art` asks for, or an empty string."""
  if job.art not in ("", "ours", *datasets.ARTS):
    raise ValueError(f"unknown art {job.art!r}; choose from ours, {', '.join(datasets.ARTS)}")
  if job.art and job.frames not in ("", "drawn"):
    raise ValueError(f"--art draws the pictures, so it does not go with --frames={job.frames}")
  return "drawn" if job.art == "ours" else job.art


def _read_answer_weights(text: Listed, task: GameTask) -> dict[str, float] | None:
  """Returns the weight that `--broad_answers` gives each answer, if it is given."""
  parts, letters = read_list(text), task.steered_answers
  if not parts:
    return None
  if len(parts) != len(letters) or not all(part.isdecimal() and int(part) for part in parts):
    wanted = f"{len(letters)} positive whole numbers" if letters else "no weights"
    raise ValueError(f"broad_answers takes {wanted} for {task.name}; got {text!r}")
  return dict(zip(letters, map(float, parts), strict=True))


def _all_problems(splits: Mapping[str, Sequence[Problem]]) -> list[Problem]:
  """Returns the problems of all splits as one list."""
  return [problem for split in splits.values() for problem in split]
