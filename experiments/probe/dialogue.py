"""Putting one story to a model, and the transcript of what was asked, replied and judged.

The true state judges each reply, and only the control `+true_state` shows it to the model.
"""

import dataclasses
import re
import typing
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from etils import epath

from mvot_jax.environments.mathworld import task as mathworld
from mvot_jax.environments.mathworld.stories import State, Story
from mvot_jax.experiments.hosted import parsing
from mvot_jax.experiments.hosted.replies import Reply
from mvot_jax.experiments.probe import prompts
from mvot_jax.experiments.probe.prompts import Arm, Part, Prompt
from mvot_jax.io import files, image_files

FORMAT_VERSION = 2
_RESULTS_VERSION = 1
ERRORS = ("format", "person", "sign", "unchanged", "arithmetic", "carried", "cut_off", "refused")
_NO_ANSWER = "(no answer)"  # Servers reject an empty reply in the history.

_ParsedState = Mapping[str, Any]  # A state as the model gave it.


class Backend(Protocol):
  """A model that the probe can ask."""

  def reply(self, prompt: Prompt) -> Reply:
    """Returns what the model wrote or drew, or raises `RequestFailed`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Turn:
  """One request, its reply and the verdict on it.

  Attributes:
    prompt: The request's text. With full history, the earlier turns came before it.
    pictures: The files of the images that went with it.
    drawing: The file of the frame that the model replied with, if any.
    expected: The true quantity after this step.
    predicted: The reply's quantity, or None if the reply could not be parsed.
    error: None if those two agree, and otherwise one of `ERRORS`.
    is_whole: Whether every key of the state is right, or None if no state was asked for.
    reasoning: What a server gave apart from `reply`. It is None in turns of version 1.
    has_default_temperature: Whether the server rejected our temperature.
  """

  prompt: str
  pictures: Sequence[str]
  reply: str
  drawing: str | None
  is_truncated: bool
  expected: int
  predicted: parsing.Number | None
  error: str | None
  is_whole: bool | None
  reasoning: str | None = None
  has_default_temperature: bool = False

  @property
  def is_outdated(self) -> bool:
    """True if format version 1 judged this reply, and may have read its reasoning as an answer."""
    return self.reasoning is None and parsing.final_text(self.reply) != self.reply


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transcript:
  """All the turns of one story in one arm."""

  model: str
  method: str  # The arm's name, with its controls.
  id: str
  depth: int
  story: str
  turns: Sequence[Turn]

  @property
  def is_right(self) -> bool:
    """True if the last reply has the right quantity."""
    return self.turns[-1].error is None

  @property
  def is_stepwise(self) -> bool:
    """True if the story came one sentence at a time."""
    return len(self.turns) > 1

  @property
  def first_wrong_step(self) -> int | None:
    """The first step with an error, where the opening is 0, or None if no step has one."""
    wrong = (step for step, turn in enumerate(self.turns) if turn.error)
    return next(wrong, None) if self.is_stepwise else None

  def result_record(self) -> dict[str, Any]:
    """Returns the story's line of results.jsonl."""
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


@dataclasses.dataclass(frozen=True)
class Examiner:
  """A questioner that puts stories to one model and judges its replies."""

  model: str
  backend: Backend
  save_png: Callable[[bytes], str]  # Stores a PNG, and returns its file's name.
  seed: int | None = None  # It is None for a model that does not sample.

  def examine(self, arm: Arm, story: Story) -> Transcript:
    """Puts a story to the model in the arm's way, and returns the transcript."""
    ask = self._ask_at_once if arm.method in prompts.WHOLE else self._ask_step_by_step
    return Transcript(
      model=self.model,
      method=str(arm),
      id=story.id,
      depth=story.depth,
      story=story.text,
      turns=ask(arm, story),
    )

  def _ask_at_once(self, arm: Arm, story: Story) -> list[Turn]:
    parts = prompts.story_prompt(arm, story)
    reply = self.backend.reply(Prompt(parts, (), arm.is_raw, self._sample_id(story, 0)))
    number = parsing.parse_number(reply.scored_text)
    error = None if number == story.answer else "arithmetic"
    return [self._make_turn(parts, reply, story.answer, number, error, is_whole=None)]

  def _ask_step_by_step(self, arm: Arm, story: Story) -> list[Turn]:
    memory = _TrainedMemory(arm) if arm.method in prompts.TRAINED else _JsonMemory(arm)
    states = story.states
    turns = []
    history: list[tuple[Sequence[Part], str]] = []
    for step, true in enumerate(states):
      if step > 0 and "true_state" in arm.controls:
        memory.set_true_state(states[step - 1])
      parts = memory.make_prompt(story, step)
      shown_quantity = memory.state.get("quantity")
      sample = self._sample_id(story, step)
      reply = self.backend.reply(Prompt(parts, tuple(history), arm.is_raw, sample))
      if parsed := memory.read_reply(reply):
        change = story.transfers[step - 1].change if step > 0 else None
        error = _classify_error(parsed, true, shown_quantity, change)
        is_whole = all(_is_same_word(parsed[key], getattr(true, key)) for key in parsed)
        turn = self._make_turn(parts, reply, true.quantity, parsed["quantity"], error, is_whole)
      else:
        turn = self._make_turn(parts, reply, true.quantity, None, None, is_whole=False)
      turns.append(turn)
      if "history" in arm.controls:
        history.append((parts, reply.visible_text or _NO_ANSWER))
    return turns

  def _sample_id(self, story: Story, step: int) -> int:
    """Returns a step's `Prompt.sample`, which all arms share so that their results are paired."""
    return 0 if self.seed is None else zlib.crc32(f"{self.seed} {story.id} {step}".encode())

  def _make_turn(
    self,
    parts: Sequence[Part],
    reply: Reply,
    expected: int,
    predicted: parsing.Number | None,
    error: str | None,
    is_whole: bool | None,
  ) -> Turn:
    """Saves a turn's images and returns its record.

    If `predicted` is None, `error` is replaced by the reply's fault, or else by "format".
    """
    if predicted is None:
      error = reply.fault or "format"
    prompt = Prompt(parts)
    return Turn(
      prompt=prompt.text,
      pictures=[self.save_png(image_files.png_bytes(image)) for image in prompt.images],
      reply=reply.text,
      drawing=self.save_png(reply.drawing) if reply.drawing else None,
      is_truncated=reply.is_truncated,
      expected=expected,
      predicted=predicted,
      error=error,
      is_whole=is_whole,
      reasoning=reply.reasoning,
      has_default_temperature=reply.has_default_temperature,
    )


class _JsonMemory:
  """The paper's way to carry a state between steps: the last JSON object that could be parsed."""

  def __init__(self, arm: Arm):
    self._arm = arm
    self.state: _ParsedState = {}

  def make_prompt(self, story: Story, step: int) -> list[Part]:
    return prompts.step_prompt(self._arm, story, step, self.state)

  def read_reply(self, reply: Reply) -> _ParsedState | None:
    """Returns the state in a reply and stores it for the next step, or None if it has none."""
    parsed = parsing.parse_state(reply.scored_text, self.state.get("agent", ""))
    self.state = parsed or self.state
    return parsed

  def set_true_state(self, true: State) -> None:
    self.state = dataclasses.asdict(true)


class _TrainedMemory:
  """A small model's way to carry a state: its own last words or frame, even if unparseable."""

  def __init__(self, arm: Arm):
    self._draws = arm.method == "drawn_mm"
    self._carried: Part = mathworld.draw_board("", 0) if self._draws else ""
    self.state: _ParsedState = {}

  def make_prompt(self, story: Story, step: int) -> list[Part]:
    return [story.sentences[step], self._carried]

  def read_reply(self, reply: Reply) -> _ParsedState | None:
    """Stores a reply for the next step, and returns the state in it, or None if it has none."""
    if reply.drawing:
      self._carried = image_files.decode_picture(reply.drawing)
      holding = mathworld.read_board(self._carried)
    else:
      if not self._draws:
        self._carried = reply.text
      match = re.fullmatch(r" ?(\w+) has (\d{1,9})\.", reply.visible_text)
      holding = mathworld.Holding(match[1], int(match[2])) if match else None
    self.state = holding._asdict() if holding else {}
    return self.state or None

  def set_true_state(self, true: State) -> None:
    holding = mathworld.Holding(true.agent, true.quantity)
    game = mathworld.TASK.game
    self._carried = game.render(holding) if self._draws else f" {game.caption(holding)}"
    self.state = holding._asdict()


def _classify_error(
  parsed: _ParsedState, true: State, shown_quantity: Any, change: int | None
) -> str | None:
  """Returns the kind of a step's error, or None if the quantity is right, as in the paper."""
  if parsed["quantity"] == true.quantity:
    return None
  if not _is_same_word(parsed["agent"], true.agent):
    return "person"
  if shown_quantity is None or change is None:
    return "arithmetic"
  kinds = {
    shown_quantity - change: "sign",
    shown_quantity: "unchanged",
    shown_quantity + change: "carried",
  }
  return kinds.get(parsed["quantity"], "arithmetic")


def _is_same_word(parsed: object, true: object) -> bool:
  """Returns whether two values are equal but for their case and a plural's s."""
  return str(parsed).casefold().removesuffix("s") == str(true).casefold().removesuffix("s")


def write_transcripts(path: epath.Path, transcripts: Iterable[Transcript]) -> None:
  """Writes transcripts as JSON Lines."""
  version = {"format_version": FORMAT_VERSION}
  files.write_json_lines(path, (dataclasses.asdict(each) | version for each in transcripts))


def read_transcripts(path: epath.Path) -> list[Transcript]:
  """Reads and checks transcripts of any version."""
  transcripts = []
  for number, record in files.read_json_lines(path):
    with files.record_errors_at(f"{path}, line {number}"):
      files.check_version(record.pop("format_version"), FORMAT_VERSION)
      turns = [_drop_cut_off_answer(Turn(**turn)) for turn in record["turns"]]
      transcript = Transcript(**record | {"turns": turns})
      for part in (transcript, *turns):
        _check_field_types(part)
      if len(turns) not in (1, max(transcript.depth, 0) + 1):
        raise ValueError(f"{len(turns)} turns do not suit its depth")
      transcripts.append(transcript)
  return transcripts


def _drop_cut_off_answer(turn: Turn) -> Turn:
  """Removes the answer that version 1 read out of a reply that was cut off."""
  if not turn.is_truncated or turn.drawing:
    return turn
  is_whole = None if turn.is_whole is None else False
  return dataclasses.replace(turn, predicted=None, error="cut_off", is_whole=is_whole)


def _check_field_types(part: Any) -> None:
  for field in dataclasses.fields(part):
    kind: Any = list if typing.get_origin(field.type) is Sequence else field.type
    if not isinstance(getattr(part, field.name), kind):
      raise ValueError(f"the field {field.name!r} has the wrong type")
