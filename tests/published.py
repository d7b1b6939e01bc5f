"""Small sets in the published layouts, all of the same made-up examples."""

import base64
import io
import itertools
import json
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

COLOURS = {
  "red": (220, 30, 30),
  "green": (30, 160, 60),
  "blue": (30, 60, 220),
  "gold": (240, 200, 0),
}
LAYOUTS = ("zebra", "thinkmorph", "bagel", "messages", "inline", "conversations", "steps")


class Example(NamedTuple):
  question: str
  given: list
  thoughts: list  # One before each drawn picture, and one after the last.
  drawn: list
  answer: str


def picture(colour, place, shape=(32, 64), kind="PNG"):
  pixels = np.full((*shape, 3), 245, np.uint8)
  pixels[: shape[0] // 2, place * shape[1] // 4 : (place + 1) * shape[1] // 4] = COLOURS[colour]
  Image.fromarray(pixels).save(buffer := io.BytesIO(), kind)
  return buffer.getvalue()


def examples():
  """Two views; pictures in a row; words alone; and answers that `The answer is X.` cannot hold."""
  return [
    Example(
      "Where does the red block go?",
      [picture("red", 0)],
      ["The answer is not clear. Push it.", "It moved."],
      [picture("red", 1)],
      "One step. To the right",
    ),
    Example(
      "Do the two views agree? ♞",
      [picture("green", 0), picture("green", 2, (48, 48), "JPEG")],
      ["Turn the first.", "", "They do."],
      [picture("green", 1), picture("green", 2)],
      "yes",
    ),
    Example("Name the <b>colour</b>.", [picture("blue", 3)], ["Look at it."], [], "blue,\nI think"),
  ]


def _struct(data):
  return {"bytes": data, "path": None}


def zebra(x, _):
  def mark(name):
    return f"<image_start>[{name}]<image_end>"

  named = {f"problem_image_{n}": data for n, data in enumerate(x.given, 1)}
  question = " ".join([x.question, *map(mark, named)])
  drawn = {f"reasoning_image_{n}": data for n, data in enumerate(x.drawn, 1)}
  trace = "\n\n".join(f"{a} {b}" for a, b in zip(x.thoughts, [*map(mark, drawn), ""], strict=True))
  texts = {"Question": question, "Text Reasoning Trace": trace, "Final Answer": x.answer}
  return texts | {name: _struct(data) for name, data in (named | drawn).items()}


def thinkmorph(x, _):
  row = {"pid": x.question[:4], "question": x.question, "answer": x.answer}
  row |= {f"problem_image_{n}": _struct(data) for n, data in enumerate(x.given)}
  row |= {f"resoning_thought_{n}": text for n, text in enumerate(x.thoughts)}
  row |= {f"reasoning_image_{n}": _struct(data) for n, data in enumerate(x.drawn)}
  return row | {"full_text_only_thought": "In words alone."}


def bagel(x, _):
  outputs = [f"<image_end><think>{text}</think><image_start>" for text in x.thoughts]
  outputs[0] = outputs[0].removeprefix("<image_end>")
  outputs[-1] = outputs[-1].removesuffix("<image_start>") + f"<answer>{x.answer}</answer>"
  return {
    "instruction_list": [x.question],
    "image_list": x.given + x.drawn,
    "output_text_list": outputs,
  }


def _turns(x, part):
  asked = [{"type": "text", "text": x.question}, *map(part, x.given)]
  replied = [{"type": "text", "text": x.thoughts[0]}]
  for data, text in zip(x.drawn, x.thoughts[1:], strict=True):
    replied += [part(data), {"type": "text", "text": text}]
  replied.append({"type": "text", "text": f"<answer>{x.answer}</answer>"})
  return [{"role": "user", "content": asked}, {"role": "assistant", "content": replied}]


def messages(x, _):
  turns = _turns(x, lambda _: {"type": "image"})
  return {"messages": turns, "images": list(map(_struct, x.given + x.drawn))}


def inline(x, _):
  def part(data):
    return {"type": "image", "image": f"data:image/png;base64,{base64.b64encode(data).decode()}"}

  return {"messages": _turns(x, part)}


def conversations(x, save):
  asked = {"from": "human", "value": x.question + "\n<image>" * len(x.given)}
  replied = {"from": "gpt", "value": "<image>".join(x.thoughts) + f"<answer>{x.answer}</answer>"}
  return {"conversations": [asked, replied], "image": list(map(save, x.given + x.drawn))}


def steps(x, save):
  listed = [{"text": text} if text else None for text in x.thoughts]
  for number, data in enumerate(x.drawn):
    listed.insert(2 * number + 1, {"image": save(data)})
  row = {"prompt": x.question, "images": list(map(save, x.given)), "answer": x.answer}
  return row | {"steps": list(filter(None, listed))}


def rows_of(layout, folder, given=None):
  def save(data):
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    name = f"pictures/{len([*(folder / 'pictures').iterdir()])}.png"
    (folder / name).write_bytes(data)
    return name

  return [globals()[layout](example, save) for example in given or examples()]


def write(rows, path, **options):
  path.parent.mkdir(parents=True, exist_ok=True)
  if path.suffix == ".parquet":
    names = sorted({name for row in rows for name in row})
    pq.write_table(pa.table({x: [row.get(x) for row in rows] for x in names}), path, **options)
  else:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
  return path


def write_set(layout, folder, given=None):
  suffix = "jsonl" if layout in ("inline", "conversations", "steps") else "parquet"
  return write(rows_of(layout, folder, given), folder / f"train-00000-of-00001.{suffix}")


def chat(*said, **columns):
  """A row in which the user and the assistant take turns. A turn may be given as a whole."""
  roles = itertools.cycle(["user", "assistant"])
  turns = [x if isinstance(x, dict) else {"role": next(roles), "content": x} for x in said]
  return {"messages": turns, **columns}
