"""Starting a command again, after its data or its folder has met with something."""

import copy
import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from etils import epath
from PIL import Image

import mvot_jax
from mvot_jax.data import problems
from mvot_jax.environments import game
from mvot_jax.environments.registry import resolve_task
from mvot_jax.experiments import inference
from mvot_jax.io import outputs
from mvot_jax.sampling import rollout
from mvot_jax.scoring import evaluate

TINY = {"width": 8, "layers": 1, "heads": 2, "mesh": "data=1", "steps": 1, "batch_size": 2}


@pytest.fixture
def data(tmp_path):
  """Three problems of two steps each."""
  (folder := tmp_path / "data").mkdir()
  lakes = game.generate_split(resolve_task("frozenlake"), "train", 40, seed=0, sizes=[3])
  records = []
  for n, problem in enumerate([lake for lake in lakes if len(lake.executed) > 1][:3]):
    for index in range(3):
      Image.fromarray(problem.frames[index]).save(folder / f"{n}-{index}.png")
    steps = [{"text": "Go.", "image": f"{n}-{index}.png"} for index in (1, 2)]
    records.append({"prompt": f"{n}?", "image": f"{n}-0.png", "steps": steps, "answer": "A"})
  for name, part in (("train", records[:2]), ("validation", records[2:])):
    lines = (json.dumps(record | {"size": 3}) + "\n" for record in part)
    (folder / f"{name}.jsonl").write_text("".join(lines))
  return folder


def test_a_run_says_what_it_read_and_notices_damage(mvot, mvot_error, data, tmp_path):
  flags = {"data": data, "out": (out := tmp_path / "run"), **TINY}
  printed = mvot("train", **flags)
  weights = sum(x.size for x in jax.tree.leaves(mvot_jax.load(out)))
  assert "2 examples with 4 steps and 6 pictures; 1 more" in printed
  assert f"{weights:,} trainable of {weights:,} (100.0%)" in printed

  whole = {path: path.read_bytes() for path in (out / "model").iterdir() if path.suffix != ".md"}
  for path in whole:
    path.write_bytes(whole[path][:-20])
    assert "rebuilt from the checkpoint" in mvot("train", **flags)
    assert {path: path.read_bytes() for path in whole} == whole
  assert "rebuilt" not in mvot("train", **flags)

  (out / "model/model.safetensors").unlink()
  shutil.rmtree(out / "checkpoints")
  assert "with no checkpoint left" in mvot_error("train", **flags)


@pytest.mark.parametrize("name", ["1-1.png", "2-2.png"])
def test_an_edited_picture_is_another_run_and_one_saved_anew_is_not(
  mvot, mvot_error, data, tmp_path, name
):
  flags = {"data": data, "out": tmp_path / "run", **TINY, "steps": 0}
  mvot("train", **flags)
  picture = np.array(Image.open(data / name))
  Image.fromarray(picture).convert("RGBA").save(data / name, compress_level=0)
  mvot("train", **flags)
  picture[0, 0] += 1
  Image.fromarray(picture).save(data / name)
  assert "a picture or a step of its data has changed" in mvot_error("train", **flags)

  record = json.loads((path := tmp_path / "run/train.settings.json").read_text())
  del record["settings"]["contents"]  # As an earlier release wrote it.
  path.write_text(json.dumps(record))
  mvot("train", **flags)


OWN_CODE = """
import numpy as np
from mvot_jax import Method, latest_frame

WEIGHT = 1.0

def loss(model, batch):
  return {"nll": (-WEIGHT * model.log_probs(batch).sum(), batch.weights.sum())}

def context(episode):
  return latest_frame(episode)[-50:]

class Last(Method):
  def episode(self, true):
    return true.with_trace(true.trace[-2:])

  def next_part(self, episode):
    return None

class Grey:
  codebook, calls = np.linspace(-1, 1, 8)[:, None], 0

  def encode(self, pixels):
    self.calls += 1
    return (pixels[:, :2, :2, 0] * 3 + 4).astype(int)

  def decode(self, codes):
    return self.codebook[codes].repeat(3, axis=-1)
"""


def test_edited_code_is_another_run_and_moved_code_is_not(mvot, mvot_error, data, tmp_path):
  def flags(folder, code):
    (path := tmp_path / folder / "own_code.py").parent.mkdir(exist_ok=True)
    path.write_text(code)
    names = {"loss": "loss", "context": "context", "method": "Last", "image_tokenizer": "Grey"}
    own = {flag: f"{path}:{name}" for flag, name in names.items()}
    return {"data": data, "out": tmp_path / "run", **TINY, "steps": 0, **own}

  mvot("train", **flags("first", OWN_CODE))
  mvot("train", **flags("moved", f"# A comment.{OWN_CODE}"))
  for part, old, new in [
    ("loss", "= 1.0", "= 2.0"),
    ("context", "-50", "-60"),
    ("method", "[-2:]", "[-3:]"),
    ("image tokenizer", ":2, 0]", ":2, 1]"),
  ]:
    edited = flags("moved", OWN_CODE.replace(old, new))
    assert f"its {part} has changed" in mvot_error("train", **edited)
  (tmp_path / "run/train.provenance.json").unlink()
  mvot("train", **edited)


def test_a_simulator_that_draws_its_steps_anew_changes_the_contents():
  lakes = game.generate_split(resolve_task("frozenlake"), "train", 3, seed=0, sizes=[3])
  task = copy.copy(lakes[0].definition)
  task.name, task.is_built_in = "own", False
  own = [dataclasses.replace(lake, definition=task, frames=list(lake.frames)) for lake in lakes]
  redrawn = [dataclasses.replace(p, frames=[*p.frames[:-1], 255 - p.frames[-1]]) for p in own]
  assert problems.digest_contents(own, "drawn") != problems.digest_contents(redrawn, "drawn")


def test_a_record_with_no_sampling_seed_matches_any(tmp_path):
  folder = epath.Path(tmp_path)
  outputs.claim(folder, "probe", {"temperature": 1}, ())
  assert (
    outputs.describe_difference(folder, "probe", {"temperature": 1, "sampling_seed": 1}) is None
  )
  outputs.claim(folder, "probe", {"sampling_seed": 2}, ())
  assert (
    outputs.describe_difference(folder, "probe", {"sampling_seed": 1})
    == "its sampling_seed is 2, not 1"
  )


@pytest.mark.slow
def test_a_batch_may_have_hundreds_of_micro_batches(mvot, data, tmp_path):
  mvot("train", data=data, out=tmp_path / "run", **TINY | {"batch_size": 260, "micro_batch": 1})
  assert np.isfinite(mvot_jax.load(tmp_path / "run").history[-1]["loss"])


@pytest.mark.slow
def test_an_evaluation_goes_on_from_where_it_was(mvot, fixtures, tmp_path, monkeypatch):
  monkeypatch.setattr(rollout, "batch_rows", lambda _: 2)  # So that all share one program.
  mvot("generate", task="frozenlake", count=50, sizes=3, out=tmp_path / "data")
  flags = {"model": fixtures / "v1/model", "data": tmp_path / "data", "temperature": 1.5}
  mvot("evaluate", **flags, out=tmp_path / "unbroken")
  count = json.loads((tmp_path / "unbroken/metrics.json").read_text())["count"]
  judged, judge, generate, asked = [], evaluate._score_problem, mvot_jax.Model.generate, []

  def killed_at_the_fifth(*arguments, **more):
    judged.append(1)
    if len(judged) == 5:
      raise SystemExit
    return judge(*arguments, **more)

  def counted(model, prompts, **more):
    asked.append(len(prompts))
    return generate(model, prompts, **more)

  monkeypatch.setattr(evaluate, "_SECONDS_BETWEEN_WRITES", -1)
  monkeypatch.setattr(evaluate.Progress, "close", lambda _: None)  # A kill gives no such chance.
  monkeypatch.setattr(evaluate, "_score_problem", killed_at_the_fifth)
  monkeypatch.setattr(mvot_jax.Model, "generate", counted)
  with pytest.raises(SystemExit):
    mvot("evaluate", **flags, out=tmp_path / "killed")
  shutil.copytree(tmp_path / "killed", tmp_path / "other")
  assert "Going on" in mvot("evaluate", **flags, out=tmp_path / "killed")
  mvot("evaluate", **flags, seed=1, out=tmp_path / "other")
  assert asked == [count, count - 5, count]
  for name in ("metrics.json", "predictions.jsonl", "report.html"):
    assert (tmp_path / "killed" / name).read_text() == (tmp_path / "unbroken" / name).read_text()
  assert not list(tmp_path.glob("killed/unfinished*"))


def test_an_unfinished_evaluation_keeps_each_traces_episode(lake_model, lakes, tmp_path):
  trace, kept = lake_model.solve(lakes[0], temperature=2.0), evaluate.Progress(epath.Path(tmp_path))
  kept.add(0, trace)
  kept.close()
  again = kept.read(lake_model.processor.images.decode_frame)[0]
  batches = (jax.tree.leaves(lake_model.pack([each.episode])) for each in (again, trace))
  assert all(map(np.array_equal, *batches))
  np.testing.assert_array_equal(again.token_log_probs, trace.token_log_probs)
  np.testing.assert_array_equal(again.episode.trace[1].pixels, trace.steps[0].image)


def test_solve_draws_stories_of_every_depth():
  images = type("Images", (), {"sizes": (4,)})
  processor = type("Processor", (), {"images": images})
  fields = {"task": "mathworld", "frames": "drawn", "processor": processor, "data_record": None}
  model = type("Model", (), fields)
  jobs = [inference.SolveJob(model="unused", seed=seed) for seed in range(40)]
  depths = {len(inference._generate_problem(job, model).actions) - 1 for job in jobs}
  assert depths == set(range(1, 7))
