"""What a model thought."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Float, Int

from mvot_jax.episode import Episode, Frame, Image, Text
from mvot_jax.io import image_files
from mvot_jax.sampling.filmstrip import Panel, draw_filmstrip, gif_bytes
from mvot_jax.task import Outcome


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Step:
  """Some words, the frame that the model drew for them, and its caption, if the task has any.

  Attributes:
    text: The words since the frame before.
    codes: [h, w], the frame as the model drew it.
    caption: What it wrote after the frame.
  """

  text: str
  codes: Int[np.ndarray, "h w"] = dataclasses.field(repr=False)
  caption: str
  decode: Callable[[np.ndarray], Frame] = dataclasses.field(repr=False)

  @property
  def image(self) -> Frame:
    """The codes as pixels, uint8 [H, W, 3]."""
    return self.decode(self.codes)

  def _repr_png_(self) -> bytes:
    return image_files.png_bytes(draw_filmstrip([_panel(self)], ""))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trace:
  """A model's reasoning about one problem.

  Attributes:
    steps: In the order that it wrote them. A method that draws nothing has none.
    ending: Its last words; with no steps, all of its words.
    answer: None if it reached a limit without answering. A planner's is its moves, or "no path".
    plan: A planner's moves, as action names. None for other models.
    status: How a planner ended: "planned", "no_path", or "cut_off" before it said either.
    passes: Forward passes of the transformer that this trace took part in.
    log_probability: Of all that it wrote and drew, at temperature 1: a measure of its confidence.
      It counts a part that an edit then replaced.
    doubts: Reasons to distrust the answer, such as steps that leave the given list, or a plan
      that crosses a wall.
    replayed: Whether the finished trace was held against the task's rules, on the cells of its
      picture. `solve` and `solve_all` do so for a built-in task in art that they know.
    episode: The prompt and all that followed it, with the very tokens that were sampled.
    token_log_probs: Of each sampled token of `episode`, at the temperature that it was sampled at,
      with guidance but without the cut of `top_p`. Forced markers and edited parts have none.
  """

  steps: tuple[Step, ...]
  ending: str
  answer: str | None
  passes: int
  log_probability: float = dataclasses.field(default=0.0, compare=False)
  doubts: tuple[str, ...] = ()
  replayed: bool = dataclasses.field(default=False, compare=False)
  plan: list[str] | None = dataclasses.field(default=None, hash=False)
  status: str | None = None
  episode: Episode = dataclasses.field(default=Episode(()), compare=False, repr=False)
  token_log_probs: Float[np.ndarray, " N"] = dataclasses.field(
    default_factory=lambda: np.zeros(0, np.float32), compare=False, repr=False
  )

  @property
  def outcome(self) -> Outcome:
    """The answer, the plan and the status, which are what a task scores."""
    return Outcome(self.answer, self.plan, self.status)

  @property
  def given(self) -> Frame | None:
    """The first picture of the prompt, if it has one."""
    return next(self._given_pictures(), None)

  def filmstrip(self) -> Frame:
    """The given pictures, each imagined frame under its words, and the answer."""
    return draw_filmstrip(self._panels(), self._verdict())

  def save(self, path: str | os.PathLike[str]) -> None:
    """Writes the filmstrip to a `.png`, or an animation to a `.gif`."""
    target = epath.Path(path).expanduser()
    if (suffix := target.suffix.lower()) not in (".png", ".gif"):
      raise ValueError(f"{path}: a trace is saved as .png or .gif")
    is_still = suffix == ".png"
    data = self._repr_png_() if is_still else gif_bytes(self._panels(), self._verdict())
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(data)

  def _repr_png_(self) -> bytes:
    return image_files.png_bytes(self.filmstrip())

  def record(self) -> dict[str, Any]:
    """What `trace.json` holds."""
    steps = [{"text": s.text, "caption": s.caption, "codes": s.codes.tolist()} for s in self.steps]
    found = {"steps": steps, "ending": self.ending, "answer": self.answer, "doubts": self.doubts}
    return found | ({"plan": self.plan, "status": self.status} if self.status else {})

  def _given_pictures(self) -> Iterator[Frame]:
    for part in self.episode.prompt:
      if isinstance(part, Image) and part.source is not None:
        yield part.pixels

  def _panels(self) -> list[Panel]:
    given = [(picture, "Given") for picture in self._given_pictures()]
    return [*given, *map(_panel, self.steps)]

  def _verdict(self) -> str:
    if self.answer is None:
      return "No answer."
    words = f"The {'plan' if self.plan else 'answer'} is {self.answer}"
    if self.plan and self.steps:  # Each move stands above its frame.
      words = f"The plan has {len(self.plan)} move{'s' * (len(self.plan) > 1)}"
    return f"{words}{', but it is doubtful' * bool(self.doubts)}."


def collect_steps(episode: Episode, decode: Callable[[np.ndarray], Frame]) -> tuple[Step, ...]:
  """Each picture of the trace, with the words since the last. One that opens it may be given."""
  steps, words = [], ""
  for index, part in enumerate(episode.trace):
    if isinstance(part, Text):
      words += part.text
    elif isinstance(part, Image) and part.codes is not None and (index or part.generated):
      caption = part.caption.strip()
      steps.append(
        Step(text=words.strip(), codes=part.codes.copy(), caption=caption, decode=decode)
      )
      words = ""
  return tuple(steps)


def _panel(step: Step) -> Panel:
  return step.image, f"{step.text} {step.caption}"
