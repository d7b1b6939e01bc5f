import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mvot_jax.experiments import recipes
from mvot_jax.experiments.diagnostics import doctor
from mvot_jax.experiments.diagnostics.doctor import SMALL, Checkup
from mvot_jax.model import hardware, kernels
from mvot_jax.sampling.clients import Reply

RECIPE = recipes.for_chameleon("anole-7b")
# For a token: seven matrices a layer and the head, the norms, and on average 89 keys and values.
NUMBERS_READ = 15 * 256**2 + 13 * 256 + 89 * 2 * 2 * 256
SAVED_BY_INT8 = 14 * (256**2 - 4 * 256)  # Bytes. Each output has a step in float32.
# The small model stands in for the 7B, so that an accelerator's stages run too.
OFFLINE = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow_datasets", "tensorboardX", "openai"]))

def refuse(event, _):
  if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
    print("it asked for the network")
    raise OSError(event)

sys.addaudithook(refuse)
from mvot_jax import commands
from mvot_jax.experiments import recipes
from mvot_jax.experiments.diagnostics import doctor, workloads

recipe = recipes.for_chameleon("anole-7b-16gb")
recipe = recipe.with_flags(lora_targets="k_proj,o_proj", lora_dropout=0.0)
recipes.for_chameleon, doctor.large_workload = lambda _: recipe, lambda _: doctor.SMALL
workloads._STREAMED_BYTES, workloads._MATMUL_TRIES = 2**20, 1
assert commands.doctor(commands.DoctorJob(out="out", attention="blocked"))["passed"]
"""


@pytest.mark.slow
def test_it_passes_with_no_network_and_no_optional_library(tmp_path):
  environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
  done = subprocess.run(
    [sys.executable, "-c", OFFLINE], cwd=tmp_path, env=environment, capture_output=True, text=True
  )
  assert done.returncode == 0, done.stdout + done.stderr
  assert "network" not in done.stdout
  assert "utilisation" in done.stdout and "bandwidth share" in done.stdout
  record = json.loads((tmp_path / "out/doctor.json").read_text())
  assert record["format_version"] == 1 and record["versions"]["jax"] == jax.__version__
  assert [check["passed"] for check in record["checks"]] == [True] * 9
  assert list(record["attention_seconds"]) == ["blocked"]
  training, decoding, limits = (
    record[key] for key in ("large_training", "large_decoding", "limits")
  )
  assert training["utilisation"] == pytest.approx(
    training["model_flops"]
    / training["seconds"]
    / limits["matmul_flops_a_second"]
    / training["devices"]
  )
  assert (decoding["tokens"], decoding["bytes_read"]) == (
    24,
    24 * (2 * NUMBERS_READ - SAVED_BY_INT8),
  )


def run_stage(name, workload, recipe=RECIPE):
  record = {"checks": [], "limits": {"matmul_flops_a_second": 1, "memory_bytes_a_second": 1}}
  checkup = Checkup(recipe, record)
  checkup.run_stage(name, checkup.stages(workload)[name])
  return record


def sees_one_key_more(q, k, v, mask):
  return kernels.dense(q, k, v, mask | jnp.roll(mask, 1, axis=-1))


def gives_keys_no_gradient(q, k, v, mask):
  return kernels.dense(q, jax.lax.stop_gradient(k), v, mask)


def gives_nan(q, k, v, mask):
  return v[:, :, : q.shape[2]] * np.nan


def is_missing(q, k, v, mask):
  raise RuntimeError("cuDNN is not detected.")


@pytest.mark.parametrize(
  "wrong", [sees_one_key_more, gives_keys_no_gradient, gives_nan, is_missing]
)
def test_a_wrong_kernel_fails(mvot_error, monkeypatch, tmp_path, wrong):
  monkeypatch.setitem(kernels.KERNELS, "blocked", kernels.Kernel(wrong))
  assert "blocked attention in bfloat16" in mvot_error("doctor", attention="blocked", out=tmp_path)
  record = json.loads((tmp_path / "doctor.json").read_text())
  assert [record["passed"], *(check["passed"] for check in record["checks"])] == [False] * 3


def test_it_times_every_kernel_that_the_device_offers_and_names_a_faster_one(monkeypatch, capsys):
  times = {kernels.KERNELS[x]: s for x, s in (("blocked", 0.3), ("cudnn", 0.01), ("triton", 0.02))}
  monkeypatch.setattr(hardware, "CPU", hardware.GPU)
  monkeypatch.setattr(doctor, "_attention_seconds", lambda kernel, *_: times[kernel])
  record = run_stage("attention_seconds", SMALL)
  assert record["attention_seconds"] == {"blocked": 0.3, "cudnn": 0.01, "triton": 0.02}
  assert "triton 20.0 ms. Train with --attention=cudnn." in capsys.readouterr().out


def test_a_stage_that_raises_fails_and_is_recorded(mvot_error, monkeypatch, tmp_path):
  monkeypatch.setattr(Checkup, "check_attention", lambda _: {})
  monkeypatch.setattr(doctor, "TrainingTrial", lambda *_: is_missing(*[None] * 4))
  assert "failed: small training" in mvot_error("doctor", out=tmp_path)
  assert "cuDNN is not detected" in (tmp_path / "doctor.json").read_text()


def test_a_wrong_token_or_a_wrong_probability_is_a_decoding_error():
  logits, first = np.full((2, 256), -np.inf), SMALL.vocabulary.first_code
  logits[:, first : first + 2] = np.log([0.75, 0.25])

  def error(tokens, probability):
    reply = Reply([first + token for token in tokens], False, 2, np.log(probability))
    return doctor._decoding_error(reply, logits)

  found = [error([0, 0], 9 / 16), error([0, 1], 3 / 16), error([0, 0], 1 / 16)]
  assert found == pytest.approx([0, np.log(3), np.log(3)])


def test_a_decoding_trial_counts_the_bytes_that_it_reads():
  recipe = RECIPE.with_flags(dtype="float32")
  record = run_stage("large_decoding", SMALL, recipe)
  (check,), metrics = record["checks"], record["large_decoding"]
  assert check["passed"] and metrics["fits"]
  assert (metrics["tokens"], metrics["bytes_read"]) == (24, 24 * 4 * NUMBERS_READ)


def test_a_chip_too_small_for_the_7b_is_told_so_before_any_weight_is_made(monkeypatch, capsys):
  monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
  monkeypatch.setattr(hardware, "free_bytes", lambda _: 11 * 2**30)
  large = doctor.large_workload(RECIPE)
  assert large.random_batch(1, large.row).tokens.shape == (1, 10259)
  record = run_stage("large_decoding", large)
  assert "7B decoding: does not fit. It needs 13.1 GiB on each device" in capsys.readouterr().out
  assert not record["checks"] and not record["large_decoding"]["fits"]


def test_a_row_that_runs_out_of_memory_is_tried_with_one_branch(monkeypatch):
  class Trial:
    def __init__(self, *_):
      self.losses = iter([2.0, 2.0, 2.0, 2.1])

    def step(self, batch):
      if batch.shape.branches > 1:
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
      return next(self.losses)

  monkeypatch.setattr(doctor, "TrainingTrial", Trial)
  record = run_stage("large_training", SMALL)
  (check,), metrics = record["checks"], record["large_training"]
  assert metrics["fits"] and metrics["branches"] == 1
  assert not check["passed"]  # Its loss rose.


def test_it_keeps_a_file_that_is_not_its_own_and_names_a_kernel_that_is_not_here(
  mvot_error, tmp_path
):
  (tmp_path / "doctor.json").write_text("mine")
  assert "holds another run" in mvot_error("doctor", out=tmp_path)
  assert (tmp_path / "doctor.json").read_text() == "mine"
  assert "no attention 'flash'" in mvot_error("doctor", attention="flash", out=tmp_path / "new")
  assert not (tmp_path / "new").exists()
