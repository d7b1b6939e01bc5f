"""Scoring a hosted model on the problems that it got to answer."""

import collections
from collections.abc import Sequence
from typing import Any

from mvot_jax.environments.protocol import Problem
from mvot_jax.experiments.hosted.asking import Outcome
from mvot_jax.experiments.hosted.modes import Conversation
from mvot_jax.scoring.metrics import wilson_interval

FORMAT_VERSION = 1


def summarize(outcomes: Sequence[Outcome[Problem, Conversation]]) -> dict[str, Any]:
  """A failed request is left out. A reply that is cut off, refused or has no answer is wrong."""
  answers = [(o.conversation.answer, o.problem.answer) for o in outcomes if o.conversation]
  talks = [outcome.conversation for outcome in outcomes if outcome.conversation]
  faults = collections.Counter(talk.fault for talk in talks if talk.answer is None)
  right = sum(given == true for given, true in answers)
  return {
    "format_version": FORMAT_VERSION,
    "count": len(answers),
    "accuracy": right / len(answers) if answers else None,
    "accuracy_interval": wilson_interval(right, len(answers)) if answers else None,
    "unanswered": faults.total(),
    "cut_off": faults["cut_off"],
    "refused": faults["refused"],
    "failed": len(outcomes) - len(answers),
    "default_temperature": any(r.has_default_temperature for t in talks for r in t.replies),
  }
