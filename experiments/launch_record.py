"""`<command>.flags`: a run's resolved settings, as a flag file that repeats it."""

import dataclasses
import re
from collections.abc import Collection

import jax
from etils import epath

from mvot_jax.environments.registry import BUILT_IN
from mvot_jax.experiments.jobs import Job, to_path
from mvot_jax.io import files, hosts, outputs
from mvot_jax.options import Options

FORMAT_VERSION = 2  # A file of version 1 was written before the present default recipe and loss.
_OF_ONE_PROCESS = ("coordinator", "num_processes", "process_id")
_OWN_CODE = ("task", "method", "context", "image_tokenizer", "loss", "scorer", "reward", "logger")
_PATHS = (
  "model",
  "adapter",
  "vqgan",
  "drawer",
  "data",
  "hold_out",
  "wording",
  "image",
  "out",
  "tokenizer",
)


def record(
  out: epath.Path, job: Job, resolved: Options | None = None, without: Collection[str] = ()
) -> None:
  """`resolved` is the job's preset with its overrides. Its fields in `without` played no part."""
  if not hosts.is_first():
    return
  values = dataclasses.asdict(job) | {"out": out}
  if resolved:
    values |= {k: v for k, v in resolved.flags().items() if k not in without}
  paths = [name for name in _PATHS if not (name == "model" and values.get("base_url"))]
  values |= {name: _absolute(str(values[name])) for name in paths if values.get(name)}
  if values.get("hold_out"):
    values["hold_out"] = ",".join(map(_absolute, values["hold_out"].split(",")))
  for flag in _OWN_CODE:
    source, _, own = (values.get(flag) or "").rpartition(":")
    if source.endswith(".py"):
      values[flag] = f"{_absolute(source)}:{own}"
  if values.get("mix"):
    values["mix"] = ",".join(map(_absolute_part, values["mix"].split(",")))
  name = _file_name(job.command())
  lines = [
    f"# To repeat this run: mvot {job.command()} --flagfile={name} --out=NEW_FOLDER",
    f"# format_version {FORMAT_VERSION}",
    *(f"# {library} {version}" for library, version in outputs.versions().items()),
    f"# devices {jax.device_count()} x {jax.devices()[0].device_kind}",
    *(
      f"--{flag}={' '.join(str(value).splitlines())}"
      for flag, value in values.items()
      if value is not None and flag not in _OF_ONE_PROCESS
    ),
  ]
  (out / name).write_text("\n".join(lines) + "\n")


def read(out: epath.Path, command: str) -> dict[str, str]:
  """The flags that a command recorded there, if it did."""
  path = out / _file_name(command)
  lines = files.read_text(path).splitlines() if path.exists() else []
  return dict(line[2:].partition("=")[::2] for line in lines if line.startswith("--"))


def _file_name(command: str) -> str:
  return f"{command.replace(' ', '-')}.flags"


def _absolute_part(item: str) -> str:
  """Of a mixture: a path or a simulator's file, and what follows it."""
  found = re.fullmatch(r"(.*?)((?::\w+)?(?:=[\d. ]+)?)", item.strip())
  return _absolute(found[1]) + found[2] if found and found[1] not in BUILT_IN else item


def _absolute(name: str) -> str:
  """A hub id, a shipped name and a bucket's path stay as they are."""
  return str(files.absolute(to_path(name))) if to_path(name).exists() else name
