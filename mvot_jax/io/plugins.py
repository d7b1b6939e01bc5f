"""Users' code: importing it as `file.py:Name`, saying where it failed, and waiting for it.

This alone imports code, and only for what a user typed: a name in a stored file never comes here.
"""

import contextlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from tqdm.auto import tqdm

_T = TypeVar("_T")
_QUIET_SECONDS = 3
_LIBRARY_PATHS = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<")
# This holds the path and the text of each file that was imported here, by its module.
_imported_files: dict[str, tuple[str, bytes]] = {}


def find(spec: str, kind: str) -> Any:
  """Imports `file.py:Name` or `module:Name`, or returns None if the module has no such name.

  `kind`, such as "task", is for the errors.
  """
  source, name = spec.rsplit(":", 1)
  return getattr(_import(source, kind), name, None)


def instantiate(found: Any) -> Any:
  """Returns an instance of a class, made with no arguments, and anything else as it is."""
  if not isinstance(found, type):
    return found
  name = found.__name__
  if missing := sorted(getattr(found, "__abstractmethods__", ())):
    raise ValueError(f"{name} must define {', '.join(missing)}")
  try:
    inspect.signature(found).bind()
  except TypeError as error:
    raise ValueError(f"cannot make {name}(); name an instance of it instead: {error}") from error
  try:
    return found()
  except Exception as error:
    raise ValueError(f"a bug in {name}() {describe_error(error)}") from error


def resolve(given: Any, kind: str) -> Any:
  """Returns the object for an instance, a class or `file.py:Name`. A plain name stays a name."""
  if not (isinstance(given, str) and ":" in given):
    return instantiate(given)
  found = find(given, kind)
  if found is None:
    source, name = given.rsplit(":", 1)
    raise ValueError(f"{source} has no {kind} named {name!r}")
  return instantiate(found)


def name_of_instance(value: object) -> str:
  """Returns `module:name` for an object in a global variable, so that a flag file can name it."""
  for module in (type(value).__module__, "__main__", *sys.modules):
    for name, each in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
      if each is value and not name.startswith("_"):
        return f"{module}:{name}"
  raise ValueError(
    f"a command records its task by name, so put this {type(value).__name__} in a global variable"
  )


def source_text(spec: str) -> str:
  """Returns the source of the module that `spec` names, so that a cache can notice edits."""
  return inspect.getsource(_import(spec.rpartition(":")[0], "code")) if ":" in spec else ""


def _import(source: str, kind: str) -> types.ModuleType:
  """Imports a module or a file. Unlike a console script, it looks in the working directory."""
  folder, module = os.getcwd(), source
  is_file = source.endswith(".py")
  if is_file:
    folder, module = os.path.split(os.path.abspath(os.path.expanduser(source))[:-3])
  if not module or module.startswith("."):
    raise ValueError(f"cannot import the {kind} from {source!r}; give module:name or file.py:name")
  if is_file:
    _unload_if_edited(module, os.path.join(folder, f"{module}.py"))
  sys.path.insert(0, folder)
  importlib.invalidate_caches()
  try:
    found = importlib.import_module(module)
  except (ImportError, SyntaxError) as error:
    is_utf16 = re.search("null bytes|Non-UTF-8|can't decode", str(error))
    advice = "; if it is UTF-16, save it again as UTF-8" if is_utf16 else ""
    raise ValueError(f"cannot import the {kind} from {source}: {error}{advice}") from error
  except Exception as error:
    cause = f"a bug in {source} {describe_error(error)}"
    raise ValueError(f"cannot import the {kind}: {cause}") from error
  finally:
    sys.path.remove(folder)
  if is_file and os.path.dirname(getattr(found, "__file__", "") or "") != folder:
    raise ValueError(f"{source} has the name of another module, {module}; rename the file")
  return found


def _unload_if_edited(module: str, path: str) -> None:
  """Unloads a module whose file was edited or moved, so that a notebook imports it afresh."""
  if not os.path.isfile(path):
    return
  loaded = getattr(sys.modules.get(module), "__file__", None)
  if module in sys.modules and loaded != path and loaded != _imported_files.get(module, ("",))[0]:
    return  # Another module has that name.
  now = path, Path(path).read_bytes()
  if _imported_files.setdefault(module, now) != now:
    _imported_files[module] = now
    sys.modules.pop(module, None)
    with contextlib.suppress(OSError):  # Python's cache misses an edit within the same second.
      os.remove(importlib.util.cache_from_source(path))


def describe_error(error: BaseException) -> str:
  """Returns an error with its location, as in `(maze.py, line 7): KeyError: 'up'`."""
  return f"({locate_error(error)}): {type(error).__name__}: {error}"


def locate_error(error: BaseException) -> str:
  """Returns the file and line of an error's innermost frame in our code or the user's.

  Frames in other libraries are skipped, since they seldom show the mistake.
  """
  calls = list(traceback.walk_tb(error.__traceback__))
  own_calls = [(frame, line) for frame, line in calls if not _is_in_a_library(frame)]
  frame, line = (own_calls or calls)[-1]
  return f"{frame.f_code.co_filename}, line {line}"


def _is_in_a_library(frame: types.FrameType) -> bool:
  if frame.f_globals.get("__name__", "").startswith("mvot_jax"):
    return False
  file = frame.f_code.co_filename
  return file.startswith(_LIBRARY_PATHS) or "site-packages" in file


def with_progress(items: Iterable[_T], what: str, total: int) -> Iterator[_T]:
  """Yields the items, and shows a bar once that has taken a few seconds, also in a log file."""
  with tqdm(items, what, total, leave=False, delay=_QUIET_SECONDS, mininterval=2) as bar:
    yield from bar
