"""The class that users derive their own tasks from, and its adapter to the `Task` protocol."""

import abc
import copy
import dataclasses
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mvot_jax.environments import bugs, fields, files, grid, simulation
from mvot_jax.environments.protocol import Cell, Focus, Frame, Wording, checked_answer
from mvot_jax.environments.repeatability import check_is_repeatable
from mvot_jax.episode import Size


class Simulator(abc.ABC):
  """A task of your own, as functions of a state.

  Attributes:
    name: Letters, digits, hyphens and underscores. Models and datasets remember it.
    instruction: What the prompt says before it lists the actions.
    actions: Each action's name, and its sentence in prompts and traces.
    sizes: The grid sizes that `sample` draws, each a side or a pair of rows and columns. A picture
      is cut into that many cells.
    max_actions: The longest list that `sample` returns.
    State: The states' class, if that is a dataclass or a named tuple. `from_json` needs it.
    shows_grid: Whether a picture is made of a few kinds of cell. A small model then has an exact
      code for each. If not, its codes only come near the pictures.
  """

  name: str
  instruction: str
  actions: Mapping[str, str]
  sizes: Sequence[Size]
  max_actions: int
  State: Any = None
  shows_grid: bool = True

  @abc.abstractmethod
  def sample(self, rng: np.random.Generator, size: Any) -> tuple[Any, Sequence[str]]:
    """Draws a first state and a list of actions. All chance must come from `rng`."""

  @abc.abstractmethod
  def step(self, state: Any, action: str) -> Any:
    """Returns the next state. It gets a copy, which it may change."""

  @abc.abstractmethod
  def answer(self, state: Any) -> str:
    """The answer for a last state."""

  @abc.abstractmethod
  def render(self, state: Any) -> Frame | Image.Image:
    """A picture that the grid's cells tile, each best 16 pixels a side or more."""

  def is_over(self, state: Any) -> bool:
    """Whether the remaining actions are left unexecuted."""
    return False

  def caption(self, state: Any) -> str:
    """Words for what the picture cannot show. It must be empty for a first state."""
    return ""

  def agent(self, state: Any) -> Cell | None:
    """The (row, column) that acts. The CoT baselines need it."""
    return None

  def describe(self, state: Any) -> str:
    """The layout in words, which the CoT baseline writes first."""
    return ""

  def rare_cells(self) -> Iterable[Frame | Image.Image]:
    """Pictures of single cells that a few thousand problems may never show, to give them codes."""
    return ()

  def to_json(self, state: Any) -> Any:
    """A first state as datasets store it. Its hash also decides the split."""
    record = dataclasses.asdict(state) if dataclasses.is_dataclass(state) else state  # type: ignore[arg-type]
    return json.loads(json.dumps(record, default=_plain))

  def from_json(self, record: Any) -> Any:
    """Inverts `to_json`. By default every list becomes a tuple."""
    parts = _with_tuples(record)
    if self.State is None:
      return parts
    return self.State(**parts) if isinstance(parts, dict) else self.State(*parts)


class Sized(NamedTuple):
  """A state of the user's, with the size of its grid."""

  size: Size
  state: Any


class SimulatedTask:
  """A `Task` made of a user's `Simulator`."""

  RULES = STEERED_ANSWERS = ""
  HAS_FEW_ANSWERS = False
  HAS_OWN_LAYOUT = True

  def __init__(self, simulator: Simulator):
    _check(simulator)
    self._own, self.NAME, self.MAX_ACTIONS = simulator, simulator.name, simulator.max_actions
    self.SIZE_WEIGHTS: Mapping[Size, float] = dict.fromkeys(
      map(grid.read_shape, simulator.sizes), 1
    )
    self.HAS_FIXED_SIZES = any(isinstance(size, tuple) for size in self.SIZE_WEIGHTS)
    self.SHOWS_GRID, self._is_checked = simulator.shows_grid, False
    self.WORDING = Wording(
      instruction=simulator.instruction.strip() + "\n",
      actions={name: _spaced(sentence) for name, sentence in simulator.actions.items()},
      ending="Action sequence stopped. ",
    )

  def check(self) -> None:
    """Refuses a simulator whose answers could contradict its pictures. It is tried only once."""
    if not self._is_checked:
      check_is_repeatable(self)
      self._is_checked = True

  def for_split(self, split: str) -> "SimulatedTask":
    """Returns the task that draws that split's problems."""
    self.check()
    return self

  def sample(
    self,
    rng: np.random.Generator,
    size: Size,
    broad: bool,
    answers: Mapping[str, float] | None = None,
  ) -> tuple[Sized, list[str]]:
    return self._sample_from(self._own, rng, size)

  def _sample_from(
    self, simulator: Simulator, rng: np.random.Generator, size: Size
  ) -> tuple[Sized, list[str]]:
    drawn = self._call("sample", rng, size, on=simulator)
    if not (isinstance(drawn, Sequence) and len(drawn) == 2 and isinstance(drawn[1], Iterable)):
      raise ValueError(f"{self.NAME}.sample must return a state and its actions; got {drawn!r:.60}")
    state, actions = drawn[0], list(map(str, drawn[1]))
    if not 1 <= len(actions) <= self.MAX_ACTIONS or set(actions) - set(self.WORDING.actions):
      raise ValueError(
        f"{self.NAME}.sample must list 1 to {self.MAX_ACTIONS} of its actions; got {actions}"
      )
    if self._call("caption", state):
      raise ValueError(f"{self.NAME}.caption must be empty for a first state, which is a picture")
    return Sized(size, state), actions

  def step(self, state: Sized, action: str) -> Sized:
    if (after := self._call("step", copy.deepcopy(state.state), action)) is None:
      raise ValueError(f"{self.NAME}.step must return the next state")
    return Sized(state.size, after)

  def is_over(self, state: Sized) -> bool:
    return self._call("is_over", state.state)

  def answer(self, state: Sized) -> str:
    return checked_answer(self._call("answer", state.state))

  def render(self, state: Sized) -> Frame:
    picture = self._call("render", state.state)
    with files.within(f"{self.NAME}.render"):
      frame = files.as_frame(picture)
    # It may draw every state on one canvas.
    return frame.copy() if frame.flags.writeable else frame

  def cells(self, art: str) -> list[Frame]:
    with files.within(f"{self.NAME}.rare_cells"):
      return [files.as_frame(picture) for picture in self._call("rare_cells")]

  def caption(self, state: Sized) -> str:
    return _spaced(self._text("caption", state))

  def describe(self, state: Sized) -> str:
    return self._text("describe", state)

  def focus(self, state: Sized) -> Focus | None:
    if (cell := self._call("agent", state.state)) is None:
      return None
    try:
      return Focus((int(cell[0]), int(cell[1])))
    except (TypeError, ValueError, LookupError) as error:
      raise ValueError(f"{self.NAME}.agent must return (row, column); got {cell!r:.60}") from error

  def identity(self, state: Sized) -> str:
    return json.dumps(self.to_layout(state), sort_keys=True)

  def to_layout(self, state: Sized) -> dict[str, Any]:
    return {"size": state.size, "state": self._call("to_json", state.state)}

  def from_layout(self, layout: Mapping[str, Any]) -> Sized:
    size, state = grid.read_shape(fields.get(layout, "size")), fields.get(layout, "state")
    if type(self._own).from_json is not Simulator.from_json:
      return Sized(size, self._call("from_json", state))
    with files.located("the field 'state'"):
      return Sized(size, self._own.from_json(state))

  def _text(self, method: str, state: Sized) -> str:
    if not isinstance(text := self._call(method, state.state) or "", str):
      raise ValueError(f"{self.NAME}.{method} must return text; got {text!r:.60}")
    return text

  def _call(self, method: str, *arguments: Any, on: Simulator | None = None) -> Any:
    """A command shows no traceback, so an error must say where in the user's code it arose."""
    try:
      return getattr(on or self._own, method)(*arguments)
    except MemoryError:
      raise
    except Exception as error:
      is_refusal = isinstance(error, ValueError | OSError)  # As of a move that the rules forbid.
      culprit = f"{'' if is_refusal else 'a bug in '}{self.NAME}.{method}"
      raise ValueError(f"{culprit} {bugs.describe(error)}") from error


def _check(simulator: Simulator) -> None:
  kind = type(simulator).__name__
  for field in ("name", "instruction", "actions", "sizes", "max_actions"):
    if not getattr(simulator, field, None):
      raise ValueError(f"{kind} must set `{field}`")
  if not isinstance(simulator.name, str) or not isinstance(simulator.instruction, str):
    raise ValueError(f"{kind}.name and instruction must be text")
  if not re.fullmatch(r"[\w-]+", simulator.name):
    raise ValueError(f"{kind}.name may hold only letters, digits, hyphens and underscores")
  if not isinstance(simulator.sizes, Collection) or not isinstance(simulator.max_actions, int):
    raise ValueError(f"{kind}.sizes must be a list of numbers, and max_actions one number")
  if not isinstance(simulator.actions, Mapping) or not all(
    isinstance(text, str) for pair in simulator.actions.items() for text in pair
  ):
    raise ValueError(f"{kind}.actions must map names to sentences, as in {{'up': 'Go up.'}}")
  if simulator.max_actions > simulation.MAX_ACTIONS:
    raise ValueError(f"{kind}.max_actions is over the limit of {simulation.MAX_ACTIONS}")


def _spaced(text: str) -> str:
  return f"{text.strip()} " if text else ""


def _plain(value: Any) -> Any:
  if isinstance(value, set | frozenset):
    return sorted(value)
  if isinstance(value, np.ndarray | np.generic):
    return value.tolist()
  raise ValueError(f"a state holds a {type(value).__name__}; override to_json and from_json")


def _with_tuples(value: Any) -> Any:
  if isinstance(value, dict):
    return {key: _with_tuples(each) for key, each in value.items()}
  return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
