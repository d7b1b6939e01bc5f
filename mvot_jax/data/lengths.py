"""Measuring sequences, so that those too long for a model are refused before training starts."""

import dataclasses
from typing import NamedTuple

from mvot_jax.data.source import Source
from mvot_jax.episode import Image, words_of
from mvot_jax.sequences import contexts
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.rows import group_steps, make_row
from mvot_jax.task import Problem

_MEASURED_PROBLEMS = 200
SHORTENING_ADVICE = (
  "--context=latest and a smaller --picture_side shorten a row, and a new model takes more "
  "--positions"
)


class Length(NamedTuple):
  """The size of one problem's episode, with the file and row that the problem comes from."""

  steps: int
  images: int
  positions: int  # This leaves out padding, which nothing attends to and may lie past the limit.
  place: str


def check_source(source: Source, processor: Processor, positions: int) -> list[Length]:
  """Returns the lengths of the stored training problems, or of a sample of fresh ones.

  It raises ValueError if a stored problem needs more than `positions`, or if no problem can fit.
  Fresh problems that are too long are skipped later, during training.
  """
  stored = [*source.stored, *source.validation] if source.stored else []
  if processor.context is contexts.full_history:
    frames = min(part.task.most_frames(stored) for part in source.parts)
    if (needed := frames * processor.frame_length) > positions:
      raise ValueError(
        f"the full history of {frames - 1} steps needs over {needed} positions, and the model "
        f"has {positions}; use --context=latest"
      )
  if stored:
    lengths = [measure_problem(problem, processor) for problem in stored]
    for problem, length in zip(stored, lengths, strict=True):
      if length.positions > positions:
        raise ValueError(
          f"problem {problem.id} needs {length.positions} positions; the model has {positions}"
        )
    return lengths[: len(source.stored)]
  lengths = measure_sample(source, processor)
  shortest = min(lengths, key=lambda length: length.positions)
  if shortest.place and shortest.positions > positions:
    raise ValueError(
      f"every row is too long: {shortest.place} needs {shortest.positions:,} positions, and the "
      f"model has {positions:,}; {SHORTENING_ADVICE}"
    )
  return lengths


def measure_sample(source: Source, processor: Processor) -> list[Length]:
  """Returns the lengths of a sample of a source's problems, less those that training would skip."""
  lengths = []
  cause = None
  for problem in source.sample(0, _MEASURED_PROBLEMS):
    try:
      lengths.append(measure_problem(problem, processor))
    except ValueError as error:
      cause = error
  if not lengths:
    raise ValueError(f"most problems cannot be trained on: {cause}")
  return lengths


def measure_problem(problem: Problem, processor: Processor) -> Length:
  """Returns the size of a problem's episode, without encoding its frames."""
  episode = processor.episode(problem)
  steps = range(len(group_steps(episode)))
  if processor.sees_prompt:  # The last frame and the ending then have the longest contexts.
    steps = steps[-2:]
  row = make_row(processor, episode, steps, codes=processor.blank_codes)
  images = {part.source for part in episode.parts if isinstance(part, Image)}
  return Length(len(problem.executed), len(images), row.count_positions(), problem.place)


def with_longest_text(processor: Processor, source: Source) -> Processor:
  """Returns the processor with `longest_text` measured, if the task or the method is a user's."""
  if processor.method.is_built_in and all(part.task.is_built_in for part in source.parts):
    return processor
  problems = (x for part in source.parts for x in (*part.sample_for_lengths(), *part.validation))
  true_episodes = (processor.for_task(x.task).task.true_episode(x) for x in problems)
  parts = (part for true in true_episodes for part in processor.method.episode(true).trace)
  longest = max(len(processor.text.encode(words_of(part))) for part in parts)
  return dataclasses.replace(processor, longest_text=longest)
