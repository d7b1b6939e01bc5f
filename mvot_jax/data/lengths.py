"""Refusing sequences that exceed a model's positions, before any device memory is taken."""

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
  steps: int
  images: int
  positions: int  # Without padding, which nothing attends to and which may lie past the limit.
  place: str


def check_source(source: Source, processor: Processor, positions: int) -> list[Length]:
  """Returns the lengths of the stored training problems, or of some fresh ones.

  A stored problem that is too long is refused. A fresh one is skipped when it comes up.
  """
  stored = [*source.stored, *source.validation] if source.stored else []
  if processor.context is contexts.full_history and not processor.has_free_form:
    steps = max((len(problem.executed) for problem in stored), default=source.task.max_actions)
    if (needed := (steps + 1) * processor.frame_length) > positions:
      raise ValueError(
        f"the full history of {steps} steps needs over {needed} positions, and the model has "
        f"{positions}; use --context=latest"
      )
  lengths = [measure_problem(problem, processor) for problem in stored]
  for problem, (_, _, needed, _) in zip(stored, lengths, strict=True):
    if needed > positions:
      raise ValueError(f"problem {problem.id} needs {needed} positions; the model has {positions}")
  if source.stored:
    return lengths[: len(source.stored)]
  lengths = measure_sample(source, processor)
  least = min(lengths, key=lambda length: length.positions)
  if least.place and least.positions > positions:
    raise ValueError(
      f"every row is too long: {least.place} needs {least.positions:,} positions, and the model "
      f"has {positions:,}; {SHORTENING_ADVICE}"
    )
  return lengths


def measure_sample(source: Source, processor: Processor) -> list[Length]:
  lengths, cause = [], None
  for problem in source.sample(0, _MEASURED_PROBLEMS):
    try:
      lengths.append(measure_problem(problem, processor))
    except ValueError as error:  # Training skips it, and names the cause.
      cause = error
  if not lengths:
    raise ValueError(f"most problems cannot be trained on: {cause}")
  return lengths


def with_longest_text(processor: Processor, source: Source) -> Processor:
  """Measures how much a model may have to write at a stretch, unless its wording tells."""
  if processor.method.is_built_in and all(part.task.is_built_in for part in source.parts):
    return processor
  drawn = (x for part in source.parts for x in (*part.sample_for_lengths(), *part.validation))
  trues = (processor.for_task(x.task).task.true_episode(x) for x in drawn)
  episodes = map(processor.method.episode, trues)
  texts = (words_of(part) for episode in episodes for part in episode.trace)
  longest = max(map(len, map(processor.text.encode, texts)))
  return dataclasses.replace(processor, longest_text=longest)


def measure_problem(problem: Problem, processor: Processor) -> Length:
  episode = processor.episode(problem)
  steps = range(len(group_steps(episode)))
  # After a prompt, the last picture and the ending see the most.
  row = make_row(
    processor, episode, steps[-2:] if processor.sees_prompt else steps, codes=processor.blank_codes
  )
  pictures = {part.source for part in episode.parts if isinstance(part, Image)}
  return Length(len(problem.executed), len(pictures), row.count_positions(), problem.place)
