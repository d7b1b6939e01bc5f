"""A model's replies, and their cache on disk, so that no request is ever made twice."""

import base64
import collections
import dataclasses
import hashlib
import json
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from etils import epath

from mvot_jax.experiments.hosted.parsing import remove_reasoning
from mvot_jax.io import files, outputs

FORMAT_VERSION = 2
REPLIES = "replies"  # The cache's folder within a run's.
TEMPERATURE_WARNING = "The server rejected --temperature, so the model sampled at its own default."


class RequestFailed(Exception):
  """A request that got no reply, even after retries. It says nothing about the model's ability."""

  def __init__(self, cause: str, is_fatal: bool = False, is_refusal: bool = False):
    super().__init__(cause)
    self.is_fatal = is_fatal  # Every other request would fail too.
    self.is_refusal = is_refusal  # The server was reached, and objected to this request.


@dataclasses.dataclass(frozen=True)
class Reply:
  """What a model wrote or drew in one turn. The fields are the keys of its file in the cache."""

  text: str  # The raw text, with any reasoning that is marked in it.
  is_truncated: bool = False
  prompt_tokens: int | None = None
  drawing: bytes | None = None  # A PNG file.
  reasoning: str = ""  # Reasoning that the server gave apart from the text.
  is_refusal: bool = False  # The model or the server's content filter refused.
  has_default_temperature: bool = False  # The server rejected our temperature.

  @property
  def fault(self) -> str | None:
    """The reason why the reply cannot hold an answer, "refused" or "cut_off", or else None."""
    if self.is_refusal:
      return "refused"
    return "cut_off" if self.is_truncated else None

  @property
  def scored_text(self) -> str:
    """The text to parse an answer from, which is empty if the reply has a fault."""
    return "" if self.fault else self.text

  @property
  def visible_text(self) -> str:
    """The scored text without its reasoning, as a later turn shows it to the model."""
    return remove_reasoning(self.scored_text)


@dataclasses.dataclass(frozen=True)
class TokenLimit:
  """The `max_tokens` of this run, and of earlier runs in the same folder.

  A run may resume under a higher limit. Only the replies that were cut off are then asked again.
  """

  current: int
  previous: int
  # The first run's limit, which cache keys hash so that they stay valid when the limit is raised.
  first: int

  @classmethod
  def read(cls, out: epath.Path, command: str, current: int) -> "TokenLimit":
    """Returns the current limit, with the earlier ones that the folder has recorded."""
    path = out / f"{command}.settings.json"
    if not path.exists():
      return cls(current, current, current)
    record = files.read_versioned(path, outputs.FORMAT_VERSION)
    with files.record_errors_at(path):
      previous = int(record["settings"]["max_tokens"])
      return cls(current, previous, int(record["settings"].get("first_max_tokens", previous)))

  @property
  def advice(self) -> str:
    """The advice for a user whose replies were cut off."""
    return f"to ask only those again, raise --max_tokens from {self.current} and keep --out"

  def limit_of(self, record: Mapping[str, Any]) -> int:
    """Returns the limit that a cached reply was asked under. Version 1 did not store it."""
    return int(record.get("max_tokens", self.first))

  def claim_folder(
    self, out: epath.Path, command: str, settings: Mapping[str, Any], names: Iterable[str]
  ) -> None:
    """Claims the folder as `outputs.claim` does, but lets the limit differ from the last run's.

    The limit may be lowered only if no cached reply was asked under a higher limit, as happens when
    the server rejected the old limit.
    """
    can_resume = self.current >= self.previous or self.current >= self._highest_cached_limit(out)
    compared = {**settings, "max_tokens": self.previous if can_resume else self.current}
    outputs.check_free(out, command, compared, names)
    limits = {"max_tokens": self.current, "first_max_tokens": self.first}
    outputs.claim(out, command, {**settings, **limits}, ())

  def _highest_cached_limit(self, out: epath.Path) -> int:
    records = map(files.read_json, files.glob(out / REPLIES, "*.json"))
    with files.record_errors_at(out / REPLIES):
      return max(map(self.limit_of, records), default=self.previous)


class ReplyCache:
  """A folder with one file for each reply. It is thread-safe, and never stores a failure."""

  def __init__(self, folder: epath.Path, limit: TokenLimit):
    self._folder, self._limit = folder, limit
    self._locks = collections.defaultdict[str, threading.Lock](threading.Lock)
    self._locks_lock = threading.Lock()

  def get(self, request: Mapping[str, Any], ask: Callable[[], Reply], sample: int = 0) -> Reply:
    """Returns the cached reply, or calls `ask` if there is none or a lower limit cut it off.

    Each `sample` of a request has a reply of its own.
    """
    path = self._path(request, sample)
    with self._locks_lock:
      lock = self._locks[path.name]
    with lock:  # An identical request waits for this one, and then finds its reply.
      if found := self._find_file(request, sample):
        reply, max_tokens = self._read(found)
        if not reply.is_truncated or max_tokens >= self._limit.current:
          return reply
      reply = ask()
      self._folder.mkdir(parents=True, exist_ok=True)
      drawing = reply.drawing and base64.b64encode(reply.drawing).decode()
      record = dataclasses.asdict(reply) | {"drawing": drawing, "max_tokens": self._limit.current}
      files.write_json(path, {"format_version": FORMAT_VERSION, **record})
      return reply

  def forget(self, request: Mapping[str, Any], sample: int = 0) -> None:
    """Deletes the cached reply to a request, if there is one."""
    self._path(request, sample).unlink(missing_ok=True)

  def _path(self, request: Mapping[str, Any], sample: int) -> epath.Path:
    request = {**request, "sample": sample} if sample else request
    return self._folder / f"{hashlib.sha256(json.dumps(request).encode()).hexdigest()[:32]}.json"

  def _find_file(self, request: Mapping[str, Any], sample: int) -> epath.Path | None:
    """Returns the file that holds a reply, if any. Version 1 kept one file for all samples."""
    own, shared = self._path(request, sample), self._path(request, 0)
    if own.exists():
      return own
    if shared.exists() and files.read_versioned(shared, FORMAT_VERSION)["format_version"] == 1:
      return shared
    return None

  def _read(self, path: epath.Path) -> tuple[Reply, int]:
    """Returns a cached reply, and the token limit that it was asked under."""
    record = files.read_versioned(path, FORMAT_VERSION)
    with files.record_errors_at(path):
      fields = {f.name: record[f.name] for f in dataclasses.fields(Reply) if f.name in record}
      fields["text"] = record["text"]  # If it is missing, the error names it.
      fields["drawing"] = record.get("drawing") and base64.b64decode(record["drawing"])
      return Reply(**fields), self._limit.limit_of(record)
