"""Users' simulators, and JSON Lines of text and pictures."""

import functools
import json
import random
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mvot_jax
from mvot_jax.data.problems import fresh_source
from mvot_jax.environments import game
from mvot_jax.environments.formats import datasets
from mvot_jax.environments.registry import resolve_task
from mvot_jax.environments.simulator import SimulatorTask
from mvot_jax.environments.typed_actions import read_action
from mvot_jax.scoring.frames import crop_to_grid
from mvot_jax.task import MAX_ACTIONS
from mvot_jax.tokenizers import image_ops

EXAMPLE = Path(__file__).parents[2] / "examples/sokoban.py"
COUNTER = """
import numpy as np, mvot_jax
class Counter(mvot_jax.Simulator):
  name, instruction, actions, sizes, max_actions = "counter", "Count.", {"add": "Add."}, [2], 3
  def sample(self, rng, size): return int(rng.integers(999)), ["add"]
  def step(self, state, action): return state + 1
  def answer(self, state): return state
  def render(self, state): return np.full((8, 8, 3), state % 256, np.uint8)
"""


def push(rows, move):
  """Sokoban on strings, as a second opinion: turn the room until the move is to the right."""
  turns = ["right", "down", "left", "up"].index(move)
  lines = ["".join(line) for line in np.rot90([list(row) for row in rows], turns)]
  lines = [
    line.replace("@$ ", " @$") if "@$" in line else line.replace("@ ", " @") for line in lines
  ]
  return ["".join(line) for line in np.rot90([list(line) for line in lines], -turns)]


def test_the_example_follows_sokobans_rules():
  task = resolve_task(f"{EXAMPLE}:Sokoban")
  problems = game.generate_split(task, "test", 60, seed=0)
  for problem in problems:
    room, cells = problem.layout, np.full((problem.size,) * 2, " ")
    for mark, where in {"#": room["walls"], "$": room["crates"], "@": [room["keeper"]]}.items():
      cells[tuple(np.transpose(where))] = mark
    for move in problem.actions:
      cells = push(cells, move)
    row, column = room["target"]
    assert problem.answer == {"$": "A", "@": "B", " ": "C"}[cells[row][column]]
  assert {problem.answer for problem in problems} == set("ABC")


def test_a_module_in_the_working_folder_makes_a_dataset_that_reads_back(
  mvot, tmp_path, monkeypatch
):
  monkeypatch.chdir(tmp_path)
  Path("counting.py").write_text(COUNTER)
  mvot("generate", task="counting:Counter", count=20, out="data")
  for problem in mvot_jax.read_problems("data", task="counting:Counter"):
    assert problem.answer == str(problem.layout + 1)
  stored = json.loads(Path("data/test.jsonl").read_text().splitlines()[-1])
  assert stored["layout"] == {"size": 2, "state": problem.layout}


def test_the_examples_problems_have_the_digest_that_earlier_runs_stored():
  corpus = fresh_source(resolve_task(f"{EXAMPLE}:Sokoban"), 0, [], 0.3, validation_count=40)
  assert corpus.identity["simulator"] == "82351d6ffb096216"


class Dot(mvot_jax.Simulator):
  name, instruction, actions, sizes, max_actions = "dot", "Walk.", {"on": "On."}, [2], 3

  def sample(self, rng, size):
    return int(rng.integers(999)), ["on"] * 3

  def step(self, state, action):
    return state + 1

  def answer(self, state):
    return state

  def render(self, state):
    return np.full((8, 8, 3), state % 256, np.uint8)


@pytest.mark.parametrize(
  ("method", "faulty"),
  [
    ("sample", lambda chance, rng, size: (chance.randrange(999), ["on"])),
    ("step", lambda chance, state, action: state + 1 + (chance.random() < 0.05)),
    ("render", lambda chance, state: np.full((8, 8, 3), chance.randrange(256), np.uint8)),
    ("answer", lambda chance, state: chance.choice("AB")),
    ("is_over", lambda chance, state: chance.random() < 0.2),
  ],
)
def test_a_simulator_with_chance_of_its_own_is_refused(method, faulty):
  simulator = Dot()
  setattr(simulator, method, functools.partial(faulty, random.Random(0)))
  with pytest.raises(ValueError, match=f"dot is not repeatable: its .*`{method}`"):
    game.generate_split(SimulatorTask(simulator), "train", 1, seed=0)


def test_frames_that_are_drawn_on_one_canvas_stay_apart():
  class OneCanvas(Dot):
    canvas = np.zeros((8, 8, 3), np.uint8)

    def render(self, state):
      self.canvas[:] = state % 256
      return self.canvas

  (problem,) = game.generate_split(SimulatorTask(OneCanvas()), "train", 1, seed=0)
  shades = [frame[0, 0, 0] for frame in list(problem.frames)]
  assert shades == [(problem.layout + step) % 256 for step in range(4)]


@pytest.mark.parametrize(
  ("old", "new", "cause"),
  [
    ("def step", "def stop", "Counter must define step"),
    ("class Counter", "class Other", "no mvot_jax.Simulator or Puzzle named 'Counter'"),
    ("import numpy", "import nympy", "cannot import the task"),
    ('"counter"', '"maze"', "name of the built-in task"),
    ('["add"]', '["subtract"]', "must list 1 to 3 of its actions"),
    ("[2], 3", "[65], 3", "from 2 to 64"),
    ("[2], 3", "[2], 1001", "over the limit of 1000"),
    ("np.uint8", "float", "counter.render: expected a uint8 picture"),
    ("return state + 1", "pass", "must return the next state"),
    ("state + 1", "state.x", "py, line 6): AttributeError"),
    ('{"add":', "{0:", "must map names to sentences"),
    ("[2], 3", "2, 3", "sizes must be a list"),
  ],
)
def test_a_faulty_simulator_names_its_fault(mvot_error, tmp_path, old, new, cause):
  (file := tmp_path / f"task_{tmp_path.name}.py").write_text(COUNTER.replace(old, new))
  assert cause in mvot_error("generate", task=f"{file}:Counter", count=10, out=tmp_path / "out")


def test_a_step_may_change_its_state_and_an_oblong_picture_keeps_its_margin():
  class Walk(mvot_jax.Simulator):
    name, instruction, actions, sizes, max_actions = "walk", "Walk.", {"on": "On."}, [3], 2

    def sample(self, rng, size):
      return [0], ["on", "on"]

    def step(self, state, action):
      state[0] += 1
      return state

    def answer(self, state):
      return state[0]

    def render(self, state):
      picture = np.full((24, 96, 3), 255, np.uint8)
      picture[:8, 32 * state[0] + 8 : 32 * state[0] + 16] = 0
      return picture[::-1]

  task = SimulatorTask(Walk())
  problem = task.simulate(*task.sample(np.random.default_rng(0), 3, game.Variety()), size=3)
  darkest = [
    image_ops.cell_features(crop_to_grid(f, problem), 3).sum(axis=1).argmin()
    for f in problem.frames
  ]
  assert darkest == [6, 7, 8]


def test_an_action_is_read_only_where_one_fits():
  known = {"x-": "Decrease x. ", "x+": "Increase x. "}
  assert [read_action(text, known) for text in ("X+", "decrease x")] == ["x+", "x-"]
  with pytest.raises(ValueError, match="unknown action"):
    read_action("x", known)


def test_a_name_in_a_file_imports_nothing(fixtures, tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  Path("planted.py").write_text("open('ran', 'w')")
  Path("test.jsonl").write_bytes((fixtures / "v1/maze/test.jsonl").read_bytes())
  index = json.dumps({"format_version": 1, "task": "planted:Task", "counts": {}})
  for name, read in {"dataset.json": mvot_jax.read_problems, "mvot.json": mvot_jax.load}.items():
    Path(name).write_text(index)
    with pytest.raises(ValueError, match="planted:Task"):
      read(".")
  assert not Path("ran").exists()


@pytest.fixture
def record(tmp_path):
  (tmp_path / "кадры").mkdir()
  for shade in (0, 1):
    Image.new("RGB", (16, 16), (shade, 9, 9)).save(tmp_path / f"кадры/{shade}.png")
  steps = [{"text": "向左走。", "image": "кадры/1.png", "caption": "Café."}]
  return {"prompt": "Go left. Où?", "image": "кадры/0.png", "steps": steps, "answer": "3"}


@pytest.mark.parametrize(
  "saved",
  [
    json.dumps,
    lambda r: "\ufeff\r\n" + json.dumps(r, ensure_ascii=False) + "\r\n\r\n",
    lambda r: "\r" + json.dumps(r) + "\r",
    lambda r: json.dumps({key.upper(): value for key, value in r.items()} | {"layout": 1}),
    lambda r: json.dumps(r).replace("/", r"\\"),
    lambda r: json.dumps(r | {"answer": 3.0, "size": "8", "prompt": " Go  left.\r\nOù? "}),
    lambda r: unicodedata.normalize("NFD", json.dumps(r, ensure_ascii=False)),
  ],
)
def test_json_lines_as_they_are_saved(record, tmp_path, saved):
  (tmp_path / "Problems.JSONL").write_bytes(saved(record).encode())
  (problem,) = mvot_jax.read_problems(tmp_path / "Problems.JSONL")
  assert (problem.actions, problem.executed) == (("Go left.", "Où?"), ("向左走。",))
  assert (problem.captions, problem.answer, problem.size) == (("", "Café. "), "3", 8)
  assert [frame[0, 0].tolist() for frame in problem.frames] == [[0, 9, 9], [1, 9, 9]]


@pytest.mark.parametrize(
  ("change", "cause"),
  [
    ({"image": "absent.png"}, "absent.png: no such picture"),
    ({"answer": None}, "expected text"),
    ({"answer": float("nan")}, "expected text"),
    ({"steps": ["Go."]}, "expected an object with caption, image, text"),
    ({"size": 0}, "from 2 to 64"),
    ({"answer": "Left. Then right"}, "an answer is one line"),
    ({"steps": [{"text": "Go."}]}, "the field 'image' is missing"),
    ({"prompt": "a" * 20_001}, "the limit is 20000"),
    ({"prompt": "Go. " * (MAX_ACTIONS + 1)}, "1 to 1000 sentences"),
    ({"size": 65}, "from 2 to 64"),
  ],
)
def test_a_bad_line_is_named(record, tmp_path, change, cause):
  (tmp_path / "a.jsonl").write_text(f"{json.dumps(record)}\n{json.dumps(record | change)}")
  with pytest.raises(ValueError, match=f"a.jsonl, line 2: .*{cause}"):
    mvot_jax.read_problems(tmp_path / "a.jsonl")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_any_line_end_parts_records_but_no_separator_within_a_text_does(record, tmp_path, end):
  line = json.dumps(record | {"prompt": "Go\u2028left."}, ensure_ascii=False)
  (tmp_path / "a.jsonl").write_bytes((line + end + line).encode())
  assert [p.actions for p in mvot_jax.read_problems(tmp_path / "a.jsonl")] == [("Go left.",)] * 2


def test_a_test_problem_that_is_in_the_train_file_too_is_not_trained_on(record, tmp_path):
  lines = [json.dumps(record | {"prompt": f"Go {n}."}) for n in range(30)]
  (tmp_path / "train.jsonl").write_text("\n".join(lines))
  (tmp_path / "test.jsonl").write_text("\n".join(lines[:5]))
  (tmp_path / "Dev.jsonl").write_text("\n".join(lines[5:12]))
  splits = datasets.read_splits(tmp_path)
  assert len(splits["validation"]) == 7
  keys = [problem.key for split in splits.values() for problem in split]
  assert (len(splits["test"]), len(keys), len(set(keys))) == (5, 30, 30)
