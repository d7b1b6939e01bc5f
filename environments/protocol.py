"""What the rest of the library knows about a task.

Episodes are made from `Problem` and `Wording` alone, so nothing else needs a grid or a
simulator. A `Task` is one way to make problems.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from mvot_jax.episode import Episode, Size
from mvot_jax.episode import Frame as Frame

Cell = tuple[int, int]  # (row, column), from the top left.
VSP, VPRL = "VSP", "VPRL"  # The public benchmarks.
MISSION = "{mission}"  # In an instruction, stands for each problem's own mission.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wording:
  """The words of a task's prompts and traces."""

  instruction: str
  actions: Mapping[str, str]  # Action name -> its sentence. If empty, any sentence is an action.
  ending: str  # Precedes the answer.
  first_caption: str = ""
  before_picture: str = "First picture:\n"  # After the list of actions.
  after_picture: str = ""  # After the first frame and its caption.

  @property
  def needs_mission(self) -> bool:
    """Whether each problem brings words of its own for the instruction."""
    return MISSION in self.instruction

  def with_mission(self, mission: str) -> "Wording":
    """Returns the wording of one problem. An instruction with no place for a mission stays."""
    if not self.needs_mission:
      return self
    if not mission.strip():
      raise ValueError("each problem of this task has a mission; give it as --mission or mission=")
    instruction = self.instruction.replace(MISSION, " ".join(mission.split()))
    return dataclasses.replace(self, instruction=instruction)


@dataclasses.dataclass(frozen=True)
class Focus:
  """Where a frame's step shows, which is all that the visual metrics need to read it."""

  agent: Cell
  trail: tuple[Cell, ...] = ()  # Other cells that are meant to carry the agent's marks.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
  """A first frame and a list of actions, with the true trace and answer.

  Attributes:
    id: Names the problem in results.
    task: The task's name.
    key: Equal for problems that count as the same. Its hash decides the split.
    actions: Every action in the prompt. Those after the end of the episode have no frame.
    answer: Any string.
    frames: The first frame, then one for each executed action. Drawn or read when indexed.
    captions: One for each frame; empty strings where the task has none.
    size: Cells along a side, for grid tasks; rows and columns if they differ.
    focus: One for each frame, for grid tasks.
    layout: The first state as JSON, for simulated tasks. Of your own, it is what `to_json` gives.
    has_own_layout: Whether that is so. Only a built-in task's layout includes the `size`.
    mission: What a Gymnasium environment asks of its agent in words, which the prompt holds.
    description: The first state in words. Models never see it.
    drawn_frames: The same frames in our art, where `frames` are pictures from disk and the reader
      was not told which kind to use. A model then takes the kind that it was trained on.
    step_words: The words of each step, where they are not the prompt's actions again. In a
      planning problem, which lists no actions, they are one shortest plan.
    search_frames: In a planning problem, the frames of the search and then of the walk along it.
    other_art: For each further art that it can be drawn in, its `frames` and `search_frames`.
    benchmark: "VSP" or "VPRL", if it comes from that benchmark and is scored by its rule.
    episode: In an interleaved dataset, its prompt and true trace. `frames` are then all of its
      pictures, and `actions` holds the question.
    place: The file and the row that such a problem comes from.
    flaw: What is wrong with that row, if broken rows are to be skipped.
  """

  id: str
  task: str
  key: str = dataclasses.field(repr=False)
  actions: tuple[str, ...]
  answer: str
  frames: Sequence[Frame] = dataclasses.field(repr=False, compare=False)
  captions: tuple[str, ...] = dataclasses.field(repr=False)
  size: Size | None = None
  focus: tuple[Focus, ...] | None = dataclasses.field(default=None, repr=False)
  layout: Any = dataclasses.field(default=None, repr=False)
  has_own_layout: bool = dataclasses.field(default=False, repr=False)
  mission: str = dataclasses.field(default="", repr=False)
  description: str = dataclasses.field(default="", repr=False)
  drawn_frames: Sequence[Frame] | None = dataclasses.field(default=None, repr=False, compare=False)
  step_words: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)
  search_frames: Sequence[Frame] | None = dataclasses.field(default=None, repr=False, compare=False)
  other_art: Mapping[str, Mapping[str, Any]] = dataclasses.field(
    default_factory=dict, repr=False, compare=False
  )
  benchmark: str = dataclasses.field(default="", repr=False)
  episode: Episode | None = dataclasses.field(default=None, repr=False, compare=False)
  place: str = dataclasses.field(default="", repr=False, compare=False)
  flaw: str = dataclasses.field(default="", repr=False)

  @property
  def executed(self) -> tuple[str, ...]:
    """The actions that ran before the episode ended."""
    return self.actions[: len(self.frames) - 1] if self.step_words is None else self.step_words

  @property
  def stored_layout(self) -> Mapping[str, Any]:
    """The first state with its size, as a dataset stores it; empty if there is no simulator."""
    if self.has_own_layout:
      return {"size": self.size, "state": self.layout}
    return self.layout or {}

  def with_frames(self, kind: str) -> "Problem":
    """With its frames of that kind, such as "drawn", if it has them beside its own."""
    if kind in self.other_art:
      return dataclasses.replace(self, **self.other_art[kind])
    if kind != "drawn" or not self.drawn_frames:
      return self
    return dataclasses.replace(self, frames=self.drawn_frames)


def checked_answer(answer: object) -> str:
  """A trace ends in `The answer is X.`, so X must be able to stand there."""
  text = str(answer).strip()
  if not re.fullmatch(r"(?:(?!\.\s).)+", text):
    raise ValueError(f"an answer is one line, with no full stop between words; got {text!r:.60}")
  return text


class TaskText(Protocol):
  """What every task has, with or without a simulator."""

  NAME: str
  WORDING: Wording
  RULES: str  # What a model that was not trained on the task must be told of its art and rules.
  MAX_ACTIONS: int


class Task(TaskText, Protocol):
  """A simulator as pure functions of an immutable state. A module satisfies this."""

  SIZE_WEIGHTS: Mapping[Any, float]  # Grid size -> how often it is drawn.
  HAS_FEW_ANSWERS: bool  # Then a dataset keeps their mix, though some run out of new problems.
  STEERED_ANSWERS: str  # The letters whose frequencies `sample` can be given as `answers`.

  def sample(
    self,
    rng: np.random.Generator,
    size: Any,
    broad: bool,
    answers: Mapping[str, float] | None = None,
  ) -> tuple[Any, list[str]]:
    """Draws a first state and actions. `broad` ones cover what other generators may produce."""

  def step(self, state: Any, action: str) -> Any:
    """Returns the next state, or raises ValueError if the rules forbid the action."""

  def is_over(self, state: Any) -> bool:
    """Whether the remaining actions are left unexecuted."""

  def answer(self, state: Any) -> str:
    """The answer for a last state, or ValueError if no option describes it."""

  def render(self, state: Any) -> Frame:
    """Draws the state."""

  def caption(self, state: Any) -> str:
    """Says in words what the picture cannot show."""

  def describe(self, state: Any) -> str:
    """Says in words what the picture shows, with cells as [row, column]."""

  def focus(self, state: Any) -> Focus | None:
    """Locates the agent and its marks, if the task has an agent."""

  def identity(self, state: Any) -> str:
    """The part of a first state that makes a problem a different one."""

  def to_layout(self, state: Any) -> dict[str, Any]:
    """A first state as JSON, with its grid `size`."""

  def from_layout(self, layout: Mapping[str, Any]) -> Any:
    """Inverts `to_layout`, or raises ValueError."""
