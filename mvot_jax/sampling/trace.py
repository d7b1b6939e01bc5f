"""The `Trace` of what a model wrote and drew, and its rendering as a filmstrip or an animation."""

import dataclasses
import io
import itertools
import os
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import PIL.Image
from etils import epath
from jaxtyping import Float, Int
from PIL import ImageDraw, ImageFont, ImageOps

from mvot_jax.episode import Episode, Frame, Image, Text
from mvot_jax.io import image_files
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.prompts import AS_READ
from mvot_jax.splits import spread
from mvot_jax.task import Outcome

Panel = tuple[Frame, str]  # A frame, and the words above it.

_PANEL_SIDE, _GAP, _TEXT_HEIGHT = 192, 12, 42  # These are in pixels.
_LARGE_FRAME = 512  # A drawn frame with a longer side has too many cells for the usual panel.
_COLUMNS = 8
_LINE_CHARACTERS, _FOOTER_CHARACTERS = 27, 400
_FRAME_MS, _LAST_FRAME_MS = 700, 2500
_GIF_MS, _SHORTEST_FRAME_MS = 30_000, 30  # A long trace plays faster, to end in about this time.
_MOST_FRAMES = 46  # With two panels of the given picture, these fill six rows.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Step:
  """One step of a trace: its words, the frame that the model drew for them, and any caption.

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
    return image_files.png_bytes(_draw_filmstrip([_step_panel(self)], ""))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trace:
  """A model's reasoning about one problem.

  Attributes:
    steps: Its steps, in the order that it wrote them. A method that draws nothing has none.
    ending: Its last words; with no steps, all of its words.
    answer: Its answer, or None if it reached a limit first. A planner's is its moves, or "no path".
    plan: A planner's moves, as action names. None for other models.
    status: How a planner ended: "planned", "no_path", or "cut_off" before it said either.
    passes: The forward passes of the transformer that this trace took part in.
    log_probability: The log probability of all that it wrote and drew, at temperature 1: a measure
      of its confidence. It counts a part that an edit then replaced.
    doubts: Reasons to distrust the answer, such as steps that leave the given list, or a plan
      that crosses a wall.
    replayed: Whether the finished trace was held against the task's rules, on the cells of its
      image. `solve` and `solve_all` do so for a built-in task in art that they know.
    episode: The prompt and all that followed it, with the very tokens that were sampled.
    token_log_probs: The log probability of each sampled token of `episode`, at the temperature that
      it was sampled at, with guidance but without the cut of `top_p`. Forced markers and edited
      parts have none.
    nodes: How many frames a search drew to find this trace; 0 if there was no search.
    tree: The `Node` of each of those frames, in the order that they were drawn.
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
  nodes: int = dataclasses.field(default=0, compare=False, repr=False)
  tree: Sequence[Any] = dataclasses.field(default=(), compare=False, repr=False)

  @property
  def outcome(self) -> Outcome:
    """The answer, the plan and the status, which are what a task scores."""
    return Outcome(self.answer, self.plan, self.status)

  @property
  def given(self) -> Frame | None:
    """The first image of the prompt, or None if the prompt has no image."""
    return next(self._given_images(), None)

  @property
  def as_read(self) -> Frame | None:
    """What the reader made of a picture in other people's art, or None if it was not needed."""
    draw = self.episode.notes.get(AS_READ)
    return draw() if draw else None

  def filmstrip(self) -> Frame:
    """Returns one image of the given images, each frame under its words, and the answer.

    Of a trace with over 46 frames, it shows an even sample that includes the last.
    """
    footer, steps = self._describe_answer(), self.steps
    if len(steps) > _MOST_FRAMES:
      steps = tuple(spread(steps[::-1], _MOST_FRAMES)[::-1])
      footer += f" {len(steps)} of the {len(self.steps):,} frames are shown."
    return _draw_filmstrip([*self._given_panels(), *map(_step_panel, steps)], footer, self._side())

  def save(self, path: str | os.PathLike[str]) -> None:
    """Writes the filmstrip to a `.png`, or an animation of every frame to a `.gif`."""
    target = epath.Path(path).expanduser()
    suffix = target.suffix.lower()
    if suffix not in (".png", ".gif"):
      raise ValueError(f"{path}: a trace is saved as .png or .gif")
    data = self._repr_png_() if suffix == ".png" else self._gif()
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(data)

  def _repr_png_(self) -> bytes:
    return image_files.png_bytes(self.filmstrip())

  def record(self) -> dict[str, Any]:
    """Returns what `trace.json` holds."""
    steps = [{"text": s.text, "caption": s.caption, "codes": s.codes.tolist()} for s in self.steps]
    record: dict[str, Any] = {"steps": steps, "ending": self.ending, "answer": self.answer}
    record["doubts"] = self.doubts
    if self.status:
      record |= {"plan": self.plan, "status": self.status}
    return record | ({"nodes": self.nodes} if self.nodes else {})

  def _given_images(self) -> Iterator[Frame]:
    for part in self.episode.prompt:
      if isinstance(part, Image) and part.source is not None:
        yield part.pixels

  def _given_panels(self) -> list[Panel]:
    panels = [(image, "Given") for image in self._given_images()]
    as_read = self.as_read
    return panels if as_read is None else [*panels, (as_read, "As it was read")]

  def _side(self) -> int:
    """Returns a panel's width in pixels, which is doubled if a drawn frame is large."""
    later = [frame for frame, _ in self._given_panels()[1:]] + [x.image for x in self.steps[:1]]
    return 2 * _PANEL_SIDE if any(len(x) > _LARGE_FRAME for x in later) else _PANEL_SIDE

  def _gif(self) -> bytes:
    """Returns a GIF of one panel at a time. A frame is rendered only when its turn comes."""
    given, side = self._given_panels(), self._side()
    count = len(given) + len(self.steps)
    panels = itertools.chain(given, map(_step_panel, self.steps))
    stills = [
      _to_palette(
        _draw_filmstrip([panel], self._describe_answer() if number == count else "", side)
      )
      for number, panel in enumerate(panels, 1)
    ] or [_to_palette(_draw_filmstrip([], self._describe_answer(), side))]
    size = max(still.size for still in stills)
    first, *rest = (still if still.size == size else _on_white(still, size) for still in stills)
    pace = np.clip(_GIF_MS // len(stills), _SHORTEST_FRAME_MS, _FRAME_MS).item()
    durations = [pace] * len(rest) + [_LAST_FRAME_MS]
    buffer = io.BytesIO()
    first.save(buffer, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return buffer.getvalue()

  def _describe_answer(self) -> str:
    if self.answer is None:
      return "No answer."
    if self.plan and self.steps:  # The moves need not be listed, as each stands above its frame.
      words = f"The plan has {len(self.plan)} {'moves' if len(self.plan) > 1 else 'move'}"
    else:
      words = f"The {'plan' if self.plan else 'answer'} is {self.answer}"
    return f"{words}, but it is doubtful." if self.doubts else f"{words}."


def make_trace(
  processor: Processor,
  episode: Episode,
  token_log_probs: Sequence[float],
  log_probability: float,
  passes: int,
) -> Trace:
  """Returns the trace of a finished episode, with its steps and its answer read from it."""
  return Trace(
    steps=collect_steps(episode, processor.images.decode_frame),
    ending=processor.method.ending(episode),
    passes=passes,
    log_probability=log_probability,
    episode=episode,
    token_log_probs=np.array(token_log_probs, np.float32),
    **processor.task.parse(episode)._asdict(),
  )


def collect_steps(episode: Episode, decode: Callable[[np.ndarray], Frame]) -> tuple[Step, ...]:
  """Returns a step for each frame of the trace, except for a given one that opens the trace."""
  steps = []
  words = ""
  for index, part in enumerate(episode.trace):
    if isinstance(part, Text):
      words += part.text
    elif isinstance(part, Image) and part.codes is not None and (index > 0 or part.generated):
      codes, caption = part.codes.copy(), part.caption.strip()
      steps.append(Step(text=words.strip(), codes=codes, caption=caption, decode=decode))
      words = ""
  return tuple(steps)


def _step_panel(step: Step) -> Panel:
  return step.image, f"{step.text} {step.caption}"


def _draw_filmstrip(panels: Sequence[Panel], footer: str, side: int = _PANEL_SIDE) -> Frame:
  """Renders the panels in rows, each `side` pixels wide, with a line of text below them."""
  columns = max(1, min(len(panels), _COLUMNS))
  rows = -(-len(panels) // _COLUMNS)
  tallest = max((frame.shape[0] / frame.shape[1] for frame, _ in panels), default=1)
  height = max(_GAP, round(side * min(1, tallest)))
  stride_x, stride_y = side + _GAP, height + _TEXT_HEIGHT + _GAP
  sheet_size = _GAP + columns * stride_x, rows * stride_y + _TEXT_HEIGHT + _GAP
  sheet = PIL.Image.new("RGB", sheet_size, "white")
  draw, font = ImageDraw.Draw(sheet), _load_font(13)
  for index, (frame, words) in enumerate(panels):
    x, y = _GAP + index % columns * stride_x, _TEXT_HEIGHT + index // columns * stride_y
    lines = textwrap.fill(words, _LINE_CHARACTERS, max_lines=2, placeholder="...")
    draw.text((x, y - 4), lines, "black", font, anchor="ld", spacing=2)
    image = PIL.Image.fromarray(frame)
    image = image.reduce(max(1, min(image.size) // (2 * side)))  # Lanczos is slow on large frames.
    sheet.paste(ImageOps.contain(image, (side, height), PIL.Image.Resampling.LANCZOS), (x, y))
  footer = textwrap.shorten(footer, _FOOTER_CHARACTERS, placeholder="...")
  font_size = 20 * min(1, (sheet.width - 2 * _GAP) / max(_load_font(20).getlength(footer), 1))
  draw.text((_GAP, rows * stride_y + _GAP), footer, "black", _load_font(max(int(font_size), 6)))
  return np.asarray(sheet)


def _to_palette(still: Frame) -> PIL.Image.Image:
  return PIL.Image.fromarray(still).quantize(method=PIL.Image.Quantize.FASTOCTREE)


def _on_white(still: PIL.Image.Image, size: tuple[int, int]) -> PIL.Image.Image:
  return ImageOps.pad(still.convert("RGB"), size, color="white", centering=(0, 0))


def _load_font(size: int) -> ImageFont.FreeTypeFont:
  """Loads Matplotlib's font, as Pillow's has little beyond ASCII."""
  return image_files.matplotlib_font("DejaVuSans", size)
