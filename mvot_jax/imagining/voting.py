"""Majority voting over sampled traces (self-consistency; Wang et al., 2023)."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from mvot_jax.api import Model
from mvot_jax.episode import Episode
from mvot_jax.sampling import checks
from mvot_jax.sampling.trace import Trace
from mvot_jax.sequences.prompts import ImageLike


def vote(
  model: Model,
  picture: ImageLike | Episode,
  actions: str | Sequence[str] = (),
  *,
  samples: int = 8,
  temperature: float = 1.0,
  **sampling: Any,
) -> Trace:
  """Samples traces for an image and its actions, and returns one with the commonest answer.

  Of those, and between answers that tie, it is the likeliest trace. A trace with no answer has no
  vote. `picture` may be a prompt from `Model.prompt`, and `sampling` is as for `Model.generate`.
  """
  prompt = picture if isinstance(picture, Episode) else model.prompt(picture, actions)
  ((_, trace),) = vote_on_each(model, [prompt], samples, temperature=temperature, **sampling)
  return checks.check_against_image(trace, model.processor, model.frames)


def vote_on_each(
  model: Model, prompts: Sequence[Episode], samples: int, **sampling: Any
) -> Iterator[tuple[int, Trace]]:
  """Yields each prompt's index and its winning trace, as soon as all of its samples have ended."""
  groups = collections.defaultdict[int, dict[int, Trace]](dict)
  for number, trace in model.generate(prompts, samples=samples, **sampling):
    index, sample = divmod(number, samples)
    groups[index][sample] = trace
    if len(groups[index]) == samples:
      yield index, _winner([trace for _, trace in sorted(groups.pop(index).items())])


def _winner(traces: Sequence[Trace]) -> Trace:
  votes = collections.Counter(trace.answer for trace in traces if trace.answer is not None)
  return max(traces, key=lambda trace: (votes[trace.answer or ""], trace.log_probability))
