"""Settings that explain themselves: a dataclass field with help text becomes a command's flag."""

import dataclasses
from typing import Any


def option(default: Any, help: str, *, at_least: float | None = None) -> Any:
  return dataclasses.field(default=default, metadata={"help": help, "at_least": at_least})


def check_bounds(config: Any) -> None:
  for field in dataclasses.fields(config):
    value, least = getattr(config, field.name), field.metadata.get("at_least")
    if least is not None and value is not None and not least <= value < float("inf"):
      raise ValueError(f"{field.name} must be at least {least}; got {value}")
