"""Chameleon's text tokenizer, and where its vocabulary keeps the image codes."""

import functools
from collections.abc import Mapping, Sequence

from transformers import PreTrainedTokenizerFast

from mvot_jax.tokenizers.text import parse_tokenizer
from mvot_jax.tokenizers.vocabulary import Vocabulary

# By name, because the ids in config.json are partly wrong: its bos is the padding token.
_SPECIAL_TOKENS = {
  "bos": "<s>",
  "pad": "<pad>",
  "sep": "<reserved08706>",
  "begin_image": "<racm3:break>",
  "end_image": "<eoss>",
}


class ChameleonText:
  """Encodes text for a model with `size` rows of embeddings."""

  def __init__(self, tokenizer_json: str, size: int):
    backend, self._size = parse_tokenizer(tokenizer_json), size
    # A row without a name could be generated, and would then vanish from the text.
    backend.add_special_tokens([f"<token{i}>" for i in range(backend.get_vocab_size(), size)])
    self.ids: Mapping[str, int] = backend.get_vocab()
    self._tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    self._encode = functools.lru_cache(maxsize=4096)(self._checked_ids)

  def encode(self, text: str) -> Sequence[int]:
    return self._encode(text)

  def decode(self, ids: Sequence[int]) -> str:
    return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

  def vocabulary(self, num_codes: int) -> Vocabulary:
    names = [code_name(code) for code in range(num_codes)]
    for name in (*_SPECIAL_TOKENS.values(), *names):
      if self.ids.get(name, self._size) >= self._size:
        raise ValueError(f"the text tokenizer has no token {name} among its first {self._size}")
    first = self.ids[names[0]]
    if [self.ids[name] for name in names] != list(range(first, first + num_codes)):
      raise ValueError("the text tokenizer's image tokens are not consecutive in order of code")
    special = {role: self.ids[name] for role, name in _SPECIAL_TOKENS.items()}
    return Vocabulary(size=self._size, first_code=first, num_codes=num_codes, **special)

  def _checked_ids(self, text: str) -> Sequence[int]:
    ids = self._tokenizer.encode(text, add_special_tokens=False)
    if (last := max(ids, default=0)) >= self._size:
      raise ValueError(
        f"the model has embeddings for {self._size} tokens, "
        f"but {self.decode([last])!r} is its tokenizer's token {last}"
      )
    return ids


def code_name(code: int) -> str:
  """An image token spells its code in decimal, with A to J for the digits."""
  return "IMGIMG" + "".join("ABCDEFGHIJ"[int(digit)] for digit in str(code)) + "Z"


def token_names(vocabulary: Vocabulary) -> dict[str, int]:
  """Chameleon's names for the special and image tokens of any vocabulary."""
  names = {name: getattr(vocabulary, role) for role, name in _SPECIAL_TOKENS.items()}
  return names | {code_name(c): vocabulary.first_code + c for c in range(vocabulary.num_codes)}
