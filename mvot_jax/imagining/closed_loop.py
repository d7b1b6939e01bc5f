"""A planner that acts in the real simulator, and sees the true frame after each of its moves.

This is the one place where a simulator's frames reach a model, so its scores are labelled
closed-loop. The model is never shown a solver's search or plan.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from mvot_jax.api import Model
from mvot_jax.environments.puzzle_task import PuzzleProblem, PuzzleTask
from mvot_jax.episode import Episode, Image, Size, Text
from mvot_jax.sampling.trace import Trace, make_trace
from mvot_jax.task import Problem


@dataclasses.dataclass
class _Walk:
  """One problem as it is played.

  Attributes:
    played: The prompt, and each move with its true frame.
    context: What the model goes on from.
    planned_from: The states that it has left, in which planning anew would give the same move.
  """

  task: PuzzleTask
  size: Size
  state: Any
  played: Episode
  context: Episode
  passes: int = 0
  planned_from: set[Any] = dataclasses.field(default_factory=set)


def act(
  model: Model, problems: Sequence[Problem], prompts: Sequence[Episode], **sampling: Any
) -> Iterator[tuple[int, Trace]]:
  """Plays each problem, and yields its index and a trace of its moves and their true frames.

  A model that draws each move reads the true frame in place of its own. Any other plans anew from
  the true frame, and the first move of that plan is played. The simulator ends a walk at the goal.
  """
  walks = {}
  for index, (problem, prompt) in enumerate(zip(problems, prompts, strict=True)):
    if not isinstance(problem, PuzzleProblem):
      raise ValueError(f"a closed loop is for a planner of moves, and {problem.task} has none")
    if not (model.processor.method.draws_each_move or problem.definition.starts_anywhere):
      raise ValueError(
        f"this model would plan anew after each move, but no problem of {problem.task} starts "
        "halfway through its job; a closed loop needs a model of the method mvot there"
      )
    walks[index] = _Walk(problem.definition, problem.size, problem.states[0], prompt, prompt)
  if model.frames == "given":
    raise ValueError("this model knows only given pictures, and the simulator cannot draw those")
  max_parts = 1 if model.processor.method.draws_each_move else None
  while walks:
    indices = list(walks)
    contexts = [walks[index].context for index in indices]
    for number, trace in model.generate(contexts, max_parts=max_parts, **sampling):
      if _play_first_move(model, walks[indices[number]], trace):
        walk = walks.pop(indices[number])
        yield indices[number], make_trace(model.processor, walk.played, (), 0.0, walk.passes)


def _play_first_move(model: Model, walk: _Walk, trace: Trace) -> bool:
  """Plays the first move that the model added to a walk's context. Returns whether that ends it."""
  words, task = model.processor.task, walk.task
  new = [x for x in trace.episode.parts[len(walk.context.parts) :] if isinstance(x, Text)]
  moves = [move for text in new for move in words.moves_in(text.text)]
  walk.passes += trace.passes
  if not moves:
    walk.played = walk.played.then(*new[-1:])
    return True
  before, walk.state = walk.state, task.step(walk.state, moves[0])
  pixels = task.render(walk.state, model.frames)
  frame = Image(pixels, codes=model.processor.images.encode_known_frame(pixels, walk.size))
  walk.played = walk.played.then(Text(words.step_text(0, moves[0]), generated=True), frame)
  if task.call("is_goal", walk.state):
    walk.played = walk.played.then(Text(words.ending_text(0, "")))
    return True
  is_fatal = walk.state == before and task.is_fatal(before, moves[0])
  if is_fatal or len(walk.played.trace) // 2 >= words.max_steps(walk.played):
    return True
  if model.processor.method.draws_each_move:
    walk.context = walk.played
    return False
  walk.context = model.prompt(pixels)
  walk.planned_from.add(before)
  return walk.state in walk.planned_from
