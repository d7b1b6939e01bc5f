"""Saving, converting and training a language model that draws."""

import json
import shutil

import jax
import numpy as np
import peft
import pytest
import torch
import transformers

import mvot_jax
from mvot_jax import commands
from mvot_jax.experiments import recipes, training_data
from mvot_jax.model import hardware

pytestmark = pytest.mark.usefixtures("few_samples")
QUICK = {"task": "frozenlake", "sizes": 3, "batch_size": 2, "validation_rows": 2, "lora_rank": 2}


def some_ids(model):
  return np.r_[3:20, 380 : model.code_ids.stop][None]


def test_a_saved_model_holds_only_what_was_trained(drawing_llama, tmp_path):
  drawing_llama.save(tmp_path)
  names = {path.name for path in tmp_path.iterdir()}
  assert names == {"README.md", "mvot.json", "tuned.safetensors", "patch_vq.safetensors"}
  loaded, ids = mvot_jax.load(tmp_path), some_ids(drawing_llama)
  np.testing.assert_array_equal(loaded.logits(ids), drawing_llama.logits(ids))
  assert loaded.processor.vocabulary == drawing_llama.processor.vocabulary


def test_a_model_that_was_tuned_in_full_takes_its_base_along(llama_folder, small_lakes, tmp_path):
  model = mvot_jax.new_model(small_lakes, backbone=mvot_jax.load(llama_folder))
  trainer = mvot_jax.Trainer(model)
  trainer.step([model.episode(small_lakes[0])])
  trainer.model.save(tmp_path / "first")
  moved, ids = shutil.move(tmp_path / "first", tmp_path / "moved"), some_ids(model)
  mvot_jax.load(moved, quantize="int8").with_lora(2).save(moved)  # This must not round the base.
  mvot_jax.load(moved).save(tmp_path / "kept")
  shutil.rmtree(moved)
  kept = mvot_jax.load(tmp_path / "kept")
  np.testing.assert_array_equal(kept.logits(ids), trainer.model.logits(ids))


def test_a_users_checkpoint_in_a_folder_named_base_is_never_replaced(llama_folder, tmp_path):
  base = shutil.copytree(llama_folder, tmp_path / "base")
  before = {path: path.read_bytes() for path in base.iterdir()}
  model = mvot_jax.load(base, "bfloat16")
  model.with_lora(2).save(tmp_path)
  with pytest.raises(FileExistsError, match="is in the way"):
    model.with_params(jax.tree.map(lambda x: 2 * x, model.params)).save(tmp_path)
  assert {path: path.read_bytes() for path in base.iterdir()} == before
  assert mvot_jax.load(tmp_path).network.adapter.rank == 2


def test_a_base_that_has_changed_or_gone_is_named(save_language_model, small_lakes, tmp_path):
  base = shutil.copytree(save_language_model()[0], tmp_path / "lm")
  mvot_jax.new_model(small_lakes, backbone=mvot_jax.load(base)).save(tmp_path / "tuned")
  with pytest.raises(FileExistsError, match="checkpoint for transformers"):
    mvot_jax.load(base).save(base)
  for name, old, new in [
    ("chat_template.jinja", "assistant", "bot"),
    ("config.json", "10000.", "5."),
  ]:
    text = (base / name).read_text()
    (base / name).write_text(text.replace(old, new))
    with pytest.raises(ValueError, match="has changed since this model was saved"):
      mvot_jax.load(tmp_path / "tuned")
    (base / name).write_text(text)
  shutil.rmtree(base)
  with pytest.raises(FileNotFoundError, match="if it has moved, change `base`"):
    mvot_jax.load(tmp_path / "tuned")


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.parametrize(
  ("to", "loader"),
  [("hf", transformers.AutoModelForCausalLM), ("peft", peft.AutoPeftModelForCausalLM)],
)
def test_a_converted_model_has_the_same_logits_there_and_here(
  drawing_llama, mvot, tmp_path, to, loader
):
  drawing_llama.save(tmp_path / "saved")
  mvot("convert", model=tmp_path / "saved", out=tmp_path / "out", to=to)
  ids = some_ids(drawing_llama)
  expected = drawing_llama.logits(ids)
  theirs = loader.from_pretrained(tmp_path / "out")(torch.tensor(ids)).logits.detach()
  np.testing.assert_allclose(theirs, expected, atol=1e-4)
  again = mvot_jax.load(tmp_path / "out")
  np.testing.assert_allclose(again.logits(ids), expected, atol=1e-4)
  masks = (each.processor.vocabulary.text_mask() for each in (again, drawing_llama))
  np.testing.assert_array_equal(*masks)
  tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
  assert tokenizer.encode("<|mvot_code_1|>") == [drawing_llama.code_ids.start + 1]


@pytest.mark.slow
def test_run_gives_a_language_model_image_tokens_and_resumes(llama_folder, mvot, tmp_path):
  flags = {"model": llama_folder, "out": tmp_path, "steps": 2, "save_every": 1, **QUICK}
  assert "frozenlake, free-running, 2 problems" in mvot("run", test_count=2, **flags)
  index = json.loads((tmp_path / "model/mvot.json").read_text())
  assert (index["method"]["context"], index["priors"]) == ("full", ["change_weight"])
  trained = (tmp_path / "model/tuned.safetensors").read_bytes()
  shutil.rmtree(tmp_path / "model")
  shutil.rmtree(tmp_path / "checkpoints/steps/2")
  mvot("train", **flags)
  assert (tmp_path / "model/tuned.safetensors").read_bytes() == trained


@pytest.mark.parametrize("method", ["mvot", "direct", "cot", "cot_no_layout", "interleaved"])
def test_every_method_has_a_recipe(llama_folder, tmp_path, method):
  job = commands.TrainJob(model=llama_folder, task="frozenlake", method=method, out=tmp_path)
  index = job.read_index()
  spec = training_data.find_source(job, index, "")
  config = recipes.resolve_config(spec.job, {"frozenlake": spec}, index)
  assert config.reasoning.method == method
  assert config.rows.hide_frames == (0.5 if method == "interleaved" else 0)


@pytest.mark.slow
def test_chameleons_vqgan_serves_a_sharded_quantized_model(llama_folder, fixtures, mvot, tmp_path):
  flags = {"quantize": "int8", "mesh": "fsdp=2,tensor=2", "remat": True, "picture_side": 16}
  vqgan = fixtures / "chameleon/hub"
  mvot("run", model=llama_folder, vqgan=vqgan, out=tmp_path, steps=1, test_count=1, **QUICK | flags)
  codebook = mvot_jax.load(tmp_path).image_tokenizer.codebook
  np.testing.assert_array_equal(codebook, mvot_jax.load(vqgan).image_tokenizer.codebook)


@pytest.mark.parametrize(
  ("flags", "cause"),
  [
    ({"window": 1}, "--window is for a new model"),
    ({"preset": "anole-7b"}, "takes no --preset"),
    ({"objective": "grpo"}, "first tune this one"),
    ({"train_head": True}, "own head stays frozen"),
  ],
)
def test_flags_that_do_not_suit_it_are_refused(llama_folder, mvot_error, tmp_path, flags, cause):
  assert cause in mvot_error("train", model=llama_folder, task="frozenlake", out=tmp_path, **flags)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["supervised", "grpo"])
def test_memory_sizes_up_a_language_model_by_its_task(llama_folder, monkeypatch, objective):
  chips = hardware.Chips(jax.devices()[:1], 2**33)
  monkeypatch.setattr(hardware, "named_chips", lambda _: chips)
  flags = {"task": "frozenlake", "decode": True, "objective": objective, "max_codes": 8}
  found = commands.memory(commands.MemoryJob(model=llama_folder, topology="t4", **flags))
  longest = max(mvot_jax.draw_problems("frozenlake", 200), key=lambda lake: len(lake.executed))
  assert found.fits and found.decoding.fits
  assert 38 * len(longest.frames) < found.decoding.slots < 4096


def test_the_stored_sample_keeps_its_logits(fixtures):
  model = mvot_jax.load(fixtures / "v11/language_model")
  expected = np.load(fixtures / "v11/language_model/logits.npy")
  np.testing.assert_allclose(model.logits(some_ids(model))[0, -1], expected, atol=1e-4)
