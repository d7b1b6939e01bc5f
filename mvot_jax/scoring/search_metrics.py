"""What a search in imagination found for its frames, beside a search in the true simulator."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from mvot_jax.environments.puzzle_task import PuzzleProblem
from mvot_jax.intervals import wilson_interval
from mvot_jax.scoring.metrics import Result


def summarize_search(results: Sequence[Result], budget: int) -> dict[str, Any]:
  """Returns the frames that the searches drew, and for a puzzle the goals reached within so many.

  The shares are of the problems that have a path.
  """
  found: dict[str, Any] = {
    "budget": budget,
    "mean_frames": statistics.fmean(result.trace.nodes for result in results),
  }
  solvable = [result for result in results if "reached" in result.scores]
  if not solvable:
    return found
  imagined = [result.trace.nodes for result in solvable if result.scores["reached"]]
  true = list(filter(None, (_steps_of_true_search(x.problem, budget) for x in solvable)))
  round_numbers = (digit * 10**power for power in range(7) for digit in (1, 2, 5))
  budgets = [*(each for each in round_numbers if each < budget), budget]

  def shares(costs: Sequence[int]) -> dict[str, float]:
    return {str(most): sum(x <= most for x in costs) / len(solvable) for most in budgets}

  plans = (result for result in results if result.trace.status == "planned")
  return found | {
    "only_in_imagination": sum(not result.scores.get("reached") for result in plans),
    "reached_within": shares(imagined),
    "true_search_within": shares(true),
    "true_search_interval": wilson_interval(len(true), len(solvable)),
  }


def describe_search(found: Mapping[str, Any]) -> list[str]:
  """Returns the sentences that sum up what `summarize_search` found."""
  lines = [f"It drew {found['mean_frames']:,.1f} frames a problem."]
  if "reached_within" in found:
    share, (low, high) = (
      found["true_search_within"][str(found["budget"])],
      found["true_search_interval"],
    )
    lines += [
      f"Plans that reach the goal only in imagination: {found['only_in_imagination']}.",
      f"With the same budget, breadth-first search in the true simulator reaches {share:.1%} "
      f"({low:.1%} to {high:.1%}) of the goals.",
    ]
  return lines


def _steps_of_true_search(problem: Any, budget: int) -> int | None:
  """Returns how many moves a breadth-first search tries until it finds a goal, within a budget."""
  assert isinstance(problem, PuzzleProblem)
  task, queue, steps = problem.definition, [problem.states[0]], 0
  seen = set(queue)
  if task.call("is_goal", queue[0]):
    return 1  # A model, too, takes a step to say so.
  for state in queue:
    for action in task.wording.actions:
      if (steps := steps + 1) > budget:
        return None
      after = task.step(state, action)
      if task.call("is_goal", after):
        return steps
      if after not in seen:
        seen.add(after)
        queue.append(after)
  return None
