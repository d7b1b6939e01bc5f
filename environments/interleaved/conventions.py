"""Other trainers' and libraries' conventions, applied to a record before a layout reads it."""

import json
import mimetypes
import re
from typing import Any

from mvot_jax.environments.interleaved import layouts
from mvot_jax.environments.interleaved.layouts import IMAGE_MARK, Record
from mvot_jax.io import fields, files

_FILE_NAME = re.compile(r"(?:(.+)_)?file_name(s?)")
_THOUGHT_NUMBER = re.compile(r"THOUGHT ?\d{1,9} ?: ?")
_OTHER_MARK = re.compile(r"(?i)<image|\[reasoning_image")  # A mark of a form that we do not know.
_ROLES = {"developer": "system", "function_call": "assistant", "tool_call": "assistant"}
_ROLES |= dict.fromkeys(("function", "function_response", "tool_response", "ipython"), "tool")
# The field by which each trainer keeps a turn out of its loss, and the value that does so.
_LOSS_SWITCHES = dict.fromkeys(("weight", "loss", "loss_mask", "train", "training"), False)
_LOSS_SWITCHES["masked"] = True
_BOOLEANS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


def normalize(layout: layouts.RowLayout, record: Record) -> Record:
  """Rewrites a record into the form that `layout` reads. Its field names must be in lower case."""
  record = _with_named_files(record)
  for name in ("messages", "conversations", "steps", "images", "image", "image_list"):
    if name in record:
      record[name] = _as_list_of_objects(record[name])
  rewrite = {
    layouts.ZEBRA: _normalize_zebra,
    layouts.BAGEL: _normalize_bagel,
    layouts.CHAT: _normalize_chat,
  }.get(layout)
  return rewrite(record) if rewrite else record


def is_image_folder_row(record: Record) -> bool:
  """Returns whether a record is from the metadata of one of Hugging Face's image folders."""
  return "image" not in record and any(map(_FILE_NAME.fullmatch, record))


def _with_named_files(record: Record) -> dict[str, Any]:
  """Returns the record with `file_name` copied to the column `image`, and `x_file_name` to `x`.

  A file name is not copied if the row already has an image in that column, or if it names a
  document. In those cases it only records the row's source.
  """
  found = dict(record)
  for name, value in record.items():
    match = _FILE_NAME.fullmatch(name)
    if not match or _names_a_document(value):
      continue
    columns = [match[1]] if match[1] else ["image", "images"]
    if all(layouts.is_empty(record.get(column)) for column in columns):
      found |= {column: None for column in columns if column in record}
      found[match[1] or f"image{match[2]}"] = value
  return found


def _names_a_document(value: Any) -> bool:
  kind = mimetypes.guess_type(value)[0] if isinstance(value, str) else None
  return bool(kind and kind.startswith(("text/", "application/")))


def _as_list_of_objects(value: Any) -> Any:
  """Turns an object of lists, as `datasets` stores a `Sequence`, into a list of objects."""
  if not isinstance(value, dict):
    return value
  columns = {name: column for name, column in value.items() if column is not None}
  if not columns or not all(isinstance(column, list) for column in columns.values()):
    return value
  if len(set(map(len, columns.values()))) > 1:
    raise ValueError(f"the lists {', '.join(columns):.80} are not all of one length")
  return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _normalize_zebra(record: dict[str, Any]) -> Record:
  """Drops the thoughts' numbers and the unmarked images, as Zebra-CoT's own loader does."""
  trace = fields.get(record, "text reasoning trace", str)
  marked = {x.lower() for x in layouts.ZEBRA_MARK.findall(f"{record.get('question')} {trace}")}
  # If the trace has a mark of an unknown form, the unmarked images stay, so that the layout refuses
  # the row.
  if not _OTHER_MARK.search(layouts.ZEBRA_MARK.sub("", trace)):
    record |= {x: None for x in record if x.startswith("reasoning_image_") and x not in marked}
  return record | {"text reasoning trace": _THOUGHT_NUMBER.sub("", trace)}


def _normalize_bagel(record: dict[str, Any]) -> Record:
  """Sets a missing `num_input_images` to 1 if the row has one more image than output texts.

  BAGEL's own loader reads such a row as one input image, and one generated image after each text.
  The record is left unchanged if its image marks contradict that reading.
  """
  if record.get("num_input_images") is not None:
    return record
  outputs = fields.get(record, "output_text_list", list, of=str)
  count = len(layouts.images_in_field(record, "image_list"))
  drawn = "".join(outputs).count("<image_start>")
  placed = "".join(fields.get(record, "instruction_list", list, of=str)).count(IMAGE_MARK)
  if count == len(outputs) + 1 and drawn in (0, len(outputs)) and placed <= 1:
    return record | {"num_input_images": 1}
  return record


def _normalize_chat(record: dict[str, Any]) -> Record:
  """Normalizes each turn, and adds a system turn for the row's system prompt and tools."""
  field = layouts.turns_field(record)
  turns = []
  for number, turn in enumerate(layouts.list_in_field(record, field, dict), 1):
    with files.errors_at(f"{field}, turn {number}"):
      turns.append(_normalize_turn(layouts.lower_keys(turn), number))
  if _marks_repeat_parts(turns, layouts.ListedImages(record).count):
    turns = [turn | {"content": _move_images_to_marks(turn["content"])} for turn in turns]
  preamble = [_as_parts(record.get(name)) for name in ("system", "system_prompt")]
  if tools := _decode_json(record.get("tools")):
    preamble.append([f"<tools>{_as_json(tools)}</tools>"])
  in_turns = [turn["content"] for turn in turns if turn["role"] == "system"]
  system = [part for parts in preamble if parts not in in_turns for part in parts]
  if any(system):
    turns.insert(0, {"role": "system", "content": system, layouts.TURN_NUMBER: 0})
  return record | {field: turns}


def _normalize_turn(turn: dict[str, Any], number: int) -> dict[str, Any]:
  """Returns a turn with a `role` that the layout knows, and a list of parts as its `content`.

  Tool calls and tool results become text within the content. An assistant turn that is masked out
  of the loss gets the role `UNLEARNED_ROLE`.
  """
  role_field, content_field = layouts.turn_fields(turn)
  role = fields.get(turn, role_field, str).strip().lower()
  calls = _as_parts(
    _as_list_of_objects(_decode_json(turn.get("tool_calls") or turn.get("function_call")))
  )
  if not calls and fields.get(turn, content_field) is None:
    fields.get(turn, content_field, str)  # This raises, with the usual message.
  parts = _as_parts(_as_list_of_objects(turn.get(content_field)))
  if role in ("function_call", "tool_call"):
    calls = [*map(_decode_json, parts), *calls]
    parts = []
  role = _ROLES.get(role, role)
  if role in ("tool", "observation"):
    parts = [_as_json(_without_nulls(x)) if _is_plain_object(x) else x for x in parts]
  if role in layouts.GENERATED_ROLES and not _is_learned(turn):
    role = layouts.UNLEARNED_ROLE
  content = [*parts, *map(_format_tool_call, calls)]
  return turn | {"from": None, "role": role, "content": content, layouts.TURN_NUMBER: number}


def _as_parts(content: Any) -> list[Any]:
  """Returns a turn's content as a list, with a number as text."""
  if content is None or content != content:  # NaN stands for a missing value.
    return []
  if isinstance(content, int | float):
    return [json.dumps(content)]
  return content if isinstance(content, list) else [content]


def _is_plain_object(part: Any) -> bool:
  """Returns whether a part is data, such as a tool's result, and neither text nor an image."""
  if not isinstance(part, dict):
    return False
  return not (part.get("type") or part.get("text")) and layouts.is_empty(part)


def _is_learned(turn: Record) -> bool:
  """Returns whether a turn counts in the loss. It does unless a field such as `weight` masks it."""
  for name, off_value in _LOSS_SWITCHES.items():
    value = turn.get(name)
    if layouts.is_empty(value):
      continue
    switch = _BOOLEANS.get(str(value).strip().lower())
    if switch is None:
      raise ValueError(f"a turn is learned or not, so {name!r} must be 0 or 1; got {value!r:.40}")
    if switch == off_value:
      return False
  return True


def _format_tool_call(call: Any) -> str:
  """Writes a call to a tool as Qwen's and Hermes's chat templates do."""
  if isinstance(call, dict):
    function = _decode_json(call.get("function")) or call
    if isinstance(function, dict) and "name" in function:
      call = {"name": function["name"], "arguments": _decode_json(function.get("arguments"))}
  return f"<tool_call>{call if isinstance(call, str) else _as_json(call)}</tool_call>"


def _decode_json(value: Any) -> Any:
  """Parses a string as JSON, or drops the null fields from a value that is not a string.

  A string that is not JSON is returned unchanged, and an empty string gives None.
  """
  if not isinstance(value, str):
    return _without_nulls(value)
  try:
    return files.parse_json(value)
  except ValueError:
    return value or None


def _as_json(value: Any) -> str:
  return json.dumps(value, ensure_ascii=False, default=str)


def _without_nulls(value: Any) -> Any:
  """Drops null fields at any depth, since parquet gives each object the fields of all others."""
  if isinstance(value, dict):
    return {name: _without_nulls(item) for name, item in value.items() if item is not None}
  return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _marks_repeat_parts(turns: list[dict[str, Any]], listed_count: int) -> bool:
  """Returns whether a chat's `<image>` marks and its image parts refer to the same images.

  They do if the row lists too few images (`listed_count`) for each mark and each empty image part
  to take its own, or if it has equally many listed images, marks and image parts.
  """
  parts = [part for turn in turns for part in turn["content"]]
  images = list(filter(layouts.is_image_part, parts))
  marks = sum(_part_text(part).count(IMAGE_MARK) for part in parts)
  placeholders = list(filter(layouts.is_empty, images))
  return listed_count < marks + len(placeholders) or listed_count == marks == len(images)


def _move_images_to_marks(parts: list[Any]) -> list[Any]:
  """Moves each image part to its `<image>` mark, if the turn has as many image parts as marks."""
  images = [part for part in parts if layouts.is_image_part(part)]
  if not images or len(images) != sum(_part_text(part).count(IMAGE_MARK) for part in parts):
    return parts
  waiting, moved = iter(images), list[Any]()
  for part in parts:
    if IMAGE_MARK in _part_text(part):
      first, *rest = _part_text(part).split(IMAGE_MARK)
      moved += [first, *(item for text in rest for item in (next(waiting), text))]
    elif not layouts.is_image_part(part):
      moved.append(part)
  return moved


def _part_text(part: Any) -> str:
  text = part.get("text") if isinstance(part, dict) and not layouts.is_image_part(part) else part
  return text if isinstance(text, str) else ""
