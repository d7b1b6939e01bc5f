"""What a model thought."""

import dataclasses
import functools
import importlib.util
import io
import os
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from etils import epath
from jaxtyping import Float, Int
from PIL import ImageDraw, ImageFont, ImageOps

from mvot_jax.episode import Episode, Frame, Image, Text
from mvot_jax.io import image_files
from mvot_jax.task import Outcome

Panel = tuple[Frame, str]  # A frame, and the words above it.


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


_SIDE, _GAP, _TEXT_HEIGHT, _COLUMNS = 192, 12, 42, 8
_LARGE_FRAME = 512  # In pixels. A drawn frame beyond it has too many cells for the usual side.
_LINE_CHARACTERS, _VERDICT_CHARACTERS = 27, 400
_FONT = "mpl-data/fonts/ttf/DejaVuSans.ttf"
_FRAME_MS, _LAST_FRAME_MS = 700, 2500


def draw_filmstrip(panels: Sequence[Panel], verdict: str, side: int = 0) -> Frame:
  columns, rows = max(1, min(len(panels), _COLUMNS)), -(-len(panels) // _COLUMNS)
  side = side or _side(panels)
  tallest = max((frame.shape[0] / frame.shape[1] for frame, _ in panels), default=1)
  height = max(_GAP, round(side * min(1, tallest)))
  across, down = side + _GAP, height + _TEXT_HEIGHT + _GAP
  sheet = PIL.Image.new(
    "RGB", (_GAP + columns * across, rows * down + _TEXT_HEIGHT + _GAP), "white"
  )
  draw, font = ImageDraw.Draw(sheet), _font(13)
  for index, (frame, words) in enumerate(panels):
    x, y = _GAP + index % columns * across, _TEXT_HEIGHT + index // columns * down
    lines = textwrap.fill(words, _LINE_CHARACTERS, max_lines=2, placeholder="...")
    draw.text((x, y - 4), lines, "black", font, anchor="ld", spacing=2)
    picture = ImageOps.contain(
      PIL.Image.fromarray(frame), (side, height), PIL.Image.Resampling.LANCZOS
    )
    sheet.paste(picture, (x, y))
  verdict = textwrap.shorten(verdict, _VERDICT_CHARACTERS, placeholder="...")
  size = 20 * min(1, (sheet.width - 2 * _GAP) / max(_font(20).getlength(verdict), 1))
  draw.text((_GAP, rows * down + _GAP), verdict, "black", _font(max(int(size), 6)))
  return np.asarray(sheet)


def _side(panels: Sequence[Panel]) -> int:
  return _SIDE * (2 if any(len(frame) > _LARGE_FRAME for frame, _ in panels[1:]) else 1)


def _font(size: int) -> ImageFont.FreeTypeFont:
  """Pillow's own has little beyond ASCII. Importing Matplotlib for its font would be slow."""
  package = importlib.util.find_spec("matplotlib")
  assert package and package.origin
  return ImageFont.truetype(Path(package.origin).parent / _FONT, size)


def gif_bytes(panels: Sequence[Panel], verdict: str) -> bytes:
  """One panel at a time, and the verdict under the last."""
  draw = functools.partial(draw_filmstrip, side=_side(panels))
  stills = [*(draw([panel], "") for panel in panels[:-1]), draw(panels[-1:], verdict)]
  size = max(still.shape[1::-1] for still in stills)
  first, *rest = (
    ImageOps.pad(PIL.Image.fromarray(x), size, color="white", centering=(0, 0)) for x in stills
  )
  durations, buffer = [*[_FRAME_MS] * len(rest), _LAST_FRAME_MS], io.BytesIO()
  first.save(buffer, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
  return buffer.getvalue()
