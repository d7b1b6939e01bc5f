"""Scoring a hosted model on the problems that it got to answer."""

import collections
from collections.abc import Sequence
from typing import Any

from mvot_jax.experiments.hosted.asking import Outcome
from mvot_jax.experiments.hosted.modes import Conversation
from mvot_jax.intervals import wilson_interval
from mvot_jax.scoring.metrics import describe_benchmark
from mvot_jax.task import Problem

FORMAT_VERSION = 1


def summarize(outcomes: Sequence[Outcome[Problem, Conversation]]) -> dict[str, Any]:
  """A failed request is left out. A reply that is cut off, refused or has no answer is wrong."""
  answered = [outcome for outcome in outcomes if outcome.conversation]
  task, problems = outcomes[0].problem.definition, [outcome.problem for outcome in answered]
  answers = [outcome.conversation.answer for outcome in answered if outcome.conversation]
  scores = [task.score(x, task.outcome_of(y)) for x, y in zip(problems, answers, strict=True)]
  talks = [outcome.conversation for outcome in outcomes if outcome.conversation]
  faults = collections.Counter(talk.fault for talk in talks if talk.answer is None)
  right = sum(each["correct"] for each in scores)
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
    **describe_benchmark([outcome.problem for outcome in outcomes]),
    **(task.mean_scores(scores) | task.summarize(problems, scores) if scores else {}),
  }
