"""Running a task's simulator to make a problem."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, overload

from mvot_jax.environments.protocol import Frame, Problem, Task

MAX_ACTIONS = 1000  # Bounds the work that a file can ask for; models support far fewer.


class LazyFrames(Sequence[Frame]):
  """Frames made on demand from states or paths, so that a dataset holds no pixels.

  `look` may tell, without drawing, which sources have the same frame: it gives them equal keys.
  """

  def __init__(
    self,
    make: Callable[[Any], Frame],
    sources: Sequence[Any],
    look: Callable[[Any], Hashable] | None = None,
  ):
    self._make, self._sources, self._look = make, sources, look

  def unseen(self, seen: set[Hashable]) -> Iterator[Frame]:
    """Yields the frames, except those whose key is in `seen`, and adds their keys to it."""
    for source in self._sources:
      if self._look:
        if (key := self._look(source)) in seen:
          continue
        seen.add(key)
      yield self._make(source)

  def __len__(self) -> int:
    return len(self._sources)

  @overload
  def __getitem__(self, index: int) -> Frame: ...
  @overload
  def __getitem__(self, index: slice) -> Sequence[Frame]: ...
  def __getitem__(self, index: int | slice) -> Frame | Sequence[Frame]:
    if isinstance(index, slice):
      return LazyFrames(self._make, self._sources[index], self._look)
    return self._make(self._sources[index])


def problem_key(identity: str, actions: Sequence[str]) -> str:
  return f"{identity} {','.join(actions)}"


def simulate(task: Task, state: Any, actions: Sequence[str], id: str = "") -> Problem:
  """Runs `actions` from `state` until they run out or the episode ends."""
  if len(actions) > MAX_ACTIONS:
    raise ValueError(f"{len(actions)} actions are more than the limit of {MAX_ACTIONS}")
  states = [state]
  for action in actions:
    if task.is_over(states[-1]):
      break
    states.append(task.step(states[-1], action))
  layout, focus = task.to_layout(state), tuple(filter(None, map(task.focus, states)))
  has_own_layout = getattr(task, "HAS_OWN_LAYOUT", False)
  # Unexecuted actions are left out, or a trace could be in training with another tail. With
  # chance they stay, or luck would decide the split, and one prompt could be in two.
  known = actions if getattr(task, "HAS_CHANCE", False) else actions[: len(states) - 1]
  return Problem(
    id=id,
    task=task.NAME,
    key=problem_key(task.identity(state), known),
    actions=tuple(actions),
    answer=task.answer(states[-1]),
    frames=LazyFrames(task.render, states, getattr(task, "look", None)),
    captions=tuple(map(task.caption, states)),
    size=layout["size"],
    focus=focus if len(focus) == len(states) else None,
    layout=layout["state"] if has_own_layout else layout,
    has_own_layout=has_own_layout,
    mission=task.mission(state) if hasattr(task, "mission") else "",
    description=task.describe(state),
    other_art={
      art: {"frames": LazyFrames(functools.partial(task.render, art=art), states)}  # type: ignore[call-arg]
      for art in getattr(task, "ARTS", ())
    },
  )
