"""Parsing the actions, free text and wordings that people type. An unknown word is an error."""

import dataclasses
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from mvot_jax.io import files
from mvot_jax.task import MAX_ACTIONS, Wording

_ARROWS = {"up": "↑⬆⇧⇑▲🔼", "down": "↓⬇⇩⇓▼🔽", "left": "←⬅⇦⇐◀◄⟵", "right": "→➡⮕⇨⇒▶►⟶➔➜"}
_COMPASS = {"up": "north", "down": "south", "left": "west", "right": "east"}
_CARETS = dict(zip("^v<>", _ARROWS, strict=True))
_SHORT = {short: move for move in _ARROWS for short in (*_ARROWS[move], move[0], _COMPASS[move])}
_ANY_ARROW = f"[{''.join(_ARROWS.values())}]"
_GLOSS = re.compile(rf"(?i)(\w+|{_ANY_ARROW})\ufe0f? ?\((\w+|{_ANY_ARROW})\ufe0f?\)")
_VERBS = {"go", "move", "walk", "step", "head"}
_FILLERS = {*_VERBS, "to", "the", "first", "next", "finally"}
_DECORATION = "[](){}\"'`*-:!•“”\u2018\u2019\u2013\u2014\ufe0f\ufeff\u200b"
_NUMBERS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_TIMES = {"once": 1, "twice": 2, "thrice": 3, **{word: n for n, word in enumerate(_NUMBERS, 1)}}
_SIGN = r"[x*\u00d7]"
_COUNT = re.compile(
  rf"(?:(?<![a-z])x|[*\u00d7]) ?(?P<after>\d{{1,9}})\b|\b(?P<word>once|twice|thrice)\b"
  rf"|\b(?P<either>\d{{1,9}}|{'|'.join(_NUMBERS)}) ?(?:(?:times?|steps?|cells?)\b|{_SIGN}(?![a-z]))"
)
_SENTENCE_GAP = re.compile(r"(?<=[.?!])\s+|[\r\n]")
_MAX_CHARACTERS = 100 * MAX_ACTIONS
_MAX_TEXT_CHARACTERS = 20_000


def read_action(text: str, known: Collection[str]) -> str:
  """Returns the action that `Go up.`, `UP`, `up-1`, `↑` or `pick_up` stands for.

  A task that lists no actions takes any sentence.
  """
  if not known:
    return " ".join(split_sentences(text))
  if action := _match_action(str(text), known):
    return action
  raise _unknown_action_error(text, known)


def read_actions(text: str, known: Collection[str]) -> list[str]:
  """Reads a list such as `right,up`, `Go right. Go up.`, `right right ↑`, `RRU` or `right x2`."""
  if not known:
    return split_sentences(text)
  if len(text) > _MAX_CHARACTERS:
    raise ValueError(f"the actions have {len(text)} characters; the limit is {_MAX_CHARACTERS}")
  text = _remove_numbering(_GLOSS.sub(_remove_gloss, text))
  if _may_be_joined_by_arrows(text):
    raise ValueError("an arrow is a move to the right; between actions, write commas instead")
  if re.fullmatch(r"[\s,^v<>]+", text) and not set(_CARETS) & set(known):
    text = ",".join(_CARETS[mark] for mark in re.findall(r"[\^v<>]", text))
  actions: list[str] = []
  for part in re.split(r"[,;.\r\n\u3001\u3002\uff0c]", text):
    if action := _match_action(part, known):
      actions.append(action)
      continue
    for phrase in re.split(r"\b(?:then|and)\b|(?<=\w)\s*-+>\s*(?=\w)", part.casefold()):
      items = list(_split_phrase(phrase, known))
      if not items and _VERBS & set(re.findall(r"\w+", phrase)):
        raise _unknown_action_error(phrase.strip(), known)
      for action, count in _apply_counts(items, phrase):
        if not 0 < count <= MAX_ACTIONS - len(actions):
          raise ValueError(f"a list has 1 to {MAX_ACTIONS} actions; got {action} x{count}")
        actions += [action] * count
  return actions


def split_sentences(text: str) -> list[str]:
  """Checks a text, and splits it into normalized sentences."""
  return [normalize_text(part) for part in _SENTENCE_GAP.split(check_text(text)) if part.strip()]


def check_text(text: Any) -> str:
  """Returns the text, or raises ValueError if it is no string, is too long or cannot be stored."""
  if not isinstance(text, str):
    raise ValueError(f"expected text in quotes; got {text!r:.60}")
  if len(text) > _MAX_TEXT_CHARACTERS:
    raise ValueError(f"a text has {len(text)} characters; the limit is {_MAX_TEXT_CHARACTERS}")
  text.encode()  # JSON can spell half of a surrogate pair, which nothing can store.
  return text


def normalize_text(text: str) -> str:
  """Returns the text in composed Unicode, with one space between words."""
  return " ".join(unicodedata.normalize("NFC", text).split())


def read_wording(path: epath.Path, defaults: Wording) -> Wording:
  """Returns `defaults` with the fields that a JSON file names replaced."""
  record = files.read_json(path)
  fields = [field.name for field in dataclasses.fields(Wording)]
  with files.record_errors_at(path):
    if unknown := set(record.keys()) - set(fields):
      raise ValueError(f"unknown field {min(unknown)!r}; choose from {', '.join(fields)}")
    given = record.pop("actions", {})
    if not all(isinstance(text, str) for text in [*record.values(), *given.values()]):
      raise ValueError("every wording must be a string")
    actions = {read_action(name, defaults.actions): text for name, text in given.items()}
    return dataclasses.replace(defaults, **record, actions={**defaults.actions, **actions})


def normalize_name(text: str) -> str:
  """Returns only a name's letters and digits, in lower case, for comparing spellings."""
  return re.sub(r"[\W_]", "", text.casefold())


def _unknown_action_error(text: object, known: Collection[str]) -> ValueError:
  return ValueError(f"unknown action {text!r:.60}; choose from {', '.join(known)}")


def _unclear_count_error(text: str) -> ValueError:
  return ValueError(f"cannot tell what {text!r:.60} repeats; write as in `up x2, left`")


def _match_action(text: str, known: Collection[str]) -> str | None:
  """Returns the one action that all of a text spells, by its name or its sentence, or None."""
  if text in known:
    return text
  given = text.strip().casefold()
  spellings = {
    normalize_name(given),
    normalize_name(re.sub(r"^\W*go\b|-1\W*$", "", given.replace("_", " "))),
  }
  sentences = known if isinstance(known, Mapping) else {}
  for matches in (
    [name for name in known if name.casefold() == given],
    [name for name in known if _matches(given, spellings, name)],
    [name for name in sentences if _matches(given, {normalize_name(given)}, sentences[name])],
  ):
    if len(matches) == 1:
      return matches[0]
  move = _SHORT.get("".join(mark for mark in given if mark.isalnum() or _is_symbol(mark)))
  return move if move in known else None


def _matches(typed: str, typed_variants: set[str], target: str) -> bool:
  """Returns whether typed text names `target`, which is an action's name or its sentence.

  `typed_variants` are normalized forms of `typed`. Punctuation is ignored, but `target` must have
  every symbol that was typed.
  """
  has_symbols = all(mark in target for mark in typed if _is_symbol(mark))
  return normalize_name(target) in typed_variants - {""} and has_symbols


def _is_symbol(mark: str) -> bool:
  return unicodedata.category(mark)[0] == "S" and mark not in "`|"


def _remove_gloss(match: re.Match[str]) -> str:
  """Replaces a move that is spelled in two ways, as in `right (→)`, with its first spelling."""
  first, second = (word.casefold() for word in match.groups())
  is_gloss = first != second and _SHORT.get(first, first) == _SHORT.get(second, second)
  return match[1] if is_gloss else match[0]


def _may_be_joined_by_arrows(text: str) -> bool:
  """Returns whether several right arrows all lie between words, as in `up → up → left`."""
  parts = re.split(f"[{_ARROWS['right']}]", text)
  is_listed = re.search(rf"[,;]\s*{_ANY_ARROW}\ufe0f?\s*[,;]", text)
  are_words = all(re.search(r"[^\W\d]", part) and not re.search(_ANY_ARROW, part) for part in parts)
  return len(parts) > 2 and are_words and not is_listed


def _remove_numbering(text: str) -> str:
  """Takes the numbers off `1. right 2. up`."""
  marker = re.compile(r"(?i)(?<![^\s,;(])(?:step )?(\d{1,4})[.):](?=\s*[^\s\d])")
  numbers = [int(number) for number in marker.findall(text)]
  is_numbered = marker.match(text.lstrip("( \n")) and numbers == list(range(1, len(numbers) + 1))
  return marker.sub(",", text) if is_numbered else text


def _split_phrase(phrase: str, known: Collection[str]) -> Iterator[str | re.Match[str]]:
  """Yields a phrase's actions and its counts, in order. A count is a match of `_COUNT`."""
  initials = re.search(r"(?<![a-z])[udlr]{2,}(?![a-wyz])", phrase)
  if initials and _COUNT.search(phrase):
    raise _unclear_count_error(initials[0])
  start = 0
  for count in _COUNT.finditer(phrase):
    yield from _scan_actions(phrase[start : count.start()], known)
    yield count
    start = count.end()
  yield from _scan_actions(phrase[start:], known)


def _scan_actions(text: str, known: Collection[str]) -> Iterator[str]:
  """Yields the actions in a text. The longest match wins, so that `pick up` is not `up`."""
  text = re.sub(_ANY_ARROW, r" \g<0> ", text)
  # `/`, `|` and `-` separate actions, unless an action's own name has punctuation.
  if all(re.fullmatch(r"[\w ]+", name) for name in known):
    text = re.sub(r"[/|]|-(?![\d>])", " ", text)
  words = [word for word in text.split() if word.strip(_DECORATION) or word in known]
  sentences = known.values() if isinstance(known, Mapping) else ()
  longest = max(len(each.replace("_", " ").split()) for each in (*known, *sentences))
  while words:
    runs = ((n, _match_action(" ".join(words[:n]), known)) for n in range(longest, 0, -1))
    length, action = next((run for run in runs if run[1]), (1, None))
    bare = "" if any(map(_is_symbol, words[0])) else normalize_name(words[0])
    if action:
      yield action
    elif re.fullmatch("[udlr]+", bare) and set(_ARROWS) <= set(known):
      yield from (_SHORT[initial] for initial in bare)
    elif re.search(r"\d", bare) or bare in _NUMBERS:
      error = _unknown_action_error(words[0], known)
      raise ValueError(f"{error}; to repeat one, add x2 or `2 times`")
    elif bare not in _FILLERS:
      raise _unknown_action_error(words[0], known)
    del words[:length]


def _apply_counts(items: Sequence[str | re.Match[str]], phrase: str) -> Iterator[tuple[str, int]]:
  """Yields each action with the number of times that it is to be taken.

  A count such as `2 times` precedes its action if the phrase starts with a count. Otherwise it
  follows its action.
  """
  counts = {index: item for index, item in enumerate(items) if not isinstance(item, str)}
  if 0 in counts:
    offset = 1  # A count's index plus this offset is its action's index.
  elif len(items) - 1 in counts or not any(count["either"] for count in counts.values()):
    offset = -1
  else:
    raise _unclear_count_error(phrase.strip())
  for index, count in counts.items():
    before, after = phrase[: count.start()], phrase[count.end() :]
    repeats_a_group = re.search(r"[)\]]\s*$", before) or re.match(r"\s*[(\[]", after)
    if repeats_a_group or index + offset in counts or not 0 <= index + offset < len(items):
      raise _unclear_count_error(phrase.strip())
  for index, item in enumerate(items):
    if isinstance(item, str):
      match = counts.get(index - offset)
      number = match[match.lastgroup or 0] if match else "1"
      yield item, _TIMES.get(number) or int(number)
