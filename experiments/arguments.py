"""absl flags from dataclasses. Each command has its own, so none is defined on import."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from absl import flags

_Config = TypeVar("_Config")
_DEFINERS: dict[type, Callable[..., Any]] = {
  bool: flags.DEFINE_bool,
  int: flags.DEFINE_integer,
  float: flags.DEFINE_float,
  str: flags.DEFINE_string,
}
REQUIRED = "(required)"


class Arguments:
  """A command line, parsed against the fields of some dataclasses."""

  def __init__(self, command: str, argv: Sequence[str], *configs: type):
    self._values = flags.FlagValues()
    fields = [field for config in configs for field in dataclasses.fields(config)]
    for field in fields:
      define = _DEFINERS[type(field.default)]
      define(field.name, field.default, field.metadata["help"], flag_values=self._values)
    if {"-h", "--help"} & set(argv):
      print(f"usage: mvot {command} [--flag=value ...] [--flagfile=FILE]\n")
      for field in fields:
        print(f"  {f'--{field.name}={field.default}':28} {field.metadata['help']}")
      sys.exit(0)
    if stray := self._values([command, *argv])[1:]:
      raise ValueError(f"unexpected argument {stray[0]!r}; write --flag=value, and quote spaces")
    for field in fields:
      if field.default == REQUIRED and self._values[field.name].value in (REQUIRED, ""):
        raise ValueError(f"{command} needs --{field.name}")

  def has(self, name: str) -> bool:
    return bool(self._values[name].present)

  def over(self, defaults: _Config) -> _Config:
    """Returns `defaults` with the fields that the command line names replaced."""
    given = (self._values[field.name] for field in dataclasses.fields(defaults))  # type: ignore[arg-type]
    return dataclasses.replace(
      defaults, **{flag.name: flag.value for flag in given if flag.present}
    )  # type: ignore[type-var]


def read_sizes(text: str) -> list[int]:
  parts = text.replace(",", " ").split()
  if not all(part.isdecimal() for part in parts):
    raise ValueError(f"sizes must be whole numbers such as 3,4; got {text!r}")
  return sorted({int(part) for part in parts})
