"""A command's settings: as a dataclass, as command-line flags, and as a file that repeats a run.

Flags and Python callers fill in the same dataclass. Each command defines its absl flags only when
it parses them, so importing defines none.
"""

import dataclasses
import inspect
import numbers
import os
import re
import sys
import textwrap
import typing
from collections.abc import Collection, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import jax
from absl import flags
from etils import epath

from mvot_jax.environments.game import Game
from mvot_jax.environments.registry import BUILT_IN
from mvot_jax.io import files, hosts, outputs, plugins
from mvot_jax.io.files import Location
from mvot_jax.options import Options, bounds, check_bounds, check_numbers, flag_fields

REQUIRED = "(required)"
Listed = str | Sequence[int] | Sequence[str]  # Such as "3,4" or [3, 4].

_FLAG_FILE_VERSION = 2  # Version 1 was written before the present default recipe and loss.
_VERSION_1_HEADER = re.compile(r"# To repeat this run: mvot (run|train) .*\n# format_version 1\b")
_PER_PROCESS_FLAGS = ("coordinator", "num_processes", "process_id")
_CODE_FLAGS = ("task", "method", "context", "image_tokenizer", "loss", "scorer", "reward", "logger")
_PATH_FLAGS = (
  *("model", "adapter", "vqgan", "drawer", "tokenizer"),
  *("data", "hold_out", "wording", "image", "out"),
)

_Config = TypeVar("_Config", bound=Options)
_Job = TypeVar("_Job", bound="Job")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
  """The base of every command's settings. It must come first among a job's base classes.

  Paths, lists and a user's objects are kept as the text that their flags would have.
  """

  MAIN_FLAGS: ClassVar[Sequence[str]] = ()  # If there are any, `--help` only names the others.
  ARGUMENTS: ClassVar[str] = ""  # The field, if any, that is a list of paths and has no flag.

  def __post_init__(self) -> None:
    for field in dataclasses.fields(self):
      value = getattr(self, field.name)
      if field.name == self.ARGUMENTS:
        paths = [value] if isinstance(value, str | os.PathLike) else value
        object.__setattr__(self, field.name, tuple(map(os.fspath, paths)))
        continue
      object.__setattr__(self, field.name, _as_flag_value(value))
      _check_type(field, getattr(self, field.name))
      if field.default == REQUIRED and value in (REQUIRED, ""):
        raise ValueError(f"{self.command()} needs --{field.name}")
    check_bounds(self)
    getattr(super(), "__post_init__", lambda: None)()  # A later base may have checks of its own.

  @classmethod
  def command(cls) -> str:
    """Returns the command's name, such as "tokenizer train" for `TokenizerTrainJob`."""
    return " ".join(re.findall("[A-Z][a-z]*", cls.__name__)[:-1]).lower()

  def has(self, name: str) -> bool:
    """Returns whether the job gives a value for a flag that is None by default."""
    return getattr(self, name) is not None

  def apply_to(self, preset: _Config) -> _Config:
    """Returns `preset`, with the job's value for each option that the job gives."""
    given = {name: getattr(self, name) for name in preset.flags() if self.has(name)}
    return preset.with_flags(**given)


def _as_flag_value(value: Any) -> Any:
  """Returns the text of a path, a list or a user's object, and any other value as it is."""
  if isinstance(value, os.PathLike):
    return os.fspath(value)
  if isinstance(value, list | tuple | range):
    texts = list(map(str, value))
    are_sentences = all(text.endswith((" ", "?", "!", ".")) and " " in text for text in texts)
    return (" " if are_sentences else ",").join(texts)
  if inspect.isclass(value) or inspect.isfunction(value):
    return f"{value.__module__}:{value.__name__}"
  if isinstance(value, Game):
    return plugins.name_of_instance(value)
  return value


def _check_type(field: dataclasses.Field[Any], value: object) -> None:
  kind = flag_type(field)
  accepted = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)
  is_one_of_a_list = field.type == Listed and isinstance(value, int)
  if not (isinstance(value, accepted) or value is field.default or is_one_of_a_list):
    raise ValueError(f"{field.name} must be of type {kind.__name__}; got {value!r}")


def flag_type(field: dataclasses.Field[Any]) -> Any:
  """Returns the type that a field has as a flag: bool, int, float or str."""
  return next(iter(typing.get_args(field.type)), field.type)


def overrides(config: type) -> Any:
  """Returns a base class for jobs that has each option of `config`, with None as its default."""
  fields = []
  for field in flag_fields(config):
    optional = dataclasses.field(default=None, metadata={**field.metadata, "usual": field.default})
    fields.append((field.name, field.type | None, optional))  # type: ignore[operator]
  name = f"{config.__name__}Overrides"
  return dataclasses.make_dataclass(name, fields, frozen=True, kw_only=True)


def to_path(location: Location) -> epath.Path:
  """Returns a flag's value as a path, with `~` expanded."""
  return epath.Path(location).expanduser()


def read_list(text: Listed) -> list[str]:
  """Splits a flag's value at commas and spaces."""
  return str(text).replace(",", " ").split()


def read_numbers(text: Listed, name: str = "sizes") -> list[int]:
  """Returns the distinct whole numbers in the value of the flag `name`, sorted."""
  if not all(part.isdecimal() for part in read_list(text)):
    raise ValueError(f"{name} must be whole numbers such as 3,4; got {text!r}")
  check_numbers(name, str(text))
  return sorted(set(map(int, read_list(text))))


def parse(kind: type[_Job], argv: Sequence[str]) -> _Job:
  """Returns the job that a command line describes, or prints its help and exits."""
  fields = [field for field in dataclasses.fields(kind) if field.name != kind.ARGUMENTS]
  if {"-h", "--help", "--helpfull"} & set(argv):
    print(_help_text(kind, fields, is_full="--helpfull" in argv))
    sys.exit(0)
  values = _console_flags()
  for field in fields:
    if flag_type(field) in (int, float):
      flags.DEFINE(_NumberParser(field), field.name, None, field.metadata["help"], values)
    else:
      define: Any = flags.DEFINE_bool if flag_type(field) is bool else flags.DEFINE_string
      define(field.name, field.default, field.metadata["help"], flag_values=values)
  _, *positional = values([kind.command(), *expand_flag_files(argv)])
  given = {field.name: values[field.name].value for field in fields if values[field.name].present}
  if positional:
    if not kind.ARGUMENTS:
      raise ValueError(
        f"unexpected argument {positional[0]!r}; write --flag=value, and quote spaces"
      )
    given[kind.ARGUMENTS] = positional
  return kind(**given)


def wants_traceback(argv: Sequence[str]) -> bool:
  """Returns whether a command line turns `--traceback` on."""
  values = _console_flags()
  values(["mvot", *argv], known_only=True)
  return values.traceback


def _console_flags() -> flags.FlagValues:
  """Returns the flags of the console script itself, which are no part of any job."""
  values = flags.FlagValues()
  flags.DEFINE_bool("traceback", False, "On an error, also print the calls that led to it.", values)
  return values


class _NumberParser(flags.ArgumentParser):
  """A number parser whose error names the flag's limits, which absl's own error omits."""

  def __init__(self, field: dataclasses.Field[Any]):
    self._field = field

  def parse(self, argument: Any) -> Any:
    is_whole = flag_type(self._field) is int
    try:
      return (flags.IntegerParser() if is_whole else flags.FloatParser()).parse(argument)
    except ValueError:
      least, most = bounds(self._field)
      kind = "a whole number, in digits," if is_whole else "a number"
      start = "up" if self._field.metadata.get("at_least") is None else f"from {least}"
      raise ValueError(f"must be {kind} {start} to {most:,}") from None


def _help_text(kind: type[Job], fields: Sequence[dataclasses.Field[Any]], is_full: bool) -> str:
  """Returns the text of `--help`, or with `is_full` that of `--helpfull`."""
  by_name = {field.name: field for field in fields}
  names = sorted(by_name, key=lambda name: by_name[name].default != REQUIRED)
  main = kind.MAIN_FLAGS or names
  others = [name for name in names if name not in main]
  command = kind.command()
  if kind.ARGUMENTS:
    command += f" {kind.ARGUMENTS[:-1].upper()}..."
  lines = [f"usage: mvot {command} [--flag=value ...] [--flagfile=FILE] [--traceback]", ""]
  for name in [*main, *others] if is_full else main:
    default = by_name[name].metadata.get("usual", by_name[name].default)
    flag = f"--{name}={'' if default is None else default}"
    lines.append(f"  {flag:22} {by_name[name].metadata['help']}")
  if any("usual" in field.metadata for field in fields):
    lines.append("  A task or preset may have other defaults than these.")
  if others and not is_full:
    listed = textwrap.fill(" ".join(f"--{name}" for name in others), 120)
    lines += ["", "--helpfull explains these too:", textwrap.indent(listed, "  ")]
  return "\n".join(lines)


def expand_flag_files(argv: Sequence[str], open_files: Sequence[str] = ()) -> Iterator[str]:
  """Yields the arguments, with each `--flagfile` replaced by the flags in its file.

  absl could do this, but it takes a byte-order mark or a shell's quotes for part of a value.
  """
  arguments = iter(argv)
  for argument in arguments:
    if not (match := re.fullmatch(r"--?flagfile(?:=(.*))?", argument)):
      yield argument
      continue
    name = match[1] or next(arguments, "")
    if not name:
      raise ValueError("--flagfile needs a file")
    if name not in open_files:  # As in absl, a file that includes itself is read once.
      lines = files.read_text(to_path(name)).splitlines()
      given = list(filter(None, map(_line_to_argument, lines)))
      yield from expand_flag_files(
        [*_version_1_defaults(lines, given), *given], [*open_files, name]
      )


def _line_to_argument(line: str) -> str:
  """Returns the argument on a line of a flag file, which may be copied from a shell script."""
  line = line.strip().removesuffix(" \\").strip()
  if line.startswith(("#", "//")):
    return ""
  return re.sub(r"""^(--\w+)(?:=| +)(["']?)(.*)\2$""", r"\1=\3", line)


def _version_1_defaults(lines: Sequence[str], given: Sequence[str]) -> list[str]:
  """Returns the flags that a run recorded before version 0.3 needs in order to be repeated."""
  if not _VERSION_1_HEADER.match("\n".join(lines[:2])) or "--objective=grpo" in given:
    return []
  has_base = any(flag.startswith("--model=") and flag != "--model=" for flag in given)
  return ["--raw_distances=True"] if has_base else ["--raw_distances=True", "--window=0"]


def write_flag_file(
  out: epath.Path, job: Job, resolved: Options | None = None, without: Collection[str] = ()
) -> None:
  """Writes `<command>.flags`, a flag file that repeats the run from any working directory.

  `resolved` is the job's preset with its overrides. Its options in `without` are left out.
  """
  if not hosts.is_first():
    return
  values = dataclasses.asdict(job) | {"out": out}
  if resolved:
    values |= {flag: value for flag, value in resolved.flags().items() if flag not in without}
  _make_paths_absolute(values)
  path = _flag_file(out, job.command())
  lines = [
    f"# To repeat this run: mvot {job.command()} --flagfile={path.name} --out=NEW_FOLDER",
    f"# format_version {_FLAG_FILE_VERSION}",
    *(f"# {library} {version}" for library, version in outputs.versions().items()),
    f"# devices {jax.device_count()} x {jax.devices()[0].device_kind}",
  ]
  for flag, value in values.items():
    if value is not None and flag not in _PER_PROCESS_FLAGS:
      lines.append(f"--{flag}={' '.join(str(value).splitlines())}")
  path.write_text("\n".join(lines) + "\n")


def read_flag_file(out: epath.Path, command: str) -> dict[str, str]:
  """Returns the flags that a command recorded in a folder, or none if it recorded none."""
  path = _flag_file(out, command)
  lines = files.read_text(path).splitlines() if path.exists() else []
  return dict(line[2:].partition("=")[::2] for line in lines if line.startswith("--"))


def _flag_file(out: epath.Path, command: str) -> epath.Path:
  return out / f"{command.replace(' ', '-')}.flags"


def _make_paths_absolute(values: dict[str, Any]) -> None:
  """Makes each local path among the flags' values absolute, in place."""
  for flag in _PATH_FLAGS:
    is_hosted_model = flag == "model" and values.get("base_url")
    if values.get(flag) and not is_hosted_model:
      values[flag] = _absolute_if_local(str(values[flag]))
  for flag in _CODE_FLAGS:
    source, _, name = (values.get(flag) or "").rpartition(":")
    if source.endswith(".py"):
      values[flag] = f"{_absolute_if_local(source)}:{name}"
  if values.get("hold_out"):
    values["hold_out"] = ",".join(map(_absolute_if_local, values["hold_out"].split(",")))
  if values.get("mix"):
    values["mix"] = ",".join(map(_absolute_mix_item, values["mix"].split(",")))


def _absolute_mix_item(item: str) -> str:
  """Returns an item of `--mix`, such as `a.py:Game=2`, with its path made absolute."""
  match = re.fullmatch(r"(.*?)((?::\w+)?(?:=[\d. ]+)?)", item.strip())
  return _absolute_if_local(match[1]) + match[2] if match and match[1] not in BUILT_IN else item


def _absolute_if_local(name: str) -> str:
  """Returns a local path as an absolute one, and a hub id or a shipped name as it is."""
  return str(files.absolute_path(to_path(name))) if to_path(name).exists() else name
