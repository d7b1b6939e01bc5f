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
from mvot_jax.experiments.hosted.replies import Reply, ReplyCache, RequestFailed, TokenLimit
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
      reply = read(self._post(path, asked, max_tokens), max_tokens, needs_text)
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


# Finish reasons. Gateways pass on those of the model's own maker.
_FINISHED = ("stop", "eos", "eos_token", "end_turn", "stop_sequence")
_CUT_OFF = (
  *("length", "max_tokens", "max_output_tokens", "max_completion_tokens", "model_length"),
  "model_context_window_exceeded",
)
_REFUSED = (
  *("content_filter", "content_filtered", "refusal", "safety", "recitation", "sensitive"),
  *("prohibited_content", "blocklist", "guardrail_intervened"),
)
_BROKEN_OFF = ("abort", "error", "insufficient_system_resource")
_REASONING_FIELDS = (
  *("reasoning_content", "reasoning", "reasoning_text", "reasoning_details"),
  *("thinking", "thinking_blocks"),
)
_TEXT_KEYS = ("text", "thinking", "reasoning", "refusal", "summary", "content", "value")


def read(completion: Mapping[str, Any], max_tokens: int, needs_text: bool) -> Reply:
  """Raises `RequestFailed` for a reply that says nothing about the model."""
  if not completion.get("choices"):
    raise RequestFailed(
      f"the server's reply has no choices: {completion.get('error') or completion}"
    )
  choice, usage = completion["choices"][0], completion.get("usage") or {}
  message = choice.get("message") or {"content": choice.get("text")}
  reason = str(choice.get("finish_reason") or "").lower()
  if reason in _BROKEN_OFF:
    raise RequestFailed(f"the server broke off its reply: {reason}")
  text, thought, refusal = _read_content(message.get("content"))
  thought = next(filter(None, (_text(message.get(f)) for f in _REASONING_FIELDS)), "") + thought
  refusal += _text(message.get("refusal"))
  is_refusal = bool(refusal.strip()) or reason in _REFUSED
  is_cut_off = reason in _CUT_OFF or (not reason and usage.get("completion_tokens") == max_tokens)
  is_explained = is_refusal or is_cut_off or (reason in _FINISHED and not needs_text)
  if not (text.strip() or thought.strip() or is_explained):
    raise RequestFailed("the reply was empty")
  tokens = usage.get("prompt_tokens")
  return Reply(
    "\n".join(filter(None, (text, refusal))),
    is_truncated=is_cut_off and not is_refusal,
    prompt_tokens=tokens if type(tokens) is int else None,
    reasoning=thought,
    is_refusal=is_refusal,
  )


def _read_content(content: Any) -> tuple[str, str, str]:
  """Returns the last text after any reasoning, all that led up to it, and any refusal."""
  text, thought, pending, refusal = "", "", "", ""
  for part in content if isinstance(content, list) else [content]:
    fields = part if isinstance(part, dict) else {}
    kind = str(fields.get("type"))
    if kind == "refusal":
      refusal += _text(part)
    elif fields.get("thought") or kind not in ("text", "output_text", "None"):
      pending += _text(part)
    elif pending and _text(part).strip():
      text, thought, pending = _text(part), thought + text + pending, ""
    else:
      text += _text(part)
  return text, thought + pending, refusal


def _text(value: Any) -> str:
  if isinstance(value, list):
    return "".join(map(_text, value))
  if isinstance(value, dict):
    return "".join(_text(value.get(key)) for key in _TEXT_KEYS)
  return value if isinstance(value, str) else ""
