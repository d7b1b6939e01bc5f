"""Methods: what a model writes and draws before its answer. No other file tells them apart."""

import abc
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mvot_jax.episode import Episode, Image, Part, Text, format_answer
from mvot_jax.sequences import contexts
from mvot_jax.sequences.contexts import ContextPolicy
from mvot_jax.task import Task

_SPARE_STEPS = 2  # Allowed beyond the listed actions, so that the limit never prompts an answer.
_LAYOUT_CELLS = 12  # About the most that a layout lists.
_STATE_TOKENS = 24  # Ample for "Mira has 123."


class Lengths(NamedTuple):
  """The tokens of a task's longest sentence, of a caption, and of a cell with its caption."""

  sentence: int
  caption: int
  cell: int
  actions: int  # How many the prompt lists.


class Method(abc.ABC):
  """A way to reason. A subclass defines `episode` and `next_part`.

  Attributes:
    name: Names it in results and in a saved model. By default, the name of the class.
    style: What its trace holds: "steps", a "search" and then steps, the "moves" in one text, or
      the "answer" alone.
    draws_states: Whether it draws the whole state after a step. A planner then needs only its last
      frame in view, and MVoT's recipe and rewards for single moves apply.
    needs_steps: Whether it has nothing to learn from problems that give only an answer.
    hidden_frames: The share of a small model's rows that it practises on with no frames.
  """

  name: str
  style = "steps"
  draws_states = False
  needs_steps = False
  hidden_frames = 0.0

  def __init_subclass__(cls) -> None:
    cls.name = vars(cls).get("name", cls.__name__)

  @property
  def is_built_in(self) -> bool:
    """True if it is one of ours. A user's may write anything, so its texts must be measured."""
    return self.name in BUILT_IN

  @property
  def draws_each_move(self) -> bool:
    """True if its frames are the states that its moves lead to, and nothing else."""
    return self.draws_states and self.style == "steps"

  def default_context(self, task: Task) -> str:
    """Returns the name of the context policy that a command trains it with on a task."""
    suits = {"recent": self.draws_states, "full": self.draws_states}
    suits["step"] = self.is_built_in and self.needs_steps
    return task.defaults.context if suits.get(task.defaults.context) else "latest"

  @abc.abstractmethod
  def episode(self, true: Episode) -> Episode:
    """Turns a problem's true trace into the episode to train on. Generated parts carry the loss.

    After its prompt, `true` has a `Text` and an `Image` for each executed action, and then the
    ending, a `Text`.
    """

  @abc.abstractmethod
  def next_part(self, episode: Episode) -> Part | None:
    """Says what follows when sampling, or None at the end.

    The model fills in a generated part, whose content is only a draft. A given part is inserted.
    """

  def ending(self, episode: Episode) -> str:
    """What a trace shows as its `ending`: the words after the last picture."""
    texts = itertools.takewhile(lambda part: not isinstance(part, Image), episode.trace[::-1])
    return "".join(_closed_words(list(texts)[::-1]))

  def max_tokens(self, lengths: Lengths) -> int:
    """The most tokens of text that one part may have before it is cut off.

    `lengths` has the tokens of the task's longest `sentence` and of a `caption`, and the number of
    listed `actions`.
    """
    return 2 * lengths.sentence

  def max_texts(self, steps: int) -> int:
    """The most `Text`s that may be generated for a list of so many steps."""
    return 4 * (steps + _SPARE_STEPS)


class Stepwise(Method):
  """A method that writes step by step between frames, and not one response."""

  needs_steps = True

  def max_texts(self, steps: int) -> int:
    return steps + _SPARE_STEPS + 1

  def ending(self, episode: Episode) -> str:
    is_unfinished = episode.answer is None and isinstance(episode.parts[-1], Text)
    return super().ending(episode.before(-1) if is_unfinished else episode)


class MVoT(Stepwise):
  """Writes each step, and draws the state that it leads to."""

  name = "mvot"
  draws_states = True

  def episode(self, true: Episode) -> Episode:
    return true

  def next_part(self, episode: Episode) -> Part | None:
    if not isinstance(episode.parts[-1], Text):
      return Text(generated=True)
    return Image(generated=True) if episode.answer is None else None


class Search(MVoT):
  """Plans by drawing a puzzle's thoughts, such as a search from the goal, and then its moves."""

  name = "search"
  style = "search"

  def episode(self, true: Episode) -> Episode:
    if "search" not in true.notes:
      raise ValueError("search is for the solved problems of planning tasks, such as maze-plan")
    return true.with_trace([*true.notes["search"](), true.parts[-1]])

  def max_texts(self, steps: int) -> int:
    return super().max_texts(2 * steps)


class Interleaved(Stepwise):
  """Trains with the true pictures in view but no loss on them, and so writes the steps alone."""

  name = "interleaved"
  hidden_frames = 0.5  # It is tested with none, which a model from scratch must practise.

  def episode(self, true: Episode) -> Episode:
    parts = list[Part]()
    for words, picture in _steps(true):
      bare = dataclasses.replace(picture, caption="", generated=False)
      parts += [Text(words.text + picture.caption, generated=True), bare]
    return true.with_trace([*parts, true.parts[-1]])

  def next_part(self, episode: Episode) -> Part | None:
    if len(episode.trace) % 2 == 0:
      return Text(generated=True)
    return Text() if episode.answer is None else None  # An empty part, where the picture was.

  def max_tokens(self, lengths: Lengths) -> int:
    return 2 * (lengths.sentence + lengths.caption)


class Direct(Method):
  """Gives the answer at once."""

  name = "direct"
  style = "answer"

  def episode(self, true: Episode) -> Episode:
    return true.with_trace([Text(format_answer(true.answer, true.answer_tags), generated=True)])

  def next_part(self, episode: Episode) -> Part | None:
    return None if episode.trace else Text(generated=True)


class Moves(Direct):
  """Plans in words: it writes the moves and the answer in one response, and draws nothing."""

  name = "moves"
  style = "moves"
  needs_steps = True

  def episode(self, true: Episode) -> Episode:
    words = "".join(part.text for part in true.trace if isinstance(part, Text))
    return true.with_trace([Text(words, generated=True)])

  def max_tokens(self, lengths: Lengths) -> int:
    return (lengths.actions + _SPARE_STEPS) * lengths.sentence


class CoT(Direct):
  """Describes the layout, and then gives the agent's cell after each step, all in one response."""

  name = "cot"
  style = "steps"
  needs_steps = True

  def episode(self, true: Episode) -> Episode:
    if "words_alone" in true.notes:
      return true.with_trace([Text(true.notes["words_alone"], generated=True)])
    if "cells" not in true.notes:
      raise ValueError(f"{self.name} needs the agent's cell at each step, which this task lacks")
    steps = zip(_steps(true), map(describe_cell, true.notes["cells"][1:]), strict=True)
    walk = "".join(words.text + cell + picture.caption for (words, picture), cell in steps)
    response = self._opening(true) + walk + super().ending(true)
    return true.with_trace([Text(response, generated=True)])

  def max_tokens(self, lengths: Lengths) -> int:
    walk = lengths.actions * (lengths.sentence + lengths.cell)
    return 2 * (lengths.sentence + walk + _LAYOUT_CELLS * lengths.cell)

  def _opening(self, true: Episode) -> str:
    return f"{true.notes['description']} "


class CoTNoLayout(CoT):
  """Gives only the agent's cells."""

  name = "cot_no_layout"

  def max_tokens(self, lengths: Lengths) -> int:
    return super().max_tokens(lengths) - 2 * _LAYOUT_CELLS * lengths.cell

  def _opening(self, true: Episode) -> str:
    return describe_cell(true.notes["cells"][0])


class _Streamed(Method):
  """Is told one action at a time, and keeps a state, which MVoT draws and the others write.

  Its trace is the first state, then each action with the state after it, the question, the answer.
  """

  def __init__(self, method: Method):
    self.name, self._draws = method.name, method.draws_states
    self.draws_states, self.needs_steps = method.draws_states, method.needs_steps
    self.hidden_frames = method.hidden_frames

  def episode(self, true: Episode) -> Episode:
    if not true.notes.get("captions_are_states"):
      raise ValueError("--context=step is for a task whose captions say its whole state: mathworld")
    parts = [self._first_state(true)]
    for action, (_, picture) in zip(true.actions, _steps(true), strict=True):
      written = Text(streamed_sentence(picture.caption), generated=True)
      state = dataclasses.replace(picture, caption="") if self._draws else written
      parts += [Text(streamed_sentence(action)), state]
    question = Text(streamed_sentence(true.notes["question"]))
    return true.with_trace([*parts, question, Text(format_answer(true.answer), generated=True)])

  def next_part(self, episode: Episode) -> Part | None:
    trace, given = episode.trace, [*episode.actions, episode.notes["question"]]
    count, is_state = divmod(len(trace), 2)
    if not trace:
      return self._first_state(episode)
    if is_state:
      return Text(streamed_sentence(given[count])) if count < len(given) else None
    if count == len(given):
      return Text(generated=True)
    draft = "".join(_closed_words(trace[-2:-1]))
    return Image(generated=True) if self._draws else Text(draft, generated=True)

  def ending(self, episode: Episode) -> str:
    written, count = episode.trace[2::2], len(episode.actions)
    states = (f"{state.strip()} " for state in _closed_words(written[:count]))
    return "".join([*states, *_closed_words(written[count:])])

  def max_tokens(self, lengths: Lengths) -> int:
    return _STATE_TOKENS

  def _first_state(self, episode: Episode) -> Part:
    first = episode.prompt[-1]
    if self._draws and isinstance(first, Image):
      return dataclasses.replace(first, caption="")
    return Text()


BUILT_IN: dict[str, type[Method]] = {
  kind.name: kind for kind in (MVoT, Direct, CoT, CoTNoLayout, Interleaved, Moves, Search)
}


def resolve(method: str | Method, context: str | ContextPolicy) -> tuple[Method, ContextPolicy]:
  """Looks up the built-in ones by name, and checks that the two go together."""
  if isinstance(method, str | _Streamed):
    name = method if isinstance(method, str) else method.name
    if name not in BUILT_IN:
      raise ValueError(_unknown("method", name, BUILT_IN))
    method = BUILT_IN[name]()
  if isinstance(context, str) and context not in contexts.BUILT_IN:
    raise ValueError(_unknown("context", context, contexts.BUILT_IN))
  policy = contexts.BUILT_IN[context] if isinstance(context, str) else context
  if not isinstance(method, Method):
    raise ValueError(f"a method is an instance of mvot_jax.Method; got {method!r:.60}")
  if not callable(policy):
    raise ValueError(f"a context policy is a function of the episode; got {policy!r:.60}")
  is_built_in = type(method) is BUILT_IN.get(method.name)
  if method.name in BUILT_IN and not is_built_in:
    raise ValueError(f"{method.name} is the name of a built-in method; choose another")
  if contexts.BUILT_IN.get(name := contexts.policy_name(policy), policy) is not policy:
    raise ValueError(f"{name} is the name of a built-in context; choose another")
  if (
    policy in (contexts.full_history, contexts.recent_step)
    and is_built_in
    and isinstance(method, Direct)
  ):
    raise ValueError(
      f"{method.name} has no frames to keep in view; context is for mvot and interleaved"
    )
  if policy is not contexts.last_state:
    return method, policy
  if type(method) is Direct:
    raise ValueError("direct keeps no state, so it must see all the actions: --context=latest")
  if not is_built_in or isinstance(method, Moves | Search):
    raise ValueError(
      f"--context=step is for the built-in methods that follow a list; give {method.name} another"
    )
  return _Streamed(method), policy


def check_can_learn(own: tuple[Method, ContextPolicy], new: tuple[Method, ContextPolicy]) -> None:
  """A small model has no tokens for the words of another built-in method."""
  before, after = ((method.name, contexts.policy_name(policy)) for method, policy in (own, new))
  if before != after and after[0] in BUILT_IN and after[1] in contexts.BUILT_IN:
    raise ValueError(f"a small model keeps its method, {before[0]} with context {before[1]}")


def check_fits_tasks(method: Method, tasks: Iterable[Task]) -> None:
  """Refuses a built-in method that is made for another kind of task than one of these."""
  if method.is_built_in:
    for task in tasks:
      task.check_method(method)


def streamed_sentence(sentence: str) -> str:
  """A streamed sentence. The space makes a name the same token at its start as within it."""
  return f" {sentence.strip()}" if sentence else ""


def describe_cell(cell: tuple[int, int]) -> str:
  return f"The agent is at {list(cell)}. "


def _steps(true: Episode) -> Iterator[tuple[Text, Image]]:
  return zip(true.trace[:-1:2], true.trace[1::2], strict=True)  # type: ignore[arg-type]


def _closed_words(parts: list[Part] | tuple[Part, ...]) -> list[str]:
  return [part.text for part in parts if isinstance(part, Text) and not part.cut_off]


def _unknown(kind: str, name: str, known: dict) -> str:
  return f"unknown {kind} {name!r}; choose from {', '.join(known)}, or give yours as file.py:Name"


_PARTS_FOR_A_TEXT = 8  # Stops a method that never asks for words, and never ends.


def draft_part(task: Task, episode: Episode, wanted: Part) -> Part:
  """Fills in a part that a method has asked for, unless the method gave a draft of its own."""
  if isinstance(wanted, Text) and not wanted.text:
    step = sum(isinstance(part, Text) and bool(part.text) for part in episode.trace)
    return Text(task.draft_text(step, episode.actions), generated=True)
  if isinstance(wanted, Image) and wanted.source is None and wanted.codes is None:
    last = next((part for part in episode.parts[::-1] if isinstance(part, Image)), wanted)
    is_first = any(last is part for part in episode.prompt)
    caption = task.wording.first_caption if is_first else last.caption
    return dataclasses.replace(last, caption=caption, generated=True, ids=None)
  return wanted


def rollout_limits(task: Task, method: Method, episode: Episode) -> tuple[int, int]:
  """The most texts that a rollout may generate, and the most parts that it may come to."""
  texts = method.max_texts(task.max_steps(episode))
  return texts, len(episode.parts) + _PARTS_FOR_A_TEXT * texts


def expected_episode(task: Task, method: Method, episode: Episode) -> Episode:
  """How the episode would go on if the model agreed with every draft."""
  _, most = rollout_limits(task, method, episode)
  while len(episode.parts) < most and (part := method.next_part(episode)):
    episode = episode.then(draft_part(task, episode, part) if part.generated else part)
  return episode


def typical_episode(task: Task, method: Method, action: str = "") -> Episode:
  """The expected episode of a longest list, with no pixels. It shows what a method asks for."""
  actions = [next(iter(task.wording.actions), action)] * max(2, task.max_actions)
  start = task.prompt(actions, Image())
  # As every later picture is, the first is followed by a caption alone.
  parts = start.parts[0], Image(caption=task.wording.first_caption, step=0)
  return expected_episode(task, method, dataclasses.replace(start, parts=parts))
