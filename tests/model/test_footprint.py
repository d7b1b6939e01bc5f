"""`mvot plan` with simulated devices in place of a TPU's, and the 7B's programs lowered for one."""

import dataclasses

import jax
import numpy as np
import pytest

from mvot_jax import commands
from mvot_jax.experiments import presets
from mvot_jax.experiments.doctor import command as doctor
from mvot_jax.model import chips, kernels, memory, sharding
from mvot_jax.sampling import footprint as decoding
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.sharded import place_shapes
from mvot_jax.tokenizers.grammar import make_grammar
from mvot_jax.training import footprint

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs simulated devices")
RECIPE, MIB = presets.for_chameleon("anole-7b"), 2**20


@pytest.fixture
def large(monkeypatch):
  with monkeypatch.context() as patch:
    patch.setattr(jax, "default_backend", lambda: "tpu")
    return doctor.large_workload(RECIPE)


def test_the_7b_step_lowers_for_a_tpu(large, monkeypatch):
  monkeypatch.setattr(kernels, "offered", lambda *_: {"splash": kernels.splash})
  mesh = sharding.make_mesh("fsdp=4")
  sizes = dataclasses.replace(large.sizes, num_hidden_layers=2)  # They are scanned.
  stepper = footprint.stepper_for(sizes, large.num_codes, RECIPE, mesh)
  with jax.set_mesh(mesh):
    batch, seeds = footprint.batch_shapes(large.row, 4, mesh), np.zeros(2, np.uint32)
    traced = stepper.gradients.trace(stepper.params, stepper.constants, batch, seeds)
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_7b_decoding_lowers_for_a_tpu_and_writes_its_cache_in_place(large):
  sizes = dataclasses.replace(large.sizes, num_hidden_layers=1)
  model = place_shapes(sizes, "bfloat16", sharding.make_mesh("tensor=4"))
  traced = decoding.traced(model, make_grammar(large.vocabulary, 1024, 24), DecodeConfig(), 8, 4096)
  text = traced.lower(lowering_platforms=("tpu",)).as_text()
  assert text.count("tf.aliasing_output") == 2


@pytest.mark.parametrize("topology", ["v5e-3", "v4-4", "v9-8", "a100"])
def test_a_slice_that_does_not_exist_is_refused(topology):
  with pytest.raises(ValueError, match=f"unknown topology '{topology}'"):
    chips.tpu_slice(topology)


def test_plan_reports_the_micro_batch_and_the_cache_that_fit(chameleon, monkeypatch, capsys):
  """The compiler is a stand-in too: it needs 100 MiB for each row, and for each trace."""

  def compiled_use(program):
    given = jax.tree.leaves(program.args_info)
    rows = [x.shape[0] for x in given if x.dtype == np.int32 and len(x.shape) == 2]
    sizes = {"temp": 100 * MIB * max(rows, default=0), "output": 0, "alias": 0}
    return type("Use", (), {f"{name}_size_in_bytes": size for name, size in sizes.items()})

  monkeypatch.setattr(memory, "compiled_use", compiled_use)
  monkeypatch.setattr(chips, "tpu_slice", lambda _: chips.Chips(jax.devices()[:1], 400 * MIB))
  small = {"lora_targets": "o_proj", "branches": 1, "attention": "dense", "decode": True}
  found = commands.plan(commands.PlanJob(topology="v6e-1", model=chameleon / "hub", **small))
  # Three rows fit, and two divide the batch.
  assert (found.micro_batch, found.working, found.fits) == (2, 200 * MIB, True)
  assert found.decoding.cache <= 200 * MIB and not found.decoding.fits
  printed = capsys.readouterr().out
  assert "Micro-batch: 2 rows" in printed and printed.endswith("lower --cache_gib, or add chips.\n")
