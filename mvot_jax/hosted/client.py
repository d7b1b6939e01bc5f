"""Chat requests, with every reply kept on disk so that none is ever paid for twice."""

import base64
import dataclasses
import hashlib
import json
import os
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any

import openai
from etils import epath

from mvot_jax.environments import files
from mvot_jax.environments.protocol import Frame
from mvot_jax.options import check_bounds, option

FORMAT_VERSION = 1
KEY_VARIABLE = "OPENAI_API_KEY"  # Never a flag: those end up in shell histories and flag files.
_OPENAI = "https://api.openai.com/v1"
_LONGEST_CAUSE = 300

Message = Mapping[str, Any]


class RequestFailed(Exception):
  """A request got no reply, even after retries. That says nothing about the model's ability."""

  def __init__(self, cause: str, is_fatal: bool = False):
    super().__init__(cause)
    self.is_fatal = is_fatal  # Every other request would fail too.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClientConfig:
  base_url: str = option(_OPENAI, f"The endpoint. Its key is read from {KEY_VARIABLE}.")
  temperature: float = option(0.0, "Of the hosted model.", at_least=0)
  max_tokens: int = option(800, "The most tokens in one reply.", at_least=1)
  timeout: float = option(120.0, "Seconds to wait for one reply.", at_least=0.001)
  retries: int = option(
    4, "Further tries after a rate limit, time-out or server error.", at_least=0
  )
  concurrency: int = option(4, "Requests under way at once.", at_least=1)

  def __post_init__(self) -> None:
    check_bounds(self)
    url = urllib.parse.urlsplit(self.base_url)
    if "@" in url.netloc or url.query:
      raise ValueError(f"base_url is recorded, so it may hold no key or query; use {KEY_VARIABLE}")
    if not re.fullmatch(r"https?://([\w.-]+|\[[\w:]+\])(:\d{1,5})?(/\S*)?", self.base_url):
      raise ValueError("base_url must be like http://localhost:8000/v1")


def user_message(*parts: str | Frame) -> Message:
  def encoded(part: str | Frame) -> dict[str, Any]:
    if isinstance(part, str):
      return {"type": "text", "text": part}
    data = base64.b64encode(files.png_bytes(part)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

  return {"role": "user", "content": [encoded(part) for part in parts]}


class Client:
  """Safe to call from several threads."""

  def __init__(self, model: str, config: ClientConfig, cache: epath.Path):
    self._model, self._config, self._cache = model, config, cache
    self._key = os.environ.get(KEY_VARIABLE, "").strip()
    if not self._key and config.base_url == _OPENAI:
      raise ValueError(f"set {KEY_VARIABLE}, or give the --base_url of a server that needs no key")
    if not (self._key.isascii() and self._key.isprintable()):
      raise ValueError(f"{KEY_VARIABLE} holds characters that no key has")
    self._openai = openai.OpenAI(
      api_key=self._key or "none",
      base_url=config.base_url,
      timeout=config.timeout,
      max_retries=config.retries,
    )

  def reply(self, messages: Sequence[Message]) -> str:
    """Returns the model's text, or raises `RequestFailed`. A failure is never cached."""
    config = self._config
    request = {"model": self._model, "messages": messages, "temperature": config.temperature}
    request["max_tokens"] = config.max_tokens
    path = self._cache / f"{hashlib.sha256(json.dumps(request).encode()).hexdigest()[:32]}.json"
    if path.exists():
      return files.read_versioned(path, FORMAT_VERSION)["text"]
    text = self._ask(request)
    self._cache.mkdir(parents=True, exist_ok=True)
    files.write_json(path, {"format_version": FORMAT_VERSION, "text": text})
    return text

  def close(self) -> None:
    """Makes every later request, and retry, fail at once."""
    self._openai.close()

  def _ask(self, request: Mapping[str, Any]) -> str:
    try:
      completion = self._openai.chat.completions.create(**request)
      text = completion.choices[0].message.content if completion.choices else None
    except openai.APITimeoutError:
      raise RequestFailed(f"no reply within {self._config.timeout:g} s") from None
    except openai.APIConnectionError:
      raise RequestFailed(f"cannot reach {self._config.base_url}", is_fatal=True) from None
    except openai.APIStatusError as error:
      cause = " ".join(self._without_key(error.message).split())[:_LONGEST_CAUSE]
      raise RequestFailed(cause, is_fatal=error.status_code in (401, 403, 404)) from None
    except (openai.APIError, ValueError, AttributeError, TypeError):
      raise RequestFailed("the server's reply is not a chat completion") from None
    if not isinstance(text, str) or not text.strip():
      raise RequestFailed("the reply was empty")
    return self._without_key(text)

  def _without_key(self, text: str) -> str:
    """Some servers quote the key back. One too short to be a secret would garble the text."""
    return text.replace(self._key, "[key]") if len(self._key) >= 8 else text
