"""The paper's three ways to put a problem to a hosted model (Tables 13 and 14), in our wording."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from mvot_jax.environments import answers
from mvot_jax.environments.plan_task import NO_PATH
from mvot_jax.episode import Frame
from mvot_jax.experiments.hosted import parsing
from mvot_jax.experiments.hosted.client import Message, user_message
from mvot_jax.experiments.hosted.replies import Reply, RequestFailed
from mvot_jax.sampling.trace import Step
from mvot_jax.task import Problem, Task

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
_FORM = (
  "the whole list of actions, with commas, between <ANSWER> and </ANSWER>; "
  f"or <ANSWER>{NO_PATH}</ANSWER>"
)
_PLAN_REQUESTS = {
  "direct": f"Give only your answer: {_FORM}.",
  "cot": f"Think step by step. End with your answer: {_FORM}.",
  "plugin": (
    "Find the way one action at a time. In each turn, reason briefly, and then do one of two "
    "things. Either write the next action on a line of its own, as `Action: NAME`, and stop: you "
    f"will be shown a picture of the state that it leads to. Or give your answer: {_FORM}."
  ),
}
_SEARCH = (
  "Another model has drawn a search that spread from the goal. An arrow shows the move to make in "
  "its cell. Where cells have two marks, the blue one is for fetching and the green one for "
  "carrying, and a square means to pick up or to drop. If the search ended with no mark for the "
  "start, it found no way."
)
_SPARE_TURNS = 3

Ask = Callable[[Sequence[Message]], Reply]
# Draws the frame that an action leads to, or returns None if the model did not finish the frame.
Draw = Callable[[str], Step | None]


@dataclasses.dataclass
class Conversation:
  """A model's replies about one problem, the actions that it had drawn, and its answer, if any."""

  replies: list[Reply] = dataclasses.field(default_factory=list)
  actions: list[str] = dataclasses.field(default_factory=list)
  answer: str | None = None

  @property
  def fault(self) -> str | None:
    """The last reply's fault, "cut_off" or "refused", or None. A fault ends the dialogue."""
    return self.replies[-1].fault if self.replies else None


Converse = Callable[[str, Task, Problem, Ask, Draw | None], Conversation]


def ask_for_letter(
  mode: str, task: Task, problem: Problem, ask: Ask, draw: Draw | None
) -> Conversation:
  """Asks where a problem's listed actions lead. With `draw`, the model may see each one drawn."""
  wording = task.wording.with_mission(problem.mission)
  listed = "".join(wording.actions[action] for action in problem.actions)
  prompt = f"{wording.instruction}{task.rules}\nActions: {listed}\n{wording.before_picture}"
  opening = user_message(prompt, problem.frames[0], wording.first_caption + _REQUESTS[mode])
  turns = len(problem.actions) + _SPARE_TURNS
  return _take_turns(opening, task, turns, ask, draw, parsing.parse_answer)


def ask_for_plan(
  mode: str, task: Task, problem: Problem, ask: Ask, draw: Draw | None, search: Frame | None = None
) -> Conversation:
  """Asks for a plan. The model may see each action drawn, or the last frame of a `search`."""
  known = task.wording.actions
  prompt = f"{task.wording.instruction}{task.rules}\nThe actions are: {', '.join(known)}.\n"
  rest = [_PLAN_REQUESTS[mode]] if search is None else [_SEARCH, search, _PLAN_REQUESTS["cot"]]
  opening = user_message(prompt, problem.frames[0], *rest)
  parse_plan = functools.partial(parsing.parse_plan, known=known)
  return _take_turns(opening, task, task.max_actions + 1, ask, draw, parse_plan)


def _take_turns(
  opening: Message,
  task: Task,
  max_turns: int,
  ask: Ask,
  draw: Draw | None,
  parse_answer: Callable[[str], str | None],
) -> Conversation:
  """Shows the model a frame for each action that it names, until it answers or names none."""
  messages = [opening]
  conversation = Conversation()
  for _ in range(max_turns):
    reply = ask(messages)
    conversation.replies.append(reply)
    answer = parse_answer(reply.scored_text)
    action = parsing.parse_action(reply.scored_text, task.wording.actions)
    is_final = answer and answers.find_tags(parsing.final_text(reply.scored_text))
    if is_final or action is None or not draw or len(conversation.actions) == task.max_actions:
      conversation.answer = answer
      break
    if (step := draw(action)) is None:
      raise RequestFailed("our own model failed to finish a drawing")
    conversation.actions.append(action)
    heading = f"After action {len(conversation.actions)}:"
    messages.append({"role": "assistant", "content": reply.visible_text})
    messages.append(user_message(heading, step.image, f"{step.caption} Go on."))
  return conversation
