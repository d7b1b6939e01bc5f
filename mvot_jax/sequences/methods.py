"""Methods: what a model writes and draws before its answer. No other file tells them apart."""

import abc
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mvot_jax.episode import Episode, Image, Part, Text, format_answer, last_image
from mvot_jax.sequences import contexts
from mvot_jax.sequences.contexts import ContextPolicy
from mvot_jax.task import Task

# A trace may run this many steps past its list, so that the limit never forces the answer.
_SPARE_STEPS = 2
_LAYOUT_CELLS = 12  # A layout's description lists about this many cells at most.
_STATE_TOKENS = 24  # This is ample for a written state such as "Mira has 123."
_PARTS_PER_TEXT = 8  # This limit stops a method that never asks for words, and never ends.


class Lengths(NamedTuple):
  """The token counts of a task's longest sentence, of a caption, and of a cell with a caption."""

  sentence: int
  caption: int
  cell: int
  actions: int  # This one counts the actions that the prompt lists.


class Method(abc.ABC):
  """A way to reason. A subclass defines `episode` and `next_part`.

  Attributes:
    name: Its name in results and in a saved model. By default, the name of the class.
    style: What its trace holds: "steps", a "search" and then steps, the "moves" in one text, or
      the "answer" alone.
    draws_states: Whether it draws the whole state after a step. A planner then needs only its last
      frame in view, and MVoT's recipe and rewards for single moves apply.
    needs_steps: Whether it has nothing to learn from problems that give only an answer.
    hidden_frames: The share of rows that it practises on with no frames, except on Chameleon.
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
    """True for a built-in method. A user's method may write anything, so its texts are measured."""
    return self.name in BUILT_IN

  @property
  def draws_each_move(self) -> bool:
    """True if its frames are the states that its moves lead to, and nothing else."""
    return self.draws_states and self.style == "steps"

  def default_context(self, task: Task) -> str:
    """Returns the name of the context policy that a command trains it with on a task."""
    context = task.defaults.context
    if context in ("recent", "full") and self.draws_states:
      return context
    if context == "step" and self.is_built_in and self.needs_steps:
      return context
    return "latest"

  @abc.abstractmethod
  def episode(self, true: Episode) -> Episode:
    """Turns a problem's true trace into the episode to train on. Generated parts carry the loss.

    After its prompt, `true` has a `Text` and an `Image` for each executed action, and then the
    ending, a `Text`.
    """

  @abc.abstractmethod
  def next_part(self, episode: Episode) -> Part | None:
    """Returns the part that comes next when sampling, or None at the end.

    The model fills in a generated part, whose content is only a draft. A given part is inserted.
    """

  def ending(self, episode: Episode) -> str:
    """Returns what a trace shows as its `ending`: the words after the last frame."""
    texts = itertools.takewhile(lambda part: not isinstance(part, Image), episode.trace[::-1])
    return "".join(_complete_texts(list(texts)[::-1]))

  def max_tokens(self, lengths: Lengths) -> int:
    """Returns the most tokens of text that one part may have before it is cut off.

    `lengths` has the tokens of the task's longest `sentence` and of a `caption`, and the number of
    listed `actions`.
    """
    return 2 * lengths.sentence

  def max_texts(self, steps: int) -> int:
    """Returns the most `Text`s that may be generated for a list of so many steps."""
    return 4 * (steps + _SPARE_STEPS)


class Stepwise(Method):
  """A method that writes a text for each step, and not one response."""

  needs_steps = True

  def max_texts(self, steps: int) -> int:
    return steps + _SPARE_STEPS + 1

  def ending(self, episode: Episode) -> str:
    """Returns the words after the last frame, without a final text that gives no answer."""
    is_unfinished = episode.answer is None and isinstance(episode.parts[-1], Text)
    return super().ending(episode.before(-1) if is_unfinished else episode)


class MVoT(Stepwise):
  """The paper's method: it writes each step, and draws the state that the step leads to."""

  name = "mvot"
  draws_states = True

  def episode(self, true: Episode) -> Episode:
    """Returns the true trace unchanged, since it already alternates texts and frames."""
    return true

  def next_part(self, episode: Episode) -> Part | None:
    if not isinstance(episode.parts[-1], Text):
      return Text(generated=True)
    return Image(generated=True) if episode.answer is None else None


class Search(MVoT):
  """A planning method that draws a puzzle's thoughts, such as a search, and then its moves."""

  name = "search"
  style = "search"

  def episode(self, true: Episode) -> Episode:
    """Returns the episode with the solver's search and moves as its trace, and then the ending."""
    if "search" not in true.notes:
      raise ValueError("search is for the solved problems of planning tasks, such as maze-plan")
    return true.with_trace([*true.notes["search"](), true.parts[-1]])

  def max_texts(self, steps: int) -> int:
    """Allows twice as many steps as `MVoT`, since the search comes before the moves."""
    return super().max_texts(2 * steps)


class Interleaved(Stepwise):
  """A baseline that trains with the true frames in view and no loss on them, and only writes."""

  name = "interleaved"
  hidden_frames = 0.5  # It is tested with no frames, which a small model must practise.

  def episode(self, true: Episode) -> Episode:
    """Moves each caption into its step's text, and marks each frame as given, with no loss."""
    parts = list[Part]()
    for words, frame in _true_steps(true):
      bare = dataclasses.replace(frame, caption="", generated=False)
      parts += [Text(words.text + frame.caption, generated=True), bare]
    return true.with_trace([*parts, true.parts[-1]])

  def next_part(self, episode: Episode) -> Part | None:
    """Alternates generated texts with empty given texts, which stand for the missing frames."""
    if len(episode.trace) % 2 == 0:
      return Text(generated=True)
    return Text() if episode.answer is None else None

  def max_tokens(self, lengths: Lengths) -> int:
    return 2 * (lengths.sentence + lengths.caption)


class Direct(Method):
  """A baseline that gives the answer at once."""

  name = "direct"
  style = "answer"

  def episode(self, true: Episode) -> Episode:
    """Replaces the whole trace with one text that gives only the answer."""
    return true.with_trace([Text(format_answer(true.answer, true.answer_tags), generated=True)])

  def next_part(self, episode: Episode) -> Part | None:
    return None if episode.trace else Text(generated=True)


class Moves(Direct):
  """A planning baseline that writes the moves and the answer in one response, with no frames."""

  name = "moves"
  style = "moves"
  needs_steps = True

  def episode(self, true: Episode) -> Episode:
    """Joins all the texts of the trace into one response, and drops the frames."""
    words = "".join(part.text for part in true.trace if isinstance(part, Text))
    return true.with_trace([Text(words, generated=True)])

  def max_tokens(self, lengths: Lengths) -> int:
    return (lengths.actions + _SPARE_STEPS) * lengths.sentence


class CoT(Direct):
  """A baseline whose one response describes the layout, and the agent's cell after each step."""

  name = "cot"
  style = "steps"
  needs_steps = True

  def episode(self, true: Episode) -> Episode:
    """Replaces the trace with one text: the start, each step with its cell, and the answer.

    A problem that brings its own text-only reasoning, in the note `words_alone`, uses that instead.
    """
    if "words_alone" in true.notes:
      return true.with_trace([Text(true.notes["words_alone"], generated=True)])
    if "cells" not in true.notes:
      raise ValueError(f"{self.name} needs the agent's cell at each step, which this task lacks")
    steps = zip(_true_steps(true), map(describe_cell, true.notes["cells"][1:]), strict=True)
    walk = "".join(words.text + cell + frame.caption for (words, frame), cell in steps)
    response = self._describe_start(true) + walk + super().ending(true)
    return true.with_trace([Text(response, generated=True)])

  def max_tokens(self, lengths: Lengths) -> int:
    walk = lengths.actions * (lengths.sentence + lengths.cell)
    return 2 * (lengths.sentence + walk + _LAYOUT_CELLS * lengths.cell)

  def _describe_start(self, true: Episode) -> str:
    """Returns the words that open the response, before its first step."""
    return f"{true.notes['description']} "


class CoTNoLayout(CoT):
  """A chain of thought that gives only the agent's cells, and no description of the layout."""

  name = "cot_no_layout"

  def max_tokens(self, lengths: Lengths) -> int:
    return super().max_tokens(lengths) - 2 * _LAYOUT_CELLS * lengths.cell

  def _describe_start(self, true: Episode) -> str:
    """Returns only the sentence that gives the agent's first cell."""
    return describe_cell(true.notes["cells"][0])


class _Streamed(Method):
  """A method that is told one action at a time, and draws or writes the state after each.

  Its trace is the first state, then each action with the state after it, the question, the answer.
  """

  def __init__(self, method: Method):
    self.name = method.name
    self.draws_states = method.draws_states
    self.needs_steps = method.needs_steps
    self.hidden_frames = method.hidden_frames

  def episode(self, true: Episode) -> Episode:
    """Returns the episode with each action as a given text, followed by its generated state."""
    if not true.notes.get("captions_are_states"):
      raise ValueError("--context=step is for a task whose captions say its whole state: mathworld")
    parts = [self._first_state(true)]
    for action, (_, frame) in zip(true.actions, _true_steps(true), strict=True):
      written = Text(streamed_sentence(frame.caption), generated=True)
      state = dataclasses.replace(frame, caption="") if self.draws_states else written
      parts += [Text(streamed_sentence(action)), state]
    question = Text(streamed_sentence(true.notes["question"]))
    return true.with_trace([*parts, question, Text(format_answer(true.answer), generated=True)])

  def next_part(self, episode: Episode) -> Part | None:
    """Alternates given actions with generated states, and ends with the question and its answer."""
    trace = episode.trace
    if not trace:
      return self._first_state(episode)
    sentences = [*episode.actions, episode.notes["question"]]
    num_given = len(trace) // 2
    if len(trace) % 2 == 1:  # The trace ends in a state, or in the answer.
      return Text(streamed_sentence(sentences[num_given])) if num_given < len(sentences) else None
    if num_given == len(sentences):
      return Text(generated=True)
    if self.draws_states:
      return Image(generated=True)
    return Text("".join(_complete_texts(trace[-2:-1])), generated=True)  # The last state drafts it.

  def ending(self, episode: Episode) -> str:
    """Returns all the written states and then the answer, joined into one text."""
    generated = episode.trace[2::2]
    num_states = len(episode.actions)
    states = (f"{state.strip()} " for state in _complete_texts(generated[:num_states]))
    return "".join([*states, *_complete_texts(generated[num_states:])])

  def max_tokens(self, lengths: Lengths) -> int:
    """Returns a fixed limit, which is enough for one written state."""
    return _STATE_TOKENS

  def _first_state(self, episode: Episode) -> Part:
    """Returns the prompt's frame if states are drawn, and else an empty text."""
    first = episode.prompt[-1]
    if self.draws_states and isinstance(first, Image):
      return dataclasses.replace(first, caption="")
    return Text()


BUILT_IN: dict[str, type[Method]] = {
  kind.name: kind for kind in (MVoT, Direct, CoT, CoTNoLayout, Interleaved, Moves, Search)
}


def resolve(method: str | Method, context: str | ContextPolicy) -> tuple[Method, ContextPolicy]:
  """Returns a method and a context policy, given by name or not, and checks that they fit."""
  if isinstance(method, str | _Streamed):
    name = method if isinstance(method, str) else method.name
    if name not in BUILT_IN:
      raise ValueError(_describe_unknown("method", name, BUILT_IN))
    method = BUILT_IN[name]()
  if isinstance(context, str) and context not in contexts.BUILT_IN:
    raise ValueError(_describe_unknown("context", context, contexts.BUILT_IN))
  policy = contexts.BUILT_IN[context] if isinstance(context, str) else context
  if not isinstance(method, Method):
    raise ValueError(f"a method is an instance of mvot_jax.Method; got {method!r:.60}")
  if not callable(policy):
    raise ValueError(f"a context policy is a function of the episode; got {policy!r:.60}")
  is_built_in = type(method) is BUILT_IN.get(method.name)
  if method.name in BUILT_IN and not is_built_in:
    raise ValueError(f"{method.name} is the name of a built-in method; choose another")
  name = contexts.policy_name(policy)
  if contexts.BUILT_IN.get(name, policy) is not policy:
    raise ValueError(f"{name} is the name of a built-in context; choose another")
  is_for_frames = policy in (contexts.full_history, contexts.recent_step)
  if is_for_frames and is_built_in and isinstance(method, Direct):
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
  """Refuses to switch a small model to another built-in method, whose words it cannot tokenize."""
  before, after = ((method.name, contexts.policy_name(policy)) for method, policy in (own, new))
  if before != after and after[0] in BUILT_IN and after[1] in contexts.BUILT_IN:
    raise ValueError(f"a small model keeps its method, {before[0]} with context {before[1]}")


def check_fits_tasks(method: Method, tasks: Iterable[Task]) -> None:
  """Refuses a built-in method that is made for another kind of task than one of these."""
  if method.is_built_in:
    for task in tasks:
      task.check_method(method)


def streamed_sentence(sentence: str) -> str:
  """Returns a sentence with a leading space, so that its first word has its usual token."""
  return f" {sentence.strip()}" if sentence else ""


def describe_cell(cell: tuple[int, int]) -> str:
  """Returns the sentence in which a chain of thought gives the agent's cell."""
  return f"The agent is at {list(cell)}. "


def _true_steps(true: Episode) -> Iterator[tuple[Text, Image]]:
  """Yields the words and the frame of each step in a problem's true trace."""
  return zip(true.trace[:-1:2], true.trace[1::2], strict=True)  # type: ignore[arg-type]


def _complete_texts(parts: Iterable[Part]) -> list[str]:
  """Returns the words of each text that was not cut off."""
  return [part.text for part in parts if isinstance(part, Text) and not part.cut_off]


def _describe_unknown(kind: str, name: str, known: dict) -> str:
  return f"unknown {kind} {name!r}; choose from {', '.join(known)}, or give yours as file.py:Name"


# Guessing a trace with no model, to draft for speculative decoding and to size its cache


def draft_part(task: Task, episode: Episode, wanted: Part) -> Part:
  """Guesses the content of a part that a method has asked for, unless the method gave a draft.

  The prompt's list of actions is the guess at the words, and each frame the guess at the next.
  """
  if isinstance(wanted, Text) and not wanted.text:
    step = sum(isinstance(part, Text) and bool(part.text) for part in episode.trace)
    return Text(task.draft_text(step, episode.actions), generated=True)
  if isinstance(wanted, Image) and wanted.source is None and wanted.codes is None:
    last = last_image(episode.parts) or wanted
    is_first = any(last is part for part in episode.prompt)
    caption = task.wording.first_caption if is_first else last.caption
    return dataclasses.replace(last, caption=caption, generated=True, ids=None)
  return wanted


def rollout_limits(task: Task, method: Method, episode: Episode) -> tuple[int, int]:
  """Returns the most texts that a rollout may generate, and the most parts that it may reach."""
  texts = method.max_texts(task.max_steps(episode))
  return texts, len(episode.parts) + _PARTS_PER_TEXT * texts


def expected_episode(task: Task, method: Method, episode: Episode) -> Episode:
  """Returns the episode as it would end if the model agreed with every draft."""
  _, max_parts = rollout_limits(task, method, episode)
  while len(episode.parts) < max_parts and (part := method.next_part(episode)):
    episode = episode.then(draft_part(task, episode, part) if part.generated else part)
  return episode


def typical_episode(task: Task, method: Method, action: str = "") -> Episode:
  """Returns the expected episode of a longest list, with no pixels, to show what a method does."""
  actions = [next(iter(task.wording.actions), action)] * max(2, task.max_actions)
  prompt = task.prompt(actions, Image())
  # The first frame gets a caption and no other words, so that it looks like every later frame.
  parts = prompt.parts[0], Image(caption=task.wording.first_caption, step=0)
  return expected_episode(task, method, dataclasses.replace(prompt, parts=parts))
