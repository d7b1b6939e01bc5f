"""What was asked and replied about one story, and how each reply was judged."""

import dataclasses
import typing
from collections.abc import Iterable, Sequence
from typing import Any

from etils import epath

from mvot_jax.experiments.hosted.reasoning import final_text
from mvot_jax.experiments.probe.parsing import Number
from mvot_jax.io import files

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
