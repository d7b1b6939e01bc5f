"""The 7B's programs through XLA's GPU compiler. They are compiled and read, and never run."""

import dataclasses
import json
import math
import re
from typing import NamedTuple

import jax
import pytest

from mvot_jax.experiments import recipes
from mvot_jax.experiments.diagnostics.memory import trace_decoding_loop
from mvot_jax.experiments.diagnostics.workloads import Workload
from mvot_jax.model import hardware, sharding
from mvot_jax.model.hardware import GIB
from mvot_jax.sampling import decode_loop
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.tokenizers.vocabulary import CodeByCode, make_grammar

pytest.importorskip("jax_plugins.xla_cuda12", reason="needs the extra `compile`")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimized", "all_widths")]
LARGE = Workload().with_longest_row(recipes.for_chameleon("anole-7b"))
TWO_LAYERS = dataclasses.replace(LARGE, sizes=dataclasses.replace(LARGE.sizes, num_hidden_layers=2))
VIEWS = {
  "parameter",
  "get-tuple-element",
  "tuple",
  "bitcast",
  "while",
  "conditional",
  "opt-barrier",
}


class Array(NamedTuple):
  """One that a program writes to memory, with the line of the instruction that does."""

  dtype: str
  shape: tuple[int, ...]
  opcode: str
  line: str


def written(program):
  """Leaves out what exists only within a fusion."""
  fused = set(re.findall(r"fusion\(.*?calls=%([\w.-]+)", program))
  found = []
  for name, body in re.findall(r"^(?:ENTRY )?%([\w.-]+) \([^\n]*\n(.*?)^\}", program, re.M | re.S):
    for line in [] if name in fused else body.splitlines():
      types, opcode = re.search(r" = (\(.*?\)|\S+) ([\w-]+)\(", line).groups()
      for dtype, sizes in [] if opcode in VIEWS else re.findall(r"(\w+)\[([\d,]+)\]", types):
        found.append(Array(dtype, tuple(map(int, sizes.split(","))), opcode, line))
  assert found
  return found


def decoding_loop(monkeypatch, topology, preset, rows, is_grpo=False):
  monkeypatch.setattr(
    decode_loop, "pass_widths", lambda *_: (1, 256)
  )  # Each width compiles all layers.
  devices = hardware.named_chips(topology)
  network = TWO_LAYERS.abstract_network(recipes.for_chameleon(preset))
  network = jax.eval_shape(lambda x: x.for_training(remat=is_grpo), network)
  model = decode_loop.sampling_weights(
    network.on_mesh(sharding.make_mesh("fsdp=all", devices.devices)), rows
  )
  grammar, config = (
    make_grammar(CodeByCode(LARGE.vocabulary), 1024, 24),
    DecodeConfig(temperature=is_grpo * 1.0),
  )
  with jax.set_mesh(model.mesh):
    program = devices.compile(trace_decoding_loop(model, grammar, config, rows, 4096))
  return program, model.cache_spec.shapes(rows, 4096)


@pytest.fixture
def memory_of(mvot, tmp_path):
  def run(preset, topology):
    assert "It fits." in mvot("memory", preset=preset, topology=topology, out=tmp_path)
    record = json.loads((tmp_path / "memory.json").read_text())
    return record, written((tmp_path / "training.hlo").read_text())

  return run


def test_the_24gb_preset_fits_an_l4_with_our_kernel_and_no_mask(memory_of):
  record, arrays = memory_of("anole-7b-24gb", "l4")
  assert record["fits"] and record["training"]["weights"] > 13.5 * GIB
  assert record["training"]["tokens"] == 10259 and record["training"]["total"] < 19 * GIB
  assert len({x.line for x in arrays if "xla.gpu.triton" in x.line}) == 4  # One is the repeat.
  assert not [x.line for x in arrays if sum(size >= 10259 for size in x.shape) > 1]
  # Rows are padded once, dropout stores no indices, and the MLP goes a chunk at a time.
  large = [x for x in arrays if math.prod(x.shape) >= 10259 * 4096]
  assert not [x.line for x in large if 10259 in x.shape or x.dtype == "u32"]
  assert not [x.line for x in large if x.shape[-2:] == (10304, 11008)]
  # The head's frozen rows get no gradient.
  assert not [x.line for x in large if x.shape in ((4096, 65536), (65536, 4096))]


def test_the_16gb_preset_fits_a_t4_and_multiplies_in_float16(memory_of):
  record, arrays = memory_of("anole-7b-16gb", "t4")
  assert record["fits"] and record["training"]["total"] < 13.2 * GIB
  matrices = [x for x in arrays if x.shape[-2:] in ((4096, 11008), (11008, 4096), (4096, 65536))]
  assert {x.dtype for x in matrices} == {"s8", "f16"}
  assert not [x.line for x in matrices if math.prod(x.shape[:-2]) > 1]  # One layer at a time.
  assert not [x.line for x in arrays if "xla.gpu.triton" in x.line]


def test_decoding_on_an_h100_copies_neither_its_cache_nor_its_weights(monkeypatch):
  program, layers = decoding_loop(monkeypatch, "h100", "anole-7b", rows=16)
  arrays, size = written(program.text), layers[0][0].size
  of_the_cache = [x for x in arrays if math.prod(x.shape) >= size / 2]
  assert len(of_the_cache) == 8 and all("scatter" in x.line for x in of_the_cache)
  assert not [x.line for x in arrays if "concatenate" in x.line and x.shape[0] == 4096]
  assert max(math.prod(x.shape) for x in arrays if x.shape[-1] == 65536) == 512 * 65536
  # Against the cache of six layers. The scratch is that of one, however many there are.
  assert program.working < 0.1 * 3 * hardware.bytes_on_a_device(layers)


def test_decoding_on_a_t4_widens_one_layers_weights_at_a_time(monkeypatch):
  program, _ = decoding_loop(monkeypatch, "t4", "anole-7b-16gb", rows=1)
  of_the_cache = [x for x in written(program.text) if 4352 in x.shape]
  assert len(of_the_cache) == 8 and all("scatter" in x.line for x in of_the_cache)
  matrices = [x for x in written(program.text) if math.prod(x.shape) >= 4096**2]
  assert not [x.line for x in matrices if x.dtype == "f32" and x.shape[0] == 4096]
  assert program.working < 0.75 * GIB  # The head in float16 takes half a GiB.


def test_grpo_on_eight_gpus_gathers_no_weight_while_it_samples(monkeypatch):
  program, _ = decoding_loop(monkeypatch, "h100x8", "anole-7b", rows=8, is_grpo=True)
  arrays = written(program.text)
  moved = [x for x in arrays if re.match("all-gather|all-to-all|collective-permute", x.opcode)]
  assert any(x.opcode.startswith("all-reduce") for x in arrays)
  if jax.__version_info__ >= (0, 12):  # Before that, XLA copied each layer out of the stack.
    assert not [x.line for x in arrays if x.shape[-2:] == (4096, 11008 // 8) and "slice" in x.line]
  assert (
    max((math.prod(x.shape) for x in moved), default=0) < 4096 * 512 / 8
  )  # Of a matrix's share.
