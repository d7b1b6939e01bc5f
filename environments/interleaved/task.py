"""The task of interleaved data, and the parsing of a row into its problems."""

import dataclasses
import hashlib
import json
import operator
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from mvot_jax.environments import answers
from mvot_jax.environments.formats import tables
from mvot_jax.environments.formats.tables import FileRow
from mvot_jax.environments.interleaved import conventions, keys, layouts
from mvot_jax.environments.interleaved.layouts import Conversation, Speaker, Turn
from mvot_jax.episode import (
  CLOSE_ANSWER,
  OPEN_ANSWER,
  Episode,
  Frame,
  Image,
  LazyFrames,
  Part,
  Text,
  format_answer,
)
from mvot_jax.io import files, image_files
from mvot_jax.splits import SplitRules
from mvot_jax.task import Problem, Task, Wording

_MAX_CHARACTERS, _MAX_IMAGES, _MAX_TURNS = 200_000, 1000, 1000  # These limit one row.

_DRAFTED_IMAGES = 2  # The number of images that a draft guesses a trace to have.
_ORIGINAL_TAGGED = re.compile("<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_ORIGINAL_STATED = re.compile(
  r"(?is).*(?:the (?:final )?answer is|answer\**:)[:*\s]*([^\n]+?)[*.\s]*"
)


@dataclasses.dataclass(frozen=True, eq=False)
class LazyImage:
  """An image of a row, which is decoded when it is called."""

  place: str
  content: bytes | epath.Path
  shrinks: bool = True  # Whether an oversized image is scaled down, rather than refused.

  def __call__(self) -> Frame:
    with tables.report_broken_row(self.place):
      if isinstance(self.content, bytes):
        return image_files.decode_picture(self.content, shrink=self.shrinks)
      return image_files.read_picture(self.content, shrink=self.shrinks)


Item = str | LazyImage


class TraceTask(Task):
  """The task of interleaved data, whose problems bring their whole episode with them.

  `max_actions` is the most images that a trace may have. A prompt's one action is its text.
  """

  kind = "trace"
  is_free_form = True

  def read_actions(self, actions: str | Sequence[str]) -> list[str]:
    """Returns the whole question as a single action, after checking its length."""
    question = actions if isinstance(actions, str) else " ".join(actions)
    if len(question) > _MAX_CHARACTERS:
      raise ValueError(
        f"the question has {len(question)} characters; the limit is {_MAX_CHARACTERS}"
      )
    return [question]

  def image_paths(self, image: str, actions: str) -> list[str]:
    if not actions:
      raise ValueError("this model needs its question as --actions, and any pictures as --image")
    if image and epath.Path(image).expanduser().exists():  # A file's name may hold a comma.
      return [image]
    return [path for path in image.split(",") if path]

  def given_images(self, problem: Problem) -> Any:
    prompt = problem.episode.prompt if problem.episode else ()
    return [part.source for part in prompt if isinstance(part, Image)]

  def most_frames(self, stored: Sequence[Problem]) -> int:
    """Returns 0, since rows differ too much for one bound. Each is measured when it is read."""
    return 0

  def check_frames_are_states(self, flag: str) -> None:
    """Always raises, because the images of an interleaved trace are not states."""
    raise ValueError(f"{flag} is for a method that draws states, and sees only the latest")

  def max_steps(self, episode: Episode) -> int:
    """Returns the limit on images, since a prompt does not say how long its trace will be."""
    return self.max_actions

  def draft_text(self, step: int, actions: Sequence[str]) -> str:
    """Guesses a line break for each of the first two steps, and then empty answer tags."""
    return "\n" if step < _DRAFTED_IMAGES else format_answer("", tags=True)

  def prompt(self, actions: Sequence[str], *images: Image) -> Episode:
    given = [dataclasses.replace(image, step=0) for image in images]
    parts = _prompt_parts(layouts.insert_images(" ".join(actions), given))
    return self._with_instruction(Episode(tuple(parts), answer_tags=True))

  def true_episode(self, problem: Problem) -> Episode:
    if problem.flaw or problem.episode is None:
      raise ValueError(problem.flaw or f"problem {problem.id} has no episode")
    return self._with_instruction(problem.episode)

  def _with_instruction(self, episode: Episode) -> Episode:
    first, *rest = episode.parts
    assert isinstance(first, Text)
    return dataclasses.replace(episode, parts=(Text(self.wording.instruction + first.text), *rest))


# A model takes 32 images in a trace, or as many as its training data is seen to have.
TASK = TraceTask(
  "interleaved-data", Wording(instruction="", actions={}, ending="", before_picture=""), 32
)


def read_conversation(stored: Any, rules: SplitRules) -> Conversation:
  """Parses and checks a row's record as a conversation, without opening its images."""
  files.check_nesting(stored)
  layout = layouts.require_layout(stored)
  record = layouts.lower_keys(stored)
  if rules != SplitRules.ORIGINAL:
    conversation = layout.read(conventions.normalize(layout, record))
  elif layout is layouts.BAGEL:
    conversation = layout.read(record | {"answer": None, "num_input_images": None})
  else:
    conversation = layout.read(record)
  _check_turns(conversation.turns)
  return conversation


def parse_row(row: FileRow, path: epath.Path, rules: SplitRules) -> list[keys.RowProblem]:
  """Returns a problem for each reply in a row, whose prompt is all that came before it."""
  stored = row.record()
  conversation = read_conversation(stored, rules)
  turns = [_resolve_turn(turn, row.place, path.parent, rules) for turn in conversation.turns]
  replies = layouts.reply_ranges(turns)
  episodes = []
  for reply in replies:
    prompt = [item for turn in turns[: reply.start] for item in turn.items]
    trace = [item for index in reply for item in turns[index].items]
    # A row's stated answer belongs to its last reply, even if that reply is masked out of the loss.
    is_last = not any(x.speaker in (Speaker.MODEL, Speaker.HISTORY) for x in turns[reply.stop :])
    stated = conversation.answer if is_last else None
    episodes.append(_build_episode(prompt, trace, stated, conversation.words_alone, rules))
  row_keys = _original_row_keys(turns) if rules == SplitRules.ORIGINAL else keys.row_keys(turns)
  ids = map(layouts.lower_keys(stored).get, ("id", "pid"))
  row_id = next((str(x) for x in ids if x is not None), f"{path.stem}-{row.number}")
  problems = []
  for number, (episode, prompt_keys) in enumerate(zip(episodes, row_keys, strict=True), 1):
    id = f"{row_id}-{number}" if len(replies) > 1 else row_id
    problems.append(_build_problem(episode, id, prompt_keys, row_keys[0].own, row.place))
  return problems


def with_current_keys(problems: Sequence[Any], row: FileRow, path: epath.Path) -> Sequence[Problem]:
  """Adds current prompt keys to problems read under `SplitRules.ORIGINAL`, to detect leakage."""
  try:
    current = parse_row(row, path, SplitRules.DISJOINT)
  except ValueError:
    return problems
  # The original rules train on turns that the current rules mask out.
  if len(current) != len(problems):
    current = [current[-1]] * len(problems)
  return [
    dataclasses.replace(old, question_key=new.key, inner_keys=new.shown_keys)
    for old, new in zip(problems, current, strict=True)
  ]


def _prompt_parts(items: Iterable[str | Image]) -> list[Part]:
  """Returns a prompt's parts. The first is text, as in every prompt, even if it is empty."""
  first, *rest = _alternate_text_and_images(items)
  rest = [item for item in rest if not isinstance(item, str) or item]
  return [Text(_end_line(x)) if isinstance(x, str) else x for x in [first, *rest]]


def _resolve_turn(turn: Turn, place: str, folder: epath.Path, rules: SplitRules) -> Turn:
  """Returns a turn with its images as `LazyImage`s, and its consecutive texts joined."""
  items: list[Item] = []
  for item in _alternate_text_and_images(turn.items):
    if not isinstance(item, str):
      with files.errors_at(item.field):
        content = layouts.resolve_image(item.value, folder)
      items.append(LazyImage(f"{place}: {item.field}", content, rules != SplitRules.ORIGINAL))
    elif item:
      item.encode()  # JSON can spell half of a surrogate pair, which nothing can store.
      items.append(item)
  return Turn(turn.speaker, items)


def _check_turns(turns: Sequence[Turn]) -> None:
  """Raises if a row is over the limits, or lacks a question or a reply."""
  items = [item for turn in turns for item in turn.items]
  texts = [item for item in items if isinstance(item, str)]
  length = sum(map(len, texts))
  if length > _MAX_CHARACTERS or len(items) - len(texts) > _MAX_IMAGES:
    raise ValueError(
      f"it has {length:,} characters and {len(items) - len(texts):,} pictures; the limits are "
      f"{_MAX_CHARACTERS:,} and {_MAX_IMAGES:,}"
    )
  if len(turns) > _MAX_TURNS:
    raise ValueError(f"it has {len(turns):,} turns; the limit is {_MAX_TURNS:,}")
  replies = layouts.reply_ranges(turns)
  opening = [item for turn in turns[: replies[0].start if replies else None] for item in turn.items]
  if not any(not isinstance(item, str) or item.strip() for item in opening):
    raise ValueError("it has no question")
  if not replies:
    raise ValueError("it has no turn of the assistant to learn")


def _build_episode(
  prompt: Sequence[Item],
  reply: Sequence[Item],
  stated: str | None,
  words_alone: str | None,
  rules: SplitRules,
) -> Episode:
  """Returns the episode of one reply, given any answer and text-only trace that its row states."""
  split_answer = _original_split_answer if rules == SplitRules.ORIGINAL else _split_answer
  given = _prompt_parts(x if isinstance(x, str) else Image(x, step=0) for x in prompt)
  items = list(_alternate_text_and_images(x if isinstance(x, str) else Image(x) for x in reply))
  last, answer = split_answer([x for x in items if isinstance(x, str)], stated)
  last = layouts.without_think_marks(last)
  answer = _normalize_text(answer).replace(OPEN_ANSWER, "").replace(CLOSE_ANSWER, "").strip()
  steps = [layouts.without_think_marks(x) if isinstance(x, str) else x for x in items[:-1]]
  if not (answer or steps or last):
    raise ValueError("it has neither a trace nor an answer")
  trace: list[Part] = [
    Text(_end_line(x), generated=True)
    if isinstance(x, str)
    else Image(x.source, generated=True, step=(index + 1) // 2)
    for index, x in enumerate(steps)
  ]
  trace.append(Text(_final_text(last, answer), generated=True))
  if words_alone:
    thoughts = layouts.without_think_marks(split_answer([_normalize_text(words_alone)], answer)[0])
  else:
    thoughts = "\n".join(filter(None, [*(x for x in steps if isinstance(x, str)), last]))
  notes = {"words_alone": _final_text(thoughts, answer)}
  return Episode((*given, *trace), prompt_length=len(given), notes=notes, answer_tags=True)


def _final_text(thought: str, answer: str) -> str:
  """Returns the text that ends a trace: its last thought, if it has one, and its answer."""
  return (_end_line(thought) if thought else "") + format_answer(answer, tags=True)


def _split_answer(texts: Sequence[str], stated: str | None) -> tuple[str, str]:
  """Returns a reply's last thought and its answer.

  `texts` are the reply's texts between its images. The answer is `stated` if that is given, or else
  what the reply marks as its answer, or else all the text after `</think>`.
  """
  *earlier, last = texts
  thought = answers.remove_tags(last)
  if stated is not None:
    return thought, stated
  thinking, _, said = last.rpartition("</think>")
  earlier_tags = [tag for text in earlier for tag in answers.find_tags(text)]
  if earlier_tags and not answers.find_tags(said):
    return thought, earlier_tags[-1].text
  # A reply may end with its thinking or with an image, and have given its answer by then.
  ending = next((text for text in (said, thinking, *reversed(earlier)) if text.strip()), "")
  marked = answers.read_free_answer(layouts.without_think_marks(ending))
  if marked is None or ending.endswith("</tool_call>"):  # A call's arguments state no answer.
    return answers.remove_tags(thinking), said
  return thought, marked


def _alternate_text_and_images(items: Iterable[Any]) -> Iterator[Any]:
  """Joins consecutive texts, and yields a text, even an empty one, on both sides of each image."""
  words = list[str]()
  for item in items:
    if isinstance(item, str):
      words += filter(None, [_normalize_text(item)])
    else:
      yield from ("\n".join(words), item)
      words = []
  yield "\n".join(words)


def _end_line(text: str) -> str:
  """Adds a line break, which separates two texts when a context omits the image between them."""
  return f"{text}\n"


def _normalize_text(text: str) -> str:
  return unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip()


def _build_problem(
  episode: Episode, id: str, prompt_keys: keys.PromptKeys, opening_key: str, place: str
) -> keys.RowProblem:
  images = [part for part in episode.parts if isinstance(part, Image)]
  question = (x.text if isinstance(x, Text) else layouts.IMAGE_MARK for x in episode.prompt)
  return keys.RowProblem(
    id=id,
    definition=TASK,
    art="given",
    key=prompt_keys.own,
    question_key=prompt_keys.own,
    opening_key=opening_key,
    inner_keys=prompt_keys.inner,
    actions=("".join(question),),
    answer=episode.answer or "",
    frames=LazyFrames(operator.attrgetter("pixels"), images),
    captions=("",) * len(images),
    step_words=tuple(x.text.strip() for x in episode.trace[:-1] if isinstance(x, Text)),
    episode=episode,
    place=place,
  )


def _original_split_answer(texts: Sequence[str], stated: str | None) -> tuple[str, str]:
  """Does what `_split_answer` does, under `SplitRules.ORIGINAL`. Resumed runs need it unchanged."""
  *earlier, text = texts
  if tagged := _ORIGINAL_TAGGED.findall(text):
    return _ORIGINAL_TAGGED.sub("", text), tagged[-1] if stated is None else stated
  if stated is not None:
    return text, stated
  if tagged := [tag for each in earlier for tag in _ORIGINAL_TAGGED.findall(each)]:
    return text, tagged[-1]
  if found := _ORIGINAL_STATED.fullmatch(layouts.without_think_marks(text)):
    return text, found[1]
  thought, _, answer = text.rpartition("</think>")
  return thought, answer


def _original_row_keys(turns: Sequence[layouts.Turn]) -> list[keys.PromptKeys]:
  """Returns the same key for every reply, hashed from all input turns. Resumed runs rely on it."""
  given = [item for turn in turns if turn.speaker != layouts.Speaker.MODEL for item in turn.items]
  parts = [keys.pixel_digest(x()) if isinstance(x, LazyImage) else x.split() for x in given]
  key = hashlib.sha256(json.dumps(list(filter(None, parts))).encode()).hexdigest()[:32]
  return [keys.PromptKeys(key, frozenset())] * len(layouts.reply_ranges(turns))
