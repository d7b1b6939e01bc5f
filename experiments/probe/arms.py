"""The ways to put a story to a model: a method, and any controls joined to it with `+`."""

import dataclasses
from collections.abc import Sequence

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
