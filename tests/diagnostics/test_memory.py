"""`mvot memory` with simulated devices for chips, and the 7B's programs lowered for a TPU."""

import dataclasses
import importlib.util
import json
import re

import jax
import numpy as np
import pytest
from jax._src import xla_bridge

from mvot_jax import commands
from mvot_jax.experiments import recipes
from mvot_jax.experiments.diagnostics.memory import trace_decoding_loop
from mvot_jax.experiments.diagnostics.workloads import Workload
from mvot_jax.model import hardware, sharding
from mvot_jax.sampling import decode_loop
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.tokenizers.vocabulary import CodeByCode, make_grammar
from mvot_jax.training.grpo import GRPOConfig

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs simulated devices")
RECIPE, MIB = recipes.for_chameleon("anole-7b"), 2**20
LARGE = Workload().with_longest_row(RECIPE)
ONE_LAYER = dataclasses.replace(LARGE, sizes=dataclasses.replace(LARGE.sizes, num_hidden_layers=1))


@pytest.fixture
def tpu_forms(monkeypatch):
  monkeypatch.setattr(hardware, "CPU", hardware.TPU)


@pytest.mark.parametrize(
  ("preset", "spec", "grpo"),
  [("anole-7b", "fsdp=4", None), ("anole-7b-16gb", "", None), ("anole-7b", "", GRPOConfig(kl=0.1))],
  ids=["the paper's", "int8 on one chip", "grpo"],
)
def test_the_7b_step_lowers_for_a_tpu_and_asks_its_kernel_for_no_float32(
  tpu_forms, preset, spec, grpo
):
  mesh, recipe = sharding.make_mesh(spec), recipes.for_chameleon(preset)
  stepper = ONE_LAYER.abstract_stepper(recipe, mesh, grpo)
  traced = stepper.traced_gradients(LARGE.abstract_batch(mesh.size, mesh, ("advantage",)))
  with jax.set_mesh(mesh):
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
  assert "tpu_custom_call" in text and ("4096x11008xi8>" in text) == bool(recipe.tuning.quantize)
  kernels = str(traced.jaxpr)  # The lowered text has them as bytecode.
  assert "splash_mha" in kernels and "HIGHEST" not in kernels + text


def test_a_float32_models_log_probs_keep_their_precision(lake_model, lakes):
  batch = lake_model.pack([lake_model.episode(lakes[0])])
  assert "HIGHEST" in str(jax.make_jaxpr(lambda model: model.log_probs(batch))(lake_model))


@pytest.mark.usefixtures("all_widths")
def test_7b_decoding_lowers_for_a_tpu_and_writes_one_slice_a_row_in_place(tpu_forms):
  network = ONE_LAYER.abstract_network(RECIPE)
  model = decode_loop.place_weights(network.transformer(), sharding.make_mesh("tensor=4"))
  traced = trace_decoding_loop(
    model, make_grammar(CodeByCode(LARGE.vocabulary), 1024, 24), DecodeConfig(), 8, 4096
  )
  text = traced.lower(lowering_platforms=("tpu",)).as_text()
  assert text.count("tf.aliasing_output") == 2
  indices = re.findall(r"\}\) : \(tensor<8x8x4352x128xbf16>, tensor<(\w+)>", text)
  assert set(indices) == {"8x3xi32"}
  assert not re.search(r"x(4096|4352)xf32>.*\n.*exponential", text)  # No scores of all slots.
  assert max(map(int, re.findall(r"tensor<8x(\d+)x65536xf32>", text))) == 64  # Not all 256 places.


@pytest.mark.parametrize("topology", ["v5e-3", "v4-4", "v9-8", "a100", "h100x0", "t4x"])
def test_chips_that_do_not_exist_are_refused(topology):
  with pytest.raises(ValueError, match=f"unknown topology '{topology}'"):
    hardware.named_chips(topology)


@pytest.mark.parametrize(("topology", "advice"), [("l4", r"'\.\[compile\]'"), ("v5e-1", "tpu")])
def test_a_missing_compiler_is_named(monkeypatch, topology, advice):
  monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
  monkeypatch.setattr(xla_bridge, "_topology_factories", {})
  with pytest.raises(ValueError, match=f"pip install .*{advice}"):
    hardware.named_chips(topology)


@pytest.mark.parametrize(
  ("flags", "cause"),
  [
    ({"objective": "dpo"}, "unknown objective"),
    ({"attention": "cudnn"}, "cannot be compiled with no GPU"),
    ({"model": "maze-small"}, "is a small model"),
    ({"kl": 0.1}, "--kl is for --objective=grpo"),
    ({"quantize": "int3"}, "quantize must be int8 or int4"),
    ({"quantize": "int8", "full_finetune": True}, "under an adapter"),
    ({"topology": "h100x1000"}, "at most 64 GPUs"),
  ],
)
def test_bad_flags_are_refused_before_anything_is_written(mvot_error, tmp_path, flags, cause):
  assert cause in mvot_error("memory", **{"topology": "l4", "out": tmp_path / "out"} | flags)
  assert not (tmp_path / "out").exists()


class StandIn(hardware.Chips):
  """Its compiler needs 100 MiB for each row, and for each trace."""

  def compile(self, traced):
    given = jax.tree.leaves(traced.args_info)
    rows = [x.shape[0] for x in given if x.dtype == np.int32 and len(x.shape) == 2]
    return hardware.Program(100 * MIB * max(rows, default=0), 0, f"{rows}")


def test_it_reports_the_micro_batch_and_the_cache_that_fit(
  chameleon, monkeypatch, capsys, tmp_path
):
  monkeypatch.setattr(hardware, "named_chips", lambda _: StandIn(jax.devices()[:1], 400 * MIB))
  small = {"lora_targets": "o_proj", "branches": 1, "attention": "dense", "out": tmp_path}
  job = commands.MemoryJob(topology="v6e-1", model=chameleon / "hub", decode=True, **small)
  found = commands.memory(job)
  # Three rows fit, and two divide the batch.
  assert (found.micro_batch, found.working, found.fits) == (2, 200 * MIB, True)
  assert found.decoding.cache <= 200 * MIB and not found.decoding.fits
  printed = capsys.readouterr().out
  assert "Micro-batch: 2 rows" in printed and "lower --cache_gib, or add chips.\n" in printed
  record = json.loads((tmp_path / "memory.json").read_text())
  training, loop = record["training"], record["decoding"]
  assert not record["fits"] and training["total"] == training["weights"] + training["working"]
  assert loop["total"] == loop["weights"] + loop["working"] + loop["cache"]
  assert (tmp_path / "decoding.hlo").read_text() == found.decoding.program
  commands.memory(dataclasses.replace(job, decode=False))
  assert json.loads((tmp_path / "memory.json").read_text())["fits"]
  assert [path.name for path in tmp_path.glob("*.hlo")] == ["training.hlo"]


def test_grpo_compiles_each_program_once(chameleon, monkeypatch):
  compiled = []

  class Counting(StandIn):
    def compile(self, traced):
      compiled.append(traced.fun_name)
      return super().compile(traced)

  monkeypatch.setattr(hardware, "named_chips", lambda _: Counting(jax.devices()[:1], 400 * MIB))
  small = {"lora_targets": "o_proj", "branches": 1, "attention": "dense", "micro_batch": 1}
  job = commands.MemoryJob(topology="v6e-1", model=chameleon / "hub", objective="grpo", **small)
  assert commands.memory(job).decoding.training_state > 0
  # They are the VQGAN's encoder and decoder, the gradient, the update and the decoding loop.
  assert len(compiled) == len(set(compiled)) == 5
