"""Output folders: a command may repeat or resume its own run, and never overwrites another."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from mvot_jax.environments import files
from mvot_jax.environments.protocol import Problem
from mvot_jax.environments.sampling import spread

FORMAT_VERSION = 1


def check_free(
  folder: epath.Path, command: str, settings: Mapping[str, Any] | None, names: Iterable[str]
) -> None:
  """Raises if any of `names` exists, unless this command made it with these settings."""
  if folder.exists() and not folder.is_dir():
    raise FileExistsError(f"{folder} is a file; choose a folder for --out")
  taken = next((name for name in names if (folder / name).exists()), None)
  if taken is None:
    return
  cause, record = f"it has {taken}", _record_path(folder, command)
  if record.exists() and settings is not None:
    before = files.read_versioned(record, FORMAT_VERSION).get("settings", {})
    now = json.loads(json.dumps(settings))
    # A setting that the record lacks is newer than the run, which therefore had it switched off.
    changed = [key for key in now if (before[key] != now[key] if key in before else now[key])]
    if not changed:
      return
    cause = f"its {changed[0]} is {before.get(changed[0])!r}, not {now[changed[0]]!r}"
  raise FileExistsError(f"{folder} holds another run ({cause}); choose another --out")


def claim(
  folder: epath.Path, command: str, settings: Mapping[str, Any], names: Iterable[str]
) -> None:
  """Checks that the folder is free, and records the run in it."""
  check_free(folder, command, settings, names)
  folder.mkdir(parents=True, exist_ok=True)
  record = {"format_version": FORMAT_VERSION, "settings": settings}
  files.write_json(_record_path(folder, command), record)


def digest(*parts: object) -> str:
  return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def digest_problems(problems: Sequence[Problem]) -> str:
  """Covers every problem, and enough pictures to tell one art from another."""
  pictures = [hashlib.sha256(p.frames[0].tobytes()).hexdigest() for p in spread(problems, 32)]
  return digest(pictures, *([problem.id, problem.layout, problem.actions] for problem in problems))


def _record_path(folder: epath.Path, command: str) -> epath.Path:
  return folder / f"{command}.settings.json"
