"""Making users' text, such as the name of a run, stay text wherever it is shown."""

import re

# Line breaks, other control characters, and the bytes of a file's name that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
# An underscore within a word is no emphasis. The last three keep an address from becoming a link.
_MARKDOWN = re.compile(r"[\\`*\[\]|~$&]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@", re.I)
_LATEX = {character: f"\\{character}" for character in "%&#_${}"} | {
  "\\": r"\textbackslash{}",
  "~": r"\textasciitilde{}",
  "^": r"\textasciicircum{}",
  "<": r"\textless{}",
  ">": r"\textgreater{}",
  "|": r"\textbar{}",
  "`": r"\textasciigrave{}",
  # At the start of a row, these would be arguments of the command that ends the row before.
  "[": "{[}",
  "]": "{]}",
  "*": "{*}",
}


def printable(text: str) -> str:
  r"""Returns one line of valid Unicode, with each other character spelled out, as in `\n`."""
  return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def for_markdown(text: str) -> str:
  """Returns the text for a cell of a Markdown table."""
  return _MARKDOWN.sub(r"\\\g<0>", printable(text)).replace("<", "&lt;")


def for_latex(text: str) -> str:
  """Returns the text for LaTeX. Only the name of the discrepancy loss is set as mathematics."""
  escaped = re.sub("-(?=-)", "-{}", printable(text).translate(str.maketrans(_LATEX)))
  return re.sub(r"(?<![\w/=.-])L\\_D(?![\w\\])", "$L_D$", escaped)


def for_csv(text: str) -> str:
  """Returns the text for a cell, such that no spreadsheet runs it as a formula."""
  text = printable(text)
  return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def for_plots(text: str) -> str:
  """Returns the text for Matplotlib, which reads `$` as mathematics and hides labels like `_a`."""
  escaped = printable(text).replace("$", r"\$")
  return f"\N{ZERO WIDTH SPACE}{escaped}" if escaped.startswith("_") else escaped
