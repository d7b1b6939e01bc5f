"""Rows as other trainers and libraries write them."""

import io
import json
import shutil

import numpy as np
import published
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from etils import epath
from PIL import Image
from published import chat

import mvot_jax
from mvot_jax import Text
from mvot_jax.environments.formats import datasets
from mvot_jax.environments.interleaved import dataset
from mvot_jax.environments.interleaved.dataset import Dataset
from mvot_jax.splits import SplitRules


def png(shade, size=(4, 4), kind="PNG"):
  Image.new("RGB", size, (shade,) * 3).save(buffer := io.BytesIO(), kind)
  return buffer.getvalue()


def shown(parts):
  """Each text, and the shade of each picture."""
  found = [x.text.strip() if isinstance(x, Text) else int(x.pixels[0, 0, 0]) for x in parts]
  return [each for each in found if each != ""]


def episodes(problems):
  return [(shown(x.episode.prompt), shown(x.episode.trace)) for x in problems]


@pytest.fixture
def read(tmp_path):
  for shade in (1, 2):
    (tmp_path / f"{shade}.png").write_bytes(png(shade))

  def read(*rows, name="train.jsonl", **options):
    return mvot_jax.read_problems(published.write(rows, tmp_path / name), **options)

  return read


def turn(role, content, **more):
  return {"role": role, "content": content, **more}


@pytest.mark.parametrize(
  "switch", [{"weight": 0}, {"weight": 0.0}, {"loss": False}, {"loss_mask": 0}, {"masked": 1}]
)
def test_a_turn_of_weight_0_is_seen_and_not_learned(switch, read):
  wrong, right = turn("assistant", "5", **switch), turn("assistant", "4", weight=1)
  row = chat("2+2?", wrong, turn("user", "No."), right)
  assert episodes(read(row)) == [(["2+2?\n5\nNo."], ["<answer>4</answer>"])]


@pytest.mark.parametrize(
  "call",
  [
    turn("assistant", None, tool_calls=[{"function": {"name": "get", "arguments": '{"a": 1}'}}]),
    turn("assistant", "", function_call={"name": "get", "arguments": {"a": 1, "b": None}}),
    {"role": "assistant", "tool_calls": '[{"name": "get", "arguments": {"a": 1}}]'},
    {"from": "function_call", "value": '{"name": "get", "arguments": {"a": 1}}'},
  ],
)
def test_a_call_to_a_tool_is_learned_and_stays_in_the_history(call, read):
  words = '<tool_call>{"name": "get", "arguments": {"a": 1}}</tool_call>'
  first, second = read(
    chat("Weather?", call, turn("tool", "rain"), "Wet.", tools=[{"name": "get"}])
  )
  assert first.answer == words
  prompt = f'<tools>[{{"name": "get"}}]</tools>\nWeather?\n{words}\nrain'
  assert episodes([second]) == [([prompt], ["<answer>Wet.</answer>"])]


@pytest.mark.parametrize(
  "row",
  [
    chat("Hi?", "4", system="Be brief."),
    chat(turn("developer", "Be brief."), "Hi?", 4),
    chat(turn("system", "Be brief."), "Hi?", "4", system="Be brief."),
    {"conversations": {"from": ["human", "gpt"], "value": ["Hi?", "4"]}, "System": "Be brief."},
    {"messages": {"role": ["system", "user", "assistant"], "content": ["Be brief.", "Hi?", "4"]}},
  ],
)
def test_a_system_prompt_is_given_wherever_the_row_has_it(row, read):
  assert episodes(read(row)) == [(["Be brief.\nHi?"], ["<answer>4</answer>"])]


@pytest.mark.parametrize(
  "row",
  [
    chat("<image>Hm?", "4", file_name="1.png"),
    chat("<image>Hm?", "4", file_names=["1.png"]),
    {"prompt": "<image>Hm?", "file_name": "1.png", "answer": 4},
    {"prompt": "<image>Hm?", "images": {"bytes": [None], "path": ["1.png"]}, "answer": 4},
    chat([{"type": "image"}, {"type": "text", "text": "<image>\nHm?"}], "4", images=["1.png"]),
    chat([{"type": "text", "text": "<image>Hm?"}, {"type": "image", "image": "1.png"}], "4"),
    chat([{"image": "1.png"}, {"text": "<image>Hm?"}], "4", image="1.png"),
    chat(
      {"content": {"type": ["image", "text"], "text": [None, "Hm?"]}, "role": "user"},
      turn("gpt", "4"),
      image="1.png",
    ),
  ],
)
def test_one_picture_is_given_once_however_the_row_has_it(row, read):
  assert episodes(read(row, name="metadata.jsonl")) == [([1, "Hm?"], ["<answer>4</answer>"])]


def test_an_image_part_and_a_mark_are_two_pictures_if_the_row_lists_two(read):
  row = chat([{"type": "image"}, "or <image>?"], "4", images=["1.png", "2.png"])
  assert shown(read(row)[0].episode.prompt) == [1, "or", 2, "?"]


@pytest.mark.parametrize(
  ("outputs", "columns", "prompt", "trace"),
  [
    (["a", "b"], {"answer": "4"}, [1], ["a", 2, "b", 3, "<answer>4</answer>"]),
    (
      ["a<image_start>", "Answer: 4<image_start>"],
      {},
      [1],
      ["a", 2, "Answer: 4", 3, "<answer>4</answer>"],
    ),
    (["a<image_start>", "b"], {"answer": 4}, [1, 2], ["a", 3, "b\n<answer>4</answer>"]),
    (["a", "b"], {"num_input_images": 2}, [1, 2], ["a", 3, "<answer>b</answer>"]),
  ],
)
def test_no_target_of_a_bagel_row_is_given(outputs, columns, prompt, trace, read):
  row = {"instruction_list": ["Go."], "image_list": [png(1), png(2), png(3)], **columns}
  found = read(row | {"output_text_list": outputs}, name="a.parquet")
  assert episodes(found) == [(["Go.", *prompt], trace)]


def zebra(trace, **pictures):
  row = {"Question": "Go.", "Text Reasoning Trace": trace, "Final Answer": "4"}
  return row | {"problem_image_1": png(1), **pictures}


def test_zebras_numbers_and_unmarked_pictures_are_dropped_as_its_authors_drop_them(read):
  trace = "THOUGHT 0: a <image_start>[reasoning_image_2]<image_end>\n\nTHOUGHT 11: b"
  row = zebra(trace, reasoning_image_1=png(2), reasoning_image_2=png(3, (5000, 10)))
  (problem,) = read(row, name="a.parquet")
  assert episodes([problem]) == [(["Go.", 1], ["a", 3, "b\n<answer>4</answer>"])]
  assert problem.frames[1].shape == (8, 4096, 3)


def test_a_zebra_trace_with_no_mark_at_all_is_one_of_words(read):
  problems = read(zebra("THOUGHT 0: a", reasoning_image_1=png(2)), name="a.parquet")
  assert episodes(problems) == [(["Go.", 1], ["a\n<answer>4</answer>"])]


@pytest.mark.parametrize(
  ("columns", "given"),
  [
    ({"file_name": "report.pdf"}, []),
    ({"file_name": "1.png", "images": ["1.png"]}, [1]),
    ({"file_name": "original.jpg", "images": ["2.png"]}, [2]),
    ({"file_name": "1.png", "images": []}, [1]),
  ],
)
def test_a_file_name_that_only_says_where_a_row_is_from_adds_no_picture(columns, given, read):
  for row in (chat("?", "4"), {"prompt": "?", "answer": "4", "images": []}):
    assert episodes(read(row | columns)) == [(["?", *given], ["<answer>4</answer>"])]


def test_a_calls_arguments_and_its_result_are_kept_whole(read):
  arguments = '{"note": "Answer: 3", "unit": null}'
  calling = turn(
    "assistant", None, tool_calls=[{"function": {"name": "f", "arguments": arguments}}]
  )
  first, second = read(chat("?", calling, turn("tool", {"rain": 1}), turn("assistant", "Wet.")))
  call = f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'
  assert first.answer == call
  assert shown(second.episode.prompt) == [f'?\n{call}\n{{"rain": 1}}']


def nested(depth):
  return '{"image": ' * depth + '"1.png"' + "}" * depth


@pytest.mark.parametrize("field", ["images", "image"], ids=["interleaved", "simple"])
@pytest.mark.parametrize(
  ("picture", "cause"),
  [
    ('"gone.png"', "no such picture"),
    ('"train.jsonl"', "not a picture"),
    ('"1.png', "invalid JSON"),
    (nested(900), "nested too deeply"),
    (nested(9000), "nested too deeply"),
    ("[" * 900 + "]" * 900, "nested too deeply"),
  ],
  ids=range(6),
)
def test_a_broken_row_is_named_and_can_be_skipped(field, picture, cause, read, tmp_path, capsys):
  rows = [
    f'{{"prompt": "?", "answer": 4, "{field}": {x}}}' for x in ('"1.png"', picture, '"2.png"')
  ]
  (path := tmp_path / "train.jsonl").write_text("\n".join(rows))
  with pytest.raises(ValueError, match=f"^{path}, line 2: .*{cause}.*--skip_broken") as caught:
    mvot_jax.read_problems(path)
  assert str(caught.value).count("--skip_broken") == str(caught.value).count("line 2:") == 1
  problems = mvot_jax.read_problems(path, skip_broken=True)
  assert [problem.frames[0][0, 0, 0] for problem in problems] == [1, 2]
  (line,) = capsys.readouterr().err.splitlines()
  assert line.startswith(f"Skipped: {path}, line 2: ") and "--skip_broken" not in line


@pytest.mark.parametrize(
  ("row", "cause"),
  [
    (chat("?", turn("assistant", "4", weight=0.5)), "turn 2: .*'weight' must be 0 or 1"),
    (chat("?", turn("assistant", "4", weight=0)), "no turn of the assistant to learn"),
    (chat("?", turn("bot", "4"), system="Be brief."), "turn 2: unknown role 'bot'"),
    (chat("?", turn("assistant", None)), "turn 2: the field 'content' has the wrong type"),
    ({"messages": {"role": ["user"], "content": ["?", "4"]}}, "not all of one length"),
    (chat(*"?4" * 501), "1,002 turns; the limit is 1,000"),
    ({"question": "?", "solution": "4"}, "no known layout: Zebra-CoT needs .*'question' the 'pro"),
  ],
)
def test_what_cannot_be_honoured_is_refused(row, cause, read):
  with pytest.raises(ValueError, match=cause):
    read(row)


def test_a_folder_of_unknown_columns_gets_the_list_of_layouts(tmp_path):
  published.write([{"text": "a"}], tmp_path / "rows.jsonl")
  with pytest.raises(ValueError, match=r"rows\.jsonl, line 1: the columns text are those of no"):
    mvot_jax.read_problems(tmp_path)


@pytest.mark.parametrize(
  ("name", "named"),
  [
    ("a-000.tar", "WebDataset"),
    ("a.csv", "CSV"),
    ("a.jsonl.gz", "compressed"),
    ("a.pkl", "pickle"),
  ],
)
def test_a_format_that_is_not_read_is_named(name, named, tmp_path):
  (tmp_path / name).write_bytes(b"\xff\0")
  for path in (tmp_path, tmp_path / name):
    with pytest.raises(ValueError, match=f"{name}: it is .*{named}.*which mvot does not read"):
      datasets.read_splits(path)


def json_array(values):
  texts = pa.array(list(map(json.dumps, values)))
  return pa.ExtensionArray.from_storage(pa.json_(), texts)


def write_arrow(table, path):
  with pa.ipc.new_stream(path, table.schema) as writer:
    writer.write_table(table, max_chunksize=2)


@pytest.mark.parametrize(
  ("write", "name"), [(pq.write_table, "a.parquet"), (write_arrow, "a.arrow")]
)
@pytest.mark.parametrize("level", ["content", "turn", "column"])
def test_values_of_the_type_json_are_decoded(write, name, level, tmp_path):
  turns = chat([{"type": "image"}, {"type": "text", "text": "Où?"}], 'Say "4".')["messages"]
  if level == "content":
    roles, contents = ([x[field] for x in turns] for field in ("role", "content"))
    items = pa.StructArray.from_arrays([pa.array(roles), json_array(contents)], ["role", "content"])
  else:
    items = json_array(turns)
  column = json_array([turns]) if level == "column" else pa.ListArray.from_arrays([0, 2], items)
  write(pa.table({"messages": column, "images": [[png(1)]]}), tmp_path / name)
  assert episodes(mvot_jax.read_problems(tmp_path)) == [([1, "Où?"], ['<answer>Say "4".</answer>'])]


def test_a_folder_that_save_to_disk_wrote_is_read_without_its_cache(tmp_path):
  def table(numbers):
    return pa.Table.from_pylist([chat(f"{number}?", str(number)) for number in numbers])

  (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
  for split, numbers in {"train": range(5), "test": range(5, 8)}.items():
    (folder := tmp_path / split).mkdir()
    write_arrow(table(numbers), data := folder / "data-00000-of-00001.arrow")
    write_arrow(table([99]), folder / "cache-1f.arrow")
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": data.name}]}))
    (folder / "dataset_info.json").write_text("{}")
  splits = datasets.read_splits(tmp_path)
  assert ["".join(x.answer for x in splits[split]) for split in ("train", "test")] == [
    "01234",
    "567",
  ]
  assert mvot_jax.read_problems(folder) == mvot_jax.read_problems(tmp_path) == splits["test"]
  data.write_bytes(data.read_bytes()[:-40])
  with pytest.raises(ValueError, match="truncated, or not an Arrow file"):
    mvot_jax.read_problems(tmp_path)


@pytest.mark.parametrize(
  ("train", "is_shown"),
  [
    (chat("<image>Test?", "a", "Thanks.", "b", image="1.png"), [True, True]),
    (chat("Hi?", "a", "Test? <image>", "b", "More?", "c", image="1.png"), [False, True, True]),
    (chat(" Test?\n", "a", system="Be brief.", image="1.png"), [True]),
    (
      chat("Test?", turn("assistant", "a", weight=0), turn("user", "No."), "b", image="1.png"),
      [True],
    ),
    (chat("Test?", "a", image="2.png"), [False]),
    (chat("Hi?", "a", "Why?", "b"), [False, False]),
  ],
)
def test_a_test_prompt_is_found_in_any_turn_that_shows_it(train, is_shown, read):
  held = {problem.key for problem in read(chat("Test?", "x", "Why?", "y", image="1.png"))}
  assert [not held.isdisjoint(problem.shown_keys) for problem in read(train)] == is_shown


def test_tests_cut_by_hash_are_whole_chats_that_no_other_chat_asks_later(tmp_path):
  rng = np.random.default_rng(0)
  rows = [chat(f"{n}?", "a", f"{rng.integers(80)}?", "b", f"Why {n}?", "c") for n in range(80)]
  data = Dataset([epath.Path(published.write(rows, tmp_path / "a.jsonl"))])
  problems = list(data.in_order())
  tests = {x.actions[0].split()[0] for x in problems if data.is_cut_test(x)}
  assert len(tests) * 3 == sum(map(data.is_cut_test, problems)) > 0
  for problem in problems:
    questions = problem.actions[0].splitlines()
    assert data.shows_cut_test(problem) == (not tests.isdisjoint(questions))


def digest_of(folder, rules=SplitRules.DISJOINT):
  return Dataset(datasets.interleaved_files(folder)["train"], rules=rules).digest()


def test_a_sets_digest_covers_its_pictures_and_not_its_place(tmp_path):
  rows = [chat("?", "<image>4", image=f"{n}.bmp") for n in range(40)]
  published.write(rows, (folder := tmp_path / "set") / "train.jsonl")
  for number in range(40):
    (folder / f"{number}.bmp").write_bytes(png(number, (64, 64), "BMP"))
  before = digest_of(folder)
  copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
  (copy / "notes.txt").write_text("Mine.")
  assert digest_of(copy) == before
  edited = Image.open(copy / "37.bmp").copy()
  edited.putpixel((32, 32), (255, 0, 0))
  edited.save(copy / "37.bmp")
  assert digest_of(copy) != before
  assert digest_of(copy, SplitRules.ORIGINAL) == digest_of(folder, SplitRules.ORIGINAL)


@pytest.mark.parametrize("name", ["train.jsonl", "data/train.parquet"])
def test_a_huge_sets_digest_covers_each_picture_beyond_its_sample(name, tmp_path, monkeypatch):
  monkeypatch.setattr(dataset, "_SEARCHED_ROWS", 2)
  published.write([chat("?", "<image>4", images=[f"{n}.png"]) for n in range(9)], tmp_path / name)
  for number in range(9):
    (tmp_path / f"{number}.png").write_bytes(png(100))
  found = {digest_of(tmp_path), digest_of(tmp_path)}
  for number in range(9):
    (tmp_path / f"{number}.png").write_bytes(png(101))
    found.add(digest_of(tmp_path))
  assert len(found) == 10


def test_a_sets_digest_covers_the_middle_of_a_file(tmp_path):
  def digest(word):
    padding = [chat("?", "4", notes="x" * 2**20)]
    published.write([*padding, chat("?", word), *padding], tmp_path / "train.jsonl")
    return digest_of(tmp_path)

  assert digest("yes") != digest("no!")


def test_a_run_of_version_0_2_gets_the_rows_that_it_began_with(fixtures):
  folder = fixtures / "rows_0_2"
  expected = json.loads((folder / "expected.txt").read_text())
  found = {}
  for split, paths in datasets.interleaved_files(folder, rules=SplitRules.ORIGINAL).items():
    data = Dataset(paths, skip_broken=True, rules=SplitRules.ORIGINAL)
    rows = [[x.id, x.key, shown(x.episode.parts)] for x in data.in_order() if not x.flaw]
    found[split] = {"digest": data.digest(), "rows": rows}
  assert found == expected
