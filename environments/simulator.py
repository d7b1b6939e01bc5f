"""Tasks in which the prompt lists the actions, and the trace follows them to an answer."""

import abc
import collections
import copy
import itertools
import re
import statistics
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.environments import grid, typed_actions
from mvot_jax.environments.game import PATIENCE, Game, GameTask, Variety, with_space
from mvot_jax.episode import Episode, Size, format_answer
from mvot_jax.io import fields, files
from mvot_jax.splits import problem_key
from mvot_jax.task import (
  MAX_ACTIONS,
  GridImage,
  Problem,
  Reasoning,
  Task,
  checked_answer,
  ends_and_middles,
)

_LISTED_ANSWERS = 6


class Simulator(Game):
  """A task of your own, as functions of a state. A problem asks where a list of actions leads."""

  @abc.abstractmethod
  def sample(self, rng: np.random.Generator, size: Any) -> tuple[Any, Sequence[str]]:
    """Samples a first state and a list of actions. All randomness must come from `rng`."""

  @abc.abstractmethod
  def step(self, state: Any, action: str) -> Any:
    """Returns the next state. It gets a copy, which it may change."""

  @abc.abstractmethod
  def answer(self, state: Any) -> str:
    """Returns the answer for a last state."""

  def is_over(self, state: Any) -> bool:
    """Returns whether the remaining actions are left unexecuted."""
    return False

  def caption(self, state: Any) -> str:
    """Returns words for what the image cannot show. They must be empty for a first state."""
    return ""


class ListTask(Task):
  """The prompt and trace format of a task whose prompt lists its actions. It needs no simulator.

  Attributes:
    early_answers: The answers that an episode can have if it ends before its list does. None
      means any.
  """

  kind = "list"
  early_answers: Collection[str] | None = None

  def read_actions(self, actions: str | Sequence[str]) -> list[str]:
    if isinstance(actions, str):
      names = typed_actions.read_actions(actions, self.wording.actions)
    else:
      names = [typed_actions.read_action(action, self.wording.actions) for action in actions]
    self._check_length(names)
    return names

  def max_steps(self, episode: Episode) -> int:
    return len(episode.actions) if self.wording.actions else self.max_actions

  def draft_text(self, step: int, actions: Sequence[str]) -> str:
    """Guesses that a step repeats its listed action, and that the ending answers A."""
    if step < len(actions):
      return self.step_text(step, actions[step])
    return self.ending_text(step, "A")

  def check_method(self, method: Reasoning) -> None:
    super().check_method(method)
    if method.style == "moves":
      raise ValueError(
        f"{self.name} gives its moves in the prompt, so the method moves would only copy them; "
        "choose a planning task, such as maze-plan, or a baseline that draws nothing: direct or cot"
      )

  def true_episode(self, problem: Problem) -> Episode:
    self._check_length(problem.actions)
    return super().true_episode(problem)

  def find_departure(
    self, actions: Sequence[str], steps: Sequence[str], ending: str, answer: str | None, skips: bool
  ) -> str | None:
    sentences = {name: text.strip() for name, text in self.wording.actions.items()}
    is_only_an_answer = not steps and ending.strip() == format_answer(answer)
    if not sentences or not all(sentences.values()) or is_only_an_answer:
      return None
    find = re.compile("|".join(map(re.escape, sorted(sentences.values(), key=len)[::-1]))).findall
    if skips:
      listed = (sentences[action] for action in actions)
      # `listed` is an iterator, so each `in` resumes after the previous match and checks the order
      # too.
      if all(sentence in listed for sentence in find(" ".join([*steps, ending]))):
        return None
    written = [text for step in steps for text in find(step) or [step]] + find(ending)
    for number, (own, action) in enumerate(zip(written, actions, strict=False), 1):
      if own != sentences[action]:
        return f"step {number} says {own!r}, but the list says {sentences[action]!r}"
    may_be_short = answer is None or self.early_answers is None or answer in self.early_answers
    if len(written) > len(actions) or (len(written) < len(actions) and not may_be_short):
      return f"the trace has {len(written)} steps, but the list has {len(actions)}"
    return None

  def _check_length(self, actions: Sequence[str]) -> None:
    if not 1 <= len(actions) <= self.max_actions:
      raise ValueError(
        f"the list has {len(actions)} actions; this model supports 1 to {self.max_actions}"
      )


class SimulatorTask(GameTask, ListTask):
  """The task of a `Simulator`.

  Attributes:
    is_pure: Whether the simulator's `step` leaves its argument unchanged, and so needs no copy.
    is_random: Whether the same actions from the same state may end in two ways.
    has_few_answers: Whether a duplicate problem is replaced by one with the same answer.
  """

  is_pure = False
  is_random = False
  has_few_answers = False

  def sample(self, rng: np.random.Generator, size: Size, variety: Variety) -> tuple[Any, list[str]]:
    """Samples a first state and a list of actions. A user's simulator ignores `variety`."""
    return self._checked_sample(self.game, rng, size)

  def step(self, state: Any, action: str) -> Any:
    """Returns the next state, or raises ValueError if the rules forbid the action."""
    after = self.call("step", state if self.is_pure else copy.deepcopy(state), action)
    if after is None:
      raise ValueError(f"{self.name}.step must return the next state")
    return after

  def is_over(self, state: Any) -> bool:
    """Returns whether the remaining actions are left unexecuted."""
    return self.call("is_over", state)

  def answer(self, state: Any) -> str:
    """Returns the answer for a last state, or raises ValueError if none describes it."""
    return checked_answer(self.call("answer", state))

  def caption(self, state: Any) -> str:
    """Returns the words that follow a state's frame."""
    return with_space(self.call_for_text("caption", state))

  def first_state(self, problem: Problem) -> Any:
    """Returns the state that a problem starts in."""
    return self.read_layout(self.stored_layout(problem))[0]

  def simulate(
    self, state: Any, actions: Sequence[str], id: str = "", size: Size | None = None
  ) -> Problem:
    """Runs `actions` until they or the episode end, and returns the resulting problem.

    `size` may be omitted for a built-in state, which has its own.
    """
    if len(actions) > MAX_ACTIONS:
      raise ValueError(f"{len(actions)} actions are more than the limit of {MAX_ACTIONS}")
    size, states = size or state.size, [state]
    for action in actions:
      if self.is_over(states[-1]):
        break
      states.append(self.step(states[-1], action))
    # The key omits unexecuted actions, or a test trace could leak into training with a different
    # tail. If moves are random the key keeps all actions, or the same prompt could fall into two
    # splits.
    known = actions if self.is_random else actions[: len(states) - 1]
    return Problem(
      id=id,
      key=problem_key(self.identity(state, size), known),
      actions=tuple(actions),
      answer=self.answer(states[-1]),
      captions=tuple(map(self.caption, states)),
      **self.problem_fields(states, size),
    )

  def from_record(self, record: Mapping[str, Any]) -> Problem:
    listed = fields.get(record, "actions", list)
    actions = [typed_actions.read_action(each, self.wording.actions) for each in listed]
    layout = fields.get(record, "layout", dict)
    with files.record_errors_at("layout"):
      state, size = self.read_layout(layout)
    problem = self.simulate(state, actions, str(fields.get(record, "id")), size)
    stated = str(fields.get(record, "answer")).strip()
    if problem.answer.casefold() not in (stated.casefold(), str(files.whole_number(stated))):
      raise ValueError(f"the answer is {record['answer']!r}, but the actions give {problem.answer}")
    return problem

  def for_split(self, split: str) -> "SimulatorTask":
    """Checks the simulator, and returns the task that generates a split: by default, this one."""
    self.check()
    return self

  def generate_problem(self, rng: np.random.Generator, size: Size, variety: Variety) -> Problem:
    return self.simulate(*self.sample(rng, size, variety), size=size)

  def generate_for_training(
    self, rng: np.random.Generator, size: Size, variety: Variety, held_out: Collection[str]
  ) -> Problem:
    task = self.for_split("train")
    for _ in range(PATIENCE):
      problem = task.generate_problem(rng, size, variety)
      if problem.split == "train" and problem.key not in held_out:
        return problem
    raise ValueError(f"{self.name} has too few different problems of size {size} to train on")

  def generate_distinct(
    self, rng: np.random.Generator, split: str, weights: Mapping[Size, float], variety: Variety
  ) -> Iterator[Problem]:
    task, keys, weights = self.for_split(split), set[str](), dict(weights)
    while weights:
      size, wanted = grid.pick_weighted(rng, weights), None
      for _ in range(PATIENCE):
        problem = task.generate_problem(rng, size, variety)
        # Problems with some answers are duplicates more often, so a retry keeps the first try's
        # answer to preserve the mix.
        if wanted is None or not self.has_few_answers:
          wanted = problem.answer
        if problem.answer == wanted and problem.key not in keys and problem.split == split:
          keys.add(problem.key)
          yield problem
          break
      else:
        del weights[size]

  def restart(self, problem: Problem, rng: np.random.Generator) -> Problem | None:
    """Returns a problem that starts near this problem's end, with a random suffix of its actions.

    Generated lists follow a plan, so training would otherwise seldom apply early actions to late
    states. Returns None if the rules forbid an action, or if no answer fits.
    """
    states = itertools.accumulate(problem.executed, self.step, initial=self.first_state(problem))
    starts = [x for x in states if not self.is_over(x) and self.caption(x) == problem.captions[0]]
    actions = problem.actions[rng.integers(len(problem.actions)) :]
    try:
      return self.simulate(grid.pick(rng, starts[-2:]), actions, size=problem.size)
    except ValueError:
      return None

  def common_tile_examples(
    self, sampled: Sequence[Problem], stored: Sequence[Problem], validation: Sequence[Problem]
  ) -> Iterator[GridImage]:
    if self.is_built_in:
      return ends_and_middles(sampled)
    return super().common_tile_examples(sampled, stored, validation)

  def describe_problems(self, problems: Sequence[Problem]) -> str:
    listed = statistics.mean(len(problem.actions) for problem in problems)
    executed = statistics.mean(len(problem.executed) for problem in problems)
    counts = collections.Counter(problem.answer for problem in problems)
    commonest = sorted(counts.most_common(_LISTED_ANSWERS))
    answers = ", ".join(f"{answer} {count}" for answer, count in commonest)
    if len(counts) > len(commonest):
      answers += f" and {len(counts) - len(commonest)} others"
    return (
      f"{len(problems)} problems, {listed:.2f} actions listed and {executed:.2f} executed, "
      f"answers {answers}"
    )

  def _checked_sample(
    self, simulator: Simulator, rng: np.random.Generator, size: Size
  ) -> tuple[Any, list[str]]:
    """Calls a simulator's `sample`, and checks what it returns."""
    drawn = self.guard("sample", simulator.sample, rng, size)
    if not (isinstance(drawn, Sequence) and len(drawn) == 2 and isinstance(drawn[1], Iterable)):
      raise ValueError(f"{self.name}.sample must return a state and its actions; got {drawn!r:.60}")
    state, actions = drawn[0], list(map(str, drawn[1]))
    most = self.game.max_actions
    if not 1 <= len(actions) <= most or set(actions) - set(self.wording.actions):
      raise ValueError(f"{self.name}.sample must list 1 to {most} of its actions; got {actions}")
    if self.call("caption", state):
      raise ValueError(f"{self.name}.caption must be empty for a first state, which is a picture")
    return state, actions
