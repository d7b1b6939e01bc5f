"""A transfer story, and the true state after each of its sentences."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from mvot_jax.environments.grid import pick
from mvot_jax.io import files

MAX_DEPTH = 32


@dataclasses.dataclass(frozen=True)
class State:
  """The mental-modelling paper's JSON object, with its keys in their order."""

  agent: str
  quantity: int
  entity: str
  attribute: str = ""
  unit: str = ""

  @property
  def things(self) -> str:
    """Such as "cups", "red cups" or "litres of milk"."""
    return " ".join(filter(None, [self.unit and f"{self.unit} of", self.attribute, self.entity]))


@dataclasses.dataclass(frozen=True)
class Transfer:
  sentence: str
  other: str  # The second person; empty if the sentence names none.
  change: int  # In what the story's agent holds.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Story:
  id: str
  opening: str
  first: State
  transfers: tuple[Transfer, ...]
  question: str

  @property
  def depth(self) -> int:
    return len(self.transfers)

  @property
  def sentences(self) -> list[str]:
    """One for each step, from 0 to `depth`. The question is none of them."""
    return [self.opening, *(transfer.sentence for transfer in self.transfers)]

  @property
  def states(self) -> list[State]:
    changes = (transfer.change for transfer in self.transfers)
    totals = itertools.accumulate(changes, initial=self.first.quantity)
    return [dataclasses.replace(self.first, quantity=total) for total in totals]

  @property
  def answer(self) -> int:
    return self.states[-1].quantity


# No two share an initial, so that a letter can stand for a person in a picture.
NAMES = (
  *("Asha", "Ben", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana"),
  *("Ivo", "Jun", "Kofi", "Lena", "Mira", "Nils", "Olu", "Priya"),
)
MOST_HELD = 150  # All that the board can show.

_LEAST, _MOST = 2, 20
_COUNTED = ("cups", "books", "shells", "pencils", "stamps", "kites", "spoons", "marbles")
_ATTRIBUTES = ("red", "green", "old", "small")
_MEASURED = (("litres", "milk"), ("bags", "rice"), ("metres", "rope"), ("jars", "honey"))
GIVING = (
  "{sender} {gave} {amount} {things} to {receiver}.",
  "{sender} {gave} {receiver} {amount} {things}.",
)
_FORMS = ("{receiver} {got} {amount} more {things} from {sender}.", *GIVING)
_VERBS = {"got": ("got", "received"), "gave": ("gave", "handed", "passed")}


def draw_story(
  rng: np.random.Generator, depth: int, cast: Sequence[str] = NAMES, forms: Sequence[str] = _FORMS
) -> Story:
  """Direction and form are drawn apart, so that no verb tells a gain from a loss."""
  agent, held = pick(rng, cast), pick(rng, range(_LEAST, _MOST + 1))
  unit, substance = pick(rng, _MEASURED)
  kinds = [(pick(rng, _COUNTED),), (pick(rng, _COUNTED), pick(rng, _ATTRIBUTES))]
  first = State(agent, held, *pick(rng, [*kinds, (substance, "", unit)]))
  transfers = []
  for _ in range(depth):
    gains = range(_LEAST, min(_MOST, MOST_HELD - held) + 1)
    losses = range(-min(_MOST, held - _LEAST), 1 - _LEAST)
    change = pick(rng, pick(rng, [changes for changes in (gains, losses) if changes]))
    transfers.append(_transfer(rng, first, change, cast, forms))
    held += change
  return Story(
    id="",
    opening=f"{agent} has {first.quantity} {first.things}.",
    first=first,
    transfers=tuple(transfers),
    question=f"How many {first.things} does {agent} have now?",
  )


def _transfer(
  rng: np.random.Generator, first: State, change: int, cast: Sequence[str], forms: Sequence[str]
) -> Transfer:
  other = pick(rng, [name for name in cast if name != first.agent])
  sender, receiver = (other, first.agent) if change > 0 else (first.agent, other)
  verbs = {slot: pick(rng, options) for slot, options in _VERBS.items()}
  sentence = pick(rng, forms).format(
    sender=sender, receiver=receiver, amount=abs(change), things=first.things, **verbs
  )
  return Transfer(pick(rng, ["", "Then "]) + sentence, other, change)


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
_LONGEST = 300


def read_opening(sentence: str) -> State:
  """Of several words with no "of", the first is taken for an attribute."""
  match = _matched(_OPENING, sentence, "says what someone has")
  unit, _, things = match[3].rpartition(" of ")
  attribute, _, entity = ("", "", things) if unit else things.partition(" ")
  if not entity:
    attribute, entity = "", attribute
  return State(match[1], int(match[2]), entity, attribute, unit)


def read_transfer(sentence: str, agent: str) -> Transfer:
  match = _matched(_TRANSFER, sentence, "tells of a transfer")
  subject, partner = match["subject"], match["before"] or match["after"] or ""
  change = int(match["amount"]) * (1 if match["gains"] else -1)
  is_subject, is_partner = (name.casefold() == agent.casefold() for name in (subject, partner))
  if is_subject == is_partner:
    raise ValueError(f"{sentence!r} is no transfer between {agent} and someone else")
  return Transfer(sentence, partner, change) if is_subject else Transfer(sentence, subject, -change)


def _matched(pattern: re.Pattern[str], sentence: str, expected: str) -> re.Match[str]:
  if len(sentence) > _LONGEST:
    raise ValueError(f"a sentence has {len(sentence)} characters; the limit is {_LONGEST}")
  if not (match := pattern.fullmatch(sentence.rstrip(". "))):
    raise ValueError(f"expected a sentence that {expected}; got {sentence!r}")
  return match


def read_stories(path: epath.Path) -> list[Story]:
  """Reads one file, or those of a folder. Every story is replayed against its answer."""
  paths = [path]
  if path.is_dir():
    paths = sorted(each for each in path.iterdir() if each.suffix.lower() == ".jsonl")
    paths = [each for each in paths if each.name.lower().startswith("linear_mwps")] or paths
  stories = []
  for file in paths:
    for index, (number, record) in enumerate(files.read_json_lines(file)):
      with files.located(f"{file}, line {number}"):
        stories.append(_story(record, f"{file.stem}-{index}"))
  if not stories:
    raise ValueError(f"{path}: holds no problems; expected linear_mwps_<depth>_trans.jsonl")
  return stories


def _story(record: Mapping[str, Any], id: str) -> Story:
  opening, *rest = (f"{part.rstrip('.')}." for part in re.split(r"\. ", _tidy(record["body"])))
  if not 1 <= len(rest) <= MAX_DEPTH:
    raise ValueError(f"a story has 1 to {MAX_DEPTH} transfers; this has {len(rest)}")
  first = read_opening(opening)
  story = Story(
    id=id,
    opening=opening,
    first=first,
    transfers=tuple(read_transfer(sentence, first.agent) for sentence in rest),
    question=_tidy(_first(record["questions"])),
  )
  if files.whole_number(stated := _first(record["answers"])) != story.answer:
    raise ValueError(f"the answer is {stated!r:.40}, but the sentences give {story.answer}")
  return story


def _first(values: Any) -> Any:
  return values[0] if isinstance(values, list) else values


def _tidy(text: str) -> str:
  text.encode()  # JSON can spell half of a surrogate pair, which nothing can store.
  return " ".join(unicodedata.normalize("NFC", text).split())
