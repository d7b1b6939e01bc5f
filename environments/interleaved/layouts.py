"""The published layouts. Each turns a record into a conversation; docs/interleaved.md has them."""

import base64
import binascii
import dataclasses
import enum
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from mvot_jax.io import fields, files

IMAGE_MARK = "<image>"
ZEBRA_MARK = re.compile(r"<image_start>\s*\[?(\w+)\]?\s*<image_end>")
_IMAGE_MARKS = re.compile(r"<image_(?:start|end)>")
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_STEP_FIELDS = ("text", "image", "images", "caption")
_GIVEN_ROLES = ("system", "user", "human", "tool", "observation")
GENERATED_ROLES = ("assistant", "gpt", "model")
UNLEARNED_ROLE = "history"  # A reply that later turns see, and that is no target.
TURN_NUMBER = "turn number"  # Its place in the file, where a turn was put before it.
_PICTURE_KINDS = ("image", "image_url", "input_image")
_THINK_MARK = re.compile("</?think>")

Record = Mapping[str, Any]


class Stored(NamedTuple):
  """A picture as the row has it."""

  field: str
  value: Any


Item = str | Stored


class Speaker(enum.Enum):
  SYSTEM = enum.auto()
  USER = enum.auto()  # Or a tool.
  MODEL = enum.auto()
  HISTORY = enum.auto()  # The model, in a turn that is not to be learned.


class Turn(NamedTuple):
  speaker: Speaker
  items: Sequence[Any]  # Words and pictures.


@dataclasses.dataclass(frozen=True)
class Conversation:
  turns: Sequence[Turn]
  answer: str | None = None  # If the row states it apart from its trace.
  words_alone: str | None = None  # Another trace, with no pictures.


@dataclasses.dataclass(frozen=True)
class Layout:
  name: str
  needs: str
  telltale: str  # A pattern for the fields that no other layout has.
  others: str  # And one for the rest that it reads.
  read: Callable[[Record], Conversation]

  def unread(self, record: Record) -> list[str]:
    pattern = f"(id|pid|{self.telltale}|{self.others})(_file_names?)?|file_names?"
    return [name for name in record if not re.fullmatch(pattern, name.strip().lower())]


def layout_of(record: Any) -> Layout:
  if layout := find_layout(fields.as_object(record, ["a layout's fields"])):
    return layout
  needs = "; ".join(f"{layout.name} needs {layout.needs}" for layout in LAYOUTS)
  near = fields.near_miss(record, "prompt")
  hint = f"; is {near!r:.60} the 'prompt'?" if near else ""
  columns = ", ".join(record)
  raise ValueError(f"the columns {columns:.200} are those of no known layout: {needs}{hint}")


def replies(turns: Sequence[Turn]) -> list[range]:
  """Returns where each reply is. Turns of the model that follow each other are one reply."""
  runs = itertools.groupby(range(len(turns)), lambda index: turns[index].speaker)
  places = (list(run) for speaker, run in runs if speaker == Speaker.MODEL)
  return [range(run[0], run[-1] + 1) for run in places]


def without_think_marks(text: str) -> str:
  return "\n".join(filter(None, map(str.strip, _THINK_MARK.split(text))))


def find_layout(record: Record) -> Layout | None:
  names = lowered(record)
  counts = [sum(bool(re.fullmatch(x.telltale, name)) for name in names) for x in LAYOUTS]
  return LAYOUTS[counts.index(max(counts))] if any(counts) else None


def lowered(record: Record) -> dict[str, Any]:
  return {name.strip().lower(): value for name, value in record.items()}


def _zebra(record: Record) -> Conversation:
  unused = dict.fromkeys(
    _numbered(record, "problem_image_") + _numbered(record, "reasoning_image_")
  )

  def items(field: str) -> Iterator[Item]:
    for index, piece in enumerate(ZEBRA_MARK.split(_text(record, field))):
      if index % 2 and is_empty(record.get(piece := piece.lower())):
        raise ValueError(f"{field!r} marks the picture {piece}, which is missing")
      unused.pop(piece, None)
      yield Stored(piece, record[piece]) if index % 2 else piece

  question, trace = list(items("question")), list(items("text reasoning trace"))
  if unmarked := [name for name in unused if name.startswith("reasoning")]:
    raise ValueError(f"no mark in the trace gives the place of {unmarked[0]}")
  question += [Stored(name, record[name]) for name in unused]
  return Conversation(
    [Turn(Speaker.USER, question), Turn(Speaker.MODEL, trace)],
    fields.text_or_number(record, "final answer"),
  )


def _thinkmorph(record: Record) -> Conversation:
  if is_empty(fields.get(record, "problem_image_0")):
    raise ValueError("the picture problem_image_0 is missing")
  given = [Stored(name, record[name]) for name in _numbered(record, "problem_image_")]
  thoughts, drawn = _numbered(record, "rea?soning_thought_"), _numbered(record, "reasoning_image_")
  if not thoughts:
    fields.get(record, "resoning_thought_0")
  trace = [
    _IMAGE_MARKS.sub("\n", _text(record, name)) if name in thoughts else Stored(name, record[name])
    for name in sorted([*thoughts, *drawn], key=_number)  # Stable: a thought before its picture.
  ]
  question = Turn(Speaker.USER, with_pictures(_text(record, "question"), given))
  words = _optional_text(record, "full_text_only_thought")
  return Conversation(
    [question, Turn(Speaker.MODEL, trace)],
    fields.text_or_number(record, "answer"),
    _IMAGE_MARKS.sub("\n", words) or None,
  )


def _bagel(record: Record) -> Conversation:
  outputs, stored = list_in(record, "output_text_list", str), pictures_in(record, "image_list")
  if not 0 < len(outputs) <= len(stored):
    raise ValueError(
      f"{len(outputs)} output texts need the problem's picture and one between each two; "
      f"image_list has {len(stored)}"
    )
  given = len(stored) - len(outputs) + 1
  if (stated := record.get("num_input_images")) is not None:
    if files.whole_number(stated) not in (given - 1, given):
      raise ValueError(
        f"num_input_images is {stated!r:.20}, but {len(stored)} pictures and {len(outputs)} output "
        f"texts leave {given - 1} or {given}"
      )
    given = files.whole_number(stated) or 0
  # Or a picture that the model is to draw would be taken for a given one.
  if (marks := "".join(outputs).count("<image_start>")) not in (0, len(stored) - given):
    raise ValueError(
      f"{len(outputs)} output texts have {marks} <image_start>, not one between each"
    )
  trace = list[Item]()
  for index, text in enumerate(outputs):
    trace += [_IMAGE_MARKS.sub("\n", text), *stored[given + index : given + index + 1]]
  question = with_pictures("\n".join(list_in(record, "instruction_list", str)), stored[:given])
  turns = [Turn(Speaker.USER, question), Turn(Speaker.MODEL, trace)]
  return Conversation(turns, _optional_answer(record))


class ListedPictures:
  """The pictures that a chat lists apart from its turns."""

  def __init__(self, record: Record):
    self._field = "image" if record.get("images") is None and "image" in record else "images"
    self._all = pictures_in(record, self._field) if record.get(self._field) else []
    self._placed = set[int]()
    self.count = sum(not is_empty(picture.value) for picture in self._all)

  def take(self, index: Any = None) -> Stored:
    index = len(self._placed) if index is None else index
    if index not in range(len(self._all)):
      raise ValueError(f"a picture is missing: {self._field!r} has only {len(self._all)}")
    self._placed.add(index)
    return self._all[int(index)]

  def unplaced(self, inline: int) -> list[Stored]:
    """With no marks at all, they belong to the question, unless they repeat those in the turns."""
    left = [x for n, x in enumerate(self._all) if n not in self._placed]
    left = [x for x in left if not is_empty(x.value)]
    if not self._placed and inline in (0, len(left)):
      return [] if inline else left
    if left:
      raise ValueError(f"no mark gives the place of {left[0].field}")
    return []


def turns_field(record: Record) -> str:
  is_messages = record.get("messages") is not None or "conversations" not in record
  return "messages" if is_messages else "conversations"


def turn_fields(turn: Record) -> tuple[str, str]:
  """Returns the fields that hold a turn's role and its content."""
  return ("from", "value") if turn.get("from") else ("role", "content")


def is_picture_part(part: Any) -> bool:
  return _kind_of(part) in _PICTURE_KINDS


def _kind_of(part: Any) -> str:
  if not isinstance(part, dict):
    return ""
  return str(part.get("type") or ("text" if part.get("text") else "image")).lower()


def _chat(record: Record) -> Conversation:
  field, listed = turns_field(record), ListedPictures(record)
  turns, inline = [], 0
  for number, given in enumerate(list_in(record, field, dict), 1):
    with files.within(where := f"{field}, turn {given.get(TURN_NUMBER, number)}"):
      turns.append(_turn(lowered(given), where, listed))
    inline += sum(isinstance(x, Stored) and x.field == where for x in turns[-1].items)
  if unplaced := listed.unplaced(inline):
    is_reply = [turn.speaker in (Speaker.MODEL, Speaker.HISTORY) for turn in turns]
    turns.insert(is_reply.index(True) if any(is_reply) else 0, Turn(Speaker.USER, unplaced))
  return Conversation(turns, _optional_answer(record))


def _speaker(role: str) -> Speaker:
  if role in GENERATED_ROLES:
    return Speaker.MODEL
  if role == UNLEARNED_ROLE:
    return Speaker.HISTORY
  if role in _GIVEN_ROLES:
    return Speaker.SYSTEM if role == "system" else Speaker.USER
  known = ", ".join((*_GIVEN_ROLES, *GENERATED_ROLES))
  raise ValueError(f"unknown role {role!r:.40}; choose from {known}")


def _turn(turn: Record, where: str, listed: ListedPictures) -> Turn:
  who, what = turn_fields(turn)
  speaker = _speaker(_text(turn, who).strip().lower())
  thoughts = [_optional_text(turn, name) for name in _THOUGHT_FIELDS]
  content = fields.get(turn, what)
  parts = [f"<think>{text}</think>" for text in thoughts if text]
  items = list[Item]()
  for part in [*parts, *(content if isinstance(content, list) else [content])]:
    if isinstance(part, str):
      part = {"type": "text", "text": part}
    if is_picture_part(part):
      items.append(listed.take(part.get("index")) if is_empty(part) else Stored(where, part))
    elif _kind_of(part) in ("text", "input_text", "output_text"):
      first, *rest = _text(part, "text").split(IMAGE_MARK)
      items += [first, *(item for text in rest for item in (listed.take(), text))]
    else:
      raise ValueError(f"expected text or a picture; got {part!r:.60}")
  return Turn(speaker, items)


def _steps(record: Record) -> Conversation:
  trace = list[Item]()
  for number, given in enumerate(list_in(record, "steps", dict) if record.get("steps") else (), 1):
    with files.within(f"step {number}"):
      if odd := sorted(set(step := lowered(given)) - set(_STEP_FIELDS)):
        raise ValueError(f"unknown field {odd[0]!r:.40}; a step may have {', '.join(_STEP_FIELDS)}")
      drawn = [x._replace(field=f"step {number}, {x.field}") for x in _any_pictures(step)]
      items: list[Item] = [_optional_text(step, "text"), *drawn, _optional_text(step, "caption")]
      if not any(items):
        raise ValueError("it needs a 'text', an 'image', or both")
      trace += items
  question = with_pictures(_text(record, "prompt"), _any_pictures(record))
  return Conversation(
    [Turn(Speaker.USER, question), Turn(Speaker.MODEL, trace)],
    fields.text_or_number(record, "answer"),
  )


def _any_pictures(record: Record) -> list[Stored]:
  names = (name for name in ("image", "images") if not is_empty(record.get(name)))
  return [picture for name in names for picture in pictures_in(record, name)]


def with_pictures(question: str, given: Sequence[Any]) -> list[Any]:
  """Each takes the place of a mark. Those that have none follow the question."""
  first, *rest = question.split(IMAGE_MARK)
  if len(rest) > len(given):
    raise ValueError(f"a picture is missing: the question marks {len(rest)}, and has {len(given)}")
  pairs = zip(given, [*rest, *[""] * len(given)], strict=False)
  return [first, *(item for pair in pairs for item in pair)]


def _numbered(record: Record, start: str) -> list[str]:
  names = (name for name in record if re.fullmatch(rf"{start}\d{{1,9}}", name))
  return sorted((name for name in names if not is_empty(record[name])), key=_number)


def _number(name: str) -> int:
  return int(name.rpartition("_")[2])


def pictures_in(record: Record, name: str) -> list[Stored]:
  values = fields.get(record, name)
  values = values if isinstance(values, list) else [values]
  return [Stored(f"{name}, picture {number}", value) for number, value in enumerate(values, 1)]


def list_in(record: Record, name: str, kind: type) -> list[Any]:
  """A table cannot hold turns of mixed kinds, so some sets keep them as JSON text."""
  if kind is dict and isinstance(text := record.get(name), str) and text.lstrip().startswith("["):
    with files.within(f"the field {name!r}"):
      record = {name: files.parse_json(text)}
  return fields.get(record, name, list, of=kind)


def _text(record: Record, name: str) -> str:
  return fields.get(record, name, str)


def _optional_answer(record: Record) -> str | None:
  return None if is_empty(record.get("answer")) else fields.text_or_number(record, "answer")


def _optional_text(record: Record, name: str) -> str:
  return "" if is_empty(record.get(name)) else _text(record, name)


LAYOUTS = (
  ZEBRA := Layout(
    "Zebra-CoT",
    "Question, Text Reasoning Trace and Final Answer",
    "text reasoning trace|final answer|problem_image_1",
    r"question|(problem|reasoning)_image_\d+",
    _zebra,
  ),
  Layout(
    "ThinkMorph",
    "question, answer, problem_image_0 and resoning_thought_0",
    r"rea?soning_thought_\d+|problem_image_0|full_text_only_thought",
    r"question|answer|(problem|reasoning)_image_\d+",
    _thinkmorph,
  ),
  BAGEL := Layout(
    "BAGEL",
    "instruction_list, image_list and output_text_list",
    "instruction_list|output_text_list",
    "image_list|num_input_images|answer",
    _bagel,
  ),
  CHAT := Layout(
    "chat",
    "messages or conversations",
    "messages|conversations",
    "images?|answer|system|system_prompt|tools",
    _chat,
  ),
  STEPS := Layout(
    "steps", "prompt, images, steps and answer", "prompt", "images?|steps|answer", _steps
  ),
)


_DATA_URL = re.compile(r"data:[\w/+.;=-]*?base64,")


_LONGEST_PATH = 1024


_BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")  # Of PNG, JPEG, GIF and WebP.


_INNER_FIELDS = ("bytes", "path", "image", "image_url", "url")


def is_empty(value: Any) -> bool:
  """As a column is, in a row that has fewer pictures than others."""
  if isinstance(value, dict):
    return all(is_empty(value.get(name)) for name in _INNER_FIELDS)
  return value is None or value != value or value in ("", b"", [])


def content_of(value: Any, folder: epath.Path) -> bytes | epath.Path:
  """Takes bytes, base64, a path, or an object that holds one of those."""
  if is_empty(value):
    raise ValueError("the picture is missing")
  if isinstance(value, dict):
    return content_of(next(x for x in map(value.get, _INNER_FIELDS) if not is_empty(x)), folder)
  if isinstance(value, bytes):
    return value
  if not isinstance(value, str):
    raise ValueError(f"expected a picture's bytes or path; got {value!r:.60}")
  start = _DATA_URL.match(value := value.strip())
  if start or value.startswith(_BASE64_STARTS) or len(value) > _LONGEST_PATH:
    try:
      return base64.b64decode(value[start.end() if start else 0 :])
    except (binascii.Error, ValueError) as error:
      raise ValueError(f"the picture is truncated or invalid base64: {error}") from error
  if files.is_remote(name := value.removeprefix("file://").replace("\\", "/")):
    raise ValueError(f"{name:.80} is a URL, and none is fetched; download it, and give its path")
  for base in (folder, folder.parent):  # A set's shards often lie in a subfolder.
    if (path := base / name).exists() and not path.is_dir():
      return path
  raise ValueError(f"{folder / name}: no such picture")
