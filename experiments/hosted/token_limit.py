"""A run may go on under a higher `max_tokens`. Only replies that were cut off are then stale."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from mvot_jax.io import files, outputs

REPLIES = "replies"


@dataclasses.dataclass(frozen=True)
class TokenLimit:
  now: int
  last: int  # Of the folder's latest run.
  first: int  # Of its first. The names of its replies hash this one, so that they stay the same.

  @classmethod
  def of(cls, out: epath.Path, command: str, now: int) -> "TokenLimit":
    if not (path := out / f"{command}.settings.json").exists():
      return cls(now, now, now)
    record = files.read_versioned(path, outputs.FORMAT_VERSION)
    with files.located(path):
      last = int(record["settings"]["max_tokens"])
      return cls(now, last, int(record["settings"].get("first_max_tokens", last)))

  @property
  def advice(self) -> str:
    return f"to ask only those again, raise --max_tokens from {self.now} and keep --out"

  def of_reply(self, record: Mapping[str, Any]) -> int:
    """The limit that a kept reply was asked under. Version 1 does not hold it."""
    return int(record.get("max_tokens", self.first))

  def claim(
    self, out: epath.Path, command: str, settings: Mapping[str, Any], names: Iterable[str]
  ) -> None:
    """As `outputs.claim`. Another limit makes it another run only if a reply had a higher one."""
    fits = self.now >= self.last or self.now >= self._highest_used(out)
    same = {**settings, "max_tokens": self.last if fits else self.now}
    outputs.check_free(out, command, same, names)
    limits = {"max_tokens": self.now, "first_max_tokens": self.first}
    outputs.claim(out, command, {**settings, **limits}, ())

  def _highest_used(self, out: epath.Path) -> int:
    """Below `last` if the server rejected that as too high."""
    kept = map(files.read_json, files.glob(out / REPLIES, "*.json"))
    with files.located(out / REPLIES):
      return max(map(self.of_reply, kept), default=self.last)
