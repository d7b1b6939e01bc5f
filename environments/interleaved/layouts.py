"""The published layouts (schemas) of a row. Each turns a record into a conversation."""

import base64
import binascii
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
# The role of a reply that stays in the context but is masked out of the loss.
UNLEARNED_ROLE = "history"
# The field for a turn's position in the file, which differs from its index once a system turn is
# inserted.
TURN_NUMBER = "turn number"
_IMAGE_PART_TYPES = ("image", "image_url", "input_image")
_THINK_MARK = re.compile("</?think>")
_DATA_URL = re.compile(r"data:[\w/+.;=-]*?base64,")
_MAX_PATH_LENGTH = 1024
_BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")  # Of PNG, JPEG, GIF and WebP.
_INNER_FIELDS = ("bytes", "path", "image", "image_url", "url")

Record = Mapping[str, Any]


class StoredImage(NamedTuple):
  """An image as the row has it, with the name of its field for messages."""

  field: str
  value: Any


Item = str | StoredImage


class Speaker(enum.Enum):
  """The speaker of a turn."""

  SYSTEM = enum.auto()
  USER = enum.auto()  # A tool counts as the user.
  MODEL = enum.auto()
  HISTORY = enum.auto()  # The model, in a turn that is masked out of the loss.


class Turn(NamedTuple):
  """One speaker's texts and images, in order."""

  speaker: Speaker
  items: Sequence[Any]


class Conversation(NamedTuple):
  """A row of any layout, as turns."""

  turns: Sequence[Turn]
  answer: str | None = None  # None unless the row states the answer apart from its trace.
  words_alone: str | None = None  # A second trace, with no images.


class RowLayout(NamedTuple):
  """One way in which published datasets arrange a row's fields."""

  name: str
  needs: str  # Its required fields, for messages.
  distinctive_fields: str  # A pattern for the fields that no other layout has.
  other_fields: str  # A pattern for the rest of the fields that it reads.
  read: Callable[[Record], Conversation]

  def unread_fields(self, record: Record) -> list[str]:
    """Returns the fields of a record that this layout ignores."""
    pattern = f"(id|pid|{self.distinctive_fields}|{self.other_fields})(_file_names?)?|file_names?"
    return [name for name in record if not re.fullmatch(pattern, name.strip().lower())]


def find_layout(record: Record) -> RowLayout | None:
  """Returns the layout whose distinctive fields best match a record's, or None if none match."""

  def count_matches(layout: RowLayout) -> int:
    return len([name for name in names if re.fullmatch(layout.distinctive_fields, name)])

  names = lower_keys(record)
  best = max(LAYOUTS, key=count_matches)
  return best if count_matches(best) else None


def require_layout(record: Any) -> RowLayout:
  """Returns a record's layout, or raises with what each known layout needs."""
  if layout := find_layout(fields.as_object(record, ["a layout's fields"])):
    return layout
  needs = "; ".join(f"{layout.name} needs {layout.needs}" for layout in LAYOUTS)
  near = fields.near_miss(record, "prompt")
  hint = f"; is {near!r:.60} the 'prompt'?" if near else ""
  columns = ", ".join(record)
  raise ValueError(f"the columns {columns:.200} are those of no known layout: {needs}{hint}")


def reply_ranges(turns: Sequence[Turn]) -> list[range]:
  """Returns the indices of each reply's turns. Consecutive turns of the model are one reply."""
  groups = itertools.groupby(range(len(turns)), lambda index: turns[index].speaker)
  runs = (list(run) for speaker, run in groups if speaker == Speaker.MODEL)
  return [range(run[0], run[-1] + 1) for run in runs]


def without_think_marks(text: str) -> str:
  """Returns the text with a line break in place of each `<think>` and `</think>`."""
  return "\n".join(filter(None, map(str.strip, _THINK_MARK.split(text))))


def lower_keys(record: Record) -> dict[str, Any]:
  """Returns a record with its fields' names stripped and in lower case."""
  return {name.strip().lower(): value for name, value in record.items()}


def is_empty(value: Any) -> bool:
  """Returns whether a value is missing: None, NaN, empty, or an image object with no content."""
  if isinstance(value, dict):
    return all(is_empty(value.get(name)) for name in _INNER_FIELDS)
  return value is None or value != value or value in ("", b"", [])


def resolve_image(value: Any, folder: epath.Path) -> bytes | epath.Path:
  """Returns an image's bytes or its path, from bytes, base64, a path or an object with one.

  No URL is fetched.
  """
  if is_empty(value):
    raise ValueError("the picture is missing")
  if isinstance(value, dict):
    return resolve_image(next(x for x in map(value.get, _INNER_FIELDS) if not is_empty(x)), folder)
  if isinstance(value, bytes):
    return value
  if not isinstance(value, str):
    raise ValueError(f"expected a picture's bytes or path; got {value!r:.60}")
  value = value.strip()
  start = _DATA_URL.match(value)
  if start or value.startswith(_BASE64_STARTS) or len(value) > _MAX_PATH_LENGTH:
    try:
      return base64.b64decode(value[start.end() if start else 0 :])
    except (binascii.Error, ValueError) as error:
      raise ValueError(f"the picture is truncated or invalid base64: {error}") from error
  name = value.removeprefix("file://").replace("\\", "/")
  if files.is_remote(name):
    raise ValueError(f"{name:.80} is a URL, and none is fetched; download it, and give its path")
  for base in (folder, folder.parent):  # A set's shards often lie in a subfolder.
    if (path := base / name).exists() and not path.is_dir():
      return path
  raise ValueError(f"{folder / name}: no such picture")


def _read_zebra(record: Record) -> Conversation:
  """Reads a row of Zebra-CoT, whose question and trace mark each image by its field's name."""
  unused = dict.fromkeys(
    _numbered_fields(record, "problem_image_") + _numbered_fields(record, "reasoning_image_")
  )

  def items(field: str) -> Iterator[Item]:
    for index, piece in enumerate(ZEBRA_MARK.split(_text(record, field))):
      if index % 2 == 0:  # Texts alternate with the names in the marks.
        yield piece
        continue
      name = piece.lower()
      if is_empty(record.get(name)):
        raise ValueError(f"{field!r} marks the picture {name}, which is missing")
      unused.pop(name, None)
      yield StoredImage(name, record[name])

  question, trace = list(items("question")), list(items("text reasoning trace"))
  if unmarked := [name for name in unused if name.startswith("reasoning")]:
    raise ValueError(f"no mark in the trace gives the place of {unmarked[0]}")
  question += [StoredImage(name, record[name]) for name in unused]
  return Conversation(
    [Turn(Speaker.USER, question), Turn(Speaker.MODEL, trace)],
    fields.text_or_number(record, "final answer"),
  )


def _read_thinkmorph(record: Record) -> Conversation:
  """Reads a row of ThinkMorph, which has a numbered field for each thought and each image."""
  if is_empty(fields.get(record, "problem_image_0")):
    raise ValueError("the picture problem_image_0 is missing")
  given = [StoredImage(name, record[name]) for name in _numbered_fields(record, "problem_image_")]
  thoughts = _numbered_fields(record, "rea?soning_thought_")
  drawn = _numbered_fields(record, "reasoning_image_")
  if not thoughts:
    fields.get(record, "resoning_thought_0")  # This raises if the field is missing.
  trace: list[Item] = []
  for name in sorted([*thoughts, *drawn], key=_field_number):  # A thought stays before its image.
    if name in thoughts:
      trace.append(_IMAGE_MARKS.sub("\n", _text(record, name)))
    else:
      trace.append(StoredImage(name, record[name]))
  question = insert_images(_text(record, "question"), given)
  words_alone = _IMAGE_MARKS.sub("\n", _optional_text(record, "full_text_only_thought"))
  turns = [Turn(Speaker.USER, question), Turn(Speaker.MODEL, trace)]
  return Conversation(turns, fields.text_or_number(record, "answer"), words_alone or None)


def _read_bagel(record: Record) -> Conversation:
  """Reads a row of BAGEL, whose single list of images has the input images before the outputs."""
  outputs = list_in_field(record, "output_text_list", str)
  stored = images_in_field(record, "image_list")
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
  marks = "".join(outputs).count("<image_start>")
  # Otherwise an output image would be read as an input image.
  if marks not in (0, len(stored) - given):
    raise ValueError(
      f"{len(outputs)} output texts have {marks} <image_start>, not one between each"
    )
  trace = list[Item]()
  for index, text in enumerate(outputs):
    trace += [_IMAGE_MARKS.sub("\n", text), *stored[given + index : given + index + 1]]
  question = insert_images(
    "\n".join(list_in_field(record, "instruction_list", str)), stored[:given]
  )
  turns = [Turn(Speaker.USER, question), Turn(Speaker.MODEL, trace)]
  return Conversation(turns, _optional_answer(record))


class ListedImages:
  """The images that a chat lists apart from its turns. Each `<image>` mark takes the next one."""

  def __init__(self, record: Record):
    self._field = "image" if record.get("images") is None and "image" in record else "images"
    self._all = images_in_field(record, self._field) if record.get(self._field) else []
    self._taken = set[int]()
    self.count = len([image for image in self._all if not is_empty(image.value)])

  def take(self, index: Any = None) -> StoredImage:
    """Returns the image at `index`, or by default the next one."""
    index = len(self._taken) if index is None else index
    if index not in range(len(self._all)):
      raise ValueError(f"a picture is missing: {self._field!r} has only {len(self._all)}")
    self._taken.add(index)
    return self._all[int(index)]

  def unmarked(self, inline_count: int) -> list[StoredImage]:
    """Returns all listed images if the turns neither mark nor hold any, and otherwise none.

    Raises if a listed image is left over, unless the list only repeats the turns' inline images.
    """
    left = [x for n, x in enumerate(self._all) if n not in self._taken and not is_empty(x.value)]
    if not self._taken and inline_count == 0:
      return left
    repeats_inline = not self._taken and inline_count == len(left)
    if left and not repeats_inline:
      raise ValueError(f"no mark gives the place of {left[0].field}")
    return []


def turns_field(record: Record) -> str:
  """Returns the name of the field that holds a chat's turns."""
  is_messages = record.get("messages") is not None or "conversations" not in record
  return "messages" if is_messages else "conversations"


def turn_fields(turn: Record) -> tuple[str, str]:
  """Returns the fields that hold a turn's role and its content."""
  return ("from", "value") if turn.get("from") else ("role", "content")


def is_image_part(part: Any) -> bool:
  """Returns whether a part of a turn's content is an image."""
  return _part_type(part) in _IMAGE_PART_TYPES


def _part_type(part: Any) -> str:
  if not isinstance(part, dict):
    return ""
  return str(part.get("type") or ("text" if part.get("text") else "image")).lower()


def _read_chat(record: Record) -> Conversation:
  """Reads a row of chat messages, whose images are within its turns or listed beside them."""
  field = turns_field(record)
  listed = ListedImages(record)
  turns, inline = [], []
  for number, given in enumerate(list_in_field(record, field, dict), 1):
    where = f"{field}, turn {given.get(TURN_NUMBER, number)}"
    with files.errors_at(where):
      turns.append(_read_turn(lower_keys(given), where, listed))
    inline += [x for x in turns[-1].items if isinstance(x, StoredImage) and x.field == where]
  if unmarked := listed.unmarked(len(inline)):
    replies = (n for n, x in enumerate(turns) if x.speaker in (Speaker.MODEL, Speaker.HISTORY))
    turns.insert(next(replies, 0), Turn(Speaker.USER, unmarked))
  return Conversation(turns, _optional_answer(record))


def _parse_role(role: str) -> Speaker:
  if role in GENERATED_ROLES:
    return Speaker.MODEL
  if role == UNLEARNED_ROLE:
    return Speaker.HISTORY
  if role in _GIVEN_ROLES:
    return Speaker.SYSTEM if role == "system" else Speaker.USER
  known = ", ".join((*_GIVEN_ROLES, *GENERATED_ROLES))
  raise ValueError(f"unknown role {role!r:.40}; choose from {known}")


def _read_turn(turn: Record, where: str, listed: ListedImages) -> Turn:
  """Reads one message. Reasoning that is in a separate field goes first, within `<think>` tags."""
  role_field, content_field = turn_fields(turn)
  speaker = _parse_role(_text(turn, role_field).strip().lower())
  thoughts = [_optional_text(turn, name) for name in _THOUGHT_FIELDS]
  content = fields.get(turn, content_field)
  parts = [f"<think>{text}</think>" for text in thoughts if text]
  items = list[Item]()
  for part in [*parts, *(content if isinstance(content, list) else [content])]:
    if isinstance(part, str):
      part = {"type": "text", "text": part}
    if is_image_part(part):
      items.append(listed.take(part.get("index")) if is_empty(part) else StoredImage(where, part))
    elif _part_type(part) in ("text", "input_text", "output_text"):
      first, *rest = _text(part, "text").split(IMAGE_MARK)
      items += [first, *(item for text in rest for item in (listed.take(), text))]
    else:
      raise ValueError(f"expected text or a picture; got {part!r:.60}")
  return Turn(speaker, items)


def _read_steps(record: Record) -> Conversation:
  """Reads a row with a `prompt`, a list of `steps` and an `answer`."""
  trace = list[Item]()
  steps = list_in_field(record, "steps", dict) if record.get("steps") else []
  for number, step in enumerate(map(lower_keys, steps), 1):
    with files.errors_at(f"step {number}"):
      if odd := sorted(set(step) - set(_STEP_FIELDS)):
        raise ValueError(f"unknown field {odd[0]!r:.40}; a step may have {', '.join(_STEP_FIELDS)}")
      drawn = [x._replace(field=f"step {number}, {x.field}") for x in _optional_images(step)]
      items: list[Item] = [_optional_text(step, "text"), *drawn, _optional_text(step, "caption")]
      if not any(items):
        raise ValueError("it needs a 'text', an 'image', or both")
      trace += items
  question = insert_images(_text(record, "prompt"), _optional_images(record))
  return Conversation(
    [Turn(Speaker.USER, question), Turn(Speaker.MODEL, trace)],
    fields.text_or_number(record, "answer"),
  )


def _optional_images(record: Record) -> list[StoredImage]:
  names = (name for name in ("image", "images") if not is_empty(record.get(name)))
  return [image for name in names for image in images_in_field(record, name)]


def insert_images(question: str, given: Sequence[Any]) -> list[Any]:
  """Returns a question's texts with an image at each mark. Images with no mark come last."""
  first, *rest = question.split(IMAGE_MARK)
  if len(rest) > len(given):
    raise ValueError(f"a picture is missing: the question marks {len(rest)}, and has {len(given)}")
  pairs = itertools.zip_longest(given, rest, fillvalue="")
  return [first, *(item for pair in pairs for item in pair)]


def _numbered_fields(record: Record, start: str) -> list[str]:
  """Returns the non-empty fields whose names are the pattern `start` and a number, in order."""
  names = (name for name in record if re.fullmatch(rf"{start}\d{{1,9}}", name))
  return sorted((name for name in names if not is_empty(record[name])), key=_field_number)


def _field_number(name: str) -> int:
  return int(name.rpartition("_")[2])


def images_in_field(record: Record, name: str) -> list[StoredImage]:
  """Returns the images of a field that holds one, or a list of them."""
  values = fields.get(record, name)
  values = values if isinstance(values, list) else [values]
  return [StoredImage(f"{name}, picture {number}", value) for number, value in enumerate(values, 1)]


def list_in_field(record: Record, name: str, kind: type) -> list[Any]:
  """Returns a field's list of `kind`. A list of objects may also be stored as JSON text."""
  text = record.get(name)
  if kind is dict and isinstance(text, str) and text.lstrip().startswith("["):
    with files.errors_at(f"the field {name!r}"):
      record = {name: files.parse_json(text)}
  return fields.get(record, name, list, of=kind)


def _text(record: Record, name: str) -> str:
  return fields.get(record, name, str)


def _optional_answer(record: Record) -> str | None:
  return None if is_empty(record.get("answer")) else fields.text_or_number(record, "answer")


def _optional_text(record: Record, name: str) -> str:
  return "" if is_empty(record.get(name)) else _text(record, name)


LAYOUTS = (
  ZEBRA := RowLayout(
    "Zebra-CoT",
    "Question, Text Reasoning Trace and Final Answer",
    "text reasoning trace|final answer|problem_image_1",
    r"question|(problem|reasoning)_image_\d+",
    _read_zebra,
  ),
  RowLayout(
    "ThinkMorph",
    "question, answer, problem_image_0 and resoning_thought_0",
    r"rea?soning_thought_\d+|problem_image_0|full_text_only_thought",
    r"question|answer|(problem|reasoning)_image_\d+",
    _read_thinkmorph,
  ),
  BAGEL := RowLayout(
    "BAGEL",
    "instruction_list, image_list and output_text_list",
    "instruction_list|output_text_list",
    "image_list|num_input_images|answer",
    _read_bagel,
  ),
  CHAT := RowLayout(
    "chat",
    "messages or conversations",
    "messages|conversations",
    "images?|answer|system|system_prompt|tools",
    _read_chat,
  ),
  STEPS := RowLayout(
    "steps", "prompt, images, steps and answer", "prompt", "images?|steps|answer", _read_steps
  ),
)
