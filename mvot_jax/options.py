"""Settings that explain themselves: a dataclass field with help text becomes a command's flag."""

import dataclasses
import re
from typing import Any

_MOST = 10**9  # Fits the int32 and float32 in which devices count.
# These stay on the host, and for most a huge value is a way to say "no limit".
_HOST_COUNTS = ("tokens", "log_every", "save_every", "validation_rows", "test_count", "max_codes")
_MOST_BY_NAME = dict.fromkeys((*_HOST_COUNTS, "count", "retries"), 2**63 - 1) | {"seed": 2**128}


def option(
  default: Any, help: str, *, at_least: float | None = None, at_most: float | None = None
) -> Any:
  """A number has an upper limit even with no `at_most`."""
  metadata = {"help": help, "at_least": at_least, "at_most": at_most}
  return dataclasses.field(default=default, metadata=metadata)


def bounds(field: dataclasses.Field[Any]) -> tuple[float, float]:
  least, most = field.metadata.get("at_least"), field.metadata.get("at_most")
  most = _MOST_BY_NAME.get(field.name, _MOST) if most is None else most
  return -_MOST if least is None else least, most


def check_bounds(config: Any) -> None:
  for field in dataclasses.fields(config):
    value, (least, most) = getattr(config, field.name), bounds(field)
    if isinstance(value, int | float) and not least <= value <= most:  # NaN fails both.
      kept = {f"at least {least:,}": value >= least, f"at most {most:,}": value <= most}
      broken = " and ".join(limit for limit, is_kept in kept.items() if not is_kept)
      raise ValueError(f"{field.name} must be {broken}; got {value}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
  """A base for settings that combine by inheritance. Each `__post_init__` calls the next."""

  def __post_init__(self) -> None:
    check_bounds(self)


def check_numbers(name: str, text: str) -> None:
  if any(float(digits) > _MOST for digits in re.findall(r"\d+", text)):
    raise ValueError(f"each number in {name} must be at most {_MOST:,}; got {text!r:.60}")
