"""The paper's three ways to put a problem to a hosted model (Tables 13 and 14), in our wording."""

import dataclasses
import re
from collections.abc import Callable, Sequence

from mvot_jax.decoding.trace import Step
from mvot_jax.environments.protocol import Frame, Task, Wording
from mvot_jax.environments.tasks import read_action
from mvot_jax.hosted.client import Message, user_message

MODES = ("direct", "cot", "plugin")
_ANSWER_FORM = "its letter between <ANSWER> and </ANSWER>"
_REQUESTS = {
  "direct": f"Give only your answer, as {_ANSWER_FORM}.",
  "cot": f"Think step by step. End with your answer, as {_ANSWER_FORM}.",
  "plugin": (
    "Work through the list one action at a time. In each turn, reason briefly, and then do one of "
    "two things. Either write the next action on a line of its own, as `Action: NAME`, and stop: "
    "you will be shown a picture of the state that it leads to. Or, if the list is finished or the "
    f"last picture settles the question, give your answer, as {_ANSWER_FORM}."
  ),
}
_SPARE_TURNS = 3
_TAGGED = re.compile(r"<\s*answer\s*>(.*?)<\s*/\s*answer\s*>", re.IGNORECASE | re.DOTALL)
_LETTER = re.compile(r"\W*(?:(?:the )?answer(?: is)?\W*|option\W*)?([a-d])(?:\W*$|[.):])", re.I)
_STATED = re.compile(r"(?i:answer(?: is\W+|\W*:\W*))([A-D])\b(?! [a-z]+ [a-z])")
_ACTION = re.compile(r"\baction(?: ?\d+)?[*` ]*:[*` ]*([^\n.,(]+)", re.IGNORECASE)

Ask = Callable[[Sequence[Message]], str]
Draw = Callable[[str], Step | None]  # From the next action; None if the drawing ran on.


@dataclasses.dataclass
class Conversation:
  """`answer` is None if the model replied, but never with one."""

  replies: list[str] = dataclasses.field(default_factory=list)
  actions: list[str] = dataclasses.field(default_factory=list)  # Those that it had drawn.
  answer: str | None = None


def converse(
  mode: str, task: Task, picture: Frame, actions: Sequence[str], ask: Ask, draw: Draw | None
) -> Conversation:
  """The model gets the prompt, the first picture and, with `draw`, a model's imagined frames."""
  wording = task.WORDING
  listed = "".join(wording.actions[action] for action in actions)
  prompt = f"{wording.instruction}{task.RULES}\nActions: {listed}\n{wording.before_picture}"
  messages = [user_message(prompt, picture, wording.first_caption + _REQUESTS[mode])]
  found = Conversation()
  for _ in range(len(actions) + _SPARE_TURNS):
    found.replies.append(reply := ask(messages))
    action = _next_action(reply, wording) if draw else None
    if action is None or not draw:
      found.answer = parse_answer(reply)
      break
    if (step := draw(action)) is None:
      break
    found.actions.append(action)
    seen = user_message(f"After action {len(found.actions)}:", step.image, f"{step.caption} Go on.")
    messages += [{"role": "assistant", "content": reply}, seen]
  return found


def parse_answer(reply: str) -> str | None:
  """The last tagged letter; else the last `The answer is X`; else a reply that is just a letter."""
  tagged = [match[1] for text in _TAGGED.findall(reply) if (match := _LETTER.match(text))]
  letters = tagged or _STATED.findall(reply) or re.findall(r"\A\W*([A-D])\W*\Z", reply)
  return letters[-1].upper() if letters else None


def _next_action(reply: str, wording: Wording) -> str | None:
  """The first one named, if the model has not answered: it was to stop there."""
  if parse_answer(reply) is not None or not (match := _ACTION.search(reply)):
    return None
  try:
    return read_action(re.sub(r"(?i)^\W*move\b", "", match[1]), wording.actions)
  except ValueError:
    return None
