"""Files of problems as people save them: other fields, arrays, encodings and lakes in rows."""

import importlib.util
import json
import shutil
import warnings

import gymnasium
import pytest
from gymnasium_episodes import write_episodes
from PIL import Image

from mvot_jax import read_problems
from mvot_jax.environments.formats import datasets
from mvot_jax.experiments import cli
from mvot_jax.io.fields import UnknownFieldWarning

STEP = {"text": "Go.", "image": "0.png"}
RECORDS = [{"prompt": f"{n}?", "image": "0.png", "steps": [STEP], "answer": "A"} for n in range(3)]


@pytest.fixture(autouse=True)
def picture(tmp_path):
  Image.new("RGB", (16, 16)).save(tmp_path / "0.png")


def as_lines(records):
  return "".join(json.dumps(record) + "\n" for record in records)


def saved(path, text, encoding="utf-8"):
  path.write_text(text, encoding)
  return path


@pytest.mark.parametrize(
  ("change", "warning"),
  [
    ({"steps": None, "step": [STEP]}, r"'step' is ignored; did you mean 'steps'\?$"),
    ({"grid_num": 3}, r"'grid_num' is ignored; did you mean 'size'\?$"),
    ({"steps": [STEP | {"captoin": "Hm."}]}, r"'captoin' is ignored; did you mean 'caption'\?$"),
    ({"source": "a survey"}, "'source' is ignored$"),
  ],
)
def test_an_unknown_field_is_allowed_and_named_once(tmp_path, change, warning):
  path = saved(tmp_path / "a.jsonl", as_lines(record | change for record in RECORDS))
  with pytest.warns(UnknownFieldWarning, match=warning) as caught:
    assert len(read_problems(path)) == 3
  assert len(caught) == 1


def test_a_misspelled_picture_is_named_and_known_fields_give_no_warning(tmp_path):
  with warnings.catch_warnings(action="error", category=UnknownFieldWarning):
    read_problems(saved(tmp_path / "a.jsonl", as_lines(RECORDS)))
  for text in (as_lines(RECORDS).replace('"image"', '"img"', count) for count in (1, -1)):
    with pytest.raises(ValueError, match=r"line 1: the field 'image' is missing; is it 'img'\?"):
      read_problems(saved(tmp_path / "a.jsonl", text))


def test_a_command_prints_the_warning_as_one_line(capsys, tmp_path):
  records = (record | {"sise": 3} for record in RECORDS)
  data = saved(tmp_path / "a.jsonl", as_lines(records))
  cli.main(["train", "--steps=0", f"--data={data}", f"--out={tmp_path}/out"])
  assert capsys.readouterr().err.splitlines()[0] == (
    f"mvot: warning: {data}: the unknown field 'sise' is ignored; did you mean 'size'?"
  )


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "A.JSON"])
@pytest.mark.parametrize(
  "text",
  [
    json.dumps(RECORDS),
    json.dumps(RECORDS, indent=2),
    as_lines(RECORDS),
    as_lines(RECORDS[:2]) + json.dumps(RECORDS[2], indent=2),
  ],
  ids=["array", "indented array", "lines", "lines, the last one indented"],
)
def test_one_array_reads_like_json_lines(tmp_path, name, text):
  wanted = read_problems(saved(tmp_path / "lines.jsonl", as_lines(RECORDS)))
  found = read_problems(saved(tmp_path / name, text, "utf-8-sig"))
  assert [problem.key for problem in found] == [problem.key for problem in wanted]
  assert [problem.id.lower() for problem in found] == ["a-1", "a-2", "a-3"]


def test_a_folder_of_arrays_and_our_own_split_as_an_array(fixtures, tmp_path):
  saved(tmp_path / "train.json", json.dumps(RECORDS[:2]))
  saved(tmp_path / "test.json", json.dumps(RECORDS[2:]))
  assert [problem.actions for problem in datasets.read_splits(tmp_path)["test"]] == [("2?",)]
  ours = shutil.copytree(fixtures / "v1/maze", tmp_path / "ours")
  saved(ours / "test.jsonl", f"[{(ours / 'test.jsonl').read_text()}]")
  assert read_problems(ours) == read_problems(fixtures / "v1/maze")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf_16_is_named(mvot_error, tmp_path, encoding):
  data = saved(tmp_path / "a.jsonl", as_lines(RECORDS), encoding)
  flags = saved(tmp_path / "a.flags", "--task=maze\n", encoding)
  for given in ({"data": data}, {"flagfile": flags}):
    line = mvot_error("train", **given, out=tmp_path / "out")
    assert "UTF-16" in line and "save it again as UTF-8" in line


@pytest.mark.parametrize(
  "respell", [list, lambda rows: [list(row) for row in rows], "\n".join, "".join]
)
def test_a_lake_may_be_spelled_as_gymnasium_takes_it(tmp_path, respell):
  write_episodes(tmp_path, 4, sizes=(3,))
  wanted = read_problems(tmp_path, frames="drawn")
  lakes = json.loads((path := tmp_path / "frozenlake/level3/data.json").read_text())
  for lake in lakes.values():
    rows = [lake["env_desc"][start : start + 3] for start in (0, 3, 6)]
    assert gymnasium.make("FrozenLake-v1", desc=rows).unwrapped.desc.shape == (3, 3)
    lake["env_desc"] = respell(rows)
  assert read_problems(saved(path, json.dumps(lakes)), frames="drawn") == wanted
  lake["env_desc"] = ["SFFF", "FF", "FFG"]
  with pytest.raises(ValueError, match="must be a square"):
    read_problems(saved(path, json.dumps(lakes)), frames="drawn")


def test_tfds_says_what_is_missing_off_linux(mvot_error, fixtures, monkeypatch, tmp_path):
  find = importlib.util.find_spec
  monkeypatch.setattr(
    importlib.util, "find_spec", lambda name, *x: None if name == "array_record" else find(name, *x)
  )
  assert "array-record" in mvot_error("generate", task="maze", tfds=True, out=tmp_path / "out")
  with pytest.raises(ValueError, match="array-record"):
    read_problems(fixtures / "v1/tfds")
