"""A language model's own text tokenizer, with its chat template and its stop tokens."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from mvot_jax.tokenizers.text import TextTokenizer, check_has_embeddings, parse_tokenizer
from mvot_jax.tokenizers.vocabulary import ChatVocabulary

_WORDS, _REPLY = "\ue000", "\ue001"  # Private characters, which show where a template puts a turn.
_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
# Llama 3's template writes the date. This is its own fallback, so prompts do not change overnight.
_FIXED_DATE = "{% macro strftime_now(format) %}26 Jul 2024{% endmacro %}"


class ChatText(TextTokenizer):
  """The tokenizer of a model with `rows` embeddings. A text that spells a special token stays text.

  Args:
    tokenizer_json: The text of its tokenizer.json.
    settings: The contents of its tokenizer_config.json, with any `chat_template`.
    stops: The ids that its configs name as ending a text.
    rows: How many tokens have pretrained embeddings.

  Attributes:
    stops: The ids that end a reply.
  """

  def __init__(
    self, tokenizer_json: str, settings: Mapping[str, Any], stops: Sequence[int], rows: int
  ):
    self._rows, self._template = rows, _default_template(settings.get("chat_template"))
    self._marked, self._plain = parse_tokenizer(tokenizer_json), parse_tokenizer(tokenizer_json)
    for backend in (self._marked, self._plain):
      backend.no_padding()
      backend.no_truncation()
    self._plain.encode_special_tokens = True
    named = {name: settings[name] for name in _NAMED_TOKENS if settings.get(name)}
    self._named = {name: x["content"] if isinstance(x, dict) else x for name, x in named.items()}
    own_stop = self._marked.token_to_id(self._named.get("eos_token", ""))
    known = (token for token in (own_stop, *stops) if token is not None and 0 <= token < rows)
    self.stops = tuple(dict.fromkeys(known))
    if not self.stops:
      raise ValueError("neither its config nor its tokenizer names a token that ends a text")
    self._encode = functools.lru_cache(maxsize=4096)(self._encode_uncached)

  @property
  def has_template(self) -> bool:
    """True if the model has a chat template."""
    return bool(self._template)

  def encode(self, text: str) -> Sequence[int]:
    return self._encode(text)

  def decode(self, ids: Sequence[int]) -> str:
    return self._plain.decode(list(ids), skip_special_tokens=False)

  def encode_document(self, text: str) -> list[int]:
    """Returns the ids of a text that is no chat, after any start token that the model expects."""
    return self._check_ids(self._plain.encode(text).ids)

  def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
    """Returns the ids of a chat in the model's template, up to where its reply begins."""
    return self._encode_marked(self._render(messages, add_generation_prompt=True))

  def vocabulary(self) -> ChatVocabulary:
    """Returns the ids of the model's own tokens, with none for images yet."""
    added = self._marked.get_added_tokens_decoder()
    special = {token for token, entry in added.items() if entry.special and token < self._rows}
    special |= set(self.stops)
    sep, user_start, reply_start = self.stops[0], self.encode_document(""), self.encode("\n")
    if self.has_template:
      asked = [{"role": "user", "content": _WORDS}]
      chat = self._render(asked, add_generation_prompt=True, enable_thinking=False)
      before, found, after = chat.partition(_WORDS)
      if not found:
        raise ValueError("its chat template leaves out the user's words")
      user_start, reply_start = self._encode_around_words(before, after)
      ending = self._render([*asked, {"role": "assistant", "content": _REPLY}]).partition(_REPLY)[2]
      sep = next((token for token in self._encode_marked(ending) if token in special), sep)
    user_start = user_start or [sep]  # Qwen has no start token, and parts documents by their end.
    return ChatVocabulary(
      size=self._rows,
      text_size=min(self._rows, max(self._marked.get_vocab().values()) + 1),
      special=tuple(sorted(special)),
      user_start=tuple(user_start),
      reply_start=tuple(reply_start or self.encode("\n")),
      bos=user_start[0],
      sep=sep,
      **dict.fromkeys(("pad", "begin_image", "end_image", "first_code"), self._rows),
      num_codes=0,
    )

  def with_new_tokens(self, vocabulary: ChatVocabulary) -> str:
    """Returns the text of a tokenizer.json that also names every row after the tokenizer's own."""
    names = {token: f"<|unused_{token}|>" for token in range(vocabulary.text_size, self._rows)}
    if vocabulary.num_codes:
      names[vocabulary.pad] = "<|mvot_pad|>"
      names[vocabulary.begin_image] = "<|mvot_begin_image|>"
      names[vocabulary.end_image] = "<|mvot_end_image|>"
    for code in range(vocabulary.num_codes):
      names[vocabulary.first_code + code] = f"<|mvot_code_{code}|>"
    record = json.loads(self._marked.to_str())
    record["added_tokens"] = [x for x in record["added_tokens"] if x["id"] < self._rows]
    backend = parse_tokenizer(json.dumps(record))
    backend.add_special_tokens(list(names.values()))
    return backend.to_str()

  def _render(self, messages: Sequence[Mapping[str, str]], **options: Any) -> str:
    """Returns a chat as text, from transformers' sandboxed renderer."""
    from transformers.utils.chat_template_utils import (
      render_jinja_template,  # It is slow to import.
    )

    template = self._template
    if "strftime_now" in template:
      template = _FIXED_DATE + template
    chats: Any = [list(messages)]
    given: dict[str, Any] = {**self._named, **options}
    try:
      (text,), _ = render_jinja_template(chats, chat_template=template, **given)
    except jinja2.TemplateError as error:
      raise ValueError(f"its chat template fails: {error}") from error
    return text

  def _encode_around_words(self, before: str, after: str) -> tuple[list[int], list[int]]:
    """Returns the ids of a template's text before and after the user's words.

    SentencePiece starts any text with a space, so the sides are cut from a whole chat if possible.
    """
    whole, words = self._encode_marked(f"{before}Go{after}"), list(self.encode("Go"))
    opening = self._encode_marked(before.removesuffix(" "))
    end = len(opening) + len(words)
    if whole[:end] == opening + words:
      return opening, whole[end:]
    return self._encode_marked(before), self._encode_marked(after)

  def _encode_marked(self, text: str) -> list[int]:
    """Returns the ids of a template's text, in which special tokens are meant as such."""
    return self._check_ids(self._marked.encode(text, add_special_tokens=False).ids)

  def _encode_uncached(self, text: str) -> list[int]:
    return self._check_ids(self._plain.encode(text, add_special_tokens=False).ids)

  def _check_ids(self, ids: list[int]) -> list[int]:
    return check_has_embeddings(self, ids, self._rows)


def _default_template(stored: Any) -> str:
  """Returns the template that a tokenizer's config holds, alone or among named ones, or ""."""
  if isinstance(stored, list):
    return next((each["template"] for each in stored if each["name"] == "default"), "")
  return stored or ""
