"""Replies kept on disk, so that no request is ever made twice."""

import base64
import collections
import dataclasses
import hashlib
import json
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from etils import epath

from mvot_jax.experiments.hosted.parsing import passages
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


FORMAT_VERSION = 2
DEFAULT_TEMPERATURE = "The server rejected --temperature, so the model sampled at its own default."


class RequestFailed(Exception):
  """A request got no reply, even after retries. That says nothing about the model's ability."""

  def __init__(self, cause: str, is_fatal: bool = False, is_refusal: bool = False):
    super().__init__(cause)
    self.is_fatal = is_fatal  # Every other request would fail too.
    self.is_refusal = is_refusal  # The server was reached, and objected to this request.


@dataclasses.dataclass(frozen=True)
class Reply:
  text: str  # As it came, with any reasoning that is marked in it.
  is_truncated: bool = False
  prompt_tokens: int | None = None
  drawing: bytes | None = None  # As PNG.
  reasoning: str = ""  # What the server gave apart from the text.
  is_refusal: bool = False  # By the model, or by the server's content filter.
  has_default_temperature: bool = False  # The server rejected ours.

  @property
  def fault(self) -> str | None:
    """Why it is no answer, whatever it says."""
    return "refused" if self.is_refusal else "cut_off" if self.is_truncated else None

  @property
  def finished(self) -> str:
    """The text to read an answer from. The parsers pass over its reasoning."""
    return "" if self.fault else self.text

  @property
  def said(self) -> str:
    """What may be shown to the model again."""
    return "\n".join(reversed(passages(self.finished)))


class ReplyCache:
  """Safe to call from several threads. A failure is never kept."""

  def __init__(self, folder: epath.Path, limit: TokenLimit):
    self._folder, self._limit = folder, limit
    self._locks = collections.defaultdict[str, threading.Lock](threading.Lock)
    self._guard = threading.Lock()

  def get(self, request: Mapping[str, Any], ask: Callable[[], Reply], sample: int = 0) -> Reply:
    """Asks if no reply is kept, or only one that a lower limit cut off.

    Each `sample` of a request has a reply of its own.
    """
    path = self._path(request, sample)
    with self._guard:
      lock = self._locks[path.name]
    with lock:  # A twin request waits for this one.
      if found := path if path.exists() else sample and self._shared(request):
        kept, max_tokens = _read(found, self._limit)
        if not kept.is_truncated or max_tokens >= self._limit.now:
          return kept
      reply = ask()
      self._folder.mkdir(parents=True, exist_ok=True)
      drawing = reply.drawing and base64.b64encode(reply.drawing).decode()
      record = dataclasses.asdict(reply) | {"drawing": drawing, "max_tokens": self._limit.now}
      files.write_json(path, {"format_version": FORMAT_VERSION, **record})
      return reply

  def forget(self, request: Mapping[str, Any], sample: int = 0) -> None:
    self._path(request, sample).unlink(missing_ok=True)

  def _shared(self, request: Mapping[str, Any]) -> epath.Path | None:
    """Version 1 kept one reply for all samples."""
    if not (path := self._path(request, 0)).exists():
      return None
    return path if files.read_versioned(path, FORMAT_VERSION)["format_version"] == 1 else None

  def _path(self, request: Mapping[str, Any], sample: int) -> epath.Path:
    request = {**request, "sample": sample} if sample else request
    return self._folder / f"{hashlib.sha256(json.dumps(request).encode()).hexdigest()[:32]}.json"


def _read(path: epath.Path, limit: TokenLimit) -> tuple[Reply, int]:
  """Also returns the limit that it was asked under."""
  record = files.read_versioned(path, FORMAT_VERSION)
  with files.located(path):
    fields = {f.name: record[f.name] for f in dataclasses.fields(Reply) if f.name in record}
    fields["text"] = record["text"]
    fields["drawing"] = record.get("drawing") and base64.b64decode(record["drawing"])
    return Reply(**fields), limit.of_reply(record)
