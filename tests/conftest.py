import os
import tempfile
from pathlib import Path

# Before JAX loads: no look-up of cloud hosts, and enough devices for a real mesh.
os.environ |= {"TPU_SKIP_MDS_QUERY": "1", "HF_HUB_OFFLINE": "1", "JAX_NUM_CPU_DEVICES": "4"}
if os.environ.setdefault("JAX_PLATFORMS", "cpu") != "cpu":
  os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
# Many tests, and the processes that they start, compile the same programs.
COMPILED = tempfile.TemporaryDirectory()
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", COMPILED.name)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
# BLAS threads spin while they wait, and two test processes already fill the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Most tests spend far longer compiling than running.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")

import jax
import pytest
from mock_endpoint import server  # noqa: F401

import mvot_jax
from mvot_jax.data.sources import fresh_corpus
from mvot_jax.environments import sampling
from mvot_jax.environments.tasks import get_task
from mvot_jax.experiments import cli
from mvot_jax.model import sharding
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.small_model import for_corpus

TESTS = Path(__file__).parent


@pytest.fixture(scope="session")
def fixtures():
  return TESTS / "fixtures"


@pytest.fixture(scope="session")
def authors_samples():
  path = TESTS.parents[1] / "shared" / "samples" / "mvot"
  if not path.exists():
    pytest.skip("the authors' sample data is not here")
  return path


@pytest.fixture(scope="session")
def lake_model(fixtures):
  """Trained on FrozenLake by `make run`."""
  return mvot_jax.load(fixtures / "v1" / "model")


@pytest.fixture(scope="session")
def lakes():
  return sampling.draw_split(get_task("frozenlake"), "test", 24, seed=5)


@pytest.fixture(scope="session")
def room_corpus():
  """MiniBehavior has captions, so it exercises every part of a row."""
  return fresh_corpus(get_task("minibehavior"), seed=0, sizes=[7], broad_share=0.3)


@pytest.fixture(scope="session")
def room_model(room_corpus):
  return for_corpus(room_corpus, TrainConfig(width=16, layers=2, heads=2))


@pytest.fixture
def optimized():
  """For the few tests that run for longer than they compile."""
  before = jax.config.values["jax_disable_most_optimizations"]
  jax.config.update("jax_disable_most_optimizations", False)
  yield
  jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def one_device(monkeypatch):
  """For long tests that are not about sharding: simulated devices wait for each other."""
  monkeypatch.setattr(sharding, "data_parallel", lambda _: "data=1")
  monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")


@pytest.fixture
def mvot(capsys):
  """Runs a command that must succeed, and returns what it printed."""

  def run(command, **flags):
    status = cli.main([*command.split(), *(f"--{name}={value}" for name, value in flags.items())])
    printed = capsys.readouterr()
    assert status == 0, printed.err
    return printed.out

  return run


@pytest.fixture
def mvot_error(capsys):
  """Runs a command that must fail with one line, and returns that line."""

  def run(command, **flags):
    capsys.readouterr()
    status = cli.main([command, *(f"--{name}={value}" for name, value in flags.items())])
    printed = capsys.readouterr()
    assert status == 1
    assert "The answer is" not in printed.out
    (line,) = printed.err.splitlines()
    return line

  return run


@pytest.fixture(scope="session")
def chameleon(fixtures):
  return fixtures / "chameleon"


@pytest.fixture(scope="session")
def hub_model(chameleon):
  return mvot_jax.load(chameleon / "hub")


@pytest.fixture(scope="session")
def peer_logits():
  """Logits from transformers, and PEFT, with the head applied by hand: upstream masks its own."""
  import peft
  import torch
  import transformers

  def logits(folder, ids, adapter=None):
    kind = transformers.ChameleonForConditionalGeneration
    peer = kind.from_pretrained(folder, dtype=torch.float32)
    if adapter:
      peer = peft.PeftModel.from_pretrained(peer, adapter).get_base_model()
    with torch.no_grad():
      return peer.lm_head(peer.model(torch.tensor(ids)).last_hidden_state).numpy()

  return logits
