"""Reading a story's sentences: ours, and the forms that the paper's authors and MathGAP use."""

import re

from mvot_jax.environments.mathworld.stories import State, Transfer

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
