"""Saying in one line where an exception arose, since a command shows no traceback."""

import sysconfig
import traceback

_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<")


def describe(error: BaseException) -> str:
  """As in `(maze.py, line 7): KeyError: 'up'`."""
  return f"({place(error)}): {type(error).__name__}: {error}"


def place(error: BaseException) -> str:
  """The innermost line of ours or the user's. A library's own line seldom shows the mistake."""
  lines = [
    (frame.f_code.co_filename, line, frame.f_globals.get("__name__", ""))
    for frame, line in traceback.walk_tb(error.__traceback__)
  ]
  own = [
    (file, line, module)
    for file, line, module in lines
    if module.startswith("mvot_jax") or not (file.startswith(_LIBRARIES) or "site-packages" in file)
  ]
  file, line, _ = (own or lines)[-1]
  return f"{file}, line {line}"
