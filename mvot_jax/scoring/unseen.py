"""Keeping the problems that a model was trained on out of its scores."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from mvot_jax.api import Model
from mvot_jax.checkpoints.data_record import DataRecord
from mvot_jax.data.source import Check, never
from mvot_jax.environments.interleaved.dataset import Dataset
from mvot_jax.scoring import metrics
from mvot_jax.task import Problem


class NoneLeftError(ValueError):
  """The model was trained on every problem that it was to be scored on."""


class Selection(NamedTuple):
  """The problems to score, how many were left out as trained on, and each broken row's flaw."""

  problems: list[Problem]
  left_out: int = 0
  broken: Sequence[str] = ()


def training_row_check(paths: Sequence[epath.Path], record: DataRecord | None) -> Check:
  """Returns a check for the training rows of these files, if they are a model's own train files.

  A short run on a large dataset draws only some of them. The others are left out as well, so that
  every model of that dataset is scored on the same rows.
  """
  large = [source for source in record.sources if source.is_large] if record else []
  if not (paths and large):
    return never
  digest = (data := Dataset(paths, skip_broken=True)).digest()
  if not (sources := [source for source in large if source.digest == digest]):
    return never
  cuts_tests = all(source.cuts_tests for source in sources)
  return lambda problem: not (cuts_tests and data.is_cut_test(problem))


def select_unseen(
  problems: Iterable[Problem],
  record: DataRecord | None,
  count: int = 0,
  is_training_row: Check = never,
) -> Selection:
  """Leaves out broken rows, the problems that `record` lists, and any other training rows.

  A public benchmark stays whole, because only its whole score compares with published ones. With a
  `count` above 0, reading stops when so many problems are found.
  """
  chosen, left_out, broken = list[Problem](), 0, list[str]()
  for problem in problems:
    if problem.flaw:
      broken.append(f"{problem.place}: {problem.flaw}")
    elif record and not problem.benchmark and (record.has_met(problem) or is_training_row(problem)):
      left_out += 1
    else:
      chosen.append(problem)
      if len(chosen) == count:
        break
  if left_out and not chosen:
    raise NoneLeftError(
      f"all {left_out} problems are from the model's training data, so none is left to score; "
      "evaluate it on other data, or keep tests out of training with a test file or mvot run; "
      "to score training problems on purpose, give evaluate --include_trained"
    )
  if broken and not chosen:
    raise ValueError(f"no row can be read, such as {broken[0]}")
  return Selection(chosen, left_out, broken)


def summarize_unseen(
  model: Model, results: Sequence[metrics.Result], left_out: int
) -> dict[str, Any]:
  """Returns how many scored problems the model may have met, and the scores on all the others."""
  record = model.data_record
  if record is None:  # Chameleon's own weights have no history, and have met none of our data.
    is_untouched = model.backbone.is_pretrained and not model.history
    record = DataRecord.unknown(() if is_untouched else model.tasks)
  known = sum(record.has_met(result.problem) for result in results)
  unseen = [result for result in results if not record.may_have_met(result.problem)]
  return {
    "left_out": left_out,
    "trained_on": known,
    "maybe_trained_on": len(results) - len(unseen) - known,
    "unseen": metrics.group_metrics(unseen) if unseen else None,
  }


def describe_unseen(scores: Mapping[str, Any]) -> list[str]:
  """Returns the sentences that say what was left out, and what the model may have met."""
  lines, count = [], scores["count"]
  if skipped := scores.get("skipped"):
    lines.append(f"Broken rows that were skipped: {skipped}.")
  if left_out := scores.get("left_out"):
    lines.append(
      f"Scored {count} of {count + left_out} problems; the other {left_out} are from the model's "
      "training data."
    )
  known, maybe = scores.get("trained_on"), scores.get("maybe_trained_on")
  if known:
    lines.append(f"The model was trained on {known} of the {count} scored problems.")
  if maybe:
    lines.append(f"Training may have met {maybe} of the {count} scored problems.")
  if (known or maybe) and scores["unseen"]:
    lines.append(f"Certainly unseen, {metrics.describe_accuracy(scores['unseen'])}.")
  return lines
