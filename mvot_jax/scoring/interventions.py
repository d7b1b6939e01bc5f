"""Tests of whether a model uses its frames: edit one mid-trace, and see if the answer follows.

The simulator chooses the edit and says what should come of it. No accuracy includes these tests.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mvot_jax.api import Model
from mvot_jax.environments.simulator import SimulatorTask
from mvot_jax.episode import Frame
from mvot_jax.sampling.rollout import EditFrame, Hooks
from mvot_jax.sampling.trace import Step
from mvot_jax.scoring.frames import differing_cells
from mvot_jax.task import Problem
from mvot_jax.tokenizers.codec import BLANK

KINDS = ("replace", "freeze", "blank")
_MAX_STATES = 200  # A replacement is chosen from this many states at most.
_GREY = 128


@dataclasses.dataclass(frozen=True)
class Trial:
  """An edit of the frame after `step` actions. At least one action is still to come.

  Attributes:
    kind: "replace" shows another state of the same layout, "freeze" the model's frame before, and
      "blank" nothing. The words and the caption stay as they were.
    expected: Where the remaining actions lead from the edited frame. It is never the true answer.
    frame: The frame of the state that the edit shows.
    moves_an_object: Whether the edit changes more than the agent and its trail.
  """

  kind: str
  problem: Problem
  step: int
  expected: str | None = None
  frame: Frame | None = None
  moves_an_object: bool = False


def plan_trials(
  task: SimulatorTask, problems: Sequence[Problem], kind: str, count: int
) -> list[Trial]:
  """Returns a trial for each of up to `count` problems, among those that allow one."""
  rng = np.random.default_rng(0)
  shuffled = (problems[index] for index in rng.permutation(len(problems)))
  trials = (next(_possible_trials(task, problem, kind, rng), None) for problem in shuffled)
  return list(itertools.islice(filter(None, trials), count))


def run_trials(model: Model, trials: Sequence[Trial]) -> list[str | None]:
  """Returns the answer that the model gives in each trial."""
  problems = [trial.problem for trial in trials]
  prompts = [
    model.prompt(x.frames[0], x.actions, mission=x.mission, start=x.start) for x in problems
  ]
  hooks = [Hooks(model.processor, edit_hook(model, trial)) for trial in trials]
  traces = dict(model.generate(prompts, edit=lambda index, episode: hooks[index](episode)))
  return [traces[index].answer for index in range(len(trials))]


def edit_hook(model: Model, trial: Trial) -> EditFrame:
  """Returns the function that makes a trial's edit, for the `edit` of `Model.solve`."""
  images, first = model.processor.images, trial.problem.frames[0]

  def edit(steps: Sequence[Step]) -> Step | np.ndarray | None:
    if len(steps) != trial.step:
      return None
    if trial.kind == "freeze":
      return steps[-2].codes if len(steps) > 1 else first
    if trial.kind == "replace":
      return trial.frame
    if images.quantizer.has_blank:
      return np.full_like(steps[-1].codes, BLANK)
    return images.encode_known_frame(np.full_like(first, _GREY), None)

  return edit


def _possible_trials(
  task: SimulatorTask, problem: Problem, kind: str, rng: np.random.Generator
) -> Iterator[Trial]:
  """Yields the trials that a problem allows, with those nearest its middle step first."""
  first = task.first_state(problem)
  states = list(itertools.accumulate(problem.executed, task.step, initial=first))
  count = len(problem.executed)
  steps = sorted(range(1, count), key=lambda step: abs(2 * step - count))
  if kind == "blank":
    yield from (Trial(kind, problem, step) for step in steps)
    return
  replacements = []
  if kind == "replace":
    reachable = list(itertools.islice(_reachable_states(task, first), _MAX_STATES))
    replacements = [reachable[index] for index in rng.permutation(len(reachable))]
  for step in steps:
    for shown in replacements if kind == "replace" else [states[step - 1]]:
      if task.caption(shown) != problem.captions[step]:
        continue
      expected = _simulate_answer(task, shown, problem.actions[step:])
      if expected not in (None, problem.answer):
        moves_an_object = _moves_an_object(task, problem, shown, states[step])
        yield Trial(kind, problem, step, expected, task.render(shown), moves_an_object)


def _reachable_states(task: SimulatorTask, first: Any) -> Iterator[Any]:
  """Yields the states that can be reached without ending the episode, nearest first."""
  queue, seen = [first], {first}
  for state in queue:
    yield state
    for action in task.wording.actions:
      try:
        after = _step_forward(task, state, action)
      except ValueError:
        continue
      if after not in seen and not task.is_over(after):
        seen.add(after)
        queue.append(after)


def _step_forward(task: SimulatorTask, state: Any, action: str) -> Any:
  """Takes a step, but refuses one back onto the agent's trail, which training may never show."""
  after = task.step(state, action)
  focus = task.focus(after)
  if focus and focus.agent in focus.trail:
    raise ValueError("the path steps back")
  return after


def _simulate_answer(task: SimulatorTask, state: Any, actions: Sequence[str]) -> str | None:
  """Returns the answer that the actions lead to, or None if the rules allow no answer."""
  try:
    for action in actions:
      if task.is_over(state):
        break
      state = _step_forward(task, state, action)
    return task.answer(state)
  except ValueError:
    return None


def _moves_an_object(task: SimulatorTask, problem: Problem, shown: Any, true: Any) -> bool:
  """Returns whether two states differ in a cell that has neither the agent nor its trail."""
  wrong = differing_cells(task.render(shown), task.render(true), problem)
  for focus in filter(None, map(task.focus, (shown, true))):
    for cell in (focus.agent, *focus.trail):
      wrong[cell] = False
  return bool(wrong.any())
