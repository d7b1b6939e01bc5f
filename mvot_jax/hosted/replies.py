"""Replies kept on disk, so that no request is ever made twice."""

import base64
import collections
import dataclasses
import hashlib
import json
import threading
from collections.abc import Callable, Mapping
from typing import Any

from etils import epath

from mvot_jax.environments import files

FORMAT_VERSION = 1


class RequestFailed(Exception):
  """A request got no reply, even after retries. That says nothing about the model's ability."""

  def __init__(self, cause: str, is_fatal: bool = False, is_refusal: bool = False):
    super().__init__(cause)
    self.is_fatal = is_fatal  # Every other request would fail too.
    self.is_refusal = is_refusal  # The server was reached, and objected to this request.


@dataclasses.dataclass(frozen=True)
class Reply:
  text: str
  is_truncated: bool = False
  prompt_tokens: int | None = None
  drawing: bytes | None = None  # As PNG.


class ReplyCache:
  """Safe to call from several threads. A failure is never kept."""

  def __init__(self, folder: epath.Path):
    self._folder = folder
    self._locks = collections.defaultdict[str, threading.Lock](threading.Lock)
    self._guard = threading.Lock()

  def get(self, request: Mapping[str, Any], ask: Callable[[], Reply]) -> Reply:
    path = self._path(request)
    with self._guard:
      lock = self._locks[path.name]
    with lock:  # A twin request waits for this one.
      if path.exists():
        return _read(path)
      reply = ask()
      self._folder.mkdir(parents=True, exist_ok=True)
      drawing = reply.drawing and base64.b64encode(reply.drawing).decode()
      record = dataclasses.asdict(reply) | {"drawing": drawing}
      files.write_json(path, {"format_version": FORMAT_VERSION, **record})
      return reply

  def forget(self, request: Mapping[str, Any]) -> None:
    self._path(request).unlink(missing_ok=True)

  def _path(self, request: Mapping[str, Any]) -> epath.Path:
    return self._folder / f"{hashlib.sha256(json.dumps(request).encode()).hexdigest()[:32]}.json"


def _read(path: epath.Path) -> Reply:
  record = files.read_versioned(path, FORMAT_VERSION)
  with files.located(path):
    drawing = record.get("drawing") and base64.b64decode(record["drawing"])
    is_truncated = record.get("is_truncated", False)
    return Reply(record["text"], is_truncated, record.get("prompt_tokens"), drawing)
