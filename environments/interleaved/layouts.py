"""The published layouts. Each turns a record into a conversation; docs/interleaved.md has them."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mvot_jax.environments import fields, files
from mvot_jax.environments.interleaved import pictures

IMAGE_MARK = "<image>"
_ZEBRA_MARK = re.compile(r"<image_start>\s*\[?(\w+)\]?\s*<image_end>")
_IMAGE_MARKS = re.compile(r"<image_(?:start|end)>")
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_STEP_FIELDS = ("text", "image", "images", "caption")
_GIVEN_ROLES = ("system", "user", "human", "tool", "observation")
_GENERATED_ROLES = ("assistant", "gpt", "model")

Record = Mapping[str, Any]


class Stored(NamedTuple):
  """A picture as the row has it."""

  field: str
  value: Any


Item = str | Stored


class Turn(NamedTuple):
  generated: bool
  items: Sequence[Item]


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
    pattern = f"id|pid|{self.telltale}|{self.others}"
    return [name for name in record if not re.fullmatch(pattern, name.strip().lower())]


def layout_of(record: Any) -> Layout:
  names = list(fields.as_object(record, ["a layout's fields"]))
  if layout := find_layout(record):
    return layout
  needs = "; ".join(f"{layout.name} needs {layout.needs}" for layout in LAYOUTS)
  raise ValueError(f"the columns {', '.join(names):.200} are those of no known layout: {needs}")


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
    for index, piece in enumerate(_ZEBRA_MARK.split(_text(record, field))):
      if index % 2 and pictures.is_empty(record.get(piece := piece.lower())):
        raise ValueError(f"{field!r} marks the picture {piece}, which is missing")
      unused.pop(piece, None)
      yield Stored(piece, record[piece]) if index % 2 else piece

  question, trace = list(items("question")), list(items("text reasoning trace"))
  if unmarked := [name for name in unused if name.startswith("reasoning")]:
    raise ValueError(f"no mark in the trace gives the place of {unmarked[0]}")
  question += [Stored(name, record[name]) for name in unused]
  return Conversation(
    [Turn(False, question), Turn(True, trace)], fields.text_or_number(record, "final answer")
  )


def _thinkmorph(record: Record) -> Conversation:
  if pictures.is_empty(fields.get(record, "problem_image_0")):
    raise ValueError("the picture problem_image_0 is missing")
  given = [Stored(name, record[name]) for name in _numbered(record, "problem_image_")]
  thoughts, drawn = _numbered(record, "rea?soning_thought_"), _numbered(record, "reasoning_image_")
  if not thoughts:
    fields.get(record, "resoning_thought_0")
  trace = [
    _IMAGE_MARKS.sub("\n", _text(record, name)) if name in thoughts else Stored(name, record[name])
    for name in sorted([*thoughts, *drawn], key=_number)  # Stable: a thought before its picture.
  ]
  question = Turn(False, with_pictures(_text(record, "question"), given))
  words = _optional_text(record, "full_text_only_thought")
  return Conversation(
    [question, Turn(True, trace)],
    fields.text_or_number(record, "answer"),
    _IMAGE_MARKS.sub("\n", words) or None,
  )


def _bagel(record: Record) -> Conversation:
  outputs, stored = _list(record, "output_text_list", str), _pictures(record, "image_list")
  if not 0 < len(outputs) <= len(stored):
    raise ValueError(
      f"{len(outputs)} output texts need the problem's picture and one between each two; "
      f"image_list has {len(stored)}"
    )
  # Or a picture that the model is to draw would be taken for a given one.
  if (marks := "".join(outputs).count("<image_start>")) not in (0, len(outputs) - 1):
    raise ValueError(
      f"{len(outputs)} output texts have {marks} <image_start>, not one between each"
    )
  given, trace = len(stored) - len(outputs) + 1, list[Item]()
  for index, text in enumerate(outputs):
    trace += [_IMAGE_MARKS.sub("\n", text), *stored[given + index :][:1]]
  question = with_pictures("\n".join(_list(record, "instruction_list", str)), stored[:given])
  return Conversation([Turn(False, question), Turn(True, trace)])


class _Listed:
  """The pictures that a chat lists apart from its turns."""

  def __init__(self, record: Record):
    self._field = "image" if record.get("images") is None and "image" in record else "images"
    self._all = _pictures(record, self._field) if record.get(self._field) else []
    self._placed = set[int]()

  def take(self, index: Any = None) -> Stored:
    index = len(self._placed) if index is None else index
    if index not in range(len(self._all)):
      raise ValueError(f"a picture is missing: {self._field!r} has only {len(self._all)}")
    self._placed.add(index)
    return self._all[int(index)]

  def unplaced(self, inline: int) -> list[Stored]:
    """With no marks at all, they belong to the question, unless they repeat those in the turns."""
    left = [x for n, x in enumerate(self._all) if n not in self._placed]
    left = [x for x in left if not pictures.is_empty(x.value)]
    if not self._placed and inline in (0, len(left)):
      return [] if inline else left
    if left:
      raise ValueError(f"no mark gives the place of {left[0].field}")
    return []


def _chat(record: Record) -> Conversation:
  is_messages = record.get("messages") is not None or "conversations" not in record
  field, listed = "messages" if is_messages else "conversations", _Listed(record)
  turns, inline = [], 0
  for number, given in enumerate(_list(record, field, dict), 1):
    with files.within(where := f"{field}, turn {number}"):
      turns.append(_turn(lowered(given), where, listed))
    inline += sum(isinstance(x, Stored) and x.field == where for x in turns[-1].items)
  first = next((index for index, turn in enumerate(turns) if turn.generated), 0)
  turns.insert(first, Turn(False, listed.unplaced(inline)))
  is_stated = not pictures.is_empty(record.get("answer"))
  return Conversation(turns, fields.text_or_number(record, "answer") if is_stated else None)


def _turn(turn: Record, where: str, listed: _Listed) -> Turn:
  who, what = ("from", "value") if turn.get("from") else ("role", "content")
  if (role := _text(turn, who).strip().lower()) not in (*_GIVEN_ROLES, *_GENERATED_ROLES):
    known = ", ".join((*_GIVEN_ROLES, *_GENERATED_ROLES))
    raise ValueError(f"unknown role {role!r:.40}; choose from {known}")
  thoughts = [_optional_text(turn, name) for name in _THOUGHT_FIELDS]
  content = fields.get(turn, what)
  parts = [f"<think>{text}</think>" for text in thoughts if text]
  items = list[Item]()
  for part in [*parts, *(content if isinstance(content, list) else [content])]:
    if isinstance(part, str):
      part = {"type": "text", "text": part}
    kind = isinstance(part, dict) and (
      part.get("type") or ("text" if part.get("text") else "image")
    )
    if str(kind).lower() in ("image", "image_url", "input_image"):
      items.append(
        listed.take(part.get("index")) if pictures.is_empty(part) else Stored(where, part)
      )
    elif str(kind).lower() in ("text", "input_text", "output_text"):
      first, *rest = _text(part, "text").split(IMAGE_MARK)
      items += [first, *(item for text in rest for item in (listed.take(), text))]
    else:
      raise ValueError(f"expected text or a picture; got {part!r:.60}")
  return Turn(role in _GENERATED_ROLES, items)


def _steps(record: Record) -> Conversation:
  trace = list[Item]()
  for number, given in enumerate(_list(record, "steps", dict) if record.get("steps") else (), 1):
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
    [Turn(False, question), Turn(True, trace)], fields.text_or_number(record, "answer")
  )


def _any_pictures(record: Record) -> list[Stored]:
  names = (name for name in ("image", "images") if not pictures.is_empty(record.get(name)))
  return [picture for name in names for picture in _pictures(record, name)]


def with_pictures(question: str, given: Sequence[Any]) -> list[Any]:
  """Each takes the place of a mark. Those that have none follow the question."""
  first, *rest = question.split(IMAGE_MARK)
  if len(rest) > len(given):
    raise ValueError(f"a picture is missing: the question marks {len(rest)}, and has {len(given)}")
  pairs = zip(given, [*rest, *[""] * len(given)], strict=False)
  return [first, *(item for pair in pairs for item in pair)]


def _numbered(record: Record, start: str) -> list[str]:
  names = (name for name in record if re.fullmatch(rf"{start}\d{{1,9}}", name))
  return sorted((name for name in names if not pictures.is_empty(record[name])), key=_number)


def _number(name: str) -> int:
  return int(name.rpartition("_")[2])


def _pictures(record: Record, name: str) -> list[Stored]:
  values = fields.get(record, name)
  values = values if isinstance(values, list) else [values]
  return [Stored(f"{name}, picture {number}", value) for number, value in enumerate(values, 1)]


def _list(record: Record, name: str, kind: type) -> list[Any]:
  """A table cannot hold turns of mixed kinds, so some sets keep them as JSON text."""
  if kind is dict and isinstance(text := record.get(name), str) and text.lstrip().startswith("["):
    with files.within(f"the field {name!r}"):
      record = {name: json.loads(text)}
  return fields.get(record, name, list, of=kind)


def _text(record: Record, name: str) -> str:
  return fields.get(record, name, str)


def _optional_text(record: Record, name: str) -> str:
  return "" if pictures.is_empty(record.get(name)) else _text(record, name)


LAYOUTS = (
  Layout(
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
  Layout(
    "BAGEL",
    "instruction_list, image_list and output_text_list",
    "instruction_list|output_text_list",
    "image_list",
    _bagel,
  ),
  Layout("chat", "messages or conversations", "messages|conversations", "images?|answer", _chat),
  STEPS := Layout(
    "steps", "prompt, images, steps and answer", "prompt", "images?|steps|answer", _steps
  ),
)
