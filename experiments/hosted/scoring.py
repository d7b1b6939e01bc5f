"""Scoring a hosted model on the problems that it got to answer."""

import collections
from collections.abc import Sequence
from typing import Any

from mvot_jax.environments.planning import replay
from mvot_jax.environments.planning.task import NO_PATH
from mvot_jax.environments.protocol import Problem
from mvot_jax.environments.tasks import is_planning
from mvot_jax.experiments.hosted.asking import Outcome
from mvot_jax.experiments.hosted.modes import Conversation
from mvot_jax.scoring import plans
from mvot_jax.scoring.intervals import wilson_interval
from mvot_jax.sequences.plan_template import CUT_OFF, PLANNED

FORMAT_VERSION = 1


def summarize(outcomes: Sequence[Outcome[Problem, Conversation]]) -> dict[str, Any]:
  """A failed request is left out. A reply that is cut off, refused or has no answer is wrong."""
  answers = [(o.problem, o.conversation.answer) for o in outcomes if o.conversation]
  played = [
    plans.Played(problem, replay.scores(problem, plan_of(given)["plan"], given))
    for problem, given in answers
    if is_planning(problem.task)
  ]
  talks = [outcome.conversation for outcome in outcomes if outcome.conversation]
  faults = collections.Counter(talk.fault for talk in talks if talk.answer is None)
  right = (
    sum(x.scores["correct"] for x in played) if played else sum(x.answer == y for x, y in answers)
  )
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
    **plans.of_benchmark([outcome.problem for outcome in outcomes]),
    **(plans.summarize(played) if played else {}),
  }


def plan_of(answer: str | None) -> dict[str, Any]:
  """The `plan` and the `status` of a planning problem's answer."""
  if answer is None or answer == NO_PATH:
    return {"plan": [], "status": "no_path" if answer else CUT_OFF}
  return {"plan": answer.split(", "), "status": PLANNED}
