"""Searches over imagined frames. The model draws every state, and says when the goal is reached."""

import dataclasses
import heapq
import itertools
import math
import numbers
from collections.abc import Callable, Hashable, Sequence

from mvot_jax.api import Model
from mvot_jax.environments.plan_task import NO_PATH
from mvot_jax.episode import Episode
from mvot_jax.sampling import checks
from mvot_jax.sampling.node import Node
from mvot_jax.sampling.trace import Trace
from mvot_jax.sequences.prompts import ImageLike, has_open_list

Score = Callable[[Node], float]

MOST_FRAMES = 10**6
_BATCH = 8
_NEARLY_AS_GOOD = math.log(2)  # Costs or probabilities within a factor of two count as alike.


def search(
  model: Model,
  picture: ImageLike | Episode,
  budget: int = 2000,
  *,
  score: Score | None = None,
  goal: str = "",
) -> Trace:
  """Searches best-first for a plan, by Levin tree search (Orseau et al., 2018).

  The next step to be drawn is the one with the least depth over probability. A move to a frame
  that was drawn before is not followed, unless its path is far likelier. A model that follows
  lists has no say in the moves, so for it the search is breadth-first.

  If the budget runs out, the trace has no answer. A plan that is found is replayed afterwards, as
  `solve` does, and has `doubts` if it works only in imagination.

  Args:
    model: Any model that draws.
    picture: An image, or a prompt from `Model.prompt`.
    budget: The most frames to draw, up to a million.
    score: Your own function of a node. The steps from the node with the highest score come first.
    goal: For a model that follows lists, the answer with which it ends a trace at a goal.
      FrozenLake's is known.
  """
  prompt, ends_search = _pose(model, picture, budget, goal)
  with model.session(rows=_BATCH) as session:
    new = [root := session.root(prompt)]
    seen, tree, frontier, order = {root.key: 0.0}, list[Node](), list[tuple](), itertools.count()
    while len(tree) < budget:
      for node, options in zip(new, session.options(new), strict=True):
        rank = -_checked_score(score, node) if score and options else 0.0
        for action, log_probability in options.items():
          cost = math.log(node.depth + 1) - node.log_probability - log_probability
          heapq.heappush(frontier, (rank, cost, next(order), node, action))
      if not frontier:
        break
      *_, parents, actions = zip(*_pop_batch(frontier, budget - len(tree)), strict=True)
      tree += (children := session.step(parents, actions))
      if found := next(filter(ends_search, children), None):
        return _result(model, found, tree)
      new = _unseen(children, seen)
  return _result(model, root, tree)


def beam_search(
  model: Model,
  picture: ImageLike | Episode,
  budget: int = 2000,
  *,
  width: int = 16,
  score: Score | None = None,
  goal: str = "",
) -> Trace:
  """Searches for a plan one depth at a time, and keeps the `width` best new frames of each.

  The best are the likeliest, or those with the highest `score`. It ends once a finished plan is
  about as likely as any frame that is left. The rest is as for `search`.
  """
  if not isinstance(width, numbers.Integral) or width < 1:
    raise ValueError(f"width must be a whole number from 1 on; got {width!r:.40}")
  prompt, ends_search = _pose(model, picture, budget, goal)
  with model.session(rows=_BATCH) as session:
    beam = [root := session.root(prompt)]
    seen, tree, finished = {root.key: 0.0}, list[Node](), list[Node]()
    while beam and len(tree) < budget:
      rated = zip(beam, session.options(beam), strict=True)
      steps = [(node.log_probability + p, node, x) for node, ps in rated for x, p in ps.items()]
      steps = sorted(steps, key=lambda step: -step[0])[: budget - len(tree)]
      tree += (children := session.step([x[1] for x in steps], [x[2] for x in steps]))
      children.sort(key=lambda node: -node.log_probability)
      finished += filter(ends_search, children)
      beam = _unseen(children, seen)
      if score:
        beam.sort(key=lambda node: -_checked_score(score, node))
      del beam[width:]
      # A very unlikely move may lead to a frame that the model takes for a goal.
      to_beat = max((node.log_probability for node in beam), default=0) - _NEARLY_AS_GOOD
      if any(node.log_probability >= to_beat for node in finished):
        break
  return _result(model, max(finished, key=lambda x: x.log_probability, default=root), tree)


def goal_test(model: Model, prompt: Episode, goal: str = "") -> Callable[[Node], bool]:
  """Returns a test of whether the model says, at a node below this prompt, that it is done."""
  task = model.processor.task
  if not has_open_list(prompt):
    if goal:
      raise ValueError("goal is for a model that follows lists; a planner says when it is done")
    return lambda node: node.answer not in (None, NO_PATH)
  answer = goal or task.goal_answer
  return lambda node: bool(answer) and node.answer == answer


def _pose(
  model: Model, picture: ImageLike | Episode, budget: int, goal: str
) -> tuple[Episode, Callable[[Node], bool]]:
  """Returns a search's prompt, and the test of whether a node ends the search."""
  if not isinstance(budget, numbers.Integral) or not 1 <= budget <= MOST_FRAMES:
    raise ValueError(f"budget must be a whole number from 1 to {MOST_FRAMES:,}; got {budget!r:.40}")
  task = model.processor.task
  if task.lists_actions and not task.wording.actions and model.task:
    raise ValueError(f"a search tries each action in turn, and {task.name} has no set of them")
  prompt = picture if isinstance(picture, Episode) else model.prompt(picture)
  if task.lists_actions and not has_open_list(prompt):
    raise ValueError("a search finds the moves itself, so its prompt must list none")
  if task.lists_actions and not (goal or task.goal_answer):
    raise ValueError(
      f"{task.name} has no goal that ends a trace; if one of its answers does, give it as "
      "--goal or goal="
    )
  is_goal = goal_test(model, prompt, goal)

  def ends_search(node: Node) -> bool:
    # Before any move, "no path" is the model's answer. Later it only closes a branch.
    return is_goal(node) or (node.answer == NO_PATH and not any(x.action for x in node.path))

  return prompt, ends_search


def _pop_batch(frontier: list[tuple], most: int) -> list[tuple]:
  """Removes and returns the best step of a heap, with those that are nearly as good."""
  batch = [heapq.heappop(frontier)]
  rank, cost, *_ = batch[0]
  while frontier and len(batch) < min(most, _BATCH):
    if frontier[0][:2] > (rank, cost + _NEARLY_AS_GOOD):
      break
    batch.append(heapq.heappop(frontier))
  return batch


def _unseen(nodes: Sequence[Node], seen: dict[Hashable, float]) -> list[Node]:
  """Returns the nodes to follow, and keeps in `seen` the log probability of each state's best.

  A thought's frame need not be a state, so only the frames of moves are merged.
  """
  new = []
  for node in (node for node in nodes if not node.is_terminal):
    if not node.action:
      new.append(node)
    elif node.log_probability > seen.get(key := node.key, -math.inf) + _NEARLY_AS_GOOD:
      seen[key] = node.log_probability
      new.append(node)
  return new


def _checked_score(score: Score, node: Node) -> float:
  value = score(node)
  try:
    if not math.isnan(value):
      return float(value)
  except TypeError:
    pass
  raise ValueError(f"score must return a number; got {value!r:.60}")


def _result(model: Model, node: Node, tree: Sequence[Node]) -> Trace:
  """Returns the trace that leads to a node. Only now is its plan held against the rules."""
  trace = dataclasses.replace(node.trace(), nodes=len(tree), tree=tuple(tree))
  if trace.answer is None:
    return dataclasses.replace(trace, plan=[], status="cut_off")
  trace = checks.check_against_image(trace, model.processor, model.frames)
  if has_open_list(node.episode):
    return dataclasses.replace(trace, plan=list(node.episode.actions), status="planned")
  return trace
