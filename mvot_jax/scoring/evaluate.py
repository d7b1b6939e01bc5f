"""Evaluation: a model solves problems that it was not trained on, and its traces are scored."""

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
from mvot_jax.errors import UnfamiliarInputError
from mvot_jax.imagining.strategies import Strategy, choose_strategy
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
from mvot_jax.scoring.search_metrics import summarize_search
from mvot_jax.splits import spread
from mvot_jax.task import Problem

_NO_TRACE = Trace(steps=(), ending="", answer=None, passes=0)
_MAX_FIRST_REFUSALS = 12  # If so many from all over the data are refused, no more are tried.
_MOST_KEPT_CODES = 2**15  # A longer trace is not kept whole, once it is scored.
_PROGRESS_VERSION = 1
_SECONDS_BETWEEN_WRITES = 1
_PART_CLASSES: dict[str, Any] = {kind.__name__: kind for kind in (Text, Image, Latent)}


def evaluate(
  model: Model,
  problems: Sequence[Problem],
  *,
  scorer: Scorer | str | None = None,
  include_trained: bool = False,
  search: int = 0,
  votes: int = 0,
  closed_loop: bool = False,
  **sampling: Any,
) -> dict[str, Any]:
  """Lets the model reason freely, and returns the scores that `metrics.json` holds.

  Problems that the model is known to have been trained on are left out, and counted as "left_out".
  "unseen" has the scores on the problems that it cannot have met.

  Args:
    model: The model to score.
    problems: The problems, all of one task, which may be any of a mixture's.
    scorer: `(problem, trace) -> {name: number}`. The mean of each is under "scores". If it gives
      `correct`, as 0 or 1, that decides the accuracy in place of an exact match.
    include_trained: Scores the model's own training problems too.
    search: If above 0, each plan is from `search` with this budget.
    votes: If above 0, each answer is from `vote` with so many samples. Give a `temperature` too.
    closed_loop: Whether a planner acts in the simulator, and sees the true frame after each move.
    sampling: Arguments of `Model.solve`, such as `temperature` and `seed`.
  """
  if not problems:
    raise ValueError("evaluate needs one or more problems")
  strategy = choose_strategy(search, votes, closed_loop)
  task = datasets.only_task(problems) if len(model.tasks) > 1 else model.task
  model = model.with_task(task or problems[0].definition)
  scorer = plugins.resolve(scorer, "scorer")
  chosen = select_unseen(problems, None if include_trained else model.data_record)
  problems = [problem.with_frames(model.frames) for problem in chosen.problems]
  config = DecodeConfig(**sampling)
  results = evaluate_problems(model, problems, config, None, scorer, strategy)
  scores = summarize_run(results, strategy, config)
  return scores | summarize_unseen(model, results, chosen.left_out)


def summarize_run(
  results: Sequence[Result], strategy: Strategy, config: DecodeConfig
) -> dict[str, Any]:
  """Returns the metrics of the results, labelled with the way that their traces were made."""
  scores = metrics.summarize(results) | {"mode": strategy.mode}
  if sampling := config.sampling():
    scores["sampling"] = sampling
  if settings := strategy.settings():
    scores["strategy"] = settings
  if budget := settings.get("search"):
    scores["search"] = summarize_search(results, budget)
  return scores


def evaluate_problems(
  model: Model,
  problems: Sequence[Problem],
  config: DecodeConfig,
  progress: "Progress | None" = None,
  scorer: Any = None,
  strategy: Strategy = Strategy(),
) -> list[Result]:
  """Returns a result for each problem, in order. Traces saved in `progress` are reused.

  New traces are written to `progress`. An unfamiliar image or prompt counts as a wrong answer, and
  it is an error if most problems are unfamiliar.
  """
  saved = progress.read(model.processor.images.decode_frame) if progress else {}
  metrics.describe_benchmark(problems)  # This refuses mixed benchmarks before any work is done.
  prompts, refusals = _make_prompts(model, problems, saved)
  score = functools.partial(_score_problem, model, _cell_reader(model, problems), scorer or None)
  score = functools.partial(score, judges_frames=strategy.draws_own_frames)
  results = {index: score(problems[index], _NO_TRACE, cause) for index, cause in refusals.items()}
  indices = sorted(prompts)
  sampled = strategy.run(
    model, [problems[i] for i in indices], [prompts[i] for i in indices], config
  )
  traces = itertools.chain(saved.items(), ((indices[number], trace) for number, trace in sampled))
  total = len(saved) + len(indices)
  with contextlib.closing(progress) if progress else contextlib.nullcontext():
    for index, trace in tqdm(traces, "reasoning", total, leave=False, disable=None):
      is_long = sum(step.codes.size for step in trace.steps) > _MOST_KEPT_CODES
      # Such a trace would take longer to write down than to draw again in parallel.
      if progress and index not in saved and not (is_long and model.draw == "parallel"):
        progress.add(index, trace)
      result = score(problems[index], trace)
      results[index] = _without_tokens(result) if is_long and not result.problem.episode else result
  return [results[index] for index in range(len(problems))]


def _without_tokens(result: Result) -> Result:
  """Returns a result whose trace keeps its steps, in a twentieth of the memory."""
  steps = tuple(
    dataclasses.replace(step, codes=step.codes.astype(np.min_scalar_type(step.codes.max())))
    for step in result.trace.steps
  )
  trace = dataclasses.replace(
    result.trace, steps=steps, episode=_NO_TRACE.episode, token_log_probs=_NO_TRACE.token_log_probs
  )
  return dataclasses.replace(result, trace=trace)


def evaluate_teacher_forced(model: Model, problems: Sequence[Problem]) -> list[Result]:
  """Scores frames drawn from the true words and the true frame before: the paper's "image editing".

  No answer is asked for, so only the frames' scores mean anything.
  """
  starts, problem_indices = list[Episode](), list[int]()
  for number, problem in enumerate(problems):
    episode = model.episode(problem)
    for index, part in enumerate(episode.parts):
      if isinstance(part, Image) and part.generated:
        starts.append(_make_prompt(model, problem).with_trace(episode.before(index).trace))
        problem_indices.append(number)
  traces = dict(model.generate(starts, max_parts=1))
  steps = [list[Step]() for _ in problems]
  failed = set[int]()  # A problem's frames count only up to the first that was cut off.
  for index, number in enumerate(problem_indices):
    last = traces[index].episode.parts[-1]
    if number in failed or not isinstance(last, Image) or last.cut_off:
      failed.add(number)
    else:
      steps[number].append(traces[index].steps[-1])
  reader = _cell_reader(model, problems)
  return [
    _score_problem(model, reader, None, problem, dataclasses.replace(_NO_TRACE, steps=tuple(drawn)))
    for problem, drawn in zip(problems, steps, strict=True)
  ]


def _make_prompts(
  model: Model, problems: Sequence[Problem], done: Collection[int]
) -> tuple[dict[int, Episode], dict[int, str]]:
  """Returns by index the prompts of the problems that are not `done`, and the causes of refusals.

  A refusal is slow, so a sample from all over the data is tried first, and if all of it is refused
  no more is tried. It raises ValueError if over half of the tried problems are refused.
  """
  prompts, refusals = dict[int, Episode](), dict[int, str]()
  indices = range(len(problems))
  for index in dict.fromkeys([*spread(indices, _MAX_FIRST_REFUSALS), *indices]):
    if len(refusals) == _MAX_FIRST_REFUSALS and not prompts and not done:
      break
    if index in done:
      continue
    try:
      model.processor.images.check_size(problems[index].size)
      prompts[index] = _make_prompt(model, problems[index])
    except UnfamiliarInputError as error:
      refusals[index] = str(error)
    except ValueError as error:
      if problems[index].place:  # The error already names the image's file and row.
        raise
      raise ValueError(f"problem {problems[index].id}: {error}") from error
  tried = len(refusals) + len(prompts) + len(done)
  if 2 * len(refusals) > tried:
    index, cause = next(iter(refusals.items()))
    note = ", all that were tried" if tried < len(problems) else ""
    if advice := problems[index].definition.art_advice:
      cause += f". {advice}"
    raise ValueError(f"problem {problems[index].id} and {len(refusals) - 1} more{note}: {cause}")
  return prompts, refusals


def _make_prompt(model: Model, problem: Problem) -> Episode:
  images, actions = problem.given_images, problem.actions
  return model.prompt(images, actions, mission=problem.mission, start=problem.start)


def _cell_reader(model: Model, problems: Sequence[Problem]) -> CellReader | None:
  """Returns a `CellReader` if the frames are too small to compare by pixels, and else None."""
  images = model.processor.images
  return CellReader(problems) if images.is_neural and images.keeps_shape else None


def _score_problem(
  model: Model,
  reader: CellReader | None,
  scorer: Scorer | None,
  problem: Problem,
  trace: Trace,
  refusal: str | None = None,
  judges_frames: bool = True,
) -> Result:
  """Scores a trace, and judges the frames that it drew."""
  processor, images = model.processor, model.processor.images
  task = problem.definition.with_words_of(processor.task)
  outcome = task.parse(trace.episode) if refusal else trace.outcome
  trace = dataclasses.replace(trace, **task.benchmark_outcome(outcome)._asdict())
  scores = score_trace(scorer, problem, trace)
  if problem.episode:
    scores = compare_episodes(processor, model.episode(problem), trace.episode) | scores
  make_result = functools.partial(
    Result, problem=problem, trace=trace, refusal=refusal, scores=scores
  )
  can_judge = judges_frames and problem.size is not None and processor.draws
  reference = task.expected_frames(problem, trace.episode, processor.method) if can_judge else None
  if reference is None:
    return make_result(verdicts=(), ceiling=(), has_frames=False)
  true = [images.resize.reshape(frame) for frame in reference.frames]
  focused = dataclasses.replace(problem, focus=reference.focus)

  def judge_codes(codes: Sequence[np.ndarray]) -> list[Verdict]:
    frames = [images.resize.without_bars(images.decode_frame(each), true[0]) for each in codes]
    readable = reader.redraw(frames, true, problem) if reader else frames
    pairs = zip(
      judge_frames(focused, true, readable), map(squared_error, frames, true[1:]), strict=True
    )
    return [dataclasses.replace(verdict, squared_error=error) for verdict, error in pairs]

  true_codes = [images.encode_known_frame(frame, problem.size) for frame in true[1:]]
  drawn_codes = [step.codes for step in trace.steps]
  verdicts = ceiling = judge_codes(true_codes)
  if len(true_codes) != len(drawn_codes) or not all(map(np.array_equal, true_codes, drawn_codes)):
    verdicts = judge_codes(drawn_codes)
  return make_result(verdicts=verdicts, ceiling=ceiling, drawn_steps=reference.steps)


# Keeping the problems that a model was trained on out of its scores


class NoneLeftError(ValueError):
  """The model was trained on every problem that it was to be scored on."""


class Selection(NamedTuple):
  """The problems to score, how many were left out as trained on, and each broken row's flaw."""

  problems: list[Problem]
  left_out: int = 0
  broken: Sequence[str] = ()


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
  chosen, broken = list[Problem](), list[str]()
  left_out = 0
  for problem in problems:
    if problem.flaw:
      broken.append(f"{problem.place}: {problem.flaw}")
    elif (
      record
      and not problem.benchmark
      and (record.was_trained_on(problem) or is_training_row(problem))
    ):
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


def training_row_check(paths: Sequence[epath.Path], record: DataRecord | None) -> Check:
  """Returns a check for the training rows of these files, if they are a model's own train files.

  A short run on a large dataset draws only some of them. The others are left out as well, so that
  every model of that dataset is scored on the same rows.
  """
  large = [source for source in record.sources if source.is_large] if record else []
  if not (paths and large):
    return never
  data = Dataset(paths, skip_broken=True)
  digest = data.digest()
  sources = [source for source in large if source.digest == digest]
  if not sources:
    return never
  cuts_tests = all(source.cuts_tests for source in sources)
  return lambda problem: not (cuts_tests and data.is_cut_test(problem))


def summarize_unseen(model: Model, results: Sequence[Result], left_out: int) -> dict[str, Any]:
  """Counts the scored problems that training may have leaked, and gives the others' metrics."""
  record = model.data_record
  if record is None:  # Chameleon's own weights have no history, and have met none of our data.
    is_untouched = model.backbone.is_pretrained and not model.history
    record = DataRecord.unknown(() if is_untouched else model.tasks)
  trained_on = sum(record.was_trained_on(result.problem) for result in results)
  unseen = [result for result in results if not record.may_have_trained_on(result.problem)]
  return {
    "left_out": left_out,
    "trained_on": trained_on,
    "maybe_trained_on": len(results) - len(unseen) - trained_on,
    "unseen": metrics.group_metrics(unseen) if unseen else None,
  }


def describe_unseen(scores: Mapping[str, Any]) -> list[str]:
  """Returns the sentences that say what was left out, and what the model may have met."""
  lines = []
  count = scores["count"]
  if skipped := scores.get("skipped"):
    lines.append(f"Broken rows that were skipped: {skipped}.")
  if left_out := scores.get("left_out"):
    lines.append(
      f"Scored {count} of {count + left_out} problems; the other {left_out} are from the model's "
      "training data."
    )
  if known := scores.get("trained_on"):
    lines.append(f"The model was trained on {known} of the {count} scored problems.")
  if maybe := scores.get("maybe_trained_on"):
    lines.append(f"Training may have met {maybe} of the {count} scored problems.")
  if (known or maybe) and scores["unseen"]:
    lines.append(f"Certainly unseen, {metrics.describe_accuracy(scores['unseen'])}.")
  return lines


# Resuming an evaluation


class Progress:
  """A folder with the traces of an unfinished evaluation, which can go on from them.

  It must be for one model, one dataset and one way of sampling. Each write is a new, whole file,
  because a bucket cannot append, and so that a kill cuts nothing short.
  """

  def __init__(self, folder: epath.Path):
    self._folder = folder
    self._unwritten: list[dict[str, Any]] = []
    self._written_at = 0.0

  def read(self, decode: Callable[[np.ndarray], Frame]) -> dict[int, Trace]:
    """Returns the saved traces by the index of their problems. `decode` turns codes into pixels."""
    traces = {}
    for path in files.glob(self._folder, "*.json"):
      with files.record_errors_at(path):
        for record in files.read_versioned(path, _PROGRESS_VERSION)["traces"]:
          traces[record["index"]] = _trace_from_json(record, decode)
    return traces

  def add(self, index: int, trace: Trace) -> None:
    """Keeps the trace of the problem at `index`. Traces are written at most once a second."""
    self._unwritten.append({"index": index, **_trace_to_json(trace)})
    if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
      self._write()

  def close(self) -> None:
    """Writes the traces that are not written yet."""
    self._write()

  def delete(self) -> None:
    """Deletes the folder, once the evaluation is complete."""
    self._folder.rmtree(missing_ok=True)

  def _write(self) -> None:
    if self._unwritten and hosts.is_first():
      self._folder.mkdir(parents=True, exist_ok=True)
      record = {"format_version": _PROGRESS_VERSION, "traces": self._unwritten}
      files.write_json_lines(self._folder / f"{self._unwritten[0]['index']}.json", [record])
    self._unwritten = []
    self._written_at = time.monotonic()


def _trace_to_json(trace: Trace) -> dict[str, Any]:
  def part_to_json(part: Part) -> list[Any]:
    names = (field.name for field in dataclasses.fields(part) if field.name != "source")
    values = {name: getattr(part, name) for name in names}
    plain = {name: x.tolist() if hasattr(x, "tolist") else x for name, x in values.items()}
    return [type(part).__name__, plain]

  episode = trace.episode
  return trace.record() | {
    "passes": trace.passes,
    "log_probability": trace.log_probability,
    "token_log_probs": trace.token_log_probs.tolist(),
    "episode": [list(map(part_to_json, episode.parts)), episode.prompt_length, episode.actions],
    **({"answer_tags": True} if episode.answer_tags else {}),
  }


def _trace_from_json(record: dict[str, Any], decode: Callable[[np.ndarray], Frame]) -> Trace:
  def part_from_json(kind: str, values: dict[str, Any]) -> Part:
    if values.get("codes"):
      values["source"] = functools.partial(decode, np.array(values["codes"]))
    for name in ("size", "ids"):
      if values.get(name) and isinstance(values[name], list):
        values[name] = tuple(values[name])
    return _PART_CLASSES[kind](**values)

  steps = (
    Step(text=step["text"], caption=step["caption"], codes=np.array(step["codes"]), decode=decode)
    for step in record["steps"]
  )
  parts, prompt_length, actions = record.get("episode", ((), 0, ()))  # The first release kept none.
  episode = Episode(
    tuple(part_from_json(kind, values) for kind, values in parts),
    prompt_length=prompt_length,
    actions=tuple(actions),
    answer_tags=record.get("answer_tags", False),
  )
  return Trace(
    steps=tuple(steps),
    doubts=tuple(record["doubts"]),
    episode=episode,
    token_log_probs=np.array(record.get("token_log_probs", ()), np.float32),
    plan=record.get("plan"),
    status=record.get("status"),
    nodes=record.get("nodes", 0),
    **{name: record[name] for name in ("ending", "answer", "passes", "log_probability")},
  )
