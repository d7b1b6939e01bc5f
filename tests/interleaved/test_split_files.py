"""Which files of a folder are trained on, and which are scored."""

import json

import numpy as np
import published
import pytest
from etils import epath
from PIL import Image

import mvot_jax
from mvot_jax.environments.formats import datasets, split_files
from mvot_jax.splits import SplitRules
from mvot_jax.training import vq_images


def divided(names, root):
  paths = [epath.Path(root) / name for name in names]
  splits = split_files.divide(paths, epath.Path(root))
  return {names[paths.index(path)]: split for split, each in splits.items() for path in each}


@pytest.mark.parametrize(
  "expected",
  [
    {"train_data/a.jsonl": "train", "test_data/a.jsonl": "test", "my-val-2/a.jsonl": "validation"},
    {
      "data/train-00000-of-00001.parquet": "train",
      "data/evaluation-00000-of-00001.parquet": "test",
    },
    {"a.jsonl": "train", "eval.jsonl": "test"},
    {"training.jsonl": "train", "eval.jsonl": "validation", "Test1.jsonl": "test"},
    {"train.jsonl": "train", "heldout.jsonl": "test", "hard.jsonl": "other"},
    {"data.jsonl": "train", "held_out.jsonl": "other", "testset.jsonl": "test"},
    {"myTrainRows.jsonl": "train", "myTestRows.jsonl": "test", "latest.jsonl": "other"},
    {"contest.jsonl": "train", "devices.jsonl": "train"},
    {"train/iq_test_puzzles.parquet": "train", "train/train-0.parquet": "train"},
    {"train_data/iq_test.parquet": "train", "test_data/train.parquet": "test"},
    {"train/train.jsonl": "train", "train/val.jsonl": "validation", "test/train/a.jsonl": "test"},
    {"iq_test/train-00000-of-00002.parquet": "train", "iq_test/test-0.parquet": "test"},
    {"training_runs/a_train.jsonl": "train", "training_runs/a_test.jsonl": "test"},
    {"training_data/a_train.jsonl": "train", "training_data/a_test.jsonl": "test"},
    {"train_test_split_train.jsonl": "train", "test_not_in_train.jsonl": "test"},
    {"chess/a.parquet": "train", "iq_test/a.parquet": "test"},
  ],
)
def test_names_give_the_splits(expected, tmp_path):
  assert divided(list(expected), tmp_path) == expected


def test_a_file_of_all_rows_is_neither_trained_on_nor_held_out(tmp_path):
  assert divided(["train.jsonl", "all.jsonl"], tmp_path) == {"train.jsonl": "train"}


@pytest.mark.parametrize(
  ("configs", "expected"),
  [
    (
      "- config_name: default\n  data_files:\n  - {split: train, path: 'x/a-*'}\n"
      "  - {split: test, path: [x/b-0.jsonl]}\n- {config_name: more, data_files: c.jsonl}",
      {"x/a-0.jsonl": "train", "x/b-0.jsonl": "test", "val.jsonl": "other"},
    ),
    (
      "- {config_name: one, data_files: [{split: train, path: '**/[a-c]*'}]}\n"
      "- {config_name: two, data_dir: x, data_files: [{split: challenge, path: 'b-?.jsonl'}, "
      "{split: test_hard, path: ./a-0.jsonl}]}",
      {"x/a-0.jsonl": "test", "x/b-0.jsonl": "other", "c.jsonl": "train", "val.jsonl": "other"},
    ),
    (
      "- {config_name: one, data_dir: x}",
      {"x/a-0.jsonl": "train", "x/b-0.jsonl": "train", "val.jsonl": "other"},
    ),
    (
      "- data_files: [{split: challenge, path: c.jsonl}, {split: train, path: '**'}]",
      {"x/a-0.jsonl": "train", "x/b-0.jsonl": "train", "c.jsonl": "other"}
      | {"val.jsonl": "validation"},
    ),
    (
      "- {config_name: main, data_files: [c.jsonl, {split: train, path: val.jsonl}]}\n"
      "- {config_name: test, data_files: [{split: train, path: x/}]}",
      {"x/a-0.jsonl": "test", "x/b-0.jsonl": "test", "c.jsonl": "other", "val.jsonl": "train"},
    ),
  ],
)
def test_a_readmes_configs_give_the_splits(configs, expected, tmp_path):
  card = f"\ufeff---\nlicense: mit\nconfigs:\n{configs}\n---\n# A set\n".replace("\n", "\r\n")
  (tmp_path / "README.md").write_bytes(card.encode())
  assert divided(["x/a-0.jsonl", "x/b-0.jsonl", "c.jsonl", "val.jsonl"], tmp_path) == expected


@pytest.mark.parametrize("configs", ["[", "[{data_files: [{split: test}]}]", "[{data_files: [3]}]"])
def test_configs_that_cannot_be_read_are_refused(configs, tmp_path):
  (tmp_path / "README.md").write_text(f"---\nconfigs: {configs}\n---\n")
  with pytest.raises(ValueError, match=r"README\.md: configs"):
    divided(["a.jsonl"], tmp_path)


def chat_row(number, _):
  return published.chat(f"{number}?", str(number))


def simple_row(number, folder):
  folder.mkdir(parents=True, exist_ok=True)
  Image.new("RGB", (8, 8)).save(folder / "a.png")
  return {"prompt": f"{number}?", "image": "a.png", "answer": number}


def write_files(row, root, numbers):
  for name, each in numbers.items():
    published.write([row(number, (root / name).parent) for number in each], root / name)


def answers(problems):
  return sorted(int(problem.answer) for problem in problems)


@pytest.mark.parametrize("row", [chat_row, simple_row])
@pytest.mark.parametrize(
  ("train", "held_out"),
  [
    ("train_data/a.jsonl", "test_data/a.jsonl"),
    ("train.jsonl", "heldout.jsonl"),
    ("train.jsonl", "challenge.jsonl"),
    ("train-0.jsonl", "evaluation-0.jsonl"),
    ("train.jsonl", "dev.jsonl"),
    ("set/v1/train/a.jsonl", "set/v1/test/a.jsonl"),
  ],
)
def test_a_held_out_file_is_scored_and_never_trained_on(row, train, held_out, tmp_path):
  write_files(row, tmp_path, {train: range(10), held_out: range(10, 13)})
  assert answers(mvot_jax.read_problems(tmp_path)) == [10, 11, 12]
  assert set() < set(answers(datasets.read_splits(tmp_path)["train"])) <= set(range(10))


def test_a_simple_row_that_another_file_repeats_is_not_trained_on(tmp_path):
  numbers = {"train.jsonl": range(9), "test.jsonl": [0], "val.jsonl": [1], "hard.jsonl": [2, 3]}
  write_files(simple_row, tmp_path, numbers)
  splits = datasets.read_splits(tmp_path)
  assert [answers(splits[x]) for x in ("test", "validation", "train")] == [
    [0],
    [1],
    [4, 5, 6, 7, 8],
  ]
  assert answers(splits["other"]) == [2, 3]
  assert len(datasets.read_splits(tmp_path, rules=SplitRules.ORIGINAL)["train"]) == 7


@pytest.mark.parametrize("row", [chat_row, simple_row])
def test_other_files_beside_the_splits_are_passed_over(row, tmp_path):
  write_files(row, tmp_path, {"train.jsonl": range(3), "__MACOSX/test.jsonl": [7]})
  published.write([{"id": 1, "predicted": "A"}], tmp_path / "predictions.jsonl")
  (tmp_path / "rejected.jsonl").touch()
  (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": {"file_name": "train.jsonl"}}))
  assert answers(mvot_jax.read_problems(tmp_path)) == [0, 1, 2]


@pytest.mark.parametrize("row", [chat_row, simple_row])
def test_results_and_logs_inside_the_datas_folder_are_no_data(row, tmp_path):
  write_files(row, tmp_path, {"rows.jsonl": range(3)})
  for name, text in {
    "run/train.settings.json": "{}",
    "run/train.jsonl": "",
    "runs/eval/evaluate.settings.json": "{}",
    "runs/eval/predictions.jsonl": '{"id": 1}',
    "logs/old/notes.jsonl": "Not JSON.",
  }.items():
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(text)
  assert answers(mvot_jax.read_problems(tmp_path)) == [0, 1, 2]


@pytest.mark.parametrize("name", ["test.csv", "test/0.tar", "test.jsonl.gz", "val/a.jsonl"])
def test_training_rows_do_not_stand_in_for_a_test_that_cannot_be_read(name, tmp_path):
  write_files(chat_row, tmp_path, {"train.jsonl": range(3)})
  published.write([{"text": "a"}], tmp_path / name)
  with pytest.raises(ValueError, match=f"{name}: it is named as a test, but"):
    mvot_jax.read_problems(tmp_path)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
@pytest.mark.parametrize("column", ["split", "file_name"])
def test_one_file_with_rows_of_several_splits_is_refused(name, column, tmp_path):
  values = [f"{split}/a.png" if column == "file_name" else split for split in ("train", "test")]
  rows = [chat_row(n, None) | {column: values[n > 30]} for n in range(33)]
  for path in (published.write(rows, tmp_path / name), tmp_path):
    with pytest.raises(ValueError, match=f"'{column}' says that some rows are for training"):
      datasets.interleaved_files(path)


def test_captions_do_not_make_a_dataset_of_a_folder_of_pictures(tmp_path):
  published.write([{"file_name": "a.png", "prompt": "A cat."}], tmp_path / "metadata.jsonl")
  assert not datasets.interleaved_files(tmp_path) and not datasets.has_splits(epath.Path(tmp_path))


def test_a_folder_of_pictures_keeps_its_test_folder_out_of_training(tmp_path):
  def shades(**options):
    found = vq_images.images_in_folder(epath.Path(tmp_path), **options)
    return {split: {int(x.read()[0, 0, 0]) for x in each} for split, each in found.items()}

  for shade in range(40):
    (folder := tmp_path / ("train" if shade < 30 else "test/train")).mkdir(
      exist_ok=True, parents=True
    )
    Image.fromarray(np.full((2, 2, 3), shade, np.uint8)).save(folder / f"blood_test_{shade}.png")
  found = shades()
  assert found["test"] == set(range(30, 40))
  assert found["train"] | found["validation"] == set(range(30))
  assert shades(rules=SplitRules.ORIGINAL)["train"] & found["test"]

  (tmp_path / "train/cut.png").write_bytes(b"\x89PNG")
  with pytest.raises(ValueError, match=r"cut\.png: truncated.*--skip_broken"):
    shades()
  assert shades(skip_broken=True) == found
