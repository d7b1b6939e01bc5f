"""Reading replies as models really write them. Nothing in a reply is evaluated.

The first part separates a model's private reasoning from what it says, and removes markup. The
second reads a letter, a plan or an action for `mvot hosted`, and the third a number or a state for
`mvot probe`.
"""

import contextlib
import json
import re
from collections.abc import Collection
from typing import Any

from mvot_jax.environments import answers
from mvot_jax.environments.plan_task import NO_PATH, as_answer
from mvot_jax.environments.typed_actions import read_actions

# Models put these marks round their reasoning.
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

# These patterns, with their replacements, remove LaTeX, Markdown and HTML.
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
_MAX_MARKUP_DEPTH = 4


def split_passages(reply: str) -> list[str]:
  """Returns the texts outside all reasoning, the last first. A reply with no marks is one text.

  A block that never closes runs to the end. A closing mark with no opening mark ends a block that
  the chat template opened, so all text before that mark is reasoning.
  """
  marked = _BARE_HARMONY.sub("<analysis>", _GRANITE.sub(r"\1</thought>", reply))
  marked = _FENCED.sub("<think></think>", marked.translate(_WIDE))
  if not _MARK.search(marked):
    return [reply]
  texts = [_HARMONY_END.sub("", text).strip() for text in _texts_outside_blocks(marked)]
  return [text for text in reversed(texts) if text] or [""]


def final_text(reply: str) -> str:
  """Returns the last text outside all reasoning."""
  return split_passages(reply)[0]


def remove_reasoning(reply: str) -> str:
  """Returns all the texts outside reasoning, in order, each on a new line."""
  return "\n".join(reversed(split_passages(reply)))


def is_reasoning_mark(token: str) -> bool:
  """Returns whether a special token marks reasoning, so that decoding must keep it."""
  return token in _HARMONY_TOKENS or bool(_MARK.fullmatch(token.translate(_WIDE)))


def find_open_mark(prompt: str) -> str:
  """Returns the mark with which a chat template opens reasoning at a prompt's end, or ""."""
  marks = list(_MARK.finditer(prompt))
  if marks and marks[-1]["opening"] and not prompt[marks[-1].end() :].strip():
    return marks[-1][0]
  return ""


def _texts_outside_blocks(reply: str) -> list[str]:
  texts: list[str] = []
  start = 0
  marks = _MARK.finditer(reply)
  for mark in marks:
    if not mark["opening"]:
      texts, start = [], mark.end()
      continue
    texts.append(reply[start : mark.start()])
    # A block of another kind may lie within this one, so its closing mark is passed over.
    closings = (m for m in marks if not m["opening"] and _block_kind(m) in ("", _block_kind(mark)))
    if (end := next(closings, None)) is None:
      return texts
    start = end.end()
  return [*texts, reply[start:]]


def _block_kind(mark: re.Match[str]) -> str:
  """Returns the first two letters of a mark's name, since models close <think> with </thinking>."""
  return next(filter(None, mark.groups()[1:]), "").lower()[:2]


def _remove_markup(text: str) -> str:
  r"""Removes styles and the marks of mathematics, and turns each kind of box into `\boxed{}`."""
  for _ in range(_MAX_MARKUP_DEPTH):
    for pattern, replacement in _REWRITES:
      text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
  return text


_ENDING = 2000  # Characters of a reply in which to look for its conclusion.
_ONE_LETTER = r"([A-D])\b(?!\W*(?:or|and|,|/)\W*[A-D]\b)"
_LETTER = re.compile(
  r"\W*(?i:boxed\W+)?(?i:(?:the |final )*(?:answer|option|letter)(?: is)?\W*(?:boxed\W+)?)?"
  + _ONE_LETTER
)
_STATED_LETTER = re.compile(rf"\W*(?i:option |letter |choice )?\(?{_ONE_LETTER}")
_LONE_LETTER = re.compile(r"\W*([A-Da-d])\W*")
_ALONE = re.compile(r"\A\W*(?i:answer |option )?([A-D])\W*\Z")
_CONCLUDED = re.compile(
  r"(?i:(?:[.!:]\s+|^)(?:(?:so|thus|therefore|hence),? )?"
  r"(?:(?:it|that)(?: is|['\u2019]s| must be) |I (?:choose|pick) )|\n\n)"
  r"(?i:option )?\(?([A-D])\)?(?:,? (?:since|because) [^\n.]*)?[.!]?\s*\Z",
  re.MULTILINE,
)
_CHOSEN = re.compile(rf"(?i:(?:correct|right) (?:option|choice|letter) is\W+){_ONE_LETTER}")
_LABEL = re.compile(r"^\(?([A-D])[.):] ", re.MULTILINE)
_ACTION = re.compile(
  r"(?=(^[^\w\n]*)?\baction(?: ?\d+)?[*` ]*:\W*(.{0,200}))", re.IGNORECASE | re.MULTILINE
)
_LONGEST_BARE_PLAN = 2000
_NO_PATH = re.compile(
  r"(?i)\W*(?:there(?: is|['\u2019]s) )?no[ _-](?:valid |safe )?(?:path|way|route)"
  r"(?: exists| is possible| to the \w+)?\W*"
)
_JOINING_ARROW = re.compile(r"(?<=\w)\s*(?:\u2192|-+>|\\(?:to|rightarrow)\b)\s*(?=\w)")


def parse_answer(reply: str) -> str | None:
  """Returns the letter from A to D that a reply chooses, or None.

  A letter in answer tags is preferred, then a boxed or stated letter, and then a letter that ends
  or opens the reply.
  """
  for passage in split_passages(reply):
    text = _remove_markup(passage).strip()
    for mark in answers.find_marks(text):
      if letter := _read_letter(mark):
        return letter
    letters = _ALONE.findall(text) or _CHOSEN.findall(text) or _CONCLUDED.findall(text[-_ENDING:])
    if letters:
      return letters[-1]
    labels = _LABEL.findall(text)
    if _LABEL.match(text) and len(labels) == 1:  # Several would be a list of the options.
      return labels[0]
  return None


def parse_plan(reply: str, known: Collection[str]) -> str | None:
  """Returns the plan that a reply gives, spelled as a problem's answer is, or None.

  A tagged plan is preferred, then a boxed plan, then a stated plan. A bare list also counts.
  """
  for passage in map(_remove_markup, split_passages(reply)):
    if marks := answers.find_marks(passage, "answer|plan"):
      enclosed = [mark for mark in marks if mark.is_enclosed]
      text = (enclosed or marks)[0].text
    elif 0 < len(passage) <= _LONGEST_BARE_PLAN:
      text = passage
    else:
      continue
    if _NO_PATH.fullmatch(text):
      return NO_PATH
    with contextlib.suppress(ValueError):
      return as_answer(read_actions(_JOINING_ARROW.sub(", ", text.strip()), known)) or None
  return None


def parse_action(reply: str, known: Collection[str]) -> str | None:
  """Returns the action that a reply asks to have drawn, or None.

  The first `Action:` that starts a line wins, since the model was told to stop there. Otherwise the
  last one wins. A tagged answer gives None, but an untagged one does not, because reasoning often
  says what the answer would be.
  """
  text = _remove_markup(remove_reasoning(reply))
  if any(map(_read_letter, answers.find_tags(text))):
    return None
  last = None
  for match in _ACTION.finditer(text):
    words = " ".join(re.findall(r"[a-z]+", match[2].lower()))
    words = re.sub(r"^(?:boxed )?(?:go |move )?", "", words)
    for name in known:
      if re.match(name.replace(" ", " ?") + r"\b", words):
        if match[1] is not None:  # `Action:` starts its line.
          return name
        last = name
  return last


def _read_letter(mark: answers.Mark) -> str | None:
  """Returns the letter that a marked answer starts with, or None."""
  text = mark.text[:_ENDING]
  # Only a tagged or boxed letter may be lowercase, or `the answer is a hole` would be read as A.
  if mark.is_enclosed:
    match = _LONE_LETTER.fullmatch(text) or _LETTER.match(text)
  else:
    match = _STATED_LETTER.match(text)
  return match[1].upper() if match else None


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
# This matches a stated number and the rest of its sentence, but not a list's `1.` or a question.
_STATED = re.compile(
  rf"answer(?: is)?[\s:*$]{{1,8}}(?!1[.)] [A-Z*])((?>{_NUMBER})(?!\?)(?:[^.\n]|\.\d){{0,200}})",
  re.IGNORECASE,
)
_ANY_NUMBER = re.compile(rf"(?<![\w).])({_NUMBER})")
_LONGEST_VALUE = 60
_COMMENT = re.compile(r"(?<=[\s,])(?://|#).*")


def parse_number(reply: str) -> Number | None:
  """Returns a reply's last boxed number, else its last stated one, else its last one, or None."""
  text = _TAGGED.sub(r"\\boxed{\1}", _remove_markup(remove_reasoning(reply)))
  for answer in [*_BOXED.findall(text)[::-1], *_STATED.findall(text)[::-1]]:
    if result := re.search(_NUMBER, answer.rpartition("=")[2]):
      return _read_number(result[0])
  numbers = _ANY_NUMBER.findall(text)  # The paper always takes the last of these.
  return _read_number(numbers[-1]) if numbers else None


def parse_state(reply: str, agent: str = "") -> dict[str, Any] | None:
  """Returns a reply's last JSON object with a quantity, preferring one that may be `agent`'s.

  Returns None if there is no such object, or if it is cut short or holds no plain number. Earlier
  objects are not tried, because they are most often the model's copy of its input.
  """
  text = _flatten_objects(_remove_markup(remove_reasoning(reply)))
  found = [(_read_fields(match[1]), bool(match[2])) for match in _OBJECT.finditer(text)]
  found = [(fields, is_closed) for fields, is_closed in found if "quantity" in fields]
  if not found:
    return None
  own = [each for each in found if each[0].get("agent", agent).casefold() == agent.casefold()]
  fields, is_closed = own[-1] if agent and own else found[-1]
  quantity = _QUANTITY.fullmatch(fields["quantity"])
  if not (is_closed and quantity):
    return None
  # Only these keys are kept, and any other value with a number is blanked, so that a model cannot
  # use the state to store the story.
  texts = {key: fields.get(key, "")[:_LONGEST_VALUE] for key in KEYS}
  texts = {key: "" if re.search(r"\b\d+\b", text) else text for key, text in texts.items()}
  return texts | {"quantity": _read_number(quantity[1])}


def _flatten_objects(text: str) -> str:
  """Rewrites each valid state that has objects within it, such as `"agent": {"name": "Mira"}`."""
  parts, copied = [], 0
  for start in (match.start() for match in re.finditer(r'\{\s*"', text)):
    with contextlib.suppress(ValueError, RecursionError):
      state, end = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode(text, start)
      if start >= copied and "quantity" in map(str.lower, state):
        parts += [text[copied:start], json.dumps({k: _join_leaves(v) for k, v in state.items()})]
        copied = end
  return "".join(parts) + text[copied:]


def _join_leaves(value: Any) -> str:
  """Returns all the values within a JSON value as one text, with no braces."""
  if isinstance(value, dict | list):
    return " ".join(map(_join_leaves, value.values() if isinstance(value, dict) else value))
  return re.sub("[{}]", "", str(value))


def _read_fields(inside: str) -> dict[str, str]:
  """Returns the fields between a pair of braces as text, even if they are not valid JSON."""
  try:
    pairs = json.loads(f"{{{inside}}}", parse_int=str, parse_float=str).items()
  except (ValueError, RecursionError):
    found = _FIELD.findall(_COMMENT.sub("", inside))
    pairs = ((key, value.strip(f" \r\\{_QUOTES}")) for key, value in found)
  fields = {}
  for key, value in pairs:
    # JSON can spell half of a surrogate pair, which nothing can store.
    text = " ".join(str(value).split()).encode(errors="replace").decode()
    fields[key.lower()] = "" if text in ("None", "null") else text
  return fields


def _read_number(digits: str) -> Number:
  """Returns the number that digits spell, as an int if that is exact."""
  value = float(digits.replace(",", "").replace("\u2212", "-"))
  return int(value) if value.is_integer() and abs(value) < 2**53 else min(max(value, -1e300), 1e300)
