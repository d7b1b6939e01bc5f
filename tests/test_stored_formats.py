"""What a release wrote must open in every later one. Expected values are that release's own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from etils import epath
from PIL import Image

import mvot_jax
from mvot_jax import commands
from mvot_jax.data.code_cache import CodeCache
from mvot_jax.environments.formats.datasets import read_splits
from mvot_jax.environments.registry import BUILT_IN
from mvot_jax.experiments import jobs
from mvot_jax.model import sharding
from mvot_jax.scoring.evaluate import Progress

FIXTURES = Path(__file__).parent / "fixtures"
MODELS = sorted(str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.rglob("mvot.json"))
EVERY_THIRD_STEP = f"{FIXTURES}/v6/every_third_step.py:EveryThirdStep"


@pytest.mark.parametrize("task", ["maze", "minibehavior", "frozenlake"])
@pytest.mark.parametrize("kind", ["", "-plan"])
def test_a_stored_dataset_keeps_its_splits_and_its_art(fixtures, task, kind):
  folder = fixtures / "v1" / f"{task}{kind}"
  assert all(problem.split == split for split, (problem,) in read_splits(folder).items())
  (problem,) = mvot_jax.read_problems(folder)
  # Pillow's releases may shade an edge a little differently.
  stored = np.asarray(Image.open(folder / "pictures/test-0.png"), int)
  assert np.abs(problem.frames[0] - stored).mean() < 0.5


@pytest.mark.parametrize(
  ("model", "adapter", "method", "logits"),
  [
    ("v2/model", None, "cot", [-0.76227, -0.69597, 0.3163, -0.5621]),
    ("v3/model", None, "mvot", [0.96107, 1.35505, -0.70758, 0.79612]),
    ("v11/model", None, "mvot", [0.10844, -0.68373, -0.46437, 0.13585]),
    ("v11/parallel", None, "search", [-1.22162, 0.14219, 0.47966, -0.38933]),
    ("chameleon/hub", "v1/adapter", "mvot", [0.24663, 0.7279, 1.30979, 2.28447]),
  ],
)
def test_a_stored_model_keeps_its_logits(fixtures, model, adapter, method, logits):
  model = mvot_jax.load(fixtures / model, adapter=adapter and fixtures / adapter)
  assert model.method == method
  np.testing.assert_allclose(model.logits([range(12)])[0, -1, :4], logits, atol=1e-4)


def described(model):
  """Returns all that a model's index decides, as plain values."""
  processor = model.processor
  return {
    "task": model.task,
    "tasks": {name: (task.kind, task.words_to_json()) for name, task in processor.tasks.items()},
    "frames": model.frames,
    "method": (model.method, processor.context),
    "draw": model.draw,
    "images": processor.images.to_json(),
    "text": getattr(processor.text, "pieces", None),
    "longest_text": processor.longest_text,
    "vocabulary": processor.vocabulary,
    "transformer": model.network.config,
    "history": list(model.history),
    "priors": model.priors,
    "data": model.data_record,
  }


def problem_for(model):
  """Returns a problem whose frames the model can read. One of interleaved data reads any."""
  task, sizes = BUILT_IN.get(model.task), model.processor.images.sizes
  if task is None:
    return mvot_jax.draw_problems("frozenlake", 1)[0]
  return mvot_jax.draw_problems(task, 1, sizes=sizes[:1] if task.has_grid_sizes else ())[0]


@pytest.mark.parametrize("name", MODELS)
def test_a_stored_model_is_the_same_once_it_is_saved_in_the_newest_format(name, tmp_path):
  method = EVERY_THIRD_STEP if name == "v6/model" else None
  if name.endswith("adapter"):
    stored = mvot_jax.load(FIXTURES / "chameleon/hub", adapter=FIXTURES / name)
  else:
    stored = mvot_jax.load(FIXTURES / name, method=method)
  stored.save(tmp_path)
  assert json.loads((tmp_path / "mvot.json").read_text())["format_version"] == 11
  again, problem = mvot_jax.load(tmp_path, method=method), problem_for(stored)
  np.testing.assert_array_equal(again.logits([range(12)]), stored.logits([range(12)]))
  image = mvot_jax.Image(problem.frames[1], size=problem.size)
  found, wanted = (model.processor.codes(image) for model in (again, stored))
  np.testing.assert_array_equal(found, wanted)
  assert described(again) == described(stored)


def test_a_stored_adapter_keeps_its_new_tokens_and_its_vqgans_dtype(fixtures):
  model = mvot_jax.load(fixtures / "chameleon/hub", adapter=fixtures / "v5/adapter")
  pefts = [-1.23157, -1.4486, 0.67079, 3.27152]
  np.testing.assert_allclose(model.logits([[*range(12), 449]])[0, -1, :4], pefts, atol=1e-4)
  assert model.image_tokenizer.dtype == "bfloat16"


def test_a_stored_small_model_keeps_its_adapter_and_names_its_method(fixtures):
  with pytest.raises(ValueError, match="names the method EveryThirdStep"):
    mvot_jax.load(fixtures / "v6/model")
  model = mvot_jax.load(fixtures / "v6/model", method=EVERY_THIRD_STEP)
  found = [each.logits([range(12)])[0, -1, :4] for each in (model, model.without_lora())]
  wanted = [[0.94494, 0.37654, 0.37023, -0.62315], [1.30993, 1.1671, 0.23305, -0.90539]]
  np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_a_stored_planner_keeps_its_window_and_a_stored_dataset_its_plans(fixtures):
  model = mvot_jax.load(fixtures / "v7/model")
  (problem,) = mvot_jax.read_problems(fixtures / "v1/frozenlake-plan")
  batch = model.pack([model.episode(problem)])
  assert model.method == "search" and model.prompt(problem.frames[0]).parts[1].codes.shape == (4, 5)
  assert model.log_probs(batch).sum() == pytest.approx(-370.961, rel=1e-4)


def test_a_stored_model_knows_what_it_was_trained_on(fixtures):
  """It is of a mixture of a file and fresh lakes, with the stored lakes held out."""
  record, data = mvot_jax.load(fixtures / "v10/model").data_record, fixtures / "original_splits/a"
  rows = mvot_jax.read_problems(data / "train.jsonl")
  assert [record.was_trained_on(row) for row in rows] == [True, True, False, False]
  (held,) = mvot_jax.read_problems(fixtures / "v1/frozenlake/train.jsonl")
  (other,) = mvot_jax.draw_problems("frozenlake", 1, seed=7)
  assert [record.may_have_trained_on(lake) for lake in (held, other)] == [False, True]


def test_stored_codes_are_found_with_no_encoding(fixtures, hub_model):
  vqgan, frame = hub_model.image_tokenizer, np.arange(48 * 48 * 3).astype(np.uint8)
  cache = CodeCache(
    hub_model.processor.images, sharding.make_mesh(), epath.Path(fixtures / "v1/codes")
  )
  image = mvot_jax.Image(frame := frame.reshape(48, 48, 3))
  np.testing.assert_array_equal(cache.codes(image, 0), vqgan.encode_frame(frame))
  assert cache.codes(image, 1).shape == cache.codes(image, 0).shape


def test_the_stored_traces_of_an_unfinished_evaluation_read(fixtures, lake_model):
  (problem,) = mvot_jax.read_problems(fixtures / "v1/frozenlake")
  (stored,) = Progress(epath.Path(fixtures / "v1/unfinished")).read(lambda codes: codes).values()
  assert stored.record() == lake_model.solve(problem).record()


def test_a_stored_lossy_tokenizer_keeps_its_codes(fixtures):
  (problem,) = mvot_jax.read_problems(fixtures / "v1/frozenlake/train.jsonl")
  images = mvot_jax.load(fixtures / "v3/model").image_tokenizer
  codes = images.encode(problem.frames[0][None] / 127.5 - 1)
  assert codes[0, :2].tolist() == [[9, 1, 5, 1, 4, 0], [11, 10, 11, 11, 1, 0]]


def test_a_stored_tfds_dataset_reads(fixtures):
  (problem,) = mvot_jax.read_problems(fixtures / "v1/tfds")
  assert (" ".join(problem.actions), problem.answer) == ("left right up down up right", "A")


def test_a_stored_run_resumes_from_its_checkpoint(mvot, fixtures, tmp_path):
  stored = fixtures / "v1/run"
  out = shutil.copytree(stored, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
  sizes = {"sizes": 3, "width": 8, "layers": 1, "heads": 2, "mesh": "data=1", "validation_rows": 4}
  mvot("train", task="frozenlake", steps=2, out=out, **sizes)
  for name in ("model/model.safetensors", "model/patch_vq.safetensors", "train.jsonl"):
    assert (out / name).read_bytes() == (stored / name).read_bytes()
  assert described(mvot_jax.load(out)) == described(mvot_jax.load(stored))


def test_a_stored_flag_file_keeps_its_recipe_and_its_loss(fixtures, tmp_path):
  def parsed(text):
    (tmp_path / "run.flags").write_text(text)
    job = jobs.parse(commands.RunJob, [f"--flagfile={tmp_path}/run.flags"])
    return job.window, job.raw_distances

  stored = (fixtures / "v1/run.flags").read_text()
  assert parsed(stored) == (0, True)
  assert parsed(stored + "--window=2\n") == (2, True)
  assert parsed(stored.replace("--model=", "--model=maze-small")) == (None, True)
  assert parsed(stored.replace("format_version 1", "format_version 2")) == (None, None)


@pytest.mark.slow
def test_a_stored_flag_file_repeats_its_run(fixtures, tmp_path):
  mvot = Path(sys.executable).with_name("mvot")
  flags = [f"--flagfile={fixtures / 'v1/run.flags'}", f"--out={tmp_path}"]
  rounding = {"OPENBLAS_CORETYPE": "Haswell"}  # The first weights depend on the BLAS kernel.
  subprocess.run([mvot, "run", *flags], env=os.environ | rounding, check=True)
  assert mvot_jax.load(tmp_path).history[-1]["loss"] == pytest.approx(5.50986, rel=1e-3)


def test_a_stored_dataset_of_a_users_simulator_reads(fixtures):
  task = f"{fixtures.parents[1]}/examples/sokoban.py:Sokoban"
  (problem,) = mvot_jax.read_problems(fixtures / "v1/sokoban", task=task)
  assert problem.answer == json.loads((fixtures / "v1/sokoban/test.jsonl").read_text())["answer"]
  stored = np.asarray(Image.open(fixtures / "v1/sokoban/pictures/test-0.png"), int)
  assert np.abs(problem.frames[0] - stored).mean() < 0.5


def test_stored_replies_are_not_asked_for_again(mvot, server, fixtures, tmp_path):
  stored, out = fixtures / "v1/hosted", tmp_path / "out"
  shutil.copytree(stored / "replies", out / "replies")
  record = json.loads((stored / "hosted.settings.json").read_text())
  record["settings"]["base_url"] = server.url
  (out / "hosted.settings.json").write_text(json.dumps(record))
  mvot("hosted", model="mock", mode="cot", base_url=server.url, data=fixtures / "v1/maze", out=out)
  assert not server.requests
  assert (out / "predictions.jsonl").read_text() == (stored / "predictions.jsonl").read_text()


@pytest.mark.parametrize("lost", ["replies", "transcripts.jsonl"])
def test_a_stored_probe_resumes_from_its_flag_file(mvot, server, fixtures, tmp_path, lost):
  stored = fixtures / "v1/probe"
  skipped = shutil.ignore_patterns(lost, "results.jsonl")
  out = shutil.copytree(stored, tmp_path / "out", ignore=skipped)
  mvot("probe", flagfile=out / "probe.flags", base_url=server.url, out=out)
  assert not server.requests
  assert (out / "results.jsonl").read_text() == (stored / "results.jsonl").read_text()


def test_a_newer_format_is_refused(tmp_path):
  (tmp_path / "mvot.json").write_text('{"format_version": 99}')
  with pytest.raises(ValueError, match="format version 99 needs a newer"):
    mvot_jax.load(tmp_path)
