"""Reasoning models reject `max_tokens` or a temperature, and servers say so in many words."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

_LIMIT = re.compile(r"max[_ -]?(?:completion[_ ]?)?tokens", re.IGNORECASE)
_BAD_VALUE = re.compile(
  r"too (?:large|big|high|small|low|many)|at (?:most|least)|exceed|maximum|minimum|range|between"
  r"|(?:less|greater|more) than|[<>]=",
  re.IGNORECASE,
)
_BAD_NAME = re.compile(
  r"unsupported|(?:not|n't) (?:support|permitted|allowed)|unknown|unrecogni[sz]ed|deprecated",
  re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class Dialect:
  limit_name: str = "max_tokens"
  takes_temperature: bool = True

  def body(self, asked: Mapping[str, Any], temperature: float, max_tokens: int) -> dict[str, Any]:
    sampling = {"temperature": temperature} if self.takes_temperature else {}
    return {**asked, **sampling, self.limit_name: max_tokens}

  def after(self, complaint: str, body: Mapping[str, Any]) -> "Dialect | None":
    """The dialect to try next; None if the server objects to something else.

    A value out of range is the user's to mend. Under another name a limit might just be ignored.
    """
    is_bad_value = _BAD_VALUE.search(complaint) and not _BAD_NAME.search(complaint)
    can_rename = "max_tokens" in body and "messages" in body  # /completions has no other name.
    if can_rename and _LIMIT.search(complaint) and not is_bad_value:
      return dataclasses.replace(self, limit_name="max_completion_tokens")
    if "temperature" in complaint.lower() and self.takes_temperature:
      return None if is_bad_value and body["temperature"] else Dialect(self.limit_name, False)
    return None
