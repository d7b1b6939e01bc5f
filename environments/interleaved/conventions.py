"""What other trainers and libraries mean by a row, rewritten in the plain terms of the layouts."""

import json
import mimetypes
import re
from typing import Any

from mvot_jax.environments.interleaved import layouts
from mvot_jax.environments.interleaved.layouts import IMAGE_MARK, Record
from mvot_jax.io import fields, files

_FILE_NAME = re.compile(r"(?:(.+)_)?file_name(s?)")
_THOUGHT_NUMBER = re.compile(r"THOUGHT ?\d{1,9} ?: ?")
_OTHER_MARK = re.compile(r"(?i)<image|\[reasoning_image")  # Of a form that is unknown here.
_ROLES = {"developer": "system", "function_call": "assistant", "tool_call": "assistant"}
_ROLES |= dict.fromkeys(("function", "function_response", "tool_response", "ipython"), "tool")
# The field by which each trainer keeps a turn out of its loss, and the value that does so.
_LOSS_SWITCHES = dict.fromkeys(("weight", "loss", "loss_mask", "train", "training"), False)
_LOSS_SWITCHES["masked"] = True
_TRUTHS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


def applied(layout: layouts.Layout, record: Record) -> Record:
  """Returns the record as `layout` is to read it. Its field names must be in lower case."""
  record = _with_named_files(record)
  for name in ("messages", "conversations", "steps", "images", "image", "image_list"):
    if name in record:
      record[name] = _as_list_of_objects(record[name])
  rewrite = {layouts.ZEBRA: _zebra, layouts.BAGEL: _bagel, layouts.CHAT: _chat}.get(layout)
  return rewrite(record) if rewrite else record


def names_files(record: Record) -> bool:
  """Whether it is a row of the metadata of one of Hugging Face's image folders."""
  return "image" not in record and any(map(_FILE_NAME.fullmatch, record))


def _with_named_files(record: Record) -> dict[str, Any]:
  """In an image folder `file_name` is the column `image`, and `x_file_name` the column `x`.

  Beside the row's own pictures, or as the name of a document, it only says where the row is from.
  """
  found = dict(record)
  for name, value in record.items():
    if not (match := _FILE_NAME.fullmatch(name)) or _names_a_document(value):
      continue
    rivals = [match[1]] if match[1] else ["image", "images"]
    if all(layouts.is_empty(record.get(rival)) for rival in rivals):
      found |= {rival: None for rival in rivals if rival in record}
      found[match[1] or f"image{match[2]}"] = value
  return found


def _names_a_document(value: Any) -> bool:
  kind = mimetypes.guess_type(value)[0] if isinstance(value, str) else None
  return bool(kind and kind.startswith(("text/", "application/")))


def _as_list_of_objects(value: Any) -> Any:
  """`datasets` stores a `Sequence` of objects as one object of lists."""
  if not isinstance(value, dict):
    return value
  columns = {name: column for name, column in value.items() if column is not None}
  if not columns or not all(isinstance(column, list) for column in columns.values()):
    return value
  if len(set(map(len, columns.values()))) > 1:
    raise ValueError(f"the lists {', '.join(columns):.80} are not all of one length")
  return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _zebra(record: dict[str, Any]) -> Record:
  """Its authors' loader drops the thoughts' numbers, and the pictures that no mark places."""
  trace = fields.get(record, "text reasoning trace", str)
  marked = {x.lower() for x in layouts.ZEBRA_MARK.findall(f"{record.get('question')} {trace}")}
  if not _OTHER_MARK.search(layouts.ZEBRA_MARK.sub("", trace)):  # Or the layout refuses the row.
    record |= {x: None for x in record if x.startswith("reasoning_image_") and x not in marked}
  return record | {"text reasoning trace": _THOUGHT_NUMBER.sub("", trace)}


def _bagel(record: dict[str, Any]) -> Record:
  """Its authors' loader gives the first picture, and has one drawn after each text."""
  if record.get("num_input_images") is not None:
    return record
  outputs = fields.get(record, "output_text_list", list, of=str)
  count = len(layouts.pictures_in(record, "image_list"))
  drawn = "".join(outputs).count("<image_start>")
  placed = "".join(fields.get(record, "instruction_list", list, of=str)).count(IMAGE_MARK)
  if count == len(outputs) + 1 and drawn in (0, len(outputs)) and placed <= 1:
    return record | {"num_input_images": 1}
  return record


def _chat(record: dict[str, Any]) -> Record:
  field, turns = layouts.turns_field(record), []
  for number, turn in enumerate(layouts.list_in(record, field, dict), 1):
    with files.within(f"{field}, turn {number}"):
      turns.append(_turn(layouts.lowered(turn), number))
  if _marks_repeat_parts(turns, layouts.ListedPictures(record).count):
    turns = [turn | {"content": _parts_at_marks(turn["content"])} for turn in turns]
  preamble = [_parts(record.get(name)) for name in ("system", "system_prompt")]
  if tools := _decoded(record.get("tools")):
    preamble.append([f"<tools>{_as_json(tools)}</tools>"])
  said = [turn["content"] for turn in turns if turn["role"] == "system"]
  system = [part for parts in preamble if parts not in said for part in parts]
  if any(system):
    turns.insert(0, {"role": "system", "content": system, layouts.TURN_NUMBER: 0})
  return record | {field: turns}


def _turn(turn: dict[str, Any], number: int) -> dict[str, Any]:
  """Returns it with a `role` that the layout knows, and a list of parts as its `content`."""
  who, what = layouts.turn_fields(turn)
  role = fields.get(turn, who, str).strip().lower()
  calls = _parts(_as_list_of_objects(_decoded(turn.get("tool_calls") or turn.get("function_call"))))
  if not calls and fields.get(turn, what) is None:
    fields.get(turn, what, str)
  parts = _parts(_as_list_of_objects(turn.get(what)))
  if role in ("function_call", "tool_call"):
    parts, calls = [], [*map(_decoded, parts), *calls]
  role = _ROLES.get(role, role)
  if role in ("tool", "observation"):
    parts = [_as_json(_without_nulls(x)) if _is_plain_object(x) else x for x in parts]
  if role in layouts.GENERATED_ROLES and not _is_learned(turn):
    role = layouts.UNLEARNED_ROLE
  content = [*parts, *map(_call_in_words, calls)]
  return turn | {"from": None, "role": role, "content": content, layouts.TURN_NUMBER: number}


def _parts(content: Any) -> list[Any]:
  if isinstance(content, int | float) and content == content:  # NaN stands for a missing value.
    return [json.dumps(content)]
  if content is None or content != content:
    return []
  return content if isinstance(content, list) else [content]


def _is_plain_object(part: Any) -> bool:
  """Whether it is data, such as a tool's result, and not a part with words or a picture."""
  if not isinstance(part, dict):
    return False
  return not (part.get("type") or part.get("text")) and layouts.is_empty(part)


def _is_learned(turn: Record) -> bool:
  for name, switches_off in _LOSS_SWITCHES.items():
    if layouts.is_empty(value := turn.get(name)):
      continue
    if (truth := _TRUTHS.get(str(value).strip().lower())) is None:
      raise ValueError(f"a turn is learned or not, so {name!r} must be 0 or 1; got {value!r:.40}")
    if truth == switches_off:
      return False
  return True


def _call_in_words(call: Any) -> str:
  """Writes a call to a tool as Qwen's and Hermes's chat templates do."""
  if isinstance(call, dict):
    function = _decoded(call.get("function")) or call
    if isinstance(function, dict) and "name" in function:
      call = {"name": function["name"], "arguments": _decoded(function.get("arguments"))}
  return f"<tool_call>{call if isinstance(call, str) else _as_json(call)}</tool_call>"


def _decoded(value: Any) -> Any:
  """Tools and their arguments are often kept as JSON text, in which a null is meant."""
  if not isinstance(value, str):
    return _without_nulls(value)
  try:
    return files.parse_json(value)
  except ValueError:
    return value or None


def _as_json(value: Any) -> str:
  return json.dumps(value, ensure_ascii=False, default=str)


def _without_nulls(value: Any) -> Any:
  """Parquet gives each object the fields of all the others, as nulls."""
  if isinstance(value, dict):
    return {name: _without_nulls(item) for name, item in value.items() if item is not None}
  return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _marks_repeat_parts(turns: list[dict[str, Any]], listed: int) -> bool:
  """Whether an image part and an `<image>` in one turn stand for one picture, and not for two."""
  parts = [part for turn in turns for part in turn["content"]]
  shown = [part for part in parts if layouts.is_picture_part(part)]
  marks = sum(_text_of(part).count(IMAGE_MARK) for part in parts)
  empty = sum(map(layouts.is_empty, shown))
  return listed < marks + empty or listed == marks == len(shown)


def _parts_at_marks(parts: list[Any]) -> list[Any]:
  """Moves each image part to its mark, if the turn has as many of the one as of the other."""
  shown = [part for part in parts if layouts.is_picture_part(part)]
  if not shown or len(shown) != sum(_text_of(part).count(IMAGE_MARK) for part in parts):
    return parts
  waiting, moved = iter(shown), list[Any]()
  for part in parts:
    if IMAGE_MARK in _text_of(part):
      first, *rest = _text_of(part).split(IMAGE_MARK)
      moved += [first, *(item for text in rest for item in (next(waiting), text))]
    elif not layouts.is_picture_part(part):
      moved.append(part)
  return moved


def _text_of(part: Any) -> str:
  text = part.get("text") if isinstance(part, dict) and not layouts.is_picture_part(part) else part
  return text if isinstance(text, str) else ""
