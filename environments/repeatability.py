"""A trial of a user's simulator: the same random numbers must give the same problem."""

from collections.abc import Iterator

import numpy as np

from mvot_jax.environments.protocol import Problem, Task
from mvot_jax.environments.simulation import simulate

_TRIALS = 48
_TRIALS_OF_EVERY_FRAME = 8  # The others compare only their first and last frames.


def check_is_repeatable(task: Task) -> None:
  """Refuses a task whose problems depend on anything but its `rng`, and names the function."""
  sizes = list(task.SIZE_WEIGHTS)
  for trial in range(_TRIALS):
    size = sizes[trial % len(sizes)]
    first, second = (
      simulate(task, *task.sample(np.random.default_rng(trial), size, False)) for _ in range(2)
    )
    if culprit := next(_differences(first, second, trial < _TRIALS_OF_EVERY_FRAME), None):
      raise ValueError(
        f"{task.NAME} is not repeatable: its {culprit} gave two results for the same input, so "
        "answers would contradict their pictures. All chance must come from the `rng` of `sample`, "
        "and all that changes must be kept in the state"
      )


def _differences(first: Problem, second: Problem, has_every_frame: bool) -> Iterator[str]:
  """Yields the functions that may be at fault, the earliest first."""
  if (repr(first.layout), first.actions) != (repr(second.layout), second.actions):
    yield "`sample`"
  if not np.array_equal(first.frames[0], second.frames[0]):
    yield "`render`"
  if len(first.frames) != len(second.frames):
    yield "`step` or `is_over`"
  steps = range(len(first.frames)) if has_every_frame else [len(first.frames) - 1]
  # In opposite orders, since a frame must not depend on the one that was drawn before it.
  frames = [first.frames[step] for step in steps]
  for step, frame in zip(steps[::-1], frames[::-1], strict=True):
    if not np.array_equal(frame, second.frames[step]):
      yield "`step` or `render`"
  if (first.answer, first.captions) != (second.answer, second.captions):
    yield "`step`, `answer` or `caption`"
  if (first.focus, first.description) != (second.focus, second.description):
    yield "`agent` or `describe`"
