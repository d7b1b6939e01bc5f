"""Keeping two runs from writing to one folder at once."""

import contextlib
import errno
import itertools
import os
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from mvot_jax import hosts
from mvot_jax.environments import files

_FILE = ".mvot.lock"
_HEARTBEAT_SECONDS = 10.0
_MISSED_BEATS = 3
_held = set[str]()


@contextlib.contextmanager
def exclusive(folder: epath.Path, again: bool = False) -> Iterator[None]:
  """Makes the folder, and holds it. One that it made and that stays empty is removed again.

  With `again` it is no error if this process holds the folder already.
  """
  is_local = not files.is_remote(folder)
  if is_local and folder.exists() and not folder.is_dir():
    raise FileExistsError(f"{folder} is a file; choose a folder for --out")
  if not hosts.is_first() or (again and str(folder) in _held):
    yield
    return
  with contextlib.ExitStack() as stack:
    if is_local:
      made = list(itertools.takewhile(lambda each: not each.exists(), [folder, *folder.parents]))
      stack.callback(_remove_empty, made)
      folder.mkdir(parents=True, exist_ok=True)
    if not (is_local and os.name == "posix" and _flock(folder / _FILE, stack)):
      try:
        stack.enter_context(_lease(folder / f"{_FILE}.lease"))
      except FileExistsError:
        raise
      except Exception as error:  # A bucket's client has many kinds, with no base in common.
        raise OSError(f"cannot write to {folder}: {type(error).__name__}: {error}") from error
    _held.add(str(folder))
    stack.callback(_held.discard, str(folder))
    yield


def _flock(path: epath.Path, stack: contextlib.ExitStack) -> bool:
  """The kernel frees this lock even after SIGKILL. False if the file system has none."""
  try:
    stack.enter_context(filelock.FileLock(path, blocking=False, fallback_to_soft=False))
  except filelock.Timeout:
    raise _busy(path) from None
  except OSError as error:
    if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
      raise
    path.unlink(missing_ok=True)
    return False
  stack.callback(path.unlink, missing_ok=True)
  return True


@contextlib.contextmanager
def _lease(path: epath.Path) -> Iterator[None]:
  """Buckets have no locks, so the holder keeps rewriting a file. One that stands still is free."""
  own, is_over = uuid.uuid4().hex, threading.Event()
  if before := _contents(path):
    for _ in range(2 * _MISSED_BEATS):
      time.sleep(_HEARTBEAT_SECONDS / 2)
      if _contents(path) not in (before, ""):
        raise _busy(path)
  path.write_text(own)
  time.sleep(_HEARTBEAT_SECONDS / 5)  # Of two that start together, the later write wins.
  if _contents(path) != own:
    raise _busy(path)

  def beat() -> None:
    for number in itertools.takewhile(
      lambda _: not is_over.wait(_HEARTBEAT_SECONDS), itertools.count()
    ):
      with contextlib.suppress(Exception):  # The next beat may get through.
        if _is_held_by(own, path):
          path.write_text(f"{own} {number}")

  heart = threading.Thread(target=beat, daemon=True)
  heart.start()
  try:
    yield
  finally:
    is_over.set()
    heart.join()
    if not _is_held_by(own, path):
      raise OSError(f"another run took over {path.parent} while this one could not reach it")
    path.unlink(missing_ok=True)


def _is_held_by(own: str, path: epath.Path) -> bool:
  return _contents(path).partition(" ")[0] in (own, "")


def _contents(path: epath.Path) -> str:
  return path.read_text() if path.exists() else ""


def _busy(path: epath.Path) -> OSError:
  return FileExistsError(f"another run is writing to {path.parent}; wait, or choose another --out")


def _remove_empty(folders: list[epath.Path]) -> None:
  with contextlib.suppress(OSError):
    for folder in folders:
      os.rmdir(folder)
