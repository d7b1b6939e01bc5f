"""absl flags from a job's fields. Each command has its own, so none is defined on import."""

import dataclasses
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from absl import flags

from mvot_jax.experiments.jobs import REQUIRED, Job, kind_of, to_path
from mvot_jax.io import files
from mvot_jax.options import bounds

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
  stray = values([kind.command(), *expanded(argv)])[1:]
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


def expanded(argv: Sequence[str], within: Sequence[str] = ()) -> Iterator[str]:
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
      yield from expanded([*_earlier_defaults(lines, given), *given], [*within, name])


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
