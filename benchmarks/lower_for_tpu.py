"""The 7B's training step and decoding loop for eight TPU chips, as far as JAX goes with no libtpu.

Each is traced on simulated devices and lowered for a TPU, but not compiled. So this gives what a
chip holds between steps, and not its working memory: `mvot plan` gives both.

  python benchmarks/lower_for_tpu.py
"""

from unittest import mock

import jax
import numpy as np

from mvot_jax.experiments import presets
from mvot_jax.experiments.doctor import command as doctor
from mvot_jax.experiments.doctor.workload import Workload
from mvot_jax.model import kernels, memory, sharding
from mvot_jax.model.memory import GIB
from mvot_jax.sampling import cache
from mvot_jax.sampling import footprint as decoding
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.sharded import place_shapes
from mvot_jax.tokenizers.grammar import make_grammar
from mvot_jax.training import footprint

CHIPS, CAPACITY = 8, int(15.75 * GIB)  # A v5e-8.
RECIPE = presets.for_chameleon("anole-7b")


def lower_training(large: Workload) -> None:
  mesh = sharding.make_mesh(RECIPE.mesh)
  with mock.patch.object(kernels, "offered", lambda *_: {"splash": kernels.splash}):
    stepper = footprint.stepper_for(large.sizes, large.num_codes, RECIPE, mesh)
  with jax.set_mesh(mesh):
    batch, seeds = footprint.batch_shapes(large.row, CHIPS, mesh), np.zeros(2, np.uint32)
    traced = stepper.gradients.trace(stepper.params, stepper.constants, batch, seeds)
    traced.lower(lowering_platforms=("tpu",))
  weights, state = footprint.held_bytes(stepper)
  print(f"Training lowers. Weights {weights / GIB:.2f} GiB, training state {state / GIB:.2f} GiB")


def lower_decoding(large: Workload) -> None:
  model = place_shapes(large.sizes, "bfloat16", sharding.make_mesh(f"tensor={CHIPS}"))
  weights, slots = memory.bytes_on_a_device(model.weights), large.sizes.max_position_embeddings
  traces = cache.traces_that_fit(model, config := DecodeConfig(), CAPACITY - weights)
  grammar = make_grammar(large.vocabulary, large.row.picture - 1, large.row.words)
  decoding.traced(model, grammar, config, traces, slots).lower(lowering_platforms=("tpu",))
  held = memory.bytes_on_a_device(cache.cache_shapes(model, traces, slots))
  print(
    f"Decoding lowers. Weights {weights / GIB:.2f} GiB, "
    f"KV cache {held / GIB:.2f} GiB for {traces} traces of {slots} tokens"
  )


def main() -> None:
  jax.config.update("jax_platforms", "cpu")
  jax.config.update("jax_num_cpu_devices", CHIPS)
  with mock.patch.object(jax, "default_backend", lambda: "tpu"):
    large = doctor.large_workload(RECIPE)
  assert large
  lower_training(large)
  lower_decoding(large)


if __name__ == "__main__":
  main()
