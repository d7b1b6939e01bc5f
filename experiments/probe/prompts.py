"""The probe's arms, and the words and images that each shows to a model.

An arm is a method, with any controls joined to it by `+`, such as `vis_mm+blank`.
"""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mvot_jax.environments.mathworld.stories import State, Story, Transfer
from mvot_jax.episode import Frame

WHOLE = ("cot", "voi")  # These get the whole story at once.
# These get one sentence at a time, as text or as an image, with or without the change's sign.
STEPWISE = ("text_mm", "text_signed", "vis_named", "vis_mm")
TRAINED = ("words_mm", "drawn_mm")  # These are for small models trained on mathworld.
ORACLE = "oracle"

_VISUAL = ("voi", "vis_named", "vis_mm")
_CONTROLS = {  # The methods that take each control.
  "blank": _VISUAL,
  "true_state": (*STEPWISE, *TRAINED),
  "history": STEPWISE,
  "raw": (*WHOLE, *STEPWISE),
}
_TEXT_CONTROLS = ("text_signed", "text_mm+true_state", "text_mm+history", "cot+raw", "text_mm+raw")
_PAPER = ("cot", "text_mm", "vis_mm", "voi", ORACLE)
_GROUPS = {
  "paper": _PAPER,
  "text": ("cot", "text_mm", *_TEXT_CONTROLS),
  "all": (*_PAPER, *_TEXT_CONTROLS, "vis_named", "vis_mm+blank", "vis_mm+true_state", "voi+blank"),
}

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

_WIDTH, _STEP_HEIGHT = 512, 224
_BOX_WIDTH, _BOX_HEIGHT = 168, 84
_CHAIN_PITCH, _CHAIN_ROWS = 156, 4
_INK, _FILL = "#14181f", "#e8eefb"

Part = str | Frame
_Point = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Arm:
  """One way to put a story to a model: a method and its controls."""

  method: str
  controls: tuple[str, ...] = ()

  def __str__(self) -> str:
    return "+".join([self.method, *self.controls])

  @property
  def shows_images(self) -> bool:
    """True if the prompts hold images."""
    return self.method in _VISUAL

  @property
  def is_raw(self) -> bool:
    """True if the prompts get no chat template."""
    return "raw" in self.controls


def read_arm(name: str) -> Arm:
  """Returns the arm that a name such as `text_mm+history` stands for."""
  method, *controls = name.split("+")
  known = (*WHOLE, *STEPWISE, *TRAINED, ORACLE)
  if method not in known:
    raise ValueError(f"unknown method {method!r}; choose from {', '.join([*known, *_GROUPS])}")
  for control in controls:
    if control not in _CONTROLS:
      raise ValueError(f"unknown control {control!r}; choose from {', '.join(_CONTROLS)}")
    if method not in _CONTROLS[control]:
      raise ValueError(f"+{control} is for {', '.join(_CONTROLS[control])}, not {method}")
  return Arm(method, tuple(control for control in _CONTROLS if control in controls))


def read_arms(names: Sequence[str]) -> list[Arm]:
  """Returns the arms that names of arms and groups stand for, in the order to ask them.

  Those that a server is most likely to refuse come last, so that the others finish first.
  """
  lowered = (name.lower().replace("-", "_") for name in names)
  arms = [read_arm(name) for given in lowered for name in _GROUPS.get(given, [given])]
  if Arm(ORACLE) in arms:
    arms += [Arm("text_mm"), Arm("vis_mm")]
  return sorted(dict.fromkeys(arms), key=lambda arm: (arm.is_raw, arm.shows_images))


@dataclasses.dataclass(frozen=True)
class Prompt:
  """The texts and images of one request."""

  parts: Sequence[Part]
  history: Sequence[tuple[Sequence[Part], str]] = ()  # Earlier prompts, with their replies.
  is_raw: bool = False  # A raw prompt gets no chat template.
  sample: int = 0  # Prompts that differ only in this get independent replies.

  @property
  def turns(self) -> list[tuple[str, Sequence[Part]]]:
    """The role and the parts of each turn, for a chat."""
    turns: list[tuple[str, Sequence[Part]]] = []
    for parts, reply in self.history:
      turns += [("user", parts), ("assistant", [reply])]
    return [*turns, ("user", self.parts)]

  @property
  def all_parts(self) -> list[Part]:
    """The history and the new parts as one sequence, for a raw prompt."""
    earlier = (part for parts, reply in self.history for part in (*parts, f"\n{reply}\n\n"))
    return [*earlier, *self.parts]

  @property
  def images(self) -> list[Frame]:
    """All its images, those of the history included."""
    return [part for part in self.all_parts if not isinstance(part, str)]

  @property
  def text(self) -> str:
    """All its text, that of the history included."""
    return "".join(part for part in self.all_parts if isinstance(part, str))


def story_prompt(arm: Arm, story: Story) -> list[Part]:
  """Returns the prompt that gives a whole story at once, in words or as an image."""
  if arm.method == "cot":
    return [story.text]
  return [_apply_blank(arm, draw_whole_story(story)), f"{_WHOLE_PICTURE}\nQ: {story.question}\nA:"]


def step_prompt(arm: Arm, story: Story, step: int, state: Mapping[str, Any]) -> list[Part]:
  """Returns the prompt for one step. The stepwise methods differ only in how they give an event."""
  if step == 0:
    return [f"{_FIRST}\nSentence: {story.opening}"]
  transfer = story.transfers[step - 1]
  text = f"{_UPDATE}\nState: {json.dumps(state, ensure_ascii=False)}\nEvent: "
  if arm.method == "text_mm":
    return [text + transfer.sentence]
  if arm.method == "text_signed":
    return [f"{text}{story.first.agent}'s {story.first.things} change by {transfer.change:+d}."]
  draw = draw_signed_step if arm.method == "vis_mm" else draw_named_step
  return [_apply_blank(arm, draw(story.first, transfer)), f"{text}See the picture."]


def _apply_blank(arm: Arm, image: Frame) -> Frame:
  """Returns the image, or under `+blank` a white image of the same size and token count."""
  return np.full_like(image, 255) if "blank" in arm.controls else image


def draw_signed_step(first: State, transfer: Transfer) -> Frame:
  """Draws a step as the paper does: two unknown quantities, linked by the signed change."""
  boxes = [(f"{first.agent}, {when}", "?") for when in ("before", "after")]
  return _draw_two_boxes(boxes, f"{transfer.change:+d}", first.things)


def draw_named_step(first: State, transfer: Transfer) -> Frame:
  """Draws who gives how many to whom. As with the sentence, the model must infer the sign."""
  people = [transfer.other or "Someone", first.agent]
  if transfer.change <= 0:
    people.reverse()
  boxes = [("", name) for name in people]
  return _draw_two_boxes(boxes, f"gives {abs(transfer.change)}", first.things)


def draw_whole_story(story: Story) -> Frame:
  """Draws the first quantity and every change, as a chain that winds down and up the columns."""
  centres = []
  for step in range(story.depth + 1):
    column, row = divmod(step, _CHAIN_ROWS)
    if column % 2:
      row = _CHAIN_ROWS - 1 - row
    centres.append((128 + 300 * column, 72 + _CHAIN_PITCH * row))
  width, height = (max(axis) for axis in zip(*centres, strict=True))
  diagram = _Diagram(max(_WIDTH // 2, width + 128), height + 112)
  diagram.draw_box(centres[0], f"{story.first.agent}, at first", str(story.first.quantity))
  for step in range(1, story.depth + 1):
    when = "at the end" if step == story.depth else "then"
    diagram.draw_box(centres[step], f"{story.first.agent}, {when}", "?")
  for start, end, transfer in zip(centres, centres[1:], story.transfers, strict=False):
    diagram.draw_arrow(start, end, f"{transfer.change:+d}")
  diagram.draw_text((diagram.image.width / 2, height + 80), story.first.things, 24, _WIDTH // 2)
  return np.asarray(diagram.image)


def _draw_two_boxes(boxes: list[tuple[str, str]], label: str, caption: str) -> Frame:
  """Draws two boxes, each a title and a content, with a labelled arrow from left to right."""
  diagram = _Diagram(_WIDTH, _STEP_HEIGHT)
  left, right = (100, 96), (_WIDTH - 100, 96)
  diagram.draw_box(left, *boxes[0])
  diagram.draw_box(right, *boxes[1])
  diagram.draw_arrow(left, right, label)
  diagram.draw_text((_WIDTH / 2, 184), caption, 28, _WIDTH)
  return np.asarray(diagram.image)


class _Diagram:
  """A white image to draw boxes and arrows on."""

  def __init__(self, width: int, height: int):
    self.image = Image.new("RGB", (width, height), "white")
    self._draw = ImageDraw.Draw(self.image)

  def draw_text(self, centre: _Point, text: str, size: float, max_width: float) -> None:
    """Draws centred text, smaller than `size` if it would not fit."""
    size *= min(1, (max_width - 12) / max(1, ImageFont.load_default(size).getlength(text)))
    self._draw.text(centre, text, _INK, ImageFont.load_default(max(size, 1)), anchor="mm")

  def draw_box(self, centre: _Point, title: str, content: str) -> None:
    """Draws a box with a small title, which may be empty, above its content."""
    x, y = centre
    dx, dy = _BOX_WIDTH / 2, _BOX_HEIGHT / 2
    self._draw.rounded_rectangle((x - dx, y - dy, x + dx, y + dy), 10, _FILL, _INK, 3)
    self.draw_text((x, y - 22), title, 20, _BOX_WIDTH)
    self.draw_text((x, y + 14 if title else y), content, 40, _BOX_WIDTH)

  def draw_arrow(self, start: _Point, end: _Point, label: str) -> None:
    """Draws a labelled arrow between two boxes in a row or a column, given their centres."""
    along = np.subtract(end, start) / math.dist(start, end)
    across = np.abs(along[::-1])
    gap = 4 + np.abs(along) @ (_BOX_WIDTH / 2, _BOX_HEIGHT / 2)
    tail, tip = start + gap * along, end - gap * along
    self._draw.line([tuple(tail), tuple(tip - 14 * along)], _INK, 4)
    barbs = [tip - 18 * along + side * across for side in (-10, 10)]
    self._draw.polygon([tuple(point) for point in (tip, *barbs)], _INK)
    x, y = (tail + tip) / 2 + across * (52, -30)
    self.draw_text((x, y), label, 38, 136)
