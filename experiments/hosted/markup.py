"""The LaTeX, Markdown and HTML that models wrap round an answer."""

import re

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
