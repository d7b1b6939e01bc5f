"""Adapters that PEFT itself saves, against PEFT's logits."""

import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.numpy
import transformers
from adapter_logits import (
  HUB,
  KINDS,
  NEW_TOKENS,
  Kind,
  difference,
  every_token,
  logits_of,
  open_peer,
  save_adapter,
  save_peer,
  save_tied,
)
from etils import epath

import mvot_jax
from mvot_jax.checkpoints import store

IDS = every_token(448)
ALL_AT_ONCE = Kind(
  {
    "target_modules": r".*\.1\..*q_proj|.*v_proj|lm_head|.*embed_tokens",
    "rank_pattern": {"0.self_attn.v_proj": 2},
    "use_dora": True,
    "modules_to_save": ["input_layernorm"],
    "bias": "all",
  },
  adds_tokens=True,
  pad_to=64,
)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
  return save_tied(tmp_path_factory.mktemp("tied"))


def assert_close(ours, theirs):
  np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def reloaded_by_peft(base, adapter, size):
  peer = open_peer(base)
  peer.resize_token_embeddings(size, mean_resizing=False)
  return peft.PeftModel.from_pretrained(peer, adapter)


@pytest.mark.parametrize("name", KINDS)
def test_logits_match_peft(name, tied, tmp_path):
  assert difference(KINDS[name], tied if KINDS[name].tied else HUB, tmp_path) < 1e-4


def test_new_tokens_are_read_and_written(tmp_path):
  save_adapter(KINDS["resized and padded"], HUB, tmp_path)
  processor, text = mvot_jax.load(tmp_path).processor, "Go <latent>up zigzag<sketch>"
  ids = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text, add_special_tokens=False)
  assert processor.text.encode(text) == ids and {448, 449, 450} <= set(ids)
  assert processor.text.decode(ids) == text
  assert processor.text.decode([511]) == "<token511>"
  assert processor.vocabulary.size == 512 and processor.vocabulary.text_mask()[448:].all()


def test_an_odd_vocabulary_loads_on_a_mesh(tmp_path):
  peer, ids = save_adapter(KINDS["resized, saved tables"], HUB, tmp_path), every_token(451)
  assert_close(mvot_jax.load(tmp_path, mesh="fsdp=2,tensor=2").logits(ids), logits_of(peer, ids))


@pytest.mark.slow
def test_an_adapter_trains_further_and_solves_and_exports(mvot, tmp_path):
  given, data, run, merged = (tmp_path / name for name in ("given", "data", "run", "merged"))
  before, ids = save_adapter(ALL_AT_ONCE, HUB, given), every_token(512)
  (wording := tmp_path / "wording.json").write_text('{"instruction": "<latent>zigzag"}')
  mvot("generate", task="maze", count=3, sizes=3, out=data)
  small = {"steps": 1, "batch_size": 1, "accumulate": 1, "branches": 1, "round_trips": 0}
  flags = {"dtype": "float32", "vq_dtype": "bfloat16", "mesh": "data=1", "wording": wording}
  mvot("train", model=given, data=data, learning_rate=1e-3, out=run, **small | flags)

  model = mvot_jax.load(run, mesh="data=1")
  logits = model.logits(ids)
  assert 0.01 < np.abs(logits - logits_of(before, ids)).max() < 1
  assert_close(logits, logits_of(reloaded_by_peft(HUB, run / "model", 512), ids))
  was, now = (
    safetensors.numpy.load_file(folder / "adapter_model.safetensors")
    for folder in (given, run / "model")
  )
  for name in (name for name in was if ".layers." in name and ".lora_" in name):
    assert now[name].shape == was[name].shape and 0 < np.abs(now[name] - was[name]).max() < 0.01
  assert model.image_tokenizer.dtype == "bfloat16"
  assert model.processor.text.encode(model.processor.task.wording.instruction) == [448, 450]

  mvot("convert", model=run, to="hf", out=merged)
  assert_close(logits_of(open_peer(merged), ids), logits)
  tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
  assert tokenizer.convert_tokens_to_ids(NEW_TOKENS) == [448, 449, 450]
  (problem,) = mvot_jax.read_problems(data)
  first, second = (m.solve(problem) for m in (model, mvot_jax.load(merged, mesh="data=1")))
  assert first.passes == second.passes > 1
  assert first.log_probability == pytest.approx(second.log_probability, abs=1e-2)


@pytest.mark.parametrize("name", ["tied, LoRA kept tied", "tied, trainable tokens, resized"])
def test_an_adapter_of_a_tied_model_is_saved_whole(name, tied, tmp_path):
  peer = save_adapter(KINDS[name], tied, tmp_path / "given")
  ids, saved = every_token(peer.config.vocab_size), tmp_path / "saved"
  store.write(mvot_jax.load(tmp_path / "given", vqgan=HUB), epath.Path(saved))
  assert_close(mvot_jax.load(saved).logits(ids), logits_of(peer, ids))
  assert_close(logits_of(reloaded_by_peft(tied, saved, ids.max() + 1), ids), logits_of(peer, ids))


def test_an_adapter_in_its_bases_folder_loads_with_it(tmp_path):
  base = shutil.copytree(HUB, tmp_path / "base")
  peer = save_adapter(KINDS["plain"], base, base)
  moved = base.rename(tmp_path / "moved")  # So the base that it names is gone.
  assert_close(mvot_jax.load(moved).logits(IDS), logits_of(peer, IDS))
  store.write(mvot_jax.load(moved), epath.Path(tmp_path / "saved"))
  assert_close(mvot_jax.load(tmp_path / "saved").logits(IDS), logits_of(peer, IDS))


def test_the_base_beside_an_adapter_counts_before_the_one_that_it_names(tmp_path):
  peer = save_adapter(KINDS["plain"], HUB, tmp_path)
  other = open_peer(HUB)
  other.model.layers[0].self_attn.q_proj.weight.data *= -1
  save_peer(other, tmp_path)
  theirs = logits_of(open_peer(tmp_path), IDS)
  assert np.abs(theirs - logits_of(peer, IDS)).max() > 0.1
  assert_close(mvot_jax.load(tmp_path, vqgan=HUB).logits(IDS), theirs)


def test_an_adapter_beside_its_merged_copy_counts_once(tmp_path):
  peer = save_adapter(KINDS["plain"], HUB, tmp_path)
  expected = logits_of(peer, IDS)
  save_peer(peer.merge_and_unload().bfloat16(), tmp_path)
  assert_close(mvot_jax.load(tmp_path, vqgan=HUB).logits(IDS), expected)


def test_a_stale_bin_beside_an_adapter_does_not_count(tmp_path):
  save_adapter(Kind({"r": 2}, safetensors=False), HUB, tmp_path)
  peer = save_adapter(KINDS["plain"], HUB, tmp_path)
  assert_close(mvot_jax.load(tmp_path).logits(IDS), logits_of(peer, IDS))


def test_adapters_that_differ_only_in_a_setting_are_told_apart(tmp_path):
  for alpha in (2, 3):
    save_adapter(Kind({"alpha_pattern": {"v_proj": alpha}}), HUB, tmp_path / str(alpha))
  assert len({mvot_jax.load(tmp_path / name).fingerprint for name in "23"}) == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
  ("kind", "cause"),
  [
    (Kind({"lora_bias": True}), "lora_bias"),
    (Kind({"init_lora_weights": "olora"}), "olora"),
    (Kind({"target_modules": ".*proj.*"}), "LoRA on the VQGAN"),
    (Kind({"target_modules": ["embed_tokens"]}, adds_tokens=True), "row 448 of lm_head"),
    (Kind({"token_indices": [448, 449, 450]}, adds_tokens=True), "row 448 of lm_head"),
  ],
)
def test_what_would_not_be_exact_is_refused_by_name(kind, cause, tmp_path):
  save_adapter(kind, HUB, tmp_path)
  with pytest.raises(ValueError, match=cause):
    mvot_jax.load(tmp_path)


@pytest.mark.parametrize(
  ("change", "cause"),
  [
    ({"peft_type": "IA3"}, "IA3"),
    ({"use_a_later_variant": True}, "use_a_later_variant"),
    ({"r": 4}, r"lora_A.weight has shape \(8, 64\)"),
    ({"layers_to_transform": [0]}, "no place for the tensor model.layers.1"),
    ({"modules_to_save": ["lm_head", "embed_tokens"]}, "embed_tokens.weight is missing"),
    ({"target_modules": "(q"}, "not a regular expression"),
  ],
)
def test_a_config_that_is_not_the_tensors_is_refused(mvot_error, change, cause, tmp_path):
  path = shutil.copytree(HUB.parent / "lora", tmp_path / "lora") / "adapter_config.json"
  path.write_text(json.dumps(json.loads(path.read_text()) | change))
  with pytest.raises(ValueError, match=cause):
    mvot_jax.load(HUB, adapter=path.parent)
  assert mvot_error("convert", model=HUB, adapter=path.parent, out=tmp_path / "out")
  assert not list(tmp_path.glob("out/*.safetensors"))
