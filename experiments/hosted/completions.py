"""Reading a server's completion, in the shapes that OpenAI-compatible servers give it."""

from collections.abc import Mapping
from typing import Any

from mvot_jax.experiments.hosted.replies import Reply, RequestFailed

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
