"""The text of prompts and traces."""

import dataclasses
import re
from collections.abc import Sequence

from etils import epath

from mvot_jax.environments import files
from mvot_jax.environments.protocol import Cell, Problem, Wording
from mvot_jax.environments.tasks import read_action
from mvot_jax.sequences.methods import Method

_ANSWER = re.compile(r"The answer is (.+?)\.(?:\s|$)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Template:
  """Turns actions and an answer into text.

  Attributes:
    wording: The task's sentences.
    max_actions: The longest action list that a prompt may hold.
    numbered: Number the steps, and the end of the list, in the prompt and in the trace. A small
      model learns much sooner to find its place by number than by counting.
  """

  wording: Wording
  max_actions: int
  numbered: bool

  @property
  def is_open(self) -> bool:
    """Whether any sentence may be an action."""
    return not self.wording.actions

  def check_length(self, actions: Sequence[str]) -> None:
    if not 1 <= len(actions) <= self.max_actions:
      raise ValueError(
        f"the list has {len(actions)} actions; this model supports 1 to {self.max_actions}"
      )

  def prompt(self, actions: Sequence[str]) -> str:
    """The text before the first frame."""
    self.check_length(actions)
    listed = "".join(self.steps(actions))
    end = self._number(len(actions)) + self.wording.before_picture
    return self.wording.instruction + listed + end

  def steps(self, actions: Sequence[str]) -> list[str]:
    return [self.step(index, action) for index, action in enumerate(actions)]

  def step(self, index: int, action: str) -> str:
    return self._number(index) + (f"{action} " if self.is_open else self.wording.actions[action])

  def ending(self, steps_taken: int, answer: str) -> str:
    return self._number(steps_taken) + self.wording.ending + verdict(answer)

  def response(self, method: Method, problem: Problem) -> str:
    """All that a method with no frames writes."""
    if method.name == "direct":
      return verdict(problem.answer)
    if problem.focus is None:
      raise ValueError(f"{method.name} needs the agent's cell at each step, which this task lacks")
    first, *later = (position(focus.agent) for focus in problem.focus)
    steps = zip(self.steps(problem.executed), later, problem.captions[1:], strict=True)
    opening = f"{problem.description} " if method.gives_layout else first
    ending = self.ending(len(problem.executed), problem.answer)
    return opening + "".join(map("".join, steps)) + ending

  def _number(self, index: int) -> str:
    return f"{index + 1}. " if self.numbered else ""


def verdict(answer: str) -> str:
  return f"The answer is {answer}."


def alone(sentence: str) -> str:
  """A streamed sentence. The space makes a name the same token at its start as within it."""
  return f" {sentence.strip()}" if sentence else ""


def position(cell: Cell) -> str:
  return f"The agent is at {list(cell)}. "


def read_wording(path: epath.Path, defaults: Wording) -> Wording:
  """Replaces the fields that a JSON file names."""
  record, fields = files.read_json(path), [field.name for field in dataclasses.fields(Wording)]
  with files.located(path):
    if unknown := set(record.keys()) - set(fields):
      raise ValueError(f"unknown field {min(unknown)!r}; choose from {', '.join(fields)}")
    given = record.pop("actions", {})
    if not all(isinstance(text, str) for text in [*record.values(), *given.values()]):
      raise ValueError("every wording must be a string")
    actions = {read_action(name, defaults.actions): text for name, text in given.items()}
    return dataclasses.replace(defaults, **record, actions={**defaults.actions, **actions})


def read_answer(words: str) -> str | None:
  match = _ANSWER.search(words)
  return match[1] if match else None
