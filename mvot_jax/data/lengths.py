"""Refusing sequences that exceed a model's positions, before any device memory is taken."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from mvot_jax.data.corpus import Corpus
from mvot_jax.environments import tasks
from mvot_jax.environments.protocol import Problem
from mvot_jax.episode import Image
from mvot_jax.sequences import contexts, methods
from mvot_jax.sequences.processor import Processor, words_of
from mvot_jax.sequences.rows import make_row, steps_of

_MEASURED_PROBLEMS, _MEASURED_TEXTS = 200, 2000
SHORTENING = (
  "--context=latest and a smaller --picture_side shorten a row, and a new model takes more "
  "--positions"
)


class Length(NamedTuple):
  steps: int
  pictures: int
  positions: int  # Without padding, which nothing attends to and which may lie past the limit.
  place: str


def check_corpus(corpus: Corpus, processor: Processor, positions: int) -> list[Length]:
  """Returns the lengths of the stored training problems, or of some fresh ones.

  A stored problem that is too long is refused. A fresh one is skipped when it comes up.
  """
  stored = [] if callable(corpus.train) else [*corpus.train, *corpus.validation]
  if processor.context is contexts.full_history and not processor.template.is_free_form:
    steps = max((len(problem.executed) for problem in stored), default=corpus.max_actions)
    if (needed := (steps + 1) * processor.frame_length) > positions:
      raise ValueError(
        f"the full history of {steps} steps needs over {needed} positions, and the model has "
        f"{positions}; use --context=latest"
      )
  lengths = [measured(problem, processor) for problem in stored]
  for problem, (_, _, needed, _) in zip(stored, lengths, strict=True):
    if needed > positions:
      raise ValueError(f"problem {problem.id} needs {needed} positions; the model has {positions}")
  if not callable(corpus.train):
    return lengths[: len(corpus.train)]
  lengths = of_a_sample(corpus, processor)
  least = min(lengths, key=lambda length: length.positions)
  if least.place and least.positions > positions:
    raise ValueError(
      f"every row is too long: {least.place} needs {least.positions:,} positions, and the model "
      f"has {positions:,}; {SHORTENING}"
    )
  return lengths


def of_a_sample(corpus: Corpus, processor: Processor) -> list[Length]:
  lengths, cause = [], None
  for problem in corpus.sample(0, _MEASURED_PROBLEMS):
    try:
      lengths.append(measured(problem, processor))
    except ValueError as error:  # Training skips it, and names the cause.
      cause = error
  if not lengths:
    raise ValueError(f"most problems cannot be trained on: {cause}")
  return lengths


def with_longest_text(processor: Processor, corpus: Corpus) -> Processor:
  """Measures how much a model may have to write at a stretch, unless its wording tells."""
  is_own = any(tasks.is_users_own(source.task) for source in corpus.sources)
  if not is_own and not methods.is_users_own(processor.method):
    return processor

  def problems(source: Corpus) -> Sequence[Problem]:
    if tasks.is_of_files(source.task):  # One step may be far longer than the rest.
      return source.sample(0, _MEASURED_TEXTS) if callable(source.train) else source.train
    return source.sample(0, _MEASURED_PROBLEMS)

  drawn = (x for source in corpus.sources for x in (*problems(source), *source.validation))
  trues = (processor.for_task(x.task).template.true_episode(x) for x in drawn)
  episodes = map(processor.method.episode, trues)
  texts = (words_of(part) for episode in episodes for part in episode.trace)
  longest = max(map(len, map(processor.text.encode, texts)))
  return dataclasses.replace(processor, longest_text=longest)


def measured(problem: Problem, processor: Processor) -> Length:
  episode = processor.episode(problem)
  steps = range(len(steps_of(episode)))
  # After a prompt, the last picture and the ending see the most.
  row = make_row(
    processor, episode, steps[-2:] if processor.sees_prompt else steps, codes=processor.blank
  )
  pictures = {part.source for part in episode.parts if isinstance(part, Image)}
  return Length(len(problem.executed), len(pictures), row.positions(), problem.place)
