"""Users' own tasks, from flags to a report."""

import json
from pathlib import Path

import pytest
from PIL import Image

import mvot_jax
from mvot_jax import commands
from mvot_jax.environments import game
from mvot_jax.environments.registry import resolve_task
from mvot_jax.sampling.rollout import build_grammar

SOKOBAN = f"{Path(__file__).parents[2] / 'examples/sokoban.py'}:Sokoban"
TINY = {"width": 8, "layers": 1, "heads": 2, "mesh": "data=1", "validation_rows": 4}

pytestmark = pytest.mark.usefixtures("few_samples")


class Counter(mvot_jax.Simulator):
  name, instruction, actions, sizes, max_actions = "counter", "Count.", {"add": "Add."}, [2], 1

  def sample(self, rng, size):
    return int(rng.integers(50)), ["add"]

  def step(self, state, action):
    return state + 1000

  def answer(self, state):
    return state % 2

  def render(self, state):
    return Image.new("RGB", (8, 8), (state % 256, 0, 0))


@pytest.fixture
def lines(tmp_path):
  """Small lakes, as someone with no simulator would hold them."""
  records = []
  for problem in game.generate_split(resolve_task("frozenlake"), "train", 40, seed=0, sizes=[3]):
    names = [f"{problem.id}-{index}.png" for index in range(len(problem.frames))]
    for name, frame in zip(names, problem.frames, strict=True):
      Image.fromarray(frame).save(tmp_path / name)
    steps = [
      {"text": a, "image": name} for a, name in zip(problem.executed, names[1:], strict=True)
    ]
    prompt = f"Иди {', '.join(problem.actions)}. Then?"
    records.append({"prompt": prompt, "image": names[0], "steps": steps, "size": 3})
    records[-1]["answer"] = f"<b>{problem.answer}</b>"
  return records


def write(path, records):
  path.write_text("".join(json.dumps(record) + "\n" for record in records))
  return path


@pytest.mark.slow
def test_a_run_is_repeated_from_its_flag_file(mvot, tmp_path):
  first, again = tmp_path / "first", tmp_path / "again"
  commands.train(commands.TrainJob(task=SOKOBAN, sizes=[4], steps=1, seed=3, out=first, **TINY))
  assert {"--seed=3", "--ending_share=0.4"} < set((first / "train.flags").read_text().split())
  assert "# jax 0." in (first / "train.flags").read_text()
  mvot("train", flagfile=first / "train.flags", out=again)
  for name in ("model/mvot.json", "model/model.safetensors", "train.settings.json"):
    assert (first / name).read_bytes() == (again / name).read_bytes()


def test_a_long_caption_fits_and_an_edited_simulator_is_another_run(tmp_path, monkeypatch):
  caption = "Seen " + " ".join(f"[{n}, {n}]" for n in range(40))
  monkeypatch.setattr(Counter, "caption", lambda _, state: caption * (state >= 1000))
  job = commands.TrainJob(task=Counter, steps=0, out=tmp_path, **TINY)
  processor = mvot_jax.load(commands.train(job)).processor
  assert len(build_grammar(processor).words) > len(processor.text.encode(f"{caption} ")) > 80
  monkeypatch.setattr(Counter, "answer", lambda _, state: state % 3)
  with pytest.raises(FileExistsError, match="its simulator is"):
    commands.train(job)


def test_data_that_cannot_work_is_refused_before_training(mvot_error, lines, tmp_path):
  flags = {"data": tmp_path, "out": tmp_path / "run", **TINY}
  write(tmp_path / "train.jsonl", [line | {"steps": None} for line in lines])
  assert "no problem has `steps`" in mvot_error("run", **flags)
  write(tmp_path / "test.jsonl", [lines[0] | {"size": 4}])
  assert "has size 4" in mvot_error("run", **flags)
  write(tmp_path / "test.jsonl", lines[:1])
  (tmp_path / lines[0]["steps"][0]["image"]).write_text("damaged")
  assert lines[0]["steps"][0]["image"] in mvot_error("run", **flags)
  assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_json_lines_train_evaluate_and_report(mvot_error, lines, tmp_path):
  write(tmp_path / "train.jsonl", lines[2:])
  write(tmp_path / "test.jsonl", lines[:2])
  scores = commands.run(commands.RunJob(data=tmp_path, steps=0, out=tmp_path / "run", **TINY))
  assert (scores["task"], scores["count"], scores["refused"]) == ("jsonl", 2, 0)
  assert scores["tokenizer_ceiling"]["exact_frames"] == 1
  page = (tmp_path / "run/report.html").read_text()
  assert f"&lt;b&gt;{lines[0]['answer'][3]}&lt;" in page
  assert lines[0]["answer"] not in page
  flags = {"model": tmp_path / "run", "image": tmp_path / lines[0]["image"], "out": tmp_path / "o"}
  assert "the model has 4096" in mvot_error("solve", actions="7" * 4090, **flags)


def test_an_overlong_problem_is_refused_before_training(mvot_error, lines, tmp_path):
  lines[7] |= {"id": "long", "steps": [lines[7]["steps"][0] | {"text": "7" * 200}] * 21}
  write(tmp_path / "train.jsonl", lines)
  line = mvot_error("train", data=tmp_path, out=tmp_path / "run", **TINY)
  assert "problem long needs 4" in line
  assert not (tmp_path / "run").exists()
