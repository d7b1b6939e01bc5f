"""A small model's tokenizer for free text: byte-level BPE, which can spell anything."""

import functools
from collections.abc import Iterable, Sequence

import tokenizers

_TOKENS = 4096


def learn_bpe(texts: Iterable[str]) -> tokenizers.Tokenizer:
  backend, by_bytes = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
  backend.pre_tokenizer = by_bytes.ByteLevel(add_prefix_space=False)
  backend.decoder = tokenizers.decoders.ByteLevel()
  trainer = tokenizers.trainers.BpeTrainer(
    vocab_size=_TOKENS,
    min_frequency=2,
    initial_alphabet=by_bytes.ByteLevel.alphabet(),
    show_progress=False,
  )
  backend.train_from_iterator(texts, trainer)
  return backend


def parse_tokenizer(tokenizer_json: str) -> tokenizers.Tokenizer:
  try:
    return tokenizers.Tokenizer.from_str(tokenizer_json)
  except Exception as error:  # The library raises nothing more specific.
    raise ValueError(f"the text tokenizer's file is truncated or invalid: {error}") from error


class BPETokenizer:
  def __init__(self, backend: tokenizers.Tokenizer, first_id: int):
    self.backend, self._first_id = backend, first_id
    self._encode = functools.lru_cache(maxsize=256)(self._split)  # A row's contexts share texts.

  def encode(self, text: str) -> Sequence[int]:
    return self._encode(text)

  def decode(self, ids: Sequence[int]) -> str:
    return self.backend.decode([token - self._first_id for token in ids])

  def _split(self, text: str) -> list[int]:
    return [token + self._first_id for token in self.backend.encode(text).ids]
