"""The paper's three ways to put a problem to a hosted model (Tables 13 and 14), in our wording."""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence

from mvot_jax.environments import answers
from mvot_jax.environments.plan_task import NO_PATH, as_answer
from mvot_jax.environments.typed_actions import read_actions
from mvot_jax.episode import Frame
from mvot_jax.experiments.hosted.client import Message, user_message
from mvot_jax.experiments.hosted.parsing import final_text, passages, plain
from mvot_jax.experiments.hosted.replies import Reply, RequestFailed
from mvot_jax.sampling.trace import Step
from mvot_jax.task import Task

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
_ENDING = 2000  # Characters of a reply in which to look for its conclusion.
_ONE_LETTER = r"([A-D])\b(?!\W*(?:or|and|,|/)\W*[A-D]\b)"
_LETTER = re.compile(
  r"\W*(?i:boxed\W+)?(?i:(?:the |final )*(?:answer|option|letter)(?: is)?\W*(?:boxed\W+)?)?"
  + _ONE_LETTER
)
_STATED_LETTER = re.compile(rf"\W*(?i:option |letter |choice )?\(?{_ONE_LETTER}")
_LONE_LETTER = re.compile(r"\W*([A-Da-d])\W*")
_ALONE = re.compile(r"\A\W*(?i:answer |option )?([A-D])\W*\Z")
_CONCLUDED = re.compile(
  r"(?i:(?:[.!:]\s+|^)(?:(?:so|thus|therefore|hence),? )?"
  r"(?:(?:it|that)(?: is|['\u2019]s| must be) |I (?:choose|pick) )|\n\n)"
  r"(?i:option )?\(?([A-D])\)?(?:,? (?:since|because) [^\n.]*)?[.!]?\s*\Z",
  re.MULTILINE,
)
_CHOSEN = re.compile(rf"(?i:(?:correct|right) (?:option|choice|letter) is\W+){_ONE_LETTER}")
_LABEL = re.compile(r"^\(?([A-D])[.):] ", re.MULTILINE)
_ACTION = re.compile(
  r"(?=(^[^\w\n]*)?\baction(?: ?\d+)?[*` ]*:\W*(.{0,200}))", re.IGNORECASE | re.MULTILINE
)

Ask = Callable[[Sequence[Message]], Reply]
Draw = Callable[[str], Step | None]  # From the next action; None if the drawing ran on.


@dataclasses.dataclass
class Conversation:
  """`answer` is None if the model replied, but never with one."""

  replies: list[Reply] = dataclasses.field(default_factory=list)
  actions: list[str] = dataclasses.field(default_factory=list)  # Those that it had drawn.
  answer: str | None = None

  @property
  def fault(self) -> str | None:
    """A reply that was cut off or refused ends the conversation."""
    return self.replies[-1].fault if self.replies else None


def converse(
  mode: str,
  task: Task,
  picture: Frame,
  actions: Sequence[str],
  ask: Ask,
  draw: Draw | None,
  mission: str = "",
) -> Conversation:
  """The model gets the prompt, the first picture and, with `draw`, a model's imagined frames."""
  wording = task.wording.with_mission(mission)
  listed = "".join(wording.actions[action] for action in actions)
  prompt = f"{wording.instruction}{task.rules}\nActions: {listed}\n{wording.before_picture}"
  opening = user_message(prompt, picture, wording.first_caption + _REQUESTS[mode])
  return take_turns(opening, task, len(actions) + _SPARE_TURNS, ask, draw, parse_answer)


def take_turns(
  opening: Message,
  task: Task,
  turns: int,
  ask: Ask,
  draw: Draw | None,
  read_answer: Callable[[str], str | None],
) -> Conversation:
  messages, found = [opening], Conversation()
  for _ in range(turns):
    found.replies.append(reply := ask(messages))
    action = parse_action(reply.finished, task.wording.actions)
    if answers.tags(final_text(reply.finished)) and read_answer(reply.finished):
      action = None
    if action is None or not draw or len(found.actions) == task.max_actions:
      found.answer = read_answer(reply.finished)
      break
    if (step := draw(action)) is None:
      raise RequestFailed("our own model failed to finish a drawing")
    found.actions.append(action)
    seen = user_message(f"After action {len(found.actions)}:", step.image, f"{step.caption} Go on.")
    messages += [{"role": "assistant", "content": reply.said}, seen]
  return found


def parse_answer(reply: str) -> str | None:
  return next(filter(None, map(_answer_in, passages(reply))), None)


def _answer_in(passage: str) -> str | None:
  """The last tagged letter; else the last boxed or stated one; else one that ends or opens it."""
  text = plain(passage).strip()
  if letter := next(filter(None, map(_letter_of, answers.marks(text))), None):
    return letter
  letters = _ALONE.findall(text) or _CHOSEN.findall(text) or _CONCLUDED.findall(text[-_ENDING:])
  if not letters and _LABEL.match(text) and len(labels := _LABEL.findall(text)) == 1:
    letters = labels  # Several would be a list of the options.
  return letters[-1] if letters else None


def parse_action(reply: str, known: Collection[str]) -> str | None:
  """The first action on a line of its own, since the model was to stop there; else the last one.

  Only a tagged answer outweighs it: reasoning often says what the answer would be.
  """
  found, reply = [], plain("\n".join(reversed(passages(reply))))
  for match in _ACTION.finditer(reply):
    words = re.sub(
      r"^(?:boxed )?(?:go |move )?", "", " ".join(re.findall(r"[a-z]+", match[2].lower()))
    )
    named = (name for name in known if re.match(name.replace(" ", " ?") + r"\b", words))
    found += [(name, match[1] is not None) for name in named]
  if any(map(_letter_of, answers.tags(reply))) or not found:
    return None
  return next((name for name, is_alone in found if is_alone), found[-1][0])


def _letter_of(mark: answers.Mark) -> str | None:
  """Only tags or a box make an answer of a letter in lower case: `the answer is a hole`."""
  is_enclosed, text = mark.kind in (answers.Kind.TAG, answers.Kind.BOX), mark.text[:_ENDING]
  match = _LONE_LETTER.fullmatch(text) if is_enclosed else None
  match = match or (_LETTER if is_enclosed else _STATED_LETTER).match(text)
  return match[1].upper() if match else None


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
_LONGEST_BARE_PLAN = 2000
_NO_PATH = re.compile(
  r"(?i)\W*(?:there(?: is|['\u2019]s) )?no[ _-](?:valid |safe )?(?:path|way|route)"
  r"(?: exists| is possible| to the \w+)?\W*"
)
_JOINING_ARROW = re.compile(r"(?<=\w)\s*(?:\u2192|-+>|\\(?:to|rightarrow)\b)\s*(?=\w)")


def converse_about_plan(
  mode: str,
  task: Task,
  picture: Frame,
  ask: Ask,
  draw: Draw | None = None,
  search: Frame | None = None,
) -> Conversation:
  """In plugin mode it gets the last frame of a `search`, or else has each action drawn."""
  known = task.wording.actions
  prompt = f"{task.wording.instruction}{task.rules}\nThe actions are: {', '.join(known)}.\n"
  rest = [_PLAN_REQUESTS[mode]] if search is None else [_SEARCH, search, _PLAN_REQUESTS["cot"]]
  opening = user_message(prompt, picture, *rest)
  turns = task.max_actions + 1
  return take_turns(opening, task, turns, ask, draw, lambda x: parse_plan(x, known))


def parse_plan(reply: str, known: Collection[str]) -> str | None:
  """The last tagged plan; else the last boxed or stated one; else a reply that is only a plan."""
  for passage in map(plain, passages(reply)):
    if marks := answers.marks(passage, "answer|plan"):
      # What a reply calls its plan on the way does not outweigh a box.
      enclosed = [x for x in marks if x.kind in (answers.Kind.TAG, answers.Kind.BOX)]
      found = (enclosed or marks)[0].text
    elif 0 < len(passage) <= _LONGEST_BARE_PLAN:
      found = passage
    else:
      continue
    if _NO_PATH.fullmatch(found):
      return NO_PATH
    try:
      return as_answer(read_actions(_JOINING_ARROW.sub(", ", found.strip()), known)) or None
    except ValueError:
      continue
  return None
