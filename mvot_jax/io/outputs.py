"""Output folders: a command may repeat or resume its own run, and never overwrites another."""

import contextlib
import errno
import functools
import hashlib
import importlib.metadata
import itertools
import json
import os
import platform
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import filelock
from etils import epath

from mvot_jax.io import files, hosts

FORMAT_VERSION = 1
# Older records lack these settings, and match any value. The first is for `digest_contents`.
CONTENTS, SAMPLING_SEED = "contents", "sampling_seed"
_LIBRARIES = (
  *("mvot-jax", "jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint", "numpy", "pillow"),
  *("transformers", "torch", "openai"),
)


def check_free(
  folder: epath.Path, command: str, settings: Mapping[str, Any] | None, names: Iterable[str]
) -> None:
  """Raises if any of `names` exists, unless this command made it with these settings."""
  taken = next((name for name in names if (folder / name).exists()), None)
  if taken is None:
    return
  cause: str | None = f"it has {taken}"
  if _record_path(folder, command).exists() and settings is not None:
    cause = difference(folder, command, settings)
  if cause:
    raise FileExistsError(f"{folder} holds another run ({cause}); choose another --out")


def difference(folder: epath.Path, command: str, settings: Mapping[str, Any]) -> str | None:
  """Names the first of `settings` that the folder's run did not have."""
  now = json.loads(json.dumps(settings))
  before = {key: now[key] for key in (CONTENTS, SAMPLING_SEED) if key in now}
  before |= recorded(folder, command)
  if CONTENTS in now and before[CONTENTS] != now[CONTENTS]:
    del now[CONTENTS]  # Any other difference says more.
    return difference(folder, command, now) or "a picture or a step of its data has changed"
  if isinstance(now.get("settings"), dict):  # A `Trainer` keeps its caller's apart.
    now["settings"] = dict.fromkeys(before.get("settings", {})) | now["settings"]  # Any now gone.
    before, now = (_unnested(each) for each in (before, now))
  # A setting that the record lacks is newer than the run, which therefore had it switched off.
  changed = (key for key in now if (before[key] != now[key] if key in before else now[key]))
  return next((f"its {key} is {before.get(key)!r}, not {now[key]!r}" for key in changed), None)


def recorded(folder: epath.Path, command: str) -> dict[str, Any]:
  """The settings of the run that the folder holds, if any."""
  if not (path := _record_path(folder, command)).exists():
    return {}
  with files.located(path):
    return dict(files.read_versioned(path, FORMAT_VERSION).get("settings", {}))


def _unnested(settings: Mapping[str, Any]) -> dict[str, Any]:
  nested = {f"setting {key}": value for key, value in settings.get("settings", {}).items()}
  return nested | {key: value for key, value in settings.items() if key != "settings"}


def claim(
  folder: epath.Path, command: str, settings: Mapping[str, Any], names: Iterable[str]
) -> None:
  """Checks that the folder is free, and records the run in it."""
  check_free(folder, command, settings, names)
  folder.mkdir(parents=True, exist_ok=True)
  record = {"format_version": FORMAT_VERSION, "settings": settings, "versions": versions()}
  files.write_json(_record_path(folder, command), record)


@functools.cache
def versions() -> dict[str, str]:
  """Of Python, and of those libraries that are installed and can change a result."""
  found = {"python": platform.python_version()}
  for name in _LIBRARIES:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
      found[name] = importlib.metadata.version(name)
  return found


def digest(*parts: object) -> str:
  return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _record_path(folder: epath.Path, command: str) -> epath.Path:
  return folder / f"{command}.settings.json"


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
