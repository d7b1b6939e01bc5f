"""Requests to an OpenAI-compatible endpoint, and the many shapes in which servers reply."""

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

KEY_VARIABLE = "OPENAI_API_KEY"  # A flag would put the key in shell histories and flag files.
_OPENAI = "https://api.openai.com/v1"
_OBJECTIONS = (400, 415, 422, 500)  # Servers reject a request's contents with these statuses.
_LIMIT_REACHED = "output limit was reached"  # OpenAI's error for a cut-off with no text yet.
_MAX_CAUSE_CHARACTERS = 300

# Servers word their complaints about a parameter in many ways.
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

# These are finish reasons. Gateways pass on those of the model's own maker.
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

Message = Mapping[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClientConfig(Options):
  """The endpoint, and the settings of each request to it."""

  base_url: str = option(_OPENAI, f"The endpoint. Its key is read from {KEY_VARIABLE}.")
  temperature: float = option(0.0, "The hosted model's sampling temperature.", at_least=0)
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
  """Returns a user's chat message that holds these texts and images."""
  content: list[dict[str, Any]] = []
  for part in parts:
    if isinstance(part, str):
      content.append({"type": "text", "text": part})
    else:
      data = base64.b64encode(image_files.png_bytes(part)).decode()
      content.append({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}})
  return {"role": "user", "content": content}


class Client:
  """A thread-safe client that caches every reply, and raises `RequestFailed` if none comes."""

  def __init__(
    self, model: str, config: ClientConfig, cache: epath.Path, limit: TokenLimit | None = None
  ):
    self.model, self._config = model, config
    self._limit = limit or TokenLimit(config.max_tokens, config.max_tokens, config.max_tokens)
    self._cache = ReplyCache(cache, self._limit)
    self._dialects = {"/chat/completions": _Dialect(), "/completions": _Dialect()}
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

  def reply(
    self,
    prompt: Sequence[Message] | str,
    sample: int = 0,
    max_tokens: int | None = None,
    allow_empty: bool = False,
  ) -> Reply:
    """Returns the model's reply to a chat, or its continuation of a text with no chat template.

    With `allow_empty`, an empty reply is accepted if the server reports that the model finished.
    """
    return self._cache.get(
      self._cache_key(prompt, max_tokens),
      lambda: self._ask(self._request(prompt), max_tokens or self._limit.current, allow_empty),
      sample,
    )

  def forget(self, messages: Sequence[Message], sample: int = 0) -> None:
    """Drops a cached reply that turned out not to answer these messages."""
    self._cache.forget(self._cache_key(messages), sample)

  def close(self) -> None:
    """Makes every later request, and retry, fail at once."""
    self._openai.close()

  def _request(self, prompt: Sequence[Message] | str) -> dict[str, Any]:
    """Returns the fields of a request that every server spells alike."""
    return {"model": self.model, "prompt" if isinstance(prompt, str) else "messages": prompt}

  def _cache_key(
    self, prompt: Sequence[Message] | str, max_tokens: int | None = None
  ) -> dict[str, Any]:
    """Returns the request in the default dialect, so that any server gives the same cache key."""
    limit = max_tokens or self._limit.first
    return self._request(prompt) | {"temperature": self._config.temperature, "max_tokens": limit}

  def _ask(self, request: Mapping[str, Any], max_tokens: int, allow_empty: bool) -> Reply:
    """Asks the server, and turns each kind of error into a reply or a `RequestFailed`."""
    path = "/chat/completions" if "messages" in request else "/completions"
    try:
      reply = _read_completion(self._post(path, request, max_tokens), max_tokens, allow_empty)
    except RequestFailed as error:
      raise RequestFailed(self._format_cause(str(error))) from None
    except openai.APITimeoutError:
      raise RequestFailed(f"no reply within {self._config.timeout:g} s") from None
    except openai.APIConnectionError:
      raise RequestFailed(f"cannot reach {self._config.base_url}", is_fatal=True) from None
    except openai.APIStatusError as error:
      if error.code == "content_filter":  # Azure's filter refused the prompt.
        reply = Reply(error.message, is_refusal=True)
      elif error.status_code == 400 and _LIMIT_REACHED in error.message:
        reply = Reply("", is_truncated=True)
      else:
        raise self._failure_from_status(error) from None
    except (openai.APIError, ValueError, AttributeError, TypeError, LookupError, RecursionError):
      raise RequestFailed("the server's reply is not a chat completion") from None
    return dataclasses.replace(
      reply,
      text=self._sanitize(reply.text),
      reasoning=self._sanitize(reply.reasoning),
      has_default_temperature=not self._dialects[path].takes_temperature,
    )

  def _post(self, path: str, request: Mapping[str, Any], max_tokens: int) -> Any:
    """Posts the request in one dialect after another, until the server takes it.

    Returns plain JSON, because the library's types do not hold what other servers send.
    """
    dialect = self._dialects[path]
    while True:
      sampling = {"temperature": self._config.temperature} if dialect.takes_temperature else {}
      body = {**request, **sampling, dialect.limit_name: max_tokens}
      try:
        completion = self._openai.post(path, body=body, cast_to=object)
      except openai.APIStatusError as error:
        complaint = f"{error.message} {error.body}"
        is_objection = error.status_code in _OBJECTIONS and _LIMIT_REACHED not in complaint
        adapted = dialect.adapt(complaint, body) if is_objection else None
        if adapted is None:
          raise
        dialect = adapted
      else:
        if dialect != _Dialect():  # A dialect is remembered only once the server has accepted it.
          self._dialects[path] = dialect
        return completion

  def _failure_from_status(self, error: openai.APIStatusError) -> RequestFailed:
    cause = self._format_cause(error.message)
    if error.status_code in (401, 403):
      return RequestFailed(f"the server refused the key in {KEY_VARIABLE}: {cause}", is_fatal=True)
    is_refusal = error.status_code in _OBJECTIONS
    return RequestFailed(cause, is_fatal=error.status_code == 404, is_refusal=is_refusal)

  def _format_cause(self, text: str) -> str:
    return " ".join(self._sanitize(text).split())[:_MAX_CAUSE_CHARACTERS]

  def _sanitize(self, text: str) -> str:
    """Returns a server's text as valid Unicode, without the key that some servers quote back."""
    if len(self._key) >= 8:  # A shorter key is no secret, and hiding it would garble the text.
      text = text.replace(self._key, "[key]")
    return text.encode(errors="replace").decode()


@dataclasses.dataclass(frozen=True)
class _Dialect:
  """The parameters that a server takes. Reasoning models reject `max_tokens` or a temperature."""

  limit_name: str = "max_tokens"
  takes_temperature: bool = True

  def adapt(self, complaint: str, body: Mapping[str, Any]) -> "_Dialect | None":
    """Returns the dialect to try after a complaint, or None if no other dialect would help.

    A value that is out of range is left for the user to fix, because a server might silently
    ignore the same token limit under another name.
    """
    is_bad_value = _BAD_VALUE.search(complaint) and not _BAD_NAME.search(complaint)
    can_rename = "max_tokens" in body and "messages" in body  # /completions has no other name.
    if can_rename and _LIMIT.search(complaint) and not is_bad_value:
      return dataclasses.replace(self, limit_name="max_completion_tokens")
    if "temperature" in complaint.lower() and self.takes_temperature:
      return None if is_bad_value and body["temperature"] else _Dialect(self.limit_name, False)
    return None


def _read_completion(completion: Mapping[str, Any], max_tokens: int, allow_empty: bool) -> Reply:
  """Returns the reply in a server's JSON, or raises `RequestFailed` if the model gave none."""
  if not completion.get("choices"):
    raise RequestFailed(
      f"the server's reply has no choices: {completion.get('error') or completion}"
    )
  choice = completion["choices"][0]
  usage = completion.get("usage") or {}
  message = choice.get("message") or {"content": choice.get("text")}
  reason = str(choice.get("finish_reason") or "").lower()
  if reason in _BROKEN_OFF:
    raise RequestFailed(f"the server broke off its reply: {reason}")
  text, reasoning, refusal = _split_content(message.get("content"))
  reasoning_fields = (_gather_text(message.get(field)) for field in _REASONING_FIELDS)
  reasoning = next(filter(None, reasoning_fields), "") + reasoning
  refusal += _gather_text(message.get("refusal"))
  is_refusal = bool(refusal.strip()) or reason in _REFUSED
  is_cut_off = reason in _CUT_OFF or (not reason and usage.get("completion_tokens") == max_tokens)
  may_be_empty = is_refusal or is_cut_off or (reason in _FINISHED and allow_empty)
  if not (text.strip() or reasoning.strip() or may_be_empty):
    raise RequestFailed("the reply was empty")
  tokens = usage.get("prompt_tokens")
  return Reply(
    "\n".join(filter(None, (text, refusal))),
    is_truncated=is_cut_off and not is_refusal,
    prompt_tokens=tokens if type(tokens) is int else None,
    reasoning=reasoning,
    is_refusal=is_refusal,
  )


def _split_content(content: Any) -> tuple[str, str, str]:
  """Returns (text, reasoning, refusal) from a message's content. Only the last text is `text`."""
  text = reasoning = refusal = ""
  # The reasoning that came after `text`. If more text follows, the earlier text counts as reasoning
  # too.
  later_reasoning = ""
  for part in content if isinstance(content, list) else [content]:
    fields = part if isinstance(part, dict) else {}
    kind, words = str(fields.get("type")), _gather_text(part)
    if kind == "refusal":
      refusal += words
    elif fields.get("thought") or kind not in ("text", "output_text", "None"):
      later_reasoning += words
    elif later_reasoning and words.strip():
      reasoning += text + later_reasoning
      text, later_reasoning = words, ""
    else:
      text += words
  return text, reasoning + later_reasoning, refusal


def _gather_text(value: Any) -> str:
  """Joins all the text in a JSON value, however deep it lies."""
  if isinstance(value, list):
    return "".join(map(_gather_text, value))
  if isinstance(value, dict):
    return "".join(_gather_text(value.get(key)) for key in _TEXT_KEYS)
  return value if isinstance(value, str) else ""
