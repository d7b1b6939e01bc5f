"""A quantized base against qwix and against its own weights dequantized, and a T4's products."""

import json

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest
import qwix
from flax import nnx

import mvot_jax
from mvot_jax.experiments import recipes
from mvot_jax.model import hardware, ops, quantization
from mvot_jax.training import runs

SMALL_CHIP = recipes.for_chameleon("anole-7b-16gb")
IDS = np.random.default_rng(0).integers(448, size=(2, 24))


def quantized(weights, name):
  like = nnx.Linear(*weights.shape, kernel_metadata={"axes": ("embed", "mlp")}, rngs=nnx.Rngs(0))
  layer = quantization.QuantizedLinear(like, quantization.SCHEMES[name])
  layer.set_weights(weights)
  return layer


def nudged(model):
  rng = np.random.default_rng(0)
  return model.with_params(
    jax.tree.map(lambda x: x + 0.05 * rng.normal(size=x.shape).astype("f"), model.params)
  )


@pytest.mark.parametrize(("name", "tiles"), [("int8", {}), ("int4", {0: 32})])
def test_the_rounding_is_qwixs(name, tiles):
  weights = np.random.default_rng(0).standard_t(4, (128, 40)).astype("f")
  theirs = qwix.quantize(
    jnp.array(weights), jnp.dtype(name), channelwise_axes=[1], tiled_axes=tiles
  )
  ours, theirs = np.array([quantized(weights, name).weights(), qwix.dequantize(theirs)])
  assert np.isclose(ours, theirs, rtol=0.005).mean() > 0.97  # A group's step is in bfloat16 here.
  assert np.std(ours - weights) == pytest.approx(np.std(theirs - weights), rel=0.02)


@pytest.mark.parametrize("name", quantization.SCHEMES)
def test_zeros_stay_zeros(name):
  weights = np.zeros((64, 2), "f")
  weights[0, 0] = 1
  np.testing.assert_allclose(quantized(weights, name).weights(), weights, rtol=0.07)


@pytest.mark.parametrize(("name", "most_bytes"), [("int8", 0.55), ("int4", 0.5)])
def test_logits_and_adapter_gradients_equal_those_of_the_dequantized_weights(
  chameleon, hub_model, lakes, tmp_path, name, most_bytes
):
  model = mvot_jax.load(chameleon / "hub", quantize=name, mesh="fsdp=2,tensor=2" * (name == "int8"))
  model.save(tmp_path)  # With no adapter, that writes the weights that it computes with.
  plain = mvot_jax.load(tmp_path)
  np.testing.assert_allclose(model.logits(IDS), plain.logits(IDS), atol=1e-4, rtol=0)
  assert 1e-3 < np.abs(plain.logits(IDS) - hub_model.logits(IDS)).mean() < 0.5
  assert model.fingerprint != hub_model.fingerprint
  assert hardware.bytes_on_a_device(model) < most_bytes * hardware.bytes_on_a_device(plain)

  @jax.jit
  def gradient(model, batch):
    found = jax.grad(lambda params: model.with_params(params).log_probs(batch).mean())(model.params)
    return jax.flatten_util.ravel_pytree(found)[0]

  adapted = [
    nudged(x.with_task("frozenlake").with_method("direct").with_lora(2, targets="q_proj,down_proj"))
    for x in (model, plain)
  ]
  batch = adapted[0].pack([adapted[0].episode(problem) for problem in lakes[:2]])
  found, expected = (gradient(x.with_remat(), batch) for x in adapted)
  assert np.abs(expected).max() > 0.01
  np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def test_its_adapter_with_image_rows_loads_on_the_unquantized_base_here_and_in_peft(
  chameleon, hub_model, peer_logits, tmp_path, mvot
):
  start = mvot_jax.load(chameleon / "hub", quantize="int8").with_lora(2, train_head="images")
  trained = nudged(start.with_remat())
  codes = trained.code_ids
  assert (codes.stop - codes.start, 64) in [x.shape for x in jax.tree.leaves(trained.params)]
  assert max(x.size for x in jax.tree.leaves(trained.params)) < 448 * 64
  trained.save(folder := tmp_path / "adapter")
  assert not (folder / "base").exists()
  again = mvot_jax.load(folder, quantize="int8")
  assert again.network.adapter == trained.network.adapter  # So it can be trained further alike.
  np.testing.assert_allclose(again.logits(IDS), trained.logits(IDS), atol=1e-4)
  whole = mvot_jax.load(folder)
  expected = peer_logits(chameleon / "hub", IDS, folder)
  np.testing.assert_allclose(whole.logits(IDS), expected, atol=1e-4)
  np.testing.assert_allclose(whole.without_lora().logits(IDS), hub_model.logits(IDS), atol=1e-5)
  mvot("convert", model=folder, out=tmp_path / "merged")
  np.testing.assert_allclose(mvot_jax.load(tmp_path / "merged").logits(IDS), expected, atol=1e-4)


def test_image_rows_start_as_the_heads_own(hub_model):
  adapted = hub_model.with_lora(2, train_head="images")
  np.testing.assert_allclose(adapted.logits(IDS), hub_model.logits(IDS), atol=1e-5)


def test_what_cannot_be_quantized_or_trained_is_refused(chameleon, lake_model):
  with pytest.raises(ValueError, match="quantize must be int8 or int4"):
    mvot_jax.load("no/download", quantize="nf4")
  with pytest.raises(ValueError, match="is a small model; quantize is for"):
    mvot_jax.load("maze-small", quantize="int8")
  with pytest.raises(ValueError, match="quantized weights cannot be trained"):
    mvot_jax.Trainer(mvot_jax.load(chameleon / "hub", quantize="int8"))
  with pytest.raises(ValueError, match="multiple of 32, and one has 40"):
    quantized(np.ones((40, 2), "f"), "int4")
  with pytest.raises(ValueError, match="adapter trains the whole head"):
    runs.with_adapter(mvot_jax.load(chameleon / "hub").with_lora(train_head=True), SMALL_CHIP)
  with pytest.raises(ValueError, match="not its image rows"):
    lake_model.with_lora(train_head="images")


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_float16_products_are_as_exact_as_bfloat16s_at_any_size_of_activation(size):
  rng = np.random.default_rng(0)
  x, d_output = (size * rng.normal(size=(2, 3, 5, 64))).astype(jnp.bfloat16)
  d_output[0] *= 1e-8  # Rows differ, too.
  d_output = (d_output.astype(float) / size**2).astype(jnp.bfloat16)
  kernel = (0.02 * rng.normal(size=(64, 64))).astype(jnp.bfloat16)
  output, pull_back = jax.vjp(ops.float16_linear, x, kernel)
  x, kernel, wide = (each.astype(float) for each in (x, kernel, d_output))
  expected = x @ kernel, wide @ kernel.T, x.reshape(-1, 64).T @ wide.reshape(-1, 64)
  for got, want in zip((output, *pull_back(d_output)), expected, strict=True):
    assert got.dtype == jnp.bfloat16
    errors = np.abs(np.asarray(got, float) - want).max(axis=-1) / np.abs(want).max(axis=-1)
    assert errors.max() < 2**-7


@pytest.mark.parametrize("profile", ["FLOAT16_GPU", "GPU"])
def test_a_gpus_forms_give_a_cpus_log_probs(chameleon, lakes, monkeypatch, profile):
  model = mvot_jax.load(chameleon / "hub", "bfloat16", quantize="int8").with_task("frozenlake")
  model = nudged(model.with_lora(2, train_head="images"))
  batch = model.pack([model.episode(min(lakes, key=lambda x: abs(len(x.executed) - 1)))])
  assert batch.tokens.shape[1] % 64
  expected = jax.jit(lambda model: model.log_probs(batch))(model)
  monkeypatch.setattr(hardware, "CPU", getattr(hardware, profile))
  found = jax.jit(lambda model: model.log_probs(batch))(model)
  assert np.abs(found - expected).mean() < 0.01 * np.abs(expected).mean()


@pytest.mark.slow
def test_the_16gb_preset_trains_resumes_and_keeps_no_spare_weights_on_the_chip(
  chameleon, mvot, mvot_error, tmp_path
):
  (tmp_path / "count.py").write_text(
    "import gc, jax\n"
    "def rows(step, figures):\n"
    "  gc.collect()\n"
    "  print('copies', len({x.unsafe_buffer_pointer() for x in jax.live_arrays()\n"
    "    if x.shape == (64, 5) and x.dtype == 'float32' and len(x.devices()) == 1}))\n"
  )
  mvot("generate", task="frozenlake", count=10, sizes=3, out=tmp_path / "data")
  flags = {"preset": "anole-7b-16gb", "model": chameleon / "hub", "data": tmp_path / "data"}
  flags |= {"steps": 3, "batch_size": 1, "accumulate": 1, "branches": 1, "round_trips": 0}
  flags |= {"lora_rank": 5, "lora_targets": "q_proj", "save_every": 2}
  flags |= {"remat": False, "mesh": "data=1"}
  flags |= {"validation_rows": 1, "test_count": 1, "out": tmp_path / "run"}
  printed = mvot("run", logger=f"{tmp_path}/count.py:rows", **flags)
  # For each of two layers: the weights, those of the step before, and the optimizer's two moments.
  assert [line for line in printed.splitlines() if "copies" in line][-1] == "copies 8"
  settings = json.loads((tmp_path / "run/evaluate.settings.json").read_text())
  assert "quantized to int8" in settings["settings"]["model"]
  assert "its quantize is 'int8', not ''" in mvot_error("run", **flags | {"quantize": ""})
