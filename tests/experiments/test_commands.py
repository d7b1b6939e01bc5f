import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from gymnasium_episodes import write_episodes
from PIL import Image

import mvot_jax
from mvot_jax.experiments import cli

TINY = {"width": 16, "layers": 1, "heads": 1}
pytestmark = pytest.mark.usefixtures("few_samples")


@pytest.fixture
def model(fixtures):
  return fixtures / "v1/model"


@pytest.fixture
def picture(lakes, tmp_path):
  Image.fromarray(lakes[0].frames[0]).save(tmp_path / "first.png")
  return tmp_path / "first.png"


def contents(folder):
  return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_run_learns_small_lakes_from_scratch(tmp_path):
  """As a user runs it: on two devices, and with none of the tests' settings for the compiler."""
  environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
  del environment["XLA_FLAGS"], environment["JAX_DISABLE_MOST_OPTIMIZATIONS"]
  flags = ["--sizes=3", "--steps=300", "--broad_share=0", "--test_count=100", f"--out={tmp_path}"]
  mvot = Path(sys.executable).with_name("mvot")
  subprocess.run([mvot, "run", *flags], env=environment, check=True)
  scores = json.loads((tmp_path / "metrics.json").read_text())
  assert scores["accuracy"] > scores["majority_class_accuracy"] + 0.25
  assert scores["v_acc"] > 0.75
  page = (tmp_path / "report.html").read_text()
  assert {url[:5] for url in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}


@pytest.mark.slow
def test_an_untrained_model_does_no_better_than_guessing(mvot, mvot_error, tmp_path):
  flags = {"task": "frozenlake", "sizes": 3, "test_count": 30, "out": tmp_path, **TINY}
  mvot("run", steps=0, **flags)
  scores = json.loads((tmp_path / "metrics.json").read_text())
  assert scores["accuracy"] <= scores["majority_class_accuracy"]
  assert scores["v_acc"] < 0.1

  before = contents(tmp_path)
  assert "holds another run (its steps is 0, not 5)" in mvot_error("run", steps=5, **flags)
  assert "holds another run" in mvot_error("train", task="maze", out=tmp_path)
  assert contents(tmp_path) == before


def test_generate_then_evaluate(mvot, mvot_error, model, tmp_path):
  data, out = tmp_path / "data", tmp_path / "out"
  (tmp_path / "flags.txt").write_text("# A comment.\n--task=FrozenLake\n--count=80\n")
  mvot("generate", flagfile=tmp_path / "flags.txt", out=data)
  mvot("evaluate", model=model, data=data, out=out)
  predictions = [json.loads(line) for line in (out / "predictions.jsonl").read_text().splitlines()]
  expected = [(problem.id, problem.answer) for problem in mvot_jax.read_problems(data)]
  assert [(line["id"], line["predicted"]) for line in predictions] == expected
  assert "holds another run" in mvot_error("generate", task="maze", out=data)
  assert "another run" in mvot_error("evaluate", model=model, data=data / "train.jsonl", out=out)
  assert "holds another run" in mvot_error("run", out=out)
  record = json.loads((out / "evaluate.settings.json").read_text())
  del record["settings"]["sampling"]  # As the first release wrote it.
  (out / "evaluate.settings.json").write_text(json.dumps(record))
  assert "its sampling" in mvot_error("evaluate", model=model, data=data, out=out, temperature=1)
  mvot("evaluate", model=model, data=data, out=out)


@pytest.mark.slow
def test_given_frames_train_a_model_that_remembers_them(mvot, mvot_error, picture, tmp_path):
  write_episodes(tmp_path / "gym", 40, sizes=(3,))
  mvot("train", data=tmp_path / "gym", steps=0, out=tmp_path / "run", **TINY)
  trained_on = {"data": tmp_path / "gym", "include_trained": True}
  mvot("evaluate", model=tmp_path / "run/model", out=tmp_path / "run", **trained_on)
  scores = json.loads((tmp_path / "run/metrics.json").read_text())
  assert (scores["frames"], scores["count"], scores["refused"]) == ("given", 40, 0)
  assert scores["tokenizer_ceiling"]["exact_frames"] == 1
  line = mvot_error("solve", model=tmp_path / "run", image=picture, actions="up")
  assert "unlike this model's training pictures" in line

  flags = {"data": tmp_path / "gym", "steps": 0, **TINY}
  assert "it has mvot.json" in mvot_error("train", out=tmp_path / "run/model", **flags)
  for path in (tmp_path / "gym").rglob("0.png"):
    Image.open(path).rotate(180).save(path)
  assert "holds another run (its data" in mvot_error("train", out=tmp_path / "run", **flags)


def test_a_model_of_drawn_frames_answers_the_authors_episodes(lake_model, authors_samples):
  problems = mvot_jax.read_problems(authors_samples / "frozenlake")
  assert sum(lake_model.solve(problem).answer == problem.answer for problem in problems) >= 11


def test_solve_ignores_file_format_and_spelling(mvot, model, lakes, picture, tmp_path):
  Image.open(picture).save(tmp_path / "first.jpg")
  Image.open(picture).convert("RGBA").save(tmp_path / "alpha.png")
  traces = []
  for name, form in [("first.png", "{}"), ("first.jpg", "Go {}."), ("alpha.png", "{}-1")]:
    actions = ",".join(form.format(action.upper()) for action in lakes[0].actions)
    out = tmp_path / f"{name}.out"
    printed = mvot("solve", model=model, image=tmp_path / name, actions=actions, out=out)
    assert printed.splitlines()[-1] == f"The answer is {lakes[0].answer}."
    assert Image.open(out / "trace.png").width > 400
    traces.append((out / "trace.json").read_text())
  assert len(set(traces)) == 1


@pytest.mark.parametrize(
  ("flags", "cause"),
  [
    ({"image": "absent.png"}, "absent.png: no such file"),
    ({"image": "cut.png"}, "cut.png: truncated"),
    ({"model": "absent"}, "absent: no such model folder"),
    ({"model": "cut"}, "model.safetensors: truncated"),
    ({"actions": "up,jump"}, "unknown action 'jump'"),
    ({"actions": "up," * 33}, "33 actions; this model supports 1 to 32"),
    ({"actions": ""}, "needs --actions"),
    ({"colour": "red"}, "Unknown command line flag 'colour'"),
    ({"out": "cut.png"}, "is a file"),
  ],
)
def test_solve_errors(mvot_error, model, picture, tmp_path, monkeypatch, flags, cause):
  monkeypatch.chdir(tmp_path)
  (tmp_path / "cut.png").write_bytes(picture.read_bytes()[:300])
  shutil.copytree(model, "cut")
  (tmp_path / "cut/model.safetensors").write_bytes(
    (model / "model.safetensors").read_bytes()[:9000]
  )
  assert cause in mvot_error("solve", **{"model": model, "image": picture, "actions": "up"} | flags)


def test_evaluate_errors_leave_nothing_behind(mvot, mvot_error, model, tmp_path):
  mvot("generate", task="frozenlake", count=3, sizes=8, out=tmp_path / "large")
  mvot("generate", task="maze", count=3, out=tmp_path / "maze")
  write_episodes(tmp_path / "gym", 2, sizes=(3,))
  (tmp_path / "cut.json").write_text('{"0": {"actions": [[1, ')
  for flags, cause in [
    ({"data": tmp_path / "large"}, "the grid is 8x8"),
    ({"data": tmp_path / "maze"}, "holds maze problems"),
    ({"data": tmp_path / "gym", "frames": "given"}, "unlike this model's training pictures"),
    ({"data": tmp_path / "cut.json"}, "truncated or invalid JSON"),
    ({"data": tmp_path / "absent"}, "no such file"),
  ]:
    assert cause in mvot_error("evaluate", model=model, out=tmp_path / "out", **flags)
  assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
  ("flags", "cause"),
  [
    ({"task": "chess"}, "unknown task 'chess'"),
    ({"task": ""}, "with --task"),
    ({"steps": -1}, "steps must be at least 0"),
    ({"steps": "many"}, "steps"),
    ({"steps": 5, "tokens": 5}, "a budget of its own"),
    ({"lossy_codes": 3}, "from 8 to 2048"),
    ({"method": "cot", "hide_words": 0.1}, "is for --method=mvot"),
    ({"width": 30}, "width of 30"),
    ({"mesh": "fsdp=64"}, "needs 64 devices"),
    ({"method": "magic"}, "unknown method"),
    ({"label_smoothing": 1}, "must be below 1"),
    ({"broad_answers": "1,1,1,1"}, "takes no weights for maze"),
    ({"task": "frozenlake", "broad_answers": "1,0,1"}, "3 positive whole numbers"),
    ({"sizes": "3,99"}, "got 99"),
  ],
)
def test_train_errors(mvot_error, tmp_path, flags, cause):
  assert cause in mvot_error("train", **{"task": "maze", "out": tmp_path / "out"} | flags)
  assert not (tmp_path / "out").exists()


def test_help(capsys):
  assert cli.main([]) == 0
  assert "evaluate" in capsys.readouterr().out
  with pytest.raises(SystemExit, match="0"):
    cli.main(["train", "--help"])
  assert "--save_every" in capsys.readouterr().out
