"""A row of an interleaved dataset as problems, whose traces have words round each picture."""

import dataclasses
import itertools
import operator
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from etils import epath

from mvot_jax.environments import files
from mvot_jax.environments.interleaved import keys, layouts, pictures
from mvot_jax.environments.interleaved.pictures import Picture
from mvot_jax.environments.interleaved.tables import Row
from mvot_jax.environments.protocol import Problem, Wording
from mvot_jax.environments.simulation import LazyFrames
from mvot_jax.environments.split_rules import SplitRules
from mvot_jax.episode import CLOSE_ANSWER, OPEN_ANSWER, Episode, Image, Part, Text, verdict

NAME = "interleaved-data"
WORDING = Wording(instruction="", actions={}, ending="", before_picture="")
RULES = ""
MAX_ACTIONS = 32  # Pictures in a trace, or as many as the training data is seen to have.
MAX_CHARACTERS, MAX_PICTURES = 200_000, 1000  # Of a row.

_TAGGED = re.compile(f"{OPEN_ANSWER}((?:(?!{OPEN_ANSWER}).)*?){CLOSE_ANSWER}", re.DOTALL)
_STATED = re.compile(r"(?is).*(?:the (?:final )?answer is|answer\**:)[:*\s]*([^\n]+?)[*.\s]*")
_THINK = re.compile(r"\s*</?think>\s*")

Item = str | Picture


def problems_of(row: Row, path: epath.Path, rules: SplitRules) -> list[Problem]:
  """One for each turn of the assistant, which is given all that came before it."""
  with files.within(row.place):
    layout, record = layouts.layout_of(stored := row.record()), layouts.lowered(stored)
    conversation, turns = layout.read(record), []
    for is_generated, same in itertools.groupby(conversation.turns, lambda turn: turn.generated):
      turns.append((is_generated, [_read(x, row, path) for turn in same for x in turn.items]))
    _check(turns)
  own_id = next((x for x in map(record.get, ("id", "pid")) if x is not None), None)
  name = f"{path.stem}-{row.number}" if own_id is None else str(own_id)
  replies = [index for index, (is_generated, _) in enumerate(turns) if is_generated]
  problems, questions, shown = list[Problem](), list[keys.Question](), set[str]()
  for number, index in enumerate(replies, 1):
    stated = conversation.answer if index == replies[-1] else None
    prompt = [item for _, items in turns[:index] for item in items]
    with files.within(row.place):
      episode = _episode(prompt, turns[index][1], stated, conversation.words_alone)
    if rules == SplitRules.ORIGINAL:
      key = keys.original_key([x for is_own, items in turns if not is_own for x in items])
    else:
      questions.append(keys.Question.of(turns[index - 1][1]))
      key = keys.key_of(questions)
      shown |= keys.keys_ending_at(questions, ())
    problem = _problem(episode, name + f"-{number}" * (len(replies) > 1), key, row.place)
    opening = problems[0].key if problems else key
    problems.append(dataclasses.replace(problem, opening_key=opening, inner_keys=frozenset(shown)))
  return problems


def broken(row: Row, cause: str) -> Problem:
  empty = _problem(Episode(()), row.place, row.place, row.place)
  return dataclasses.replace(empty, flaw=cause.removeprefix(f"{row.place}: "))


def prompt_parts(items: Iterable[str | Image]) -> list[Part]:
  """It starts with words, as every prompt does."""
  parts = [Text(_line(x)) if isinstance(x, str) else x for x in _alternating(items)]
  return [part for n, part in enumerate(parts) if not n or part != Text("\n")]


def _read(item: layouts.Item, row: Row, path: epath.Path) -> Item:
  if isinstance(item, str):
    item.encode()  # JSON can spell half of a surrogate pair, which nothing can store.
    return item
  with files.within(item.field):
    return Picture(f"{row.place}: {item.field}", pictures.content_of(item.value, path.parent))


def _check(turns: Sequence[tuple[bool, Sequence[Item]]]) -> None:
  items = [item for _, each in turns for item in each]
  texts = [item for item in items if isinstance(item, str)]
  if (length := sum(map(len, texts))) > MAX_CHARACTERS or len(items) - len(texts) > MAX_PICTURES:
    raise ValueError(
      f"it has {length:,} characters and {len(items) - len(texts):,} pictures; the limits are "
      f"{MAX_CHARACTERS:,} and {MAX_PICTURES:,}"
    )
  if turns[0][0] or not any(not isinstance(x, str) or x.strip() for x in turns[0][1]):
    raise ValueError("it has no question")
  if len(turns) < 2:
    raise ValueError("it has no turn of the assistant")


def _episode(
  prompt: Sequence[Item], reply: Sequence[Item], stated: str | None, words_alone: str | None
) -> Episode:
  given = prompt_parts(x if isinstance(x, str) else Image(x, step=0) for x in prompt)
  *steps, last = _alternating(x if isinstance(x, str) else Image(x) for x in reply)
  earlier = [tag for x in steps if isinstance(x, str) for tag in _TAGGED.findall(x)]
  if stated is None and earlier and not _TAGGED.search(str(last)):
    stated = earlier[-1]
  last, answer = _without_answer(str(last), stated)
  steps = [_plain(x) if isinstance(x, str) else x for x in steps]
  if not (answer or steps or last):
    raise ValueError("it has neither a trace nor an answer")
  trace: list[Part] = [
    Text(_line(x), generated=True)
    if isinstance(x, str)
    else Image(x.source, generated=True, step=(index + 1) // 2)
    for index, x in enumerate(steps)
  ]
  trace.append(Text((last and _line(last)) + verdict(answer, tags=True), generated=True))
  thoughts = _without_answer(_tidy(words_alone), answer)[0] if words_alone else None
  if thoughts is None:
    thoughts = "\n".join(filter(None, [*(x for x in steps if isinstance(x, str)), last]))
  notes = {"words_alone": (thoughts and _line(thoughts)) + verdict(answer, tags=True)}
  return Episode((*given, *trace), prompt_length=len(given), notes=notes, answer_tags=True)


def _without_answer(text: str, stated: str | None) -> tuple[str, str]:
  """The last thought, and the answer: all that follows the thinking, unless less is marked."""
  if tagged := _TAGGED.findall(text):
    text, answer = _TAGGED.sub("", text), tagged[-1]
  elif stated is not None:
    answer = stated
  elif found := _STATED.fullmatch(_plain(text)):
    answer = found[1]
  else:
    text, _, answer = text.rpartition("</think>")
  answer = _tidy(answer if stated is None else stated)
  return _plain(text), answer.replace(OPEN_ANSWER, "").replace(CLOSE_ANSWER, "").strip()


def _plain(text: str) -> str:
  return "\n".join(filter(None, _THINK.split(text))).strip()


def _alternating(items: Iterable[str | Image]) -> Iterator[str | Image]:
  """Words that follow words are joined, and there are words, if only none, round each picture."""
  words = list[str]()
  for item in items:
    if isinstance(item, str):
      words += filter(None, [_tidy(item)])
    else:
      yield from ("\n".join(words), item)
      words = []
  yield "\n".join(words)


def _line(text: str) -> str:
  """A context may leave out the picture between two texts, and only this then parts them."""
  return f"{text}\n"


def _tidy(text: str) -> str:
  return unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip()


def _problem(episode: Episode, name: str, key: str, place: str) -> keys.RowProblem:
  images = [part for part in episode.parts if isinstance(part, Image)]
  question = (x.text if isinstance(x, Text) else layouts.IMAGE_MARK for x in episode.prompt)
  return keys.RowProblem(
    id=name,
    task=NAME,
    key=key,
    opening_key=key,
    actions=("".join(question),),
    answer=episode.answer or "",
    frames=LazyFrames(operator.attrgetter("pixels"), images),
    captions=("",) * len(images),
    step_words=tuple(x.text.strip() for x in episode.trace[:-1] if isinstance(x, Text)),
    episode=episode,
    place=place,
  )
