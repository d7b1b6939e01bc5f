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
_LOCK_FILE = ".mvot.lock"
_HEARTBEAT_SECONDS = 10.0
_MISSED_BEATS = 3
_locked_folders = set[str]()


def check_free(
  folder: epath.Path, command: str, settings: Mapping[str, Any] | None, names: Iterable[str]
) -> None:
  """Raises if any of `names` exists, unless this command made it with these settings."""
  taken = next((name for name in names if (folder / name).exists()), None)
  if taken is None:
    return
  cause: str | None = f"it has {taken}"
  if _record_path(folder, command).exists() and settings is not None:
    cause = describe_difference(folder, command, settings)
  if cause:
    raise FileExistsError(f"{folder} holds another run ({cause}); choose another --out")


def describe_difference(
  folder: epath.Path, command: str, settings: Mapping[str, Any]
) -> str | None:
  """Describes the first of `settings` that differs from the folder's run, or returns None."""
  now = json.loads(json.dumps(settings))
  before = {key: now[key] for key in (CONTENTS, SAMPLING_SEED) if key in now}
  before |= recorded_settings(folder, command)
  if CONTENTS in now and before[CONTENTS] != now[CONTENTS]:
    del now[CONTENTS]  # Any other difference would make a more useful message.
    return (
      describe_difference(folder, command, now) or "a picture or a step of its data has changed"
    )
  if isinstance(now.get("settings"), dict):  # A `Trainer` nests its caller's settings.
    # A setting that the caller no longer gives counts as None.
    now["settings"] = dict.fromkeys(before.get("settings", {})) | now["settings"]
    before, now = _flatten_settings(before), _flatten_settings(now)
  for key, value in now.items():
    # A setting that the record lacks is newer than the run, which therefore had it switched off.
    has_changed = before[key] != value if key in before else bool(value)
    if has_changed:
      return f"its {key} is {before.get(key)!r}, not {value!r}"
  return None


def recorded_settings(folder: epath.Path, command: str) -> dict[str, Any]:
  """Returns the settings of the command's run in a folder, or {} if there is no run."""
  path = _record_path(folder, command)
  if not path.exists():
    return {}
  with files.record_errors_at(path):
    return dict(files.read_versioned(path, FORMAT_VERSION).get("settings", {}))


def _flatten_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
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
  """Returns the versions of Python and of the installed libraries that can change a result."""
  found = {"python": platform.python_version()}
  for name in _LIBRARIES:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
      found[name] = importlib.metadata.version(name)
  return found


def digest(*parts: object) -> str:
  """Returns a short hash of values that can be written as JSON."""
  return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _record_path(folder: epath.Path, command: str) -> epath.Path:
  return folder / f"{command}.settings.json"


@contextlib.contextmanager
def lock_folder(folder: epath.Path, again: bool = False) -> Iterator[None]:
  """Makes a folder if need be, and locks it against other runs.

  A folder that this made is removed again if it stays empty. With `again` it is no error if this
  process has locked the folder already.
  """
  is_local = not files.is_remote(folder)
  if is_local and folder.exists() and not folder.is_dir():
    raise FileExistsError(f"{folder} is a file; choose a folder for --out")
  if not hosts.is_first() or (again and str(folder) in _locked_folders):
    yield
    return
  with contextlib.ExitStack() as stack:
    if is_local:
      made = list(itertools.takewhile(lambda each: not each.exists(), [folder, *folder.parents]))
      stack.callback(_remove_empty_folders, made)
      folder.mkdir(parents=True, exist_ok=True)
    if not (is_local and os.name == "posix" and _try_file_lock(folder / _LOCK_FILE, stack)):
      try:
        stack.enter_context(_hold_lease(folder / f"{_LOCK_FILE}.lease"))
      except FileExistsError:
        raise
      except Exception as error:  # A bucket's client has many kinds, with no base in common.
        raise OSError(f"cannot write to {folder}: {type(error).__name__}: {error}") from error
    _locked_folders.add(str(folder))
    stack.callback(_locked_folders.discard, str(folder))
    yield


def _try_file_lock(path: epath.Path, stack: contextlib.ExitStack) -> bool:
  """Takes a kernel file lock, and returns True, or False if the file system has no locks.

  The kernel frees the lock even after SIGKILL. If another run holds it, this raises.
  """
  try:
    stack.enter_context(filelock.FileLock(path, blocking=False, fallback_to_soft=False))
  except filelock.Timeout:
    raise _busy_error(path) from None
  except OSError as error:
    if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
      raise
    path.unlink(missing_ok=True)
    return False
  stack.callback(path.unlink, missing_ok=True)
  return True


@contextlib.contextmanager
def _hold_lease(path: epath.Path) -> Iterator[None]:
  """Locks a folder by rewriting a file at intervals, since buckets have no locks.

  A lease that has stopped changing is free to take.
  """
  holder = uuid.uuid4().hex
  released = threading.Event()
  if before := _read_lease(path):
    for _ in range(2 * _MISSED_BEATS):
      time.sleep(_HEARTBEAT_SECONDS / 2)
      if _read_lease(path) not in (before, ""):
        raise _busy_error(path)
  path.write_text(holder)
  time.sleep(_HEARTBEAT_SECONDS / 5)  # If two start together, the later write wins.
  if _read_lease(path) != holder:
    raise _busy_error(path)

  def renew() -> None:
    beats = itertools.count()
    while not released.wait(_HEARTBEAT_SECONDS):
      with contextlib.suppress(Exception):  # The next beat may get through.
        if _is_held_by(holder, path):
          path.write_text(f"{holder} {next(beats)}")

  renewer = threading.Thread(target=renew, daemon=True)
  renewer.start()
  try:
    yield
  finally:
    released.set()
    renewer.join()
    if not _is_held_by(holder, path):
      raise OSError(f"another run took over {path.parent} while this one could not reach it")
    path.unlink(missing_ok=True)


def _is_held_by(holder: str, path: epath.Path) -> bool:
  return _read_lease(path).partition(" ")[0] in (holder, "")


def _read_lease(path: epath.Path) -> str:
  return path.read_text() if path.exists() else ""


def _busy_error(path: epath.Path) -> OSError:
  return FileExistsError(f"another run is writing to {path.parent}; wait, or choose another --out")


def _remove_empty_folders(folders: list[epath.Path]) -> None:
  with contextlib.suppress(OSError):
    for folder in folders:
      os.rmdir(folder)
