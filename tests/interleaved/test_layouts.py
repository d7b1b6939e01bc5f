import collections
import io
import itertools
import json

import numpy as np
import published
import pytest
from etils import epath
from PIL import Image as PILImage

import mvot_jax
from mvot_jax import Image, Text
from mvot_jax.data.streams import StreamedData
from mvot_jax.environments.formats import tables
from mvot_jax.environments.interleaved import dataset, discovery
from mvot_jax.splits import SplitRules


def pixels(data):
  return np.asarray(PILImage.open(io.BytesIO(data)).convert("RGB")).tolist()


def contents(parts):
  return [x.text.strip() if isinstance(x, Text) else x.pixels.tolist() for x in parts]


def read_rows(rows, tmp_path, name="train.jsonl"):
  return mvot_jax.read_problems(published.write(rows, tmp_path / name))


@pytest.mark.parametrize("layout", published.LAYOUTS)
def test_every_layout_gives_the_same_episodes(layout, tmp_path):
  published.write_set(layout, tmp_path / "subset")
  for problem, true in zip(mvot_jax.read_problems(tmp_path), published.examples(), strict=True):
    episode = problem.episode
    assert contents(episode.prompt) == [true.question, *map(pixels, true.given)]
    *steps, last = contents(episode.trace)
    assert (steps[::2], steps[1::2]) == (true.thoughts[:-1], list(map(pixels, true.drawn)))
    assert last == f"{true.thoughts[-1]}\n<answer>{true.answer}</answer>"
    assert problem.answer == episode.answer == true.answer
    assert [x.generated for x in episode.parts] == [x in episode.trace for x in episode.parts]
    assert not any(episode.before(n).answer for n in range(1, len(episode.parts)))


def test_zebras_marks_give_the_order_and_thinkmorphs_numbers_pass_nine(tmp_path):
  drawn = [published.picture(colour, n) for colour in published.COLOURS for n in range(3)]
  true = published.Example("Go.", drawn[:1], list("abcdefghijklm"), drawn, "7")
  for layout in ("zebra", "thinkmorph"):
    (problem,) = mvot_jax.read_problems(published.write_set(layout, tmp_path / layout, [true]))
    assert contents(problem.episode.trace[1::2]) == list(map(pixels, drawn))


def test_cot_takes_the_trace_in_words_and_direct_the_answer(tmp_path):
  def learned(layout, method):
    problems = mvot_jax.read_problems(published.write_set(layout, tmp_path / layout))
    model = mvot_jax.new_model(problems, method=method, width=8, layers=1, heads=2)
    (part,) = model.episode(problems[1]).trace
    return part.text

  assert learned("thinkmorph", "cot") == "In words alone.\n<answer>yes</answer>"
  assert learned("zebra", "cot") == "Turn the first.\nThey do.\n<answer>yes</answer>"
  assert learned("zebra", "direct") == "<answer>yes</answer>"


def test_each_turn_of_the_assistant_is_a_problem_with_all_before_it_given(tmp_path):
  said = ["Be brief.", "One?", "I count. The answer is 1.", "Two?", "two"]
  roles = ["system", "user", "assistant", "user", "assistant"]
  turns = [{"role": role, "content": text} for role, text in zip(roles, said, strict=True)]
  first, second = read_rows([{"messages": turns}], tmp_path)
  assert (first.answer, second.answer) == ("1", "two")
  assert first.key != second.key
  assert contents(first.episode.prompt) == ["Be brief.\nOne?"]
  assert contents(second.episode.parts) == ["\n".join(said[:4]), "<answer>two</answer>"]


@pytest.mark.parametrize(
  "saved",
  [
    lambda rows: "\ufeff" + "".join(json.dumps(row) + "\r\n\r\n" for row in rows),
    lambda rows: json.dumps(rows),
    lambda rows: json.dumps(rows, indent=2),
    lambda rows: "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]",
    lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
    lambda rows: "\r".join(json.dumps(row, ensure_ascii=False) for row in rows),
  ],
)
def test_a_file_as_users_save_it_reads_as_a_clean_one(saved, tmp_path):
  clean = read_rows(rows := published.rows_of("conversations", tmp_path), tmp_path)
  (tmp_path / "other.json").write_bytes(saved(rows).encode())
  found = mvot_jax.read_problems(tmp_path / "other.json")
  assert [contents(x.episode.parts) for x in found] == [contents(x.episode.parts) for x in clean]


def changed(**fields):
  return lambda row: row | fields


@pytest.mark.parametrize(
  ("layout", "change", "cause"),
  [
    ("zebra", changed(reasoning_image_2=None), "marks the picture reasoning_image_2, which is"),
    ("zebra", changed(**{"Text Reasoning Trace": "<image 1>"}), "the place of reasoning_image_1"),
    ("zebra", changed(**{"Final Answer": None}), "'final answer' has the wrong type"),
    ("zebra", changed(problem_image_2={"bytes": None, "path": "gone.png"}), "no such picture"),
    ("zebra", changed(problem_image_2={"bytes": b"junk", "path": None}), "problem_image_2: trunc"),
    ("thinkmorph", changed(problem_image_0=None), "problem_image_0 is missing"),
    ("bagel", changed(image_list=[b"x"]), "image_list has 1"),
    ("messages", changed(images=[]), "turn 1: a picture is missing"),
    ("conversations", changed(image=["https://example.invalid/a.png"] * 4), "none is fetched"),
    ("conversations", changed(conversations=[{"from": "bot", "value": ""}]), "unknown role 'bot'"),
    ("inline", changed(messages=[{"role": "user", "content": "Hm?"}]), "no turn of the assistant"),
    ("steps", changed(steps=[{"txt": "So."}]), "step 1: unknown field 'txt'"),
    ("bagel", changed(output_text_list=["a<image_start>"]), "have 1 <image_start>"),
    ("steps", changed(prompt="x" * 200_001), "the limits are 200,000"),
  ],
)
def test_a_bad_row_is_named_with_its_file_and_cause(layout, change, cause, tmp_path):
  rows = published.rows_of(layout, tmp_path)
  rows[1] = change(rows[1])
  path = published.write(rows, published.write_set(layout, tmp_path))
  with pytest.raises(ValueError, match="--skip_broken") as caught:
    mvot_jax.read_problems(path)
  line = str(caught.value)
  assert f"{path}, {'row' if path.suffix == '.parquet' else 'line'} 2: " in line and cause in line


def test_every_command_that_reads_rows_stops_at_a_bad_one_in_one_line(
  tmp_path, fixtures, mvot_error
):
  rows = published.rows_of("zebra", tmp_path)
  rows[1]["reasoning_image_2"] = None
  path = published.write(rows, tmp_path / "train.parquet")
  for command in ("train", "show", "evaluate"):
    flags = {"model": fixtures / "v8/model"} if command == "evaluate" else {}
    line = mvot_error(command, data=path, out=tmp_path / command, **flags)
    assert f"{path}, row 2: " in line and "--skip_broken" in line


def test_a_wrong_column_a_cut_line_and_a_cut_file_are_named(tmp_path):
  rows = published.rows_of("zebra", tmp_path)
  misspelt = [
    {key.replace("Final Answer", "final_answer"): x for key, x in r.items()} for r in rows
  ]
  with pytest.raises(ValueError, match=r"row 1: .*'final answer' is missing; is it 'final_answer'"):
    read_rows(misspelt, tmp_path, "a.parquet")
  with pytest.raises(ValueError, match="row 1: the columns text are those of no known layout"):
    read_rows([{"text": "a"}], tmp_path, "a.parquet")
  (path := tmp_path / "a.parquet").write_bytes(path.read_bytes()[:-9])
  with pytest.raises(ValueError, match=r"a\.parquet: truncated, or not a parquet file"):
    mvot_jax.read_problems(path)
  (path := published.write_set("inline", tmp_path)).write_text(path.read_text()[40:])
  with pytest.raises(ValueError, match="line 1: truncated or invalid JSON"):
    mvot_jax.read_problems(path)


def numbered(numbers):
  turns = ([{"from": "human", "value": f"{n}?"}, {"from": "gpt", "value": str(n)}] for n in numbers)
  return [{"conversations": each} for each in turns]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_stream_has_each_row_once_an_epoch_from_wherever_it_starts(suffix, tmp_path, monkeypatch):
  monkeypatch.setattr(tables, "_BLOCK_ROWS", 3)
  options = {"row_group_size": 20} if suffix == "parquet" else {}
  for shard, numbers in enumerate([range(47), range(47, 47), range(47, 130)]):
    if numbers:
      published.write(numbered(numbers), tmp_path / f"train-{shard}.{suffix}", **options)
  paths = discovery.find(epath.Path(tmp_path))["train"]

  def answers(first, count):
    stream = dataset.Dataset(paths).shuffled(seed=1, first=first)
    return [int(problem.answer) for problem in itertools.islice(stream, count)]

  whole = answers(0, 260)
  assert sorted(whole[:130]) == sorted(whole[130:]) == list(range(130))
  assert whole[:130] != whole[130:] and whole[:10] != sorted(whole[:10])
  for first in np.random.default_rng(0).integers(220, size=8).tolist():
    assert answers(first, 40) == whole[first : first + 40]


def test_a_stream_reads_only_the_blocks_that_it_needs(tmp_path, monkeypatch):
  published.write(numbered(range(5000)), tmp_path / "train.parquet", row_group_size=10)
  data, read = dataset.Dataset([epath.Path(tmp_path / "train.parquet")]), collections.Counter()
  original = tables._Parquet.rows
  monkeypatch.setattr(tables._Parquet, "rows", lambda x, n: read.update([n]) or original(x, n))
  assert len(list(itertools.islice(data.shuffled(0, 2400), 100))) == 100
  assert len(read) == read.total() == 16


def test_no_test_row_is_trained_on(tmp_path):
  def splits(needs_tests):
    files = discovery.find(epath.Path(tmp_path))
    corpus = StreamedData(files, needs_tests).source(0)
    train = itertools.islice(corpus.read(np.random.default_rng(0)), 200)
    return ({int(problem.answer) for problem in each} for each in (train, corpus.tests(100)))

  published.write(numbered(range(100)), tmp_path / "data/train-00000-of-00001.parquet")
  assert list(splits(False)) == [set(range(100)), set()]
  train, test = splits(True)
  assert 3 < len(test) < 20 and train == set(range(100)) - test
  published.write(numbered(range(90, 110)), tmp_path / "data/test-00000-of-00001.parquet")
  assert list(splits(True)) == [set(range(90)), set(range(90, 110))]
  assert len(mvot_jax.read_problems(tmp_path)) == 20


def test_a_prompt_holds_nothing_of_the_trace(tmp_path):
  problems = mvot_jax.read_problems(published.write_set("zebra", tmp_path))
  model = mvot_jax.new_model(problems, width=8, layers=1, heads=2)
  given = [part.pixels for part in problems[1].episode.prompt if isinstance(part, Image)]
  start = model.prompt(given, problems[1].actions)
  assert contents(start.parts) == contents(model.episode(problems[1]).prompt) and not start.notes
  assert contents(model.prompt(given, "A <image> or?").parts)[::2] == ["A", "or?"]


@pytest.mark.parametrize(
  ("reply", "thought", "answer"),
  [
    (
      "The answer is not plain. So the answer is 4.",
      "The answer is not plain. So the answer is 4.",
      "4",
    ),
    ("**Final Answer:** B", "**Final Answer:** B", "B"),
    ("Think.\nAnswer:\nB", "Think.\nAnswer:\nB", "B"),
    ("<think>b</think>4", "b", "4"),
    ("The answer is hard.\nLet me see.", "", "The answer is hard.\nLet me see."),
  ],
)
def test_the_answer_of_a_chat_is_found(reply, thought, answer, tmp_path):
  turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": reply}]
  (problem,) = read_rows([{"prompt": "?", "messages": turns, "answer": ""}], tmp_path)
  assert contents(problem.episode.trace) == [f"{thought}\n<answer>{answer}</answer>".strip()]


def test_pictures_that_are_both_inline_and_listed_stay_where_their_turns_have_them(tmp_path):
  true, (row, *_) = published.examples()[0], published.rows_of("inline", tmp_path)
  row["images"] = published.rows_of("conversations", tmp_path)[0]["image"]
  (problem,) = read_rows([row], tmp_path)
  assert contents(problem.episode.prompt) == [true.question, *map(pixels, true.given)]


def test_files_of_either_kind_go_to_the_splits_that_their_names_give(tmp_path):
  names = ["iq_test/a.parquet", "testmini-0.parquet", "train_test_split_test.jsonl", "val/b.jsonl"]
  for name in names:
    published.write(numbered([1]), tmp_path / name)
  published.write([{"step": 1}], tmp_path / "run/train.jsonl")
  found = discovery.find(epath.Path(tmp_path), SplitRules.ORIGINAL)
  assert {split: [x.name for x in each] for split, each in found.items()} == {
    "train": ["a.parquet"],
    "test": names[1:3],
    "validation": ["b.jsonl"],
  }
