"""Asking a hosted model for a plan: from the picture alone, or with a planner's frames."""

import re
from collections.abc import Collection

from mvot_jax.environments import answers
from mvot_jax.environments.plan_task import NO_PATH, as_answer
from mvot_jax.environments.typed_actions import read_actions
from mvot_jax.episode import Frame
from mvot_jax.experiments.hosted import modes
from mvot_jax.experiments.hosted.client import user_message
from mvot_jax.experiments.hosted.markup import plain
from mvot_jax.experiments.hosted.reasoning import passages
from mvot_jax.task import Task

_FORM = (
  "the whole list of actions, with commas, between <ANSWER> and </ANSWER>; "
  f"or <ANSWER>{NO_PATH}</ANSWER>"
)
_REQUESTS = {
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


def converse(
  mode: str,
  task: Task,
  picture: Frame,
  ask: modes.Ask,
  draw: modes.Draw | None = None,
  search: Frame | None = None,
) -> modes.Conversation:
  """In plugin mode it gets the last frame of a `search`, or else has each action drawn."""
  known = task.wording.actions
  prompt = f"{task.wording.instruction}{task.rules}\nThe actions are: {', '.join(known)}.\n"
  rest = [_REQUESTS[mode]] if search is None else [_SEARCH, search, _REQUESTS["cot"]]
  opening = user_message(prompt, picture, *rest)
  turns = task.max_actions + 1
  return modes.take_turns(opening, task, turns, ask, draw, lambda x: parse_plan(x, known))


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
