import argparse
import collections
import json
import os
import shutil

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import torch
from etils import epath

import mvot_jax
from mvot_jax.backbones import chameleon_hub
from mvot_jax.checkpoints import tensors, weight_files
from mvot_jax.sequences.batch import pad
from mvot_jax.sequences.rows import Branch, Leaf, Row
from mvot_jax.tokenizers import vqgan_network


def edit_hub(chameleon, folder, change):
  """Copies the hub checkpoint into one file, with `change` applied to its tensors."""
  shutil.copytree(chameleon / "hub", folder, ignore=shutil.ignore_patterns("model*"))
  shards = map(safetensors.numpy.load_file, (chameleon / "hub").glob("*.safetensors"))
  weights = {name: tensor for shard in shards for name, tensor in shard.items()}
  safetensors.numpy.save_file(change(weights), folder / "model.safetensors")
  return folder


@pytest.mark.parametrize(
  ("layout", "adapter"),
  [("hub", None), ("native", None), ("native/models/7b", "lora"), ("hub", "lora")],
)
def test_logits_match_the_reference(chameleon, layout, adapter):
  expected = np.load(chameleon / (adapter or "hub") / "expected.npz")
  model = mvot_jax.load(chameleon / layout, adapter=adapter and chameleon / adapter)
  np.testing.assert_allclose(model.logits(expected["input_ids"]), expected["logits"], atol=1e-4)


def test_bfloat16_on_a_mesh_is_close(chameleon):
  expected = np.load(chameleon / "lora/expected.npz")
  model = mvot_jax.load(chameleon / "hub", "bfloat16", chameleon / "lora", mesh="fsdp=2,tensor=2")
  assert (
    model.network.transformer().lm_head.kernel[...].addressable_shards[0].data.nbytes
    == 32 * 224 * 2
  )
  assert 1e-3 < np.abs(model.logits(expected["input_ids"]) - expected["logits"]).max() < 0.3


def test_the_released_codes_losses(chameleon):
  expected = np.load(chameleon / "lora/expected.npz")
  model = mvot_jax.load(chameleon / "hub", adapter=chameleon / "lora")
  rows = [
    Row(ids[:1], [Branch(1, (), Leaf(ids[1:], (labels[2:] >= 0).tolist()))])
    for ids, labels in zip(expected["input_ids"].tolist(), expected["labels"], strict=True)
  ]
  assert (expected["labels"][:, :2] < 0).all()
  batch = pad(rows, rows[0].shape(), model.processor.vocabulary)
  terms = mvot_jax.mvot_loss(model, euclidean=True, label_smoothing=0.1)(model, batch)
  found = {name: float(total / count) for name, (total, count, *_) in terms.items()}
  assert found["cross_entropy"] == pytest.approx(expected["loss_ce"], abs=1e-4)
  assert found["discrepancy"] == pytest.approx(expected["loss_discrepancy"], abs=1e-4)
  assert found["loss"] == pytest.approx(expected["loss_total_official"], abs=2e-2)


def test_the_7b_has_exactly_the_manifests_tensors(chameleon):
  config, vq = chameleon_hub.read_configs(json.loads((chameleon / "config-7b.json").read_text()))
  shapes = tensors.tensor_shapes(config)
  shapes |= {f"model.vqmodel.{n}": shape for n, shape in vqgan_network.tensor_shapes(vq).items()}
  manifest = json.loads((chameleon / "manifest-7b.json").read_text())
  assert shapes == {name: tuple(entry["shape"]) for name, entry in manifest.items()}
  assert (config, vq.side) == (type(config)(), 32)


@pytest.mark.parametrize(
  "name", ["model.layers.1.mlp.up_proj.weight", "model.vqmodel.quant_conv.bias"]
)
@pytest.mark.parametrize("fault", ["missing", "extra", "misshapen"])
def test_a_faulty_tensor_is_named(chameleon, tmp_path, name, fault):
  def spoil(weights):
    tensor = weights[name] if fault == "extra" else weights.pop(name)
    return (
      weights
      | {"missing": {}, "extra": {name + "2": tensor}, "misshapen": {name: tensor[1:]}}[fault]
    )

  with pytest.raises(ValueError, match=f"tensor {name}"):
    mvot_jax.load(edit_hub(chameleon, tmp_path / "hub", spoil))


def test_a_checkpoint_with_no_decoder_takes_one(chameleon, hub_model, tmp_path):
  folder = edit_hub(
    chameleon, tmp_path / "hub", lambda w: {n: t for n, t in w.items() if ".decoder." not in n}
  )
  with pytest.raises(ValueError, match=r"no VQ decoder.*--vqgan"):
    mvot_jax.load(folder)
  codes = np.arange(64).reshape(1, 8, 8)
  for source in ("native/tokenizer/vqgan.ckpt", "hub"):
    decoded = mvot_jax.load(folder, vqgan=chameleon / source).image_tokenizer.decode(codes)
    np.testing.assert_array_equal(decoded, hub_model.image_tokenizer.decode(codes))


def test_a_hub_id_is_downloaded_and_an_adapter_finds_its_base(chameleon, monkeypatch, tmp_path):
  monkeypatch.chdir(tmp_path)
  known = {"leloy/Anole-7b-v0.1-hf": chameleon / "hub"}
  monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: known[name])
  expected = np.load(chameleon / "lora/expected.npz")
  logits = mvot_jax.load(chameleon / "lora").logits(expected["input_ids"])
  np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
  with pytest.raises(FileNotFoundError, match="nobody/nothing: no such model folder"):
    mvot_jax.load("nobody/nothing")


def test_torch_views_are_read_exactly(tmp_path):
  whole = torch.randn(6, 8)
  saved = {"turned": whole.T, "part": whole[2:5, 1::2], "half": whole.bfloat16(), "none": None}
  torch.save({"state_dict": saved, "epoch": 3}, tmp_path / "views.pth")
  read = weight_files.read_torch_archive(epath.Path(tmp_path / "views.pth"))
  assert set(read) == {"turned", "part", "half"}
  for name, tensor in read.items():
    np.testing.assert_array_equal(tensor.astype("f"), saved[name].float())


def test_pickled_code_is_refused_and_not_run(tmp_path):
  class MakesAFolder:
    def __reduce__(self):
      return os.mkdir, (str(tmp_path / "made"),)

  torch.save({"weight": MakesAFolder()}, tmp_path / "code.pth")
  with pytest.raises(ValueError, match="mkdir, which is refused"):
    weight_files.read_torch_archive(epath.Path(tmp_path / "code.pth"))
  assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
  "file",
  [
    "hub/config.json",
    "hub/tokenizer.json",
    "hub/model-00002-of-00003.safetensors",
    "native/models/7b/consolidated.pth",
    "native/tokenizer/vqgan.ckpt",
    "native/tokenizer/text_tokenizer.json",
  ],
)
def test_a_truncated_file_is_called_so(chameleon, tmp_path, file):
  layout = file.partition("/")[0]
  shutil.copytree(chameleon / layout, tmp_path / layout)
  (tmp_path / file).write_bytes((chameleon / file).read_bytes()[:500])
  with pytest.raises(ValueError, match="truncated"):
    mvot_jax.load(tmp_path / layout)


def test_both_layouts_agree_on_grouped_queries(chameleon, tmp_path):
  def halve(weights, names):
    return {n: t[: len(t) // 2] if any(x in n for x in names) else t for n, t in weights.items()}

  hub = edit_hub(chameleon, tmp_path / "hub", lambda w: halve(w, ("k_proj", "v_proj", "k_norm")))
  native = shutil.copytree(chameleon / "native", tmp_path / "native") / "models/7b"
  weights = torch.load(native / "consolidated.pth", weights_only=True)
  torch.save(halve(weights, (".wk.", ".wv.")), native / "consolidated.pth")
  for path, old, new in [
    (hub / "config.json", '"num_key_value_heads": 4', '"num_key_value_heads": 2'),
    (native / "params.json", '"n_kv_heads": null', '"n_kv_heads": 2'),
  ]:
    path.write_text(path.read_text().replace(old, new))
  ids = [list(range(140, 160))]
  np.testing.assert_array_equal(*(mvot_jax.load(folder).logits(ids) for folder in (hub, native)))


def test_another_head_makes_another_model(chameleon, hub_model, tmp_path):
  folder = edit_hub(
    chameleon, tmp_path / "hub", lambda w: w | {"lm_head.weight": -w["lm_head.weight"]}
  )
  assert mvot_jax.load(folder).fingerprint != hub_model.fingerprint


def test_a_trainers_objects_in_a_checkpoint_are_skipped(tmp_path):
  extras = {
    "args": argparse.Namespace(a=1),
    "best": np.float32(2),
    "seen": collections.defaultdict(list, a=[1]),
  }
  torch.save({"state_dict": {"weight": torch.ones(2)}, **extras}, tmp_path / "vqgan.ckpt")
  assert weight_files.read_torch_archive(epath.Path(tmp_path / "vqgan.ckpt"))[
    "weight"
  ].tolist() == [1, 1]


@pytest.mark.parametrize(
  ("file", "change", "cause"),
  [
    ("lora/adapter_config.json", {"init_lora_weights": "pissa"}, "pissa"),
    ("lora/adapter_config.json", {"use_dora": True}, "use_dora"),
    ("hub/preprocessor_config.json", {"image_mean": [0.5] * 3}, "normalizes pixels"),
    ("hub/config.json", {"num_attention_heads": 0}, "positive"),
    ("hub/config.json", {"model_type": "gpt2"}, "'gpt2', not chameleon"),
  ],
)
def test_settings_that_we_would_misread_are_refused(chameleon, tmp_path, file, change, cause):
  for name in ("hub", "lora"):
    shutil.copytree(chameleon / name, tmp_path / name)
  (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
  with pytest.raises(ValueError, match=cause):
    mvot_jax.load(tmp_path / "hub", adapter=tmp_path / "lora")


def test_a_tables_checksum_is_the_same_in_blocks(monkeypatch):
  table = np.random.default_rng(0).normal(size=(192, 5)).astype("f")
  whole = tensors._checksum(table)
  monkeypatch.setattr(tensors, "_LARGEST_MATRIX", 0)
  assert tensors._checksum.__wrapped__(table) == whole != tensors._checksum(table[::-1])
