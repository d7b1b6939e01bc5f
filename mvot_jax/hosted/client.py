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

from mvot_jax.environments import files
from mvot_jax.environments.protocol import Frame
from mvot_jax.hosted.replies import Reply, ReplyCache, RequestFailed
from mvot_jax.options import check_bounds, option

KEY_VARIABLE = "OPENAI_API_KEY"  # Never a flag: those end up in shell histories and flag files.
_OPENAI = "https://api.openai.com/v1"
_BROKEN_OFF = ("abort", "error", "content_filter")
_LONGEST_CAUSE = 300

Message = Mapping[str, Any]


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
    self.model, self._config, self._cache = model, config, ReplyCache(cache)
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
    """Returns the model's text, or raises `RequestFailed`, as it does for an empty one."""
    return self._cached({"messages": messages}, None, needs_text=True).text

  def chat(self, messages: Sequence[Message], max_tokens: int | None = None) -> Reply:
    """Here a model may say nothing, if the server reports that it finished."""
    return self._cached({"messages": messages}, max_tokens, needs_text=False)

  def complete(self, prompt: str) -> Reply:
    """Continues a text, with no chat template."""
    return self._cached({"prompt": prompt}, None, needs_text=False)

  def forget(self, messages: Sequence[Message]) -> None:
    """Drops a kept reply that turned out not to answer these messages."""
    self._cache.forget(self._request({"messages": messages}))

  def close(self) -> None:
    """Makes every later request, and retry, fail at once."""
    self._openai.close()

  def _cached(self, asked: Mapping[str, Any], max_tokens: int | None, needs_text: bool) -> Reply:
    request = self._request(asked, max_tokens)
    return self._cache.get(request, lambda: self._ask(request, needs_text))

  def _request(self, asked: Mapping[str, Any], max_tokens: int | None = None) -> dict[str, Any]:
    request = {"model": self.model, **asked, "temperature": self._config.temperature}
    return request | {"max_tokens": max_tokens or self._config.max_tokens}

  def _ask(self, request: Mapping[str, Any], needs_text: bool) -> Reply:
    is_chat = "messages" in request
    try:
      completion: Any = (
        self._openai.chat.completions.create(**request)
        if is_chat  # The library's own method for plain completions is deprecated.
        else self._openai.post("/completions", body=request, cast_to=openai.types.Completion)
      )
      choice = completion.choices[0]
      text = (choice.message.content if is_chat else choice.text) or ""
      tokens = getattr(completion.usage, "prompt_tokens", None)
      has_finished = choice.finish_reason in ("stop", "length")
      if choice.finish_reason in _BROKEN_OFF:
        raise RequestFailed(f"the server broke off its reply: {choice.finish_reason}")
      if not text.strip() and (needs_text or not has_finished):
        raise RequestFailed("the reply was empty")
    except openai.APITimeoutError:
      raise RequestFailed(f"no reply within {self._config.timeout:g} s") from None
    except openai.APIConnectionError:
      raise RequestFailed(f"cannot reach {self._config.base_url}", is_fatal=True) from None
    except openai.APIStatusError as error:
      raise self._failure(error) from None
    except (openai.APIError, ValueError, AttributeError, TypeError, LookupError):
      raise RequestFailed("the server's reply is not a chat completion") from None
    text = self._without_key(text).encode(errors="replace").decode()
    return Reply(text, choice.finish_reason == "length", tokens if type(tokens) is int else None)

  def _failure(self, error: openai.APIStatusError) -> RequestFailed:
    cause = " ".join(self._without_key(error.message).split())[:_LONGEST_CAUSE]
    if error.status_code in (401, 403):
      return RequestFailed(f"the server refused the key in {KEY_VARIABLE}: {cause}", is_fatal=True)
    is_refusal = error.status_code in (400, 415, 422, 500)
    return RequestFailed(cause, is_fatal=error.status_code == 404, is_refusal=is_refusal)

  def _without_key(self, text: str) -> str:
    """Some servers quote the key back. One too short to be a secret would garble the text."""
    return text.replace(self._key, "[key]") if len(self._key) >= 8 else text
