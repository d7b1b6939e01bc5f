"""What `train_sokoban.py` teaches, as batches for the passes of a centred model."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mvot_jax.api import Model
from mvot_jax.environments import grid
from mvot_jax.environments.sokoban import art, rules, solver
from mvot_jax.environments.sokoban.rules import SIZE, Kind, Level
from mvot_jax.episode import Episode, Image, Text
from mvot_jax.model.centred_config import CentredConfig
from mvot_jax.sampling.centred_passes import Replies
from mvot_jax.sampling.local_passes import NO_CODE
from mvot_jax.tokenizers.codec import BLANK

Plan = tuple[Level, Sequence[str]]

MOVES = tuple(grid.MOVES)
NO_MOVE = len(MOVES)  # Before a plan's first state, and after its last.
_STEPS = np.array(list(grid.MOVES.values()))
_SCATTERED_BOARDS = 40_000
_MOST_RUNS = 60  # Of random moves in one direction, on the way astray.


class States(NamedTuple):
  """The boards along some plans, each with the numbers of the moves before and after it."""

  boards: Int[np.ndarray, "M S S"]
  before: Int[np.ndarray, " M"]
  after: Int[np.ndarray, " M"]


class Taught(NamedTuple):
  """Replies, and the token that should follow each of their tokens, or -1 for any."""

  replies: Replies
  targets: Int[np.ndarray, "B R"]


def states_along(plans: Iterable[Plan]) -> States:
  """Returns the states of the plans, in all eight turns and mirrors."""
  found = []
  for level, plan in itertools.chain.from_iterable(itertools.starmap(_symmetries, plans)):
    numbers = np.array([NO_MOVE, *map(MOVES.index, plan), NO_MOVE], np.int8)
    levels = list(itertools.accumulate(plan, Level.after, initial=level))
    found.append((rules.boards(levels), numbers[:-1], numbers[1:]))
  return States(*map(np.concatenate, zip(*found, strict=True)))


def states_astray(states: States, count: int, rng: np.random.Generator) -> States:
  """Returns unsolved states that random moves lead to from these. Many can no longer be solved.

  A model that has only seen good plans takes a level to be solved once nothing is left to push.
  """
  levels, before = list[Level](), list[int]()
  while len(levels) < count:
    level = Level.from_any_board(states.boards[rng.integers(len(states.boards))])
    moves = rng.integers(len(MOVES), size=rng.integers(1, _MOST_RUNS))
    for move in moves.repeat(rng.integers(1, 4, len(moves))).tolist():
      level = level.after(MOVES[move])
    if not level.is_solved:
      levels.append(level)
      before.append(moves[-1])
  return States(rules.boards(levels), np.array(before), np.full(count, NO_MOVE))


def _symmetries(level: Level, plan: Sequence[str]) -> Iterator[Plan]:
  """Yields a plan in each turn and mirror, with the solver's choice among equally short walks.

  A search pays for every choice that the model is unsure of, even if either way will do.
  """
  compass = np.full((3, 3), NO_MOVE)
  compass[tuple(_STEPS.T + 1)] = range(len(MOVES))
  for board, turned in zip(rules.symmetries(level.board()), rules.symmetries(compass), strict=True):
    names = {MOVES[old]: new for old, new in zip(turned[tuple(_STEPS.T + 1)], MOVES, strict=True)}
    other = Level.from_board(board)
    yield other, solver.with_shortest_walks(other, [names[move] for move in plan])


class Teacher:
  """Makes random batches in one model's tokens.

  Attributes:
    frame_cells: The rows and columns of a frame's codes, for the tables of the words.
    window_cells: Those of a window, for the tables of the canvas.
    tokens: The token of each move, and then that of the answer.
  """

  def __init__(self, model: Model, rng: np.random.Generator, boards: int = _SCATTERED_BOARDS):
    """Makes a teacher that draws its cells from so many random `boards`."""
    processor, config = model.processor, model.network.config
    assert isinstance(config, CentredConfig)
    self._config, self._rng = config, rng
    self.frame_cells = np.indices((SIZE, SIZE + 1)).reshape(2, -1)
    self.window_cells = config.window_offsets() + config.window
    kinds = np.resize(list(Kind), (SIZE, SIZE))
    picture = art.mosaic([art.tile(Kind(kind)) for kind in kinds.ravel()], SIZE)
    frame = Image(picture, size=SIZE)
    self._codes = processor.codes(frame)[0, : len(Kind)].astype(np.int8)
    task = processor.task
    texts = [*task.step_texts(MOVES), task.ending_text(0, "")]
    (self.tokens,) = np.array([processor.text.encode(text) for text in texts]).T

    def words_in(episode: Episode) -> np.ndarray:
      counts = np.bincount(processor.context_tokens(episode), minlength=config.vocab_size)
      counts[processor.vocabulary.codes] = 0
      return counts

    prompt = task.prompt((), frame)
    steps = [prompt.then(Text(text), frame) for text in texts[:NO_MOVE]]
    self._words_after = np.array([words_in(episode) for episode in (*steps, prompt)])
    self._one_word = np.eye(config.vocab_size, dtype=int)
    self._scattered = _scatter(rng, boards)

  def moves(self, states: States, rows: Int[np.ndarray, " B"]) -> Taught:
    """Returns the first word after some states: a move of the plan, or the answer."""
    boards = states.boards[rows]
    tokens = np.full((len(rows), 1), self._config.sep)
    codes = self._frames(boards).reshape(len(rows), -1)
    replies = Replies(tokens, _keepers(boards), codes, self._words_after[states.before[rows]])
    return Taught(replies, self.tokens[states.after[rows], None])

  def stops(self, states: States, count: int) -> Taught:
    """Returns replies that must end: after any move, after the answer, and after a canvas."""
    config, rng = self._config, self._rng
    replies, _ = self.moves(states, rng.integers(len(states.boards), size=count))
    word, is_canvas = self.tokens[rng.integers(NO_MOVE + 1, size=count)], rng.random(count) < 0.4
    tokens = np.tile([config.sep, config.begin_image, config.end_image], (count, 1))
    tokens[~is_canvas, 1] = word[~is_canvas]
    targets = np.where(np.arange(3) == 1 + is_canvas[:, None], config.sep, -1)
    words = replies.words + self._one_word[word] * is_canvas[:, None]
    return Taught(replies._replace(tokens=tokens, words=words), targets)

  def cells(self, count: int) -> Taught:
    """Returns cells of the frames after random moves, which are often bad or blocked.

    Half of them lie in the move's line, a third near the keeper, and the rest anywhere.
    """
    config, rng, rows = self._config, self._rng, np.arange(count)
    chosen = rng.integers(len(self._scattered[0]), size=count)
    before, moves, after = (x[chosen] for x in self._scattered)
    in_line = _STEPS[moves] * rng.choice([-1, 0, 0, 1, 1, 2, 2, 2, 3], size=(count, 1))
    near, anywhere = rng.integers(-2, 3, (count, 2)), rng.integers(-SIZE, SIZE, (count, 2))
    kind = rng.random((count, 1))
    cells = _keepers(before) + np.select([kind < 1 / 2, kind < 5 / 6], [in_line, near], anywhere)
    down, across = (cells % (SIZE, SIZE + 1)).T
    margins = [(0, 0), *[(config.window, config.window)] * 2]
    padded = np.pad(self._frames(before), margins, constant_values=NO_CODE)
    seen = padded[
      rows[:, None], down[:, None] + self.window_cells[0], across[:, None] + self.window_cells[1]
    ]
    own, new = (self._frames(x)[rows, down, across, None] for x in (before, after))
    words = self._one_word[config.end_image] + self._one_word[self.tokens[moves]]
    replies = Replies(own + config.first_code, np.full((count, 2), config.window), seen, words)
    return Taught(replies, new + config.first_code)

  def _frames(self, boards: Int[np.ndarray, "B S S"]) -> Int[np.ndarray, "B S S+1"]:
    return np.pad(self._codes[boards], [(0, 0), (0, 0), (0, 1)], constant_values=BLANK)


def _keepers(boards: Int[np.ndarray, "B S S"]) -> Int[np.ndarray, "B 2"]:
  return np.argwhere(boards >= Kind.KEEPER)[:, 1:]


def _scatter(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
  """Returns boards with things strewn over them, a move on each, and the boards after it."""
  inner = SIZE - 2
  walls, targets, crates = rng.random((3, count, inner, inner)) < 0.6 * rng.random((3, count, 1, 1))
  keepers = np.eye(inner**2, dtype=bool)[rng.integers(inner**2, size=count)].reshape(walls.shape)
  floor = ~walls | keepers
  kinds = floor * (1 + targets + np.where(keepers, 4, 2 * crates))
  boards = np.pad(kinds, [(0, 0), (1, 1), (1, 1)]).astype(np.uint8)
  moves = rng.integers(len(MOVES), size=count)
  levels = [Level.from_any_board(x).after(MOVES[n]) for x, n in zip(boards, moves, strict=True)]
  return boards, moves, rules.boards(levels)
