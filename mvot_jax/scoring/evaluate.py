"""Letting a model reason freely about problems, and judging what it wrote and drew."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from mvot_jax.api import Model
from mvot_jax.environments.formats import datasets
from mvot_jax.episode import Episode, Image
from mvot_jax.io import plugins
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.trace import Step, Trace
from mvot_jax.scoring import metrics, unseen
from mvot_jax.scoring.frames import (
  CellReader,
  Verdict,
  compare_episodes,
  judge_frames,
  squared_error,
)
from mvot_jax.scoring.metrics import Result
from mvot_jax.scoring.progress import Progress
from mvot_jax.scoring.scorers import Scorer, score_trace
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
  chosen = unseen.select_unseen(problems, None if include_trained else model.data_record)
  problems = [problem.with_frames(model.frames) for problem in chosen.problems]
  results = evaluate_problems(model, problems, DecodeConfig(**sampling), scorer=scorer)
  return metrics.summarize(results) | unseen.summarize_unseen(model, results, chosen.left_out)


def evaluate_problems(
  model: Model,
  problems: Sequence[Problem],
  config: DecodeConfig,
  progress: Progress | None = None,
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
