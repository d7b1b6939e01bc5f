"""Settings that explain themselves: a dataclass field with help text becomes a command's flag."""

import dataclasses
import re
from typing import Any, Self

_DEFAULT_LIMIT = 10**9  # It fits the int32 and float32 in which devices count.
# These stay on the host, and for most a huge value is a way to say "no limit".
_HOST_COUNTS = ("tokens", "log_every", "save_every", "validation_rows", "test_count", "max_codes")
_LIMITS = dict.fromkeys((*_HOST_COUNTS, "count", "retries"), 2**63 - 1) | {"seed": 2**128}


def option(
  default: Any, help: str, *, at_least: float | None = None, at_most: float | None = None
) -> Any:
  """Returns a field with help text and limits. A number has a limit even with no `at_most`."""
  metadata = {"help": help, "at_least": at_least, "at_most": at_most}
  return dataclasses.field(default=default, metadata=metadata)


def bounds(field: dataclasses.Field[Any]) -> tuple[float, float]:
  """Returns the least and the greatest value that a numeric field may have."""
  least, most = field.metadata.get("at_least"), field.metadata.get("at_most")
  most = _LIMITS.get(field.name, _DEFAULT_LIMIT) if most is None else most
  return -_DEFAULT_LIMIT if least is None else least, most


def check_bounds(config: Any) -> None:
  """Raises if any number in a dataclass is outside its field's limits."""
  for field in dataclasses.fields(config):
    value = getattr(config, field.name)
    least, most = bounds(field)
    if isinstance(value, int | float) and not least <= value <= most:  # NaN fails both.
      limits = {f"at least {least:,}": value >= least, f"at most {most:,}": value <= most}
      broken = " and ".join(limit for limit, holds in limits.items() if not holds)
      raise ValueError(f"{field.name} must be {broken}; got {value}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
  """A base for settings. A field is an `option`, or a section that holds further `Options`."""

  def __post_init__(self) -> None:
    check_bounds(self)

  def flags(self) -> dict[str, Any]:
    """Returns the value of each option by its flag's name, through all sections."""
    values: dict[str, Any] = {}
    for name, value in vars(self).items():
      values |= value.flags() if isinstance(value, Options) else {name: value}
    return values

  def with_flags(self, **values: Any) -> Self:
    """Returns the settings with some options replaced, in whichever section they are."""
    changes = {}
    for name, own in vars(self).items():
      if not isinstance(own, Options):
        continue
      if names := [flag for flag in own.flags() if flag in values]:
        changes[name] = own.with_flags(**{flag: values.pop(flag) for flag in names})
    return dataclasses.replace(self, **changes, **values)


def section(kind: type[Options]) -> Any:
  """Returns a field that holds a section of settings."""
  return dataclasses.field(default_factory=kind)


def flag_fields(kind: Any) -> list[dataclasses.Field[Any]]:
  """Returns the field of each option of a class of settings, through all sections."""
  fields = []
  for field in dataclasses.fields(kind):
    fields += flag_fields(field.type) if dataclasses.is_dataclass(field.type) else [field]
  return fields


def flag_names(*kinds: Any) -> list[str]:
  """Returns the names of the options of some classes of settings."""
  return [field.name for kind in kinds for field in flag_fields(kind)]


def check_numbers(name: str, text: str) -> None:
  """Raises if any number within the text of the flag `name` is too large."""
  if any(float(digits) > _DEFAULT_LIMIT for digits in re.findall(r"\d+", text)):
    raise ValueError(f"each number in {name} must be at most {_DEFAULT_LIMIT:,}; got {text!r:.60}")
