"""What each arm shows the model. The four stepwise methods differ in the event alone."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mvot_jax.environments.mathworld.stories import State, Story, Transfer
from mvot_jax.episode import Frame

WHOLE = ("cot", "voi")
SQUARE = ("text_mm", "text_signed", "vis_named", "vis_mm")  # Modality by explicit sign.
TRAINED = ("words_mm", "drawn_mm")  # For small models trained on mathworld, which read no JSON.
ORACLE = "oracle"

_PICTURED = ("voi", "vis_named", "vis_mm")
_CONTROLS = {
  "blank": _PICTURED,
  "true_state": (*SQUARE, *TRAINED),
  "history": SQUARE,
  "raw": (*WHOLE, *SQUARE),
}
_TEXT_CONTROLS = ("text_signed", "text_mm+true_state", "text_mm+history", "cot+raw", "text_mm+raw")
_PAPER = ("cot", "text_mm", "vis_mm", "voi", ORACLE)
_GROUPS = {
  "paper": _PAPER,
  "text": ("cot", "text_mm", *_TEXT_CONTROLS),
  "all": (*_PAPER, *_TEXT_CONTROLS, "vis_named", "vis_mm+blank", "vis_mm+true_state", "voi+blank"),
}


@dataclasses.dataclass(frozen=True)
class Arm:
  method: str
  controls: tuple[str, ...] = ()

  def __str__(self) -> str:
    return "+".join([self.method, *self.controls])

  @property
  def shows_pictures(self) -> bool:
    return self.method in _PICTURED


def read_arm(name: str) -> Arm:
  method, *controls = name.split("+")
  if method not in (known := (*WHOLE, *SQUARE, *TRAINED, ORACLE)):
    raise ValueError(f"unknown method {method!r}; choose from {', '.join([*known, *_GROUPS])}")
  for control in controls:
    if control not in _CONTROLS:
      raise ValueError(f"unknown control {control!r}; choose from {', '.join(_CONTROLS)}")
    if method not in _CONTROLS[control]:
      raise ValueError(f"+{control} is for {', '.join(_CONTROLS[control])}, not {method}")
  return Arm(method, tuple(control for control in _CONTROLS if control in controls))


def read_arms(names: Sequence[str]) -> list[Arm]:
  """Those most likely to be refused come last, so that the others are finished by then."""
  lowered = (name.lower().replace("-", "_") for name in names)
  arms = [read_arm(name) for given in lowered for name in _GROUPS.get(given, [given])]
  if Arm(ORACLE) in arms:
    arms += [Arm("text_mm"), Arm("vis_mm")]
  return sorted(dict.fromkeys(arms), key=lambda arm: ("raw" in arm.controls, arm.shows_pictures))


Part = str | Frame

_FIRST = (
  'Describe the sentence as one JSON object with exactly the keys "agent", "quantity", "entity", '
  '"attribute" and "unit". Use "" where a key does not apply.'
)
_UPDATE = (
  "You keep track of what one person, the agent, holds. Below are the current state and the next "
  "event. Work out how the event changes the agent's quantity. Reply with the updated JSON object, "
  "with the same keys, and with the quantity as a plain number."
)
_WHOLE_PICTURE = (
  "The picture shows a quantity, and each change to it in turn. Answer from the picture, "
  "reasoning step by step."
)


@dataclasses.dataclass(frozen=True)
class Prompt:
  """`history` is earlier prompts with their replies. A raw prompt gets no chat template."""

  parts: Sequence[Part]
  history: Sequence[tuple[Sequence[Part], str]] = ()
  is_raw: bool = False
  sample: int = 0  # Prompts that differ only in this get independent replies.

  @property
  def flat(self) -> list[Part]:
    earlier = (part for parts, reply in self.history for part in (*parts, f"\n{reply}\n\n"))
    return [*earlier, *self.parts]

  @property
  def pictures(self) -> list[Frame]:
    return [part for part in self.flat if not isinstance(part, str)]

  @property
  def text(self) -> str:
    return "".join(part for part in self.flat if isinstance(part, str))


def whole(arm: Arm, story: Story) -> list[Part]:
  if arm.method == "cot":
    return [" ".join([*story.sentences, story.question])]
  return [_shown(arm, whole_story(story)), f"{_WHOLE_PICTURE}\nQ: {story.question}\nA:"]


def step(arm: Arm, story: Story, number: int, state: Mapping[str, Any]) -> list[Part]:
  if not number:
    return [f"{_FIRST}\nSentence: {story.opening}"]
  transfer = story.transfers[number - 1]
  text = f"{_UPDATE}\nState: {json.dumps(state, ensure_ascii=False)}\nEvent: "
  if arm.method == "text_mm":
    return [text + transfer.sentence]
  if arm.method == "text_signed":
    return [f"{text}{story.first.agent}'s {story.first.things} change by {transfer.change:+d}."]
  draw = signed_step if arm.method == "vis_mm" else named_step
  return [_shown(arm, draw(story.first, transfer)), f"{text}See the picture."]


def _shown(arm: Arm, picture: Frame) -> Frame:
  """A blank has the picture's size, and so its number of tokens."""
  return np.full_like(picture, 255) if "blank" in arm.controls else picture


_WIDTH, _STEP_HEIGHT = 512, 224
_BOX_WIDTH, _BOX_HEIGHT = 168, 84
_CHAIN_PITCH, _CHAIN_ROWS = 156, 4
_INK, _FILL = "#14181f", "#e8eefb"

_Point = tuple[float, float]


def signed_step(first: State, transfer: Transfer) -> Frame:
  """The paper's picture: two unknown quantities, linked by the signed change."""
  boxes = [(f"{first.agent}, {when}", "?") for when in ("before", "after")]
  return _step(boxes, f"{transfer.change:+d}", first.things)


def named_step(first: State, transfer: Transfer) -> Frame:
  """Says what the sentence says: who hands how many to whom. The sign is left to infer."""
  people = [transfer.other or "Someone", first.agent]
  boxes = [("", name) for name in (people if transfer.change > 0 else people[::-1])]
  return _step(boxes, f"gives {abs(transfer.change)}", first.things)


def whole_story(story: Story) -> Frame:
  """The first quantity and every change, as a chain that winds down and up the columns."""
  places = [divmod(step, _CHAIN_ROWS) for step in range(story.depth + 1)]
  centres = [
    (128 + 300 * col, 72 + _CHAIN_PITCH * (_CHAIN_ROWS - 1 - row if col % 2 else row))
    for col, row in places
  ]
  width, height = (max(axis) for axis in zip(*centres, strict=True))
  sheet = _Sheet(max(_WIDTH // 2, width + 128), height + 112)
  for step, centre in enumerate(centres):
    when = "at first" if not step else "at the end" if step == story.depth else "then"
    sheet.box(centre, f"{story.first.agent}, {when}", "?" if step else str(story.first.quantity))
  for start, end, transfer in zip(centres, centres[1:], story.transfers, strict=False):
    sheet.link(start, end, f"{transfer.change:+d}")
  sheet.text((sheet.image.width / 2, height + 80), story.first.things, 24, _WIDTH // 2)
  return np.asarray(sheet.image)


def _step(boxes: list[tuple[str, str]], label: str, things: str) -> Frame:
  sheet = _Sheet(_WIDTH, _STEP_HEIGHT)
  left, right = (100, 96), (_WIDTH - 100, 96)
  for centre, (title, content) in zip((left, right), boxes, strict=True):
    sheet.box(centre, title, content)
  sheet.link(left, right, label)
  sheet.text((_WIDTH / 2, 184), things, 28, _WIDTH)
  return np.asarray(sheet.image)


class _Sheet:
  def __init__(self, width: int, height: int):
    self.image = Image.new("RGB", (width, height), "white")
    self._draw = ImageDraw.Draw(self.image)

  def text(self, centre: _Point, text: str, size: float, room: float) -> None:
    size *= min(1, (room - 12) / max(1, ImageFont.load_default(size).getlength(text)))
    self._draw.text(centre, text, _INK, ImageFont.load_default(max(size, 1)), anchor="mm")

  def box(self, centre: _Point, title: str, content: str) -> None:
    (x, y), across, down = centre, _BOX_WIDTH / 2, _BOX_HEIGHT / 2
    self._draw.rounded_rectangle((x - across, y - down, x + across, y + down), 10, _FILL, _INK, 3)
    self.text((x, y - 22), title, 20, _BOX_WIDTH)
    self.text((x, y + 14 * bool(title)), content, 40, _BOX_WIDTH)

  def link(self, start: _Point, end: _Point, label: str) -> None:
    """An arrow between two boxes in a row or a column."""
    length = math.dist(start, end)
    along = np.subtract(end, start) / length
    aside, gap = np.abs(along[::-1]), 4 + np.abs(along) @ (_BOX_WIDTH / 2, _BOX_HEIGHT / 2)
    tail, tip = start + gap * along, end - gap * along
    self._draw.line([tuple(tail), tuple(tip - 14 * along)], _INK, 4)
    barbs = [tip - 18 * along + side * aside for side in (-10, 10)]
    self._draw.polygon([tuple(point) for point in (tip, *barbs)], _INK)
    x, y = (tail + tip) / 2 + aside * (52, -30)
    self.text((x, y), label, 38, 136)
