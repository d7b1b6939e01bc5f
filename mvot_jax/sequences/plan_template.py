"""A planning problem as an episode. Its prompt lists no actions: the trace has to find them."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence

from mvot_jax.environments.planning.room import PICK_UP
from mvot_jax.environments.planning.task import NO_PATH, UNFINISHED, as_answer
from mvot_jax.environments.protocol import Problem
from mvot_jax.episode import Episode, Image, Part, Text, sides, verdict
from mvot_jax.sequences.template import Plan, Template

SPREAD = "Spread. "  # The words before each ring of a search.
PLANNED, CUT_OFF = "planned", "cut_off"
_FOUND = "the moves above"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanTemplate(Template):
  """`max_actions` is the longest plan, unless the picture has room for a longer one."""

  plans = True

  def check_length(self, actions: Sequence[str]) -> None:
    if actions:
      raise ValueError("this model finds the moves itself, so it takes no list of actions")

  def most_steps(self, episode: Episode) -> int:
    first = episode.prompt[-1]
    size = (first.size or 0) if isinstance(first, Image) else 0
    # A shortest way passes each cell at most once, and once more with the printer in hand.
    passes = 2 if PICK_UP in self.wording.actions else 1
    return max(self.max_actions, passes * math.prod(sides(size)))

  def start(self, actions: Sequence[str], *pictures: Image) -> Episode:
    return super().start((), *pictures)

  def step(self, index: int, action: str) -> str:
    return self.wording.actions[action]

  def prompt(self, actions: Sequence[str]) -> str:
    return self.wording.instruction + self.wording.before_picture

  def ending(self, steps_taken: int, answer: str) -> str:
    if answer == UNFINISHED:
      return ""
    return self.wording.ending + verdict(NO_PATH if answer == NO_PATH else _FOUND)

  def guess(self, step: int, actions: Sequence[str]) -> str:
    """Nothing tells the moves. Two of any kind are enough to show what a method asks for."""
    return self.step(0, next(iter(self.wording.actions))) if step < 2 else self.ending(step, "")

  def true_episode(self, problem: Problem) -> Episode:
    true = super().true_episode(problem)
    if problem.answer == UNFINISHED:  # A random walk is broken off, and has no ending to learn.
      return true.before(-1).then(Text())
    if problem.search_frames is None:
      return true
    search = functools.partial(self._search, problem)
    return dataclasses.replace(true, notes={**true.notes, "search": search})

  def plan_of(self, episode: Episode) -> Plan:
    names = {sentence.strip(): name for name, sentence in self.wording.actions.items()}
    find = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True)))).findall
    texts = (part.text for part in episode.trace if isinstance(part, Text))
    moves = [names[sentence] for text in texts for sentence in find(text)]
    if episode.answer == NO_PATH:
      return Plan([], "no_path", NO_PATH)
    if episode.answer is None:
      return Plan(moves, CUT_OFF, None)
    return Plan(moves, PLANNED, as_answer(moves))

  def _search(self, problem: Problem) -> list[Part]:
    frames, moves, parts = problem.search_frames or (), self.steps(problem.executed), list[Part]()
    for index, words in enumerate([SPREAD] * (len(frames) - len(moves)) + moves):
      source = functools.partial(frames.__getitem__, index)
      parts += [Text(words, generated=True), Image(source, generated=True, size=problem.size)]
    return parts
