"""Tasks in which the prompt lists no actions, and the trace has to find them: words and metrics."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from mvot_jax.episode import Episode, Image, Part, Text, format_answer
from mvot_jax.intervals import wilson_interval
from mvot_jax.task import Outcome, Problem, Reasoning, Task

NO_PATH = "no path"
UNFINISHED = "unfinished"  # The answer of a random walk that has not reached the goal.
RATES = ("reached", "shortest", "illegal", "no_path_found")
# The names of the search-free baselines that are reported beside a planner, by their keys.
BASELINES = {"towards_goal": "Walking towards the goal", "random_moves": "Moving at random"}
_FOUND = "the moves above"


class PlanTask(Task):
  """The prompt and trace format of a planning task, which needs no puzzle to run."""

  kind = "plan"
  lists_actions = False
  raises_doubts = True

  def read_actions(self, actions: str | Sequence[str]) -> list[str]:
    """Returns no actions, and raises if any are given, since a planner finds its own."""
    if any(str(action).strip() for action in actions):
      raise ValueError("this model finds the moves itself, so it takes no list of actions")
    return []

  def image_paths(self, image: str, actions: str) -> list[str]:
    if actions:
      raise ValueError("a planner finds the moves itself; leave out --actions")
    return [image] if image else []

  def max_steps(self, episode: Episode) -> int:
    return 2 * self.max_actions  # A plan may take a detour.

  def steps_in_a_response(self, episode: Episode) -> int:
    return self.max_steps(episode)

  def draft_text(self, step: int, actions: Sequence[str]) -> str:
    """Guesses the first action for two steps, and then the ending.

    The prompt does not reveal the moves. Any two are enough to show which parts a method asks for.
    """
    if step < 2:
      return next(iter(self.wording.actions.values()))
    return self.ending_text(step, "")

  def check_method(self, method: Reasoning) -> None:
    if method.style == "answer":
      raise ValueError("direct writes no moves; to plan in words alone, use --method=moves")

  def check_has_lists(self, flag: str) -> None:
    """Always raises, because a planning prompt lists no actions."""
    raise ValueError(f"--{flag} is for lists of set actions, and {self.name} lists none")

  def is_stuck(self, context: Callable[[], Hashable], earlier: set[Hashable]) -> bool:
    """Returns whether the context has occurred before, and adds it to `earlier`.

    Under greedy decoding the same context always leads to the same move, so a repeat is a loop.
    """
    current = context()
    is_repeated = current in earlier
    earlier.add(current)
    return is_repeated

  def prompt_text(self, actions: Sequence[str]) -> str:
    """Returns the instruction, and ignores `actions`."""
    return self.wording.instruction + self.wording.before_picture

  def step_text(self, index: int, action: str) -> str:
    """Returns the action's sentence, with no step number."""
    return self.wording.actions[action]

  def ending_text(self, steps_taken: int, answer: str) -> str:
    """Returns the ending, "the moves above" or "no path". An unfinished walk has none."""
    if answer == UNFINISHED:
      return ""
    return self.wording.ending + format_answer(NO_PATH if answer == NO_PATH else _FOUND)

  def stock_texts(self) -> list[str]:
    """Returns the base texts, every action's sentence and both endings.

    All methods and data sources then share one vocabulary, so a model can be fine-tuned on any.
    """
    endings = [self.ending_text(0, NO_PATH), self.ending_text(0, "")]
    return [*super().stock_texts(), *self.wording.actions.values(), *endings]

  def prompt(self, actions: Sequence[str], *images: Image) -> Episode:
    """Returns a prompt of the instruction and the images, and ignores `actions`."""
    return super().prompt((), *images)

  def true_episode(self, problem: Problem) -> Episode:
    true = super().true_episode(problem)
    if problem.answer == UNFINISHED:  # A random walk is broken off, and has no ending to learn.
      return true.before(-1).then(Text())
    if not problem.can_show_search:
      return true
    search = functools.partial(self._search_parts, problem)
    return dataclasses.replace(true, notes={**true.notes, "search": search})

  def parse(self, episode: Episode) -> Outcome:
    if episode.answer == NO_PATH:
      return Outcome(NO_PATH, [], "no_path")
    texts = (part.text for part in episode.trace if isinstance(part, Text))
    moves = [move for text in texts for move in self.moves_in(text)]
    if episode.answer is None:
      return Outcome(None, moves, "cut_off")
    return Outcome(as_answer(moves), moves, "planned")

  def outcome_of(self, answer: str | None) -> Outcome:
    if answer is None:
      return Outcome(None, [], "cut_off")
    if answer == NO_PATH:
      return Outcome(NO_PATH, [], "no_path")
    return Outcome(answer, answer.split(", "), "planned")

  def mean_scores(self, scores: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Returns each rate and its interval, over the problems that the rate applies to.

    For example, `reached` and `shortest` count only the problems that have a path.
    """
    return {key: x for name in RATES for key, x in rate_with_interval(scores, name).items()}

  def _search_parts(self, problem: Problem) -> list[Part]:
    """Returns the words and the frame of each thought, and then of each move."""
    frames, parts = problem.search_frames or (), list[Part]()
    for index, words in enumerate([*problem.thoughts, *self.step_texts(problem.executed)]):
      source = functools.partial(frames.__getitem__, index)
      parts += [Text(words, generated=True), Image(source, generated=True, size=problem.size)]
    return parts


def rate_with_interval(scores: Sequence[Mapping[str, float]], name: str) -> dict[str, Any]:
  """Returns a score's mean and its interval over the traces that have it, or else None for both."""
  values = [each[name] for each in scores if name in each]
  return {
    name: statistics.fmean(values) if values else None,
    f"{name}_interval": wilson_interval(sum(values), len(values)) if values else None,
  }


def as_answer(plan: Sequence[str] | None) -> str:
  """Returns a plan as a problem's answer. None is the claim that there is no path."""
  return NO_PATH if plan is None else ", ".join(plan)
