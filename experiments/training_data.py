"""From the flags of `train` and `run` to their sources of problems: a task, files, or a mixture."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from mvot_jax.data.corpus import Corpus
from mvot_jax.data.held_out import HeldOut
from mvot_jax.data.sources import (
  fresh_corpus,
  generated_corpus,
  in_art,
  stored_corpus,
  with_random_walks,
  with_restarts,
  with_short_lists,
)
from mvot_jax.data.streams import StreamedData
from mvot_jax.environments import datasets, files, paper, recorded, sampling, tasks
from mvot_jax.environments.interleaved import task as traces
from mvot_jax.environments.protocol import Problem, Task
from mvot_jax.environments.split_rules import SplitRules
from mvot_jax.environments.tasks import get_task, get_text, is_planning, task_name
from mvot_jax.episode import sides
from mvot_jax.experiments import presets
from mvot_jax.experiments.jobs import Listed, read_list, read_numbers, to_path
from mvot_jax.experiments.training_flags import TrainingFlags
from mvot_jax.sequences import methods
from mvot_jax.training import runs
from mvot_jax.training.config import TrainConfig
from mvot_jax.weights.data_record import DataRecord

_GENERATED_PROBLEMS = 5000  # For epochs of a task that the paper lacks.
_OF_ONE_SOURCE = (
  "data",
  "frames",
  "art",
  "sizes",
  "wording",
  "broad_answers",
  "random_walks",
  "curriculum",
)


@dataclasses.dataclass(frozen=True)
class Found:
  """What the flags name, before the settings that its corpus needs are known."""

  job: TrainingFlags
  task: str
  frames: str | None
  splits: Mapping[str, Sequence[Problem]]
  streamed: Mapping[str, Sequence[epath.Path]]
  rules: SplitRules = SplitRules.DISJOINT

  @functools.cached_property
  def rows(self) -> StreamedData:
    """Its interleaved dataset, which is opened once."""
    needs_tests = self.job.command() == "run"
    return StreamedData(self.streamed, needs_tests, self.job.skip_broken, self.rules)


@dataclasses.dataclass(frozen=True)
class Source:
  name: str
  corpus: Corpus
  tests: Callable[[int], Sequence[Problem]]  # Up to so many.


def run_folder(job: TrainingFlags, names: Iterable[str]) -> epath.Path:
  """Returns the folder of the run on the sources that have these names."""
  return to_path(getattr(job, "out", "") or f"runs/{'+'.join(names)}")


def mixed_jobs(job: TrainingFlags) -> dict[str, tuple[TrainingFlags, float]]:
  """By a name for its folder, each part of `--mix` as a job of its own, and its weight."""
  if job.task:
    raise ValueError("--mix names the tasks; leave out --task")
  if given := [name for name in _OF_ONE_SOURCE if getattr(job, name)]:
    raise ValueError(f"--{given[0]} is for one task or dataset, and does not go with --mix")
  jobs = dict[str, tuple[TrainingFlags, float]]()
  for item in filter(None, map(str.strip, str(job.mix).split(","))):
    what, weight = _weighted(item)
    is_task = what in tasks.NAMES or not to_path(what).exists()
    if is_task and ":" not in what and re.search(r"[./]", what):
      raise FileNotFoundError(f"{what}: no such file or folder")
    name = task_name(what) if is_task else re.sub(r"\W+", "-", to_path(what).stem) or "data"
    if is_task and name in jobs:
      raise ValueError(f"--mix names {name} twice")
    name += f"-{len(jobs) + 1}" * (name in (*jobs, "model", "checkpoints", "tensorboard"))
    flag: dict[str, Any] = {"task" if is_task else "data": what}
    jobs[name] = dataclasses.replace(job, mix="", **flag), weight
  if len(jobs) < 2:
    raise ValueError("--mix takes two or more tasks or files, with commas; for one, give --task")
  return jobs


def _weighted(item: str) -> tuple[str, float]:
  what, has_weight, text = item.rpartition("=")
  if not has_weight or tasks.ends_in_option(item) or to_path(item).exists():
    return item, 1.0
  if not re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*", text) or not 0 < float(text) < math.inf:
    raise ValueError(f"in --mix, the weight of {what} must be a number above 0; got {text!r:.40}")
  return what.strip(), float(text)


def find(job: TrainingFlags, index: Mapping[str, Any], default_task: str) -> Found:
  """Finds the job's one source, by the split rules of its run. `index` is the base model's."""
  # With no --out the folder is named after the task, which only the data may tell.
  likely = task_name(job.task) if job.task else index.get("task", "")
  found = _find(job, index, default_task, runs.split_rules(run_folder(job, [likely])))
  if (rules := runs.split_rules(run_folder(job, [found.task]))) != found.rules:
    return _find(job, index, default_task, rules)
  return found


def find_parts(job: TrainingFlags) -> tuple[dict[str, Found], list[float]]:
  """Returns the parts of `--mix` by their names, and their weights."""
  jobs = mixed_jobs(job)
  rules = runs.split_rules(run_folder(job, jobs))
  found = {name: _find(part, {}, "", rules) for name, (part, _) in jobs.items()}
  return found, [weight for _, weight in jobs.values()]


def _find(
  job: TrainingFlags, index: Mapping[str, Any], default_task: str, rules: SplitRules
) -> Found:
  own = None if job.data and "tasks" in index else index.get("task")
  name = task_name(job.task) if job.task else own or None
  frames = _art(job) or job.frames or index.get("frames") or None
  streamed = datasets.interleaved_files(job.data, frames, rules) if job.data else {}
  if streamed and name not in (None, traces.NAME):
    raise ValueError(f"{job.data}: holds interleaved traces, but the task is {name}")
  splits = {}
  if job.data and not streamed:
    splits = datasets.read_splits(
      job.data, frames=frames, task=name, skip_broken=job.skip_broken, rules=rules
    )
  if public := next((problem.benchmark for problem in _all(splits) if problem.benchmark), None):
    raise ValueError(f"{public} is a test set: give it to mvot evaluate, and here as --hold_out")
  name = traces.NAME if streamed else name
  name = get_text(name or datasets.only_task(_all(splits)) or default_task, rules).NAME
  share = presets.broad_share(name) if job.broad_share is None else job.broad_share
  job = dataclasses.replace(job, task=job.task or name, broad_share=share)
  return Found(job, name, frames, splits, streamed, rules)


def read_source(name: str, found: Found, config: TrainConfig) -> Source:
  """Returns the source of a run that has only one."""
  hold_out = _hold_out(found, is_mixed=False)
  return _source(name, found, config, hold_out, HeldOut.of_splits({"test": hold_out}))


def read_parts(parts: Mapping[str, Found], config: TrainConfig) -> list[Source]:
  """Returns the sources of a mixture. None trains on the tests or the validation of any."""
  first = next(iter(parts.values()))
  hold_out = _hold_out(first, is_mixed=True)
  if first.rules == SplitRules.ORIGINAL:
    return [_source(name, found, config, hold_out, HeldOut()) for name, found in parts.items()]
  others = _kept_by_any(list(parts.values()), hold_out)
  stored = [problem for found in parts.values() for problem in _all(_untrained(found.splits))]
  sources = []
  for name, found in parts.items():
    # A simulator is told which problems not to draw. Files are read, and then checked.
    spared = [] if found.job.data else [x for x in stored if x.task == found.task]
    sources.append(_source(name, found, config, [*hold_out, *spared], others))
  return sources


def _kept_by_any(parts: Sequence[Found], hold_out: Sequence[Problem]) -> HeldOut:
  """Returns what the parts of a mixture, and `--hold_out`, keep out of training."""
  kept = [HeldOut.of_splits({"test": hold_out})]
  for found in parts:
    if found.streamed:
      kept.append(found.rows.held_out())
    elif found.job.data:
      kept.append(HeldOut.of_splits(found.splits))
    else:
      kept.append(HeldOut.of_simulator(found.task))
  return HeldOut.of_all(kept)


def _source(
  name: str, found: Found, config: TrainConfig, held_out: Sequence[Problem], others: HeldOut
) -> Source:
  job = found.job
  if job.random_walks and (job.data or config.epochs or not is_planning(found.task)):
    raise ValueError("--random_walks is for fresh problems of a planning task")
  is_stored = job.data or config.epochs or not config.sample_branches
  if job.unusual_share and is_stored:
    raise ValueError("--unusual_share is for fresh problems; see mvot generate --unusual")
  has_lists = not (is_stored or is_planning(found.task))
  if given := [x for x in ("longest_list", "restart_share") if getattr(job, x) and not has_lists]:
    raise ValueError(f"--{given[0]} is for fresh problems with lists of actions")
  if job.curriculum and is_stored:
    raise ValueError("--curriculum is for fresh problems")
  if job.data and job.sizes:
    raise ValueError("--sizes is for generated problems; --data brings its own sizes")
  if found.streamed:
    keys = {problem.key for problem in held_out}
    corpus = found.rows.corpus(config.seed, keys, others, _data_name(job))
    return Source(name, corpus, found.rows.tests(config.seed))
  if job.data:
    tests = functools.partial(sampling.spread, found.splits["test"])
    return Source(name, _stored(found, config, held_out, others), tests)
  corpus = _generated(found, config, held_out, sizes := read_numbers(job.sizes))
  task = get_task(found.task, found.rules)
  if found.rules == SplitRules.ORIGINAL:  # It counts as any model of an earlier release does.
    corpus = dataclasses.replace(corpus, record=lambda: DataRecord.unknown([found.task]))
  if job.curriculum:
    order = sorted(sampling.size_weights(task, sizes), key=sides)
    rows = job.curriculum * config.batch_size * config.accumulate
    stages = [
      (_generated(found, config, held_out, order[:count], validation_count=0), count * rows)
      for count in range(1, len(order))
    ]
    identity = {**corpus.identity, "curriculum": job.curriculum}
    corpus = dataclasses.replace(corpus, curriculum=stages, identity=identity)

  def drawn(count: int) -> list[Problem]:
    problems = sampling.draw_split(task, "test", count, config.seed, sizes, at_most=True)
    return [problem.with_frames(corpus.frames) for problem in problems]

  return Source(name, corpus, drawn)


def _hold_out(found: Found, is_mixed: bool) -> list[Problem]:
  """Returns the problems that `--hold_out` names."""
  if not (given := found.job.hold_out):
    return []
  paths = [given] if to_path(given).exists() else str(given).split(",")
  kind = "given" if tasks.is_of_files(found.task) else "drawn"
  options: dict[str, Any] = {} if is_mixed else {"frames": kind, "task": found.task}
  options |= {"skip_broken": found.job.skip_broken, "rules": found.rules}
  return [x for at in paths for x in _all(datasets.read_splits(at, **options))]


def _data_name(job: TrainingFlags) -> str:
  """Returns the name alone, since a model that is shared should not give away paths."""
  return files.absolute(to_path(job.data)).name


def _stored(
  found: Found, config: TrainConfig, held_out: Sequence[Problem], others: HeldOut
) -> Corpus:
  problems = _all(found.splits)
  lacks_steps = found.task == recorded.NAME and not any(p.executed for p in problems)
  if lacks_steps and methods.needs_steps(config.method):
    raise ValueError(f"{found.job.data}: no problem has `steps`; give them, or use --method=direct")
  frames = found.frames or datasets.default_frames(problems)
  splits = dict(found.splits)
  if found.rules != SplitRules.ORIGINAL:  # Its own files, too, may have a problem in two splits.
    kept = HeldOut.of_all([HeldOut.of_splits(splits), others])
    splits["train"] = [x for x in splits["train"] if not kept.bars_training(x)]
    splits["validation"] = [x for x in splits["validation"] if not kept.shows_test(x)]
    if found.splits["train"] and not splits["train"]:
      raise ValueError(f"{found.job.data}: every training problem is also a test, or is held out")
  text = get_text(found.task, found.rules)
  return stored_corpus(text, splits, frames, held_out, _data_name(found.job))


def _generated(
  found: Found, config: TrainConfig, held_out: Sequence[Problem], sizes: Sequence[Any], **fresh: Any
) -> Corpus:
  job, name, frames = found.job, found.task, found.frames
  task = get_task(name, found.rules)
  if frames not in (None, "drawn", *datasets.ARTS):
    raise ValueError(f"generated problems have drawn frames; for {frames!r} ones, give --data")
  if config.epochs or not config.sample_branches:
    theirs = paper.STATISTICS.get(name)
    count = sum(theirs.by_size["train"]) if theirs else _GENERATED_PROBLEMS
    corpus = generated_corpus(task, count, config.seed, sizes, held_out)
  else:
    answers, broad = _read_answers(job.broad_answers, task), job.broad_share or 0.0
    corpus = fresh_corpus(
      task, config.seed, sizes, broad, held_out, answers, job.unusual_share or 0.0, **fresh
    )
  corpus = with_restarts(corpus, task, job.restart_share, held_out) if job.restart_share else corpus
  corpus = with_short_lists(corpus, job.longest_list) if job.longest_list else corpus
  corpus = with_random_walks(corpus) if job.random_walks else corpus
  return in_art(corpus, frames) if frames in datasets.ARTS else corpus


def _art(job: TrainingFlags) -> str:
  if job.art not in ("", "ours", *datasets.ARTS):
    raise ValueError(f"unknown art {job.art!r}; choose from ours, {', '.join(datasets.ARTS)}")
  if job.art and job.frames not in ("", "drawn"):
    raise ValueError(f"--art draws the pictures, so it does not go with --frames={job.frames}")
  return "drawn" if job.art == "ours" else job.art


def _read_answers(text: Listed, task: Task) -> dict[str, float] | None:
  parts, letters = read_list(text), task.STEERED_ANSWERS
  if not parts:
    return None
  if len(parts) != len(letters) or not all(part.isdecimal() and int(part) for part in parts):
    wanted = f"{len(letters)} positive whole numbers" if letters else "no weights"
    raise ValueError(f"broad_answers takes {wanted} for {task.NAME}; got {text!r}")
  return dict(zip(letters, map(float, parts), strict=True))


def _untrained(splits: Mapping[str, Sequence[Problem]]) -> dict[str, Sequence[Problem]]:
  return {split: problems for split, problems in splits.items() if split != "train"}


def _all(splits: Mapping[str, Sequence[Problem]]) -> list[Problem]:
  return [problem for split in splits.values() for problem in split]
