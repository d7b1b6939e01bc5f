"""What the page does, with no Gradio: each function takes a visitor's `Board` to the next."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from mvot_jax.api import Model
from mvot_jax.environments.game import GameTask, generate_split
from mvot_jax.environments.puzzle_task import PuzzleTask
from mvot_jax.environments.simulator import SimulatorTask
from mvot_jax.episode import Episode, Frame, Text, last_image, words_of
from mvot_jax.experiments.play.painting import Palette
from mvot_jax.imagining.searches import search
from mvot_jax.io import image_files
from mvot_jax.sampling.node import Node
from mvot_jax.sequences.prompts import has_open_list
from mvot_jax.task import Problem
from mvot_jax.tokenizers.codec import Codes

MOST_FRAMES = 2000  # In a search, which a visitor has to wait for.
_SURVEYED = 24


@dataclasses.dataclass(frozen=True, kw_only=True)
class Board:
  """One visitor's puzzle, and the trace that is on show.

  Attributes:
    codes: The puzzle, as it was painted.
    state: The puzzle in the simulator, or None if that cannot read it. No model is shown it.
    actions: The list for a model that follows one, as it would be typed.
    path: The nodes of the trace, from the root on.
    position: The index of the node on show.
    tree: The nodes that the last search drew.
  """

  model: str
  codes: Codes
  state: Any
  actions: str = ""
  mission: str = ""
  path: Sequence[Node]
  position: int = 0
  tree: Sequence[Node] = ()
  message: str = ""

  @property
  def node(self) -> Node:
    """The node on show."""
    return self.path[self.position]

  def describe_step(self) -> str:
    """Returns the words that the model wrote for the node on show."""
    if not self.position:
      return "The given picture."
    before = len(self.path[self.position - 1].episode.parts)
    return " ".join(" ".join(map(words_of, self.node.episode.parts[before:])).split())

  def with_path(self, path: Sequence[Node], message: str = "") -> "Board":
    """Returns the board with the last node of another trace on show."""
    return dataclasses.replace(self, path=tuple(path), position=len(path) - 1, message=message)


class Player:
  """A model as the page plays it. All visitors share one, and so its cache and its programs.

  Attributes:
    task: The model's task with its simulator, or None if that is a user's code which is not here.
  """

  def __init__(self, name: str, model: Model, task: GameTask | None):
    self.name, self.model, self.task = name, model, task
    self.words, self._images = model.processor.task, model.processor.images
    if self.words.is_free_form:
      raise ValueError("the page is for tasks of one picture; for interleaved data, use mvot solve")
    self._session, self._has_compiled = model.session(rows=1), False

  @functools.cached_property
  def palette(self) -> Palette:
    """The brushes of the model's codes."""
    problems = self._draw_problems(_SURVEYED, seed=0) if self._images.sizes else []
    frames = [self._images.encode_known_frame(x.frames[0], x.size) for x in problems]
    return Palette(self._images, frames)

  def picture(self, board: Board) -> Frame:
    """Returns the puzzle as it was painted."""
    return self._images.decode_frame(board.codes)

  def true_frame(self, board: Board) -> Frame | None:
    """Returns what the moves on show really lead to, or None if the simulator cannot say."""
    task, state = self.task, board.state
    if state is None or not isinstance(task, SimulatorTask | PuzzleTask):
      return None
    for action in filter(None, (node.action for node in board.path[1 : board.position + 1])):
      if isinstance(task, SimulatorTask) and task.is_over(state):
        break
      with contextlib.suppress(ValueError):  # The rules forbid that move, so nothing happens.
        state = task.step(state, action)
    return task.render(state, self.model.frames)

  # Puzzles

  def new_puzzle(self, seed: int) -> Board:
    """Returns a board with a problem of the test split."""
    problems = self._draw_problems(1, seed)
    if not problems:
      raise ValueError("this model's task cannot make puzzles here; upload a picture")
    (problem,), task = problems, self.task
    state = task.first_state(problem) if isinstance(task, SimulatorTask | PuzzleTask) else None
    joiner = ", " if self.words.wording.actions else " "
    board = self._start(problem.frames[0], problem.mission)
    if not self._has_compiled and self.words.wording.actions:  # Or else the first key would wait.
      self._session.step(board.path, [next(iter(self.words.wording.actions))])
      self._has_compiled = True
    return dataclasses.replace(board, state=state, actions=joiner.join(problem.actions))

  def upload(self, data: bytes, start: str = "") -> Board:
    """Returns a board with the puzzle in an image file. `start` is as for `Model.prompt`."""
    board = self._start(image_files.decode_picture(data), start=start.strip())
    return dataclasses.replace(board, message=board.message or "This is how the picture was read.")

  def paint_puzzle(self, board: Board, x: float, y: float, brush: int) -> Board:
    """Paints a cell of the puzzle. One that is not whole yet can still be painted on."""
    codes = self.palette.paint(board.codes, self.palette.cell_at(x, y), brush, moves_markers=True)
    try:
      fresh = self._start(self._images.decode_frame(codes), board.mission)
    except ValueError as error:
      fresh = dataclasses.replace(board.with_path(board.path[:1], str(error)), state=None, tree=())
    return dataclasses.replace(fresh, codes=codes, actions=board.actions)

  # Traces

  def think(self, board: Board, actions: str) -> Iterator[Board]:
    """Yields the board after each step that the model takes by itself, from the puzzle on."""
    names = self.words.read_actions(actions) if self.words.lists_actions else []
    root = self._session.root(self._prompt(board, names))
    yield from self.go_on(dataclasses.replace(board, actions=actions, tree=()).with_path([root]))

  def go_on(self, board: Board) -> Iterator[Board]:
    """Yields the board after each step that the model takes by itself, from the node on show."""
    if has_open_list(board.node.episode):
      raise ValueError("these moves were not from a list; go on with the arrows, or press Think")
    path = list(board.path[: board.position + 1])
    while not path[-1].is_terminal:
      path += self._session.expand([path[-1]])[0]
      yield board.with_path(path)
    yield board.with_path(path, _describe_end(path[-1]))

  def steer(self, board: Board, action: str) -> Board:
    """Has the model draw what an action leads to from the node on show."""
    node = board.node
    if self.words.lists_actions and not has_open_list(node.episode):
      node = self._with_open_list(board)
    if node.is_terminal:
      raise ValueError("the trace has ended here; step back, or take a new puzzle")
    (child,) = self._session.step([node], [action])
    path = [
      *board.path[: board.position],
      dataclasses.replace(node, action=board.node.action),
      child,
    ]
    return board.with_path(path, _describe_end(child) if child.is_terminal else "")

  def paint_frame(self, board: Board, x: float, y: float, brush: int) -> Board:
    """Paints a cell of the imagined frame on show, and drops the steps after it."""
    if not board.position:
      return self.paint_puzzle(board, x, y, brush)
    codes = self.palette.paint(board.node.codes, self.palette.cell_at(x, y), brush)
    edited = self._session.edit(board.node, codes)
    message = "The frame is changed. The model will go on from it."
    path = [*board.path[: board.position], edited]
    return board.with_path(path, _describe_end(edited) if edited.is_terminal else message)

  def search(self, board: Board, budget: int) -> Board:
    """Searches for a plan in imagination, and shows the path to it."""
    trace = search(self.model, self._prompt(board), min(int(budget), MOST_FRAMES))
    board = dataclasses.replace(board, tree=trace.tree)
    if trace.answer is None:
      return board.with_path(board.path[:1], f"No plan was found in {trace.nodes} frames.")
    found = next(node for node in trace.tree if node.episode is trace.episode)
    result = f"a plan of {len(trace.plan)} moves" if trace.plan else f"the answer {trace.answer}"
    doubts = "".join(f" But {doubt}." for doubt in trace.doubts)
    return board.with_path(found.path, f"It drew {trace.nodes} frames, and found {result}.{doubts}")

  def _draw_problems(self, count: int, seed: int) -> list[Problem]:
    if self.task is None or self.model.frames == "given":
      return []
    sizes = self._images.sizes if self.task.has_grid_sizes and len(self.model.tasks) == 1 else ()
    problems = generate_split(self.task, "test", count, seed, sizes[-1:], at_most=True)
    return [problem.with_frames(self.model.frames) for problem in problems]

  def _start(self, picture: Frame, mission: str = "", start: str = "") -> Board:
    """Returns the board of a picture, with a message if that shows no puzzle by the rules."""
    root = self._session.root(self.model.prompt(picture, mission=mission, start=start))
    state, message = None, ""
    sizes = [len(root.codes)] if self._images.is_unpadded else []
    try:
      state = self.task.read_state(root.image, sizes, self.model.frames) if self.task else None
    except ValueError as error:
      message = str(error)
    return Board(
      model=self.name, codes=root.codes, state=state, mission=mission, path=[root], message=message
    )

  def _prompt(self, board: Board, actions: Sequence[str] = ()) -> Episode:
    return self.model.prompt(self.picture(board), actions, mission=board.mission)

  def _with_open_list(self, board: Board) -> Node:
    """Returns the node on show, with a list that ends where it does, and with no answer."""
    trace = board.node.episode.trace
    last = last_image(trace)
    steps = trace[: trace.index(last) + 1] if last else ()
    taken = [node.action for node in board.path[1 : board.position + 1] if node.action]
    episode = self.words.with_list(self._prompt(board), taken).with_trace(steps)
    has_ended_early = board.node.is_terminal and len(taken) < len(board.node.episode.actions)
    return board.node if has_ended_early else self._session.root(episode)


def _describe_end(node: Node) -> str:
  last = node.episode.parts[-1]
  if node.answer is None or not isinstance(last, Text):
    return "The model reached a limit, and gave no answer."
  return f"The model says: {last.text.strip()}"
