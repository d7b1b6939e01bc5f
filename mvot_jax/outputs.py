"""Output folders: a command may repeat or resume its own run, and never overwrites another."""

import concurrent.futures
import contextlib
import functools
import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from mvot_jax.environments import files, tasks
from mvot_jax.environments.protocol import Frame, Problem
from mvot_jax.environments.sampling import spread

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


def digest_problems(problems: Sequence[Problem]) -> str:
  """Covers every problem, and enough pictures to tell one art from another."""
  firsts = (_as_first_stored(p, frame) for p in spread(problems, 32) for frame in p.frames[:1])
  pictures = [hashlib.sha256(frame.tobytes()).hexdigest() for frame in firsts]
  return digest(pictures, *([p.id, p.stored_layout or _contents(p), p.actions] for p in problems))


def digest_contents(problems: Sequence[Problem], frames: str) -> str:
  """Covers every text, and every pixel that was "given".

  Drawn frames follow from the layout, but a user may edit how their simulator draws: so it covers
  the frames of some such problems too.
  """
  sampled = {p.id for p in spread(problems, 32) if tasks.is_users_own(p.task)}

  def of_problem(problem: Problem) -> str:
    covered = problem.frames if frames == "given" or problem.id in sampled else ()
    pictures = (_as_first_stored(problem, frame) for frame in covered)
    pixels = [[frame.shape, hashlib.sha256(frame.tobytes()).hexdigest()] for frame in pictures]
    return digest(problem.actions, _contents(problem), pixels)

  with concurrent.futures.ThreadPoolExecutor() as pool:  # Pillow decodes in parallel.
    return digest(*pool.map(of_problem, problems))


def _as_first_stored(problem: Problem, frame: Frame) -> Frame:
  """Stored runs know a user's oblong pictures by their stretched pixels."""
  return files.squared(frame) if tasks.is_users_own(problem.task) and not problem.episode else frame


def _contents(problem: Problem) -> list[object]:
  """With no layout, nothing else decides the trace."""
  return [problem.key, problem.step_words, problem.captions, problem.answer, problem.size]


def _record_path(folder: epath.Path, command: str) -> epath.Path:
  return folder / f"{command}.settings.json"
