"""What each arm shows the model. The four stepwise methods differ in the event alone."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.environments.mathworld import graphs
from mvot_jax.environments.mathworld.stories import Story
from mvot_jax.episode import Frame
from mvot_jax.experiments.probe.arms import Arm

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
  return [_shown(arm, graphs.whole_story(story)), f"{_WHOLE_PICTURE}\nQ: {story.question}\nA:"]


def step(arm: Arm, story: Story, number: int, state: Mapping[str, Any]) -> list[Part]:
  if not number:
    return [f"{_FIRST}\nSentence: {story.opening}"]
  transfer = story.transfers[number - 1]
  text = f"{_UPDATE}\nState: {json.dumps(state, ensure_ascii=False)}\nEvent: "
  if arm.method == "text_mm":
    return [text + transfer.sentence]
  if arm.method == "text_signed":
    return [f"{text}{story.first.agent}'s {story.first.things} change by {transfer.change:+d}."]
  draw = graphs.signed_step if arm.method == "vis_mm" else graphs.named_step
  return [_shown(arm, draw(story.first, transfer)), f"{text}See the picture."]


def _shown(arm: Arm, picture: Frame) -> Frame:
  """A blank has the picture's size, and so its number of tokens."""
  return np.full_like(picture, 255) if "blank" in arm.controls else picture
