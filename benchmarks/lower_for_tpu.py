"""The 7B's programs for a TPU, as far as JAX goes with no libtpu.

Each is traced on simulated devices in a TPU's forms, and lowered for one, but not compiled. So this
gives what a chip holds between steps, and not its working memory: `mvot memory` gives both.

  python benchmarks/lower_for_tpu.py
"""

from unittest import mock

import jax

from mvot_jax.experiments import recipes
from mvot_jax.experiments.diagnostics.memory import trace_decoding_loop
from mvot_jax.experiments.diagnostics.workloads import Workload, resident_bytes
from mvot_jax.model import hardware, sharding
from mvot_jax.model.hardware import GIB
from mvot_jax.sampling import decode_loop
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.tokenizers.vocabulary import CodeByCode, make_grammar
from mvot_jax.training.config import TrainConfig

CAPACITY = int(15.75 * GIB)  # Of a v5e chip.
SETTINGS = {"anole-7b": 8, "anole-7b-16gb": 1}  # With their chips.


def lower_training(large: Workload, recipe: TrainConfig, chips: int) -> None:
  mesh = sharding.make_mesh(f"fsdp={chips}")
  stepper = large.abstract_stepper(recipe, mesh)
  traced = stepper.traced_gradients(large.abstract_batch(chips, mesh))
  with jax.set_mesh(mesh):
    traced.lower(lowering_platforms=("tpu",))
  weights, state = resident_bytes(stepper)
  print(f"  Training lowers. Weights {weights / GIB:.2f} GiB, training state {state / GIB:.2f} GiB")


def lower_decoding(large: Workload, recipe: TrainConfig, chips: int) -> None:
  network = large.abstract_network(recipe)
  model = decode_loop.place_weights(network.transformer(), sharding.make_mesh(f"tensor={chips}"))
  weights, slots = hardware.bytes_on_a_device(model.weights), large.sizes.max_position_embeddings
  traces = model.cache_spec.traces_that_fit(config := DecodeConfig(), CAPACITY - weights)
  grammar = make_grammar(CodeByCode(large.vocabulary), large.row.frame - 1, large.row.words)
  trace_decoding_loop(model, grammar, config, traces, slots).lower(lowering_platforms=("tpu",))
  held = hardware.bytes_on_a_device(model.cache_spec.shapes(traces, slots))
  print(
    f"  Decoding lowers. Weights {weights / GIB:.2f} GiB, "
    f"KV cache {held / GIB:.2f} GiB for {traces} traces of {slots} tokens"
  )


@mock.patch.object(hardware, "CPU", hardware.TPU)
def main() -> None:
  jax.config.update("jax_platforms", "cpu")
  jax.config.update("jax_num_cpu_devices", max(SETTINGS.values()))
  for preset, chips in SETTINGS.items():
    recipe = recipes.for_chameleon(preset)
    large = Workload().with_longest_row(recipe)
    print(f"{preset} on a v5e-{chips}:")
    lower_training(large, recipe, chips)
    lower_decoding(large, recipe, chips)


if __name__ == "__main__":
  main()
