"""The paper's recipe on the small Chameleon checkpoint: in one process, in two, and cut short."""

import dataclasses
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import safetensors.numpy

import mvot_jax
from mvot_jax.data.batches import Batches
from mvot_jax.experiments import cli, recipes
from mvot_jax.model.config import TransformerConfig

STEPS = 8
MAIN = "import sys; from mvot_jax.experiments.cli import main; sys.exit(main())"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
  folder = tmp_path_factory.mktemp("data")
  assert cli.main(["generate", "--task=maze", "--count=3", "--sizes=3", f"--out={folder}"]) == 0
  return folder


@pytest.fixture(scope="module")
def flags(chameleon, data):
  return {
    "model": chameleon / "hub",
    "data": data,
    "dtype": "float32",
    "remat": True,
    "steps": STEPS,
    "batch_size": 4,
    "accumulate": 2,
    "branches": 1,
    "round_trips": 2,
    "learning_rate": 3e-3,
    "save_every": 2,
  }


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
  out = tmp_path_factory.mktemp("unbroken")
  assert cli.main(arguments(flags, out=out, mesh="data=1")) == 0
  return out


def arguments(flags, **more):
  return ["train", *(f"--{name}={value}" for name, value in (flags | more).items())]


def start(flags, devices, prelude="", **more):
  command = [sys.executable, "-c", prelude + MAIN, *arguments(flags, **more)]
  environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
  return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def finish(process, status=0):
  try:
    _, errors = process.communicate(timeout=600)
  finally:
    process.kill()
  assert process.returncode == status, errors
  return errors


def signal_when(process, happened, number):
  while not happened():
    assert process.poll() is None, process.stderr.read()
    time.sleep(0.001)
  process.send_signal(number)


def losses(out):
  return [json.loads(line)["loss"] for line in (out / "train.jsonl").read_text().splitlines()]


def saved_steps(out):
  return [int(path.name) for path in (out / "checkpoints/steps").iterdir() if path.name.isdigit()]


@pytest.mark.slow
def test_lora_lowers_the_loss_and_peft_reads_it(unbroken, chameleon, hub_model, peer_logits):
  assert losses(unbroken)[-1] < losses(unbroken)[0] - 0.5
  saved = safetensors.numpy.load_file(unbroken / "model/adapter_model.safetensors")
  assert set(saved) == set(
    safetensors.numpy.load_file(chameleon / "lora/adapter_model.safetensors")
  )
  assert all(np.abs(tensor).max() > 0 for tensor in saved.values())
  ids = np.load(chameleon / "hub/expected.npz")["input_ids"]
  logits = mvot_jax.load(unbroken).logits(ids)
  assert np.abs(logits - hub_model.logits(ids)).max() > 0.1
  np.testing.assert_allclose(
    peer_logits(chameleon / "hub", ids, unbroken / "model"), logits, atol=1e-4
  )


@pytest.mark.slow
def test_evaluate_and_solve_run_on_the_adapter(mvot, mvot_error, unbroken, data, tmp_path):
  mvot("evaluate", model=unbroken / "model", data=data, out=tmp_path)
  assert json.loads((tmp_path / "metrics.json").read_text())["count"] == 1
  picture = data / "pictures/test-0.png"
  actions = ",".join(mvot_jax.read_problems(data)[0].actions)
  line = mvot_error("solve", model=unbroken, image=picture, actions=actions, out=tmp_path)
  assert "without giving an answer" in line  # Eight steps teach random weights no words.
  assert (tmp_path / "trace.png").exists()


@pytest.mark.slow
def test_full_fine_tuning_changes_every_weight(mvot, flags, hub_model, tmp_path):
  mvot("train", **flags | {"steps": 1, "mesh": "data=1"}, full_finetune=True, out=tmp_path)
  before, after = (m.backbone.checkpoint.tensors for m in (hub_model, mvot_jax.load(tmp_path)))
  assert all(0 < np.abs(after[name] - before[name].astype("f")).max() < 0.01 for name in before)


@pytest.mark.slow
def test_two_processes_give_the_same_losses(flags, unbroken, tmp_path):
  with socket.create_server(("127.0.0.1", 0)) as free:
    address = f"127.0.0.1:{free.getsockname()[1]}"
  shared = {"coordinator": address, "num_processes": 2, "mesh": "fsdp=2", "out": tmp_path}
  processes = [start(flags, 1, process_id=index, **shared) for index in range(2)]
  try:
    for process in processes:
      finish(process)
  finally:
    processes[1].kill()
  np.testing.assert_allclose(losses(tmp_path), losses(unbroken), atol=1e-4)
  ids = [[0, 5, 200, 300]]
  np.testing.assert_allclose(
    *(mvot_jax.load(o).logits(ids) for o in (tmp_path, unbroken)), atol=1e-3
  )


@pytest.mark.slow
def test_a_run_survives_sigkill_in_a_save_a_full_disk_and_sigterm(mvot, flags, unbroken, tmp_path):
  """It starts on eight devices, and ends on one."""
  process = start(flags, 8, mesh="fsdp=4,tensor=2", out=tmp_path)
  signal_when(process, lambda: any(tmp_path.glob("checkpoints/steps/4.*tmp*")), signal.SIGKILL)
  finish(process, -signal.SIGKILL)
  assert saved_steps(tmp_path) == [2]
  np.testing.assert_allclose(losses(tmp_path), losses(unbroken)[:4], atol=1e-4)

  no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)); "
  # Compiled programs would be cut short too, in the cache that other tests read.
  no_room += "import os; os.environ['JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS'] = '1e9'; "
  errors = finish(start(flags, 1, no_room, out=tmp_path), 1)
  assert "could not write a checkpoint" in errors and "Traceback" not in errors
  assert saved_steps(tmp_path) == [2]

  (tmp_path / "train.jsonl").write_text("".join((tmp_path / "train.jsonl").open().readlines()[:2]))
  process = start(flags, 1, out=tmp_path, save_every=100)
  signal_when(process, lambda: len(losses(tmp_path)) > 2, signal.SIGTERM)
  assert "SIGTERM: saved step" in finish(process, 143)
  assert saved_steps(tmp_path) == [len(losses(tmp_path))]

  mvot("train", **flags, mesh="data=1", out=tmp_path)
  np.testing.assert_allclose(losses(tmp_path), losses(unbroken), atol=1e-4)


@pytest.mark.slow
def test_a_loss_that_is_not_finite_stops_the_run(flags, tmp_path, capsys, monkeypatch):
  batch = Batches.__getitem__

  def spoiled_at_step_two(self, number):
    found = batch(self, number)
    return dataclasses.replace(found, weights=found.weights * (np.nan if number == 2 else 1))

  monkeypatch.setattr(Batches, "__getitem__", spoiled_at_step_two)
  assert cli.main(arguments(flags, save_every=1, mesh="data=1", out=tmp_path)) == 1
  assert "not finite by step 2" in capsys.readouterr().err
  assert saved_steps(tmp_path) == [1] and not (tmp_path / "model").exists()


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the TPU compiler")
def test_7b_training_and_decoding_compile_and_fit_on_a_v5e_8():
  command = [sys.executable, "-c", MAIN, "memory", "--topology=v5e-8", "--decode"]
  done = subprocess.run(command, capture_output=True, text=True)
  assert done.stdout.count("It fits.\n") == 2, done.stderr


@pytest.mark.parametrize(
  ("width", "layers", "platform", "expected"),
  [
    (64, 3, "cpu", ("float32", False)),
    (64, 3, "gpu", ("bfloat16", False)),
    (1024, 12, "cpu", ("float32", True)),
    (4096, 32, "cpu", ("bfloat16", True)),
    (4096, 32, "tpu", ("bfloat16", True)),
  ],
)
def test_dtype_and_remat_follow_the_device_and_the_size(width, layers, platform, expected):
  sizes = TransformerConfig(
    hidden_size=width, intermediate_size=3 * width, num_hidden_layers=layers
  )
  rows = 8 if platform == "cpu" else 1
  config = recipes.fit_to_memory(recipes.for_chameleon("anole-7b"), sizes, platform, rows)
  assert (config.tuning.dtype, config.loop.remat) == expected
