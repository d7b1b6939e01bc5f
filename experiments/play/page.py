"""The page's layout, and the wiring of its controls to a `Player`."""

import dataclasses
import functools
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gradio as gr

from mvot_jax.episode import Frame
from mvot_jax.experiments.play import tree
from mvot_jax.experiments.play.board import MOST_FRAMES, Board, Player

MOST_UPLOAD = "20mb"
_ARROWS = {"left": "←", "up": "↑", "down": "↓", "right": "→"}
_SECONDS_A_STEP, _SECONDS_A_TRACE = 0.25, 8  # A longer trace is shown only now and then.
_LONGEST_TEXT = 2000
_FRAME_SIDE = 280  # Gradio shrinks an image to fit, but never enlarges one.
# The arrow keys press the buttons, except while one types or moves a slider.
KEYS = """<script>
document.addEventListener("keydown", (event) => {
  const button = document.getElementById(event.key.replace("Arrow", "go-").toLowerCase());
  if (button && event.key.startsWith("Arrow") && !event.target.closest("input, textarea")) {
    event.preventDefault();
    button.click();
  }
});
</script>"""
STYLE = """
.frame img, #tree img { cursor: crosshair; }
.frame img { height: 280px; }
.frame, #tree { padding: 30px 0 8px !important; }
#true img { cursor: default; }
#brushes .grid-wrap { padding-top: 34px; }
#brushes .grid-container {
  grid-template-columns: repeat(auto-fill, 46px); grid-template-rows: none; grid-auto-rows: 46px;
  gap: 6px;
}
.controls { align-items: end; }
.controls > button { min-height: 46px; }
"""


@dataclasses.dataclass
class _Visit:
  """What the server keeps for one visitor. `shown` has what each control was last sent."""

  model: str = ""
  board: Board | None = None
  brush: int = 0
  shown: dict[str, Any] = dataclasses.field(default_factory=dict)


class Page:
  """The Gradio page for some players, each of which is made when it is first chosen.

  A visitor can name only a key of `players`, and sends only text, clicks and a picture's bytes.
  """

  def __init__(self, players: Mapping[str, Callable[[], Player]]):
    self._players = {name: functools.cache(make) for name, make in players.items()}
    self._lock = threading.Lock()  # The players' sessions serve one visitor at a time.
    options = {"analytics_enabled": False, "delete_cache": (600, 600)}
    with gr.Blocks(title="mvot-jax", **options) as self.blocks:  # type: ignore[arg-type]
      self._visit = gr.State(_Visit())
      self._lay_out()
      self._wire()

  def _lay_out(self) -> None:
    def frame(label: str, name: str) -> gr.Image:
      options = {"interactive": False, "buttons": [], "format": "png", "elem_classes": "frame"}
      return gr.Image(label=label, elem_id=name, **options)  # type: ignore[arg-type]

    names = list(self._players)
    gr.Markdown("## Watch a model think in pictures")
    with gr.Row(elem_classes="controls"):
      self._model = gr.Dropdown(names, value=names[0], label="Model", filterable=False, scale=2)
      self._new = gr.Button("New puzzle")
      self._upload = gr.UploadButton("Upload a picture", type="binary")
      self._start = gr.Textbox(
        label="Its start marker", placeholder="red, top or 0,2", max_length=40
      )
    with gr.Row():
      self._puzzle = frame("Puzzle: click to paint", "puzzle")
      self._imagined = frame("Imagined: click to change", "imagined")
      self._true = frame("True, from the simulator", "true")
    with gr.Row(elem_classes="controls"):
      self._words = gr.Textbox(label="The step's words", interactive=False, elem_id="words")
      self._position = gr.Slider(0, 1, 0, step=1, label="Step", elem_id="position")
      self._message = gr.Textbox(label="Result", interactive=False, elem_id="message", scale=2)
    with gr.Row(elem_classes="controls"):
      self._actions = gr.Textbox(label="Moves to think about", max_length=_LONGEST_TEXT, scale=3)
      self._think = gr.Button("Think", variant="primary", min_width=90)
      self._go_on = gr.Button("Go on from here", min_width=180)
      self._arrows = {
        action: gr.Button(arrow, elem_id=f"go-{action}", min_width=46, scale=0)
        for action, arrow in _ARROWS.items()
      }
      self._other = gr.Dropdown([], label="Other actions", filterable=False, min_width=110)
      self._budget = gr.Number(300, label="Frames", minimum=1, maximum=MOST_FRAMES, min_width=90)
      self._search = gr.Button("Search", variant="primary", min_width=90)
    self._tree = gr.Image(
      label="The search: click a node. Red ends a trace, and a hollow frame was drawn before.",
      interactive=False,
      buttons=[],
      format="png",
      visible=False,
      elem_id="tree",
    )
    self._brushes = gr.Gallery(
      label="Kinds of cell: click one to paint with it",
      allow_preview=False,
      buttons=[],
      format="png",
      height=150,
      interactive=False,
      elem_id="brushes",
    )

  def _wire(self) -> None:
    outputs = [self._puzzle, self._imagined, self._true, self._words, self._position]
    outputs += [self._message, self._actions, self._other, self._tree, self._brushes]
    outputs += [self._search, self._budget]

    def on(event: Any, function: Callable[..., Any], *inputs: Any, **options: Any) -> None:
      options |= {"show_progress": options.get("show_progress", "hidden")}
      event(function, [self._visit, *inputs], outputs, api_visibility="undocumented", **options)

    for event in (self.blocks.load, self._model.input, self._new.click):
      on(event, self._on_new_puzzle, self._model, show_progress="minimal")
    on(self._upload.upload, self._on_upload, self._upload, self._start, show_progress="minimal")
    on(self._brushes.select, self._on_brush)
    on(self._puzzle.select, self._on_puzzle_click, trigger_mode="multiple")
    on(self._imagined.select, self._on_frame_click, trigger_mode="multiple")
    on(self._tree.select, self._on_tree_click)
    on(self._position.input, self._on_position, self._position, trigger_mode="always_last")
    on(self._think.click, self._on_think, self._actions)
    on(self._go_on.click, self._on_go_on)
    on(self._search.click, self._on_search, self._budget, show_progress="minimal")
    on(self._other.input, self._on_action, self._other)
    for action, button in self._arrows.items():
      steer = functools.partial(self._on_action, action=action)
      on(button.click, steer, trigger_mode="multiple", concurrency_id="steering")

  # The events. Each returns the updates of the controls.

  def _on_new_puzzle(self, visit: _Visit, model: str) -> dict[Any, Any]:
    if model != visit.model:
      visit.model, visit.board, visit.brush = model, None, 0
    return self._apply(visit, lambda player: player.new_puzzle(secrets.randbelow(2**31)))

  def _on_upload(self, visit: _Visit, data: bytes, start: str) -> dict[Any, Any]:
    return self._apply(visit, lambda player: player.upload(data or b"", start or ""))

  def _on_brush(self, visit: _Visit, event: gr.SelectData) -> Any:
    visit.brush = int(event.index)
    return gr.skip()

  def _on_puzzle_click(self, visit: _Visit, event: gr.SelectData) -> dict[Any, Any]:
    return self._paint(visit, Player.paint_puzzle, *event.index)

  def _on_frame_click(self, visit: _Visit, event: gr.SelectData) -> dict[Any, Any]:
    return self._paint(visit, Player.paint_frame, *event.index)

  def _paint(self, visit: _Visit, paint: Callable[..., Board], x: int, y: int) -> dict[Any, Any]:
    def change(player: Player) -> Board:
      zoom = _zoom(player.picture(board := _board(visit)))
      return paint(player, board, x / zoom, y / zoom, visit.brush)

    return self._apply(visit, change)

  def _on_tree_click(self, visit: _Visit, event: gr.SelectData) -> dict[Any, Any]:
    def show_path(_: Player) -> Board:
      board, (x, y) = _board(visit), event.index
      return board.with_path(tree.node_at(board.tree, x, y).path) if board.tree else board

    return self._apply(visit, show_path)

  def _on_position(self, visit: _Visit, position: float) -> dict[Any, Any]:
    def move(_: Player) -> Board:
      board = _board(visit)
      return dataclasses.replace(board, position=max(0, min(int(position), len(board.path) - 1)))

    return self._apply(visit, move)

  def _on_action(self, visit: _Visit, action: str) -> dict[Any, Any]:
    visit.shown.pop("other", None)  # This empties the list's choice, so that it can come again.
    return self._apply(visit, lambda player: player.steer(_board(visit), action))

  def _on_search(self, visit: _Visit, budget: float | None) -> dict[Any, Any]:
    return self._apply(visit, lambda player: player.search(_board(visit), int(budget or 0)))

  def _on_think(self, visit: _Visit, actions: str) -> Iterator[dict[Any, Any]]:
    yield from self._stream(visit, lambda player: player.think(_board(visit), actions or ""))

  def _on_go_on(self, visit: _Visit) -> Iterator[dict[Any, Any]]:
    yield from self._stream(visit, lambda player: player.go_on(_board(visit)))

  def _stream(
    self, visit: _Visit, begin: Callable[[Player], Iterator[Board]]
  ) -> Iterator[dict[Any, Any]]:
    """Shows a trace as it grows, slowly enough to follow, until the visitor does something else."""
    boards, began, last = functools.cache(begin), time.monotonic(), visit.board

    def advance(player: Player) -> Board:
      board, until = next(boards(player)), time.monotonic() + _SECONDS_A_STEP
      is_late = time.monotonic() - began > _SECONDS_A_TRACE
      while is_late and not board.message and time.monotonic() < until:
        board = next(boards(player))
      return board

    while visit.board is last:
      updates, last = self._apply(visit, advance), visit.board
      yield updates
      if last is None or last.message:  # It has ended, or failed.
        return
      if time.monotonic() - began < _SECONDS_A_TRACE:
        time.sleep(_SECONDS_A_STEP)

  def _apply(self, visit: _Visit, change: Callable[[Player], Board]) -> dict[Any, Any]:
    """Changes a visitor's board. A refusal becomes its message."""
    with self._lock:
      try:
        if visit.model not in self._players:
          raise ValueError("choose a model")
        visit.board = change(self._players[visit.model]())
      except ValueError as error:
        if visit.board is None:
          return {self._message: _sentence(str(error))}
        visit.board = dataclasses.replace(visit.board, message=str(error))
      return self._updates(visit, visit.board, self._players[visit.model]())

  def _updates(self, visit: _Visit, board: Board, player: Player) -> dict[Any, Any]:
    """Returns the new values of the controls, but none for a picture that is unchanged."""

    def has_changed(name: str, *sources: Any) -> bool:
      before, visit.shown[name] = visit.shown.get(name, ()), sources
      return len(before) != len(sources) or any(
        a is not b for a, b in zip(before, sources, strict=True)
      )

    last = max(1, len(board.path) - 1)
    updates: dict[Any, Any] = {
      self._words: board.describe_step(),
      self._message: _sentence(board.message),
      self._position: gr.update(value=board.position, maximum=last),
    }
    if has_changed("frame", board.node):
      true = player.true_frame(board)
      updates[self._imagined] = _enlarge(board.node.image)
      updates[self._true] = None if true is None else _enlarge(true)
    if has_changed("puzzle", board.codes):
      updates[self._puzzle] = _enlarge(player.picture(board))
    if has_changed("actions", player, board.actions):
      updates[self._actions] = gr.update(value=board.actions, visible=player.words.lists_actions)
    if has_changed("other", player):
      others = [action for action in player.words.wording.actions if action not in _ARROWS]
      updates[self._other] = gr.update(choices=others, value=None, visible=bool(others))
    if has_changed("brushes", player):
      can_search = bool(player.words.goal_answer) or not player.words.lists_actions
      updates |= {
        control: gr.update(visible=can_search) for control in (self._search, self._budget)
      }
      updates[self._brushes] = gr.update(value=player.palette.tiles, selected_index=0)
    if has_changed("tree", board.tree, board.tree and board.path):
      picture = tree.draw_tree(board.tree, board.path) if board.tree else None
      updates[self._tree] = gr.update(value=picture, visible=bool(board.tree))
    return updates


def _board(visit: _Visit) -> Board:
  if visit.board is None:
    raise ValueError("there is no puzzle yet; upload a picture")
  return visit.board


def _zoom(frame: Frame) -> int:
  return math.ceil(_FRAME_SIDE / max(frame.shape[:2]))


def _enlarge(frame: Frame) -> Frame:
  return frame.repeat(_zoom(frame), axis=0).repeat(_zoom(frame), axis=1)


def _sentence(message: str) -> str:
  """Returns an error's message with a capital and a full stop."""
  return f"{message[0].upper()}{message[1:].removesuffix('.')}." if message else ""
