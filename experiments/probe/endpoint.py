"""The back end for OpenAI-compatible servers, such as vLLM's."""

import threading
from collections.abc import Sequence

from mvot_jax.experiments.hosted.client import Client, Message, user_message
from mvot_jax.experiments.hosted.replies import Reply, RequestFailed
from mvot_jax.experiments.probe.prompts import Part, Prompt

_MOST_CHARACTERS_A_TOKEN = 8


class Endpoint:
  def __init__(self, client: Client):
    self._client, self._checking, self._is_checked = client, threading.Lock(), False

  def reply(self, prompt: Prompt) -> Reply:
    if prompt.is_raw:
      return self._client.complete(prompt.text, prompt.sample)
    if not prompt.pictures:
      return self._client.chat(chat_messages(prompt), sample=prompt.sample)
    try:
      reply = self._client.chat(chat_messages(prompt), sample=prompt.sample)
    except RequestFailed as error:
      if not error.is_refusal or self._is_checked:
        raise
      cause = f"a request with a picture failed, so {self._client.model} may be text-only: {error}"
      raise RequestFailed(cause) from None
    with self._checking:
      if not self._is_checked and self._was_blind(prompt, reply):
        self._client.forget(chat_messages(prompt), prompt.sample)
        cause = f"the server drops pictures unseen, so {self._client.model} must be text-only"
        raise RequestFailed(cause, is_fatal=True)
      self._is_checked |= not reply.is_refusal
    return reply

  def _was_blind(self, prompt: Prompt, reply: Reply) -> bool:
    """Some servers drop pictures in silence. Then the prompt has as many tokens without them."""
    if (reply.prompt_tokens or 0) * _MOST_CHARACTERS_A_TOKEN < len(prompt.text):
      return False  # This server does not count.

    def count(suffix: str) -> int | None:
      history = [([Prompt(parts).text], said) for parts, said in prompt.history]
      text_only = Prompt([Prompt(prompt.parts).text + suffix], history)
      return self._client.chat(chat_messages(text_only), max_tokens=1).prompt_tokens

    try:
      return count("") == reply.prompt_tokens != count(" Be brief, please.")
    except RequestFailed as error:
      if not error.is_refusal:
        raise
      return False  # Some reasoning models take no limit as low as one token.


def chat_messages(prompt: Prompt) -> list[Message]:
  messages: list[Message] = []
  for parts, reply in prompt.history:
    messages += [_message(parts), {"role": "assistant", "content": reply}]
  return [*messages, _message(prompt.parts)]


def _message(parts: Sequence[Part]) -> Message:
  """Text-only servers may take nothing but a string."""
  prompt = Prompt(parts)
  return user_message(*parts) if prompt.pictures else {"role": "user", "content": prompt.text}
