"""Lets `frozenlake-small`, which only follows lists, plan by a search in its imagination.

  python benchmarks/search_lakes.py

Each plan is replayed in the simulator. The lakes are of the test split, and each has a path.
"""

import statistics
import time

import mvot_jax
from mvot_jax.environments.frozenlake.rules import TASK, State
from mvot_jax.intervals import wilson_interval

_LAKES, _BUDGET = 100, 500


def shortest_plan(start: State) -> tuple[list[str], int]:
  """Returns a shortest plan in the simulator, and how many moves a breadth-first search tried."""
  plans, queue, tried = {start: []}, [start], 0
  for state in queue:
    for action in () if TASK.is_over(state) else TASK.wording.actions:
      after, tried = TASK.step(state, action), tried + 1
      if TASK.answer(after) == TASK.goal_answer:
        return [*plans[state], action], tried
      if after not in plans:
        plans[after] = [*plans[state], action]
        queue.append(after)
  return [], tried


def main() -> None:
  model = mvot_jax.load("frozenlake-small")
  drawn = mvot_jax.draw_problems("frozenlake", 4 * _LAKES, split="test", sizes=[6])
  starts = [x for x in dict.fromkeys(map(TASK.first_state, drawn)) if shortest_plan(x)[0]][:_LAKES]
  mvot_jax.search(model, TASK.render(starts[0]))  # This compiles.
  began = time.perf_counter()
  traces = [mvot_jax.search(model, TASK.render(start), _BUDGET) for start in starts]
  seconds, frames = time.perf_counter() - began, sum(trace.nodes for trace in traces)
  plans, tried = zip(*map(shortest_plan, starts), strict=True)
  pairs = zip(starts, traces, strict=True)
  right = [TASK.simulate(start, x.plan).answer == TASK.goal_answer for start, x in pairs]
  shortest = sum(
    ok and len(x.plan) == len(p) for ok, x, p in zip(right, traces, plans, strict=True)
  )
  low, high = wilson_interval(sum(right), len(right))
  print(f"Reached: {sum(right)} of {len(right)} ({low:.1%} to {high:.1%}); shortest: {shortest}.")
  print(f"Only in imagination: {sum(bool(x.plan) for x in traces) - sum(right)}.")
  print(f"Shortest plans have {statistics.fmean(map(len, plans)):.1f} moves on average.")
  print(f"Frames a lake: {frames / len(starts):.0f}, at {1000 * seconds / frames:.1f} ms each.")
  print(
    f"The search in the simulator tries {statistics.fmean(tried):.0f}, and {max(tried)} at most."
  )


if __name__ == "__main__":
  main()
