"""Telling a model's private reasoning from what it says, by the marks that models put round it."""

import contextlib
import json
import re
from typing import Any

_NAMES = (
  r"(?:\w+:|inner_|internal_|chain_of_)?"
  r"(think(?:ing)?|thoughts?|reasoning|reason|reflection|scratch_?pad|analysis|monologue)"
  r"(?:_process|_content)?"
)
_OPENING = (
  rf"<\|?\s*{_NAMES}(?:\s+\w+=[^<>\n]{{0,100}})?\s*\|?>",
  r"[\[◁](think(?:ing)?)[\]▷]",  # "[Reasoning]" would be a mere heading.
  rf"<\|(?:begin_of|start)_{_NAMES}\|>",
  r"<(?:\|channel|unused94)>(thought)?",  # Gemma.
  r"(?:<\|start\|>assistant)?<\|channel\|>\s*(analysis|commentary)",  # gpt-oss's "harmony" format.
  r"\A\s*here(?: is|'s) my (thought) process:",  # Granite.
)
_CLOSING = (
  rf"<\|?\s*/\s*{_NAMES}\s*\|?>",
  rf"(?:\[|◁)/{_NAMES}(?:\]|▷)",
  rf"<\|end(?:_of)?_{_NAMES}\|>",
  r"<(?:channel\||unused95)>",
  r"\.\.\.done thinking\.",  # Ollama.
  r"<\|channel\|>\s*final(?:[^\n]{0,40}?<\|message\|>)?",
  r"assistantfinal",  # What is left of harmony where a server drops its special tokens.
  r"\[begin final response\]",  # Apriel.
)
_MARK = re.compile(f"(?P<opening>{'|'.join(_OPENING)})|{'|'.join(_CLOSING)}", re.IGNORECASE)
_GRANITE = re.compile(
  r"(?is)\A(\s*here(?: is|'s) my thought process:.*?)here(?: is|'s) my response:"
)
# Blocks whose closing mark means something else elsewhere. The first is Open WebUI's.
_FENCED = re.compile(
  r"(?ims)<details type=.reasoning.*?(?:</details>|\Z)"
  r"|^```(?:think(?:ing)?|thoughts?|reasoning)$.*?(?:^```$|\Z)"
)
_BARE_HARMONY = re.compile(r"\Aanalysis(?=[A-Z])")
_HARMONY_END = re.compile(r"<\|(?:return|end)\|>.*", re.DOTALL)
_WIDE = str.maketrans("\uff5c\u2581", "|_")  # As DeepSeek spells its special tokens.
_HARMONY_TOKENS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")


def final_text(reply: str) -> str:
  """The last words outside all reasoning."""
  return passages(reply)[0]


def passages(reply: str) -> list[str]:
  """The texts outside all reasoning, the last first. A reply with no marks comes back as it is.

  A block that never closes runs to the end. A closing mark alone closes a block that the chat
  template opened, so all before it is reasoning.
  """
  marked = _BARE_HARMONY.sub("<analysis>", _GRANITE.sub(r"\1</thought>", reply))
  marked = _FENCED.sub("<think></think>", marked.translate(_WIDE))
  if not _MARK.search(marked):
    return [reply]
  said = [_HARMONY_END.sub("", text).strip() for text in _outside(marked)]
  return [text for text in reversed(said) if text] or [""]


def is_mark(token: str) -> bool:
  """Whether `final_text` needs this special token, which a tokenizer would drop."""
  return token in _HARMONY_TOKENS or bool(_MARK.fullmatch(token.translate(_WIDE)))


def left_open(prompt: str) -> str:
  """The opening mark that a chat template ends with, if it does."""
  last = [*_MARK.finditer(prompt)][-1:]
  return "".join(mark[0] for mark in last if mark["opening"] and not prompt[mark.end() :].strip())


def _outside(reply: str) -> list[str]:
  texts, start = list[str](), 0
  marks = _MARK.finditer(reply)
  for mark in marks:
    if not mark["opening"]:
      texts, start = [], mark.end()
      continue
    texts.append(reply[start : mark.start()])
    closing = (m for m in marks if not m["opening"] and _kind(m) in ("", _kind(mark)))
    if (end := next(closing, None)) is None:
      return texts
    start = end.end()
  return [*texts, reply[start:]]


def _kind(mark: re.Match[str]) -> str:
  """A block of another kind may lie within a block. Models do close <think> with </thinking>."""
  return next(filter(None, mark.groups()[1:]), "").lower()[:2]


_STYLES = r"text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|it|rm|sf|tt)|boldsymbol|bm|mbox|emph|underline"
_REWRITES = (
  (r"<\|begin_of_box\|>(.{0,200}?)<\|end_of_box\|>", r"\\boxed{\1}"),  # GLM.
  (r"\\(?:boxed|fbox|framebox)\s*(?=\{)", r"\\boxed"),
  (r"\\(?:text)?color\{\w+\}", ""),
  (r"\\(?:displaystyle|left|right|large|Large|bf|rm)\b|\\[!()\[\]]|\$", ""),
  (r"\\(?:[,;: ]|q?quad\b)", " "),
  (r"\{,\}", ","),
  (r"\\([{}<>_])", r"\1"),
  (r"&lt;(/?\w+)&gt;", r"<\1>"),
  (r"<\|\w+\|>|</?(?:output|response|solution|final|result)>", ""),
  (r"</?(?:b|i|u|em|strong|code|mark)>|^ *```\w*$", ""),
  (r"(?<![\w*])(\*{1,3}|_{1,3}|`)(?=\S)([^\n*_`]{1,200}?)\1(?![\w*])", r"\2"),
  (rf"\\(?:{_STYLES})\s*\{{([^{{}}]*)\}}", r"\1"),
)
_DEEPEST = 4


def plain(text: str) -> str:
  r"""Takes off styles and the marks of mathematics. Every kind of box becomes `\boxed{...}`."""
  for _ in range(_DEEPEST):
    for pattern, replacement in _REWRITES:
      text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
  return text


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
