import json
import shutil

import jax
import numpy as np
import pytest
import torch
from PIL import Image

import mvot_jax
from mvot_jax.experiments import cli
from mvot_jax.scoring.frames import CellReader
from mvot_jax.tokenizers import image_ops
from mvot_jax.training import vq_training
from mvot_jax.training.checkpoints import Checkpoints

SMALL = {"picture_side": 24, "patch": 4, "codes": 32, "channels": 16, "batch_size": 8}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
  """Oblong pictures of a few coloured blocks, none like another."""
  folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
  for index in range(60):
    blocks = rng.choice([20, 230], size=(2, 3, 3)).astype(np.uint8)
    Image.fromarray(blocks.repeat(16, 0).repeat(16, 1)).save(folder / f"{index}.png")
  (folder / "._0.png").write_text("what macOS leaves")
  return folder


def trained(photos, out, **flags):
  flags = {"data": photos, "out": out, "steps": 120, "save_every": 60, **SMALL, **flags}
  return cli.main(["tokenizer", "train", *(f"--{name}={x}" for name, x in flags.items())])


@pytest.fixture(scope="module")
def folder(photos, tmp_path_factory):
  out = tmp_path_factory.mktemp("vq")
  assert trained(photos, out) == 0
  return out


@pytest.mark.slow
def test_it_learns_and_says_how_well(folder, photos, mvot, tmp_path):
  scores = json.loads((folder / "metrics.json").read_text())
  assert scores["pictures"] == "unseen" and scores["psnr"] > 20 and scores["codes_used"] >= 4
  assert (folder / "reconstructions.png").exists()
  printed = mvot("tokenizer roundtrip", model=folder, image=photos / "3.png", out=tmp_path)
  made = np.asarray(Image.open(tmp_path / "roundtrip.png"), float)
  true = np.asarray(Image.open(photos / "3.png").resize((24, 16)))
  assert f"PSNR {10 * np.log10(255**2 / np.mean((made - true) ** 2)):.1f} dB" in printed


@pytest.mark.slow
def test_a_broken_run_resumes_to_the_same_weights(folder, photos, tmp_path, monkeypatch, capsys):
  def stop(self, step):
    return step == 70

  with monkeypatch.context() as patched:
    patched.setattr(Checkpoints, "must_stop", stop)
    assert trained(photos, tmp_path) == 143
  with pytest.raises(FileNotFoundError, match="unfinished"):
    mvot_jax.load_tokenizer(tmp_path)
  assert trained(photos, tmp_path, codes=16) == 1 and "another run" in capsys.readouterr().err
  assert trained(photos, tmp_path) == 0
  assert (tmp_path / "vq.safetensors").read_bytes() == (folder / "vq.safetensors").read_bytes()


@pytest.mark.parametrize(("kernel", "spreads"), [(1, False), (3, True)])
def test_only_a_wider_encoder_lets_a_change_reach_other_patches(kernel, spreads):
  sizes = vq_training.NewVQConfig(patch=4, codes=8, channels=8, encoder_kernel=kernel)
  vq = vq_training.new_tokenizer(sizes, (16, 20), 0).quantizer
  pixels = np.random.default_rng(0).uniform(-1, 1, (1, 16, 20, 3)).repeat(2, 0).astype("f")
  pixels[1, 4:8, 8:12] = 0
  before, after = vq.config.network(lambda name, _: vq.weights[name]).latents(pixels)
  moved = np.argwhere(np.abs(before - after).max(axis=-1) > 1e-6).tolist()
  assert [1, 2] in moved and (len(moved) > 1) == spreads


def test_its_products_are_convolutions():
  vq = vq_training.new_tokenizer(
    vq_training.NewVQConfig(patch=2, codes=4, channels=6), (8, 8), 0
  ).quantizer
  x = np.random.default_rng(0).normal(size=(2, 4, 5, 32)).astype("f")
  found = vq.config.network(lambda name, _: vq.weights[name])._conv("decoder.conv_in", x, 6, 3)
  kernel = torch.tensor(np.array(vq.weights["decoder.conv_in.weight"]))
  wanted = torch.conv2d(torch.tensor(x).permute(0, 3, 1, 2), kernel, padding=1).permute(0, 2, 3, 1)
  np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("few_samples")
def test_a_reasoner_keeps_its_tokenizer_in_its_own_folder(folder, mvot, tmp_path):
  copy = shutil.copytree(folder, tmp_path / "vq")
  tiny = {"width": 8, "layers": 1, "heads": 2, "sizes": 3, "validation_rows": 2}
  mvot("run", tokenizer=copy, steps=1, test_count=2, out=tmp_path / "run", **tiny)
  shutil.rmtree(copy)
  found, wanted = mvot_jax.load(tmp_path / "run").image_tokenizer, mvot_jax.load_tokenizer(folder)
  np.testing.assert_array_equal(found.codebook, wanted.codebook)
  assert json.loads((tmp_path / "run/metrics.json").read_text())["v_acc"] == 0


@pytest.mark.slow
def test_tuning_chameleons_keeps_the_codebook_that_it_knows(chameleon, hub_model, photos, tmp_path):
  flags = [f"--model={chameleon / 'hub'}", f"--data={photos}", "--picture_side=12", "--steps=2"]
  assert cli.main(["tokenizer", "train", *flags, "--batch_size=1", f"--out={tmp_path}"]) == 0
  before = hub_model.image_tokenizer
  after = mvot_jax.load(chameleon / "hub", vqgan=tmp_path).image_tokenizer
  same = jax.tree.map(np.array_equal, dict(before.weights), dict(after.weights))
  assert same["quantize.embedding.weight"]
  assert not same["encoder.conv_in.weight"] and not same["decoder.conv_out.weight"]


def test_a_shipped_models_round_trip_is_exact(mvot, fixtures, tmp_path):
  picture = fixtures / "v1/frozenlake/pictures/test-0.png"
  printed = mvot("tokenizer roundtrip", model="frozenlake-small", image=picture, out=tmp_path)
  assert float(printed.split()[1]) > 40
  printed = mvot("tokenizer roundtrip", model="maze-small", image=picture, out=tmp_path / "other")
  assert "would refuse it" in printed and float(printed.split("PSNR ")[1].split()[0]) < 20


def test_a_small_picture_is_read_as_its_own_state_and_as_no_other(lakes):
  reader = CellReader(lakes)
  for problem in lakes:
    first, last = problem.frames[0], problem.frames[-1]
    small = image_ops.scale_to_fit(last, (70, 70))
    assert reader.reads_as(small, last, problem)
    assert reader.reads_as(small, first, problem) == np.array_equal(first, last)


def test_a_twin_code_moves_to_a_rare_latent_and_no_other_does():
  codebook = np.array([[0, 0], [5, 0], [5, 0.01], [0, 5]], "f")
  latents, codes = np.array([[0, 0], [5, 0], [0, 8]], "f"), np.array([0, 1, 3])
  moved, _ = vq_training._update_codebook(
    jax.numpy.array(codebook), np.zeros(4), latents, codes, 1.0
  )
  assert moved.tolist() == [[0, 0], [5, 0], [0, 8], [0, 5]]
