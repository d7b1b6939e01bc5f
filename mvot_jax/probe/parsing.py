"""Reading states and answers as models really write them. Nothing is evaluated."""

import json
import re
from typing import Any

KEYS = ("agent", "quantity", "entity", "attribute", "unit")

Number = int | float

_QUOTES = "\"'\u201c\u201d\u2018\u2019`"
_NUMBER = r"[-+\u2212]?\d{1,15}(?:,\d{3}\b)*(?:\.\d{1,15})?(?!\d)"
_OBJECT = re.compile(r"\{([^{}]*)(\}?)")
_FIELD = re.compile(
  rf"\b({'|'.join(KEYS)})[\\*{_QUOTES}]{{0,3}} ?:\s{{0,40}}"
  rf"(\"(?:[^\"\\]|\\.){{0,200}}\"|'[^']{{0,200}}'|(?:,\d{{3}}\b|[^,\n]){{0,200}})",
  re.IGNORECASE,
)
# A number, perhaps as the result of a sum, and perhaps with its unit or a comment.
_QUANTITY = re.compile(rf"(?:[-+*()\d ]+= ?)?({_NUMBER})(?: [^\W\d]+)* ?(?:(?://|#|/\*).*)?")
_BOXED = re.compile(rf"\\boxed\{{(?:\\\w+\{{)?\s?({_NUMBER})")
_STATED = re.compile(rf"answer(?: is)?[ :*$]{{1,6}}({_NUMBER})(?! ?[-+*=] ?\d)", re.IGNORECASE)
_ANY_NUMBER = re.compile(rf"(?<![\w).])({_NUMBER})")
_LONGEST_VALUE = 60


def parse_state(reply: str, agent: str = "") -> dict[str, Any] | None:
  """The last object with a quantity; of several people's, the last that names `agent`.

  If that object is cut short or holds no plain number, the reply has no state. An earlier one is
  most often the model's copy of its input, and gets no second chance.
  """
  found = [
    (_fields(match[1]), bool(match[2])) for match in _OBJECT.finditer(_after_thinking(reply))
  ]
  found = [(fields, is_closed) for fields, is_closed in found if "quantity" in fields]
  own = [each for each in found if each[0].get("agent", "").casefold() == agent.casefold()]
  if not found:
    return None
  fields, is_closed = (own if agent and own else found)[-1]
  if not is_closed or not (match := _QUANTITY.fullmatch(fields["quantity"])):
    return None
  # Only these keys pass on, cut short, so that a state cannot carry the story along.
  return {key: fields.get(key, "")[:_LONGEST_VALUE] for key in KEYS} | {"quantity": _read(match[1])}


def parse_number(reply: str) -> Number | None:
  """The last boxed number; else the last stated answer; else, as in the paper, the last number."""
  text = _after_thinking(reply)
  numbers = _BOXED.findall(text) or _STATED.findall(text) or _ANY_NUMBER.findall(text)
  return _read(numbers[-1]) if numbers else None


def _after_thinking(reply: str) -> str:
  """A thought that never ends has no answer."""
  return reply.rpartition("</think>")[2].partition("<think>")[0]


def _fields(inside: str) -> dict[str, str]:
  try:
    pairs = json.loads(f"{{{inside}}}", parse_int=str, parse_float=str).items()
  except (ValueError, RecursionError):
    pairs = ((key, value.strip(f" \r\\{_QUOTES}")) for key, value in _FIELD.findall(inside))
  texts = {key.lower(): " ".join(str(value).split()) for key, value in pairs}
  return {key: "" if text in ("None", "null") else _storable(text) for key, text in texts.items()}


def _storable(text: str) -> str:
  return text.encode(errors="replace").decode()


def _read(digits: str) -> Number:
  value = float(digits.replace(",", "").replace("\u2212", "-"))
  return int(value) if value.is_integer() and abs(value) < 2**53 else min(max(value, -1e300), 1e300)
