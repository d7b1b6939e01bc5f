"""The measurements that every preset takes, as they are stored."""

import collections
from collections.abc import Sequence

from mvot_jax.api import Model
from mvot_jax.environments.protocol import Problem
from mvot_jax.environments.tasks import get_task
from mvot_jax.experiments.study.folder import Record
from mvot_jax.scoring import causes, interventions
from mvot_jax.scoring.metrics import Result

NO_ANSWER = "-"


def attempts(results: Sequence[Result]) -> dict[str, str]:
  """One word for each problem, in the dataset's order."""
  given = (result.trace.answer or "" for result in results)
  return {
    "answers": " ".join(result.problem.answer for result in results),
    "predicted": " ".join(answer if answer.isalnum() else NO_ANSWER for answer in given),
    "log_probabilities": " ".join(f"{result.trace.log_probability:.3g}" for result in results),
  }


def causes_of(model: Model, results: Sequence[Result]) -> Record:
  wrong, template = [x for x in results if not x.is_correct], model.processor.template
  return {
    "errors": len(wrong),
    "causes": collections.Counter(causes.cause(template, result) for result in wrong),
    "misplaced_holes": sum(map(causes.misplaces_holes, wrong)),
  }


def edits(model: Model, problems: Sequence[Problem], predicted: str, count: int) -> Record:
  """For each kind of edit, how up to `count` of the answers in `predicted` change."""
  unedited = dict(zip((problem.id for problem in problems), predicted.split(), strict=True))
  record = {}
  for kind in interventions.KINDS:
    trials = interventions.plan_trials(get_task(model.task), problems, kind, count)
    edited = list(zip(trials, interventions.run_trials(model, trials), strict=True))
    moved = [pair for pair in edited if pair[0].moves_an_object]
    record[kind] = {
      "count": len(trials),
      "unedited": _outcomes([(trial, unedited[trial.problem.id]) for trial in trials]),
      "edited": _outcomes(edited),
      "object_moved": {"count": len(moved), **_outcomes(moved)},
    }
  return record


def _outcomes(pairs: Sequence[tuple[interventions.Trial, str | None]]) -> Record:
  return {
    "true": sum(answer == trial.problem.answer for trial, answer in pairs),
    "follows": sum(answer is not None and answer == trial.expected for trial, answer in pairs),
  }
