"""Folders as transformers and PyTorch leave them."""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from adapter_logits import HUB, every_token, logits_of, open_peer, save_peer, save_tied
from etils import epath
from PIL import Image

import mvot_jax
from mvot_jax.checkpoints import store

IDS = every_token(448)
PICTURE = np.random.default_rng(0).integers(256, size=(50, 50, 3), dtype=np.uint8)


def changed_peer(factor):
  peer = open_peer(HUB)
  peer.lm_head.weight.data *= factor
  return peer


def assert_loads_as(folder, peer):
  ours = mvot_jax.load(folder, vqgan=HUB).logits(IDS)
  np.testing.assert_allclose(ours, logits_of(peer, IDS), atol=1e-4, rtol=0)


def save_bin(weights, folder, shards=1):
  """As transformers 4 wrote it; transformers 5 only reads it."""
  if shards == 1:
    return torch.save(weights, folder / "pytorch_model.bin")
  places = {
    n: f"pytorch_model-{i % shards + 1:05}-of-{shards:05}.bin" for i, n in enumerate(weights)
  }
  for file in set(places.values()):
    torch.save({name: weights[name] for name in places if places[name] == file}, folder / file)
  index = {"metadata": {}, "weight_map": places}
  (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


SAVERS = {
  "whole": lambda peer, folder: peer.save_pretrained(folder),
  "shards": lambda peer, folder: peer.save_pretrained(folder, max_shard_size="500KB"),
  "bin": lambda peer, folder: save_bin(peer.state_dict(), folder),
  "bin shards": lambda peer, folder: save_bin(peer.state_dict(), folder, shards=3),
}


@pytest.fixture
def folder(tmp_path):
  """All but the weights."""
  return shutil.copytree(HUB, tmp_path / "hub", ignore=shutil.ignore_patterns("model*"))


@pytest.mark.parametrize(
  "saves",
  [
    ["bin"],
    ["bin shards"],
    ["shards", "whole"],
    ["whole", "shards"],
    ["bin", "shards"],
    ["whole", "bin"],
    ["bin shards", "bin"],
  ],
  ids=", then ".join,
)
def test_the_weights_are_those_that_transformers_loads(folder, tmp_path, saves):
  for index, name in enumerate(saves):
    (part := tmp_path / str(index)).mkdir()
    SAVERS[name](changed_peer(0.5 - index), part)
    shutil.copytree(part, folder, dirs_exist_ok=True)  # Nothing of the earlier save is deleted.
  assert_loads_as(folder, open_peer(folder))


def test_a_variant_loads_if_it_is_the_only_one(folder):
  (peer := changed_peer(-1)).save_pretrained(folder, variant="a", max_shard_size="500KB")
  assert_loads_as(folder, peer)
  peer.save_pretrained(folder, variant="b", max_shard_size="500KB")
  with pytest.raises(ValueError, match="variants"):
    mvot_jax.load(folder)


@pytest.mark.parametrize("wrapper", ["compiled", "compiled layers", "parallel and compiled"])
def test_wrappers_prefixes_are_dropped(folder, wrapper):
  peer = wrapped = changed_peer(-1)
  if wrapper == "compiled layers":
    peer.model.layers[1] = torch.compile(peer.model.layers[1], backend="eager")
  else:
    wrapped = torch.compile(peer, backend="eager")
  if wrapper == "parallel and compiled":
    wrapped = torch.nn.DataParallel(wrapped)
  assert any("_orig_mod." in name for name in wrapped.state_dict())
  safetensors.torch.save_file(wrapped.state_dict(), folder / "model.safetensors")
  assert_loads_as(folder, changed_peer(-1))


def test_a_tied_head_need_not_be_stored(mvot, tmp_path):
  tied = save_tied(tmp_path / "tied")
  assert "lm_head.weight" not in safetensors.torch.load_file(tied / "model.safetensors")
  assert_loads_as(tied, open_peer(tied))
  mvot("convert", model=tied, vqgan=HUB, out=tmp_path / "out")
  np.testing.assert_array_equal(*(logits_of(open_peer(f), IDS) for f in (tied, tmp_path / "out")))


def test_a_stored_head_counts_even_if_the_config_says_tied(tmp_path):
  peer = open_peer(HUB)
  peer.config.tie_word_embeddings = True
  assert_loads_as(save_peer(peer, tmp_path), open_peer(tmp_path))


@pytest.mark.parametrize("name", ["pytorch_model.bin", "adapter_model.bin"])
def test_code_in_a_bin_is_refused_and_not_run(mvot_error, folder, tmp_path, name):
  class MakesAFolder:
    def __reduce__(self):
      return os.mkdir, (str(tmp_path / "made"),)

  save_bin(open_peer(HUB).state_dict(), folder)
  shutil.copy(HUB.parent / "lora/adapter_config.json", folder)
  torch.save({"weight": MakesAFolder()}, folder / name)
  line = mvot_error("convert", model=folder, out=tmp_path / "out")
  assert name in line and "mkdir, which is refused" in line
  assert not (tmp_path / "made").exists()


def test_a_missing_shard_and_an_lfs_pointer_are_named(tmp_path):
  shard = shutil.copytree(HUB, tmp_path / "hub") / "model-00002-of-00003.safetensors"
  shard.write_text("version https://git-lfs.github.com/spec/v1\n")
  with pytest.raises(ValueError, match=f"{shard.name} is a Git LFS pointer"):
    mvot_jax.load(shard.parent)
  shard.unlink()
  with pytest.raises(FileNotFoundError, match=f"{shard.name}: no such file"):
    mvot_jax.load(shard.parent)


def save_processor(folder, **settings):
  processor = transformers.AutoProcessor.from_pretrained(HUB)
  vars(processor.image_processor).update(settings)
  processor.save_pretrained(folder)
  assert "image_processor" in json.loads((folder / "processor_config.json").read_text())


def assert_pictures_as_in(folder, model):
  theirs = transformers.AutoProcessor.from_pretrained(folder).image_processor
  expected = theirs(Image.fromarray(PICTURE), return_tensors="np").pixel_values[0]
  ours = model.image_tokenizer.picture_pixels(PICTURE)
  np.testing.assert_allclose(ours.transpose(2, 0, 1), expected, atol=1e-6)


@pytest.mark.parametrize(
  "settings",
  [
    {"rescale_factor": 2 / 255},
    {"rescale_factor": 1 / 255, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 2},
    {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}},
  ],
)
def test_picture_settings_are_those_that_transformers_reads(mvot, tmp_path, settings):
  folder = shutil.copytree(HUB, tmp_path / "hub")  # Its preprocessor_config.json goes stale.
  save_processor(folder, **settings)
  assert_pictures_as_in(folder, mvot_jax.load(folder))
  mvot("convert", model=folder, out=tmp_path / "out")
  assert_pictures_as_in(folder, mvot_jax.load(tmp_path / "out"))


def test_picture_settings_beside_an_adapter_count_and_are_saved(tmp_path):
  adapter = shutil.copytree(HUB.parent / "lora", tmp_path / "lora")
  save_processor(adapter, size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
  model = mvot_jax.load(HUB, adapter=adapter)
  assert_pictures_as_in(adapter, model)
  codes = model.image_tokenizer.encode_frame(PICTURE)
  assert codes.shape == model.processor.images.shape == (4, 4)
  store.write(model, epath.Path(tmp_path / "saved"))
  assert_pictures_as_in(adapter, mvot_jax.load(tmp_path / "saved"))
