"""The text of prompts and traces."""

import dataclasses
import re
from collections.abc import Sequence

from mvot_jax.environments.protocol import Wording

_ANSWER = re.compile(r"The answer is (.+?)\.(?:\s|$)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Script:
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

  def check_length(self, actions: Sequence[str]) -> None:
    if not 1 <= len(actions) <= self.max_actions:
      raise ValueError(
        f"the list has {len(actions)} actions; this model supports 1 to {self.max_actions}"
      )

  def prompt(self, actions: Sequence[str]) -> str:
    """The text before the first frame."""
    self.check_length(actions)
    listed = "".join(self.steps(actions))
    return f"{self.wording.instruction}{listed}{self._number(len(actions))}First picture:\n"

  def steps(self, actions: Sequence[str]) -> list[str]:
    return [self._number(k) + self.wording.actions[action] for k, action in enumerate(actions)]

  def ending(self, steps_taken: int, answer: str) -> str:
    return f"{self._number(steps_taken)}{self.wording.ending}The answer is {answer}."

  def _number(self, index: int) -> str:
    return f"{index + 1}. " if self.numbered else ""


def read_answer(words: str) -> str | None:
  match = _ANSWER.search(words)
  return match[1] if match else None
