r"""Finding the answer in a reply, whether a dataset holds it or a hosted model wrote it.

A reply marks its answer with tags, `<answer>4</answer>`; with a box, `\boxed{4}`; or in words,
`Answer: 4` or `the answer is 4`. Parsing takes time linear in the reply's length.
"""

import enum
import re
from collections.abc import Iterator
from typing import NamedTuple

_MAX_MARKS = 20  # Only this many of the last boxes, and of the last statements, are looked at.
_CONTEXT = 60  # This many characters before a statement are searched for a denial.
_SHORT_WORDS = 3
_LONGEST_REMARK = 200

_TAG = re.compile(r"<\s{0,9}(/?)\s{0,9}answer\s{0,9}>", re.IGNORECASE)
_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox|framebox) ?\{)|\\.|[{}]", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"(?:[\s$]|\\[()])*+(or|and|,|/)(?:[\s$]|\\[()])*+")
_STATEMENT = r"""(?imx)
  (?<![a-z]) (?:{nouns}) (?:
      (?P<sentence> [*_]{{0,3}} [ ] is (?![\w'\u2019-]) (?: [*_]{{0,3}} :)? )
    | (?P<field> ["'] [ ]? : )
    | [*_]{{0,3}} [ ]? [:\uff1a]
    | (?P<heading> [*_]{{0,3}} [ ]{{0,3}} $ )
  )"""
_QUALIFIER = r"(?:the|my|our|final|correct|right|best|so|thus|therefore|hence|shortest)"
_SUBJECT = re.compile(rf"(?i)(?:\b{_QUALIFIER}|\A|[^\w\s]|\n)[\s*_]*\Z")
_HEADING = re.compile(rf"(?i)(?:\A|\n)[#*_ ]*(?:{_QUALIFIER} )*\Z")
_VERB = re.compile(r"(?i)(?:\b(?:to|will|can|cannot|must|should|please|wrong|incorrect)|'ll) \Z")
_DOUBT = re.compile(
  r"(?i)(?:\b(?:if|whether|unless|suppose|assum(?:e|ing)|doubt|what)"
  r"|(?:\bnot|n['\u2019]t) (?:think|believe|sure|say|mean))\b[^.,;:!?\n]*\Z"
)
_DENIAL = re.compile(r"(?i)\W*(?:not|never|neither|no longer)\b")
_RETRACTION = re.compile(
  r"(?i)\b(?:wait|actually|mistake|erred|correction)\b|(?:\A|[.!] )\W{0,9}no,"
)
_REMARK = re.compile(
  r"(?i)(?:(?<=[.!]) |\n) {0,9}(?:(?:I )?hope (?:this|that|it)|(?:please )?let me know|feel free"
  r"|(?:is there|do you need) anything|would you like|if you (?:have|need|want))\b"
)
_ABBREVIATION = re.compile(
  r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|St|Mt|Jr|Sr|Inc|Ltd|vs|etc|approx)|\b[A-Za-z]\.[A-Za-z]|\.)\.\Z"
)
_INITIAL = re.compile(r"(?:\w\.? [A-Z]|\A[F-Z])\.\Z")
_CLAUSE_END = re.compile(
  r"\.[*_]{0,3}(?= (?![A-Z]\.)[^a-z])|,? (?:because|since)\b|, (?:which|as)\b"
)
_LIST_OR_CODE = re.compile(r"```|[-*\u2022] |1[.)] |\$\$\Z|\\\[\Z|\|")
_WRAPPERS = (
  *((mark, mark) for mark in ("**", "__", "*", "`", "$$", "$")),
  *((r"\(", r"\)"), (r"\[", r"\]")),
  *((rf"\{style}{{", "}") for style in ("boxed", "text", "textbf", "mathrm", "mathbf")),
)


class _Kind(enum.Enum):
  """A way to mark an answer."""

  TAG = enum.auto()
  BOX = enum.auto()
  LABEL = enum.auto()  # Answer: 4
  SENTENCE = enum.auto()  # The answer is 4.
  FIELD = enum.auto()  # {"answer": 4}


class Mark(NamedTuple):
  """A span where a reply gives an answer. For a statement, `text` is the rest of its line."""

  kind: _Kind
  text: str
  start: int
  end: int

  @property
  def is_enclosed(self) -> bool:
    """True if tags or a box show where the answer ends."""
    return self.kind in (_Kind.TAG, _Kind.BOX)


def find_marks(reply: str, nouns: str = "answer") -> list[Mark]:
  """Returns the spans that give an answer: tags before other kinds, and later before earlier.

  Args:
    reply: The text, without its private reasoning.
    nouns: What a reply may call its answer, as a pattern such as "answer|plan".
  """
  boxes = _find_boxes(reply)
  statements = [
    mark
    for mark in _find_statements(reply, nouns)
    if not any(mark.start <= box.start < mark.end for box in boxes)
  ]
  others = sorted([*boxes, *statements], key=lambda mark: mark.start)
  return [*reversed(find_tags(reply)), *reversed(others)]


def find_tags(reply: str) -> list[Mark]:
  """Returns each pair of answer tags, in order."""
  found = []
  opening = None
  for tag in _TAG.finditer(reply):
    if not tag[1]:
      opening = tag
    elif opening:
      found.append(Mark(_Kind.TAG, reply[opening.end() : tag.start()], opening.start(), tag.end()))
      opening = None
  return found


def remove_tags(reply: str) -> str:
  """Removes each pair of answer tags, with what is between them."""
  edges = [0, *(edge for tag in find_tags(reply) for edge in (tag.start, tag.end)), len(reply)]
  return "".join(reply[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def read_free_answer(reply: str) -> str | None:
  """Returns an answer that may be any text, or None if the reply does not clearly mark one."""
  mark = next((mark for mark in find_marks(reply) if mark.kind != _Kind.FIELD), None)
  if mark is None:
    return None
  if mark.kind == _Kind.TAG:
    return _unwrap(mark.text) if r"\boxed" in mark.text else mark.text.strip()
  if mark.kind == _Kind.BOX:
    return _unwrap(mark.text) or None
  return _read_stated_answer(mark, reply)


def _find_boxes(reply: str) -> list[Mark]:
  """Returns the outermost boxes, and merges boxes joined only by `and`, `or`, `,` or `/`."""
  found = []
  opening = None
  depth = 0
  for brace in _BRACE.finditer(reply):
    if opening is None:
      if brace["box"]:
        opening, depth = brace, 1
    elif brace["box"] or brace[0] == "{":
      depth += 1
    elif brace[0] == "}":
      depth -= 1
      if depth == 0:
        text = reply[opening.end() : brace.start()]
        found.append(Mark(_Kind.BOX, text, opening.start(), brace.end()))
        opening = None
  joined: list[Mark] = []
  for box in found[-_MAX_MARKS:]:
    if joined and (link := _BETWEEN_BOXES.fullmatch(reply, joined[-1].end, box.start)):
      separator = ", " if link[1] == "," else f" {link[1]} "
      text = _unwrap(joined[-1].text) + separator + _unwrap(box.text)
      joined[-1] = Mark(_Kind.BOX, text, joined[-1].start, box.end)
    else:
      joined.append(box)
  return joined


def _find_statements(reply: str, nouns: str) -> Iterator[Mark]:
  """Yields the answers that are given in words, such as `Answer: 4` or `the answer is 4`."""
  matches = list(re.finditer(_STATEMENT.format(nouns=nouns), reply))
  for match in matches[-_MAX_MARKS:]:
    before = reply[max(0, match.start() - _CONTEXT) : match.start()]
    if _VERB.search(before) or (match["heading"] is not None and not _HEADING.search(before)):
      continue
    # The marks that close a bold `**Answer:**` are no part of the answer.
    rest = re.sub(r"\A[*_]{1,3}(?=\s)", "", reply[match.end() :]).lstrip()
    line = rest.partition("\n")[0]
    kind = _Kind.FIELD if match["field"] else _Kind.LABEL
    if match["sentence"]:
      kind = _Kind.SENTENCE
      if not _SUBJECT.search(before) or _DOUBT.search(before) or _DENIAL.match(line):
        continue  # The sentence only supposes or denies an answer.
    if line:
      yield Mark(kind, line, match.start(), len(reply) - len(rest) + len(line))


def _read_stated_answer(mark: Mark, reply: str) -> str | None:
  """Returns the answer that a statement gives, or None if its end is unclear or it is retracted.

  Text after the answer is dropped only if that text is a closing remark, or the answer is short.
  """
  rest = (mark.text + reply[mark.end :]).rstrip()
  if remark := _REMARK.search(rest, max(0, len(rest) - _LONGEST_REMARK)):
    rest = rest[: remark.start()].rstrip()
  line, _, later_lines = rest.partition("\n")
  if later_lines and _LIST_OR_CODE.match(line):
    return None
  clause = _first_clause(line)
  if _RETRACTION.search(rest[len(clause) :]):
    return None
  answer = _strip_decoration(clause)
  if not _is_short_answer(answer, mark.kind):
    answer = "" if later_lines else _strip_decoration(line)
  return answer if answer and not answer.endswith((":", "?")) else None


def _first_clause(line: str) -> str:
  """Returns a line up to the end of its first sentence, or up to a word such as `because`."""
  for end in _CLAUSE_END.finditer(line, 0, _LONGEST_REMARK):
    if not end[0].startswith("."):
      return line[: end.start()]
    so_far = line[: end.start() + 1]
    if not (_ABBREVIATION.search(so_far) or _INITIAL.search(so_far)):
      return line[: end.end()]
  return line


def _is_short_answer(answer: str, kind: _Kind) -> bool:
  """Returns whether an answer has at most three words and is complete by itself.

  After `the answer is`, a lowercase word such as `hard` may only begin a longer phrase.
  """
  if len(answer.split()) > _SHORT_WORDS:
    return False
  is_plain_word = re.match(r"(?!(?:yes|no|true|false)\Z)[a-z]{2}", answer)
  return kind == _Kind.LABEL or not is_plain_word


def _strip_decoration(words: str) -> str:
  """Takes off the full stop and the emphasis, but leaves `U.S.`, `1, 2, ...` and `C*` whole."""
  words = words.strip()
  if words.count("**") % 2:  # The bold began earlier, as in `**The answer is 4.**`
    words = re.sub(r"\*\*(\.?)\Z", r"\1", words)
  for _ in range(2):  # The full stop may be outside the emphasis or inside.
    if not _ABBREVIATION.search(words[-_CONTEXT:]):
      words = words.removesuffix(".")
    words = _unwrap(words)
  return words


def _unwrap(text: str) -> str:
  """Takes off the Markdown and LaTeX that enclose the whole text."""
  text = text.strip()
  for opening, closing in _WRAPPERS * 2:
    inner = text[len(opening) : -len(closing)]
    if inner and text == opening + inner + closing and _stays_open(inner, closing):
      text = inner.strip()
  return text


def _stays_open(inner: str, closing: str) -> bool:
  """Returns whether one wrapper encloses all of `inner`. The first `$` in `$a$ or $b$` does not."""
  if closing != "}":
    return closing not in inner
  depth = 0
  for brace in re.findall("[{}]", inner):
    depth += 1 if brace == "{" else -1
    if depth < 0:
      return False
  return True
