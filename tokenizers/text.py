"""Text tokenizers: the small models' own, by recurring sentences or by BPE, and Chameleon's."""

import collections
import functools
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import tokenizers

from mvot_jax.errors import UnfamiliarInputError
from mvot_jax.tokenizers.vocabulary import Vocabulary

_SENTENCE = re.compile(r".*?(?:[.?!] |\n)|.+")
# A cell's name is the same token wherever it stands, so that attention can match it.
CELL = re.compile(r"(\[\d+, \d+\])")
_BEFORE_DIGITS = re.compile(r"(?<!\d)(?=\d)|(?<=\d)(?=\d\d)")
_WORD = re.compile(r"[^\W\d]+")
_MAX_SENTENCES = _MAX_WORDS = 1024
_MAX_PER_OPENING = 256
_STOCK_SHARE = 0.01  # A sentence that makes up this share of all sentences is a stock phrase.
_BPE_VOCAB_SIZE = 4096
# Chameleon's special tokens are found by name, since its config.json gives the pad id as bos.
_SPECIAL_TOKENS = {
  "bos": "<s>",
  "pad": "<pad>",
  "sep": "<reserved08706>",
  "begin_image": "<racm3:break>",
  "end_image": "<eoss>",
}


class TextTokenizer(Protocol):
  """A map from text to token ids and back."""

  def encode(self, text: str) -> Sequence[int]:
    """Returns the token ids of a text."""

  def decode(self, ids: Sequence[int]) -> str:
    """Returns the text of token ids."""


def learn_pieces(texts: Iterable[str], splits_numbers: bool = False) -> list[str]:
  """Returns the commonest sentences and cells of `texts`, and every character.

  With `splits_numbers` a number's last two digits open a piece, and the others stand alone.
  Otherwise each value of a running total would be a token, and each sum a fact to learn by itself.
  """
  pattern = _BEFORE_DIGITS if splits_numbers else CELL
  spans = (span for text in texts for span in pattern.split(text))
  counts = collections.Counter(part for span in spans for part in _SENTENCE.findall(span))
  sentences = {sentence for sentence, _ in counts.most_common(_MAX_SENTENCES)}
  return sorted(sentences | set("".join(counts)))


def sentences_with_cells(texts: Iterable[str]) -> list[str]:
  """Returns the sentences that name cells, except kinds with many variants, like lists of holes."""
  by_opening = collections.defaultdict[str, set[str]](set)
  for sentence in {part for text in texts for part in _SENTENCE.findall(text)}:
    if found := CELL.search(sentence):
      by_opening[sentence[: found.start()]].add(sentence)
  return sorted(x for group in by_opening.values() if len(group) <= _MAX_PER_OPENING for x in group)


def learn_words(texts: Iterable[str]) -> list[str]:
  """Returns pieces for free text: stock sentences, common words and characters, but no numbers."""
  counts = collections.Counter(part for text in texts for part in _SENTENCE.findall(text))
  least = max(2, _STOCK_SHARE * counts.total())
  stock = {text for text, count in counts.items() if count >= least and not re.search(r"\d", text)}
  return sorted({*stock, *learn_single_words(counts.elements()), *string.printable})


def learn_single_words(texts: Iterable[str]) -> list[str]:
  """Returns the commonest words of `texts` and every character, so that new sentences are read."""
  counts = collections.Counter(texts)
  words = collections.Counter(word for text in counts.elements() for word in _WORD.findall(text))
  common = {gap + word for word, _ in words.most_common(_MAX_WORDS) for gap in ("", " ")}
  return sorted(common | set("".join(counts)))


class PieceTokenizer(TextTokenizer):
  """A text tokenizer that takes the longest matching piece, from left to right."""

  def __init__(self, pieces: Sequence[str], first_id: int):
    self.pieces = tuple(pieces)
    self._first_id = first_id
    self._ids = {piece: first_id + index for index, piece in enumerate(pieces)}
    longest_first = sorted(pieces, key=len, reverse=True)
    self._pattern = re.compile("|".join([*map(re.escape, longest_first), "."]), re.DOTALL)
    # The steps of a trace repeat a few sentences.
    self._encode = functools.lru_cache(maxsize=4096)(self._encode_uncached)

  def encode(self, text: str) -> Sequence[int]:
    return self._encode(text)

  def decode(self, ids: Sequence[int]) -> str:
    return "".join(self.pieces[token - self._first_id] for token in ids)

  def _encode_uncached(self, text: str) -> tuple[int, ...]:
    try:
      return tuple(self._ids[piece] for piece in self._pattern.findall(text))
    except KeyError as error:
      cause = f"the character {error} was not in this model's training text"
      raise UnfamiliarInputError(cause) from None


def learn_bpe(texts: Iterable[str]) -> tokenizers.Tokenizer:
  """Trains a byte-level BPE tokenizer on `texts`."""
  backend = tokenizers.Tokenizer(tokenizers.models.BPE())
  backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
  backend.decoder = tokenizers.decoders.ByteLevel()
  trainer = tokenizers.trainers.BpeTrainer(
    vocab_size=_BPE_VOCAB_SIZE,
    min_frequency=2,
    initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
    show_progress=False,
  )
  backend.train_from_iterator(texts, trainer)
  return backend


def parse_tokenizer(tokenizer_json: str) -> tokenizers.Tokenizer:
  """Returns the tokenizer that the text of a tokenizer.json describes."""
  try:
    return tokenizers.Tokenizer.from_str(tokenizer_json)
  except Exception as error:  # The library raises nothing more specific.
    raise ValueError(f"the text tokenizer's file is truncated or invalid: {error}") from error


class BPETokenizer(TextTokenizer):
  """A text tokenizer from `learn_bpe`, whose ids start at `first_id`."""

  def __init__(self, backend: tokenizers.Tokenizer, first_id: int):
    self.backend, self._first_id = backend, first_id
    # The contexts of one row share their texts.
    self._encode = functools.lru_cache(maxsize=256)(self._encode_uncached)

  def encode(self, text: str) -> Sequence[int]:
    return self._encode(text)

  def decode(self, ids: Sequence[int]) -> str:
    return self.backend.decode([token - self._first_id for token in ids])

  def _encode_uncached(self, text: str) -> list[int]:
    return [token + self._first_id for token in self.backend.encode(text).ids]


class ChameleonText(TextTokenizer):
  """Chameleon's text tokenizer, for a model with `size` rows of embeddings."""

  def __init__(self, tokenizer_json: str, size: int):
    from transformers import PreTrainedTokenizerFast  # It is slow to import.

    self._size = size
    backend = parse_tokenizer(tokenizer_json)
    # An embedding row with no token could be generated, and would then vanish from the text.
    backend.add_special_tokens([f"<token{i}>" for i in range(backend.get_vocab_size(), size)])
    self.ids: Mapping[str, int] = backend.get_vocab()
    self._tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    self._encode = functools.lru_cache(maxsize=4096)(self._encode_uncached)

  def encode(self, text: str) -> Sequence[int]:
    return self._encode(text)

  def decode(self, ids: Sequence[int]) -> str:
    return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

  def vocabulary(self, num_codes: int) -> Vocabulary:
    """Returns the ids of the special tokens and of the image codes."""
    names = [code_name(code) for code in range(num_codes)]
    for name in (*_SPECIAL_TOKENS.values(), *names):
      if self.ids.get(name, self._size) >= self._size:
        raise ValueError(f"the text tokenizer has no token {name} among its first {self._size}")
    first = self.ids[names[0]]
    if [self.ids[name] for name in names] != list(range(first, first + num_codes)):
      raise ValueError("the text tokenizer's image tokens are not consecutive in order of code")
    special = {role: self.ids[name] for role, name in _SPECIAL_TOKENS.items()}
    return Vocabulary(size=self._size, first_code=first, num_codes=num_codes, **special)

  def _encode_uncached(self, text: str) -> Sequence[int]:
    ids = self._tokenizer.encode(text, add_special_tokens=False)
    return check_has_embeddings(self, ids, self._size)


def check_has_embeddings(tokenizer: TextTokenizer, ids: list[int], rows: int) -> list[int]:
  """Returns a pretrained tokenizer's ids, or raises if one lies past the model's `rows`."""
  if (last := max(ids, default=0)) >= rows:
    raise ValueError(
      f"the model has embeddings for {rows} tokens, "
      f"but {tokenizer.decode([last])!r} is its tokenizer's token {last}"
    )
  return ids


def code_name(code: int) -> str:
  """Returns the name of Chameleon's token for a code: its digits, spelled as A to J."""
  return "IMGIMG" + "".join("ABCDEFGHIJ"[int(digit)] for digit in str(code)) + "Z"


def token_names(vocabulary: Vocabulary) -> dict[str, int]:
  """Returns the ids of any vocabulary's special and image tokens, by Chameleon's names."""
  names = {name: getattr(vocabulary, role) for role, name in _SPECIAL_TOKENS.items()}
  return names | {code_name(c): vocabulary.first_code + c for c in range(vocabulary.num_codes)}
