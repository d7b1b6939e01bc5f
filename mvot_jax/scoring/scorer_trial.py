"""Trying a user's scorer on true traces, so that a bug in it shows before the long work starts."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from mvot_jax.api import Model
from mvot_jax.environments.protocol import Problem
from mvot_jax.environments.sampling import spread
from mvot_jax.episode import Image, Latent
from mvot_jax.sampling.trace import Trace, steps_of
from mvot_jax.scoring.scorers import Scorer, scores_of

_PROBLEMS = 8
_LOG_PROBABILITY = -0.01  # Of each token. A scorer may divide by such figures, so none is 0.


def try_scorer(scorer: Scorer | None, model: Model, problems: Sequence[Problem]) -> None:
  """Raises ValueError if the scorer fails on what a perfect model would make of some problems.

  An untrained model's own traces would not do: a sound scorer may count on an answer.
  """
  if scorer is None:
    return
  for problem in spread(problems, _PROBLEMS):
    try:
      trace = true_trace(model, problem)
    except ValueError:  # The model cannot read or write this one, and evaluation says so.
      continue
    scores_of(scorer, problem, trace)


def true_trace(model: Model, problem: Problem) -> Trace:
  """Returns the trace of a model that makes no mistake, with all that a sampled one has."""
  processor, episode = model.processor, model.episode(problem)
  parts, tokens = [], 0
  for part in episode.parts:
    if isinstance(part, Image):
      part = dataclasses.replace(part, codes=processor.codes(part))
    if part.generated and not isinstance(part, Latent):
      ids = tuple(processor.tokens([part], episode))
      part, tokens = dataclasses.replace(part, ids=ids), tokens + len(ids)
    parts.append(part)
  episode = dataclasses.replace(episode, parts=tuple(parts))
  trace = Trace(
    steps=steps_of(episode, processor.images.decode_frame),
    ending=processor.method.ending(episode),
    answer=episode.answer,
    passes=tokens,
    log_probability=tokens * _LOG_PROBABILITY,
    episode=episode,
    token_log_probs=np.full(tokens, _LOG_PROBABILITY, np.float32),
  )
  plan = processor.template.plan_of(episode)
  return dataclasses.replace(trace, **plan._asdict()) if plan else trace
