"""From a name to a folder: shipped models, runs and hub ids."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch

import mvot_jax
from mvot_jax.checkpoints.folders import find_folder


@pytest.fixture
def hub(monkeypatch, tmp_path):
  """A stand-in that keeps to the patterns, and lays out links to blobs as the hub's cache does."""
  repositories = {}

  def download(name, *, revision, allow_patterns):
    source, cache = repositories[name, revision], tmp_path / "cache" / name
    names = [str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()]
    (cache / "blobs").mkdir(parents=True, exist_ok=True)
    for file in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
      if not (link := cache / "snapshot" / file).exists():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shutil.copy(source / file, cache / "blobs" / str(names.index(file))))
    return str(cache / "snapshot")

  monkeypatch.chdir(tmp_path)
  monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
  return repositories


def test_a_hub_id_in_metas_layout_converts_like_its_folder(hub, mvot, chameleon, tmp_path):
  hub["GAIR/Anole-7b-v0.1", None] = folder = shutil.copytree(chameleon / "native", tmp_path / "own")
  (folder / "config.json").write_text("{}")  # The hub counts downloads by this file.
  mvot("convert", model="GAIR/Anole-7b-v0.1", out="from_hub")
  mvot("convert", model=chameleon / "native", out="from_folder")
  for name in ("model-00001.safetensors", "config.json", "tokenizer.json"):
    assert len({(tmp_path / out / name).read_bytes() for out in ("from_hub", "from_folder")}) == 1
  assert mvot_jax.load(chameleon / "hub", vqgan="GAIR/Anole-7b-v0.1").backbone.vqgan


def test_an_adapters_bin_and_its_bases_revision_are_downloaded(hub, chameleon, tmp_path):
  hub["me/lora", None] = adapter = shutil.copytree(chameleon / "lora", tmp_path / "adapter")
  hub["leloy/Anole-7b-v0.1-hf", "v2"] = base = shutil.copytree(chameleon / "hub", tmp_path / "base")
  (base / "pytorch_model.bin").write_text("A second copy of the weights.")
  weights, config = adapter / "adapter_model.safetensors", adapter / "adapter_config.json"
  torch.save(safetensors.torch.load(weights.read_bytes()), adapter / "adapter_model.bin")
  weights.unlink()
  config.write_text(json.dumps(json.loads(config.read_text()) | {"revision": "v2"}))
  expected = np.load(adapter / "expected.npz")
  logits = mvot_jax.load("me/lora").logits(expected["input_ids"])
  np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
  assert not list(tmp_path.glob("cache/**/pytorch_model.bin"))


def test_the_hub_is_asked_once_however_often_a_model_is_opened(hub, chameleon):
  hub["me/model", None] = chameleon / "hub"
  first = mvot_jax.load("me/model")
  hub.clear()
  assert mvot_jax.load("me/model").fingerprint == first.fingerprint


def test_only_a_model_hides_a_shipped_name(fixtures, monkeypatch, tmp_path):
  monkeypatch.chdir(tmp_path)
  shipped = find_folder("maze-small")
  (tmp_path / "maze-small").mkdir()
  assert mvot_jax.load("maze-small").task == "maze"
  (tmp_path / "maze-small/trace.json").write_text("{}")
  assert find_folder("maze-small") == shipped
  run = shutil.copytree(fixtures / "v1/run", tmp_path / "maze-small", dirs_exist_ok=True)
  assert mvot_jax.load("maze-small").task == "frozenlake"
  shutil.rmtree(run / "model")
  with pytest.raises(FileNotFoundError, match="training is unfinished"):
    mvot_jax.load("maze-small")


def test_an_empty_folder_or_a_file_is_not_taken_for_chameleon(mvot_error, chameleon, tmp_path):
  for model in (tmp_path, chameleon / "hub/config.json"):
    line = mvot_error("train", task="maze", model=model, preset="small", out=tmp_path / "out")
    assert "not a model folder" in line
