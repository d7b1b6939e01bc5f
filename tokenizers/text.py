"""The small models' text tokenizer: whole sentences where they recur, else single characters."""

import collections
import functools
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import tokenizers

from mvot_jax.tokenizers.vocabulary import Vocabulary

_SENTENCE = re.compile(r".*?(?:[.?!] |\n)|.+")
# The same token wherever it stands, so that it can be matched.
CELL = re.compile(r"(\[\d+, \d+\])")
_BEFORE_DIGITS = re.compile(r"(?<!\d)(?=\d)|(?<=\d)(?=\d\d)")
_WORD = re.compile(r"[^\W\d]+")
_MAX_SENTENCES = _MAX_WORDS = 1024
_MAX_OF_A_KIND = 256
_STOCK_SHARE = 0.01  # Of all sentences, for one to count as a stock phrase.


class TextTokenizer(Protocol):
  """Text to token ids and back."""

  def encode(self, text: str) -> Sequence[int]: ...

  def decode(self, ids: Sequence[int]) -> str: ...


class UnfamiliarInputError(ValueError):
  """A small model has no tokens for this picture or text."""


def learn_pieces(texts: Iterable[str], splits_numbers: bool = False) -> list[str]:
  """Returns the commonest sentences and cells of `texts`, and every character.

  With `splits_numbers` a number's last two digits open a piece, and the others stand alone. Or each
  value of a running total would be a token, and each sum a fact to learn by itself.
  """
  pattern = _BEFORE_DIGITS if splits_numbers else CELL
  spans = (span for text in texts for span in pattern.split(text))
  counts = collections.Counter(part for span in spans for part in _SENTENCE.findall(span))
  sentences = {sentence for sentence, _ in counts.most_common(_MAX_SENTENCES)}
  return sorted(sentences | set("".join(counts)))


def sentences_with_cells(texts: Iterable[str]) -> list[str]:
  """Those that name cells, whole. A kind with too many, such as a list of holes, is left out."""
  kinds = collections.defaultdict[str, set[str]](set)
  for sentence in {part for text in texts for part in _SENTENCE.findall(text)}:
    if found := CELL.search(sentence):
      kinds[sentence[: found.start()]].add(sentence)
  return sorted(x for kind in kinds.values() if len(kind) <= _MAX_OF_A_KIND for x in kind)


def learn_words(texts: Iterable[str]) -> list[str]:
  """For free text: stock sentences, common words, and characters. Numbers stay digits."""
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


class PieceTokenizer:
  """Takes the longest matching piece, from left to right."""

  def __init__(self, pieces: Sequence[str], first_id: int):
    self.pieces = tuple(pieces)
    self._first_id = first_id
    self._ids = {piece: first_id + index for index, piece in enumerate(pieces)}
    longest_first = sorted(pieces, key=len, reverse=True)
    self._pattern = re.compile("|".join([*map(re.escape, longest_first), "."]), re.DOTALL)
    self._encode = functools.lru_cache(maxsize=4096)(self._split)  # Steps repeat a few sentences.

  def encode(self, text: str) -> Sequence[int]:
    return self._encode(text)

  def decode(self, ids: Sequence[int]) -> str:
    return "".join(self.pieces[token - self._first_id] for token in ids)

  def _split(self, text: str) -> tuple[int, ...]:
    try:
      return tuple(self._ids[piece] for piece in self._pattern.findall(text))
    except KeyError as error:
      cause = f"the character {error} was not in this model's training text"
      raise UnfamiliarInputError(cause) from None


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
    from transformers import PreTrainedTokenizerFast  # It is slow to import.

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
