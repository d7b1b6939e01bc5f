"""Letting a model reason freely about problems, and judging what it wrote and drew."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from tqdm.auto import tqdm

from mvot_jax.api import Model
from mvot_jax.checkpoints.data_record import DataRecord
from mvot_jax.data.source import Check, never
from mvot_jax.environments.formats import datasets
from mvot_jax.environments.interleaved.dataset import Dataset
from mvot_jax.episode import Episode, Frame, Image, Latent, Part, Text
from mvot_jax.io import files, hosts, plugins
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.trace import Step, Trace
from mvot_jax.scoring import metrics
from mvot_jax.scoring.frames import (
  CellReader,
  Verdict,
  compare_episodes,
  judge_frames,
  squared_error,
)
from mvot_jax.scoring.metrics import Result, Scorer, score_trace
from mvot_jax.splits import spread
from mvot_jax.task import Problem
from mvot_jax.tokenizers.text import UnfamiliarInputError

_NO_TRACE = Trace(steps=(), ending="", answer=None, passes=0)
_FIRST_LOOK = 12  # If so many problems from all over the data are refused, no more are tried.


def evaluate(
  model: Model,
  problems: Sequence[Problem],
  *,
  scorer: Scorer | str | None = None,
  include_trained: bool = False,
  **sampling: Any,
) -> dict[str, Any]:
  """Lets the model reason freely, and returns the scores that `metrics.json` holds.

  Problems that the model is known to have been trained on are left out, and counted as "left_out".
  "unseen" has the scores on the problems that it cannot have met.

  Args:
    model: The model to score.
    problems: Of one task, which may be any of a mixture's.
    scorer: `(problem, trace) -> {name: number}`. The mean of each is under "scores". If it gives
      `correct`, as 0 or 1, that decides the accuracy in place of an exact match.
    include_trained: Scores the model's own training problems too.
    sampling: As for `Model.solve`, such as `temperature` and `seed`.
  """
  if not problems:
    raise ValueError("evaluate needs one or more problems")
  task = datasets.only_task(problems) if len(model.tasks) > 1 else model.task
  model, scorer = model.with_task(task or problems[0].definition), plugins.resolve(scorer, "scorer")
  chosen = select_unseen(problems, None if include_trained else model.data_record)
  problems = [problem.with_frames(model.frames) for problem in chosen.problems]
  results = evaluate_problems(model, problems, DecodeConfig(**sampling), scorer=scorer)
  return metrics.summarize(results) | summarize_unseen(model, results, chosen.left_out)


def evaluate_problems(
  model: Model,
  problems: Sequence[Problem],
  config: DecodeConfig,
  progress: "Progress | None" = None,
  scorer: Any = None,
) -> list[Result]:
  """Returns a result for each problem, in order. Traces that `progress` has are not made again.

  An unfamiliar picture or prompt counts as a wrong answer; if most are so, that is an error.
  """
  kept = progress.read(model.processor.images.decode_frame) if progress else {}
  metrics.describe_benchmark(problems)  # Before the work, not after it.
  prompts, refusals = _prompts(model, problems, kept)
  judged = functools.partial(_score_problem, model, _reader(model, problems), scorer or None)
  results = {i: judged(problems[i], _NO_TRACE, cause) for i, cause in refusals.items()}
  asked = sorted(prompts)
  made = model.generate([prompts[index] for index in asked], **vars(config))
  traces = itertools.chain(kept.items(), ((asked[number], trace) for number, trace in made))
  with contextlib.closing(progress) if progress else contextlib.nullcontext():
    for index, trace in tqdm(traces, "reasoning", len(kept) + len(asked), False, disable=None):
      if progress and index not in kept:
        progress.add(index, trace)
      results[index] = judged(problems[index], trace)
  return [results[index] for index in range(len(problems))]


def evaluate_teacher_forced(model: Model, problems: Sequence[Problem]) -> list[Result]:
  """The paper's "image editing": each frame is drawn from the true words and the true frame before.

  No answer is asked for, so only the frames' scores mean anything.
  """
  starts = [
    (number, _make_prompt(model, problem).with_trace(episode.before(index).trace))
    for number, problem in enumerate(problems)
    for episode in [model.episode(problem)]
    for index, part in enumerate(episode.parts)
    if isinstance(part, Image) and part.generated
  ]
  traces = dict(model.generate([start for _, start in starts], max_parts=1))
  drawn, has_failed = [list[Step]() for _ in problems], set[int]()
  for index, (number, _) in enumerate(starts):
    last = traces[index].episode.parts[-1]
    if number in has_failed or not isinstance(last, Image) or last.cut_off:
      has_failed.add(number)
    else:
      drawn[number].append(traces[index].steps[-1])
  reader = _reader(model, problems)
  return [
    _score_problem(model, reader, None, problem, dataclasses.replace(_NO_TRACE, steps=tuple(steps)))
    for problem, steps in zip(problems, drawn, strict=True)
  ]


def _prompts(
  model: Model, problems: Sequence[Problem], done: Collection[int]
) -> tuple[dict[int, Episode], dict[int, str]]:
  """By index, each prompt or why it was refused. A refusal takes long, so it gives up early."""
  prompts, refusals, indices = dict[int, Episode](), dict[int, str](), range(len(problems))
  for index in dict.fromkeys([*spread(indices, _FIRST_LOOK), *indices]):
    if len(refusals) == _FIRST_LOOK and not prompts and not done:
      break
    if index in done:
      continue
    try:
      model.processor.images.check_size(problems[index].size)
      prompts[index] = _make_prompt(model, problems[index])
    except UnfamiliarInputError as error:
      refusals[index] = str(error)
    except ValueError as error:
      if problems[index].place:  # Its pictures name their own file and row.
        raise
      raise ValueError(f"problem {problems[index].id}: {error}") from error
  tried = len(refusals) + len(prompts) + len(done)
  if 2 * len(refusals) > tried:
    index, cause = next(iter(refusals.items()))
    more = f"{len(refusals) - 1} more" + ", all that were tried" * (tried < len(problems))
    if advice := problems[index].definition.art_advice:
      cause += f". {advice}"
    raise ValueError(f"problem {problems[index].id} and {more}: {cause}")
  return prompts, refusals


def _make_prompt(model: Model, problem: Problem) -> Episode:
  return model.prompt(problem.given_images, problem.actions, mission=problem.mission)


def _reader(model: Model, problems: Sequence[Problem]) -> CellReader | None:
  """A trained tokenizer's pictures are too small to hold against the true ones pixel by pixel."""
  images = model.processor.images
  return CellReader(problems) if images.is_neural and images.keeps_shape else None


def _score_problem(
  model: Model,
  reader: CellReader | None,
  scorer: Scorer | None,
  problem: Problem,
  trace: Trace,
  refusal: str | None = None,
) -> Result:
  """Scores a trace, and judges the frames that it drew."""
  processor, images = model.processor, model.processor.images
  task = problem.definition.with_words_of(processor.task)
  outcome = task.parse(trace.episode) if refusal else trace.outcome
  trace = dataclasses.replace(trace, **task.benchmark_outcome(outcome)._asdict())
  scores = score_trace(scorer, problem, trace)
  if problem.episode:
    scores = compare_episodes(model.processor, model.episode(problem), trace.episode) | scores
  result = Result(
    problem=problem,
    trace=trace,
    refusal=refusal,
    scores=scores,
    verdicts=(),
    ceiling=(),
    has_frames=False,
  )
  if problem.size is None or not processor.draws:
    return result
  reference = task.reference(problem, trace.episode, processor.method)
  if reference is None:
    return result
  true, size = list(map(images.resize.reshape, reference.frames)), problem.size
  shown = dataclasses.replace(problem, focus=reference.focus)

  def judged(codes: Sequence[np.ndarray]) -> list[Verdict]:
    frames = [images.resize.without_bars(images.decode_frame(each), true[0]) for each in codes]
    verdicts = judge_frames(shown, true, reader.redraw(frames, true, problem) if reader else frames)
    errors = map(squared_error, frames, true[1:])
    return [dataclasses.replace(v, squared_error=e) for v, e in zip(verdicts, errors, strict=True)]

  codes = [images.encode_known_frame(frame, size) for frame in true[1:]]
  drawn = [step.codes for step in trace.steps]
  verdicts = ceiling = judged(codes)
  if len(codes) != len(drawn) or not all(map(np.array_equal, codes, drawn)):
    verdicts = judged(drawn)
  return dataclasses.replace(
    result, verdicts=verdicts, ceiling=ceiling, has_frames=True, drawn_steps=reference.steps
  )


class NoneLeftError(ValueError):
  """The model was trained on every problem that it was to be scored on."""


class Selection(NamedTuple):
  """The problems to score, how many were left out as trained on, and each broken row's flaw."""

  problems: list[Problem]
  left_out: int = 0
  broken: Sequence[str] = ()


def training_row_check(paths: Sequence[epath.Path], record: DataRecord | None) -> Check:
  """Returns a check for the training rows of these files, if they are a model's own train files.

  A short run on a large dataset draws only some of them. The others are left out as well, so that
  every model of that dataset is scored on the same rows.
  """
  large = [source for source in record.sources if source.is_large] if record else []
  if not (paths and large):
    return never
  digest = (data := Dataset(paths, skip_broken=True)).digest()
  if not (sources := [source for source in large if source.digest == digest]):
    return never
  cuts_tests = all(source.cuts_tests for source in sources)
  return lambda problem: not (cuts_tests and data.is_cut_test(problem))


def select_unseen(
  problems: Iterable[Problem],
  record: DataRecord | None,
  count: int = 0,
  is_training_row: Check = never,
) -> Selection:
  """Leaves out broken rows, the problems that `record` lists, and any other training rows.

  A public benchmark stays whole, because only its whole score compares with published ones. With a
  `count` above 0, reading stops when so many problems are found.
  """
  chosen, left_out, broken = list[Problem](), 0, list[str]()
  for problem in problems:
    if problem.flaw:
      broken.append(f"{problem.place}: {problem.flaw}")
    elif record and not problem.benchmark and (record.has_met(problem) or is_training_row(problem)):
      left_out += 1
    else:
      chosen.append(problem)
      if len(chosen) == count:
        break
  if left_out and not chosen:
    raise NoneLeftError(
      f"all {left_out} problems are from the model's training data, so none is left to score; "
      "evaluate it on other data, or keep tests out of training with a test file or mvot run; "
      "to score training problems on purpose, give evaluate --include_trained"
    )
  if broken and not chosen:
    raise ValueError(f"no row can be read, such as {broken[0]}")
  return Selection(chosen, left_out, broken)


def summarize_unseen(
  model: Model, results: Sequence[metrics.Result], left_out: int
) -> dict[str, Any]:
  """Returns how many scored problems the model may have met, and the scores on all the others."""
  record = model.data_record
  if record is None:  # Chameleon's own weights have no history, and have met none of our data.
    is_untouched = model.backbone.is_pretrained and not model.history
    record = DataRecord.unknown(() if is_untouched else model.tasks)
  known = sum(record.has_met(result.problem) for result in results)
  unseen = [result for result in results if not record.may_have_met(result.problem)]
  return {
    "left_out": left_out,
    "trained_on": known,
    "maybe_trained_on": len(results) - len(unseen) - known,
    "unseen": metrics.group_metrics(unseen) if unseen else None,
  }


def describe_unseen(scores: Mapping[str, Any]) -> list[str]:
  """Returns the sentences that say what was left out, and what the model may have met."""
  lines, count = [], scores["count"]
  if skipped := scores.get("skipped"):
    lines.append(f"Broken rows that were skipped: {skipped}.")
  if left_out := scores.get("left_out"):
    lines.append(
      f"Scored {count} of {count + left_out} problems; the other {left_out} are from the model's "
      "training data."
    )
  known, maybe = scores.get("trained_on"), scores.get("maybe_trained_on")
  if known:
    lines.append(f"The model was trained on {known} of the {count} scored problems.")
  if maybe:
    lines.append(f"Training may have met {maybe} of the {count} scored problems.")
  if (known or maybe) and scores["unseen"]:
    lines.append(f"Certainly unseen, {metrics.describe_accuracy(scores['unseen'])}.")
  return lines


_FORMAT_VERSION = 1
_SECONDS_BETWEEN_WRITES = 1
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Text, Image, Latent)}


class Progress:
  """Each write is a new, whole file: a bucket cannot append, and a kill cuts nothing short.

  The folder must be of one model, one dataset and one way of sampling.
  """

  def __init__(self, folder: epath.Path):
    self._folder, self._written_at = folder, 0.0
    self._unwritten: list[dict[str, Any]] = []

  def read(self, draw: Callable[[np.ndarray], Frame]) -> dict[int, Trace]:
    """By the index of their problems."""
    traces = {}
    for path in files.glob(self._folder, "*.json"):
      with files.located(path):
        for record in files.read_versioned(path, _FORMAT_VERSION)["traces"]:
          traces[record["index"]] = _trace(record, draw)
    return traces

  def add(self, index: int, trace: Trace) -> None:
    self._unwritten.append({"index": index, **_record(trace)})
    if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
      self._write()

  def close(self) -> None:
    self._write()

  def _write(self) -> None:
    if self._unwritten and hosts.is_first():
      self._folder.mkdir(parents=True, exist_ok=True)
      record = {"format_version": _FORMAT_VERSION, "traces": self._unwritten}
      files.write_json_lines(self._folder / f"{self._unwritten[0]['index']}.json", [record])
    self._unwritten, self._written_at = [], time.monotonic()

  def delete(self) -> None:
    self._folder.rmtree(missing_ok=True)


def _record(trace: Trace) -> dict[str, Any]:
  def of_part(part: Part) -> list[Any]:
    values = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    values.pop("source", None)
    return [
      type(part).__name__,
      {k: getattr(v, "tolist", lambda v=v: v)() for k, v in values.items()},
    ]

  episode = trace.episode
  return trace.record() | {
    "passes": trace.passes,
    "log_probability": trace.log_probability,
    "token_log_probs": trace.token_log_probs.tolist(),
    "episode": [list(map(of_part, episode.parts)), episode.prompt_length, episode.actions],
    **({"answer_tags": True} if episode.answer_tags else {}),
  }


def _trace(record: dict[str, Any], draw: Callable[[np.ndarray], Frame]) -> Trace:
  steps = (
    Step(text=step["text"], caption=step["caption"], codes=np.array(step["codes"]), decode=draw)
    for step in record["steps"]
  )
  plain = {name: record[name] for name in ("ending", "answer", "passes", "log_probability")}

  def part(kind: str, values: dict[str, Any]) -> Part:
    if values.get("codes"):
      values["source"] = functools.partial(draw, np.array(values["codes"]))
    if isinstance(values.get("size"), list):
      values["size"] = tuple(values["size"])
    return _KINDS[kind](**values | ({"ids": tuple(values["ids"])} if values.get("ids") else {}))

  parts, length, actions = record.get("episode", ((), 0, ()))  # The first release kept none.
  return Trace(
    steps=tuple(steps),
    doubts=tuple(record["doubts"]),
    episode=Episode(
      tuple(part(*x) for x in parts),
      prompt_length=length,
      actions=tuple(actions),
      answer_tags=record.get("answer_tags", False),
    ),
    token_log_probs=np.array(record.get("token_log_probs", ()), np.float32),
    plan=record.get("plan"),
    status=record.get("status"),
    **plain,
  )
