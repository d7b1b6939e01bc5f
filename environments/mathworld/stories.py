"""Transfer stories: their true states, generating them at random, and reading them from text."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from mvot_jax.environments.grid import pick
from mvot_jax.environments.typed_actions import normalize_text
from mvot_jax.io import files

MAX_DEPTH = 32
MAX_QUANTITY = 150  # The board can show no more.
# No two names share an initial, so that a letter can stand for a person in a frame.
NAMES = (
  *("Asha", "Ben", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana"),
  *("Ivo", "Jun", "Kofi", "Lena", "Mira", "Nils", "Olu", "Priya"),
)

_MIN_AMOUNT, _MAX_AMOUNT = 2, 20  # As in MathGAP, totals also stay at the minimum or above.
_COUNTED = ("cups", "books", "shells", "pencils", "stamps", "kites", "spoons", "marbles")
_ATTRIBUTES = ("red", "green", "old", "small")
_MEASURED = (("litres", "milk"), ("bags", "rice"), ("metres", "rope"), ("jars", "honey"))
GIVING = (
  "{sender} {gave} {amount} {things} to {receiver}.",
  "{sender} {gave} {receiver} {amount} {things}.",
)
_FORMS = ("{receiver} {got} {amount} more {things} from {sender}.", *GIVING)
_VERBS = {"got": ("got", "received"), "gave": ("gave", "handed", "passed")}

# These patterns read our own sentences, and those of the paper's authors and of MathGAP.
_OPENING = re.compile(r"(.+?) (?:has|had|owns|possesses) (\d{1,9}) (.+)", re.IGNORECASE)
_GAINS = "got|gets|received|receives|bought|buys|took|takes|found|finds"
_LOSSES = (
  "gave|gives|handed|hands|passed|passes|sold|sells|lost|loses|donated|donates|gifted|gifts|"
  "lent|lends"
)
_TRANSFER = re.compile(
  rf"(?:then,? )?(?P<subject>.+?) (?:(?P<gains>{_GAINS})|{_LOSSES})(?: away| another)? "
  r"(?:(?P<before>\D+?) )?(?P<amount>\d{1,9}) \D+?(?: (?:to|from) (?P<after>\D+))?",
  re.IGNORECASE,
)
_MAX_SENTENCE_CHARACTERS = 300


@dataclasses.dataclass(frozen=True)
class State:
  """What a person holds: the mental-modelling paper's JSON object, with its keys in their order."""

  agent: str
  quantity: int
  entity: str
  attribute: str = ""
  unit: str = ""

  @property
  def things(self) -> str:
    """The words for what is held, such as "cups", "red cups" or "litres of milk"."""
    unit = f"{self.unit} of" if self.unit else ""
    return " ".join(filter(None, [unit, self.attribute, self.entity]))


@dataclasses.dataclass(frozen=True)
class Transfer:
  """One sentence in which the story's agent gains or loses things."""

  sentence: str
  other: str  # The second person, or empty if the sentence names none.
  change: int  # The agent's gain, which is negative for a loss.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Story:
  """A word problem: what one person holds at first, some transfers, and a question."""

  id: str
  opening: str
  first: State
  transfers: tuple[Transfer, ...]
  question: str

  @property
  def depth(self) -> int:
    """The number of transfers."""
    return len(self.transfers)

  @property
  def sentences(self) -> list[str]:
    """The sentence of each step, from 0 to `depth`, without the question."""
    return [self.opening, *(transfer.sentence for transfer in self.transfers)]

  @property
  def text(self) -> str:
    """The whole story, with its question."""
    return " ".join([*self.sentences, self.question])

  @property
  def states(self) -> list[State]:
    """The true state after each sentence."""
    changes = (transfer.change for transfer in self.transfers)
    totals = itertools.accumulate(changes, initial=self.first.quantity)
    return [dataclasses.replace(self.first, quantity=total) for total in totals]

  @property
  def answer(self) -> int:
    """The quantity at the end."""
    return self.states[-1].quantity


def generate_story(
  rng: np.random.Generator, depth: int, cast: Sequence[str] = NAMES, forms: Sequence[str] = _FORMS
) -> Story:
  """Generates a random story with `depth` transfers, about people from `cast`.

  A transfer's direction and its sentence form are sampled independently, so that the verb alone
  does not reveal whether the agent gains or loses.
  """
  agent = pick(rng, cast)
  held = pick(rng, range(_MIN_AMOUNT, _MAX_AMOUNT + 1))
  unit, substance = pick(rng, _MEASURED)
  plain = State(agent, held, pick(rng, _COUNTED))
  described = State(agent, held, pick(rng, _COUNTED), pick(rng, _ATTRIBUTES))
  first = pick(rng, [plain, described, State(agent, held, substance, unit=unit)])
  transfers = []
  for _ in range(depth):
    gains = range(_MIN_AMOUNT, min(_MAX_AMOUNT, MAX_QUANTITY - held) + 1)
    losses = range(-min(_MAX_AMOUNT, held - _MIN_AMOUNT), 1 - _MIN_AMOUNT)
    change = pick(rng, pick(rng, [changes for changes in (gains, losses) if changes]))
    held += change
    other = pick(rng, [name for name in cast if name != agent])
    sender, receiver = (other, agent) if change > 0 else (agent, other)
    verbs = {slot: pick(rng, options) for slot, options in _VERBS.items()}
    sentence = pick(rng, forms).format(
      sender=sender, receiver=receiver, amount=abs(change), things=first.things, **verbs
    )
    transfers.append(Transfer(pick(rng, ["", "Then "]) + sentence, other, change))
  return Story(
    id="",
    opening=f"{agent} has {first.quantity} {first.things}.",
    first=first,
    transfers=tuple(transfers),
    question=f"How many {first.things} does {agent} have now?",
  )


def read_opening(sentence: str) -> State:
  """Returns the state that a sentence such as "Mira has 7 red cups." gives."""
  agent, quantity, things = _match_sentence(_OPENING, sentence, "says what someone has").groups()
  unit, _, entity = things.rpartition(" of ")
  attribute = ""
  if not unit and " " in entity:  # The first of several words is taken for an attribute.
    attribute, entity = entity.split(" ", 1)
  return State(agent, int(quantity), entity, attribute, unit)


def read_transfer(sentence: str, agent: str) -> Transfer:
  """Parses a sentence as a transfer, whose `change` is positive if `agent` gains."""
  match = _match_sentence(_TRANSFER, sentence, "tells of a transfer")
  subject = match["subject"]
  partner = match["before"] or match["after"] or ""
  change = int(match["amount"]) if match["gains"] else -int(match["amount"])
  is_subject, is_partner = (name.casefold() == agent.casefold() for name in (subject, partner))
  if is_subject == is_partner:
    raise ValueError(f"{sentence!r} is no transfer between {agent} and someone else")
  return Transfer(sentence, partner, change) if is_subject else Transfer(sentence, subject, -change)


def _match_sentence(pattern: re.Pattern[str], sentence: str, expected: str) -> re.Match[str]:
  if len(sentence) > _MAX_SENTENCE_CHARACTERS:
    raise ValueError(
      f"a sentence has {len(sentence)} characters; the limit is {_MAX_SENTENCE_CHARACTERS}"
    )
  if match := pattern.fullmatch(sentence.rstrip(". ")):
    return match
  raise ValueError(f"expected a sentence that {expected}; got {sentence!r}")


def read_stories(path: epath.Path) -> list[Story]:
  """Reads the authors' `linear_mwps_<depth>_trans.jsonl`, or a folder of such files."""
  paths = [path]
  if path.is_dir():
    paths = sorted(each for each in path.iterdir() if each.suffix.lower() == ".jsonl")
    paths = [each for each in paths if each.name.lower().startswith("linear_mwps")] or paths
  stories = []
  for file in paths:
    for index, (number, record) in enumerate(files.read_json_lines(file)):
      with files.record_errors_at(f"{file}, line {number}"):
        stories.append(_read_story(record, f"{file.stem}-{index}"))
  if not stories:
    raise ValueError(f"{path}: holds no problems; expected linear_mwps_<depth>_trans.jsonl")
  return stories


def _read_story(record: Mapping[str, Any], id: str) -> Story:
  """Returns the story in one of the authors' records, and checks it against its stated answer."""
  body = _read_text(record["body"])
  opening, *rest = (f"{part.rstrip('.')}." for part in body.split(". "))
  if not 1 <= len(rest) <= MAX_DEPTH:
    raise ValueError(f"a story has 1 to {MAX_DEPTH} transfers; this has {len(rest)}")
  first = read_opening(opening)
  story = Story(
    id=id,
    opening=opening,
    first=first,
    transfers=tuple(read_transfer(sentence, first.agent) for sentence in rest),
    question=_read_text(_first_if_list(record["questions"])),
  )
  stated = _first_if_list(record["answers"])
  if files.whole_number(stated) != story.answer:
    raise ValueError(f"the answer is {stated!r:.40}, but the sentences give {story.answer}")
  return story


def _first_if_list(values: Any) -> Any:
  return values[0] if isinstance(values, list) else values


def _read_text(text: str) -> str:
  text.encode()  # JSON can spell half of a surrogate pair, which nothing can store.
  return normalize_text(text)
