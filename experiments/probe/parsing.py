"""Reading states and answers as models really write them. Nothing is evaluated."""

import contextlib
import json
import re
from typing import Any

from mvot_jax.experiments.hosted.markup import plain
from mvot_jax.experiments.hosted.reasoning import passages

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
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\}){1,200})")
_TAGGED = re.compile(rf"<answer>[^<>\d]{{0,99}}?({_NUMBER})[^<>\d]{{0,99}}</answer>", re.IGNORECASE)
# To the end of its sentence. A list's `1.` and a question are no answers.
_STATED = re.compile(
  rf"answer(?: is)?[\s:*$]{{1,8}}(?!1[.)] [A-Z*])((?>{_NUMBER})(?!\?)(?:[^.\n]|\.\d){{0,200}})",
  re.IGNORECASE,
)
_ANY_NUMBER = re.compile(rf"(?<![\w).])({_NUMBER})")
_LONGEST_VALUE = 60
_COMMENT = re.compile(r"(?<=[\s,])(?://|#).*")


def parse_state(reply: str, agent: str = "") -> dict[str, Any] | None:
  """The last object with a quantity; of several people's, the last that may be `agent`'s.

  If that object is cut short or holds no plain number, the reply has no state. An earlier one is
  most often the model's copy of its input, and gets no second chance.
  """
  text = _flattened(_said(reply))
  found = [(_fields(match[1]), bool(match[2])) for match in _OBJECT.finditer(text)]
  found = [(fields, is_closed) for fields, is_closed in found if "quantity" in fields]
  own = [each for each in found if each[0].get("agent", agent).casefold() == agent.casefold()]
  if not found:
    return None
  fields, is_closed = (own if agent and own else found)[-1]
  if not is_closed or not (match := _QUANTITY.fullmatch(fields["quantity"])):
    return None
  # Only these keys pass on, and with no other number, so that a state cannot carry the story along.
  texts = {key: fields.get(key, "")[:_LONGEST_VALUE] for key in KEYS}
  texts = {key: "" if re.search(r"\b\d+\b", text) else text for key, text in texts.items()}
  return texts | {"quantity": _read(match[1])}


def parse_number(reply: str) -> Number | None:
  """The last boxed number; else the last stated answer; else, as in the paper, the last number."""
  text = _TAGGED.sub(r"\\boxed{\1}", _said(reply))
  for answer in [*_BOXED.findall(text)[::-1], *_STATED.findall(text)[::-1]]:
    if result := re.search(_NUMBER, answer.rpartition("=")[2]):
      return _read(result[0])
  numbers = _ANY_NUMBER.findall(text)
  return _read(numbers[-1]) if numbers else None


def _said(reply: str) -> str:
  return plain("\n".join(reversed(passages(reply))))


def _flattened(text: str) -> str:
  """Rewrites each valid state that has objects within it, such as `"agent": {"name": "Mira"}`."""
  parts, done = [], 0
  for start in (match.start() for match in re.finditer(r'\{\s*"', text)):
    with contextlib.suppress(ValueError, RecursionError):
      state, end = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode(text, start)
      if start >= done and "quantity" in map(str.lower, state):
        parts += [text[done:start], json.dumps({k: _words(v) for k, v in state.items()})]
        done = end
  return "".join(parts) + text[done:]


def _words(value: Any) -> str:
  if isinstance(value, dict | list):
    return " ".join(map(_words, value.values() if isinstance(value, dict) else value))
  return re.sub("[{}]", "", str(value))


def _fields(inside: str) -> dict[str, str]:
  try:
    pairs = json.loads(f"{{{inside}}}", parse_int=str, parse_float=str).items()
  except (ValueError, RecursionError):
    found = _FIELD.findall(_COMMENT.sub("", inside))
    pairs = ((key, value.strip(f" \r\\{_QUOTES}")) for key, value in found)
  texts = {key.lower(): " ".join(str(value).split()) for key, value in pairs}
  return {key: "" if text in ("None", "null") else _storable(text) for key, text in texts.items()}


def _storable(text: str) -> str:
  return text.encode(errors="replace").decode()


def _read(digits: str) -> Number:
  value = float(digits.replace(",", "").replace("\u2212", "-"))
  return int(value) if value.is_integer() and abs(value) < 2**53 else min(max(value, -1e300), 1e300)
