"""Telling a model's private reasoning from what it says, by the marks that models put round it."""

import re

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
