"""Settings that make the tests quick, and the models and problems that many of them share."""

import gc
import importlib.metadata
import os
from pathlib import Path

from mvot_jax.experiments import host

TESTS = Path(__file__).parent
SIMULATED_DEVICES = "4"

# Before JAX loads: no look-up of cloud hosts, and enough devices for a real mesh.
os.environ |= {"TPU_SKIP_MDS_QUERY": "1", "HF_HUB_OFFLINE": "1"}
os.environ["JAX_NUM_CPU_DEVICES"] = SIMULATED_DEVICES
if os.environ.setdefault("JAX_PLATFORMS", "cpu") != "cpu":
  os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
# Both tiers, and the processes that they start, compile many of the same programs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(TESTS.parent / ".pytest_cache/d/compiled"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# Idle threads spin while they wait, and two test processes already fill the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # The benchmarks set their own count.
# Most tests spend far longer compiling than running.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # Pytest's stacks are deep.
XLA_FLAGS = "--xla_cpu_parallel_codegen_split_count=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it lacks.
  XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"  # It then compiles three times as fast.
os.environ.setdefault("XLA_FLAGS", XLA_FLAGS)
# The first command would tune the allocator and the garbage collector anyway.
host.prepare(compiles_only=os.environ["JAX_PLATFORMS"] == "cpu")

import jax
import pytest
from mock_endpoint import server  # noqa: F401

import mvot_jax
from mvot_jax.checkpoints import folders
from mvot_jax.data.problems import fresh_source
from mvot_jax.environments import game
from mvot_jax.environments.registry import resolve_task
from mvot_jax.experiments import cli
from mvot_jax.io import plugins
from mvot_jax.model import sharding
from mvot_jax.sampling import decode_loop, speculative
from mvot_jax.training import new_model
from mvot_jax.training.config import TrainConfig

jax.devices()  # This loads the GPU compiler, if it is installed, before a command can bar it.
DATA_PARALLEL = sharding.data_parallel
FEW_SAMPLES = 200
PASS_WIDTH = 16
MOST_MEMORY_MAPS = 40_000  # Linux allows 65,530 by default.


def pytest_collection_finish():
  gc.freeze()  # Or each full collection would go through all of JAX's and PyTorch's objects.


@pytest.fixture(scope="session", autouse=True)
def one_device():
  """Uses one device unless a test names a mesh, because simulated devices wait for each other."""
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(sharding, "data_parallel", lambda _: "data=1")
    patch.setenv("JAX_NUM_CPU_DEVICES", "1")
    yield


@pytest.fixture(scope="session", autouse=True)
def one_width():
  """Decodes in passes of one width, since each further one compiles the model again."""
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(decode_loop, "pass_widths", lambda *_: (PASS_WIDTH,))
    yield


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
  """Drops compiled programs before they use up the process's memory maps, hundreds to a program."""
  maps = Path("/proc/self/maps")
  if maps.exists() and maps.read_bytes().count(b"\n") > MOST_MEMORY_MAPS:
    jax.clear_caches()


@pytest.fixture(autouse=True)
def no_earlier_downloads():
  """Tests stand in for the hub, and use the same names for different repositories."""
  folders._fetch_snapshot.cache_clear()


@pytest.fixture
def all_devices(monkeypatch):
  """Shares each batch among the simulated devices, as the product does by default."""
  monkeypatch.setattr(sharding, "data_parallel", DATA_PARALLEL)
  monkeypatch.setenv("JAX_NUM_CPU_DEVICES", SIMULATED_DEVICES)


@pytest.fixture
def all_widths(monkeypatch):
  """Chooses among the widths of a pass, as the product does. That changes no token."""
  monkeypatch.setattr(decode_loop, "pass_widths", speculative.pass_widths)


@pytest.fixture
def few_samples(monkeypatch):
  """Learns a new model's tokenizers from few problems, for tests that are not about them."""
  monkeypatch.setattr(new_model, "_SAMPLED_PROBLEMS", FEW_SAMPLES)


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
  return game.generate_split(resolve_task("frozenlake"), "test", 24, seed=5)


@pytest.fixture(scope="session")
def room_corpus():
  """MiniBehavior has captions, so it exercises every part of a row."""
  return fresh_source(resolve_task("minibehavior"), seed=0, sizes=[7], broad_share=0.3)


@pytest.fixture(scope="session")
def room_model(room_corpus):
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(new_model, "_SAMPLED_PROBLEMS", 500)  # Enough to see every kind of cell.
    return new_model.for_source(room_corpus, TrainConfig.from_flags(width=16, layers=2, heads=2))


@pytest.fixture
def optimized():
  """For the few tests that run for longer than they compile."""
  before = jax.config.values["jax_disable_most_optimizations"]
  jax.config.update("jax_disable_most_optimizations", False)
  yield
  jax.config.update("jax_disable_most_optimizations", before)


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
def mvot_error(capsys, monkeypatch):
  """Runs a command that must fail with one line, and returns that line."""
  monkeypatch.setattr(plugins, "_QUIET_SECONDS", 3600)  # A busy machine would show a progress bar.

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
