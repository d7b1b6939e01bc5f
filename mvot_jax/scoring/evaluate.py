"""Letting a model reason freely about problems, and judging what it wrote and drew."""

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from tqdm.auto import tqdm

from mvot_jax.api import Model
from mvot_jax.environments.protocol import Problem
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.rollout import Question
from mvot_jax.sampling.trace import Step, Trace
from mvot_jax.scoring.frames import judge
from mvot_jax.scoring.metrics import Result
from mvot_jax.scoring.progress import Progress
from mvot_jax.tokenizers.interface import UnfamiliarInputError

_NO_TRACE = Trace(steps=(), ending="", answer=None, passes=0)


def evaluate(
  model: Model,
  problems: Sequence[Problem],
  config: DecodeConfig,
  mesh: str = "",
  progress: Progress | None = None,
) -> list[Result]:
  """Returns a result for each problem, in order. Traces that `progress` has are not made again.

  An unfamiliar picture or prompt counts as a wrong answer; if most are so, that is an error.
  """
  questions: dict[int, Question] = {}
  refusals: dict[int, str] = {}
  kept = progress.read(model.image_tokenizer.decode_frame) if progress else {}
  for index, problem in enumerate(problems):
    if index in kept:
      continue
    try:
      model.image_tokenizer.check_size(problem.size)
      questions[index] = model._question(problem.frames[0], problem.actions)
    except UnfamiliarInputError as error:
      refusals[index] = str(error)
    except ValueError as error:
      raise ValueError(f"problem {problem.id}: {error}") from error
  if 2 * len(refusals) > len(problems):
    index, cause = next(iter(refusals.items()))
    raise ValueError(f"problem {problems[index].id} and {len(refusals) - 1} more: {cause}")
  results = {i: _judged(model, problems[i], _NO_TRACE, cause) for i, cause in refusals.items()}
  asked = list(questions)
  made = model._reason(list(questions.values()), config, mesh) if asked else iter(())
  traces = itertools.chain(kept.items(), ((asked[number], trace) for number, trace in made))
  with contextlib.closing(progress) if progress else contextlib.nullcontext():
    for index, trace in tqdm(traces, "reasoning", len(kept) + len(asked), False, disable=None):
      if progress and index not in kept:
        progress.add(index, trace)
      results[index] = _judged(model, problems[index], trace, None)
  return [results[index] for index in range(len(problems))]


def evaluate_teacher_forced(model: Model, problems: Sequence[Problem]) -> list[Result]:
  """The paper's "image editing": each frame is drawn from the true words and the true frame before.

  No answer is asked for, so only the frames' scores mean anything.
  """
  drawn: list[list[Step]] = [[] for _ in problems]

  def question(problem: Problem, kept: list[Step]) -> Question:
    def put_right(steps: Sequence[Step]) -> Step:
      kept.append(steps[-1])
      codes = model.image_tokenizer.encode_known_frame(problem.frames[len(steps)], problem.size)
      return dataclasses.replace(
        kept[-1], codes=codes, caption=problem.captions[len(steps)].strip()
      )

    asked = model._question(problem.frames[0], problem.actions, put_right)
    return dataclasses.replace(asked, dictated=len(problem.executed))

  traces = dict(model._reason(list(map(question, problems, drawn)), DecodeConfig()))
  return [
    _judged(model, problem, dataclasses.replace(traces[index], steps=tuple(drawn[index])), None)
    for index, problem in enumerate(problems)
  ]


def _judged(model: Model, problem: Problem, trace: Trace, refusal: str | None) -> Result:
  if problem.size is None or not problem.executed or not model._processor.method.draws:
    return Result(
      problem=problem, trace=trace, refusal=refusal, verdicts=(), ceiling=(), has_frames=False
    )
  images, true = model.image_tokenizer, list(problem.frames)
  codes = [images.encode_known_frame(frame, problem.size) for frame in true[1:]]
  verdicts = ceiling = judge(problem, true, list(map(images.decode_frame, codes)))
  if not np.array_equal(codes, [step.codes for step in trace.steps]):
    verdicts = judge(problem, true, [step.image for step in trace.steps])
  return Result(problem=problem, trace=trace, refusal=refusal, verdicts=verdicts, ceiling=ceiling)
