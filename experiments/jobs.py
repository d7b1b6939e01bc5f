"""A command's settings as one dataclass, which flags and Python callers fill in alike."""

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

_Config = TypeVar("_Config", bound=Options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
  """Put it first among the bases. It keeps paths and lists as their flags' text."""

  MAIN_FLAGS: ClassVar[Sequence[str]] = ()  # If any, `--help` only names the others.
  ARGUMENTS: ClassVar[str] = ""  # The field, if any, that is a list of paths and has no flag.

  def __post_init__(self) -> None:
    for field in dataclasses.fields(self):
      value = getattr(self, field.name)
      if field.name == self.ARGUMENTS:
        paths = [value] if isinstance(value, str | os.PathLike) else value
        object.__setattr__(self, field.name, tuple(map(os.fspath, paths)))
        continue
      if isinstance(value, os.PathLike):
        object.__setattr__(self, field.name, os.fspath(value))
      elif isinstance(value, list | tuple | range):
        object.__setattr__(self, field.name, _joined(value))
      elif inspect.isclass(value) or inspect.isfunction(value):  # A user's own.
        object.__setattr__(self, field.name, f"{value.__module__}:{value.__name__}")
      elif isinstance(value, Game):
        object.__setattr__(self, field.name, plugins.name_of_instance(value))
      _check_type(field, getattr(self, field.name))
      if field.default == REQUIRED and value in (REQUIRED, ""):
        raise ValueError(f"{self.command()} needs --{field.name}")
    check_bounds(self)
    getattr(super(), "__post_init__", lambda: None)()

  @classmethod
  def command(cls) -> str:
    return " ".join(re.findall("[A-Z][a-z]*", cls.__name__)[:-1]).lower()

  def has(self, name: str) -> bool:
    """Whether one of its `overrides` is set."""
    return getattr(self, name) is not None

  def over(self, preset: _Config) -> _Config:
    """Returns `preset`, with those of its fields replaced that this job sets."""
    given = {name: getattr(self, name) for name in preset.flags() if self.has(name)}
    return preset.with_flags(**given)


def _joined(values: Sequence[object]) -> str:
  texts = list(map(str, values))
  are_sentences = all(text.endswith((" ", "?", "!", ".")) and " " in text for text in texts)
  return (" " if are_sentences else ",").join(texts)


def _check_type(field: dataclasses.Field[Any], value: object) -> None:
  kind = kind_of(field)
  wanted = {int: numbers.Integral, float: numbers.Real}.get(kind, kind)
  is_one_of_a_list = field.type == Listed and isinstance(value, int)
  if not (isinstance(value, wanted) or value is field.default or is_one_of_a_list):
    raise ValueError(f"{field.name} must be of type {kind.__name__}; got {value!r}")


def kind_of(field: dataclasses.Field[Any]) -> Any:
  """bool, int, float or str: its type as a flag."""
  return next(iter(typing.get_args(field.type)), field.type)


def overrides(config: type) -> Any:
  """A base class with the fields of `config`, each None unless it is to replace a preset's."""
  fields = [
    (
      field.name,
      field.type | None,  # type: ignore[operator]
      dataclasses.field(default=None, metadata={**field.metadata, "usual": field.default}),
    )
    for field in flag_fields(config)
  ]
  return dataclasses.make_dataclass(
    f"{config.__name__}Overrides", fields, frozen=True, kw_only=True
  )


def to_path(location: Location) -> epath.Path:
  return epath.Path(location).expanduser()


def read_list(text: Listed) -> list[str]:
  return str(text).replace(",", " ").split()


def read_numbers(text: Listed, name: str = "sizes") -> list[int]:
  if not all(part.isdecimal() for part in read_list(text)):
    raise ValueError(f"{name} must be whole numbers such as 3,4; got {text!r}")
  check_numbers(name, str(text))
  return sorted(set(map(int, read_list(text))))


_Job = TypeVar("_Job", bound=Job)
_EARLIER_RUN = re.compile(r"# To repeat this run: mvot (run|train) .*\n# format_version 1\b")
_TRACEBACK = "traceback", False, "On an error, also print the calls that led to it."


class _Number(flags.ArgumentParser):
  """Names the limits, where absl would only say that `1e999` is no integer."""

  def __init__(self, field: dataclasses.Field[Any]):
    self._field, self._is_whole = field, kind_of(field) is int

  def parse(self, argument: Any) -> Any:
    try:
      return (flags.IntegerParser() if self._is_whole else flags.FloatParser()).parse(argument)
    except ValueError:
      least, most = bounds(self._field)
      kind = "a whole number, in digits," if self._is_whole else "a number"
      start = "up" if self._field.metadata.get("at_least") is None else f"from {least}"
      raise ValueError(f"must be {kind} {start} to {most:,}") from None


def parse(kind: type[_Job], argv: Sequence[str]) -> _Job:
  if {"-h", "--help", "--helpfull"} & set(argv):
    print(_help(kind, is_full="--helpfull" in argv))
    sys.exit(0)
  values, fields = _common_flags(), _flagged(kind)
  for field in fields:
    if kind_of(field) in (int, float):
      flags.DEFINE(_Number(field), field.name, None, field.metadata["help"], values)
    else:
      define: Any = flags.DEFINE_bool if kind_of(field) is bool else flags.DEFINE_string
      define(field.name, field.default, field.metadata["help"], flag_values=values)
  stray = values([kind.command(), *expand_flag_files(argv)])[1:]
  if stray and not kind.ARGUMENTS:
    raise ValueError(f"unexpected argument {stray[0]!r}; write --flag=value, and quote spaces")
  given = {f.name: values[f.name].value for f in fields if values[f.name].present}
  return kind(**given, **({kind.ARGUMENTS: stray} if stray else {}))


def _flagged(kind: type[Job]) -> list[dataclasses.Field[Any]]:
  return [field for field in dataclasses.fields(kind) if field.name != kind.ARGUMENTS]


def wants_traceback(argv: Sequence[str]) -> bool:
  (values := _common_flags())(["mvot", *argv], known_only=True)
  return values.traceback


def _common_flags() -> flags.FlagValues:
  """Those of the console script, which are no part of a job or of its record."""
  flags.DEFINE_bool(*_TRACEBACK, flag_values=(values := flags.FlagValues()))
  return values


def expand_flag_files(argv: Sequence[str], within: Sequence[str] = ()) -> Iterator[str]:
  """Reads flag files here, since absl takes a byte-order mark or a shell's quotes for text."""
  arguments = iter(argv)
  for argument in arguments:
    if not (match := re.fullmatch(r"--?flagfile(?:=(.*))?", argument)):
      yield argument
      continue
    name = match[1] or next(arguments, "")
    if not name:
      raise ValueError("--flagfile needs a file")
    if name not in within:  # As in absl, a file that includes itself is read once.
      lines = files.read_text(to_path(name)).splitlines()
      given = list(filter(None, map(_as_argument, lines)))
      yield from expand_flag_files([*_earlier_defaults(lines, given), *given], [*within, name])


def _earlier_defaults(lines: Sequence[str], given: Sequence[str]) -> list[str]:
  """Returns the flags that a run recorded before version 0.3 needs in order to be repeated."""
  if not _EARLIER_RUN.match("\n".join(lines[:2])) or "--objective=grpo" in given:
    return []
  has_base = any(flag.startswith("--model=") and flag != "--model=" for flag in given)
  return ["--raw_distances=True"] if has_base else ["--raw_distances=True", "--window=0"]


def _as_argument(line: str) -> str:
  """Also takes a line that was copied from a shell script."""
  line = line.strip().removesuffix(" \\").strip()
  if line.startswith(("#", "//")):
    return ""
  return re.sub(r"""^(--\w+)(?:=| +)(["']?)(.*)\2$""", r"\1=\3", line)


def _help(kind: type[Job], is_full: bool) -> str:
  fields = {field.name: field for field in _flagged(kind)}
  names = sorted(fields, key=lambda name: fields[name].default != REQUIRED)
  others = [name for name in names if name not in (kind.MAIN_FLAGS or names)]
  command = (
    f"{kind.command()} {kind.ARGUMENTS[:-1].upper()}..." if kind.ARGUMENTS else kind.command()
  )
  lines = [f"usage: mvot {command} [--flag=value ...] [--flagfile=FILE] [--traceback]", ""]
  for name in [*(kind.MAIN_FLAGS or names), *(others if is_full else [])]:
    default = fields[name].metadata.get("usual", fields[name].default)
    default = "" if default is None else default
    lines.append(f"  {f'--{name}={default}':22} {fields[name].metadata['help']}")
  if any("usual" in field.metadata for field in fields.values()):
    lines.append("  A task or preset may have other defaults than these.")
  if others and not is_full:
    listed = " ".join(f"--{name}" for name in others)
    lines += [
      "",
      "--helpfull explains these too:",
      textwrap.indent(textwrap.fill(listed, 120), "  "),
    ]
  return "\n".join(lines)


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


def write_flag_file(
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


def read_flag_file(out: epath.Path, command: str) -> dict[str, str]:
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
