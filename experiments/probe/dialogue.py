"""Putting one story to a model. The truth judges each reply, and only `+true_state` is shown it."""

import dataclasses
import re
import typing
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from etils import epath

from mvot_jax.environments.mathworld import task
from mvot_jax.environments.mathworld.stories import State, Story
from mvot_jax.experiments.hosted import parsing
from mvot_jax.experiments.hosted.parsing import Number, final_text
from mvot_jax.experiments.hosted.replies import Reply
from mvot_jax.experiments.probe import prompts
from mvot_jax.experiments.probe.prompts import Arm, Part, Prompt
from mvot_jax.io import files, image_files

FORMAT_VERSION = 2
_RESULTS_VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Turn:
  """One request.

  Attributes:
    prompt: Its text. With full history, the earlier turns came before it.
    pictures: The files of the pictures that went with it.
    drawing: The file of the picture that the model replied with, if any.
    expected: The true quantity after this step.
    predicted: The reply's quantity; None if the reply could not be parsed.
    error: None if those agree; else one of `dialogue.ERRORS`.
    is_whole: Whether every key of the state is right. None where no state was asked for.
    reasoning: What a server gave apart from `reply`. None in turns from version 1.
    has_default_temperature: Whether the server rejected ours.
  """

  prompt: str
  pictures: Sequence[str]
  reply: str
  drawing: str | None
  is_truncated: bool
  expected: int
  predicted: Number | None
  error: str | None
  is_whole: bool | None
  reasoning: str | None = None
  has_default_temperature: bool = False

  @property
  def is_outdated(self) -> bool:
    """Version 1 knew only <think>, and showed even that to the model again."""
    return self.reasoning is None and final_text(self.reply) != self.reply


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transcript:
  model: str
  method: str  # With its controls.
  id: str
  depth: int
  story: str
  turns: Sequence[Turn]

  @property
  def is_right(self) -> bool:
    return self.turns[-1].error is None

  @property
  def is_stepwise(self) -> bool:
    return len(self.turns) > 1

  @property
  def first_wrong_step(self) -> int | None:
    """From 0, the opening sentence. None for a method that takes no steps."""
    wrong = (step for step, turn in enumerate(self.turns) if turn.error)
    return next(wrong, None) if self.is_stepwise else None

  def result(self) -> dict[str, Any]:
    """Its line of results.jsonl."""
    refused = sum(turn.error == "refused" for turn in self.turns)
    return {
      "method": self.method,
      "depth": self.depth,
      "answer": self.turns[-1].expected,
      "predicted": self.turns[-1].predicted,
      "id": self.id,
      "first_wrong_step": self.first_wrong_step,
      "first_error": next((turn.error for turn in self.turns if turn.error), None),
      "unparseable": sum(turn.predicted is None for turn in self.turns),
      "truncated": sum(turn.is_truncated for turn in self.turns),
      **({"refused": refused} if refused else {}),
      "format_version": _RESULTS_VERSION,
    }


def write(path: epath.Path, transcripts: Iterable[Transcript]) -> None:
  version = {"format_version": FORMAT_VERSION}
  files.write_json_lines(path, (dataclasses.asdict(each) | version for each in transcripts))


def read(path: epath.Path) -> list[Transcript]:
  transcripts = []
  for number, record in files.read_json_lines(path):
    with files.located(f"{path}, line {number}"):
      files.check_version(record.pop("format_version"), FORMAT_VERSION)
      turns = [_without_cut_off_answer(Turn(**turn)) for turn in record["turns"]]
      transcripts.append(Transcript(**record | {"turns": turns}))
      _check_types(transcripts[-1])
      for turn in turns:
        _check_types(turn)
      if len(turns) not in (1, max(transcripts[-1].depth, 0) + 1):
        raise ValueError(f"{len(turns)} turns do not suit its depth")
  return transcripts


def _without_cut_off_answer(turn: Turn) -> Turn:
  """Version 1 read an answer out of a reply that was cut off."""
  if not turn.is_truncated or turn.drawing:
    return turn
  is_whole = None if turn.is_whole is None else False
  return dataclasses.replace(turn, predicted=None, error="cut_off", is_whole=is_whole)


def _check_types(part: Transcript | Turn) -> None:
  for field in dataclasses.fields(part):
    kind: Any = list if typing.get_origin(field.type) is Sequence else field.type
    if not isinstance(getattr(part, field.name), kind):
      raise ValueError(f"the field {field.name!r} has the wrong type")


ERRORS = ("format", "person", "sign", "unchanged", "arithmetic", "carried", "cut_off", "refused")
_SILENCE = "(no answer)"  # Servers reject an empty reply in the history.

_Said = Mapping[str, Any]  # A state as the model gave it.


class Backend(Protocol):
  def reply(self, prompt: Prompt) -> Reply:
    """Returns what the model wrote or drew, or raises `RequestFailed`."""


@dataclasses.dataclass(frozen=True)
class Examiner:
  model: str
  backend: Backend
  keep: Callable[[bytes], str]  # Stores a PNG, and returns its file's name.
  seed: int | None = None  # None for a model that does not sample.

  def examine(self, arm: Arm, story: Story) -> Transcript:
    turns = self._whole(arm, story) if arm.method in prompts.WHOLE else self._stepwise(arm, story)
    text = " ".join([*story.sentences, story.question])
    return Transcript(
      model=self.model, method=str(arm), id=story.id, depth=story.depth, story=text, turns=turns
    )

  def _whole(self, arm: Arm, story: Story) -> list[Turn]:
    parts = prompts.whole(arm, story)
    reply = self.backend.reply(Prompt(parts, (), "raw" in arm.controls, self._sample(story, 0)))
    number = parsing.parse_number(reply.finished)
    error = "format" if number is None else None if number == story.answer else "arithmetic"
    judged = {"expected": story.answer, "predicted": number, "error": error, "is_whole": None}
    return [self._turn(parts, reply, **judged)]

  def _stepwise(self, arm: Arm, story: Story) -> list[Turn]:
    """After a reply that cannot be parsed, the model gets its last state that could be."""
    speech = _TrainedSpeech(arm) if arm.method in prompts.TRAINED else _JsonSpeech(arm)
    turns, history, states = list[Turn](), list[tuple[Sequence[Part], str]](), story.states
    for number, true in enumerate(states):
      if number and "true_state" in arm.controls:
        speech.put_right(states[number - 1])
      parts, shown = speech.prompt(story, number), speech.state
      sample = self._sample(story, number)
      reply = self.backend.reply(Prompt(parts, tuple(history), "raw" in arm.controls, sample))
      said = speech.hear(reply)
      change = story.transfers[number - 1].change if number else None
      turns.append(self._turn(parts, reply, **_judged(said, true, shown, change)))
      history += [(parts, reply.said or _SILENCE)] if "history" in arm.controls else []
    return turns

  def _sample(self, story: Story, step: int) -> int:
    """Steps with the same prompt are sampled apart. Methods are paired, so they share a sample."""
    return 0 if self.seed is None else zlib.crc32(f"{self.seed} {story.id} {step}".encode())

  def _turn(self, parts: Sequence[Part], reply: Reply, **judged: Any) -> Turn:
    prompt = Prompt(parts)
    if judged["predicted"] is None:
      judged["error"] = reply.fault or judged["error"]
    return Turn(
      prompt=prompt.text,
      pictures=[self.keep(image_files.png_bytes(picture)) for picture in prompt.pictures],
      reply=reply.text,
      drawing=self.keep(reply.drawing) if reply.drawing else None,
      is_truncated=reply.is_truncated,
      reasoning=reply.reasoning,
      has_default_temperature=reply.has_default_temperature,
      **judged,
    )


class _JsonSpeech:
  """The paper's way to carry a state."""

  def __init__(self, arm: Arm):
    self._arm = arm
    self.state: _Said = {}

  def prompt(self, story: Story, number: int) -> list[Part]:
    return prompts.step(self._arm, story, number, self.state)

  def hear(self, reply: Reply) -> _Said | None:
    said = parsing.parse_state(reply.finished, self.state.get("agent", ""))
    self.state = said or self.state
    return said

  def put_right(self, true: State) -> None:
    self.state = dataclasses.asdict(true)


class _TrainedSpeech:
  """A small model gets back the very words or drawing that it made, parsed or not."""

  def __init__(self, arm: Arm):
    self._draws = arm.method == "drawn_mm"
    self._carried: Part = task.draw("", 0) if self._draws else ""
    self.state: _Said = {}

  def prompt(self, story: Story, number: int) -> list[Part]:
    return [story.sentences[number], self._carried]

  def hear(self, reply: Reply) -> _Said | None:
    if reply.drawing:
      self._carried = image_files.decode_picture(reply.drawing)
      found = task.read(self._carried)
    else:
      self._carried = self._carried if self._draws else reply.text
      match = re.fullmatch(r" ?(\w+) has (\d{1,9})\.", reply.said)
      found = (match[1], int(match[2])) if match else None
    self.state = {"agent": found[0], "quantity": found[1]} if found else {}
    return self.state or None

  def put_right(self, true: State) -> None:
    holding = task.Holding(true.agent, true.quantity)
    self._carried = task.draw(*holding) if self._draws else f" {task.TASK.game.caption(holding)}"
    self.state = holding._asdict()


def _judged(said: _Said | None, true: State, shown: _Said, change: int | None) -> dict[str, Any]:
  is_whole = said is not None and all(_same(said[key], getattr(true, key)) for key in said)
  return {
    "expected": true.quantity,
    "predicted": said["quantity"] if said else None,
    "error": _error(said, true, shown.get("quantity"), change),
    "is_whole": is_whole,
  }


def _error(said: _Said | None, true: State, before: Any, change: int | None) -> str | None:
  """As in the paper, only the quantity decides whether a step is right."""
  if said is None:
    return "format"
  if said["quantity"] == true.quantity:
    return None
  if not _same(said["agent"], true.agent):
    return "person"
  if before is None or change is None:
    return "arithmetic"
  kinds = {before - change: "sign", before: "unchanged", before + change: "carried"}
  return kinds.get(said["quantity"], "arithmetic")


def _same(said: object, true: object) -> bool:
  """A singular passes for its plural."""
  return str(said).casefold().removesuffix("s") == str(true).casefold().removesuffix("s")
