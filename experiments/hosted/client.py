"""Requests to an OpenAI-compatible endpoint. No reply is ever paid for twice."""

import base64
import dataclasses
import os
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any

import openai
from etils import epath

from mvot_jax.episode import Frame
from mvot_jax.experiments.hosted import completions
from mvot_jax.experiments.hosted.dialect import Dialect
from mvot_jax.experiments.hosted.replies import Reply, ReplyCache, RequestFailed
from mvot_jax.experiments.hosted.token_limit import TokenLimit
from mvot_jax.io import image_files
from mvot_jax.options import Options, option

KEY_VARIABLE = "OPENAI_API_KEY"  # Never a flag: those end up in shell histories and flag files.
_OPENAI = "https://api.openai.com/v1"
_OBJECTIONS = (400, 415, 422, 500)
_LIMIT_REACHED = "output limit was reached"  # OpenAI's error for a cut-off with no text yet.
_LONGEST_CAUSE = 300

Message = Mapping[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClientConfig(Options):
  base_url: str = option(_OPENAI, f"The endpoint. Its key is read from {KEY_VARIABLE}.")
  temperature: float = option(0.0, "Of the hosted model.", at_least=0)
  max_tokens: int = option(800, "The most tokens in one reply, reasoning included.", at_least=1)
  timeout: float = option(120.0, "Seconds to wait for one reply.", at_least=0.001)
  retries: int = option(
    4, "Further tries after a rate limit, time-out or server error.", at_least=0
  )
  concurrency: int = option(4, "Requests under way at once.", at_least=1)

  def __post_init__(self) -> None:
    super().__post_init__()
    url = urllib.parse.urlsplit(self.base_url)
    if "@" in url.netloc or url.query:
      raise ValueError(f"base_url is recorded, so it may hold no key or query; use {KEY_VARIABLE}")
    if not re.fullmatch(r"https?://([\w.-]+|\[[\w:]+\])(:\d{1,5})?(/\S*)?", self.base_url):
      raise ValueError("base_url must be like http://localhost:8000/v1")


def user_message(*parts: str | Frame) -> Message:
  def encoded(part: str | Frame) -> dict[str, Any]:
    if isinstance(part, str):
      return {"type": "text", "text": part}
    data = base64.b64encode(image_files.png_bytes(part)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

  return {"role": "user", "content": [encoded(part) for part in parts]}


class Client:
  """Safe to call from several threads."""

  def __init__(
    self, model: str, config: ClientConfig, cache: epath.Path, limit: TokenLimit | None = None
  ):
    self._limit = limit or TokenLimit(config.max_tokens, config.max_tokens, config.max_tokens)
    self.model, self._config, self._cache = model, config, ReplyCache(cache, self._limit)
    self._dialects = {"/chat/completions": Dialect(), "/completions": Dialect()}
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

  def reply(self, messages: Sequence[Message], sample: int = 0) -> Reply:
    """Raises `RequestFailed` if there is none, or an empty one with no cause."""
    return self._cached({"messages": messages}, None, sample, needs_text=True)

  def chat(
    self, messages: Sequence[Message], max_tokens: int | None = None, sample: int = 0
  ) -> Reply:
    """Here a model may say nothing, if the server reports that it finished."""
    return self._cached({"messages": messages}, max_tokens, sample, needs_text=False)

  def complete(self, prompt: str, sample: int = 0) -> Reply:
    """Continues a text, with no chat template."""
    return self._cached({"prompt": prompt}, None, sample, needs_text=False)

  def forget(self, messages: Sequence[Message], sample: int = 0) -> None:
    """Drops a kept reply that turned out not to answer these messages."""
    self._cache.forget(self._request({"messages": messages}), sample)

  def close(self) -> None:
    """Makes every later request, and retry, fail at once."""
    self._openai.close()

  def _cached(
    self, asked: Mapping[str, Any], max_tokens: int | None, sample: int, needs_text: bool
  ) -> Reply:
    def ask() -> Reply:
      return self._ask({"model": self.model, **asked}, max_tokens or self._limit.now, needs_text)

    return self._cache.get(self._request(asked, max_tokens), ask, sample)

  def _request(self, asked: Mapping[str, Any], max_tokens: int | None = None) -> dict[str, Any]:
    """What names a reply, whatever the server's dialect."""
    request = {"model": self.model, **asked, "temperature": self._config.temperature}
    return request | {"max_tokens": max_tokens or self._limit.first}

  def _ask(self, asked: Mapping[str, Any], max_tokens: int, needs_text: bool) -> Reply:
    path = "/chat/completions" if "messages" in asked else "/completions"
    try:
      reply = completions.read(self._post(path, asked, max_tokens), max_tokens, needs_text)
    except RequestFailed as error:
      raise RequestFailed(self._cause(str(error))) from None
    except openai.APITimeoutError:
      raise RequestFailed(f"no reply within {self._config.timeout:g} s") from None
    except openai.APIConnectionError:
      raise RequestFailed(f"cannot reach {self._config.base_url}", is_fatal=True) from None
    except openai.APIStatusError as error:
      if error.code == "content_filter":  # Azure's, on the prompt.
        reply = Reply(error.message, is_refusal=True)
      elif error.status_code == 400 and _LIMIT_REACHED in error.message:
        reply = Reply("", is_truncated=True)
      else:
        raise self._failure(error) from None
    except (openai.APIError, ValueError, AttributeError, TypeError, LookupError, RecursionError):
      raise RequestFailed("the server's reply is not a chat completion") from None
    return dataclasses.replace(
      reply,
      text=self._storable(reply.text),
      reasoning=self._storable(reply.reasoning),
      has_default_temperature=not self._dialects[path].takes_temperature,
    )

  def _post(self, path: str, asked: Mapping[str, Any], max_tokens: int) -> Any:
    """Returns plain JSON: the library's types do not hold what other servers send."""
    dialect = self._dialects[path]
    while True:
      body = dialect.body(asked, self._config.temperature, max_tokens)
      try:
        completion = self._openai.post(path, body=body, cast_to=object)
      except openai.APIStatusError as error:
        complaint = f"{error.message} {error.body}"
        is_objection = error.status_code in _OBJECTIONS and _LIMIT_REACHED not in complaint
        if not (is_objection and (other := dialect.after(complaint, body))):
          raise
        dialect = other
      else:
        if dialect != Dialect():  # Only now is it known to be what the server wanted.
          self._dialects[path] = dialect
        return completion

  def _failure(self, error: openai.APIStatusError) -> RequestFailed:
    cause = self._cause(error.message)
    if error.status_code in (401, 403):
      return RequestFailed(f"the server refused the key in {KEY_VARIABLE}: {cause}", is_fatal=True)
    is_refusal = error.status_code in _OBJECTIONS
    return RequestFailed(cause, is_fatal=error.status_code == 404, is_refusal=is_refusal)

  def _cause(self, text: str) -> str:
    return " ".join(self._storable(text).split())[:_LONGEST_CAUSE]

  def _storable(self, text: str) -> str:
    """Some servers quote the key back. One too short to be a secret would garble the text."""
    text = text.replace(self._key, "[key]") if len(self._key) >= 8 else text
    return text.encode(errors="replace").decode()
