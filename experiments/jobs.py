"""A command's settings as one dataclass, which flags and Python callers fill in alike."""

import dataclasses
import inspect
import numbers
import os
import re
import typing
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

from etils import epath

from mvot_jax.environments.game import Game
from mvot_jax.io import plugins
from mvot_jax.io.files import Location
from mvot_jax.options import Options, check_bounds, check_numbers, flag_fields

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
