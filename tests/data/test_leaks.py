"""No test or validation prompt is trained on. Prompts are compared by their words and pixels."""

import contextlib
import itertools
import json
import re
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import mvot_jax
from mvot_jax import commands
from mvot_jax.data import streams
from mvot_jax.experiments.train import set_up
from mvot_jax.splits import SplitRules

SEEDS = range(40)
COLOURS = [(200, 0, 0), (0, 0, 200)]
# The train file, and then names for the rows that must not be trained on.
NAMINGS = [
  ("train.jsonl", "test.jsonl", "validation.jsonl"),
  ("train.jsonl", "heldout.jsonl", "dev.jsonl"),
  ("train_data/a.jsonl", "test_data/a.jsonl", "val_data/a.jsonl"),
  ("train/iq_test_puzzles.jsonl", "test/a.jsonl", "valid/training_notes.jsonl"),
  tuple(f"data/{split}-00000-of-00001.parquet" for split in ("train", "evaluation", "validation")),
]


class Question(NamedTuple):
  words: str
  colour: tuple[int, ...]


def picture_name(question):
  return f"{question.colour[0]}.png"


def chat_row(chat):
  messages = []
  for question in chat:
    messages.append({"role": "user", "content": f"{question.words} <image>"})
    messages.append({"role": "assistant", "content": "Answer: few"})
  return {"messages": messages, "images": [picture_name(question) for question in chat]}


def simple_row(chat):
  (question,) = chat
  return {"prompt": question.words, "image": picture_name(question), "answer": "few"}


def write(path, rows):
  path.parent.mkdir(parents=True, exist_ok=True)
  for colour in COLOURS:
    Image.new("RGB", (8, 8), colour).save(path.parent / picture_name(Question("", colour)))
  if path.suffix == ".parquet":
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
  else:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def prompts_of(chat):
  """Returns the prompt of each turn: all the questions so far."""
  return {tuple(chat[: count + 1]) for count in range(len(chat))}


def chat_of(problem):
  """Reads the questions back from what a model is given."""
  given = problem.frames[:1]
  if problem.episode:
    given = [part.pixels for part in problem.episode.prompt if isinstance(part, mvot_jax.Image)]
  words = re.findall(r"How many of \d+\?", " ".join(problem.actions))
  colours = [tuple(picture[0, 0].tolist()) for picture in given]
  return tuple(Question(*pair) for pair in zip(words, colours, strict=True))


def random_part(rng, folder):
  """Writes a dataset. Returns its path, its training chats, and those of its other files."""
  is_simple = rng.random() < 0.25

  def chats(count):
    turns = [1] * count if is_simple else rng.integers(1, 4, count)
    draws = [zip(rng.integers(20, size=n), rng.integers(2, size=n), strict=True) for n in turns]
    return [tuple(Question(f"How many of {n}?", COLOURS[c]) for n, c in each) for each in draws]

  train_name, *other_names = NAMINGS[0 if is_simple else rng.integers(len(NAMINGS))]
  row, train, held = simple_row if is_simple else chat_row, chats(16), []
  write(folder / train_name, list(map(row, train)))
  for name in other_names:
    if rng.random() < 0.6:
      held += (rows := chats(2))
      write(folder / name, list(map(row, rows)))
  return folder, train, held


def random_run(seed, folder, rules):
  """Returns the prompts that training shows, those that it must not, and the chats on offer."""
  rng = np.random.default_rng(seed)
  parts = [random_part(rng, folder / f"part{n}") for n in range(rng.integers(1, 4))]
  paths, train, held = zip(*parts, strict=True)
  if rules == SplitRules.ORIGINAL:
    (folder / "run/checkpoints").mkdir(parents=True)
    record = {"format_version": 1, "settings": {"task": "interleaved-data"}}
    (folder / "run/train.settings.json").write_text(json.dumps(record))
  data = {"mix": ",".join(map(str, paths))} if len(paths) > 1 else {"data": paths[0]}
  kind = commands.RunJob if rng.random() < 0.7 else commands.TrainJob
  setup = set_up(kind(**data, method="direct", seed=seed, out=folder / "run"))
  forbidden = {prompt for chats in held for chat in chats for prompt in prompts_of(chat)}
  for source in setup.source.parts:
    forbidden |= set(map(chat_of, [*source.tests(100), *source.validation]))
  drawn = itertools.islice(setup.source.read(rng), 200 * len(paths))
  different = {(problem.place, problem.id, problem.key): problem for problem in drawn}
  shown = {prompt for problem in different.values() for prompt in prompts_of(chat_of(problem))}
  return shown, forbidden, [chat for chats in train for chat in chats]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_test_or_validation_prompt_is_in_the_training_stream(seed, tmp_path):
  shown, forbidden, offered = random_run(seed, tmp_path, SplitRules.DISJOINT)
  assert not shown & forbidden
  asked = {question for prompt in forbidden for question in prompt}
  assert {chat[:1] for chat in offered if asked.isdisjoint(chat)} <= shown


def test_the_original_rules_fail_that_test(tmp_path):
  leaky = 0
  for seed in SEEDS[:12]:
    with contextlib.suppress(ValueError):  # They take some train files for test files.
      shown, forbidden, _ = random_run(seed, tmp_path / str(seed), SplitRules.ORIGINAL)
      leaky += bool(shown & forbidden)
  assert leaky >= 5


@pytest.mark.parametrize("searched_rows", [1000, 0])
def test_tests_that_are_cut_by_hash_are_kept_out_of_the_other_parts(
  tmp_path, monkeypatch, searched_rows
):
  monkeypatch.setattr(streams, "_SEARCHED_ROWS", searched_rows)
  rows = [chat_row([Question(f"How many of {n}?", COLOURS[0])]) for n in range(61)]
  write(tmp_path / "a/train.jsonl", rows[:60])
  write(tmp_path / "b/train.jsonl", rows[:60])
  write(tmp_path / "b/test.jsonl", rows[60:])
  setup = set_up(commands.RunJob(mix=f"{tmp_path}/a,{tmp_path}/b", out=tmp_path / "run"))
  tests = set(map(chat_of, setup.source.parts[0].tests(100)))
  drawn = itertools.islice(setup.source.read(np.random.default_rng(0)), 240)
  trained = set(map(chat_of, drawn))
  assert tests and not tests & trained and len(tests | trained) == 60


def test_a_simple_file_of_no_split_is_kept_out_of_an_interleaved_part(tmp_path):
  chats = [[Question(f"How many of {n}?", COLOURS[0])] for n in range(12)]
  for name, rows in {"train": chats[:8], "test": chats[8:9], "heldout": chats[9:10]}.items():
    write(tmp_path / f"a/{name}.jsonl", list(map(simple_row, rows)))
  write(tmp_path / "b/train.jsonl", list(map(chat_row, chats[8:])))
  job = commands.TrainJob(mix=f"{tmp_path}/a,{tmp_path}/b", method="direct", out=tmp_path / "run")
  trained = set_up(job).source.parts[1].sample(0, 4)
  assert set(map(chat_of, trained)) == set(map(tuple, chats[10:]))


def test_a_simulator_and_a_stored_dataset_keep_each_others_tests_out(mvot, tmp_path):
  def prompts(problems):
    return {(x.frames[0].tobytes(), x.executed) for x in problems}

  mvot("generate", task="frozenlake", sizes=3, count=200, out=(data := tmp_path / "lakes"))
  # Someone has split it anew, so its files no longer agree with the hash.
  train, test = ((data / f"{split}.jsonl").read_text() for split in ("train", "test"))
  (data / "train.jsonl").write_text(train + test)
  (data / "test.jsonl").write_text("".join(train.splitlines(keepends=True)[:150]))
  setup = set_up(commands.RunJob(mix=f"frozenlake,{data}", out=tmp_path / "run"))
  fresh, stored = setup.source.parts
  assert prompts(stored.stored) == prompts(mvot_jax.read_problems(data / "train.jsonl")[150:160])
  assert not prompts(fresh.sample(0, 500)) & prompts(mvot_jax.read_problems(data))


def test_a_file_of_chats_is_held_out_of_simple_json_lines(tmp_path):
  chats = [[Question(f"How many of {n}?", COLOURS[0])] for n in range(6)]
  for name, rows in {"train": chats[:4], "val": chats[4:5], "test": chats[5:]}.items():
    write(tmp_path / f"a/{name}.jsonl", list(map(simple_row, rows)))
  write(held := tmp_path / "held.jsonl", [chat_row(chats[0])])
  job = commands.TrainJob(data=tmp_path / "a", hold_out=str(held), method="direct", out=tmp_path)
  assert set(map(chat_of, set_up(job).source.stored)) == set(map(tuple, chats[1:4]))


def test_a_line_break_does_not_make_another_prompt_of_a_simple_test(tmp_path):
  prompts = {"train": ["How many\nof 1?", "Why?"], "val": ["Who?"], "test": ["How many of 1?"]}
  for name, texts in prompts.items():
    write(tmp_path / f"a/{name}.jsonl", [simple_row([Question(x, COLOURS[0])]) for x in texts])
  job = commands.TrainJob(data=tmp_path / "a", method="direct", out=tmp_path)
  assert [problem.actions for problem in set_up(job).source.stored] == [("Why?",)]


def test_the_refusal_of_a_run_with_no_row_left_names_the_held_out_file(tmp_path):
  first, second = (Question(f"How many of {n}?", COLOURS[0]) for n in range(2))
  write(tmp_path / "a/train.jsonl", [chat_row([first, second])])
  write(tmp_path / "a/source.jsonl", [chat_row([first])])
  with pytest.raises(ValueError, match=r"no prompt of source\.jsonl is trained on"):
    set_up(commands.TrainJob(data=tmp_path / "a", out=tmp_path))
