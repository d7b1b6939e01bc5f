"""Damaged input is read, or refused with an error that says where it is. It is never changed."""

import contextlib
import copy
import json
import random
import re
import shutil

import pytest
from absl import flags
from etils import epath
from gymnasium_episodes import write_episodes
from PIL import Image

import mvot_jax
from mvot_jax import commands
from mvot_jax.checkpoints import weight_files
from mvot_jax.environments import typed_actions
from mvot_jax.environments.mathworld.stories import read_stories
from mvot_jax.environments.maze.rules import TASK as MAZE
from mvot_jax.environments.typed_actions import read_wording
from mvot_jax.experiments.hosted import parsing
from mvot_jax.experiments.jobs import parse
from mvot_jax.experiments.probe import dialogue
from mvot_jax.io import image_files

ROUNDS = 200
ODD_VALUES = [
  *(None, True, -1, 0, 2.5, 10**30, float("inf"), float("nan")),
  *("", " ", "x", "\0", "\ud800", "٣", "..", "a" * 300, [], [[]], [-1, 99], ["a"], {}, {"a": 1}),
]
SCRAPS = [
  *"{}[]\"'\\:,.-+= \n`*$",
  *(
    "quantity",
    '"quantity": ',
    '"agent": "A"',
    "9",
    "1,000",
    "9" * 400,
    "1e999",
    "٣",
    "²",
    "\ud800",
  ),
  *("\\boxed{", "answer is ", "The answer is ", "<think>", "</think>", "<ANSWER>", "</ANSWER>"),
  *("null", "go ", "up", "A", "\\u", "```json"),
]


def with_bytes_damaged(data, rng):
  start = rng.randrange(min(len(data), rng.choice([64, len(data)])))
  stop = start + rng.choice([0, 1, 1, 4, len(data)])
  return data[:start] + rng.choice([b"", rng.randbytes(stop - start), b"\xff" * 4]) + data[stop:]


def with_a_field_damaged(record, rng):
  if not isinstance(record, dict | list) or not record or rng.random() < 0.15:
    return rng.choice(ODD_VALUES)
  record = copy.copy(record)
  key = rng.choice(list(record) if isinstance(record, dict) else range(len(record)))
  if rng.random() < 0.1:
    del record[key]
  else:
    record[key] = with_a_field_damaged(record[key], rng)
  return record


def fuzz(path, read, rounds=ROUNDS, or_names=""):
  """An error must name the file, its folder, or what the pattern `or_names` matches."""
  rng, whole, causes = random.Random(0), path.read_bytes(), []
  read()
  for _ in range(rounds):
    if ".json" in path.suffix and rng.random() < 0.8:
      record = json.loads(whole.splitlines()[0] if path.suffix == ".jsonl" else whole)
      path.write_text(json.dumps(with_a_field_damaged(record, rng)))
    else:
      path.write_bytes(with_bytes_damaged(whole, rng))
    damaged = path.read_bytes()
    try:
      read()
    except (ValueError, OSError, flags.Error) as error:
      causes.append(str(error))
    assert path.read_bytes() == damaged
  place = "|".join(filter(None, [re.escape(str(path.parent)), re.escape(path.name), or_names]))
  assert causes and [cause for cause in causes if not re.search(place, cause)] == []


def read_and_draw(path, frames=None):
  return [problem.frames[-1] for problem in mvot_jax.read_problems(path, frames=frames)]


@pytest.mark.parametrize("task", ["maze", "minibehavior", "frozenlake"])
@pytest.mark.parametrize("name", ["test.jsonl", "dataset.json"])
def test_our_datasets(fixtures, tmp_path, task, name):
  folder = shutil.copytree(fixtures / "v1" / task, tmp_path / task)
  fuzz(folder / name, lambda: read_and_draw(folder))


def test_the_authors_lakes(tmp_path):
  write_episodes(tmp_path, 1, sizes=(3,))
  fuzz(next(tmp_path.rglob("data.json")), lambda: read_and_draw(tmp_path), or_names=tmp_path.name)


MAZE_RECORD = {
  **{"path_id": 0, "grid_num": 2, "maze_info": "TTFFTFFF", "file_prefix": "maze/a"},
  **{"path_locs": [[0, 0], [1, 0]], "action_list": ["down-1"]},
  "candidate_locs": [[1, 0], [0, 0], [0, 1], [1, 1]],
}
STORY = {"body": "Al has 9 cups. Al gave Bo 4 cups.", "questions": ["How many?"], "answers": [5]}
LINE = {
  "prompt": "Go.",
  "image": "a.png",
  "steps": [{"text": "Up.", "image": "a.png"}],
  "answer": 1,
}
WORDS = {"instruction": "Go: ", "actions": {"up": "Up. "}}


@pytest.mark.parametrize(
  ("name", "record", "read"),
  [
    ("grid2.json", [MAZE_RECORD], lambda path: read_and_draw(path, "drawn")),
    ("own.jsonl", LINE, read_and_draw),
    ("stories.jsonl", STORY, read_stories),
    ("wording.json", WORDS, lambda path: read_wording(path, MAZE.wording)),
  ],
)
def test_other_json(tmp_path, name, record, read):
  Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
  (tmp_path / name).write_text(json.dumps(record))
  fuzz(tmp_path / name, lambda: read(epath.Path(tmp_path / name)))


@pytest.mark.parametrize("kind", ["png", "jpg", "gif", "webp", "bmp", "tiff"])
def test_pictures(tmp_path, lakes, kind):
  Image.fromarray(lakes[0].frames[0]).resize((24, 24)).save(path := tmp_path / f"a.{kind}")
  fuzz(path, lambda: image_files.read_picture(epath.Path(path)))


def test_flag_files(tmp_path):
  (path := tmp_path / "flags").write_text("--task=maze\n--steps=3\n--noend_rows\n--out='a b'\n")
  fuzz(path, lambda: parse(commands.TrainJob, [f"--flagfile={path}"]), 60, or_names="--|flag")


def test_weights(fixtures, tmp_path):
  path = epath.Path(shutil.copy(fixtures / "v2/model/model.safetensors", tmp_path))
  fuzz(path, lambda: dict(weight_files.read_safetensors(path)))


def test_a_models_index(fixtures, tmp_path):
  folder = shutil.copytree(fixtures / "v2/model", tmp_path / "model")
  fuzz(folder / "mvot.json", lambda: mvot_jax.load(folder), rounds=120)


def test_transcripts(fixtures, tmp_path):
  path = epath.Path(shutil.copy(fixtures / "v1/probe/transcripts.jsonl", tmp_path))
  fuzz(path, lambda: [each.result_record() for each in dialogue.read_transcripts(path)])


def test_replies_of_any_scraps_parse_to_something_storable():
  rng, parsed = random.Random(0), 0
  for _ in range(3000):
    reply = "".join(rng.choices(SCRAPS, k=rng.randrange(12)))
    reply = rng.choice([reply, f"{{{reply}}}", f'{{"quantity": 3, "unit": "{reply}"}}'])
    state, number = parsing.parse_state(reply, "A"), parsing.parse_number(reply)
    json.dumps([state, number], allow_nan=False, ensure_ascii=False).encode()
    assert state is None or tuple(state) == parsing.KEYS
    answer = mvot_jax.Episode([mvot_jax.Text(reply, generated=True)]).answer
    assert answer is None or answer in reply
    assert parsing.parse_answer(reply) in (None, *"ABCD")
    assert parsing.parse_action(reply, MAZE.wording.actions) in (None, *MAZE.wording.actions)
    with contextlib.suppress(ValueError):
      assert set(typed_actions.read_actions(reply, MAZE.wording.actions)) <= set(
        MAZE.wording.actions
      )
    parsed += state is not None
  assert parsed > 100


def test_a_state_is_found_among_any_prose():
  rng, prose = random.Random(0), [s for s in SCRAPS if not re.search("quantity|think", s)]
  for quantity in range(500):
    before, after = ("".join(rng.choices(prose, k=6)) for _ in range(2))
    reply = f'{before}{{"agent": "Al", "quantity": {quantity}}}{after}'
    assert parsing.parse_state(reply)["quantity"] == quantity
