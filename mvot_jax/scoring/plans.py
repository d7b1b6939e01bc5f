"""A planner's scores, beside those of a rule that only walks towards the goal."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mvot_jax.environments.planning import replay
from mvot_jax.environments.planning.drawing import needs_detour
from mvot_jax.environments.planning.task import as_answer
from mvot_jax.environments.protocol import VPRL, VSP, Problem
from mvot_jax.environments.sampling import split_of
from mvot_jax.scoring.intervals import wilson_interval

RATES = ("reached", "shortest", "illegal", "no_path_found")
_RULES = {
  VSP: "any plan that reaches the goal counts",
  VPRL: "only a shortest path counts; its layouts were drawn here, as it has no pictures",
}


class Played(NamedTuple):
  problem: Problem
  scores: Mapping[str, float]  # From `replay.scores`.


def summarize(played: Sequence[Played]) -> dict[str, Any]:
  worlds = [replay.world_of(problem) for problem, _ in played]
  lengths = [world.search.distances.get(world.first) for world in worlds]
  plans = ((problem, replay.towards_goal(problem)) for problem, _ in played)
  rule = [Played(problem, replay.scores(problem, plan, as_answer(plan))) for problem, plan in plans]

  def of_length(length: int) -> dict[str, Any]:
    own, theirs = (
      [x for x, n in zip(y, lengths, strict=True) if n == length] for y in (played, rule)
    )
    return {"count": len(own), **rates(own), "towards_goal": rates(theirs)["shortest"]}

  return {
    **rates(played),
    "solvable": sum(length is not None for length in lengths),
    "detours": sum(map(needs_detour, worlds)),
    "towards_goal": rates(rule),
    "by_length": {str(n): of_length(n) for n in sorted(set(filter(None, lengths)))},
  }


def rates(played: Sequence[Played]) -> dict[str, Any]:
  """Each over the problems that it applies to: the first two over those that have a path."""
  found: dict[str, Any] = {}
  for name in RATES:
    values = [scores[name] for _, scores in played if name in scores]
    found[name] = statistics.fmean(values) if values else None
    found[f"{name}_interval"] = wilson_interval(sum(values), len(values)) if values else None
  return found


def of_benchmark(problems: Sequence[Problem]) -> dict[str, Any]:
  """Which it is, and how many of its layouts training may draw unless they are held out."""
  if len(names := {problem.benchmark for problem in problems}) > 1:
    raise ValueError("the data holds both VSP and VPRL, whose rules differ; name the folder of one")
  in_train = sum(split_of(problem) == "train" for problem in problems)
  return {"benchmark": name, "in_train_split": in_train} if (name := names.pop()) else {}


def in_words(scores: Mapping[str, Any]) -> list[str]:
  def rate(of: Mapping[str, Any], name: str) -> str:
    low, high = of[f"{name}_interval"]
    return f"{of[name]:.1%} ({low:.1%} to {high:.1%})"

  lines, rule = [], scores["towards_goal"]
  if scores["solvable"]:
    lines += [
      f"Of the {scores['solvable']} with a path, {scores['detours']} need a detour: "
      f"reached {rate(scores, 'reached')}, shortest {rate(scores, 'shortest')}.",
      f"Walking towards the goal: reached {rate(rule, 'reached')}, "
      f"shortest {rate(rule, 'shortest')}.",
    ]
  if without := scores["count"] - scores["solvable"]:
    lines.append(f"Of the {without} with no path, it says so for {rate(scores, 'no_path_found')}.")
  lines.append(f"Plans with an illegal move: {rate(scores, 'illegal')}.")
  if name := scores.get("benchmark"):
    lines.append(f"By {name}'s rule, {_RULES[name]}.")
  return lines
