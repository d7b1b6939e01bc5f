"""What a `Simulator` and a `Puzzle` share, and the task that calls and checks either."""

import abc
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from mvot_jax.environments import grid
from mvot_jax.episode import Cell, Frame, LazyFrames, Size, size_name
from mvot_jax.io import fields, files, image_files, plugins
from mvot_jax.splits import SPLITS, SplitRules
from mvot_jax.task import MAX_ACTIONS, Focus, Problem, Task, Wording

MAX_COUNT = 1_000_000
PATIENCE = 3000  # A grid size counts as exhausted after this many tries give no new problem.
_TRIALS = 48
_TRIALS_OF_EVERY_FRAME = 8  # The other trials compare only their first and last frames.
# This many problems are surveyed where more would show no new cells, since generating may be slow.
FEW_PROBLEMS = 300


class Game(abc.ABC):
  """The members that a `Simulator` and a `Puzzle` have in common.

  Attributes:
    name: Letters, digits, hyphens and underscores. Models and datasets remember it.
    instruction: What the prompt says first.
    actions: Each action's name, and its sentence in prompts and traces.
    sizes: The grid sizes that `sample` gets, each a side or a pair of rows and columns. An image
      is cut into that many cells.
    max_actions: The longest list that `sample` returns, or the longest plan.
    State: The states' class, if that is a dataclass or a named tuple. `from_json` needs it.
    shows_grid: Whether an image is made of a few kinds of cell. A small model then has an exact
      code for each. If not, its codes only approximate the images.
  """

  name: str
  instruction: str
  actions: Mapping[str, str]
  sizes: Sequence[Size]
  max_actions: int
  State: Any = None
  shows_grid: bool = True

  @abc.abstractmethod
  def render(self, state: Any) -> Frame | Image.Image:
    """Draws a state as an image made of the grid's cells, ideally 16 or more pixels to a cell."""

  def agent(self, state: Any) -> Cell | None:
    """Returns the agent's (row, column), or None if there is none. The CoT baselines need it."""
    return None

  def describe(self, state: Any) -> str:
    """Returns the layout in words, which the CoT baseline writes first."""
    return ""

  def rare_cells(self) -> Iterable[Frame | Image.Image]:
    """Returns images of cells that random problems seldom show, so that they also get codes."""
    return ()

  def to_json(self, state: Any) -> Any:
    """Returns a first state as datasets store it. Different JSON means a different problem."""
    record = dataclasses.asdict(state) if dataclasses.is_dataclass(state) else state  # type: ignore[arg-type]
    return json.loads(json.dumps(record, default=_to_plain))

  def from_json(self, record: Any) -> Any:
    """Inverts `to_json`. By default every list becomes a tuple."""
    parts = _with_tuples(record)
    if self.State is None:
      return parts
    return self.State(**parts) if isinstance(parts, dict) else self.State(*parts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variety:
  """Which kind of a task's problems to generate.

  Attributes:
    broad: Long lists, blocked moves and odd layouts, as other generators may produce.
    unusual: Lists that no planner would write, such as one that steps back.
    answers: How often each answer is wanted. By default, the task's own mix.
  """

  broad: bool = False
  unusual: bool = False
  answers: Mapping[str, float] | None = None


class GameTask(Task):
  """A task whose problems a game generates. An error in the game's code says where it arose.

  Attributes:
    game: The simulator or the puzzle.
    sizes: The sampling weight of each grid size.
    has_fixed_sizes: Whether those are the only sizes. Otherwise larger grids can be asked for.
    has_grid_sizes: Whether those sizes count the cells of its frames, and not something else.
    has_unusual: Whether it can generate the unusual `Variety`.
    steered_answers: The answers whose frequencies a `Variety` can set, one letter each.
  """

  arts: Sequence[str] = ("drawn",)
  has_grid_sizes = True
  has_unusual = False
  steered_answers = ""

  def __init__(self, game: Any):
    self._check_attributes(game)
    super().__init__(game.name, self._read_wording(game), game.max_actions)
    self.game, self.shows_grid, self._is_checked = game, game.shows_grid, self.is_built_in
    self.sizes: Mapping[Size, float] = dict.fromkeys(map(self._read_size, game.sizes), 1)
    self.has_fixed_sizes = any(isinstance(size, tuple) for size in self.sizes)

  # The game's functions

  def call(self, method: str, *arguments: Any) -> Any:
    """Calls a method of the game."""
    return self.guard(method, getattr(self.game, method), *arguments)

  def guard(self, method: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function`, and turns an error in a user's game into a ValueError naming `method`."""
    try:
      return function(*arguments)
    except MemoryError:
      raise
    except Exception as error:
      if self.is_built_in:
        raise
      is_refusal = isinstance(error, ValueError | OSError)  # Such as a move that the rules forbid.
      culprit = f"{self.name}.{method}" if is_refusal else f"a bug in {self.name}.{method}"
      raise ValueError(f"{culprit} {plugins.describe_error(error)}") from error

  def call_for_text(self, method: str, state: Any) -> str:
    """Calls a method of the game that must return text or None."""
    text = self.call(method, state) or ""
    if not isinstance(text, str):
      raise ValueError(f"{self.name}.{method} must return text; got {text!r:.60}")
    return text

  def render(self, state: Any, art: str = "drawn") -> Frame:
    """Draws a state."""
    return self.to_frame("render", self.call("render", state))

  def to_frame(self, method: str, image: Any) -> Frame:
    """Checks an image that a method of the game has returned, and converts it to a frame."""
    with files.errors_at(f"{self.name}.{method}"):
      frame = image_files.as_frame(image)
    may_change = frame.flags.writeable and not self.is_built_in  # A game may reuse one canvas.
    return frame.copy() if may_change else frame

  def focus(self, state: Any) -> Focus | None:
    """Returns the agent's cell and its marks, or None if the game has no agent."""
    cell = self.call("agent", state)
    if cell is None:
      return None
    try:
      return Focus((int(cell[0]), int(cell[1])))
    except (TypeError, ValueError, LookupError) as error:
      raise ValueError(f"{self.name}.agent must return (row, column); got {cell!r:.60}") from error

  def identity(self, state: Any, size: Size) -> str:
    """Returns the part of a first state that makes a problem a different one."""
    return json.dumps({"size": size, "state": self.call("to_json", state)}, sort_keys=True)

  def listed_cells(self, art: str) -> Iterable[Frame]:
    """Returns the game's `rare_cells` as frames. It ignores `art`: such a game has only one."""
    return [self.to_frame("rare_cells", image) for image in self.call("rare_cells")]

  def problem_fields(self, states: Sequence[Any], size: Size) -> dict[str, Any]:
    """Returns the fields of a `Problem` that follow from the states of its true trace."""
    focus = tuple(filter(None, map(self.focus, states)))
    return {
      "definition": self,
      "size": size,
      "frames": LazyFrames(self.render, states),
      "focus": focus if len(focus) == len(states) else None,
      "layout": self.call("to_json", states[0]),
      "description": self.call_for_text("describe", states[0]),
      "other_art": {art: self.frames_in(art, states) for art in self.arts[1:]},
    }

  def frames_in(self, art: str, states: Sequence[Any]) -> LazyFrames:
    """Returns the frames of these states in one of the task's arts."""
    return LazyFrames(functools.partial(self.render, art=art), states)

  def read_state(self, image: Frame, sizes: Sequence[int], art: str) -> Any:
    """Returns the first state that an image shows, or None, as `read_problem` would."""
    return None

  # Storing

  @abc.abstractmethod
  def from_record(self, record: Mapping[str, Any]) -> Problem:
    """Returns the problem in a dataset's record, and raises if the stated answer is wrong."""

  def stored_layout(self, problem: Problem) -> Mapping[str, Any]:
    if self.is_built_in:  # A built-in game's state includes the size.
      return problem.layout
    return {"size": problem.size, "state": problem.layout}

  def read_layout(self, layout: Mapping[str, Any]) -> tuple[Any, Size]:
    """Inverts `stored_layout`, and returns a first state and its size."""
    if self.is_built_in:
      state = self.game.from_json(layout)
      return state, state.size
    size, record = grid.read_shape(fields.get(layout, "size")), fields.get(layout, "state")
    if type(self.game).from_json is not Game.from_json:
      return self.call("from_json", record), size
    with files.record_errors_at("the field 'state'"):
      return self.game.from_json(record), size

  # Generating

  @abc.abstractmethod
  def generate_problem(
    self, rng: np.random.Generator, size: Size, variety: Variety
  ) -> Problem | None:
    """Generates one problem of any split, or returns None if the random sample was unusable."""

  @abc.abstractmethod
  def generate_for_training(
    self, rng: np.random.Generator, size: Size, variety: Variety, held_out: Collection[str]
  ) -> Problem:
    """Generates a problem of the train split whose trace shows no problem keyed in `held_out`."""

  @abc.abstractmethod
  def generate_distinct(
    self, rng: np.random.Generator, split: str, weights: Mapping[Size, float], variety: Variety
  ) -> Iterator[Problem]:
    """Yields distinct problems of one split, until no new problem can be found."""

  def generate_example(self, seed: int, sizes: Sequence[Size]) -> Problem:
    """Generates a test problem to show to a user."""
    return generate_split(self, "test", 1, seed, sizes)[0]

  def users_code(self) -> dict[str, object]:
    return {} if self.is_built_in else {"simulator": self.game}

  def splits_by_hash(self, rules: SplitRules = SplitRules.DISJOINT) -> bool:
    """Returns True, because a generated problem's split always follows from a hash."""
    return True

  def size_weights(self, sizes: Sequence[Size] = ()) -> dict[Size, float]:
    """Returns equal weights for `sizes`, or the task's own mix if there are none."""
    for size in sizes:
      if size not in self.sizes:
        self._check_other_size(size)
    return dict.fromkeys(sizes, 1.0) if sizes else dict(self.sizes)

  def problems_to_survey(self, most: int) -> int:
    return most if self.shows_grid else min(most, FEW_PROBLEMS)

  @abc.abstractmethod
  def describe_problems(self, problems: Sequence[Problem]) -> str:
    """Sums up a split of a dataset in words."""

  def check(self) -> None:
    """Raises if the game gives different problems for the same seed. A pass is cached."""
    if self._is_checked:
      return
    sizes = list(self.sizes)
    for trial in range(_TRIALS):
      size = sizes[trial % len(sizes)]
      first, second = (
        self.generate_problem(np.random.default_rng(trial), size, Variety()) for _ in range(2)
      )
      if culprit := next(_differences(first, second, trial < _TRIALS_OF_EVERY_FRAME), None):
        raise ValueError(
          f"{self.name} is not repeatable: its {culprit} gave two results for the same input, so "
          "answers would contradict their pictures. All randomness must come from the `rng` of "
          "`sample`, and all that changes must be kept in the state"
        )
    self._is_checked = True

  def _check_other_size(self, size: Any) -> None:
    """Raises unless a size that the game does not list is a square grid in the allowed range."""
    if self.has_fixed_sizes:
      own = ", ".join(map(size_name, self.sizes))
      raise ValueError(f"{self.name} has only the grid sizes {own}; got {size}")
    least: Any = min(self.sizes)
    if not least <= size <= grid.MAX_SIZE:
      raise ValueError(f"{self.name} grid sizes run from {least} to {grid.MAX_SIZE}; got {size}")

  def _read_size(self, size: Any) -> Size:
    return grid.read_shape(size)

  def _read_wording(self, game: Game) -> Wording:
    return Wording(
      instruction=game.instruction.strip() + "\n",
      actions={name: with_space(sentence) for name, sentence in game.actions.items()},
      ending="Action sequence stopped. ",
    )

  def _check_attributes(self, game: Game) -> None:
    kind = type(game).__name__
    for field in ("name", "instruction", "actions", "sizes", "max_actions"):
      if not getattr(game, field, None):
        raise ValueError(f"{kind} must set `{field}`")
    if not isinstance(game.name, str) or not isinstance(game.instruction, str):
      raise ValueError(f"{kind}.name and instruction must be text")
    if not re.fullmatch(r"[\w-]+", game.name):
      raise ValueError(f"{kind}.name may hold only letters, digits, hyphens and underscores")
    if not isinstance(game.sizes, Collection) or not isinstance(game.max_actions, int):
      raise ValueError(f"{kind}.sizes must be a list of numbers, and max_actions one number")
    if not isinstance(game.actions, Mapping) or not all(
      isinstance(text, str) for pair in game.actions.items() for text in pair
    ):
      raise ValueError(f"{kind}.actions must map names to sentences, as in {{'up': 'Go up.'}}")
    if game.max_actions > MAX_ACTIONS:
      raise ValueError(f"{kind}.max_actions is over the limit of {MAX_ACTIONS}")


def generate_split(
  task: GameTask,
  split: str,
  count: int,
  seed: int,
  sizes: Sequence[Any] = (),
  broad: bool = False,
  at_most: bool = False,
  unusual: bool = False,
) -> list[Problem]:
  """Generates `count` distinct problems of one split. With `at_most`, finding fewer is no error.

  When one grid size has no new problems left, the other sizes make up the count.
  """
  rng = np.random.default_rng([seed, SPLITS.index(split)])
  variety = Variety(broad=broad, unusual=unusual)
  drawn = itertools.islice(
    task.generate_distinct(rng, split, task.size_weights(sizes), variety), count
  )
  watched = plugins.with_progress(drawn, f"drawing {split} problems", count)
  found = [dataclasses.replace(problem, id=f"{split}-{n}") for n, problem in enumerate(watched)]
  if len(found) < count and not at_most:
    raise ValueError(
      f"found only {len(found)} different {task.name} problems for the {split} split, not {count}; "
      "ask for fewer or for larger grids"
    )
  return found


def generate_dataset(
  task: GameTask,
  count: int,
  seed: int,
  sizes: Sequence[Any] = (),
  broad: bool = False,
  unusual: bool = False,
) -> dict[str, list[Problem]]:
  """Generates `count` distinct problems by split: 80% train, 10% validation and 10% test."""
  if not len(SPLITS) <= count <= MAX_COUNT:
    raise ValueError(f"count must be from {len(SPLITS)} to {MAX_COUNT}; got {count}")
  tenth = max(1, count // 10)
  counts = {"train": count - 2 * tenth, "validation": tenth, "test": tenth}
  return {
    s: generate_split(task, s, counts[s], seed, sizes, broad, unusual=unusual) for s in SPLITS
  }


def check_has_unusual(task: GameTask) -> None:
  """Raises if a task cannot generate unusual lists."""
  if not task.has_unusual:
    raise ValueError(f"only maze and minibehavior have unusual lists; {task.name} has none")


def with_space(sentence: str) -> str:
  """Returns a sentence with one space after it, unless it is empty."""
  return f"{sentence.strip()} " if sentence else ""


def _differences(first: Problem | None, second: Problem | None, all_frames: bool) -> Iterator[str]:
  """Yields the game's methods that may be why two problems from one seed differ, in call order."""
  if first is None or second is None:
    if first is not second:
      yield "`sample`"
    return
  if (repr(first.layout), first.actions) != (repr(second.layout), second.actions):
    yield "`sample`"
  if not np.array_equal(first.frames[0], second.frames[0]):
    yield "`render`"
  if len(first.frames) != len(second.frames):
    yield "`step` or `is_over`"
  steps = range(len(first.frames)) if all_frames else [len(first.frames) - 1]
  # The two problems render in opposite orders, since a frame must not depend on the previous
  # render.
  frames = [first.frames[step] for step in steps]
  for step, frame in zip(steps[::-1], frames[::-1], strict=True):
    if not np.array_equal(frame, second.frames[step]):
      yield "`step` or `render`"
  if (first.answer, first.captions) != (second.answer, second.captions):
    yield "`step`, `answer` or `caption`"
  if (first.focus, first.description) != (second.focus, second.description):
    yield "`agent` or `describe`"


def _to_plain(value: Any) -> Any:
  """Converts a set or a NumPy value to what JSON can hold."""
  if isinstance(value, set | frozenset):
    return sorted(value)
  if isinstance(value, np.ndarray | np.generic):
    return value.tolist()
  raise ValueError(f"a state holds a {type(value).__name__}; override to_json and from_json")


def _with_tuples(value: Any) -> Any:
  if isinstance(value, dict):
    return {key: _with_tuples(each) for key, each in value.items()}
  return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
