"""A row of an interleaved dataset as problems, whose traces have words round each picture."""

import dataclasses
import hashlib
import json
import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from mvot_jax.environments import answers
from mvot_jax.environments.formats import tables
from mvot_jax.environments.formats.tables import Row
from mvot_jax.environments.interleaved import conventions, keys, layouts
from mvot_jax.environments.interleaved.layouts import Conversation, Layout, Record, Speaker, Turn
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

MAX_CHARACTERS, MAX_PICTURES, MAX_TURNS = 200_000, 1000, 1000  # Of a row.

_USUAL_IMAGES = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Picture:
  place: str
  content: bytes | epath.Path
  shrinks: bool = True  # Whether one that is over the limit is scaled down, or refused.

  def __call__(self) -> Frame:
    with tables.report_broken_row(self.place):
      if isinstance(self.content, bytes):
        return image_files.decode_picture(self.content, shrink=self.shrinks)
      return image_files.read_picture(self.content, shrink=self.shrinks)


Item = str | Picture


class TraceTask(Task):
  """The task of interleaved data, whose problems bring their whole episode with them.

  `max_actions` is the most images that a trace may have. A prompt's one action is its text.
  """

  kind = "trace"
  is_free_form = True

  def read_actions(self, actions: str | Sequence[str]) -> list[str]:
    question = actions if isinstance(actions, str) else " ".join(actions)
    if len(question) > MAX_CHARACTERS:
      raise ValueError(
        f"the question has {len(question)} characters; the limit is {MAX_CHARACTERS}"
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

  def check_frames_are_states(self, flag: str) -> None:
    raise ValueError(f"{flag} is for a method that draws states, and sees only the latest")

  def max_steps(self, episode: Episode) -> int:
    return self.max_actions

  def draft_text(self, step: int, actions: Sequence[str]) -> str:
    return "\n" if step < _USUAL_IMAGES else format_answer("", tags=True)

  def prompt(self, actions: Sequence[str], *images: Image) -> Episode:
    given = [dataclasses.replace(image, step=0) for image in images]
    parts = prompt_parts(layouts.with_pictures(" ".join(actions), given))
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
  """The steps of reading a row that depend on a run's `SplitRules`.

  Attributes:
    prepared: Rewrites a record for its layout.
    split_answer: From a reply's texts and any answer that the row states, to the reply's last
      thought and its answer.
    row_keys: From a row's turns to the keys of each reply's prompt.
    decodes_json: Whether a column whose type is JSON is decoded.
    shrinks_pictures: Whether a picture that is over the limit is scaled down.
  """

  prepared: Callable[[Layout, Record], Record]
  split_answer: Callable[[Sequence[str], str | None], tuple[str, str]]
  row_keys: Callable[[Sequence[Turn]], list[keys.Keys]]
  decodes_json: bool = True
  shrinks_pictures: bool = True


def reading_for(rules: SplitRules) -> Reading:
  if rules == SplitRules.ORIGINAL:
    return Reading(
      prepared=_original_prepared,
      split_answer=_original_split_answer,
      row_keys=_original_row_keys,
      decodes_json=False,
      shrinks_pictures=False,
    )
  return Reading(prepared=conventions.applied, split_answer=_split_answer, row_keys=keys.row_keys)


def conversation_of(stored: Any, reading: Reading) -> Conversation:
  """Reads a row's record, but none of its pictures."""
  files.check_nesting(stored)
  layout = layouts.layout_of(stored)
  conversation = layout.read(reading.prepared(layout, layouts.lowered(stored)))
  _check(conversation.turns)
  return conversation


def problems_of(row: Row, path: epath.Path, reading: Reading) -> list[keys.RowProblem]:
  """Returns one for each turn of the assistant, which is given all that came before it."""
  with tables.report_broken_row(row.place):
    conversation = conversation_of(stored := row.record(), reading)
    turns = [
      Turn(turn.speaker, [_read(item, row, path, reading) for item in _joined(turn.items)])
      for turn in conversation.turns
    ]
    replies, episodes = layouts.replies(turns), []
    for reply in replies:
      prompt = [item for turn in turns[: reply.start] for item in turn.items]
      said = [item for index in reply for item in turns[index].items]
      is_last = reply == replies[-1] and not _has_later_reply(turns[reply.stop :])
      stated = conversation.answer if is_last else None
      episodes.append(_episode(prompt, said, stated, conversation.words_alone, reading))
    row_keys = reading.row_keys(turns)
  own_id = next((x for x in map(layouts.lowered(stored).get, ("id", "pid")) if x is not None), None)
  name = f"{path.stem}-{row.number}" if own_id is None else str(own_id)
  problems = list[keys.RowProblem]()
  for number, (episode, key) in enumerate(zip(episodes, row_keys, strict=True), 1):
    problem = _problem(
      episode, f"{name}-{number}" if len(replies) > 1 else name, key.own, row.place
    )
    problems.append(dataclasses.replace(problem, opening_key=row_keys[0].own, inner_keys=key.inner))
  return problems


def with_todays_keys(
  problems: Sequence[keys.RowProblem], row: Row, path: epath.Path
) -> list[keys.RowProblem]:
  """Adds to problems of `SplitRules.ORIGINAL` the keys by which tests are now compared."""
  try:
    todays = problems_of(row, path, reading_for(SplitRules.DISJOINT))
  except tables.BrokenRowError:
    return list(problems)
  if len(todays) != len(problems):  # A turn that was learned then is only history now.
    todays = [todays[-1]] * len(problems)
  return [
    dataclasses.replace(old, question_key=new.key, inner_keys=new.shown_keys)
    for old, new in zip(problems, todays, strict=True)
  ]


def prompt_parts(items: Iterable[str | Image]) -> list[Part]:
  """It starts with words, as every prompt does."""
  parts = [Text(_line(x)) if isinstance(x, str) else x for x in _alternating(items)]
  return [part for n, part in enumerate(parts) if not n or part != Text("\n")]


def _has_later_reply(turns: Sequence[Turn]) -> bool:
  """A row's own answer is that of its very last reply, even if that one is not learned."""
  return any(turn.speaker == Speaker.HISTORY for turn in turns)


def _joined(items: Iterable[Any]) -> list[Any]:
  """Joins a turn's words once, since every later turn's prompt repeats them."""
  return [item for item in _alternating(items) if item != ""]


def _read(item: layouts.Item, row: Row, path: epath.Path, reading: Reading) -> Item:
  if isinstance(item, str):
    item.encode()  # JSON can spell half of a surrogate pair, which nothing can store.
    return item
  with files.within(item.field):
    content = layouts.content_of(item.value, path.parent)
  return Picture(f"{row.place}: {item.field}", content, reading.shrinks_pictures)


def _check(turns: Sequence[Turn]) -> None:
  items = [item for turn in turns for item in turn.items]
  texts = [item for item in items if isinstance(item, str)]
  if (length := sum(map(len, texts))) > MAX_CHARACTERS or len(items) - len(texts) > MAX_PICTURES:
    raise ValueError(
      f"it has {length:,} characters and {len(items) - len(texts):,} pictures; the limits are "
      f"{MAX_CHARACTERS:,} and {MAX_PICTURES:,}"
    )
  if len(turns) > MAX_TURNS:
    raise ValueError(f"it has {len(turns):,} turns; the limit is {MAX_TURNS:,}")
  replies = layouts.replies(turns)
  opening = [item for turn in turns[: replies[0].start if replies else None] for item in turn.items]
  if not any(not isinstance(item, str) or item.strip() for item in opening):
    raise ValueError("it has no question")
  if not replies:
    raise ValueError("it has no turn of the assistant to learn")


def _episode(
  prompt: Sequence[Item],
  reply: Sequence[Item],
  stated: str | None,
  words_alone: str | None,
  reading: Reading,
) -> Episode:
  given = prompt_parts(x if isinstance(x, str) else Image(x, step=0) for x in prompt)
  items = list(_alternating(x if isinstance(x, str) else Image(x) for x in reply))
  last, answer = reading.split_answer([x for x in items if isinstance(x, str)], stated)
  last = layouts.without_think_marks(last)
  answer = _tidy(answer).replace(OPEN_ANSWER, "").replace(CLOSE_ANSWER, "").strip()
  steps = [layouts.without_think_marks(x) if isinstance(x, str) else x for x in items[:-1]]
  if not (answer or steps or last):
    raise ValueError("it has neither a trace nor an answer")
  trace: list[Part] = [
    Text(_line(x), generated=True)
    if isinstance(x, str)
    else Image(x.source, generated=True, step=(index + 1) // 2)
    for index, x in enumerate(steps)
  ]
  trace.append(Text((last and _line(last)) + format_answer(answer, tags=True), generated=True))
  if words_alone:
    thoughts = layouts.without_think_marks(reading.split_answer([_tidy(words_alone)], answer)[0])
  else:
    thoughts = "\n".join(filter(None, [*(x for x in steps if isinstance(x, str)), last]))
  notes = {"words_alone": (thoughts and _line(thoughts)) + format_answer(answer, tags=True)}
  return Episode((*given, *trace), prompt_length=len(given), notes=notes, answer_tags=True)


def _split_answer(texts: Sequence[str], stated: str | None) -> tuple[str, str]:
  """Returns the last thought, and the answer: all that follows the thinking, unless less is marked.

  `texts` are the words of a reply, between its pictures.
  """
  *earlier, last = texts
  thought = answers.without_tags(last)
  if stated is not None:
    return thought, stated
  thinking, _, said = last.rpartition("</think>")
  if not answers.tags(said) and (tags := [tag for text in earlier for tag in answers.tags(text)]):
    return thought, tags[-1].text
  # A reply may end with its thinking or with a picture, and have given its answer by then.
  ending = next((text for text in (said, thinking, *reversed(earlier)) if text.strip()), "")
  marked = answers.free_answer(layouts.without_think_marks(ending))
  if marked is None or ending.endswith("</tool_call>"):  # A call's arguments state no answer.
    return answers.without_tags(thinking), said
  return thought, marked


def _alternating(items: Iterable[Any]) -> Iterator[Any]:
  """Words that follow words are joined, and there are words, if only none, round each picture."""
  words = list[str]()
  for item in items:
    if isinstance(item, str):
      words += filter(None, [_tidy(item)])
    else:
      yield from ("\n".join(words), item)
      words = []
  yield "\n".join(words)


def _line(text: str) -> str:
  """A context may leave out the picture between two texts, and only this then parts them."""
  return f"{text}\n"


def _tidy(text: str) -> str:
  return unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip()


def _problem(episode: Episode, name: str, key: str, place: str) -> keys.RowProblem:
  images = [part for part in episode.parts if isinstance(part, Image)]
  question = (x.text if isinstance(x, Text) else layouts.IMAGE_MARK for x in episode.prompt)
  return keys.RowProblem(
    id=name,
    definition=TASK,
    art="given",
    key=key,
    question_key=key,
    opening_key=key,
    actions=("".join(question),),
    answer=episode.answer or "",
    frames=LazyFrames(operator.attrgetter("pixels"), images),
    captions=("",) * len(images),
    step_words=tuple(x.text.strip() for x in episode.trace[:-1] if isinstance(x, Text)),
    episode=episode,
    place=place,
  )


_TAGGED = re.compile("<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)


_STATED = re.compile(r"(?is).*(?:the (?:final )?answer is|answer\**:)[:*\s]*([^\n]+?)[*.\s]*")


def _original_prepared(layout: layouts.Layout, record: layouts.Record) -> layouts.Record:
  return {**record, "answer": None, "num_input_images": None} if layout is layouts.BAGEL else record


def _original_split_answer(texts: Sequence[str], stated: str | None) -> tuple[str, str]:
  *earlier, text = texts
  if tagged := _TAGGED.findall(text):
    return _TAGGED.sub("", text), tagged[-1] if stated is None else stated
  if stated is not None:
    return text, stated
  if tagged := [tag for each in earlier for tag in _TAGGED.findall(each)]:
    return text, tagged[-1]
  if found := _STATED.fullmatch(layouts.without_think_marks(text)):
    return text, found[1]
  thought, _, answer = text.rpartition("</think>")
  return thought, answer


def _original_row_keys(turns: Sequence[layouts.Turn]) -> list[keys.Keys]:
  """All of a row's problems have one key, made of all of its given turns."""
  given = [item for turn in turns if turn.speaker != layouts.Speaker.MODEL for item in turn.items]
  parts = [keys.pixel_digest(x()) if isinstance(x, Picture) else x.split() for x in given]
  key = hashlib.sha256(json.dumps(list(filter(None, parts))).encode()).hexdigest()[:32]
  return [keys.Keys(key, frozenset())] * len(layouts.replies(turns))
