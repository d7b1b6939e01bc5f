"""A task's problems as episodes: the text of their prompts and of their true traces."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from etils import epath

from mvot_jax.environments import files
from mvot_jax.environments.protocol import Problem, Wording
from mvot_jax.environments.tasks import read_action, read_actions
from mvot_jax.episode import Episode, Image, Part, Text, verdict


class Plan(NamedTuple):
  """Those fields of a planner's trace."""

  plan: list[str]
  status: str
  answer: str | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Template:
  """Turns actions, pictures and an answer into an episode.

  Attributes:
    wording: The task's sentences.
    max_actions: The longest action list that a prompt may hold.
    numbered: Number the steps, and the end of the list, in the prompt and in the trace. A small
      model learns much sooner to find its place by number than by counting.
  """

  plans: ClassVar[bool] = False
  is_free_form: ClassVar[bool] = False  # Whether a prompt is any words with any pictures.

  wording: Wording
  max_actions: int
  numbered: bool

  @property
  def is_open(self) -> bool:
    """Whether any sentence may be an action."""
    return not self.wording.actions

  def with_mission(self, mission: str) -> "Template":
    """Returns the template of one problem, if each problem of the task has its own mission."""
    if not self.wording.needs_mission:
      return self
    return dataclasses.replace(self, wording=self.wording.with_mission(mission))

  def read_actions(self, actions: str | Sequence[str]) -> list[str]:
    """From what a user gave."""
    if isinstance(actions, str):
      return read_actions(actions, self.wording.actions)
    return [read_action(action, self.wording.actions) for action in actions]

  def check_length(self, actions: Sequence[str]) -> None:
    if not 1 <= len(actions) <= self.max_actions:
      raise ValueError(
        f"the list has {len(actions)} actions; this model supports 1 to {self.max_actions}"
      )

  def most_steps(self, episode: Episode) -> int:
    """That a trace from this prompt may need."""
    return self.max_actions if self.is_open else len(episode.actions)

  def guess(self, step: int, actions: Sequence[str]) -> str:
    """The words that are likely at a step, going by the prompt."""
    return self.step(step, actions[step]) if step < len(actions) else self.ending(step, "A")

  def plan_of(self, episode: Episode) -> Plan | None:
    return None

  def prompt(self, actions: Sequence[str]) -> str:
    """The text before the first frame."""
    listed = "".join(self.steps(actions))
    end = self._number(len(actions)) + self.wording.before_picture
    return self.wording.instruction + listed + end

  def steps(self, actions: Sequence[str]) -> list[str]:
    return [self.step(index, action) for index, action in enumerate(actions)]

  def step(self, index: int, action: str) -> str:
    return self._number(index) + (f"{action} " if self.is_open else self.wording.actions[action])

  def ending(self, steps_taken: int, answer: str) -> str:
    return self._number(steps_taken) + self.wording.ending + verdict(answer)

  def start(self, actions: Sequence[str], *pictures: Image) -> Episode:
    """The prompt alone, which is all that a model gets to see of a problem."""
    (picture,) = pictures
    caption = self.wording.first_caption + self.wording.after_picture
    parts = Text(self.prompt(actions)), dataclasses.replace(picture, caption=caption, step=0)
    return Episode(parts, actions=tuple(actions), notes={"question": self.wording.ending})

  def true_episode(self, problem: Problem) -> Episode:
    """Every step with its picture, and the answer. No picture is drawn or read until it is used."""
    self.check_length(problem.actions)

    def picture(step: int) -> Image:
      source, caption = functools.partial(problem.frames.__getitem__, step), problem.captions[step]
      return Image(source, caption, generated=step > 0, step=step, size=problem.size)

    start = self.with_mission(problem.mission).start(problem.actions, picture(0))
    executed, trace = problem.executed, list[Part]()
    for step, words in enumerate(self.steps(executed), 1):
      trace += [Text(words, generated=True), picture(step)]
    trace.append(Text(self.ending(len(executed), problem.answer), generated=True))
    notes = {**start.notes, "description": problem.description}
    notes["captions_are_states"] = self.is_open and problem.step_words is None
    if problem.focus is not None:
      notes["cells"] = tuple(focus.agent for focus in problem.focus)
    return dataclasses.replace(start, parts=(*start.parts, *trace), notes=notes)

  def _number(self, index: int) -> str:
    return f"{index + 1}. " if self.numbered else ""


def read_wording(path: epath.Path, defaults: Wording) -> Wording:
  """Replaces the fields that a JSON file names."""
  record, fields = files.read_json(path), [field.name for field in dataclasses.fields(Wording)]
  with files.located(path):
    if unknown := set(record.keys()) - set(fields):
      raise ValueError(f"unknown field {min(unknown)!r}; choose from {', '.join(fields)}")
    given = record.pop("actions", {})
    if not all(isinstance(text, str) for text in [*record.values(), *given.values()]):
      raise ValueError("every wording must be a string")
    actions = {read_action(name, defaults.actions): text for name, text in given.items()}
    return dataclasses.replace(defaults, **record, actions={**defaults.actions, **actions})
